"""Ending the messages whose `ttl` has run out, in the outbox and in the inbox.

`Expirer` does that on time. The guarantee does not rest on it, since each transaction that hands messages out
first calls `sweep_inbox`.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from a2al._base.concurrency import TaskScope, WakeTimer
from a2al._base.errors import StorageFailed
from a2al._runtime.messages import cancelling, cancelling_sql, deadlines_sql, outcomes, transactions
from a2al._runtime.messages.deadlines_sql import DeadlineRow
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.messages.deadlines import PEERS_AWAITED_S
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import LIFETIME_S, LetterVerdict

CHECK_INTERVAL_S = 60.0  # while there is any deadline
SETTLING_CHECK_S = 0.1  # while peers are expected to say the time, of which the clock gives no notice

_UNACKNOWLEDGED = (
    "its `ttl` ran out before the recipient acknowledged it. No consumer will get it now, but if one took it "
    "in time, it becomes `delivered` when the receipt comes"
)

logger = logging.getLogger("a2al.store")


class Expirer:
    """Expires one agent's messages as their deadlines pass. Run `keep_expiring`.

    `wake_consumers` is called after each sweep, which may have let a withheld message be taken again.
    """

    def __init__(
        self, store: MessageStore, task_scope: TaskScope, wake_consumers: Callable[[], None]
    ) -> None:
        self._store = store
        self._task_scope = task_scope
        self._wake_consumers = wake_consumers
        self._timer = WakeTimer()
        self._awaits_receipts = False

    async def keep_expiring(self, wait_for_holders: Callable[[], Awaitable[None]] | None) -> None:
        """Give `wait_for_holders` if an earlier run has left deadlines.

        Holders may have the receipt for a message that was taken in time, while we were away.
        """
        if wait_for_holders:
            self._awaits_receipts = True
            self._task_scope.start(partial(self._await_receipts, wait_for_holders))
            self._timer.wake()
        listeners = self._store.agent_context.clock.listeners
        await self._timer.wait()  # so that an agent with no deadline does not follow the clock
        listeners.append(self._timer.wake)
        try:
            while True:
                await self._sweep()
                await self._timer.wait()
        finally:
            listeners.remove(self._timer.wake)

    def handle_commit(self, tx: MessageTransaction) -> None:
        if tx.next_deadline_at is not None:
            self._timer.wake_by(anyio.current_time() + _wait_s(tx, tx.next_deadline_at))

    async def _await_receipts(self, wait_for_holders: Callable[[], Awaitable[None]]) -> None:
        await wait_for_holders()
        self._awaits_receipts = False
        self._timer.wake()

    async def _sweep(self) -> None:
        sides = [False] if self._awaits_receipts else [False, True]

        def work(tx: MessageTransaction) -> float:
            if not deadlines_sql.has_any(tx.db, tx.agent):
                return math.inf
            sweep_inbox(tx)
            if True in sides:
                _sweep_outbox(tx)
            times = [deadlines_sql.next_look_at(tx.db, tx.agent, outgoing=side) for side in sides]
            return _wait_s(tx, min((at for at in times if at is not None), default=math.inf))

        began = anyio.current_time()
        try:
            wait_s = await self._store.run(work)
        except StorageFailed as error:
            logger.error("%s", error)
            wait_s = CHECK_INTERVAL_S
        self._timer.wake_by(began + wait_s)
        self._wake_consumers()


def sweep_inbox(tx: MessageTransaction) -> None:
    """Leave no message unread that may not be handed out. Call it after waking those that were deferred."""
    if not deadlines_sql.has_any(tx.db, tx.agent):
        return
    now = tx.clock.moment
    for row in deadlines_sql.due(tx.db, tx.agent, now, outgoing=False):
        deadline = row.deadline.as_of(now)
        if deadline.has_passed(now) and row.state in ("unread", "deferred"):
            _expire_in_inbox(tx, row)
            continue
        was_withheld = row.is_withheld and row.state == "deferred"
        is_withheld = not deadline.is_open(now) and (row.state == "unread" or was_withheld)
        if is_withheld != was_withheld:
            deadlines_sql.withhold(
                tx.db, tx.agent, row.position, tx.wall + LIFETIME_S if is_withheld else None
            )
        look_at = None if deadline.has_passed(now) else deadline.changes_at(now)
        deadlines_sql.save(
            tx.db, tx.agent, row.position, deadline, look_at, outgoing=False, is_withheld=is_withheld
        )


def expires_at(tx: MessageTransaction, position: int) -> float:
    """When a message's `ttl` runs out by our clock, or infinity if it has none."""
    if not deadlines_sql.has_any(tx.db, tx.agent):
        return math.inf
    now = tx.clock.moment
    deadline = deadlines_sql.at_positions(tx.db, [position]).get(position)
    return now.wall + deadline.as_of(now).remaining_s(now) if deadline else math.inf


def is_in_time(tx: MessageTransaction, position: int) -> bool:
    """Whether a message that was taken a while ago may still be handed to a handler."""
    now = tx.clock.moment
    deadline = deadlines_sql.at_positions(tx.db, [position]).get(position)
    return deadline is None or deadline.as_of(now).is_open(now)


def _expire_in_inbox(tx: MessageTransaction, row: DeadlineRow) -> None:
    if cancelling_sql.is_untouched(tx.db, tx.agent, row.id):
        cancelling_sql.set_verdict(tx.db, tx.agent, row.id, LetterVerdict.EXPIRED)
        reason = "its `ttl` ran out while it was unread in the recipient's inbox"
    else:
        reason = "its `ttl` ran out after a consumer had taken it and had not finished it"
    cancelling.drop_note(tx, row.id)
    outcomes.report_outcome(tx, row.peer, row.id, DeliveryStatus.EXPIRED, reason)


def _sweep_outbox(tx: MessageTransaction) -> None:
    now = tx.clock.moment
    for row in deadlines_sql.due(tx.db, tx.agent, now, outgoing=True):
        deadline = row.deadline.as_of(now)
        if deadline.has_passed(now):
            transactions.give_up(tx, [row.id], DeliveryStatus.EXPIRED, _UNACKNOWLEDGED)
        else:
            deadlines_sql.save(tx.db, tx.agent, row.position, deadline, deadline.latest, outgoing=True)


def _wait_s(tx: MessageTransaction, look_at: float) -> float:
    """How long the next sweep may wait."""
    now = tx.clock.moment
    expects_peers = now.offset_s is not None or tx.clock.steady_s < PEERS_AWAITED_S
    longest_s = SETTLING_CHECK_S if expects_peers and not now.is_settled else CHECK_INTERVAL_S
    return min(max(look_at - now.wall, 0.001), longest_s)
