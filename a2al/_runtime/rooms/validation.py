"""Checking what a user wants to append, before anything is stored."""

from collections.abc import Iterable

from attrs import evolve

from a2al._base import arguments
from a2al._runtime.objects.store import File, check_file
from a2al._runtime.rooms.reading import entry_id, named_aid
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import JSON_BYTES_MAX, Attachment, ObjectRef
from a2al.core.rooms import entries
from a2al.core.rooms.entries import Content

_BLANK = Attachment(ObjectRef("0" * 64), "")


def entry(
    body: str | bytes, kind: str, to: AID | str | Iterable[AID | str], reply_to: str | None, file: File | None
) -> Content:
    data = arguments.body(arguments.text(body, "body") if isinstance(body, str) else body, "`body`")
    kind = arguments.text(kind, "kind")
    if kind in entries.RESERVED:
        raise ValueError(f"The room writes entries of the `kind` {kind!r} itself. Use its method for that.")
    arguments.check_size("kind", len(kind.encode()), entries.KIND_BYTES_MAX, "Shorten it.")
    if file is not None:
        check_file(file)
        if (caption := data.decode(errors="replace")).encode() != data:
            raise ValueError("With `file`, the body is a caption, and must be text.")
        size = len(_BLANK.describe(caption)) - len(_BLANK.describe(""))
        advice = "A quote, backslash or line break counts as two."
        arguments.check_size("caption", size, entries.BODY_BYTES_MAX - JSON_BYTES_MAX, advice)
    arguments.check_size("entry", len(data), entries.BODY_BYTES_MAX, "Pass it as `file=`.")
    peers = to if isinstance(to, Iterable) and not isinstance(to, str | bytes) else [to]
    mentions = tuple({bytes(named_aid(peer, "to")): None for peer in peers})
    if len(mentions) > entries.MENTIONS_MAX:
        raise ValueError(f"`to` mentions up to {entries.MENTIONS_MAX} agents, not {len(mentions)}.")
    parent = b"" if reply_to is None else entry_id(reply_to, "reply_to")
    return Content(b"", None, 0, kind, parent if any(parent) else b"", mentions, data)


def with_file(draft: Content, attachment: Attachment) -> Content:
    kind = entries.FILE if draft.kind == entries.MESSAGE else draft.kind
    body = attachment.describe(draft.body.decode())
    return evolve(draft, kind=kind, body=body, ref=bytes.fromhex(attachment.ref.id))
