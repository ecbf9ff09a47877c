"""Calling an HTTP service that speaks JSON, at an AID or at a URL, with bounds on time and size."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from enum import Enum, auto
from typing import Any, TypeVar

import anyio
import httpx2
from attrs import frozen

from a2al import AID, A2ALError, Agent, ConnectionLost, NotServing, PeerNotFound, PeerUnreachable, TooLarge
from a2al._app_support import canonical_json
from a2al._app_support.url_client import NoCookies, UrlClient
from a2al.core.backoff import Backoff

T = TypeVar("T")

RESPONSE_BYTES_MAX = 8 * 2**20
RESPONSE_TIMEOUT_S = 90
LONG_POLL_GRACE_S = 10  # how long after its wait is over a long poll must begin to answer
RETRY_BACKOFF = Backoff(first_s=0.2, max_s=10)


class ServiceUnavailable(A2ALError):
    """A service at a URL cannot be reached, or a service gave no usable answer. It may have acted."""


TRANSIENT_ERRORS = ServiceUnavailable, PeerNotFound, PeerUnreachable, NotServing, ConnectionLost
_CLOSED_BY_SERVER = httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError


class Reuse(Enum):
    """Whether a request to a URL may use a kept connection, which the server may be closing just then.

    A client cannot tell that from a server that acted on the request and then failed.
    """

    AND_RESEND = auto()  # it is safe to repeat, so it is sent again on a new connection
    AND_RAISE = auto()  # the caller repeats it, and must know that it did
    NEVER = auto()  # it is not safe to repeat, so it has a new connection


@frozen
class ServiceResponse:
    """The status of a service's response, and its parsed body."""

    status: int
    body: Any  # None if it is not JSON


class HttpService:
    """A client of one HTTP service."""

    def __init__(self, agent: Agent | None, target: AID | str) -> None:
        """`target` is an AID, which needs the agent, or an http or https URL."""
        self._client: UrlClient | httpx2.AsyncClient
        if isinstance(target, str) and target.strip().lower().startswith(("http://", "https://")):
            self.aid = None
            self.url = target.strip().rstrip("/")
            try:
                self._client = UrlClient(httpx2.URL(self.url))
            except httpx2.InvalidURL as error:
                raise ValueError(f"{target!r:.80} is not a URL: {error}") from None
        elif isinstance(agent, Agent):
            self.aid = AID(target)
            self.url = f"a2al://{self.aid}"
            # The connections are the node's, so this client has nothing to close.
            self._client = agent.http_client()
            self._client.cookies = NoCookies()
        else:
            raise TypeError(f"Calling an AID needs an Agent, not {type(agent).__name__}.")

    def keep_alive(self) -> AbstractAsyncContextManager[None]:
        """Return the context manager inside which requests to a URL reuse their connections.

        It is reentrant, and the connections are closed when its last block ends.
        """
        return self._client if isinstance(self._client, UrlClient) else nullcontext()

    async def request(
        self,
        path: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        *,
        wait_s: float = 0,
        reuse: Reuse = Reuse.AND_RESEND,
    ) -> ServiceResponse:
        """Send a GET, or a POST if there is a body, and read the whole response.

        A 5xx that is not JSON comes from a proxy or a broken server, and raises `ServiceUnavailable`.

        `wait_s` is how long the service has been asked to hold a long poll. Its response must begin soon
        after that, since a new request notices a killed peer much sooner than one that waits.
        """
        deadline = anyio.current_time() + RESPONSE_TIMEOUT_S
        headers_timeout_s = wait_s + LONG_POLL_GRACE_S if wait_s else RESPONSE_TIMEOUT_S
        with anyio.move_on_after(headers_timeout_s) as timeout:
            async with self.stream(path, body, headers, reuse) as response:
                timeout.deadline = deadline
                content = await read_limited(response, RESPONSE_BYTES_MAX)
        if timeout.cancelled_caught:
            raise ServiceUnavailable(f"{self.url} did not answer in time.")
        if len(content) > RESPONSE_BYTES_MAX:
            raise TooLarge(f"{self.url} answered with over 8 MiB.", len(content), RESPONSE_BYTES_MAX)
        try:
            return ServiceResponse(response.status_code, canonical_json.read(content))
        except canonical_json.BadDocument:
            if response.status_code >= 500:
                raise ServiceUnavailable(f"{self.url} answered {response.status_code}.") from None
            return ServiceResponse(response.status_code, None)

    @asynccontextmanager
    async def stream(
        self,
        path: str,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        reuse: Reuse = Reuse.AND_RESEND,
    ) -> AsyncIterator[httpx2.Response]:
        """Send a request, and give its response with the body unread.

        It asks for no compression, since a compressed body has no bound on its size.
        """
        method = "GET" if body is None else "POST"
        headers = {"accept-encoding": "identity", **(headers or {})}

        async def send(source: AbstractAsyncContextManager[httpx2.AsyncClient]) -> httpx2.Response:
            client = await stack.enter_async_context(source)
            return await stack.enter_async_context(
                client.stream(method, self.url + path, json=body, headers=headers, timeout=RESPONSE_TIMEOUT_S)
            )

        try:
            async with AsyncExitStack() as stack:
                if not isinstance(self._client, UrlClient):
                    response = await send(nullcontext(self._client))
                elif reuse is Reuse.NEVER:
                    response = await send(self._client.unshared())
                else:
                    try:
                        response = await send(self._client.shared())
                    except _CLOSED_BY_SERVER:
                        if reuse is Reuse.AND_RAISE:
                            raise
                        response = await send(self._client.unshared())
                yield response
        except httpx2.HTTPError as error:
            # The agent's transport wraps the node's own errors, which say more.
            if isinstance(error.__cause__, A2ALError):
                raise error.__cause__ from None
            raise ServiceUnavailable(f"{self.url} cannot be reached: {error!r:.200}") from error


async def read_limited(response: httpx2.Response, size: int) -> bytes:
    """Read the raw body, but stop soon after `size` bytes, so that the caller can tell that it is too long.

    It stops by cancelling, since a `break` would leave httpx2's nested generators suspended.
    """
    content = bytearray()
    with anyio.CancelScope() as reading:
        async for piece in response.aiter_raw():
            content += piece
            if len(content) > size:
                reading.cancel()
    return bytes(content)


async def retry_while_unavailable(call: Callable[[], Awaitable[T]], timeout_s: float = math.inf) -> T:
    """Make a call that is safe to repeat, and repeat it for up to this long while it fails transiently."""
    deadline = anyio.current_time() + timeout_s
    delays_s = RETRY_BACKOFF.delays_s()
    while True:
        delay_s = next(delays_s)
        try:
            return await call()
        except TRANSIENT_ERRORS:
            if anyio.current_time() + delay_s > deadline:
                raise
        await anyio.sleep(delay_s)
