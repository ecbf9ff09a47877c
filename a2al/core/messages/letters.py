"""Letters: whatever one agent sends another through its outbox, and the form they take between our nodes.

A letter's id is a hash of its two parties and of what its sender chose, so it is the same on every path,
and no sender can take another's.
"""

from enum import IntEnum
from typing import Self, TypeVar

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.objects.refs import Attachment

E = TypeVar("E", bound=IntEnum)

MAGIC = b"a2lt"
NOTE_BYTES_MAX = 65_536
CHAT_BYTES_MAX = 16_371  # as JSON, which is all that a2ald takes
LETTERS_MAX = 256  # in one batch, and as many receipts
BODIES_BYTES_MAX = 128 * 1024  # in one batch
BATCH_BYTES_MAX = BODIES_BYTES_MAX + 160 * LETTERS_MAX
ANSWER_BYTES_MAX = 32 * LETTERS_MAX
LIFETIME_S = 7 * 24 * 3600
SALT_BYTES = 8
SENTENCE_MAX = 65_535
TEXT_NOTE = 3
ENVELOPE_NOTE = 4
INT64_MAX = 2**63 - 1


class Kind(IntEnum):
    NOTE = 1
    CHAT = 2
    REQUEST = 3
    ACCEPT = 4
    REFUSE = 5  # or withdraw, or remove
    DING = 6  # "I hold messages for you"
    PULL = 7  # "send what you hold"


MESSAGES = (Kind.NOTE, Kind.CHAT)  # the kinds that users see


class Verdict(IntEnum):
    """What a recipient makes of a letter. The first five are a2ald's result codes."""

    TAKEN = 1
    PENDING = 2
    DENIED = 3
    NEEDS_WORK = 4
    LATER = 5
    ADMITTED = 16  # a request, and the two are now contacts
    INVITE_USED = 17
    INVITE_EXPIRED = 18
    INVITE_UNKNOWN = 19

    @property
    def acknowledges(self) -> bool:
        return self in (Verdict.TAKEN, Verdict.PENDING, Verdict.ADMITTED)


@frozen
class Letter:
    """`attachment` is the JSON by which a message refers to a file."""

    id: str
    kind: Kind
    seq: int
    sent_at_ms: int
    body: bytes = field(default=b"", repr=False)
    type: int = 0
    reply_to: str | None = None
    sentence: int | None = None
    attachment: str | None = None
    salt: bytes = field(default=b"", repr=False)

    @property
    def size(self) -> int:
        return len(self.body) + (len(self.attachment.encode()) if self.attachment else 0)

    def fields(self) -> dict[int, object]:
        reply_to = bytes.fromhex(self.reply_to or "")
        optional = {5: self.body, 6: self.type, 7: reply_to, 8: self.sentence, 9: self.attachment}
        return {1: int(self.kind), 2: self.seq, 3: self.salt, 4: self.sent_at_ms} | cbor.sparse(optional)

    @classmethod
    def read(cls, fields: cbor.Fields, sender: AID, recipient: AID) -> Self:
        kind, seq, salt = _member(Kind, fields.uint(1)), fields.uint(2), fields.sized(3, SALT_BYTES)
        body, file = fields.get(5, bytes, b""), Attachment.decode(fields.get(9, str)) if 9 in fields else None
        if len(body) > (NOTE_BYTES_MAX if kind is Kind.NOTE else CHAT_BYTES_MAX):
            raise Malformed("the letter is too large")
        return cls(
            letter_id(sender, recipient, seq, salt),
            kind,
            seq,
            fields.uint(4, INT64_MAX),
            body,
            type=fields.uint(6, 255, 0),
            reply_to=fields.sized(7, 16, 32).hex() if 7 in fields else None,
            sentence=fields.uint(8, SENTENCE_MAX, 0) or None,
            attachment=file.encode() if file else None,
            salt=salt,
        )


@frozen
class Receipt:
    id: str
    verdict: Verdict


@frozen
class Batch:
    """Letters in the order sent, and receipts for letters that came the other way."""

    letters: tuple[Letter, ...] = ()
    receipts: tuple[Receipt, ...] = ()

    def fields(self) -> dict[int, object]:
        receipts = [{1: bytes.fromhex(receipt.id), 2: int(receipt.verdict)} for receipt in self.receipts]
        return cbor.sparse({1: [letter.fields() for letter in self.letters], 2: receipts})

    @classmethod
    def read(cls, fields: cbor.Fields, sender: AID, recipient: AID) -> Self:
        letters, receipts = fields.maps(1), fields.maps(2)
        if max(len(letters), len(receipts)) > LETTERS_MAX:
            raise Malformed("the batch is too long")
        batch = cls(
            tuple(Letter.read(letter, sender, recipient) for letter in letters),
            tuple(Receipt(item.sized(1, 16).hex(), _member(Verdict, item.uint(2))) for item in receipts),
        )
        if sum(len(letter.body) for letter in batch.letters) > BODIES_BYTES_MAX:
            raise Malformed("the batch is too large")
        return batch


def letter_id(sender: AID, recipient: AID, seq: int, salt: bytes) -> str:
    return sha256(b"a2al-letter\0" + bytes(sender) + bytes(recipient) + seq.to_bytes(8) + salt)[:16].hex()


def frame(fields: dict[int, object]) -> bytes:
    """A request on a stream of our own: its length, and a CBOR map. The answer is a map and the end."""
    data = cbor.encode(fields)
    return len(data).to_bytes(4) + data


def _member(kind: type[E], number: int) -> E:
    try:
        return kind(number)
    except ValueError as error:
        raise Malformed(str(error)) from error
