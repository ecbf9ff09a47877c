"""The checks of arguments that only selling and buying need.

The general ones are in `a2al._base.arguments`.
"""

import httpx2

from a2al import AID, InvalidAID
from a2al._base import arguments


def number(value: float, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"`{name}` is a number, not {type(value).__name__}.")
    return value


def optional_function(value: object, name: str) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"`{name}` is a function, not {type(value).__name__}.")


def aid(value: AID | str, name: str) -> AID:
    """Parse an AID, with an error that names the argument."""
    try:
        return AID(value)
    except InvalidAID as error:
        raise InvalidAID(f"`{name}` is an AID. {error}") from None


def url(value: str, name: str) -> str:
    """Check an http or https URL. The error does not quote it, since a URL may hold a key."""
    try:
        parts = httpx2.URL(arguments.text(value, name).strip())
        if parts.scheme in ("http", "https") and parts.host and 0 <= (parts.port or 0) < 65536:
            return value.strip()
    except (httpx2.InvalidURL, UnicodeError):
        pass
    raise ValueError(
        f"`{name}` is a URL that begins with http:// or https://, and has a valid host and port."
    )
