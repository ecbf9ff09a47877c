"""Checking what users pass, where a wrong type would otherwise fail late or obscurely.

A check raises `TypeError` or `ValueError` with the argument's name. This module has those of
`a2al.core.arguments` too, so that code outside the core needs only one import.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from a2al.core.arguments import WHOLE_MAX, as_bytes, flag, instance, is_bare_key, quoted, seconds, text, whole
from a2al.core.errors import TooLarge

__all__ = ["WHOLE_MAX", "as_bytes", "flag", "instance", "is_bare_key", "quoted", "seconds", "text", "whole"]


def texts(values: str | Iterable[str], name: str) -> list[str]:
    """A list of texts. One text is a list of one, and never a list of its characters."""
    if not isinstance(values, Iterable) or isinstance(values, bytes | Mapping):
        raise TypeError(f"`{name}` is text or a list of texts, not {type(values).__name__}.")
    if isinstance(values, str):
        values = [values]
    return [text(value, name) for value in values]


def mapping(value: Mapping[Any, Any] | None, name: str) -> dict[Any, Any]:
    """A copy of a mapping, which is empty for None."""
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
    """The bytes of a body that was given as text or as bytes."""
    if not isinstance(value, str | bytes | bytearray | memoryview):
        raise TypeError(f"{what} is text or bytes, not {type(value).__name__}. Pass a JSON value as `json=`.")
    return value.encode() if isinstance(value, str) else bytes(value)


def check_size(what: str, size: int, limit: int, advice: str) -> None:
    """Raise `TooLarge`, with advice on what to do instead, if `size` is over the limit."""
    if size > limit:
        raise TooLarge(f"This {what} is {size} bytes and the limit is {limit}. {advice}", size, limit)


def limit(value: int | None, name: str = "limit") -> int | None:
    """A limit on a count, or None for no limit."""
    return None if value is None else whole(value, name)


def timeout(value: float | None) -> float | None:
    """Seconds, or None for no limit. A negative timeout, as what is left of a deadline may be, is 0."""
    if value is None or value == math.inf:
        return None
    if isinstance(value, int | float) and value < 0:
        return 0
    return seconds(value, "timeout")
