"""The small files that wait with a room's entries: choosing them, receiving their pieces, and erasing them.

Each file's carrier is a letter that has no entries. It goes behind the letters that do, and files have quotas
of their own, so that no entry waits for a file.
"""

from collections.abc import Callable, Iterable, Sequence

from a2al._db.vacuum import erase_traces
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import received_files, received_files_sql
from a2al._runtime.messages.received_files_sql import ReceivedFile
from a2al._runtime.messages.transactions import MessageTransaction
from a2al._runtime.objects import objects_sql
from a2al._runtime.rooms import entry_files_sql, posted_files_sql
from a2al.core.identity.aid import AID
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.letters import LIFETIME_S, Letter, LetterVerdict
from a2al.core.messages.pieces import FILE_BYTES_MAX
from a2al.core.objects.refs import ObjectRef
from a2al.core.rooms import quotas

KEPT_S = 30 * 24 * 3600  # a file that nobody has asked for
POSTED_S = LIFETIME_S  # for which a closing node leaves its own file for the members that lack it
UNCLAIMED_KEPT_S = 600.0  # one that no entry of a joined room refers to, as after a retraction


def post(tx: Transaction, room: int, ref: ObjectRef) -> None:
    """Remember the file of an entry of our own, if it is small."""
    if ref.size is not None and ref.size <= FILE_BYTES_MAX:
        posted_files_sql.add(tx.db, room, ref.id, tx.wall)


def choose(
    tx: Transaction,
    room: int,
    room_id: bytes,
    member: bytes,
    ids: Sequence[str],
    *,
    has_mailbox: bool,
) -> list[ObjectRef]:
    """Choose those of these files that we have, and that fit the quotas, the last first."""
    if not ids:
        return []
    waiting = entry_files_sql.waiting(tx.db, tx.agent)
    to_member = sum(quotas.file_charge(one.size) for one in waiting if one.member == member)
    to_anyone = sum(quotas.file_charge(one.size) for one in waiting if one.has_mailbox == has_mailbox)
    free = quotas.free_file_bytes(to_member, to_anyone, has_mailbox=has_mailbox)
    on_their_way = {one.object_id for one in waiting if (one.room, one.member) == (room, member)}
    chosen = []
    for id in dict.fromkeys(reversed(ids)):
        size = None if id in on_their_way else _size_if_held(tx, room_id, id)
        if size is not None and size <= FILE_BYTES_MAX and quotas.file_charge(size) <= free:
            free -= quotas.file_charge(size)
            chosen.append(ObjectRef(id, size=size))
    return chosen


def receive_piece(tx: MessageTransaction, sender: AID, piece: Letter, *, denied: bool) -> LetterVerdict:
    """Keep a piece of an entry's file. It is never put off, since entries may be behind it."""
    place = piece.piece
    assert place is not None
    if denied or tx.peer(sender).state is ContactState.BLOCKED:
        return LetterVerdict.DENIED
    is_here = _size_if_held(tx.transaction, place.room, place.object_id) is not None
    if not is_here:
        is_member = entry_files_sql.has_key_of(tx.db, tx.agent, place.room, bytes(sender))
        received_files.keep_room_piece(tx, sender, piece, is_member=is_member)
    return LetterVerdict.NOT_KEPT if tx.is_portable else LetterVerdict.TAKEN


def carriers_to(tx: Transaction, room: int, member: bytes) -> list[str]:
    """The ids of the letters with files that wait for a member."""
    waiting = entry_files_sql.waiting(tx.db, tx.agent)
    return [one.letter_id for one in waiting if (one.room, one.member) == (room, member)]


def withdraw(
    tx: Transaction, room: int, id: str, give_up: Callable[[Transaction, Iterable[str]], None]
) -> None:
    """Give up the letters that carry a retracted file, and keep no record that names it."""
    carriers = [one for one in entry_files_sql.waiting(tx.db, tx.agent) if one.object_id == id]
    give_up(tx, [one.letter_id for one in carriers if one.room == room])
    was_posted = posted_files_sql.remove(tx.db, room, id)
    if entry_files_sql.forget_ended(tx.db, tx.agent, id) or was_posted:
        erase_traces(tx.db, id.encode())


def erase(tx: Transaction, room_id: bytes, id: str) -> None:
    """Erase the pieces that we have received of a retracted file."""
    _erase(tx, [file for file in received_files_sql.of_object(tx.db, tx.agent, id) if file.room == room_id])


def sweep(tx: MessageTransaction) -> None:
    posted_files_sql.expire(tx.db, tx.agent, tx.clock.cutoff(POSTED_S))
    _erase(tx.transaction, received_files_sql.of_rooms(tx.db, tx.agent, tx.clock.cutoff(KEPT_S)))
    older = received_files_sql.of_rooms(tx.db, tx.agent, tx.clock.cutoff(UNCLAIMED_KEPT_S))
    unclaimed = [
        one for one in older if entry_files_sql.is_unclaimed(tx.db, tx.agent, one.room, one.object_id)
    ]
    _erase(tx.transaction, unclaimed)


def _erase(tx: Transaction, files: Iterable[ReceivedFile]) -> None:
    for file in files:
        for data in [file.object_id.encode(), *received_files_sql.read(tx.db, file)]:
            erase_traces(tx.db, data)
        received_files_sql.remove(tx.db, file)


def _size_if_held(tx: Transaction, room_id: bytes, id: str) -> int | None:
    """The size of a file that we have for this room. Anyone can name an id, so no other file counts."""
    if room_id in objects_sql.audiences(tx.db, tx.agent, id):
        for stored in objects_sql.find(tx.db, tx.agent, id):
            return stored.ref.size
    files = received_files_sql.of_object(tx.db, tx.agent, id)
    return next((file.size for file in files if file.is_whole and file.room == room_id), None)
