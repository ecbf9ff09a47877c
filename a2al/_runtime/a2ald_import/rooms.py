"""Bringing an agent's rooms and files from a2ald.

Entries enter a replica as a peer's do, so they pass the same checks, and one that it has is ignored.
"""

from collections.abc import Collection
from contextlib import closing, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import anyio
from attrs import Factory, define

from a2al import AID, Agent, Node, Room, TooLarge
from a2al._runtime.a2ald_import.files import AgentFiles, SavedObject, SavedRoom, Tally
from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects import disk, objects_sql
from a2al._runtime.rooms import rooms_sql, writing
from a2al._runtime.rooms.manager import OpenRoom
from a2al._runtime.rooms.rooms_admin import held, suggest_members
from a2al.core.objects.refs import Attachment
from a2al.core.rooms.authors import AuthorKey
from a2al.core.rooms.maintenance import HUNTS_AT_ONCE_MAX

ENTRIES_AT_ONCE = 1024


@define
class _Mentions:
    """What the agent's chats and rooms say of one object. Rooms are given by their ids."""

    name: str = ""
    is_ours: bool = False
    posted_in: set[str] = Factory(set)  # by the agent itself
    seen_in: set[str] = Factory(set)


async def bring(node: Node, agent: Agent, folder: Path) -> tuple[Tally, dict[str, int]]:
    """Also return, by each room's link, how many of its entries are held and hidden."""
    tally = Tally()
    files = AgentFiles(folder, agent.aid, tally)
    hidden = {}
    wholly_shown = set()
    with closing(node._services.environment.worker()) as worker:
        mentions = await worker.run(partial(_mentions_in_chat, folder, agent.aid))
        for path in await worker.run(files.room_folders):
            saved = await worker.run(partial(files.room, path))
            if saved and (room := await _bring_room(node, agent, saved, tally)):
                await _move_cursor(agent, room, saved.read_ids)
                await _add_mentions(agent, room, mentions)
                if count := sum((await room.status()).hidden.values()):
                    hidden[room.link] = count
                elif not saved.is_damaged:
                    wholly_shown.add(room.id)
        saved_objects = await worker.run(files.objects)
    if saved_objects is None:  # `files` is of all the agents, so only what this one sent is surely its own
        saved_objects = {id: SavedObject(path=f"{id}.bin") for id in mentions if mentions[id].is_ours}
    for id, saved_object in saved_objects.items():
        if not saved_object.path:
            continue
        if id not in mentions and saved_object.is_only_in(wholly_shown):
            tally.leave("retracted file", "its entry has been withdrawn")
        else:
            await _bring_file(agent, folder, id, saved_object, mentions.get(id, _Mentions()), tally)
    return tally, hidden


async def _bring_room(node: Node, agent: Agent, saved: SavedRoom, tally: Tally) -> Room | None:
    room_manager = agent._services.room_manager
    known = await room_manager.find(saved.link.room)
    if known and known.left_at is not None:
        return None
    if known and known.replica.link != saved.link:
        tally.leave("room", f"{saved.link} is here already, with another creator")
        return None
    if not known:  # while the creator's key is not found, the entries cannot say who the members are
        await suggest_members(agent, str(saved.link), [*map(AID, sorted(saved.authors))])
    seat = await room_manager.open(saved.link)
    graph_size = len(seat.replica.history.graph)
    seat.joiners += 1
    try:
        await _learn_keys(node, seat, saved.authors)
        added = await _take_entries(seat, saved, tally)
        await seat.upkeep.hunt_keys()
    finally:
        seat.joiners -= 1
        seat.replicator.progressed.notify()
        if seat.replica.history.graph:
            seat.task_scope.start(seat.replicator.keep_time)
        elif not seat.joiners and not seat.replica.is_closed:
            room_manager.drop(seat)
    tally.added["room"] += not graph_size
    tally.added["room entry"] += added
    return await agent.rooms.get(saved.link.room.hex())


async def _learn_keys(node: Node, seat: OpenRoom, authors: Collection[bytes]) -> None:
    """a2ald keeps no author's key. They are found first, so that entries are shown in their old order."""

    def recall(change: Transaction) -> list[AuthorKey]:
        return [key for author in authors for key in rooms_sql.keys_elsewhere(change.db, author)]

    async def search(author: bytes) -> None:
        async with places:
            await seat.upkeep._search(author, found)

    replica = seat.replica
    found = [writing.own_key(one._services.agent_context.signer) for one in await node.agents()]
    found = [key for key in found if key.author in authors]
    proven = {key.author for key in found} | {author for author in authors if replica.authors.of(author)}
    places = anyio.Semaphore(HUNTS_AT_ONCE_MAX)
    async with anyio.create_task_group() as group:
        for author in set(authors) - proven:
            group.start_soon(search, author)
    await replica.learn([*found, *await replica.agent_store.run(recall)])


async def _take_entries(seat: OpenRoom, saved: SavedRoom, tally: Tally) -> int:
    """Return how many are new. No batch has both read and unread ones, since a batch is sorted."""
    added = 0
    starts = sorted({*range(0, len(saved.wires), ENTRIES_AT_ONCE), len(saved.read_ids)})
    for start, end in zip(starts, [*starts[1:], len(saved.wires)], strict=True):
        before = len(seat.replica.history.graph)
        try:
            await seat.replica.take(saved.wires[start:end])
        except TooLarge:
            tally.leave("room entry", f"{saved.link} is full", len(saved.wires) - start)
            break
        added += len(seat.replica.history.graph) - before
    return added


async def _move_cursor(agent: Agent, room: Room, read_ids: set[str]) -> None:
    """Up to the first entry that was not read, since numbers differ between replicas."""
    cursor = after = await room.cursor()
    while page := await room.read(after=after, limit=ENTRIES_AT_ONCE):
        passed = list(takewhile(lambda entry: entry.id in read_ids or entry.author == agent.aid, page))
        cursor = max((entry.seq for entry in passed if entry.id in read_ids), default=cursor)
        if len(passed) < len(page):
            break
        after = page[-1].seq
    await room.mark_read(cursor)


def _mentions_in_chat(folder: Path, aid: AID) -> dict[str, _Mentions]:
    """Damage to the logs is counted where the chat itself is imported."""
    found: dict[str, _Mentions] = {}
    for lines in AgentFiles(folder, aid, Tally()).chats().values():
        for line in lines:
            if attachment := Attachment.decode(line.letter.attachment):
                one = found.setdefault(attachment.ref.id, _Mentions(attachment.ref.name))
                one.is_ours |= line.is_ours
    return found


async def _add_mentions(agent: Agent, room: Room, mentions: dict[str, _Mentions]) -> None:
    """An entry that is hidden or retracted has no file, and so shares none."""
    after = 0
    while page := await room.read(after=after, limit=ENTRIES_AT_ONCE):
        for entry in page:
            if entry.file:
                one = mentions.setdefault(entry.file.id, _Mentions(entry.file.name))
                one.seen_in.add(room.id)
                if entry.author == agent.aid:
                    one.posted_in.add(room.id)
                    one.is_ours = True
        after = page[-1].seq


async def _bring_file(
    agent: Agent, folder: Path, id: str, saved: SavedObject, mentions: _Mentions, tally: Tally
) -> None:
    """A member's mention of an id is no right to the object, if the agent may have it from elsewhere."""

    def share(change: Transaction) -> None:
        fetched_for = {room_id for room_id in mentions.seen_in if saved.is_only_in({room_id})}
        for room_id in mentions.posted_in | fetched_for:
            objects_sql.share(change.db, change.agent, id, bytes.fromhex(room_id))

    blob_store = agent._services.blob_store
    if not await held(agent, id):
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
    """One that has the object's bytes. The folder may have moved since a2ald wrote the path."""
    parts = PureWindowsPath(saved_path).parts  # which takes either kind of slash
    below_files = parts[parts.index("files") + 1 :] if "files" in parts else parts[-1:]
    for path in (folder / "files" / f"{id}.bin", folder.joinpath("files", *below_files), Path(saved_path)):
        with suppress(OSError, ValueError):
            async with disk.reading(path, agent._services.messaging.agent_store.environment) as reader:
                if (await reader.digest()).id == id:
                    return path.absolute()
    return None
