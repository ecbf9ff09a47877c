"""Operations on objects that only the `a2al run` host needs, in order to answer as a2ald does."""

from pathlib import Path
from typing import NamedTuple

from attrs import evolve

from a2al._runtime.objects.client import find_sources
from a2al._runtime.objects.disk import as_text, for_system, path_text, user_path
from a2al._runtime.objects.objects import Destination, Objects
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Attachment, ObjectRef, object_id, source_of

__all__ = ["as_text", "for_system", "path_text", "user_path"]  # the host reaches these only through here


class LocalObject(NamedTuple):
    """An object that the agent holds, and a file that has its bytes."""

    ref: ObjectRef
    path: Path


def grant(ref: ObjectRef) -> str:
    """Return the grant that came with a reference, which an a2ald asks its fetchers for."""
    source = source_of(ref)
    return source.grant if source else ""


def read_descriptor(id: str, body: bytes) -> tuple[str, bytes]:
    """Read the file's name and the caption in an entry's body, which a2ald's clients write as JSON."""
    attachment, caption = Attachment.described(bytes.fromhex(object_id(id)), body)
    name = "" if caption == body else attachment.ref.name
    return name, caption


async def find_local(objects: Objects, id: str) -> LocalObject | None:
    """Find an intact file of an object, without fetching it."""
    store = objects._blob_store
    stored = await store.first_intact(await store.find(object_id(id)), hash_anyway=False)
    return LocalObject(stored.ref, store.path(stored)) if stored else None


async def put_copy(objects: Objects, path: Path, name: str) -> ObjectRef:
    """Make an object of a copy of a file, so that the file itself may be deleted."""
    return await objects._blob_store.put_copy(path, name)


async def sources(objects: Objects, id: str) -> list[AID]:
    """List those who may be asked for an object, the likeliest first."""
    known = await find_sources(ObjectRef(id), objects._blob_store, objects._policy_store)
    return [source.peer for source in known.sources]


async def named_by(objects: Objects, id: str, source: AID | None, grant: str) -> tuple[AID, ObjectRef | str]:
    """Return who chose an object's name, and the reference to fetch it by, which asks `source` first.

    That is `source` if it has sent or posted the object, and else the first who has. With no such message or
    entry left, it is the source or the agent itself.
    """
    store = objects._blob_store
    id = object_id(id)
    offers = await store.agent_store.run(lambda tx: store.offers(tx, id))
    if not offers:
        if source:
            return source, Attachment(ObjectRef(id), grant).given_by(source)
        return store.agent_store.agent_context.aid, id
    chosen = next((offer for offer in offers if offer.sender == source), offers[0])
    ref = chosen.attachment.ref
    if any(offer.attachment.ref.size != ref.size for offer in offers):
        ref = evolve(ref, size=None)  # a false size would fail every fetch
    if source:
        ref = Attachment(ref, grant).given_by(source)
    return chosen.sender, ref


async def get_into(objects: Objects, ref: ObjectRef | str, folder: Path, name: str = "") -> Path:
    """Fetch an object into a folder without replacing any file.

    It goes under `name`, or raises `FileExistsError` if another file has that. With no name it goes under its
    own, with a number if that is taken.
    """
    return await objects._get(ref, Destination(folder, name, replaces=False), progress=None, max_bytes=None)
