"""Handing a task's outcome to its buyer: when it asks, or by a note if it has gone."""

import hmac
import json
import logging
from functools import partial
from sqlite3 import Connection
from typing import Any

import anyio

from a2al import A2ALError
from a2al._app_support import canonical_json as documents
from a2al.tasks._books import ledger, queue
from a2al.tasks._books.queue import Task
from a2al.tasks._errors import Refused
from a2al.tasks._office import NOTE_RETRY_S, Office

NOTE_KIND = "a2al.tasks"

logger = logging.getLogger("a2al.tasks")


class Pickup:
    def __init__(self, office: Office) -> None:
        self._office = office

    def check_token(self, task_id: str, token: str) -> None:
        """A task that does not exist is refused in the same words."""
        if not hmac.compare_digest(token.encode(), self._office.read_token(task_id).encode()):
            message = "This needs the task's read token, as `Authorization: Bearer <token>`."
            raise Refused(message, "unauthorized", 401)

    def ticket(self, task: Task) -> dict[str, Any]:
        return {**status(task), "read_token": self._office.read_token(task.id)}

    async def task(self, id: str, wait_s: float) -> Task:
        """As soon as it has finished, or else as it is after that long."""
        ending = self._office.ending(id)
        task = await self._look(id)
        if task.is_finished or not wait_s:
            return task
        with anyio.move_on_after(wait_s):
            await ending.wait()
        return await self._look(id)

    async def deliverable(self, id: str, wait_s: float, *, keep: bool = False) -> tuple[Task, dict[str, Any]]:
        """A buyer that asks after the end needs no note. One that asked before it may have gone since.

        With `keep` the result still counts as uncollected, until `mark_collected`.
        """

        def hand_over(db: Connection, now: float) -> dict[str, Any]:
            is_collected = not keep or task.state == "failed"
            if is_collected and asked_of.note_at:
                queue.update(db, task, note_at=None)
            if is_collected and task.retry_key:
                queue.update(db, task, retry_key=None)
            return queue.deliverable(db, task.id) if task.state == "done" else {}

        task = asked_of = await self._look(id)
        if wait_s and not task.is_finished:
            task = await self.task(id, wait_s)
        if not task.is_finished:
            raise Refused(f"The task is {task.state}. Ask again, with `?wait=30`.", "not_ready", 409)
        if not (document := await self._office.run(hand_over)):
            raise Refused(task.error or "", task.error_code or "", 410)
        return task, document

    async def mark_collected(self, id: str) -> Task:
        """The buyer has the result, so it needs no note, and an equal purchase is no retry."""
        task = await self._look(id)
        if not task.is_finished:
            raise Refused(f"The task is {task.state}, so it has no result yet.", "not_ready", 409)
        if task.note_at or task.retry_key:
            await self._office.run(lambda db, now: queue.update(db, task, note_at=None, retry_key=None))
        return task

    async def lines(self, id: str) -> list[dict[str, Any]]:
        return await self._office.run(lambda db, now: ledger.of_task(db, id), on_loop=False)

    async def keep_announcing(self) -> None:
        """A crash between the note and its mark sends it twice."""
        while True:
            task = await self._office.run_until_saved(lambda db, now: queue.next_to_announce(db))
            if task and task.aid and task.note_at and not self._office.note_wait_s(task.note_at):
                facts = {"kind": NOTE_KIND, "task_id": task.id, "service": task.service, "state": task.state}
                facts |= {"input_hash": task.input_hash, "read_token": self._office.read_token(task.id)}
                again_at = None
                try:
                    await self._office.agent.notes.send(task.aid, json.dumps(facts))
                except A2ALError as error:
                    logger.warning("The note for the task %s is put off: %s", task.id, error)
                    again_at = self._office.environment.wall() + NOTE_RETRY_S
                await self._office.run_until_saved(partial(_set_note, task=task, at=again_at))
                continue
            if task:
                self._office.observe(task)
            await self._office.note_waits.wait()

    async def _look(self, id: str) -> Task:
        task = await self._office.run(lambda db, now: queue.find(db, id))
        self._office.observe(task)
        return task


def status(task: Task) -> dict[str, Any]:
    return {
        "task_id": task.id,
        "service": task.service,
        "state": task.state,
        "accepted_at": documents.timestamp(task.accepted_at),
        "input_hash": task.input_hash,
        "price": task.price,
        "charge": task.charge,
        "transaction": task.settlement,
        "error": task.error_code,
        "message": task.error,
    }


def settlement(task: Task) -> dict[str, Any] | None:
    """x402's word that a payment went through."""
    if task.charge != "settled":
        return None
    network = json.loads(task.payment or "")["paymentRequirements"]["network"]
    return {"success": True, "transaction": task.settlement, "network": network, "payer": task.payer}


def _set_note(db: Connection, now: float, task: Task, at: float | None) -> None:
    queue.update(db, task, note_at=at)
