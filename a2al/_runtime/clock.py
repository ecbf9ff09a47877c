"""The node's wall clock, and how far it can be trusted.

Nothing is expired by this clock alone. A time that was stored while no peer had confirmed the clock may be
wrong too, so such times are stored afresh once a peer has. The column `node.unchecked_since` has the
earliest of them, so that a later run can mend what this one could not.
"""

import logging
import math
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from sqlite3 import Connection

import anyio
from attrs import frozen

from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.environment import Environment
from a2al._db.database import Store, StoreJob
from a2al._net.dht import DhtDriver
from a2al.core.dht.clock_check import ClockVerdict
from a2al.core.dht.outputs import ClockStepped, ClockVerdictChanged
from a2al.core.messages.deadlines import Moment
from a2al.core.messages.letters import LIFETIME_S

EPOCHS_KEPT = 8
WARNING_DELAY_S = 0.5  # for the other peers to answer, since the first may be the one that is wrong

logger = logging.getLogger("a2al.clock")


@frozen
class ClockReading:
    """The wall clock at one moment, for comparing with stored times.

    Attributes:
        wall: The Unix time.
        is_checked: Whether peers confirm the clock, and the stored times have been mended to agree with it.
        steady_s: For how long the clock has run without a step, which is a jump such as setting it makes.
        epochs: The clock at the start of the run or at each of its last steps, the present one last.
        correction_s: What peers would add to the clock, if they have said.
        is_settled: Whether that may be relied on. One peer is enough only to say that the clock is right.
    """

    wall: float
    is_checked: bool
    steady_s: float
    epochs: tuple[tuple[float, float], ...] = ()  # each as a wall time and a monotonic one
    correction_s: float | None = None
    is_settled: bool = False

    @property
    def moment(self) -> Moment:
        """The reading as deadlines need it."""
        epoch, epoch_mono = self.epochs[-1]
        steps_s = {wall: (epoch - wall) - (epoch_mono - mono) for wall, mono in self.epochs}
        return Moment(self.wall, epoch, steps_s, self.correction_s, self.is_settled)

    def can_expire(self, lifetime_s: float) -> bool:
        """Whether something that seems to be this old really is.

        With no peer to ask, it is when the clock has run for that long without a step.
        """
        return self.is_checked or self.steady_s >= lifetime_s

    def cutoff(self, lifetime_s: float) -> float:
        """Give the time before which a stored time is surely older than this lifetime."""
        return self.wall - lifetime_s if self.can_expire(lifetime_s) else -math.inf

    def remaining_s(self, expires_at: float, lifetime_s: float) -> float:
        """Tell how long something has left. While that cannot be told, it has all of its lifetime."""
        if not self.can_expire(lifetime_s):
            return lifetime_s
        return min(expires_at - self.wall, lifetime_s)


class Clock:
    """The wall clock, with the verdict of the node's peers on it. With no peers there is no verdict.

    The DHT's machine reaches the verdict. This class acts on it: it mends stored times, and warns the user.
    `unchecked_since` is the earliest time that an earlier run stored without having its clock confirmed.

    Attributes:
        changed: It is notified of each step and each new verdict, and once stored times have been mended.
        listeners: Each is called at the same moments.
    """

    def __init__(
        self, dht: DhtDriver, store: Store, environment: Environment, unchecked_since: float | None
    ) -> None:
        self.changed = Notifier()
        self.listeners: list[Callable[[], None]] = []
        self._dht = dht
        self._clock_check = dht.machine.clock
        self._store = store
        self._environment = environment
        self._doubted_since = unchecked_since  # stored times from then on may be from another clock
        self._is_checked = False
        self._redate_timer = WakeTimer()
        self._warning_timer = WakeTimer()
        self._has_warned = False
        self._epochs: tuple[tuple[float, float], ...] = ()
        self._begin_epoch()
        self._mark_unchecked(self._clock_check.steady_since.wall)
        dht.clock_listeners.append(self._handle_change)

    @property
    def is_confirmed(self) -> bool:
        """Whether most of the peers that were asked since the last step agree, within five minutes."""
        self._detect_step()
        return self._clock_check.verdict is ClockVerdict.CONFIRMED

    @property
    def is_wrong(self) -> bool:
        """Whether most of the peers that were asked since the last step disagree."""
        self._detect_step()
        return self._clock_check.verdict is ClockVerdict.WRONG

    @property
    def offset_s(self) -> float | None:
        """The seconds that peers would add to the clock, if they say. a2ald and older nodes do not."""
        self._detect_step()
        return self._clock_check.offset_s

    @property
    def passed_from(self) -> float:
        self._detect_step()
        return self._clock_check.passed_from

    def has_passed(self, unix_time: float) -> bool:
        """Whether a time is past: peers confirm that, or a clock that never stepped has run past it."""
        return self.passed_from <= unix_time < self._environment.wall()

    def best_guess(self) -> float:
        """Give our clock's time, or the peers' if they say that ours is wrong. Validate nothing by it."""
        wall = self._environment.wall()
        if self.is_wrong:
            return wall + (self.offset_s or 0)
        return wall

    def read(self) -> ClockReading:
        self._detect_step()
        now = self._environment.now()
        steady_s = now.mono - self._clock_check.steady_since.mono
        correction_s = self._clock_check.correction_s
        is_settled = correction_s == 0 or (correction_s is not None and self._clock_check.deadline is None)
        return ClockReading(now.wall, self._is_checked, steady_s, self._epochs, correction_s, is_settled)

    async def keep_checking(self) -> None:
        """Once the clock is confirmed, store afresh the times that are in doubt."""
        while True:
            await self._redate_timer.wait()
            if self.is_confirmed and not self._is_checked:
                steady_since = self._clock_check.steady_since
                work = partial(_redate_stored_times, since=self._doubted_since, wall=self._environment.wall())
                # With no times in doubt, it changes just one row.
                await self._store.run_until_saved(work, on_loop=self._doubted_since is None)
                # The clock may have stepped, or been disputed, while that was being saved.
                if self.is_confirmed and self._clock_check.steady_since == steady_since:
                    self._is_checked = True
                    self._doubted_since = None
                    self._notify()

    async def keep_warning(self) -> None:
        """Log a warning shortly after peers say that the clock is wrong."""
        while True:
            await self._warning_timer.wait()
            await anyio.sleep(WARNING_DELAY_S)
            self.warn_if_wrong()

    def warn_if_wrong(self) -> None:
        """Log a warning, but only once until the clock has been right again."""
        if not self.is_wrong or self._has_warned:
            return
        self._has_warned = True
        offset_s = self.offset_s
        if offset_s is None:
            logger.warning(
                "Peers reject this node's records, so its agents cannot be found. Check this machine's "
                "clock: it may be 1 minute ahead of a2ald's, or 5 of other nodes'."
            )
        else:
            count = len(self._clock_check.offsets_s)
            logger.warning(
                "This machine's clock is %s %s according to %s, an offset of %+.0f s. While clocks differ, "
                "its agents may be unable to reach others or be reached. Nothing expires meanwhile.",
                timedelta(seconds=round(abs(offset_s))),
                "slow" if offset_s > 0 else "fast",
                f"{count} peers" if count > 1 else "one peer, whose own clock may be the wrong one",
                offset_s,
            )

    def _detect_step(self) -> None:
        if self._clock_check.has_stepped(self._environment.now()):
            with self._dht.act():
                pass  # the machine is shown the time, and answers with `ClockStepped`

    def _handle_change(self, change: ClockStepped | ClockVerdictChanged) -> None:
        verdict = self._clock_check.verdict
        if isinstance(change, ClockStepped):
            self._begin_epoch()
            self._doubt(change.unchecked_since)
            if not self._is_checked:
                self._doubt(self._marked_since)
            self._mark_unchecked(change.unchecked_since)
        elif verdict is not ClockVerdict.CONFIRMED and self._is_checked:
            self._mark_unchecked(self._environment.wall())
        if verdict is ClockVerdict.CONFIRMED:
            self._has_warned = False
        self._redate_timer.wake()
        self._warning_timer.wake()
        self._notify()

    def _begin_epoch(self) -> None:
        since = self._clock_check.steady_since
        self._epochs = (*self._epochs, (since.wall, since.mono))[-EPOCHS_KEPT:]

    def _doubt(self, since: float) -> None:
        """Count the times that were stored from then on among those to be mended."""
        self._doubted_since = since if self._doubted_since is None else min(self._doubted_since, since)

    def _mark_unchecked(self, since: float) -> None:
        """Save that times from `since` on are unconfirmed.

        Nothing need wait for it. Jobs commit in order, so it is on disk before any of those times.
        """
        self._is_checked = False
        self._marked_since = since
        self._store.submit(
            StoreJob(partial(_save_unchecked_since, since=since), lambda job: None, on_loop=True)
        )

    def _notify(self) -> None:
        self.changed.notify()
        for listener in self.listeners:
            listener()


def load_unchecked_since(db: Connection) -> float | None:
    """Read the earliest time that may have been stored while no peer had confirmed the clock."""
    since: float | None = db.execute("SELECT unchecked_since FROM node").fetchone()[0]
    return since


def _save_unchecked_since(db: Connection, since: float) -> None:
    db.execute("UPDATE node SET unchecked_since = min(coalesce(unchecked_since, ?1), ?1)", [since])


def _redate_stored_times(db: Connection, since: float | None, wall: float) -> None:
    """Mark the clock as confirmed, and restart the lifetime of what is dated from `since` on, or ahead."""
    db.execute("UPDATE node SET unchecked_since = NULL")
    if since is None:
        return
    times = {"since": min(since, wall), "now": wall, "lifetime": LIFETIME_S}
    for statement in (
        "UPDATE outbox SET expires_at = :now + :lifetime WHERE expires_at >= :since + :lifetime",
        "UPDATE parcels SET expires_at = :now + expires_at - received_at, received_at = :now "
        "WHERE received_at >= :since",
        "UPDATE releases SET expires_at = :now + :lifetime WHERE expires_at >= :since + :lifetime",
        "UPDATE messages SET logged_at = :now WHERE logged_at >= :since",
        "UPDATE polled SET taken_at = :now WHERE taken_at >= :since",
        "UPDATE named_mailboxes SET dropped_at = :now WHERE dropped_at >= :since",
        "UPDATE withdrawals SET withdrawn_at = :now WHERE withdrawn_at >= :since",
        "UPDATE received_files SET since = :now WHERE since >= :since",
        "UPDATE held_files SET written_at = :now WHERE written_at >= :since",
        "UPDATE file_releases SET released_at = :now WHERE released_at >= :since",
        "UPDATE uploads SET queued_at = :now WHERE queued_at >= :since",
        "UPDATE owed_releases SET owed_at = :now WHERE owed_at >= :since",
        "UPDATE posted_files SET posted_at = :now WHERE posted_at >= :since",
        "UPDATE kept_letters SET received_at = :now WHERE received_at >= :since",
        "UPDATE receipts SET owed_at = :now WHERE owed_at >= :since",
        # Moving any other contact's time forward would make a2ald's answer, which is on its way, look stale.
        "UPDATE correspondents SET changed_at = :now "
        "WHERE changed_at > :now OR (state = 'in_pending' AND changed_at >= :since)",
        "UPDATE inbox SET due_at = :now + due_at - deferred_at, deferred_at = :now "
        "WHERE state = 'deferred' AND deferred_at > :now",
    ):
        db.execute(statement, times)
