"""Operations on rooms that only the `a2al run` host needs, in order to answer as a2ald does."""

from collections.abc import Sequence
from typing import NamedTuple

from a2al._base.errors import PeerUnreachable
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.manager import OpenRoom
from a2al._runtime.rooms.room import Room
from a2al._runtime.rooms.rooms import Rooms
from a2al.core.identity.aid import AID
from a2al.core.rooms.values import Entry, Invitation, RoomLink


class GraphSummary(NamedTuple):
    """A room's heads, how many entries are known to be missing, and the time of the last one placed."""

    heads: list[str]
    missing: int
    last_activity_ms: int


def link_creator(link: str) -> AID:
    return RoomLink.parse(link).creator


def link_id(link: str) -> str:
    return RoomLink.parse(link).room.hex()


def invited_to(type: int, body: bytes) -> str | None:
    """Return the room's id, if a note is an invitation."""
    invitation = Invitation.read(type, body)
    return invitation.link.room.hex() if invitation else None


async def suggest_members(rooms: Rooms, link: str, members: Sequence[AID]) -> None:
    """Have `join` ask these too, as if the first had sent an invitation that named the others."""
    invitation = Invitation(RoomLink.parse(link), tuple(members[1:]))
    await rooms._room_manager.agent_store.run(
        lambda tx: rooms_sql.add_invitation(tx.db, tx.agent, members[0], invitation)
    )


async def parents(room: Room, entries: Sequence[Entry]) -> list[list[str]]:
    """Return the ids of each entry's parents."""
    graph = (await _open_room(room)).replica.history.graph
    headers = [graph[bytes.fromhex(entry.id)] for entry in entries]
    return [[parent.hex() for parent in header.parents] for header in headers]


async def graph_summary(room: Room) -> GraphSummary:
    graph = (await _open_room(room)).replica.history.graph
    return GraphSummary(
        heads=[head.hex() for head in graph.heads],
        missing=len(graph.missing),
        last_activity_ms=graph.placed[-1].ts if graph.placed else 0,
    )


async def sync_with(room: Room, peer: AID) -> None:
    """Do as `Room.sync`, with one chosen peer."""
    outcomes = await (await _open_room(room)).replicator.sync_now([bytes(peer)], wanted=1)
    if error := outcomes.get(peer):
        raise PeerUnreachable(f"{room.link} was not synced with {peer}. {error}", peer) from error


async def _open_room(room: Room) -> OpenRoom:
    return await room._room_manager.get(bytes.fromhex(room.id))
