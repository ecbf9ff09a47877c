"""One agent's chat with one peer: sending, and the history."""

from typing import final

from attrs import evolve, frozen

from a2al._base import arguments
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import history_sql, validation
from a2al._runtime.messages.outbox import Delivery, Outbox
from a2al._runtime.objects.store import File
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.objects.refs import ObjectRef, attached


@final
@frozen
class ChatMessage:
    """A line of a chat's history. `position` grows along it, with gaps. Only ours have a `status`."""

    position: int
    id: str
    sender: AID
    text: str
    sent_at: float
    reply_to: str | None
    sentence: int | None
    status: DeliveryStatus | None
    file: ObjectRef | None


@final
class Chat:
    """`agent.chat(peer)`. What the peer says also comes to the inbox, which has a state of its own."""

    def __init__(self, peer: AID, agent_store: AgentStore, outbox: Outbox) -> None:
        self.peer = peer
        self._agent_store = agent_store
        self._outbox = outbox

    async def send(
        self,
        text: str = "",
        *,
        reply_to: str | None = None,
        sentence: int | None = None,
        file: File | None = None,
    ) -> Delivery:
        """Return once the message is on our disk. If the peer has yet to accept us, it waits until then.

        `reply_to` is the id of the message that it answers, and `sentence` picks one of that, from 1.
        """
        draft = validation.chat(text, reply_to, sentence, has_file=file is not None)
        return await self._outbox.send(self.peer, draft, file)

    async def read(self, *, after: int = 0, limit: int | None = None) -> list[ChatMessage]:
        """Both sides' messages beyond a position, oldest first. It does not move the read cursor."""
        span = arguments.whole(after, "after"), arguments.limit(limit)
        rows = await self._agent_store.run(
            lambda change: history_sql.history(change.db, change.agent, self.peer, *span)
        )
        me = self._agent_store.agent_context.aid
        return [
            ChatMessage(
                position,
                letter.id,
                me if status else self.peer,
                letter.body.decode(errors="replace"),
                letter.sent_at_ms / 1000,
                letter.reply_to,
                letter.sentence,
                status,
                attached(letter.attachment, me if status else self.peer),
            )
            for position, status, letter in rows
        ]

    async def cursor(self) -> int:
        """The position up to which the chat is marked read."""
        return (await self._agent_store.run(lambda change: change.correspondent(self.peer))).read_position

    async def unread(self) -> int:
        """How many of the peer's messages are beyond the cursor."""
        return (await self._agent_store.run(lambda change: change.correspondent(self.peer))).unread

    async def mark_read(self, position: int | None = None) -> None:
        """Move the cursor forward to a position, or to the end."""

        def move(change: Transaction) -> None:
            one, chat = change.correspondent(self.peer), (change.db, change.agent, self.peer)
            if (cursor := min(wanted, history_sql.last_position(*chat))) > one.read_position:
                change.save(
                    evolve(one, read_position=cursor, unread=history_sql.count_received(*chat, cursor))
                )

        wanted = arguments.WHOLE_MAX if position is None else arguments.whole(position, "position")
        await self._agent_store.run(move)
