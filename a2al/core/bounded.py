"""Bookkeeping that a peer cannot make grow without bound."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """A mapping that keeps only its most recently used entries."""

    def __init__(self, size_max: int) -> None:
        self._size_max = size_max
        self._entries: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def items(self) -> list[tuple[K, V]]:
        """The most recently used come last."""
        return list(self._entries.items())

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)

    def put(self, key: K, value: V) -> None:
        self._entries[key] = value
        self._entries.move_to_end(key)
        if len(self._entries) > self._size_max:
            self._entries.popitem(last=False)


class RateLimiter:
    """A token bucket for each of the most recent spenders."""

    def __init__(self, *, per_s: float, burst: int, spenders_max: int = 4096) -> None:
        self._per_s = per_s
        self._burst = burst
        self._balances: LruCache[Hashable, tuple[float, float]] = LruCache(spenders_max)

    def allows(self, spender: Hashable, now: float) -> bool:
        return self._balance(spender, now) >= 1

    def spend(self, spender: Hashable, now: float) -> bool:
        """Take one token, if there is one."""
        if (balance := self._balance(spender, now)) < 1:
            return False
        self._balances.put(spender, (balance - 1, now))
        return True

    def _balance(self, spender: Hashable, now: float) -> float:
        balance, then = self._balances.get(spender) or (self._burst, now)
        return min(self._burst, balance + (now - then) * self._per_s)


class FairQueue(Generic[V]):
    """Work that waits, taken from each origin in turn. Half the room is kept for origins that have none."""

    def __init__(self, size_max: int) -> None:
        self._size_max = size_max
        self._size = 0
        self._lines: OrderedDict[str, deque[V]] = OrderedDict()

    def __len__(self) -> int:
        return self._size

    def offer(self, origin: str, work: V) -> None:
        """It is dropped if there is no room."""
        if self._size < (self._size_max // 2 if origin in self._lines else self._size_max):
            self._lines.setdefault(origin, deque()).append(work)
            self._size += 1

    def take(self, count: int) -> Iterator[V]:
        for _ in range(min(count, self._size)):
            origin, line = self._lines.popitem(last=False)
            self._size -= 1
            if len(line) > 1:
                self._lines[origin] = line
            yield line.popleft()


class FairSlots:
    """Places for work in progress. An origin gets no more once it has as many as are left."""

    def __init__(self, count: int) -> None:
        self._left = count
        self._taken = Counter[str]()

    def has_one_for(self, origin: str) -> bool:
        return self._taken[origin] < self._left

    @contextmanager
    def taking(self, origin: str) -> Iterator[None]:
        self._left -= 1
        self._taken[origin] += 1
        try:
            yield
        finally:
            self._left += 1
            self._taken[origin] -= 1
            if not self._taken[origin]:
                del self._taken[origin]
