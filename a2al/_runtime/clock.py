"""The node's wall clock, and how far it can be trusted.

Nothing is expired by this clock alone. A time that was stored while no peer had confirmed the clock may be
wrong too, so such times are stored afresh once a peer has.
"""

import logging
import math
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import anyio
from attrs import frozen

from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.environment import Environment
from a2al._db.database import Store, StoreJob
from a2al._net.dht import DhtDriver
from a2al._runtime import clock_sql
from a2al.core.dht.clock_check import ClockVerdict
from a2al.core.dht.outputs import ClockStepped, ClockVerdictChanged

WARNING_DELAY_S = 0.5  # for the other peers to answer, since the first may be the one that is wrong

logger = logging.getLogger("a2al.clock")


@frozen
class ClockReading:
    """The wall clock at one moment, for comparing with stored times.

    It `is_checked` if peers confirm both the clock and those times. It has not been stepped for `steady_s`.
    """

    wall: float
    is_checked: bool
    steady_s: float

    def can_expire(self, lifetime_s: float) -> bool:
        """Whether something that seems to be this old really is.

        With no peer to ask, it is when the clock has run for that long without a step.
        """
        return self.is_checked or self.steady_s >= lifetime_s

    def cutoff(self, lifetime_s: float) -> float:
        """The time before which stored times are surely this old."""
        return self.wall - lifetime_s if self.can_expire(lifetime_s) else -math.inf

    def remaining_s(self, expires_at: float, lifetime_s: float) -> float:
        """How long something has left. While that cannot be told, it has all of its lifetime."""
        return min(expires_at - self.wall, lifetime_s) if self.can_expire(lifetime_s) else lifetime_s


class Clock:
    """The wall clock, with the verdict of the node's peers on it. With no peers there is no verdict.

    `changed` and `listeners` are told of each step and each new verdict. `unchecked_since` is the earliest
    time that an earlier run stored without ever having its clock confirmed.
    """

    def __init__(
        self, dht: DhtDriver, store: Store, environment: Environment, unchecked_since: float | None
    ) -> None:
        self.changed = Notifier()
        self.listeners: list[Callable[[], None]] = []
        self._dht = dht
        self._check = dht.machine.clock
        self._store = store
        self._environment = environment
        self._doubted_since = unchecked_since  # stored times from then on may be from another clock
        self._is_checked = False
        self._wants_check, self._wants_warning = WakeTimer(), WakeTimer()
        self._has_warned = False
        self._mark_unchecked(self._check.steady_since.wall)
        dht.clock_listeners.append(self._handle_news)

    @property
    def is_confirmed(self) -> bool:
        """Whether most of the peers that were asked since the last step agree, within five minutes."""
        self._look_for_step()
        return self._check.verdict is ClockVerdict.CONFIRMED

    @property
    def is_wrong(self) -> bool:
        """Whether most of them disagree."""
        self._look_for_step()
        return self._check.verdict is ClockVerdict.WRONG

    @property
    def offset_s(self) -> float | None:
        """What they would add to it. a2ald and older nodes do not say."""
        self._look_for_step()
        return self._check.offset_s

    def has_passed(self, unix_time: float) -> bool:
        """Whether a time is past: peers confirm that, or a clock that never stepped has run past it."""
        self._look_for_step()
        return self._check.has_passed(unix_time, self._environment.wall())

    def best_guess(self) -> float:
        """Our clock's time, or the peers' where they say that it is wrong. It must validate nothing."""
        return self._environment.wall() + ((self.offset_s or 0) if self.is_wrong else 0)

    def read(self) -> ClockReading:
        self._look_for_step()
        now = self._environment.now()
        return ClockReading(now.wall, self._is_checked, now.mono - self._check.steady_since.mono)

    async def keep_checking(self) -> None:
        """Once the clock is confirmed, store afresh the times that are in doubt."""
        while True:
            await self._wants_check.wait()
            if self.is_confirmed and not self._is_checked:
                steady_since = self._check.steady_since
                work = partial(
                    clock_sql.mark_checked, since=self._doubted_since, wall=self._environment.wall()
                )
                await self._store.run_until_saved(work, on_loop=self._doubted_since is None)
                if self.is_confirmed and self._check.steady_since == steady_since:
                    self._is_checked, self._doubted_since = True, None
                    self._tell()

    async def keep_warning(self) -> None:
        """Warn once, until the clock has been right again."""
        while True:
            await self._wants_warning.wait()
            await anyio.sleep(WARNING_DELAY_S)
            self.warn_if_wrong()

    def warn_if_wrong(self) -> None:
        if not self.is_wrong or self._has_warned:
            return
        self._has_warned = True
        if (offset_s := self.offset_s) is None:
            logger.warning(
                "Peers reject this node's records, so its agents cannot be found. Check this machine's "
                "clock: it may be 1 minute ahead of a2ald's, or 5 of other nodes'."
            )
        else:
            count = len(self._check.offsets_s)
            logger.warning(
                "This machine's clock is %s %s according to %s, an offset of %+.0f s. While clocks differ, "
                "its agents may be unable to reach others or be reached. Nothing expires meanwhile.",
                timedelta(seconds=round(abs(offset_s))),
                "slow" if offset_s > 0 else "fast",
                f"{count} peers" if count > 1 else "one peer, whose own clock may be the wrong one",
                offset_s,
            )

    def _look_for_step(self) -> None:
        if self._check.has_stepped(self._environment.now()):
            with self._dht.act():
                pass  # the machine is shown the time, and answers with `ClockStepped`

    def _handle_news(self, news: ClockStepped | ClockVerdictChanged) -> None:
        verdict = self._check.verdict
        if isinstance(news, ClockStepped):
            self._doubt(news.unchecked_since)
            if not self._is_checked:
                self._doubt(self._marked_since)
            self._mark_unchecked(news.unchecked_since)
        elif verdict is not ClockVerdict.CONFIRMED and self._is_checked:
            self._mark_unchecked(self._environment.wall())
        self._has_warned &= verdict is not ClockVerdict.CONFIRMED
        self._wants_check.wake()
        self._wants_warning.wake()
        self._tell()

    def _doubt(self, since: float) -> None:
        self._doubted_since = since if self._doubted_since is None else min(self._doubted_since, since)

    def _mark_unchecked(self, since: float) -> None:
        """Jobs commit in order, so this is on disk before any time that it casts doubt on."""
        self._is_checked, self._marked_since = False, since
        self._store.submit(
            StoreJob(partial(clock_sql.mark_unchecked, since=since), lambda job: None, on_loop=True)
        )

    def _tell(self) -> None:
        self.changed.notify()
        for listener in self.listeners:
            listener()
