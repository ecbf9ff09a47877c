"""`Agent`, through which a user does everything that one AID can do.

Its methods check their arguments and pass them to the feature that does the work. See `AgentServices`.
"""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, final

import anyio.lowlevel

from a2al._base import arguments
from a2al._base.concurrency import BackgroundTasks
from a2al._runtime.agent_services import AgentServices
from a2al._runtime.agent_store import EventIterator
from a2al._runtime.directory.api import Records
from a2al._runtime.keys.identity import Identity, MasterKey, check_lifetime
from a2al._runtime.keys.manager import KeyManager
from a2al._runtime.messages.contacts import Contacts
from a2al._runtime.messages.drafts import message_id
from a2al._runtime.messages.inbox import Inbox
from a2al._runtime.messages.notes_and_chat import Chat, Notes
from a2al._runtime.messages.outbox import Delivery
from a2al._runtime.objects.objects import Objects
from a2al._runtime.rooms.rooms import Rooms
from a2al._runtime.service.access import Access
from a2al._runtime.service.asgi_lifespan import App
from a2al._runtime.service.client import Tunnel
from a2al._runtime.service.streams import PeerStream
from a2al.core.access import encode_token
from a2al.core.dht.payloads import Listing, Location
from a2al.core.events import Event
from a2al.core.identity.aid import AID

if TYPE_CHECKING:
    import httpx2  # slow to import, so it is loaded at the first call that needs it


@final
class Agent:
    """One AID on a node, which finds, calls, serves and messages other agents. It comes from `Node.agent`.

    Wherever a peer is expected, an `AID` or its text will do. Text that is no AID raises `InvalidAID`. Once
    the node has closed or the agent has been removed, using the agent raises `NodeClosed`.
    """

    def __init__(self, services: AgentServices, key_manager: KeyManager, tasks: BackgroundTasks) -> None:
        self._services = services
        self._key_manager = key_manager
        self._tasks = tasks

    def __repr__(self) -> str:
        return f"<Agent {self.name!r} {self.aid}>"

    @property
    def aid(self) -> AID:
        """The agent's permanent address."""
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
        """The rules for who may use the agent's service."""
        return self._services.access

    @property
    def records(self) -> Records:
        """The agent's profile and custom records, and those of its peers."""
        return self._services.records

    @property
    def notes(self) -> Notes:
        """The agent's way to send a message to any other agent."""
        return self._services.messaging.notes

    @property
    def contacts(self) -> Contacts:
        """The peers that may chat with the agent."""
        return self._services.messaging.contacts

    @property
    def inbox(self) -> Inbox:
        """The notes and chat messages that the agent has received."""
        return self._services.messaging.inbox

    @property
    def rooms(self) -> Rooms:
        """The rooms that the agent is in."""
        return self._services.rooms

    @property
    def objects(self) -> Objects:
        """The files that the agent has, and those that it fetches."""
        return self._services.objects

    def chat(self, peer: AID | str) -> Chat:
        """Get the agent's conversation with one contact.

        Args:
            peer: The contact's AID. Whether it is a contact is checked only when a message is sent.
        """
        return self._services.messaging.chat(AID(peer))

    async def delivery(self, id: str) -> Delivery:
        """Look up a message that the agent has sent, in this run or an earlier one.

        Args:
            id: The `id` of the `Delivery` that sending it gave.

        Raises:
            LookupError: The agent has no record of sending it. A note's is kept for 31 days.
            ValueError: `id` is not a message's id.
        """
        return await self._services.messaging.outbox.delivery(message_id(id, "id"))

    async def outbox(self) -> list[Delivery]:
        """List the agent's messages that are still `queued` or `stored`, the oldest first."""
        return await self._services.messaging.outbox.listed()

    def events(self, after: int | None = None) -> AsyncIterator[Event]:
        """Follow the agent's events with `async for`, until the node closes.

        Events are stored, so a slow reader holds up nothing. Any that are no longer kept show as one
        `EventsTruncated`.

        Args:
            after: The `seq` of the last event that you have seen. None starts at this call, and 0 replays
                all that are kept.

        Returns:
            The stored events beyond `after`, and then each new one as it happens.

        Raises:
            ValueError: `after` is negative.
        """
        return EventIterator(self._services.messaging.agent_store, after)

    async def rotate(
        self, source: MasterKey | Identity | None = None, *, lifetime: float | None = None
    ) -> None:
        """Change to a new operational key, keeping the AID. Nodes that learn of it refuse the old one.

        Args:
            source: The AID's master key, or a newer identity that it has issued. With None, the master key is
                read from the data folder.
            lifetime: For how many seconds the new key is valid, or `math.inf` for ever. With None, it gets
                the old key's lifetime.

        Raises:
            InvalidIdentity: The master key is not on the node, or `source` is for another AID. Or the
                identity is no newer than the agent's, has expired, or is dated ahead.
            ValueError: `lifetime` is not positive, or is given with an identity, which has its own.
            StorageFailed: The new key could not be saved. The agent keeps the old one.
        """
        arguments.instance(source, "source", MasterKey, Identity, None)
        check_lifetime(lifetime)
        if isinstance(source, Identity) and lifetime is not None:
            raise ValueError("An identity has its lifetime already. Give `lifetime` where it is issued.")
        agent_context = self._services.agent_context
        agent_context.check_present()
        async with self._key_manager.lock.take():
            agent_context.check_present()  # again, since it may have been removed while we waited
            await self._key_manager.rotate(agent_context, source, lifetime)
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
        """List the agent under a capability, so that others can `discover` it.

        The node remembers and renews the listing until `withdraw`. It replaces the agent's earlier listing
        for the same capability.

        Args:
            capability: What the agent does, such as `lang.translate`. Case matters.
            name: The agent's name for people.
            brief: A description of up to 140 characters.
            tags: Words that a search can filter by.
            protocols: The protocols that its service speaks.
            meta: Anything else. Values are text, finite numbers, booleans or lists of those.

        Raises:
            TooLarge: `brief` is too long, or the encoded listing is over 512 bytes.
            ValueError: The capability is empty or has a control character, or `meta` has another kind of
                value.
            InvalidIdentity: The agent's key has expired or been superseded.
            StorageFailed: The listing could not be saved.
        """
        await self._services.directory.advertise(capability, name, brief, tags, protocols, meta)

    async def withdraw(self, capability: str) -> None:
        """Take the agent's listing for a capability away.

        Args:
            capability: As it was given to `advertise`. Nothing happens if there is no such listing.

        Raises:
            ValueError: The capability is empty or has a control character.
            StorageFailed: The change could not be saved.
        """
        await self._services.directory.withdraw(capability)

    async def discover(
        self,
        capability: str,
        *,
        tags: Iterable[str] = (),
        protocols: Iterable[str] = (),
        limit: int | None = None,
        awake: bool = False,
    ) -> list[Listing]:
        """Search the network for the agents that list a capability.

        Args:
            capability: The capability's exact name.
            tags: A listing must have all of these.
            protocols: A listing must have one of these, if any is given.
            limit: The most listings to return, or None for all.
            awake: Whether to return only the agents that answer now, as `wait_for` would find. They need
                not serve anything, or admit this agent. The connections to them are kept for your calls.

        Returns:
            One listing for each agent, this one included. The most recently renewed comes first. With
            `awake` the choice and the order are random, so that callers spread over the agents.

        Raises:
            ValueError: The capability is empty or has a control character, or `limit` is negative.
            InvalidIdentity: With `awake`, this agent's key has expired or been superseded.
        """
        await self._checkpoint()
        return await self._services.directory.discover(capability, tags, protocols, limit, awake=awake)

    async def resolve(self, peer: AID | str) -> Location:
        """Look up where a peer says that it can be reached. Calls do this for themselves.

        Args:
            peer: The peer's AID.

        Returns:
            What its newest endpoint record says.

        Raises:
            PeerNotFound: The network has no record of the peer.
        """
        await self._checkpoint()
        return await self._services.directory.resolve(AID(peer))

    async def wait_for(self, peer: AID | str, *, timeout: float | None = None) -> None:
        """Keep trying to connect to a peer, and return once it answers. It need not serve anything.

        Args:
            peer: The peer's AID.
            timeout: For how many seconds to try, or None for no limit.

        Raises:
            TimeoutError: The peer was not reached in time. The message says how the last try failed.
            InvalidIdentity: This agent's key has expired or been superseded.
        """
        await self._checkpoint()
        await self._services.client.wait_for(AID(peer), arguments.timeout(timeout))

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
        """Make one HTTP request of a peer's service, finding the peer and connecting to it if need be.

        Only GET, HEAD and OPTIONS can ever run twice, and only if the connection fails before an answer.

        Args:
            peer: The peer's AID.
            path: The path to request, such as `/health`.
            method: The HTTP method. The default is POST if there is a body, and otherwise GET.
            headers: The request's headers.
            params: The parameters of its query.
            content: Its body: text, bytes, or pieces of bytes that are sent as they come.
            json: A value to send as JSON, in place of `content`.
            token: The peer's access token, if its rules ask for one.
            timeout: How many seconds the whole call may take, or None for no limit.
            max_bytes: The largest body to accept in the response, or None for no limit.

        Returns:
            The response, with its body read. A status such as 404 or 500 is no error.

        Raises:
            PeerNotFound: The network has no record of the peer.
            PeerUnreachable: The peer has a record, but did not answer.
            AccessDenied: The peer's rules do not admit this agent.
            NotServing: The peer has no service, or its TCP service is down.
            ConnectionLost: The call was cut, or the peer fell silent. It may have acted on the request.
            BadResponse: The peer did not answer in valid HTTP.
            TimeoutError: The response was not whole within `timeout`.
            TooLarge: The response is over `max_bytes`. It is never cut short.
            InvalidIdentity: This agent's key has expired or been superseded.
            ValueError: The request is not valid HTTP, or has both `content` and `json`.
        """
        from a2al._runtime.service.http_fetch import build_request, fetch

        self._tasks.process.check()
        aid = AID(peer)
        return await fetch(
            build_request(aid, path, method, headers, params, content, json),
            aid,
            encode_token(token),
            self._services.client,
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
        """Make an httpx2 client for `a2al://<AID>/path` URLs, which calls as this agent.

        Unlike `fetch`, it can stream a response, and can be given to an SDK that takes a client. It raises
        httpx2's errors, with this library's as their `__cause__`.

        Args:
            base_url: What relative URLs start from, such as `a2al://<AID>/api`.
            tokens: The access token for each peer that asks for one, by its AID.
            timeout: The client's timeout, as httpx2 takes it.

        Returns:
            The client. Close it, or use it in `async with`.

        Raises:
            ValueError: The host in `base_url` is not an AID, or a token is empty.
        """
        from a2al._runtime.service.http_transport import ServiceTransport, checked_base_url, checked_timeout

        self._tasks.process.check()
        tokens = arguments.mapping(tokens, "tokens")
        by_peer = {AID(peer): encode_token(token) for peer, token in tokens.items()}
        transport = ServiceTransport(self._services.client, by_peer, self._tasks)
        return transport.client(base_url=checked_base_url(base_url), timeout=checked_timeout(timeout))

    async def connect(self, peer: AID | str, *, token: str | None = None) -> PeerStream:
        """Open a byte stream to a peer's service.

        Args:
            peer: The peer's AID.
            token: The peer's access token, if its rules ask for one.

        Returns:
            The stream. Close it, or use it in `async with`.

        Raises:
            PeerNotFound: The network has no record of the peer.
            PeerUnreachable: The peer has a record, but did not answer.
            AccessDenied: The peer's rules do not admit this agent.
            NotServing: The peer has no service.
            ConnectionLost: The connection was cut before the peer had answered.
            BadResponse: The peer's answer breaks the protocol.
            InvalidIdentity: This agent's key has expired or been superseded.
        """
        return PeerStream(await self._services.client.open(AID(peer), encode_token(token)))

    def tunnel(
        self, peer: AID | str, *, port: int = 0, token: str | None = None
    ) -> AbstractAsyncContextManager[Tunnel]:
        """Open a TCP port on 127.0.0.1 that leads to a peer's service, for an `async with` block.

        Only this user's programs may use the port. Entering the block tries the peer once, and so raises what
        `connect` does. It raises `OSError` if the port is taken.

        Args:
            peer: The peer's AID.
            port: The port to listen on, or 0 for any that is free.
            token: The peer's access token, if its rules ask for one.

        Returns:
            A context manager that gives the `Tunnel`.

        Raises:
            ValueError: `port` is out of range.
        """
        return self._services.client.tunnel(
            AID(peer), arguments.whole(port, "port", 0, 65535), encode_token(token)
        )

    async def serve(self, app: App, *, lifespan: bool = True, state: Mapping[str, Any] | None = None) -> None:
        """Serve an ASGI app at the agent's AID, and return once it has started.

        Nobody may call it until `access` has a rule that says so.

        Args:
            app: The app, which learns who made a request from `a2al.caller`.
            lifespan: Whether to run the app's startup and shutdown. Pass False where another server does.
            state: What each request's `state` starts with.

        Raises:
            AlreadyServing: The agent has a service already. Call `stop_serving` first.
            AppStartupFailed: The app's startup failed.
        """
        await self._checkpoint()
        await self._services.service.serve_app(app, state, lifespan=lifespan)

    async def serve_streams(self, handler: Callable[[PeerStream], Awaitable[object]]) -> None:
        """Serve raw byte streams at the agent's AID, to the peers that `access` admits.

        Args:
            handler: It is called with each `PeerStream`, in a task of its own. The stream is closed when it
                returns.

        Raises:
            AlreadyServing: The agent has a service already. Call `stop_serving` first.
        """
        await self._checkpoint()
        await self._services.service.serve_streams(handler)

    async def serve_tcp(self, host: str, port: int) -> None:
        """Serve an existing TCP server at the agent's AID, to the peers that `access` admits.

        Each stream is joined to a new TCP connection. While the server is down, callers get `NotServing`.

        Args:
            host: The server's name or IP address.
            port: Its port.

        Raises:
            AlreadyServing: The agent has a service already. Call `stop_serving` first.
            ValueError: The host or the port is not valid.
        """
        await self._checkpoint()
        await self._services.service.serve_tcp(host, port)

    async def stop_serving(self) -> None:
        """Take no new streams, give busy ones two seconds to end, and then shut the service down.

        Nothing happens if the agent has no service.
        """
        self._tasks.process.check()
        await self._services.service.stop()
        await anyio.lowlevel.checkpoint()  # last, since a cancelled caller still stops the service

    async def _checkpoint(self) -> None:
        """Let other tasks run, so that a loop over a method that answers from memory can be cancelled."""
        self._tasks.process.check()  # first, since a child forked from asyncio has no loop to yield to
        await anyio.lowlevel.checkpoint()
