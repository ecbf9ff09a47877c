"""The datagrams of a handshake that arrive before the keys to read them (RFC 9001, section 5.7).

qh3 drops them. The peer then counts a loss, which ends its slow start before it has sent any data.
"""

from qh3 import tls

EARLY_DATAGRAMS_MAX = 4
EARLY_DATAGRAM_BYTES_MAX = 1500
_LONG_HEADER = 0x80
_PACKET_TYPE = 0x30
_HANDSHAKE_TYPE = 0x20
_VERSION_1 = b"\0\0\0\x01"


class EarlyDatagrams:
    """Keeps a few datagrams until the handshake has the keys for their first packet."""

    def __init__(self) -> None:
        self._readable = {tls.Epoch.INITIAL}
        self._kept: list[bytes] = []

    def handle_key(self, epoch: tls.Epoch) -> None:
        """Record that packets of this epoch can now be read."""
        self._readable.add(epoch)

    def keep(self, datagram: bytes) -> bool:
        """Keep the datagram if it cannot be read yet and there is room. Return whether it was kept."""
        has_room = len(self._kept) < EARLY_DATAGRAMS_MAX and len(datagram) <= EARLY_DATAGRAM_BYTES_MAX
        if not has_room or _epoch(datagram) in self._readable:
            return False
        self._kept.append(datagram)
        return True

    def take_readable(self) -> list[bytes]:
        """Return those that can now be read, in the order of their arrival."""
        readable = [datagram for datagram in self._kept if _epoch(datagram) in self._readable]
        self._kept = [datagram for datagram in self._kept if _epoch(datagram) not in self._readable]
        return readable


def _epoch(datagram: bytes) -> tls.Epoch:
    if not datagram[0] & _LONG_HEADER:
        return tls.Epoch.ONE_RTT
    if datagram[0] & _PACKET_TYPE == _HANDSHAKE_TYPE and datagram[1:5] == _VERSION_1:
        return tls.Epoch.HANDSHAKE
    return tls.Epoch.INITIAL
