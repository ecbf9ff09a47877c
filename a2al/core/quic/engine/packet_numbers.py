"""Reading the packet number of a datagram that has not been decrypted, which qh3's core does not offer.

A packet number is hidden by header protection (RFC 9001, section 5.4), whose key never changes.
"""

from collections.abc import Callable
from functools import partial

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

_NUMBER_BYTES_MAX = 4
_SAMPLE_BYTES = 16
_LONG_HEADER = 0x80


class PacketNumberReader:
    """Reads the numbers of the peer's 1-RTT packets. Nothing is authenticated, so a number may be forged."""

    def __init__(self, header_key: bytes, connection_id_bytes: int, *, is_chacha20: bool) -> None:
        self._mask: Callable[[bytes], bytes]
        if is_chacha20:
            self._mask = partial(_chacha20_mask, header_key)
        else:
            self._mask = Cipher(algorithms.AES(header_key), modes.ECB()).encryptor().update
        self._number_at = 1 + connection_id_bytes
        self._sample_at = self._number_at + _NUMBER_BYTES_MAX
        self._sample_end = self._sample_at + _SAMPLE_BYTES

    def read(self, datagram: bytes, expected: int) -> int | None:
        """Return the packet's number, or None if the datagram does not begin with a 1-RTT packet.

        A packet has only the low bytes of its number. The rest are those that bring it nearest to `expected`.
        """
        if len(datagram) < self._sample_end or datagram[0] & _LONG_HEADER:
            return None
        mask = self._mask(datagram[self._sample_at : self._sample_end])
        size = ((datagram[0] ^ mask[0]) & 3) + 1
        at = self._number_at
        low = int.from_bytes(datagram[at : at + size]) ^ int.from_bytes(mask[1 : 1 + size])
        half = 1 << (8 * size - 1)
        return expected + (low - expected + half) % (2 * half) - half


def _chacha20_mask(header_key: bytes, sample: bytes) -> bytes:
    return Cipher(algorithms.ChaCha20(header_key, sample), None).encryptor().update(bytes(5))
