"""A member's owner: what it is asked, how it is asked, and the key that answers.

A member holds a callback, and never the key.
"""

import copy
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, final, get_args

import anyio.to_thread
from attrs import field, frozen

from a2al import InvalidIdentity
from a2al._app_support import canonical_json
from a2al._app_support.agent_internals import load_key_file, save_key_file
from a2al._base.environment import current_environment
from a2al.coalition import _arguments as checks
from a2al.coalition._errors import HostFaulty
from a2al.coalition._rules import messages
from a2al.coalition._rules.values import Json, JwsKey
from a2al.coalition._rules.view import Ask
from a2al.core import arguments

_FIELD = "coalition_owner_key_hex"


@final
@frozen
class Question:
    """What an owner is asked to consent to. Every field is plain JSON.

    Attributes:
        kind: What it is about: a `join`, `charter`, `plan`, `tension_option`, `commitment` or `task`.
        summary: The question in one line.
        content: The subject, as the log has it.
        id: The subject's id.
        revision: The subject's revision.
        coalition_id: The id of the coalition.
        participant: The member whose owner is asked, such as `p2`.
        card_url: The URL of that member's card.
    """

    kind: Literal["join", "charter", "plan", "tension_option", "commitment", "task"]
    summary: str
    content: dict[str, Any]
    id: str
    revision: int
    coalition_id: str
    participant: str
    card_url: str

    def __attrs_post_init__(self) -> None:
        checks.one_of(self.kind, "kind", ["join", *get_args(messages.SubjectKind)])
        arguments.instance(self.content, "content", dict)
        checks.whole(self.revision, "revision", 1)
        for name in ("summary", "id", "coalition_id", "participant", "card_url"):
            arguments.text(getattr(self, name), name)


@final
@frozen
class Consent:
    """An owner's signed yes or no to one question. Every field is plain JSON.

    Attributes:
        approved: Whether the answer is yes.
        signed: What the member sends, with the owner's signature.
    """

    approved: bool
    signed: dict[str, Any] = field(repr=False)

    def __attrs_post_init__(self) -> None:
        arguments.flag(self.approved, "approved")
        arguments.instance(self.signed, "signed", dict)


Owner = Callable[[Question], Consent | Awaitable[Consent | None] | None]


@final
class OwnerKey:
    """The key whose signature is an owner's consent. Keep it where the agent's own code cannot reach it.

    Args:
        seed: The 32 secret bytes of an Ed25519 key.

    Raises:
        ValueError: `seed` is not 32 bytes.
    """

    def __init__(self, seed: bytes) -> None:
        seed = arguments.as_bytes(seed, "seed")
        if len(seed) != 32:
            raise ValueError(f"`seed` is 32 bytes, not {len(seed)}.")
        self._seed = seed
        self._key = JwsKey.from_seed("owner", seed)

    def __repr__(self) -> str:
        return f"<OwnerKey {self._key.public.jwk['x']}>"

    @classmethod
    def generate(cls) -> Self:
        """Make a new key. `save` it, since only the key that approved a join can consent for that member."""
        return cls(current_environment.get().random.randbytes(32))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, password: str | None = None) -> Self:
        """Read a key that `save` wrote.

        Args:
            path: The key's file.
            password: The password with which it was saved, if there was one.

        Raises:
            InvalidIdentity: The file is not an owner's key, or the password is wrong.
            OSError: The file cannot be read.
        """

        def read(document: dict[str, Any]) -> bytes:
            digits = str(document.get(_FIELD))
            if not re.fullmatch("[0-9a-f]{64}", digits):
                raise InvalidIdentity("It is not an owner's key.")
            return bytes.fromhex(digits)

        arguments.instance(password, "password", str, None)
        return cls(load_key_file(arguments.path(path, "path"), password, read))

    def save(self, path: str | os.PathLike[str], *, password: str | None = None) -> None:
        """Write the key to a new file, for its owner alone to read.

        Args:
            path: Where to write it.
            password: A password with which to encrypt it, or None.

        Raises:
            FileExistsError: Something is at that path already.
            OSError: The file cannot be written.
        """
        arguments.instance(password, "password", str, None)
        if os.path.lexists(Path(arguments.path(path, "path")).expanduser()):
            raise FileExistsError(f"{path} exists, and may hold the only copy of a key. Choose another name.")
        save_key_file(path, password, {_FIELD: self._seed.hex()})

    def approve(self, question: Question, *, option: str | None = None) -> Consent:
        """Sign a yes to a question.

        Args:
            question: What the owner was asked.
            option: The id of the option that is chosen, which a tension needs.

        Raises:
            ValueError: `option` is not one of the question's options.
        """
        arguments.instance(question, "question", Question)
        arguments.instance(option, "option", str, None)
        if question.kind == "join":
            jwk = self._key.public.jwk
            proof = messages.owner_proof(question.coalition_id, question.participant, question.card_url, jwk)
            return Consent(True, {"owner_key": jwk, "owner_proof": self._key.sign(proof)})
        choice = option or question.id
        options = _options(question)
        if choice not in options:
            raise ValueError(f"`option` is one of {options}, and not {option!r:.60}.")
        return self._answer(question, choice, True)

    def refuse(self, question: Question) -> Consent:
        """Sign a no to a question, which is final for this revision of its subject.

        To pass over a plan for another, have the owner's function return None instead.

        Args:
            question: What the owner was asked.
        """
        arguments.instance(question, "question", Question)
        if question.kind == "join":
            return Consent(False, {})  # nothing is sent, so nothing is signed
        return self._answer(question, _options(question)[0], False)

    def _answer(self, question: Question, choice: str, consent: bool) -> Consent:
        subject = {"kind": question.kind, "id": question.id, "revision": question.revision}
        decided_at = canonical_json.timestamp(current_environment.get().wall())
        decide = {"subject": subject, "choice": choice, "consent": consent, "decided_at": decided_at}
        signature = self._key.sign(messages.consent(question.coalition_id, question.participant, decide))
        return Consent(consent, {**decide, "consent_sig": signature})


def _options(question: Question) -> list[str]:
    is_tension = question.kind == "tension_option"
    return [one["option_id"] for one in question.content["options"]] if is_tension else [question.id]


async def ask_owner(owner: Owner, question: Question) -> Consent | None:
    """Put a question to the owner. A plain function runs in a thread, as it may wait for a person."""
    if inspect.iscoroutinefunction(owner):
        answer: object = owner(question)
    else:
        answer = await anyio.to_thread.run_sync(owner, question, abandon_on_cancel=True)
    if inspect.isawaitable(answer):
        answer = await answer
    if not isinstance(answer, Consent | None):
        raise TypeError(
            f"An owner returns `key.approve(question)`, `key.refuse(question)` or None, not {answer!r:.40}."
        )
    return answer


def latest_payloads(events: Mapping[str, Json], type: str) -> Iterator[Json]:
    """The payloads of one type, newest first."""
    found = [event for event in events.values() if event.get("type") == f"coalition.{type}"]
    return (event["payload"] for event in sorted(found, key=lambda event: event["seq"], reverse=True))


def subject_content(events: Mapping[str, Json], subject: Ask, viewer: str) -> Json:
    """Find in the log what a question is about, or raise `HostFaulty`.

    Consent names only an id and a revision, so the owner has to be shown what those stand for.
    """
    try:
        return copy.deepcopy(_subject_content(events, subject, viewer))
    except (StopIteration, LookupError, TypeError):
        raise HostFaulty(
            f"The host asks about the {subject.kind} {subject.id}, and does not show it."
        ) from None


def _subject_content(events: Mapping[str, Json], subject: Ask, viewer: str) -> Json:
    def find(payloads: Iterator[Json], **wanted: Any) -> Json:
        return next(one for one in payloads if wanted.items() <= one.items())

    needs = {need["need_id"]: need for need in latest_payloads(events, "need")}
    id = subject.id
    revision = subject.revision
    match subject.kind:
        case "charter":
            return find(latest_payloads(events, "charter"), revision=revision)
        case "plan":
            plans = (plan for propose in latest_payloads(events, "propose") for plan in propose["plans"])
            plan = find(plans, plan_id=id, revision=revision)
            return {**plan, "needs": [needs[one["task_id"]] for one in plan["assignments"]]}
        case "tension_option":
            tension = find(latest_payloads(events, "tension"), tension_id=id, revision=revision)
            options = {one["option_id"] for one in tension["options"]}
            plans = (plan for propose in latest_payloads(events, "propose") for plan in propose["plans"])
            # Oldest first, so that each plan's latest revision is the one that is kept.
            named = {plan["plan_id"]: plan for plan in reversed(list(plans)) if plan["plan_id"] in options}
            planned = [one["task_id"] for plan in named.values() for one in plan["assignments"]]
            return {
                **tension,
                "needs": [needs[task] for task in dict.fromkeys([*tension["task_ids"], *planned])],
                "plans": list(named.values()),
            }
        case "commitment":
            commit = find(latest_payloads(events, "commit"), commitment_id=id)
            own = {key: event for key, event in events.items() if event["on_behalf_of"] == viewer}
            offers = (
                one for one in latest_payloads(own, "offer") if one["target"]["id"] == commit["task_id"]
            )
            return {**commit, "offer": next(offers, None), "needs": [needs[commit["task_id"]]]}
    return {"needs": [needs[id]]}
