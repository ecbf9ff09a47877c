"""Letters, which are what one agent sends another through its outbox, and their format between our nodes.

A letter's id is a hash of its two parties and of values that its sender chose. So the id is the same on every
path, and no sender can take another's.
"""

from enum import IntEnum
from typing import Self, TypeVar

from attrs import evolve, field, frozen

from a2al.core import cbor
from a2al.core.addresses import Address
from a2al.core.dht.payloads import read_mailboxes, write_mailboxes
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.messages import headers as message_headers
from a2al.core.messages.pieces import PiecePlace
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
INT64_MAX = 2**63 - 1

# Two values of a note's `type` that a2ald gives a meaning to.
TEXT_NOTE = 3
ENVELOPE_NOTE = 4  # the body is an envelope: a chat message or a contact action


class LetterKind(IntEnum):
    """What a letter is for. The numbers are sent and stored."""

    NOTE = 1
    CHAT = 2
    REQUEST = 3  # to become contacts
    ACCEPT = 4
    REFUSE = 5  # or withdraw a request, or remove a contact
    DING = 6  # a2ald's name for "I hold messages for you"
    PULL = 7  # a2ald's name for "send what you hold"
    CANCEL = 8  # withdraws a message
    OUTCOME = 9  # says what became of a message that no consumer finished
    ENTRIES = 10  # of a room, for a member that is away
    PIECE = 11  # of a small file


MESSAGE_KINDS = (LetterKind.NOTE, LetterKind.CHAT)  # the kinds that users see
FULL_KINDS = (LetterKind.CANCEL, LetterKind.OUTCOME, LetterKind.ENTRIES, LetterKind.PIECE)


class LetterSupport(IntEnum):
    """How much of this format a peer takes. The numbers are stored."""

    NONE = 0  # a2ald, which has forms of its own for notes, chat and contact actions
    BASIC = 1  # release 0.1.0, which refuses a whole batch that has one of `FULL_KINDS`
    FULL = 2
    IN_DOUBT = 3  # `BASIC` when last seen, with no record to say whether it still is. It is never stored

    @classmethod
    def of(cls, *, takes_letters: bool, takes_all: bool) -> "LetterSupport":
        if not takes_letters:
            return cls.NONE
        return cls.FULL if takes_all else cls.BASIC


class LetterVerdict(IntEnum):
    """A recipient's answer to one letter. The first five are a2ald's result codes."""

    TAKEN = 1
    PENDING = 2  # a request waits for the recipient's user
    DENIED = 3
    NEEDS_WORK = 4  # a request lacks its proof of work
    LATER = 5  # the sender should try again, usually because the inbox is full
    ADMITTED = 16  # a request has made the two contacts
    INVITE_USED = 17
    INVITE_EXPIRED = 18
    INVITE_UNKNOWN = 19
    # Each of these four is about a message. It answers either that message, or a letter that cancels it.
    CANCELLED = 20  # no consumer has had it, and none will
    EXPIRED = 21  # its time to live ran out
    TOO_LATE = 22  # a consumer has had it
    DROPPED = 23  # this run hands it to no consumer, and cannot tell whether another run does
    # These two answer a letter of entries.
    NOT_KEPT = 24  # an agent with no data folder has read it, and left it with its holders for its next run
    NO_SPACE = 25  # too much is kept for rooms that the recipient has not joined
    TAKEN_WITH_FILE = 28  # the recipient has the message's file too. It may follow `TAKEN`

    @property
    def acknowledges(self) -> bool:
        """Whether the letter counts as delivered."""
        return self in (
            LetterVerdict.TAKEN,
            LetterVerdict.PENDING,
            LetterVerdict.ADMITTED,
            LetterVerdict.TAKEN_WITH_FILE,
        )


@frozen
class Letter:
    """One message or contact action.

    `sentence` picks one sentence of the message that `reply_to` names. `attachment` is the JSON by which a
    message refers to a file. `headers` is the JSON of a message's headers, if it has any. A note that has
    `expires_at_ms` has a time to live, which the module `ttl` explains.
    """

    id: str
    kind: LetterKind
    seq: int
    sent_at_ms: int
    body: bytes = field(default=b"", repr=False)
    type: int = 0
    reply_to: str | None = None
    sentence: int | None = None
    attachment: str | None = None
    salt: bytes = field(default=b"", repr=False)
    headers: str | None = field(default=None, repr=False)
    piece: PiecePlace | None = None  # if it is one
    expires_at_ms: int = field(default=0, kw_only=True)
    ttl_ms: int = field(default=0, kw_only=True)

    @property
    def size(self) -> int:
        """The bytes of its body, its attachment and its headers."""
        size = len(self.body)
        if self.attachment:
            size += len(self.attachment.encode())
        if self.headers:
            size += len(self.headers.encode())
        return size

    def without_trace(self) -> Self | None:
        """The letter with only its user's headers, or None if it has no others."""
        headers = message_headers.encode(message_headers.users(self.headers))
        return None if headers == self.headers else evolve(self, headers=headers)

    def fields(self) -> dict[int, object]:
        """The letter as a CBOR map. The id is left out, since the recipient works it out."""
        reply_to = bytes.fromhex(self.reply_to or "")
        optional = {
            5: self.body,
            6: self.type,
            7: reply_to,
            8: self.sentence,
            9: self.attachment,
            10: self.headers,
            13: self.piece.fields() if self.piece else None,
            11: self.expires_at_ms,
            12: self.ttl_ms,
        }
        return {1: int(self.kind), 2: self.seq, 3: self.salt, 4: self.sent_at_ms} | cbor.sparse(optional)

    @classmethod
    def read(cls, fields: cbor.Fields, sender: AID, recipient: AID) -> Self:
        kind = _enum_member(LetterKind, fields.uint(1))
        seq = fields.uint(2)
        salt = fields.sized(3, SALT_BYTES)
        body = fields.get(5, bytes, b"")
        file = Attachment.decode(fields.get(9, str)) if 9 in fields else None
        has_headers = 10 in fields and kind in MESSAGE_KINDS
        bytes_max = NOTE_BYTES_MAX if kind is LetterKind.NOTE or kind in FULL_KINDS else CHAT_BYTES_MAX
        if len(body) > bytes_max:
            raise Malformed("the letter is too large")
        id = letter_id(sender, recipient, seq, salt)
        if kind is LetterKind.PIECE:
            place = PiecePlace.read(fields.map(13), id, body)
            return cls(place.letter_id, kind, seq, fields.uint(4, INT64_MAX), body, salt=salt, piece=place)
        return cls(
            id=id,
            kind=kind,
            seq=seq,
            sent_at_ms=fields.uint(4, INT64_MAX),
            body=body,
            type=fields.uint(6, 255, 0),
            reply_to=fields.sized(7, 16, 32).hex() if 7 in fields else None,
            sentence=fields.uint(8, SENTENCE_MAX, 0) or None,
            attachment=file.encode() if file else None,
            salt=salt,
            expires_at_ms=fields.uint(11, INT64_MAX, 0) if kind is LetterKind.NOTE else 0,
            ttl_ms=fields.uint(12, 1000 * LIFETIME_S, 0),
            headers=message_headers.checked(fields.raw[10]) if has_headers else None,
        )


@frozen
class LetterReceipt:
    """A recipient's verdict on the letter that has this id."""

    id: str
    verdict: LetterVerdict

    @classmethod
    def read(cls, fields: cbor.Fields) -> Self:
        return cls(fields.sized(1, 16).hex(), _enum_member(LetterVerdict, fields.uint(2)))


@frozen
class Batch:
    """What travels together to one peer: letters in the order sent, and receipts for the peer's letters.

    A batch that has `mailboxes` is a *referral*, and has nothing else. It says that letters wait at those.
    """

    letters: tuple[Letter, ...] = ()
    receipts: tuple[LetterReceipt, ...] = ()
    mailboxes: tuple[Address, ...] = ()

    def fields(self) -> dict[int, object]:
        receipts = [{1: bytes.fromhex(receipt.id), 2: int(receipt.verdict)} for receipt in self.receipts]
        letters = [letter.fields() for letter in self.letters]
        return cbor.sparse({1: letters, 2: receipts, 3: True, 4: write_mailboxes(self.mailboxes)})

    @classmethod
    def read(cls, fields: cbor.Fields, sender: AID, recipient: AID) -> Self:
        letters = fields.maps(1)
        receipts = fields.maps(2)
        if max(len(letters), len(receipts)) > LETTERS_MAX:
            raise Malformed("the batch is too long")
        batch = cls(
            tuple(Letter.read(letter, sender, recipient) for letter in letters),
            tuple(LetterReceipt.read(receipt) for receipt in receipts),
            mailboxes=() if letters or receipts else read_mailboxes(fields.raw.get(4)),
        )
        if sum(len(letter.body) for letter in batch.letters) > BODIES_BYTES_MAX:
            raise Malformed("the batch is too large")
        return batch


def support_of_sender(batch: cbor.Fields) -> LetterSupport:
    """Which letters the writer of a batch takes. Release 0.1.0 does not write the key that says so."""
    return LetterSupport.FULL if 3 in batch else LetterSupport.BASIC


def letter_id(sender: AID, recipient: AID, seq: int, salt: bytes) -> str:
    return sha256(b"a2al-letter\0" + bytes(sender) + bytes(recipient) + seq.to_bytes(8) + salt)[:16].hex()


def frame(fields: dict[int, object]) -> bytes:
    """Encode a request for a stream between our nodes: its length, and then a CBOR map.

    The answer needs no length, because it is one map and then the end of the stream.
    """
    data = cbor.encode(fields)
    return len(data).to_bytes(4) + data


def _enum_member(enum: type[E], number: int) -> E:
    try:
        return enum(number)
    except ValueError as error:
        raise Malformed(str(error)) from error
