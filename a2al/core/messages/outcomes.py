"""The body of an `OUTCOME` letter, in which a recipient says that no consumer will finish a message.

The letter's `reply_to` names the message.
"""

from typing import Self

from attrs import frozen

from a2al.core import cbor
from a2al.core.errors import Malformed
from a2al.core.messages.delivery import DeliveryStatus

REASON_MAX = 500  # characters
STATUSES = (DeliveryStatus.DEAD, DeliveryStatus.EXPIRED)


@frozen
class Outcome:
    """The last status of a message that had been delivered, and the reason to give its sender's user."""

    status: DeliveryStatus
    reason: str

    def encode(self) -> bytes:
        return cbor.encode({1: self.status.value, 2: _tidy(self.reason)})

    @classmethod
    def decode(cls, body: bytes) -> Self:
        fields = cbor.Fields.decode(body)
        status = fields.get(1, str)
        if status not in STATUSES:
            raise Malformed("the outcome has an unknown status")
        return cls(DeliveryStatus(status), _tidy(fields.get(2, str)))


def _tidy(reason: str) -> str:
    """Make a reason one short printable line, since it goes into errors and logs."""
    return "".join(character if character.isprintable() else " " for character in reason[:REASON_MAX])
