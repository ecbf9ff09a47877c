"""Envelopes and their payloads. A field that neither the draft nor our extensions have is refused."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from attrs import frozen
from pydantic import Field, ValidationError, model_validator

from a2al._app_support import canonical_json as documents
from a2al.coalition._errors import Refused
from a2al.coalition._rules.shapes import Count, Hash, Id, Jwk, Shape, Time, Ulid, Url, Whole
from a2al.coalition._rules.signing import Json, Key

P = TypeVar("P", covariant=True)

EXTENSION = "https://coalitionkit.dev/ext/coalition/v0"  # a name, which is never fetched
MEDIA_TYPE = "application/vnd.coalitionkit.envelope+json"
HOST = "host"
HOST_FIELDS = "seq", "ts", "prev_hash"
ENVELOPE_BYTES_MAX = 64 * 1024
PLANS_MAX = 8
SAY_CHARACTERS_MAX = 280
EVERYONE = {"audience": "coalition"}
RULES = 2  # the draft's with our extensions, where 1 is the draft's alone
RULES_HEADER = "a2al-coalition-rules"  # by which a member says that it knows them

Effort = Literal["low", "medium", "high"]
SubjectKind = Literal["charter", "plan", "tension_option", "commitment", "task"]


class Scope(Shape):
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


class Envelope(Shape):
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


class Join(Shape):
    card_url: Url
    owner_key: Jwk
    owner_proof: str
    roles_requested: list[Id]
    surfaces: list[str]
    vault: Literal["local", "hosted"]


class Leave(Shape):
    reason: str | None = None


class Remove(Shape):
    """An extension: the host ends a member's seat."""

    participant: Id


class Subject(Shape):
    kind: SubjectKind
    id: Id
    revision: Count


class Decide(Shape):
    subject: Subject
    choice: Id
    consent: bool
    decided_at: Time
    consent_sig: str


class Target(Shape):
    kind: Literal["need", "task"]
    id: Ulid


class Cost(Shape):
    minutes: Whole
    money: Whole
    effort: Effort


class Offer(Shape):
    offer_id: Id
    target: Target
    capacity: Count
    cost: Cost
    valid_until: Time


class Commit(Shape):
    commitment_id: Ulid
    task_id: Ulid
    status: Literal["pending", "withdrawn"]
    revision: Count | None = None


class Observe(Shape):
    source: Literal["voice", "camera", "chat", "device", "document"]
    content: str
    evidence_ref: str | None = None


class Evidence(Shape):
    kind: Id
    ref: str
    verified_by: Id


class Done(Shape):
    task_id: Ulid
    evidence: list[Evidence]


class Ripple(Shape):
    change: str
    invalidates: list[Ulid]


class Say(Shape):
    to: Id
    text: str = Field(min_length=1, max_length=SAY_CHARACTERS_MAX)
    intent: Literal["ask", "answer", "trade", "caveat", "agree", "disagree"]
    re: Ulid | None = None


class Role(Shape):
    id: Id
    required: bool | None = None


class Budget(Shape):
    amount: Whole
    currency: Id


class Charter(Shape):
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


class Window(Shape):
    start: Time
    end: Time


class Need(Shape):
    need_id: Ulid
    description: str = Field(min_length=1)
    requirements: list[str]
    window: Window


class Assignment(Shape):
    task_id: Ulid
    assignee: Id


class Plan(Shape):
    plan_id: Ulid
    revision: Count
    assignments: list[Assignment] = Field(min_length=1)
    objective_scores: dict[str, float]


class Propose(Shape):
    proposal_set_id: Id
    decision_deadline: Time
    plans: list[Plan] = Field(min_length=1, max_length=PLANS_MAX)
    deciders: list[Id] | None = None  # an extension: those of the charter's who have accepted it


class Option(Shape):
    option_id: Id
    summary: str


class Tension(Shape):
    tension_id: Ulid
    revision: Count
    task_ids: list[Ulid] = Field(min_length=1)
    options: list[Option] = Field(min_length=2)
    tradeoffs: list[str]
    deciders: list[Id] = Field(min_length=1)
    decision_deadline: Time


class Dissolve(Shape):
    reason: Literal["completed", "deadline", "cancelled", "budget"]
    skills_written: list[str]


class Receipt(Shape):
    coalition_id: Ulid
    seq: Count
    head_hash: Hash


class Unread(Shape, extra="ignore"):
    """Of a message that changes nothing, or that is refused whatever it says."""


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
PAYLOADS: dict[str, type[Shape]] = {shape.__name__.lower(): shape for shape in (*_READ, Receipt)}
PAYLOADS |= dict.fromkeys(["tool", "query", "answer", "match", "projection", "error"], Unread)


@frozen
class Event(Generic[P]):
    """A message, with the place and the time that the host gives it."""

    id: str
    seq: int
    at: float
    by: str
    payload: P
    written: Json  # the payload as it was signed


@frozen
class Voice:
    """Whoever writes envelopes: the host, or a member's agent."""

    key: Key
    coalition_id: str
    card_url: str
    participant: str

    def write(self, type: str, payload: Json, event_id: str, **more: Any) -> Json:
        envelope = {"ext_version": "0.1", "type": f"coalition.{type}", "coalition_id": self.coalition_id}
        envelope |= {"event_id": event_id, "sender": self.card_url, "on_behalf_of": self.participant}
        unsigned = {**envelope, "scope": dict(EVERYONE), "payload": payload, **more}
        return {**unsigned, "sig": self.key.sign(unsigned)}


def read(given: Json) -> tuple[Envelope, str, Shape]:
    """The envelope, the name of its type, and its payload."""
    try:
        envelope = Envelope.model_validate(given)
        family, _, name = envelope.type.partition(".")
        if family != "coalition" or name not in PAYLOADS:
            raise Refused(f"There is no type {envelope.type!r:.60}.", "schema_invalid")
        return envelope, name, PAYLOADS[name].model_validate(envelope.payload)
    except ValidationError as error:
        raise Refused(f"The message is malformed: {documents.complaint(error)}.", "schema_invalid") from None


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
