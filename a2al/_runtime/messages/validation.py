"""Checking what a user wants to send, before anything is stored."""

import re

from a2al._base import arguments
from a2al._runtime.messages.tx_outbox import Draft
from a2al.core.messages import envelopes
from a2al.core.messages.letters import ENVELOPE_NOTE, NOTE_BYTES_MAX, SENTENCE_MAX, Kind
from a2al.core.objects.refs import JSON_BYTES_MAX


def note(body: str | bytes, reply_to: str | None, type: int) -> Draft:
    data = _body(body)
    if arguments.whole(type, "type", 0, 255) == ENVELOPE_NOTE:
        raise ValueError(f"Notes of type {ENVELOPE_NOTE} carry chat. Choose another type.")
    arguments.check_size("note", len(data), NOTE_BYTES_MAX, "Pass it as `file=`.")
    return Draft(Kind.NOTE, data, int(type), None if reply_to is None else message_id(reply_to, "reply_to"))


def chat_answer(body: str | bytes, reply_to: str, *, has_file: bool) -> Draft:
    try:
        text = _body(body).decode()
    except UnicodeDecodeError:
        raise ValueError(
            "`body` must be text or UTF-8 to answer chat. Send other bytes as `file=`."
        ) from None
    return chat(text, reply_to, None, has_file=has_file)


def chat(text: str, reply_to: str | None, sentence: int | None, *, has_file: bool) -> Draft:
    data = arguments.text(text, "text").encode()
    advice = "A quote, backslash or line break counts as two. Split it, or send a note."
    limit = envelopes.TEXT_BYTES_MAX - JSON_BYTES_MAX * has_file
    arguments.check_size("chat message", envelopes.text_size(data), limit, advice)
    if sentence is not None:
        arguments.whole(sentence, "sentence", 1, SENTENCE_MAX)
        if reply_to is None:
            raise ValueError("`sentence` counts within the message that `reply_to` names. Give that too.")
    return Draft(Kind.CHAT, data, 0, None if reply_to is None else message_id(reply_to, "reply_to"), sentence)


def message_id(value: str, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` is the `id` of a message or a delivery, not {type(value).__name__}.")
    if not re.fullmatch("([0-9a-f]{32}){1,2}", id := value.strip().lower()):
        raise ValueError(
            f"`{name}` is a message's id, which is 32 or 64 hex digits, not {arguments.quoted(value)}."
        )
    return id


def _body(body: str | bytes) -> bytes:
    return arguments.body(arguments.text(body, "body") if isinstance(body, str) else body, "`body`")
