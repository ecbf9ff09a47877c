"""One DHT node as a machine: feed it datagrams and the time, and carry out what it drains."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from random import Random
from typing import final

from attrs import Factory, field, frozen

from a2al.core.addresses import Address, Scope, origin, scope
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.dht import messages as m
from a2al.core.dht.address_discovery import AddressDiscovery
from a2al.core.dht.address_votes import VOTERS
from a2al.core.dht.bootstrap import Bootstrap
from a2al.core.dht.clock_check import REPORTS_WANTED, ClockCheck
from a2al.core.dht.former_peers import FormerNetworks, FormerPeers
from a2al.core.dht.handover import Handover
from a2al.core.dht.outputs import (
    MAILBOX_COPIES,
    AddressChanged,
    ClockJudged,
    Commit,
    ContactsChanged,
    FoundRecord,
    Joined,
    Leaving,
    Output,
    Posted,
    StoredRecord,
)
from a2al.core.dht.payloads import capability_key, decode_listing, fit_location
from a2al.core.dht.publisher import Publisher, RecordSpec
from a2al.core.dht.record_store import RecordStore
from a2al.core.dht.records import Record, RecordType, Verifier
from a2al.core.dht.replica_peers import ReplicaPeers
from a2al.core.dht.requests import Progress, Request, Requests
from a2al.core.dht.responder import Responder
from a2al.core.dht.routing import RoutingTable
from a2al.core.dht.search import Search, matches
from a2al.core.dht.store_round import StoreRound
from a2al.core.dht.subscriptions import Subscriptions
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import Delegation
from a2al.core.identity.keys import Signer
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.machine import Instant, earliest
from a2al.core.nat.kinds import WIRE_TYPES, NatKind

TICK_S = 20.0
TICKS_PER_SWEEP = 30
GUESTS_MAX = 4096
GUEST_PRESENT_S = 60.0
GUESTS_ASKED = 2  # at each tick
TRANSACTIONS_REMEMBERED = 4096
LASTING_S = 3600.0


@frozen
class _Place:
    """What our endpoint records say."""

    endpoints: list[Address] = field(eq=frozenset)
    kind: NatKind = field(default=NatKind.UNKNOWN, eq=WIRE_TYPES.get)
    hubs: list[str] = Factory(list)


@final
class Dht:
    """A client and a holder. `holdings` are those that earlier runs committed on this network, and
    `former` has the nodes that they met on others.

    `mailbox` has the feature bits of a node that also takes letters and keeps parcels. A node that says
    that it is sheltered behind a NAT is served as a guest, and is never asked or named to others.
    After any call, carry out what `drain` returns, and call `handle_timeout` at `deadline`.
    """

    def __init__(
        self,
        node: Signer,
        random: Random,
        now: Instant,
        *,
        authority: DelegationVerifier | None = None,
        announce: Sequence[Address] = (),
        holdings: Iterable[StoredRecord] = (),
        former: FormerNetworks | None = None,
        mailbox: m.Features = m.Features.NONE,
    ) -> None:
        self._outputs: list[Output] = []
        self._verifier = Verifier(authority or DelegationVerifier())
        self._requests = Requests(node, m.Features.PAGING | m.Features.TIME | mailbox, random, self._outputs)
        self._random = random
        self._takes_letters = bool(mailbox)
        self._table = RoutingTable(int.from_bytes(node_id(node.aid)))
        self.clock = ClockCheck(now)
        self._holder = RecordStore(self._verifier, self.clock, holdings)
        parts = (self._requests, self._table, self._holder, self._verifier, random, self._outputs)
        self.watches = Subscriptions(self._requests, self._table, self._verifier, self._outputs)
        self.handover = Handover(self._requests, self._table, self._holder)
        self.responder = Responder(*parts, self.watches, self.handover)
        self.replies = 0  # so far, to any request but a ping
        self._publisher = Publisher(*parts)
        self._membership = Bootstrap(self._requests, self._table, random, self._outputs)
        self._former_peers = FormerPeers(former or FormerNetworks(), self._requests, self._table, random, now)
        self.fellows = ReplicaPeers(self._requests, self._table, self._membership, self.handover)
        self.whereabouts = AddressDiscovery(announce)
        self._place = _Place(self.whereabouts.addresses())
        self._guests: LruCache[m.Contact, float] = LruCache(GUESTS_MAX)  # each with when it last spoke
        self._is_finding_itself = False
        self._hosted: dict[AID, Signer] = {}
        self._searches: dict[int, Search] = {}
        self._numbers = count(1)
        # A reply is up to seven times its request, so an address that has never answered us gets few.
        self._strangers = RateLimiter(per_s=50, burst=200)
        self._contacts = RateLimiter(per_s=2000, burst=4000)
        self._served: LruCache[bytes, bool] = LruCache(TRANSACTIONS_REMEMBERED)  # at a contact's ration
        self._rotation_checks = RateLimiter(per_s=1 / 60, burst=1)
        self._rotation_checks_in_all = RateLimiter(per_s=2, burst=32)
        self._ticks = count(1)
        self._tick_at = now.mono + TICK_S
        self._lasting_at = now.mono + LASTING_S

    @property
    def deadline(self) -> float | None:
        """When to call `handle_timeout`, on the monotonic clock."""
        return earliest(
            self._tick_at, self._requests.deadline, self._membership.deadline, self.clock.deadline
        )

    @property
    def endpoints(self) -> list[Address]:
        """The addresses that our endpoint records give."""
        return self._place.endpoints

    @property
    def contacts(self) -> list[m.Contact]:
        return self._table.live()

    @property
    def records_held(self) -> int:
        return len(self._holder)

    @property
    def reaches_internet(self) -> bool:
        """Whether a peer may send us to a public hub: if a seed is public or, with no seeds, a peer is."""
        peers = [*self.contacts, *(guest for guest, _ in self._guests.items())]
        addresses = self._membership.seeds or [peer.address for peer in peers]
        return any(scope(host) is Scope.PUBLIC for host, _ in addresses)

    @property
    def has_reached_seed(self) -> bool:
        """Whether a seed has answered since the last one was lost."""
        return self._membership.has_reached_seed

    def leave(self, now: Instant) -> None:
        """Take nothing more, ask who is still there, and then hand the records on to them.

        That is done once `fellows` has called the roll and `handover` is settled.
        """
        self._requests.features &= ~m.Features.MAILBOX
        self.handover.leave()
        self.fellows.call_roll(now)

    def count_peers(self, now: float) -> int:
        """Contacts, and the guests that have been here lately."""
        return len(self.contacts) + len(self._guests_present(now))

    def drain(self, now: Instant) -> list[Output]:
        """What is to be done, and what has happened, since the last call."""
        self._follow_clock(now)
        self._publisher.advance(now)
        if not self.fellows.is_calling_roll:
            self.handover.advance(now)
        outputs = self._outputs[:]
        self._outputs.clear()
        return outputs

    def join(self, now: Instant) -> None:
        """Ask for seeds, now and whenever they are needed again."""
        self._membership.want_seeds(now)

    def greet(self, peers: Iterable[m.Contact | Address], now: Instant) -> None:
        """Try these once: the addresses of peers from an earlier run, or contacts that may have left."""
        for peer in peers:
            self._membership.ping(peer, now)

    def host(self, signer: Signer, now: Instant, drafts: Sequence[RecordSpec] = ()) -> None:
        """Keep an AID's endpoint record, and these others, published. Call it again to change keys."""
        self._hosted[signer.aid] = signer
        place = self._place
        # a2ald would call a node's hubs for the DHT's sake, which we do not answer.
        hubs = [] if signer.aid == self._requests.aid else place.hubs
        location = fit_location(place.endpoints, WIRE_TYPES[place.kind], hubs, letters=self._takes_letters)
        endpoint = RecordSpec(node_id(signer.aid), RecordType.ENDPOINT, location)
        self._publisher.put(signer, [endpoint, *drafts], now)

    def publish(self, aid: AID, draft: RecordSpec, now: Instant) -> None:
        """Keep one more record of a hosted AID published, in place of the one in its slot."""
        self._publisher.put(self._hosted[aid], [draft], now)

    def unhost(self, aid: AID) -> None:
        del self._hosted[aid]
        self._publisher.remove(aid)

    def hosts(self, aid: AID) -> bool:
        return aid in self._hosted

    def is_published(self, aid: AID) -> bool:
        """Whether none of the AID's records is still on its way to holders."""
        return self._publisher.is_settled(aid)

    def is_renewing(self, aid: AID) -> bool:
        """Whether records of the AID that other nodes held are being replaced by newer ones."""
        return self._publisher.is_renewing(aid)

    def listings(self, aid: AID) -> list[Record]:
        """The capability records that a hosted AID has published."""
        return [record for record in self.published(aid) if record.type == RecordType.LISTING]

    def published(self, aid: AID) -> dict[Record, int]:
        """A hosted AID's records, each with how many other nodes hold it."""
        return self._publisher.records(aid)

    def search(self, key: bytes, type: int, now: Instant) -> int:
        """Start a search, whose number comes back in `Found` and `SearchEnded`."""
        self._searches = {number: search for number, search in self._searches.items() if not search.ended}
        number, question = next(self._numbers), m.FindValue(key, int(type))
        parts = (self._requests, self._table, self._verifier, self._outputs)
        search = self._searches[number] = Search(number, question, *parts, self.watches.handle_answerers)
        held = [
            FoundRecord(holding.verified, holding.informant)
            for holding in self._holder.under(key, now.wall).values()
            if matches(holding.verified.record, type, pages=True)
        ]
        seeds = () if type == RecordType.NOTE else self._membership.seeds
        search.start(held, [*seeds, *self._membership.backups], now)
        return number

    def post(self, key: bytes, notes: Sequence[Record], now: Instant) -> int:
        """Store notes at the closest nodes, once. The number comes back in `Posted`."""

        def handle_progress(_: Instant) -> None:
            if replication.settled:
                replication.stop()
                self._outputs.append(Posted(number, len(holders)))

        number, holders = next(self._numbers), dict[m.Contact, None]()
        replication = StoreRound(key, notes, holders, self._requests, self._table, handle_progress)
        replication.start((), now, look=True)
        return number

    def check_rotation(self, grant: Delegation, now: Instant) -> None:
        """Search now and then for a caller's record, since one under a later proof supersedes its key."""
        due = grant.issued_at and self._rotation_checks.allows(grant.aid, now.mono)
        if due and self._rotation_checks_in_all.spend(None, now.mono):
            self._rotation_checks.spend(grant.aid, now.mono)
            self.search(node_id(grant.aid), RecordType.ENDPOINT, now)

    def stop_search(self, number: int) -> None:
        if search := self._searches.pop(number, None):
            search.stop()

    def handle_seeds(self, seeds: Sequence[Address], backups: Sequence[Address], now: Instant) -> None:
        """Answer `SeedsWanted`. `backups` are nodes that also hold copies of our records."""
        if set(backups) - set(self._publisher.backups):
            self._publisher.handle_joined()
        self._publisher.backups = backups
        self._membership.handle_seeds(seeds, backups, now)

    def handle_local_addresses(self, addresses: Sequence[Address], now: Instant) -> None:
        """Say where this node is listening."""
        self.whereabouts.local = addresses
        self.follow_whereabouts(now)

    def handle_network_change(self, now: Instant) -> None:
        """We may be elsewhere, or have slept. Find out, and renew whatever is overdue."""
        self._membership.handle_network_change(self.whereabouts.handle_network_change(now.mono), now)
        self._tick_at, self._is_finding_itself = now.mono, True

    def check_address(self, now: Instant) -> None:
        """Ask whether our NAT still shows us as it did."""
        for voter in self.whereabouts.voters():
            self._membership.ping(voter, now)

    def follow_whereabouts(self, now: Instant) -> None:
        """Call it after changing `whereabouts`, to publish what has changed."""
        here = self.whereabouts
        self._requests.features &= ~m.Features.SHELTERED
        self._requests.features |= m.Features.SHELTERED if here.is_sheltered else m.Features.NONE
        if (place := _Place(here.addresses(), here.kind, [hub.url for hub in here.hubs])) != self._place:
            self._place = place
            self._outputs.append(AddressChanged())
            for signer in self._hosted.values():
                self.host(signer, now)

    def handle_listings(self, aid: AID, encoded: Iterable[bytes], source: Address, now: Instant) -> None:
        """Hold the listings that an agent sent over a connection, where they are valid and its own."""
        for data in encoded:
            with suppress(Malformed):
                record = Record.decode(data)
                if (record.aid, record.type) == (aid, RecordType.LISTING):
                    key = capability_key(decode_listing(aid, record.payload).capability)
                    self._outputs.append(self.responder.keep(key, record, source, now)[0])

    def handle_datagram(self, datagram: bytes, source: Address, now: Instant) -> None:
        """Take one that is not QUIC's. Any that is malformed or forged is dropped."""
        self._follow_clock(now)
        try:
            message = m.decode_message(datagram)
        except Malformed:
            return
        if not m.is_request(message.body):
            if request := self._requests.handle_reply(message, source, now.mono):
                self._handle_progress(request, now)
            return
        sender = m.Contact(message.sender, source)
        if not self._former_peers.admits(sender, message.features, now, has_seeds=self._membership.has_seeds):
            return
        self._requests.handle_sign_of_life(sender)
        is_guest = self._is_guest(sender, message.features)
        is_proven = self._guests.get(sender) is not None if is_guest else self._table.is_live(sender)
        if is_proven and is_guest:
            self._guests.put(sender, now.mono)
        # A request does not name its receiver, so whoever got one can repeat it from a forged address.
        is_trusted = is_proven and not self._served.get(message.transaction)
        ration = self._contacts if is_trusted else self._strangers
        if ration.spend(origin(source), now.mono):
            if is_trusted:
                self._served.put(message.transaction, True)
            self.responder.handle_request(message, source, now, is_proven=is_trusted)
            if not is_proven and (is_guest or self._table.wants(sender)):
                self._membership.ping(sender, now)

    def handle_timeout(self, now: Instant) -> None:
        """Do whatever is due."""
        self._follow_clock(now)
        for request in self._requests.handle_timeout(now.mono):
            self._handle_progress(request, now)
        if self._membership.deadline is not None and now.mono >= self._membership.deadline:
            self._membership.want_seeds(now)
        if now.mono >= self._tick_at:
            self._tick_at = now.mono + TICK_S
            self.whereabouts.handle_tick(now.mono)
            self.follow_whereabouts(now)
            self._membership.handle_tick(now)
            self.fellows.handle_tick(now)
            self.handover.handle_tick()
            if now.mono >= self._lasting_at and self._takes_letters:
                self._requests.features |= m.Features.LASTING
            if len(self.contacts) < VOTERS:  # a seed may have nobody else to tell it where it is
                guests = self._guests_present(now.mono)
                for guest in self._random.sample(guests, min(len(guests), GUESTS_ASKED)):
                    self._membership.ping(guest, now)
            self._publisher.handle_tick(now)
            self.watches.handle_tick(now)
            if next(self._ticks) % TICKS_PER_SWEEP == 0 and (gone := self._holder.sweep(now.wall)):
                self._outputs.append(Commit(dropped=gone))

    def _handle_progress(self, request: Request, now: Instant) -> None:
        """Learn what any request teaches about its peer and about us, and then tell whoever asked."""
        lost = request.expected if request.progress is Progress.FAILED else None
        # A busy peer drops some requests. Giving it up would publish everything again, and make it busier.
        if lost and (request.replier or not self._table.has_answered_since(lost, request.sent_at)):
            self._publisher.handle_lost_contact(lost)
            self.whereabouts.handle_lost_contact(lost, now.mono)
            if self._table.handle_failure(lost, now.mono):
                self._outputs.append(ContactsChanged())
                self._membership.handle_lost_contact(lost, now)
        if request.replier:
            self._seat(request.replier, request.features, now)
        if request.reply and isinstance(request.reply.body, m.Stored) and request.reply.body.hints:
            assert isinstance(request.send.body, m.Store)
            self.watches.handle_mail(request.send.body.key)
        if request.reply and request.replier and isinstance(request.reply.body, m.Pong | m.Nodes | m.Values):
            self._count_vote(request.replier, request.reply.body.seen_as, now)
        self._check_clock(request, now)
        if request.reply and not isinstance(request.reply.body, m.Pong):
            self.replies += 1
        if request.notify:
            request.notify(request, now)
        if self.handover.is_leaving:
            self._outputs.append(Leaving())

    def _follow_clock(self, now: Instant) -> None:
        """After a step, ask the time again, and try again whatever the old time made peers refuse."""
        verdict = self.clock.verdict
        if stepped := self.clock.handle_time(now):
            self._outputs.append(stepped)
            for peer in [*self._table.freshest(REPORTS_WANTED), *self._guests_present(now.mono)[-1:]]:
                self._membership.ping(peer, now)
            self._publisher.handle_clock_step(now)
            self._is_finding_itself = True
        elif self.clock.verdict is not verdict:
            self._outputs.append(ClockJudged())

    def _check_clock(self, request: Request, now: Instant) -> None:
        """Count what a reply says about our clock."""
        if not request.reply or request.sent_at < self.clock.steady_since.mono:
            return
        verdict, question, answer = self.clock.verdict, request.send.body, request.reply.body
        source = origin(request.send.address)
        if isinstance(answer, m.Pong) and answer.wall:
            self.clock.handle_peer_time(source, answer.wall, now)
        elif request.features & m.Features.TIME:
            if request.replier and not isinstance(answer, m.Pong) and self.clock.wants_report_from(source):
                self._membership.ping(request.replier, now)
        elif isinstance(question, m.Store) and question.record.aid == self._requests.aid:
            assert isinstance(answer, m.Stored)
            if answer.stored or answer.reason == m.INVALID_RECORD:
                self.clock.handle_record_judged(source, now, accepted=answer.stored)
        if self.clock.verdict is not verdict:
            self._outputs.append(ClockJudged())

    def _guests_present(self, now: float) -> list[m.Contact]:
        return [guest for guest, heard_at in self._guests.items() if now < heard_at + GUEST_PRESENT_S]

    def _is_guest(self, node: m.Contact, features: int) -> bool:
        """A neighbour is inside the shelter with us, and a seed may be wrong about its own."""
        is_far = scope(node.address[0]) is Scope.PUBLIC and node.address not in self._membership.seeds
        return bool(features & m.Features.SHELTERED) and is_far

    def _seat(self, node: m.Contact, features: int, now: Instant) -> None:
        """A node has answered, which proves its address."""
        self._former_peers.handle_answer(node, now)
        if self._is_guest(node, features):
            self._guests.put(node, now.mono)
            if self._table.discard(node):
                self._publisher.handle_lost_contact(node)
                self._outputs.append(ContactsChanged())
        elif self._table.handle_answer(node, now.mono, features):
            self._guests.discard(node)
            self._outputs.append(ContactsChanged())
            self._publisher.handle_new_contact(node)
            if len(self._table.live()) < MAILBOX_COPIES:  # with so few copies, a tick is too long to wait
                self.handover.handle_tick()
            if len(self._table.live()) == 1:
                self._membership.handle_joined(now)
                self._publisher.handle_joined()
                self._outputs.append(Joined())

    def _count_vote(self, voter: m.Contact, seen_as: Address, now: Instant) -> None:
        here = self.whereabouts
        moves, is_back = here.moves, self._is_finding_itself
        for other in here.handle_report(voter, seen_as, now.mono):
            self._membership.ping(other, now)
        self.follow_whereabouts(now)
        if here.moves != moves or is_back:
            self._is_finding_itself = False
            self._outputs += [AddressChanged(), Joined()]
