"""The agent: the front door to everything that one AID does."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, final

import anyio.lowlevel
from attrs import Factory, frozen

from a2al._base import arguments
from a2al._base.concurrency import BackgroundTasks
from a2al._base.forks import OwningProcess
from a2al._runtime.context import AgentContext
from a2al._runtime.directory.api import Directory, Records
from a2al._runtime.directory.publications import Publications
from a2al._runtime.events import EventIterator
from a2al._runtime.keys.identity import Identity, MasterKey, check_lifetime
from a2al._runtime.keys.manager import KeyManager
from a2al._runtime.messages.contacts import Contacts
from a2al._runtime.messages.inbox import Inbox
from a2al._runtime.messages.messaging import Messaging
from a2al._runtime.messages.notes_and_chat import Chat, Notes
from a2al._runtime.messages.outbox import Delivery, message_id
from a2al._runtime.objects.objects import Objects
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.rooms.manager import RoomManager
from a2al._runtime.rooms.rooms import Rooms
from a2al._runtime.service.access import Access
from a2al._runtime.service.asgi_lifespan import App
from a2al._runtime.service.client import ServiceClient, Tunnel
from a2al._runtime.service.server import ServiceServer
from a2al._runtime.service.streams import PeerStream
from a2al.core.access import encode_token
from a2al.core.dht.payloads import Listing, Location
from a2al.core.events import Event
from a2al.core.identity.aid import AID

if TYPE_CHECKING:
    import httpx2  # slow to import, so it is loaded at the first call that needs it


@frozen
class AgentServices:
    """The owners of one agent's features."""

    agent_context: AgentContext
    publications: Publications
    directory: Directory
    records: Records
    access: Access
    service: ServiceServer
    caller: ServiceClient
    messaging: Messaging
    blob_store: BlobStore
    room_manager: RoomManager
    rooms: Rooms
    objects: Objects
    process: OwningProcess = Factory(OwningProcess)

    def close(self) -> None:
        self.messaging.close()
        self.room_manager.close()
        if not self.process.is_another:  # whose files these are
            self.blob_store.close()


@final
class Agent:
    """One AID on a node, from `node.agent`. Wherever a peer is expected, an `AID` or its text will do."""

    def __init__(self, parts: AgentServices, key_manager: KeyManager, tasks: BackgroundTasks) -> None:
        self._services = parts
        self._key_manager = key_manager
        self._tasks = tasks

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} {self.aid}>"

    @property
    def aid(self) -> AID:
        """Its permanent address."""
        return self._services.agent_context.aid

    @property
    def name(self) -> str:
        """What this node calls the agent. It is not published, and only invites show it."""
        return self._services.agent_context.name

    @property
    def identity(self) -> Identity:
        """The current operational key and its proof. Save it to be this agent on another machine."""
        return Identity(self._services.agent_context.signer)

    @property
    def access(self) -> Access:
        """Who may use its service."""
        return self._services.access

    @property
    def records(self) -> Records:
        """Its profile and custom records, and those of its peers."""
        return self._services.records

    @property
    def notes(self) -> Notes:
        """Sends messages to any agent."""
        return self._services.messaging.notes

    @property
    def contacts(self) -> Contacts:
        """Who may chat with it."""
        return self._services.messaging.contacts

    @property
    def inbox(self) -> Inbox:
        """The notes and chat that it has received."""
        return self._services.messaging.inbox

    @property
    def rooms(self) -> Rooms:
        """The rooms that it is in."""
        return self._services.rooms

    @property
    def objects(self) -> Objects:
        """The files that it holds, and fetches."""
        return self._services.objects

    def chat(self, peer: AID | str) -> Chat:
        """Its conversation with one contact."""
        return self._services.messaging.chat(AID(peer))

    async def delivery(self, id: str) -> Delivery:
        """A message that this agent has sent, in this run or an earlier one; or `LookupError`."""
        return await self._services.messaging.outbox.delivery(message_id(id, "id"))

    async def outbox(self) -> list[Delivery]:
        """The messages that are `queued` or `stored`, oldest first."""
        return await self._services.messaging.outbox.listed()

    def events(self, after: int | None = None) -> AsyncIterator[Event]:
        """The events whose `seq` is above `after`, and then each as it happens, until the node closes.

        None starts at this call, and 0 replays what is kept. A gap shows as `EventsTruncated`.
        """
        return EventIterator(self._services.messaging.agent_store, after)

    async def rotate(
        self, source: MasterKey | Identity | None = None, *, lifetime: float | None = None
    ) -> None:
        """Change to a new operational key, keeping the AID. Nodes that learn of it refuse the old one.

        `source` is the master key, or an identity issued from it. By default the master key is read from
        the data folder, and the new key gets the old one's `lifetime`.
        """
        arguments.instance(source, "source", MasterKey, Identity, None)
        check_lifetime(lifetime)
        if isinstance(source, Identity) and lifetime is not None:
            raise ValueError("An identity has its lifetime already. Give `lifetime` where it is issued.")
        self._services.agent_context.check_present()
        async with self._key_manager.turns.take():
            self._services.agent_context.check_present()
            await self._key_manager.rotate(self._services.agent_context, source, lifetime)
        await self._services.publications.settled()

    async def advertise(
        self,
        capability: str,
        *,
        name: str = "",
        brief: str = "",
        tags: Iterable[str] = (),
        protocols: Iterable[str] = (),
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        """List this agent under a capability, such as `lang.translate`. It is remembered and renewed."""
        await self._services.directory.advertise(capability, name, brief, tags, protocols, meta)

    async def withdraw(self, capability: str) -> None:
        """Take a listing away. One that is not advertised is no error."""
        await self._services.directory.withdraw(capability)

    async def discover(
        self,
        capability: str,
        *,
        tags: Iterable[str] = (),
        protocols: Iterable[str] = (),
        limit: int | None = None,
    ) -> list[Listing]:
        """Who lists the capability with all of `tags` and any of `protocols`, the latest renewed first."""
        await self._checkpoint()
        return await self._services.directory.discover(capability, tags, protocols, limit)

    async def resolve(self, peer: AID | str) -> Location:
        """The peer's newest endpoint record, or `PeerNotFound`."""
        await self._checkpoint()
        return await self._services.directory.resolve(AID(peer))

    async def wait_for(self, peer: AID | str, *, timeout: float | None = None) -> None:
        """Return once the peer answers as itself, whether or not it serves anything."""
        await self._checkpoint()
        await self._services.caller.wait_for(AID(peer), arguments.timeout(timeout))

    async def fetch(
        self,
        peer: AID | str,
        path: str,
        *,
        method: str | None = None,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] | None = None,
        params: Mapping[str, Any] | Iterable[tuple[str, Any]] | str | None = None,
        content: str | bytes | AsyncIterable[bytes] | None = None,
        json: Any = None,
        token: str | None = None,
        timeout: float | None = 60,
        max_bytes: int | None = 64 * 2**20,
    ) -> "httpx2.Response":
        """Make one HTTP request of the peer's service. The method is GET, or POST if there is a body.

        None lifts either limit. A larger response raises `TooLarge` and is never cut. Only GET, HEAD and
        OPTIONS are ever sent twice, and only if the peer seems to have restarted.
        """
        from a2al._runtime.service.http_fetch import build_request, fetch

        self._tasks.process.check()
        request = build_request(aid := AID(peer), path, method, headers, params, content, json)
        return await fetch(
            request,
            aid,
            encode_token(token),
            self._services.caller,
            self._tasks,
            timeout=arguments.timeout(timeout),
            max_bytes=arguments.limit(max_bytes, "max_bytes"),
        )

    def http_client(
        self,
        *,
        base_url: str = "",
        tokens: Mapping[Any, str] | None = None,
        timeout: "float | httpx2.Timeout | None" = 60,
    ) -> "httpx2.AsyncClient":
        """A client for `a2al://<AID>/path` URLs that calls as this agent, and streams both ways.

        `tokens` maps peers to their access tokens. The client raises httpx2's errors, caused by ours.
        """
        from a2al._runtime.service.http_transport import AgentTransport, checked_base_url, checked_timeout

        self._tasks.process.check()
        tokens = arguments.mapping(tokens, "tokens")
        by_peer = {AID(peer): encode_token(token) for peer, token in tokens.items()}
        transport = AgentTransport(self._services.caller, by_peer, self._tasks)
        return transport.client(base_url=checked_base_url(base_url), timeout=checked_timeout(timeout))

    async def connect(self, peer: AID | str, *, token: str | None = None) -> PeerStream:
        """A byte stream to the peer's service. Close it, or use it in `async with`."""
        return PeerStream(await self._services.caller.open(AID(peer), encode_token(token)))

    def tunnel(
        self, peer: AID | str, *, port: int = 0, token: str | None = None
    ) -> AbstractAsyncContextManager[Tunnel]:
        """A port on 127.0.0.1 that leads to the peer's service. Only this user's programs may use it."""
        return self._services.caller.tunnel(
            AID(peer), arguments.whole(port, "port", 0, 65535), encode_token(token)
        )

    async def serve(self, app: App, *, lifespan: bool = True, state: Mapping[str, Any] | None = None) -> None:
        """Serve an ASGI app at this AID, and return once it has started. `access` says who may call it.

        Pass `lifespan=False` where another server runs the app. `state` seeds each request's `state`.
        """
        await self._checkpoint()
        await self._services.service.serve_app(app, state, lifespan=lifespan)

    async def serve_streams(self, handler: Callable[[PeerStream], Awaitable[object]]) -> None:
        """Run `handler(stream)` in a task of its own for each stream, which is closed when it returns."""
        await self._checkpoint()
        self._services.service.serve_streams(handler)

    async def serve_tcp(self, host: str, port: int) -> None:
        """Join each stream to a new TCP connection to this address."""
        await self._checkpoint()
        self._services.service.serve_tcp(host, port)

    async def stop_serving(self) -> None:
        """Take no new streams, give open ones two seconds, and then shut the service down."""
        self._tasks.process.check()
        await self._services.service.stop()
        await anyio.lowlevel.checkpoint()  # last, since a cancelled caller still stops the service

    async def _checkpoint(self) -> None:
        self._tasks.process.check()
        await anyio.lowlevel.checkpoint()
