"""The rule that decides who may use an agent's service. Nobody may, until the agent's policy says so."""

import hmac
from enum import Enum, auto
from typing import Final, final

from attrs import field, frozen

from a2al.core.bounded import RateLimiter
from a2al.core.errors import TooLarge
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.quic.control import TOKEN_BYTES_MAX

ENROLLED_MAX = 10_000  # the size of allow list at which a token stops adding to it


@final
class Anyone(Enum):
    """The type of `ANYONE`, which stands for every caller in an agent's access rules."""

    ANYONE = "anyone"

    def __repr__(self) -> str:
        return "a2al.ANYONE"


ANYONE: Final = Anyone.ANYONE
"""In an access rule, every caller that no other rule names."""


@frozen
class Policy:
    """One agent's access rules. Only a hash of its token is kept."""

    anyone: bool = False
    allowed: frozenset[AID] = frozenset()
    denied: frozenset[AID] = frozenset()
    token_hash: bytes = field(default=b"", repr=False)
    enrol: bool = False  # whether a caller who shows the token is added to `allowed`


class AccessVerdict(Enum):
    """What the access rules say of one call."""

    ALLOWED = auto()
    ENROLLED = auto()  # allowed, and to be added to the allow list
    DENIED = auto()
    NOT_SERVING = auto()


def decide(policy: Policy, caller: AID, token: bytes, *, serving: bool) -> AccessVerdict:
    """Apply the rules to one call. A caller on the deny list is not told whether there is a service."""
    if caller in policy.denied:
        return AccessVerdict.DENIED
    if not serving:
        return AccessVerdict.NOT_SERVING
    if caller in policy.allowed:
        return AccessVerdict.ALLOWED
    if is_known(policy, caller, token):
        may_enrol = policy.enrol and len(policy.allowed) < ENROLLED_MAX
        return AccessVerdict.ENROLLED if may_enrol else AccessVerdict.ALLOWED
    return AccessVerdict.ALLOWED if policy.anyone else AccessVerdict.DENIED


def is_known(policy: Policy, caller: AID, token: bytes) -> bool:
    """Whether the caller is on the allow list, or has shown the right token."""
    if caller in policy.allowed:
        return True
    return bool(token) and hmac.compare_digest(sha256(token), policy.token_hash)


def encode_token(token: str | None) -> bytes:
    """Check a token that a user gave, and give its wire form, which is empty for no token."""
    if token is None:
        return b""
    if not isinstance(token, str):
        raise TypeError(f"A token is text, not {type(token).__name__}.")
    if not token:
        raise ValueError("The token is empty. Pass None for no token.")
    data = token.encode()
    size = len(data)
    if size > TOKEN_BYTES_MAX:
        raise TooLarge(
            f"The token is {size} bytes and the limit is {TOKEN_BYTES_MAX}.", size, TOKEN_BYTES_MAX
        )
    return data


class TokenGuessLimiter:
    """A rate limit on wrong tokens at one agent. Callers who need no token are never affected.

    A caller runs out long before its origin does, so one AID cannot lock out those who share its IP.
    """

    def __init__(self) -> None:
        self._callers = RateLimiter(per_s=1 / 10, burst=8, keys_max=1024)
        self._origins = RateLimiter(per_s=1, burst=64, keys_max=1024)

    def allows(self, caller: AID, origin: str, now: float) -> bool:
        return self._callers.allows(caller, now) and self._origins.allows(origin, now)

    def handle_wrong(self, caller: AID, origin: str, now: float) -> None:
        self._callers.try_acquire(caller, now)
        self._origins.try_acquire(origin, now)
