"""The machine that keeps copies of an agent's unfinished messages with its holders.

It is for an agent whose key outlives a node with no data folder. It says when a message may be acknowledged,
which is once a later run would get it again, or no longer needs to.

A message is *unfinished* until it is done, and each answer to it has left this node. Until then its copy is
kept, and is renewed before holders would let it expire. So are those of its file's pieces. `copy_holders` has
the state of each mailbox, and `inbox_copies` the format.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto
from random import Random

from attrs import Factory, define, evolve

from a2al.core.backoff import Backoff
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import MAILBOX_COPIES, RespondingNode
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant, Machine
from a2al.core.messages import inbox_copies, mailbox
from a2al.core.messages.copy_holders import CopyHolders, DepositCopies, ReleaseCopies
from a2al.core.messages.inbox_copies import FetchedCopy, InboxCopy
from a2al.core.messages.letters import LetterKind

# Both are counted as holders count. Their sum is within `PAIR_BYTES_MAX`, so that there is always space for
# a renewed copy beside the one that it replaces.
COPIES_BYTES_MAX = 7 * 2**20
IN_FLIGHT_BYTES_MAX = 512 * 1024

DONE_COPIES_MAX = 256
HOLDERS_ENOUGH = 2  # since one may be the sender's own node, which is likely to leave
HEAD_START_S = 0.005  # for a consumer that already has the message to finish it, and so need no copy
STRAGGLERS_S = 3.0  # for a second holder, after the first
PATIENCE_S = 10.0  # with no holder answering, before messages are acknowledged with no copy
RENEWAL_S = 24 * 3600.0
SEARCH_INTERVAL_S = 600.0  # while there are copies
SEARCH_FRESH_S = 60.0  # for which a search is relied on to have found every holder
SEARCH_BACKOFF = Backoff(first_s=1.0, max_s=SEARCH_INTERVAL_S)
_SECRET_BYTES = 32


class CopySignal(Enum):
    """The outputs of `CopyScheduler` that are not requests to a holder."""

    SEARCH = auto()  # for the agent's key, and answer with `handle_search`
    NO_HOLDER = auto()  # messages are now acknowledged with no copy
    NO_SPACE = auto()  # messages are now acknowledged only as they or others are finished
    TOO_LARGE = auto()  # one message fits no parcel, and is acknowledged only once it is finished


CopyOutput = DepositCopies | ReleaseCopies | CopySignal


@define(eq=False)
class _Entry:
    """One message that needs a copy.

    Attributes:
        copy: What the copy should say.
        seal_at: When to make its first parcel.
        digest: That of its latest parcel, if it has one.
        charge: The bytes that this parcel counts as.
        renew_at: When to make the next.
        older: The digests of its other parcels, which are released once a new one is stored.
        accept_one_at: From when one holder is enough for the latest parcel.
        is_done: Whether the message has left the inbox.
        answers: The ids of the answers to it that no other node has.
        in_dht_until: The Unix time until which the DHT has the message, if it is known to.
        is_restored: Whether an earlier run made its first copy.
    """

    copy: InboxCopy
    seal_at: float = -math.inf
    digest: bytes = b""
    charge: int = 0
    renew_at: float = math.inf
    older: list[bytes] = Factory(list)
    accept_one_at: float = math.inf
    is_done: bool = False
    answers: set[str] = Factory(set)
    in_dht_until: int = 0
    is_restored: bool = False


class CopyScheduler(Machine[CopyOutput]):
    """Decides which of one agent's messages to copy to which holders, and which may be acknowledged.

    End each `DepositCopies` with `handle_deposited`, each `ReleaseCopies` with `handle_released`, and either
    with `handle_failure`. A message's entry goes from `_uncopied` to `_in_flight` when its parcel is made,
    and leaves that when holders have it. To be renewed, it goes through `_outdated` in the same way.

    Attributes:
        holders: What each mailbox has. A driver only reads it.
    """

    def __init__(self, signer: Signer, random: Random) -> None:
        self.holders = CopyHolders()
        self._signer = signer
        self._random = random
        self._entries: dict[str, _Entry] = {}  # this and the next five are by the message's id
        self._uncopied: dict[str, _Entry] = {}
        self._outdated: dict[str, _Entry] = {}
        self._in_flight: dict[str, _Entry] = {}
        self._unacknowledged: dict[str, _Entry] = {}
        self._done: dict[str, _Entry] = {}  # those whose copy says only that they are done
        self._questions: dict[str, _Entry] = {}  # by the id of an answer
        self._pieces: dict[str, list[str]] = {}  # the ids of a file's pieces, by its message's
        self._digests: set[bytes] = set()  # of every entry's parcels
        self._bytes = 0
        self._last_order = 0
        self._seal_at = math.inf
        self._search_at = -math.inf
        self._searched_at = -math.inf
        self._searches_in_vain = 0
        self._needs_search = True  # so that the holders which are known may not be all
        self._expects_holders = False
        self._give_up_at = math.inf
        self._warned: set[CopySignal] = set()
        self._signals: list[CopySignal] = []

    @property
    def deadline(self) -> float | None:
        stragglers_at = min((entry.accept_one_at for entry in self._in_flight.values()), default=math.inf)
        at = min(stragglers_at, self._seal_at, self._search_at, self._give_up_at, self.holders.deadline)
        return None if at == math.inf else at

    @property
    def is_idle(self) -> bool:
        """Whether everything has been tried, so that a closing node has no more to wait for."""
        return not self.holders.is_busy and self._seal_at == math.inf and not self._needs_search

    def may_acknowledge(self, id: str) -> bool:
        """Whether a letter that has been taken may have its receipt."""
        return id not in self._unacknowledged

    def is_being_copied(self, id: str) -> bool:
        """Whether a letter's receipt waits only for holders to answer, and not for space."""
        entry = self._unacknowledged.get(id)
        if entry is None or self.holders.are_all_full:
            return False
        return bool(entry.digest) or (id in self._uncopied and self._bytes < COPIES_BYTES_MAX)

    def is_restored(self, id: str) -> bool:
        return id in self._entries and self._entries[id].is_restored

    def is_being_renewed(self, id: str) -> bool:
        """Whether holders that are answering have yet to take the latest form of a message's copy."""
        return bool(self.holders.answering) and (id in self._outdated or id in self._in_flight)

    def knows(self, digest: bytes) -> bool:
        """Whether this run has made or restored the parcel."""
        return digest in self._digests or self.holders.is_released(digest)

    def drain(self, now: Instant) -> list[CopyOutput]:
        self._confirm(now.mono)
        self._give_up_if_due(now.mono)
        self._seal_due(now)
        outputs: list[CopyOutput] = [*self.holders.requests(now.mono), *self._signals]
        self._signals = []
        if self._search_at <= now.mono:
            self._search_at = math.inf
            outputs.append(CopySignal.SEARCH)
        return outputs

    def handle_received(self, copy: InboxCopy, now: Instant, *, is_taken: bool) -> None:
        """A new message has entered the inbox. It `is_taken` if a consumer has it already."""
        if copy.letter.piece and copy.letter.id in self._entries:
            return
        self._add_piece(copy)
        self._last_order = max(self._last_order + 1, int(now.wall * 1e6))
        entry = _Entry(evolve(copy, order=self._last_order))
        if is_taken:
            entry.seal_at = now.mono + HEAD_START_S
        id = copy.letter.id
        self._entries[id] = entry
        self._uncopied[id] = entry
        self._unacknowledged[id] = entry
        if now.mono > self._searched_at + SEARCH_FRESH_S:
            self.handle_contacts_changed(now)

    def handle_restored(self, fetched: FetchedCopy, now: Instant, *, is_new: bool) -> None:
        """A copy has come from a holder. It `is_new` unless this run has had its message before."""
        id = fetched.copy.letter.id
        digest = fetched.parcel.tag
        self._last_order = max(self._last_order, fetched.copy.order)
        if self.knows(digest):
            return
        if id in self._entries:  # it is not released yet, since another run may be relying on it
            self._entries[id].older.append(digest)
            self._digests.add(digest)
        elif is_new:
            self._add_piece(fetched.copy)
            entry = _Entry(fetched.copy, is_restored=True)
            self._entries[id] = entry
            self._set_parcel(entry, fetched.parcel)
            age_s = now.wall - fetched.signed_at
            entry.renew_at = now.mono + RENEWAL_S - max(age_s, 0)
            if fetched.signing_key != self._signer.key.public or entry.renew_at <= now.mono:
                self._outdated[id] = entry
            if fetched.copy.done_until:
                self._keep_as_done(entry)
            self._search_by(now.mono + SEARCH_INTERVAL_S)
        else:
            self.holders.release(digest)

    def handle_in_dht(self, copy: InboxCopy, until: int, now: Instant) -> None:
        """A message that has been taken is in the DHT until this Unix time, where nothing can release it."""
        id = copy.letter.id
        if id not in self._entries:
            self._entries[id] = _Entry(copy, is_done=True)
        entry = self._entries[id]
        entry.in_dht_until = max(entry.in_dht_until, until)
        self._end_if_finished(entry, now)

    def handle_answer_queued(self, question: str, answer: str) -> None:
        if question in self._entries and question not in self._done:
            self._entries[question].answers.add(answer)
            self._questions[answer] = self._entries[question]

    def handle_answer_left(self, answer: str, now: Instant) -> None:
        """A letter of ours is with its recipient or with holders, or has been given up."""
        if entry := self._questions.pop(answer, None):
            entry.answers.remove(answer)
            self._end_if_finished(entry, now)

    def handle_done(self, id: str, now: Instant) -> None:
        if entry := self._entries.get(id):
            entry.is_done = True
            self._end_if_finished(entry, now)

    def handle_counts(self, id: str, suspicion: int, failures: int) -> None:
        """A message has new counts for the next run to start from, which its copy must say."""
        entry = self._entries.get(id)
        if entry and (entry.copy.suspicion, entry.copy.failures) != (suspicion, failures):
            entry.copy = evolve(entry.copy, suspicion=suspicion, failures=failures)
            self._outdate(entry)

    def handle_file_dropped(self, id: str, now: Instant) -> None:
        """The pieces of this message's file need no more copies."""
        for piece_id in self._pieces.pop(id, ()):
            self.handle_done(piece_id, now)

    def handle_contact(self, peer: AID, *, is_contact: bool) -> None:
        """A peer has become a contact or has ceased to be one, which the copies of its chat must say."""
        for entry in self._entries.values():
            copy = entry.copy
            is_theirs = copy.letter.kind is LetterKind.CHAT and copy.sender.aid == peer
            if is_theirs and copy.is_contact != is_contact:
                entry.copy = evolve(copy, is_contact=is_contact)
                self._outdate(entry)

    def handle_key(self, signer: Signer) -> None:
        """The agent has a new proof or a new key. Its next run will have only that key."""
        if signer.key.public != self._signer.key.public:
            for entry in self._entries.values():
                self._outdate(entry)
        self._signer = signer

    def handle_contacts_changed(self, now: Instant) -> None:
        """There may be holders that the last search did not find."""
        self._searched_at = -math.inf
        if self.holders.answering < MAILBOX_COPIES:
            self._search_now(now)

    def handle_search(self, nodes: Sequence[RespondingNode], now: Instant, *, has_contacts: bool) -> None:
        """Take the nodes that have answered a search. A node that `has_contacts` should have had some."""
        self.holders.handle_search(nodes)
        self._needs_search = False
        self._searched_at = now.mono
        if self.holders.answering:
            self._searches_in_vain = 0
        elif has_contacts and not nodes and CopySignal.NO_HOLDER not in self._warned:
            self._expects_holders = True
        for entry in list(self._entries.values()):
            if entry.copy.done_until and max(entry.copy.done_until, entry.in_dht_until) <= now.wall:
                self._remove(entry)
            elif entry.renew_at <= now.mono:
                self._outdate(entry)
        if self._entries:
            self._search_by(now.mono + SEARCH_INTERVAL_S)
            if not self.holders.answering:
                self._search_by(now.mono + SEARCH_BACKOFF.delay_s(self._searches_in_vain))
                self._searches_in_vain += 1

    def handle_deposited(
        self, request: DepositCopies, reply: mailbox.DepositReply, took_s: float, now: Instant
    ) -> None:
        self.holders.handle_deposited(request, reply, took_s, now.mono)

    def handle_released(self, request: ReleaseCopies) -> None:
        self.holders.handle_released(request)

    def handle_failure(self, holder: NodeContact, now: Instant) -> None:
        """A request has failed. The holder may have left, and have handed its copies on to another."""
        answering = self.holders.answering
        self.holders.handle_failure(holder, now.mono)
        if self.holders.answering < answering:
            self._search_now(now)

    def _add_piece(self, copy: InboxCopy) -> None:
        if place := copy.letter.piece:
            self._pieces.setdefault(place.carrier_id, []).append(copy.letter.id)

    def _search_now(self, now: Instant) -> None:
        if not self._needs_search:  # or else one is under way
            self._needs_search = True
            self._search_by(now.mono)

    def _search_by(self, at: float) -> None:
        self._search_at = min(self._search_at, at)

    def _confirm(self, now: float) -> None:
        """Find the parcels that enough holders have taken."""
        for id, entry in list(self._in_flight.items()):
            count = self.holders.count(entry.digest)
            if not count:
                entry.accept_one_at = math.inf
                continue
            entry.accept_one_at = min(entry.accept_one_at, now + STRAGGLERS_S)
            may_get_more = self._needs_search or self.holders.is_on_its_way(entry.digest)
            if count >= HOLDERS_ENOUGH or not may_get_more or now >= entry.accept_one_at:
                del self._in_flight[id]
                self._unacknowledged.pop(id, None)
                self._release(entry.older)
                entry.older = []
        if self._in_flight and self.holders.are_all_full:
            self._warn(CopySignal.NO_SPACE)

    def _give_up_if_due(self, now: float) -> None:
        """With no holder, acknowledge what waits. Its sender may be waiting before anyone will consume it."""
        if self.holders.answering:
            self._expects_holders = True
            self._warned.discard(CopySignal.NO_HOLDER)
        if self.holders.answering or not self._unacknowledged:
            self._give_up_at = math.inf
            return
        if self._expects_holders:
            self._give_up_at = min(self._give_up_at, now + PATIENCE_S)
            if now < self._give_up_at:
                return
        elif self._needs_search:
            return
        self._give_up_at = math.inf
        self._expects_holders = False
        self._unacknowledged = {}
        self._search_by(now + SEARCH_BACKOFF.delay_s(self._searches_in_vain))
        self._warn(CopySignal.NO_HOLDER)

    def _seal_due(self, now: Instant) -> None:
        """Make parcels for the oldest entries that need one, as far as there is space."""
        self._seal_at = math.inf
        if not self.holders.answering:
            return
        in_flight_bytes = sum(entry.charge for entry in self._in_flight.values())
        while in_flight_bytes < IN_FLIGHT_BYTES_MAX and (waiting := self._outdated or self._uncopied):
            id, entry = next(iter(waiting.items()))
            if entry.seal_at > now.mono:
                self._seal_at = entry.seal_at
                return
            if not entry.digest and self._bytes >= COPIES_BYTES_MAX:
                self._warn(CopySignal.NO_SPACE)
                return
            del waiting[id]
            secret = self._random.randbytes(_SECRET_BYTES)
            parcel = inbox_copies.seal(entry.copy, self._signer, secret, now.wall)
            if len(parcel.data) > mailbox.PARCEL_BYTES_MAX:  # a holder would refuse its whole page
                self._signals.append(CopySignal.TOO_LARGE)
                continue
            self._set_parcel(entry, parcel)
            entry.renew_at = now.mono + RENEWAL_S
            entry.accept_one_at = math.inf
            self._in_flight[id] = entry
            in_flight_bytes += entry.charge
            self._search_by(now.mono + SEARCH_INTERVAL_S)

    def _set_parcel(self, entry: _Entry, parcel: mailbox.Parcel) -> None:
        if entry.digest:
            self.holders.stop_depositing(entry.digest)
            entry.older.append(entry.digest)
        self._bytes += mailbox.charge(parcel.data) - entry.charge
        entry.charge = mailbox.charge(parcel.data)
        entry.digest = parcel.tag
        self._digests.add(parcel.tag)
        self.holders.add(parcel)

    def _outdate(self, entry: _Entry) -> None:
        """Have an entry's parcel replaced. One that has none yet gets its first in its turn."""
        if entry.digest:
            self._outdated[entry.copy.letter.id] = entry

    def _end_if_finished(self, entry: _Entry, now: Instant) -> None:
        id = entry.copy.letter.id
        if not entry.is_done or entry.answers or id in self._done:
            return
        self.handle_file_dropped(id, now)
        if entry.digest and now.mono > self._searched_at + SEARCH_FRESH_S:
            self._search_now(now)  # its copy may have been handed on to holders that we do not know
        if entry.in_dht_until <= now.wall:
            self._remove(entry)
            return
        entry.copy = entry.copy.as_done(entry.in_dht_until)
        self._unacknowledged.pop(id, None)
        self._outdate(entry)
        if not entry.digest:
            self._uncopied[id] = entry
        self._keep_as_done(entry)

    def _keep_as_done(self, entry: _Entry) -> None:
        entry.is_done = True
        self._done[entry.copy.letter.id] = entry
        if len(self._done) > DONE_COPIES_MAX:
            self._remove(next(iter(self._done.values())))

    def _remove(self, entry: _Entry) -> None:
        id = entry.copy.letter.id
        del self._entries[id]
        for entries in (self._uncopied, self._outdated, self._in_flight, self._unacknowledged, self._done):
            entries.pop(id, None)
        self._bytes -= entry.charge
        self._release([entry.digest, *entry.older] if entry.digest else entry.older)
        if not self._entries:
            self._warned.discard(CopySignal.NO_SPACE)

    def _release(self, digests: Sequence[bytes]) -> None:
        for digest in digests:
            self._digests.discard(digest)
            self.holders.release(digest)

    def _warn(self, signal: CopySignal) -> None:
        """Give a warning, unless it has been given and its cause has not passed since."""
        if signal not in self._warned:
            self._warned.add(signal)
            self._signals.append(signal)
