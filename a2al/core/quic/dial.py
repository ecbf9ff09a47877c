"""Reaching a peer, as a machine: searching for its record while racing its addresses and its hubs."""

from collections.abc import Iterable, Sequence
from typing import Self

from attrs import frozen

from a2al.core.addresses import Address, Path, Scope, as_ip, may_follow
from a2al.core.dht.payloads import Location, dialable
from a2al.core.machine import earliest
from a2al.core.nat.attempts import Call, RendezvousAttempts
from a2al.core.nat.kinds import LocalCandidates
from a2al.core.nat.signaling import Hub, read_hubs
from a2al.core.quic.patience import LATE_S

STAGGER_S = 0.25
SEARCH_AGAIN_S = 0.5  # doubling; a peer that has just moved publishes its new address within moments
DIAL_TIMEOUT_S = 8.0  # unless a handshake is under way
STALLED_S = 15.0  # after which a handshake's pauses between resendings are longer than a new one takes
AFTER_MEETING_S = 6.0  # at least, from when the peer answers at a hub
LAN_PATIENCE_S = 1.5
ADDRESSES_MAX = 24
REVIVALS_MAX = 3
PATHS_MAX = 32


@frozen
class StartSearch:
    """Search for the peer's endpoint record."""


@frozen
class Attempt:
    """`relayed` is None for an address that is to be reached in whichever way the node's port works."""

    address: Address
    relayed: bool | None = None


@frozen
class GaveUp:
    """Why each address and each hub failed.

    `found` is false if the peer has no record at all. `met` is true if it answered at a hub, and
    `was_refused` if a handshake got through and failed.
    """

    found: bool
    reasons: tuple[tuple[Address, str], ...]
    hub_reasons: tuple[tuple[str, str], ...] = ()
    met: bool = False
    was_refused: bool = False


class Dial:
    """The driver ends it at the first connection. `remembered` addresses are tried if the search is slow."""

    def __init__(self, remembered: Sequence[Address], now: float) -> None:
        self.calls = RendezvousAttempts()
        self.peer_nat_type = 0
        self._record_seq: int | None = None
        self._waiting = list(dict.fromkeys(remembered))
        self._last_resort: list[Address] = []
        self._opened: list[Path] = []
        self._paths = 0
        self._found = bool(remembered)
        self._revivals = 0
        self._tried: dict[Address, str | None] = {}  # None while the attempt runs
        self._attempt_at = now + STAGGER_S
        self._lookups = 0  # searches, and lookups of host names, that are running
        self._search_at: float | None = now
        self._search_pause_s = SEARCH_AGAIN_S
        self._searched = False
        self._began_at = now
        self._waits_until = now + DIAL_TIMEOUT_S
        self._handshakes_until = now
        self._stalled_at = now + STALLED_S

    @classmethod
    def direct(cls, address: Address, now: float) -> Self:
        """A dial of one known address, with no search."""
        dial = cls([address], now)
        dial._attempt_at, dial._search_at, dial._searched = now, None, True
        return dial

    @property
    def deadline(self) -> float | None:
        attempt_at = self._attempt_at if self._waiting else None
        last_resort_at = self._began_at + LAN_PATIENCE_S if self._last_resort else None
        ends_at = min(self._give_up_at, self._stalled_at)
        return earliest(ends_at, self._search_at, attempt_at, last_resort_at, self.calls.deadline)

    @property
    def _give_up_at(self) -> float:
        answered_at = self._began_at if self.calls.answered_at is None else self.calls.answered_at
        return max(self._waits_until, self._handshakes_until, answered_at + AFTER_MEETING_S)

    def handle_record(
        self, location: Location, seq: int, informant: Scope, ours: LocalCandidates, now: float
    ) -> None:
        """Take a record's hubs, and those of its addresses that are not names.

        An address on our own router is tried only if no hub soon shows the way by the LAN.
        """
        if self._record_seq not in (None, seq):
            self.calls.handle_sign_of_life(now)
        self._record_seq, self.peer_nat_type = seq, location.nat_type
        hubs = read_hubs(location.hubs)
        is_open = location.nat_type < 2  # to strangers, so its addresses get a head start
        self.calls.add(hubs, informant, now + STAGGER_S if is_open else now)
        addresses = [a for a in dialable(location) if as_ip(a[0]) and may_follow(a, informant)]
        self._last_resort = [address for address in addresses if hubs and ours.shares_router(address)]
        self.handle_addresses([a for a in addresses if a not in self._last_resort], informant, now)

    def handle_addresses(self, addresses: Iterable[Address], informant: Scope, now: float) -> None:
        """Take a record's addresses. A later record is a newer one, so they go first, and at once."""
        self._found = True
        if new := [a for a in addresses if a not in self._tried and may_follow(a, informant)]:
            room = max(0, ADDRESSES_MAX - len(self._tried))
            self._waiting = list(dict.fromkeys([*new, *self._waiting]))[:room]
            self._attempt_at = now

    def handle_invited_hubs(self, hubs: Sequence[Hub], informant: Scope, now: float) -> None:
        """Take the hubs that a contact's invite named."""
        self._found |= bool(hubs)
        self.calls.add(hubs, informant, now, is_invited=True)

    def handle_path(self, path: Path) -> None:
        """A path has just been opened, so it is dialled at once, even if it has been before."""
        if path not in self._opened and self._paths < PATHS_MAX:
            self._paths += 1
            self._opened.append(path)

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
        if (self._tried or self.calls.reasons) and self._revivals < REVIVALS_MAX:
            self._revivals += 1
            self.calls.handle_sign_of_life(now)
            self._waiting = list(dict.fromkeys([*addresses, *self._waiting, *self._tried]))[:ADDRESSES_MAX]
            self._attempt_at = now
            self._search_at = None if self._search_at is None else now

    def handle_handshakes(self, deadlines: Iterable[float]) -> None:
        """Take the deadlines of the handshakes that have been answered, which are all waited for."""
        self._handshakes_until = max(deadlines, default=self._began_at)

    def handle_refusal(self, address: Address, reason: str, now: float) -> None:
        self._tried[address] = reason
        self._attempt_at = now

    def drain(self, now: float) -> list[StartSearch | Attempt | Call | GaveUp]:
        """Call it after each input, and at `deadline`."""
        if now > self._give_up_at + LATE_S:  # our event loop was blocked, and the answer may lie unread
            self._waits_until = now + DIAL_TIMEOUT_S
        is_answered = now < self._handshakes_until
        if now >= self._stalled_at:
            self._stalled_at = now + STALLED_S
            if is_answered:
                self.handle_sign_of_life([], now)
        outputs: list[StartSearch | Attempt | Call | GaveUp] = [Attempt(*path) for path in self._opened]
        self._tried |= dict.fromkeys(path.address for path in self._opened)
        self._opened = []
        outputs += self.calls.drain(now)
        if self._last_resort and (self.calls.are_over or now >= self._began_at + LAN_PATIENCE_S):
            self._waiting += [address for address in self._last_resort if address not in self._tried]
            self._last_resort = []
        if self._waiting and now >= self._attempt_at:
            self._tried[address := self._waiting.pop(0)] = None
            self._attempt_at = now + STAGGER_S
            outputs.append(Attempt(address))
        is_trying = self._lookups or self._waiting or None in self._tried.values() or not self.calls.are_over
        if (self._searched and not is_trying and not is_answered) or now >= self._give_up_at:
            silence = f"no answer in {DIAL_TIMEOUT_S:.0f} s"
            reasons = tuple((address, reason or silence) for address, reason in self._tried.items())
            met, was_refused = self.calls.answered_at is not None, any(self._tried.values())
            return [GaveUp(self._found, reasons, tuple(self.calls.reasons), met, was_refused)]
        if self._search_at is not None and now >= self._search_at:
            self._lookups, self._search_at = self._lookups + 1, None
            outputs.append(StartSearch())
        return outputs
