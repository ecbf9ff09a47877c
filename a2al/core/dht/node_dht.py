"""The DHT machine with the further inputs and queries that a full `Node` needs.

They are kept apart from `Dht` because whatever that class shows is public for good.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from a2al.core.addresses import Address, Scope, scope
from a2al.core.bounded import RateLimiter
from a2al.core.dht.address_discovery import AddressDiscovery
from a2al.core.dht.clock_check import ClockCheck
from a2al.core.dht.handover import Handover, ReplicaPeers
from a2al.core.dht.machine import Dht
from a2al.core.dht.messages import FindValue, NodeContact, Values
from a2al.core.dht.outputs import RespondingNode
from a2al.core.dht.payloads import capability_key, decode_listing
from a2al.core.dht.records import Record, RecordType
from a2al.core.dht.requests import DhtRequest
from a2al.core.dht.responder import Responder
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.machine import Instant

_THIS_MACHINE = ("127.0.0.1", 0)


class NodeDht(Dht):
    """A `Dht` that also serves the node's NAT traversal, mailbox, connections and status."""

    # The parts that other features of the node ask or tell things directly.

    @property
    def address_discovery(self) -> AddressDiscovery:
        """What the node knows of its address. After telling it anything, call `update_location`."""
        return self._address_discovery

    @property
    def clock(self) -> ClockCheck:
        return self._clock

    @property
    def handover(self) -> Handover:
        return self._handover

    @property
    def replica_peers(self) -> ReplicaPeers:
        return self._replica_peers

    @property
    def responder(self) -> Responder:
        return self._responder

    # The node's place in the network.

    @property
    def records_held(self) -> int:
        return len(self._record_store)

    @property
    def replies(self) -> int:
        """How many replies have come so far, to any request but a ping."""
        return self._reply_count

    @property
    def reaches_internet(self) -> bool:
        """Whether a peer may send us to a public hub: if a seed is public or, with no seeds, a peer is."""
        peers = [*self.contacts, *self._client_nodes.known()]
        addresses = self._bootstrap.seeds or [peer.address for peer in peers]
        return any(scope(host) is Scope.PUBLIC for host, _ in addresses)

    @property
    def has_reached_seed(self) -> bool:
        """Whether a seed has answered since the last one was lost."""
        return self._bootstrap.has_reached_seed

    def count_peers(self, now: Instant) -> int:
        """Count the contacts, and the client-mode nodes that have been heard from lately."""
        return len(self.contacts) + len(self._client_nodes.active(now.mono))

    def ping(self, peers: Iterable[NodeContact | Address], now: Instant) -> None:
        """Try these once: the addresses of peers from an earlier run, or contacts that may have left."""
        for peer in peers:
            self._bootstrap.ping(peer, now)

    def check_address(self, now: Instant) -> None:
        """Ask a peer whether our NAT still shows us as it did."""
        self.ping(self._address_discovery.voters_to_recheck(), now)

    def update_location(self, now: Instant) -> None:
        """Publish whatever has changed in `address_discovery`."""
        self._update_location(now)

    def handle_network_change(self, now: Instant) -> None:
        """Find out where the node is after a move or a sleep, and renew whatever is overdue."""
        voters = self._address_discovery.handle_network_change(now.mono)
        self._bootstrap.handle_network_change(voters, now)
        self._tick_at = now.mono
        self._is_rejoining = True

    # The records of local AIDs.

    def hosts(self, aid: AID) -> bool:
        """Whether the AID has been given to `host`."""
        return aid in self._signers

    def is_published(self, aid: AID) -> bool:
        """Whether none of the AID's records is still on its way to holders."""
        return self._publisher.is_settled(aid)

    def is_renewing(self, aid: AID) -> bool:
        """Whether records of the AID that other nodes held are being replaced by newer ones."""
        return self._publisher.is_renewing(aid)

    def published(self, aid: AID) -> dict[Record, int]:
        """The AID's records, each with how many other nodes hold it."""
        return self._publisher.records(aid)

    def listings(self, aid: AID) -> list[Record]:
        """The listing records that the AID has published."""
        return [record for record in self.published(aid) if record.type == RecordType.LISTING]

    def is_overwritten_by(self, record: Record) -> bool:
        """Whether holders would keep this record of a local AID's in place of another that we publish."""
        ours = (one for one in self.published(record.aid) if one.type == record.type)
        return any(one != record and one.seq <= record.seq for one in ours)

    def hold(self, key: bytes, record: Record, now: Instant) -> None:
        """Hold a record that this node posts, and push it to subscribers. It may be their only holder."""
        commit, _ = self._responder.accept_record(key, record, _THIS_MACHINE, now)
        self._outputs.append(commit)

    # Named mailboxes.

    def name_mailboxes(self, addresses: Sequence[Address]) -> None:
        """Have the records of the agents that are hosted from now on name these mailboxes."""
        self._mailboxes = addresses

    def ask_for_mail(
        self,
        address: Address,
        key: bytes,
        now: Instant,
        on_done: Callable[[RespondingNode | None], None],
        *,
        subscribe: bool,
    ) -> None:
        """Ask whichever node is at an address whether it has parcels under a key. None means no answer.

        With `subscribe`, a subscription that we have to the key is kept up there too.
        """

        def handle_progress(request: DhtRequest, now: Instant) -> None:
            reply = request.reply_body
            if isinstance(reply, Values) and request.replier:
                if subscribe and key in self._subscriptions:
                    self._subscriptions.add_mailbox(key, address)
                on_done(RespondingNode(request.replier, request.features, reply.has_parcels))
            elif request.replier:  # it is this node, whose own answers count as failures
                on_done(RespondingNode(request.replier, request.features, self._responder.has_parcels(key)))
            elif not request.is_pending:
                on_done(None)

        query = FindValue(key, RecordType.PARCEL, subscribe=subscribe and key in self._subscriptions)
        self._requests.ask(address, query, now, handle_progress)

    # What the DHT does for connections.

    def handle_listings(self, aid: AID, encoded: Iterable[bytes], source: Address, now: Instant) -> None:
        """Hold the listings that an agent sent over a connection, where they are valid and its own."""
        for data in encoded:
            with suppress(Malformed):
                record = Record.decode(data)
                if record.aid == aid and record.type == RecordType.LISTING:
                    key = capability_key(decode_listing(aid, record.payload).capability)
                    commit, _ = self._responder.accept_record(key, record, source, now)
                    self._outputs.append(commit)

    def is_rotation_check_due(self, delegation: Delegation, now: Instant) -> bool:
        """Whether to search now for a caller's record, since one under a later proof supersedes its key."""
        if not delegation.issued_at:  # the AID is made from this very key, which is never replaced
            return False
        if not self._rotation_checks_for_each.allows(delegation.aid, now.mono):
            return False
        if not self._rotation_checks_in_all.try_acquire(None, now.mono):
            return False
        return self._rotation_checks_for_each.try_acquire(delegation.aid, now.mono)

    @cached_property
    def _rotation_checks_for_each(self) -> RateLimiter:
        return RateLimiter(per_s=1 / 60, burst=1)

    @cached_property
    def _rotation_checks_in_all(self) -> RateLimiter:
        return RateLimiter(per_s=2, burst=32)
