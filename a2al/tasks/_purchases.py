"""A buyer's purchases, and how the retry of one is told from another purchase of the same thing.

All equal purchases of one buyer form a retry group, and each has a retry key within it. The seller is told
both, so it can hand back a task that was paid for and never collected, even to a new process. `Purchases` is
the state of one `Buyer`, and `PurchaseClaims` is shared by all in the process.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from random import Random
from typing import Any, final
from weakref import WeakKeyDictionary

from attrs import define, field, frozen

from a2al._base.environment import current_environment
from a2al.core.bounded import LruCache
from a2al.tasks._wire import Ticket
from a2al.tasks._x402 import Requirement

COLLECTED_REMEMBERED = 4096


@final
@frozen
class Quote:
    """A seller's price for one input, which holds for 15 minutes. `Buyer.order` takes it up.

    Attributes:
        id: The seller's id of the quote.
        service: The name of the service.
        input: The input that was quoted, as JSON.
        price: What it costs, in whole tokens.
        sandbox: Whether the seller is a sandbox, where no money moves.
    """

    id: str = field(repr=False)
    service: str
    input: Mapping[str, Any] = field(repr=False)
    price: Decimal
    sandbox: bool
    _asked: Requirement | None = field(repr=False)


@define(eq=False)
class Purchase:
    """How far one purchase has got. It has a `ticket` from just before its order is sent until it is over.

    `group` is the same for all equal purchases, and `key` is this one's among them. `retry_key` is what the
    seller is told, which differs only if the seller knows `key` as another purchase's.
    """

    ticket: Ticket | None = None
    quote: Quote | None = None
    group: str = ""
    key: str = ""
    retry_key: str | None = None

    @property
    def costs_money(self) -> bool:
        """Whether real money may be at stake, which is assumed if the quote is unknown."""
        return not self.quote or (self.quote.price > 0 and not self.quote.sandbox)


class Purchases:
    """The calls of one buyer's `buy` that are in progress, or that were cut short and can be resumed."""

    def __init__(self, claims: "PurchaseClaims") -> None:
        self._claims = claims
        self._by_key: dict[str, Purchase] = {}

    def tickets(self) -> list[Ticket]:
        return [purchase.ticket for purchase in self._by_key.values() if purchase.ticket]

    @contextmanager
    def begin_or_resume(self, group: str) -> Iterator[Purchase]:
        """Give an unfinished purchase of this group that no call is working on, or else a new one.

        It is kept after the block if it still has a ticket.
        """
        unfinished = [key for key, one in self._by_key.items() if one.group == group]
        with self._claims.taking_key(group, unfinished) as key:
            purchase = self._by_key.setdefault(key, Purchase(group=group, key=key))
            if purchase.quote:
                self._claims.claim_quote(key, purchase.quote.id)
            try:
                yield purchase
            finally:
                if not purchase.ticket:
                    del self._by_key[key]

    def replace_ticket(self, old: list[Ticket], quote_id: str | None, new: Ticket | None) -> None:
        """Pass on what `collect` has learned. A `buy` that is in progress learns it for itself."""
        for key, purchase in list(self._by_key.items()):
            is_same = purchase.ticket in old or (purchase.quote and purchase.quote.id == quote_id)
            if is_same and not self._claims.is_in_use(key):
                purchase.ticket = new
                if not new:
                    del self._by_key[key]


class PurchaseClaims:
    """The retry keys and the quotes that calls in this process are using.

    Calls that overlap in a process are separate purchases, whichever `Buyer` or thread makes them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._groups: dict[str, str] = {}  # of the calls in progress, by key
        self._quotes: dict[str, str] = {}  # the id of each one's quote, by key
        self._collected: LruCache[str, bool] = LruCache(COLLECTED_REMEMBERED)  # a seller may not have heard

    @contextmanager
    def taking_key(self, group: str, unfinished: Iterable[str]) -> Iterator[str]:
        """Claim the first of these keys that no call is using, or else the first free key of the group.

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
        """Claim a quote for this key. Return False if its task is another call's, or has been collected."""
        with self._lock:
            is_anothers = self._quotes.get(key) != quote_id and quote_id in self._quotes.values()
            if is_anothers or self._collected.get(quote_id):
                return False
            self._quotes[key] = quote_id
            return True

    def remember_collected(self, quote_id: str) -> None:
        with self._lock:
            self._collected.put(quote_id, True)


_claims: WeakKeyDictionary[Random, PurchaseClaims] = WeakKeyDictionary()


def claims_of_this_process() -> PurchaseClaims:
    """The claims that every buyer in this process shares.

    Each run of `a2al.testing` counts as a process, since its seed gives the same ids as the last one's.
    """
    return _claims.setdefault(current_environment.get().random, PurchaseClaims())
