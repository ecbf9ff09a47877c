"""Checking what a user wants to send, before anything is stored."""

import re

from a2al._features import arguments
from a2al._features.messages.queueing import Draft
from a2al.core.errors import TooLarge
from a2al.core.messages import envelopes
from a2al.core.messages.letters import ENVELOPE_NOTE, NOTE_BYTES_MAX, SENTENCE_MAX, Kind


def note(body: str | bytes, reply_to: str | None, type: int) -> Draft:
    if not isinstance(body, str | bytes | bytearray | memoryview):
        raise TypeError(f"A note is text or bytes, not {body.__class__.__name__}. Try `json.dumps`.")
    data = body.encode() if isinstance(body, str) else bytes(body)
    if arguments.whole(type, "type", 0, 255) == ENVELOPE_NOTE:
        raise ValueError(f"Notes of type {ENVELOPE_NOTE} carry chat. Choose another type.")
    _check_size("note", len(data), NOTE_BYTES_MAX, "Split it, or let the peer fetch it.")
    return Draft(Kind.NOTE, data, int(type), None if reply_to is None else message_id(reply_to, "reply_to"))


def chat(text: str, reply_to: str | None, sentence: int | None) -> Draft:
    data = arguments.text(text, "text").encode()
    advice = "A quote, backslash or line break counts as two. Split it, or send a note."
    _check_size("chat message", envelopes.text_size(data), envelopes.TEXT_BYTES_MAX, advice)
    if sentence is not None:
        arguments.whole(sentence, "sentence", 1, SENTENCE_MAX)
        if reply_to is None:
            raise ValueError("`sentence` counts within the message that `reply_to` names. Give that too.")
    return Draft(Kind.CHAT, data, 0, None if reply_to is None else message_id(reply_to, "reply_to"), sentence)


def message_id(value: str, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` is the `id` of a message or a delivery, not {type(value).__name__}.")
    if not re.fullmatch("([0-9a-f]{32}){1,2}", id := value.strip().lower()):
        raise ValueError(f"`{name}` is a message's id, which is 32 or 64 hex digits, not {value!r:.80}.")
    return id


def _check_size(what: str, size: int, limit: int, advice: str) -> None:
    if size > limit:
        raise TooLarge(f"This {what} is {size} bytes and the limit is {limit}. {advice}", size, limit)
