"""The bodies of a seller's routes, which buyers read and its OpenAPI document describes."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from a2al.tasks._money import address
from a2al.tasks._x402 import Requirement

REFERENCE_LENGTH_MAX = 200

Id = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class QuoteRequest(_Request):
    service: str
    input: dict[str, Any] = Field(default_factory=dict)
    payer: Annotated[str, AfterValidator(address)] | None = Field(
        None, description="The one wallet that may pay"
    )


class ExecuteRequest(_Request):
    quote_id: str = Field(max_length=64)
    input: dict[str, Any] = Field(default_factory=dict, description="As it was quoted")
    reference: str | None = Field(
        None, max_length=REFERENCE_LENGTH_MAX, description="Your label, for the ledger"
    )


class KeyRequest(_Request):
    name: str
    on_account: bool = False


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
    task_id: Id
    service: str
    state: Literal["queued", "running", "settling", "done", "failed"]
    input_hash: Hash


class TicketAnswer(_AboutTask):
    read_token: Hash


class StatusAnswer(_AboutTask):
    accepted_at: str
    price: str
    charge: Literal["free", "on_account", "authorized", "settled", "unconfirmed", "uncharged"]
    transaction: str | None
    error: str | None
    message: str | None


class Problem(BaseModel):
    error: str
    message: str
