"""A room's link, and the note that carries one to an invitee."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from attrs import frozen

from a2al.core.arguments import quoted
from a2al.core.errors import InvalidAID
from a2al.core.identity.aid import AID

INVITATION_NOTE = 16
INVITATION_BYTES_MAX = 389  # which a2ald can open
HINTS_MAX = 16
PASTED_MAX = 4096
_TITLE_BYTES = 80


@frozen
class Link:
    creator: AID
    room: bytes

    def __str__(self) -> str:
        return f"a2al://{self.creator}/groups/{self.room.hex()}"

    @classmethod
    def parse(cls, pasted: str) -> Self:
        """It may have line breaks or invisible characters in it, and other text around it."""
        text = re.sub("[^0-9A-Za-z:/]", "", pasted[:PASTED_MAX])
        found = re.search("(?i)a2al://([0-9a-z]+)/groups/([0-9a-f]{0,64})", text)
        if not found or len(found[2]) < 64:
            fault = "its id is cut short" if found else "it should look like a2al://<AID>/groups/<id>"
            raise ValueError(f"{quoted(pasted)} is not a room's link: {fault}.")
        return cls(AID(found[1]), bytes.fromhex(found[2]))


@frozen
class Invitation:
    """Only a claim, until the room's entries bear it out. `hints` are members to ask for those."""

    link: Link
    hints: tuple[AID, ...]

    @classmethod
    def read(cls, type: int, body: bytes) -> Self | None:
        """None if the note is not one."""
        if type != INVITATION_NOTE or len(body) > PASTED_MAX:
            return None
        try:
            fields = json.loads(body)
            link, listed = Link.parse(fields["link"]), [*(fields.get("member_hints") or ())]
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        hints = []
        for hint in listed[:HINTS_MAX]:
            with suppress(InvalidAID):
                hints.append(AID(hint))
        return cls(link, tuple(hints))


def write_invitation(link: Link, title: str, members: Iterable[AID]) -> bytes:
    def encode() -> bytes:
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

    plain = "".join(c for c in title if c.isprintable() and c not in '"\\')
    hints: list[str] = []
    fields = {
        "link": str(link),
        "title": plain.encode()[:_TITLE_BYTES].decode(errors="ignore"),
        "member_hints": hints,
    }
    for member in members:
        hints.append(str(member))
        if len(encode()) > INVITATION_BYTES_MAX:
            hints.pop()
            break
    return encode()
