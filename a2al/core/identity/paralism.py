"""The two text forms of a Paralism address. Both hold a zero byte and then the 20-byte key hash.

The Bech32 form regroups those 21 bytes as a whole, unlike a segwit address, so segwit libraries cannot
read it. Errors here are reasons, which the caller makes into a sentence.
"""

from a2al.core.identity.hashes import sha256

_BECH32 = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_GENERATORS = (0x3B6A57B2, 0x26508E6D, 0x1EA119FA, 0x3D4233DD, 0x2A1462B3)
_VALID_RESIDUES = (1, 0x2BC830A3)  # Bech32 and Bech32m
_GROUPS = 34
_MISTYPED = "its checksum does not match, so a character is wrong"


def _residue(prefix: str, groups: list[int]) -> int:
    residue = 1
    for group in [*(ord(c) >> 5 for c in prefix), 0, *(ord(c) & 31 for c in prefix), *groups]:
        overflow, residue = residue >> 25, (residue & 0x1FFFFFF) << 5 ^ group
        for bit, generator in enumerate(_GENERATORS):
            if overflow >> bit & 1:
                residue ^= generator
    return residue


def _split(number: int, count: int) -> list[int]:
    return [number >> 5 * place & 31 for place in reversed(range(count))]


def _read_number(text: str, alphabet: str) -> int:
    number = 0
    for character in text:
        if character not in alphabet:
            raise ValueError(f"{character!r} is never part of a Paralism address")
        number = number * len(alphabet) + alphabet.index(character)
    return number


def to_bech32(key_hash: bytes) -> str:
    groups = _split(int.from_bytes(key_hash) << 2, _GROUPS)
    groups += _split(_residue("bc", groups + [0] * 6) ^ 1, 6)
    return "bc1" + "".join(_BECH32[group] for group in groups)


def from_bech32(text: str) -> bytes:
    if text not in (text.lower(), text.upper()):
        raise ValueError("it mixes upper and lower case")
    if len(text) != 43:
        raise ValueError(f"it has {len(text)} characters and a Paralism address has 43 (42 is Bitcoin's)")
    number = _read_number(text[3:].lower(), _BECH32)
    if _residue(text[:2].lower(), _split(number, _GROUPS + 6)) not in _VALID_RESIDUES:
        raise ValueError(_MISTYPED)
    key_hash, padding = divmod(number >> 30, 4)
    if padding or key_hash >> 160:
        raise ValueError("it does not hold a Paralism key hash")
    return key_hash.to_bytes(20)


def from_base58(text: str) -> bytes:
    number = _read_number(text, _BASE58)
    data = number.to_bytes(26)[1:]
    if number >> 192 or sha256(sha256(data[:21]))[:4] != data[21:]:
        raise ValueError(_MISTYPED)
    return data[1:21]
