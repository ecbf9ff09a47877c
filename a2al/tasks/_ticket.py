"""What a buyer keeps of a purchase until it has the result."""

import re
from typing import Self, final

from attrs import asdict, field, frozen

from a2al import AID, Message
from a2al._app_support import canonical_json as documents
from a2al._base import arguments
from a2al.tasks import _arguments as checks
from a2al.tasks._pickup import NOTE_KIND
from a2al.tasks._wire import ExecuteRequest, TicketAnswer


class SentOrder(ExecuteRequest):
    """A request to `/execute` with its headers. Sending it again gives the same task."""

    payment: str | None
    retry_key: str | None
    retry_group: str


def _seller(value: AID | str) -> AID:
    return checks.aid(value, "seller")


@final
@frozen
class Ticket:
    """All that is needed to collect a task. Keep it secret.

    If the seller's answer to the order never came, `task_id` and `read_token` are empty. The ticket then
    holds the `order`, which `collect` sends again.
    """

    seller: AID = field(converter=_seller)
    task_id: str
    service: str
    input_hash: str = field(repr=False)
    read_token: str = field(repr=False)
    order: str = field(default="", repr=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        arguments.text(self.service, "service")
        _check_digits(self.input_hash, "input_hash", 64)
        if arguments.text(self.order, "order"):
            try:
                SentOrder.model_validate_json(self.order)
            except ValueError:
                raise ValueError("`order` is not as the ticket's `document` had it.") from None
        else:
            _check_digits(self.task_id, "task_id", 32)
            _check_digits(self.read_token, "read_token", 64)

    @property
    def document(self) -> dict[str, str]:
        """The JSON to save, for `Ticket(**document)`."""
        document = {**asdict(self), "seller": str(self.seller)}
        if not self.order:
            del document["order"]
        return document

    @classmethod
    def from_note(cls, message: Message) -> Self | None:
        """The ticket in a seller's note that a task has ended, or None for any other message."""
        if not (hasattr(message, "body") and hasattr(message, "sender")):  # `a2al.blocking` has one too
            raise TypeError(f"`message` is a Message, not {type(message).__name__}.")
        try:
            facts = documents.read(message.body)
            note = TicketAnswer.model_validate(facts)
        except ValueError:
            return None
        if facts.get("kind") != NOTE_KIND:
            return None
        return cls(message.sender, note.task_id, note.service, note.input_hash, note.read_token)


def _check_digits(value: str, name: str, count: int) -> None:
    if not re.fullmatch(f"[0-9a-f]{{{count}}}", arguments.text(value, name)):
        raise ValueError(f"`{name}` is {count} hexadecimal digits in lower case.")
