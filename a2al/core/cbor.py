"""CBOR as the protocol uses it: canonical going out, strict and typed coming in."""

from io import BytesIO
from typing import Any, NoReturn, Self, TypeVar

import cbor2

from a2al.core.errors import Malformed

T = TypeVar("T")

DEPTH_MAX = 12
ITEMS_MAX = 8192  # a full batch of letters has about 6,000
LONG_BYTES = 32  # a string this long is not counted: it takes little more memory than it took on the wire
UNCHECKED_BYTES_MAX = 2048  # a datagram, which can do little harm and must be quick
UINT64_MAX = 2**64 - 1
_BYTES, _TEXT, _ARRAY, _MAP, _TAG = range(2, 7)  # CBOR's major types


class _NoTags(dict[int, Any]):
    """A table of tag decoders for cbor2 that refuses every tag."""

    def __getitem__(self, tag: int) -> NoReturn:
        raise Malformed(f"CBOR tag {tag}")


def encode(value: object) -> bytes:
    return cbor2.dumps(value, canonical=True)


def encode_in_order(fields: dict[int, Any]) -> bytes:
    """Encode a map in a third of the time that `encode` takes.

    The bytes are the same only if it has no float, and each map in it has ascending keys, none negative.
    """
    return cbor2.dumps(fields)


def decode(data: bytes) -> object:
    """Decode one value, with no tags, repeated keys, indefinite lengths, deep nesting or trailing bytes."""
    if len(data) > UNCHECKED_BYTES_MAX:
        _check_cost(data)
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


def _check_cost(data: bytes) -> None:
    """Refuse, before anything is built, what would cost far more than its size.

    One byte can make an object of 80, and arrays as a map's keys can all be given the same hash.
    """
    offset = 0
    item_count = 0
    remaining = 1  # of the items in the present array or map, where keys and values each count
    in_map = False
    enclosing: list[tuple[int, bool]] = []
    while remaining or enclosing:
        if not remaining:
            remaining, in_map = enclosing.pop()
            continue
        if offset >= len(data):
            raise Malformed("bad CBOR: it is cut short")
        major = data[offset] >> 5
        size = data[offset] & 31
        offset += 1
        remaining -= 1
        if size > 27 or major == _TAG:
            raise Malformed("bad CBOR: a tag, or a length that is not definite")
        if size > 23:  # the size is in the next 1, 2, 4 or 8 bytes
            end = offset + (1 << (size - 24))
            size = int.from_bytes(data[offset:end])
            offset = end
        if major in (_BYTES, _TEXT):
            offset += size
            if size >= LONG_BYTES:
                continue
        elif major in (_ARRAY, _MAP):
            if in_map and remaining % 2:
                raise Malformed("bad CBOR: a key is an array or a map")
            enclosing.append((remaining, in_map))
            in_map = major == _MAP
            remaining = 2 * size if in_map else size
        item_count += 1
        if item_count > ITEMS_MAX:
            raise Malformed("the CBOR has too many items")


def sparse(fields: dict[int, Any]) -> dict[int, Any]:
    """Leave out the empty ones of these optional fields: a2ald drops a signed message that has them."""
    return {key: value for key, value in fields.items() if value}


class Fields:
    """A decoded map with integer keys, to be read field by field. Any wrong field raises `Malformed`.

    Types are matched exactly, because `True == 1`.
    """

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
        """Read a field, which is required unless there is a default. Null counts as absent."""
        value = self.raw.get(key)
        if value is None and default is not None:
            return default
        if type(value) is not kind:
            raise Malformed(f"field {key} is not of type {kind.__name__}")
        return value

    def uint(self, key: int, most: int = UINT64_MAX, default: int | None = None) -> int:
        """Read an unsigned integer."""
        value = self.get(key, int, default)
        if not 0 <= value <= most:
            raise Malformed(f"field {key} is out of range")
        return value

    def sized(self, key: int, *sizes: int) -> bytes:
        """Read bytes that have one of these lengths."""
        value = self.get(key, bytes)
        if len(value) not in sizes:
            raise Malformed(f"field {key} has the wrong length")
        return value

    def items(self, key: int, kind: type[T]) -> list[T]:
        """Read a list of one type, which is empty if it is absent."""
        values = self.get(key, list, [])
        if any(type(value) is not kind for value in values):
            raise Malformed(f"field {key} is not a list of {kind.__name__}")
        return values

    def map(self, key: int) -> "Fields":
        return Fields(self.raw.get(key))

    def maps(self, key: int) -> list["Fields"]:
        return [Fields(value) for value in self.get(key, list, [])]
