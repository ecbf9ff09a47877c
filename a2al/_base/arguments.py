"""Checking what users pass, where a wrong type would otherwise fail late or obscurely."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from a2al.core.arguments import WHOLE_MAX, as_bytes, flag, instance, is_bare_key, quoted, seconds, text, whole
from a2al.core.errors import TooLarge

__all__ = ["WHOLE_MAX", "as_bytes", "flag", "instance", "is_bare_key", "quoted", "seconds", "text", "whole"]


def texts(values: str | Iterable[str], name: str) -> list[str]:
    """One text is a list of one, and never a list of its letters."""
    if not isinstance(values, Iterable) or isinstance(values, bytes | Mapping):
        raise TypeError(f"`{name}` is text or a list of texts, not {type(values).__name__}.")
    return [text(value, name) for value in ([values] if isinstance(values, str) else values)]


def mapping(value: Mapping[Any, Any] | None, name: str) -> dict[Any, Any]:
    """A copy, which is empty for None."""
    instance(value, name, Mapping, None)
    return dict(value or {})


def function(value: Callable[..., object], name: str, *parameters: str) -> None:
    """Check that it can be called with one argument for each of `parameters`."""
    form = f"`{name}` must be callable as {name}({', '.join(parameters)})"
    if not callable(value):
        raise TypeError(f"{form}, and {type(value).__name__} is not.")
    try:
        signature = inspect.signature(value, follow_wrapped=False)  # a decorator may supply some arguments
    except (TypeError, ValueError, NameError):  # a built-in, or annotations that only a type checker reads
        return
    try:
        signature.bind(*parameters)
    except TypeError as error:
        raise TypeError(f"{form}, and this one is not: {error}.") from None


def body(value: str | bytes, what: str) -> bytes:
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"{what} is text or bytes, not {type(value).__name__}. Try `json.dumps`.")
    return value.encode() if isinstance(value, str) else bytes(value)


def check_size(what: str, size: int, limit: int, advice: str) -> None:
    if size > limit:
        raise TooLarge(f"This {what} is {size} bytes and the limit is {limit}. {advice}", size, limit)


def limit(value: int | None, name: str = "limit") -> int | None:
    return None if value is None else whole(value, name)


def timeout(value: float | None) -> float | None:
    """None for no limit. One that has run out already, as the rest of a deadline may have, is 0."""
    if value is None or value == math.inf:
        return None
    return 0 if isinstance(value, int | float) and value < 0 else seconds(value, "timeout")
