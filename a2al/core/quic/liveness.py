"""Whether a peer is still there, judged by how long what we sent has gone unacknowledged."""

KEEP_ALIVE_S = 15.0
SILENT_AFTER_S = 0.4  # or four round trips, if that is longer
PING_S = 5.0  # while it is silent
DEAD_AFTER_S = 30.0
BUSY_DEAD_AFTER_S = 150.0  # for a peer whose application may be blocking its event loop
DOUBTED_PING_S = 0.5
DOUBTED_PINGS = 4


class Liveness:
    """A silent peer may have restarted, or may only be busy. A dead one is given up.

    Silence is counted in unanswered pings, not by the clock. So the time for which our own event loop was
    blocked is not held against the peer.
    """

    def __init__(self, now: float, *, dialled: bool) -> None:
        # The acceptor waits longer, so that on a quiet connection only one side pings.
        self._keep_alive_s = KEEP_ALIVE_S if dialled else KEEP_ALIVE_S + 5
        self._awaits_ack = False
        self._silent_s = 0.0
        self._doubted_pings = 0
        self.is_silent = False
        self.is_doubted = False
        self.is_dead = False
        self.deadline = now + self._keep_alive_s

    @property
    def is_overdue(self) -> bool:
        """Whether it has been silent for longer than a few lost datagrams would explain."""
        return self._silent_s >= PING_S

    def handle_heard(self, now: float) -> None:
        self._awaits_ack = self.is_silent = self.is_doubted = False
        self._silent_s = 0.0
        self._doubted_pings = 0
        self.deadline = now + self._keep_alive_s

    def handle_doubt(self, now: float) -> None:
        """One end has moved or restarted, so silence now means that the connection is gone."""
        if self.is_silent and not self.is_doubted:
            self.deadline = now + DOUBTED_PING_S
        self.is_doubted = True

    def handle_sent(self, now: float, awaits_ack: bool, round_trip_s: float) -> None:
        if awaits_ack and not self._awaits_ack:
            self._awaits_ack = True
            self.deadline = now + max(SILENT_AFTER_S, 4 * round_trip_s)

    def handle_timeout(self, now: float, *, may_be_busy: bool) -> bool:
        """Call at `deadline`. Return whether to ping."""
        if not self._awaits_ack:
            self.deadline = now + self._keep_alive_s
            return True
        self.deadline = now + (DOUBTED_PING_S if self.is_doubted else PING_S)
        if not self.is_silent:
            self.is_silent = True
            return False
        if self.is_doubted:
            self._doubted_pings += 1
            self.is_dead = self._doubted_pings >= DOUBTED_PINGS
        else:
            self._silent_s += PING_S
            self.is_dead = self._silent_s >= (BUSY_DEAD_AFTER_S if may_be_busy else DEAD_AFTER_S)
        return not self.is_dead
