"""The kinds of value that messages are made of."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from a2al.coalition._rules import signing

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
ULID = re.compile(f"[0-7][{_CROCKFORD}]{{25}}")
PARTICIPANT = re.compile("p[1-9][0-9]{0,8}")
_HOUR_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"  # `fromisoformat` takes more, and all replicas must agree
_TIME = re.compile(
    rf"\d{{4}}-\d\d-\d\d[Tt]{_HOUR_MINUTE}:\d\d(\.\d{{1,9}})?([Zz]|[+-]{_HOUR_MINUTE})", re.ASCII
)


def ulid(wall: float, entropy: bytes) -> str:
    number = int(wall * 1000) << 80 | int.from_bytes(entropy[:10])
    return "".join(_CROCKFORD[number >> shift & 31] for shift in range(125, -1, -5))


def ulid_seconds(id: str) -> float:
    """The time in a well-formed ULID."""
    return sum(_CROCKFORD.index(letter) << 5 * place for place, letter in enumerate(id[9::-1])) / 1000


def seconds(text: object) -> float:
    if not isinstance(text, str) or not _TIME.fullmatch(text):
        raise ValueError("a time is RFC 3339's, such as 2030-01-02T03:04:05Z")
    return datetime.fromisoformat(text.upper()).timestamp()


def _whole(value: Any) -> Any:
    """A2A's SDK sends 7 as 7.0."""
    return int(value) if type(value) is float and value.is_integer() else value


Whole = Annotated[int, Field(ge=0, lt=2**53), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, lt=2**53), BeforeValidator(_whole)]
Time = Annotated[float, BeforeValidator(seconds)]
Ulid = Annotated[str, Field(pattern=f"^{ULID.pattern}$")]
Id = Annotated[str, Field(min_length=1, max_length=128)]
Url = Annotated[str, Field(min_length=1, max_length=2048)]
Hash = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Jwk(Shape):
    kty: Literal["OKP"]
    crv: Literal["Ed25519"]
    x: str
    kid: Id
    not_after: Time | None = None

    @field_validator("x")
    @classmethod
    def _is_a_key(cls, x: str) -> str:
        if len(signing.decode(x)) != 32:
            raise ValueError("a key is 32 bytes in unpadded base64url")
        return x

    @property
    def key(self) -> signing.PublicKey:
        return signing.PublicKey(self.kid, signing.decode(self.x))
