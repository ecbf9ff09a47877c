"""An agent's inbox: its messages as users see them. `dispatcher` hands each to one consumer."""

import builtins
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Self, final

from attrs import field, frozen

from a2al._base import arguments
from a2al._base.errors import NoAnswer, NodeClosed
from a2al._base.forks import OwningProcess
from a2al._runtime.messages import expiry, inbox_sql, tracing
from a2al._runtime.messages.attempt_log import AttemptLog
from a2al._runtime.messages.attempts import Attempt, AttemptChange
from a2al._runtime.messages.consumers import Consumers
from a2al._runtime.messages.consuming import CONCURRENCY_MAX, DEFER_BACKOFF, ConsumeCall
from a2al._runtime.messages.dispatcher import Dispatcher
from a2al._runtime.messages.drafts import chat_reply_draft, checked_reply_to, note_draft, with_headers
from a2al._runtime.messages.inbox_sql import InboxRow, InboxState
from a2al._runtime.messages.outbox import Delivery, Outbox
from a2al._runtime.messages.transactions import LetterDraft, MessageStore, MessageTransaction
from a2al._runtime.objects.store import File
from a2al.core.identity.aid import AID
from a2al.core.json_bodies import NO_JSON, choose_body
from a2al.core.json_depth import parse_json
from a2al.core.messages import headers as message_headers
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import TEXT_NOTE, LetterKind
from a2al.core.objects.refs import ObjectRef, attached
from a2al.core.rooms.values import Invitation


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
        dispatcher: Dispatcher,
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
