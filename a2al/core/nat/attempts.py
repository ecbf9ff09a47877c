"""A dial's calls through the peer's hubs: which to make, when to make one again, and why they failed."""

from collections.abc import Collection, Iterable

from attrs import define, frozen

from a2al.core.addresses import Scope
from a2al.core.machine import earliest
from a2al.core.nat.rendezvous import Left
from a2al.core.nat.signaling import HUBS_CALLED_MAX, Hub

STAGGER_S = 0.25
AFTER_ANSWER_S = 1.5  # whoever answered on one hub may not be the peer, so the others are still called
PATIENCE_S = 1.5  # for the peer to enter the room, and half as long again at each try
TRIES = 4


@frozen
class Call:
    """Meet the peer at this hub, if its address is one that `informant` may send us to.

    It `is_invited` if the hub is one that the peer gave as our contact, and not only one in its record.
    """

    hub: Hub
    informant: Scope
    patience_s: float
    is_invited: bool = False

    def may_be_public(self, own_hubs: Collection[Hub], *, reaches_internet: bool) -> bool:
        """Whether the hub may be on the internet. On a LAN, the user must have named it."""
        return reaches_internet or self.is_invited or self.hub in own_hubs


@define
class _Line:
    informant: Scope
    call_at: float | None
    is_invited: bool
    is_open: bool = False
    tries: int = 0
    reason: str = ""


class RendezvousAttempts:
    def __init__(self) -> None:
        self.answered_at: float | None = None
        self._lines: dict[Hub, _Line] = {}

    @property
    def deadline(self) -> float | None:
        return earliest(*(line.call_at for line in self._lines.values()))

    @property
    def are_over(self) -> bool:
        return not any(line.is_open or line.call_at is not None for line in self._lines.values())

    @property
    def reasons(self) -> list[tuple[str, str]]:
        return [(hub.url, line.reason or "it was not answered") for hub, line in self._lines.items()]

    def add(self, hubs: Iterable[Hub], informant: Scope, at: float, *, is_invited: bool = False) -> None:
        for hub in hubs:
            if (line := self._lines.get(hub)) is None and len(self._lines) < 2 * HUBS_CALLED_MAX:
                self._lines[hub], at = _Line(informant, at, is_invited), at + STAGGER_S
            elif line and informant < line.informant:
                line.informant, line.call_at = informant, None if line.is_open else at

    def handle_answered(self, now: float) -> None:
        self.answered_at = now if self.answered_at is None else self.answered_at
        for line in self._lines.values():
            if line.call_at is not None:
                line.call_at = max(line.call_at, now + AFTER_ANSWER_S)

    def handle_ended(self, hub: Hub, left: Left, now: float) -> None:
        line = self._lines[hub]
        line.is_open, line.reason = False, left.reason
        if left.again_s is not None and line.tries < TRIES:
            line.call_at = now + left.again_s * 2 ** (line.tries - 1)
        if self.answered_at is None and (
            untried := next((one for one in self._lines.values() if not one.tries), None)
        ):
            untried.call_at = now

    def handle_sign_of_life(self, now: float) -> None:
        for line in self._lines.values():
            if line.tries and not line.is_open:
                line.call_at = now

    def drain(self, now: float) -> list[Call]:
        calls = []
        for hub, line in self._lines.items():
            if line.call_at is not None and now >= line.call_at:
                calls.append(Call(hub, line.informant, PATIENCE_S * (1 + line.tries / 2), line.is_invited))
                line.call_at, line.is_open, line.tries = None, True, line.tries + 1
        return calls
