"""Which hubs to be registered at, as a machine."""

from collections.abc import Sequence

from attrs import define, frozen

from a2al.core.addresses import Address, scope
from a2al.core.machine import earliest
from a2al.core.nat.signaling import HUBS_HELD, Hub

CANDIDATES_MAX = 16
SLOW_S = 0.5  # after which another is tried beside it
STEADY_S = 5.0  # a link that lasted this long is opened again at once
REST_FIRST_S = 1.0
REST_MAX_S = 60.0


@frozen
class Join:
    """Open a link to the hub, in place of any that there is."""

    hub: Hub


@frozen
class Leave:
    hub: Hub


@define
class _Link:
    since: float
    is_up: bool = False
    was_up: bool = False


def hub_hosts(
    seeds: Sequence[Address], contacts: Sequence[Address], ours: Sequence[Address]
) -> list[Address]:
    """The nodes whose hubs to try, best first. A private hub is of no use to a public caller."""
    known = [*(seed for seed in seeds if seed in contacts or not contacts), *contacts]
    others = [address for address in dict.fromkeys(known) if address not in ours]
    widest = max((scope(address[0]) for address in others), default=None)
    return [address for address in others if scope(address[0]) is widest][:CANDIDATES_MAX]


class HubRegistration:
    """A hub stays in `held` while its link is opened again, so that a hiccup republishes nothing."""

    def __init__(self) -> None:
        self.deadline: float | None = None
        self._candidates: Sequence[Hub] = ()
        self._links: dict[Hub, _Link] = {}
        self._rests: dict[Hub, tuple[float, float]] = {}  # until when, and how long it is
        self._outputs: list[Join | Leave] = []

    @property
    def held(self) -> list[Hub]:
        return sorted((hub for hub, link in self._links.items() if link.was_up), key=lambda hub: hub.url)

    @property
    def is_looking(self) -> bool:
        """Whether a first hub may be moments away."""
        return bool(self._links) and not self.held

    def handle_candidates(self, candidates: Sequence[Hub]) -> None:
        """The best come first. With none, no hub is wanted."""
        self._candidates = candidates[:CANDIDATES_MAX]
        self._rests = {hub: rest for hub, rest in self._rests.items() if hub in self._candidates}
        if not candidates:
            self._leave(list(self._links))

    def handle_registered(self, hub: Hub, now: float) -> None:
        if (link := self._links.get(hub)) and not link.is_up:
            self._links[hub] = _Link(now, is_up=True, was_up=True)
            if len(held := self.held) >= HUBS_HELD:
                self._leave([other for other in self._links if other not in held])

    def handle_lost(self, hub: Hub, now: float) -> None:
        if (link := self._links.pop(hub, None)) is None:
            return
        if link.is_up and now - link.since >= STEADY_S:
            self._rests.pop(hub, None)
            self._join(hub, now, was_up=True)
        else:
            rest_s = min(2 * self._rests[hub][1], REST_MAX_S) if hub in self._rests else REST_FIRST_S
            self._rests[hub] = now + rest_s, rest_s

    def handle_moved(self, now: float) -> None:
        """Our address has changed, and links from the old one die without a word."""
        self._rests.clear()
        for hub, link in self._links.items():
            self._join(hub, now, was_up=link.was_up)

    def drain(self, now: float) -> list[Join | Leave]:
        self.deadline = None
        for hub in self._candidates:
            hopeful = [link for link in self._links.values() if link.was_up or now < link.since + SLOW_S]
            if len(hopeful) >= HUBS_HELD:
                slow_at = (link.since + SLOW_S for link in hopeful if not link.was_up)
                self.deadline = earliest(self.deadline, *slow_at)
                break
            if hub in self._rests and now < self._rests[hub][0]:
                self.deadline = earliest(self.deadline, self._rests[hub][0])
            elif hub not in self._links:
                self._join(hub, now, was_up=False)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _join(self, hub: Hub, now: float, *, was_up: bool) -> None:
        self._links[hub] = _Link(now, was_up=was_up)
        self._outputs.append(Join(hub))

    def _leave(self, hubs: list[Hub]) -> None:
        for hub in hubs:
            del self._links[hub]
            self._outputs.append(Leave(hub))
