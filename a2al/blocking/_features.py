"""The blocking forms of an agent's features. Each class gets its docstrings from the async one."""

import builtins
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, final

import anyio

import a2al
from a2al import AID, Entry, NodeClosed, ObjectRef
from a2al._base import arguments
from a2al._runtime.messages.consuming import CONCURRENCY_MAX, WrongHandler
from a2al._runtime.objects.objects import check_progress
from a2al.blocking._portal import CallerQueue, Portal, SyncIterator
from a2al.blocking._serving import HandlerThreads
from a2al.blocking._wrapper import SyncWrapper, parameters_of, sync_method


@final
class Access(SyncWrapper[a2al.Access]):
    """The blocking form of `a2al.Access`."""

    allow = sync_method(a2al.Access.allow)
    deny = sync_method(a2al.Access.deny)
    forget = sync_method(a2al.Access.forget)
    set_token = sync_method(a2al.Access.set_token)
    rules = sync_method(a2al.Access.rules)


@final
class Records(SyncWrapper[a2al.Records]):
    """The blocking form of `a2al.Records`."""

    set_profile = sync_method(a2al.Records.set_profile)
    profile = sync_method(a2al.Records.profile)
    put = sync_method(a2al.Records.put)
    get = sync_method(a2al.Records.get)
    remove = sync_method(a2al.Records.remove)


@final
class PeerStream(SyncWrapper[a2al.PeerStream]):
    """The blocking form of `a2al.PeerStream`."""

    peer: AID

    send = sync_method(a2al.PeerStream.send)
    send_eof = sync_method(a2al.PeerStream.send_eof)

    def __init__(self, portal: Portal, inner: a2al.PeerStream) -> None:
        super().__init__(portal, inner)
        self._unread = b""  # what an interrupted `receive` had taken

    def receive(self, max_bytes: int = 65536) -> bytes:
        arguments.whole(max_bytes, "max_bytes", least=1)
        return self._portal.call(partial(self._receive, max_bytes), self._put_back)

    def close(self) -> None:
        """Close the stream. What was sent is still delivered, while the node stays open."""
        self.__exit__(None, None, None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        try:
            return self.receive()
        except anyio.EndOfStream:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._unread = b""
        with suppress(NodeClosed):
            self._portal.call(lambda: self._inner.__aexit__(error_type, error, traceback))

    async def _receive(self, max_bytes: int) -> bytes:
        if not self._unread:
            return await self._inner.receive(max_bytes)
        data = self._unread[:max_bytes]
        self._unread = self._unread[max_bytes:]
        return data

    async def _put_back(self, data: bytes) -> None:
        self._unread = data + self._unread

    async def _undo(self) -> None:
        await self._inner.__aexit__(KeyboardInterrupt, KeyboardInterrupt(), None)


@final
class Delivery(SyncWrapper[a2al.Delivery]):
    """The blocking form of `a2al.Delivery`."""

    id: str
    peer: AID

    status = sync_method(a2al.Delivery.status)
    wait = sync_method(a2al.Delivery.wait)
    cancel = sync_method(a2al.Delivery.cancel)
    wait_file = sync_method(a2al.Delivery.wait_file)


@final
class Message(SyncWrapper[a2al.Message]):
    """The blocking form of `a2al.Message`."""

    id: str
    sender: AID
    channel: Literal["note", "chat"]
    body: bytes
    text: str
    headers: dict[str, str]
    type: int
    reply_to: str | None
    sentence: int | None
    sent_at: float
    file: ObjectRef | None
    room_link: str | None
    state: Literal["unread", "taken", "held", "deferred", "dead"]
    attempts: int

    done = sync_method(a2al.Message.done)
    defer = sync_method(a2al.Message.defer)
    reply = sync_method(a2al.Message.reply, Delivery)

    def json(self) -> Any:
        return self._inner.json()

    def trace(self) -> AbstractContextManager[None]:
        return self._inner.trace()

    async def _undo(self) -> None:
        await self._inner.defer(delay=0)


@final
class Inbox(SyncWrapper[a2al.Inbox]):
    """The blocking form of `a2al.Inbox`."""

    receive = sync_method(a2al.Inbox.receive, Message)
    list = sync_method(a2al.Inbox.list, builtins.list[Message])

    def consume(
        self,
        handler: Callable[[Message], object],
        *,
        concurrency: int = 1,
        timeout: float | None = None,
        max_attempts: int = 5,
    ) -> None:
        def handle(message: a2al.Message) -> None:
            running.add(threading.current_thread())
            try:
                result = handler(Message(self._portal, message))
            finally:
                running.remove(threading.current_thread())
            if inspect.iscoroutine(result) or inspect.isgenerator(result):  # so its work has not been done
                result.close()
                raise WrongHandler(not_plain)

        async def run() -> None:
            threads = HandlerThreads(self._portal, CONCURRENCY_MAX)
            await self._inner.consume(
                lambda message: threads.run(partial(handle, message)),
                concurrency=concurrency,
                timeout=timeout,
                max_attempts=max_attempts,
            )

        running = self._inner._consumers.threads
        not_plain = "`handler` is a plain function here, not an async one or a generator."
        arguments.function(handler, "handler", "message")
        if inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError(not_plain)
        self._portal.call(run)

    def __iter__(self) -> Self:
        async def check_open() -> None:
            aiter(self._inner)

        self._portal.call(check_open)
        return self

    def __next__(self) -> Message:
        self._portal.process.check()
        try:
            return self.receive()
        except NodeClosed:
            raise StopIteration from None


@final
class Notes(SyncWrapper[a2al.Notes]):
    """The blocking form of `a2al.Notes`."""

    send = sync_method(a2al.Notes.send, Delivery)
    ask = sync_method(a2al.Notes.ask, Message)


@final
class Chat(SyncWrapper[a2al.Chat]):
    """The blocking form of `a2al.Chat`."""

    peer: AID

    send = sync_method(a2al.Chat.send, Delivery)
    read = sync_method(a2al.Chat.read)
    cursor = sync_method(a2al.Chat.cursor)
    unread = sync_method(a2al.Chat.unread)
    mark_read = sync_method(a2al.Chat.mark_read)


@final
class Contacts(SyncWrapper[a2al.Contacts]):
    """The blocking form of `a2al.Contacts`."""

    request = sync_method(a2al.Contacts.request)
    accept = sync_method(a2al.Contacts.accept)
    refuse = sync_method(a2al.Contacts.refuse)
    remove = sync_method(a2al.Contacts.remove)
    block = sync_method(a2al.Contacts.block)
    unblock = sync_method(a2al.Contacts.unblock)
    rename = sync_method(a2al.Contacts.rename)
    invite = sync_method(a2al.Contacts.invite)
    add = sync_method(a2al.Contacts.add)
    list = sync_method(a2al.Contacts.list)


@final
class Room(SyncWrapper[a2al.Room]):
    """The blocking form of `a2al.Room`."""

    id: str
    link: str
    title: str

    append = sync_method(a2al.Room.append)
    read = sync_method(a2al.Room.read)
    mark_read = sync_method(a2al.Room.mark_read)
    cursor = sync_method(a2al.Room.cursor)
    unread = sync_method(a2al.Room.unread)
    retract = sync_method(a2al.Room.retract)
    members = sync_method(a2al.Room.members)
    invite = sync_method(a2al.Room.invite)
    remove = sync_method(a2al.Room.remove)
    grant_admin = sync_method(a2al.Room.grant_admin)
    revoke_admin = sync_method(a2al.Room.revoke_admin)
    sync = sync_method(a2al.Room.sync)
    status = sync_method(a2al.Room.status)
    leave = sync_method(a2al.Room.leave)

    @parameters_of(a2al.Room.follow)
    def follow(self, **options: Any) -> Iterator[Entry]:
        return SyncIterator(self._portal, lambda: self._inner.follow(**options))


@final
class Rooms(SyncWrapper[a2al.Rooms]):
    """The blocking form of `a2al.Rooms`."""

    create = sync_method(a2al.Rooms.create, Room)
    join = sync_method(a2al.Rooms.join, Room)
    get = sync_method(a2al.Rooms.get, Room)
    list = sync_method(a2al.Rooms.list, builtins.list[Room])


@final
class Objects(SyncWrapper[a2al.Objects]):
    """The blocking form of `a2al.Objects`."""

    put = sync_method(a2al.Objects.put)
    remove = sync_method(a2al.Objects.remove)
    list = sync_method(a2al.Objects.list)

    @parameters_of(a2al.Objects.get)
    def get(self, *args: Any, progress: Any = None, **options: Any) -> Path:
        # Progress is reported on the thread that asked for the object, and not on the loop.
        def report(done: int, total: int | None) -> None:
            caller_queue.put(partial(progress, done, total))

        check_progress(progress)
        caller_queue = CallerQueue()
        options["progress"] = None if progress is None else report
        return self._portal.call(lambda: self._inner.get(*args, **options), caller_queue=caller_queue)
