"""Who may use the port: this user's programs, and whoever has the token. Never another web site."""

import hmac
import re
from ipaddress import ip_address

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from a2al._host.errors import Refusal
from a2al._host.settings import Settings
from a2al._host.web.connections import is_from_own_user

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_PUBLIC = re.compile(r"/|/host|/page/static/.*")  # the page's own files, and the proof that we are the host


def has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())


def unauthorized(reason: str = "") -> Refusal:
    return Refusal(
        401,
        "unauthorized",
        f"{reason}Send `Authorization: Bearer TOKEN`. The token is in the data folder's host.json.",
    )


def refused(request: Request, refusal: Exception) -> JSONResponse:
    assert isinstance(refusal, Refusal)
    return JSONResponse(refusal.body, refusal.status, {"x-content-type-options": "nosniff"})


class Guard:
    """The check that every request passes before any route sees it."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = await self._judge(request := Request(scope))
        await (refused(request, refusal) if refusal else self._app)(scope, receive, send)

    async def _judge(self, request: Request) -> Refusal | None:
        host, path = request.headers.get("host", ""), request.scope["path"]
        origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site", "none")
        # A page behind the gateway has no origin, so the parts that it loads look like another site's.
        may_be_linked = request.method in ("GET", "HEAD") and (path == "/" or path.startswith("/aid/"))
        if origin not in (None, f"http://{host}", f"https://{host}") or not (
            may_be_linked or site in ("none", "same-origin")
        ):
            return Refusal(403, "origin not allowed", "Other web pages may not use this API.")
        if has_token(request, self._settings.token):
            return None
        is_local = is_loopback(request)
        if is_local and not _LOOPBACK_HOST.fullmatch(
            host
        ):  # as when a site has pointed its name at 127.0.0.1
            return Refusal(400, "host header not allowed", "Use localhost or 127.0.0.1, or send the token.")
        if _PUBLIC.fullmatch(path):
            return None
        if self._settings.require_token or not is_local:
            return unauthorized()
        if not await is_from_own_user(request.scope):
            return unauthorized("This connection is not known to come from the user who runs the host. ")
        return None


def is_loopback(request: Request) -> bool:
    """What a proxy on this machine passes on has come from somewhere else."""
    if request.client is None or {"forwarded", "x-forwarded-for", "x-real-ip"} & set(request.headers):
        return False
    return ip_address(request.client.host.removeprefix("::ffff:")).is_loopback
