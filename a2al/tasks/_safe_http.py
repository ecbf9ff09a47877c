"""An HTTP client for URLs that strangers supply. It connects only to an address that it has checked."""

import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from typing import Any

import anyio
import anyio.lowlevel
import httpx2

from a2al import A2ALError
from a2al._app_support.http_service import read_limited
from a2al._app_support.url_client import tls_context
from a2al._base import arguments
from a2al.tasks import _arguments as checks

Resolver = Callable[[str], Awaitable[Iterable[str]]]

REDIRECTS_MAX = 5
ADDRESSES_TRIED = 4
# What `is_global` lets through, in some releases of Python or in all. The last is Azure's host agent.
_NOT_PUBLIC = [
    IPv4Network(one) for one in ["192.0.0.0/24", "192.88.99.0/24", "224.0.0.0/3", "168.63.129.16/32"]
]
# An IPv6 address outside this is local, or stands for an IPv4 address.
_UNICAST = IPv6Network("2000::/3")
# These are inside it, but stand for IPv4 addresses too, or are reserved.
_NOT_PUBLIC_V6 = [IPv6Network(one) for one in ["2001::/23", "2002::/16", "3fff::/20"]]


class URLRefused(A2ALError, httpx2.RequestError):
    """The guarded client would not go to a URL, or take its answer. It is an `httpx2.HTTPError` too."""


def guarded_client(
    *,
    max_bytes: int = 2 * 2**20,
    timeout: float = 20,
    allow: Iterable[str] = (),
    resolver: Resolver | None = None,
    verify: ssl.SSLContext | None = None,
) -> httpx2.AsyncClient:
    """Make an HTTP client with which a handler can fetch a URL that a stranger gave.

    It takes only http and https URLs whose every address is public, and follows up to five redirects. A
    request to any other URL raises `URLRefused`, as does a response that is compressed or too large.

    Args:
        max_bytes: The most that the body of each response may have.
        timeout: The seconds that a whole request may take, with its redirects.
        allow: Further addresses or networks to accept.
        resolver: An async function that gives a name's addresses, in place of the system's resolver.
        verify: The TLS context with which servers are verified, in place of the default.

    Raises:
        ValueError: A limit is negative, or an item of `allow` is not an address or a network.
    """
    arguments.whole(max_bytes, "max_bytes")
    arguments.seconds(checks.number(timeout, "timeout"), "timeout")
    checks.optional_function(resolver, "resolver")
    arguments.instance(verify, "verify", ssl.SSLContext, None)
    arguments.instance(allow, "allow", Iterable)
    try:
        networks = [ip_network(one) for one in arguments.texts(allow, "allow")]
    except ValueError as error:
        raise ValueError(f"`allow` has addresses and networks, and {error}.") from None
    direct = httpx2.AsyncHTTPTransport(
        verify=verify or tls_context(trust_env=False),
        trust_env=False,
        # Connections are pooled by address, so one that was kept could serve a name that it never proved.
        limits=httpx2.Limits(max_keepalive_connections=0),
    )
    return _GuardedClient(_GuardedTransport(direct, resolver or _resolve, networks, max_bytes), timeout)


class _GuardedClient(httpx2.AsyncClient):
    """A client with one timeout for a whole request, which raises `URLRefused` for a malformed URL."""

    def __init__(self, guard: "_GuardedTransport", timeout_s: float) -> None:
        super().__init__(
            transport=guard,
            trust_env=False,
            follow_redirects=True,
            max_redirects=REDIRECTS_MAX,
            timeout=httpx2.Timeout(None, connect=timeout_s / 2),
            headers={"accept-encoding": "identity"},
        )
        self._timeout_s = timeout_s

    def build_request(self, *given: Any, **options: Any) -> httpx2.Request:
        try:
            return super().build_request(*given, **options)
        except (httpx2.InvalidURL, UnicodeError) as error:
            raise URLRefused(f"This is not a URL: {error!s:.200}") from None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        await anyio.lowlevel.checkpoint()
        with anyio.move_on_after(self._timeout_s):
            try:
                return await super().send(request, **options)
            except (httpx2.InvalidURL, ValueError) as error:
                raise URLRefused(f"It leads to what is not a URL: {error!s:.200}", request=request) from None
        raise httpx2.ReadTimeout(f"There was no whole answer in {self._timeout_s:g} s.", request=request)


class _GuardedTransport(httpx2.AsyncBaseTransport):
    """A transport that resolves each URL itself, and connects only to the addresses that it has checked.

    Each redirect comes through here again. Bodies are read here, so that the limits cover them.
    """

    def __init__(
        self,
        direct: httpx2.AsyncBaseTransport,
        resolver: Resolver,
        allowed: Sequence[IPv4Network | IPv6Network],
        max_bytes: int,
    ) -> None:
        self._direct = direct
        self._resolver = resolver
        self._allowed = allowed
        self._max_bytes = max_bytes

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        *others, last = (await self._check(request.url))[:ADDRESSES_TRIED]
        for address in others:
            try:
                return await self._fetch(request, address)
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                continue
        return await self._fetch(request, last)

    async def aclose(self) -> None:
        await self._direct.aclose()

    async def _check(self, url: httpx2.URL) -> list[IPv4Address | IPv6Address]:
        """Return the addresses of the URL's host, or raise `URLRefused` if any of them is not allowed."""
        if url.scheme not in ("http", "https") or not url.raw_host or not 0 < (url.port or 80) < 65536:
            raise URLRefused(f"{str(url)!r:.100} is not an http or https URL with a host.")
        host = url.raw_host.decode()
        try:
            addresses = [ip_address(host)]
        except ValueError:
            try:
                addresses = [ip_address(one) for one in dict.fromkeys(await self._resolver(host))]
            except OSError as error:
                raise httpx2.ConnectError(f"{host:.100} cannot be resolved: {error}") from error
        if not addresses:
            raise httpx2.ConnectError(f"{host:.100} has no address.")
        for address in addresses:
            if not _is_public(address) and not any(address in network for network in self._allowed):
                # The message leaves the address out, since a stranger may be shown it.
                raise URLRefused(f"{host:.100} is not a public address.")
        return addresses

    async def _fetch(self, request: httpx2.Request, address: IPv4Address | IPv6Address) -> httpx2.Response:
        """Send the request to this address, so that no second look-up of the name can give another."""
        pinned = httpx2.Request(
            request.method,
            request.url.copy_with(host=str(address)),
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "sni_hostname": request.url.raw_host.decode()},
        )
        response = await self._direct.handle_async_request(pinned)
        try:
            if response.headers.get("content-encoding", "identity").lower() != "identity":
                raise URLRefused("The answer is compressed, which was not asked for and has no bound.")
            body = await read_limited(response, self._max_bytes)
            if len(body) > self._max_bytes:
                raise URLRefused(f"The answer is over {self._max_bytes} bytes.")
        finally:
            with anyio.CancelScope(shield=True):
                await response.aclose()
        # One client serves many buyers, so it keeps no cookies.
        headers = [
            (name, value)
            for name, value in response.headers.raw
            if not name.lower().startswith(b"set-cookie")
        ]
        return httpx2.Response(response.status_code, headers=headers, stream=httpx2.ByteStream(body))


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not any(address in network for network in _NOT_PUBLIC)
    is_special = address.scope_id or any(address in network for network in _NOT_PUBLIC_V6)
    return address.is_global and address in _UNICAST and not is_special


async def _resolve(host: str) -> list[str]:
    return [address[0] for *_, address in await anyio.getaddrinfo(host, None)]
