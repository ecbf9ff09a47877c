"""The format of an inbox copy: a message that an agent with no data folder leaves with its own holders.

A copy is a parcel from the agent to itself, so any mailbox holds it as it would any other. It names the
message's sender, and the agent's own signature is all that vouches for that.
"""

from collections.abc import Sequence
from typing import Self

from attrs import evolve, frozen

from a2al.core import cbor
from a2al.core.dht.records import Record, RecordType
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, DelegationVerifier
from a2al.core.identity.keys import Signer, SigningKey
from a2al.core.messages import handover, notes
from a2al.core.messages.letters import INT64_MAX, LIFETIME_S, SALT_BYTES, Letter, LetterKind, LetterSupport
from a2al.core.messages.mailbox import PARCEL_BYTES_MAX, Parcel

_COPY_KEY = 17  # in a plaintext that holds a copy
_COUNT_MAX = 2**32


class SealedToOtherKey(Malformed):
    """A copy was made by this agent, under a key that it does not have now."""


@frozen
class InboxCopy:
    """A message that an agent has received, with what a later run needs to put it in the inbox again.

    Attributes:
        letter: The message, or a piece of its file.
        sender: Its sender's key, to which an answer can be sealed.
        support: Which letters the sender takes.
        is_contact: Whether it is chat from an agent that is still a contact.
        order: A number that rises with each message that enters the inbox, across runs too.
        done_until: If this is not 0, the message is done, and the copy has only its id. The DHT has the
            message until this Unix time, and the copy keeps a later run from taking it from there again.
        suspicion: What `Inbox.consume` is to take the message's suspicion for, if this run ends now.
        failures: Likewise, its count of failed attempts.
    """

    letter: Letter
    sender: Delegation
    support: LetterSupport
    is_contact: bool
    order: int = 0
    done_until: int = 0
    suspicion: int = 0
    failures: int = 0

    def as_done(self, until: int) -> Self:
        letter = Letter(self.letter.id, LetterKind.NOTE, seq=0, sent_at_ms=0)
        return evolve(self, letter=letter, is_contact=False, done_until=until)

    def fields(self) -> dict[int, object]:
        # A message from a2ald breaks the rules for a letter's id, salt, date and size of chat. So it is
        # written as a note that keeps them, and the true values follow.
        letter = self.letter
        as_note = evolve(letter, kind=LetterKind.NOTE, sent_at_ms=0, salt=bytes(SALT_BYTES))
        required = {
            1: (letter if letter.piece else as_note).fields(),
            2: bytes.fromhex(letter.id),
            3: letter.sent_at_ms,
            4: self.order,
            5: bytes(self.sender.aid),
            6: self.sender.key,
            7: self.sender.issued_at,
        }
        optional = {
            8: self.sender.expires_at,
            9: letter.kind is LetterKind.CHAT,
            10: int(self.support),
            11: self.is_contact,
            12: self.done_until,
            15: self.suspicion,
            16: self.failures,
        }
        return required | cbor.sparse(optional)

    @classmethod
    def read(cls, fields: cbor.Fields, recipient: AID) -> Self:
        try:
            sender = AID(fields.get(5, bytes))
        except InvalidAID as error:
            raise Malformed(str(error)) from error
        sent_at_ms = fields.get(3, int)
        if abs(sent_at_ms) > INT64_MAX:
            raise Malformed("the copy's date is out of range")
        letter = Letter.read(fields.map(1), sender, recipient)
        if not letter.piece:
            kind = LetterKind.CHAT if fields.get(9, bool, False) else LetterKind.NOTE
            letter = evolve(letter, id=fields.sized(2, 16, 32).hex(), kind=kind, sent_at_ms=sent_at_ms)
        key = Delegation(sender, fields.sized(6, 32), fields.uint(7, INT64_MAX), fields.uint(8, default=0))
        return cls(
            letter,
            key,
            support=LetterSupport(fields.uint(10, LetterSupport.FULL, 0)),
            is_contact=fields.get(11, bool, False),
            order=fields.uint(4, INT64_MAX),
            done_until=fields.uint(12, INT64_MAX, 0),
            suspicion=fields.uint(15, _COUNT_MAX, 0),
            failures=fields.uint(16, _COUNT_MAX, 0),
        )


@frozen
class FetchedCopy:
    """A copy that a holder has sent back: what it says, its parcel, and when and by which key it was made."""

    copy: InboxCopy
    parcel: Parcel
    signed_at: int
    signing_key: bytes


def seal(copy: InboxCopy, signer: Signer, secret: bytes, wall: float) -> Parcel:
    """Make a copy's parcel. Its tag is its digest, as it is wherever holders hand it on.

    A trace's context is left out if it would make it too large for a mailbox, as its sender would do.
    """
    sealer = notes.Sealer(signer, Delegation(signer.aid, signer.key.public, 0), wall)
    payload = sealer.seal({_COPY_KEY: copy.fields()}, secret)
    data = sealer.sign(RecordType.PARCEL, payload, wall + LIFETIME_S).encode()
    if len(data) > PARCEL_BYTES_MAX and (smaller := copy.letter.without_trace()):
        return seal(evolve(copy, letter=smaller), signer, secret, wall)
    return Parcel(handover.digest(signer.aid, data), LIFETIME_S, data)


def is_copy(record: Record, agent: AID) -> bool:
    """Whether a record claims to be one of this agent's copies. It leaves no other parcel for itself."""
    return record.type == RecordType.PARCEL and record.aid == agent


def unseal(
    data: bytes, agent: AID, keys: Sequence[SigningKey], verifier: DelegationVerifier, wall: float
) -> FetchedCopy:
    """Open a copy that was signed by one of these keys of the agent's own, or raise `Malformed`.

    A valid proof is not enough. Whoever stole a key that has since been replaced could otherwise date a copy
    back, and so forge a message from anyone.
    """
    record = handover.read_copy(data, agent)
    if not is_copy(record, agent):
        raise Malformed("the parcel is another agent's")
    key = next((key for key in keys if key.public == record.signing_key), None)
    if key is None:
        handover.verify_copy(record, verifier)
        raise SealedToOtherKey("the copy was made under another key")
    too_old_by_s = wall - record.timestamp - notes.AGE_MAX_S
    if too_old_by_s > 0:
        raise notes.Untimely("the copy has expired", too_old_by_s)
    plaintext = cbor.Fields.decode(notes.decrypt(record, agent, [key]))
    parcel = Parcel(handover.digest(agent, data), LIFETIME_S, data)
    return FetchedCopy(InboxCopy.read(plaintext.map(_COPY_KEY), agent), parcel, record.timestamp, key.public)
