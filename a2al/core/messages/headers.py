"""The headers of a message: a small map of text that travels with it, such as a trace's context.

They are sent and stored as the text of one JSON object. As a CBOR map, those of a full batch would pass the
limit on items, and a node that does not know them would refuse the batch.
"""

import json
import re
from collections.abc import Mapping

from a2al.core.json_depth import parse_json

HEADERS_BYTES_MAX = 2048  # as JSON
HEADERS_MAX = 32

_is_name = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}").fullmatch
_is_value = re.compile(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]*").fullmatch


def encode(headers: Mapping[str, str]) -> str | None:
    """Return the JSON of some headers, or None if there are none. Raise `ValueError` if they break a rule."""
    if not headers:
        return None
    for name, value in headers.items():
        if not _is_name(name):
            raise ValueError("A header's name is 1 to 64 small letters, digits, dots, dashes or underscores.")
        if not isinstance(value, str) or not _is_value(value):
            raise ValueError(f"The header {name!r} is not text, or has a control character.")
    text = json.dumps(dict(headers), ensure_ascii=False, separators=(",", ":"))
    if len(headers) > HEADERS_MAX or len(text.encode()) > HEADERS_BYTES_MAX:
        raise ValueError(f"A message has up to {HEADERS_MAX} headers, of {HEADERS_BYTES_MAX} bytes as JSON.")
    return text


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
