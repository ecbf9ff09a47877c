"""Checking what users pass to send a message, and making its draft."""

import re
from collections.abc import Mapping

from attrs import evolve

from a2al._base import arguments
from a2al._runtime.messages.transactions import LetterDraft
from a2al.core.messages import envelopes
from a2al.core.messages import headers as message_headers
from a2al.core.messages.letters import (
    ENVELOPE_NOTE,
    LIFETIME_S,
    NOTE_BYTES_MAX,
    SENTENCE_MAX,
    LetterKind,
)
from a2al.core.objects.refs import JSON_BYTES_MAX


def note_draft(body: str | bytes, reply_to: str | None, type: int) -> LetterDraft:
    """Check a user's arguments for a note."""
    data = _body(body)
    if arguments.whole(type, "type", 0, 255) == ENVELOPE_NOTE:
        raise ValueError(f"Notes of type {ENVELOPE_NOTE} carry chat. Choose another type.")
    arguments.check_size("note", len(data), NOTE_BYTES_MAX, "Pass it as `file=`.")
    return LetterDraft(LetterKind.NOTE, data, type=int(type), reply_to=checked_reply_to(reply_to))


def chat_draft(text: str, reply_to: str | None, sentence: int | None, *, has_file: bool) -> LetterDraft:
    """Check a user's arguments for a chat message."""
    data = arguments.text(text, "text").encode()
    limit = envelopes.TEXT_BYTES_MAX
    if has_file:
        limit -= JSON_BYTES_MAX  # the reference to it shares the envelope
    advice = "A quote, backslash or line break counts as two. Split it, or send a note."
    if len(data) * envelopes.ESCAPE_BYTES_MAX > limit:  # or it fits however it is escaped
        arguments.check_size("chat message", envelopes.text_size(data), limit, advice)
    if sentence is not None:
        arguments.whole(sentence, "sentence", 1, SENTENCE_MAX)
        if reply_to is None:
            raise ValueError("`sentence` counts within the message that `reply_to` names. Give that too.")
    return LetterDraft(LetterKind.CHAT, data, reply_to=checked_reply_to(reply_to), sentence=sentence)


def chat_reply_draft(body: str | bytes, reply_to: str, *, has_file: bool) -> LetterDraft:
    """Check the arguments of `Message.reply` for a chat message, whose body must be text."""
    try:
        text = _body(body).decode()
    except UnicodeDecodeError:
        raise ValueError(
            "`body` must be text or UTF-8 to answer chat. Send other bytes as `file=`."
        ) from None
    return chat_draft(text, reply_to, sentence=None, has_file=has_file)


def with_headers(draft: LetterDraft, headers: Mapping[str, str] | None) -> LetterDraft:
    """Check a user's headers, and add them. They count towards a note's size, so that it fits a parcel."""
    text = message_headers.encode_users(headers)
    if text is None:
        return draft
    size = len(draft.body) + len(text.encode())
    arguments.check_size("note, with its `headers`,", size, NOTE_BYTES_MAX, "Pass the body as `file=`.")
    return evolve(draft, headers=text)


def with_ttl(draft: LetterDraft, ttl: float | None) -> LetterDraft:
    """Check a user's time to live, and add it."""
    if ttl is None:
        return draft
    is_negative = isinstance(ttl, int | float) and ttl < 0  # which `seconds` would say may be 0
    if is_negative or not 0 < arguments.seconds(ttl, "ttl") <= LIFETIME_S:
        raise ValueError(
            f"`ttl` is above 0 and at most {LIFETIME_S} seconds, the 7 days that mail waits, not {ttl!s:.40}."
        )
    return evolve(draft, ttl_s=float(ttl))


def message_id(value: str, name: str) -> str:
    """Check that the argument of this name is a message's id, and return it in lower case."""
    if not isinstance(value, str):
        raise TypeError(f"`{name}` is the `id` of a message or a delivery, not {type(value).__name__}.")
    id = value.strip().lower()
    if not re.fullmatch("([0-9a-f]{32}){1,2}", id):
        raise ValueError(
            f"`{name}` is a message's id, which is 32 or 64 hex digits, not {arguments.quoted(value)}."
        )
    return id


def checked_reply_to(value: str | None) -> str | None:
    return None if value is None else message_id(value, "reply_to")


def _body(body: str | bytes) -> bytes:
    if isinstance(body, str):
        body = arguments.text(body, "body")
    return arguments.body(body, "`body`")
