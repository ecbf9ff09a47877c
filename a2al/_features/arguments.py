"""Checking what users pass, where a wrong type would otherwise fail late or obscurely."""

from collections.abc import Iterable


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
