"""The public `Room`, by which a member reads, follows, appends to and manages one room."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable
from typing import Any, final

import anyio.lowlevel
from attrs import field, frozen

from a2al._base import arguments
from a2al._base.concurrency import with_checkpoints
from a2al._base.errors import AccessDenied, NotAMember, PeerUnreachable
from a2al._base.forks import OwningProcess
from a2al._base.paging import PagedIterator
from a2al._runtime.agent_store import Transaction
from a2al._runtime.forwarded import current_call
from a2al._runtime.messages.outbox import Outbox
from a2al._runtime.objects import objects_sql
from a2al._runtime.objects.store import BlobStore, File
from a2al._runtime.rooms import entries_sql, entry_files
from a2al._runtime.rooms.arguments import entry_id, make_draft, make_filter, named_aid, with_file
from a2al._runtime.rooms.entries_sql import EntryFilter, ReadCounts
from a2al._runtime.rooms.manager import RoomManager
from a2al._runtime.rooms.replica import ON_LOOP_MAX, ExtraWork, Replica
from a2al._runtime.rooms.replicator import SyncOutcomes
from a2al.core.identity.aid import AID
from a2al.core.json_bodies import NO_JSON, choose_body
from a2al.core.rooms import entries as kinds
from a2al.core.rooms.entries import EntryContent, retraction_body, target_body
from a2al.core.rooms.graph import canonical_order
from a2al.core.rooms.history import EntryState
from a2al.core.rooms.membership import READERS, RULES, WRITERS, Role
from a2al.core.rooms.sessions import SyncRefused
from a2al.core.rooms.values import INVITATION_NOTE, Entry, RoomLink, StoredEntry, write_invitation

LEAVE_TIMEOUT_S = 2.0  # for which `leave` waits for another member to hear of it
FOLLOW_PAGE = 64  # how many values of `seq` a follower reads at once


def _with_aid_keys(counts: dict[AID, int] | dict[str, int]) -> dict[AID, int]:
    """Take keys that are text too, which is how a serialiser gives them back."""
    return {AID(aid): count for aid, count in counts.items()}


def _states_with_aid_keys(states: dict[AID, str] | dict[str, str]) -> dict[AID, str]:
    return {AID(aid): state for aid, state in states.items()}


@final
@frozen
class RoomStatus:
    """The state of an agent's replica of a room at one moment.

    Attributes:
        role: The agent's own role.
        entries: How many entries the replica holds, shown or not.
        last_seq: The highest `seq` so far.
        cursor: The `seq` up to which the room is marked read.
        unread: How many of others' entries are beyond the cursor.
        hidden: How many entries are not shown, by the reason: `no_key`, `bad_signature`, `not_allowed`, `gap`
            or `waiting`.
        keys_wanted: The authors of the entries that are unverified.
        entries_at: How many entries each member had when it last said.
        absent: For each member that is away or has not joined, and lacks entries, how far those have got:
            `stored` with holders; `queued` on this node; `full` if the rest exceed the quotas; `too_many` if
            as many members as can be are written for already; `refused` if it has declined them; or
            `unsupported` if it runs a2ald or release 0.1.0.
    """

    role: Role
    entries: int
    last_seq: int
    cursor: int
    unread: int
    hidden: dict[str, int]
    keys_wanted: list[AID]
    entries_at: dict[AID, int] = field(converter=_with_aid_keys)
    absent: dict[AID, str] = field(factory=dict, converter=_states_with_aid_keys)


@final
@with_checkpoints
class Room:
    """A replicated log that its members append to. Get one from `agent.rooms`.

    Once the agent has left the room, the async methods raise `NotAMember`. Those that change it raise
    `StorageFailed` if the change cannot be saved. Those that write an entry raise `InvalidIdentity` if the
    agent's key has expired or has been replaced.
    """

    def __init__(
        self, replica: Replica, room_manager: RoomManager, blob_store: BlobStore, outbox: Outbox
    ) -> None:
        self._process = OwningProcess()
        self._link = replica.link
        self._history = replica.history
        self._room_manager = room_manager
        self._blob_store = blob_store
        self._outbox = outbox

    def __repr__(self) -> str:
        return f"<Room {self.title!r} {self.id}>"

    @property
    def id(self) -> str:
        """The room's id in hexadecimal, which is the same at every member."""
        return self._link.room.hex()

    @property
    def link(self) -> str:
        """What an invited agent passes to `rooms.join`. It names the room, and grants nothing."""
        return str(self._link)

    @property
    def title(self) -> str:
        """The title that the room's creator gave it."""
        return self._history.title

    async def append(
        self,
        body: str | bytes = "",
        *,
        json: Any = NO_JSON,
        kind: str = "msg",
        to: AID | str | Iterable[AID | str] = (),
        reply_to: str | None = None,
        file: File | None = None,
    ) -> Entry:
        """Add an entry, and return it once it is on our disk. It goes to the others in the background.

        Args:
            body: What it says, in up to 2,048 bytes. With a `file` it is the caption, and must be text.
            json: A value to write as JSON, in place of `body`.
            kind: What sort of entry it is. With a `file`, the default becomes `file`.
            to: The members to mention. This hides the entry from nobody.
            reply_to: The `id` of the entry that it answers.
            file: An object, or a path or bytes to copy, which the members may then fetch.

        Raises:
            NotAMember: This agent may not write to the room.
            TooLarge: The body or the kind is too long, or the room is full.
            TypeError: `json` has something that JSON cannot hold.
            ValueError: The kind is one that the room writes itself, or another argument is malformed.
            LookupError: The file is an object that this agent does not hold.
            OSError: The file is a path that cannot be read.
        """
        draft = make_draft(choose_body(body, json), kind, to, reply_to, file)
        replica = await self._replica()
        if earlier := await current_call.get().earlier_result(replica.agent_store):
            stored = await replica.agent_store.run(
                lambda tx: entries_sql.own_entry(tx.db, replica.number, bytes.fromhex(earlier))
            )
            return stored.present(self._link.room)
        replica.check_member()
        attachment = await self._blob_store.attach(file)
        if attachment is None:
            return await self._write(draft)

        def share(tx: Transaction) -> None:
            objects_sql.share(tx.db, tx.agent, attachment.ref.id, self._link.room)
            self._blob_store.uploads.add(tx, attachment, self._link.room)
            entry_files.post(tx, replica.number, attachment.ref)

        return await self._write(with_file(draft, attachment), share)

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
        """Return entries in causal order. It does not move the read cursor.

        Args:
            after: Only those whose `seq` is above this.
            limit: The most to return, or None for all.
            kind: Only those of this kind.
            author: Only those by this agent.
            to: Only those that mention this agent.
            reply_to: Only those that answer the entry with this `id`.
            unverified: Also those that are hidden for want of a good signature, or by a gap.
            canonical: Sort what is found into the one order that all members agree on.

        Raises:
            ValueError: An argument is malformed or out of range.
        """
        wanted = make_filter(kind, author, to, reply_to, unverified=unverified)
        arguments.whole(after, "after")
        arguments.limit(limit)
        arguments.flag(canonical, "canonical")
        replica = await self._replica()
        placed = list(replica.history.graph.placed) if canonical else []  # a copy, for the store's thread

        def work(tx: Transaction) -> list[Entry]:
            page = entries_sql.page(tx.db, replica.number, after, arguments.WHOLE_MAX, limit, wanted)
            found = [stored.present(self._link.room) for stored in page]
            if canonical:
                ranks = {id.hex(): rank for rank, id in enumerate(canonical_order(placed))}
                found.sort(key=lambda entry: ranks[entry.id])
            return found

        is_small = replica.last_seq - after <= ON_LOOP_MAX and not canonical
        return await replica.agent_store.run(work, on_loop=is_small)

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
        """Iterate over the entries that are here, and then over each as it comes.

        The iteration ends when the node closes or the agent leaves. It does not move the read cursor.

        Args:
            after: Start after this `seq`. By default, start after the read cursor.
            kind: Only those of this kind.
            author: Only those by this agent.
            to: Only those that mention this agent.
            reply_to: Only those that answer the entry with this `id`.
            unverified: Also those that are hidden for want of a good signature, or by a gap.

        Raises:
            ValueError: An argument is malformed or out of range.
            NotAMember: From the iteration, once the agent has been removed.
        """
        self._process.check()
        start = None if after is None else arguments.whole(after, "after")
        wanted = make_filter(kind, author, to, reply_to, unverified=unverified)
        return self._follow(start, wanted)

    async def mark_read(self, seq: int | None = None) -> None:
        """Move the read cursor forward. It never moves back.

        Args:
            seq: That of the last entry that has been read, or None for the end of the room.
        """
        last = arguments.WHOLE_MAX if seq is None else arguments.whole(seq, "seq")
        replica = await self._replica()
        await replica.agent_store.run(
            lambda tx: entries_sql.mark_read(tx.db, replica.number, replica.me, last)
        )

    async def cursor(self) -> int:
        """Return the `seq` up to which the room is marked read."""
        return (await self._counts()).cursor

    async def unread(self) -> int:
        """Count the entries of others that are beyond the read cursor."""
        return (await self._counts()).unread

    async def retract(self, id: str) -> None:
        """Withdraw an entry of ours. Its body and file are erased here, and at members as they hear of it.

        Args:
            id: The entry's `id`.

        Raises:
            LookupError: The room has no such entry.
            AccessDenied: Another agent wrote it.
            ValueError: The id is malformed, or the entry is of a kind that the room's rules depend on.
            NotAMember: This agent may not write to the room.
            TooLarge: The room is full.
        """
        wanted = entry_id(id, "id")
        replica = await self._replica()
        if wanted not in replica.history.graph:
            raise LookupError(f"{self.link} has no entry {id}.")
        header = replica.history.graph[wanted]
        if header.author != replica.me:
            raise AccessDenied(
                f"Only its author, {AID(header.author)}, may retract {id}.", AID(header.author)
            )
        if header.kind:
            raise ValueError(f"An entry of the kind {header.kind!r} cannot be retracted.")
        content = await replica.agent_store.run(
            lambda tx: entries_sql.content_without_body(tx.db, replica.number, header), on_loop=True
        )
        if not (replica.history.is_erased(wanted) and replica.history.retractions_of(header)):
            await self._write(EntryContent.draft(kinds.RETRACT, retraction_body(content), reply_to=wanted))
        if content.ref:
            await self._blob_store.delete_withdrawn(content.ref.hex())

    async def members(self) -> dict[AID, Role]:
        """Return those who may read the room, with their roles. An invitee counts from its invitation."""
        membership = (await self._replica()).history.membership
        return {AID(aid): membership.role(aid) for aid in membership.readers()}

    async def invite(self, peer: AID | str) -> None:
        """Make a peer a member, and send it a note with the link. For a member, only the note is sent.

        Args:
            peer: The agent to invite.

        Raises:
            NotAMember: This agent is not a member.
            AccessDenied: This agent is neither an admin nor the creator.
            TooLarge: This agent has made too many changes of membership, or the room is full.
        """
        aid = named_aid(peer, "peer")
        replica = await self._replica()
        call = current_call.get()
        if await call.earlier_result(replica.agent_store):
            return
        replica.check_member()
        writers = replica.history.membership.writers()
        hints = (AID(writer) for writer in writers if writer != bytes(aid))
        body = write_invitation(self._link, self.title, hints)

        def queue_invitation(tx: Transaction) -> None:
            self._outbox.queue_note(tx, aid, body, INVITATION_NOTE)
            call.record(tx.db, self.id)

        if bytes(aid) in writers:
            await replica.agent_store.run(queue_invitation)
        else:
            await self._change_role(kinds.INVITE, aid, queue_invitation)

    async def remove(self, peer: AID | str) -> None:
        """Shut a member out. It keeps what it has, and gets nothing written after this.

        Args:
            peer: The member to remove.

        Raises:
            NotAMember: This agent or the peer is not a member.
            AccessDenied: This agent is neither an admin nor the creator.
            ValueError: The peer is the creator, or this agent itself.
            TooLarge: This agent has made too many changes of membership.
        """
        await self._change_role(kinds.REVOKE, named_aid(peer, "peer"))

    async def grant_admin(self, peer: AID | str) -> None:
        """Let a member invite and remove others.

        Args:
            peer: The member to make an admin.

        Raises:
            NotAMember: This agent or the peer is not a member.
            AccessDenied: This agent is not the creator.
            ValueError: The peer is the creator.
            TooLarge: This agent has made too many changes of membership, or the room is full.
        """
        await self._change_role(kinds.GRANT_ADMIN, named_aid(peer, "peer"))

    async def revoke_admin(self, peer: AID | str) -> None:
        """Make an admin an ordinary member.

        Args:
            peer: The admin.

        Raises:
            NotAMember: This agent or the peer is not a member.
            AccessDenied: This agent is not the creator.
            ValueError: The peer is the creator.
            TooLarge: This agent has made too many changes of membership, or the room is full.
        """
        await self._change_role(kinds.REVOKE_ADMIN, named_aid(peer, "peer"))

    async def sync(self) -> None:
        """Exchange entries now, and return once a member has all of ours and we have all of its.

        For members that are away, it takes what they have left with holders, and leaves ours there. If all
        are away, it returns once that is done. It is never needed for entries to travel.

        Raises:
            PeerUnreachable: There are other members, none could be synced with, and for none could all that
                it lacks be left with holders.
            NotAMember: This agent has been removed.
            TooLarge: The room is too full for what a member has sent.
        """
        open_room = await self._room_manager.get(self._link.room)
        replica = open_room.replica
        forwarder = open_room.forwarder
        is_exchanged = False
        outcomes: SyncOutcomes = {}

        def others() -> list[bytes]:
            """The other members, less any that has synced before and now refuses: its replica is gone."""
            refusers = (bytes(aid) for aid, error in outcomes.items() if isinstance(error, SyncRefused))
            gone = {aid for aid in refusers if open_room.replicator.peer_count(aid) is not None}
            return [aid for aid in replica.history.membership.readers() if aid not in (replica.me, *gone)]

        async def exchange_through_holders() -> bool:
            nonlocal is_exchanged
            has_asked = await open_room.collector.fetch()
            await open_room.collector.flushed()
            await forwarder.flushed()
            replica.agent_store.check_open()
            is_exchanged = has_asked and forwarder.is_any_served(others())
            return is_exchanged or replica.role is Role.REVOKED

        peers = open_room.replicator.candidates()
        outcomes = await open_room.replicator.sync_now(peers, alternative=exchange_through_holders)
        is_synced = None in outcomes.values()
        is_exchanged = is_exchanged and forwarder.is_any_served(others())
        if peers and not is_exchanged and (not is_synced or forwarder.knows_of_absent()):
            await exchange_through_holders()
        if replica.role is Role.REVOKED:
            replica.check_member()
        if outcomes and not (is_synced or is_exchanged):
            raise unreachable(self._link, outcomes)
        await open_room.maintenance.look_up_keys()

    async def status(self) -> RoomStatus:
        """Return this replica's counts, and what it is hiding or waiting for."""
        counts = await self._counts()
        open_room = await self._room_manager.get(self._link.room)
        replica = open_room.replica
        history = replica.history
        held = {AID(aid): open_room.replicator.peer_count(aid) for aid in history.membership.readers()}
        held[AID(replica.me)] = len(history.graph)
        return RoomStatus(
            role=replica.role,
            entries=len(history.graph),
            last_seq=counts.last_seq,
            cursor=counts.cursor,
            unread=counts.unread,
            hidden=_count_hidden(replica),
            keys_wanted=[AID(author) for author in history.unverified],
            entries_at={aid: count for aid, count in held.items() if count is not None},
            absent={AID(aid): state for aid, state in open_room.forwarder.waiting().items()},
        )

    async def leave(self) -> None:
        """Tell the others, and delete our replica once one of them has heard. The creator stays listed."""
        open_room = await self._room_manager.get(self._link.room)
        with anyio.move_on_after(LEAVE_TIMEOUT_S):
            await open_room.forwarder.leave_files()  # which nobody can fetch from us afterwards
        open_room = await self._room_manager.get(self._link.room)
        replica = open_room.replica
        if replica.role not in WRITERS:
            await self._room_manager.drop(open_room).wait()
            return
        if replica.role is not Role.CREATOR:
            replica.write(EntryContent.draft(kinds.REVOKE, target_body(AID(replica.me))))
        await self._room_manager.leave(open_room).wait()
        with anyio.move_on_after(LEAVE_TIMEOUT_S):
            await open_room.forwarder.flushed()
            while not (replica.is_closed or open_room.forwarder.has_left_all()):
                await replica.committed.wait()

    def _follow(self, after: int | None, wanted: EntryFilter) -> AsyncIterator[Entry]:
        return Follower(self._room_manager, self._link.room, after, wanted)

    async def _replica(self) -> Replica:
        """Look the replica up, since it is replaced after a failed commit."""
        replica = (await self._room_manager.get(self._link.room)).replica
        self._history = replica.history
        return replica

    async def _counts(self) -> ReadCounts:
        replica = await self._replica()
        return await replica.agent_store.run(
            lambda tx: entries_sql.counts(tx.db, replica.number), on_loop=True
        )

    async def _write(self, draft: EntryContent, also: ExtraWork | None = None) -> Entry:
        def record(tx: Transaction) -> None:
            call.record(tx.db, entry.id.hex())
            if also:
                also(tx)

        await anyio.lowlevel.checkpoint_if_cancelled()
        call = current_call.get()
        entry, job = (await self._replica()).write(draft, record)
        seq = await job.wait()
        stored = StoredEntry(entry.id, entry.content, seq, is_shown=True, is_retracted=False)
        return stored.present(self._link.room)

    async def _change_role(self, kind: str, peer: AID, also: ExtraWork | None = None) -> None:
        replica = await self._replica()
        if await current_call.get().earlier_result(replica.agent_store):
            return
        replica.check_member()
        role = replica.history.membership.role(bytes(peer))
        rule = RULES[kind]
        if replica.role not in rule.authors:
            who = "an admin or the creator" if Role.ADMIN in rule.authors else "the creator"
            raise AccessDenied(f"Only {who} of {self.link} may do that.", self._link.creator)
        if role is Role.CREATOR or bytes(peer) == replica.me:
            raise ValueError(
                f"{peer} is the room's creator or this agent itself, so its role cannot be changed."
            )
        members = READERS if kind == kinds.REVOKE else WRITERS  # one that is only proposed can be removed
        if kind != kinds.INVITE and role not in members:
            raise NotAMember(f"{peer} is not a member of {self.link}.")
        if role is not rule.outcome:
            replica.history.check_allowance(kind, replica.me, bytes(peer))
            await self._write(EntryContent.draft(kind, target_body(peer)), also)


class Follower(PagedIterator[Entry]):
    """The iterator that `Room.follow` returns."""

    def __init__(
        self, room_manager: RoomManager, room: bytes, after: int | None, wanted: EntryFilter
    ) -> None:
        super().__init__()
        self._room_manager = room_manager
        self._room = room
        self._after = after
        self._wanted = wanted

    async def _read_or_wait(self) -> None:
        open_room = await self._room_manager.find(self._room)
        if open_room is None or open_room.left_at is not None:
            raise StopAsyncIteration
        replica = open_room.replica
        if self._after is None or self._after < replica.last_seq:
            await self._read_page(replica)
        elif (
            replica.role is Role.REVOKED
            and replica.is_settled
            and not open_room.replicator.machine.is_leaving
        ):
            raise NotAMember(f"{AID(replica.me)} has been removed from {replica.link}.")
        else:
            await replica.committed.wait()

    async def _read_page(self, replica: Replica) -> None:
        after = self._after
        last_seq = replica.last_seq

        def read(tx: Transaction) -> tuple[list[StoredEntry], int]:
            start = entries_sql.counts(tx.db, replica.number).cursor if after is None else after
            until = max(start, min(start + FOLLOW_PAGE, last_seq))
            return entries_sql.page(tx.db, replica.number, start, until, None, self._wanted), until

        page, until = await replica.agent_store.run(read, on_loop=True)
        if after == self._after:  # or another task that shares the follower has read them
            self._ready += [stored.present(self._room) for stored in page]
            self._after = until


def _count_hidden(replica: Replica) -> dict[str, int]:
    history = replica.history
    hidden: Counter[str] = Counter()
    for author, ids in history.unverified.items():
        reason = "bad_signature" if replica.authors.of(author) else "no_key"
        hidden[reason] += len([id for id in ids if history.states.get(id) is EntryState.UNVERIFIED])
    states = Counter(history.states.values())
    hidden["not_allowed"] = states[EntryState.NOT_ALLOWED]
    hidden["gap"] = states[EntryState.ORPHANED]
    hidden["waiting"] = len(history.graph.waiting)
    return {reason: count for reason, count in hidden.items() if count}


def unreachable(link: RoomLink, outcomes: SyncOutcomes) -> PeerUnreachable:
    """Make the error for a sync that failed with every peer, with the first one's reason."""
    peer, error = next(iter(outcomes.items()))
    reason = str(error)
    if isinstance(error, SyncRefused):
        reason = f"{peer} has not joined it, or does not count us in it."
    return PeerUnreachable(
        f"No member of {link} could be synced with, of {len(outcomes)} tried. {reason}", peer
    )
