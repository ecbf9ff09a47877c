"""One agent's replica of one room, with its memory and its disk kept in step.

Memory changes first, and the job that commits the change is submitted before the next `await`. Whatever is
sent or read comes from a later job, so it is on disk. If a commit fails, the replica is closed and loaded
again. The rules for what may enter a replica are in `a2al.core.rooms.replica`.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import anyio.lowlevel
from attrs import frozen

from a2al._base.concurrency import Notifier
from a2al._base.errors import NodeClosed, NotAMember, StorageFailed
from a2al._db.database import StoreJob
from a2al._db.opening import LostRows
from a2al._db.vacuum import erase_traces
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.objects import objects_sql
from a2al._runtime.rooms import entries_sql, entry_files, kept_sql, marks_sql, rooms_sql
from a2al._runtime.rooms.entries_sql import Applied
from a2al._runtime.rooms.marks_sql import SavedLetter
from a2al._runtime.rooms.rooms_sql import RoomRow
from a2al.core.errors import Malformed, TooLarge
from a2al.core.events import MemberChanged, RoomAppended, RoomMentioned, RoomUnread
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant
from a2al.core.rooms.entries import (
    AuthorKey,
    EntryContent,
    EntryHeader,
    KeyAndProof,
    SignedEntry,
    is_tombstone,
)
from a2al.core.rooms.history import History
from a2al.core.rooms.marks import Mark
from a2al.core.rooms.membership import WRITERS, Role
from a2al.core.rooms.replica import (
    Authors,
    Erasure,
    IncomingEntries,
    ReplicaState,
    ReplicaUpdate,
    make_erasure,
)
from a2al.core.rooms.sessions import CORRECTIONS_MAX

VERIFIED_AT_ONCE = 32  # entries, after which other tasks may run
REJUDGED_PER_S = 20_000  # entries, which is about a fifth of what a core can do
ON_LOOP_MAX = 64  # entries in a job that runs on the event loop, and not on the store's thread
REVERIFIED_ENTRIES = 4096  # read from disk at once, to try a new key on
REVERIFIED_BYTES = 2**20

_WHY_NOT_A_MEMBER = {
    Role.NONE: "no verified invitation for it is in the room. See `status` for entries that are hidden",
    Role.REVOKED: "it has been removed. An admin must invite it again",
    Role.PENDING: "it has only been proposed, and may read. An admin must invite it",
}

ExtraWork = Callable[[Transaction], object]  # done in the same transaction as an entry is stored
WithdrawLetters = Callable[[Transaction, Iterable[str]], None]  # from the outbox, by their ids

logger = logging.getLogger("a2al.rooms")


@frozen
class LoadedRoom:
    """All that is read from the database to open a room.

    `peer_counts` are how many entries each peer had. `letters` are ours to absent members, and
    `has_kept_letters` is whether any of theirs wait to be taken.
    """

    row: RoomRow
    state: ReplicaState
    last_seq: int
    peer_counts: dict[bytes, int]
    marks: dict[bytes, Mark]
    letters: list[SavedLetter]
    has_kept_letters: bool

    @classmethod
    def read(cls, tx: Transaction, row: RoomRow) -> Self:
        stored = entries_sql.headers(tx.db, row.number)
        keys = rooms_sql.keys(tx.db, row.number)
        history = History(row.link.room, bytes(row.link.creator), row.genesis, tx.agent)
        corrections = rooms_sql.corrections(tx.db, row.number)
        history.restore(stored.headers, stored.unverified, stored.states, corrections)
        authors = Authors(keys, logged=[key for key, is_logged in keys.items() if is_logged])
        state = ReplicaState(row.link, tx.agent, history, authors, stored.size_bytes)
        last_seq = entries_sql.counts(tx.db, row.number).last_seq
        return cls(
            row,
            state,
            last_seq,
            rooms_sql.peer_counts(tx.db, row.number),
            marks_sql.marks(tx.db, row.number),
            marks_sql.letters(tx.db, tx.agent, row.number),
            bool(kept_sql.listed(tx.db, tx.agent, row.link.room)),
        )


class Replica:
    """A `ReplicaState` whose every update is committed to the agent's store.

    Each of `on_change` is called as memory changes, and `committed` is notified once the disk has.
    `on_failure` is called when the two may differ, and must have the room loaded again.

    An entry is erased in the commit that shows its retraction. If it had a file, `on_file_erased` is called.
    That commit withdraws the letters that carry it, as a removal's commit does those to the member.
    """

    def __init__(
        self,
        loaded: LoadedRoom,
        agent_store: AgentStore,
        on_failure: Callable[[], None],
        on_file_erased: Callable[[], None],
        withdraw: WithdrawLetters,
    ) -> None:
        self.state = loaded.state
        self.link = loaded.state.link
        self.me = loaded.state.me
        self.history = loaded.state.history
        self.authors = loaded.state.authors
        self.number = loaded.row.number
        self.agent_store = agent_store
        self.on_change: list[Callable[[], None]] = []
        self.committed = Notifier()
        self.is_closed = False
        self.last_seq = loaded.last_seq  # on disk
        self.placed_at_last_write = 0  # how many entries were placed when we last wrote one
        self._version = loaded.row.version
        self._committed_membership = self.history.membership
        self._last_commit: StoreJob[Any] | None = None
        self._next_rejudging_at = -math.inf
        self._on_failure = on_failure
        self._on_file_erased = on_file_erased
        self._withdraw = withdraw
        agent_store.on_loss.append(self._handle_loss)
        moves = self.history.review()
        unerased = [entry for entry, _ in self.history.due_for_erasure()]  # as release 0.1.0 left them
        if agent_store.is_open and (moves or unerased):
            self._commit(ReplicaUpdate(moves), unerased=unerased)

    @property
    def role(self) -> Role:
        return self.state.role

    @property
    def is_settled(self) -> bool:
        """Whether all that is in memory is on disk."""
        return self._last_commit is None or self._last_commit.has_ended

    async def settled(self) -> None:
        """Wait until all that is in memory is on disk."""
        if self._last_commit:
            await self._last_commit.wait()

    def now(self) -> Instant:
        return self.agent_store.environment.now()

    def close(self) -> None:
        if not self.is_closed:
            self.agent_store.on_loss.remove(self._handle_loss)
        self.is_closed = True
        self.committed.notify()
        self._notify_change()

    def check_open(self) -> None:
        self.agent_store.check_open()
        if self.is_closed:
            raise NodeClosed(f"This replica of {self.link} has closed.")

    def check_member(self) -> None:
        if self.role not in WRITERS:
            raise NotAMember(
                f"{AID(self.me)} is not a member of {self.link}: {_WHY_NOT_A_MEMBER[self.role]}."
            )

    def write(self, draft: EntryContent, also: ExtraWork | None = None) -> tuple[SignedEntry, StoreJob[int]]:
        """Sign an entry of ours into the replica. The job commits it, and gives its `seq`."""
        self.check_member()
        self.agent_store.agent_context.check_can_queue()
        self.check_open()
        if update := self.state.log_own_key(self._signer, self.now().wall, draft.kind):
            self._commit_own(update)
        entry, update = self.state.write(draft, self._signer, self.now().wall)
        return entry, self._commit_own(update, also)

    def write_genesis(self, genesis: SignedEntry, signer: Signer, also: ExtraWork | None = None) -> None:
        """Begin a new room with its first entry, and with the key that has signed that."""
        self.check_open()
        self._commit_own(self.state.add_own(genesis, signer), also)
        # The agent's key may have been rotated since the genesis was signed.
        self.log_keys([] if signer == self._signer else [AuthorKey.of(signer)])

    def log_keys(self, keys: Sequence[AuthorKey]) -> None:
        self.check_open()
        self._commit_own(self.state.log_keys(keys, self._signer, self.now().wall))

    async def take(
        self, wires: Sequence[bytes], overflow: TooLarge | None = None, *, more_follow: bool = False
    ) -> list[bytes]:
        """Verify and commit what a peer has sent, and return the ids. An entry that is malformed is dropped.

        If they do not fit, or follow an `overflow`, only removals are kept, and `TooLarge` is raised.
        If `more_follow`, it waits only for earlier commits, so that the next are verified during this one.
        """
        incoming = IncomingEntries(self.state, overflow)
        earlier_commit = self._last_commit
        for count, wire in enumerate(wires, start=1):
            if count % VERIFIED_AT_ONCE == 0 or is_tombstone(wire):  # a wallet's proof takes milliseconds
                await anyio.lowlevel.checkpoint()
            try:
                entry = incoming.decode(wire)
            except Malformed as error:
                logger.debug("An entry of %s is dropped: %s", self.link, error)
                continue
            if entry:
                if pairs := incoming.keys_in(entry):
                    await self.learn_pairs(pairs, logged=True)
                incoming.verify(entry)
        await self._limit_rejudging(incoming)
        if incoming.has_new:
            self.check_open()
        for update in incoming.add():
            self._commit(update)
        if incoming.overflow or not more_follow:
            await self.settled()
        elif earlier_commit:
            await earlier_commit.wait()
        incoming.check_all_kept()
        return incoming.ids

    async def learn_pairs(self, pairs: Iterable[KeyAndProof], *, logged: bool = False) -> None:
        """Check the proofs of keys, and `learn` those that are good."""
        keys = []
        for pair in pairs:
            with suppress(Malformed):
                keys.append(self.authors.prove(pair))
            await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
        await self.learn(keys, logged=logged)

    async def learn(self, keys: Sequence[AuthorKey], *, logged: bool = False) -> None:
        """Keep keys, and try them on the entries that are unverified."""
        update, authors = self.state.learn(keys, logged=logged)
        if update.keys:
            self._commit(update)
        await self.verify_again(authors)

    async def verify_again(self, authors: Iterable[bytes]) -> None:
        """Read these authors' unverified entries from disk, and take them as if a peer had sent them."""
        ids = self.state.unverified_by(authors)
        while ids:
            wires = await self.wires(ids[:REVERIFIED_ENTRIES], REVERIFIED_BYTES)
            await self.take(wires)
            del ids[: len(wires)]

    def abandon_missing(self) -> None:
        self._commit(self.state.abandon_missing())

    async def wires(self, ids: Sequence[bytes], bytes_max: int) -> list[bytes]:
        """Read the wire forms of the first of these entries, as many as fit."""
        numbers = [self.history.graph[id].number for id in ids]
        found = await self.agent_store.run(
            lambda tx: entries_sql.wires(tx.db, self.number, numbers, bytes_max),
            on_loop=len(ids) <= ON_LOOP_MAX,
        )
        self.check_open()
        return found

    @property
    def _signer(self) -> Signer:
        return self.agent_store.agent_context.signer

    async def _limit_rejudging(self, incoming: IncomingEntries) -> None:
        """Wait if need be. One small entry can have the whole room judged again, so those are spaced out."""
        while incoming.needs_rejudging():
            now = anyio.current_time()
            if now >= self._next_rejudging_at:
                self._next_rejudging_at = now + len(self.history.graph) / REJUDGED_PER_S
                return
            await anyio.sleep(max(self._next_rejudging_at - now, 0.001))

    def _commit_own(self, update: ReplicaUpdate, also: ExtraWork | None = None) -> StoreJob[int]:
        job = self._commit(update, also)
        self.placed_at_last_write = len(self.history.graph.placed)
        return job

    def _commit(
        self, update: ReplicaUpdate, also: ExtraWork | None = None, *, unerased: Sequence[EntryHeader] = ()
    ) -> StoreJob[int]:
        """Submit the job that stores an update. It gives the last `seq`."""
        self.check_open()
        # The job may run on another thread while memory changes again, so all that it needs is copied here.
        self._version += 1
        version = self._version
        genesis = self.history.genesis
        signer = self._signer
        moves = update.final_moves()
        due = self.history.due_for_erasure([*update.changed(), *unerased])
        corrections = self.history.corrections[-CORRECTIONS_MAX:]
        key_rows = [(key, key in self.authors.logged) for key in update.keys]
        new_roles = self.history.membership.differences(self._committed_membership)
        membership = self._committed_membership = self.history.membership
        # A removal of our own follows all that we have sent. Another member's may not.
        shut_out = [
            aid
            for aid, role in new_roles
            if role is Role.NONE or (role is Role.REVOKED and membership.last_remover(aid) != self.me)
        ]
        erasures: list[Erasure] = []

        def work(tx: Transaction) -> int:
            if not rooms_sql.advance(tx.db, self.number, version, genesis):
                raise StorageFailed(
                    f"An earlier change to {self.link} was not saved, so neither is this one."
                )
            rooms_sql.add_keys(tx.db, self.number, key_rows)
            entries_sql.rewrite(tx.db, self.number, update.replaced)
            if update.corrected:
                rooms_sql.save_corrections(tx.db, self.number, corrections)
            applied = entries_sql.apply(tx.db, self.number, self.me, update.added, moves, update.corrected)
            erasures[:] = self._erase(tx, due, signer)
            for aid in shut_out:
                self._withdraw(tx, marks_sql.letters_to(tx.db, self.number, aid))
            for aid, role in new_roles:
                if role is Role.REVOKED:  # the right to a file ends, though earlier entries still arrive
                    self._withdraw(tx, entry_files.carriers_to(tx, self.number, aid))
            self._add_events(tx, new_roles, applied)
            if also:
                also(tx)
            return applied.after.last_seq

        def finish(job: StoreJob[int]) -> None:
            if not job.error:
                self.last_seq = job.result
                if erasures:
                    self._handle_erased(erasures)
            elif not self.is_closed and self.agent_store.is_open:
                logger.error("A change to %s was not saved. %s", self.link, job.error)
                self._on_failure()
            self.committed.notify()

        is_small = len(moves) + len(update.added) + len(update.replaced) <= ON_LOOP_MAX
        job = self._last_commit = self.agent_store.submit(work, finish, on_loop=is_small and not due)
        self._notify_change()
        return job

    def _add_events(self, tx: Transaction, new_roles: list[tuple[bytes, Role]], applied: Applied) -> None:
        room = self.link.room.hex()
        tx.events += [MemberChanged(0, AID(aid), room, role) for aid, role in new_roles]
        for header, mentions_me in applied.first_shown:
            if header.author == self.me:
                tx.events.append(RoomAppended(0, tx.aid, room, header.id.hex()))
            elif mentions_me:
                tx.events.append(RoomMentioned(0, AID(header.author), room, header.id.hex()))
        if applied.after.unread and not applied.before.unread:
            others = (header.author for header, _ in applied.first_shown if header.author != self.me)
            tx.events.append(
                RoomUnread(0, AID(next(others, self.history.creator)), room, applied.after.unread)
            )

    def _erase(
        self, tx: Transaction, due: Iterable[tuple[EntryHeader, EntryHeader]], witness: Signer
    ) -> list[Erasure]:
        """Put tombstones in place of entries, each of which is given with a retraction of it."""
        erasures = []
        for header, retraction in due:
            [wire] = entries_sql.wires(tx.db, self.number, [header.number], 0)
            [retraction_wire] = entries_sql.wires(tx.db, self.number, [retraction.number], 0)
            if is_tombstone(wire) or not retraction_wire:
                continue
            content = entries_sql.content_without_body(tx.db, self.number, header)
            erasure = make_erasure(header, content, len(wire), retraction_wire, witness)
            if erasure is None:
                continue
            entries_sql.rewrite(tx.db, self.number, [erasure.tombstone])
            kept_sql.erase(tx.db, tx.agent, self.link.room, header.id, erasure.tombstone.wire)
            if wire:
                self._withdraw(tx, marks_sql.letters_with(tx.db, tx.agent, self.number, wire))
            erase_traces(tx.db, wire, at_once=content.author == tx.agent)
            if content.ref:
                posters = entries_sql.authors_referring(tx.db, tx.agent, content.ref, self.link.room)
                objects_sql.withdraw(
                    tx.db, tx.agent, content.ref.hex(), self.link.room, content.author, posters
                )
                if not posters or (content.author == tx.agent and tx.agent not in posters):
                    entry_files.withdraw(tx, self.number, content.ref.hex(), self._withdraw)
                    entry_files.erase(tx, self.link.room, content.ref.hex())
            erasures.append(erasure)
        return erasures

    def _handle_erased(self, erasures: Sequence[Erasure]) -> None:
        if not self.agent_store.is_open:
            return
        if not self.is_closed:
            update = self.state.handle_erased(erasures)
            if update.moves:
                self._commit(update)
        if any(erasure.had_file for erasure in erasures):
            self._on_file_erased()

    def _handle_loss(self, lost: LostRows) -> None:
        """A damaged entry is now unverified on disk. Once it is in memory too, members are asked for it."""
        if any(entries_sql.room_of(key) == self.number for key in lost.get("entries", ())):
            self._on_failure()

    def _notify_change(self) -> None:
        for listener in list(self.on_change):
            listener()
