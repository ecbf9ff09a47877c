"""Telling a peer that reads slowly from one that only makes us hold what we have for it."""

LOOK_S = 5.0
CLEARING_MAX_S = 60.0


class SlowReaderDetector:
    """A peer `is_lagging` if, at its recent pace, what waits for it would take too long to leave."""

    def __init__(self, now: float) -> None:
        self.is_lagging = False
        self._looked_at = now
        self._sent = self._unsent = 0

    def is_due(self, now: float) -> bool:
        return now >= self._looked_at + LOOK_S

    def look(self, sent: int, unsent: int, now: float) -> None:
        per_s = (sent - self._sent) / (now - self._looked_at)
        self.is_lagging = min(unsent, self._unsent) > per_s * CLEARING_MAX_S
        self._looked_at, self._sent, self._unsent = now, sent, unsent
