"""The agent. What is written out here takes or gives something that the async one has in async form."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast, final

import a2al
from a2al import AID, Event, Identity, Tunnel
from a2al._base import arguments
from a2al.blocking._block import Block
from a2al.blocking._crew import Crew
from a2al.blocking._feed import Feed
from a2al.blocking._loop import Errands
from a2al.blocking._messages import Chat, Contacts, Delivery, Inbox, Notes
from a2al.blocking._objects import Objects
from a2al.blocking._rooms import Rooms
from a2al.blocking._settings import Access, Records
from a2al.blocking._streams import PeerStream
from a2al.blocking._twin import Twin, mirror, parameters_of
from a2al.blocking._upload import Upload
from a2al.blocking._wsgi import AsgiApp, WsgiApp, as_asgi, is_wsgi

if TYPE_CHECKING:
    import httpx2  # slow to import, so it is loaded at the first call that needs it


@final
class Agent(Twin[a2al.Agent]):
    aid: AID
    name: str
    identity: Identity
    access: Access
    records: Records
    notes: Notes
    contacts: Contacts
    inbox: Inbox
    rooms: Rooms
    objects: Objects

    delivery = mirror(a2al.Agent.delivery, Delivery)
    outbox = mirror(a2al.Agent.outbox, list[Delivery])
    rotate = mirror(a2al.Agent.rotate)
    advertise = mirror(a2al.Agent.advertise)
    withdraw = mirror(a2al.Agent.withdraw)
    discover = mirror(a2al.Agent.discover)
    resolve = mirror(a2al.Agent.resolve)
    wait_for = mirror(a2al.Agent.wait_for)
    connect = mirror(a2al.Agent.connect, PeerStream)
    serve_tcp = mirror(a2al.Agent.serve_tcp)
    stop_serving = mirror(a2al.Agent.stop_serving)

    def chat(self, peer: AID | str) -> Chat:
        return Chat(self._loop, self._inner.chat(peer))

    def events(self, after: int | None = None) -> Iterator[Event]:
        return Feed(self._loop, lambda: self._inner.events(after))

    @parameters_of(a2al.Agent.tunnel)
    def tunnel(self, *args: Any, **options: Any) -> AbstractContextManager[Tunnel, None]:
        return Block(self._loop, self._inner.tunnel(*args, **options))

    @parameters_of(a2al.Agent.http_client)
    def http_client(self, **options: Any) -> "httpx2.Client":
        from a2al.blocking._http import blocking_client

        return blocking_client(self._loop, self._inner.http_client(**options))

    def fetch(
        self,
        peer: AID | str,
        path: str,
        *,
        method: str | None = None,
        headers: Mapping[str, str] | Iterable[tuple[str, str]] | None = None,
        params: Mapping[str, Any] | Iterable[tuple[str, Any]] | str | None = None,
        content: str | bytes | Iterable[bytes] | None = None,
        json: Any = None,
        token: str | None = None,
        timeout: float | None = 60,
        max_bytes: int | None = 64 * 2**20,
    ) -> "httpx2.Response":
        task_scope = Errands()
        body = content if isinstance(content, str | bytes | None) else Upload(self._loop, content, task_scope)
        return self._loop.call(
            lambda: self._inner.fetch(
                peer,
                path,
                method=method,
                headers=headers,
                params=params,
                content=body,
                json=json,
                token=token,
                timeout=timeout,
                max_bytes=max_bytes,
            ),
            task_scope=task_scope,
        )

    def serve(
        self, app: AsgiApp | WsgiApp, *, lifespan: bool = True, state: Mapping[str, Any] | None = None
    ) -> None:
        async def begin() -> None:
            served = as_asgi(app, self._loop) if is_wsgi(app) else cast(AsgiApp, app)
            await self._inner.serve(served, lifespan=lifespan, state=state)

        self._loop.call(begin)

    def serve_streams(self, handler: Callable[[PeerStream], object]) -> None:
        async def begin() -> None:
            crew = Crew(self._loop)
            await self._inner.serve_streams(
                lambda stream: crew.run(lambda: handler(PeerStream(self._loop, stream)))
            )

        arguments.function(handler, "handler", "stream")
        if inspect.iscoroutinefunction(handler):
            raise TypeError("A stream handler is a plain function here, not an async one.")
        self._loop.call(begin)
