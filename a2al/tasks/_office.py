"""What the parts of an open seller share: its terms, its books, and word of what has changed in them."""

import hmac
import logging
from collections.abc import Callable
from sqlite3 import Connection
from typing import TypeVar

import anyio

from a2al import Agent
from a2al._base.concurrency import WakeTimer
from a2al._base.environment import Environment
from a2al._db.database import Store
from a2al.tasks._books import quotas
from a2al.tasks._books.queue import Task
from a2al.tasks._terms import Terms

NOTE_RETRY_S = 60

T = TypeVar("T")
Work = Callable[[Connection, float], T]  # given the wall time at which it runs

logger = logging.getLogger("a2al.tasks")


class Office:
    def __init__(
        self, terms: Terms, agent: Agent, store: Store, environment: Environment, secret: bytes
    ) -> None:
        self.terms = terms
        self.agent = agent
        self.agent_context = agent._services.agent_context
        self.clock = self.agent_context.clock
        self.environment = environment
        self.work_waits = {name: WakeTimer() for name in terms.services}
        self.note_waits = WakeTimer()
        self._store = store
        self._secret = secret
        self._endings: dict[str, anyio.Event] = {}

    async def run(
        self, work: Work[T], then: Callable[[], object] | None = None, *, on_loop: bool = True
    ) -> T:
        return await self._store.run(lambda db: work(db, self.environment.wall()), then, on_loop=on_loop)

    async def run_until_saved(self, work: Work[T]) -> T:
        return await self._store.run_until_saved(lambda db: work(db, self.environment.wall()), on_loop=True)

    def within_budget(self, work: Work[T]) -> Work[T]:
        """The work, and then a pause if it has spent a budget."""

        def run(db: Connection, now: float) -> T:
            result = work(db, now)
            if reason := quotas.pause_if_spent(db, now, self.terms.daily_budget):
                what = "Free work" if reason == "free_budget" else "The seller"
                logger.warning("%s has spent the day's budget, and is paused until it is resumed.", what)
            return result

        return run

    def wake_queues(self) -> None:
        for timer in self.work_waits.values():
            timer.wake()

    def new_id(self) -> str:
        return self.environment.random.randbytes(16).hex()

    def read_token(self, task_id: str) -> str:
        """Made from a secret, so that a retry can be given it again and no task's row holds it."""
        return hmac.digest(self._secret, task_id.encode(errors="replace"), "sha256").hex()

    def ending(self, task_id: str) -> anyio.Event:
        """Take it before reading the task, and then call `observe`."""
        return self._endings.setdefault(task_id, anyio.Event())

    def observe(self, task: Task) -> None:
        if task.is_finished and (ending := self._endings.pop(task.id, None)):
            ending.set()
        if task.note_at:
            self.note_waits.wake_by(anyio.current_time() + self.note_wait_s(task.note_at))

    def note_wait_s(self, note_at: float) -> float:
        """How long until a note is due. One that a fast clock has put too far ahead is due now."""
        wait_s = note_at - self.environment.wall()
        return wait_s if 0 < wait_s <= NOTE_RETRY_S + 1 else 0
