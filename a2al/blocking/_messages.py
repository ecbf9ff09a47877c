"""Notes, chat, contacts and the inbox."""

import builtins
from typing import Literal, Self, final

import a2al
from a2al import AID, NodeClosed, ObjectRef
from a2al.blocking._twin import Twin, mirror


@final
class Delivery(Twin[a2al.Delivery]):
    id: str
    peer: AID

    status = mirror(a2al.Delivery.status)
    wait = mirror(a2al.Delivery.wait)


@final
class Message(Twin[a2al.Message]):
    id: str
    sender: AID
    channel: Literal["note", "chat"]
    body: bytes
    text: str
    type: int
    reply_to: str | None
    sentence: int | None
    sent_at: float
    file: ObjectRef | None
    room_link: str | None
    state: Literal["unread", "taken", "held", "deferred"]
    attempts: int

    done = mirror(a2al.Message.done)
    defer = mirror(a2al.Message.defer)
    reply = mirror(a2al.Message.reply, Delivery)

    async def _give_back(self) -> None:
        await self._inner.defer(delay=0)


@final
class Inbox(Twin[a2al.Inbox]):
    receive = mirror(a2al.Inbox.receive, Message)
    list = mirror(a2al.Inbox.list, builtins.list[Message])

    def __iter__(self) -> Self:
        async def check_open() -> None:
            aiter(self._inner)

        self._loop.call(check_open)
        return self

    def __next__(self) -> Message:
        self._loop.origin.check()
        try:
            return self.receive()
        except NodeClosed:
            raise StopIteration from None


@final
class Notes(Twin[a2al.Notes]):
    send = mirror(a2al.Notes.send, Delivery)
    ask = mirror(a2al.Notes.ask, Message)


@final
class Chat(Twin[a2al.Chat]):
    peer: AID

    send = mirror(a2al.Chat.send, Delivery)
    read = mirror(a2al.Chat.read)
    cursor = mirror(a2al.Chat.cursor)
    unread = mirror(a2al.Chat.unread)
    mark_read = mirror(a2al.Chat.mark_read)


@final
class Contacts(Twin[a2al.Contacts]):
    request = mirror(a2al.Contacts.request)
    accept = mirror(a2al.Contacts.accept)
    refuse = mirror(a2al.Contacts.refuse)
    remove = mirror(a2al.Contacts.remove)
    block = mirror(a2al.Contacts.block)
    unblock = mirror(a2al.Contacts.unblock)
    rename = mirror(a2al.Contacts.rename)
    invite = mirror(a2al.Contacts.invite)
    add = mirror(a2al.Contacts.add)
    list = mirror(a2al.Contacts.list)
