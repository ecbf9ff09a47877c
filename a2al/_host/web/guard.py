"""The guard admits this user's programs, and whoever has the token. It never admits another web site."""

import asyncio
import hmac
import re
from ipaddress import ip_address

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from a2al._host.errors import Refusal
from a2al._host.settings import HostSettings
from a2al.transports._socket_owner import Connected, is_own_user

_STATE_KEY = "a2al.owner"

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_PUBLIC = re.compile(r"/|/host|/page/static/.*")  # the page's own files, and the proof that we are the host


class _Owner:
    """The user behind one connection, who is looked up for the first request that needs to know."""

    def __init__(self, accepted: Connected) -> None:
        self._accepted = accepted
        self._is_own: bool | None = None

    async def is_own(self) -> bool:
        if self._is_own is None:
            self._is_own = await is_own_user(self._accepted)
        return self._is_own


class HttpConnection(H11Protocol):
    """uvicorn's HTTP connection, with its owner in the `state` of each request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {_STATE_KEY: _Owner(transport.get_extra_info("socket"))}


async def is_from_own_user(scope: Scope) -> bool:
    """Return whether the host's own user made a request. It is False if it came by no `HttpConnection`."""
    owner: _Owner | None = scope.get("state", {}).get(_STATE_KEY)
    return owner is not None and await owner.is_own()


def has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())


def unauthorized(reason: str = "") -> Refusal:
    return Refusal(
        401,
        "unauthorized",
        f"{reason}Send `Authorization: Bearer TOKEN`. The token is in the data folder's host.json.",
    )


def refusal_response(request: Request, refusal: Exception) -> JSONResponse:
    """Return the response for a `Refusal`. The signature is that of Starlette's exception handlers."""
    assert isinstance(refusal, Refusal)
    return JSONResponse(refusal.body, refusal.status, {"x-content-type-options": "nosniff"})


class Guard:
    """The check that every request passes before any route sees it."""

    def __init__(self, app: ASGIApp, settings: HostSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        refusal = await self._check(request)
        app = refusal_response(request, refusal) if refusal else self._app
        await app(scope, receive, send)

    async def _check(self, request: Request) -> Refusal | None:
        """Return why a request is refused, or None if it may pass."""
        host = request.headers.get("host", "")
        path = request.scope["path"]
        is_own_origin = request.headers.get("origin") in (None, f"http://{host}", f"https://{host}")
        is_own_site = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        # A page behind the gateway has no origin, so the parts that it loads look like another site's.
        may_be_linked = request.method in ("GET", "HEAD") and (path == "/" or path.startswith("/aid/"))
        if not is_own_origin or not (is_own_site or may_be_linked):
            return Refusal(403, "origin not allowed", "Other web pages may not use this API.")
        if has_token(request, self._settings.token):
            return None
        is_local = is_loopback(request)
        # This stops DNS rebinding, in which a site points its own name at 127.0.0.1.
        if is_local and not _LOOPBACK_HOST.fullmatch(host):
            return Refusal(400, "host header not allowed", "Use localhost or 127.0.0.1, or send the token.")
        if _PUBLIC.fullmatch(path):
            return None
        if self._settings.require_token or not is_local:
            return unauthorized()
        if not await is_from_own_user(request.scope):
            return unauthorized("This connection is not known to come from the user who runs the host. ")
        return None


def is_loopback(request: Request) -> bool:
    """Return whether a request began on this machine. One that a local proxy passes on did not."""
    if request.client is None or {"forwarded", "x-forwarded-for", "x-real-ip"} & set(request.headers):
        return False
    return ip_address(request.client.host.removeprefix("::ffff:")).is_loopback
