"""This module puts all the routes together behind the guard, and serves the web page's files."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import resources
from pathlib import PurePosixPath

from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from a2al import __version__
from a2al._host import process
from a2al._host.api.mcp_server import Context, make_server
from a2al._host.api.toolbox import OPERATIONS, Toolbox
from a2al._host.errors import Refusal
from a2al._host.host import HostContext
from a2al._host.web import event_streams, gateway, guard, metrics, rest

# Not `mimetypes`, which on some systems calls a script plain text.
_PAGE_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # 'self' covers the gateway too. With this, no text can become markup or the address of a script.
    "require-trusted-types-for 'script'",
]
_PAGE_HEADERS = {
    "content-security-policy": "; ".join(_PAGE_POLICY),
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@asynccontextmanager
async def open_app(host: HostContext) -> AsyncIterator[ASGIApp]:
    """Make the ASGI app for the host's port. Its MCP sessions end with the block."""

    async def choose(context: Context) -> Toolbox:
        agent = context.request.query_params.get("messaging") if context.request else None
        return await Toolbox.named(host, agent)

    async def identify(request: Request) -> Response:
        proof = process.proof(host.settings.token, host.settings.api, request.query_params.get("nonce", ""))
        return JSONResponse(
            {"contract": process.CONTRACT, "version": __version__, "pid": os.getpid(), "proof": proof}
        )

    async def stop(request: Request) -> Response:
        if not guard.has_token(request, host.settings.token):
            raise guard.unauthorized()
        host.stopping.set()
        return JSONResponse({"status": "stopping"}, 202)

    sessions = StreamableHTTPSessionManager(await make_server(Toolbox(host), choose))
    routes = [
        Route("/host", identify),
        Route("/host/stop", stop, methods=["POST"]),
        *(Route(path, StreamableHTTPASGIApp(sessions)) for path in ("/mcp", "/mcp/")),
        *rest.routes(host, OPERATIONS),
        *event_streams.routes(host),
        *rest.object_routes(host),
        *gateway.routes(host),
        *_page_routes(),
    ]
    handlers = {
        Refusal: guard.refusal_response,
        ClientDisconnect: lambda request, error: Response(status_code=400),
    }
    with metrics.open_route(host) as metrics_route:
        app = Starlette(routes=[metrics_route, *routes], exception_handlers=handlers)
        async with sessions.run():
            yield guard.Guard(app, host.settings)


def _page_routes() -> list[Route]:
    """Return the routes of the web page's files, which hold nothing of the node's and so need no token.

    A request's path only picks from what was read here, so it never reaches the disk.
    """
    files: dict[str, tuple[bytes, str]] = {}
    for file in (resources.files("a2al._host.web") / "static").iterdir():
        if kind := _PAGE_TYPES.get(PurePosixPath(file.name).suffix):
            files[file.name] = (file.read_bytes(), kind)

    async def send(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in files:
            raise Refusal(404, "not found", f"The page has no file named {name!r:.80}.")
        content, kind = files[name]
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    return [Route("/", send), Route("/page/static/{name}", send)]
