"""One room, as its members use it."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from typing import final

import anyio
from attrs import frozen

from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.errors import AccessDenied, NotAMember, PeerUnreachable
from a2al._base.forks import Origin
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages.tx_outbox import Draft, queue
from a2al._runtime.objects import objects_sql
from a2al._runtime.objects.store import BlobStore, File
from a2al._runtime.rooms import entries_sql, validation, writing
from a2al._runtime.rooms.entries_sql import Line
from a2al._runtime.rooms.manager import RoomManager
from a2al._runtime.rooms.reading import Entry, Follower, entry_id, make_filter, named_aid, present
from a2al._runtime.rooms.replica import BRIEF_MAX, Replica
from a2al._runtime.rooms.stream import Refused
from a2al._runtime.rooms.sync_round import sync_now
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import Kind
from a2al.core.rooms import entries as kinds
from a2al.core.rooms.entries import Content, target_body
from a2al.core.rooms.graph import canonical_order
from a2al.core.rooms.history import State
from a2al.core.rooms.links import INVITATION_NOTE, Link, write_invitation
from a2al.core.rooms.membership import READERS, RULES, WRITERS, Role
from a2al.core.rooms.replication import CENTRES, SMALL_ROOM
from a2al.core.rooms.tombstones import retraction_body

LEAVE_PATIENCE_S = 2.0


@final
@frozen
class RoomStatus:
    """A replica at one moment. `entries` counts all that it holds, and `entries_at` what each member had.

    `hidden` counts entries by why they are not shown, and `keys_wanted` are the authors of unverified ones.
    """

    role: Role
    entries: int
    last_seq: int
    cursor: int
    unread: int
    hidden: dict[str, int]
    keys_wanted: list[AID]
    entries_at: dict[AID, int]


@final
@with_checkpoints
class Room:
    """A replicated log that its members append to, from `agent.rooms`. `link` names it and grants nothing."""

    def __init__(self, replica: Replica, room_manager: RoomManager, blob_store: BlobStore) -> None:
        self._origin = Origin()
        self._link: Link = replica.link
        self._history = replica.history
        self._room_manager = room_manager
        self._blob_store = blob_store

    def __repr__(self) -> str:
        return f"<Room {self.title!r} {self.id}>"

    @property
    def id(self) -> str:
        """In hexadecimal, and the same at every member."""
        return self._link.room.hex()

    @property
    def link(self) -> str:
        """What an invited agent passes to `rooms.join`."""
        return str(self._link)

    @property
    def title(self) -> str:
        """As its creator gave it."""
        return self._history.title

    async def append(
        self,
        body: str | bytes = "",
        *,
        kind: str = "msg",
        to: AID | str | Iterable[AID | str] = (),
        reply_to: str | None = None,
        file: File | None = None,
    ) -> Entry:
        """Return once the entry is on our disk. `to` mentions members, and hides it from nobody."""

        def share(change: Transaction) -> None:
            if attachment:
                objects_sql.share(change.db, change.agent, attachment.ref.id, self._link.room)

        draft = validation.entry(body, kind, to, reply_to, file)
        writing.check_member(await self._replica())
        attachment = await self._blob_store.attach(file)
        return await self._write(validation.with_file(draft, attachment) if attachment else draft, share)

    async def read(
        self,
        *,
        after: int = 0,
        limit: int | None = None,
        kind: str | None = None,
        author: AID | str | None = None,
        to: AID | str | None = None,
        reply_to: str | None = None,
        unverified: bool = False,
        canonical: bool = False,
    ) -> list[Entry]:
        """The entries whose `seq` is above `after`, in causal order. It does not move the read cursor.

        `canonical` sorts what is found into the one order that all members agree on.
        """
        wanted = make_filter(kind, author, to, reply_to, unverified=unverified)
        span = arguments.whole(after, "after"), arguments.WHOLE_MAX, arguments.limit(limit)
        arguments.flag(canonical, "canonical")
        replica = await self._replica()

        def work(change: Transaction) -> list[Entry]:
            found = [
                present(line, self._link.room)
                for line in entries_sql.page(change.db, replica.number, *span, wanted)
            ]
            if canonical:
                ranks = {id.hex(): rank for rank, id in enumerate(canonical_order(placed))}
                found.sort(key=lambda entry: ranks[entry.id])
            return found

        placed = list(replica.history.graph.placed) if canonical else []
        return await replica.agent_store.run(
            work, on_loop=replica.last_seq - after <= BRIEF_MAX and not canonical
        )

    def follow(
        self,
        *,
        after: int | None = None,
        kind: str | None = None,
        author: AID | str | None = None,
        to: AID | str | None = None,
        reply_to: str | None = None,
        unverified: bool = False,
    ) -> AsyncIterator[Entry]:
        """As `read`, by default from the read cursor, and then each entry as it comes."""
        self._origin.check()
        start = None if after is None else arguments.whole(after, "after")
        wanted = make_filter(kind, author, to, reply_to, unverified=unverified)
        return Follower(self._room_manager, self._link.room, start, wanted)

    async def mark_read(self, seq: int | None = None) -> None:
        """Move the read cursor forward to a `seq`, or to the end."""
        wanted, replica = (
            arguments.WHOLE_MAX if seq is None else arguments.whole(seq, "seq"),
            await self._replica(),
        )
        await replica.agent_store.run(
            lambda change: entries_sql.mark_read(change.db, replica.number, replica.me, wanted)
        )

    async def cursor(self) -> int:
        """The `seq` up to which the room is marked read."""
        return (await self._counts()).cursor

    async def unread(self) -> int:
        """How many of others' entries are beyond the cursor."""
        return (await self._counts()).unread

    async def retract(self, id: str) -> None:
        """Withdraw an entry of ours. Its body and file are erased here, and at members as they hear of it."""
        wanted, replica = entry_id(id, "id"), await self._replica()
        if wanted not in replica.history.graph:
            raise LookupError(f"{self.link} has no entry {id}.")
        if (outline := replica.history.graph[wanted]).author != replica.me:
            raise AccessDenied(
                f"Only its author, {AID(outline.author)}, may retract {id}.", AID(outline.author)
            )
        if outline.kind:
            raise ValueError(f"An entry of the kind {outline.kind!r} cannot be retracted.")
        content = await replica.agent_store.run(
            lambda change: entries_sql.bodiless(change.db, replica.number, outline), on_loop=True
        )
        if not (replica.history.is_erased(wanted) and replica.history.retractions_of(outline)):
            await self._write(Content(b"", None, 0, kinds.RETRACT, wanted, body=retraction_body(content)))
        if content.ref:
            await self._blob_store.delete_withdrawn(content.ref.hex())

    async def members(self) -> dict[AID, Role]:
        """Those who may read the room. An invitee is among them from its invitation."""
        roles = (await self._replica()).history.standing.roles
        return {AID(aid): role for aid, role in roles.items() if role in READERS}

    async def invite(self, peer: AID | str) -> None:
        """Make the peer a member, and send it a note with the link. For a member, only the note is sent."""

        def send(change: Transaction) -> None:
            queue(change, aid, Draft(Kind.NOTE, body, INVITATION_NOTE))

        aid, replica = named_aid(peer, "peer"), await self._replica()
        writing.check_member(replica)
        standing = replica.history.standing
        hints = [one for one, role in standing.roles.items() if role in WRITERS and one != bytes(aid)]
        body = write_invitation(self._link, self.title, map(AID, hints))
        if standing.role(bytes(aid)) in WRITERS:
            await replica.agent_store.run(send)
        else:
            await self._change(kinds.INVITE, aid, send)

    async def remove(self, peer: AID | str) -> None:
        """Shut a member out. It keeps what it has, and gets nothing written after this."""
        await self._change(kinds.REVOKE, named_aid(peer, "peer"))

    async def grant_admin(self, peer: AID | str) -> None:
        """Let a member invite and remove others. Only the creator may."""
        await self._change(kinds.GRANT_ADMIN, named_aid(peer, "peer"))

    async def revoke_admin(self, peer: AID | str) -> None:
        """Make an admin an ordinary member. Only the creator may."""
        await self._change(kinds.REVOKE_ADMIN, named_aid(peer, "peer"))

    async def sync(self) -> None:
        """Exchange entries now, and return once a member has all of ours and we have all of its.

        It is never needed for entries to travel. Raise `PeerUnreachable` if no other member answers.
        """
        seat = await self._room_manager.get(self._link.room)
        peers = seat.replicator.machine.candidates(seat.replica.history.standing)
        outcomes = await sync_now(seat.replicator, peers, len(peers) if len(peers) < SMALL_ROOM else CENTRES)
        if seat.replica.role is Role.REVOKED:
            writing.check_member(seat.replica)
        if outcomes and None not in outcomes.values():
            raise unreachable(self._link, outcomes)
        await seat.upkeep.hunt_keys()

    async def status(self) -> RoomStatus:
        """This replica's counts, and what it is hiding or waiting for."""
        counts, seat = await self._counts(), await self._room_manager.get(self._link.room)
        history, authors = seat.replica.history, seat.replica.authors
        states, hidden = Counter(history.states.values()), Counter[str]()
        for author, ids in history.unverified.items():
            count = sum(history.states.get(id) is State.UNVERIFIED for id in ids)
            hidden["bad_signature" if authors.of(author) else "no_key"] += count
        hidden["not_allowed"], hidden["gap"] = states[State.UNENTITLED], states[State.ADRIFT]
        hidden["waiting"] = len(history.graph.waiting)
        members = [aid for aid, role in history.standing.roles.items() if role in READERS]
        seen = {AID(aid): seat.replicator.position(aid) for aid in members}
        seen[AID(seat.replica.me)] = len(history.graph)
        return RoomStatus(
            seat.replica.role,
            len(history.graph),
            counts.last_seq,
            counts.cursor,
            counts.unread,
            dict(+hidden),
            [AID(author) for author in history.unverified],
            {aid: count for aid, count in seen.items() if count is not None},
        )

    async def leave(self) -> None:
        """Tell the others, and delete our replica once one of them has heard. The creator stays listed."""
        seat = await self._room_manager.get(self._link.room)
        if seat.replica.role not in WRITERS:
            await self._room_manager.drop(seat).wait()
            return
        if seat.replica.role is not Role.CREATOR:
            departure = Content(b"", None, 0, kinds.REVOKE, body=target_body(AID(seat.replica.me)))
            writing.write(seat.replica, departure)
        await self._room_manager.leave(seat).wait()
        with anyio.move_on_after(LEAVE_PATIENCE_S):
            while not seat.replica.is_closed:
                await seat.replica.committed.wait()

    async def _replica(self) -> Replica:
        replica = (await self._room_manager.get(self._link.room)).replica
        self._history = replica.history
        return replica

    async def _counts(self) -> entries_sql.Counts:
        replica = await self._replica()
        return await replica.agent_store.run(
            lambda change: entries_sql.counts(change.db, replica.number), on_loop=True
        )

    async def _write(
        self, draft: Content, also: Callable[[Transaction], object] = lambda change: None
    ) -> Entry:
        await anyio.lowlevel.checkpoint_if_cancelled()
        entry, job = writing.write(await self._replica(), draft, also)
        line = Line(entry.id, entry.content, await job.wait(), is_shown=True, is_retracted=False)
        return present(line, self._link.room)

    async def _change(
        self, kind: str, peer: AID, also: Callable[[Transaction], object] = lambda change: None
    ) -> None:
        replica = await self._replica()
        writing.check_member(replica)
        role, rule = replica.history.standing.role(bytes(peer)), RULES[kind]
        if replica.role not in rule.authors:
            who = "an admin or the creator" if Role.ADMIN in rule.authors else "the creator"
            raise AccessDenied(f"Only {who} of {self.link} may do that.", self._link.creator)
        if role is Role.CREATOR or bytes(peer) == replica.me:
            raise ValueError(
                f"{peer} is the room's creator or this agent itself, so its role cannot be changed."
            )
        if role not in (READERS if kind == kinds.REVOKE else WRITERS) and kind != kinds.INVITE:
            raise NotAMember(f"{peer} is not a member of {self.link}.")
        if role is not rule.outcome:
            replica.history.check_allowance(kind, replica.me, bytes(peer))
            await self._write(Content(b"", None, 0, kind, body=target_body(peer)), also)


def unreachable(link: Link, outcomes: dict[AID, Exception | None]) -> PeerUnreachable:
    peer, error = next(iter(outcomes.items()))
    reason = f"{peer} has not joined it, or does not count us in it." if isinstance(error, Refused) else error
    return PeerUnreachable(
        f"No member of {link} could be synced with, of {len(outcomes)} tried. {reason}", peer
    )
