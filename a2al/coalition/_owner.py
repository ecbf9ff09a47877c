"""The owner: what it is asked, and the key that answers. A member holds a callback, and never the key."""

import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Literal, Self, final, get_args

from attrs import field, frozen

from a2al import InvalidIdentity
from a2al._app_support import canonical_json as documents
from a2al._base.environment import current_environment
from a2al._runtime.keys import identity
from a2al.coalition import _checks as checks
from a2al.coalition._rules import messages
from a2al.coalition._rules.signing import Key
from a2al.core import arguments

_FIELD = "coalition_owner_key_hex"


@final
@frozen
class Question:
    """What an owner is shown. `content` is the subject as the log has it. Every field is plain JSON."""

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
    """An owner's signed yes or no to one question. Every field is plain JSON."""

    approved: bool
    signed: dict[str, Any] = field(repr=False)

    def __attrs_post_init__(self) -> None:
        arguments.flag(self.approved, "approved")
        arguments.instance(self.signed, "signed", dict)


Owner = Callable[[Question], Consent | Awaitable[Consent | None] | None]


@final
class OwnerKey:
    """The key whose signature is an owner's consent. Keep it where the agent's own code cannot reach it."""

    def __init__(self, seed: bytes) -> None:
        if len(seed := arguments.as_bytes(seed, "seed")) != 32:
            raise ValueError(f"`seed` is 32 bytes, not {len(seed)}.")
        self._seed = seed
        self._key = Key.from_seed("owner", seed)

    def __repr__(self) -> str:
        return f"<OwnerKey {self._key.public.jwk['x']}>"

    @classmethod
    def generate(cls) -> Self:
        """A new key. `save` it, since only the key that approved a join can consent for that member."""
        return cls(current_environment.get().random.randbytes(32))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, password: str | None = None) -> Self:
        """Read what `save` wrote. Any other file raises `InvalidIdentity`."""

        def read(document: dict[str, Any]) -> bytes:
            if not re.fullmatch("[0-9a-f]{64}", digits := str(document.get(_FIELD))):
                raise InvalidIdentity("It is not an owner's key.")
            return bytes.fromhex(digits)

        arguments.instance(password, "password", str, None)
        return cls(identity.load_document(arguments.path(path, "path"), password, read))

    def save(self, path: str | os.PathLike[str], *, password: str | None = None) -> None:
        """Write a new file, for its owner alone to read. An existing one raises `FileExistsError`."""
        arguments.instance(password, "password", str, None)
        if os.path.lexists(Path(arguments.path(path, "path")).expanduser()):
            raise FileExistsError(f"{path} exists, and may hold the only copy of a key. Choose another name.")
        identity.save_document(path, password, {_FIELD: self._seed.hex()})

    def approve(self, question: Question, *, option: str | None = None) -> Consent:
        """Say yes. A tension needs the id of the `option`."""
        arguments.instance(question, "question", Question)
        arguments.instance(option, "option", str, None)
        if question.kind == "join":
            proof = messages.owner_proof(
                question.coalition_id, question.participant, question.card_url, jwk := self._key.public.jwk
            )
            return Consent(True, {"owner_key": jwk, "owner_proof": self._key.sign(proof)})
        if (choice := option or question.id) not in (options := _options(question)):
            raise ValueError(f"`option` is one of {options}, and not {option!r:.60}.")
        return self._answer(question, choice, True)

    def refuse(self, question: Question) -> Consent:
        """Say no, which is final for this revision. To pass over a plan for another, return None instead."""
        arguments.instance(question, "question", Question)
        return (
            Consent(False, {})
            if question.kind == "join"
            else self._answer(question, _options(question)[0], False)
        )

    def _answer(self, question: Question, choice: str, consent: bool) -> Consent:
        subject = {"kind": question.kind, "id": question.id, "revision": question.revision}
        decided_at = documents.timestamp(current_environment.get().wall())
        decide = {"subject": subject, "choice": choice, "consent": consent, "decided_at": decided_at}
        signature = self._key.sign(messages.consent(question.coalition_id, question.participant, decide))
        return Consent(consent, {**decide, "consent_sig": signature})


def _options(question: Question) -> list[str]:
    is_tension = question.kind == "tension_option"
    return [one["option_id"] for one in question.content["options"]] if is_tension else [question.id]
