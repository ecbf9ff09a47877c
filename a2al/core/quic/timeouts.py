"""The rules for when a peer has been silent or slow for too long.

`Liveness` judges a whole connection, `ProgressTimeout` one wait on one stream, and `SlowReaderDetector` a
peer that does not take what we have for it.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from a2al.core.quic.connection import Connection
    from a2al.core.quic.stream import Stream

LATE_S = 1.0  # a timer that is later than this shows that our own event loop was not running
RESEND_ROUND_TRIPS = 8
RESEND_ALLOWANCE_MAX_S = 30.0

KEEP_ALIVE_S = 15.0
SILENT_AFTER_S = 0.4  # or four round trips, if that is longer
PING_S = 5.0  # between pings to a silent peer
DEAD_AFTER_S = 30.0
BUSY_DEAD_AFTER_S = 150.0  # for a peer whose application may be blocking its event loop
PROBE_PING_S = 0.5
PROBE_PINGS = 4

BYTES_PER_S_MIN = 100  # a stream that moves less than this runs out of time in the end
SHARING_S = 120.0  # the further wait for a stream that is idle while others on its connection move
PROGRESS_CHECK_S = 1.0

READER_CHECK_S = 5.0
CLEARING_MAX_S = 60.0


def resend_allowance_s(round_trip_s: float) -> float:
    """The time that is added to a timeout, so that lost datagrams can be sent again."""
    return min(RESEND_ROUND_TRIPS * round_trip_s, RESEND_ALLOWANCE_MAX_S)


class Liveness:
    """Judges whether a connection's peer is still there, by how long our packets go unacknowledged.

    A peer is first silent, then overdue, and at last dead. A silent one may have restarted, or may only be
    busy. Silence is counted in unanswered pings and not by the clock, so the time for which our own event
    loop was blocked is not held against the peer.
    """

    def __init__(self, now: float, *, dialled: bool) -> None:
        # The acceptor waits longer, so that on a quiet connection only one side pings.
        self._keep_alive_s = KEEP_ALIVE_S if dialled else KEEP_ALIVE_S + 5
        self.awaits_ack = False
        self.alive_at = now  # when we sent the last packet that the peer is known to have outlived
        self._sent_at = now
        self._silent_s = 0.0
        self._probe_pings = 0
        self.is_silent = False
        self.is_probing = False
        self.is_dead = False
        self.deadline = now + self._keep_alive_s

    @property
    def is_overdue(self) -> bool:
        """Whether the peer has been silent for longer than a few lost datagrams would explain."""
        return self._silent_s >= PING_S

    def handle_heard(self, now: float) -> None:
        self.awaits_ack = self.is_silent = self.is_probing = False
        self.alive_at = self._sent_at  # and not `now`, since what we have heard may have lain unread
        self._silent_s = 0.0
        self._probe_pings = 0
        self.deadline = now + self._keep_alive_s

    def start_probing(self, now: float) -> None:
        """Ping faster and give up sooner. One end has moved or restarted, so silence now means the end."""
        if self.is_silent and not self.is_probing:
            self.deadline = now + PROBE_PING_S
        self.is_probing = True

    def handle_sent(self, now: float, round_trip_s: float) -> None:
        """Start counting silence, at the first packet since the peer was last heard."""
        self.awaits_ack = True
        self._sent_at = now
        self.deadline = now + max(SILENT_AFTER_S, 4 * round_trip_s)

    def handle_timeout(self, now: float, *, may_be_busy: bool) -> bool:
        """Count one more period of silence, at `deadline`. Return whether to ping."""
        if not self.awaits_ack:
            self.deadline = now + self._keep_alive_s
            return True
        self.deadline = now + (PROBE_PING_S if self.is_probing else PING_S)
        if not self.is_silent:
            self.is_silent = True
            return False
        if self.is_probing:
            self._probe_pings += 1
            self.is_dead = self._probe_pings >= PROBE_PINGS
        else:
            self._silent_s += PING_S
            self.is_dead = self._silent_s >= (BUSY_DEAD_AFTER_S if may_be_busy else DEAD_AFTER_S)
        return not self.is_dead


class StreamProgress(NamedTuple):
    """Running counts of the bytes that a stream and its connection have moved, in both directions."""

    stream_bytes: int
    connection_bytes: int
    round_trip_s: float
    is_sending: bool


class ProgressTimeout:
    """The timeout of one wait on a stream, which runs out after `silence_s` in which nothing has moved.

    Each byte wins back a little of the time that has passed, so a slow link is waited for and a peer that
    sends a byte now and then is not. Time in which our own event loop was blocked is not counted, since the
    peer's answer may be lying unread. Call `check` after each change of the stream, and at `deadline`.
    """

    def __init__(self, silence_s: float, connection: "Connection", stream: "Stream", now: float) -> None:
        self.deadline = now
        self._silence_s = silence_s
        self._connection = connection
        self._stream = stream
        self._progress = connection._progress(stream)
        self._checked_at = now
        self._stream_idle_s = 0.0
        self._connection_idle_s = 0.0

    def check(self, now: float, *, sharing_s: float = SHARING_S) -> bool:
        """Return whether to go on waiting, and set the next `deadline`.

        The stream may be idle for `sharing_s` longer while other streams of its connection move.
        """
        progress = self._connection._progress(self._stream)
        passed_s = 0.0 if now > self.deadline + LATE_S else now - self._checked_at
        stream_bytes = progress.stream_bytes - self._progress.stream_bytes
        connection_bytes = max(stream_bytes, progress.connection_bytes - self._progress.connection_bytes)
        self._stream_idle_s = _idle_s(self._stream_idle_s + passed_s, stream_bytes)
        self._connection_idle_s = _idle_s(self._connection_idle_s + passed_s, connection_bytes)
        self._progress = progress
        self._checked_at = now

        allowed_s = self._silence_s + resend_allowance_s(progress.round_trip_s)
        left_s = allowed_s - max(self._connection_idle_s, self._stream_idle_s - sharing_s)
        if progress.is_sending or left_s <= 2 * PROGRESS_CHECK_S:
            # An acknowledgement is progress but wakes nobody, so we have to poll for it.
            self.deadline = now + min(left_s, PROGRESS_CHECK_S)
        else:
            # Wake early, so that what came while our event loop was blocked is read in time.
            self.deadline = now + left_s - PROGRESS_CHECK_S
        return left_s > 1e-3


def _idle_s(before_s: float, moved_bytes: int) -> float:
    return max(0.0, before_s - moved_bytes / BYTES_PER_S_MIN)


class SlowReaderDetector:
    """Tells a peer that reads slowly from one that only makes us keep what we have for it.

    A peer `is_lagging` if, at its recent rate, what waits for it would take too long to leave.
    """

    def __init__(self, now: float) -> None:
        self.is_lagging = False
        self._checked_at = now
        self._sent = 0
        self._unsent = 0

    def is_due(self, now: float) -> bool:
        return now >= self._checked_at + READER_CHECK_S

    def check(self, sent: int, unsent: int, now: float) -> None:
        """Take the connection's count of bytes sent so far, and of those that wait."""
        bytes_per_s = (sent - self._sent) / (now - self._checked_at)
        self.is_lagging = min(unsent, self._unsent) > bytes_per_s * CLEARING_MAX_S
        self._checked_at = now
        self._sent = sent
        self._unsent = unsent
