"""Objects as raw bytes, in and out."""

import tempfile
from functools import partial
from pathlib import Path

import anyio
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from a2al import AID, Agent, ObjectRef, ObjectUnavailable
from a2al._host.api import objects
from a2al._host.errors import Refusal, refusing
from a2al._host.host import Host
from a2al._host.web.rest import while_connected
from a2al._runtime import network_admin
from a2al._runtime.objects import objects_admin

UPLOAD_PREFIX = ".upload-"


def routes(host: Host) -> list[Route]:
    return [
        Route("/agents/{aid}/cas", partial(_upload, host), methods=["POST"]),
        Route("/agents/{aid}/cas/{id}", partial(_download, host)),
        Route("/aid/{holder}/cas/{id}", partial(_download_from, host)),
    ]


async def _upload(host: Host, request: Request) -> Response:
    with (
        refusing({}),
        tempfile.TemporaryDirectory(prefix=UPLOAD_PREFIX, dir=network_admin.folder(host.node)) as folder,
    ):
        me, draft = await host.agent(request.path_params["aid"]), Path(folder, "draft")
        async with await anyio.open_file(draft, "wb") as file:
            async for piece in request.stream():
                await file.write(piece)
        return JSONResponse(
            objects.view(
                me, await objects_admin.put_copy(me.objects, draft, request.query_params.get("name", ""))
            )
        )


async def _download(host: Host, request: Request) -> Response:
    with refusing({}):
        return await _send(request, await host.agent(request.path_params["aid"]), _id(request))


async def _download_from(host: Host, request: Request) -> Response:
    """As whichever of our agents has the object, or has been offered it."""
    with refusing({}):
        holder, id = AID(request.path_params["holder"]), _id(request)
        for me in await host.node.agents():
            if await objects_admin.find_local(me.objects, id) or holder in await objects_admin.sources(
                me.objects, id
            ):
                return await _send(request, me, id)
    raise Refusal(403, "forbidden", f"{holder} has offered that object to none of this node's agents.")


def _id(request: Request) -> str:
    try:
        return ObjectRef(request.path_params["id"]).id
    except ValueError as error:
        raise Refusal(400, "bad object_id", str(error)) from error


async def _send(request: Request, me: Agent, id: str) -> Response:
    """As a download, since the bytes may be a peer's page."""

    async def respond() -> Response:
        if not (held := await objects_admin.find_local(me.objects, id)):
            await me.objects.get(id)
        if not (held := held or await objects_admin.find_local(me.objects, id)):
            raise ObjectUnavailable(f"{id} was removed as it came.")
        headers = {
            "etag": f'"{id}"',
            "x-content-type-options": "nosniff",
            "content-security-policy": "sandbox",
        }
        return FileResponse(
            held.path, headers=headers, media_type="application/octet-stream", filename=held.ref.name
        )

    return await while_connected(request, respond)
