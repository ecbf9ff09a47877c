"""A transport for classic `httpx`, for libraries that take no `httpx2` client.

The two libraries share no classes, so this only converts requests, responses and errors. All that decides
anything, from access to timeouts, is behind `agent.http_client()`.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, final

import anyio.lowlevel
import httpx2

from a2al._runtime.agent import Agent
from a2al._runtime.service.http_transport import refuse_location
from a2al.core.identity.aid import AID

try:
    import httpx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "a2al.httpx needs the httpx package. Run `pip install httpx`, or use `agent.http_client()`.",
        name=error.name,
    ) from error

__all__ = ["AgentTransport"]


@final
class AgentTransport(httpx.AsyncBaseTransport):
    """A transport that makes an `httpx.AsyncClient` call `a2al://<AID>/path` URLs as one agent.

    Bodies are streamed both ways. The transport holds nothing open between requests, so clients may share it.

    Args:
        agent: The local agent to call as.
        tokens: The access token to show to each peer, by the peer's AID.

    Raises:
        InvalidAID: A key of `tokens` is not an AID.
        ValueError: A token is empty.
        TooLarge: A token is too long.
    """

    def __init__(self, agent: Agent, *, tokens: Mapping[Any, str] | None = None) -> None:
        if not isinstance(agent, Agent):
            raise TypeError(
                f"`agent` is an Agent, from `await node.agent(name)`, not {type(agent).__name__}."
            )
        self._client = agent.http_client(tokens=tokens)

    async def aclose(self) -> None:
        """Do nothing, since the transport holds nothing open. A client calls this as it closes."""
        await anyio.lowlevel.checkpoint()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send one request to the agent that its URL names. A client calls this for you.

        Args:
            request: A request for an `a2al://<AID>/path` URL.

        Returns:
            The response, whose body has yet to be read.

        Raises:
            httpx.TransportError: The call failed. Where this library has an error for the reason, such as
                `PeerNotFound`, that error is the `__cause__`.
            httpx.InvalidURL: The URL cannot be used.
        """
        is_buffered = isinstance(request.stream, httpx.ByteStream)
        with _classic_errors():
            converted = httpx2.Request(
                request.method,
                str(request.url),
                headers=request.headers.raw,
                stream=httpx2.ByteStream(request.read()) if is_buffered else _RequestBody(request),
                extensions=request.extensions,
            )
            # An empty `Auth`, or a name in the URL would replace the outer client's `Authorization`.
            response = await self._client.send(converted, stream=True, auth=httpx2.Auth())
        if response.has_redirect_location:
            await _check_location(request, response)
        return httpx.Response(
            response.status_code,
            headers=response.headers.raw,
            stream=_ResponseBody(response),
            extensions=response.extensions,
        )


class _RequestBody(httpx2.AsyncByteStream):
    """A classic request's body, as a stream that httpx2 accepts."""

    def __init__(self, request: httpx.Request) -> None:
        assert isinstance(request.stream, httpx.AsyncByteStream)
        self._stream = request.stream

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)


class _ResponseBody(httpx.AsyncByteStream):
    """An httpx2 response's body, as a stream that classic httpx accepts."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _classic_errors():
            async for piece in self._response.aiter_raw():
                yield piece

    async def aclose(self) -> None:
        await self._response.aclose()


async def _check_location(request: httpx.Request, response: httpx2.Response) -> None:
    """Raise a transport error for a redirect that httpx cannot resolve.

    httpx resolves a redirect more strictly than httpx2, and would let out the errors of doing so.
    """
    try:
        url = httpx.URL(response.headers["location"])
        if url.scheme and not url.host:
            url = url.copy_with(host=request.url.host)
        request.url.join(url)
    except (ValueError, httpx.InvalidURL) as error:
        await response.aclose()
        with _classic_errors():
            refuse_location(AID(request.url.host), error)


@contextmanager
def _classic_errors() -> Iterator[None]:
    """Raise each of httpx2's errors as classic httpx's error of the same name."""
    try:
        yield
    except (httpx2.TransportError, httpx2.InvalidURL) as error:
        error_class = getattr(httpx, type(error).__name__, httpx.TransportError)
        raise error_class(str(error)) from error.__cause__
