"""Envelopes and their payloads. A field that neither the draft nor our extensions have is refused."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from attrs import frozen
from pydantic import Field, ValidationError, model_validator

from a2al._app_support import canonical_json
from a2al.coalition._errors import Refused
from a2al.coalition._rules.values import (
    Count,
    Hash,
    Id,
    Json,
    Jwk,
    JwsKey,
    StrictModel,
    Time,
    Ulid,
    Url,
    Whole,
)

P = TypeVar("P", covariant=True)

EXTENSION = "https://coalitionkit.dev/ext/coalition/v0"  # a name, which is never fetched
MEDIA_TYPE = "application/vnd.coalitionkit.envelope+json"
HOST = "host"  # the host's id as a participant
HOST_FIELDS = "seq", "ts", "prev_hash"  # which it adds to an envelope, outside the sender's signature
ENVELOPE_BYTES_MAX = 64 * 1024
PLANS_MAX = 8
SAY_CHARACTERS_MAX = 280
EVERYONE = {"audience": "coalition"}
RULES = 2  # the draft's with our extensions, where 1 is the draft's alone
RULES_HEADER = "a2al-coalition-rules"  # by which a member says that it knows them

Effort = Literal["low", "medium", "high"]
SubjectKind = Literal["charter", "plan", "tension_option", "commitment", "task"]


class Scope(StrictModel):
    """Who may see a message. Every form is parsed, but only one that means everyone is logged."""

    audience: Literal["coalition", "roles", "participants", "self", "host"]
    participants: list[Id] | None = None
    roles: list[Id] | None = None
    redact: list[Annotated[str, Field(pattern=r"^payload\.")]] | None = None

    @model_validator(mode="after")
    def _names_its_audience(self) -> Self:
        if self.audience in ("roles", "participants") and not getattr(self, self.audience):
            raise ValueError(f"`{self.audience}` is empty")
        return self

    @property
    def is_everyone(self) -> bool:
        return self.audience == "coalition" and not (self.participants or self.roles or self.redact)


class Envelope(StrictModel):
    """A signed message as its sender wrote it, with its payload not yet parsed."""

    ext_version: Literal["0.1"]
    type: str
    coalition_id: Ulid
    event_id: Ulid
    sender: Url
    on_behalf_of: Id
    scope: Scope
    payload: dict[str, Any]
    sig: str
    causation_id: Ulid | None = None
    correlation_id: Ulid | None = None


class Join(StrictModel):
    """A member takes its seat, with its owner's signed approval."""

    card_url: Url
    owner_key: Jwk
    owner_proof: str
    roles_requested: list[Id]
    surfaces: list[str]
    vault: Literal["local", "hosted"]


class Leave(StrictModel):
    """A member gives up its seat."""

    reason: str | None = None


class Remove(StrictModel):
    """An extension: the host ends a member's seat."""

    participant: Id


class Subject(StrictModel):
    """What a `decide` is about."""

    kind: SubjectKind
    id: Id
    revision: Count


class Decide(StrictModel):
    """An owner's signed yes or no."""

    subject: Subject
    choice: Id
    consent: bool
    decided_at: Time
    consent_sig: str


class Target(StrictModel):
    """What an offer is for."""

    kind: Literal["need", "task"]
    id: Ulid


class Cost(StrictModel):
    """What an offer would cost."""

    minutes: Whole
    money: Whole
    effort: Effort


class Offer(StrictModel):
    """A member offers to take a need."""

    offer_id: Id
    target: Target
    capacity: Count
    cost: Cost
    valid_until: Time


class Commit(StrictModel):
    """A member commits to a task that it was given, or withdraws that commitment."""

    commitment_id: Ulid
    task_id: Ulid
    status: Literal["pending", "withdrawn"]
    revision: Count | None = None


class Observe(StrictModel):
    """A member reports something. This is how a result travels."""

    source: Literal["voice", "camera", "chat", "device", "document"]
    content: str
    evidence_ref: str | None = None


class Evidence(StrictModel):
    """What a `done` cites."""

    kind: Id
    ref: str
    verified_by: Id


class Done(StrictModel):
    """A member reports a task done."""

    task_id: Ulid
    evidence: list[Evidence]


class Ripple(StrictModel):
    """A member says that something has changed, so that some tasks must be planned anew."""

    change: str
    invalidates: list[Ulid]


class Say(StrictModel):
    """A member's remark, which binds nobody."""

    to: Id
    text: str = Field(min_length=1, max_length=SAY_CHARACTERS_MAX)
    intent: Literal["ask", "answer", "trade", "caveat", "agree", "disagree"]
    re: Ulid | None = None


class Role(StrictModel):
    """A role in a charter."""

    id: Id
    required: bool | None = None


class Budget(StrictModel):
    """A charter's budget, which no rule reads."""

    amount: Whole
    currency: Id


class Charter(StrictModel):
    """The host states, or revises, what members agree to."""

    goal: str = Field(min_length=1)
    roles: list[Role] = Field(min_length=1)
    rules: list[str]
    deadline: Time
    deciders: list[Id]
    revision: Count
    created_at: Time
    budget: Budget | None = None
    pack: Any = None
    count_trusted: Any = None
    supersedes: list[Ulid] | None = None  # an extension: the plans and tensions that a revision closes


class Window(StrictModel):
    """The span of time in which a need is to be met."""

    start: Time
    end: Time


class Need(StrictModel):
    """The host posts something that has to be done."""

    need_id: Ulid
    description: str = Field(min_length=1)
    requirements: list[str]
    window: Window


class Assignment(StrictModel):
    """One task of a plan, and the member that would do it."""

    task_id: Ulid
    assignee: Id


class Plan(StrictModel):
    """One way to share out some tasks."""

    plan_id: Ulid
    revision: Count
    assignments: list[Assignment] = Field(min_length=1)
    objective_scores: dict[str, float]


class Propose(StrictModel):
    """The host puts rival plans to the deciders."""

    proposal_set_id: Id
    decision_deadline: Time
    plans: list[Plan] = Field(min_length=1, max_length=PLANS_MAX)
    deciders: list[Id] | None = None  # an extension: those of the charter's who have accepted it


class Option(StrictModel):
    """One of a tension's choices."""

    option_id: Id
    summary: str


class Tension(StrictModel):
    """The host has the deciders choose among options that hold up some tasks."""

    tension_id: Ulid
    revision: Count
    task_ids: list[Ulid] = Field(min_length=1)
    options: list[Option] = Field(min_length=2)
    tradeoffs: list[str]
    deciders: list[Id] = Field(min_length=1)
    decision_deadline: Time


class Dissolve(StrictModel):
    """The host ends the coalition."""

    reason: Literal["completed", "deadline", "cancelled", "budget"]
    skills_written: list[str]


class Receipt(StrictModel):
    """The host's statement that its log has this hash at this `seq`. It is not logged itself."""

    coalition_id: Ulid
    seq: Count
    head_hash: Hash


class Unread(StrictModel, extra="ignore"):
    """The payload of a message that changes nothing, or that is refused whatever it says."""


_READ = (
    Join,
    Leave,
    Decide,
    Offer,
    Commit,
    Observe,
    Done,
    Ripple,
    Say,
    Charter,
    Need,
    Propose,
    Tension,
    Remove,
    Dissolve,
)
# A type's name on the wire is its class's, in lower case.
PAYLOADS: dict[str, type[StrictModel]] = {shape.__name__.lower(): shape for shape in (*_READ, Receipt)}
PAYLOADS |= dict.fromkeys(["tool", "query", "answer", "match", "projection", "error"], Unread)


@frozen
class LogEvent(Generic[P]):
    """A message, with the `seq` and the time that the host gives it."""

    id: str
    seq: int
    at: float
    by: str
    payload: P
    written: Json  # the payload as it was signed


@frozen
class EnvelopeSigner:
    """Writes and signs the envelopes of one participant: the host, or a member's agent."""

    key: JwsKey
    coalition_id: str
    card_url: str
    participant: str

    def write(self, type: str, payload: Json, event_id: str, **more: Any) -> Json:
        envelope = {"ext_version": "0.1", "type": f"coalition.{type}", "coalition_id": self.coalition_id}
        envelope |= {"event_id": event_id, "sender": self.card_url, "on_behalf_of": self.participant}
        unsigned = {**envelope, "scope": dict(EVERYONE), "payload": payload, **more}
        return {**unsigned, "sig": self.key.sign(unsigned)}


def read(given: Json) -> tuple[Envelope, str, StrictModel]:
    """Parse an envelope, and return it with the name of its type and its payload; or raise `Refused`."""
    try:
        envelope = Envelope.model_validate(given)
        family, _, name = envelope.type.partition(".")
        if family != "coalition" or name not in PAYLOADS:
            raise Refused(f"There is no type {envelope.type!r:.60}.", "schema_invalid")
        return envelope, name, PAYLOADS[name].model_validate(envelope.payload)
    except ValidationError as error:
        raise Refused(
            f"The message is malformed: {canonical_json.describe_errors(error)}.", "schema_invalid"
        ) from None


def uses_extension(envelope: Json) -> bool:
    """Whether a well-formed envelope has something that the draft's rules refuse."""
    match envelope:
        case {"type": "coalition.remove"}:
            return True
        case {"type": "coalition.propose", "payload": {"deciders": _}}:
            return True
        case {"type": "coalition.charter", "payload": {"supersedes": _}}:
            return True
    return False


def departed(event: Json) -> str | None:
    """The participant whose seat this envelope, or its summary, ends."""
    match event:
        case {"type": "coalition.leave", "on_behalf_of": str(participant)}:
            return participant
        case {"type": "coalition.remove", "payload": {"participant": str(participant)}}:
            return participant
    return None


def without(envelope: Json, *names: str) -> Json:
    """A copy that lacks these fields."""
    return {name: value for name, value in envelope.items() if name not in names}


def summary(envelope: Json) -> Json:
    """An event as the feed has it."""
    return {name: envelope[name] for name in ("type", "seq", "on_behalf_of", "payload")}


def owner_proof(coalition_id: str, participant: str, card_url: str, owner_key: Json) -> Json:
    """What an owner signs to join."""
    return {
        "coalition_id": coalition_id,
        "participant": participant,
        "card_url": card_url,
        "owner_key": owner_key,
    }


def consent(coalition_id: str, participant: str, decide: Json) -> Json:
    """What an owner signs to decide."""
    return {"coalition_id": coalition_id, "participant": participant, **without(decide, "consent_sig")}
