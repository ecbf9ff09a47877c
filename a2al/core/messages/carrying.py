"""The sender's rules for small files: which letters carry one, and which pieces go in the next batch or page.

Pieces are never in the outbox. They are cut from the file whenever their carrier is about to leave, so a
carrier can always go without them.
"""

from collections.abc import Callable, Container, Iterator, Sequence

from attrs import evolve

from a2al.core.machine import Instant
from a2al.core.messages.delivery import LETTER_OVERHEAD_BYTES, QueuedLetter
from a2al.core.messages.letters import BODIES_BYTES_MAX, Letter, LetterKind, LetterReceipt, LetterVerdict
from a2al.core.messages.pieces import FILE_BYTES_MAX, PiecePlace, piece_count
from a2al.core.objects.refs import Attachment
from a2al.core.rooms.letters import EntriesLetter

PROGRESS_KEPT_S = 300.0  # well within the time for which a recipient keeps pieces that lack their carrier
_PLACE_BYTES = 48  # that a piece's place takes in a batch


def places(letter: Letter) -> list[PiecePlace]:
    """The places of the pieces that a letter carries. It has none unless it refers to a small file."""
    attachment = Attachment.decode(letter.attachment) if letter.attachment else None
    if attachment is None or attachment.ref.size is None or attachment.ref.size > FILE_BYTES_MAX:
        return []
    size = attachment.ref.size
    room = EntriesLetter.decode(letter.body).room if letter.kind is LetterKind.ENTRIES else b""
    return [PiecePlace(letter.id, attachment.ref.id, size, index, room) for index in range(piece_count(size))]


def with_pieces(
    letters: Sequence[QueuedLetter], is_wanted: Callable[[PiecePlace], bool], bytes_max: int, count_max: int
) -> list[QueuedLetter]:
    """Put the wanted pieces ahead of their carriers, and cut the list to its first and as many more as fit.

    The pieces have no bodies yet.
    """
    fitting: list[QueuedLetter] = []
    bodies_bytes = 0
    overhead_bytes = 0
    for queued in _interleaved(letters, is_wanted):
        place = queued.letter.piece
        bodies_bytes += len(place.span) if place else queued.letter.size
        overhead_bytes += LETTER_OVERHEAD_BYTES + (_PLACE_BYTES if place else 0)
        is_over = bodies_bytes > BODIES_BYTES_MAX or bodies_bytes + overhead_bytes > bytes_max
        if fitting and (is_over or len(fitting) == count_max):
            break
        fitting.append(queued)
    return fitting


def as_optional(letters: Sequence[QueuedLetter], with_holders: Container[str]) -> list[QueuedLetter]:
    """Mark the pieces as optional, except those of the messages whose files are `with_holders`."""

    def marked(queued: QueuedLetter) -> QueuedLetter:
        place = queued.letter.piece
        if place is None or place.room or place.carrier_id in with_holders:
            return queued
        return evolve(queued, letter=evolve(queued.letter, piece=evolve(place, is_optional=True)))

    return list(map(marked, letters))


def without_pieces(letters: Sequence[QueuedLetter]) -> list[QueuedLetter]:
    return [queued for queued in letters if queued.letter.piece is None]


def _interleaved(
    letters: Sequence[QueuedLetter], is_wanted: Callable[[PiecePlace], bool]
) -> Iterator[QueuedLetter]:
    for queued in letters:
        carrier = queued.letter
        for place in filter(is_wanted, places(carrier)):
            piece = Letter(
                place.letter_id,
                LetterKind.PIECE,
                carrier.seq,
                carrier.sent_at_ms,
                salt=carrier.salt,
                piece=place,
            )
            yield evolve(queued, letter=piece, deadline=None)
        yield queued


class PieceProgress:
    """How many pieces of the oldest carrier a recipient has answered, on a connection."""

    def __init__(self) -> None:
        self._carrier_id = ""
        self._next_index = 0
        self._answered_at = 0.0

    def is_wanted(self, place: PiecePlace, now: Instant) -> bool:
        is_known = place.carrier_id == self._carrier_id and now.mono < self._answered_at + PROGRESS_KEPT_S
        return not is_known or place.index >= self._next_index

    def handle_receipts(
        self, letters: Sequence[QueuedLetter], receipts: Sequence[LetterReceipt], now: Instant
    ) -> None:
        """Take the answer to a batch. Once one piece of a file is refused, the others are not sent."""
        for queued, receipt in zip(letters, receipts, strict=False):
            place = queued.letter.piece
            if place and receipt.verdict is not LetterVerdict.LATER:
                self._carrier_id = place.carrier_id
                self._next_index = (
                    piece_count(place.size) if receipt.verdict is LetterVerdict.DENIED else place.index + 1
                )
                self._answered_at = now.mono
