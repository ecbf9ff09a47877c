"""Whether a peer is still there, judged by how long what we sent has gone unacknowledged."""

KEEP_ALIVE_S = 15.0
SILENT_AFTER_S = 0.4  # or four round trips, if that is longer
DEAD_AFTER_S = 30.0
DOUBTED_DEAD_AFTER_S = 2.0


class Liveness:
    """A silent peer may have restarted, or may only be busy. A dead one is given up."""

    def __init__(self, now: float, *, dialled: bool) -> None:
        # The acceptor waits longer, so that on a quiet connection only one side pings.
        self._keep_alive_s = KEEP_ALIVE_S if dialled else KEEP_ALIVE_S + 5
        self._unanswered_since: float | None = None
        self._dead_after_s = DEAD_AFTER_S
        self.is_silent = False
        self.is_dead = False
        self.deadline = now + self._keep_alive_s

    @property
    def is_doubted(self) -> bool:
        return self._dead_after_s == DOUBTED_DEAD_AFTER_S

    def handle_heard(self, now: float) -> None:
        self._unanswered_since, self.is_silent, self._dead_after_s = None, False, DEAD_AFTER_S
        self.deadline = now + self._keep_alive_s

    def handle_doubt(self, now: float) -> None:
        """One end has moved, so silence now means that the path is gone."""
        self._dead_after_s = DOUBTED_DEAD_AFTER_S
        if self.is_silent:
            self.deadline = min(self.deadline, now + DOUBTED_DEAD_AFTER_S)

    def handle_sent(self, now: float, awaits_ack: bool, round_trip_s: float) -> None:
        if awaits_ack and self._unanswered_since is None:
            self._unanswered_since = now
            self.deadline = now + max(SILENT_AFTER_S, 4 * round_trip_s)

    def handle_timeout(self, now: float) -> bool:
        """Call at `deadline`. Return whether to ping."""
        if self._unanswered_since is None:
            self.deadline = now + self._keep_alive_s
            return True
        self.is_dead, self.is_silent = self.is_silent, True
        self.deadline = now + self._dead_after_s
        return False
