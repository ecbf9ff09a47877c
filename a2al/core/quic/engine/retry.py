"""QUIC's Retry: making a dialler prove its address before it costs us anything, with nothing remembered."""

import hmac

from qh3._hazmat import Buffer
from qh3.quic.packet import QuicProtocolVersion, encode_quic_retry, pull_quic_header

from a2al.core.addresses import Address, pack_address
from a2al.core.quic.engine.engine import CONNECTION_ID_BYTES

TOKEN_LIFETIME_S = 10

_MAC_BYTES = 16
_TIME_BYTES = 8


class RetryTokens:
    """Makes and checks the tokens of QUIC's Retry packets. Both methods take a dialler's Initial datagram.

    A token is a MAC, the time, and the connection id that the dialler first used.
    """

    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"a2al-retry", "sha256")

    def challenge(self, datagram: bytes, source: Address, wall: float) -> bytes | None:
        """Make the Retry packet that answers the datagram. It is a tenth of the datagram's size."""
        try:
            header = pull_quic_header(Buffer(data=datagram), CONNECTION_ID_BYTES)
        except ValueError:
            return None
        first_id = header.destination_cid
        next_id = self._mac(source, first_id)
        content = int(wall).to_bytes(_TIME_BYTES) + first_id
        token = self._mac(source, next_id + content) + content
        return encode_quic_retry(QuicProtocolVersion.VERSION_1, next_id, header.source_cid, first_id, token)

    def first_id(self, datagram: bytes, source: Address, wall: float) -> bytes | None:
        """The id that the dialler began with, if it has answered a recent challenge from this address."""
        try:
            header = pull_quic_header(Buffer(data=datagram), CONNECTION_ID_BYTES)
        except ValueError:
            return None
        mac, content = header.token[:_MAC_BYTES], header.token[_MAC_BYTES:]
        is_recent = abs(wall - int.from_bytes(content[:_TIME_BYTES])) <= TOKEN_LIFETIME_S
        is_ours = is_recent and hmac.compare_digest(mac, self._mac(source, header.destination_cid + content))
        return content[_TIME_BYTES:] if is_ours else None

    def _mac(self, source: Address, content: bytes) -> bytes:
        return hmac.digest(self._key, pack_address(source).ljust(18) + content, "sha256")[:_MAC_BYTES]
