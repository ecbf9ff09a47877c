"""Answering other nodes' requests."""

from random import Random

from attrs import evolve, frozen

from a2al.core import cbor
from a2al.core.addresses import Address, Scope, may_follow, origin, scope
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.dht import messages as m
from a2al.core.dht.handover import Handover
from a2al.core.dht.outputs import Commit, Output
from a2al.core.dht.record_store import RecordStore
from a2al.core.dht.records import Category, Record, RecordType, Verifier
from a2al.core.dht.requests import PATIENCE_MIN_S, Request, Requests
from a2al.core.dht.routing import BUCKET_SIZE, RoutingTable
from a2al.core.dht.search import matches
from a2al.core.dht.subscriptions import Subscriptions
from a2al.core.errors import Malformed
from a2al.core.identity.hashes import sha256
from a2al.core.machine import Instant

SUBSCRIPTION_S = 60.0
SUBSCRIBED_KEYS_MAX = 1024
SUBSCRIBERS_MAX = 8  # for one key
HINTED_IDS_MAX = 8
_CURSOR_BYTES = 6
_CONTACTS_RESERVED_BYTES = 220  # so that a first page of records still moves a lookup on


@frozen
class _Subscription:
    until: float
    is_proven: bool


class Responder:
    def __init__(
        self,
        requests: Requests,
        table: RoutingTable,
        holder: RecordStore,
        verifier: Verifier,
        random: Random,
        outputs: list[Output],
        watches: Subscriptions,
        handover: Handover,
    ) -> None:
        self.parcel_keys: set[bytes] = set()  # of the recipients that this node's mailbox has parcels for
        self.other_networks_parcel_keys: set[bytes] = set()  # likewise, left while it was on another network
        self._watches = watches
        self._handover = handover
        self._requests = requests
        self._table = table
        self._holder = holder
        self._verifier = verifier
        self._random = random
        self._outputs = outputs
        self._subscribers: LruCache[bytes, dict[Address, _Subscription]] = LruCache(SUBSCRIBED_KEYS_MAX)
        self._echoes = RateLimiter(per_s=0.3, burst=3)
        self._news = RateLimiter(per_s=50, burst=200)  # for subscribers whose address may be forged

    def handle_request(self, message: m.Message, source: Address, now: Instant, *, is_proven: bool) -> None:
        match request := message.body:
            case m.Ping():
                wall = max(int(now.wall), 0) if message.features & m.Features.TIME else 0
                self._reply(message, source, m.Pong(self._requests.aid, source, wall))
                self._watches.handle_mail(request.mail_for)
            case m.FindNode(key):
                contacts = self._contacts(key, message, source, _room(m.Nodes((), source)))
                self._reply(message, source, m.Nodes(contacts, source))
            case m.FindValue():
                self._reply(message, source, self._values(request, message, source, now))
                if request.subscribe:
                    self._subscribe(request.key, source, now, is_proven=is_proven)
            case m.Store(key, record):
                commit, result = self.keep(key, record, source, now)
                if result.stored and record.category is Category.OWN:
                    result = evolve(result, hints=self._hints(key, now))
                self._reply_after(commit, message, source, result)
            case m.Push(key, record):
                commit, result = self.keep(key, record, source, now)
                if result.stored:
                    pushed = m.Pushed(key, sha256(record.payload), renew=key in self._watches)
                    self._reply_after(commit, message, source, pushed)
            case m.Probe(token, address):
                own_and_public = address[0] == source[0] and may_follow(address, Scope.PUBLIC)
                if own_and_public and self._echoes.spend(origin(source), now.mono):
                    self._outputs.append(self._requests.sign(address, m.Echo(token)))

    def keep(self, key: bytes, record: Record, source: Address, now: Instant) -> tuple[Commit, m.Stored]:
        """Hold a record that another node offered, if it is valid and new, and tell its subscribers."""
        if self._handover.is_leaving:
            return Commit(), m.Stored(False, reason=m.REFUSED_BY_POLICY)
        if not self._verifier.offered.allows(origin(source), record.aid, record.proof, now.mono):
            return Commit(), m.Stored(False, reason=m.REFUSED_BY_POLICY)
        try:
            verified = self._verifier.verify(key, record, now.wall)
        except Malformed:
            return Commit(), m.Stored(False, reason=m.INVALID_RECORD)
        self._watches.handle_record(verified)
        if self._holder.has_as_new(verified, now.wall):
            return Commit(), m.Stored(True, already_had=True)
        if self._verifier.is_superseded(verified):
            return Commit(), m.Stored(False, reason=m.INVALID_RECORD)
        commit = self._holder.put(verified, scope(source[0]), origin(source), now.wall)
        if commit.held is None:
            return commit, m.Stored(False, reason=m.REFUSED_BY_POLICY)
        self._handover.handle_stored(commit.held, now.wall)
        subscribers = self._subscribers.get(key) or {}
        for address in [address for address in subscribers if address != source]:
            subscription, push = subscribers.pop(address), m.Push(key, record)
            if _room(push) >= 0 and self._may_tell(address, subscription, now):
                self._requests.ask(address, push, now, self._handle_pushed, timeout_s=2 * PATIENCE_MIN_S)
        return commit, m.Stored(True)

    def handle_parcel(self, key: bytes, now: Instant) -> None:
        self.parcel_keys.add(key)
        self._watches.handle_mail(key)
        for address, subscription in (self._subscribers.get(key) or {}).items():
            if self._may_tell(address, subscription, now):
                self._outputs.append(self._requests.sign(address, m.Ping(self._requests.aid, key)))

    def has_parcels(self, key: bytes) -> bool:
        return key in self.parcel_keys or key in self.other_networks_parcel_keys

    def _shows_parcels(self, key: bytes, now: Instant) -> bool:
        """Mail from another network is not spoken of until its recipient has published on this one."""
        if key in self.parcel_keys:
            return True
        return key in self.other_networks_parcel_keys and any(
            held.verified.record.category is Category.OWN
            for held in self._holder.under(key, now.wall).values()
        )

    def _may_tell(self, address: Address, subscription: _Subscription, now: Instant) -> bool:
        """One who is not told finds out when it next renews."""
        if subscription.until <= now.mono:
            return False
        return subscription.is_proven or self._news.spend(origin(address), now.mono)

    def _reply(self, request: m.Message, source: Address, body: m.Body) -> None:
        self._outputs.append(self._requests.sign(source, body, request.transaction))

    def _reply_after(self, commit: Commit, request: m.Message, source: Address, body: m.Body) -> None:
        self._outputs.append(evolve(commit, reply=self._requests.sign(source, body, request.transaction)))

    def _contacts(self, key: bytes, request: m.Message, source: Address, room: int) -> tuple[m.Contact, ...]:
        contacts = []
        for contact in self._table.closest(key, 2 * BUCKET_SIZE):
            # A public asker could not use our private contacts, and has no business knowing them.
            if contact.aid != request.sender and may_follow(contact.address, scope(source[0])):
                if (room := room - len(cbor.encode_in_order(contact.fields()))) < 0:
                    break
                contacts.append(contact)
        return tuple(contacts)

    def _values(self, question: m.FindValue, request: m.Message, source: Address, now: Instant) -> m.Values:
        """One datagram of the matching records: the next page, or for a2ald a fresh sample each time."""
        pages = bool(request.features & m.Features.PAGING)
        waiting = [
            (slot[:_CURSOR_BYTES], held.verified.record, held.informant)
            for slot, held in sorted(self._holder.under(question.key, now.wall).items())
            if slot[:_CURSOR_BYTES] > question.after
            and matches(held.verified.record, question.type, pages=pages)
        ]
        if not pages:
            self._random.shuffle(waiting)
        reserved = 0 if question.after else _CONTACTS_RESERVED_BYTES
        reply = m.Values((), source, has_parcels=pages and self._shows_parcels(question.key, now))
        for count, (cursor, record, informant) in enumerate(waiting, 1):
            more = pages and count < len(waiting)
            longer = evolve(reply, records=(*reply.records, record), cursor=cursor if more else b"")
            if pages and informant is Scope.PUBLIC and scope(source[0]) is not Scope.PUBLIC:
                longer = evolve(longer, from_public=True)
            if reply.records and _room(longer) < reserved:
                break
            reply = longer
        if question.after:
            return reply
        return evolve(reply, contacts=self._contacts(question.key, request, source, _room(reply)))

    def _hints(self, key: bytes, now: Instant) -> tuple[m.Hint, ...]:
        records = [held.verified.record for held in self._holder.under(key, now.wall).values()]
        notes = [record for record in records if record.type == RecordType.NOTE]
        ids = tuple(sha256(note.payload) for note in notes[:HINTED_IDS_MAX])
        parcels = (m.Hint(int(RecordType.PARCEL), 1),) * self._shows_parcels(key, now)
        return (m.Hint(int(RecordType.NOTE), len(notes), ids),) * bool(notes) + parcels

    def _subscribe(self, key: bytes, address: Address, now: Instant, *, is_proven: bool) -> None:
        others = [item for item in (self._subscribers.get(key) or {}).items() if item[0] != address]
        newest = address, _Subscription(now.mono + SUBSCRIPTION_S, is_proven)
        self._subscribers.put(key, dict([*others, newest][-SUBSCRIBERS_MAX:]))

    def _handle_pushed(self, request: Request, now: Instant) -> None:
        push = request.send.body
        assert isinstance(push, m.Push)
        if request.reply and isinstance(request.reply.body, m.Pushed) and request.reply.body.renew:
            self._subscribe(push.key, request.send.address, now, is_proven=True)


def _room(body: m.Body) -> int:
    return m.BODY_BYTES_MAX - len(cbor.encode(body.fields()))
