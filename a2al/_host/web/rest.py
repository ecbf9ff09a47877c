"""These are the REST routes: the operations and tools in JSON, and objects as raw bytes."""

import json
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from a2al import AID, Agent, ObjectRef, ObjectUnavailable
from a2al._host.api import objects
from a2al._host.api.operations import Json, Operation
from a2al._host.api.toolbox import Toolbox
from a2al._host.cancellation import cancel_when, wait_for_disconnect
from a2al._host.errors import BadCall, Refusal, as_refusals
from a2al._host.host import HostContext
from a2al._host.web import guard
from a2al._runtime import network_admin
from a2al._runtime.objects import objects_admin
from a2al.core.json_depth import parse_json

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

UPLOAD_PREFIX = ".upload-"


def routes(host: HostContext, operations: Iterable[Operation]) -> list[Route]:
    """Return the operations' routes, those for tools, and those that decline what we leave out of a2ald."""
    found = [
        Route("/host/tools", partial(_list_tools, host)),
        Route("/mcp/call", partial(_call_tool, host), methods=["POST"]),
    ]
    for operation in operations:
        if operation.route:
            method, path = operation.route.replace("~", "/agents/{aid}").split()
            found.append(Route(path, partial(_call, host, operation), methods=[method]))
    for what, paths in LEFT_OUT.items():
        found += [Route(path, partial(_decline, what), methods=METHODS) for path in paths]
    return found


async def while_connected(request: Request, respond: Callable[[], Awaitable[Response]]) -> Response:
    """Run `respond`, and give up if the caller goes, so that nothing is taken for one who will never get it.

    Read the request's body first.
    """
    async with cancel_when(partial(wait_for_disconnect, request)):
        return await respond()
    raise ClientDisconnect


async def _call(host: HostContext, operation: Operation, request: Request) -> Response:
    """Answer a route by calling its operation with the query, the body and the parts of the path.

    A field of the body that has the name of a part of the path is passed as `body_NAME`.
    """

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


async def _list_tools(host: HostContext, request: Request) -> Response:
    toolbox = await Toolbox.named(host, request.query_params.get("messaging"))
    return _json(await toolbox.catalogue())


async def _call_tool(host: HostContext, request: Request) -> Response:
    async def respond() -> Response:
        try:
            return _json(await toolbox.call(str(name), arguments))
        except Refusal as refusal:
            if not isinstance(refusal, BadCall):
                refusal.status = 422  # so that a tool's own 400 is not taken for a bad call
            raise

    body = await _body(request)
    toolbox = await Toolbox.named(host, request.query_params.get("messaging"))
    name = body.get("tool")
    arguments = body.get("args") or {}
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise BadCall(400, "invalid json", "`tool` is a name, and `args` an object.", code="bad_argument")
    return await while_connected(request, respond)


async def _decline(what: str, request: Request) -> Response:
    raise Refusal(501, "not implemented", f"{what} is a part of a2ald that a2al-node leaves out.")


async def _body(request: Request) -> Json:
    """Read a request's body as a JSON object. An empty one counts as `{}`."""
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
        body = parse_json(data.strip() or b"null")
        json.dumps(body, ensure_ascii=False).encode()  # half of a surrogate pair could not be answered with
    except ValueError as error:
        raise Refusal(400, "invalid json", f"{error}.") from None
    if not isinstance(body, dict | None):
        raise Refusal(400, "invalid json", "The body is not an object.")
    return body or {}


def _json(result: Json, status: int = 200) -> Response:
    return JSONResponse(result, status, {"x-content-type-options": "nosniff", "cache-control": "no-store"})


def object_routes(host: HostContext) -> list[Route]:
    """Return the routes that take and give objects as raw bytes."""
    return [
        Route("/agents/{aid}/cas", partial(_upload_object, host), methods=["POST"]),
        Route("/agents/{aid}/cas/{id}", partial(_download, host)),
        Route("/aid/{source}/cas/{id}", partial(_download_from, host)),
    ]


async def _upload_object(host: HostContext, request: Request) -> Response:
    with (
        as_refusals({}),
        tempfile.TemporaryDirectory(prefix=UPLOAD_PREFIX, dir=network_admin.folder(host.node)) as folder,
    ):
        me = await host.agent(request.path_params["aid"])
        draft = Path(folder, "draft")
        async with await anyio.open_file(draft, "wb") as file:
            async for piece in request.stream():
                await file.write(piece)
        ref = await objects_admin.put_copy(me.objects, draft, request.query_params.get("name", ""))
        return JSONResponse(objects.view(me, ref))


async def _download(host: HostContext, request: Request) -> Response:
    with as_refusals({}):
        return await _send_object(request, await host.agent(request.path_params["aid"]), _object_id(request))


async def _download_from(host: HostContext, request: Request) -> Response:
    """Send a peer's object, as whichever local agent has it or has been offered it."""
    with as_refusals({}):
        source = AID(request.path_params["source"])
        id = _object_id(request)
        for me in await host.node.agents():
            local = await objects_admin.find_local(me.objects, id)
            if local or source in await objects_admin.sources(me.objects, id):
                return await _send_object(request, me, id)
    raise Refusal(403, "forbidden", f"{source} has offered that object to none of this node's agents.")


def _object_id(request: Request) -> str:
    try:
        return ObjectRef(request.path_params["id"]).id
    except ValueError as error:
        raise Refusal(400, "bad object_id", str(error)) from error


async def _send_object(request: Request, me: Agent, id: str) -> Response:
    """Send an object, fetching it first if need be. It goes as a download, since it may be a peer's page."""

    async def respond() -> Response:
        local = await objects_admin.find_local(me.objects, id)
        if not local:
            await me.objects.get(id)
            local = await objects_admin.find_local(me.objects, id)
        if not local:
            raise ObjectUnavailable(f"{id} was removed as it came.")
        headers = {
            "etag": f'"{id}"',
            "x-content-type-options": "nosniff",
            "content-security-policy": "sandbox",
        }
        return FileResponse(
            local.path, headers=headers, media_type="application/octet-stream", filename=local.ref.name
        )

    return await while_connected(request, respond)
