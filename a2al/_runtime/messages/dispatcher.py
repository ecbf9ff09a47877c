"""Handing each message of an agent's inbox to one of the tasks that wait for one."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TypeVar

import anyio
import anyio.lowlevel
from attrs import Factory, define, evolve, frozen

from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.errors import AnswerTaken, StorageFailed
from a2al._db.database import StoreJob
from a2al._runtime.forwarded import call_key, current_call, process_in
from a2al._runtime.messages import expiry, history_sql, inbox_sql
from a2al._runtime.messages.inbox_sql import InboxRow, InboxState
from a2al._runtime.messages.outbox import delivery_error, unknown_id_error
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core.messages.delivery import GIVEN_UP

T = TypeVar("T")

CLOCK_CHECK_S = 60.0  # a deferred message is due by the wall clock, which may jump

logger = logging.getLogger("a2al.store")


@define(eq=False)
class _Consumer:
    """One task that waits for a message or, with `reply_to`, for an answer. `consume` has handlers."""

    reply_to: str | None
    hold: bool
    call_key: str | None
    is_handler: bool
    has_had_round: bool = False  # whether a round has ended that began after it came
    outcome: InboxRow | Exception | None = None
    changed: Notifier = Factory(Notifier)


@frozen
class _RoundResult:
    """What a round has for each consumer, and when the next deferred message is due in Unix time."""

    outcomes: dict[_Consumer, InboxRow | Exception]
    next_due_at: float | None = None


class _Takers:
    """The consumers that take new messages in the transaction that receives them, and what each has taken."""

    def __init__(self) -> None:
        self.waiting: deque[_Consumer] = deque()
        self.outcomes: dict[_Consumer, InboxRow | Exception] = {}
        self.has_left_unread = False

    def offer(self, tx: MessageTransaction, row: InboxRow) -> InboxRow:
        """Give a new message to the next consumer, if there is one. Return its row as it is to be stored."""
        if not self.waiting:
            self.has_left_unread = True
            return row
        consumer = self.waiting.popleft()
        taken = _take(tx, row, consumer)
        self.outcomes[consumer] = taken
        return taken


class Dispatcher:
    """Hands each unread message to one of the tasks that wait for one, after committing that it is taken.

    It works in rounds. A round is one transaction for all who wait, so that many consumers cost one commit.
    Only one round runs at a time. When consumers wait at an empty inbox, the transaction that receives
    messages is itself the round, and stores them as taken.
    """

    def __init__(self, store: MessageStore) -> None:
        self._store = store
        self._consumers: dict[_Consumer, None] = {}  # in the order in which they came
        self._is_running = False
        self._needs_another_round = False
        self._due_timer = WakeTimer()
        self._take_numbers = count()

    @property
    def awaited(self) -> list[str]:
        """The ids of the messages whose answers are reserved, because a task waits for them."""
        return [consumer.reply_to for consumer in self._consumers if consumer.reply_to]

    async def take(
        self, reply_to: str | None, timeout: float | None, *, hold: bool, is_handler: bool = False
    ) -> InboxRow | None:
        """Take a message, or return None at the timeout. One that is there is taken however short that is.

        No other task runs before the caller counts as waiting.
        """
        self._store.check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        deadline = math.inf if timeout is None else anyio.current_time() + timeout
        key = current_call.get().key
        if is_handler and key is None:  # an attempt is known by its key, shared or not
            key = call_key("", next(self._take_numbers))
        consumer = _Consumer(reply_to, hold, key, is_handler)
        self._consumers[consumer] = None
        try:
            self.wake()
            while consumer.outcome is None:
                self._store.check_open()
                if not consumer.has_had_round or deadline == math.inf:
                    await consumer.changed.wait()
                elif anyio.current_time() >= deadline:
                    return None
                else:
                    with anyio.CancelScope(deadline=deadline):
                        await consumer.changed.wait()
            outcome = consumer.outcome
            consumer.outcome = None
        finally:
            self._consumers.pop(consumer, None)
            self._give_back([consumer.outcome])  # in case it was cancelled just as it got a message
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def wake(self) -> None:
        """Begin a round, which sees every job submitted so far. If one is running, another follows it."""
        self._needs_another_round = self._is_running
        if self._is_running or not self._consumers or not self._store.agent_store.is_open:
            return
        self._is_running = True
        consumers = list(self._consumers)

        def work(tx: MessageTransaction) -> _RoundResult:
            consumers[:] = self._consumers  # a task may have begun to wait for an answer since the submit
            return _run_round(tx, consumers)

        self._store.submit(work, then=partial(self._finish_round, consumers), on_loop=True)

    def submit_arrivals(self, work: Callable[[MessageTransaction], T]) -> StoreJob[T]:
        """Begin a transaction that may add to the inbox. Handing over what it adds shares its commit."""
        if self._is_running or not self._consumers or self.awaited:
            job = self._store.submit(work, on_loop=True)
            self.wake()
            return job
        self._is_running = True
        takers = _Takers()

        def work_as_round(tx: MessageTransaction) -> T:
            nonlocal takers
            takers = _Takers()  # afresh, since the work may run twice
            # No new message may pass an older one, or go to anyone but a task that has asked for it.
            if not self.awaited and not inbox_sql.has_unread(tx.db, tx.agent, tx.wall):
                takers.waiting.extend(self._consumers)
            tx.offer = takers.offer
            return work(tx)

        def finish(job: StoreJob[T]) -> None:
            outcomes = {} if job.error else takers.outcomes  # the error is for the sender, not for consumers
            self._needs_another_round |= takers.has_left_unread
            self._end_round(list(outcomes), _RoundResult(outcomes))

        return self._store.submit(work_as_round, then=finish, on_loop=True)

    async def keep_waking(self) -> None:
        """Begin a round whenever a deferred message is due."""
        while True:
            await self._due_timer.wait()
            self.wake()

    def handle_commit(self, tx: MessageTransaction) -> None:
        """Fail the tasks that wait for the answer to a message that has been given up."""
        given_up = {id: sent for id, sent in tx.status_changes.items() if sent.status in GIVEN_UP}
        if given_up:
            for consumer in list(self._consumers):
                if consumer.reply_to in given_up:
                    self._notify(consumer, delivery_error(given_up[consumer.reply_to]))

    def close(self) -> None:
        for consumer in self._consumers:
            consumer.changed.notify()

    def _finish_round(self, consumers: list[_Consumer], job: StoreJob[_RoundResult]) -> None:
        result: _RoundResult = _RoundResult(dict.fromkeys(consumers, job.error)) if job.error else job.result
        self._end_round(consumers, result)

    def _end_round(self, consumers: list[_Consumer], result: _RoundResult) -> None:
        outcomes = result.outcomes
        self._give_back([outcomes[consumer] for consumer in outcomes if consumer not in self._consumers])
        for consumer in consumers:
            if consumer in self._consumers and (consumer in outcomes or not consumer.has_had_round):
                consumer.has_had_round = True
                self._notify(consumer, outcomes.get(consumer))
        if result.next_due_at is not None:
            wait_s = min(max(result.next_due_at - self._store.environment.wall(), 0.001), CLOCK_CHECK_S)
            self._due_timer.wake_by(anyio.current_time() + wait_s)
        self._is_running = False
        if self._needs_another_round:
            self.wake()

    def _notify(self, consumer: _Consumer, outcome: InboxRow | Exception | None) -> None:
        if outcome is not None:
            consumer.outcome = outcome
            del self._consumers[consumer]
        consumer.changed.notify()

    def _give_back(self, outcomes: Sequence[InboxRow | Exception | None]) -> None:
        """Make unread again the messages that were taken for consumers which have gone."""
        rows = [outcome for outcome in outcomes if isinstance(outcome, InboxRow)]
        if not rows:
            return

        def work(tx: MessageTransaction) -> None:
            for row in rows:
                unread = evolve(row, state="unread", attempts=row.attempts - 1, taken_by=None, handling=None)
                inbox_sql.save_take(tx.db, tx.agent, unread)

        def log_failure(job: StoreJob[None]) -> None:
            if isinstance(job.error, StorageFailed):
                logger.error("%d messages stay taken, and `inbox.list` has them. %s", len(rows), job.error)

        self._store.submit(work, then=log_failure)
        self.wake()


def _run_round(tx: MessageTransaction, consumers: list[_Consumer]) -> _RoundResult:
    """Share out the unread messages. The consumers that wait for an answer go first."""
    next_due_at = inbox_sql.wake_due(tx.db, tx.agent, tx.wall)
    expiry.sweep_inbox(tx)
    outcomes: dict[_Consumer, InboxRow | Exception] = {}
    askers: dict[str, list[_Consumer]] = {}  # by the id of their question
    for consumer in consumers:
        if consumer.reply_to:
            askers.setdefault(consumer.reply_to, []).append(consumer)
    if askers:
        for row in inbox_sql.unread_answers(tx.db, tx.agent, askers):
            if row.answers and askers[row.answers]:
                asker = askers[row.answers].pop(0)
                outcomes[asker] = _mark_taken(tx, row, asker)
    for id, unanswered in askers.items():
        for asker in unanswered:
            error = None if asker.has_had_round else _why_not_wait(tx, id)
            if error:
                outcomes[asker] = error
    others = [consumer for consumer in consumers if not consumer.reply_to]
    handlers = [consumer for consumer in others if consumer.is_handler]
    if handlers and _share_out_around_suspects(tx, handlers, outcomes):
        others = [consumer for consumer in others if not consumer.is_handler]
    for consumer, row in zip(others, inbox_sql.unread(tx.db, tx.agent, len(others)), strict=False):
        outcomes[consumer] = _mark_taken(tx, row, consumer)
    return _RoundResult(outcomes, next_due_at)


def _share_out_around_suspects(
    tx: MessageTransaction, handlers: list[_Consumer], outcomes: dict[_Consumer, InboxRow | Exception]
) -> bool:
    """Serve the handlers if the inbox has suspects, and return whether it has.

    Suspects go first, and only one is out at a time. The process that has it gets nothing else meanwhile.
    """
    takers = inbox_sql.takers_of_suspects(tx.db, tx.agent)
    if not takers:
        suspect = inbox_sql.next_suspect(tx.db, tx.agent)
        if suspect is None:
            return False
        outcomes[handlers[0]] = _mark_taken(tx, suspect, handlers[0])
        takers = [handlers[0].call_key]
    busy = {process_in(key) for key in takers}
    free = [handler for handler in handlers if process_in(handler.call_key) not in busy]
    for handler, row in zip(free, inbox_sql.unread_but_suspects(tx.db, tx.agent, len(free)), strict=False):
        outcomes[handler] = _mark_taken(tx, row, handler)
    return True


def _mark_taken(tx: MessageTransaction, row: InboxRow, consumer: _Consumer) -> InboxRow:
    """Take a message that is in the inbox already."""
    row = _take(tx, row, consumer)
    inbox_sql.save_take(tx.db, tx.agent, row)
    return row


def _take(tx: MessageTransaction, row: InboxRow, consumer: _Consumer) -> InboxRow:
    """Return the message's row as it is once taken, which is left for the caller to store."""
    if row.answers:
        inbox_sql.set_answer_taken(tx.db, tx.agent, row.answers, by_other=not consumer.reply_to)
    state: InboxState = "held" if consumer.hold else "taken"
    if consumer.is_handler:
        row = evolve(row, handling="waiting" if row.suspicion else "together")
        row = evolve(row, expires_at=expiry.expires_at(tx, row.position))
    return evolve(row, state=state, attempts=row.attempts + 1, taken_by=consumer.call_key)


def _why_not_wait(tx: MessageTransaction, id: str) -> Exception | None:
    """The error for a task that would wait in vain for an answer to this message."""
    sent = history_sql.find_sent(tx.db, tx.agent, id)
    if sent is None:
        return unknown_id_error(id)
    if inbox_sql.is_answer_taken(tx.db, tx.agent, id):
        return AnswerTaken(
            f"Another consumer of the inbox has taken the answer to {id}. "
            "An answer is reserved only while `notes.ask` or `receive(reply_to=)` is waiting for it.",
            id,
        )
    return delivery_error(sent) if sent.status in GIVEN_UP else None
