"""Putting entries and their small files in the outbox for a room's members, within the quotas."""

from collections.abc import Collection, Mapping, Sequence

from attrs import Factory, define, frozen

from a2al._runtime.messages.transactions import MessageTransaction
from a2al._runtime.rooms import entries_sql, entry_files, marks_sql
from a2al._runtime.rooms.mail import may_take_letters, queue_letter
from a2al.core.objects.refs import Attachment
from a2al.core.rooms import letters, quotas
from a2al.core.rooms.absence import Obstacle
from a2al.core.rooms.entries import AuthorKey, EntryHeader
from a2al.core.rooms.letters import Coverage, EntriesLetter, PackedLetter
from a2al.core.rooms.marks import SentEntries


@frozen
class LetterRound:
    """A copy of all that one round of letters needs from memory, which may change while it is queued.

    Attributes:
        room: The replica's number.
        empty: The letter that each is a copy of.
        lacking: Each member's entries, parents first, or as many of them as a round could take.
        is_cut: The members that lack more than those.
        removed: The members that are only to learn of their removal.
        writers: The members that may fetch files.
        keys: The keys of the entries' authors.
        coverage: What we cover before this round.
        with_mailbox: The members whose letters go to a named mailbox.
    """

    room: int
    empty: EntriesLetter
    lacking: Mapping[bytes, Sequence[EntryHeader]]
    is_cut: Collection[bytes]
    removed: Collection[bytes]
    writers: Collection[bytes]
    keys: Mapping[bytes, Sequence[AuthorKey]]
    coverage: Coverage
    with_mailbox: Collection[bytes]


@define
class QueuedRound:
    """What a round has come to for each member, and what we cover after it."""

    letters: dict[bytes, list[SentEntries]] = Factory(dict)
    obstacles: dict[bytes, Obstacle | None] = Factory(dict)
    coverage: Coverage = Factory(Coverage)


def queue_round(tx: MessageTransaction, round: LetterRound) -> QueuedRound:
    queued = QueuedRound()
    packed: dict[bytes, list[PackedLetter]] = {}
    planned_bytes = {False: 0, True: 0}  # by whether they go to a named mailbox
    complete = []
    for member, headers in round.lacking.items():
        if not may_take_letters(tx, member):
            queued.obstacles[member] = Obstacle.UNSUPPORTED
            continue
        has_mailbox = member in round.with_mailbox
        to_member, to_anyone = marks_sql.waiting_bytes(tx.db, tx.agent, member, has_mailbox=has_mailbox)
        free = quotas.free_bytes(to_member, to_anyone + planned_bytes[has_mailbox], has_mailbox=has_mailbox)
        all_letters = _pack(tx, round, headers, min(free, quotas.ROUND_BYTES_MAX))
        packed[member], size = letters.fitting(all_letters, free)
        planned_bytes[has_mailbox] += size
        count = sum(len(letter.headers) for letter in packed[member])
        is_full = len(packed[member]) < len(all_letters)
        queued.obstacles[member] = Obstacle.FULL if is_full else None
        if count == len(headers) and member not in round.is_cut and member not in round.removed:
            complete.append(member)
    queued.coverage = Coverage(round.coverage.tips, (*complete, *round.coverage.members))
    for member, member_letters in packed.items():
        if member_letters:
            queued.letters[member] = _queue_for(tx, round, member, member_letters, queued.coverage)
    return queued


def _pack(
    tx: MessageTransaction, round: LetterRound, headers: Sequence[EntryHeader], bytes_max: int
) -> list[PackedLetter]:
    """Pack the first of these entries: about so many bytes of them, and at least one."""
    wires = entries_sql.wires(tx.db, round.room, [header.number for header in headers], bytes_max)
    return letters.pack(round.empty, zip(headers, wires, strict=False), round.keys.__getitem__)


def _queue_for(
    tx: MessageTransaction, round: LetterRound, member: bytes, packed: list[PackedLetter], coverage: Coverage
) -> list[SentEntries]:
    """Queue one member's letters. Every entry that is left for anyone passes through here."""
    if member not in round.removed:  # which may not learn of later entries or members
        packed = letters.with_coverage(packed, coverage)
    has_mailbox = member in round.with_mailbox
    found = []
    for one in packed:
        body = one.letter.encode()
        sent = SentEntries(queue_letter(tx, member, body), member, one.tips, tx.wall)
        marks_sql.add_letter(tx.db, round.room, sent, letters.charge(body), has_mailbox=has_mailbox)
        found.append(sent)
    if member in round.writers:
        numbers = [header.number for one in packed for header in one.headers]
        ids = entries_sql.files_of(tx.db, round.room, numbers)
        found += queue_files(tx, round.room, round.empty, member, ids, has_mailbox=has_mailbox)
    return found


def queue_files(
    tx: MessageTransaction,
    room: int,
    empty: EntriesLetter,
    member: bytes,
    ids: Sequence[str],
    *,
    has_mailbox: bool,
) -> list[SentEntries]:
    """Queue a carrier for each of these files that is small and fits. None counts as entries do."""
    found = []
    for ref in entry_files.choose(tx.transaction, room, empty.room, member, ids, has_mailbox=has_mailbox):
        id = queue_letter(tx, member, empty.encode(), Attachment(ref, grant=""))
        sent = SentEntries(id, member, frozenset(), tx.wall)
        marks_sql.add_letter(tx.db, room, sent, size=0, has_mailbox=has_mailbox)
        found.append(sent)
    return found
