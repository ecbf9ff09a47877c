"""Checking the arguments that users pass to a room, before anything is stored."""

import re
from collections.abc import Iterable

from attrs import evolve

from a2al._base import arguments
from a2al._runtime.objects.store import File, check_file
from a2al._runtime.rooms.entries_sql import EntryFilter
from a2al.core.errors import InvalidAID
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import JSON_BYTES_MAX, Attachment, ObjectRef
from a2al.core.rooms import entries
from a2al.core.rooms.entries import EntryContent
from a2al.core.rooms.values import RoomLink

_BLANK = Attachment(ObjectRef("0" * 64), "")


def entry_id(value: str, name: str) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` is the `id` of an entry, not {type(value).__name__}.")
    id = value.strip().lower()
    if not re.fullmatch("[0-9a-f]{64}", id):
        raise ValueError(f"`{name}` is an entry's id, which is 64 hex digits, not {arguments.quoted(value)}.")
    return bytes.fromhex(id)


def named_aid(value: AID | str, name: str) -> AID:
    """Make an AID, with the argument's name in any error."""
    try:
        return AID(value)
    except InvalidAID as error:
        raise InvalidAID(f"`{name}`: {error}") from None


def named_link(text: str, name: str) -> RoomLink:
    """Read a link, with the argument's name in any error."""
    try:
        return RoomLink.parse(text)
    except ValueError as error:  # or InvalidAID, which is one
        raise type(error)(f"`{name}`: {error}") from None


def make_filter(
    kind: str | None,
    author: AID | str | None,
    to: AID | str | None,
    reply_to: str | None,
    *,
    unverified: bool,
) -> EntryFilter:
    """Check the filters of `Room.read` and `Room.follow`."""
    return EntryFilter(
        kind=None if kind is None else arguments.text(kind, "kind"),
        author=None if author is None else bytes(named_aid(author, "author")),
        to=None if to is None else bytes(named_aid(to, "to")),
        reply_to=None if reply_to is None else entry_id(reply_to, "reply_to"),
        unverified=arguments.flag(unverified, "unverified"),
    )


def make_draft(
    body: str | bytes, kind: str, to: AID | str | Iterable[AID | str], reply_to: str | None, file: File | None
) -> EntryContent:
    """Check the arguments of `Room.append`. The file is added by `with_file`, once it has been stored."""
    if isinstance(body, str):
        body = arguments.text(body, "body")
    data = arguments.body(body, "`body`")
    kind = arguments.text(kind, "kind")
    if kind in entries.RESERVED:
        raise ValueError(f"The room writes entries of the `kind` {kind!r} itself. Use its method for that.")
    arguments.check_size("kind", len(kind.encode()), entries.KIND_BYTES_MAX, "Shorten it.")
    if file is not None:
        check_file(file)
        _check_caption(data)
    arguments.check_size("entry", len(data), entries.BODY_BYTES_MAX, "Pass it as `file=`.")
    peers = to if isinstance(to, Iterable) and not isinstance(to, str | bytes) else [to]
    mentions = tuple(dict.fromkeys(bytes(named_aid(peer, "to")) for peer in peers))
    if len(mentions) > entries.MENTIONS_MAX:
        raise ValueError(f"`to` mentions up to {entries.MENTIONS_MAX} agents, not {len(mentions)}.")
    answered = b"" if reply_to is None else entry_id(reply_to, "reply_to")
    if not any(answered):  # on the wire, an id of all zeros means none
        answered = b""
    return EntryContent.draft(kind, data, reply_to=answered, to=mentions)


def with_file(draft: EntryContent, attachment: Attachment) -> EntryContent:
    """Make a draft refer to an object, with its body as the caption."""
    kind = entries.FILE if draft.kind == entries.MESSAGE else draft.kind
    body = attachment.describe(draft.body.decode())
    return evolve(draft, kind=kind, body=body, ref=bytes.fromhex(attachment.ref.id))


def _check_caption(data: bytes) -> None:
    caption = data.decode(errors="replace")
    if caption.encode() != data:
        raise ValueError("With `file`, the body is a caption, and must be text.")
    size = len(_BLANK.describe(caption)) - len(_BLANK.describe(""))
    advice = "A quote, backslash or line break counts as two."
    arguments.check_size("caption", size, entries.BODY_BYTES_MAX - JSON_BYTES_MAX, advice)
