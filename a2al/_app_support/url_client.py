"""The httpx2 clients with which services at URLs are called, and how long their connections are kept."""

import os
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache
from http.cookiejar import CookieJar

import anyio
import anyio.lowlevel
import httpx2
from attrs import define

from a2al._base.concurrency import run_shielded

KEEP_ALIVE_S = 4  # just under the 5 s after which uvicorn and Node.js close an idle connection
IDLE_CONNECTIONS_MAX = 32


class NoCookies(CookieJar):
    """A cookie jar that stays empty, so that one response cannot affect a later request."""

    def extract_cookies(self, response: object, request: object) -> None:
        pass


@define
class _Share:
    """The client of one event loop, which its first request makes, and how many blocks keep it open."""

    client: httpx2.AsyncClient | None = None
    blocks: int = 0


class UrlClient:
    """The source of the httpx2 clients for one URL.

    Requests share a client, and so its connections, while an `async with` block of this object is open.
    Blocks may nest and overlap, and the last to end closes the client. A connection belongs to the event loop
    and the process that opened it, so each of those has its own client.
    """

    def __init__(self, url: httpx2.URL) -> None:
        self._is_https = url.scheme == "https"
        self._shares_by_pid: defaultdict[int, dict[anyio.lowlevel.EventLoopToken, _Share]] = defaultdict(dict)

    async def __aenter__(self) -> None:
        self._share().blocks += 1

    async def __aexit__(self, *error: object) -> None:
        shares = self._shares_by_pid[os.getpid()]
        if not shares:  # a forked child is leaving its parent's block
            return
        share = self._share()
        share.blocks -= 1
        if share.blocks <= 0:
            del shares[anyio.lowlevel.current_token()]
            if share.client:
                await _close(share.client)

    @asynccontextmanager
    async def shared(self) -> AsyncIterator[httpx2.AsyncClient]:
        """Give the shared client, which stays open at least until this block ends."""
        async with self:
            share = self._share()
            share.client = share.client or self._new_client()
            yield share.client

    @asynccontextmanager
    async def unshared(self) -> AsyncIterator[httpx2.AsyncClient]:
        """Give a client that has no connection yet, and close it when the block ends."""
        client = self._new_client()
        try:
            yield client
        finally:
            await _close(client)

    def _share(self) -> _Share:
        return self._shares_by_pid[os.getpid()].setdefault(anyio.lowlevel.current_token(), _Share())

    def _new_client(self) -> httpx2.AsyncClient:
        limits = httpx2.Limits(
            max_connections=None,  # or a request could queue behind long polls
            max_keepalive_connections=IDLE_CONNECTIONS_MAX,
            keepalive_expiry=KEEP_ALIVE_S,
        )
        # No redirect is followed, so an http URL never leads to a server that must be verified.
        verify = tls_context(trust_env=True) if self._is_https else False
        return httpx2.AsyncClient(verify=verify, limits=limits, cookies=NoCookies())


def tls_context(*, trust_env: bool) -> ssl.SSLContext:
    """Return httpx2's default TLS context. It is cached, since loading the authorities takes tens of ms."""
    return _load_tls_context(trust_env, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@lru_cache(maxsize=4)
def _load_tls_context(trust_env: bool, cert_file: str | None, cert_dir: str | None) -> ssl.SSLContext:
    """httpx2 reads the two variables itself. They are arguments so that a change gives a new context."""
    return httpx2.create_ssl_context(trust_env=trust_env)


async def _close(client: httpx2.AsyncClient) -> None:
    """Close every connection even if cancelled, and leave a cancel scope's cancellation for later."""
    with anyio.CancelScope(shield=True):
        await run_shielded(client.aclose)
