"""Receiving small files as pieces, keeping them for `Objects.get`, and telling senders which files are here.

The verdict `TAKEN_WITH_FILE` is given for a message only if its sender has brought the file, or the user has
asked for it. Otherwise anyone could find out which objects the agent has, by naming them.
"""

from functools import partial

from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import inbox_sql, outbox_sql, received_files_sql
from a2al._runtime.messages.received_files_sql import FileState, LoggedMessage, ReceivedFile
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al._runtime.objects import objects_sql
from a2al._runtime.objects.store import BlobStore, GotObject
from a2al.core.identity.aid import AID
from a2al.core.messages import intake
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.inbox_copies import InboxCopy
from a2al.core.messages.intake import InboxUsage, IntakeFacts
from a2al.core.messages.letters import LIFETIME_S, Letter, LetterReceipt, LetterSupport, LetterVerdict
from a2al.core.messages.pieces import PiecePlace, piece_count
from a2al.core.messages.routes import Route
from a2al.core.objects.refs import Attachment, ObjectHasher

EARLY_KEPT_S = LIFETIME_S  # pieces that lack their message, while there is space
EARLY_KEPT_MIN_S = 600.0  # and when there is none

# For files that no longer count towards the inbox. Strangers have this much, and so do contacts. Rooms have
# as much again, for members and for others.
KEPT_S = 7 * 24 * 3600
KEPT_BYTES_MAX = 128 * 2**20
KEPT_FILES_MAX = 2048

# A portable agent copies each piece to its holders. Files that lack their message must not take all the space
# for copies, since nothing could then be done to free any.
PORTABLE_EARLY_BYTES_MAX = 4 * 2**20
# Nor must optional files, or they would hold up the messages behind them.
PORTABLE_OPTIONAL_BYTES_MAX = 5 * 2**20


def receive_piece(tx: MessageTransaction, piece: InboxCopy, route: Route, *, denied: bool) -> LetterVerdict:
    """Keep a piece if it is wanted and its file has space. `piece` has it with its sender."""
    place = piece.letter.piece
    assert place is not None
    peer = piece.sender.aid
    state = tx.peer(peer).state
    if denied or state is ContactState.BLOCKED:
        return LetterVerdict.DENIED
    message = received_files_sql.find_message(tx.db, tx.agent, place.carrier_id)
    if message and (message.verdict != LetterVerdict.TAKEN or message.object_id != place.object_id):
        return LetterVerdict.DENIED  # the file is here already, or is not wanted
    file = received_files_sql.find(tx.db, tx.agent, place.carrier_id)
    if file is None:
        stranger_route = None if state is ContactState.MUTUAL else route
        has_space = _make_space(tx, peer, place, route)
        if not has_space and place.is_optional:
            return LetterVerdict.DENIED  # its message goes on alone
        if not has_space and not message:
            # One that would not fit even an empty inbox must not hold up its message for good.
            if_empty = IntakeFacts(state, changed_at=0, denied=False, usage=InboxUsage(), route=route)
            can_fit = intake.has_space_for_file(if_empty, place.size, is_optional=False)
            return LetterVerdict.LATER if can_fit else LetterVerdict.DENIED
        file = _begin(tx, peer, place, stranger_route, message, tx.wall)
        if not has_space:  # to put it off would hold up the messages that are behind it
            received_files_sql.set_state(tx.db, file, FileState.KEPT)
    is_new = _add_piece(tx, file, piece.letter, tx.wall)
    needs_copy = tx.is_portable and (message is None or message.is_in_inbox)
    if is_new and needs_copy:
        tx.received.append((piece, False))
    if is_new and _check_if_whole(tx, file) and message and not needs_copy:
        _tell_sender(tx, message)
    return LetterVerdict.TAKEN


def keep_room_piece(tx: MessageTransaction, peer: AID, piece: Letter, *, is_member: bool) -> None:
    """Keep a piece of an entry's file. No `done` would free it, so it is not charged to the inbox."""
    place = piece.piece
    assert place is not None
    file = received_files_sql.find(tx.db, tx.agent, place.carrier_id)
    if file is None:
        file = _begin(tx, peer, place, None if is_member else (), message=None, at=tx.wall)
        received_files_sql.set_state(tx.db, file, FileState.ROOM)
    if _add_piece(tx, file, piece, tx.wall):
        _check_if_whole(tx, file)


def restore_piece(tx: MessageTransaction, copy: InboxCopy) -> bool:
    """Take the inbox copy of a piece, and return whether it is new to this run. No quota is applied again."""
    place = copy.letter.piece
    assert place is not None
    peer = copy.sender.aid
    message = received_files_sql.find_message(tx.db, tx.agent, place.carrier_id)
    if message and not message.is_in_inbox:
        return False
    came_at = min(copy.order / 1e6, tx.wall)
    file = received_files_sql.find(tx.db, tx.agent, place.carrier_id)
    if file is None:
        stranger_route = None if tx.peer(peer).state is ContactState.MUTUAL else ()
        file = _begin(tx, peer, place, stranger_route, message, came_at)
    is_new = _add_piece(tx, file, copy.letter, came_at)
    if is_new:
        _check_if_whole(tx, file)
    return is_new


def claim(tx: MessageTransaction, letter: Letter, position: int) -> LetterVerdict:
    """Give a message that has just entered the inbox its file's pieces, and return the message's verdict."""
    attachment = Attachment.decode(letter.attachment) if letter.attachment else None
    file = received_files_sql.find(tx.db, tx.agent, letter.id) if attachment else None
    if attachment is None or file is None:
        return LetterVerdict.TAKEN
    if file.object_id != attachment.ref.id or file.room:
        received_files_sql.remove(tx.db, file)
        return LetterVerdict.TAKEN
    received_files_sql.set_state(tx.db, file, FileState.UNREAD, position)
    tx.has_freed_space |= tx.is_portable
    if not file.is_whole:
        return LetterVerdict.TAKEN
    received_files_sql.set_verdict(tx.db, position, LetterVerdict.TAKEN_WITH_FILE)
    return LetterVerdict.TAKEN_WITH_FILE


def drop(tx: MessageTransaction, carrier_id: str) -> None:
    """Delete the pieces of a message that no consumer is to have."""
    if file := received_files_sql.find(tx.db, tx.agent, carrier_id):
        _remove(tx, [file])


def sweep(tx: MessageTransaction) -> None:
    early_s = EARLY_KEPT_MIN_S if tx.is_portable else EARLY_KEPT_S  # their copies take scarce space
    _remove(tx, received_files_sql.early(tx.db, tx.agent, tx.clock.cutoff(early_s)))
    _remove(tx, received_files_sql.kept(tx.db, tx.agent, tx.wall, tx.clock.cutoff(KEPT_S)))
    _remove_surplus(tx)


def _make_space(tx: MessageTransaction, peer: AID, place: PiecePlace, route: Route) -> bool:
    """Return whether a new file fits, if need be in place of those whose messages have long been awaited."""

    def has_space() -> bool:
        row = tx.peer(peer)
        usage = inbox_sql.usage(tx.db, tx.agent, peer, None if row.state is ContactState.MUTUAL else route)
        facts = IntakeFacts(row.state, row.changed_at, denied=False, usage=usage, route=route)
        if tx.is_portable and received_files_sql.early_bytes(tx.db, tx.agent) >= PORTABLE_EARLY_BYTES_MAX:
            return False
        if tx.is_portable and place.is_optional and _would_crowd_copies(tx, place.size):
            return False
        return intake.has_space_for_file(facts, place.size, is_optional=place.is_optional)

    if has_space():
        return True
    _remove(tx, received_files_sql.early(tx.db, tx.agent, tx.clock.cutoff(EARLY_KEPT_MIN_S)))
    return has_space()


def _would_crowd_copies(tx: MessageTransaction, size: int) -> bool:
    """A file's copies last until its message is done, even if `get` has freed its pieces."""
    carried = received_files_sql.attached_bytes(tx.db, tx.agent, LetterVerdict.TAKEN_WITH_FILE)
    return carried + received_files_sql.early_bytes(tx.db, tx.agent) + size > PORTABLE_OPTIONAL_BYTES_MAX


def _begin(
    tx: MessageTransaction,
    peer: AID,
    place: PiecePlace,
    stranger_route: Route | None,
    message: LoggedMessage | None,
    at: float,
) -> ReceivedFile:
    """Reserve space for all of a file. Its `message` may have come already, by another holder."""
    _remove_surplus(tx)
    charge = intake.file_charge(place.size)
    file = received_files_sql.add(tx.db, tx.agent, peer, place, stranger_route, charge, at)
    if message:
        state = FileState.UNREAD if message.is_in_inbox else FileState.KEPT
        received_files_sql.set_state(tx.db, file, state, message.position)
    return file


def _add_piece(tx: MessageTransaction, file: ReceivedFile, piece: Letter, at: float) -> bool:
    place = piece.piece
    assert place is not None
    is_of_file = (place.object_id, place.size, place.room) == (file.object_id, file.size, file.room)
    return is_of_file and received_files_sql.add_piece(tx.db, file, place.index, piece.body, at)


def _check_if_whole(tx: MessageTransaction, file: ReceivedFile) -> bool:
    """Return whether all the pieces have come, and are right. If they are wrong, they are deleted."""
    if received_files_sql.count_pieces(tx.db, file) < piece_count(file.size):
        return False
    if ObjectHasher(b"".join(received_files_sql.read(tx.db, file))).id != file.object_id:
        _remove(tx, [file])
        return False
    received_files_sql.mark_whole(tx.db, file)
    tx.whole_files.append(file.object_id)
    return True


def _remove_surplus(tx: MessageTransaction) -> None:
    _remove(tx, received_files_sql.surplus(tx.db, tx.agent, KEPT_BYTES_MAX, KEPT_FILES_MAX))


def _remove(tx: MessageTransaction, files: list[ReceivedFile]) -> None:
    for file in files:
        received_files_sql.remove(tx.db, file)
        tx.dropped_files.append(file.carrier_id)
        tx.has_freed_space = True


def _tell_sender(tx: MessageTransaction, message: LoggedMessage) -> None:
    """Owe a second receipt for a message, which says that its file is here."""
    verdict = LetterVerdict.TAKEN_WITH_FILE
    if tx.peer(message.peer).support is LetterSupport.FULL:
        received_files_sql.set_verdict(tx.db, message.position, verdict)
        if outbox_sql.owe(tx.db, tx.agent, message.peer, [LetterReceipt(message.id, verdict)], tx.wall):
            tx.dirty_peers.add(message.peer)


class ReceivedFiles:
    """Acts on each `Objects.get` of one agent: it frees the file's pieces, and tells the file's sender.

    A portable agent would lose the file with its process, so it tells the sender once the message is done.
    """

    def __init__(self, store: MessageStore, blob_store: BlobStore) -> None:
        self._store = store
        self._blob_store = blob_store
        self._untold: dict[str, LoggedMessage] = {}  # in a portable agent's inbox, by their ids
        blob_store.on_got.append(self._handle_got)

    def handle_commit(self, tx: MessageTransaction) -> None:
        for id in tx.whole_files:
            self._blob_store.handle_carried(id)
        for id in tx.finished:
            if message := self._untold.pop(id, None):
                self._store.submit(partial(_tell_sender, message=message), on_loop=True)

    def _handle_got(self, outer: Transaction, got: GotObject) -> None:
        """Another message with the same file is left as it is, since the user's copy may be gone by then."""
        tx = self._store.join(outer)
        _free_pieces(tx, got)
        for message in received_files_sql.messages_with(tx.db, tx.agent, got.id, LetterVerdict.TAKEN):
            if got.source and not message.gave(got.source):
                continue
            if tx.is_portable and message.is_in_inbox:
                tx.after_commit(partial(self._untold.__setitem__, message.id, message))
            else:
                _tell_sender(tx, message)


def _free_pieces(tx: MessageTransaction, got: GotObject) -> None:
    """Delete the pieces that a `get` has made needless, or stop charging for them.

    A bare id does not say which message it is for, so it counts only if a single one has brought the file.
    """

    def is_meant(file: ReceivedFile) -> bool:
        message = received_files_sql.find_message(tx.db, tx.agent, file.carrier_id)
        return message is not None and (got.source is None or message.gave(got.source))

    whole = [file for file in received_files_sql.of_object(tx.db, tx.agent, got.id) if file.is_whole]
    for file in whole:
        # Until our copy is the room's, only these pieces can be passed on to a new member.
        if file.room and got.is_own_copy and file.room in objects_sql.audiences(tx.db, tx.agent, got.id):
            received_files_sql.remove(tx.db, file)
    meant = [file for file in whole if not file.room and is_meant(file)]
    if len(meant) != 1:
        return
    [file] = meant
    if got.is_own_copy or file.state is FileState.KEPT:
        received_files_sql.remove(tx.db, file)
    elif file.state is FileState.UNREAD:
        received_files_sql.set_state(tx.db, file, FileState.READ)
    tx.has_freed_space = True
