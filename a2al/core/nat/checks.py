"""Answering STUN Binding requests, with no memory of the meetings that they come from.

a2ald tests its path every two seconds for as long as it uses it, and ends the connection if we stop
answering. So a password is derived from its username, and any check that we ever invited can be verified.
"""

import hmac
from random import Random

from a2al.core.addresses import Address
from a2al.core.nat import stun
from a2al.core.nat.signaling import Credentials
from a2al.core.nat.stun import Attribute, Kind, Message, Method


class CheckKeys:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._secret = random.randbytes(32)

    def issue(self) -> Credentials:
        return self._derive(self._random.randbytes(8).hex())

    def verify(self, request: Message) -> Credentials | None:
        """The credentials of ours that a check was signed with."""
        fragment = request.attributes.get(Attribute.USERNAME, b"").partition(b":")[0]
        credentials = self._derive(fragment.decode(errors="replace"))
        return credentials if request.is_signed_by(credentials.password.encode()) else None

    def _derive(self, fragment: str) -> Credentials:
        return Credentials(fragment, hmac.digest(self._secret, fragment.encode(), "sha256").hex()[:32])


def answer(request: Message, source: Address, credentials: Credentials | None = None) -> bytes:
    """Tell the sender where it was seen. Without credentials, this is all that a STUN server does."""
    key = credentials.password.encode() if credentials else None
    seen: stun.Attributes = {Attribute.MAPPED_ADDRESS: source}
    return stun.encode(Method.BINDING, Kind.SUCCESS, request.transaction, seen, key)
