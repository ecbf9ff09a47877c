"""Telling the retry of a purchase from another purchase of the same thing."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from random import Random
from weakref import WeakKeyDictionary

from a2al._base.environment import current_environment
from a2al.core.bounded import LruCache

COLLECTED_REMEMBERED = 4096


class Claims:
    """The retry keys and the quotes that are spoken for in one process.

    Calls that overlap in a process are separate purchases, whichever `Buyer` or thread makes them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: dict[str, str] = {}  # of the calls in progress, by key
        self._quotes: dict[str, str] = {}  # the id of each one's quote, by key
        self._collected: LruCache[str, bool] = LruCache(COLLECTED_REMEMBERED)  # a seller may not have heard

    @contextmanager
    def taking_key(self, group: str, unfinished: Iterable[str]) -> Iterator[str]:
        """The first of these keys that no call has, or else the group's first such.

        A group is all the equal purchases of one buyer. Its keys are numbered, so that another process comes
        to the same ones.
        """
        numbered = (f"{group}.{number}" for number in itertools.count())
        with self._lock:
            key = next(one for one in itertools.chain(unfinished, numbered) if one not in self._groups)
            self._groups[key] = group
        try:
            yield key
        finally:
            with self._lock:
                del self._groups[key]
                self._quotes.pop(key, None)

    def is_in_use(self, key: str) -> bool:
        return key in self._groups

    def is_only_call(self, group: str) -> bool:
        with self._lock:
            return list(self._groups.values()).count(group) == 1

    def claim_quote(self, key: str, quote_id: str) -> bool:
        """Return false if the quote's task is another call's, or has been collected."""
        with self._lock:
            is_anothers = self._quotes.get(key) != quote_id and quote_id in self._quotes.values()
            if is_anothers or self._collected.get(quote_id):
                return False
            self._quotes[key] = quote_id
            return True

    def note_collected(self, quote_id: str) -> None:
        with self._lock:
            self._collected.put(quote_id, True)


_claims: WeakKeyDictionary[Random, Claims] = WeakKeyDictionary()


def of_this_process() -> Claims:
    """Each run of `a2al.testing` counts as a process, since its seed gives the same ids as the last one's."""
    return _claims.setdefault(current_environment.get().random, Claims())
