"""What an agent's messages need unasked: picking up after a restart, and forgetting what is old."""

import logging

import anyio

from a2al._background import Alarm
from a2al._errors import StorageFailed
from a2al._features.messages import standing
from a2al._features.messages.journal import Change, Journal
from a2al._features.messages.queueing import Draft, queue
from a2al._store import correspondents, inbox, messages, outbox, polled
from a2al.core.messages import roster
from a2al.core.messages.letters import LIFETIME_S, Kind
from a2al.core.messages.notes import AGE_MAX_S
from a2al.core.messages.roster import ContactState, Move

SWEEP_PAUSES_S = (60.0, 3600.0)  # the first, and the others
SWEEP_AFTER_LETTERS = 100_000
IDS_KEPT_S = AGE_MAX_S + 24 * 3600
PULL_LIFETIME_S = 30.0  # to a node of ours, which tries again by itself if it can find us

logger = logging.getLogger("a2al.store")


def pull(change: Change) -> None:
    """Tell each contact that we are back. a2ald sends what it holds for us only when asked."""
    for one in correspondents.contacts(change.db, change.agent):
        if one.state is ContactState.MUTUAL and not outbox.has(change.db, change.agent, one.peer, Kind.PULL):
            lifetime_s = PULL_LIFETIME_S if one.takes_letters and not one.introduction else LIFETIME_S
            queue(change, one.peer, Draft(Kind.PULL, lifetime_s=lifetime_s))


class Sweeper:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._alarm = Alarm()
        self._logged = 0
        journal.listeners.append(self._count)

    async def keep_sweeping(self) -> None:
        pause_s = SWEEP_PAUSES_S[0]
        while True:
            self._alarm.ring_by(anyio.current_time() + pause_s)
            await self._alarm.wait()
            self._logged, pause_s = 0, SWEEP_PAUSES_S[1]
            try:
                await self._journal.run(_sweep)
            except StorageFailed as error:
                logger.error("%s", error)

    def _count(self, change: Change) -> None:
        self._logged += change.logged
        if self._logged >= SWEEP_AFTER_LETTERS:
            self._alarm.ring()


def _sweep(change: Change) -> None:
    db, agent, wall = change.db, change.agent, change.wall
    due = outbox.overdue(db, agent, wall)
    standing.expire(change, [id for id, kind, at in due if standing.is_overdue(change.clock, kind, at)])
    long_ago = change.clock.cutoff(roster.WAITING_MAX_S)
    for one in correspondents.contacts(db, agent):
        is_pending = one.state in (ContactState.IN_PENDING, ContactState.OUT_PENDING)
        if is_pending and one.changed_at < long_ago and not messages.has_asked(db, agent, one.peer, long_ago):
            standing.make_move(change, one.peer, Move(ContactState.NONE))
    polled.forget(db, agent, change.clock.cutoff(polled.KEPT_S))
    messages.prune(db, agent, change.clock.cutoff(IDS_KEPT_S))
    outbox.forget_receipts(db, agent, change.clock.cutoff(LIFETIME_S))
    correspondents.forget_invites(db, agent, change.clock.cutoff(IDS_KEPT_S))
    correspondents.forget_strangers(db, agent)
    inbox.prune(db, agent)
