"""When a message's time to live runs out, on machines whose clocks may be wrong or may be set.

A deadline is kept as a time on this machine's wall clock, which is exact until the clock steps or the node
restarts. It is also kept as a date by the network's clock, which is what peers say the time is. That date
carries it across a step or a restart, and through holders.
"""

from collections.abc import Mapping
from typing import Self

from attrs import evolve, frozen

PEERS_AWAITED_S = 5.0  # after a start or a step, for peers to say the time


@frozen
class Moment:
    """The present, as far as a deadline needs to know it.

    Attributes:
        wall: The Unix time by our clock.
        epoch: What our clock said at its last step, or at the start. It names the period since then.
        steps_s: For earlier epochs of this run, how far the clock has stepped since each.
        offset_s: What peers would add to our clock, or None if they have not said.
        is_settled: Whether enough of them have had time to speak for `offset_s` to be relied on.
    """

    wall: float
    epoch: float
    steps_s: Mapping[float, float]
    offset_s: float | None
    is_settled: bool


@frozen
class Deadline:
    """The end of one message's time to live. Call `as_of` before anything else.

    Attributes:
        ttl_s: The most time that it can ever have had left.
        epoch: The period of our clock in which `at` and `latest` are times.
        at: When it is thought to be.
        latest: When it has passed at the latest. It is `at` unless our clock is in doubt.
        date: When it is by the network's clock, if that is known.
        is_dated: Whether `at` and `date` have been made to agree in this epoch.
    """

    ttl_s: float
    epoch: float
    at: float
    latest: float
    date: float | None
    is_dated: bool = False

    @classmethod
    def after(cls, ttl_s: float, now: Moment) -> Self:
        """The deadline that is this far off."""
        return cls(ttl_s, now.epoch, now.wall + ttl_s, now.wall + ttl_s, date=None).as_of(now)

    @classmethod
    def on(cls, date: float, ttl_s: float, now: Moment) -> Self:
        """The deadline that another machine has dated, and that is at most `ttl_s` off."""
        return cls(ttl_s, now.epoch, date, now.wall + ttl_s, date).as_of(now)

    def as_of(self, now: Moment) -> Self:
        """The same deadline in the present epoch, by what peers have said so far."""
        deadline = self
        if self.epoch != now.epoch:
            # A step forward may have been a sleep, so it gives only a bound. Nothing bounds a restart.
            step_s = now.steps_s.get(self.epoch)
            latest = now.epoch + self.ttl_s if step_s is None else self.latest + step_s
            deadline = evolve(self, epoch=now.epoch, latest=latest, is_dated=False)
        if deadline.is_dated or now.offset_s is None or not now.is_settled:
            return deadline
        if deadline.date is not None:
            at = deadline.date - now.offset_s
        elif deadline.at == deadline.latest:
            at = deadline.at
        else:  # nobody said whether the clock was as wrong then as now, so take the earlier reading
            at = min(deadline.at, deadline.at - now.offset_s)
        at = min(at, deadline.latest)
        date = at + now.offset_s if deadline.date is None else deadline.date
        return evolve(deadline, at=at, latest=at, date=date, is_dated=True)

    def has_passed(self, now: Moment) -> bool:
        """Whether it surely has."""
        return self.latest <= now.wall

    def awaits_peers(self, now: Moment) -> bool:
        """Whether our clock may be wrong about it, and peers have not had time to say."""
        is_in_doubt = self.at != self.latest or self.epoch != now.epoch
        return is_in_doubt and now.wall < now.epoch + PEERS_AWAITED_S

    def is_open(self, now: Moment) -> bool:
        """Whether its message may be handed out. One that is neither open nor passed must wait."""
        return self.remaining_s(now) > 0 and not self.awaits_peers(now)

    def remaining_s(self, now: Moment) -> float:
        return min(self.at, self.latest) - now.wall

    def changes_at(self, now: Moment) -> float:
        """When `is_open` or `has_passed` will next change, if peers say nothing."""
        if self.awaits_peers(now):
            return min(now.epoch + PEERS_AWAITED_S, self.latest)
        return min(self.at, self.latest) if self.is_open(now) else self.latest

    def best_date(self, now: Moment) -> float:
        """Its date by the network's clock, or the best guess at that."""
        return min(self.at, self.latest) + (now.offset_s or 0) if self.date is None else self.date
