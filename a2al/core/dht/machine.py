"""One DHT node as a machine: feed it datagrams and the time, and carry out what it drains."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from random import Random
from typing import final

from a2al.core.addresses import Address, origin
from a2al.core.bounded import Ration
from a2al.core.dht import messages as m
from a2al.core.dht.holder import Holder
from a2al.core.dht.membership import Membership
from a2al.core.dht.outputs import Commit, ContactsChanged, Holding, Joined, Output, Posted, Sighting
from a2al.core.dht.payloads import capability_key, decode_listing, encode_location
from a2al.core.dht.publisher import Draft, Publisher
from a2al.core.dht.records import Record, RecordType, Verifier
from a2al.core.dht.replication import Replication
from a2al.core.dht.requests import Progress, Request, Requests
from a2al.core.dht.responder import Responder
from a2al.core.dht.routing import RoutingTable
from a2al.core.dht.search import Search, matches
from a2al.core.dht.watches import Watches
from a2al.core.dht.whereabouts import Whereabouts
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.authority import Authority
from a2al.core.identity.keys import Signer
from a2al.core.identity.proof import Grant
from a2al.core.instant import Instant, earliest

TICK_S = 20.0
TICKS_PER_SWEEP = 30


@final
class Dht:
    """A client and a holder. `holdings` are those that earlier runs committed.

    `mailbox` has the feature bits of a node that also takes letters and keeps parcels.
    After any call, carry out what `drain` returns, and call `handle_timeout` at `deadline`.
    """

    def __init__(
        self,
        node: Signer,
        random: Random,
        now: Instant,
        *,
        authority: Authority | None = None,
        announce: Sequence[Address] = (),
        holdings: Iterable[Holding] = (),
        mailbox: m.Features = m.Features.NONE,
    ) -> None:
        self._outputs: list[Output] = []
        self._verifier = Verifier(authority or Authority())
        self._requests = Requests(node, m.Features.PAGING | mailbox, random, self._outputs)
        self._takes_letters = bool(mailbox)
        self._table = RoutingTable(int.from_bytes(node_id(node.aid)))
        self._holder = Holder(self._verifier, holdings)
        parts = (self._requests, self._table, self._holder, self._verifier, random, self._outputs)
        self.watches = Watches(self._requests, self._table, self._verifier, self._outputs)
        self.responder = Responder(*parts, self.watches)
        self._publisher = Publisher(*parts)
        self._membership = Membership(self._requests, self._table, random, self._outputs)
        self._whereabouts = Whereabouts(announce)
        self._endpoints = self._whereabouts.addresses()
        self._hosted: dict[AID, Signer] = {}
        self._searches: dict[int, Search] = {}
        self._numbers = count(1)
        # A reply is up to seven times its request, so an address that has never answered us gets few.
        self._strangers = Ration(per_s=50, burst=200)
        self._contacts = Ration(per_s=2000, burst=4000)
        self._rotation_checks = Ration(per_s=1 / 60, burst=1)
        self._rotation_checks_in_all = Ration(per_s=2, burst=32)
        self._ticks = count(1)
        self._tick_at = now.mono + TICK_S

    @property
    def deadline(self) -> float | None:
        return earliest(self._tick_at, self._requests.deadline, self._membership.deadline)

    @property
    def endpoints(self) -> list[Address]:
        """The addresses that our endpoint records give."""
        return self._endpoints

    @property
    def contacts(self) -> list[m.Contact]:
        return self._table.live()

    @property
    def records_held(self) -> int:
        return len(self._holder)

    def drain(self, now: Instant) -> list[Output]:
        self._publisher.advance(now)
        outputs = self._outputs[:]
        self._outputs.clear()
        return outputs

    def join(self, now: Instant) -> None:
        """Ask for seeds, now and whenever they are needed again."""
        self._membership.want_seeds(now)

    def greet(self, addresses: Iterable[Address], now: Instant) -> None:
        """Try these addresses once, as those of peers from an earlier run."""
        for address in addresses:
            self._membership.ping(address, now)

    def host(self, signer: Signer, now: Instant, drafts: Sequence[Draft] = ()) -> None:
        """Keep an AID's endpoint record, and these others, published. Call it again to change keys."""
        self._hosted[signer.aid] = signer
        location = encode_location(self._endpoints, letters=self._takes_letters)
        endpoint = Draft(node_id(signer.aid), RecordType.ENDPOINT, location)
        self._publisher.put(signer, [endpoint, *drafts], now)

    def publish(self, aid: AID, draft: Draft, now: Instant) -> None:
        """Keep one more record of a hosted AID published, in place of the one in its slot."""
        self._publisher.put(self._hosted[aid], [draft], now)

    def unhost(self, aid: AID) -> None:
        del self._hosted[aid]
        self._publisher.remove(aid)

    def is_published(self, aid: AID) -> bool:
        """Whether none of the AID's records is still on its way to holders."""
        return self._publisher.is_settled(aid)

    def listings(self, aid: AID) -> list[Record]:
        """The capability records that a hosted AID has published."""
        return self._publisher.listings(aid)

    def search(self, key: bytes, type: int, now: Instant) -> int:
        """Start a search, whose number comes back in `Found` and `SearchEnded`."""
        self._searches = {number: search for number, search in self._searches.items() if not search.ended}
        number, question = next(self._numbers), m.FindValue(key, int(type))
        parts = (self._requests, self._table, self._verifier, self._outputs)
        search = self._searches[number] = Search(number, question, *parts, self.watches.handle_answerers)
        held = [
            Sighting(holding.verified, holding.informant)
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
        replication = Replication(key, notes, holders, self._requests, self._table, handle_progress)
        replication.start((), now, look=True)
        return number

    def check_rotation(self, grant: Grant, now: Instant) -> None:
        """Search now and then for a caller's record, since one under a later proof supersedes its key."""
        due = grant.issued_at and self._rotation_checks.allows(grant.aid, now.mono)
        if due and self._rotation_checks_in_all.spend(None, now.mono):
            self._rotation_checks.spend(grant.aid, now.mono)
            self.search(node_id(grant.aid), RecordType.ENDPOINT, now)

    def stop_search(self, number: int) -> None:
        if search := self._searches.pop(number, None):
            search.stop()

    def handle_seeds(self, seeds: Sequence[Address], backups: Sequence[Address], now: Instant) -> None:
        if set(backups) - set(self._publisher.backups):
            self._publisher.handle_joined()
        self._publisher.backups = backups
        self._membership.handle_seeds(seeds, backups, now)

    def handle_local_addresses(self, addresses: Sequence[Address], now: Instant) -> None:
        self._whereabouts.local = addresses
        self._follow_endpoints(now)

    def handle_listings(self, aid: AID, encoded: Iterable[bytes], source: Address, now: Instant) -> None:
        """Hold the listings that an agent sent over a connection, where they are valid and its own."""
        for data in encoded:
            with suppress(Malformed):
                record = Record.decode(data)
                if (record.aid, record.type) == (aid, RecordType.LISTING):
                    key = capability_key(decode_listing(aid, record.payload).capability)
                    self._outputs.append(self.responder.keep(key, record, source, now)[0])

    def handle_datagram(self, datagram: bytes, source: Address, now: Instant) -> None:
        try:
            message = m.decode_message(datagram)
        except Malformed:
            return
        if not m.is_request(message.body):
            if request := self._requests.handle_reply(message, source, now.mono):
                self._handle_progress(request, now)
            return
        sender = m.Contact(message.sender, source)
        self._requests.handle_sign_of_life(sender)
        ration = self._contacts if self._table.is_live(sender) else self._strangers
        if ration.spend(origin(source), now.mono):
            self.responder.handle_request(message, source, now)
            if self._table.wants(sender):
                self._membership.ping(sender, now)

    def handle_timeout(self, now: Instant) -> None:
        for request in self._requests.handle_timeout(now.mono):
            self._handle_progress(request, now)
        if self._membership.deadline is not None and now.mono >= self._membership.deadline:
            self._membership.want_seeds(now)
        if now.mono >= self._tick_at:
            self._tick_at = now.mono + TICK_S
            self._whereabouts.handle_tick(now.mono)
            self._follow_endpoints(now)
            self._membership.handle_tick(now)
            self._publisher.handle_tick(now)
            self.watches.handle_tick(now)
            if next(self._ticks) % TICKS_PER_SWEEP == 0 and (gone := self._holder.sweep(now.wall)):
                self._outputs.append(Commit(dropped=gone))

    def _handle_progress(self, request: Request, now: Instant) -> None:
        """Learn what any request teaches about its peer and about us, and then tell whoever asked."""
        if request.progress is Progress.FAILED and (lost := request.expected):
            self._publisher.handle_lost_contact(lost)
            self._whereabouts.handle_lost_contact(lost)
            if self._table.handle_failure(lost, now.mono):
                self._outputs.append(ContactsChanged())
                self._membership.handle_lost_contact(lost, now)
        if request.replier and self._table.handle_answer(request.replier, now.mono):
            self._outputs.append(ContactsChanged())
            self._publisher.handle_new_contact(request.replier)
            if len(self._table.live()) == 1:
                self._membership.handle_joined(now)
                self._publisher.handle_joined()
                self._outputs.append(Joined())
        if request.reply and isinstance(request.reply.body, m.Stored) and request.reply.body.hints:
            assert isinstance(request.send.body, m.Store)
            self.watches.handle_mail(request.send.body.key)
        if request.reply and request.replier and isinstance(request.reply.body, m.Pong | m.Nodes | m.Values):
            for voter in self._whereabouts.handle_report(
                request.replier, request.reply.body.seen_as, now.mono
            ):
                self._membership.ping(voter, now)
            self._follow_endpoints(now)
        if request.notify:
            request.notify(request, now)

    def _follow_endpoints(self, now: Instant) -> None:
        if set(endpoints := self._whereabouts.addresses()) != set(self._endpoints):
            self._endpoints = endpoints
            for signer in self._hosted.values():
                self.host(signer, now)
