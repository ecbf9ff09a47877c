"""The two ways in which a user sends a message: a note to any agent, and chat with a contact."""

from collections.abc import Mapping
from typing import Any, final

from attrs import evolve, frozen

from a2al._base import arguments
from a2al._runtime.messages import history_sql, tracing
from a2al._runtime.messages.drafts import chat_draft, note_draft, with_headers, with_ttl
from a2al._runtime.messages.history_sql import ChatRow
from a2al._runtime.messages.inbox import Inbox, Message
from a2al._runtime.messages.outbox import Delivery, Outbox
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al._runtime.objects.store import File
from a2al.core.identity.aid import AID
from a2al.core.json_bodies import NO_JSON, choose_body
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import TEXT_NOTE
from a2al.core.objects.refs import ObjectRef, attached


@final
class Notes:
    """Sends notes, which are messages to any agent, online or not, with no need to be its contact.

    It is `agent.notes`.
    """

    def __init__(self, outbox: Outbox, inbox: Inbox) -> None:
        self._outbox = outbox
        self._inbox = inbox

    async def send(
        self,
        peer: AID | str,
        body: str | bytes = "",
        *,
        json: Any = NO_JSON,
        headers: Mapping[str, str] | None = None,
        ttl: float | None = None,
        reply_to: str | None = None,
        file: File | None = None,
        type: int = TEXT_NOTE,
    ) -> Delivery:
        """Send a note. This returns once the note is on our disk, without waiting for the network.

        Args:
            peer: The recipient.
            body: The note, of up to 64 KiB. Text is sent as UTF-8.
            json: A value to send as JSON, in place of `body`.
            headers: Up to 30 names and values for the recipient's `message.headers`. They count towards the
                note's size. The delivery fails if the recipient runs a2ald or release 0.1.0.
            ttl: The seconds after which no consumer is handed the note, up to 7 days. The delivery fails if
                the recipient runs either of those.
            reply_to: The id of the message that it answers.
            file: An object, or a path or bytes to copy, for the recipient. Up to 1 MiB goes along.
            type: A number from 0 to 255 for the recipient's use. 4 is reserved for chat.

        Returns:
            A handle by which to follow the note's progress.

        Raises:
            InvalidAID: `peer` is not an AID.
            TooLarge: The body or the headers are over the limit.
            TypeError: `json` has something that JSON cannot hold.
            ValueError: Both `body` and `json` are given, `json` has NaN or an infinity, `reply_to` is not a
                message's id, or `type`, `ttl` or a header is not allowed.
            LookupError: `file` is an object that this agent does not hold.
            OSError: `file` is a path that cannot be read.
            InvalidIdentity: This agent's key has expired or has been replaced.
        """
        draft = with_headers(note_draft(choose_body(body, json), reply_to, type), headers)
        return await self._outbox.send(AID(peer), with_ttl(draft, ttl), file)

    async def ask(
        self,
        peer: AID | str,
        body: str | bytes = "",
        *,
        timeout: float | None = None,
        json: Any = NO_JSON,
        headers: Mapping[str, str] | None = None,
        ttl: float | None = None,
        reply_to: str | None = None,
        file: File | None = None,
        type: int = TEXT_NOTE,
    ) -> Message:
        """Send a note, and take the peer's answer to it, which no other consumer of the inbox can take.

        A timeout or a cancellation withdraws nothing. The answer then enters the inbox like any message. This
        also raises whatever `send` does.

        Args:
            peer: The recipient.
            body: The note, of up to 64 KiB. Text is sent as UTF-8.
            timeout: The most seconds to wait for the answer, or None for no limit.
            json: A value to send as JSON, in place of `body`.
            headers: Up to 30 names and values for the recipient's `message.headers`. They count towards the
                note's size. The delivery fails if the recipient runs a2ald or release 0.1.0.
            ttl: The seconds after which no consumer is handed the note, up to 7 days. The delivery fails if
                the recipient runs either of those.
            reply_to: The id of a message that the note itself answers.
            file: An object, or a path or bytes to copy, for the recipient. Up to 1 MiB goes along.
            type: A number from 0 to 255 for the recipient's use. 4 is reserved for chat.

        Returns:
            The answer, which stays in the inbox until it is done.

        Raises:
            DeliveryFailed: The note was refused, or has expired.
            NoAnswer: The time ran out. The error has the note's `id`.
        """
        timeout = arguments.timeout(timeout)
        with tracing.asking(peer):
            question = await self.send(
                peer, body, json=json, headers=headers, ttl=ttl, reply_to=reply_to, file=file, type=type
            )
            # The wait begins before the store takes up another job, so no answer can have been received yet.
            return await self._inbox.receive(reply_to=question.id, timeout=timeout)


@final
@frozen
class ChatMessage:
    """One message in a chat's history, from either side.

    Attributes:
        position: Its place in the history. Positions grow along it, with gaps.
        id: The message's id.
        sender: This agent or the peer.
        text: What was said.
        sent_at: When it was sent, in Unix time by the sender's clock.
        reply_to: The id of the message that it answers, if any.
        sentence: Which sentence of that message it answers, counted from 1, if it says.
        status: How far it has got, if this agent sent it. Otherwise None.
        file: The object that it refers to, if any.
    """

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
    """An agent's conversation with one contact, whose history both sides keep. It is `agent.chat(peer)`.

    What the peer says also comes to the inbox. Marking it read here and marking it done there are separate.

    Attributes:
        peer: The other side.
    """

    def __init__(self, peer: AID, store: MessageStore, outbox: Outbox) -> None:
        self.peer = peer
        self._store = store
        self._outbox = outbox

    async def send(
        self,
        text: str = "",
        *,
        reply_to: str | None = None,
        sentence: int | None = None,
        file: File | None = None,
    ) -> Delivery:
        """Send a chat message. This returns once the message is on our disk.

        If the peer has yet to accept our request to be contacts, the message waits in the outbox until then.

        Args:
            text: What to say. It may take up to 16,300 bytes as JSON, and less with a file.
            reply_to: The id of the message that it answers.
            sentence: Which sentence of that message it answers, counted from 1.
            file: An object, or a path or bytes to copy, for the peer. Up to 1 MiB goes along.

        Returns:
            A handle by which to follow the message's progress.

        Raises:
            NotAContact: The peer is not a contact, and has not been asked to be one.
            TooLarge: The text is over the limit.
            ValueError: `reply_to` is not a message's id, or `sentence` is out of range or lacks `reply_to`.
            LookupError: `file` is an object that this agent does not hold.
            OSError: `file` is a path that cannot be read.
            InvalidIdentity: This agent's key has expired or has been replaced.
        """
        draft = chat_draft(text, reply_to, sentence, has_file=file is not None)
        return await self._outbox.send(self.peer, draft, file)

    async def read(self, *, after: int = 0, limit: int | None = None) -> list[ChatMessage]:
        """Return both sides' messages, oldest first. This does not move the read cursor.

        Args:
            after: Only messages beyond this position are returned.
            limit: The most to return, or None for all.
        """
        after = arguments.whole(after, "after")
        limit = arguments.limit(limit)
        rows = await self._store.run(lambda tx: history_sql.history(tx.db, tx.agent, self.peer, after, limit))
        return [self._message(row) for row in rows]

    async def cursor(self) -> int:
        """Return the position up to which the chat is marked read."""
        return await self._store.run(lambda tx: tx.peer(self.peer).read_position)

    async def unread(self) -> int:
        """Return how many of the peer's messages are beyond the read cursor."""
        return await self._store.run(lambda tx: tx.peer(self.peer).unread)

    async def mark_read(self, position: int | None = None) -> None:
        """Move the read cursor forward. It never moves back.

        Args:
            position: The position to move it to, or None for the end.
        """
        wanted = arguments.WHOLE_MAX if position is None else arguments.whole(position, "position")

        def work(tx: MessageTransaction) -> None:
            row = tx.peer(self.peer)
            cursor = min(wanted, history_sql.last_position(tx.db, tx.agent, self.peer))
            if cursor > row.read_position:
                unread = history_sql.count_received(tx.db, tx.agent, self.peer, cursor)
                tx.save_peer(evolve(row, read_position=cursor, unread=unread))

        await self._store.run(work)

    def _message(self, row: ChatRow) -> ChatMessage:
        letter = row.letter
        sender = self._store.agent_context.aid if row.status else self.peer
        return ChatMessage(
            position=row.position,
            id=letter.id,
            sender=sender,
            text=letter.body.decode(errors="replace"),
            sent_at=letter.sent_at_ms / 1000,
            reply_to=letter.reply_to,
            sentence=letter.sentence,
            status=row.status,
            file=attached(letter.attachment, sender),
        )
