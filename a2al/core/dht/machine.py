"""The state machine of one DHT node, which owns the other modules' parts and passes events between them."""

from collections.abc import Iterable, Sequence
from itertools import count
from random import Random

from attrs import Factory, field, frozen

from a2al.core import arguments
from a2al.core.addresses import Address, Scope, check_ip_address, scope
from a2al.core.dht import messages as m
from a2al.core.dht.address_discovery import VOTERS_MAX, AddressDiscovery
from a2al.core.dht.clock_check import REPORTS_WANTED, ClockCheck
from a2al.core.dht.handover import Handover, ReplicaPeers
from a2al.core.dht.messages import Features, NodeContact
from a2al.core.dht.outputs import (
    MAILBOX_COPIES,
    AddressChanged,
    ClockVerdictChanged,
    Commit,
    ContactsChanged,
    FoundRecord,
    Joined,
    LeaveProgressed,
    NotesPosted,
    Output,
    StoredRecord,
)
from a2al.core.dht.payloads import fit_location
from a2al.core.dht.publisher import Publisher, RecordSpec, StoreRound
from a2al.core.dht.record_store import RecordStore
from a2al.core.dht.records import Record, RecordType, RecordVerifier
from a2al.core.dht.requests import DhtRequest, Requests, RequestState
from a2al.core.dht.responder import ClientNodes, FormerNetworks, FormerPeerFilter, Responder
from a2al.core.dht.routing import Bootstrap, RoutingTable
from a2al.core.dht.search import Search, Subscriptions, matches
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.nat.kinds import WIRE_TYPES, NatKind

TICK_S = 20.0  # the period of all routine work
TICKS_PER_SWEEP = 30
CLIENT_PINGS_PER_TICK = 2
LONG_RUNNING_S = 3600.0


@frozen
class _OwnLocation:
    """What our endpoint records say. Two are equal unless the difference is worth publishing."""

    endpoints: list[Address] = field(eq=frozenset)
    kind: NatKind = field(default=NatKind.UNKNOWN, eq=WIRE_TYPES.get)
    hubs: list[str] = Factory(list)


class Dht(Machine[Output]):
    """One node of the DHT. It publishes records, searches for them, and holds those of others.

    Feed it datagrams and the time. After any call, carry out what `drain` returns, and call `handle_timeout`
    when `deadline` comes. Every `now` is the present time. The class is not meant to be subclassed by users.

    A node that says that it is in client mode, as one behind NAT does, is served but never named to others.

    Args:
        node: The node's own key, whose AID gives its position in the network.
        random: The source of all its randomness. On a real network, pass a `random.SystemRandom`.
        now: The present time.
        authority: What verifies delegation proofs. Share one with the node's `QuicEndpoint`, so that both
            learn of rotated keys. The default is a new one.
        announce: The addresses to publish. The default is to find them out from peers.
        holdings: The records that earlier runs on this network saved for `Commit`.
        former: The peers that earlier runs met on other networks.
        mailbox: The further features of a node that also takes letters and keeps parcels.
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
        mailbox: Features = Features.NONE,
    ) -> None:
        arguments.instance(node, "node", Signer)
        arguments.instance(random, "random", Random)
        arguments.instance(now, "now", Instant)
        # The parts all append to the one list of outputs, which keeps those in order.
        outputs: list[Output] = []
        verifier = RecordVerifier(authority or DelegationVerifier())
        requests = Requests(node, Features.PAGING | Features.TIME | mailbox, random, outputs)
        table = RoutingTable(int.from_bytes(node_id(node.aid)))
        self._outputs = outputs
        self._verifier = verifier
        self._requests = requests
        self._table = table
        self._random = random
        self._clock = ClockCheck(node.aid, now)
        self._record_store = RecordStore(verifier, self._clock, holdings)
        self._subscriptions = Subscriptions(requests, table, verifier, outputs)
        self._handover = Handover(requests, table, self._record_store)
        self._responder = Responder(
            requests,
            table,
            self._record_store,
            verifier,
            self._subscriptions,
            self._handover,
            random,
            outputs,
        )
        self._publisher = Publisher(requests, table, self._record_store, verifier, random, outputs)
        self._bootstrap = Bootstrap(requests, table, random, outputs)
        self._former_peers = FormerPeerFilter(former or FormerNetworks(), requests, table, random, now)
        self._replica_peers = ReplicaPeers(requests, table, self._bootstrap, self._handover)
        self._client_nodes = ClientNodes()
        self._address_discovery = AddressDiscovery(announce)

        self._location = _OwnLocation(self._address_discovery.addresses())
        self._takes_letters = bool(mailbox)
        self._mailboxes: Sequence[Address] = ()  # that agents' records name
        self._is_rejoining = False  # from a change of network, or a clock step, until a peer answers
        self._signers: dict[AID, Signer] = {}
        self._searches: dict[int, Search] = {}
        self._numbers = count(1)  # of searches and posts
        self._reply_count = 0
        self._ticks = count(1)
        self._tick_at = now.mono + TICK_S
        self._long_running_at = now.mono + LONG_RUNNING_S

    @property
    def deadline(self) -> float | None:
        """When to call `handle_timeout`, on the monotonic clock. Read it after `drain`."""
        return earliest(
            self._tick_at, self._requests.deadline, self._bootstrap.deadline, self._clock.deadline
        )

    @property
    def endpoints(self) -> list[Address]:
        """The addresses that this node's endpoint records give."""
        return self._location.endpoints

    @property
    def contacts(self) -> list[NodeContact]:
        """The nodes in the routing table that are answering."""
        return self._table.live()

    @property
    def has_left(self) -> bool:
        """Whether `leave` has been called, and all has been handed over except to nodes that are slow."""
        if not self._handover.is_leaving or self._replica_peers.is_checking_liveness:
            return False
        return self._handover.is_settled

    def drain(self, now: Instant) -> list[Output]:
        """Take what is to be done, and what has happened, since the last call.

        Args:
            now: The present time.
        """
        self._watch_clock(now)
        self._publisher.advance(now)
        if not self._replica_peers.is_checking_liveness:
            self._handover.advance(now)
        outputs = self._outputs[:]
        self._outputs.clear()
        return outputs

    def join(self, now: Instant) -> None:
        """Join a network. `SeedsWanted` follows, now and whenever seeds are needed again.

        `Joined` follows once a peer has answered. The first node of a network does not call this.

        Args:
            now: The present time.
        """
        arguments.instance(now, "now", Instant)
        self._bootstrap.start_round(now)

    def leave(self, now: Instant) -> None:
        """Take no more records, and hand over those of absent agents to the contacts that are still there.

        Go on driving the machine until `has_left` is true.

        Args:
            now: The present time.
        """
        self._requests.features &= ~Features.MAILBOX
        self._handover.leave()
        self._replica_peers.check_liveness(now)

    def host(self, signer: Signer, now: Instant, drafts: Sequence[RecordSpec] = ()) -> None:
        """Keep an AID's endpoint record published, so that others find it at this node.

        `RecordsPublished` follows for each key. Call it again when the AID has a new key.

        Args:
            signer: The key that signs for the AID: an agent's, or the node's own.
            now: The present time.
            drafts: Other records to keep published for it, as by `publish`.
        """
        arguments.instance(signer, "signer", Signer)
        arguments.instance(now, "now", Instant)
        self._signers[signer.aid] = signer
        location = self._location
        # a2ald would call a node's hubs for the DHT's sake, which we do not answer.
        hubs = [] if signer.aid == self._requests.aid else location.hubs
        mailboxes = () if signer.aid == self._requests.aid else self._mailboxes
        payload = fit_location(
            location.endpoints,
            WIRE_TYPES[location.kind],
            hubs,
            letters=self._takes_letters,
            mailboxes=mailboxes,
        )
        endpoint = RecordSpec(node_id(signer.aid), RecordType.ENDPOINT, payload)
        self._publisher.put(signer, [endpoint, *drafts], now)

    def unhost(self, aid: AID) -> None:
        """Stop renewing an AID's records. The copies that holders have last until they expire.

        Args:
            aid: An AID that was given to `host`.

        Raises:
            KeyError: It was not.
        """
        del self._signers[aid]
        self._publisher.remove(aid)

    def publish(self, aid: AID, spec: RecordSpec, now: Instant) -> None:
        """Keep one more record of an AID published, in place of the one in its slot.

        `RecordsPublished` follows. A record that would not pass `verify_record` is left out silently.

        Args:
            aid: An AID that was given to `host`.
            spec: What the record should say.
            now: The present time.

        Raises:
            KeyError: The AID was not given to `host`.
        """
        self._publisher.put(self._signers[aid], [spec], now)

    def post(self, key: bytes, notes: Sequence[Record], now: Instant) -> int:
        """Store signed records at the nodes closest to a key, once, as is done with notes.

        Args:
            key: The DHT key that they belong under.
            notes: One record or more, in the order in which each node should get them.
            now: The present time.

        Returns:
            A number that comes back in `NotesPosted`.
        """
        _check_key(key)
        arguments.instance(now, "now", Instant)
        number = next(self._numbers)
        holders: dict[NodeContact, None] = {}

        def handle_progress() -> None:
            if store_round.is_settled:
                store_round.stop()
                self._outputs.append(NotesPosted(number, len(holders)))

        store_round = StoreRound(key, notes, holders, self._requests, self._table, handle_progress)
        store_round.start((), now, with_lookup=True)
        return number

    def search(self, key: bytes, type: int, now: Instant) -> int:
        """Start a search. `Found` follows for each valid record, and then `SearchEnded`.

        Args:
            key: The DHT key: an AID's `node_id`, or a `capability_key`.
            type: The `RecordType` that is wanted, or 0 for every type. A search for listings also gives
                their withdrawals.
            now: The present time.

        Returns:
            A number that comes back in those outputs.
        """
        _check_key(key)
        arguments.instance(now, "now", Instant)
        self._searches = {number: one for number, one in self._searches.items() if not one.has_ended}
        number = next(self._numbers)
        query = m.FindValue(key, int(type))
        search = Search(
            number, query, self._requests, self._table, self._verifier, self._subscriptions, self._outputs
        )
        self._searches[number] = search
        held = [
            FoundRecord(stored.verified, stored.source_scope)
            for stored in self._record_store.under(key, now.wall).values()
            if matches(stored.verified.record, type, pages=True)
        ]
        seeds = () if type == RecordType.NOTE else self._bootstrap.seeds
        search.start(held, last_resort=[*seeds, *self._bootstrap.backups], now=now)
        return number

    def stop_search(self, number: int) -> None:
        """Abandon a search, with no `SearchEnded`. It does nothing to one that has ended.

        Args:
            number: What `search` returned.
        """
        if search := self._searches.pop(number, None):
            search.stop()

    def subscribe(self, key: bytes, now: Instant) -> None:
        """Have holders send what is stored under a key. It comes as `RecordPushed` and `MailWaiting`.

        They are asked when a search for the key next ends, or else at the first renewal, within a minute.

        Args:
            key: The DHT key.
            now: The present time.
        """
        _check_key(key)
        arguments.instance(now, "now", Instant)
        self._subscriptions.add(key, now)

    def unsubscribe(self, key: bytes) -> None:
        """End a subscription.

        Args:
            key: A key that was given to `subscribe`.

        Raises:
            KeyError: It was not.
        """
        self._subscriptions.remove(key)

    def handle_seeds(self, seeds: Sequence[Address], backups: Sequence[Address], now: Instant) -> None:
        """Answer `SeedsWanted`. It may be called again as more addresses become known.

        Args:
            seeds: The IP addresses and ports of all the seeds.
            backups: Those of nodes that also hold copies of our records, and stand in when no seed answers.
                Only the public network has any.
            now: The present time.
        """
        for address in seeds:
            check_ip_address(address, "seeds")
        for address in backups:
            check_ip_address(address, "backups")
        self._publisher.handle_backups(backups)
        self._bootstrap.handle_seeds(seeds, backups, now)

    def handle_local_addresses(self, addresses: Sequence[Address], now: Instant) -> None:
        """Say where this node is listening, so that it can publish that and tell whether it is behind NAT.

        Args:
            addresses: The IP address of each interface that it listens on, with the port.
            now: The present time.
        """
        self._address_discovery.handle_local_addresses(addresses)
        self._update_location(now)

    def handle_datagram(self, datagram: bytes, source: Address, now: Instant) -> None:
        """Take a datagram that has arrived. One that is malformed or forged is dropped.

        Args:
            datagram: Any for which `is_quic` is false.
            source: The IP address and port that it came from.
            now: The present time.
        """
        self._watch_clock(now)
        try:
            message = m.decode_message(datagram)
        except Malformed:
            return
        if m.is_request(message.body):
            self._handle_request(message, source, now)
        elif request := self._requests.handle_reply(message, source, now.mono):
            self._handle_progress(request, now)

    def handle_timeout(self, now: Instant) -> None:
        """Act on the timers that are due. Calling it early does no harm.

        Args:
            now: The present time.
        """
        self._watch_clock(now)
        for request in self._requests.handle_timeout(now.mono):
            self._handle_progress(request, now)
        self._bootstrap.handle_timeout(now)
        if now.mono >= self._tick_at:
            self._tick(now)

    def _tick(self, now: Instant) -> None:
        self._tick_at = now.mono + TICK_S
        self._address_discovery.handle_tick(now.mono)
        self._update_location(now)
        self._bootstrap.handle_tick(now)
        self._replica_peers.handle_tick(now)
        self._handover.handle_tick()
        if now.mono >= self._long_running_at and self._takes_letters:
            self._requests.features |= Features.LONG_RUNNING
        if len(self.contacts) < VOTERS_MAX:  # a seed may have only client-mode nodes to tell it its address
            clients = self._client_nodes.active(now.mono)
            for client in self._random.sample(clients, min(len(clients), CLIENT_PINGS_PER_TICK)):
                self._bootstrap.ping(client, now)
        self._publisher.handle_tick(now)
        self._subscriptions.handle_tick(now)
        is_sweep_due = next(self._ticks) % TICKS_PER_SWEEP == 0
        if is_sweep_due and (dropped := self._record_store.sweep(now.wall)):
            self._outputs.append(Commit(dropped=dropped))

    def _handle_request(self, message: m.DhtMessage, source: Address, now: Instant) -> None:
        sender = NodeContact(message.sender, source)
        if not self._former_peers.admits(sender, message.features, now, has_seeds=self._bootstrap.has_seeds):
            return
        self._requests.handle_heard_from(sender)
        is_client = self._is_client_mode(sender, message.features)
        is_proven = sender in self._client_nodes if is_client else self._table.is_live(sender)
        if is_proven and is_client:
            self._client_nodes.handle_heard_from(sender, now.mono)
        is_served = self._responder.handle_request(message, source, now, is_proven=is_proven)
        # A request's source may be forged, so only an answer to a ping of ours proves the sender's address.
        if is_served and not is_proven and (is_client or self._table.wants(sender)):
            self._bootstrap.ping(sender, now)

    def _handle_progress(self, request: DhtRequest, now: Instant) -> None:
        """Learn what any request teaches about its peer and about us, and then tell whoever made it."""
        if request.state is RequestState.FAILED and request.expected:
            self._handle_failure(request.expected, request, now)
        if request.replier:
            self._handle_answer(request.replier, request.features, now)
        reply = request.reply_body
        if reply is not None and request.replier:
            if isinstance(reply, m.Stored) and reply.hints:
                assert isinstance(request.send.body, m.Store)
                self._subscriptions.handle_mail(request.send.body.key)
            if isinstance(reply, m.Pong | m.Nodes | m.Values):
                self._handle_address_vote(request.replier, reply.seen_as, now)
            verdict = self._clock.verdict
            if self._clock.handle_reply(request, now):
                self._bootstrap.ping(request.replier, now)
            if self._clock.verdict is not verdict:
                self._outputs.append(ClockVerdictChanged())
            if not isinstance(reply, m.Pong):
                self._reply_count += 1
        if request.on_progress:
            request.on_progress(request, now)
        if self._handover.is_leaving:
            self._outputs.append(LeaveProgressed())

    def _handle_failure(self, contact: NodeContact, request: DhtRequest, now: Instant) -> None:
        """Give up a contact that did not answer, or at whose address another node did."""
        # A busy peer drops some requests. Giving it up would publish everything again, and make it busier.
        if not request.replier and self._table.has_answered_since(contact, request.sent_at):
            return
        self._publisher.handle_lost_contact(contact)
        self._address_discovery.handle_lost_contact(contact, now.mono)
        if self._table.handle_failure(contact, now.mono):
            self._outputs.append(ContactsChanged())
            self._bootstrap.handle_lost_contact(contact, now)

    def _handle_answer(self, node: NodeContact, features: int, now: Instant) -> None:
        """File a node that has proved its address by answering, as a contact or as a client-mode node."""
        self._former_peers.handle_answer(node, now)
        if self._is_client_mode(node, features):
            self._client_nodes.handle_heard_from(node, now.mono)
            if self._table.discard(node):
                self._publisher.handle_lost_contact(node)
                self._outputs.append(ContactsChanged())
        elif self._table.handle_answer(node, now.mono, features):
            self._client_nodes.discard(node)
            self._outputs.append(ContactsChanged())
            self._publisher.handle_new_contact(node)
            contact_count = len(self._table.live())
            if contact_count < MAILBOX_COPIES:  # with so few copies, a tick is too long to wait
                self._handover.handle_tick()
            if contact_count == 1:
                self._bootstrap.handle_joined(now)
                self._publisher.store_all_again()
                self._outputs.append(Joined())

    def _is_client_mode(self, node: NodeContact, features: int) -> bool:
        # A node at a private address is behind the same NAT as we are, and a seed may be wrong about itself.
        if scope(node.address[0]) is not Scope.PUBLIC or node.address in self._bootstrap.seeds:
            return False
        return bool(features & Features.CLIENT_MODE)

    def _handle_address_vote(self, voter: NodeContact, seen_as: Address, now: Instant) -> None:
        moves_before = self._address_discovery.moves
        for other in self._address_discovery.handle_report(voter, seen_as, now.mono):
            self._bootstrap.ping(other, now)
        self._update_location(now)
        if self._address_discovery.moves != moves_before or self._is_rejoining:
            self._is_rejoining = False
            self._outputs.extend([AddressChanged(), Joined()])

    def _update_location(self, now: Instant) -> None:
        """Publish whatever has changed in what we know of our addresses, our NAT and our hubs."""
        discovery = self._address_discovery
        if discovery.is_client_mode:
            self._requests.features |= Features.CLIENT_MODE
        else:
            self._requests.features &= ~Features.CLIENT_MODE
        location = _OwnLocation(discovery.addresses(), discovery.kind, [hub.url for hub in discovery.hubs])
        if location != self._location:
            self._location = location
            self._outputs.append(AddressChanged())
            for signer in self._signers.values():
                self.host(signer, now)

    def _watch_clock(self, now: Instant) -> None:
        """After a clock step, ask the time again, and retry whatever the old time made peers refuse."""
        verdict = self._clock.verdict
        if stepped := self._clock.handle_time(now):
            self._outputs.append(stepped)
            for peer in [*self._table.freshest(REPORTS_WANTED), *self._client_nodes.active(now.mono)[-1:]]:
                self._bootstrap.ping(peer, now)
            self._publisher.handle_clock_step(now)
            self._is_rejoining = True
        elif self._clock.verdict is not verdict:
            self._outputs.append(ClockVerdictChanged())


def _check_key(key: bytes) -> None:
    arguments.instance(key, "key", bytes)
    if len(key) != 32:
        raise ValueError(f"`key` has 32 bytes, not {len(key)}. The key of an AID is its `node_id`.")
