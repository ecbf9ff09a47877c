"""Running the queue. A task runs at least once, and its handler holds one of its service's places."""

import logging
import math
from collections import Counter
from functools import partial
from sqlite3 import Connection
from typing import Any

import anyio
from attrs import frozen

from a2al import AID
from a2al._base.concurrency import BackgroundTasks, TaskScope, contain_cancellation, open_tasks
from a2al.core.identity.delegation import is_ahead
from a2al.tasks import _evidence as evidence
from a2al.tasks._books import queue, quotas, shop
from a2al.tasks._books.queue import Task
from a2al.tasks._cashier import Cashier
from a2al.tasks._errors import TaskFailed
from a2al.tasks._job import Job
from a2al.tasks._office import Office
from a2al.tasks._services import Service

SETTLING_S_MIN = 10
SIGNING_PAUSE_S = 5

logger = logging.getLogger("a2al.tasks")


@frozen
class _Result:
    output: Any


class Workshop:
    def __init__(self, office: Office, cashier: Cashier, tasks: BackgroundTasks) -> None:
        self._office = office
        self._cashier = cashier
        self._task_scope = TaskScope(
            tasks
        )  # since a commit may wake us in the turn in which the seller closes
        self._running: dict[str, anyio.CancelScope] = {}
        self._free_running = Counter[str]()  # by service
        self._is_killed = False

    async def keep_running(self, service: Service) -> None:
        places = anyio.Semaphore(service.limits.concurrency)
        while True:
            await places.acquire()
            while not (claimed := await self._claim(service)):
                await self._office.work_waits[service.name].wait()
            task, input = claimed
            if task.is_free:
                self._free_running[service.name] += 1
            self._task_scope.start(partial(self._run, service, task, input, places))

    async def kill(self) -> None:
        def stop() -> None:
            self._is_killed = True
            for scope in self._running.values():
                scope.cancel()

        await self._office.run(partial(shop.set_paused, reason="killed"), stop)

    async def resume(self) -> None:
        def wake() -> None:
            self._is_killed = False
            self._office.wake_queues()

        await self._office.run(partial(quotas.resume, budget=self._office.terms.daily_budget), wake)

    async def _claim(self, service: Service) -> tuple[Task, str] | None:
        """A service with a price may have inputs that cost nothing. Those get at most half of its places."""
        free_max = max(service.limits.concurrency // 2, 1) if service.price else math.inf
        claim = partial(
            queue.claim,
            service=service.name,
            budget=self._office.terms.daily_budget,
            has_place_for_free=self._free_running[service.name] < free_max,
        )
        return await self._office.run_until_saved(claim)

    async def _run(self, service: Service, task: Task, input: str, places: anyio.Semaphore) -> None:
        """The handler has a task of its own, so that a thread which overruns fails on time."""
        outcomes: list[_Result | TaskFailed] = []
        handling, waiting = anyio.CancelScope(), anyio.CancelScope()
        waiting.deadline = deadline = anyio.current_time() + service.limits.timeout_s

        async def handle() -> None:
            with handling:
                outcomes.append(await self._perform(service, task, input))
                waiting.cancel()

        async with open_tasks() as tasks:
            if not self._is_killed:
                self._running[task.id] = waiting
                tasks.start(handle)
                with waiting:
                    await anyio.sleep_forever()
                del self._running[task.id]
                handling.cancel()
            if not outcomes and anyio.current_time() >= deadline:
                outcomes.append(TaskFailed(f"It took over {service.limits.timeout_s:g} s.", "timeout"))
            await self._conclude(task, outcomes[0] if outcomes else None)
        if task.is_free:
            self._free_running[service.name] -= 1
            self._office.work_waits[service.name].wake()
        places.release()

    async def _perform(self, service: Service, task: Task, input: str) -> _Result | TaskFailed:
        if self._office.clock.has_passed(task.valid_before - SETTLING_S_MIN):
            return TaskFailed("The payment expired before the work could begin.", "payment_expired")
        buyer = AID(task.aid) if task.aid else None
        job = Job(
            task.id, buyer, task.attempts, task.accepted_at, self._office.agent, partial(self._spend, task)
        )
        try:
            with contain_cancellation():
                return await _call(service, input, job)
        except (anyio.get_cancelled_exc_class(), KeyboardInterrupt):
            raise
        except BaseException as error:  # such as SystemExit, or a group that also holds our cancellation
            if isinstance(error, BaseExceptionGroup) and error.subgroup(KeyboardInterrupt):
                raise KeyboardInterrupt from error
            logger.exception("The handler of %s failed on the task %s.", service.name, task.id)
            return TaskFailed("The seller's program failed. Its log has the cause.", "error")

    async def _spend(self, task: Task, units: float) -> None:
        await self._office.run(self._office.within_budget(partial(queue.report, task=task, units=units)))

    async def _conclude(self, task: Task, outcome: _Result | TaskFailed | None) -> None:
        """A result that cannot be signed, by a clock or with a key's date that may be wrong, waits."""

        def conclude(db: Connection, now: float) -> Task | None:
            match outcome:
                case _Result() if is_ahead(self._office.agent_context.grant.issued_at, now - 1):
                    return None
                case _Result() if self._key_ends_at <= now:
                    return None
                case _Result(output):
                    return queue.hold_result(db, now, task, output, partial(self._seal, now))
                case TaskFailed():
                    return queue.fail(db, now, task, outcome)
            return queue.update(db, task, state="queued")

        is_first_try = True
        while True:
            if isinstance(outcome, _Result) and self._office.clock.has_passed(self._key_ends_at):
                logger.error("The agent's identity has expired, so no result that it signs would verify.")
                outcome = TaskFailed("The seller's key has expired.", "error")
            if concluded := await self._office.run_until_saved(self._office.within_budget(conclude)):
                break
            if is_first_try:
                logger.warning(
                    "The result of the task %s waits, since the agent's key is not valid by this machine's "
                    "clock. Set the clock, or rotate the key.",
                    task.id,
                )
            is_first_try = False
            await anyio.sleep(SIGNING_PAUSE_S)
        self._office.observe(concluded)
        if concluded.state == "settling":
            self._task_scope.start(partial(self._cashier.settle, concluded))
        elif concluded.state == "queued":
            self._office.work_waits[task.service].wake()

    @property
    def _key_ends_at(self) -> float:
        return (self._office.agent_context.grant.expires_at or math.inf) - 1

    def _seal(self, now: float, facts: dict[str, Any]) -> dict[str, Any]:
        facts = {**facts, "sandbox": self._office.terms.sandbox}
        return evidence.seal(self._office.agent.identity, facts, now)


async def _call(service: Service, input: str, job: Job) -> _Result | TaskFailed:
    try:
        return _Result(await service.perform(input, job))
    except TaskFailed as failure:
        if failure.code == "invalid_output":
            logger.error("The result of %s was refused.", service.name, exc_info=failure.__cause__)
        return TaskFailed(str(failure), str(failure.code))  # here, where a subclass's fault is the handler's
