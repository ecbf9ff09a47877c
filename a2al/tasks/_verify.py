"""What a buyer or an auditor can check offline: a signed deliverable, and the ledger's chain."""

from collections.abc import Iterable, Mapping
from typing import Any, final

from attrs import field, frozen
from pydantic_core import to_jsonable_python

from a2al import AID, Identity, InvalidIdentity, verify_signature
from a2al._app_support import canonical_json
from a2al._app_support.agent_internals import sign_at
from a2al._base import arguments
from a2al.tasks import _arguments as checks
from a2al.tasks._errors import NotVerified

PURPOSE = "a2al.tasks deliverable"
FIRST_PREV_HASH = "0" * 64
_FIELD_TYPES = {"task_id": str, "service": str, "input_hash": str, "ledger_hash": str, "sandbox": bool}


@final
@frozen
class Deliverable:
    """A task's result, whose signature has been verified.

    Attributes:
        task_id: The seller's id of the task.
        service: The name of the service.
        seller: The AID that signed it.
        output: What the handler returned, as JSON.
        sandbox: Whether it is from a sandbox, whose results may be made up.
        document: The signed JSON, to keep or to show to others.
    """

    task_id: str
    service: str
    seller: AID
    output: Any
    sandbox: bool
    document: dict[str, Any] = field(repr=False)


def sign_deliverable(identity: Identity, facts: dict[str, Any], wall: float) -> dict[str, Any]:
    """Make a deliverable's document from its facts, by adding the seller's AID and signature."""
    facts = {**facts, "seller": str(identity.aid)}
    signature = sign_at(identity, canonical_json.encode(facts), PURPOSE, wall)
    return {**facts, "signature": signature}


def verify_deliverable(
    document: Deliverable | Mapping[str, Any] | str | bytes,
    seller: AID | str,
    *,
    input: Mapping[str, Any] | None = None,
) -> Deliverable:
    """Check, offline, that a seller signed a deliverable.

    Args:
        document: The deliverable, or its JSON as text or parsed.
        seller: The AID that must have signed it.
        input: The input that it must be for. With None, that is not checked.

    Returns:
        The verified deliverable.

    Raises:
        NotVerified: It is malformed or changed, or is from another seller or for another input.
        InvalidAID: `seller` is not an AID.
        ValueError: `input` cannot be written as JSON.
    """
    seller = checks.aid(seller, "seller")
    input_hash = None if input is None else canonical_json.digest(as_json(input))
    parsed = Mapping, list, int, float, None  # all that a stranger's JSON may be
    arguments.instance(document, "document", Deliverable, str, bytes, *parsed)
    try:
        whole = _as_object(document.document if isinstance(document, Deliverable) else document)
        facts = {name: value for name, value in whole.items() if name != "signature"}
        signature = whole.get("signature")
        if not isinstance(signature, str) or "output" not in facts:
            raise NotVerified("This is not a deliverable, which has an output and a signature.")
        verify_signature(seller, canonical_json.encode(facts), signature, purpose=PURPOSE)
    except (canonical_json.BadDocument, InvalidIdentity) as error:
        raise NotVerified(f"The deliverable is changed, or is not from {seller}: {error}") from None
    has_all_fields = all(type(facts.get(name)) is kind for name, kind in _FIELD_TYPES.items())
    if facts.get("seller") != str(seller) or not has_all_fields:
        raise NotVerified(f"{seller} has signed this, but it is not a whole deliverable of that seller's.")
    if input_hash not in (None, facts["input_hash"]):
        raise NotVerified("The deliverable is for another input.")
    return Deliverable(facts["task_id"], facts["service"], seller, facts["output"], facts["sandbox"], whole)


def verify_ledger(
    lines: Iterable[Mapping[str, Any] | str | bytes],
    *,
    deliverables: Iterable[Deliverable | Mapping[str, Any]] = (),
) -> str:
    """Check, offline, that each line of a seller's ledger is unchanged and follows the one before.

    A chain alone cannot show that it was cut short, or rewritten from some line on. Each of the
    `deliverables` can: its signature covers the hash of a line.

    Args:
        lines: The ledger from its first line, as parsed lines, lines of JSON or an open file.
        deliverables: Deliverables, or their documents, whose lines the ledger must have.

    Returns:
        The hash of the last line.

    Raises:
        NotVerified: A line is changed or out of order, or a deliverable's line is missing.
    """
    if isinstance(lines, str | bytes | Mapping) or not isinstance(lines, Iterable):
        raise TypeError(f"`lines` is a list of lines or an open file, not {type(lines).__name__}.")
    anchors = _anchors(deliverables)
    head = FIRST_PREV_HASH
    filled = (one for one in lines if not isinstance(one, str | bytes) or one.strip())
    for number, given in enumerate(filled, 1):
        try:
            line = _as_object(given)
            is_whole = line.get("hash") == line_hash(line)
        except canonical_json.BadDocument as error:
            raise NotVerified(f"Line {number} of the ledger is not a JSON object: {error}.") from None
        if not is_whole:
            raise NotVerified(f"Line {number} of the ledger has been changed.")
        if (line.get("seq"), line.get("prev_hash")) != (number, head):
            raise NotVerified(f"Line {number} of the ledger does not follow the one before it.")
        head = line["hash"]
        anchors.pop(head, None)
    if anchors:
        raise NotVerified(f"The ledger lacks the line that was signed for the task {min(anchors.values())}.")
    return head


def as_json(input: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a task's input as plain JSON, with models, dates and the like as pydantic writes them."""
    if not isinstance(input, Mapping):
        raise TypeError(
            f"`input` maps each parameter's name to its value, and is not {type(input).__name__}."
        )
    if not all(isinstance(name, str) for name in input):
        raise TypeError("The keys of `input` are the names of parameters, as text.")
    try:
        plain = dict(to_jsonable_python(dict(input)))
        canonical_json.encode(plain)
    except ValueError as error:
        raise ValueError(f"`input` cannot be sent as JSON: {error}.") from None
    return plain


def line_hash(line: Mapping[str, Any]) -> str:
    """The hash of a ledger line, which covers all its other fields."""
    return canonical_json.digest({name: value for name, value in line.items() if name != "hash"})


def _anchors(deliverables: Iterable[Deliverable | Mapping[str, Any]]) -> dict[str, str]:
    """Each task's id, by the hash of the ledger line that its deliverable signs."""
    if isinstance(deliverables, str | bytes | Mapping) or not isinstance(deliverables, Iterable):
        raise TypeError(f"`deliverables` is a list, not {type(deliverables).__name__}.")
    anchors = {}
    for one in deliverables:
        match one.document if isinstance(one, Deliverable) else one:
            case {"ledger_hash": str(ledger_hash), "task_id": str(task_id)}:
                anchors[ledger_hash] = task_id
            case _:
                raise TypeError("Each of `deliverables` is a Deliverable, or its `document`.")
    return anchors


def _as_object(given: Mapping[str, Any] | str | bytes) -> dict[str, Any]:
    if isinstance(given, str | bytes):
        given = canonical_json.read(given.removeprefix("\ufeff") if isinstance(given, str) else given)
    if not isinstance(given, Mapping):
        raise canonical_json.BadDocument(f"it is a {type(given).__name__}")
    return dict(given)
