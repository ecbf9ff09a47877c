"""Whom to ask, and for how long, when a user waits for a room to be synced."""

from collections.abc import Iterable

STAGGER_S = 0.5
STRAGGLERS_S = 1.0  # for the others to answer, if one has


class SyncRound:
    """Sync with each peer that `drain` gives until it `is_over`, which is when `wanted` have finished."""

    def __init__(self, peers: Iterable[bytes], wanted: int, now: float) -> None:
        self.is_over = False
        self.deadline: float | None = None
        self._left = list(peers)
        self._wanted = wanted
        self._silent: set[bytes] = set()
        self._syncing: set[bytes] = set()
        self._done = 0
        self._began_at = self._asked_at = now

    def handle_answer(self, peer: bytes) -> None:
        self._silent.discard(peer)
        self._syncing.add(peer)

    def handle_ended(self, peer: bytes, *, is_level: bool) -> None:
        self._silent.discard(peer)
        self._syncing.discard(peer)
        self._done += is_level

    def drain(self, now: float) -> list[bytes]:
        asked = []
        while self._left and not self._is_enough(now) and self._hoped_for(now) < self._wanted:
            asked.append(self._left.pop(0))
            self._silent.add(asked[-1])
            self._asked_at = now
        self.is_over = self._is_enough(now) and not self._syncing
        times = self._asked_at + STAGGER_S, self._began_at + STRAGGLERS_S
        self.deadline = min((at for at in times if at > now), default=None)
        return asked

    def _is_enough(self, now: float) -> bool:
        is_late = self._done > 0 and now >= self._began_at + STRAGGLERS_S
        return self._done >= self._wanted or is_late or not (self._silent or self._left)

    def _hoped_for(self, now: float) -> int:
        return self._done + len(self._syncing) + len(self._silent) * (now < self._asked_at + STAGGER_S)
