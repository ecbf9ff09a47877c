"""Handing a task's outcome to its buyer: when it asks, or by a note if it has gone."""

import hmac
import json
import logging
from sqlite3 import Connection
from typing import Any

import anyio

from a2al import A2ALError
from a2al._app_support import canonical_json
from a2al.tasks._db import queue, shop
from a2al.tasks._db.queue import StoredTask
from a2al.tasks._errors import Refused
from a2al.tasks._seller.context import NOTE_RETRY_S, SellerContext
from a2al.tasks._wire import NOTE_KIND

logger = logging.getLogger("a2al.tasks")


class ResultDelivery:
    """Shows buyers their tasks and results, and sends a note to one that has not come for its result."""

    def __init__(self, context: SellerContext) -> None:
        self._context = context

    def check_token(self, task_id: str, token: str) -> None:
        """Raise `Refused` unless this is the task's read token. An unknown task gets the same refusal."""
        if not hmac.compare_digest(token.encode(), self._context.read_token(task_id).encode()):
            message = "This needs the task's read token, as `Authorization: Bearer <token>`."
            raise Refused(message, "unauthorized", 401)

    def ticket(self, task: StoredTask) -> dict[str, Any]:
        return {**status(task), "read_token": self._context.read_token(task.id)}

    async def task(self, id: str, wait_s: float) -> StoredTask:
        """Return a task as soon as it has finished, or else as it is after `wait_s`."""
        ending = self._context.ending(id)
        task = await self._read_task(id)
        if task.is_finished or not wait_s:
            return task
        with anyio.move_on_after(wait_s):
            await ending.wait()
        return await self._read_task(id)

    async def deliverable(
        self, id: str, wait_s: float, *, keep: bool = False
    ) -> tuple[StoredTask, dict[str, Any]]:
        """Return a finished task and its signed result. One that is unfinished or failed raises `Refused`.

        A buyer that asks after the end needs no note. One that asked before it may have gone since. With
        `keep` the result still counts as uncollected, until `mark_collected`.
        """

        def hand_over(db: Connection, now: float) -> dict[str, Any]:
            is_collected = not keep or task.state == "failed"
            if is_collected and asked_of.note_at:
                queue.update(db, task, note_at=None)
            if is_collected and task.retry_key:
                queue.update(db, task, retry_key=None)
            return queue.deliverable(db, task.id) if task.state == "done" else {}

        asked_of = await self._read_task(id)
        task = asked_of
        if wait_s and not task.is_finished:
            task = await self.task(id, wait_s)
        if not task.is_finished:
            raise Refused(f"The task is {task.state}. Ask again, with `?wait=30`.", "not_ready", 409)
        document = await self._context.run(hand_over)
        if not document:
            raise Refused(task.error or "", task.error_code or "", 410)
        return task, document

    async def mark_collected(self, id: str) -> StoredTask:
        """Store that the buyer has the result: it needs no note, and an equal purchase is no retry."""
        task = await self._read_task(id)
        if not task.is_finished:
            raise Refused(f"The task is {task.state}, so it has no result yet.", "not_ready", 409)
        if task.note_at or task.retry_key:
            await self._context.run(lambda db, now: queue.update(db, task, note_at=None, retry_key=None))
        return task

    async def lines(self, id: str) -> list[dict[str, Any]]:
        return await self._context.run(lambda db, now: shop.ledger_of_task(db, id), on_loop=False)

    async def keep_sending_notes(self) -> None:
        """Send each note when it is due, for as long as the seller is open."""
        while True:
            task = await self._context.run_until_saved(lambda db, now: queue.next_note_due(db))
            if task and task.aid and task.note_at and not self._context.note_wait_s(task.note_at):
                await self._send_note(task, task.aid)
                continue
            if task:
                self._context.observe(task)
            await self._context.note_timer.wait()

    async def _send_note(self, task: StoredTask, buyer: str) -> None:
        """Send the buyer its ticket. A crash before that is stored has it sent twice."""
        facts = {
            "kind": NOTE_KIND,
            "task_id": task.id,
            "service": task.service,
            "state": task.state,
            "input_hash": task.input_hash,
            "read_token": self._context.read_token(task.id),
        }
        again_at = None
        try:
            await self._context.agent.notes.send(buyer, json.dumps(facts))
        except A2ALError as error:
            logger.warning("The note for the task %s is put off: %s", task.id, error)
            again_at = self._context.environment.wall() + NOTE_RETRY_S
        await self._context.run_until_saved(lambda db, now: queue.update(db, task, note_at=again_at))

    async def _read_task(self, id: str) -> StoredTask:
        task = await self._context.run(lambda db, now: queue.find(db, id))
        self._context.observe(task)
        return task


def status(task: StoredTask) -> dict[str, Any]:
    """A task's state as its buyer is shown it."""
    return {
        "task_id": task.id,
        "service": task.service,
        "state": task.state,
        "accepted_at": canonical_json.timestamp(task.accepted_at),
        "input_hash": task.input_hash,
        "price": task.price,
        "charge": task.charge,
        "transaction": task.settlement,
        "error": task.error_code,
        "message": task.error,
    }


def settlement(task: StoredTask) -> dict[str, Any] | None:
    """x402's confirmation that the task's payment went through, or None if it has not."""
    if task.charge != "settled":
        return None
    network = json.loads(task.payment or "")["paymentRequirements"]["network"]
    return {"success": True, "transaction": task.settlement, "network": network, "payer": task.payer}
