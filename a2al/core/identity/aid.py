"""The AID: 21 bytes, a version and a key hash, with several spellings that all compare equal."""

import re
import unicodedata
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache, total_ordering
from typing import final

from a2al.core.arguments import quoted
from a2al.core.errors import InvalidAID
from a2al.core.identity import paralism
from a2al.core.identity.hashes import keccak256, sha256

AID_BYTES = 21
_TEXT_MAX = 200
_BEGINNING = re.compile(r"\W*(a2al://)?(a[023]|0x|bc1|pr1)", re.IGNORECASE)
_WRAPPING = "\"'`<>()[].,;/\u2018\u2019\u201c\u201d"


class Kind(IntEnum):
    """The version bytes that a key can act for."""

    NATIVE = 0xA0
    PARALISM = 0xA2
    ETHEREUM = 0xA3


@final
@total_ordering
class AID:
    """An agent's permanent address. `str()` gives its canonical text and `bytes()` its 21 bytes.

    Text may be in any of the protocol's spellings, and as people paste it: with white space, invisible
    characters, quotes or `a2al://` around it, or all in capitals. Anything else raises `InvalidAID`, saying
    what is wrong.
    """

    __slots__ = ("_bytes",)

    _bytes: bytes

    def __init__(self, value: "str | bytes | AID", /) -> None:
        if isinstance(value, AID):
            data = value._bytes
        elif isinstance(value, bytes):
            data = value
        elif isinstance(value, str):
            try:
                data = _parse(value)
            except ValueError as reason:
                raise InvalidAID(f"{_quoted(value)} is not an AID: {reason}.") from None
        else:
            hint = "".join(f" Pass its `.{name}`." for name in ("aid", "sender") if hasattr(value, name))
            raise InvalidAID(f"An AID is text or 21 bytes, not {type(value).__name__}.{hint}")
        if len(data) != AID_BYTES:
            raise InvalidAID(f"An AID is {AID_BYTES} bytes, not {len(data)}. Pass its text form as a str.")
        if data[0] >> 4 != 0xA:
            raise InvalidAID(f"{data.hex()} is not an AID: it starts with {data[0]:02x}, not a0 to af.")
        self._bytes = data

    def __bytes__(self) -> bytes:
        return self._bytes

    def __str__(self) -> str:
        return _spell(self._bytes)

    def __repr__(self) -> str:
        return f"AID({str(self)!r})"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return self._bytes == other._bytes if isinstance(other, AID) else NotImplemented

    def __lt__(self, other: "AID") -> bool:
        return self._bytes < other._bytes if isinstance(other, AID) else NotImplemented


def native_aid(public_key: bytes) -> AID:
    return AID(bytes([Kind.NATIVE]) + sha256(public_key)[:20])


def node_id(aid: AID) -> bytes:
    """An AID's place in the DHT, and the key that its own records and its notes are stored under."""
    return sha256(bytes(aid))


@lru_cache(1024)
def _spell(data: bytes) -> str:
    if data[0] == Kind.ETHEREUM:
        return "0x" + _with_checksum(data[1:].hex(), keccak256)
    if data[0] == Kind.PARALISM:
        return paralism.to_bech32(data[1:])
    return _with_checksum(data.hex(), sha256)


def _with_checksum(digits: str, digest: Callable[[bytes], bytes]) -> str:
    marks = digest(digits.encode()).hex()
    return "".join(c.upper() if mark >= "8" else c for c, mark in zip(digits, marks, strict=False))


def _quoted(text: str) -> str:
    """A mistyped AID is shown. Other text may be a key or a token that was pasted by mistake."""
    return repr(text) if len(text) <= 56 and _BEGINNING.match(text) else quoted(text)


@lru_cache(1024)
def _parse(pasted: str) -> bytes:
    if len(pasted) > _TEXT_MAX:
        raise ValueError(f"it has {len(pasted)} characters and an AID has at most 43")
    text = "".join(pasted.split())
    if not text.isascii():
        text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    text = re.sub("(?i)^a2al://", "", text.strip(_WRAPPING))
    if not text:
        raise ValueError("it is empty")
    if text[:2].lower() == "0x":
        return bytes([Kind.ETHEREUM]) + _read_hex(text[2:], 40, "an Ethereum AID", keccak256)
    if text[:3].lower() in ("bc1", "pr1"):
        return bytes([Kind.PARALISM]) + paralism.from_bech32(text)
    if text[0] == "1" and 26 <= len(text) <= 35:
        return bytes([Kind.PARALISM]) + paralism.from_base58(text)
    return _read_hex(text, 42, "an AID", sha256)


def _read_hex(digits: str, count: int, name: str, digest: Callable[[bytes], bytes]) -> bytes:
    if stray := re.search(r"[^0-9a-fA-F]", digits):
        raise ValueError(f"{stray[0]!r} is not a hexadecimal digit")
    if len(digits) != count:
        hint = " (an Ethereum address needs its 0x)" if len(digits) == 40 else ""
        raise ValueError(f"it has {len(digits)} digits and {name} has {count}{hint}")
    if digits not in (digits.lower(), digits.upper(), _with_checksum(digits.lower(), digest)):
        raise ValueError(
            "its mix of upper and lower case is a checksum, and a character or its case is wrong"
        )
    return bytes.fromhex(digits)
