"""Putting the routes together, behind the guard."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mcp.server.streamable_http_manager import StreamableHTTPASGIApp, StreamableHTTPSessionManager
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from a2al import __version__
from a2al._host import api, version
from a2al._host.errors import Refusal
from a2al._host.host import Host
from a2al._host.mcp_server import Context, serve_tools
from a2al._host.toolbox import Toolbox
from a2al._host.web import event_streams, files, gateway, guard, page, rest


@asynccontextmanager
async def open_app(host: Host) -> AsyncIterator[ASGIApp]:
    async def choose(context: Context) -> Toolbox:
        return await Toolbox.named(
            host, context.request.query_params.get("messaging") if context.request else None
        )

    async def identify(request: Request) -> Response:
        proof = version.proof(host.settings.token, host.settings.api, request.query_params.get("nonce", ""))
        return JSONResponse(
            {"contract": version.CONTRACT, "version": __version__, "pid": os.getpid(), "proof": proof}
        )

    async def stop(request: Request) -> Response:
        if not guard.has_token(request, host.settings.token):
            raise guard.unauthorized()
        host.stopping.set()
        return JSONResponse({"status": "stopping"}, 202)

    sessions = StreamableHTTPSessionManager(await serve_tools(Toolbox(host), choose))
    routes = [
        Route("/host", identify),
        Route("/host/stop", stop, methods=["POST"]),
        *(Route(path, StreamableHTTPASGIApp(sessions)) for path in ("/mcp", "/mcp/")),
        *rest.routes(host, api.OPERATIONS),
        *event_streams.routes(host),
        *files.routes(host),
        *gateway.routes(host),
        *page.routes(),
    ]
    handlers = {Refusal: guard.refused, ClientDisconnect: lambda request, error: Response(status_code=400)}
    async with sessions.run():
        yield guard.Guard(Starlette(routes=routes, exception_handlers=handlers), host.settings)
