"""Handing each unread message to one of the tasks that wait for one, after committing that it is taken."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import anyio
import anyio.lowlevel
from attrs import Factory, define, evolve

from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.errors import AnswerTaken, StorageFailed
from a2al._db.database import Job
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import history_sql, inbox_sql
from a2al._runtime.messages.inbox_sql import Item
from a2al._runtime.messages.outbox import failure, unknown
from a2al.core.messages.delivery import GIVEN_UP

CLOCK_CHECK_S = 60.0  # a deferred message is due by the wall clock, which may jump

logger = logging.getLogger("a2al.store")

_Outcomes = dict["_Consumer", Item | Exception]


@define(eq=False)
class _Consumer:
    reply_to: str | None
    hold: bool
    looked: bool = False  # whether a round has ended that began after it came
    outcome: Item | Exception | None = None
    changed: Notifier = Factory(Notifier)


class Dispatcher:
    """One round runs at a time, for all who wait, so that many consumers cost one commit."""

    def __init__(self, agent_store: AgentStore) -> None:
        self._agent_store = agent_store
        self._takers: dict[_Consumer, None] = {}
        self._running = self._stale = False
        self._due = WakeTimer()
        agent_store.listeners.append(self._handle_change)

    @property
    def awaited(self) -> list[str]:
        """The ids of the messages whose answers are reserved, because a task waits for them."""
        return [taker.reply_to for taker in self._takers if taker.reply_to]

    async def take(self, reply_to: str | None, timeout: float | None, *, hold: bool) -> Item | None:
        """None at the timeout. What is waiting is taken however short that is.

        No other task runs before the caller counts as waiting.
        """
        self._agent_store.check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        deadline = math.inf if timeout is None else anyio.current_time() + timeout
        self._takers[taker := _Consumer(reply_to, hold)] = None
        try:
            self.stir()
            while taker.outcome is None:
                self._agent_store.check_open()
                if not taker.looked or deadline == math.inf:
                    await taker.changed.wait()
                elif anyio.current_time() >= deadline:
                    return None
                else:
                    with anyio.CancelScope(deadline=deadline):
                        await taker.changed.wait()
            outcome, taker.outcome = taker.outcome, None
        finally:
            self._takers.pop(taker, None)
            self._give_back([taker.outcome])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def stir(self) -> None:
        """Begin a round, which sees every job submitted so far."""

        def work(change: Transaction) -> tuple[_Outcomes, float | None]:
            takers[:] = self._takers  # a task may have begun to wait for an answer since the round began
            return _share_out(takers, change)

        self._stale = self._running
        if self._takers and not self._running and self._agent_store.is_open:
            self._running, takers = True, list(self._takers)
            self._agent_store.submit(work, partial(self._finish_round, takers), on_loop=True)

    async def keep_time(self) -> None:
        while True:
            await self._due.wait()
            self.stir()

    def close(self) -> None:
        for taker in self._takers:
            taker.changed.notify()

    def _finish_round(self, takers: list[_Consumer], job: Job[tuple[_Outcomes, float | None]]) -> None:
        outcomes, due_at = (dict.fromkeys(takers, job.error), None) if job.error else job.result
        self._give_back([outcome for taker, outcome in outcomes.items() if taker not in self._takers])
        for taker in takers:
            if taker in self._takers and (taker in outcomes or not taker.looked):
                taker.looked = True
                self._tell(taker, outcomes.get(taker))
        if due_at is not None:
            wait_s = min(max(due_at - self._agent_store.environment.wall(), 0.001), CLOCK_CHECK_S)
            self._due.wake_by(anyio.current_time() + wait_s)
        self._running = False
        if self._stale:
            self.stir()

    def _tell(self, taker: _Consumer, outcome: Item | Exception | None) -> None:
        if outcome is not None:
            taker.outcome = outcome
            del self._takers[taker]
        taker.changed.notify()

    def _give_back(self, outcomes: Sequence[Item | Exception | None]) -> None:
        """Undo takes whose callers have gone."""

        def undo(change: Transaction) -> None:
            for item in items:
                inbox_sql.set_state(change.db, change.agent, item.position, "unread", item.attempts - 1)

        def check(job: Job[None]) -> None:
            if isinstance(job.error, StorageFailed):
                logger.error("%d messages stay taken, and `inbox.list` has them. %s", len(items), job.error)

        if items := [outcome for outcome in outcomes if isinstance(outcome, Item)]:
            self._agent_store.submit(undo, check)
            self.stir()

    def _handle_change(self, change: Transaction) -> None:
        if failed := {id: sent for id, sent in change.moved.items() if sent.status in GIVEN_UP}:
            for taker in list(self._takers):
                if taker.reply_to and (sent := failed.get(taker.reply_to)):
                    self._tell(taker, failure(sent))


def _share_out(takers: list[_Consumer], change: Transaction) -> tuple[_Outcomes, float | None]:
    """Those who wait for an answer go first. Also return when the next deferred message is due."""

    def give(taker: _Consumer, item: Item) -> None:
        outcomes[taker] = item = evolve(
            item, state="held" if taker.hold else "taken", attempts=item.attempts + 1
        )
        inbox_sql.set_state(db, agent, item.position, item.state, item.attempts)
        if item.answers:
            inbox_sql.set_answer_taken(db, agent, item.answers, by_other=not taker.reply_to)

    db, agent = change.db, change.agent
    due_at, outcomes = inbox_sql.wake_due(db, agent, change.wall), _Outcomes()
    askers: dict[str, list[_Consumer]] = {}
    for taker in takers:
        if taker.reply_to:
            askers.setdefault(taker.reply_to, []).append(taker)
    for item in inbox_sql.unread_answers(db, agent, askers) if askers else ():
        if item.answers and askers[item.answers]:
            give(askers[item.answers].pop(0), item)
    for id, taker in [(id, taker) for id, left in askers.items() for taker in left if not taker.looked]:
        if refusal := _why_not_wait(change, id):
            outcomes[taker] = refusal
    others = [taker for taker in takers if not taker.reply_to]
    for taker, item in zip(others, inbox_sql.unread(db, agent, len(others)), strict=False):
        give(taker, item)
    return outcomes, due_at


def _why_not_wait(change: Transaction, id: str) -> Exception | None:
    """The error for a task that would wait in vain for an answer to this message."""
    sent = history_sql.find_sent(change.db, change.agent, id)
    if sent is None:
        return unknown(id)
    if inbox_sql.is_answer_taken(change.db, change.agent, id):
        return AnswerTaken(
            f"Another consumer of the inbox has taken the answer to {id}. "
            "An answer is reserved only while `notes.ask` or `receive(reply_to=)` is waiting for it.",
            id,
        )
    return failure(sent) if sent.status in GIVEN_UP else None
