"""Ed25519 keys, and a key together with its right to act for an AID."""

from typing import Self, final

import nacl.bindings
import nacl.exceptions
from attrs import field, frozen

from a2al.core.identity.aid import AID, native_aid


@final
@frozen
class SigningKey:
    """An Ed25519 private key.

    Attributes:
        public: The public key, of 32 bytes.
        secret: The seed followed by the public key, as key files hold it.
    """

    public: bytes
    secret: bytes = field(repr=False)

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        """Make a key.

        Args:
            seed: 32 random and secret bytes.

        Raises:
            ValueError: The seed is of another length.
        """
        public, secret = nacl.bindings.crypto_sign_seed_keypair(seed)
        return cls(public, secret)

    @property
    def seed(self) -> bytes:
        """The 32 bytes that the key is made from."""
        return self.secret[:32]

    def sign(self, message: bytes) -> bytes:
        """Make a signature, of 64 bytes.

        Args:
            message: The bytes to sign.
        """
        return nacl.bindings.crypto_sign(message, self.secret)[:64]


def is_signed(public_key: bytes, message: bytes, signature: bytes) -> bool:
    """Whether the signature is good. That of a small-order key never is, since libsodium refuses those."""
    if len(public_key) != 32 or len(signature) != 64:
        return False
    try:
        nacl.bindings.crypto_sign_open(signature + message, public_key)
    except nacl.exceptions.BadSignatureError:
        return False
    return True


@final
@frozen
class Signer:
    """A key with the right to sign for an AID: an agent's operational key, or a node's own key.

    Attributes:
        aid: The AID that it signs for.
        key: The private key.
        proof: The delegation proof that gives it that right. It is empty if the AID is made from the key.
    """

    aid: AID
    key: SigningKey
    proof: bytes = field(default=b"", repr=False)

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        """Make a signer whose AID is made from its own key, as a node's is.

        Args:
            seed: 32 random and secret bytes.

        Raises:
            ValueError: The seed is of another length.
        """
        key = SigningKey.from_seed(seed)
        return cls(native_aid(key.public), key)
