"""Serving other nodes' requests: whose are answered, how many of them, and with what."""

import math
from collections.abc import Iterable, Set
from itertools import islice
from random import Random
from typing import final

from attrs import evolve, frozen

from a2al.core.addresses import Address, Scope, may_follow, origin, scope
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.dht import messages as m
from a2al.core.dht.handover import Handover
from a2al.core.dht.outputs import Commit, Output
from a2al.core.dht.record_store import RecordStore
from a2al.core.dht.records import Record, RecordCategory, RecordType, RecordVerifier
from a2al.core.dht.requests import SLOW_AFTER_MIN_S, DhtRequest, Requests
from a2al.core.dht.routing import BUCKET_SIZE, Lookup, RoutingTable
from a2al.core.dht.search import Subscriptions, matches
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256
from a2al.core.machine import Instant

QUARANTINE_S = 900.0  # in which the old network's nodes find that we do not answer, and stop naming us
ADMITTED_MAX = 4096
_PREFIX_BYTES = 2  # of a node id: enough to find a node among a million, and too little to say which

CLIENT_NODES_MAX = 4096
CLIENT_NODE_ACTIVE_S = 60.0
TRANSACTIONS_REMEMBERED = 4096

SUBSCRIPTION_S = 60.0
SUBSCRIBED_KEYS_MAX = 1024
SUBSCRIBERS_MAX = 8  # for one key
PUSH_TIMEOUT_S = 2 * SLOW_AFTER_MIN_S
HINTED_IDS_MAX = 8
_CURSOR_BYTES = 6  # a cursor is the start of the slot of a page's last record
_PAGE_CANDIDATES = 16  # more records than ever fit in a datagram
_CONTACTS_RESERVED_BYTES = 220  # so that a first page of records still moves a lookup on


@final
@frozen
class FormerNetworks:
    """The peers that a node knew on networks that it has left, whose requests it must not answer.

    Attributes:
        addresses: Their addresses.
        aids: Their AIDs.
        left_port_at: The Unix time at which the node last left a network that knew it at its present port.
    """

    addresses: frozenset[Address] = frozenset()
    aids: frozenset[AID] = frozenset()
    left_port_at: float = -math.inf


class FormerPeerFilter:
    """A filter that ignores the nodes of networks that this one has left, since answering would join the two.

    It ignores the former peers, and for a while after a move every stranger, whom they may have told of us.
    But new seeds may be of the same network as the old. So a node is admitted once the present network has
    named it, which shows in our asking it something.
    """

    def __init__(
        self, former: FormerNetworks, requests: Requests, table: RoutingTable, random: Random, now: Instant
    ) -> None:
        self._former = former
        self._requests = requests
        self._table = table
        self._random = random
        self._quarantine_until = now.mono + min(former.left_port_at + QUARANTINE_S - now.wall, QUARANTINE_S)
        self._admitted: LruCache[m.NodeContact, bool] = LruCache(ADMITTED_MAX)
        self._lookups_for_each = RateLimiter(per_s=1 / 300, burst=3)
        self._lookups_in_all = RateLimiter(per_s=1, burst=64)

    def admits(self, sender: m.NodeContact, features: int, now: Instant, *, has_seeds: bool) -> bool:
        """Whether to answer the sender. If not, look for it on this network, so that it may pass later."""
        if not self._is_in_doubt(sender, now) or self._admitted.get(sender):
            return True
        # A former peer may name us as its seed only because nobody has told it that we have moved. But a
        # first node, which has no seeds, can be joined in no other way.
        is_joining = bool(features & m.Features.TO_SEED) and not (has_seeds and self._is_former(sender))
        if is_joining or self._requests.is_asking(sender.address):
            self._admitted.put(sender, True)
            return True
        self._look_for(sender, now)
        return False

    def handle_answer(self, node: m.NodeContact, now: Instant) -> None:
        if self._is_in_doubt(node, now):
            self._admitted.put(node, True)

    def _look_for(self, node: m.NodeContact, now: Instant) -> None:
        if not self._lookups_for_each.try_acquire(node.address, now.mono):
            return
        if self._lookups_in_all.try_acquire(None, now.mono):
            nearby = node.position.to_bytes(32)[:_PREFIX_BYTES] + self._random.randbytes(32 - _PREFIX_BYTES)
            Lookup(self._requests, self._table, m.FindNode(nearby), BUCKET_SIZE).advance(now)

    def _is_in_doubt(self, node: m.NodeContact, now: Instant) -> bool:
        return now.mono < self._quarantine_until or self._is_former(node)

    def _is_former(self, node: m.NodeContact) -> bool:
        return node.address in self._former.addresses or node.aid in self._former.aids


class ClientNodes:
    """The client-mode nodes that have answered a request of ours, and so proved their address.

    Strangers cannot reach them. So they are served like contacts, but are kept out of the routing table.
    """

    def __init__(self) -> None:
        self._heard_at: LruCache[m.NodeContact, float] = LruCache(CLIENT_NODES_MAX)

    def __contains__(self, node: m.NodeContact) -> bool:
        return self._heard_at.get(node) is not None

    def known(self) -> list[m.NodeContact]:
        return [node for node, _ in self._heard_at.items()]

    def active(self, now: float) -> list[m.NodeContact]:
        """Those that have been heard from lately, the most recent last."""
        return [node for node, heard_at in self._heard_at.items() if now < heard_at + CLIENT_NODE_ACTIVE_S]

    def handle_heard_from(self, node: m.NodeContact, now: float) -> None:
        self._heard_at.put(node, now)

    def discard(self, node: m.NodeContact) -> None:
        self._heard_at.discard(node)


@frozen
class _Subscriber:
    """Another node's subscription to one key."""

    until: float
    is_proven: bool  # its address is known not to be forged


class Responder:
    """The part that answers requests, within rate limits, and pushes new records to subscribers."""

    def __init__(
        self,
        requests: Requests,
        table: RoutingTable,
        record_store: RecordStore,
        verifier: RecordVerifier,
        subscriptions: Subscriptions,
        handover: Handover,
        random: Random,
        outputs: list[Output],
    ) -> None:
        self._requests = requests
        self._table = table
        self._record_store = record_store
        self._verifier = verifier
        self._subscriptions = subscriptions
        self._handover = handover
        self._random = random
        self._outputs = outputs
        self._parcel_keys: set[bytes] = set()
        self._other_networks_parcel_keys: set[bytes] = set()  # of parcels left while we were on another
        self._subscribers: LruCache[bytes, dict[Address, _Subscriber]] = LruCache(SUBSCRIBED_KEYS_MAX)
        # A reply is up to seven times its request, so an address that has never answered us gets few.
        self._unproven_limiter = RateLimiter(per_s=50, burst=200)
        self._proven_limiter = RateLimiter(per_s=2000, burst=4000)
        self._served_as_proven: LruCache[bytes, bool] = LruCache(TRANSACTIONS_REMEMBERED)
        self._echo_limiter = RateLimiter(per_s=0.3, burst=3)
        self._push_limiter = RateLimiter(per_s=50, burst=200)  # for subscribers whose address may be forged

    def handle_request(
        self, message: m.DhtMessage, source: Address, now: Instant, *, is_proven: bool
    ) -> bool:
        """Answer a request, unless it is over its rate limit. Return whether it was within the limit.

        `is_proven` says that the sender has answered a request of ours at this address.
        """
        # A request does not name its receiver, so whoever got one can repeat it from a forged address.
        is_proven = is_proven and not self._served_as_proven.get(message.transaction)
        limiter = self._proven_limiter if is_proven else self._unproven_limiter
        if not limiter.try_acquire(origin(source), now.mono):
            return False
        if is_proven:
            self._served_as_proven.put(message.transaction, True)
        self._answer(message, source, now, is_proven=is_proven)
        return True

    def accept_record(
        self, key: bytes, record: Record, source: Address, now: Instant
    ) -> tuple[Commit, m.Stored]:
        """Hold a record that another node offered, if it is valid and new, and push it to subscribers."""
        if self._handover.is_leaving or not self._verifier.allows_offer(record, source, now):
            return Commit(), m.Stored(False, reason=m.REFUSED_BY_POLICY)
        try:
            verified = self._verifier.verify(key, record, now.wall)
        except Malformed:
            return Commit(), m.Stored(False, reason=m.INVALID_RECORD)
        self._subscriptions.handle_record(verified)
        if self._record_store.has_same_or_newer(verified, now.wall):
            return Commit(), m.Stored(True, already_had=True)
        if self._verifier.is_superseded(verified):
            return Commit(), m.Stored(False, reason=m.INVALID_RECORD)
        commit = self._record_store.put(verified, scope(source[0]), origin(source), now.wall)
        if commit.held is None:
            return commit, m.Stored(False, reason=m.REFUSED_BY_POLICY)
        self._handover.handle_stored(commit.held, now.wall)
        self._push(m.Push(key, record), source, now)
        return commit, m.Stored(True)

    # The mailbox keeps its parcels outside the DHT. It says here under which keys, so that replies can too.

    @property
    def parcel_keys(self) -> Set[bytes]:
        """The keys of the recipients for whom the mailbox has parcels that were left on this network."""
        return self._parcel_keys

    def has_parcels(self, key: bytes) -> bool:
        return key in self._parcel_keys or key in self._other_networks_parcel_keys

    def handle_parcel_keys(self, this_network: Iterable[bytes], other_networks: Iterable[bytes]) -> None:
        """Take the whole list of keys with parcels, by the network on which those were left."""
        self._parcel_keys = set(this_network)
        self._other_networks_parcel_keys = set(other_networks)

    def handle_parcel(self, key: bytes, now: Instant) -> None:
        """Note a new parcel, and tell the key's subscribers."""
        self._parcel_keys.add(key)
        self._subscriptions.handle_mail(key)
        for address, subscriber in (self._subscribers.get(key) or {}).items():
            if self._may_notify(address, subscriber, now):
                self._outputs.append(self._requests.sign(address, m.Ping(self._requests.aid, mail_for=key)))

    def handle_own_parcel(self, key: bytes) -> None:
        """Note a parcel that its recipient has left itself, and so need not be told of."""
        self._parcel_keys.add(key)

    def handle_parcels_gone(self, key: bytes) -> None:
        self._parcel_keys.discard(key)

    def handle_other_networks_parcels_gone(self, key: bytes) -> None:
        self._other_networks_parcel_keys.discard(key)

    def _shows_parcels(self, key: bytes, now: Instant) -> bool:
        if key in self._parcel_keys:
            return True
        if key not in self._other_networks_parcel_keys:
            return False
        # Mail from another network is not mentioned until its recipient has published on this one.
        held = self._record_store.under(key, now.wall).values()
        return any(RecordCategory.of(stored.verified.record.type) is RecordCategory.OWN for stored in held)

    def _answer(self, message: m.DhtMessage, source: Address, now: Instant, *, is_proven: bool) -> None:
        request = message.body
        match request:
            case m.Ping():
                wall = max(int(now.wall), 0) if message.features & m.Features.TIME else 0
                self._reply(message, source, m.Pong(self._requests.aid, source, wall))
                self._subscriptions.handle_mail(request.mail_for)
            case m.FindNode(key):
                contacts = self._contacts(key, message.sender, source, m.free_bytes(m.Nodes((), source)))
                self._reply(message, source, m.Nodes(contacts, source))
            case m.FindValue():
                self._reply(message, source, self._values(request, message, source, now))
                if request.subscribe:
                    self._add_subscriber(request.key, source, now, is_proven=is_proven)
            case m.Store(key, record):
                commit, result = self.accept_record(key, record, source, now)
                if result.stored and RecordCategory.of(record.type) is RecordCategory.OWN:
                    result = evolve(result, hints=self._hints(key, now))
                self._reply_after(commit, message, source, result)
            case m.Push(key, record):
                commit, result = self.accept_record(key, record, source, now)
                if result.stored:
                    pushed = m.Pushed(key, sha256(record.payload), renew=key in self._subscriptions)
                    self._reply_after(commit, message, source, pushed)
            case m.Probe(token, address):
                # Only the sender's own host gets an echo, or we could be made to send to a third party.
                is_own_and_public = address[0] == source[0] and may_follow(address, Scope.PUBLIC)
                if is_own_and_public and self._echo_limiter.try_acquire(origin(source), now.mono):
                    self._outputs.append(self._requests.sign(address, m.Echo(token)))

    def _reply(self, request: m.DhtMessage, source: Address, body: m.Body) -> None:
        self._outputs.append(self._requests.sign(source, body, request.transaction))

    def _reply_after(self, commit: Commit, request: m.DhtMessage, source: Address, body: m.Body) -> None:
        self._outputs.append(evolve(commit, reply=self._requests.sign(source, body, request.transaction)))

    def _contacts(
        self, key: bytes, asker: AID, source: Address, free_bytes: int
    ) -> tuple[m.NodeContact, ...]:
        """Choose the contacts for a reply: those closest to the key, as many as fit."""
        contacts = []
        for contact in self._table.closest(key, 2 * BUCKET_SIZE):
            # A public asker could not use our private contacts, and has no business knowing them.
            if contact.aid != asker and may_follow(contact.address, scope(source[0])):
                free_bytes -= m.contact_bytes(contact)
                if free_bytes < 0:
                    break
                contacts.append(contact)
        return tuple(contacts)

    def _values(self, query: m.FindValue, message: m.DhtMessage, source: Address, now: Instant) -> m.Values:
        """Fill one datagram with matching records: the next page, or for a2ald a fresh sample each time."""
        pages = bool(message.features & m.Features.PAGING)
        remaining = (
            (slot[:_CURSOR_BYTES], stored)
            for slot, stored in self._record_store.in_slot_order(query.key, query.after, now.wall)
            if slot[:_CURSOR_BYTES] > query.after and matches(stored.verified.record, query.type, pages=pages)
        )
        matching = list(islice(remaining, _PAGE_CANDIDATES if pages else None))
        if not pages:
            self._random.shuffle(matching)
        is_first_page = not query.after
        reserved_bytes = _CONTACTS_RESERVED_BYTES if is_first_page else 0
        reply = m.Values((), source, has_parcels=pages and self._shows_parcels(query.key, now))
        for count, (cursor, stored) in enumerate(matching, 1):
            has_more = pages and count < len(matching)
            records = (*reply.records, stored.verified.record)
            longer = evolve(reply, records=records, cursor=cursor if has_more else b"")
            if pages and stored.source_scope is Scope.PUBLIC and scope(source[0]) is not Scope.PUBLIC:
                longer = evolve(longer, from_public=True)
            if reply.records and m.free_bytes(longer) < reserved_bytes:
                break
            reply = longer
        if not is_first_page:
            return reply
        return evolve(reply, contacts=self._contacts(query.key, message.sender, source, m.free_bytes(reply)))

    def _hints(self, key: bytes, now: Instant) -> tuple[m.Hint, ...]:
        """Say what mail waits for an agent that has just stored a record of its own."""
        hints = []
        records = [stored.verified.record for stored in self._record_store.under(key, now.wall).values()]
        if notes := [record for record in records if record.type == RecordType.NOTE]:
            ids = tuple(sha256(note.payload) for note in notes[:HINTED_IDS_MAX])
            hints.append(m.Hint(int(RecordType.NOTE), len(notes), ids))
        if self._shows_parcels(key, now):
            hints.append(m.Hint(int(RecordType.PARCEL), 1))
        return tuple(hints)

    def _add_subscriber(self, key: bytes, address: Address, now: Instant, *, is_proven: bool) -> None:
        subscribers = self._subscribers.get(key) or {}
        subscribers.pop(address, None)  # so that it moves to the end
        subscribers[address] = _Subscriber(now.mono + SUBSCRIPTION_S, is_proven)
        if len(subscribers) > SUBSCRIBERS_MAX:
            del subscribers[next(iter(subscribers))]
        self._subscribers.put(key, subscribers)

    def _may_notify(self, address: Address, subscriber: _Subscriber, now: Instant) -> bool:
        """Whether to send to a subscriber. One that is not told finds out when it next renews."""
        if subscriber.until <= now.mono:
            return False
        return subscriber.is_proven or self._push_limiter.try_acquire(origin(address), now.mono)

    def _push(self, push: m.Push, source: Address, now: Instant) -> None:
        """Push a record to its key's subscribers. That ends each subscription, unless the reply renews it."""
        subscribers = self._subscribers.get(push.key) or {}
        for address in [address for address in subscribers if address != source]:
            subscriber = subscribers.pop(address)
            if m.free_bytes(push) >= 0 and self._may_notify(address, subscriber, now):
                self._requests.ask(address, push, now, self._handle_push_progress, timeout_s=PUSH_TIMEOUT_S)

    def _handle_push_progress(self, request: DhtRequest, now: Instant) -> None:
        push = request.send.body
        assert isinstance(push, m.Push)
        reply = request.reply_body
        if isinstance(reply, m.Pushed) and reply.renew:
            self._add_subscriber(push.key, request.send.address, now, is_proven=True)
