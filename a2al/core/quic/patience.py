"""How long to wait on a stream: for as long as it makes progress, however slow the link is."""

from typing import NamedTuple

BYTES_PER_S_MIN = 100  # a stream that moves less is being dripped, and its time runs out
SHARING_S = 120.0  # the further wait for a stream that is still while others on its connection move
ROUND_TRIPS = 8
ROUND_TRIPS_MAX_S = 30.0
LOOK_S = 1.0
LATE_S = 1.0  # a timer that is later than this shows that our own event loop was not running


class Progress(NamedTuple):
    """Running counts of the bytes that a stream and its connection have moved, in both directions."""

    stream_bytes: int
    connection_bytes: int
    round_trip_s: float
    is_sending: bool


class Patience:
    """The timeout of one wait on a stream. It runs out after `silence_s` in which nothing has moved.

    Each byte wins back a little of the time that has passed. Time in which our own event loop was blocked
    is not counted, since the peer's answer may be lying unread. Call `look` after each change of the
    stream, and at `deadline`.
    """

    def __init__(self, silence_s: float, progress: Progress, now: float) -> None:
        self.deadline = now
        self._silence_s = silence_s
        self._progress = progress
        self._looked_at = now
        self._stream_still_s = 0.0
        self._connection_still_s = 0.0

    def look(self, progress: Progress, now: float, *, sharing_s: float = SHARING_S) -> bool:
        """Return whether to go on waiting."""
        passed_s = 0.0 if now > self.deadline + LATE_S else now - self._looked_at
        stream_bytes = progress.stream_bytes - self._progress.stream_bytes
        connection_bytes = max(stream_bytes, progress.connection_bytes - self._progress.connection_bytes)
        self._stream_still_s = _still_s(self._stream_still_s + passed_s, stream_bytes)
        self._connection_still_s = _still_s(self._connection_still_s + passed_s, connection_bytes)
        self._progress, self._looked_at = progress, now

        allowed_s = self._silence_s + resending_s(progress.round_trip_s)
        left_s = allowed_s - max(self._connection_still_s, self._stream_still_s - sharing_s)
        if progress.is_sending or left_s <= 2 * LOOK_S:
            self.deadline = now + min(left_s, LOOK_S)  # an acknowledgement is no change of the stream
        else:
            self.deadline = now + left_s - LOOK_S  # early, so that what came during a block is read in time
        return left_s > 1e-3


def resending_s(round_trip_s: float) -> float:
    """What is allowed on top of a timeout, for lost datagrams to be sent again."""
    return min(ROUND_TRIPS * round_trip_s, ROUND_TRIPS_MAX_S)


def _still_s(before_s: float, moved_bytes: int) -> float:
    return max(0.0, before_s - moved_bytes / BYTES_PER_S_MIN)
