"""The headers of a message: a small map of text that travels with it.

Two names carry a trace's context, and are left out wherever they do not fit. All others are the user's, and
a message never goes without those.

They are sent and stored as the text of one JSON object. As a CBOR map, those of a full batch would pass the
limit on items, and a node that does not know them would refuse the batch.
"""

import json
import re
from collections.abc import Mapping

from a2al.core.arguments import instance, quoted
from a2al.core.errors import TooLarge
from a2al.core.json_depth import parse_json

HEADERS_BYTES_MAX = 2048  # as JSON
HEADERS_MAX = 32
TRACE_NAMES = ("traceparent", "tracestate")
USER_BYTES_MAX = 1400  # as JSON, which leaves space for a trace's context
USER_HEADERS_MAX = HEADERS_MAX - len(TRACE_NAMES)

_is_name = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}").fullmatch
_is_value = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]*").fullmatch


def encode(headers: Mapping[str, str]) -> str | None:
    """Return the JSON of some headers, or None if there are none. Raise `ValueError` if they break a rule."""
    if not headers:
        return None
    text = _to_json(headers)
    if len(headers) > HEADERS_MAX or len(text.encode()) > HEADERS_BYTES_MAX:
        raise ValueError(f"A message has up to {HEADERS_MAX} headers, of {HEADERS_BYTES_MAX} bytes as JSON.")
    return text


def encode_users(headers: Mapping[str, str] | None) -> str | None:
    """Check the argument `headers`, and return its JSON, or None if it is empty."""
    instance(headers, "headers", Mapping, None)
    if not headers:
        return None
    for name, value in headers.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(
                f"`headers` maps text to text, not {type(name).__name__} to {type(value).__name__}."
            )
        if name in TRACE_NAMES:
            raise ValueError(
                f"`headers` cannot have {name!r}, which the node sends itself while it is tracing."
            )
    if len(headers) > USER_HEADERS_MAX:
        raise ValueError(f"`headers` has up to {USER_HEADERS_MAX} items, not {len(headers)}.")
    text = _to_json(headers)
    size = len(text.encode())
    if size > USER_BYTES_MAX:
        message = (
            f"`headers` is {size} bytes as JSON and the limit is {USER_BYTES_MAX}. Move some to the body."
        )
        raise TooLarge(message, size, USER_BYTES_MAX)
    return text


def with_trace(text: str | None, trace: Mapping[str, str]) -> str | None:
    """Add a trace's context to what `encode_users` has made. A `tracestate` that does not fit is left out."""
    headers = decode(text) | dict(trace)
    if "tracestate" in headers and len(_to_json(headers).encode()) > HEADERS_BYTES_MAX:
        del headers["tracestate"]
    return encode(headers)


def users(text: str | None) -> dict[str, str]:
    """Return the headers that the sender's user gave."""
    return {name: value for name, value in decode(text).items() if name not in TRACE_NAMES}


def decode(text: str | None) -> dict[str, str]:
    """Return the headers in what `encode` or `checked` has made."""
    return json.loads(text) if text else {}


def checked(given: object) -> str | None:
    """Return a peer's headers as `encode` writes them, or None if they break a rule."""
    if not isinstance(given, str) or len(given) > HEADERS_BYTES_MAX:
        return None
    try:
        headers = parse_json(given)
        return encode(headers) if isinstance(headers, dict) else None
    except ValueError:
        return None


def _to_json(headers: Mapping[str, str]) -> str:
    for name, value in headers.items():
        if not _is_name(name):
            raise ValueError(
                "A name in `headers` is 1 to 64 small letters, digits, dots, dashes or underscores, "
                f"and begins with a letter or a digit. {quoted(name)} is not."
            )
        if not isinstance(value, str) or not _is_value(value):
            raise ValueError(f"In `headers`, {name!r} is not valid text, or has a control character.")
    return json.dumps(dict(headers), ensure_ascii=False, separators=(",", ":"))
