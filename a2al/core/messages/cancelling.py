"""The body of a `CANCEL` letter, and what a recipient's verdict on a message means to its sender."""

from typing import Self

from attrs import field, frozen

from a2al.core import cbor
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import SALT_BYTES, LetterVerdict, letter_id

CANCELLED_REASON = "its sender withdrew it before any consumer had it"

STATUS_BY_VERDICT = {
    LetterVerdict.CANCELLED: (DeliveryStatus.CANCELLED, CANCELLED_REASON),
    LetterVerdict.EXPIRED: (DeliveryStatus.EXPIRED, "its `ttl` ran out before the recipient handed it out"),
    LetterVerdict.TOO_LATE: (DeliveryStatus.DELIVERED, ""),
    LetterVerdict.DROPPED: (
        DeliveryStatus.FAILED,
        "the recipient has dropped it, but cannot tell whether a run with no data folder has had it",
    ),
}
"""The status and the reason that each of these verdicts gives the message that it is about."""


@frozen
class CancelRequest:
    """Names a message by what its id is made from, so that nobody can name another sender's.

    If it `was_delivered`, a recipient that has no record of it has forgotten it.
    """

    seq: int
    salt: bytes = field(repr=False)
    was_delivered: bool

    def message_id(self, sender: AID, recipient: AID) -> str:
        return letter_id(sender, recipient, self.seq, self.salt)

    def encode(self) -> bytes:
        return cbor.encode({1: self.seq, 2: self.salt} | cbor.sparse({3: self.was_delivered}))

    @classmethod
    def decode(cls, body: bytes) -> Self:
        fields = cbor.Fields.decode(body)
        return cls(fields.uint(1), fields.sized(2, SALT_BYTES), fields.get(3, bool, False))
