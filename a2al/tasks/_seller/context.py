"""What the parts of an open seller share."""

import hmac
import logging
from collections.abc import Callable
from sqlite3 import Connection
from typing import TypeVar

import anyio

from a2al import Agent
from a2al._app_support.agent_internals import AgentInternals
from a2al._base.concurrency import WakeTimer
from a2al._db.database import Store
from a2al.tasks._db import quotas
from a2al.tasks._db.queue import StoredTask
from a2al.tasks._services import SellerTerms

NOTE_RETRY_S = 60

T = TypeVar("T")
Work = Callable[[Connection, float], T]  # given the wall time at which it runs

logger = logging.getLogger("a2al.tasks")


class SellerContext:
    """An open seller's terms, agent and database, and the timers by which its parts wake each other."""

    def __init__(
        self, terms: SellerTerms, agent: Agent, internals: AgentInternals, store: Store, secret: bytes
    ) -> None:
        self.terms = terms
        self.agent = agent
        self.internals = internals
        self.clock = internals.clock
        self.environment = internals.environment
        # Each is woken when a task of its service may be able to start.
        self.queue_timers = {name: WakeTimer() for name in terms.services}
        self.note_timer = WakeTimer()  # woken when a note to a buyer is due
        self._store = store
        self._secret = secret
        self._endings: dict[str, anyio.Event] = {}

    async def run(
        self, work: Work[T], then: Callable[[], object] | None = None, *, on_loop: bool = True
    ) -> T:
        """Run the work in one transaction, and call `then` when it is committed.

        Work that may touch many rows passes `on_loop=False`, so that it does not hold up the event loop.
        """
        return await self._store.run(lambda db: work(db, self.environment.wall()), then, on_loop=on_loop)

    async def run_until_saved(self, work: Work[T]) -> T:
        """Run the work in one transaction, and again for as long as the disk fails."""
        return await self._store.run_until_saved(lambda db: work(db, self.environment.wall()), on_loop=True)

    def within_budget(self, work: Work[T]) -> Work[T]:
        """Wrap work so that its transaction also pauses the seller, if the work has spent a budget."""

        def run(db: Connection, now: float) -> T:
            result = work(db, now)
            if reason := quotas.pause_if_spent(db, now, self.terms.daily_budget):
                what = "Free work" if reason == "free_budget" else "The seller"
                logger.warning("%s has spent the day's budget, and is paused until it is resumed.", what)
            return result

        return run

    def wake_queues(self) -> None:
        for timer in self.queue_timers.values():
            timer.wake()

    def new_id(self) -> str:
        return self.environment.random.randbytes(16).hex()

    def read_token(self, task_id: str) -> str:
        """The token that opens a task to its buyer.

        It is made from a secret, so that a retry can be given it again and no task's row holds it.
        """
        return hmac.digest(self._secret, task_id.encode(errors="replace"), "sha256").hex()

    def ending(self, task_id: str) -> anyio.Event:
        """An event that is set when the task ends.

        Take it before reading the task, so that no end is missed, and then pass what was read to `observe`.
        """
        return self._endings.setdefault(task_id, anyio.Event())

    def observe(self, task: StoredTask) -> None:
        """Wake those who await a task's end, and schedule its note. Call it with each task that is read."""
        if task.is_finished and task.id in self._endings:
            self._endings.pop(task.id).set()
        if task.note_at:
            self.note_timer.wake_by(anyio.current_time() + self.note_wait_s(task.note_at))

    def note_wait_s(self, note_at: float) -> float:
        """How long until a note is due. One that a fast clock has put too far ahead is due now."""
        wait_s = note_at - self.environment.wall()
        return wait_s if 0 < wait_s <= NOTE_RETRY_S + 1 else 0
