"""The public classes as each process of a shared node has them.

A proxy is a subclass of the real class, and each async method that it inherits is replaced by one that has
the owner run the real method. So a new method needs nothing here. What is written out below is the rest:
properties, iterators, and the methods that run the user's own code, which must stay in the user's process.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import anyio
import anyio.lowlevel
from attrs import frozen

from a2al._base import arguments
from a2al._base.errors import ConnectionLost, NotAMember, StorageFailed
from a2al._base.paging import PagedIterator
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime.agent import Agent
from a2al._runtime.agent_store import EventIterator
from a2al._runtime.context import AgentContext
from a2al._runtime.directory.api import Records
from a2al._runtime.messages.contacts import Contacts
from a2al._runtime.messages.inbox import Inbox
from a2al._runtime.messages.notes_and_chat import Chat, Notes
from a2al._runtime.messages.outbox import Outbox
from a2al._runtime.objects.objects import Objects, check_progress
from a2al._runtime.registry import AgentRegistry
from a2al._runtime.rooms.entries_sql import EntryFilter
from a2al._runtime.rooms.room import Follower, Room
from a2al._runtime.rooms.rooms import Rooms
from a2al._runtime.running import RunningNode
from a2al._runtime.service.access import Access
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.service import Service
from a2al._runtime.sharing.calls import OwnerLost
from a2al._runtime.sharing.references import Reference
from a2al.core.events import Event
from a2al.core.identity.aid import AID
from a2al.core.rooms.values import Entry

if TYPE_CHECKING:
    from a2al._runtime.sharing.client import OwnerClient

# mypy: disable-error-code="misc"
# The public classes are final for users, and are subclassed here.

_PROXY_CLASSES: dict[type, type["Proxy"]] = {}


class Proxy:
    """The first base of every proxy class, whose second base is the real class.

    The methods that are named in `LOCAL` are inherited as they are.
    """

    LOCAL: ClassVar[tuple[str, ...]] = ()

    def __init__(self, client: "OwnerClient", reference: Reference) -> None:
        self._client = client
        self._reference = reference
        self._process = client.tasks.process

    def __init_subclass__(cls) -> None:
        _, real = cls.__bases__
        _PROXY_CLASSES[real] = cls
        cls.__name__ = real.__name__  # which errors show to users
        for name, method in vars(real).items():
            is_kept = name.startswith("__") or name in cls.LOCAL or name in vars(cls)
            if inspect.iscoroutinefunction(method) and not is_kept:
                setattr(cls, name, _forwarded(method))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Proxy) and (self._client, self._reference) == (
            other._client,
            other._reference,
        )

    def __hash__(self) -> int:
        return hash(self._reference)


def _forwarded(method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    @wraps(method)
    async def forward(self: Proxy, /, *positional: object, **named: object) -> object:
        return await self._client.call(self._reference, method.__name__, *positional, **named)

    return forward


def make_proxy(client: "OwnerClient", reference: Reference) -> Any:
    return _PROXY_CLASSES[reference.kind](client, reference)


class SharedAccess(Proxy, Access):
    """The proxy of `Access`."""


class SharedRecords(Proxy, Records):
    """The proxy of `Records`."""


class SharedNotes(Proxy, Notes):
    """The proxy of `Notes`."""


class SharedContacts(Proxy, Contacts):
    """The proxy of `Contacts`."""


class SharedRooms(Proxy, Rooms):
    """The proxy of `Rooms`."""


class SharedObjects(Proxy, Objects):
    """The proxy of `Objects`."""

    async def get(self, *positional: Any, **named: Any) -> Any:
        check_progress(named.get("progress"))  # here, since the owner is given only a stand-in for it
        return await self._client.call(self._reference, "get", *positional, **named)


class SharedOutbox(Proxy, Outbox):
    """The proxy of `Outbox`, which a `Delivery` holds."""


class SharedInbox(Proxy, Inbox):
    """The proxy of `Inbox`, which a `Message` holds too."""

    LOCAL = ("consume",)

    def __init__(self, client: "OwnerClient", reference: Reference) -> None:
        super().__init__(client, reference)
        self._consumers = client.consumers

    def __aiter__(self) -> Self:
        self._client.check_present(self._reference)
        return self


class SharedChat(Proxy, Chat):
    """The proxy of `Chat`."""

    def __init__(self, client: "OwnerClient", reference: Reference) -> None:
        super().__init__(client, reference)
        self.peer = reference.key


class SharedRoom(Proxy, Room):
    """The proxy of `Room`."""

    @property
    def id(self) -> str:
        return str(self._reference.key[0])

    @property
    def link(self) -> str:
        return str(self._reference.key[1])

    @property
    def title(self) -> str:
        return str(self._reference.key[2])

    def _follow(self, after: int | None, wanted: EntryFilter) -> AsyncIterator[Entry]:
        rooms = Reference(Rooms, self._reference.agent)  # which is still there after the room has been left
        read = partial(self._client.call, rooms, _next_entries, self.id, wanted)
        return _Pages(read, after, start=partial(self._client.call, rooms, _cursor, self.id))


class SharedClient(Proxy, ServiceClient):
    """The proxy of `ServiceClient`. In the owner's own process, its streams need no forwarding."""

    async def open(
        self,
        peer: AID,
        token: bytes,
        request: Sequence[bytes] = (),
        *,
        runs_once: bool = False,
        on_sent: Callable[[], None] | None = None,
    ) -> AsyncStream:
        client = self._client
        if agent := client.own_agent(self._reference):
            return await agent._services.client.open(
                peer, token, request, runs_once=runs_once, on_sent=on_sent
            )
        if runs_once and on_sent:
            on_sent()  # now, since word of the real moment could come too late
        try:
            stream = await client.call(self._reference, "open", peer, token, request, runs_once=runs_once)
        except OwnerLost as error:
            raise ConnectionLost(f"{error} {peer} may have acted on the request.", peer) from None
        return cast(AsyncStream, stream)


class SharedNode(Proxy, RunningNode):
    """The proxy of `RunningNode`."""

    @property
    def registry(self) -> AgentRegistry:
        raise ValueError("This needs a node of its own, and that one is shared. Open it without `shared`.")

    @property
    def address(self) -> str:
        self._client.check_present(self._reference)
        return self._client.address

    async def back_up(self, target: Path, add_files: object = None) -> None:
        try:
            await self._client.call(self._reference, "back_up", target)
        except OwnerLost as error:
            raise StorageFailed(f"{error} If {target} has no backup, try again.") from None


class _Admitter:
    """Tells the owner whether this process serves an agent."""

    def __init__(self, client: "OwnerClient", agent: AID) -> None:
        self._client = client
        self._agent = agent

    def add(self, handler: Handler) -> None:
        self._client.set_handler(self._agent, handler)

    def remove(self, handler: Handler) -> None:
        self._client.set_handler(self._agent, None)

    async def settled(self) -> None:
        await self._client.ping()
        await anyio.lowlevel.checkpoint()  # so that the tasks of the streams that came before it have begun


@frozen
class _Messaging:
    """What `Agent` reads of its `Messaging`."""

    notes: Notes
    contacts: Contacts
    inbox: Inbox
    chat: Callable[[AID], Chat]


@frozen
class _Services:
    """What `Agent` reads of its `AgentServices`. The context and the service are this process's own."""

    agent_context: AgentContext
    service: Service
    client: ServiceClient
    access: Access
    records: Records
    rooms: Rooms
    objects: Objects
    messaging: _Messaging


class SharedAgent(Proxy, Agent):
    """The proxy of `Agent`. Each process has one for each agent, and may give it a service of its own."""

    LOCAL = ("fetch", "connect", "serve", "serve_streams", "serve_tcp", "stop_serving", "_checkpoint")

    def __init__(self, client: "OwnerClient", agent_context: AgentContext) -> None:
        def part(kind: type, key: object = None) -> Any:
            return make_proxy(client, Reference(kind, aid, key))

        aid = agent_context.aid
        super().__init__(client, Reference(Agent, aid))
        self._tasks = client.tasks
        self._services: Any = _Services(
            agent_context=agent_context,
            service=Service(agent_context, _Admitter(client, aid), client.tasks),
            client=part(ServiceClient),
            access=part(Access),
            records=part(Records),
            rooms=part(Rooms),
            objects=part(Objects),
            messaging=_Messaging(part(Notes), part(Contacts), part(Inbox), chat=partial(part, Chat)),
        )

    def events(self, after: int | None = None) -> AsyncIterator[Event]:
        client = self._client
        client.check_present(self._reference)
        read = partial(client.call, Reference(Inbox, self.aid), _next_events)
        if after is not None:
            return _Pages(read, arguments.whole(after, "after"))
        return _Pages(read, None, client.call_soon(Reference(Inbox, self.aid), _last_event))


class _Pages(PagedIterator[Any]):
    """An iterator over events or entries, which asks for the page after the last `seq` that it has had.

    The owner keeps nothing for it, so it goes on at the next owner. With no `after`, it begins at the `seq`
    that `start` gives.
    """

    def __init__(
        self,
        read: Callable[[int], Awaitable[list[Any]]],
        after: int | None,
        start: Callable[[], Awaitable[int]] | None = None,
    ) -> None:
        super().__init__()
        self._read = read
        self._after = after
        self._start = start

    async def _read_or_wait(self) -> None:
        if self._after is None:
            assert self._start is not None
            first = await self._start()
            self._after = first if self._after is None else self._after
        after = self._after
        page = await self._read(after)
        if not page:
            raise StopAsyncIteration
        if after == self._after:  # or another task that shares the iterator has read it
            self._ready += page
            self._after = page[-1].seq


# These run in the owner.


async def _last_event(inbox: Inbox) -> int:
    return inbox._store.agent_store.last_seq


async def _next_events(inbox: Inbox, after: int) -> list[Event]:
    return await EventIterator(inbox._store.agent_store, after).next_page()


async def _cursor(rooms: Rooms, id: str) -> int:
    try:
        return await (await rooms.get(id)).cursor()
    except NotAMember:
        return 0  # and the first page ends the iteration


async def _next_entries(rooms: Rooms, id: str, wanted: EntryFilter, after: int) -> list[Entry]:
    return await Follower(rooms._room_manager, bytes.fromhex(id), after, wanted).next_page()
