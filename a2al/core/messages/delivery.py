"""How far a letter has got, and which letters may wait in the DHT."""

from collections.abc import Sequence
from enum import StrEnum
from typing import final

from attrs import evolve, field, frozen

from a2al.core.dht.payloads import PAYLOAD_BYTES_MAX
from a2al.core.dht.record_store import NOTES_PER_SIGNER_MAX
from a2al.core.dht.records import SENT_BYTES_MAX, Record, RecordType
from a2al.core.identity.hashes import sha256
from a2al.core.messages.letters import (
    BODIES_BYTES_MAX,
    LETTERS_MAX,
    LIFETIME_S,
    Batch,
    Kind,
    Letter,
    Receipt,
    Verdict,
)
from a2al.core.messages.notes import Sealer, plain_bytes_max

RECEIPTS_PER_NOTE = 8
LETTER_OVERHEAD_BYTES = 40  # in a batch


@final
class DeliveryStatus(StrEnum):
    """`stored`: other nodes hold the message. `delivered`: the recipient has acknowledged it."""

    QUEUED = "queued"
    STORED = "stored"
    DELIVERED = "delivered"
    EXPIRED = "expired"
    FAILED = "failed"


PROGRESS = (DeliveryStatus.QUEUED, DeliveryStatus.STORED, DeliveryStatus.DELIVERED)
WAITING = (DeliveryStatus.QUEUED, DeliveryStatus.STORED)
GIVEN_UP = (DeliveryStatus.EXPIRED, DeliveryStatus.FAILED)


@frozen
class Queued:
    """A letter in the outbox. It is sealed by way of `secret`, which goes when it leaves.

    `ttl_s` is how long it had left when it was read.
    """

    letter: Letter
    position: int
    expires_at: float
    ttl_s: float
    secret: bytes = field(repr=False)
    is_stored: bool = False


@frozen
class Backlog:
    """What is to go to one peer, oldest first."""

    letters: tuple[Queued, ...]
    receipts: tuple[Receipt, ...]
    has_last_letter: bool

    @property
    def is_whole(self) -> bool:
        """Whether nothing more waits behind it."""
        return self.has_last_letter and len(self.receipts) < LETTERS_MAX

    def head(self, bytes_max: int) -> "Backlog":
        """The first letter, and as many more as fit."""
        for count, queued in enumerate(self.letters):
            bytes_max -= queued.letter.size + LETTER_OVERHEAD_BYTES
            if count and bytes_max < 0:
                return Backlog(self.letters[:count], self.receipts, has_last_letter=False)
        return self


class BacklogCache:
    """A copy of a short backlog, which saves reading it from disk. Tell it of commits in their order."""

    def __init__(self) -> None:
        self._letters: dict[str, Queued] | None = None
        self._bytes = 0

    @property
    def backlog(self) -> Backlog | None:
        return (
            None
            if self._letters is None
            else Backlog(tuple(self._letters.values()), (), has_last_letter=True)
        )

    def reset(self, backlog: Backlog) -> None:
        self._letters, self._bytes = {} if backlog.is_whole and not backlog.receipts else None, 0
        for queued in backlog.letters:
            self.add(queued)

    def add(self, queued: Queued) -> None:
        if self._letters is not None:
            self._letters[queued.letter.id] = queued
            self._bytes += queued.letter.size
            if len(self._letters) > LETTERS_MAX or self._bytes > BODIES_BYTES_MAX:
                self.forget()

    def remove(self, id: str) -> None:
        if self._letters and (queued := self._letters.pop(id, None)):
            self._bytes -= queued.letter.size

    def forget(self) -> None:
        self._letters = None


@frozen
class Posting:
    """Notes for the DHT, in the order to store them, and what they carry."""

    records: tuple[Record, ...]
    ids: tuple[str, ...]
    receipts: tuple[Receipt, ...] = ()


def why_refused(kind: Kind, verdict: Verdict) -> str:
    if verdict is Verdict.DENIED and kind is Kind.CHAT:
        return "the recipient does not have this agent as a contact"
    if verdict is Verdict.DENIED:
        return "the recipient takes nothing from this agent"
    return f"the recipient answered {verdict.name.lower()}"


def why_unfit_for_a2ald(letter: Letter) -> str | None:
    if letter.kind is Kind.NOTE and len(letter.body) > (limit := plain_bytes_max(letter.type)):
        return f"the note is {len(letter.body)} bytes, and the recipient runs a2ald, which takes {limit}"
    if letter.kind is Kind.NOTE and letter.attachment:
        return "the note has a file, and the recipient runs a2ald, which takes files only in chat and rooms"
    return None


def post_for_ours(sealer: Sealer, backlog: Backlog) -> Posting:
    """Only the oldest letter goes, and the next after its receipt, because a2ald holders show only the
    latest note or two. Receipts are stored last, since the letter is stored again and they are not.
    """
    records, ids, receipts = [], [], backlog.receipts[:RECEIPTS_PER_NOTE]
    for queued in backlog.letters[:1]:
        if record := _fitted(sealer, sealer.batch(Batch((queued.letter,)), queued.secret), queued.ttl_s):
            records.append(record)
            ids.append(queued.letter.id)
    if receipts:
        payload = sealer.batch(Batch(receipts=receipts), receipt_secret(sealer))
        records.append(sealer.sign(RecordType.NOTE, payload, sealer.wall + LIFETIME_S))
    return Posting(tuple(records), tuple(ids), receipts)


def post_for_a2ald(sealer: Sealer, letters: Sequence[Queued], turn: int) -> Posting:
    """As many as holders keep, with the first of them stored last, where it is sure to be seen.

    a2ald acknowledges nothing that it gets this way, so each `turn` begins one letter further on. A ding
    stands in for a chat message that is too large.
    """
    records, ids, start = [], [], turn % (len(letters) or 1)
    for queued in [*letters[start:], *letters[:start]][:NOTES_PER_SIGNER_MAX]:
        letter, secret = queued.letter, queued.secret
        if record := _fitted(sealer, sealer.plain(letter, secret), queued.ttl_s):
            records.append(record)
            ids.append(letter.id)
            continue
        ding = sealer.plain(evolve(letter, kind=Kind.DING), secret)
        if letter.kind is Kind.CHAT:
            records.append(sealer.sign(RecordType.NOTE, ding, sealer.wall + queued.ttl_s))
        break
    return Posting(tuple(reversed(records)), tuple(ids))


def receipt_secret(sealer: Sealer) -> bytes:
    return sha256(b"a2al-receipt\0" + sealer.signer.key.seed + repr(sealer.wall).encode())


def _fitted(sealer: Sealer, payload: bytes, ttl_s: float) -> Record | None:
    """A note that a holder could not return would hide all those before it."""
    record = sealer.sign(RecordType.NOTE, payload, sealer.wall + ttl_s)
    return record if len(payload) <= PAYLOAD_BYTES_MAX and len(record.encode()) <= SENT_BYTES_MAX else None
