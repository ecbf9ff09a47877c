"""The sender's side of a letter: its status, the backlog for one peer, and what is left with holders."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import final

from attrs import evolve, field, frozen

from a2al.core.addresses import Address
from a2al.core.dht.payloads import PAYLOAD_BYTES_MAX
from a2al.core.dht.record_store import NOTES_PER_SIGNER_MAX
from a2al.core.dht.records import SENT_BYTES_MAX, Record, RecordType
from a2al.core.identity.hashes import sha256
from a2al.core.messages import handover
from a2al.core.messages import headers as message_headers
from a2al.core.messages.deadlines import Deadline
from a2al.core.messages.letters import (
    BODIES_BYTES_MAX,
    FULL_KINDS,
    LETTERS_MAX,
    LIFETIME_S,
    MESSAGE_KINDS,
    Batch,
    Letter,
    LetterKind,
    LetterReceipt,
    LetterSupport,
    LetterVerdict,
)
from a2al.core.messages.mailbox import PARCEL_BYTES_MAX, TAG_BYTES, Parcel
from a2al.core.messages.notes import AGE_MAX_S, Sealer, plain_bytes_max

RECEIPTS_PER_NOTE = 8
LETTER_OVERHEAD_BYTES = 40  # in a batch
BATCH_TARGET_S = 4.0  # that sending one batch should take
BATCH_BYTES_MIN = 4096
# By a slower clock, a note would be too old for its recipient before holders let it go.
CLOCK_SLOW_MAX_S = AGE_MAX_S - LIFETIME_S


@final
class DeliveryStatus(StrEnum):
    """How far a message that an agent has sent has got.

    Attributes:
        QUEUED: It is on the sender's disk, and no other node has it.
        STORED: Other nodes hold it for the recipient.
        DELIVERED: The recipient has acknowledged it.
        EXPIRED: Its `ttl` ran out, or the recipient did not acknowledge it in 7 days. It is no longer sent.
        FAILED: It was refused or cannot be delivered, and it is no longer sent.
        CANCELLED: It was withdrawn. No consumer has had it, and none will.
        DEAD: The recipient has set it aside, because its handler kept failing.
    """

    QUEUED = "queued"
    STORED = "stored"
    DELIVERED = "delivered"
    EXPIRED = "expired"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DEAD = "dead"


PROGRESS = (DeliveryStatus.QUEUED, DeliveryStatus.STORED, DeliveryStatus.DELIVERED)  # in their order
WAITING = (DeliveryStatus.QUEUED, DeliveryStatus.STORED)  # still in the outbox
GIVEN_UP = (DeliveryStatus.EXPIRED, DeliveryStatus.FAILED, DeliveryStatus.CANCELLED, DeliveryStatus.DEAD)


def why_refused(kind: LetterKind, verdict: LetterVerdict) -> str:
    """The reason to give the user for a letter that its recipient has refused."""
    if verdict is LetterVerdict.DENIED and kind is LetterKind.CHAT:
        return "the recipient does not have this agent as a contact"
    if verdict is LetterVerdict.DENIED and kind is LetterKind.CANCEL:
        return "the recipient takes no more cancellations from this agent"
    if verdict is LetterVerdict.DENIED:
        return "the recipient takes nothing from this agent"
    return f"the recipient answered {verdict.name.lower()}"


def why_unfit(letter: Letter, support: LetterSupport) -> str | None:
    """The reason why a peer with this support could never take the letter, or None if it could."""
    if support is LetterSupport.FULL:
        return None
    program = "a2ald" if support is LetterSupport.NONE else "release 0.1.0 of a2al-node"
    if letter.expires_at_ms:
        return f"the note has a `ttl`, and the recipient runs {program}, which would ignore that"
    if letter.kind is LetterKind.CANCEL:
        return f"the recipient runs {program}, which cannot cancel a message"
    if letter.kind in FULL_KINDS:
        return f"the recipient runs {program}, which does not know this kind of letter"
    if message_headers.users(letter.headers):
        return f"the message has headers, and the recipient runs {program}, which would drop them"
    return _why_unfit_for_a2ald(letter) if support is LetterSupport.NONE else None


def find_unfit(letters: Iterable["QueuedLetter"], support: LetterSupport) -> dict[str, str]:
    """The reason for each of these letters that `why_unfit` refuses, by its id."""
    if support is LetterSupport.FULL:
        return {}
    reasons = {queued.letter.id: why_unfit(queued.letter, support) for queued in letters}
    return {id: reason for id, reason in reasons.items() if reason}


def _why_unfit_for_a2ald(letter: Letter) -> str | None:
    if letter.kind is not LetterKind.NOTE:
        return None
    limit = plain_bytes_max(letter.type)
    if len(letter.body) > limit:
        return f"the note is {len(letter.body)} bytes, and the recipient runs a2ald, which takes {limit}"
    if letter.attachment:
        return "the note has a file, and the recipient runs a2ald, which takes files only in chat and rooms"
    return None


@frozen
class QueuedLetter:
    """A letter in the outbox.

    Attributes:
        letter: The letter itself.
        position: Its place in the agent's log of letters, which is the order of sending.
        expires_at: When it is given up, in Unix time.
        ttl_s: How long it had left when it was read.
        secret: What the keys that seal it are derived from. It is deleted when the letter leaves the outbox.
        is_stored: Whether holders had it when it was read.
        deadline: The end of the time to live that its user gave it, if any.
    """

    letter: Letter
    position: int
    expires_at: float
    ttl_s: float
    secret: bytes = field(repr=False)
    is_stored: bool = False
    deadline: Deadline | None = None


@frozen
class Backlog:
    """The first of the letters and receipts that are to go to one peer, oldest first."""

    letters: tuple[QueuedLetter, ...]
    receipts: tuple[LetterReceipt, ...]
    has_last_letter: bool

    @property
    def is_empty(self) -> bool:
        return not self.letters and not self.receipts

    @property
    def is_whole(self) -> bool:
        """Whether nothing more waits behind it."""
        return self.has_last_letter and len(self.receipts) < LETTERS_MAX

    @property
    def without_pulls(self) -> list[QueuedLetter]:
        """The letters to leave for a node of ours, which takes no pull from holders."""
        return [queued for queued in self.letters if queued.letter.kind is not LetterKind.PULL]

    def up_to_unfit_message(self) -> "Backlog":
        """Cut it ahead of the first message that release 0.1.0 could not take.

        Letters of `FULL_KINDS` stay, since that release drops a parcel which has one, and is none the worse.
        """
        for index, queued in enumerate(self.letters):
            if queued.letter.kind in MESSAGE_KINDS and why_unfit(queued.letter, LetterSupport.BASIC):
                return Backlog(self.letters[:index], self.receipts, has_last_letter=False)
        return self

    def head(self, bytes_max: int) -> "Backlog":
        """Cut it to the first letter, and as many more as fit."""
        size = 0
        for index, queued in enumerate(self.letters):
            size += queued.letter.size + LETTER_OVERHEAD_BYTES
            if index > 0 and size > bytes_max:
                return Backlog(self.letters[:index], self.receipts, has_last_letter=False)
        return self


class BacklogCache:
    """A copy in memory of a peer's backlog, which saves reading it from disk.

    It holds only a backlog that fits one batch and has no receipts. Tell it of commits in their order.
    """

    def __init__(self) -> None:
        self._letters: dict[str, QueuedLetter] | None = None
        self._bytes = 0

    @property
    def backlog(self) -> Backlog | None:
        """The whole backlog, or None if it must be read from disk."""
        if self._letters is None:
            return None
        return Backlog(tuple(self._letters.values()), (), has_last_letter=True)

    def reset(self, backlog: Backlog) -> None:
        """Start again from what has just been read from disk."""
        self._letters = {} if backlog.is_whole and not backlog.receipts else None
        self._bytes = 0
        for queued in backlog.letters:
            self.add(queued)

    def add(self, queued: QueuedLetter) -> None:
        if self._letters is not None:
            self._letters[queued.letter.id] = queued
            self._bytes += queued.letter.size
            if len(self._letters) > LETTERS_MAX or self._bytes > BODIES_BYTES_MAX:
                self.invalidate()

    def remove(self, id: str) -> None:
        if self._letters and id in self._letters:
            self._bytes -= self._letters.pop(id).letter.size

    def invalidate(self) -> None:
        self._letters = None


class BatchSize:
    """Chooses how many bytes to put in the next batch or page, by how fast the last one went.

    On a slow link batches are small, so that little is lost when one fails and those behind it do not wait
    long. A single item that is larger than `bytes` still goes, by itself.
    """

    def __init__(self, first_bytes: int, bytes_max: int) -> None:
        self.bytes = first_bytes
        self._bytes_max = bytes_max

    def handle_done(self, size: int, took_s: float) -> None:
        fitting = int(size * BATCH_TARGET_S / max(took_s, 0.001))
        if took_s <= BATCH_TARGET_S:
            fitting = max(fitting, self.bytes)  # a small batch says little about the link
        self.bytes = min(max(fitting, BATCH_BYTES_MIN), self._bytes_max)

    def handle_failure(self) -> None:
        self.bytes = max(self.bytes // 4, BATCH_BYTES_MIN)


def is_clock_fit_to_sign(*, steady_s: float, lookups_s: float, slow_by_s: float | None) -> bool:
    """Whether mail for holders may be dated by our wall clock.

    Holders would store a note that its recipient must refuse for its date. The lookups that come before the
    signing give peers time to judge our clock, unless it has been stepped during them.

    Args:
        steady_s: For how long the clock has run without a step.
        lookups_s: How long ago the lookups began.
        slow_by_s: How far peers say that the clock is behind, or None if they have not said.
    """
    return steady_s >= lookups_s and (slow_by_s or 0) <= CLOCK_SLOW_MAX_S


@frozen
class Referral:
    """Word to a peer that the sender's own `mailboxes` have its letters, up to the outbox position `through`.

    The peer releases a referral once it has read one of them. So later letters need a referral of their own.
    """

    mailboxes: tuple[Address, ...]
    through: int

    def as_dht_note(self, sealer: Sealer) -> Record:
        payload = sealer.seal_batch(Batch(mailboxes=self.mailboxes), _receipt_secret(sealer))
        return sealer.sign(RecordType.NOTE, payload, sealer.wall + LIFETIME_S)


class ParcelPacker:
    """Seals one peer's mail into parcels for mailboxes: one for each letter, and few for many receipts.

    A parcel is sealed only when a mailbox is found to lack it, and then once for all of them. `receipts` has
    those that are owed, by the tag of the parcel that they go in.
    """

    def __init__(self, sealer: Sealer, receipts: Sequence[LetterReceipt]) -> None:
        self._sealer = sealer
        self._sealed: dict[bytes, Parcel] = {}
        self.receipts: dict[bytes, tuple[LetterReceipt, ...]] = {}
        for start in range(0, len(receipts), LETTERS_MAX):
            group = tuple(receipts[start : start + LETTERS_MAX])
            name = "".join(f"{receipt.id}{receipt.verdict:d} " for receipt in group)
            self.receipts[self.tag(f"receipts {name}")] = group

    def tag(self, name: str) -> bytes:
        """The tag of the parcel for a letter's id.

        A new key on either side makes a new tag, since the old parcel may no longer be opened.
        """
        return sha256(name.encode() + self._sealer.recipient.key + self._sealer.signer.key.public)[:TAG_BYTES]

    def pack_page(
        self, letters: list[QueuedLetter], held_tags: set[bytes], bytes_max: int
    ) -> tuple[list[QueuedLetter], list[Parcel]]:
        """Return the first letters, as far as one page goes, and the parcels of those that are not held."""
        page: list[Parcel] = []
        size = 0
        for index, queued in enumerate(letters):
            tag = self.tag(queued.letter.id)
            if tag not in held_tags:
                parcel = self._pack_letter(tag, queued)
                size += len(parcel.data)
                if page and size > bytes_max:
                    return letters[:index], page
                page.append(parcel)
        return letters, page

    def digest(self, queued: QueuedLetter) -> bytes:
        """The name by which all holders know a letter's parcel."""
        parcel = self._pack_letter(self.tag(queued.letter.id), queued)
        return handover.digest(self._sealer.signer.aid, parcel.data)

    def pack_receipts(self, tag: bytes) -> Parcel:
        return self._pack(tag, Batch(receipts=self.receipts[tag]), _receipt_secret(self._sealer), LIFETIME_S)

    def pack_referral(self, referral: Referral) -> Parcel:
        tag = self.tag(f"referral {referral.through} {referral.mailboxes}")
        return self._pack(tag, Batch(mailboxes=referral.mailboxes), _receipt_secret(self._sealer), LIFETIME_S)

    def _pack_letter(self, tag: bytes, queued: QueuedLetter) -> Parcel:
        """Seal one letter, without its trace's context if that would make it too large for a mailbox."""
        parcel = self._pack(tag, Batch((queued.letter,)), queued.secret, queued.ttl_s)
        if place := queued.letter.piece:
            del self._sealed[tag]  # it seals alike each time, and an attempt may pass any number of files
            return evolve(parcel, file_bytes_after=place.size - place.span.stop)
        if len(parcel.data) > PARCEL_BYTES_MAX and (smaller := queued.letter.without_trace()):
            del self._sealed[tag]
            return self._pack(tag, Batch((smaller,)), queued.secret, queued.ttl_s)
        return parcel

    def _pack(self, tag: bytes, batch: Batch, secret: bytes, ttl_s: float) -> Parcel:
        if tag not in self._sealed:
            payload = self._sealer.seal_batch(batch, secret)
            record = self._sealer.sign(RecordType.PARCEL, payload, self._sealer.wall + ttl_s)
            self._sealed[tag] = Parcel(tag, record.ttl_s, record.encode())
        return self._sealed[tag]


@frozen
class DhtNotes:
    """Notes for the DHT in the order to store them, with the ids of their letters and their receipts."""

    records: tuple[Record, ...] = ()
    ids: tuple[str, ...] = ()
    receipts: tuple[LetterReceipt, ...] = ()


def dht_notes_for_ours(sealer: Sealer, backlog: Backlog) -> DhtNotes:
    """Seal the start of a backlog as notes for a peer that runs our node.

    Only the oldest letter goes, and the next after its receipt, because a2ald holders show only the latest
    note or two. Receipts are stored last, since the letter is stored again and they are not.
    """
    records: list[Record] = []
    ids: list[str] = []
    if backlog.letters:
        oldest = backlog.letters[0]
        payload = sealer.seal_batch(Batch((oldest.letter,)), oldest.secret)
        record = _sign_if_it_fits(sealer, payload, oldest.ttl_s)
        if record is None and (smaller := oldest.letter.without_trace()):
            payload = sealer.seal_batch(Batch((smaller,)), oldest.secret)
            record = _sign_if_it_fits(sealer, payload, oldest.ttl_s)
        if record:
            records.append(record)
            ids.append(oldest.letter.id)
    receipts = backlog.receipts[:RECEIPTS_PER_NOTE]
    if receipts:
        payload = sealer.seal_batch(Batch(receipts=receipts), _receipt_secret(sealer))
        records.append(sealer.sign(RecordType.NOTE, payload, sealer.wall + LIFETIME_S))
    return DhtNotes(tuple(records), tuple(ids), receipts)


def dht_notes_for_a2ald(sealer: Sealer, letters: Sequence[QueuedLetter], rotation: int) -> DhtNotes:
    """Seal as many letters as holders keep, as notes for a peer that runs a2ald.

    The first of them is stored last, where it is sure to be seen. a2ald acknowledges nothing that it gets
    this way, so each `rotation` begins one letter further on. A ding stands in for a chat message that is too
    large.
    """
    records: list[Record] = []
    ids: list[str] = []
    start = rotation % len(letters) if letters else 0
    for queued in [*letters[start:], *letters[:start]][:NOTES_PER_SIGNER_MAX]:
        record = _sign_if_it_fits(sealer, sealer.seal_plain(queued.letter, queued.secret), queued.ttl_s)
        if record is None:
            if queued.letter.kind is LetterKind.CHAT:
                ding = sealer.seal_plain(evolve(queued.letter, kind=LetterKind.DING), queued.secret)
                records.append(sealer.sign(RecordType.NOTE, ding, sealer.wall + queued.ttl_s))
            break
        records.append(record)
        ids.append(queued.letter.id)
    return DhtNotes(tuple(reversed(records)), tuple(ids))


def _receipt_secret(sealer: Sealer) -> bytes:
    """What seals receipts and referrals, which have no stored secret as letters have."""
    return sha256(b"a2al-receipt\0" + sealer.signer.key.seed + repr(sealer.wall).encode())


def _sign_if_it_fits(sealer: Sealer, payload: bytes, ttl_s: float) -> Record | None:
    """Return None for a note that is too large for a holder to return. It would hide all those before it."""
    record = sealer.sign(RecordType.NOTE, payload, sealer.wall + ttl_s)
    if len(payload) > PAYLOAD_BYTES_MAX or len(record.encode()) > SENT_BYTES_MAX:
        return None
    return record
