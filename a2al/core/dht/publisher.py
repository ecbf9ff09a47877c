"""Keeping our own records published: signed afresh on time, and at the closest nodes as those change."""

from collections.abc import Sequence
from functools import partial
from random import Random

from attrs import Factory, define, frozen

from a2al.core.addresses import Address, Scope
from a2al.core.dht.messages import Contact
from a2al.core.dht.outputs import Output, Published
from a2al.core.dht.record_store import HELD_MAX_S, LOCAL, RecordStore
from a2al.core.dht.records import Category, Record, RecordType, Verifier
from a2al.core.dht.requests import Requests
from a2al.core.dht.routing import RoutingTable
from a2al.core.dht.store_round import REPLICAS, StoreRound
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant

TTL_S = 3600
AGENT_ENDPOINT_TTL_S = HELD_MAX_S  # it carries the key that notes to an absent agent are sealed to
RENEWAL_S = (1500.0, 1800.0)  # spread, so that many agents do not renew at once
RETRY_FIRST_S = 30.0
RETRY_MAX_S = 300.0
ROUNDS_MAX = 16


@frozen
class RecordSpec:
    """What a record says. It is renewed for good, or until a Unix time."""

    key: bytes
    type: int
    payload: bytes
    until: int | None = None

    @property
    def slot(self) -> int:
        """One author's drafts under one key replace each other when this is equal."""
        return int(RecordType.LISTING if Category.of(self.type) is Category.SERVICE else self.type)


@define(eq=False)
class _Publication:
    """One author's records under one key."""

    key: bytes
    signer: Signer
    drafts: dict[int, RecordSpec] = Factory(dict)
    records: list[Record] = Factory(list)
    holders: dict[Contact, None] = Factory(dict)
    was_held: bool = False  # by another node, when its records were last replaced
    round: StoreRound | None = None
    # Renewal goes by the wall clock, as expiry does: the monotonic one may stand still in sleep.
    signed_at: float = 0.0
    renew_after_s: float = 0.0
    retry_after_s: float = RETRY_FIRST_S


class Publisher:
    def __init__(
        self,
        requests: Requests,
        table: RoutingTable,
        holder: RecordStore,
        verifier: Verifier,
        random: Random,
        outputs: list[Output],
    ) -> None:
        self.backups: Sequence[Address] = ()
        self._requests = requests
        self._table = table
        self._holder = holder
        self._verifier = verifier
        self._random = random
        self._outputs = outputs
        self._authors: dict[AID, dict[bytes, _Publication]] = {}
        self._waiting: dict[_Publication, bool] = {}  # true where a lookup is needed
        self._running: set[_Publication] = set()

    def put(self, signer: Signer, drafts: Sequence[RecordSpec], now: Instant) -> None:
        """Add drafts in place of those in their slots. Under a new key, all the author's are signed again."""
        publications = self._authors.setdefault(signer.aid, {})
        for draft in drafts:
            publication = publications.setdefault(draft.key, _Publication(draft.key, signer))
            publication.drafts[draft.slot] = draft
        keys = {draft.key for draft in drafts}
        for publication in [p for p in publications.values() if p.key in keys or p.signer != signer]:
            publication.signer, publication.retry_after_s = signer, RETRY_FIRST_S
            self._renew(publication, now)

    def remove(self, aid: AID) -> None:
        for publication in self._authors.pop(aid, {}).values():
            self._halt(publication)

    def is_settled(self, aid: AID) -> bool:
        return not any(p in self._waiting or p in self._running for p in self._authors.get(aid, {}).values())

    def is_renewing(self, aid: AID) -> bool:
        return not self.is_settled(aid) and any(p.was_held for p in self._authors.get(aid, {}).values())

    def records(self, aid: AID) -> dict[Record, int]:
        """Each with how many other nodes are known to hold it."""
        return {record: len(p.holders) for p in self._authors.get(aid, {}).values() for record in p.records}

    def handle_tick(self, now: Instant) -> None:
        for publication in self._all():
            if not 0 <= now.wall - publication.signed_at < publication.renew_after_s:
                self._renew(publication, now)

    def handle_clock_step(self, now: Instant) -> None:
        for publication in self._all():
            publication.retry_after_s = RETRY_FIRST_S
            self._renew(publication, now)

    def handle_joined(self) -> None:
        for publication in self._all():
            self._waiting[publication] = True

    def handle_new_contact(self, contact: Contact) -> None:
        for publication in self._all():
            target = int.from_bytes(publication.key)
            if (
                sum(holder.place ^ target < contact.place ^ target for holder in publication.holders)
                < REPLICAS
            ):
                self._waiting.setdefault(publication, False)

    def handle_lost_contact(self, contact: Contact) -> None:
        for publication in self._all():
            if contact in publication.holders:
                del publication.holders[contact]
                self._waiting[publication] = True

    def advance(self, now: Instant) -> None:
        """Start the rounds that are waiting, as far as there is room."""
        while len(self._running) < ROUNDS_MAX and (
            publication := next((p for p in self._waiting if p not in self._running), None)
        ):
            look = self._waiting.pop(publication)
            if not publication.records:
                continue
            notify = partial(self._handle_progress, publication)
            if look and publication.round:
                publication.round.stop()
            key, records, holders = publication.key, publication.records, publication.holders
            publication.round = StoreRound(key, records, holders, self._requests, self._table, notify)
            self._running.add(publication)
            publication.round.start(self.backups if look else (), now, look=look)

    def _all(self) -> list[_Publication]:
        return [publication for author in self._authors.values() for publication in author.values()]

    def _halt(self, publication: _Publication) -> None:
        if publication.round:
            publication.round.stop()
        publication.round = None
        self._waiting.pop(publication, None)
        self._running.discard(publication)

    def _renew(self, publication: _Publication, now: Instant) -> None:
        self._halt(publication)
        drafts = sorted(publication.drafts.items())
        publication.drafts = {slot: d for slot, d in drafts if d.until is None or d.until > now.wall}
        if not publication.drafts:
            del self._authors[publication.signer.aid][publication.key]
            return
        publication.signed_at, publication.renew_after_s = now.wall, publication.retry_after_s
        publication.retry_after_s = min(2 * publication.retry_after_s, RETRY_MAX_S)
        publication.was_held, publication.holders = bool(publication.holders), {}
        signed = [self._sign(publication.signer, draft, now.wall) for draft in publication.drafts.values()]
        publication.records = [record for record in signed if record]
        self._waiting[publication] = True

    def _sign(self, signer: Signer, draft: RecordSpec, wall: float) -> Record | None:
        """Sign a draft and hold the record here too. None if the signer's proof no longer counts."""
        # Counting on from our last record keeps the order even if the clock has gone back.
        held = (holding.verified.record for holding in self._holder.under(draft.key, wall).values())
        last_seq = max((record.seq for record in held if record.signing_key == signer.key.public), default=0)
        seq = max(int(wall * 1e9), last_seq + 1)
        ttl_s = AGENT_ENDPOINT_TTL_S if draft.type == RecordType.ENDPOINT and signer.proof else TTL_S
        record = Record.sign(
            signer, int(draft.type), draft.payload, seq=seq, timestamp=int(wall), ttl_s=ttl_s
        )
        try:
            verified = self._verifier.verify(draft.key, record, wall)
        except Malformed:
            return None
        if self._verifier.is_superseded(verified):
            return None
        self._outputs.append(self._holder.put(verified, Scope.MACHINE, LOCAL, wall))
        return record

    def _handle_progress(self, publication: _Publication, now: Instant) -> None:
        if len(publication.holders) >= REPLICAS and publication.renew_after_s <= RETRY_MAX_S:
            publication.renew_after_s = self._random.uniform(*RENEWAL_S)
        if publication in self._running and publication.round and publication.round.settled:
            self._running.remove(publication)
            self._outputs.append(Published(publication.key, publication.signer.aid, len(publication.holders)))
