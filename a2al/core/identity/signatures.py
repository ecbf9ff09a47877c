"""Signatures that an agent makes on content of its own choosing. Each has all that is needed to check it."""

import base64
import re

from a2al.core import cbor
from a2al.core.arguments import quoted
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, is_signed

_TEXT = re.compile(r"[\w-]{1,2000}", re.ASCII)
_PREFIX = b"a2al signature\0"  # which begins nothing else that an operational key signs


def sign(signer: Signer, content: bytes, purpose: str, wall: float) -> str:
    """Sign content for a purpose, and give the signature as text, with the key, its proof and the time."""
    signed_at = int(wall)
    signature = signer.key.sign(_signed_bytes(signer.aid, content, purpose, signed_at))
    return _to_text(cbor.encode({1: signer.key.public, 2: signer.proof, 3: signed_at, 4: signature}))


def verify(aid: AID, content: bytes, signature: str, purpose: str) -> int:
    """Give the time at which the signer says that it signed, or raise `InvalidIdentity`.

    The key's proof must have been valid at that time.
    """
    try:
        if not _TEXT.fullmatch(signature) or len(signature) % 4 == 1:
            raise Malformed("it is not Base64")
        fields = cbor.Fields.decode(base64.urlsafe_b64decode(signature + "=="))
        key = fields.sized(1, 32)
        proof = fields.get(2, bytes)
        signed_at = fields.uint(3)
        raw_signature = fields.sized(4, 64)
        if _to_text(cbor.encode({1: key, 2: proof, 3: signed_at, 4: raw_signature})) != signature:
            raise Malformed("it is not in its canonical form")
    except Malformed as error:
        raise InvalidIdentity(f"This is not a signature: {error}.") from None
    if not is_signed(key, _signed_bytes(aid, content, purpose, signed_at), raw_signature):
        raise InvalidIdentity(
            f"This is not {aid}'s signature of this content, for the purpose {quoted(purpose)}."
        )
    DelegationVerifier().verify(aid, key, proof, signed_at)
    return signed_at


def _signed_bytes(aid: AID, content: bytes, purpose: str, signed_at: int) -> bytes:
    return _PREFIX + cbor.encode([purpose, bytes(aid), signed_at, sha256(content)])


def _to_text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
