"""The inbox and its messages, as users see them."""

import builtins
from typing import Literal, Self, final

from attrs import field, frozen

from a2al._base import arguments
from a2al._base.errors import NoAnswer, NodeClosed
from a2al._base.forks import Origin
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import inbox_sql, validation
from a2al._runtime.messages.dispatch import Dispatcher
from a2al._runtime.messages.inbox_sql import InboxState, Item
from a2al._runtime.messages.outbox import Delivery, Outbox
from a2al._runtime.objects.store import File
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import TEXT_NOTE, Kind
from a2al.core.objects.refs import ObjectRef, attached
from a2al.core.rooms.links import Invitation

DEFER_PAUSES_S = (1.0, 3600.0)  # after the first attempt, and the longest; each is twice the last


@final
@frozen
class Message:
    """A note or a chat message from a verified sender. It stays in the inbox until it is done.

    `state` and `attempts`, which counts its takes, are as they were when it was taken or listed.
    `sent_at` is Unix time by the sender's clock.
    """

    id: str
    sender: AID
    channel: Literal["note", "chat"]
    body: bytes = field(repr=lambda body: f"{body[:60]!r}{'...' * (len(body) > 60)}")
    type: int = field(repr=False)
    reply_to: str | None
    sentence: int | None = field(repr=False)
    sent_at: float = field(repr=False)
    file: ObjectRef | None
    state: InboxState
    attempts: int
    _inbox: "Inbox" = field(repr=False, eq=False)

    @property
    def text(self) -> str:
        """The body as UTF-8, with U+FFFD for what is not."""
        return self.body.decode(errors="replace")

    @property
    def room_link(self) -> str | None:
        """What to pass to `rooms.join`, if this is an invitation to a room."""
        return str(invitation.link) if (invitation := Invitation.read(self.type, self.body)) else None

    async def done(self) -> None:
        """Take the message out of the inbox for good. Once this returns, no crash brings it back."""
        await self._inbox._agent_store.run(self._finish, on_loop=True)

    async def defer(self, *, delay: float | None = None) -> None:
        """Make it unread again after `delay` seconds, letting later messages pass.

        By default that is 1 s after the first attempt, and doubles with each up to an hour. It does nothing
        if the message has since been done or taken again.
        """
        if delay is None:
            delay = min(DEFER_PAUSES_S[0] * 2 ** min(max(self.attempts - 1, 0), 32), DEFER_PAUSES_S[1])
        await self._inbox._defer(self, float(arguments.seconds(delay, "delay")))

    async def reply(
        self, body: str | bytes = "", *, file: File | None = None, done: bool = False
    ) -> Delivery:
        """Answer on the same channel, naming this message. With `done`, both are one commit."""
        arguments.flag(done, "done")
        if self.channel == "note":
            draft = validation.note(body, self.id, TEXT_NOTE)
        else:
            draft = validation.chat_answer(body, self.id, has_file=file is not None)
        return await self._inbox._outbox.send(
            self.sender, draft, file, self._finish if done else lambda change: None
        )

    def _finish(self, change: Transaction) -> None:
        change.made_room = True
        inbox_sql.finish(change.db, change.agent, self.id, Kind.NOTE if self.channel == "note" else Kind.CHAT)


@final
class Inbox:
    """`agent.inbox`: notes and chat in one queue. `async for` takes each in turn, until the node closes.

    Each message goes to one consumer. One that was taken and is not done is unread again after a restart.
    """

    def __init__(self, agent_store: AgentStore, dispatcher: Dispatcher, outbox: Outbox) -> None:
        self._agent_store = agent_store
        self._origin = Origin()
        self._dispatcher = dispatcher
        self._outbox = outbox

    def __aiter__(self) -> Self:
        self._agent_store.check_open()
        return self

    async def __anext__(self) -> Message:
        self._origin.check()
        try:
            return await self.receive()
        except NodeClosed:
            raise StopAsyncIteration from None

    async def receive(
        self, *, reply_to: str | None = None, hold: bool = False, timeout: float | None = None
    ) -> Message:
        """Take the oldest unread message. `timeout=0` takes only what waits; a cancelled call takes nothing.

        With `reply_to`, the id of a delivery, take only its recipient's answers, ahead of other consumers.
        That raises `AnswerTaken` at once if one of those has taken the answer, and `NoAnswer` at the timeout.
        With `hold`, the message stays taken across restarts, until it is done or deferred.
        """
        arguments.flag(hold, "hold")
        id = None if reply_to is None else validation.message_id(reply_to, "reply_to")
        if item := await self._dispatcher.take(id, arguments.timeout(timeout), hold=hold):
            return self._message(item)
        if id is None:
            raise TimeoutError(f"No message came in {timeout} s.")
        sent = await self._outbox.find(id)
        why = "" if sent.status is DeliveryStatus.DELIVERED else self._outbox.last_try(sent.peer)
        raise NoAnswer(f"No answer to {id} came in {timeout} s. The question is {sent.status}.{why}", id)

    async def list(self, *, limit: int | None = None) -> builtins.list[Message]:
        """The messages that are not done, oldest first. It changes nothing."""
        count = arguments.limit(limit)
        items = await self._agent_store.run(
            lambda change: inbox_sql.listed(change.db, change.agent, count, change.wall)
        )
        return [self._message(item) for item in items]

    async def _defer(self, message: Message, delay: float) -> None:
        def put_off(change: Transaction) -> None:
            inbox_sql.defer(change.db, change.agent, message.id, message.attempts, change.wall, delay)

        await self._agent_store.run(put_off, lambda job: self._dispatcher.stir())

    def _message(self, item: Item) -> Message:
        letter = item.letter
        return Message(
            letter.id,
            item.sender,
            "note" if letter.kind is Kind.NOTE else "chat",
            letter.body,
            letter.type,
            letter.reply_to,
            letter.sentence,
            letter.sent_at_ms / 1000,
            attached(letter.attachment, item.sender),
            item.state,
            item.attempts,
            self,
        )
