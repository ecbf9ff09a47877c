"""JSON that is signed or hashed: read so that it has one meaning, and written in its canonical form."""

import hashlib
import json
import math
from datetime import UTC, datetime
from typing import Any

import pydantic
import rfc8785

from a2al._base.json_depth import DEPTH_MAX, is_shallow


class BadDocument(ValueError):
    pass


def read(data: bytes | str) -> Any:
    """A value that has a canonical form: no repeated key, deep nesting, lone surrogate or vast number."""
    try:
        value = json.loads(
            data, object_pairs_hook=_unique, parse_int=_whole, parse_float=_finite, parse_constant=_finite
        )
        _check_depth(value)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise BadDocument("a text has a lone surrogate") from None
    except RecursionError:
        raise BadDocument(f"it is nested more than {DEPTH_MAX} deep") from None
    except ValueError as error:
        raise BadDocument(f"{error!s:.200}") from None
    return value


def canonical(value: Any) -> bytes:
    """The form of RFC 8785."""
    _check_depth(value)
    try:
        return rfc8785.dumps(value)
    except ValueError as error:
        raise BadDocument(ascii(str(error))[1:-1][:200]) from None


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()


def timestamp(wall: float) -> str:
    return datetime.fromtimestamp(wall, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def complaint(error: pydantic.ValidationError) -> str:
    """The first few faults, without the values that caused them."""
    faults = error.errors(include_url=False, include_input=False)[:5]
    places = [".".join(f"{step!s:.40}" for step in fault["loc"]) for fault in faults]
    return "; ".join(
        f"{place}{': ' * bool(place)}{fault['msg']:.200}" for place, fault in zip(places, faults, strict=True)
    )


def _check_depth(value: Any) -> None:
    if not is_shallow(value):
        raise BadDocument(f"it is nested more than {DEPTH_MAX} deep")


def _whole(text: str) -> int:
    if abs(number := int(text)) >= 2**53:
        raise ValueError("a whole number is beyond 2**53, so send it as text")
    return number


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return members
