"""The values that messages are made of: keys and signatures, ids, times and numbers.

A signature is a detached JSON Web Signature with Ed25519, over canonical JSON.
"""

import base64
import re
from datetime import datetime
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from attrs import field, frozen
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from a2al._app_support import canonical_json
from a2al.core.identity.keys import SigningKey, is_signed

Json = dict[str, Any]

ID_CHARACTERS_MAX = 128
_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
ULID = re.compile(f"[0-7][{_CROCKFORD}]{{25}}")
PARTICIPANT = re.compile("p[1-9][0-9]{0,8}")
_HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"  # `fromisoformat` takes more, and all replicas must agree
_TIME = re.compile(
    rf"\d{{4}}-\d\d-\d\d[Tt]{_HOUR_MINUTE}:\d\d(\.\d{{1,9}})?([Zz]|[+-]{_HOUR_MINUTE})", re.ASCII
)


def to_base64url(data: bytes) -> str:
    """Write bytes as unpadded base64url."""
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def from_base64url(text: str) -> bytes:
    """Read unpadded base64url. Return no bytes unless the text is the one spelling of its bytes."""
    if not re.fullmatch(r"[\w-]*", text, re.ASCII) or len(text) % 4 == 1:
        return b""
    data = base64.urlsafe_b64decode(text + "==")
    return data if to_base64url(data) == text else b""


@frozen
class JwsPublicKey:
    """An Ed25519 public key, with the id that its signatures name."""

    kid: str
    public: bytes

    @property
    def jwk(self) -> Json:
        return {"kty": "OKP", "crv": "Ed25519", "x": to_base64url(self.public), "kid": self.kid}

    def has_signed(self, value: Any, signature: str) -> bool:
        """Whether this is the key's signature of the value, with exactly the header that we write."""
        header, _, signature_part = signature.partition("..")
        return header == _header(self.kid) and self.has_signed_under(header, value, signature_part)

    def has_signed_under(self, header: str, value: Any, signature_part: str) -> bool:
        """Whether `signature_part` signs the value under this header, which the caller has checked."""
        return is_signed(self.public, _signing_input(header, value), from_base64url(signature_part))


@frozen
class JwsKey:
    """An Ed25519 private key, with the id that its signatures name."""

    kid: str
    _key: SigningKey = field(repr=False)

    @classmethod
    def from_seed(cls, kid: str, seed: bytes) -> Self:
        return cls(kid, SigningKey.from_seed(seed))

    @property
    def public(self) -> JwsPublicKey:
        return JwsPublicKey(self.kid, self._key.public)

    def sign(self, value: Any) -> str:
        header = _header(self.kid)
        signature = self._key.sign(_signing_input(header, value))
        return f"{header}..{to_base64url(signature)}"


@lru_cache(1024)
def _header(kid: str) -> str:
    return to_base64url(canonical_json.encode({"alg": "EdDSA", "kid": kid, "typ": "JOSE"}))


def _signing_input(header: str, value: Any) -> bytes:
    return f"{header}.{to_base64url(canonical_json.encode(value))}".encode()


def ulid(wall: float, entropy: bytes) -> str:
    """Make a ULID: 48 bits of milliseconds and 80 of entropy, in 26 letters of Crockford's base 32."""
    number = int(wall * 1000) << 80 | int.from_bytes(entropy[:10])
    return "".join(_CROCKFORD[number >> shift & 31] for shift in range(125, -1, -5))


def ulid_seconds(id: str) -> float:
    """The time in a well-formed ULID."""
    milliseconds = 0
    for letter in id[:10]:
        milliseconds = 32 * milliseconds + _CROCKFORD.index(letter)
    return milliseconds / 1000


def seconds(text: object) -> float:
    """Parse an RFC 3339 time into Unix seconds, or raise `ValueError`."""
    if not isinstance(text, str) or not _TIME.fullmatch(text):
        raise ValueError("a time is RFC 3339's, such as 2030-01-02T03:04:05Z")
    return datetime.fromisoformat(text.upper()).timestamp()


def _whole(value: Any) -> Any:
    """Take 7.0 for 7, since that is how A2A's SDK sends it."""
    return int(value) if type(value) is float and value.is_integer() else value


Whole = Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, lt=2**53), BeforeValidator(_whole)]
Time = Annotated[float, BeforeValidator(seconds)]
Ulid = Annotated[str, Field(pattern=f"^{ULID.pattern}$")]
Id = Annotated[str, Field(min_length=1, max_length=ID_CHARACTERS_MAX)]
Url = Annotated[str, Field(min_length=1, max_length=2048)]
Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class StrictModel(BaseModel):
    """The base of every part of a message. It converts no type, and refuses an unknown field."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Jwk(StrictModel):
    """An Ed25519 public key as a JSON Web Key."""

    kty: Literal["OKP"]
    crv: Literal["Ed25519"]
    x: str
    kid: Id
    not_after: Time | None = None

    @field_validator("x")
    @classmethod
    def _is_a_key(cls, x: str) -> str:
        if len(from_base64url(x)) != 32:
            raise ValueError("a key is 32 bytes in unpadded base64url")
        return x

    @property
    def key(self) -> JwsPublicKey:
        return JwsPublicKey(self.kid, from_base64url(self.x))
