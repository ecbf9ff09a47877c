"""CBOR as the protocol uses it: canonical going out, strict and typed coming in."""

from io import BytesIO
from typing import Any, NoReturn, Self, TypeVar

import cbor2

from a2al.core.errors import Malformed

T = TypeVar("T")

DEPTH_MAX = 12
ITEMS_MAX = 8192  # a full batch of letters has about 6,000
LONG_BYTES = 32  # a string this long is not counted: it takes little more memory than it took on the wire
UNMEASURED_BYTES_MAX = 2048  # a datagram, which can do little harm and must be quick
UINT64_MAX = 2**64 - 1
_BYTES, _TEXT, _ARRAY, _MAP, _TAG = range(2, 7)


class _NoTags(dict[int, Any]):
    def __getitem__(self, tag: int) -> NoReturn:
        raise Malformed(f"CBOR tag {tag}")


def encode(value: object) -> bytes:
    return cbor2.dumps(value, canonical=True)


def encode_in_order(fields: dict[int, Any]) -> bytes:
    """The same bytes in a third of the time, given keys that ascend from 0, and no map or float inside."""
    return cbor2.dumps(fields)


def decode(data: bytes) -> object:
    """One value, with no tags, repeated keys, indefinite lengths, deep nesting or trailing bytes."""
    if len(data) > UNMEASURED_BYTES_MAX:
        _measure(data)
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


def _measure(data: bytes) -> None:
    """Refuse, before anything is built, what would cost far more than its size.

    One byte can make an object of 80, and arrays as a map's keys can all be given the same hash.
    """
    at, spare, left, in_map = 0, ITEMS_MAX, 1, False
    outer: list[tuple[int, bool]] = []
    while left or outer:
        if not left:
            left, in_map = outer.pop()
            continue
        if at >= len(data):
            raise Malformed("bad CBOR: it is cut short")
        major, size = data[at] >> 5, data[at] & 31
        at, left = at + 1, left - 1
        if size > 27 or major == _TAG:
            raise Malformed("bad CBOR: a tag, or a length that is not definite")
        if size > 23:
            start, at = at, at + (1 << size - 24)
            size = int.from_bytes(data[start:at])
        if major in (_BYTES, _TEXT):
            at += size
            if size >= LONG_BYTES:
                continue
        elif major in (_ARRAY, _MAP):
            if in_map and left % 2:
                raise Malformed("bad CBOR: a key is an array or a map")
            outer.append((left, in_map))
            left, in_map = (2 * size, True) if major == _MAP else (size, False)
        if (spare := spare - 1) < 0:
            raise Malformed("the CBOR has too many items")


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
