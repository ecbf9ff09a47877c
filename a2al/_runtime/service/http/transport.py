"""The httpx2 transport behind `agent.http_client()`. It raises httpx2's errors, caused by ours."""

import urllib.parse
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import anyio
import httpx2

from a2al._base import arguments
from a2al._base.concurrency import BackgroundTasks
from a2al._base.errors import BadResponse, ConnectionLost
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.http import cookies
from a2al._runtime.service.http.exchange import Exchange
from a2al._runtime.service.http.fetch import response_to
from a2al.core.errors import A2ALError, InvalidAID
from a2al.core.identity.aid import AID
from a2al.core.quic.patience import LATE_S

T = TypeVar("T")

# httpx2 resolves every redirect, followed or not, with `urljoin`, which knows only the schemes listed here.
urllib.parse.uses_relative.append("a2al")
urllib.parse.uses_netloc.append("a2al")


class AgentTransport(httpx2.AsyncBaseTransport):
    """The host must be an AID. The scheme may also be `http`, which is what apps write in redirects."""

    def __init__(self, caller: ServiceClient, tokens: Mapping[AID, bytes], tasks: BackgroundTasks) -> None:
        self._caller = caller
        self._tokens = tokens
        self._tasks = tasks

    def client(self, **options: Any) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self, cookies=cookies.Jar(), trust_env=False, **options)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            peer = AID(request.url.host)
            exchange = Exchange(request, peer)
        except InvalidAID as error:
            raise httpx2.UnsupportedProtocol(f"This client takes a2al://<AID>/path URLs. {error}") from error
        except ValueError as error:
            raise httpx2.LocalProtocolError(str(error)) from error
        timeouts = request.extensions.get("timeout", {})
        self._tasks.origin.check()
        with _httpx_errors(), anyio.move_on_after(timeouts.get("connect")) as patience:
            await exchange.start(self._caller, self._tokens.get(peer, b""), self._tasks)
        if patience.cancelled_caught:
            raise httpx2.ConnectTimeout(f"{peer} was not reached in {timeouts['connect']} s.")
        body = _Body(exchange, timeouts)
        try:
            response = response_to(request, await body.patiently(exchange.read_head), stream=body)
            headers = [one for one in response.headers.raw if cookies.is_harmless(*one, request.url.host)]
            if len(headers) < len(response.headers.raw):
                response.headers = httpx2.Headers(headers)
            if response.has_redirect_location:
                _check_location(response, peer)
                _keep_origin(response)
        except BaseException:
            exchange.close()
            raise
        return response


def checked_base_url(base_url: str | httpx2.URL) -> httpx2.URL:
    given = str(base_url) if isinstance(base_url, httpx2.URL) else arguments.text(base_url, "base_url")
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(given.strip())
        if not given or AID(url.host):
            return url
    raise ValueError(f"`base_url` is like a2al://<AID>/path, not {arguments.quoted(given)}.")


def checked_timeout(timeout: float | httpx2.Timeout | None) -> httpx2.Timeout:
    phases = httpx2.Timeout(timeout).as_dict()
    return httpx2.Timeout(**{phase: arguments.timeout(limit_s) for phase, limit_s in phases.items()})


class _Body(httpx2.AsyncByteStream):
    def __init__(self, exchange: Exchange, timeouts: Mapping[str, float | None]) -> None:
        self._exchange = exchange
        self._timeouts = timeouts

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while piece := await self.patiently(self._exchange.read_body):
            yield piece

    async def aclose(self) -> None:
        self._exchange.close()

    async def patiently(self, read: Callable[[], Awaitable[T]]) -> T:
        """Read, giving up only when neither the request nor the response has moved for a whole timeout."""
        channel = self._exchange.channel
        channel.flush()  # so that a short request's leaving does not count as movement
        while True:
            before, writing = (channel.stream.sent, channel.stream.received), bool(channel.stream.unsent)
            timeout_s = self._timeouts.get("write" if writing else "read")
            with _httpx_errors(), anyio.move_on_after(timeout_s) as waiting:
                return await read()
            if anyio.current_time() > waiting.deadline + LATE_S:
                continue  # our own event loop was blocked, and the answer may lie unread
            if before == (channel.stream.sent, channel.stream.received) and not self._exchange.is_producing:
                if channel.stream.unsent:
                    raise httpx2.WriteTimeout(f"{channel.peer} has stopped reading the request.")
                raise httpx2.ReadTimeout(f"{channel.peer} sent nothing for {self._timeouts.get('read')} s.")


def _check_location(response: httpx2.Response, peer: AID) -> None:
    """httpx2 deals with its own `InvalidURL`, but lets out the errors of `idna` and `urllib`."""
    try:
        with suppress(httpx2.InvalidURL):
            if (url := httpx2.URL(response.headers["location"])).host or not url.scheme:
                httpx2.Origin(response.url.join(url))
    except ValueError as error:
        refuse_location(peer, error)


def refuse_location(peer: AID, error: Exception) -> NoReturn:
    with _httpx_errors():
        raise BadResponse(f"{peer} redirected to something that is not a URL.", peer) from error


def _keep_origin(response: httpx2.Response) -> None:
    """An app knows its own address as `http://<AID>/`, which to a client is another origin.

    httpx would drop `Authorization` on the way there, and the MCP SDK would not go at all.
    """
    with suppress(httpx2.InvalidURL):
        asked, url = response.url, httpx2.URL(response.headers["location"])
        if (asked.scheme, url.scheme) == ("a2al", "http") and url.netloc == asked.netloc.lower():
            response.headers["location"] = str(url.copy_with(scheme="a2al"))


@contextmanager
def _httpx_errors() -> Iterator[None]:
    try:
        yield
    except ConnectionLost as error:
        raise httpx2.ReadError(str(error)) from error
    except BadResponse as error:
        raise httpx2.RemoteProtocolError(str(error)) from error
    except A2ALError as error:
        raise httpx2.ConnectError(str(error)) from error
