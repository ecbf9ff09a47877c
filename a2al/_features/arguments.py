"""Checking what users pass, where a wrong type would otherwise fail late or obscurely."""

import math
from collections.abc import Iterable

from a2al.core.errors import TooLarge

WHOLE_MAX = 2**63 - 1


def text(value: str, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` is text, not {type(value).__name__}.")
    return str.__str__(value)  # a subclass, such as an enum, is published as its plain text


def texts(values: str | Iterable[str], name: str) -> list[str]:
    """One text is a list of one, and never a list of its letters."""
    return [text(value, name) for value in ([values] if isinstance(values, str) else values)]


def as_bytes(value: bytes, name: str) -> bytes:
    """A copy, unless the value cannot change."""
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"`{name}` is bytes, not {type(value).__name__}. Encode any text first.")
    return bytes(value)


def body(value: str | bytes, what: str) -> bytes:
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"{what} is text or bytes, not {type(value).__name__}. Try `json.dumps`.")
    return value.encode() if isinstance(value, str) else bytes(value)


def check_size(what: str, size: int, limit: int, advice: str) -> None:
    if size > limit:
        raise TooLarge(f"This {what} is {size} bytes and the limit is {limit}. {advice}", size, limit)


def whole(value: int, name: str, least: int = 0, most: int = WHOLE_MAX) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"`{name}` is a whole number, not {type(value).__name__}.")
    if not least <= value <= most:
        raise ValueError(f"`{name}` is from {least} to {most}, not {value}.")
    return value


def limit(value: int | None) -> int | None:
    return None if value is None else whole(value, "limit")


def seconds(value: float, name: str) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"`{name}` is a number of seconds, not {type(value).__name__}.")
    if not 0 <= value < math.inf:
        raise ValueError(f"`{name}` is a finite number of seconds from 0 up, not {value}.")
    return value


def timeout(value: float | None) -> float | None:
    """None for no limit. One that has run out already, as the rest of a deadline may have, is 0."""
    if value is None or value == math.inf:
        return None
    return 0 if isinstance(value, int | float) and value < 0 else seconds(value, "timeout")
