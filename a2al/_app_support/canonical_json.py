"""Reading and writing JSON that is signed or hashed.

A signature is worth little if two parsers can disagree on what was signed. So `read` accepts only JSON that
has one meaning, and `encode` gives each value exactly one spelling.
"""

import hashlib
import json
import math
from datetime import UTC, datetime
from typing import Any

import pydantic
import rfc8785

from a2al.core.json_depth import DEPTH_MAX, NestedTooDeeply, is_shallow, parse_json


class BadDocument(ValueError):
    """Some text is not JSON, or a value has no canonical form."""


def read(data: bytes | str) -> Any:
    """Parse JSON, or raise `BadDocument` if it has no canonical form.

    That rules out a repeated key, deep nesting, a lone surrogate and a number too large to be exact.
    """
    try:
        value = parse_json(
            data, object_pairs_hook=_unique, parse_int=_whole, parse_float=_finite, parse_constant=_finite
        )
        _check_depth(value)
        # This fails on a lone surrogate, which `loads` lets through.
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadDocument("a text has a lone surrogate") from None
    except NestedTooDeeply:
        raise BadDocument(f"it is nested more than {DEPTH_MAX} deep") from None
    except ValueError as error:
        raise BadDocument(f"{error!s:.200}") from None
    return value


def encode(value: Any) -> bytes:
    """Write a value in the canonical form of RFC 8785, or raise `BadDocument`."""
    _check_depth(value)
    try:
        return rfc8785.dumps(value)
    except ValueError as error:
        raise BadDocument(ascii(str(error))[1:-1][:200]) from None


def digest(value: Any) -> str:
    """The SHA-256 of a value's canonical form, in hexadecimal."""
    return hashlib.sha256(encode(value)).hexdigest()


def timestamp(wall: float) -> str:
    """Write a Unix time as RFC 3339 does, in UTC and to the millisecond."""
    return datetime.fromtimestamp(wall, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def describe_errors(error: pydantic.ValidationError) -> str:
    """Describe the first few faults of a document, without the values that caused them."""
    descriptions = []
    for fault in error.errors(include_url=False, include_input=False)[:5]:
        path = ".".join(f"{step!s:.40}" for step in fault["loc"])
        message = fault["msg"][:200]
        descriptions.append(f"{path}: {message}" if path else message)
    return "; ".join(descriptions)


def _check_depth(value: Any) -> None:
    if not is_shallow(value):
        raise BadDocument(f"it is nested more than {DEPTH_MAX} deep")


def _whole(text: str) -> int:
    number = int(text)
    if abs(number) >= 2**53:
        raise ValueError("a whole number is beyond 2**53, so send it as text")
    return number


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("a number is not finite")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members
