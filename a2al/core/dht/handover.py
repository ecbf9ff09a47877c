"""Keeping absent agents' records at the nodes closest to their keys, as nodes come and go.

An author that is running does that itself. Once it has gone only the holders can, so each one notes which
other nodes have its records, and stores them at any close node that does not.
"""

from collections.abc import Iterable
from functools import partial
from itertools import islice

from a2al.core.addresses import Scope, scope
from a2al.core.dht.messages import Contact, Features, Store, Stored
from a2al.core.dht.outputs import StoredRecord
from a2al.core.dht.publisher import TTL_S
from a2al.core.dht.record_store import HELD_MAX_S, LOCAL, RecordStore
from a2al.core.dht.records import Category
from a2al.core.dht.requests import Progress, Request, Requests
from a2al.core.dht.routing import RoutingTable
from a2al.core.dht.store_round import REPLICAS
from a2al.core.machine import Instant

KEYS_PER_TICK = 1024
STORES_PER_TICK = 128  # so that a node that holds much does not flood a narrow link
STORES_AT_ONCE = 16


class Handover:
    """Looks over the keys that it holds after each change of contacts, a limited number at each tick."""

    def __init__(self, requests: Requests, table: RoutingTable, holder: RecordStore) -> None:
        self.is_leaving = False
        self._requests = requests
        self._table = table
        self._holder = holder
        # By key, the nodes that have been sent its records, or that their author would have sent them to.
        self._copies: dict[bytes, set[Contact]] = {}
        self._unchecked = dict.fromkeys(holder.held_keys)
        self._storing: set[Request] = set()
        self._unwilling: set[Contact | None] = set()  # slow or refusing, while this node leaves
        self._table_version = table.version
        self._keys_left = self._stores_left = 0

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to hand on, but to nodes that are slow to answer."""
        return not self._unchecked and not self._storing

    def fellow_holders(self) -> set[Contact]:
        return set[Contact]().union(*self._copies.values())

    def has_news_for_others(self, wall: float) -> bool:
        """Whether any contact may lack any of the records."""
        contacts = self._table.live()
        return any(
            not self._copies.get(key, set()).issuperset(contacts)
            for key in self._holder.held_keys
            if self._lasting(key, wall)
        )

    def handle_stored(self, holding: StoredRecord, wall: float) -> None:
        """Whoever stored a record here has stored it at the other close nodes too."""
        if _outlasts_author(holding, wall):
            key = holding.verified.key
            self._copies[key] = set(self._closest(key, [holding]))

    def handle_tick(self) -> None:
        if not self._unchecked and self._table_version != self._table.version:
            self._check_all()
        self._keys_left, self._stores_left = KEYS_PER_TICK, STORES_PER_TICK

    def leave(self) -> None:
        """From now on, count without this node, and hand on as fast as others answer."""
        self.is_leaving = True
        self._check_all()

    def advance(self, now: Instant) -> None:
        """Check the keys that are waiting, as far as there is room."""
        while self._unchecked and len(self._storing) < STORES_AT_ONCE:
            if not self.is_leaving and min(self._keys_left, self._stores_left) <= 0:
                return
            self._keys_left -= 1
            del self._unchecked[key := next(iter(self._unchecked))]
            self._check(key, now)

    def _check_all(self) -> None:
        self._table_version = self._table.version
        self._unchecked = dict.fromkeys(self._holder.held_keys)
        self._copies = {key: copies for key, copies in self._copies.items() if key in self._unchecked}

    def _check(self, key: bytes, now: Instant) -> None:
        if not (holdings := self._lasting(key, now.wall)):
            self._copies.pop(key, None)
            return
        copies = self._copies[key] = set(filter(self._table.is_live, self._copies.get(key, ())))
        target = int.from_bytes(key)
        if sum(copy.place ^ target < self._table.place ^ target for copy in copies) >= REPLICAS:
            return  # closer holders see to it
        for contact in self._closest(key, holdings):
            if contact not in copies:
                copies.add(contact)
                for holding in holdings:
                    if self._may_hold(contact, holding):
                        self._store(contact, holding, now)

    def _store(self, contact: Contact, holding: StoredRecord, now: Instant) -> None:
        key = holding.verified.key
        store = Store(key, holding.verified.record)
        self._storing.add(self._requests.ask(contact, store, now, partial(self._handle_progress, key)))
        self._stores_left -= 1

    def _handle_progress(self, key: bytes, request: Request, now: Instant) -> None:
        """A node that refuses a record is not asked again. Only a node that is leaving looks for another."""
        self._storing.discard(request)
        is_stored = request.reply and isinstance(request.reply.body, Stored) and request.reply.body.stored
        if self.is_leaving and not is_stored:
            self._unwilling.add(request.expected)
        if request.progress is Progress.FAILED or request.expected in self._unwilling:
            self._copies.get(key, set()).difference_update([request.expected])
            self._unchecked[key] = None

    def _closest(self, key: bytes, holdings: list[StoredRecord]) -> list[Contact]:
        """The other nodes that should hold these."""
        target = int.from_bytes(key)
        near: Iterable[Contact] = (
            contact
            for contact in self._table.closest(key, 4 * REPLICAS)
            if any(self._may_hold(contact, holding) for holding in holdings)
            and not (self.is_leaving and (self._requests.is_suspect(contact) or contact in self._unwilling))
        )
        closest = list(islice(near, REPLICAS))
        has_a_place = len(closest) == REPLICAS and self._table.place ^ target < closest[-1].place ^ target
        if has_a_place and not self.is_leaving:
            closest.pop()
        return closest

    def _may_hold(self, contact: Contact, holding: StoredRecord) -> bool:
        # A record stays on its own side: one from a public address must not gain the right to point inwards
        # by coming from a neighbour, and one from a LAN must not be shown to the world.
        if (scope(contact.address[0]) is Scope.PUBLIC) != (holding.informant is Scope.PUBLIC):
            return False
        # a2ald shows only the notes that were stored last, so an old one would hide a newer.
        is_note = holding.verified.record.category is Category.NOTE
        return not is_note or bool(self._table.features(contact) & Features.PAGING)

    def _lasting(self, key: bytes, wall: float) -> list[StoredRecord]:
        return [held for held in self._holder.under(key, wall).values() if _outlasts_author(held, wall)]


def _outlasts_author(holding: StoredRecord, wall: float) -> bool:
    """Whether it is another's record that is meant to stand while its author is away."""
    record = holding.verified.record
    return holding.origin != LOCAL and record.ttl_s > TTL_S and wall < record.timestamp + HELD_MAX_S
