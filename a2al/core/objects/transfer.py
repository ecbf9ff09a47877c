"""Fetching one object, as a machine: whom to ask next, and whether what has come is right."""

import hashlib
import math
from collections import deque
from collections.abc import Iterable

from attrs import frozen

from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Source

SOURCES_MAX = 64
HURRY_S = 2.0  # for a source's first bytes, while others have yet to be asked
HURRY_BYTES_PER_S = 16_000  # and the rate that it must then keep up
PATIENCE_S = 60.0  # since the last progress, for which sources that cannot be reached are tried again
PAUSE_S = 0.5


@frozen
class Turn:
    """Ask the source after `pause_s`, and give it `answer_s`, and more for each byte that it sends."""

    source: Source
    pause_s: float = 0.0
    answer_s: float = math.inf


class Digest:
    """The id and size of the bytes that it has been given so far."""

    def __init__(self) -> None:
        self.size = 0
        self._hash = hashlib.sha256()

    @property
    def id(self) -> str:
        return self._hash.hexdigest()

    def absorb(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += len(data)


class Transfer:
    """After each turn, say how it failed, unless the object is whole. `reasons` has why each source did."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self.reasons: dict[AID, str] = {}
        by_peer: dict[AID, Source] = {}
        for source in sources:
            by_peer.setdefault(source.peer, source)
        listed = list(by_peer.values())[:SOURCES_MAX]
        self._turns = deque(Turn(source, answer_s=HURRY_S if listed[1:] else math.inf) for source in listed)
        self._furthest = 0
        self._hopeful_until = -math.inf
        self._doubted: set[Source] = set()

    def next_turn(self) -> Turn | None:
        return self._turns.popleft() if self._turns else None

    def handle_progress(self, size: int, now: float) -> None:
        if size > self._furthest:
            self._furthest, self._hopeful_until = size, now + PATIENCE_S

    def handle_slow(self, source: Source) -> None:
        self._turns.append(Turn(source))

    def handle_lost(self, source: Source, reason: str, now: float) -> None:
        """It could not be reached, or its stream was cut."""
        self.reasons[source.peer] = reason
        if now < self._hopeful_until:
            self._turns.append(Turn(source, PAUSE_S))

    def handle_refusal(self, source: Source, reason: str) -> None:
        self.reasons[source.peer] = reason

    def handle_wrong_hash(self, source: Source, *, resumed: bool) -> None:
        """All that has come is discarded. A source that gave only the end of it may not be to blame."""
        self.reasons[source.peer] = "its bytes do not match the hash"
        self._furthest = 0
        if resumed and source not in self._doubted:
            self._doubted.add(source)
            self._turns.appendleft(Turn(source))
