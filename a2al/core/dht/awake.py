"""Choosing, at random, providers of a capability that answer now.

`a2al._runtime.directory.awake` drives an `AwakeSelection` for each `discover(awake=True)`.
"""

from collections import deque
from collections.abc import Container, Sequence
from random import Random

from attrs import frozen

from a2al.core.identity.aid import AID
from a2al.core.machine import Instant, Machine, earliest

PROBES_MAX = 256  # at once. One of a dead provider only waits, for the 8 s of a dial
NEW_PROBES_MAX = 16  # of those, how many may be younger than `SLOW_S`
SLOW_S = 0.25  # after which a probe no longer holds back others
OVERTAKEN_AFTER_S = 2.0  # the least time for which a provider keeps its place against later ones


@frozen
class Probe:
    """Dial this provider, and give the outcome to `AwakeSelection.handle_outcome`."""

    provider: AID


class AwakeSelection(Machine[Probe]):
    """The machine that probes providers in a random order, until `limit` have answered or all were tried.

    The first in that order are chosen, and not the first to answer, or the nearest provider would get every
    caller. So once enough have answered it still waits a little for earlier ones, unless they are among the
    `unreached`, whose last dial failed.

    It starts with as many probes as are wanted, and allows one more for each that is slow or has failed.

    Attributes:
        chosen: None until the selection has ended.
    """

    def __init__(
        self, providers: Sequence[AID], limit: int | None, unreached: Container[AID], random: Random
    ) -> None:
        self.chosen: list[AID] | None = None
        self._order = random.sample(providers, len(providers))
        self._wanted = len(providers) if limit is None else limit
        self._unreached = unreached
        self._untried = deque(self._order)
        self._started_at: dict[AID, float] = {}  # of the probes that are running
        self._answered: set[AID] = set()
        self._failed_count = 0
        self._overtaken_after_s = OVERTAKEN_AFTER_S
        self._deadline: float | None = None

    @property
    def deadline(self) -> float | None:
        return self._deadline

    def handle_outcome(self, provider: AID, now: Instant, *, has_answered: bool) -> None:
        took_s = now.mono - self._started_at.pop(provider)
        if not has_answered:
            self._failed_count += 1
            return
        if not self._answered:  # if even the quickest is slow, then our own link is
            self._overtaken_after_s = max(OVERTAKEN_AFTER_S, 2 * took_s)
        self._answered.add(provider)

    def drain(self, now: Instant) -> list[Probe]:
        self._deadline = None
        if self.chosen is not None:
            return []
        if len(self._answered) < self._wanted and (self._untried or self._started_at):
            return self._start_probes(now.mono)
        self._choose_unless_waiting(now.mono)
        return []

    def _start_probes(self, now: float) -> list[Probe]:
        slow_at = [
            started_at + SLOW_S for started_at in self._started_at.values() if now < started_at + SLOW_S
        ]
        setbacks = self._failed_count + len(self._started_at) - len(slow_at)
        new_max = min(self._wanted - len(self._answered) + setbacks, NEW_PROBES_MAX)
        count = min(new_max - len(slow_at), PROBES_MAX - len(self._started_at), len(self._untried))
        probes = [Probe(self._untried.popleft()) for _ in range(count)]
        for probe in probes:
            self._started_at[probe.provider] = now
            slow_at.append(now + SLOW_S)
        self._deadline = earliest(*slow_at)
        return probes

    def _choose_unless_waiting(self, now: float) -> None:
        chosen: list[AID] = []
        for provider in self._order:
            if len(chosen) == self._wanted:
                break
            if provider in self._answered:
                chosen.append(provider)
            elif provider in self._started_at and provider not in self._unreached:
                overtaken_at = self._started_at[provider] + self._overtaken_after_s
                if now < overtaken_at:
                    self._deadline = overtaken_at
                    return
        # The reverse is as random, and begins with those whose connections the pool is surest to have kept.
        self.chosen = chosen[::-1]
