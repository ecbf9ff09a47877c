"""Moving the letters that have come for one room into its replica, and asking for what they leave missing."""

import logging
from collections.abc import Collection, Iterable
from functools import partial
from itertools import islice

import anyio
from attrs import evolve

from a2al._base.concurrency import WakeTimer
from a2al._db.vacuum import erase_traces
from a2al._net.rpc import FAILURES
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import outbox_sql
from a2al._runtime.messages.transactions import MessageTransaction
from a2al._runtime.rooms import kept_sql, rooms_sql
from a2al._runtime.rooms.forwarding import EntryForwarder
from a2al._runtime.rooms.kept_sql import KeptLetter
from a2al._runtime.rooms.mail import RoomMail, may_take_letters, queue_letter
from a2al._runtime.rooms.replica import Replica
from a2al.core.errors import TooLarge
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import LetterKind
from a2al.core.rooms import letters
from a2al.core.rooms.letters import Coverage, EntriesLetter
from a2al.core.rooms.membership import READERS, Role

UNKNOWN_SENDERS_MAX = 256  # letters that wait, in a joined room, for their senders to be shown as members
ASKED_MAX = 3  # members that are told of one gap
GAP_DELAY_S = 5.0  # for other letters, or a running member, to fill a gap
MAIL_SILENCE_S = 30.0  # in which holders are being read, and give nothing for this room
RETRY_S = 60.0

logger = logging.getLogger("a2al.rooms")


class EntryCollector:
    """Takes one room's kept letters into its replica, with the checks that a sync stream's entries get.

    Until `run` has started the agent is only trying to join, and so the letters stay where they are.
    """

    def __init__(
        self, replica: Replica, forwarder: EntryForwarder, mail: RoomMail, *, has_letters: bool
    ) -> None:
        self._replica = replica
        self._forwarder = forwarder
        self._mail = mail
        self._timer = WakeTimer()
        self._lock = anyio.Lock()
        self._is_running = False
        self._has_new = has_letters
        self._arrivals = 0
        self._taken: set[int] = set()  # the numbers of those that are yet to be deleted
        self._erased: list[bytes] = []  # the entries among them whose bodies must leave no trace
        self._is_holding = False  # some letter waits for its sender to be shown as a member
        self._searched: set[int] = set()  # the numbers of those that have been searched for erased entries
        self._membership = replica.history.membership
        self._senders: dict[bytes, None] = {}  # of the letters that were taken, the latest last
        self._gap_at: float | None = None
        self._reported: set[bytes] = set()  # the missing entries that members have been told of
        replica.on_change.append(self._handle_change)

    @property
    def has_taken(self) -> bool:
        """Whether any letter has entered the replica since it was loaded."""
        return bool(self._senders)

    async def run(self) -> None:
        """Take letters as they come, until cancelled. If that is being done already, return."""
        if self._is_running:
            return
        self._is_running = True
        self._note_gaps()
        while True:
            try:
                await self.take()
                if self._gap_at is not None and anyio.current_time() >= self._gap_at:
                    await self._wait_for_mail(polls=False)
                    await self.take()
                    await self.report_gaps()
            except FAILURES as error:
                logger.info("The letters for %s are put off: %r", self._replica.link, error)
                self._has_new = True
                await anyio.sleep(RETRY_S)
                continue
            self._timer.wake_by(self._gap_at)
            await self._timer.wait()

    def handle_kept(self) -> None:
        """A letter for this room is on disk."""
        self._has_new = True
        self._arrivals += 1
        self._timer.wake()

    async def fetch(self) -> bool:
        """Take all that waits with holders now. Return whether any node could be asked."""
        has_asked = await self._wait_for_mail(polls=True)
        self._replica.agent_store.check_open()
        await self.take()
        return has_asked

    async def take(self) -> None:
        """Take each letter that is on disk, if its sender has a right to the room."""
        if not (self._has_new or self._taken or self._lock.locked()):
            return
        async with self._lock:
            while self._has_new:
                self._has_new = False
                try:
                    await self._take_listed()
                except BaseException:  # for the next caller, if this one is cancelled
                    self._has_new = True
                    self._timer.wake()
                    raise
            if self._is_running and self._taken:
                await self._delete_taken()

    async def report_gaps(self, *, has_replica: bool = True) -> None:
        """Tell a few members what we have, if entries are missing that nobody has been asked for.

        An agent that has failed to join keeps no replica, and so has nothing.
        """
        history = self._replica.history
        self._gap_at = None
        if history.graph.missing.keys() <= self._reported or not (self._senders or self._is_running):
            return
        self._reported = set(history.graph.missing)
        authors = (header.author for header in history.graph.waiting.values())
        senders = filter(self._may_send, reversed(self._senders))
        members = [*senders, *filter(self._is_reader, dict.fromkeys(authors))]
        held = letters.summary(history.graph) if has_replica else ()
        empty = self._mail.new_letter(self._replica.link.room)
        body = evolve(empty, coverage=Coverage(held), has_gaps=True).encode()
        others = [aid for aid in dict.fromkeys(members) if aid != self._replica.me]
        await self._mail.messaging.store.run(partial(_queue_reports, members=others, body=body))

    async def flushed(self) -> None:
        """Take what is on disk, and report a gap without waiting for more."""
        if self._is_running:
            await self.take()
            if self._gap_at is not None:
                await self._wait_for_mail(polls=False)
                await self.take()
                await self.report_gaps()

    async def _wait_for_mail(self, *, polls: bool) -> bool:
        """Wait until holders have been read. Others' mail could keep that from ever being so."""
        poller = self._mail.messaging.poller
        if polls:
            poller.poll_now()
        arrivals = -1
        while arrivals != self._arrivals:
            arrivals = self._arrivals
            with anyio.move_on_after(MAIL_SILENCE_S):
                await poller.idle()
                break
        return poller.has_answers

    async def _take_listed(self) -> None:
        replica = self._replica

        def read(tx: Transaction) -> list[KeptLetter]:
            # Anyone can leave letters. Those of the members that invitations name soon show who else is one.
            hints = rooms_sql.invitation_hints(tx.db, tx.agent, replica.link)
            listed = kept_sql.listed(tx.db, tx.agent, replica.link.room)
            return sorted(listed, key=lambda kept: kept.sender not in hints)

        held = [kept for kept in await replica.agent_store.run(read) if kept.number not in self._taken]
        # A letter may show that the sender of an earlier one is a member.
        while ready := self._ready(held):
            for kept in ready:
                if self._may_send(kept.sender):
                    await self._take_one(kept)
                    held.remove(kept)
                if replica.role is not Role.NONE and not self._is_reader(kept.sender):
                    break  # the entries now say who is a member
        for kept in held:
            if replica.history.membership.role(kept.sender) is Role.REVOKED:
                self._forwarder.handle_removed_sender(kept.sender)
        self._taken.update(sorted(kept.number for kept in held)[:-UNKNOWN_SENDERS_MAX])
        self._is_holding = bool(held)
        for kept in held:
            if kept.number not in self._searched:
                await self._erase_from_held(kept)
        self._searched = {kept.number for kept in held}
        self._note_gaps()

    def _ready(self, held: Collection[KeptLetter]) -> list[KeptLetter]:
        """Choose the letters to take next: the members', or else anyone's who may be one."""
        from_members = [kept for kept in held if self._is_reader(kept.sender)]
        return from_members or list(islice((kept for kept in held if self._may_send(kept.sender)), 1))

    def _may_send(self, sender: bytes) -> bool:
        """Until the entries show our own invitation, they cannot show who else is a member."""
        role = self._replica.history.membership.role(sender)
        return role in READERS or (role is Role.NONE and self._replica.role is Role.NONE)

    def _is_reader(self, aid: bytes) -> bool:
        return self._replica.history.membership.role(aid) in READERS

    async def _take_one(self, kept: KeptLetter) -> None:
        replica = self._replica
        letter = await replica.agent_store.run(lambda tx: kept_sql.read(tx.db, kept.number), on_loop=True)
        if letter:
            await replica.learn_pairs(letter.pairs)
            try:
                ids = await replica.take(letter.wires)
                self._note_erased(letter, ids)
            except TooLarge as error:
                logger.warning("What %s left for us was not taken. %s", AID(kept.sender), error)
            self._senders.pop(kept.sender, None)
            self._senders[kept.sender] = None
            if replica.history.membership.role(kept.sender) is not Role.NONE:
                self._forwarder.handle_letter(kept.sender, letter)
        self._taken.add(kept.number)

    async def _erase_from_held(self, kept: KeptLetter) -> None:
        """Delete from a letter, which may wait for weeks, what the replica had erased before it came."""
        replica = self._replica
        letter = await replica.agent_store.run(lambda tx: kept_sql.read(tx.db, kept.number), on_loop=True)
        entries = letters.index(letter, verifies_retractions=False) if letter else []
        erased = [entry.wire for entry in entries if entry.id and replica.history.is_erased(entry.id)]

        def delete(tx: Transaction) -> None:
            for wire in erased:
                kept_sql.remove_entry(tx.db, kept.number, wire)
                erase_traces(tx.db, wire)

        if erased:
            await replica.agent_store.run(delete)

    def _note_erased(self, letter: EntriesLetter, ids: Iterable[bytes]) -> None:
        """A letter may have brought the body of an entry that the replica has long since erased."""
        erased = [id for id in ids if self._replica.history.is_erased(id)]
        self._erased += [wire for wire in letter.wires if any(id in wire[:40] for id in erased)]

    async def _delete_taken(self) -> None:
        numbers = list(self._taken)
        erased = self._erased
        self._erased = []

        def delete(tx: Transaction) -> None:
            kept_sql.remove(tx.db, numbers)
            self._mail.messaging.store.join(tx).has_freed_space = True
            for wire in erased:
                erase_traces(tx.db, wire)

        await self._replica.settled()
        self._replica.check_open()
        if job := self._forwarder.save(delete):
            await job.wait()
        self._taken.difference_update(numbers)

    def _note_gaps(self) -> None:
        if self._gap_at is None and not self._replica.history.graph.missing.keys() <= self._reported:
            self._gap_at = anyio.current_time() + GAP_DELAY_S
            self._timer.wake_by(self._gap_at)

    def _handle_change(self) -> None:
        membership = self._replica.history.membership
        if membership is not self._membership:
            self._membership = membership
            if self._is_holding:
                self._has_new = True
                self._timer.wake()


def _queue_reports(tx: MessageTransaction, members: Iterable[bytes], body: bytes) -> None:
    """Send a report of gaps to the first few members that take letters, unless the same one waits already."""
    able = (aid for aid in members if may_take_letters(tx, aid))
    for member in islice(able, ASKED_MAX):
        if not outbox_sql.has_body(tx.db, tx.agent, AID(member), LetterKind.ENTRIES, body):
            queue_letter(tx, member, body)
