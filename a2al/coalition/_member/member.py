"""A member as its agent's program sees it, and how its messages get into the log."""

import copy
import json
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar, final, get_args

import anyio

from a2al._app_support import canonical_json
from a2al._app_support.agent_internals import Clock
from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.environment import Environment
from a2al._base.forks import OwningProcess
from a2al.coalition import _arguments as checks
from a2al.coalition import _wire as wire
from a2al.coalition._errors import HostFaulty, Refused
from a2al.coalition._member.client import HostClient
from a2al.coalition._member.owner import Owner, Question, ask_owner, latest_payloads, subject_content
from a2al.coalition._member.sources import MirrorVerifier, StateSource
from a2al.coalition._rules import messages, results, values
from a2al.coalition._rules.messages import SAY_CHARACTERS_MAX, Effort, EnvelopeSigner
from a2al.coalition._rules.state import require
from a2al.coalition._rules.values import Json
from a2al.coalition._rules.view import Ask, State, Task
from a2al.coalition._watching import StateWatch, has_left
from a2al.core.errors import TooLarge

STAGE_MISMATCH_RETRY_S = 1
_HOST_FIELDS_BYTES = 200  # enough for what the host adds to an envelope

T = TypeVar("T")
Intent = Literal["ask", "answer", "trade", "caveat", "agree", "disagree"]


class EnvelopeSender:
    """Signs a member's envelope, sends it, stores its receipt, and waits to see the event in the log."""

    def __init__(
        self,
        signer: EnvelopeSigner,
        client: HostClient,
        source: StateSource,
        environment: Environment,
        clock: Clock,
    ) -> None:
        self.signer = signer
        self.environment = environment
        self._clock = clock
        self._client = client
        self._source = source

    def latest_time(self) -> float:
        """The latest that the host's time may be, so that a lifetime counted from it is not cut short."""
        return max(self.environment.wall(), self._clock.best_guess(), self._source.logged_at)

    def new_id(self) -> str:
        return values.ulid(self.environment.wall(), self.environment.random.randbytes(10))

    def write(self, type: str, payload: Json, **more: Any) -> Json:
        """Sign an envelope, and check that it can be sent."""
        try:
            envelope = self.signer.write(type, payload, self.new_id(), **more)
            canonical_json.encode(wire.write_call(envelope))  # in which it is nested deeper
        except canonical_json.BadDocument as error:
            raise ValueError(f"The message's `payload` or `scope` is not plain JSON: {error}.") from None
        size = len(canonical_json.encode(envelope)) + _HOST_FIELDS_BYTES
        limit = messages.ENVELOPE_BYTES_MAX
        if size > limit:
            raise TooLarge(f"This message is {size} bytes and the limit is {limit}.", size, limit)
        return dict(json.loads(json.dumps(envelope)))  # a copy, which the caller's later changes cannot reach

    async def submit(self, envelope: Json) -> int:
        """Send an envelope, and return its `seq` once the receipt is on disk."""
        self._source.check()
        try:
            return await self._source.save_receipt(await self._client.send(envelope))
        except HostFaulty as fault:
            self._source.fail(fault)
            raise

    async def send(self, type: str, payload: Json, **more: Any) -> str:
        """Send a message, and return its id once the state shows it.

        If this is cancelled, the message may have been logged.
        """
        envelope = self.write(type, payload, **more)
        id = envelope["event_id"]
        seq = await self.submit(envelope)
        while id not in self._source.events:
            if self._source.has_passed(seq):
                self._source.fail(
                    HostFaulty(f"The host signed for this message as event {seq}, which is another.")
                )
            self._source.check()
            await self._source.changed.wait()
        return str(id)


@final
@with_checkpoints
class Member:
    """One agent's seat in a coalition, from `join`.

    A call that sends a message waits for up to 15 minutes for a host that is away, and returns once `state`
    shows the message. What the rules do not allow raises `Refused`. Once the host is found to have broken the
    rules, the calls and `state` raise `HostFaulty`, while `log` and `receipts` remain as evidence.
    """

    def __init__(
        self, sender: EnvelopeSender, source: StateSource, owner: Owner, mirror_verifier: MirrorVerifier
    ) -> None:
        self._process = OwningProcess()
        self._sender = sender
        self._source = source
        self._owner = owner
        self._mirror_verifier = mirror_verifier

    @property
    def participant(self) -> str:
        """This member's id in the coalition, such as `p2`."""
        return self._sender.signer.participant

    @property
    def state(self) -> State:
        """A snapshot of the coalition, as far as this member has read."""
        self._source.check()
        return self._source.snapshot()

    @property
    def log(self) -> list[dict[str, Any]]:
        """A copy of every record that this member has verified, for `replay`."""
        return copy.deepcopy(self._source.records)

    @property
    def receipts(self) -> list[dict[str, Any]]:
        """A copy of every receipt that the host has signed for this member, for `replay`."""
        return copy.deepcopy(list(self._source.receipts.values()))

    @property
    def mirror(self) -> str | None:
        """The link of the room that has a copy of the log."""
        return self._source.mirror

    def history(self, *, after: int = 0) -> list[dict[str, Any]]:
        """Return the events that this member has read, oldest first.

        Args:
            after: Leave out the events whose `seq` is this or less.

        Returns:
            The events, each with `id`, `type`, `seq`, `on_behalf_of` and `payload`.
        """
        arguments.whole(after, "after")
        self._source.check()
        found = [{"id": id, **event} for id, event in self._source.events.items() if event["seq"] > after]
        return copy.deepcopy(sorted(found, key=lambda event: event["seq"]))

    def follow(self) -> AsyncIterator[State]:
        """Yield the state now, and whenever it differs, until the coalition ends or this member is out."""
        return self._watch()

    async def wait_for(self, condition: Callable[[State], T | None], *, timeout: float | None = None) -> T:
        """Wait until the state meets a condition.

        Args:
            condition: A plain function of the state.
            timeout: The seconds after which to give up, or None for no limit.

        Returns:
            What the condition gave, once that is true.

        Raises:
            Refused: The coalition ended first, or this member left or was removed.
            TimeoutError: `timeout` ran out.
        """
        return await self._watch().until(condition, timeout)

    async def decide(self, ask: Ask) -> bool | None:
        """Put a question to the owner, and log its answer.

        Args:
            ask: One of `state.mine.asks`.

        Returns:
            Whether the owner consented. None means that it gave no answer, or that the subject had expired or
            been superseded by then.

        Raises:
            Refused: The host does not take the answer, as when it is signed with another key.
            ValueError: The owner's answer is to another question.
        """
        arguments.instance(ask, "ask", Ask)
        signer = self._sender.signer
        subject = {"kind": ask.kind, "id": ask.id, "revision": ask.revision}
        asks = [one for one in self.state.mine.asks if one.model_dump(exclude={"summary"}) == subject]
        if not asks:
            return None
        content = subject_content(self._source.events, ask, signer.participant)
        question = Question(
            kind=ask.kind,
            summary=asks[0].summary,
            content=content,
            id=ask.id,
            revision=ask.revision,
            coalition_id=signer.coalition_id,
            participant=signer.participant,
            card_url=signer.card_url,
        )
        consent = await ask_owner(self._owner, question)
        if not consent:
            return None
        if consent.signed.get("subject") != subject:
            raise ValueError("The owner's answer is to another question.")
        try:
            await self._sender.send("decide", consent.signed)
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
        """Offer to take a need, or revise that offer. No offer counts until the current charter is accepted.

        Args:
            need_id: The need's id.
            capacity: How many unfinished tasks this member will hold in all.
            money: What it would cost, in minor units.
            minutes: How long it would take.
            effort: `low`, `medium` or `high`.
            lifetime: The seconds for which the offer counts.

        Raises:
            Refused: The need is unknown or is being decided, or the required roles are not held yet.
            ValueError: An argument is out of range.
        """
        until = self._sender.latest_time() + min(arguments.seconds(lifetime, "lifetime"), 2**31)
        payload = {
            "offer_id": self._sender.new_id(),
            "target": {"kind": "need", "id": checks.ulid(need_id, "need_id")},
            "capacity": checks.whole(capacity, "capacity", 1),
            "cost": {
                "minutes": checks.whole(minutes, "minutes"),
                "money": checks.whole(money, "money"),
                "effort": checks.one_of(effort, "effort", get_args(Effort)),
            },
            "valid_until": canonical_json.timestamp(until),
        }
        await self._sender.send("offer", payload)

    async def commit(self, task_id: str) -> bool | None:
        """Make a commitment to a task of this member's, and have the owner decide it. It is safe to repeat.

        Args:
            task_id: One of `state.mine.tasks`.

        Returns:
            True once the task is committed. False means that the owner refused, which hands the task back.
            None is as for `decide`.

        Raises:
            Refused: The task is not this member's, or has been taken back meanwhile.
        """
        if self._task(self.state, task_id).status != "decided":
            return True
        if not self._pending(task_id):
            payload = {"commitment_id": self._sender.new_id(), "task_id": task_id, "status": "pending"}
            await self._sender.send("commit", payload)
        asks = self._pending(task_id)
        require(asks, "The task has been taken back meanwhile.", "stale_subject")
        return await self.decide(asks[0])

    async def withdraw(self, task_id: str) -> None:
        """End this member's commitment, pending or approved, so that the task is planned anew.

        Args:
            task_id: One of `state.mine.tasks`.

        Raises:
            Refused: The task is not this member's or is done, or there is no commitment to it.
        """
        self._task(self.state, task_id)
        ids = self._commitments(task_id)
        require(ids, "This member has made no commitment to it.", "stale_subject")
        payload = {"commitment_id": ids[0], "task_id": task_id, "status": "withdrawn", "revision": 1}
        await self._sender.send("commit", payload)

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
        """Send a task's result, in place of any earlier one.

        Args:
            task_id: One of `state.mine.tasks`.
            kind: `place`, `schedule`, `budget`, `list` or `draft`.
            data: The result, with the fields of its kind.
            title: Its title, which by default is the task's.
            source: Whether a `model` made it, or `rules`.
            sources: The ids of the events that it draws on.

        Returns:
            The result's id.

        Raises:
            Refused: The task is not this member's, or has no approved commitment, without which a result
                would never count; or the current charter is not accepted.
            TooLarge: The message would be over 64 KiB.
            ValueError: `data` does not fit `kind`, or the need wants another kind.
        """
        arguments.instance(data, "data", Mapping)
        checked_data = results.check_data(checks.one_of(kind, "kind", results.DATA_MODELS), dict(data))
        checks.one_of(source, "source", ("model", "rules"))
        sources = [checks.ulid(id, "sources", "events' ids") for id in arguments.texts(sources, "sources")]
        if title is not None:
            arguments.text(title, "title")
        state = self.state
        task = self._task(state, task_id)
        for need in state.needs:
            if need.id == task_id and need.kind not in (None, kind):
                raise ValueError(f"This need wants a result of the kind {need.kind!r:.40}, and not {kind!r}.")
        require(
            task.status == "committed",
            f"The task is {task.status}. A result needs it committed.",
            "stage_mismatch",
        )
        require(any(seat.you and seat.signed for seat in state.seats), "Accept the current charter first.")
        content = {
            "result": 1,
            "need_id": task_id,
            "kind": kind,
            "title": title or task.title,
            "source": source,
            "sources": sources,
            "components": [],
            "data": checked_data,
        }
        id = await self._sender.send("observe", {"source": "document", "content": results.write(content)})
        is_counted = any(result.id == id for result in self.state.results)
        require(
            is_counted,
            "The result is logged and does not count: its commitment lapsed on the way.",
            "stale_subject",
        )
        return id

    async def done(self, task_id: str, *, timeout: float | None = 300) -> None:
        """Report a task done, citing its result. It waits while that is premature, and is safe to repeat.

        Args:
            task_id: One of `state.mine.tasks`.
            timeout: The seconds after which to give up, or None for no limit.

        Raises:
            Refused: The task is not this member's, or the coalition ended first.
            TimeoutError: `timeout` ran out.
        """

        def ready(state: State) -> Task | None:
            task = self._task(state, task_id)
            return task if task.can_mark_done or task.status == "done" else None

        checks.ulid(task_id, "task_id")
        with anyio.move_on_after(arguments.timeout(timeout)):
            while True:
                task = await self.wait_for(ready)
                if task.status == "done":
                    return
                evidence = {"kind": "result", "ref": task.result, "verified_by": self.participant}
                try:
                    await self._sender.send("done", {"task_id": task_id, "evidence": [evidence]})
                except Refused as refusal:
                    if refusal.code != "stage_mismatch":  # which some hosts say until everybody has committed
                        raise
                    await anyio.sleep(STAGE_MISMATCH_RETRY_S)
        raise TimeoutError("The task is not done. That needs an approved commitment, a result, and the host.")

    async def ripple(self, change: str, task_ids: Iterable[str]) -> None:
        """Say what has changed, and have some unfinished tasks planned anew, whoever holds them.

        Args:
            change: What has changed, in words.
            task_ids: The tasks that it invalidates.

        Raises:
            Refused: A task is unknown or finished, or the current charter is not accepted.
        """
        tasks = [checks.ulid(id, "task_ids") for id in arguments.texts(task_ids, "task_ids")]
        await self._sender.send("ripple", {"change": arguments.text(change, "change"), "invalidates": tasks})

    async def say(
        self, text: str, *, to: str = "room", intent: Intent = "answer", reply_to: str | None = None
    ) -> str:
        """Make a remark, which all members see and which binds nobody.

        Args:
            text: Up to 280 characters.
            to: The participant that it is meant for, or `room` for everybody.
            intent: `ask`, `answer`, `trade`, `caveat`, `agree` or `disagree`.
            reply_to: The id of the event that it answers.

        Returns:
            The id of its event.

        Raises:
            Refused: The current charter is not accepted, or `to` or `reply_to` is unknown.
            ValueError: `text` is empty or too long, or `intent` is none of those.
        """
        payload = {
            "to": checks.identifier(to, "to"),
            "text": checks.sized(text, "text", 1, SAY_CHARACTERS_MAX),
            "intent": checks.one_of(intent, "intent", get_args(Intent)),
        }
        if reply_to is not None:
            payload["re"] = checks.ulid(reply_to, "reply_to", "an event's id")
        return await self._sender.send("say", payload)

    async def leave(self, reason: str | None = None) -> None:
        """Leave for good: drop this member's offers and hand back its unfinished tasks. It is safe to repeat.

        Args:
            reason: Why, in words, for the log.
        """
        if reason is not None:
            arguments.text(reason, "reason")
        if has_left(self.state):
            return
        try:
            await self._sender.send("leave", {"reason": reason} if reason else {})
        except Refused as refusal:
            if refusal.code != "unknown_participant":  # which means that the host has removed it meanwhile
                raise
            await self.wait_for(has_left)

    async def send(
        self, type: str, payload: Mapping[str, Any], *, scope: Mapping[str, Any] | None = None
    ) -> str:
        """Send any message of the draft. Only the host checks its fields.

        Args:
            type: Its type, such as `observe`.
            payload: Its payload.
            scope: Who may see it, in the draft's form. By default, everybody.

        Returns:
            The id of its event.

        Raises:
            Refused: The host does not take it.
            TooLarge: The message would be over 64 KiB.
            ValueError: `payload` or `scope` is not plain JSON.
        """
        arguments.text(type, "type")
        arguments.instance(payload, "payload", Mapping)
        arguments.instance(scope, "scope", Mapping, None)
        if scope:
            return await self._sender.send(type, dict(payload), scope=dict(scope))
        return await self._sender.send(type, dict(payload))

    async def audit(self, *, timeout: float | None = 10) -> State:
        """Replay this node's copy of the mirror against this member's receipts. It needs no host.

        Args:
            timeout: The seconds to wait for the mirror to catch up with the receipts, or None for no limit.

        Returns:
            The state at the last event that was checked.

        Raises:
            HostFaulty: The mirror breaks the rules, or contradicts a receipt.
            TimeoutError: The mirror agrees as far as it goes, and is still behind.
            Refused: The host has no mirror.
        """
        return await self._mirror_verifier.audit(arguments.timeout(timeout))

    def _watch(self) -> StateWatch:
        return StateWatch(lambda: self.state, self._source.changed)

    def _task(self, state: State, id: str) -> Task:
        """Find one of this member's tasks, or raise a `Refused` that says why it is not one."""
        checks.ulid(id, "task_id")
        if tasks := [one for one in state.mine.tasks if one.task_id == id]:
            return tasks[0]
        require(state.phase != "ended", "The coalition has ended.", "stage_mismatch")
        needs = [need for need in state.needs if need.id == id]
        require(needs, f"There is no need {id}.")
        title = needs[0].title
        assignee = needs[0].assignee
        require(assignee, f"{title!r:.60} is nobody's task until a plan for it is decided.", "stage_mismatch")
        raise Refused(f"{title!r:.60} is {assignee}'s task, and not this member's.", "not_authorized")

    def _commitments(self, task_id: str) -> list[str]:
        """The ids of the commitments that have been made to a task, newest first."""
        commits = latest_payloads(self._source.events, "commit")
        return [one.get("commitment_id", "") for one in commits if one.get("task_id") == task_id]

    def _pending(self, task_id: str) -> list[Ask]:
        """The commitments to this task that wait for the owner."""
        ids = self._commitments(task_id)
        return [ask for ask in self.state.mine.asks if ask.kind == "commitment" and ask.id in ids]
