"""The AID, which is an agent's address: a version byte and a 20-byte key hash, with its text forms.

A native or an Ethereum AID is written in hexadecimal, whose mix of cases is a checksum. A Paralism AID is
written in Bech32 or Base58, both of a zero byte and then the hash. That Bech32 regroups the 21 bytes as a
whole, unlike a segwit address, so segwit libraries cannot read it.
"""

import re
import unicodedata
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache, total_ordering
from typing import final

from a2al.core.arguments import instance, quoted
from a2al.core.errors import InvalidAID
from a2al.core.identity.hashes import keccak256, sha256

AID_BYTES = 21
_TEXT_MAX = 200
_AID_PREFIX = re.compile(r"\W*(a2al://)?(a[023]|0x|bc1|pr1)", re.IGNORECASE)
_WRAPPING = "\"'`<>()[].,;/\u2018\u2019\u201c\u201d"

_BECH32 = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_BECH32_GENERATORS = (0x3B6A57B2, 0x26508E6D, 0x1EA119FA, 0x3D4233DD, 0x2A1462B3)
_VALID_RESIDUES = (1, 0x2BC830A3)  # Bech32 and Bech32m
_BECH32_GROUPS = 34  # of five bits, before the six of the checksum
_MISTYPED = "its checksum does not match, so a character is wrong"


@final
class AidKind(IntEnum):
    """The kind of master key that an AID is made from. The value is the AID's first byte.

    Attributes:
        NATIVE: An Ed25519 key.
        PARALISM: The secp256k1 key of a Paralism wallet.
        ETHEREUM: The secp256k1 key of an Ethereum wallet.
    """

    NATIVE = 0xA0
    PARALISM = 0xA2
    ETHEREUM = 0xA3


@final
@total_ordering
class AID:
    """An agent's permanent address. `str()` gives its canonical text and `bytes()` its 21 bytes.

    AIDs can be hashed and sorted, and all spellings of one compare equal.

    Args:
        value: An AID, its 21 bytes, or its text. Text may be in any of the protocol's spellings, and as
            people paste it: with white space, invisible characters, quotes or `a2al://` around it, or all in
            capitals.

    Raises:
        InvalidAID: The value is anything else. The message says what is wrong.
    """

    __slots__ = ("_bytes",)

    _bytes: bytes

    def __init__(self, value: "str | bytes | AID") -> None:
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
        return _format(self._bytes)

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
    """Make the AID whose master key is this Ed25519 key."""
    return AID(bytes([AidKind.NATIVE]) + sha256(public_key)[:20])


def node_id(aid: AID) -> bytes:
    """Give an AID's position in the DHT, which is the key that its records and its notes are stored under.

    Args:
        aid: The AID of an agent or a node.
    """
    instance(aid, "aid", AID)
    return sha256(bytes(aid))


@lru_cache(1024)
def _format(data: bytes) -> str:
    if data[0] == AidKind.ETHEREUM:
        return "0x" + _with_checksum(data[1:].hex(), keccak256)
    if data[0] == AidKind.PARALISM:
        return _to_bech32(data[1:])
    return _with_checksum(data.hex(), sha256)


def _with_checksum(digits: str, digest: Callable[[bytes], bytes]) -> str:
    """Capitalise each hexadecimal digit whose counterpart in the hash is 8 or more, as in EIP-55."""
    marks = digest(digits.encode()).hex()
    return "".join(c.upper() if mark >= "8" else c for c, mark in zip(digits, marks, strict=False))


def _quoted(text: str) -> str:
    """Show a mistyped AID whole. Other text may be a key or a token that was pasted by mistake."""
    return repr(text) if len(text) <= 56 and _AID_PREFIX.match(text) else quoted(text)


@lru_cache(1024)
def _parse(pasted: str) -> bytes:
    """Read any text form. A `ValueError` from here on holds a reason, which `AID` makes into a sentence."""
    if len(pasted) > _TEXT_MAX:
        raise ValueError(f"it has {len(pasted)} characters and an AID has at most 43")
    text = "".join(pasted.split())
    if not text.isascii():
        text = "".join(c for c in text if unicodedata.category(c) != "Cf")
    text = re.sub("(?i)^a2al://", "", text.strip(_WRAPPING))
    if not text:
        raise ValueError("it is empty")
    if text[:2].lower() == "0x":
        return bytes([AidKind.ETHEREUM]) + _read_hex(text[2:], 40, "an Ethereum AID", keccak256)
    if text[:3].lower() in ("bc1", "pr1"):
        return bytes([AidKind.PARALISM]) + _from_bech32(text)
    if text[0] == "1" and 26 <= len(text) <= 35:
        return bytes([AidKind.PARALISM]) + _from_base58(text)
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


def _bech32_residue(prefix: str, groups: list[int]) -> int:
    """Compute Bech32's checksum polynomial, as BIP 173 defines it."""
    residue = 1
    for group in [*(ord(c) >> 5 for c in prefix), 0, *(ord(c) & 31 for c in prefix), *groups]:
        overflow = residue >> 25
        residue = ((residue & 0x1FFFFFF) << 5) ^ group
        for bit, generator in enumerate(_BECH32_GENERATORS):
            if (overflow >> bit) & 1:
                residue ^= generator
    return residue


def _five_bit_groups(number: int, count: int) -> list[int]:
    return [(number >> (5 * index)) & 31 for index in reversed(range(count))]


def _read_number(text: str, alphabet: str) -> int:
    number = 0
    for character in text:
        if character not in alphabet:
            raise ValueError(f"{character!r} is never part of a Paralism address")
        number = number * len(alphabet) + alphabet.index(character)
    return number


def _to_bech32(key_hash: bytes) -> str:
    groups = _five_bit_groups(int.from_bytes(key_hash) << 2, _BECH32_GROUPS)
    groups += _five_bit_groups(_bech32_residue("bc", groups + [0] * 6) ^ 1, 6)
    return "bc1" + "".join(_BECH32[group] for group in groups)


def _from_bech32(text: str) -> bytes:
    if text not in (text.lower(), text.upper()):
        raise ValueError("it mixes upper and lower case")
    if len(text) != 43:
        raise ValueError(f"it has {len(text)} characters and a Paralism address has 43 (42 is Bitcoin's)")
    number = _read_number(text[3:].lower(), _BECH32)
    if _bech32_residue(text[:2].lower(), _five_bit_groups(number, _BECH32_GROUPS + 6)) not in _VALID_RESIDUES:
        raise ValueError(_MISTYPED)
    key_hash, padding = divmod(number >> 30, 4)
    if padding or key_hash >> 160:
        raise ValueError("it does not hold a Paralism key hash")
    return key_hash.to_bytes(20)


def _from_base58(text: str) -> bytes:
    number = _read_number(text, _BASE58)
    data = number.to_bytes(26)[1:]  # a zero byte, the key hash, and four bytes of checksum
    if number >> 192 or sha256(sha256(data[:21]))[:4] != data[21:]:
        raise ValueError(_MISTYPED)
    return data[1:21]
