"""Caches, rate limits and queues whose memory a peer cannot make grow without bound."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class LruCache(Generic[K, V]):
    """A mapping that keeps only its most recently used items. Both `get` and `put` count as a use."""

    def __init__(self, size_max: int) -> None:
        self._size_max = size_max
        self._items: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key in self._items:
            self._items.move_to_end(key)
        return self._items.get(key)

    def items(self) -> list[tuple[K, V]]:
        """List the keys and values, the most recently used last."""
        return list(self._items.items())

    def discard(self, key: K) -> None:
        self._items.pop(key, None)

    def put(self, key: K, value: V) -> None:
        self._items[key] = value
        self._items.move_to_end(key)
        if len(self._items) > self._size_max:
            self._items.popitem(last=False)


class RateLimiter:
    """A token bucket for each key, which holds up to `burst` tokens and gains `per_s` each second.

    A key is whatever is limited, such as an origin, or None for a single overall limit. Only the latest
    `keys_max` are remembered, and any other has a full bucket.
    """

    def __init__(self, *, per_s: float, burst: int, keys_max: int = 4096) -> None:
        self._per_s = per_s
        self._burst = burst
        self._buckets: LruCache[Hashable, tuple[float, float]] = LruCache(keys_max)

    def allows(self, key: Hashable, now: float) -> bool:
        """Whether there is a token, without taking it."""
        return self._tokens(key, now) >= 1

    def try_acquire(self, key: Hashable, now: float) -> bool:
        """Take a token if there is one, and return whether there was."""
        tokens = self._tokens(key, now)
        if tokens < 1:
            return False
        self._buckets.put(key, (tokens - 1, now))
        return True

    def _tokens(self, key: Hashable, now: float) -> float:
        tokens, counted_at = self._buckets.get(key) or (self._burst, now)
        return min(self._burst, tokens + (now - counted_at) * self._per_s)


class FairQueue(Generic[V]):
    """A queue that serves origins in turn, so that one that floods it does not hold up the others.

    Half of its capacity is kept for origins that have nothing waiting.
    """

    def __init__(self, size_max: int) -> None:
        self._size_max = size_max
        self._size = 0
        self._queues: OrderedDict[str, deque[V]] = OrderedDict()  # the next origin to be served first

    def __len__(self) -> int:
        return self._size

    def offer(self, origin: str, item: V) -> None:
        """Add an item, or drop it if the queue is too full."""
        limit = self._size_max // 2 if origin in self._queues else self._size_max
        if self._size < limit:
            self._queues.setdefault(origin, deque()).append(item)
            self._size += 1

    def take(self, count: int) -> Iterator[V]:
        """Remove and yield up to this many items."""
        for _ in range(min(count, self._size)):
            origin, queue = self._queues.popitem(last=False)
            self._size -= 1
            if len(queue) > 1:
                self._queues[origin] = queue
            yield queue.popleft()


class FairSlots:
    """A fixed number of slots for work in progress, of which no origin can take them all.

    An origin gets no more once it has as many as are still free.
    """

    def __init__(self, count: int) -> None:
        self._free = count
        self._occupied = Counter[str]()

    def has_slot_for(self, origin: str) -> bool:
        return self._occupied[origin] < self._free

    @contextmanager
    def occupy(self, origin: str) -> Iterator[None]:
        """Hold a slot for the length of the block. The caller asks `has_slot_for` first."""
        self._free -= 1
        self._occupied[origin] += 1
        try:
            yield
        finally:
            self._free += 1
            self._occupied[origin] -= 1
            if not self._occupied[origin]:
                del self._occupied[origin]
