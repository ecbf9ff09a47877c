"""Reaching a peer, as a machine: searching for its record while racing the addresses found so far."""

from collections.abc import Iterable, Sequence
from typing import Self

from attrs import frozen

from a2al.core.addresses import Address, Scope, may_follow
from a2al.core.instant import earliest

STAGGER_S = 0.25
SEARCH_AGAIN_S = 0.5  # doubling; a peer that has just moved publishes its new address within moments
DIAL_TIMEOUT_S = 8.0
ADDRESSES_MAX = 24
REVIVALS_MAX = 3


@frozen
class StartSearch:
    """Search for the peer's endpoint record."""


@frozen
class Attempt:
    address: Address


@frozen
class GaveUp:
    """Why each address failed. `found` is false if the peer has no record at all."""

    found: bool
    reasons: tuple[tuple[Address, str], ...]


class Dial:
    """The driver ends it at the first connection. `remembered` addresses are tried if the search is slow."""

    def __init__(self, remembered: Sequence[Address], now: float) -> None:
        self._waiting = list(dict.fromkeys(remembered))
        self._found = bool(remembered)
        self._revivals = 0
        self._tried: dict[Address, str | None] = {}  # None while the attempt runs
        self._attempt_at = now + STAGGER_S
        self._lookups = 0  # searches, and lookups of host names, that are running
        self._search_at: float | None = now
        self._search_pause_s = SEARCH_AGAIN_S
        self._searched = False
        self._give_up_at = now + DIAL_TIMEOUT_S

    @classmethod
    def direct(cls, address: Address, now: float) -> Self:
        """A dial of one known address, with no search."""
        dial = cls([address], now)
        dial._attempt_at, dial._search_at, dial._searched = now, None, True
        return dial

    @property
    def deadline(self) -> float | None:
        return earliest(self._give_up_at, self._search_at, self._attempt_at if self._waiting else None)

    def handle_addresses(self, addresses: Iterable[Address], informant: Scope, now: float) -> None:
        """Take a record's addresses. A later record is a newer one, so they go first, and at once."""
        self._found = True
        if new := [a for a in addresses if a not in self._tried and may_follow(a, informant)]:
            self._waiting = list(dict.fromkeys([*new, *self._waiting]))[: ADDRESSES_MAX - len(self._tried)]
            self._attempt_at = now

    def handle_resolving(self) -> None:
        """A record names hosts, which `handle_resolved` will give the addresses of."""
        self._lookups += 1

    def handle_resolved(self, addresses: Iterable[Address], informant: Scope, now: float) -> None:
        self._lookups -= 1
        self.handle_addresses(addresses, informant, now)

    def handle_search_ended(self, now: float) -> None:
        self._lookups, self._searched = self._lookups - 1, True
        self._search_at = now + self._search_pause_s
        self._search_pause_s *= 2
        if not self._tried:
            self._attempt_at = now

    def handle_sign_of_life(self, addresses: Sequence[Address], now: float) -> None:
        """The peer has just shown up, perhaps at these. An unanswered handshake is slow to try again."""
        if self._tried and self._revivals < REVIVALS_MAX:
            self._revivals += 1
            self._waiting = list(dict.fromkeys([*addresses, *self._waiting, *self._tried]))[:ADDRESSES_MAX]
            self._attempt_at = now
            self._search_at = None if self._search_at is None else now

    def handle_refusal(self, address: Address, reason: str, now: float) -> None:
        self._tried[address] = reason
        self._attempt_at = now

    def drain(self, now: float) -> list[StartSearch | Attempt | GaveUp]:
        """Call it after each input, and at `deadline`."""
        outputs: list[StartSearch | Attempt | GaveUp] = []
        if self._waiting and now >= self._attempt_at:
            self._tried[address := self._waiting.pop(0)] = None
            self._attempt_at = now + STAGGER_S
            outputs.append(Attempt(address))
        hopeless = self._searched and not (self._lookups or self._waiting or None in self._tried.values())
        if hopeless or now >= self._give_up_at:
            silence = f"no answer in {DIAL_TIMEOUT_S:.0f} s"
            reasons = tuple((address, reason or silence) for address, reason in self._tried.items())
            return [GaveUp(self._found, reasons)]
        if self._search_at is not None and now >= self._search_at:
            self._lookups, self._search_at = self._lookups + 1, None
            outputs.append(StartSearch())
        return outputs
