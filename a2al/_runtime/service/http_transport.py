"""The httpx2 transport behind `Agent.http_client`, and the cookie jar that limits what peers store in it."""

import re
import urllib.parse
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import cookiejar
from typing import Any, NoReturn, TypeVar

import anyio
import httpx2

from a2al._base import arguments
from a2al._base.concurrency import BackgroundTasks
from a2al._base.errors import BadResponse, ConnectionLost, NodeClosed
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.http_fetch import HttpExchange, response_to
from a2al._runtime.service.http_monitoring import OutgoingCall, begin_call
from a2al.core.errors import A2ALError, InvalidAID
from a2al.core.identity.aid import AID
from a2al.core.quic.timeouts import LATE_S

T = TypeVar("T")

# httpx2 resolves every redirect, followed or not, with `urljoin`, which knows only the schemes listed here.
urllib.parse.uses_relative.append("a2al")
urllib.parse.uses_netloc.append("a2al")

COOKIE_BYTES_MAX = 4096
COOKIES_PER_PEER_MAX = 50
COOKIES_MAX = 3000


class ServiceTransport(httpx2.AsyncBaseTransport):
    """Sends an httpx2 client's requests to agents. It raises httpx2's errors, caused by ours.

    A URL's host must be an AID. Its scheme may also be `http`, which is what apps write in redirects.
    """

    def __init__(
        self, service_client: ServiceClient, tokens: Mapping[AID, bytes], tasks: BackgroundTasks
    ) -> None:
        self._service_client = service_client
        self._tokens = tokens
        self._tasks = tasks

    def client(self, **options: Any) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(transport=self, cookies=_CookieJar(), trust_env=False, **options)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            peer = AID(request.url.host)
        except InvalidAID as error:
            raise httpx2.UnsupportedProtocol(f"This client takes a2al://<AID>/path URLs. {error}") from error
        except ValueError as error:  # the host is not valid IDNA
            raise httpx2.LocalProtocolError(str(error)) from error
        call = begin_call(request, peer)
        try:
            return await self._send(request, peer, call)
        except BaseException as error:
            if call:
                call.end(error)
            raise

    async def _send(self, request: httpx2.Request, peer: AID, call: OutgoingCall | None) -> httpx2.Response:
        """Return the response once it has begun. From then on, its body ends the `call`."""
        try:
            exchange = HttpExchange(request, peer, call)
        except ValueError as error:
            raise httpx2.LocalProtocolError(str(error)) from error
        timeouts = request.extensions.get("timeout", {})
        self._tasks.process.check()
        await self._start(exchange, peer, timeouts)
        body = _ResponseBody(exchange, timeouts)
        try:
            response = response_to(request, await body.read_with_timeout(exchange.read_head), stream=body)
            headers = [
                (name, value)
                for name, value in response.headers.raw
                if _is_safe_for_cookie_jar(name, value, request.url.host)
            ]
            if len(headers) < len(response.headers.raw):
                response.headers = httpx2.Headers(headers)
            if response.has_redirect_location:
                _check_location(response, peer)
                _keep_origin(response)
        except BaseException:
            exchange.close()
            raise
        return response

    async def _start(self, exchange: HttpExchange, peer: AID, timeouts: Mapping[str, float | None]) -> None:
        """Get the request admitted. `ConnectTimeout` tells a client that it is safe to try again."""
        with _httpx_errors(), anyio.move_on_after(timeouts.get("connect")) as waiting:
            try:
                await exchange.start(self._service_client, self._tokens.get(peer, b""), self._tasks)
            except NodeClosed as error:
                if exchange.may_have_run:
                    raise httpx2.ReadError(str(error)) from error
                raise
        if waiting.cancelled_caught and exchange.may_have_run:
            raise httpx2.ReadTimeout(f"{peer} did not answer the request in {timeouts['connect']} s.")
        if waiting.cancelled_caught:
            raise httpx2.ConnectTimeout(f"{peer} was not reached in {timeouts['connect']} s.")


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


class _ResponseBody(httpx2.AsyncByteStream):
    """A response's body, which is read from the stream as the client asks for it."""

    def __init__(self, exchange: HttpExchange, timeouts: Mapping[str, float | None]) -> None:
        self._exchange = exchange
        self._timeouts = timeouts

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            try:
                piece = await self.read_with_timeout(self._exchange.read_body)
            except BaseException as error:
                if self._exchange.call:
                    self._exchange.call.end(error)
                raise
            if not piece:
                return
            yield piece

    async def aclose(self) -> None:
        self._exchange.close()
        if self._exchange.call:
            self._exchange.call.end()

    async def read_with_timeout(self, read: Callable[[], Awaitable[T]]) -> T:
        """Read, giving up only when neither the request nor the response has moved for a whole timeout."""
        stream = self._exchange.stream
        stream.flush()  # so that a short request's leaving does not count as movement
        while True:
            before = (stream.raw.sent, stream.raw.received)
            writing = bool(stream.raw.unsent)
            timeout_s = self._timeouts.get("write" if writing else "read")
            with _httpx_errors(), anyio.move_on_after(timeout_s) as waiting:
                return await read()
            if anyio.current_time() > waiting.deadline + LATE_S:
                continue  # our own event loop was blocked, and the answer may lie unread
            if before == (stream.raw.sent, stream.raw.received) and not self._exchange.is_producing:
                if stream.raw.unsent:
                    raise httpx2.WriteTimeout(f"{stream.peer} has stopped reading the request.")
                raise httpx2.ReadTimeout(f"{stream.peer} sent nothing for {self._timeouts.get('read')} s.")


def _check_location(response: httpx2.Response, peer: AID) -> None:
    """Refuse a redirect to a bad URL. httpx2 catches `InvalidURL`, but not `idna`'s or `urllib`'s errors."""
    try:
        with suppress(httpx2.InvalidURL):
            url = httpx2.URL(response.headers["location"])
            if url.host or not url.scheme:
                httpx2.Origin(response.url.join(url))
    except ValueError as error:
        refuse_location(peer, error)


def refuse_location(peer: AID, error: Exception) -> NoReturn:
    """Raise the httpx2 error for a redirect to something that is not a URL."""
    with _httpx_errors():
        raise BadResponse(f"{peer} redirected to something that is not a URL.", peer) from error


def _keep_origin(response: httpx2.Response) -> None:
    """Rewrite a redirect to `http://<AID>/` as one to `a2al://<AID>/`, if the request went there.

    An app knows its own address as the former, which to a client is another origin. httpx would drop
    `Authorization` on the way there, and the MCP SDK would not go at all.
    """
    with suppress(httpx2.InvalidURL):
        asked = response.url
        url = httpx2.URL(response.headers["location"])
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


class _CookieJar(cookiejar.CookieJar):
    """A cookie jar with limits for each peer and in all. Beyond a limit, the oldest cookies go."""

    def extract_cookies(self, response: Any, request: Any) -> None:
        super().extract_cookies(response, request)
        kept = []
        counts = Counter[str]()
        for cookie in reversed(list(self)):
            peer = cookie.domain.lstrip(".").removesuffix(".local")
            counts[peer] += 1
            if counts[peer] <= COOKIES_PER_PEER_MAX:
                kept.append(cookie)
        self.clear()  # which also lets go of the paths of deleted cookies
        for cookie in reversed(kept[:COOKIES_MAX]):
            self.set_cookie(cookie)


def _is_safe_for_cookie_jar(name: bytes, value: bytes, host: str) -> bool:
    """Whether a response's header may be shown to the jar, which raises or warns at what it cannot use."""
    if name.lower() != b"set-cookie":
        return name.lower() != b"set-cookie2"
    if len(value) > COOKIE_BYTES_MAX or not re.fullmatch(b"[ -~]*", value):
        return False
    try:
        parsed = cookiejar.parse_ns_headers([value.decode()])  # type: ignore[attr-defined]
    except (ValueError, OverflowError):  # a date that cannot be
        return False
    for key, given in (attribute for cookie in parsed for attribute in cookie[1:]):
        if key == "max-age" and not re.fullmatch("-?[0-9]{1,18}", given or ""):
            return False
        # The jar takes every AID to be under `.local`, and would send that domain's cookies to them all.
        if key == "domain" and (given or "").lower().removeprefix(".") != host.lower():
            return False
    return True
