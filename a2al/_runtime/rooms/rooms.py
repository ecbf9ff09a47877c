"""The public `Rooms`, by which an agent makes, joins and lists its rooms."""

import builtins
import logging
import re
from typing import final

from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.errors import NotAMember
from a2al._base.forks import OwningProcess
from a2al._runtime.forwarded import current_call
from a2al._runtime.messages.outbox import Outbox
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.rooms.arguments import named_link
from a2al._runtime.rooms.manager import OpenRoom, RoomManager
from a2al._runtime.rooms.replicator import SyncOutcomes
from a2al._runtime.rooms.room import Room, unreachable
from a2al.core.rooms.entries import ID_BYTES, TITLE_BYTES_MAX
from a2al.core.rooms.membership import READERS, Role
from a2al.core.rooms.replica import make_genesis
from a2al.core.rooms.sessions import SyncRefused
from a2al.core.rooms.values import RoomLink

logger = logging.getLogger("a2al.rooms")


@final
@with_checkpoints
class Rooms:
    """The rooms that one agent is in, which is `agent.rooms`.

    Each of them is kept in step with the other members from the moment that the node opens.
    """

    def __init__(self, room_manager: RoomManager, blob_store: BlobStore, outbox: Outbox) -> None:
        self._process = OwningProcess()
        self._room_manager = room_manager
        self._blob_store = blob_store
        self._outbox = outbox
        room_manager.after_erasure.append(blob_store.delete_withdrawn)
        blob_store.on_served.append(room_manager.handle_served)

    async def create(self, title: str = "") -> Room:
        """Make a new room, with this agent as its creator and only member.

        Args:
            title: What members see as the room's title, in up to 200 bytes.

        Raises:
            TooLarge: The title is too long.
            InvalidIdentity: This agent's key has expired or has been replaced.
            StorageFailed: The room could not be saved.
        """
        agent_store = self._room_manager.agent_store
        body = arguments.text(title, "title").encode()
        arguments.check_size("title", len(body), TITLE_BYTES_MAX, "Shorten it.")
        call = current_call.get()
        if earlier := await call.earlier_result(agent_store):
            return await self.get(earlier)
        agent_store.agent_context.check_can_queue()
        signer = agent_store.agent_context.signer
        nonce = agent_store.environment.random.randbytes(ID_BYTES)
        genesis = make_genesis(signer, body, nonce, agent_store.environment.wall())
        open_room = await self._room_manager.open(RoomLink(signer.aid, genesis.id))
        open_room.replica.write_genesis(genesis, signer, lambda tx: call.record(tx.db, genesis.id.hex()))
        open_room.start_replicating()
        await open_room.replica.settled()
        return self._room(open_room)

    async def join(self, link: str) -> Room:
        """Fetch a room that this agent is invited to, from its creator or a member named in the invitation.

        If no member is running, it takes the entries that members have left with holders for this agent.
        It returns once caught up. For a room that is joined already, it returns at once.

        Args:
            link: The room's `link`, which is also the `room_link` of an invitation.

        Raises:
            ValueError: It is not a link, or this agent has that room with another creator.
            NotAMember: This agent is not invited, has left, or has been removed.
            PeerUnreachable: No member could be synced with, and holders do not have the room's history.
            TooLarge: The room has more than a replica holds.
            StorageFailed: The room could not be saved.
        """
        parsed = named_link(arguments.text(link, "link"), "link")
        open_room = await self._room_manager.open(parsed)
        replica = open_room.replica
        if replica.role in READERS and replica.history.genesis:
            await self._stay(open_room)
            return self._room(open_room)
        had_entries = open_room.has_entries
        self._room_manager.begin_join(open_room)
        has_caught_up = False
        try:
            await _catch_up(open_room, had_entries=had_entries)
            has_caught_up = True
            await self._stay(open_room)
        finally:
            # Letters stay on disk for the next try, and anyone may have sent them.
            is_unproven = open_room.collector.has_taken and not has_caught_up and replica.role not in READERS
            keep = had_entries or (_may_belong(open_room) and not is_unproven)
            self._room_manager.end_join(open_room, keep=keep)
        room = self._room(open_room)
        if replica.history.unverified:
            hidden = (await room.status()).hidden
            if hidden:
                logger.warning("Some entries of %s are hidden: %s. See `Room.status`.", parsed, hidden)
        return room

    async def get(self, id_or_link: str) -> Room:
        """Return a room that this agent has made or joined.

        Args:
            id_or_link: The room's `id` or its `link`.

        Raises:
            ValueError: It is neither an id nor a link.
            NotAMember: This agent has not joined the room, or has left it.
        """
        text = arguments.text(id_or_link, "id_or_link").strip()
        is_id = re.fullmatch("[0-9a-fA-F]{64}", text)
        id = bytes.fromhex(text) if is_id else named_link(text, "id_or_link").room
        return self._room(await self._room_manager.get(id))

    async def list(self) -> builtins.list[Room]:
        """Return the agent's rooms, oldest first.

        A room that the agent was removed from stays, to be read, until it leaves.
        """
        return [self._room(room) for room in await self._room_manager.listed() if room.has_entries]

    async def _stay(self, open_room: OpenRoom) -> None:
        if open_room.left_at is not None:
            await self._room_manager.stay(open_room).wait()

    def _room(self, open_room: OpenRoom) -> Room:
        return Room(open_room.replica, self._room_manager, self._blob_store, self._outbox)


async def _catch_up(open_room: OpenRoom, *, had_entries: bool) -> None:
    """Sync with one member, or else take what holders have. Raise unless the agent may be in the room."""
    replica = open_room.replica
    link = replica.link
    was_removed = replica.role is Role.REVOKED  # which says nothing of whether it has been invited since

    def has_history() -> bool:
        return replica.role in READERS and bool(replica.history.genesis)

    async def collect() -> bool:
        await open_room.collector.fetch()
        return has_history() or (replica.role is Role.REVOKED and not was_removed)

    replicator = open_room.replicator
    outcomes = await replicator.sync_now(replicator.candidates(), wanted=1, alternative=collect)
    if None not in outcomes.values() and not (has_history() or await collect()):
        await open_room.collector.report_gaps(has_replica=had_entries)
        if not outcomes:
            raise NotAMember(f"This agent made {link} and no longer has it. A member must invite it.")
        error = _refusal(link, outcomes) or unreachable(link, outcomes)
        if open_room.collector.has_taken:
            error.add_note(
                "Only part of its history has come through holders. More comes when a member next runs."
            )
        raise error
    await open_room.maintenance.look_up_keys()
    if _may_belong(open_room):
        return
    if open_room.replica.role is Role.REVOKED:
        raise NotAMember(f"This agent has left or has been removed from {link}. An admin must call `invite`.")
    raise NotAMember(f"This agent is not invited to {link}. An admin must call `invite`.")


def _refusal(link: RoomLink, outcomes: SyncOutcomes) -> NotAMember | None:
    for peer, error in outcomes.items():
        if isinstance(error, SyncRefused):
            return NotAMember(
                f"{peer} refused to share {link}: this agent is not invited or has been removed, or that "
                "member does not have the room. A link grants nothing; an admin must call `invite`."
            )
    return None


def _may_belong(open_room: OpenRoom) -> bool:
    """Whether the agent is in the room, or entries that are still hidden might show that it is."""
    history = open_room.replica.history
    role = open_room.replica.role
    in_doubt = role is Role.NONE and bool(history.unverified or history.graph.waiting)
    return open_room.has_entries and (role in READERS or in_doubt)
