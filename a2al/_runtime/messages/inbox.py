"""An agent's inbox: its messages as users see them, and the dispatcher that hands each to one consumer."""

import builtins
import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple, Self, TypeVar, final

import anyio
import anyio.lowlevel
from attrs import Factory, define, evolve, field, frozen

from a2al._base import arguments
from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.errors import AnswerTaken, NoAnswer, NodeClosed, StorageFailed
from a2al._base.forks import OwningProcess
from a2al._db.database import StoreJob
from a2al._runtime.forwarded import call_key, current_call, process_in
from a2al._runtime.messages import expiry, history_sql, inbox_sql, tracing
from a2al._runtime.messages.attempt_log import AttemptLog
from a2al._runtime.messages.attempts import Attempt, AttemptChange
from a2al._runtime.messages.consumers import Consumers
from a2al._runtime.messages.consuming import CONCURRENCY_MAX, DEFER_BACKOFF, ConsumeCall
from a2al._runtime.messages.inbox_sql import InboxRow, InboxState
from a2al._runtime.messages.outbox import (
    Delivery,
    Outbox,
    chat_reply_draft,
    checked_reply_to,
    delivery_error,
    note_draft,
    unknown_id_error,
    with_headers,
)
from a2al._runtime.messages.transactions import LetterDraft, MessageStore, MessageTransaction
from a2al._runtime.objects.store import File
from a2al.core.identity.aid import AID
from a2al.core.json_bodies import NO_JSON, choose_body
from a2al.core.json_depth import parse_json
from a2al.core.messages import headers as message_headers
from a2al.core.messages.delivery import GIVEN_UP, DeliveryStatus
from a2al.core.messages.letters import TEXT_NOTE, LetterKind
from a2al.core.objects.refs import ObjectRef, attached
from a2al.core.rooms.values import Invitation

T = TypeVar("T")

CLOCK_CHECK_S = 60.0  # a deferred message is due by the wall clock, which may jump

logger = logging.getLogger("a2al.store")


def _short_repr(body: bytes) -> str:
    return repr(body) if len(body) <= 60 else f"{body[:60]!r}..."


@final
@frozen
class Message:
    """A note or a chat message from a verified sender. It stays in the inbox until it is done.

    Attributes:
        id: The message's id.
        sender: The agent that sent it.
        channel: `note` or `chat`.
        body: Its content.
        type: The number that a note's sender gave it.
        reply_to: The id of the message that it answers, if any.
        sentence: Which sentence of that message it answers, counted from 1, if it says.
        sent_at: When it was sent, in Unix time by the sender's clock.
        file: The object that it refers to, if any.
        state: `unread`, `taken`, `held`, `deferred` or `dead`, as it was when it was taken or listed.
        attempts: How many times it had been taken by then.
    """

    id: str
    sender: AID
    channel: Literal["note", "chat"]
    body: bytes = field(repr=_short_repr)
    type: int = field(repr=False)
    reply_to: str | None
    sentence: int | None = field(repr=False)
    sent_at: float = field(repr=False)
    file: ObjectRef | None
    state: InboxState
    attempts: int
    _inbox: "Inbox" = field(repr=False, eq=False)
    _headers: str | None = field(default=None, repr=False, eq=False)

    @property
    def text(self) -> str:
        """The body decoded as UTF-8, with U+FFFD in place of any bytes that are not."""
        return self.body.decode(errors="replace")

    @property
    def headers(self) -> dict[str, str]:
        """The `headers` that its sender gave, as a new dict."""
        return message_headers.users(self._headers)

    def json(self) -> Any:
        """Parse the body as JSON.

        Raises:
            ValueError: It is not JSON, or is nested more than 200 deep.
        """
        return parse_json(self.body)

    @property
    def room_link(self) -> str | None:
        """What to pass to `rooms.join`, if this is an invitation to a room. Otherwise None."""
        invitation = Invitation.read(self.type, self.body)
        return str(invitation.link) if invitation else None

    def trace(self) -> AbstractContextManager[None]:
        """Run a `with` block in an OpenTelemetry span that continues the sender's trace.

        The span ends with the block, and records the type of any exception. This does nothing unless the
        program has set a tracer provider.
        """
        return tracing.processing(self)

    async def done(self) -> None:
        """Take the message out of the inbox for good. Once this returns, no crash brings it back."""
        await self._inbox._finish(self._name)

    async def defer(self, *, delay: float | None = None) -> None:
        """Make the message unread again after a delay, and let later messages pass it meanwhile.

        This does nothing if the message has since been done or taken again. A dead message is revived, with
        all of `max_attempts` before it.

        Args:
            delay: The seconds to wait. By default that is 1 s after the first attempt, and doubles with each
                attempt up to an hour.

        Raises:
            ValueError: `delay` is negative or is not finite.
        """
        if delay is None:
            delay = DEFER_BACKOFF.delay_s(max(self.attempts - 1, 0))
        await self._inbox._defer(self.id, self.attempts, float(arguments.seconds(delay, "delay")))

    async def reply(
        self,
        body: str | bytes = "",
        *,
        json: Any = NO_JSON,
        headers: Mapping[str, str] | None = None,
        file: File | None = None,
        done: bool = False,
    ) -> Delivery:
        """Answer on the same channel, with this message's id as `reply_to`.

        Args:
            body: The answer. For chat it must be text, or bytes of UTF-8.
            json: A value to send as JSON, in place of `body`.
            headers: Names and values for the recipient's `message.headers`, as for `Notes.send`.
            file: An object, or a path or bytes to copy, for the sender. Up to 1 MiB goes along.
            done: Whether to mark this message done in the same commit.

        Returns:
            A handle by which to follow the answer's progress.

        Raises:
            TooLarge: The body is over the channel's limit, or the headers are over theirs.
            TypeError: `json` has something that JSON cannot hold.
            ValueError: The answer is to chat, and is not UTF-8. Or `json` or `headers` is refused, as by
                `Notes.send`.
            NotAContact: The answer is to chat, and the sender is no longer a contact.
            LookupError: `file` is an object that this agent does not hold.
            OSError: `file` is a path that cannot be read.
            InvalidIdentity: This agent's key has expired or has been replaced.
        """
        arguments.flag(done, "done")
        body = choose_body(body, json)
        if self.channel == "note":
            draft = note_draft(body, self.id, TEXT_NOTE)
        else:
            draft = chat_reply_draft(body, self.id, has_file=file is not None)
        draft = with_headers(draft, headers)
        with tracing.replying(self._headers):
            return await self._inbox._reply(self.sender, draft, file, self._name if done else None)

    @property
    def _name(self) -> "_MessageName":
        return _MessageName(self.id, LetterKind.NOTE if self.channel == "note" else LetterKind.CHAT)


class _MessageName(NamedTuple):
    """As much of a message as it takes to finish it."""

    id: str
    kind: LetterKind

    def finish(self, tx: MessageTransaction) -> None:
        inbox_sql.finish(tx.db, tx.agent, self.id, self.kind)
        tx.finished.append(self.id)


@final
class Inbox:
    """One queue of the notes and chat messages that an agent has received. It is `agent.inbox`.

    `async for` takes each message in turn, until the node closes. Each goes to one consumer. One that was
    taken and is not done is unread again after a restart.
    """

    def __init__(
        self,
        store: MessageStore,
        dispatcher: "Dispatcher",
        outbox: Outbox,
        consumers: Consumers,
        attempt_log: AttemptLog,
    ) -> None:
        self._consumers = consumers
        self._attempt_log = attempt_log
        self._store = store
        self._process = OwningProcess()
        self._dispatcher = dispatcher
        self._outbox = outbox

    def __aiter__(self) -> Self:
        self._store.check_open()
        return self

    async def __anext__(self) -> Message:
        self._process.check()
        try:
            return await self.receive()
        except NodeClosed:
            raise StopAsyncIteration from None

    async def receive(
        self, *, reply_to: str | None = None, hold: bool = False, timeout: float | None = None
    ) -> Message:
        """Take the oldest unread message, waiting for one if need be. A cancelled call takes nothing.

        Args:
            reply_to: The id of a message that this agent sent. Only its recipient's answers are then taken,
                ahead of other consumers.
            hold: Whether the message stays taken across restarts, until it is done or deferred.
            timeout: The most seconds to wait, or None for no limit. With 0, only what is there is taken.

        Raises:
            TimeoutError: The time ran out.
            NoAnswer: The time ran out, and `reply_to` was given. It is a `TimeoutError` too.
            AnswerTaken: Another consumer has already taken the answer to `reply_to`.
            DeliveryFailed: The message that `reply_to` names has failed or expired, or is cancelled or dead.
            LookupError: This agent has no record of sending that message.
            ValueError: `reply_to` is not a message's id.
            NodeClosed: The node has closed, or the agent has been removed.
        """
        arguments.flag(hold, "hold")
        id = checked_reply_to(reply_to)
        if row := await self._dispatcher.take(id, arguments.timeout(timeout), hold=hold):
            message = self._message(row)
            tracing.record_taken(message, self._store.agent_context.aid)
            return message
        if id is None:
            raise TimeoutError(f"No message came in {timeout} s.")
        sent = await self._outbox.find(id)
        why = "" if sent.status is DeliveryStatus.DELIVERED else self._outbox.describe_last_try(sent.peer)
        raise NoAnswer(f"No answer to {id} came in {timeout} s. The question is {sent.status}.{why}", id)

    async def consume(
        self,
        handler: Callable[[Message], Awaitable[object]],
        *,
        concurrency: int = 1,
        timeout: float | None = None,
        max_attempts: int = 5,
    ) -> None:
        """Run a handler on each message, until this is cancelled or the node closes.

        A handler that returns has finished its message, unless it has deferred it. One that raises or
        overruns is logged, and its message is deferred. At the last attempt the message is set aside as
        `dead`, and its sender is told. A clean close waits for running handlers, up to `shutdown_timeout`.
        One that a close or a cancellation interrupts has not failed, and its message is unread again.

        After a crash, the messages that were in a handler are tried one at a time. A crash counts as a failed
        attempt only for one that is being tried alone.

        Args:
            handler: An async function that takes a `Message`. It runs inside `Message.trace`.
            concurrency: The most handlers to run at once, up to 10,000.
            timeout: The seconds after which a handler is cancelled, or None for no limit.
            max_attempts: How many times a message may fail before it is dead.

        Raises:
            TypeError: `handler` is not such a function.
            ValueError: `concurrency`, `timeout` or `max_attempts` is not above 0.
            NodeClosed: The node had closed, or the agent had been removed, before the call.
        """
        arguments.function(handler, "handler", "message")
        arguments.whole(concurrency, "concurrency", 1, CONCURRENCY_MAX)
        arguments.whole(max_attempts, "max_attempts", least=1)
        timeout_s = arguments.timeout(timeout)
        if timeout_s == 0:
            raise ValueError(f"`timeout` is more than 0, or None for no limit, not {timeout}.")
        aiter(self)  # which checks that the node is open, in whichever process this is
        call = ConsumeCall(self, self._consumers, handler, timeout_s=timeout_s, max_attempts=max_attempts)
        await call.run(concurrency)

    async def list(self, *, limit: int | None = None) -> builtins.list[Message]:
        """Return the messages that are not done, dead ones too, oldest first, without taking any.

        Args:
            limit: The most to return, or None for all.
        """
        limit = arguments.limit(limit)

        def work(tx: MessageTransaction) -> builtins.list[InboxRow]:
            expiry.sweep_inbox(tx)
            return inbox_sql.listed(tx.db, tx.agent, limit, tx.wall)

        rows = await self._store.run(work)
        return [self._message(row) for row in rows]

    # A message acts only through these three, so that it can be passed to another process of a shared node.

    async def _finish(self, message: _MessageName) -> None:
        await self._store.run(message.finish, on_loop=True)

    async def _reply(
        self, peer: AID, draft: LetterDraft, file: File | None, finished: _MessageName | None
    ) -> Delivery:
        return await self._outbox.send(peer, draft, file, also=finished.finish if finished else None)

    async def _defer(self, id: str, attempts: int, delay_s: float) -> None:
        def work(tx: MessageTransaction) -> None:
            inbox_sql.defer(tx.db, tx.agent, id, attempts, tx.wall, delay_s)

        await self._store.run(work, then=lambda job: self._dispatcher.wake())

    # `consume` acts only through these four, so that it can run in any process of a shared node.

    async def _wait_for_first_check(self) -> None:
        await self._attempt_log.wait_for_first_check()

    async def _take_for_handler(self) -> tuple[Message, Attempt]:
        row = await self._dispatcher.take(None, None, hold=False, is_handler=True)
        assert row is not None
        message = self._message(row)
        tracing.record_taken(message, self._store.agent_context.aid)
        return message, self._attempt_log.attempt_at(row)

    async def _is_in_time(self, attempt: Attempt) -> bool:
        return await self._store.run(lambda tx: expiry.is_in_time(tx, attempt.position), on_loop=True)

    async def _record(self, attempt: Attempt, change: AttemptChange) -> None:
        await self._attempt_log.record(attempt, change)

    def _message(self, row: InboxRow) -> Message:
        letter = row.letter
        return Message(
            id=letter.id,
            sender=row.sender,
            channel="note" if letter.kind is LetterKind.NOTE else "chat",
            body=letter.body,
            type=letter.type,
            reply_to=letter.reply_to,
            sentence=letter.sentence,
            sent_at=letter.sent_at_ms / 1000,
            file=attached(letter.attachment, row.sender),
            state=row.state,
            attempts=row.attempts,
            inbox=self,
            headers=letter.headers,
        )


@define(eq=False)
class _Consumer:
    """One task that waits for a message or, with `reply_to`, for an answer. `consume` has handlers."""

    reply_to: str | None
    hold: bool
    call_key: str | None
    is_handler: bool
    has_had_round: bool = False  # whether a round has ended that began after it came
    outcome: InboxRow | Exception | None = None
    changed: Notifier = Factory(Notifier)


@frozen
class _RoundResult:
    """What a round has for each consumer, and when the next deferred message is due in Unix time."""

    outcomes: dict[_Consumer, InboxRow | Exception]
    next_due_at: float | None = None


class _Takers:
    """The consumers that take new messages in the transaction that receives them, and what each has taken."""

    def __init__(self) -> None:
        self.waiting: deque[_Consumer] = deque()
        self.outcomes: dict[_Consumer, InboxRow | Exception] = {}
        self.has_left_unread = False

    def offer(self, tx: MessageTransaction, row: InboxRow) -> InboxRow:
        """Give a new message to the next consumer, if there is one. Return its row as it is to be stored."""
        if not self.waiting:
            self.has_left_unread = True
            return row
        consumer = self.waiting.popleft()
        taken = _take(tx, row, consumer)
        self.outcomes[consumer] = taken
        return taken


class Dispatcher:
    """Hands each unread message to one of the tasks that wait for one, after committing that it is taken.

    It works in rounds. A round is one transaction for all who wait, so that many consumers cost one commit.
    Only one round runs at a time. When consumers wait at an empty inbox, the transaction that receives
    messages is itself the round, and stores them as taken.
    """

    def __init__(self, store: MessageStore) -> None:
        self._store = store
        self._consumers: dict[_Consumer, None] = {}  # in the order in which they came
        self._is_running = False
        self._needs_another_round = False
        self._due_timer = WakeTimer()
        self._take_numbers = count()

    @property
    def awaited(self) -> list[str]:
        """The ids of the messages whose answers are reserved, because a task waits for them."""
        return [consumer.reply_to for consumer in self._consumers if consumer.reply_to]

    async def take(
        self, reply_to: str | None, timeout: float | None, *, hold: bool, is_handler: bool = False
    ) -> InboxRow | None:
        """Take a message, or return None at the timeout. One that is there is taken however short that is.

        No other task runs before the caller counts as waiting.
        """
        self._store.check_open()
        await anyio.lowlevel.checkpoint_if_cancelled()
        deadline = math.inf if timeout is None else anyio.current_time() + timeout
        key = current_call.get().key
        if is_handler and key is None:  # an attempt is known by its key, shared or not
            key = call_key("", next(self._take_numbers))
        consumer = _Consumer(reply_to, hold, key, is_handler)
        self._consumers[consumer] = None
        try:
            self.wake()
            while consumer.outcome is None:
                self._store.check_open()
                if not consumer.has_had_round or deadline == math.inf:
                    await consumer.changed.wait()
                elif anyio.current_time() >= deadline:
                    return None
                else:
                    with anyio.CancelScope(deadline=deadline):
                        await consumer.changed.wait()
            outcome = consumer.outcome
            consumer.outcome = None
        finally:
            self._consumers.pop(consumer, None)
            self._give_back([consumer.outcome])  # in case it was cancelled just as it got a message
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def wake(self) -> None:
        """Begin a round, which sees every job submitted so far. If one is running, another follows it."""
        self._needs_another_round = self._is_running
        if self._is_running or not self._consumers or not self._store.agent_store.is_open:
            return
        self._is_running = True
        consumers = list(self._consumers)

        def work(tx: MessageTransaction) -> _RoundResult:
            consumers[:] = self._consumers  # a task may have begun to wait for an answer since the submit
            return _run_round(tx, consumers)

        self._store.submit(work, then=partial(self._finish_round, consumers), on_loop=True)

    def submit_arrivals(self, work: Callable[[MessageTransaction], T]) -> StoreJob[T]:
        """Begin a transaction that may add to the inbox. Handing over what it adds shares its commit."""
        if self._is_running or not self._consumers or self.awaited:
            job = self._store.submit(work, on_loop=True)
            self.wake()
            return job
        self._is_running = True
        takers = _Takers()

        def work_as_round(tx: MessageTransaction) -> T:
            nonlocal takers
            takers = _Takers()  # afresh, since the work may run twice
            # No new message may pass an older one, or go to anyone but a task that has asked for it.
            if not self.awaited and not inbox_sql.has_unread(tx.db, tx.agent, tx.wall):
                takers.waiting.extend(self._consumers)
            tx.offer = takers.offer
            return work(tx)

        def finish(job: StoreJob[T]) -> None:
            outcomes = {} if job.error else takers.outcomes  # the error is for the sender, not for consumers
            self._needs_another_round |= takers.has_left_unread
            self._end_round(list(outcomes), _RoundResult(outcomes))

        return self._store.submit(work_as_round, then=finish, on_loop=True)

    async def keep_waking(self) -> None:
        """Begin a round whenever a deferred message is due."""
        while True:
            await self._due_timer.wait()
            self.wake()

    def handle_commit(self, tx: MessageTransaction) -> None:
        """Fail the tasks that wait for the answer to a message that has been given up."""
        given_up = {id: sent for id, sent in tx.status_changes.items() if sent.status in GIVEN_UP}
        if given_up:
            for consumer in list(self._consumers):
                if consumer.reply_to in given_up:
                    self._notify(consumer, delivery_error(given_up[consumer.reply_to]))

    def close(self) -> None:
        for consumer in self._consumers:
            consumer.changed.notify()

    def _finish_round(self, consumers: list[_Consumer], job: StoreJob[_RoundResult]) -> None:
        result: _RoundResult = _RoundResult(dict.fromkeys(consumers, job.error)) if job.error else job.result
        self._end_round(consumers, result)

    def _end_round(self, consumers: list[_Consumer], result: _RoundResult) -> None:
        outcomes = result.outcomes
        self._give_back([outcomes[consumer] for consumer in outcomes if consumer not in self._consumers])
        for consumer in consumers:
            if consumer in self._consumers and (consumer in outcomes or not consumer.has_had_round):
                consumer.has_had_round = True
                self._notify(consumer, outcomes.get(consumer))
        if result.next_due_at is not None:
            wait_s = min(max(result.next_due_at - self._store.environment.wall(), 0.001), CLOCK_CHECK_S)
            self._due_timer.wake_by(anyio.current_time() + wait_s)
        self._is_running = False
        if self._needs_another_round:
            self.wake()

    def _notify(self, consumer: _Consumer, outcome: InboxRow | Exception | None) -> None:
        if outcome is not None:
            consumer.outcome = outcome
            del self._consumers[consumer]
        consumer.changed.notify()

    def _give_back(self, outcomes: Sequence[InboxRow | Exception | None]) -> None:
        """Make unread again the messages that were taken for consumers which have gone."""
        rows = [outcome for outcome in outcomes if isinstance(outcome, InboxRow)]
        if not rows:
            return

        def work(tx: MessageTransaction) -> None:
            for row in rows:
                unread = evolve(row, state="unread", attempts=row.attempts - 1, taken_by=None, handling=None)
                inbox_sql.save_take(tx.db, tx.agent, unread)

        def log_failure(job: StoreJob[None]) -> None:
            if isinstance(job.error, StorageFailed):
                logger.error("%d messages stay taken, and `inbox.list` has them. %s", len(rows), job.error)

        self._store.submit(work, then=log_failure)
        self.wake()


def _run_round(tx: MessageTransaction, consumers: list[_Consumer]) -> _RoundResult:
    """Share out the unread messages. The consumers that wait for an answer go first."""
    next_due_at = inbox_sql.wake_due(tx.db, tx.agent, tx.wall)
    expiry.sweep_inbox(tx)
    outcomes: dict[_Consumer, InboxRow | Exception] = {}
    askers: dict[str, list[_Consumer]] = {}  # by the id of their question
    for consumer in consumers:
        if consumer.reply_to:
            askers.setdefault(consumer.reply_to, []).append(consumer)
    if askers:
        for row in inbox_sql.unread_answers(tx.db, tx.agent, askers):
            if row.answers and askers[row.answers]:
                asker = askers[row.answers].pop(0)
                outcomes[asker] = _mark_taken(tx, row, asker)
    for id, unanswered in askers.items():
        for asker in unanswered:
            error = None if asker.has_had_round else _why_not_wait(tx, id)
            if error:
                outcomes[asker] = error
    others = [consumer for consumer in consumers if not consumer.reply_to]
    handlers = [consumer for consumer in others if consumer.is_handler]
    if handlers and _share_out_around_suspects(tx, handlers, outcomes):
        others = [consumer for consumer in others if not consumer.is_handler]
    for consumer, row in zip(others, inbox_sql.unread(tx.db, tx.agent, len(others)), strict=False):
        outcomes[consumer] = _mark_taken(tx, row, consumer)
    return _RoundResult(outcomes, next_due_at)


def _share_out_around_suspects(
    tx: MessageTransaction, handlers: list[_Consumer], outcomes: dict[_Consumer, InboxRow | Exception]
) -> bool:
    """Serve the handlers if the inbox has suspects, and return whether it has.

    Suspects go first, and only one is out at a time. The process that has it gets nothing else meanwhile.
    """
    takers = inbox_sql.takers_of_suspects(tx.db, tx.agent)
    if not takers:
        suspect = inbox_sql.next_suspect(tx.db, tx.agent)
        if suspect is None:
            return False
        outcomes[handlers[0]] = _mark_taken(tx, suspect, handlers[0])
        takers = [handlers[0].call_key]
    busy = {process_in(key) for key in takers}
    free = [handler for handler in handlers if process_in(handler.call_key) not in busy]
    for handler, row in zip(free, inbox_sql.unread_but_suspects(tx.db, tx.agent, len(free)), strict=False):
        outcomes[handler] = _mark_taken(tx, row, handler)
    return True


def _mark_taken(tx: MessageTransaction, row: InboxRow, consumer: _Consumer) -> InboxRow:
    """Take a message that is in the inbox already."""
    row = _take(tx, row, consumer)
    inbox_sql.save_take(tx.db, tx.agent, row)
    return row


def _take(tx: MessageTransaction, row: InboxRow, consumer: _Consumer) -> InboxRow:
    """Return the message's row as it is once taken, which is left for the caller to store."""
    if row.answers:
        inbox_sql.set_answer_taken(tx.db, tx.agent, row.answers, by_other=not consumer.reply_to)
    state: InboxState = "held" if consumer.hold else "taken"
    if consumer.is_handler:
        row = evolve(row, handling="waiting" if row.suspicion else "together")
    return evolve(row, state=state, attempts=row.attempts + 1, taken_by=consumer.call_key)


def _why_not_wait(tx: MessageTransaction, id: str) -> Exception | None:
    """The error for a task that would wait in vain for an answer to this message."""
    sent = history_sql.find_sent(tx.db, tx.agent, id)
    if sent is None:
        return unknown_id_error(id)
    if inbox_sql.is_answer_taken(tx.db, tx.agent, id):
        return AnswerTaken(
            f"Another consumer of the inbox has taken the answer to {id}. "
            "An answer is reserved only while `notes.ask` or `receive(reply_to=)` is waiting for it.",
            id,
        )
    return delivery_error(sent) if sent.status in GIVEN_UP else None
