"""Importing an agent's rooms and files from a2ald.

Entries enter a replica as a peer's do, so they pass the same checks, and mentioned that it has is ignored.
"""

from collections.abc import Collection
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import anyio
from attrs import Factory, define

from a2al._runtime.a2ald_import.files import AgentFiles, SavedObject, SavedRoom, Tally
from a2al._runtime.agent import Agent
from a2al._runtime.agent_store import Transaction
from a2al._runtime.node import Node
from a2al._runtime.objects import disk, objects_sql
from a2al._runtime.objects.objects_admin import find_local
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.manager import OpenRoom
from a2al._runtime.rooms.room import Room
from a2al._runtime.rooms.rooms_admin import suggest_members
from a2al.core.errors import TooLarge
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Attachment
from a2al.core.rooms.entries import AuthorKey
from a2al.core.rooms.scheduling import KEY_LOOKUPS_AT_ONCE_MAX

ENTRIES_AT_ONCE = 1024


@define
class _Mentions:
    """What the agent's chats and rooms say of mentioned object. Rooms are given by their ids."""

    name: str = ""
    is_ours: bool = False
    posted_in: set[str] = Factory(set)  # by the agent itself
    seen_in: set[str] = Factory(set)


async def import_rooms(node: Node, agent: Agent, folder: Path) -> tuple[Tally, dict[str, int]]:
    """Import from an a2ald's folder. Return the tally, and how many entries are hidden, by room link."""
    tally = Tally()
    files = AgentFiles(folder, agent.aid, tally)
    hidden = {}
    wholly_shown = set()
    with closing(node._services.environment.worker()) as worker:
        mentions = await worker.run(partial(_mentions_in_chat, folder, agent.aid))
        for path in await worker.run(files.room_folders):
            saved = await worker.run(partial(files.room, path))
            room = await _import_room(node, agent, saved, tally) if saved else None
            if saved and room:
                await _move_cursor(agent, room, saved.read_ids)
                await _add_mentions(agent, room, mentions)
                if count := sum((await room.status()).hidden.values()):
                    hidden[room.link] = count
                elif not saved.is_damaged:
                    wholly_shown.add(room.id)
        saved_objects = await worker.run(files.objects)
    if (
        saved_objects is None
    ):  # `files` is of all the agents, so only what this mentioned sent is surely its own
        saved_objects = {id: SavedObject(path=f"{id}.bin") for id in mentions if mentions[id].is_ours}
    for id, saved_object in saved_objects.items():
        if not saved_object.path:
            continue
        if id not in mentions and saved_object.is_only_in(wholly_shown):
            tally.leave("retracted file", "its entry has been withdrawn")
        else:
            await _import_file(agent, folder, id, saved_object, mentions.get(id, _Mentions()), tally)
    return tally, hidden


async def _import_room(node: Node, agent: Agent, saved: SavedRoom, tally: Tally) -> Room | None:
    room_manager = agent._services.room_manager
    known = await room_manager.find(saved.link.room)
    if known and known.left_at is not None:
        return None
    if known and known.replica.link != saved.link:
        tally.leave("room", f"{saved.link} is here already, with another creator")
        return None
    if not known:  # while the creator's key is not found, the entries cannot say who the members are
        await suggest_members(agent.rooms, str(saved.link), [AID(aid) for aid in sorted(saved.authors)])
    open_room = await room_manager.open(saved.link)
    is_new = not open_room.has_entries
    room_manager.begin_join(open_room)
    try:
        await _learn_keys(node, open_room, saved.authors)
        added = await _take_entries(open_room, saved, tally)
        await open_room.maintenance.look_up_keys()
    finally:
        room_manager.end_join(open_room, keep=open_room.has_entries)
    tally.added["room"] += 1 if is_new else 0
    tally.added["room entry"] += added
    return await agent.rooms.get(saved.link.room.hex())


async def _learn_keys(node: Node, open_room: OpenRoom, authors: Collection[bytes]) -> None:
    """Find the authors' keys, which a2ald does not keep, so that entries are shown in their old order."""

    async def search(author: bytes) -> None:
        async with slots:
            await open_room.maintenance.search_dht(author, found)

    replica = open_room.replica
    local_keys = [AuthorKey.of(local._services.agent_context.signer) for local in await node.agents()]
    found = [key for key in local_keys if key.author in authors]
    proven = {key.author for key in found} | {author for author in authors if replica.authors.of(author)}
    slots = anyio.Semaphore(KEY_LOOKUPS_AT_ONCE_MAX)
    async with anyio.create_task_group() as group:
        for author in set(authors) - proven:
            group.start_soon(search, author)
    stored = await replica.agent_store.run(lambda tx: rooms_sql.keys_elsewhere(tx.db, authors))
    await replica.learn(found + stored)


async def _take_entries(open_room: OpenRoom, saved: SavedRoom, tally: Tally) -> int:
    """Add the saved entries to the replica, and return how many are new."""
    added = 0
    # No batch has both read and unread ones, since a batch is sorted as it is placed.
    starts = sorted({*range(0, len(saved.wires), ENTRIES_AT_ONCE), len(saved.read_ids)})
    for start, end in zip(starts, [*starts[1:], len(saved.wires)], strict=True):
        before = len(open_room.replica.history.graph)
        try:
            await open_room.replica.take(saved.wires[start:end])
        except TooLarge:
            tally.leave("room entry", f"{saved.link} is full", len(saved.wires) - start)
            break
        added += len(open_room.replica.history.graph) - before
    return added


async def _move_cursor(agent: Agent, room: Room, read_ids: set[str]) -> None:
    """Mark the room read up to the first entry that was not read, since numbers differ between replicas."""
    cursor = after = await room.cursor()
    while page := await room.read(after=after, limit=ENTRIES_AT_ONCE):
        passed = list(takewhile(lambda entry: entry.id in read_ids or entry.author == agent.aid, page))
        cursor = max((entry.seq for entry in passed if entry.id in read_ids), default=cursor)
        if len(passed) < len(page):
            break
        after = page[-1].seq
    await room.mark_read(cursor)


def _mentions_in_chat(folder: Path, aid: AID) -> dict[str, _Mentions]:
    """Find the objects that were attached to chat messages."""
    found: dict[str, _Mentions] = {}
    # The tally is thrown away, since damage to the logs is counted where the chat itself is imported.
    for lines in AgentFiles(folder, aid, Tally()).chats().values():
        for line in lines:
            if attachment := Attachment.decode(line.letter.attachment):
                mentioned = found.setdefault(attachment.ref.id, _Mentions(attachment.ref.name))
                if line.is_ours:
                    mentioned.is_ours = True
    return found


async def _add_mentions(agent: Agent, room: Room, mentions: dict[str, _Mentions]) -> None:
    """Add the objects that a room refers to. An entry that is hidden or retracted shares none."""
    after = 0
    while page := await room.read(after=after, limit=ENTRIES_AT_ONCE):
        for entry in page:
            if entry.file:
                mentioned = mentions.setdefault(entry.file.id, _Mentions(entry.file.name))
                mentioned.seen_in.add(room.id)
                if entry.author == agent.aid:
                    mentioned.posted_in.add(room.id)
                    mentioned.is_ours = True
        after = page[-1].seq


async def _import_file(
    agent: Agent, folder: Path, id: str, saved: SavedObject, mentions: _Mentions, tally: Tally
) -> None:
    """Make an object of a file that a2ald had, and share it with the rooms that have a right to it."""

    def share(tx: Transaction) -> None:
        # A member's mention of an id is no right to the object, if the agent may have it from elsewhere.
        fetched_for = {room_id for room_id in mentions.seen_in if saved.is_only_in({room_id})}
        for room_id in mentions.posted_in | fetched_for:
            objects_sql.share(tx.db, tx.agent, id, bytes.fromhex(room_id))

    blob_store = agent._services.blob_store
    if not await find_local(agent.objects, id):
        path = await _find_file(agent, folder, id, saved.path)
        if path is None:
            tally.leave("file", f"{saved.path} is gone, or has changed")
            return
        is_a2alds = path.is_relative_to(folder) or path.name == f"{id}.bin"
        put = blob_store.put_copy if is_a2alds else blob_store.put_in_place
        await put(path, mentions.name or path.name)
        tally.added["file"] += 1
    await blob_store.agent_store.run(share)


async def _find_file(agent: Agent, folder: Path, id: str, saved_path: str) -> Path | None:
    """Find a file that has the object's bytes. The folder may have moved since a2ald wrote the path."""
    environment = agent._services.blob_store.agent_store.environment
    parts = PureWindowsPath(saved_path).parts  # which takes either kind of slash
    below_files = parts[parts.index("files") + 1 :] if "files" in parts else parts[-1:]
    for path in (folder / "files" / f"{id}.bin", folder.joinpath("files", *below_files), Path(saved_path)):
        with suppress(OSError, ValueError):
            async with disk.reading(path, environment) as reader:
                if (await reader.hash()).id == id:
                    return path.absolute()
    return None
