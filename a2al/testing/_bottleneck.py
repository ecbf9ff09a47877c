"""The narrow part of a machine's link."""

HEADER_BYTES = 28  # of IPv4 and UDP
QUEUE_MIN_BYTES = 16 * 1024
QUEUE_MIN_S = 0.1


class Bottleneck:
    """One direction of a link: it sends one packet at a time, from a queue of bounded length."""

    def __init__(self, kbit_s: float) -> None:
        self._bytes_per_s = kbit_s * 1000 / 8
        self._queue_s = max(QUEUE_MIN_BYTES / self._bytes_per_s, QUEUE_MIN_S)
        self._idle_at = 0.0

    @property
    def half_empty_at(self) -> float:
        return self._idle_at - self._queue_s / 2

    def is_full(self, now: float) -> bool:
        return self._idle_at - now >= self._queue_s

    def enqueue(self, size: int, now: float) -> float:
        """Return the time at which a packet of this many bytes will have crossed."""
        self._idle_at = max(self._idle_at, now) + (size + HEADER_BYTES) / self._bytes_per_s
        return self._idle_at
