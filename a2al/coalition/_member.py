"""A member, as its agent's program sees it."""

import copy
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar, final, get_args

import anyio

from a2al._app_support import canonical_json as documents
from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.forks import Origin
from a2al.coalition import _asking as asking
from a2al.coalition import _checks as checks
from a2al.coalition._auditor import Auditor
from a2al.coalition._errors import Refused
from a2al.coalition._owner import Owner, Question
from a2al.coalition._rules import results
from a2al.coalition._rules.board import allow
from a2al.coalition._rules.messages import SAY_CHARACTERS_MAX, Effort
from a2al.coalition._rules.state import Ask, State, Task
from a2al.coalition._source import Source
from a2al.coalition._speaker import Speaker
from a2al.coalition._watching import Watch, has_left

T = TypeVar("T")
Intent = Literal["ask", "answer", "trade", "caveat", "agree", "disagree"]


@final
@with_checkpoints
class Member:
    """One seat, from `join`. A call waits out a host that is away, and returns once `state` shows it.

    What the rules do not allow raises `Refused`. Once the host is caught out, all but `log` and `receipts`
    raise `HostFaulty`.
    """

    def __init__(self, speaker: Speaker, source: Source, owner: Owner, auditor: Auditor) -> None:
        self._origin = Origin()
        self._speaker, self._source, self._owner, self._auditor = speaker, source, owner, auditor

    @property
    def participant(self) -> str:
        """Such as `p2`."""
        return self._speaker.voice.participant

    @property
    def state(self) -> State:
        """A snapshot of the coalition, as far as this member has read."""
        self._source.check()
        return self._source.look()

    @property
    def log(self) -> list[dict[str, Any]]:
        """A copy of every record that this member has verified, for `replay`."""
        return copy.deepcopy(self._source.records)

    @property
    def receipts(self) -> list[dict[str, Any]]:
        """What the host has signed for, to this member."""
        return copy.deepcopy(list(self._source.receipts.values()))

    @property
    def mirror(self) -> str | None:
        """The link of the room that has a copy of the log."""
        return self._source.mirror

    def history(self, *, after: int = 0) -> list[dict[str, Any]]:
        """Those whose `seq` is above `after`, each with `id`, `type`, `seq`, `on_behalf_of` and `payload`."""
        arguments.whole(after, "after")
        self._source.check()
        found = [{"id": id, **event} for id, event in self._source.events.items() if event["seq"] > after]
        return copy.deepcopy(sorted(found, key=lambda event: event["seq"]))

    def follow(self) -> AsyncIterator[State]:
        """The state now, and then whenever it differs, until the coalition ends or this member is out."""
        return self._watch()

    async def wait_for(self, condition: Callable[[State], T | None], *, timeout: float | None = None) -> T:
        """What `condition(state)` gives, once that is true. If the coalition ends first, `Refused`."""
        return await self._watch().until(condition, timeout)

    async def decide(self, ask: Ask) -> bool | None:
        """Show the owner one of `state.mine.asks`, and log its answer.

        None means that it gave none, or that the subject had expired or been superseded by then.
        """
        arguments.instance(ask, "ask", Ask)
        voice, subject = self._speaker.voice, {"kind": ask.kind, "id": ask.id, "revision": ask.revision}
        asks = [one for one in self.state.mine.asks if one.model_dump(exclude={"summary"}) == subject]
        if not asks:
            return None
        content = asking.content(self._source.events, ask, voice.participant)
        question = Question(
            ask.kind,
            asks[0].summary,
            content,
            ask.id,
            ask.revision,
            voice.coalition_id,
            voice.participant,
            voice.card_url,
        )
        if not (consent := await asking.ask(self._owner, question)):
            return None
        if consent.signed.get("subject") != subject:
            raise ValueError("The owner's answer is to another question.")
        try:
            await self._speaker.say("decide", consent.signed)
        except Refused as refusal:
            if refusal.code in ("deadline_exceeded", "stale_subject", "stage_mismatch"):
                return None
            raise
        return bool(consent.signed["consent"])

    async def offer(
        self,
        need_id: str,
        *,
        capacity: int = 1,
        money: int = 0,
        minutes: int = 0,
        effort: Effort = "low",
        lifetime: float = 86400,
    ) -> None:
        """Offer to take a need, or revise that offer. It counts for `lifetime` seconds.

        `capacity` is how many unfinished tasks this member will hold in all. `money` is in minor units.
        No offer counts until the current charter is accepted.
        """
        until = self._speaker.latest_time() + min(arguments.seconds(lifetime, "lifetime"), 2**31)
        payload = {
            "offer_id": self._speaker.new_id(),
            "target": {"kind": "need", "id": checks.ulid(need_id, "need_id")},
            "capacity": checks.whole(capacity, "capacity", 1),
            "cost": {
                "minutes": checks.whole(minutes, "minutes"),
                "money": checks.whole(money, "money"),
                "effort": checks.one_of(effort, "effort", get_args(Effort)),
            },
            "valid_until": documents.timestamp(until),
        }
        await self._speaker.say("offer", payload)

    async def commit(self, task_id: str) -> bool | None:
        """Make a commitment to a task of this member's, and have the owner decide it. It is safe to repeat.

        False means that the owner refused, which hands the task back. None is as for `decide`.
        """
        if self._task(self.state, task_id).status != "decided":
            return True
        if not self._pending(task_id):
            payload = {"commitment_id": self._speaker.new_id(), "task_id": task_id, "status": "pending"}
            await self._speaker.say("commit", payload)
        allow(asks := self._pending(task_id), "The task has been taken back meanwhile.", "stale_subject")
        return await self.decide(asks[0])

    async def withdraw(self, task_id: str) -> None:
        """End this member's commitment, pending or approved, so that the task is planned anew."""
        self._task(self.state, task_id)
        allow(ids := self._commitments(task_id), "This member has made no commitment to it.", "stale_subject")
        payload = {"commitment_id": ids[0], "task_id": task_id, "status": "withdrawn", "revision": 1}
        await self._speaker.say("commit", payload)

    async def publish(
        self,
        task_id: str,
        kind: results.Kind,
        data: Mapping[str, Any],
        *,
        title: str | None = None,
        source: Literal["model", "rules"] = "rules",
        sources: Iterable[str] = (),
    ) -> str:
        """Send a task's result, in place of any earlier one, and return its id.

        It is not sent before the commitment is approved, since it would never count. `source` says whether a
        model made it, and `sources` are the events that it draws on.
        """
        arguments.instance(data, "data", Mapping)
        shaped = results.shaped(checks.one_of(kind, "kind", results.SHAPES), dict(data))
        checks.one_of(source, "source", ("model", "rules"))
        sources = [checks.ulid(id, "sources", "events' ids") for id in arguments.texts(sources, "sources")]
        if title is not None:
            arguments.text(title, "title")
        task = self._task(state := self.state, task_id)
        if wanted := [
            need.kind for need in state.needs if need.id == task_id and need.kind not in (None, kind)
        ]:
            raise ValueError(f"This need wants a result of the kind {wanted[0]!r:.40}, and not {kind!r}.")
        allow(
            task.status == "committed",
            f"The task is {task.status}. A result needs it committed.",
            "stage_mismatch",
        )
        allow(any(seat.you and seat.signed for seat in state.seats), "Accept the current charter first.")
        content = {
            "result": 1,
            "need_id": task_id,
            "kind": kind,
            "title": title or task.title,
            "source": source,
        }
        content |= {"sources": sources, "components": [], "data": shaped}
        id = await self._speaker.say("observe", {"source": "document", "content": results.write(content)})
        is_counted = any(result.id == id for result in self.state.results)
        allow(
            is_counted,
            "The result is logged and does not count: its commitment lapsed on the way.",
            "stale_subject",
        )
        return id

    async def done(self, task_id: str, *, timeout: float | None = 300) -> None:
        """Report a task done, citing its result. It waits while that is premature, and is safe to repeat."""

        def ready(state: State) -> Task | None:
            task = self._task(state, task_id)
            return task if task.can_mark_done or task.status == "done" else None

        checks.ulid(task_id, "task_id")
        with anyio.move_on_after(arguments.timeout(timeout)):
            while (task := await self.wait_for(ready)).status != "done":
                evidence = {"kind": "result", "ref": task.result, "verified_by": self.participant}
                try:
                    await self._speaker.say("done", {"task_id": task_id, "evidence": [evidence]})
                except Refused as refusal:
                    if refusal.code != "stage_mismatch":  # which some hosts say until everybody has committed
                        raise
                    await anyio.sleep(1)
            return
        raise TimeoutError("The task is not done. That needs an approved commitment, a result, and the host.")

    async def ripple(self, change: str, task_ids: Iterable[str]) -> None:
        """Say what has changed, and have those unfinished tasks planned anew, whoever holds them."""
        tasks = [checks.ulid(id, "task_ids") for id in arguments.texts(task_ids, "task_ids")]
        await self._speaker.say("ripple", {"change": arguments.text(change, "change"), "invalidates": tasks})

    async def say(
        self, text: str, *, to: str = "room", intent: Intent = "answer", reply_to: str | None = None
    ) -> str:
        """Up to 280 characters, which all members see and which bind nobody. `reply_to` is an event's id."""
        payload = {
            "to": checks.identifier(to, "to"),
            "text": checks.sized(text, "text", 1, SAY_CHARACTERS_MAX),
            "intent": checks.one_of(intent, "intent", get_args(Intent)),
        }
        if reply_to is not None:
            payload["re"] = checks.ulid(reply_to, "reply_to", "an event's id")
        return await self._speaker.say("say", payload)

    async def leave(self, reason: str | None = None) -> None:
        """Drop this member's offers and hand back its unfinished tasks. It cannot join again."""
        if reason is not None:
            arguments.text(reason, "reason")
        if has_left(self.state):
            return
        try:
            await self._speaker.say("leave", {"reason": reason} if reason else {})
        except Refused as refusal:
            if refusal.code != "unknown_participant":  # which means that the host has removed it meanwhile
                raise
            await self.wait_for(has_left)

    async def send(
        self, type: str, payload: Mapping[str, Any], *, scope: Mapping[str, Any] | None = None
    ) -> str:
        """Any message of the draft, such as `observe`. Only the host checks its fields. Returns its id."""
        arguments.text(type, "type")
        arguments.instance(payload, "payload", Mapping)
        arguments.instance(scope, "scope", Mapping, None)
        return await self._speaker.say(type, dict(payload), **({"scope": dict(scope)} if scope else {}))

    async def audit(self, *, timeout: float | None = 10) -> State:
        """Replay this node's copy of the mirror against this member's receipts. It needs no host.

        It waits that long for the mirror to catch up with them, and raises `HostFaulty` if they disagree.
        A mirror that agrees as far as it goes, and is still behind, raises `TimeoutError`.
        """
        return await self._auditor.audit(arguments.timeout(timeout))

    def _watch(self) -> Watch:
        return Watch(lambda: self.state, self._source.changed)

    def _task(self, state: State, id: str) -> Task:
        checks.ulid(id, "task_id")
        if tasks := [one for one in state.mine.tasks if one.task_id == id]:
            return tasks[0]
        allow(state.phase != "ended", "The coalition has ended.", "stage_mismatch")
        allow(needs := [need for need in state.needs if need.id == id], f"There is no need {id}.")
        title, assignee = needs[0].title, needs[0].assignee
        allow(assignee, f"{title!r:.60} is nobody's task until a plan for it is decided.", "stage_mismatch")
        raise Refused(f"{title!r:.60} is {assignee}'s task, and not this member's.", "not_authorized")

    def _commitments(self, task_id: str) -> list[str]:
        """Newest first."""
        commits = asking.latest(self._source.events, "commit")
        return [one.get("commitment_id", "") for one in commits if one.get("task_id") == task_id]

    def _pending(self, task_id: str) -> list[Ask]:
        ids = self._commitments(task_id)
        return [ask for ask in self.state.mine.asks if ask.kind == "commitment" and ask.id in ids]
