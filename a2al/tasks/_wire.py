"""What passes between a buyer and a seller: the bodies of the routes, and the ticket that collects a task.

Most of these models make the seller's OpenAPI document, where a docstring would show. They have comments
instead.
"""

import re
from typing import Annotated, Any, Literal, Self, final

from attrs import asdict, field, frozen
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from a2al import AID, Message
from a2al._app_support import canonical_json
from a2al._base import arguments
from a2al.tasks import _arguments as checks
from a2al.tasks._money import address
from a2al.tasks._x402 import Requirement

QUOTE_LIFETIME_S = 15 * 60
REFERENCE_LENGTH_MAX = 200
NOTE_KIND = "a2al.tasks"  # marks the note by which a seller says that a task has ended

Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Request(BaseModel):
    """The base of every request's body. It converts no type, and refuses an unknown field."""

    model_config = ConfigDict(extra="forbid", strict=True)


# The body of `POST /quote`.
class QuoteRequest(_Request):
    service: str
    input: dict[str, Any] = Field(default_factory=dict)
    payer: Annotated[str, AfterValidator(address)] | None = Field(
        None, description="The one wallet that may pay"
    )


# The body of `POST /execute`, which orders what was quoted.
class ExecuteRequest(_Request):
    quote_id: str = Field(max_length=64)
    input: dict[str, Any] = Field(default_factory=dict, description="As it was quoted")
    reference: str | None = Field(
        None, max_length=REFERENCE_LENGTH_MAX, description="Your label, for the ledger"
    )


class KeyRequest(_Request):
    """The body of `POST /v1/admin/keys`."""

    name: str
    on_account: bool = False


# The answer to `POST /quote`.
class QuoteAnswer(BaseModel):
    quote_id: Id
    seller: str
    service: str
    input_hash: Hash
    price: str = Field(pattern=r"^[0-9]{1,60}(\.[0-9]{1,36})?$", description="In whole tokens")
    accepts: list[Requirement] = Field(description="Empty if there is nothing to pay now")
    sandbox: bool
    expires_at: str


class CollectedAnswer(BaseModel):
    """The answer to a buyer that says it has its result."""

    quote_id: Id


class _AboutTask(BaseModel):
    """The fields that a task's ticket and its status both have."""

    task_id: Id
    service: str
    state: Literal["queued", "running", "settling", "done", "failed"]
    input_hash: Hash


# The answer to `POST /execute`. A seller's note has these fields too.
class TicketAnswer(_AboutTask):
    read_token: Hash


# The answer to `GET /v1/tasks/{id}`.
class StatusAnswer(_AboutTask):
    accepted_at: str
    price: str
    charge: Literal["free", "on_account", "authorized", "settled", "unconfirmed", "uncharged"]
    transaction: str | None
    error: str | None
    message: str | None


# The body of every refusal.
class Problem(BaseModel):
    error: str
    message: str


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

    Attributes:
        seller: The seller's AID.
        task_id: The seller's id of the task.
        service: The name of the service.
        input_hash: The SHA-256 of the input's canonical JSON, in hexadecimal.
        read_token: The secret with which the task and its result are read.
        order: The order that may or may not have been accepted, or else empty.

    Raises:
        InvalidAID: `seller` is not an AID.
        ValueError: Another field is not as a ticket's `document` has it.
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
        """Read the ticket in a seller's note that a task has ended.

        Args:
            message: A message from the agent's inbox.

        Returns:
            The ticket, or None for any other message.
        """
        if not (hasattr(message, "body") and hasattr(message, "sender")):  # `a2al.blocking` has one too
            raise TypeError(f"`message` is a Message, not {type(message).__name__}.")
        try:
            facts = canonical_json.read(message.body)
            note = TicketAnswer.model_validate(facts)
        except ValueError:
            return None
        if facts.get("kind") != NOTE_KIND:
            return None
        return cls(message.sender, note.task_id, note.service, note.input_hash, note.read_token)


def _check_digits(value: str, name: str, count: int) -> None:
    if not re.fullmatch(f"[0-9a-f]{{{count}}}", arguments.text(value, name)):
        raise ValueError(f"`{name}` is {count} hexadecimal digits in lower case.")
