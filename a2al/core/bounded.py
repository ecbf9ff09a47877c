"""Bookkeeping that a peer cannot make grow without bound."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """A mapping that keeps only its most recently used entries."""

    def __init__(self, size_max: int) -> None:
        self._size_max = size_max
        self._entries: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def discard(self, key: K) -> None:
        self._entries.pop(key, None)

    def put(self, key: K, value: V) -> None:
        self._entries[key] = value
        self._entries.move_to_end(key)
        if len(self._entries) > self._size_max:
            self._entries.popitem(last=False)


class Ration:
    """A token bucket for each of the most recent spenders."""

    def __init__(self, *, per_s: float, burst: int, spenders_max: int = 4096) -> None:
        self._per_s = per_s
        self._burst = burst
        self._balances: Recent[Hashable, tuple[float, float]] = Recent(spenders_max)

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
