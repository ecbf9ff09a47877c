"""Operations as routes."""

import json
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from a2al._host.errors import BadCall, Refusal
from a2al._host.host import Host
from a2al._host.operations import Json, Operation
from a2al._host.toolbox import Toolbox
from a2al._host.waiting import disconnected, until
from a2al._host.web import guard

BODY_BYTES_MAX = 2**20
LEFT_OUT = {
    "Updating itself": ["/update/{rest:path}"],
    "Waking a command": ["/agents/{aid}/wake", "/agents/{aid}/wake/{rest:path}"],
    "The demo service": ["/demo/{rest:path}"],
    "Debugging routes": ["/debug/{rest:path}"],
    "Remote administration": ["/node/remote-admin", "/node/remote-admin/{rest:path}"],
    "The address book": ["/node/address-book"],
    "Changing the configuration": ["/config", "/config/schema"],
}
METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]


def routes(host: Host, operations: Iterable[Operation]) -> list[Route]:
    found = [
        Route("/host/tools", partial(_list_tools, host)),
        Route("/mcp/call", partial(_call_tool, host), methods=["POST"]),
    ]
    for operation in operations:
        if operation.route:
            method, path = operation.route.replace("~", "/agents/{aid}").split()
            found.append(Route(path, partial(_call, host, operation), methods=[method]))
    left_out = [(what, path) for what, paths in LEFT_OUT.items() for path in paths]
    return found + [Route(path, partial(_decline, what), methods=METHODS) for what, path in left_out]


async def while_connected(request: Request, respond: Callable[[], Awaitable[Response]]) -> Response:
    """Give up if the caller goes, so that nothing is taken for one who will never get it. Read the body
    first.
    """
    async with until(partial(disconnected, request)):
        return await respond()
    raise ClientDisconnect


async def _call(host: Host, operation: Operation, request: Request) -> Response:
    """A field of the body that has the name of a part of the path is passed as `body_NAME`."""

    async def respond() -> Response:
        result = await operation.call(host, {**request.query_params, **body, **request.path_params})
        return Response(status_code=204) if operation.status == 204 else _json(result, operation.status)

    if operation.needs_token and not guard.has_token(request, host.settings.token):
        raise guard.unauthorized()
    if operation.only_local and not guard.is_loopback(request):
        raise Refusal(403, "local only", "This writes to the host's disk, so run it on the host's machine.")
    body = {
        f"body_{key}" if key in request.path_params else key: value
        for key, value in (await _body(request)).items()
    }
    return await while_connected(request, respond)


async def _list_tools(host: Host, request: Request) -> Response:
    return _json(await (await Toolbox.named(host, request.query_params.get("messaging"))).catalogue())


async def _call_tool(host: Host, request: Request) -> Response:
    async def respond() -> Response:
        try:
            return _json(await toolbox.call(str(name), arguments))
        except Refusal as refusal:
            refusal.status = refusal.status if isinstance(refusal, BadCall) else 422
            raise

    body, toolbox = await _body(request), await Toolbox.named(host, request.query_params.get("messaging"))
    if not isinstance(name := body.get("tool"), str) or not isinstance(
        arguments := body.get("args") or {}, dict
    ):
        raise BadCall(400, "invalid json", "`tool` is a name, and `args` an object.", code="bad_argument")
    return await while_connected(request, respond)


async def _decline(what: str, request: Request) -> Response:
    raise Refusal(501, "not implemented", f"{what} is a part of a2ald that a2al-node leaves out.")


async def _body(request: Request) -> Json:
    if request.method in ("GET", "HEAD"):
        return {}
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(
            415, "unsupported media type", "Send `Content-Type: application/json`, even with no body."
        )
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > BODY_BYTES_MAX:
            raise Refusal(
                400, "invalid json", "The body is over 1 MiB.", code="too_large", limit=BODY_BYTES_MAX
            )
    try:
        body = json.loads(data.strip() or b"null")
        json.dumps(body, ensure_ascii=False).encode()  # half of a surrogate pair could not be answered with
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid json", f"{error}.") from None
    if not isinstance(body, dict | None):
        raise Refusal(400, "invalid json", "The body is not an object.")
    return body or {}


def _json(result: Json, status: int = 200) -> Response:
    return JSONResponse(result, status, {"x-content-type-options": "nosniff", "cache-control": "no-store"})
