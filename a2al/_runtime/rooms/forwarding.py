"""The driver of an `AbsenceScheduler`, which leaves one room's entries for the members that are away."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import anyio

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._db.database import StoreJob
from a2al._net.rpc import FAILURES
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import transactions
from a2al._runtime.messages.history_sql import SentLetter
from a2al._runtime.messages.transactions import MessageTransaction
from a2al._runtime.rooms import marks_sql, posted_files_sql
from a2al._runtime.rooms.mail import RoomMail, may_take_letters
from a2al._runtime.rooms.queueing import LetterRound, QueuedRound, queue_files, queue_round
from a2al._runtime.rooms.replica import ExtraWork, LoadedRoom, Replica
from a2al._runtime.rooms.replicator import Replicator, ReplicatorListener
from a2al.core.dht.payloads import named_mailboxes, takes_all_letters
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import Delegation
from a2al.core.messages.delivery import WAITING
from a2al.core.messages.letters import LetterSupport
from a2al.core.rooms import absence
from a2al.core.rooms.absence import AbsenceScheduler, LeaveEntries, Obstacle, Probe, TooManyAbsent
from a2al.core.rooms.letters import Coverage, EntriesLetter
from a2al.core.rooms.marks import MarkChanges, Marks, SentEntries
from a2al.core.rooms.membership import READERS

ROUND_ENTRIES_MAX = 8192  # for one member, which is more than fit a round

logger = logging.getLogger("a2al.rooms")


class EntryForwarder(ReplicatorListener):
    """Writes one replica's letters, and keeps its `Marks` on disk. It writes none until `run` has started."""

    def __init__(
        self,
        loaded: LoadedRoom,
        replica: Replica,
        replicator: Replicator,
        mail: RoomMail,
        task_scope: TaskScope,
    ) -> None:
        self._marks = Marks(replica.history, loaded.marks, (letter.sent for letter in loaded.letters))
        self._machine = AbsenceScheduler(replica.history, replica.me, self._marks)
        self._replica = replica
        self._replicator = replicator
        self._mail = mail
        self._task_scope = task_scope
        self._timer = WakeTimer()
        self._changed = Notifier()
        self._is_running = False
        self._keys: dict[bytes, tuple[Delegation, LetterSupport]] = {}  # that streams have shown, to be saved
        self._saved_keys: dict[bytes, tuple[Delegation, LetterSupport]] = {}
        self._looked_up: set[bytes] = set()
        self._with_mailbox: set[bytes] = set()
        self._has_warned_of_quota = False
        self._coverage = Coverage()  # of the last round
        for sent, status, verdict in loaded.letters:
            self._marks.handle_status(sent.member, sent.id, status, verdict, replica.now().wall)
        replica.on_change.append(self._handle_entries)
        replicator.listener = self

    async def run(self) -> None:
        """Drive the machine until cancelled. If that is being done already, return."""
        if self._is_running:
            return
        self._is_running = True
        self._machine.handle_entries(self._replica.now())
        while True:
            self._step()
            await self._timer.wait()

    def waiting(self) -> dict[bytes, str]:
        """Say how far entries have got, for each absent member that lacks some."""
        self._tell_presence()
        return self._machine.waiting(self._replica.now())

    def has_any_member_all(self) -> bool:
        """Whether some other member is known to have every entry."""
        others = (aid for aid in self._replica.history.membership.readers() if aid != self._replica.me)
        return any(self._machine.has_all(member) for member in others)

    def has_left_all(self) -> bool:
        """Whether holders have all that some member lacks, or all that they may take of it."""
        return not {"stored", "full"}.isdisjoint(self.waiting().values())

    def is_any_served(self, members: Iterable[bytes]) -> bool:
        """Whether one of these takes letters and has every entry, or holders have all that it lacks."""
        others = set(members).intersection(self._replica.history.membership.readers())
        waiting = self.waiting()
        return any(
            waiting.get(aid) == "stored" or (self._marks.of(aid).takes_letters and self._machine.has_all(aid))
            for aid in others
        )

    def knows_of_absent(self) -> bool:
        """Whether a member that we have dialled has not answered."""
        presence = self._replicator.machine.presence()
        members = self._replica.history.membership.readers()
        return any(aid in presence and presence[aid].silent_since is not None for aid in members)

    def unsent(self) -> set[str]:
        """Say why absent members lack entries that no holder has, in a run that has had any to send."""
        if not self._is_running or not (self._replica.placed_at_last_write or self._unstored()):
            return set()
        return set(self.waiting().values()) - {"stored"}

    def other_writers(self) -> list[bytes]:
        """List the members that may fetch our files, the latest active first."""
        writers = self._replica.history.membership.writers()
        if self._replica.me not in writers:
            return []
        others = (aid for aid in writers if aid != self._replica.me)
        return sorted(others, key=self._marks.last_active, reverse=True)

    def handle_closing(self) -> None:
        """The node is closing, so it is to rely on no other member to leave our own entries."""
        self._machine.handle_closing()

    @contextmanager
    def hurrying(self) -> Iterator[None]:
        """Within the block, letters are not put off in order to batch them."""
        self._machine.begin_hurry()
        self._timer.wake()
        try:
            yield
        finally:
            self._machine.end_hurry()

    async def flushed(self) -> None:
        """Wait until each absent member's letters are stored, or have been tried by every method."""
        delivery_manager = self._mail.messaging.delivery_manager
        with self.hurrying():
            while self._is_running and not self._replica.is_closed:
                self._step()
                if self._machine.is_busy:
                    await self._changed.wait()
                elif untried := [aid for aid in self._unstored() if delivery_manager.is_urgent(aid)]:
                    await delivery_manager.tried(untried[0])
                else:
                    return

    async def leave_files(self) -> None:
        """Send our recent entries' small files to the members that lack them, or to their holders."""
        replica = self._replica
        writers = self.other_writers()
        needed = await replica.agent_store.run(
            lambda tx: posted_files_sql.needed(tx.db, tx.agent, replica.number, writers)
        )
        if not needed or replica.is_closed:
            return
        waiting = self.waiting()
        members = [
            aid
            for aid in self.other_writers()  # again, since one may have been removed meanwhile
            if aid in needed and waiting.get(aid, "stored") in ("stored", "queued")
        ][: absence.ABSENT_MAX]
        for member in members:
            self._marks.touch(member)
        restarts = {member: self._marks.restarts(member) for member in members}
        with_mailbox = self._with_mailboxes(members)
        empty = self._mail.new_letter(replica.link.room)
        self.save()

        def work(tx: MessageTransaction) -> dict[bytes, list[SentEntries]]:
            return {
                aid: queue_files(tx, replica.number, empty, aid, needed[aid], has_mailbox=aid in with_mailbox)
                for aid in members
                if may_take_letters(tx, aid)
            }

        def finish(job: StoreJob[dict[bytes, list[SentEntries]]]) -> None:
            for member, letters in () if job.error else job.result.items():
                self._marks.handle_queued(member, letters, restarts[member])

        await self._mail.messaging.store.run(work, then=finish)
        await self.flushed()

    def save(self, also: ExtraWork | None = None) -> StoreJob[None] | None:
        """Store the marks that have changed, if any have or there is other work."""
        work = self.take_unsaved()
        if not (work or also) or not self._replica.agent_store.is_open:
            return None

        def both(tx: Transaction) -> None:
            for step in (work, also):
                if step:
                    step(tx)

        return self._replica.agent_store.submit(both)

    def take_unsaved(self) -> ExtraWork | None:
        self._read_streams()
        changes = self._marks.take_changes()
        keys = list(self._keys.values())
        self._saved_keys |= self._keys
        self._keys = {}
        return partial(self._store, changes=changes, keys=keys) if changes or keys else None

    def handle_letter(self, sender: bytes, letter: EntriesLetter) -> None:
        """A member's letter has entered the replica."""
        self._marks.handle_letter(sender, forgets=letter.forgets)
        self._machine.handle_heard(sender)
        if letter.coverage and letter.has_gaps:
            self._marks.handle_gaps(sender, letter.coverage.tips)
            self._machine.handle_space_freed(sender)
        elif letter.coverage:
            self.handle_coverage(sender, letter.coverage)
        self.handle_news()

    def handle_removed_sender(self, sender: bytes) -> None:
        """A letter has come from an agent that does not know that it has been removed."""
        self._machine.handle_heard(sender)
        self.handle_news()

    def handle_status(self, sent: SentLetter) -> None:
        """One of the agent's letters of entries has a new status. It may be another room's."""
        member = bytes(sent.peer)
        is_ours = self._marks.handle_status(
            member, sent.id, sent.status, sent.verdict, self._replica.now().wall
        )
        if sent.status not in WAITING:
            self._machine.handle_space_freed(member)
        if is_ours or sent.status not in WAITING:
            self.handle_news()
        if is_ours:
            self._announce()
            self._replicator.progressed.notify()

    def handle_coverage(self, member: bytes, coverage: Coverage) -> None:
        self._marks.handle_coverage(member, coverage, self._replica.now().wall)

    def handle_answer(self, delegation: Delegation, support: LetterSupport) -> None:
        member = bytes(delegation.aid)
        if self._saved_keys.get(member) != (delegation, support):
            self._keys[member] = delegation, support
        if support is LetterSupport.FULL:
            self._machine.handle_heard(member)

    def handle_stream_ended(self, member: bytes) -> None:
        self._read_stream(member)
        self.handle_news()

    def handle_news(self) -> None:
        self._machine.handle_news(self._replica.now())
        self._timer.wake_by(self._machine.deadline)
        if self._machine.is_hurried:
            self._timer.wake()

    def handle_confirmed(self) -> None:
        if self._machine.is_hurried:
            self._timer.wake()

    def _handle_entries(self) -> None:
        self._machine.handle_entries(self._replica.now())
        self._timer.wake_by(self._machine.deadline)
        if self._replica.is_closed:
            self._changed.notify()

    def _step(self) -> None:
        now = self._replica.now()
        if self._machine.is_due(now) and not self._replica.is_closed:
            self._tell_presence()
            for output in self._machine.drain(now):
                match output:
                    case Probe(member):
                        self._replicator.machine.probe(member)
                        self._replicator.step()
                    case LeaveEntries():
                        self._queue(output)
                    case TooManyAbsent():
                        logger.warning(
                            "Entries of %s wait with holders for only %d absent members at a time. The "
                            "others get them later, or from a member that is running.",
                            self._replica.link,
                            absence.ABSENT_MAX,
                        )
            if self._marks.has_letter_changes:
                self.save()
            if not self._machine.is_busy:
                self._changed.notify()
        self._timer.wake_by(self._machine.deadline)

    def _tell_presence(self) -> None:
        self._read_streams()
        replication = self._replicator.machine
        self._machine.handle_presence(replication.presence(), is_leaving=replication.is_leaving)

    def _read_streams(self) -> None:
        for member in self._replicator.streaming():
            self._read_stream(member)

    def _read_stream(self, member: bytes) -> None:
        state = self._replicator.machine.sync_state(member)
        self._marks.handle_synced(member, state)

    def _unstored(self) -> list[AID]:
        members = self._marks.written_for()
        return [AID(aid) for aid in members if not all(one.is_stored for one in self._marks.letters_to(aid))]

    def _store(
        self, tx: Transaction, changes: MarkChanges, keys: Sequence[tuple[Delegation, LetterSupport]]
    ) -> None:
        number = self._replica.number
        self._mail.withdraw(tx, changes.withdraw)
        marks_sql.remove_letters(tx.db, number, [*changes.withdraw, *changes.forget])
        marks_sql.set_lingering(tx.db, number, changes.lingering)
        marks_sql.save_marks(tx.db, number, changes.marks)
        if keys:
            joined = self._mail.messaging.store.join(tx)
            for delegation, support in keys:
                transactions.learn_key(joined, delegation, support)

    def _queue(self, wanted: LeaveEntries) -> None:
        """Submit a round at once, so that a later removal or retraction finds its letters in the outbox."""
        round = self._prepare(wanted)
        for member in wanted.lacking:
            self._marks.touch(member)
        restarts = {member: self._marks.restarts(member) for member in wanted.lacking}
        save = self.take_unsaved()

        def work(tx: Transaction) -> QueuedRound:
            if save:
                save(tx)
            return queue_round(self._mail.messaging.store.join(tx), round)

        def finish(job: StoreJob[QueuedRound]) -> None:
            if job.error:
                logger.error("Entries of %s were not queued. %s", self._replica.link, job.error)
                self._machine.handle_not_left(wanted.lacking, self._replica.now())
                self._timer.wake()
                return
            for member, letters in job.result.letters.items():
                self._marks.handle_queued(member, letters, restarts[member])
            if job.result.letters:
                self._coverage = job.result.coverage
            self._task_scope.start(partial(self._conclude, job.result.obstacles))

        self._replica.agent_store.submit(work, finish)

    def _prepare(self, wanted: LeaveEntries) -> LetterRound:
        replica = self._replica
        graph = replica.history.graph
        lacking = {aid: [graph[id] for id in ids[:ROUND_ENTRIES_MAX]] for aid, ids in wanted.lacking.items()}
        authors = {header.author for headers in lacking.values() for header in headers}
        return LetterRound(
            room=replica.number,
            empty=self._mail.new_letter(replica.link.room),
            lacking=lacking,
            is_cut={aid for aid, ids in wanted.lacking.items() if len(ids) > ROUND_ENTRIES_MAX},
            removed={aid for aid in lacking if replica.history.membership.role(aid) not in READERS},
            writers=set(replica.history.membership.writers()),
            keys={author: list(replica.authors.of(author)) for author in authors},
            coverage=Coverage(wanted.tips, tuple(wanted.covered)),
            with_mailbox=self._with_mailboxes(lacking),
        )

    def _with_mailboxes(self, members: Iterable[bytes]) -> set[bytes]:
        has_own = bool(self._mail.network.named_mailboxes.own)
        return {aid for aid in members if has_own or aid in self._with_mailbox}

    def _announce(self) -> None:
        """Tell running members whom we cover. One whose letters could still be lost with us is left out."""
        unstored = set(map(bytes, self._unstored()))
        members = tuple(aid for aid in self._coverage.members if aid not in unstored)
        if members:
            self._replicator.announce(Coverage(self._coverage.tips, members))

    async def _conclude(self, obstacles: dict[bytes, Obstacle | None]) -> None:
        """End a round. A member's record, which is read once in a run, may show that its obstacle is none."""

        async def look_again(member: bytes, obstacle: Obstacle) -> None:
            with suppress(*FAILURES):
                if await self._has_overcome(member, obstacle):
                    obstacles[member] = None

        async with anyio.create_task_group() as group:
            for member, obstacle in obstacles.items():
                if obstacle and member not in self._looked_up:
                    self._looked_up.add(member)
                    group.start_soon(look_again, member, obstacle)
        full = [member for member, obstacle in obstacles.items() if obstacle is Obstacle.FULL]
        if full and not self._has_warned_of_quota:
            self._has_warned_of_quota = True
            logger.warning(
                "%s has outgrown what holders keep for %s. The rest of its entries follow when that member "
                "has collected, or when members meet. For more space, give the node `mailboxes`.",
                self._replica.link,
                AID(full[0]),
            )
        self._machine.handle_left(obstacles, self._replica.now())
        self._timer.wake()

    async def _has_overcome(self, member: bytes, obstacle: Obstacle) -> bool:
        """Whether the member's record shows that it has been upgraded, or has named a mailbox."""
        result = await self._mail.network.dht.search_in_full(node_id(AID(member)), RecordType.ENDPOINT)
        if not result.sightings or not takes_all_letters(result.sightings[0].verified.record.payload):
            return False
        found = result.sightings[0].verified
        if named_mailboxes(found.record.payload):
            self._with_mailbox.add(member)
        if obstacle is Obstacle.FULL:
            return member in self._with_mailbox
        await self._mail.messaging.store.run(
            lambda tx: transactions.learn_key(tx, found.delegation, LetterSupport.FULL)
        )
        return True
