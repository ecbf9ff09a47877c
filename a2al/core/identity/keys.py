"""Ed25519 keys, and a key together with its right to act for an AID."""

from typing import Self

import nacl.bindings
import nacl.exceptions
from attrs import field, frozen

from a2al.core.identity.aid import AID, native_aid


@frozen
class SigningKey:
    """An Ed25519 private key. `secret` is the seed followed by the public key, as files hold it."""

    public: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        return cls(*nacl.bindings.crypto_sign_seed_keypair(seed))

    @property
    def seed(self) -> bytes:
        return self.secret[:32]

    def sign(self, message: bytes) -> bytes:
        return nacl.bindings.crypto_sign(message, self.secret)[:64]


def is_signed(public_key: bytes, message: bytes, signature: bytes) -> bool:
    """Whether the signature is good. libsodium refuses small-order keys, so those never are."""
    if len(public_key) != 32 or len(signature) != 64:
        return False
    try:
        nacl.bindings.crypto_sign_open(signature + message, public_key)
    except nacl.exceptions.BadSignatureError:
        return False
    return True


@frozen
class Signer:
    """Whoever signs for an AID: an agent's operational key with its proof, or a node's own key."""

    aid: AID
    key: SigningKey
    proof: bytes = field(default=b"", repr=False)

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        """The signer, such as a node, whose AID is made from this very key."""
        key = SigningKey.from_seed(seed)
        return cls(native_aid(key.public), key)
