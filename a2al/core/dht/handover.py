"""Keeping what this node holds for absent agents at the nodes closest to its keys, as nodes come and go.

An author that is running does that itself. Once it has gone only the holders can, so each one notes which
other nodes have its records, and stores them at any close node that does not.
"""

from collections.abc import Container, Iterable
from functools import partial
from itertools import islice

from a2al.core.addresses import Address, Scope, scope
from a2al.core.dht.messages import Features, NodeContact, Ping, Store, Stored
from a2al.core.dht.outputs import MAILBOX_COPIES, NEIGHBOURHOOD, RespondingNode, StoredRecord, mailboxes
from a2al.core.dht.publisher import REPLICAS, TTL_S
from a2al.core.dht.record_store import HELD_MAX_S, LOCAL_ORIGIN, RecordStore
from a2al.core.dht.records import RecordCategory
from a2al.core.dht.requests import DhtRequest, Requests, RequestState
from a2al.core.dht.routing import Bootstrap, RoutingTable
from a2al.core.machine import Instant

KEYS_PER_TICK = 1024
STORES_PER_TICK = 128  # so that a node that holds much does not flood a narrow link
STORES_AT_ONCE = 16

HOLDER_PING_AFTER_S = 120.0  # of silence from a node that holds what we hold
LIVENESS_PINGS_MAX = 48


class Handover:
    """The part that copies held records to close nodes that lack them.

    It checks every key after each change of contacts, a limited number at each tick.
    """

    def __init__(self, requests: Requests, table: RoutingTable, record_store: RecordStore) -> None:
        self.is_leaving = False
        self._requests = requests
        self._table = table
        self._record_store = record_store
        # By key, the nodes that have been sent its records, or that their author would have sent them to.
        self._copies: dict[bytes, set[NodeContact]] = {}
        self._unchecked = dict.fromkeys(record_store.held_keys)
        self._storing: set[DhtRequest] = set()
        self._skipped: set[NodeContact] = set()  # slow or refusing, while this node leaves
        self._table_version = table.version
        self._keys_left = 0  # until the next tick
        self._stores_left = 0

    @property
    def is_settled(self) -> bool:
        """Whether nothing is left to hand over, except to nodes that are slow to answer."""
        return not self._unchecked and not self._storing

    def other_holders(self) -> set[NodeContact]:
        return {contact for copies in self._copies.values() for contact in copies}

    def has_records_to_hand_over(self, wall: float) -> bool:
        """Whether any contact may lack any of the records."""
        contacts = self._table.live()
        return any(
            not self._copies.get(key, set()).issuperset(contacts)
            for key in self._record_store.held_keys
            if self._long_lived(key, wall)
        )

    def handle_stored(self, stored: StoredRecord, wall: float) -> None:
        """Note that whoever stored a record here has stored it at the other close nodes too."""
        if _is_long_lived(stored, wall):
            key = stored.verified.key
            self._copies[key] = set(self._closest(key, [stored]))

    def handle_tick(self) -> None:
        if not self._unchecked and self._table_version != self._table.version:
            self._queue_all_keys()
        self._keys_left = KEYS_PER_TICK
        self._stores_left = STORES_PER_TICK

    def leave(self) -> None:
        """From now on, count without this node, and hand over as fast as others answer."""
        self.is_leaving = True
        self._queue_all_keys()

    def advance(self, now: Instant) -> None:
        """Check the keys that are waiting, as far as the limits allow."""
        while self._unchecked and len(self._storing) < STORES_AT_ONCE:
            if not self.is_leaving and (self._keys_left <= 0 or self._stores_left <= 0):
                return
            self._keys_left -= 1
            key = next(iter(self._unchecked))
            del self._unchecked[key]
            self._check(key, now)

    def _queue_all_keys(self) -> None:
        self._table_version = self._table.version
        self._unchecked = dict.fromkeys(self._record_store.held_keys)
        self._copies = {key: copies for key, copies in self._copies.items() if key in self._unchecked}

    def _check(self, key: bytes, now: Instant) -> None:
        """Store a key's records at each close node that is not known to have them."""
        records = self._long_lived(key, now.wall)
        if not records:
            self._copies.pop(key, None)
            return
        copies = set(filter(self._table.is_live, self._copies.get(key, ())))
        self._copies[key] = copies
        if sum(1 for holder in copies if self._is_closer_than_us(holder, key)) >= REPLICAS:
            return  # closer holders see to it
        for contact in self._closest(key, records):
            if contact not in copies:
                copies.add(contact)
                for stored in records:
                    if self._may_hold(contact, stored):
                        self._store(contact, stored, now)

    def _store(self, contact: NodeContact, stored: StoredRecord, now: Instant) -> None:
        key = stored.verified.key
        on_progress = partial(self._handle_progress, key, contact)
        self._storing.add(self._requests.ask(contact, Store(key, stored.verified.record), now, on_progress))
        self._stores_left -= 1

    def _handle_progress(self, key: bytes, contact: NodeContact, request: DhtRequest, now: Instant) -> None:
        # A node that refuses a record is not asked again. Only a node that is leaving looks for another.
        self._storing.discard(request)
        reply = request.reply_body
        is_stored = isinstance(reply, Stored) and reply.stored
        if self.is_leaving and not is_stored:
            self._skipped.add(contact)
        if request.state is RequestState.FAILED or contact in self._skipped:
            self._copies.get(key, set()).discard(contact)
            self._unchecked[key] = None

    def _closest(self, key: bytes, records: list[StoredRecord]) -> list[NodeContact]:
        """The other nodes that should hold these records."""
        candidates = self._table.closest(key, 4 * REPLICAS)
        closest = list(islice((one for one in candidates if self._is_suitable(one, records)), REPLICAS))
        if len(closest) == REPLICAS and not self.is_leaving and not self._is_closer_than_us(closest[-1], key):
            closest.pop()  # this node is one of the replicas
        return closest

    def _is_closer_than_us(self, contact: NodeContact, key: bytes) -> bool:
        target = int.from_bytes(key)
        return contact.position ^ target < self._table.position ^ target

    def _is_suitable(self, contact: NodeContact, records: list[StoredRecord]) -> bool:
        if not any(self._may_hold(contact, stored) for stored in records):
            return False
        if self.is_leaving:  # there is no time to wait for a slow node
            return not self._requests.is_suspect(contact) and contact not in self._skipped
        return True

    def _may_hold(self, contact: NodeContact, stored: StoredRecord) -> bool:
        # A record stays on its own side. One from a public address must not gain the right to name private
        # addresses by coming from a neighbour, and one from a LAN must not be shown to the world.
        if (scope(contact.address[0]) is Scope.PUBLIC) != (stored.source_scope is Scope.PUBLIC):
            return False
        if RecordCategory.of(stored.verified.record.type) is RecordCategory.NOTE:
            # a2ald shows only the notes that were stored last, so an old one would hide a newer.
            return bool(self._table.features(contact) & Features.PAGING)
        return True

    def _long_lived(self, key: bytes, wall: float) -> list[StoredRecord]:
        return [one for one in self._record_store.under(key, wall).values() if _is_long_lived(one, wall)]


def _is_long_lived(stored: StoredRecord, wall: float) -> bool:
    """Whether it is another node's record that is meant to last while its author is away."""
    record = stored.verified.record
    return stored.origin != LOCAL_ORIGIN and record.ttl_s > TTL_S and wall < record.timestamp + HELD_MAX_S


class ReplicaPeers:
    """A view of the routing table that chooses the nodes to hold copies, and checks that they are there.

    A node that is about to leave makes a liveness check: it pings the nodes near it, all at once.
    """

    def __init__(
        self, requests: Requests, table: RoutingTable, bootstrap: Bootstrap, handover: Handover
    ) -> None:
        self._requests = requests
        self._table = table
        self._bootstrap = bootstrap
        self._handover = handover
        self._mail_holders: set[NodeContact] = set()
        self._liveness_pings: list[DhtRequest] = []

    @property
    def version(self) -> int:
        """A number that changes whenever the contacts, their features or ours do."""
        return hash((self._table.version, self._requests.features))

    @property
    def is_checking_liveness(self) -> bool:
        """Whether some contact has neither answered the liveness check nor proved slow."""
        return any(request.state is RequestState.SENT for request in self._liveness_pings)

    @property
    def has_checked_liveness(self) -> bool:
        """Whether those that were slow have answered too, or have timed out."""
        return not any(request.is_pending for request in self._liveness_pings)

    def is_contact(self, contact: NodeContact) -> bool:
        return self._table.is_live(contact)

    def is_answering(self, contact: NodeContact) -> bool:
        """Whether it is a contact, and was not slow the last time."""
        return self._table.is_live(contact) and not self._requests.is_suspect(contact)

    def mailboxes_for(
        self, key: bytes, besides: Container[Address], *, avoid_slow: bool
    ) -> list[NodeContact | None]:
        """The mailboxes that should hold a key's parcels, of those that take copies. None is this node."""
        near = [
            RespondingNode(contact, self._table.features(contact), has_parcels=False)
            for contact in self._table.closest(key, 4 * NEIGHBOURHOOD)
            if contact.address not in besides and (self.is_answering(contact) or not avoid_slow)
        ]
        own = NodeContact(self._requests.aid, ("", 0))
        near.append(RespondingNode(own, self._requests.features, has_parcels=True))
        target = int.from_bytes(key)
        near.sort(key=lambda node: node.contact.position ^ target)
        chosen = [node.contact for node in mailboxes(near) if node.features & Features.HANDOVER]
        return [None if contact == own else contact for contact in chosen[:MAILBOX_COPIES]]

    def handle_mail_holders(self, contacts: Iterable[NodeContact]) -> None:
        """Note that these are now the other nodes that have the same parcels as this one."""
        self._mail_holders = set(contacts)

    def handle_tick(self, now: Instant) -> None:
        # Keep-alives take long to go round a large table, and a lost copy should be made again soon.
        holders = set(filter(self._table.is_live, self._handover.other_holders() | self._mail_holders))
        for contact in self._table.stalest(1, now.mono - HOLDER_PING_AFTER_S, among=holders):
            self._bootstrap.ping(contact, now)

    def check_liveness(self, now: Instant) -> None:
        for contact in self._table.closest(self._table.position.to_bytes(32), LIVENESS_PINGS_MAX):
            self._liveness_pings.append(self._requests.ask(contact, Ping(self._requests.aid), now))
