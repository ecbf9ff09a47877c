"""An agent's signature on content of its own choosing, with all that is needed to check it offline."""

import base64
import re

from a2al.core import cbor
from a2al.core.arguments import quoted
from a2al.core.errors import InvalidIdentity, Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.identity.keys import Signer, is_signed
from a2al.core.identity.verifier import DelegationVerifier

_TEXT = re.compile(r"[\w-]{1,2000}", re.ASCII)
_PREFIX = b"a2al signature\0"  # which begins nothing else that an operational key signs


def sign(signer: Signer, content: bytes, purpose: str, wall: float) -> str:
    signature = signer.key.sign(_message(signer.aid, content, purpose, int(wall)))
    return _spell(cbor.encode({1: signer.key.public, 2: signer.proof, 3: int(wall), 4: signature}))


def verify(aid: AID, content: bytes, signature: str, purpose: str) -> int:
    """When the signer says that it signed, which its proof must cover; or `InvalidIdentity`."""
    try:
        if not _TEXT.fullmatch(signature) or len(signature) % 4 == 1:
            raise Malformed("it is not Base64")
        fields = cbor.Fields.decode(base64.urlsafe_b64decode(signature + "=="))
        key, proof, at, mark = fields.sized(1, 32), fields.get(2, bytes), fields.uint(3), fields.sized(4, 64)
        if _spell(cbor.encode({1: key, 2: proof, 3: at, 4: mark})) != signature:
            raise Malformed("it is not in its canonical form")
    except Malformed as error:
        raise InvalidIdentity(f"This is not a signature: {error}.") from None
    if not is_signed(key, _message(aid, content, purpose, at), mark):
        raise InvalidIdentity(
            f"This is not {aid}'s signature of this content, for the purpose {quoted(purpose)}."
        )
    DelegationVerifier().verify(aid, key, proof, at)
    return at


def _message(aid: AID, content: bytes, purpose: str, at: int) -> bytes:
    return _PREFIX + cbor.encode([purpose, bytes(aid), at, sha256(content)])


def _spell(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
