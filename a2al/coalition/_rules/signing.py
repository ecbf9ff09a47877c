"""Detached JSON Web Signatures with Ed25519, over canonical JSON."""

import base64
import re
from functools import lru_cache
from typing import Any, Self

from attrs import field, frozen

from a2al._app_support import canonical_json as documents
from a2al.core.identity.keys import SigningKey, is_signed

Json = dict[str, Any]


def encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def decode(text: str) -> bytes:
    """Nothing, unless the text is the one spelling of its bytes."""
    if not re.fullmatch(r"[\w-]*", text, re.ASCII) or len(text) % 4 == 1:
        return b""
    return data if encode(data := base64.urlsafe_b64decode(text + "==")) == text else b""


@frozen
class PublicKey:
    kid: str
    public: bytes

    @property
    def jwk(self) -> Json:
        return {"kty": "OKP", "crv": "Ed25519", "x": encode(self.public), "kid": self.kid}

    def has_signed(self, value: Any, signature: str) -> bool:
        header, _, mark = signature.partition("..")
        return header == _header(self.kid) and self.has_signed_under(header, value, mark)

    def has_signed_under(self, header: str, value: Any, mark: str) -> bool:
        return is_signed(self.public, _input(header, value), decode(mark))


@frozen
class Key:
    kid: str
    _key: SigningKey = field(repr=False)

    @classmethod
    def from_seed(cls, kid: str, seed: bytes) -> Self:
        return cls(kid, SigningKey.from_seed(seed))

    @property
    def public(self) -> PublicKey:
        return PublicKey(self.kid, self._key.public)

    def sign(self, value: Any) -> str:
        return f"{_header(self.kid)}..{encode(self._key.sign(_input(_header(self.kid), value)))}"


@lru_cache(1024)
def _header(kid: str) -> str:
    return encode(documents.canonical({"alg": "EdDSA", "kid": kid, "typ": "JOSE"}))


def _input(header: str, value: Any) -> bytes:
    return f"{header}.{encode(documents.canonical(value))}".encode()
