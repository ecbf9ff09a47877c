"""Checking the type of what users pass, and naming a wrong value without repeating a secret.

These are the checks that every layer needs. Those above the core take them from `a2al._base.arguments`, which
has more. Each takes the value and the name of its parameter, and raises `TypeError` or `ValueError`.
"""

import re
import sys

from a2al.core.errors import InvalidIdentity

WHOLE_MAX = 2**63 - 1
_QUOTED_MAX = 80
_LONG_WORD = re.compile(r"[A-Za-z0-9+/=_-]{24,}")  # as keys, tokens and invites are written
_URL_PASSWORD = re.compile(r":[^@]*@")
_SURROGATE = re.compile("[\ud800-\udfff]")
_KEY_DOCUMENT = re.compile(r"""["']\w*(key_hex|kdf)\\?["']\s*:|-----BEGIN |a2al-invite-1:""")
_BARE_KEY = re.compile(r"\s*(0x)?[0-9a-fA-F]{64,}\s*")


def quoted(value: object) -> str:
    """Show a wrong value in an error, unless it may be a key or a token that was given in the wrong place."""
    if not isinstance(value, str | int | float | None):
        return type(value).__name__
    if isinstance(value, str) and _may_be_secret(value):
        return f"<{len(value)} characters that may be a secret>"
    return repr(value)[:_QUOTED_MAX]


def is_bare_key(value: str) -> bool:
    """Whether it has the form of a private key, which is also that of a hash."""
    return bool(_BARE_KEY.fullmatch(value))


def text(value: str, name: str) -> str:
    """Check for text that can be encoded as UTF-8."""
    if not isinstance(value, str):
        raise TypeError(f"`{name}` is text, not {type(value).__name__}.")
    if not value.isascii() and _SURROGATE.search(value):
        raise ValueError(f"`{name}` is not valid Unicode. It may come from bytes that are not UTF-8.")
    return str.__str__(value)  # a subclass, such as an enum, is published as its plain text


def as_bytes(value: bytes, name: str) -> bytes:
    """Check for bytes, and copy them unless they cannot change."""
    if not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"`{name}` is bytes, not {type(value).__name__}. Encode any text first.")
    return bytes(value)


def flag(value: bool, name: str) -> bool:
    """Check for a bool. Text such as "false", as from the environment, would otherwise count as true."""
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` is True or False, not {type(value).__name__}.")
    return value


def whole(value: int, name: str, least: int = 0, most: int = WHOLE_MAX) -> int:
    """Check for an int within these bounds. A bool does not count as one."""
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"`{name}` is a whole number, not {type(value).__name__}.")
    if not least <= value <= most:
        raise ValueError(f"`{name}` is from {least} to {most}, not {value}.")
    return value


def seconds(value: float, name: str) -> float:
    """Check for a finite duration that is not negative."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"`{name}` is a number of seconds, not {type(value).__name__}.")
    if not 0 <= value <= sys.float_info.max:
        raise ValueError(f"`{name}` is a finite number of seconds from 0 up, not {value!s:.40}.")
    return value


def instance(value: object, name: str, *kinds: type | None) -> None:
    """Check that the value is of one of these types. None among them allows None."""
    if not any(value is None if kind is None else isinstance(value, kind) for kind in kinds):
        wanted = " or ".join("None" if kind is None else kind.__name__ for kind in kinds)
        raise TypeError(f"`{name}` takes {wanted}, not {type(value).__name__}.")


def path(value: object, name: str) -> str:
    """Give the text of a path. A key file's content is refused, since the system's error would repeat it."""
    given = value.__fspath__() if hasattr(value, "__fspath__") else value
    if not isinstance(given, str):
        raise TypeError(f"`{name}` is a path, not {type(given).__name__}.")
    if not given:
        raise ValueError(f"`{name}` is empty, and should be a path.")
    if _KEY_DOCUMENT.search(given):
        raise InvalidIdentity(f"`{name}` is a path, but was given what looks like a key or an invite itself.")
    if "\0" in given:
        raise ValueError(f"`{name}` is a path, and cannot have a null character.")
    return given


def _may_be_secret(value: str) -> bool:
    if len(value) > 4 * _QUOTED_MAX or _URL_PASSWORD.search(value):
        return True
    return any(re.search("[0-9]", word) for word in _LONG_WORD.findall(value))
