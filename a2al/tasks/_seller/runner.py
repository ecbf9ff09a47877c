"""Taking each accepted task to its end: running its handler, and then settling its payment."""

import json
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
from a2al.core.backoff import Backoff
from a2al.tasks._db import queue, quotas, shop
from a2al.tasks._db.queue import StoredTask
from a2al.tasks._errors import TaskFailed
from a2al.tasks._seller.context import SellerContext, Work
from a2al.tasks._services import Job, Service
from a2al.tasks._verify import sign_deliverable
from a2al.tasks._x402 import SETTLE_TIMEOUT_S, NeverSent

SETTLE_MARGIN_S_MIN = 10  # how long a payment must still be valid when its work begins
SIGNING_RETRY_S = 5

SETTLEMENTS_AT_ONCE = 4
SETTLE_BACKOFF = Backoff(first_s=1, max_s=300)

logger = logging.getLogger("a2al.tasks")


@frozen
class _Result:
    """What a handler returned. It is wrapped because None is an output too."""

    output: Any


class TaskRunner:
    """Runs the handlers of queued tasks, and stores their signed results.

    A task runs at least once. Its handler holds one of the service's `concurrency` slots until it returns.
    """

    def __init__(self, context: SellerContext, settler: "PaymentSettler", tasks: BackgroundTasks) -> None:
        self._context = context
        self._settler = settler
        # A scope, since a commit may wake us in the turn in which the seller closes.
        self._task_scope = TaskScope(tasks)
        self._running: dict[str, anyio.CancelScope] = {}
        self._free_running = Counter[str]()  # by service
        self._is_killed = False

    async def keep_running(self, service: Service) -> None:
        """Start the service's queued tasks, one for each free slot, for as long as the seller is open."""
        slots = anyio.Semaphore(service.limits.concurrency)
        while True:
            await slots.acquire()
            claimed = await self._claim(service)
            while not claimed:
                await self._context.queue_timers[service.name].wait()
                claimed = await self._claim(service)
            task, input = claimed
            if task.is_free:
                self._free_running[service.name] += 1
            self._task_scope.start(partial(self._run, service, task, input, slots))

    async def kill(self) -> None:
        """Pause the seller, and cancel the running handlers, whose tasks go back in the queue."""

        def stop() -> None:
            self._is_killed = True
            for scope in self._running.values():
                scope.cancel()

        await self._context.run(partial(shop.set_paused, reason="killed"), stop)

    async def resume(self) -> None:
        def wake() -> None:
            self._is_killed = False
            self._context.wake_queues()

        await self._context.run(partial(quotas.resume, budget=self._context.terms.daily_budget), wake)

    async def _claim(self, service: Service) -> tuple[StoredTask, str] | None:
        """Take the service's next task from the queue, with its input.

        A service with a price may have inputs that cost nothing. Those get at most half of its slots.
        """
        free_max = max(service.limits.concurrency // 2, 1) if service.price else math.inf
        claim = partial(
            queue.claim,
            service=service.name,
            budget=self._context.terms.daily_budget,
            has_slot_for_free=self._free_running[service.name] < free_max,
        )
        return await self._context.run_until_saved(claim)

    async def _run(self, service: Service, task: StoredTask, input: str, slots: anyio.Semaphore) -> None:
        """Run one task's handler until it returns, times out or is killed, and store the outcome.

        The handler runs in an async task of its own, so that a thread which overruns fails on time.
        """
        outcomes: list[_Result | TaskFailed] = []
        deadline = anyio.current_time() + service.limits.timeout_s
        handling = anyio.CancelScope()
        waiting = anyio.CancelScope(deadline=deadline)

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
            self._context.queue_timers[service.name].wake()
        slots.release()

    async def _perform(self, service: Service, task: StoredTask, input: str) -> _Result | TaskFailed:
        if self._context.clock.has_passed(task.valid_before - SETTLE_MARGIN_S_MIN):
            return TaskFailed("The payment expired before the work could begin.", "payment_expired")
        buyer = AID(task.aid) if task.aid else None
        job = Job(
            task.id, buyer, task.attempts, task.accepted_at, self._context.agent, partial(self._spend, task)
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

    async def _spend(self, task: StoredTask, units: float) -> None:
        await self._context.run(self._context.within_budget(partial(queue.report, task=task, units=units)))

    async def _conclude(self, task: StoredTask, outcome: _Result | TaskFailed | None) -> None:
        """Store a task's outcome. With none, it was killed and goes back in the queue.

        A result waits while it cannot be signed because the clock, or the date on the agent's key, may be
        wrong.
        """

        def conclude(db: Connection, now: float) -> StoredTask | None:
            match outcome:
                case _Result() if self._context.internals.is_key_premature(now - 1):
                    return None
                case _Result() if self._key_ends_at <= now:
                    return None
                case _Result(output):
                    return queue.store_result(db, now, task, output, partial(self._sign, now))
                case TaskFailed():
                    return queue.fail(db, now, task, outcome)
            return queue.update(db, task, state="queued")

        is_first_try = True
        while True:
            if isinstance(outcome, _Result) and self._context.clock.has_passed(self._key_ends_at):
                logger.error("The agent's identity has expired, so no result that it signs would verify.")
                outcome = TaskFailed("The seller's key has expired.", "error")
            if concluded := await self._context.run_until_saved(self._context.within_budget(conclude)):
                break
            if is_first_try:
                logger.warning(
                    "The result of the task %s waits, since the agent's key is not valid by this machine's "
                    "clock. Set the clock, or rotate the key.",
                    task.id,
                )
            is_first_try = False
            await anyio.sleep(SIGNING_RETRY_S)
        self._context.observe(concluded)
        if concluded.state == "settling":
            self._task_scope.start(partial(self._settler.settle, concluded))
        elif concluded.state == "queued":
            self._context.queue_timers[task.service].wake()

    @property
    def _key_ends_at(self) -> float:
        return (self._context.internals.key_expires_at or math.inf) - 1

    def _sign(self, now: float, facts: dict[str, Any]) -> dict[str, Any]:
        facts = {**facts, "sandbox": self._context.terms.sandbox}
        return sign_deliverable(self._context.agent.identity, facts, now)


async def _call(service: Service, input: str, job: Job) -> _Result | TaskFailed:
    try:
        return _Result(await service.perform(input, job))
    except TaskFailed as failure:
        if failure.code == "invalid_output":
            logger.error("The result of %s was refused.", service.name, exc_info=failure.__cause__)
        # It is made plain here, where a fault in a subclass's `__str__` counts as the handler's.
        return TaskFailed(str(failure), str(failure.code))


class PaymentSettler:
    """Has the facilitator settle the payments of tasks whose results are ready.

    The chain takes an authorization once, so trying again cannot charge twice. But it then refuses the second
    try. So a refusal that follows a try whose end we never heard may mean "paid", and the buyer gets the
    result: the seller bears that doubt, and the ledger shows it as `unconfirmed`.
    """

    def __init__(self, context: SellerContext) -> None:
        self._context = context
        self._slots = anyio.Semaphore(SETTLEMENTS_AT_ONCE)

    async def settle(self, task: StoredTask) -> None:
        """Keep trying to settle a task's payment, until the task is done or has failed."""
        for delay_s in SETTLE_BACKOFF.delays_s():
            async with self._slots:
                task = await self._try(task)
            if task.is_finished:
                self._context.wake_queues()  # which may have waited to see whether the budget is spent
                self._context.observe(task)
                return
            await anyio.sleep(delay_s)

    async def _try(self, task: StoredTask) -> StoredTask:
        """Try once, and return the task as it then is."""
        # The doubt is stored first, in case the seller crashes before it hears the answer.
        doubted = await self._context.run_until_saved(lambda db, now: queue.update(db, task, in_doubt=True))
        try:
            if not self._context.terms.payments:
                raise NeverSent("The seller has no `payments` now.")
            with anyio.fail_after(SETTLE_TIMEOUT_S), contain_cancellation():
                answer = await self._context.terms.payments.facilitator.settle(json.loads(task.payment or ""))
            is_paid = answer["success"]
            reason = _text(answer.get("errorReason"))
            if not isinstance(is_paid, bool):
                raise TypeError(f"`success` is true or false, not {is_paid!r:.40}.")
            if not is_paid and reason == "settlement_pending":
                raise TimeoutError("The transaction is not in a block yet.")
        except Exception as error:  # noqa: BLE001, because the facilitator may be the user's code
            logger.warning("The payment for the task %s is not settled yet: %r", task.id, error)
            in_doubt = task.in_doubt or not isinstance(error, NeverSent)
            task = await self._context.run_until_saved(
                lambda db, now: queue.update(db, doubted, in_doubt=in_doubt)
            )
            if not self._context.clock.has_passed(task.valid_before):
                return task
            is_paid = False
            reason = "it expired before it could be settled"
        end: Work[StoredTask]
        if is_paid:
            end = partial(queue.deliver, task=task, charge="settled", detail=_text(answer.get("transaction")))
        elif task.in_doubt:
            logger.warning("The task %s may or may not have been paid for. Check the chain.", task.id)
            end = partial(queue.deliver, task=task, charge="unconfirmed", detail=reason)
        else:
            end = partial(
                queue.fail, task=task, failure=TaskFailed(f"The payment failed: {reason}.", "payment_failed")
            )
        return await self._context.run_until_saved(self._context.within_budget(end))


def _text(value: object) -> str:
    """Make a value from the facilitator short, and safe to store."""
    return str(value or "")[:200].encode(errors="replace").decode()
