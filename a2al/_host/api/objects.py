"""These tools store, locate and fetch objects, which are files named by their hash."""

import os
from typing import Annotated

from pydantic import Field

from a2al import AID, Agent, ObjectRef
from a2al._host.api.operations import Base64, Json, Operations
from a2al._host.errors import Refusal
from a2al._host.host import HostContext
from a2al._runtime.objects import objects_admin

InFiles = Annotated[str, Field(description="A path inside a2al_status's `files_root`, or relative to it.")]
SourceAid = Annotated[str, Field(description="An agent that has it. By default, whoever sent or posted it.")]

RECEIVED_FOLDER = "received"

operation = Operations()


def url(source: AID, id: str) -> str:
    return f"a2al://{source}/cas/{id}"


def view(me: Agent, ref: ObjectRef) -> Json:
    return {"object_id": ref.id, "size": ref.size, "name": ref.name, "url": url(me.aid, ref.id)}


async def attachment(host: HostContext, me: Agent, path: str, id: str, name: str) -> ObjectRef | None:
    """Return the object to attach: a file put from `path`, the local object `id`, or None for neither."""
    if path:
        return await me.objects.put(host.path(path), name=name or None)
    if not id:
        return None
    local = await objects_admin.find_local(me.objects, id)
    if not local:
        raise Refusal(400, "object not held", "Put the object, or get it, before you refer to it.")
    return ObjectRef(id, name or local.ref.name)


@operation(tool="group_object_put")
async def put(
    host: HostContext, me: Agent, path: InFiles = "", body_base64: Base64 | None = None, name: str = ""
) -> Json:
    """Make a file, or some bytes, an object of a local agent's. Nobody can fetch it until you attach its
    `object_id` with chat_send, or as `ref` with group_append. A file is served only until it changes.
    """
    if bool(path) == (body_base64 is not None):
        raise ValueError("Give either `path` or `body_base64`.")
    content = host.path(path) if path else body_base64 or b""
    return view(me, await me.objects.put(content, name=name or None))


@operation(tool="group_object_locate", only_reads=True)
async def locate(host: HostContext, me: Agent, object_id: str, hint_aid: SourceAid = "") -> Json:
    """Say where an object is, without fetching it: available here, pending with a peer, or expired if nobody
    is known to have it.
    """
    if local := await objects_admin.find_local(me.objects, object_id):
        return {
            "object_id": object_id,
            "status": "available",
            "path": objects_admin.as_text(local.path),
            "size": local.ref.size,
            "url": url(me.aid, object_id),
        }
    sources = [AID(hint_aid)] if hint_aid else await objects_admin.sources(me.objects, object_id)
    if sources:
        return {"object_id": object_id, "status": "pending", "url": url(sources[0], object_id)}
    return {"object_id": object_id, "status": "expired"}


@operation(tool="group_object_get")
async def get(
    host: HostContext,
    me: Agent,
    object_id: str,
    dest: InFiles = "",
    hint_aid: SourceAid = "",
    access_token: Annotated[
        str, Field(description="The grant that came with it. Needed only with hint_aid.")
    ] = "",
    force: Annotated[bool, Field(description="Ignored: what is here is always verified.")] = False,
    register: Annotated[bool, Field(description="Ignored: it is always remembered.")] = False,
) -> Json:
    """Fetch the file that a chat message or a room's entry names as `ref`, verify it, and give its `path`. An
    agent that has it must be awake. It goes in received/<its sender's AID>/ in `files_root`. `dest` is a new
    file, or a folder to use in place of received. No file is ever replaced.
    """
    source = AID(hint_aid) if hint_aid else None
    sender, ref = await objects_admin.named_by(me.objects, object_id, source, access_token)
    place = host.path(dest) if dest else host.files
    if place is None:
        path = await me.objects.get(ref)
    elif place == host.files:
        path = await objects_admin.get_into(me.objects, ref, host.path(f"{RECEIVED_FOLDER}/{sender}"))
    elif place.is_dir() or dest.endswith(("/", os.sep)):
        path = await objects_admin.get_into(me.objects, ref, host.path(f"{place}/{sender}"))
    else:
        path = await objects_admin.get_into(me.objects, ref, place.parent, place.name)
    return {"object_id": object_id, "path": objects_admin.as_text(path), "size": path.stat().st_size}
