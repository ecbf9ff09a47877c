"""Fetching one object from any of several sources, as a machine that decides whom to ask next."""

import math
from collections import Counter, deque
from collections.abc import Iterable

from attrs import evolve, field, frozen

from a2al.core.addresses import Address
from a2al.core.identity.aid import AID
from a2al.core.machine import Instant, Machine
from a2al.core.objects.refs import ObjectSource
from a2al.core.objects.sealing import SealedFile

SOURCES_MAX = 64
FIRST_BYTES_TIMEOUT_S = 2.0  # for a source, while others have yet to be asked
BYTES_PER_S_MIN = 16_000  # the rate that it must then keep up
RETRY_WINDOW_S = 60.0  # since the last progress, in which sources that cannot be reached are tried again
RETRY_DELAY_S = 0.5
RESTARTS_MAX = 2
FRUITLESS_FINDS_MAX = 3  # after which a mailbox that claims to have more, and gives none, is not believed


@frozen
class MailboxSource(ObjectSource):
    """A mailbox at which a sealed copy of the object has been found. Its `peer` is the mailbox's node."""

    address: Address = field(kw_only=True)
    file: SealedFile = field(kw_only=True)


@frozen
class AskSource:
    """An output that tells the driver to ask a source for the object, after `delay_s`.

    The `others` may be asked for parts of it meanwhile.
    """

    source: ObjectSource
    delay_s: float = 0.0
    timeout_s: float = math.inf
    others: tuple[ObjectSource, ...] = ()

    def extra_time_s(self, received_bytes: int) -> float:
        """How much longer than `timeout_s` the source may take, having sent so much."""
        return received_bytes / BYTES_PER_S_MIN


class Transfer(Machine[AskSource]):
    """The machine that chooses, one at a time, the sources to ask for an object.

    Each is first given a short time, and one that is slow is asked again after the others, with no limit.
    Unless an attempt completes the object, say how it failed and drain again. When that gives nothing, the
    object cannot be had, and `reasons` says why each source failed.

    The hash does not show which source sent wrong bytes. So after a wrong hash, each is asked by itself.

    Mailboxes are searched meanwhile, and one that is found to have more of the object is asked next.
    """

    def __init__(self, sources: Iterable[ObjectSource]) -> None:
        self.reasons: dict[AID, str] = {}
        by_peer: dict[AID, ObjectSource] = {}
        for source in sources:
            by_peer.setdefault(source.peer, source)
        listed = list(by_peer.values())[:SOURCES_MAX]
        timeout_s = FIRST_BYTES_TIMEOUT_S if len(listed) > 1 else math.inf
        self._attempts = deque(AskSource(source, timeout_s=timeout_s) for source in listed)
        self._most_bytes = 0
        self._retry_until = -math.inf
        self._has_had_wrong_hash = False
        self._restarts: Counter[ObjectSource] = Counter()  # after wrong hashes that others may have caused
        self._discredited: set[ObjectSource] = set()
        self._finds: Counter[MailboxSource] = Counter()  # since the last progress
        self._found: set[MailboxSource] = set()

    @property
    def deadline(self) -> None:
        """There is no timer here: each output has its own delay and timeout."""

    def drain(self, now: Instant) -> list[AskSource]:
        if not self._attempts:
            return []
        attempt = self._attempts.popleft()
        if self._has_had_wrong_hash:
            return [attempt]
        # A room's members get the right to an object that came from that room, so rooms are never mixed.
        peers = [one.source for one in self._attempts if not isinstance(one.source, MailboxSource)]
        others = tuple(source for source in peers if source.room == attempt.source.room)
        return [evolve(attempt, others=others)]

    def handle_progress(self, size: int, now: Instant) -> None:
        """So many bytes of the object are now stored."""
        if size > self._most_bytes:
            self._most_bytes = size
            self._retry_until = now.mono + RETRY_WINDOW_S
            self._finds.clear()

    def handle_found(self, source: MailboxSource) -> bool:
        """A mailbox has more of the object than we do. Return whether it is to be asked next."""
        if source in self._discredited or self._finds[source] >= FRUITLESS_FINDS_MAX:
            return False
        self._finds[source] += 1
        timeout_s = math.inf if source in self._found else FIRST_BYTES_TIMEOUT_S
        self._found.add(source)
        self._attempts = deque(one for one in self._attempts if one.source != source)
        self._attempts.appendleft(AskSource(source, timeout_s=timeout_s))
        return True

    def handle_slow(self, source: ObjectSource) -> None:
        """The source has run out of time."""
        self._attempts.append(AskSource(source))

    def handle_lost(self, source: ObjectSource, reason: str, now: Instant) -> None:
        """The source could not be reached, or its stream was cut."""
        self.reasons[source.peer] = reason
        if now.mono < self._retry_until:
            self._attempts.append(AskSource(source, delay_s=RETRY_DELAY_S))

    def handle_refusal(self, source: ObjectSource, reason: str) -> None:
        """The source will not give the object."""
        self.reasons[source.peer] = reason
        self._discredited.add(source)

    def handle_wrong_hash(self, source: ObjectSource, *, gave_all: bool) -> None:
        """All that had come is discarded. A source that gave only a part of it may not be to blame.

        It is asked again for the whole. If that runs out of time and others spoil it once more, it gets a
        last try with no limit.
        """
        self.reasons[source.peer] = "its bytes do not match the hash"
        self._discredited.add(source)
        self._most_bytes = 0
        self._has_had_wrong_hash = True
        if not gave_all and self._restarts[source] < RESTARTS_MAX:
            self._restarts[source] += 1
            is_last_try = self._restarts[source] == RESTARTS_MAX or not self._attempts
            timeout_s = math.inf if is_last_try else FIRST_BYTES_TIMEOUT_S
            self._attempts.appendleft(AskSource(source, timeout_s=timeout_s))
