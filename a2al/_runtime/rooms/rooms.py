"""Making, joining and listing an agent's rooms."""

import builtins
import logging
import re
from typing import final

from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.errors import NotAMember
from a2al._base.forks import Origin
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.rooms import writing
from a2al._runtime.rooms.manager import OpenRoom, RoomManager
from a2al._runtime.rooms.room import Room, unreachable
from a2al._runtime.rooms.stream import Refused
from a2al._runtime.rooms.sync_round import sync_now
from a2al.core.identity.aid import AID
from a2al.core.rooms.entries import GENESIS, ID_BYTES, TITLE_BYTES_MAX, Content
from a2al.core.rooms.links import Link
from a2al.core.rooms.membership import READERS, Role

logger = logging.getLogger("a2al.rooms")


@final
@with_checkpoints
class Rooms:
    """`agent.rooms`. Each room that the agent is in is kept in step from the moment its node opens."""

    def __init__(self, room_manager: RoomManager, blob_store: BlobStore) -> None:
        self._origin = Origin()
        self._room_manager = room_manager
        self._blob_store = blob_store
        room_manager.after_erasure.append(blob_store.delete_withdrawn)

    async def create(self, title: str = "") -> Room:
        """A new room, with this agent as its creator and only member."""
        agent_store, body = self._room_manager.agent_store, arguments.text(title, "title").encode()
        arguments.check_size("title", len(body), TITLE_BYTES_MAX, "Shorten it.")
        agent_store.agent_context.check_can_queue()
        signer, nonce = agent_store.agent_context.signer, agent_store.environment.random.randbytes(ID_BYTES)
        content = Content(
            bytes(signer.aid), None, int(agent_store.environment.wall() * 1000), GENESIS, nonce, (), body
        )
        genesis, key = content.sign(signer.key), writing.own_key(signer)
        seat = await self._room_manager.open(Link(signer.aid, genesis.id))
        seat.replica.add_own(genesis, key, lambda change: None)
        writing.log_keys(seat.replica, [key])
        seat.task_scope.start(seat.replicator.keep_time)
        await seat.replica.settled()
        return self._room(seat)

    async def join(self, link: str) -> Room:
        """Fetch a room that this agent is invited to, from its creator or a member named in the invitation.

        It returns once caught up. For a room that is joined already, it returns at once.
        """
        seat = await self._room_manager.open(parsed := _parse_link(arguments.text(link, "link"), "link"))
        replica, was_known = seat.replica, bool(seat.replica.history.graph)
        if replica.role in READERS and replica.history.genesis:
            if seat.left_at is not None:
                await self._room_manager.stay(seat).wait()
            return self._room(seat)
        seat.joiners += 1
        try:
            outcomes = await sync_now(
                seat.replicator, seat.replicator.machine.candidates(replica.history.standing), 1
            )
            if not outcomes:
                raise NotAMember(f"This agent made {parsed} and no longer has it. A member must invite it.")
            if None not in outcomes.values():
                raise _refusal(parsed, outcomes) or unreachable(parsed, outcomes)
            await seat.upkeep.hunt_keys()
            if not _may_belong(seat):
                was = (
                    "has left or has been removed from"
                    if replica.role is Role.REVOKED
                    else "is not invited to"
                )
                raise NotAMember(f"This agent {was} {parsed}. An admin must call `invite`.")
            if seat.left_at is not None:
                await self._room_manager.stay(seat).wait()
        finally:
            seat.joiners -= 1
            seat.replicator.progressed.notify()
            if was_known or _may_belong(seat):
                seat.task_scope.start(seat.replicator.keep_time)
            elif not seat.joiners and not replica.is_closed:
                self._room_manager.drop(seat)
        room = self._room(seat)
        if replica.history.unverified and (hidden := (await room.status()).hidden):
            logger.warning("Some entries of %s are hidden: %s. See `Room.status`.", parsed, hidden)
        return room

    async def get(self, id_or_link: str) -> Room:
        """A room that this agent has made or joined, or `NotAMember`."""
        text = arguments.text(id_or_link, "id_or_link").strip()
        id = (
            bytes.fromhex(text)
            if re.fullmatch("[0-9a-fA-F]{64}", text)
            else _parse_link(text, "id_or_link").room
        )
        return self._room(await self._room_manager.get(id))

    async def list(self) -> builtins.list[Room]:
        """Oldest first. A room that the agent was removed from stays, to be read, until it leaves."""
        return [self._room(seat) for seat in await self._room_manager.listed() if seat.replica.history.graph]

    def _room(self, seat: OpenRoom) -> Room:
        return Room(seat.replica, self._room_manager, self._blob_store)


def _parse_link(text: str, name: str) -> Link:
    try:
        return Link.parse(text)
    except ValueError as error:  # or InvalidAID, which is one
        raise type(error)(f"`{name}`: {error}") from None


def _refusal(link: Link, outcomes: dict[AID, Exception | None]) -> NotAMember | None:
    if (
        refuser := next((peer for peer, error in outcomes.items() if isinstance(error, Refused)), None)
    ) is None:
        return None
    return NotAMember(
        f"{refuser} refused to share {link}: this agent is not invited or has been removed, or that member "
        "does not have the room. A link grants nothing; an admin must call `invite`."
    )


def _may_belong(seat: OpenRoom) -> bool:
    """Whether the agent is in the room, or entries that are still hidden might show that it is."""
    history, role = seat.replica.history, seat.replica.role
    in_doubt = role is Role.NONE and bool(history.unverified or history.graph.waiting)
    return bool(history.graph) and (role in READERS or in_doubt)
