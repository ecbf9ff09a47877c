"""Publishing this node's own records: signing them afresh on time, and storing them at the closest nodes."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import final

from attrs import Factory, define, frozen

from a2al.core.addresses import Address, Scope
from a2al.core.backoff import Backoff
from a2al.core.dht.messages import FindNode, NodeContact, Store, Stored
from a2al.core.dht.outputs import Output, RecordsPublished
from a2al.core.dht.record_store import HELD_MAX_S, LOCAL_ORIGIN, RecordStore
from a2al.core.dht.records import Record, RecordCategory, RecordType, RecordVerifier
from a2al.core.dht.requests import LONG_TIMEOUT_S, DhtRequest, Requests, RequestState
from a2al.core.dht.routing import Lookup, RoutingTable
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant

REPLICAS = 8
_SPARE_HOLDERS = 2  # looked up as well, in case some refuse
TTL_S = 3600
AGENT_ENDPOINT_TTL_S = HELD_MAX_S  # it carries the key that notes to an absent agent are sealed to
RENEWAL_MIN_S = 1500.0
RENEWAL_MAX_S = 1800.0  # the delay is drawn between the two, so that many agents do not renew at once
PUBLISH_RETRY = Backoff(first_s=30.0, max_s=300.0)  # while fewer than `REPLICAS` nodes hold the records
ROUNDS_MAX = 16
CONTACTS_GAINED = 8  # which a routing table gains when its network grows by about a half


@final
@frozen
class RecordSpec:
    """What a record should say. A `Dht` signs a record from it, and signs a new one before that expires.

    Attributes:
        key: The DHT key: the author's `node_id`, or for a listing the `capability_key`.
        type: A `RecordType`, or a number from 3 to 15 for a custom record.
        payload: The record's content.
        until: The Unix time after which it is no longer renewed, or None to renew it for good.
    """

    key: bytes
    type: int
    payload: bytes
    until: int | None = None

    @property
    def slot(self) -> int:
        """A number that is equal for those specs of one author, under one key, that replace each other."""
        if RecordCategory.of(self.type) is RecordCategory.SERVICE:
            return int(RecordType.LISTING)
        return int(self.type)


class StoreRound:
    """One round of storing an author's records at the nodes closest to their key.

    Each node gets the records one by one, in order, because a2ald hides a profile that precedes its
    endpoint. Nodes that take them all are added to `holders`. A round goes on after it has settled, for the
    sake of late answers.
    """

    def __init__(
        self,
        key: bytes,
        records: Sequence[Record],
        holders: dict[NodeContact, None],
        requests: Requests,
        table: RoutingTable,
        on_progress: Callable[[], None],
    ) -> None:
        self._key = key
        self._records = records
        self._holders = holders
        self._requests = requests
        self._table = table
        self._on_progress = on_progress
        self._lookup: Lookup | None = None
        self._last_sent: dict[NodeContact | Address, DhtRequest] = {}
        self._refused: set[NodeContact | Address] = set()
        self._is_stopped = False

    @property
    def is_settled(self) -> bool:
        """Whether only slow nodes are left, and one that is not slow holds the records, or none will."""
        if self._lookup and not self._lookup.is_settled:
            return False
        requests = self._last_sent.values()
        if any(request.state is RequestState.SENT for request in requests):
            return False
        return bool(self._holders) or not any(request.is_pending for request in requests)

    def start(self, backups: Sequence[Address], now: Instant, *, with_lookup: bool) -> None:
        """Store at the backup nodes, and at the closest that a lookup finds or else the routing table has."""
        if with_lookup:
            self._lookup = Lookup(
                self._requests,
                self._table,
                FindNode(self._key),
                REPLICAS + _SPARE_HOLDERS,
                on_progress=lambda _, now: self._advance(now),
            )
            self._lookup.advance(now)
        for address in backups:
            self._store(address, 0, now)
        self._advance(now)

    def stop(self) -> None:
        self._is_stopped = True
        if self._lookup:
            self._lookup.stop()

    def _advance(self, now: Instant) -> None:
        if self._lookup is None:
            self._store_at_closest(self._table.closest(self._key, 2 * REPLICAS), now)
        elif self._lookup.is_settled:
            self._store_at_closest(self._lookup.answered(), now)
        self._on_progress()

    def _store_at_closest(self, known: list[NodeContact], now: Instant) -> None:
        target = int.from_bytes(self._key)
        candidates = [one for one in dict.fromkeys([*self._holders, *known]) if one not in self._refused]
        candidates.sort(key=lambda contact: contact.position ^ target)
        for contact in candidates[:REPLICAS]:
            if contact not in self._holders and contact not in self._last_sent:
                self._store(contact, 0, now)

    def _store(self, peer: NodeContact | Address, index: int, now: Instant) -> None:
        store = Store(self._key, self._records[index])
        on_progress = partial(self._handle_progress, peer, index)
        self._last_sent[peer] = self._requests.ask(peer, store, now, on_progress, timeout_s=LONG_TIMEOUT_S)

    def _handle_progress(
        self, peer: NodeContact | Address, index: int, request: DhtRequest, now: Instant
    ) -> None:
        if self._is_stopped:
            return
        reply = request.reply_body
        if isinstance(reply, Stored) and reply.stored:
            if index + 1 < len(self._records):
                self._store(peer, index + 1, now)
            elif isinstance(peer, NodeContact):  # a backup node does not count as a holder
                self._holders[peer] = None
        elif not request.is_pending:
            self._refused.add(peer)
        self._advance(now)


@define(eq=False)
class _Publication:
    """One author's records under one key."""

    key: bytes
    signer: Signer
    specs: dict[int, RecordSpec] = Factory(dict)  # by slot
    records: list[Record] = Factory(list)
    holders: dict[NodeContact, None] = Factory(dict)  # a set that keeps its order
    was_held: bool = False  # by another node, when its records were last replaced
    round: StoreRound | None = None
    contacts_at_lookup: int = 0  # the size of the routing table when its holders were last looked up
    # Renewal goes by the wall clock, as expiry does: the monotonic one may stand still in sleep.
    signed_at: float = 0.0
    renew_after_s: float = 0.0
    renewals: int = 0  # since its specs or its signer last changed, or the clock stepped

    @property
    def is_listing(self) -> bool:
        """Whether it is a listing or the withdrawal of one."""
        return RecordType.LISTING in self.specs


class Publisher:
    """The part that keeps the records of local AIDs at the nodes closest to their keys, as those change."""

    def __init__(
        self,
        requests: Requests,
        table: RoutingTable,
        record_store: RecordStore,
        verifier: RecordVerifier,
        random: Random,
        outputs: list[Output],
    ) -> None:
        self._requests = requests
        self._table = table
        self._record_store = record_store
        self._verifier = verifier
        self._random = random
        self._outputs = outputs
        self._backups: Sequence[Address] = ()
        self._authors: dict[AID, dict[bytes, _Publication]] = {}
        self._waiting: dict[_Publication, bool] = {}  # each with whether its round needs a lookup
        self._running: set[_Publication] = set()

    def put(self, signer: Signer, specs: Sequence[RecordSpec], now: Instant) -> None:
        """Add specs in place of those in their slots. A new signer signs all the author's records again."""
        publications = self._authors.setdefault(signer.aid, {})
        for spec in specs:
            publication = publications.setdefault(spec.key, _Publication(spec.key, signer))
            publication.specs[spec.slot] = spec
        changed_keys = {spec.key for spec in specs}
        for publication in list(publications.values()):
            if publication.key in changed_keys or publication.signer != signer:
                publication.signer = signer
                publication.renewals = 0
                self._renew(publication, now)

    def remove(self, aid: AID) -> None:
        for publication in self._authors.pop(aid, {}).values():
            self._stop(publication)

    def is_settled(self, aid: AID) -> bool:
        """Whether no round is waiting or running for the author."""
        return not any(one in self._waiting or one in self._running for one in self._of(aid))

    def is_renewing(self, aid: AID) -> bool:
        return not self.is_settled(aid) and any(publication.was_held for publication in self._of(aid))

    def records(self, aid: AID) -> dict[Record, int]:
        """The author's records, each with how many other nodes are known to hold it."""
        return {record: len(one.holders) for one in self._of(aid) for record in one.records}

    def handle_backups(self, backups: Sequence[Address]) -> None:
        if set(backups) - set(self._backups):
            self.store_all_again()
        self._backups = backups

    def store_all_again(self) -> None:
        for publication in self._all():
            self._waiting[publication] = True

    def handle_tick(self, now: Instant) -> None:
        contact_count = len(self._table.live())
        for publication in self._all():
            age_s = now.wall - publication.signed_at
            if age_s < 0 or age_s >= publication.renew_after_s:
                self._renew(publication, now)
            elif publication.is_listing and contact_count >= publication.contacts_at_lookup + CONTACTS_GAINED:
                # Closer nodes have joined that a full bucket hides from us, and holders hand on no listings.
                self._waiting[publication] = True

    def handle_clock_step(self, now: Instant) -> None:
        for publication in self._all():
            publication.renewals = 0
            self._renew(publication, now)

    def handle_new_contact(self, contact: NodeContact) -> None:
        for publication in self._all():
            target = int.from_bytes(publication.key)
            distance = contact.position ^ target
            closer = [holder for holder in publication.holders if holder.position ^ target < distance]
            if len(closer) < REPLICAS:
                self._waiting.setdefault(publication, False)

    def handle_lost_contact(self, contact: NodeContact) -> None:
        for publication in self._all():
            if contact in publication.holders:
                del publication.holders[contact]
                self._waiting[publication] = True

    def advance(self, now: Instant) -> None:
        """Start the rounds that are waiting, up to `ROUNDS_MAX` at once."""
        while len(self._running) < ROUNDS_MAX:
            publication = next((one for one in self._waiting if one not in self._running), None)
            if publication is None:
                return
            with_lookup = self._waiting.pop(publication)
            if publication.records:
                self._start_round(publication, now, with_lookup=with_lookup)

    def _start_round(self, publication: _Publication, now: Instant, *, with_lookup: bool) -> None:
        if with_lookup:
            publication.contacts_at_lookup = len(self._table.live())
            if publication.round:
                publication.round.stop()
        publication.round = StoreRound(
            publication.key,
            publication.records,
            publication.holders,
            self._requests,
            self._table,
            partial(self._handle_progress, publication),
        )
        self._running.add(publication)
        publication.round.start(self._backups if with_lookup else (), now, with_lookup=with_lookup)

    def _of(self, aid: AID) -> list[_Publication]:
        return list(self._authors.get(aid, {}).values())

    def _all(self) -> list[_Publication]:
        return [publication for author in self._authors.values() for publication in author.values()]

    def _stop(self, publication: _Publication) -> None:
        if publication.round:
            publication.round.stop()
        publication.round = None
        self._waiting.pop(publication, None)
        self._running.discard(publication)

    def _renew(self, publication: _Publication, now: Instant) -> None:
        """Sign the records afresh and queue a round for them."""
        self._stop(publication)
        publication.specs = {
            slot: spec
            for slot, spec in sorted(publication.specs.items())  # which puts the endpoint first
            if spec.until is None or spec.until > now.wall
        }
        if not publication.specs:
            del self._authors[publication.signer.aid][publication.key]
            return
        publication.signed_at = now.wall
        # This is the delay if too few nodes take them. `_handle_progress` lengthens it once enough have.
        publication.renew_after_s = PUBLISH_RETRY.delay_s(publication.renewals)
        publication.renewals += 1
        publication.was_held = bool(publication.holders)
        publication.holders = {}
        signed = [self._sign(publication.signer, spec, now.wall) for spec in publication.specs.values()]
        publication.records = [record for record in signed if record]
        self._waiting[publication] = True

    def _sign(self, signer: Signer, spec: RecordSpec, wall: float) -> Record | None:
        """Sign a record, and hold it here too. Give None if it is invalid, as when the proof has expired."""
        # Counting on from our last record keeps the order even if the clock has gone back.
        held = (stored.verified.record for stored in self._record_store.under(spec.key, wall).values())
        last_seq = max((record.seq for record in held if record.signing_key == signer.key.public), default=0)
        seq = max(int(wall * 1e9), last_seq + 1)
        is_agent_endpoint = spec.type == RecordType.ENDPOINT and bool(signer.proof)  # a node has no proof
        ttl_s = AGENT_ENDPOINT_TTL_S if is_agent_endpoint else TTL_S
        record = Record.sign(signer, int(spec.type), spec.payload, seq=seq, timestamp=int(wall), ttl_s=ttl_s)
        try:
            verified = self._verifier.verify(spec.key, record, wall)
        except Malformed:
            return None
        if self._verifier.is_superseded(verified):
            return None
        self._outputs.append(self._record_store.put(verified, Scope.MACHINE, LOCAL_ORIGIN, wall))
        return record

    def _handle_progress(self, publication: _Publication) -> None:
        holder_count = len(publication.holders)
        if holder_count >= REPLICAS and publication.renew_after_s <= PUBLISH_RETRY.max_s:
            publication.renew_after_s = self._random.uniform(RENEWAL_MIN_S, RENEWAL_MAX_S)
        if publication in self._running and publication.round and publication.round.is_settled:
            self._running.remove(publication)
            self._outputs.append(RecordsPublished(publication.key, publication.signer.aid, holder_count))
