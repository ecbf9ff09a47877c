"""One agent's replica of one room: verifying what enters it, and keeping memory and disk in step.

Memory changes first, and the job that commits the change is submitted in the same turn. Whatever is sent or
read comes from a later job, so it is on disk. If a commit fails, the replica is closed and loaded afresh.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Self

import anyio.lowlevel
from attrs import frozen

from a2al._base.concurrency import Notifier
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._db.database import Job
from a2al._db.opening import Losses
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.rooms import entries_sql, rooms_sql
from a2al._runtime.rooms.entries_sql import Copy
from a2al._runtime.rooms.erasing import Erasure, erase
from a2al.core.errors import Malformed, TooLarge
from a2al.core.events import MemberChanged, RoomAppended, RoomMentioned, RoomUnread
from a2al.core.identity.aid import AID
from a2al.core.rooms import history as limits
from a2al.core.rooms.authors import AuthorKey, Authors, Pair, read_pairs
from a2al.core.rooms.entries import KEYS, REVOKE, EntryHeader, SignedEntry
from a2al.core.rooms.history import History, Moves, State
from a2al.core.rooms.membership import Role
from a2al.core.rooms.sessions import CORRECTIONS_MAX
from a2al.core.rooms.tombstones import Tombstone, is_tombstone, outline_of

SLICE = 32  # entries verified in one turn of the loop
REJUDGED_PER_S = 20_000  # entries, which is about a fifth of what a core can do
BRIEF_MAX = 64  # entries in a job that runs on the loop

Checked = tuple[SignedEntry | Tombstone, bool]  # with whether its author is known to have signed it

logger = logging.getLogger("a2al.rooms")


@frozen
class Loaded:
    row: rooms_sql.Row
    history: History
    authors: Authors
    size_bytes: int
    last_seq: int
    positions: dict[bytes, int]

    @classmethod
    def read(cls, change: Transaction, row: rooms_sql.Row) -> Self:
        db = change.db
        history = History(row.link.room, bytes(row.link.creator), row.genesis, change.agent)
        stored, keys = list(entries_sql.outlines(db, row.number)), rooms_sql.keys(db, row.number)
        history.add([one[0] for one in stored], {one[0].id for one in stored if not one[2]})
        if any(state is not State.WAITING and one.id in history.graph.waiting for one, state, *_ in stored):
            history.forsake()
        history.states = {one.id: state for one, state, *_ in stored if state is not State.WAITING}
        history.corrections = rooms_sql.corrections(db, row.number)
        authors = Authors(keys, [key for key in keys if keys[key]])
        size_bytes, last_seq = sum(one[3] for one in stored), entries_sql.counts(db, row.number).last_seq
        return cls(row, history, authors, size_bytes, last_seq, rooms_sql.positions(db, row.number))


class Replica:
    """`on_growth` is called as memory changes, and `committed` is notified once the disk has.

    An entry is erased in the commit that shows its retraction. If it had a file, `on_withdrawal` is called.
    """

    def __init__(
        self,
        loaded: Loaded,
        agent_store: AgentStore,
        on_failure: Callable[[], None],
        on_withdrawal: Callable[[], None],
    ) -> None:
        self.link, self.number = loaded.row.link, loaded.row.number
        self.history, self.authors = loaded.history, loaded.authors
        self.agent_store = agent_store
        self.me = bytes(agent_store.agent_context.aid)
        self.on_growth: list[Callable[[], None]] = []
        self.committed = Notifier()
        self.is_closed = False
        self.last_seq = loaded.last_seq  # on disk
        self.written = 0  # how many entries were placed when we last wrote one
        self._version, self._size_bytes = loaded.row.version, loaded.size_bytes
        self._standing = self.history.standing
        self._latest: Job[Any] | None = None
        self._rests_until = -math.inf
        self._on_failure = on_failure
        self._on_withdrawal = on_withdrawal
        agent_store.on_loss.append(self._handle_loss)
        moves = self.history.review()
        unerased = [entry for entry, _ in self.history.due_for_erasure()]  # as earlier releases left them
        if agent_store.is_open and (moves or unerased):
            self._commit(moves, unerased=unerased)

    @property
    def role(self) -> Role:
        return self.history.standing.role(self.me)

    @property
    def is_settled(self) -> bool:
        return self._latest is None or self._latest.done.is_set()

    @property
    def is_half_full(self) -> bool:
        extent = self.history.graph.extent_with(())
        return 2 * self._size_bytes > limits.BYTES_MAX or 2 * extent > limits.ENTRIES_MAX

    def close(self) -> None:
        if not self.is_closed:
            self.agent_store.on_loss.remove(self._handle_loss)
        self.is_closed = True
        self.committed.notify()
        for listener in list(self.on_growth):
            listener()

    def add_own(self, entry: SignedEntry, key: AuthorKey, also: Callable[[Transaction], object]) -> Job[int]:
        """The job gives the last `seq`. `also` joins its transaction."""
        is_new = self.authors.add(key, is_listed=True)
        carried = [self.authors.prove(pair) for pair in _carried(entry)]
        self.authors.logged.update(carried)
        job = self._add(
            [(entry, True)], [*[key] * is_new, *carried], also, is_exempt=entry.content.kind == REVOKE
        )
        self.written = len(self.history.graph.placed)
        return job

    async def take(
        self, wires: Sequence[bytes], overflow: TooLarge | None = None, *, more_follow: bool = False
    ) -> list[bytes]:
        """Verify and commit what a peer has sent, and return the ids. One that is malformed is dropped.

        So is a tombstone, unless its retraction is verified and by one that has been a member.
        If they do not fit, or follow an `overflow`, only removals are kept, and `TooLarge` is raised.
        If `more_follow`, it waits only for earlier commits, so that the next are verified during this one.
        """
        tried: list[tuple[SignedEntry | Tombstone, bool, int]] = []  # each with how many keys its author had
        ids, history, authors, earlier = [], self.history, self.authors, self._latest
        prove = cache(authors.prove)
        for index, wire in enumerate(wires):
            if index % SLICE == SLICE - 1 or is_tombstone(wire):  # a wallet's proof takes milliseconds
                await anyio.lowlevel.checkpoint()
            try:
                entry = Tombstone.decode(wire, prove) if is_tombstone(wire) else SignedEntry.decode(wire)
            except Malformed as error:
                logger.debug("An entry of %s is dropped: %s", self.link, error)
                continue
            ids.append(entry.id)
            is_held = entry.id in history.graph and not history.is_hearsay(entry.id)
            if is_held and history.is_verified(history.graph[entry.id]):
                continue
            if not is_held and entry.content.kind == KEYS:
                await self.learn_pairs(_carried(entry), logged=True)
            tried.append((entry, self._verifies(entry), len(authors.of(entry.content.author))))
        await self._pace(tried)
        # A key may have come since an entry was checked, and would not be tried on it later.
        checked = [
            (entry, is_good or (len(authors.of(entry.content.author)) > keys and self._verifies(entry)))
            for entry, is_good, keys in tried
        ]
        if not overflow:
            try:
                self._add_received(checked)
                if job := earlier if more_follow else self._latest:
                    await job.wait()
                return ids
            except TooLarge as error:
                overflow = error
        await self._take_removals(
            [one for one, is_good in checked if is_good and isinstance(one, SignedEntry)]
        )
        if any(id not in history.graph for id in ids):
            raise overflow.with_traceback(None)
        return ids

    async def learn_pairs(self, pairs: Iterable[Pair], *, logged: bool = False) -> None:
        keys = []
        for pair in pairs:
            with suppress(Malformed):
                keys.append(self.authors.prove(pair))
            await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
        await self.learn(keys, logged=logged)

    async def learn(self, keys: Sequence[AuthorKey], *, logged: bool = False) -> None:
        """Keep keys, and try them on the entries that are unverified."""
        roles = self.history.standing.roles
        new = [key for key in keys if self.authors.add(key, is_listed=key.author in roles)]
        now_logged = [
            key for key in keys if logged and key not in self.authors.logged and self.authors.has(key)
        ]
        self.authors.logged.update(now_logged)
        if new or now_logged:
            self._commit([], keys=[*new, *now_logged])
        await self.verify_again({key.author for key in new})

    async def verify_again(self, authors: Iterable[bytes]) -> None:
        ids = [id for author in authors for id in self.history.unverified.get(author, ())]
        while ids:
            wires = await self.wires(ids[:4096], 2**20)
            await self.take(wires)
            del ids[: len(wires)]

    def forsake(self) -> None:
        self._commit(self.history.forsake())

    async def wires(self, ids: Sequence[bytes], bytes_max: int) -> list[bytes]:
        numbers = [self.history.graph[id].number for id in ids]
        found = await self.agent_store.run(
            lambda change: entries_sql.wires(change.db, self.number, numbers, bytes_max),
            on_loop=len(ids) <= BRIEF_MAX,
        )
        self.check_open()
        return found

    async def settled(self) -> None:
        """Wait until all that is in memory is on disk."""
        if self._latest:
            await self._latest.wait()

    def check_open(self) -> None:
        self.agent_store.check_open()
        if self.is_closed:
            raise NodeClosed(f"This replica of {self.link} has closed.")

    def _handle_loss(self, lost: Losses) -> None:
        """A damaged entry is now unverified on disk. Once it is in memory too, members are asked for it."""
        if any(entries_sql.room_of(key) == self.number for key in lost.get("entries", ())):
            self._on_failure()

    async def _take_removals(self, verified: Sequence[SignedEntry]) -> None:
        history = self.history
        new = (
            EntryHeader.of(entry, 0, self.link.room) for entry in verified if entry.id not in history.graph
        )
        ids = history.removals_among(new)
        ids_held = {one.id for one in verified if one.id in history.graph and not history.is_hearsay(one.id)}
        if kept := [(entry, True) for entry in verified if entry.id in ids or entry.id in ids_held]:
            self._add(kept, is_exempt=True)
        if any(id in history.graph.waiting for id in ids):
            self.forsake()  # there is no room for their parents
        await self.settled()

    def _verifies(self, entry: SignedEntry | Tombstone) -> bool:
        return self.authors.verifies(entry.retraction if isinstance(entry, Tombstone) else entry)

    async def _pace(self, tried: Sequence[tuple[SignedEntry | Tombstone, bool, int]]) -> None:
        """One small entry can have the whole room judged again, so such entries take turns."""
        history, room = self.history, self.link.room
        while any(
            history.is_upset_by(outline_of(entry, 0, room), is_verified=is_good)
            for entry, is_good, _ in tried
            if entry.id in history.graph or entry.id in history.graph.forsaken
        ):
            if (now := anyio.current_time()) >= self._rests_until:
                self._rests_until = now + len(self.history.graph) / REJUDGED_PER_S
                return
            await anyio.sleep(max(self._rests_until - now, 0.001))

    def _add_received(self, checked: Sequence[Checked]) -> None:
        """The invitation of a tombstone's author may be among the others, or behind another tombstone."""
        ready, tombstones = list[Checked](), list[Tombstone]()
        for entry, is_good in checked:
            if isinstance(entry, SignedEntry):
                ready.append((entry, is_good))
            elif is_good and entry.id != self.link.room:
                tombstones.append(entry)
        while True:
            ready += [(one, True) for one in tombstones if self.history.was_invited(one.content.author)]
            tombstones = [one for one in tombstones if not self.history.was_invited(one.content.author)]
            if not ready:
                return
            self._add(ready)
            ready = []

    def _add(
        self,
        checked: Sequence[Checked],
        keys: Sequence[AuthorKey] = (),
        also: Callable[[Transaction], object] | None = None,
        *,
        is_exempt: bool = False,
    ) -> Job[int]:
        history, graph = self.history, self.history.graph
        added: dict[bytes, Copy] = {}
        better: dict[bytes, Copy] = {}  # than what is held under their ids
        for entry, is_good in sorted(checked, key=lambda one: (isinstance(one[0], Tombstone), not one[1])):
            if entry.id in added or entry.id in better:
                continue
            number = graph[entry.id].number if entry.id in graph else len(graph) + len(added)
            copy = Copy(outline_of(entry, number, self.link.room), entry, entry.encode(), is_good)
            if entry.id not in graph:
                added[entry.id] = copy
            elif history.is_improved_by(copy.outline, is_verified=is_good):
                better[entry.id] = copy
        # What replaces hearsay may be far larger than it, and name other parents.
        counted = [*added.values(), *(copy for id, copy in better.items() if history.is_hearsay(id))]
        size_bytes = sum(len(copy.wire) for copy in counted)
        self.check_open()
        for size, limit in (
            (self._size_bytes + size_bytes, limits.BYTES_MAX),
            (graph.extent_with(copy.outline for copy in counted), limits.ENTRIES_MAX),
        ):
            if size > limit and counted and not is_exempt:
                fact = f"{self.link} is full: a room holds {limits.ENTRIES_MAX:,} entries or 1 GiB."
                raise TooLarge(f"{fact} Make another.", size, limit)
        self._size_bytes += size_bytes
        corrected = [id for id, copy in better.items() if history.is_corrected_by(copy.outline)]
        unverified = {id for id, copy in (added | better).items() if not copy.is_verified}
        moves = history.replace([copy.outline for copy in better.values()], unverified)
        moves += history.add([copy.outline for copy in added.values()], unverified)
        return self._commit(moves, added, list(better.values()), keys, also, corrected=corrected)

    def _commit(
        self,
        moves: Moves,
        added: dict[bytes, Copy] | None = None,
        better: Sequence[Copy] = (),
        keys: Sequence[AuthorKey] = (),
        also: Callable[[Transaction], object] | None = None,
        *,
        corrected: Collection[bytes] = (),
        unerased: Sequence[EntryHeader] = (),
    ) -> Job[int]:
        def work(change: Transaction) -> int:
            if not rooms_sql.advance(change.db, self.number, version, genesis):
                raise StorageFailed(
                    f"An earlier change to {self.link} was not saved, so neither is this one."
                )
            rooms_sql.add_keys(change.db, self.number, key_rows)
            entries_sql.rewrite(change.db, self.number, better)
            if corrected:
                rooms_sql.save_corrections(change.db, self.number, latest_corrections)
            news, before, after = entries_sql.apply(
                change.db, self.number, self.me, added or {}, moves, corrected
            )
            erasures[:] = erase(change, self.number, self.link.room, due, signer)
            change.events += [MemberChanged(0, AID(aid), room, role) for aid, role in roles]
            for outline, mentions_me in news:
                if outline.author == self.me:
                    change.events.append(RoomAppended(0, change.aid, room, outline.id.hex()))
                elif mentions_me:
                    change.events.append(RoomMentioned(0, AID(outline.author), room, outline.id.hex()))
            if after.unread and not before.unread:
                author = next((one.author for one, _ in news if one.author != self.me), self.history.creator)
                change.events.append(RoomUnread(0, AID(author), room, after.unread))
            if also:
                also(change)
            return after.last_seq

        def announce(job: Job[int]) -> None:
            if job.error and not self.is_closed and self.agent_store.is_open:
                logger.error("A change to %s was not saved. %s", self.link, job.error)
                self._on_failure()
            self.last_seq = self.last_seq if job.error else job.result
            if erasures and not job.error:
                self._handle_erased(erasures)
            self.committed.notify()

        self.check_open()
        self._version = version = self._version + 1
        room, genesis = self.link.room.hex(), self.history.genesis
        moves = list({outline.id: (outline, state) for outline, state in moves}.values())
        changed = [outline for outline, _ in moves] + [
            copy.outline for copy in [*better, *(added or {}).values()]
        ]
        due, erasures = self.history.due_for_erasure([*changed, *unerased]), list[Erasure]()
        latest_corrections = self.history.corrections[-CORRECTIONS_MAX:]
        signer = self.agent_store.agent_context.signer
        key_rows = [(key, key in self.authors.logged) for key in keys]
        before, self._standing = self._standing, self.history.standing
        roles = self._standing.differences(before)
        self._latest = job = self.agent_store.submit(
            work, announce, on_loop=len(moves) + len(added or ()) + len(better) <= BRIEF_MAX and not due
        )
        for listener in list(self.on_growth):
            listener()
        return job

    def _handle_erased(self, erasures: Sequence[Erasure]) -> None:
        """Here memory follows the disk, which alone shows whether a retraction fits its entry."""
        if not self.agent_store.is_open:
            return
        self._size_bytes += sum(one.growth_bytes for one in erasures)
        if not self.is_closed and (moves := self.history.replace([one.outline for one in erasures])):
            self._commit(moves)
        if any(one.had_file for one in erasures):
            self._on_withdrawal()


def _carried(entry: SignedEntry | Tombstone) -> list[Pair]:
    """A pair proves itself, so it counts whoever wrote the entry."""
    with suppress(Malformed):
        return read_pairs(entry.content.body) if entry.content.kind == KEYS else []
    return []
