"""When a replica looks for its authors' keys, logs them, and stops waiting for entries that nobody has."""

import math
from collections.abc import Iterable
from enum import Enum, auto
from random import Random

from a2al.core.rooms.history import History
from a2al.core.rooms.membership import Role

HUNT_PAUSES_S = (2.0, 1800.0)  # the first and the longest; each is twice the last
HUNTS_AT_ONCE_MAX = 16
GAP_PATIENCE_S = 60.0
LOG_DELAY_S = (1.0, 10.0)  # at random, so that one member logs a key and not all of them


class MaintenanceJob(Enum):
    ASK_AGAIN = auto()
    FORSAKE = auto()
    LOG_KEYS = auto()


class MaintenanceScheduler:
    """Ask for `hunts` and `drain` whenever the history changes, and at `deadline`."""

    def __init__(self, history: History, random: Random) -> None:
        self._history = history
        self._random = random
        self._hunts: dict[bytes, tuple[float, float]] = {}  # when next, and the last pause
        self._gap: set[bytes] = set()
        self._gap_since = self._hunt_at = self._look_at = self._log_at = math.inf
        self._asked_at = -math.inf

    @property
    def deadline(self) -> float:
        return min(self._hunt_at, self._look_at, self._log_at)

    def hunts(self, now: float) -> list[bytes]:
        """The members with unverified entries whose keys are now to be looked for."""
        history = self._history
        authors = [author for author in history.unverified if history.standing.role(author) is not Role.NONE]
        times = {author: self._hunts.get(author, (now, 0))[0] for author in authors}
        self._hunt_at = min(times.values(), default=math.inf)
        return [author for author, at in times.items() if at <= now][:HUNTS_AT_ONCE_MAX]

    def handle_hunted(self, authors: Iterable[bytes], now: float) -> None:
        for author in authors:
            pause_s = min(max(2 * self._hunts.get(author, (0, 0))[1], HUNT_PAUSES_S[0]), HUNT_PAUSES_S[1])
            self._hunts[author] = now + pause_s, pause_s

    def drain(self, now: float, *, levelled_at: float, has_keys_to_log: bool) -> list[MaintenanceJob]:
        """`levelled_at` is when a peer last had no more to give."""
        chores = self._mind_gap(now, levelled_at)
        if not has_keys_to_log:
            self._log_at = math.inf
            return chores
        if now >= self._log_at:
            chores.append(MaintenanceJob.LOG_KEYS)
            self._log_at = math.inf
        self._log_at = min(self._log_at, now + self._random.uniform(*LOG_DELAY_S))
        return chores

    def _mind_gap(self, now: float, levelled_at: float) -> list[MaintenanceJob]:
        missing, self._look_at = self._history.graph.missing, math.inf
        if not self._gap & missing.keys():
            self._gap, self._gap_since = set(missing), now
        if not missing:
            return []
        if now >= self._gap_since + GAP_PATIENCE_S and levelled_at >= self._gap_since:
            return [MaintenanceJob.FORSAKE]
        self._look_at = now + GAP_PATIENCE_S / 2
        if now < max(self._gap_since, self._asked_at) + GAP_PATIENCE_S / 2:
            return []
        self._asked_at = now
        return [MaintenanceJob.ASK_AGAIN]
