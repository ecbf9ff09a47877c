"""A room's graph, syncing with a chosen member, and where an object is or may be."""

from collections.abc import Sequence
from pathlib import Path

from a2al import AID, Agent, Entry, ObjectRef, PeerUnreachable, Room
from a2al._runtime.objects.sources import find_leads
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.manager import OpenRoom
from a2al._runtime.rooms.sync_round import sync_now
from a2al.core.objects.refs import Attachment
from a2al.core.rooms.links import Invitation, Link


def read_link(link: str) -> tuple[AID, str]:
    """The room's creator, and its id."""
    return (parsed := Link.parse(link)).creator, parsed.room.hex()


def invited_to(type: int, body: bytes) -> str | None:
    """The room's id, if the note is an invitation."""
    return invitation.link.room.hex() if (invitation := Invitation.read(type, body)) else None


async def suggest_members(agent: Agent, link: str, members: Sequence[AID]) -> None:
    """Have `join` ask these too, as if an invitation had named them."""
    invitation = Invitation(Link.parse(link), tuple(members[1:]))
    await agent._services.messaging.agent_store.run(
        lambda change: rooms_sql.add_invitation(change.db, change.agent, members[0], invitation)
    )


async def parents(room: Room, entries: Sequence[Entry]) -> list[list[str]]:
    graph = (await _seat(room)).replica.history.graph
    return [[parent.hex() for parent in graph[bytes.fromhex(entry.id)].parents] for entry in entries]


async def edge(room: Room) -> tuple[list[str], int, int]:
    """The heads, how many entries are known to be missing, and the time of the latest, in milliseconds."""
    graph = (await _seat(room)).replica.history.graph
    return (
        [head.hex() for head in graph.heads],
        len(graph.missing),
        graph.placed[-1].ts if graph.placed else 0,
    )


async def sync_with(room: Room, peer: AID) -> None:
    if error := (await sync_now((await _seat(room)).replicator, [bytes(peer)], 1)).get(peer):
        raise PeerUnreachable(f"{room.link} was not synced with {peer}. {error}", peer) from error


def grant(ref: ObjectRef) -> str:
    return ref._source.grant if ref._source else ""


def read_descriptor(id: str, body: bytes) -> tuple[str, bytes]:
    """The file's name and the caption in an entry's body, which a2ald's clients write as JSON."""
    attachment, caption = Attachment.described(bytes.fromhex(ObjectRef(id).id), body)
    return attachment.ref.name * (caption != body), caption


async def held(agent: Agent, id: str) -> tuple[ObjectRef, Path] | None:
    blob_store = agent._services.blob_store
    found = await blob_store.first_sound(await blob_store.find(ObjectRef(id).id), hash_anyway=False)
    return (found.ref, blob_store.path(found)) if found else None


async def put_copy(agent: Agent, path: Path, name: str) -> ObjectRef:
    return await agent._services.blob_store.put_copy(path, name)


async def holders(agent: Agent, id: str) -> list[AID]:
    """Those who may be asked for the object, the likeliest first."""
    leads = await find_leads(ObjectRef(id), agent._services.room_manager, agent.access._policy_store)
    return [source.peer for source in leads.sources]


async def _seat(room: Room) -> OpenRoom:
    return await room._room_manager.get(bytes.fromhex(room.id))
