"""The limits on the use of a connection's keys, and the key updates that keep it within them.

qh3 answers a peer's key update, but starts none and enforces neither limit of RFC 9001, section 6.6. We apply
the lowest limits of our cipher suites to them all. Those hold for packets of up to 64 KiB (appendix B).
"""

from qh3._hazmat import QuicConnectionCore

UPDATE_AFTER_PACKETS = 2**22
SENT_PACKETS_MAX = 2**23 - 2**16  # AES-GCM's confidentiality limit, less what may be sent between two checks
UNREADABLE_PACKETS_MAX = 2**36  # ChaCha20-Poly1305's integrity limit
AEAD_LIMIT_REACHED = 0x0F  # QUIC's error code


class KeyUsage:
    """Counts the packets that one key has protected, and those that no key could read.

    Attributes:
        is_update_due: Whether to call `update`.
        is_exhausted: Whether a limit has been reached, so that the connection must be closed.
    """

    def __init__(self) -> None:
        self.is_update_due = False
        self.is_exhausted = False
        self._is_handshake_confirmed = False
        self._phase: int | None = None
        self._sent = 0
        self._unreadable = 0

    def handle_handshake_confirmed(self) -> None:
        """Allow updates. The core would also allow one before this, which QUIC forbids."""
        self._is_handshake_confirmed = True

    def handle_sent(self, packets: int, phase: int | None) -> None:
        """Count packets, given the key phase that is now in use. Either end may have changed it."""
        if phase != self._phase:
            self._phase = phase
            self._sent = 0
            self.is_update_due = False
        self._sent += packets
        if self._sent >= UPDATE_AFTER_PACKETS:
            self.is_update_due = self._is_handshake_confirmed
            self.is_exhausted |= self._sent >= SENT_PACKETS_MAX

    def handle_unreadable(self, packets: int) -> None:
        """Count packets that the core has dropped. It does not say which of them failed to decrypt."""
        self._unreadable += packets
        self.is_exhausted |= self._unreadable >= UNREADABLE_PACKETS_MAX

    def update(self, core: QuicConnectionCore) -> None:
        """Start a key update, unless the last is unacknowledged. Call it just after a packet has arrived.

        The core discards the old key three probe timeouts after the connection's last activity, whether or
        not the peer has the new one by then. After a quiet time that would be at once. And if our packets
        were lost, we could read none of the peer's, and so would send no more. A ping is repeated until it
        is answered, which prevents that.
        """
        if core.send_key_phase == self._phase:
            try:
                core.request_key_update()
            except ValueError:
                if not core.bytes_in_flight:  # we have sent only acknowledgements, which nobody acknowledges
                    core.send_ping(0)
                return
            core.send_ping(0)
        self.handle_sent(0, core.send_key_phase)
