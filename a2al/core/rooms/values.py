"""The values of a room that users handle: its link, an invitation to it, and an entry as it is read."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self, final

from attrs import field, frozen

from a2al.core.arguments import instance, quoted
from a2al.core.errors import InvalidAID
from a2al.core.identity.aid import AID
from a2al.core.json_depth import parse_json
from a2al.core.objects.refs import Attachment, ObjectRef
from a2al.core.rooms.entries import RETRACT, EntryContent, is_aid

INVITATION_NOTE = 16  # the type of a note that is an invitation
INVITATION_BYTES_MAX = 389  # which a2ald can open
HINTS_MAX = 16
PASTED_MAX = 4096
_TITLE_BYTES = 80
_REPR_BYTES = 60


@final
@frozen
class RoomLink:
    """The name of a room, whose text is `a2al://<creator>/groups/<id>`. Knowing it grants nothing.

    Attributes:
        creator: The agent that made the room.
        room: The room's id, which is 32 bytes.
    """

    creator: AID
    room: bytes

    def __str__(self) -> str:
        return f"a2al://{self.creator}/groups/{self.room.hex()}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a link from text.

        Args:
            text: The link. It may have line breaks or invisible characters in it, and other text around it.

        Raises:
            ValueError: The text has no whole link in it.
            InvalidAID: The link's creator is not an AID.
        """
        instance(text, "text", str)
        cleaned = re.sub("[^0-9A-Za-z:/]", "", text[:PASTED_MAX])
        found = re.search("(?i)a2al://(?P<creator>[0-9a-z]+)/groups/(?P<id>[0-9a-f]{0,64})", cleaned)
        if not found or len(found["id"]) < 64:
            fault = "its id is cut short" if found else "it should look like a2al://<AID>/groups/<id>"
            raise ValueError(f"{quoted(text)} is not a room's link: {fault}.")
        return cls(AID(found["creator"]), bytes.fromhex(found["id"]))


@frozen
class Invitation:
    """A note that tells an agent that it has been invited to a room.

    It is only a claim, until the room's entries bear it out. `hints` are members to ask for those.
    """

    link: RoomLink
    hints: tuple[AID, ...]

    @classmethod
    def read(cls, type: int, body: bytes) -> Self | None:
        """Read a note as an invitation, or return None if it is not one."""
        if type != INVITATION_NOTE or len(body) > PASTED_MAX:
            return None
        try:
            fields = parse_json(body)
            link = RoomLink.parse(fields["link"])
            listed = list(fields.get("member_hints") or ())
        except (ValueError, TypeError, KeyError):
            return None
        hints = []
        for hint in listed[:HINTS_MAX]:
            with suppress(InvalidAID):
                hints.append(AID(hint))
        return cls(link, tuple(hints))


def write_invitation(link: RoomLink, title: str, members: Iterable[AID]) -> bytes:
    """Encode the body of an invitation, with as many of the members as fit."""
    plain = "".join(c for c in title if c.isprintable() and c not in '"\\')
    short_title = plain.encode()[:_TITLE_BYTES].decode(errors="ignore")

    def encode(hints: list[str]) -> bytes:
        fields = {"link": str(link), "title": short_title, "member_hints": hints}
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()

    hints: list[str] = []
    for member in members:
        if len(encode([*hints, str(member)])) > INVITATION_BYTES_MAX:
            break
        hints.append(str(member))
    return encode(hints)


def _abbreviate(body: bytes) -> str:
    return f"{body[:_REPR_BYTES]!r}..." if len(body) > _REPR_BYTES else repr(body)


def _as_tuple(aids: Iterable[AID]) -> tuple[AID, ...]:
    """Take a list too, which is how a serialiser gives a tuple back."""
    return tuple(aids)


@final
@frozen
class Entry:
    """One entry of a room.

    Attributes:
        id: Its hash in hexadecimal, which is the same at every member.
        seq: Its number in this replica. Other members number it differently.
        author: The agent that signed it.
        kind: What sort of entry it is, such as `msg`, `file` or `invite`.
        body: What it says. With a `file`, this is the caption.
        to: The agents that it mentions.
        reply_to: The id of the entry that it answers, if any.
        file: The object that it refers to, if any.
        target: Whom it is about, if it is a membership entry.
        sent_at: Unix time by the author's clock.
        verified: False only for an entry that is hidden unless `unverified=True` is passed.
        retracted: Whether its author has withdrawn it. If so, it has no body or file.
    """

    id: str
    seq: int
    author: AID
    kind: str
    body: bytes = field(repr=_abbreviate)
    to: tuple[AID, ...] = field(converter=_as_tuple, repr=False)
    reply_to: str | None = field(repr=False)
    file: ObjectRef | None = field(repr=False)
    target: AID | None = field(repr=False)
    sent_at: float = field(repr=False)
    verified: bool = field(repr=False)
    retracted: bool = field(repr=False)

    @property
    def text(self) -> str:
        """The body as UTF-8, with U+FFFD for what is not."""
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        """Parse the body as JSON.

        Raises:
            ValueError: It is not JSON, or is nested more than 200 deep.
        """
        return parse_json(self.body)


@frozen
class StoredEntry:
    """An entry as a replica's storage gives it back, from which the `Entry` that users see is made."""

    id: bytes
    content: EntryContent
    seq: int
    is_shown: bool
    is_retracted: bool

    def present(self, room: bytes) -> Entry:
        content = self.content
        author = AID(content.author)
        target = content.target
        body = b"" if self.is_retracted or target or content.kind == RETRACT else content.body
        file = None
        if content.ref and not self.is_retracted:
            attachment, body = Attachment.described(content.ref, body)
            file = attachment.given_by(author, room)
        return Entry(
            id=self.id.hex(),
            seq=self.seq,
            author=author,
            kind=content.kind,
            body=body,
            to=tuple(AID(peer) for peer in content.to if is_aid(peer)),
            reply_to=content.reply_to.hex() or None,
            file=file,
            target=AID(target) if target else None,
            sent_at=content.ts / 1000,
            verified=self.is_shown,
            retracted=self.is_retracted,
        )
