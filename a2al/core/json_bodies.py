"""The `json=` argument of a message or an entry, which is only another way to give a body of UTF-8."""

import json
from enum import Enum
from typing import Any

from attrs import frozen

from a2al.core.json_depth import PARSED_DEPTH_MAX, is_shallow


class _Default(Enum):
    """The type of `NO_JSON`. An enum's member is still itself in another process."""

    NO_JSON = "no JSON"

    def __repr__(self) -> str:
        return "..."


NO_JSON: Any = _Default.NO_JSON
"""The default of `json=`, since None is a value to send."""


@frozen
class EncodedJson:
    """A value of `json=` that has been checked and encoded, and so can go to another process unchanged."""

    data: bytes


def encode(value: object) -> EncodedJson:
    """Encode what any recipient can parse, or raise `TypeError` or `ValueError`."""
    if isinstance(value, EncodedJson):
        return value
    if not is_shallow(value, PARSED_DEPTH_MAX):
        raise ValueError(f"`json` contains itself, or is nested more than {PARSED_DEPTH_MAX} deep.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        return EncodedJson(text.encode())
    except UnicodeEncodeError:
        raise ValueError("`json` has text that is not valid Unicode.") from None
    except TypeError as error:
        raise TypeError(f"`json` takes dicts, lists, text, numbers, booleans and None. {error}.") from None
    except ValueError as error:
        raise ValueError(f"`json` has a number that JSON cannot hold, such as NaN. {error}.") from None


def choose_body(body: str | bytes, value: object) -> str | bytes:
    """Return the body that the arguments `body` and `json` give between them."""
    if value is NO_JSON:
        return body
    if not isinstance(body, str | bytes) or body:
        raise ValueError("Give `body` or `json`, not both.")
    return encode(value).data
