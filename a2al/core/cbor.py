"""CBOR as the protocol uses it: canonical going out, strict and typed coming in."""

from io import BytesIO
from typing import Any, NoReturn, Self, TypeVar

import cbor2

from a2al.core.errors import Malformed

T = TypeVar("T")

DEPTH_MAX = 12
UINT64_MAX = 2**64 - 1


class _NoTags(dict[int, Any]):
    def __getitem__(self, tag: int) -> NoReturn:
        raise Malformed(f"CBOR tag {tag}")


def encode(value: object) -> bytes:
    return cbor2.dumps(value, canonical=True)


def decode(data: bytes) -> object:
    """One value, with no tags, repeated keys, indefinite lengths, deep nesting or trailing bytes."""
    source = BytesIO(data)
    decoder = cbor2.CBORDecoder(
        source,
        semantic_decoders=_NoTags(),
        max_depth=DEPTH_MAX,
        allow_indefinite=False,
        allow_duplicate_keys=False,
    )
    try:
        value = decoder.decode()
    except cbor2.CBORDecodeError as error:
        raise Malformed(f"bad CBOR: {error}") from error
    if source.tell() != len(data):
        raise Malformed("bytes follow the CBOR value")
    return value


def sparse(fields: dict[int, Any]) -> dict[int, Any]:
    """Optional fields, less the empty ones: a2ald drops a signed message that spells those out."""
    return {key: value for key, value in fields.items() if value}


class Fields:
    """A map with integer keys, read field by field. Types are matched exactly, because `True == 1`."""

    __slots__ = ("raw",)

    def __init__(self, value: object) -> None:
        if type(value) is not dict or any(type(key) is not int for key in value):
            raise Malformed("expected a map with integer keys")
        self.raw: dict[int, object] = value

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls(decode(data))

    def __contains__(self, key: int) -> bool:
        return key in self.raw

    def get(self, key: int, kind: type[T], default: T | None = None) -> T:
        """The field, which is required unless there is a default. Null counts as absent."""
        value = self.raw.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not kind:
            raise Malformed(f"field {key} is not of type {kind.__name__}")
        return value

    def uint(self, key: int, most: int = UINT64_MAX, default: int | None = None) -> int:
        if not 0 <= (value := self.get(key, int, default)) <= most:
            raise Malformed(f"field {key} is out of range")
        return value

    def sized(self, key: int, *sizes: int) -> bytes:
        if len(value := self.get(key, bytes)) not in sizes:
            raise Malformed(f"field {key} has the wrong length")
        return value

    def items(self, key: int, kind: type[T]) -> list[T]:
        values = self.get(key, list, [])
        if any(type(value) is not kind for value in values):
            raise Malformed(f"field {key} is not a list of {kind.__name__}")
        return values

    def map(self, key: int) -> "Fields":
        return Fields(self.raw.get(key))

    def maps(self, key: int) -> list["Fields"]:
        return [Fields(value) for value in self.get(key, list, [])]
