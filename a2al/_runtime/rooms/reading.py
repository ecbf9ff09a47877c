"""A room's entries as users see them, and following a room."""

import re
from collections import deque
from typing import Self, final

import anyio.lowlevel
from attrs import field, frozen

from a2al._base import arguments
from a2al._base.errors import NodeClosed, NotAMember
from a2al._base.forks import Origin
from a2al._runtime.agent_store import Transaction
from a2al._runtime.rooms import entries_sql
from a2al._runtime.rooms.entries_sql import Filter, Line
from a2al._runtime.rooms.manager import RoomManager
from a2al._runtime.rooms.replica import Replica
from a2al.core.arguments import quoted
from a2al.core.errors import InvalidAID
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Attachment, ObjectRef
from a2al.core.rooms.entries import RETRACT
from a2al.core.rooms.membership import Role

PAGE = 64


@final
@frozen
class Entry:
    """One entry of a room. `id` is the same at every member, and `seq` is this replica's own.

    One that is `retracted` has no body or file. `target` is whom a membership entry is about. `sent_at` is
    Unix time by the author's clock.
    """

    id: str
    seq: int
    author: AID
    kind: str
    body: bytes = field(repr=lambda body: f"{body[:60]!r}{'...' * (len(body) > 60)}")
    to: tuple[AID, ...] = field(repr=False)
    reply_to: str | None = field(repr=False)
    file: ObjectRef | None = field(repr=False)
    target: AID | None = field(repr=False)
    sent_at: float = field(repr=False)
    verified: bool = field(repr=False)
    retracted: bool = field(repr=False)

    @property
    def text(self) -> str:
        """The body as UTF-8, with U+FFFD for what is not."""
        return self.body.decode(errors="replace")


def present(line: Line, room: bytes) -> Entry:
    one, file = line.content, None
    body = b"" if line.is_retracted or one.target or one.kind == RETRACT else one.body
    if one.ref and not line.is_retracted:
        attachment, body = Attachment.described(one.ref, body)
        file = attachment.given_by(AID(one.author), room)
    return Entry(
        line.id.hex(),
        line.seq,
        AID(one.author),
        one.kind,
        body,
        tuple(AID(peer) for peer in one.to if peer[0] >> 4 == 0xA),
        one.reply_to.hex() or None,
        file,
        AID(one.target) if one.target else None,
        one.ts / 1000,
        line.is_shown,
        line.is_retracted,
    )


def entry_id(value: str, name: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` is the `id` of an entry, not {type(value).__name__}.")
    if not re.fullmatch("[0-9a-f]{64}", id := value.strip().lower()):
        raise ValueError(f"`{name}` is an entry's id, which is 64 hex digits, not {quoted(value)}.")
    return bytes.fromhex(id)


def named_aid(value: AID | str, name: str) -> AID:
    try:
        return AID(value)
    except InvalidAID as error:
        raise InvalidAID(f"`{name}`: {error}") from None


def make_filter(
    kind: str | None,
    author: AID | str | None,
    to: AID | str | None,
    reply_to: str | None,
    *,
    unverified: bool,
) -> Filter:
    return Filter(
        None if kind is None else arguments.text(kind, "kind"),
        None if author is None else bytes(named_aid(author, "author")),
        None if to is None else bytes(named_aid(to, "to")),
        None if reply_to is None else entry_id(reply_to, "reply_to"),
        arguments.flag(unverified, "unverified"),
    )


class Follower:
    """It ends when the node closes or the agent leaves, and raises `NotAMember` once it is removed."""

    def __init__(self, room_manager: RoomManager, room: bytes, after: int | None, wanted: Filter) -> None:
        self._room_manager = room_manager
        self._origin = Origin()
        self._room = room
        self._after = after
        self._wanted = wanted
        self._ready: deque[Entry] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Entry:
        self._origin.check()
        await anyio.lowlevel.checkpoint()
        try:
            while not self._ready:
                if (seat := await self._room_manager.find(self._room)) is None or seat.left_at is not None:
                    raise StopAsyncIteration
                replica = seat.replica
                if self._after is None or self._after < replica.last_seq:
                    await self._read(replica)
                elif (
                    replica.role is Role.REVOKED
                    and replica.is_settled
                    and not seat.replicator.machine.is_leaving
                ):
                    raise NotAMember(f"{AID(replica.me)} has been removed from {replica.link}.")
                else:
                    await replica.committed.wait()
        except NodeClosed:
            raise StopAsyncIteration from None
        return self._ready.popleft()

    async def _read(self, replica: Replica) -> None:
        def read(change: Transaction) -> tuple[list[Line], int]:
            start = entries_sql.counts(change.db, replica.number).cursor if after is None else after
            until = max(start, min(start + PAGE, last_seq))
            return entries_sql.page(change.db, replica.number, start, until, None, self._wanted), until

        after, last_seq = self._after, replica.last_seq
        lines, until = await replica.agent_store.run(read, on_loop=True)
        if after == self._after:  # or another task that shares the follower has read them
            self._ready += [present(line, self._room) for line in lines]
            self._after = until
