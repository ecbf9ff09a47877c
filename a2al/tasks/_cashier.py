"""Settling. The chain takes an authorization once, so trying again cannot charge twice.

But it then refuses the second try. So a refusal that follows a try whose end we never heard may mean "paid",
and the buyer gets the result: the seller bears that doubt, and the ledger shows it as `unconfirmed`.
"""

import json
import logging
from functools import partial

import anyio

from a2al._base.concurrency import contain_cancellation
from a2al.tasks._books import queue
from a2al.tasks._books.queue import Task
from a2al.tasks._errors import TaskFailed
from a2al.tasks._office import Office, Work
from a2al.tasks._payments import FACILITATOR_S, NeverSent

AT_ONCE_MAX = 4
PAUSES_S = 1, 300

logger = logging.getLogger("a2al.tasks")


class Cashier:
    def __init__(self, office: Office) -> None:
        self._office = office
        self._places = anyio.Semaphore(AT_ONCE_MAX)

    async def settle(self, task: Task) -> None:
        pause = PAUSES_S[0]
        while True:
            async with self._places:
                task = await self._try(task)
            if task.is_finished:
                self._office.wake_queues()  # which may have waited to see whether the budget is spent
                return self._office.observe(task)
            await anyio.sleep(pause)
            pause = min(2 * pause, PAUSES_S[1])

    async def _try(self, task: Task) -> Task:
        doubted = await self._office.run_until_saved(lambda db, now: queue.update(db, task, in_doubt=True))
        try:
            if not self._office.terms.payments:
                raise NeverSent("The seller has no `payments` now.")
            with anyio.fail_after(FACILITATOR_S), contain_cancellation():
                answer = await self._office.terms.payments.facilitator.settle(json.loads(task.payment or ""))
            is_paid, reason = answer["success"], _text(answer.get("errorReason"))
            if not isinstance(is_paid, bool):
                raise TypeError(f"`success` is true or false, not {is_paid!r:.40}.")
            if not is_paid and reason == "settlement_pending":
                raise TimeoutError("The transaction is not in a block yet.")
        except Exception as error:  # noqa: BLE001, because the facilitator may be the user's code
            logger.warning("The payment for the task %s is not settled yet: %r", task.id, error)
            in_doubt = task.in_doubt or not isinstance(error, NeverSent)
            task = await self._office.run_until_saved(
                lambda db, now: queue.update(db, doubted, in_doubt=in_doubt)
            )
            if not self._office.clock.has_passed(task.valid_before):
                return task
            is_paid, reason = False, "it expired before it could be settled"
        end: Work[Task]
        if is_paid:
            end = partial(queue.deliver, task=task, charge="settled", detail=_text(answer.get("transaction")))
        elif task.in_doubt:
            logger.warning("The task %s may or may not have been paid for. Check the chain.", task.id)
            end = partial(queue.deliver, task=task, charge="unconfirmed", detail=reason)
        else:
            end = partial(
                queue.fail, task=task, failure=TaskFailed(f"The payment failed: {reason}.", "payment_failed")
            )
        return await self._office.run_until_saved(self._office.within_budget(end))


def _text(value: object) -> str:
    return str(value or "")[:200].encode(errors="replace").decode()
