"""What an agent's messages need unasked: picking up after a restart, and forgetting what is old."""

import logging

import anyio

from a2al._base.concurrency import WakeTimer
from a2al._base.errors import StorageFailed
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import history_sql, inbox_sql, outbox_sql, peers_sql, polled_sql, tx_contacts
from a2al._runtime.messages.tx_outbox import Draft, queue
from a2al.core.messages import roster
from a2al.core.messages.letters import LIFETIME_S, Kind
from a2al.core.messages.notes import AGE_MAX_S
from a2al.core.messages.roster import ContactState, Move

SWEEP_PAUSES_S = (60.0, 3600.0)  # the first, and the others
SWEEP_AFTER_LETTERS = 100_000
IDS_KEPT_S = AGE_MAX_S + 24 * 3600
PULL_LIFETIME_S = 30.0  # to a node of ours, which tries again by itself if it can find us

logger = logging.getLogger("a2al.store")


def pull(change: Transaction) -> None:
    """Tell each contact that we are back. a2ald sends what it holds for us only when asked."""
    for one in peers_sql.contacts(change.db, change.agent):
        if one.state is ContactState.MUTUAL and not outbox_sql.has(
            change.db, change.agent, one.peer, Kind.PULL
        ):
            lifetime_s = PULL_LIFETIME_S if one.takes_letters and not one.introduction else LIFETIME_S
            queue(change, one.peer, Draft(Kind.PULL, lifetime_s=lifetime_s))


class Sweeper:
    def __init__(self, agent_store: AgentStore) -> None:
        self._agent_store = agent_store
        self._timer = WakeTimer()
        self._logged = 0
        agent_store.listeners.append(self._count)

    async def keep_sweeping(self) -> None:
        pause_s = SWEEP_PAUSES_S[0]
        while True:
            self._timer.wake_by(anyio.current_time() + pause_s)
            await self._timer.wait()
            self._logged, pause_s = 0, SWEEP_PAUSES_S[1]
            try:
                await self._agent_store.run(_sweep)
            except StorageFailed as error:
                logger.error("%s", error)

    def _count(self, change: Transaction) -> None:
        self._logged += change.logged
        if self._logged >= SWEEP_AFTER_LETTERS:
            self._timer.wake()


def _sweep(change: Transaction) -> None:
    db, agent, wall = change.db, change.agent, change.wall
    due = outbox_sql.overdue(db, agent, wall)
    tx_contacts.expire(change, [id for id, kind, at in due if tx_contacts.is_overdue(change.clock, kind, at)])
    long_ago = change.clock.cutoff(roster.WAITING_MAX_S)
    for one in peers_sql.contacts(db, agent):
        is_pending = one.state in (ContactState.IN_PENDING, ContactState.OUT_PENDING)
        if (
            is_pending
            and one.changed_at < long_ago
            and not history_sql.has_asked(db, agent, one.peer, long_ago)
        ):
            tx_contacts.make_move(change, one.peer, Move(ContactState.NONE))
    polled_sql.forget(db, agent, change.clock.cutoff(polled_sql.KEPT_S))
    history_sql.prune(db, agent, change.clock.cutoff(IDS_KEPT_S))
    outbox_sql.forget_receipts(db, agent, change.clock.cutoff(LIFETIME_S))
    peers_sql.forget_invites(db, agent, change.clock.cutoff(IDS_KEPT_S))
    peers_sql.forget_strangers(db, agent)
    inbox_sql.prune(db, agent)
