"""Kademlia's routing: the table of known nodes, the lookup that finds more, and keeping the table filled."""

import heapq
import math
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice
from random import Random

from attrs import define

from a2al.core.addresses import Address, Scope, may_follow, origin, scope
from a2al.core.backoff import Backoff
from a2al.core.dht.messages import Features, FindNode, FindValue, NodeContact, Nodes, Ping, Values
from a2al.core.dht.outputs import Output, SeedsWanted
from a2al.core.dht.requests import LONG_TIMEOUT_S, DhtRequest, Requests, RequestState
from a2al.core.identity.aid import AID
from a2al.core.machine import Instant

BUCKET_SIZE = 16
BUCKET_SHARE_MAX = 4  # for one public origin, since fresh keys cost nothing
FAILURES_MAX = 5

LOOKUP_PARALLEL = 3
LOOKUP_REQUESTS_MAX = 128
LOOKUP_CANDIDATES_MAX = 256

SEED_RETRY = Backoff(first_s=1.0, max_s=20.0)
SEED_RECHECK_S = 300.0  # even when all is well, so that a network that was split grows together again
REFRESH_S = 900.0
KEEP_ALIVES_PER_TICK = 2
KEEP_ALIVE_AFTER_S = 10.0
PINGS_MAX = 256


@define
class _KnownNode:
    """A contact in the routing table. It is live while its last request has not failed."""

    contact: NodeContact
    tried_at: float  # when it last answered, or failed to
    features: int = 0
    failures: int = 0


class RoutingTable:
    """The nodes that this one knows, in buckets by the bit length of their distance from it.

    A contact enters or moves only by answering a request of ours at its address. One that fails stays,
    unused, until one that works replaces it.
    """

    def __init__(self, position: int) -> None:
        self.position = position  # this node's own
        self.version = 0  # counts the changes to the live contacts and their features
        self._buckets: dict[int, dict[AID, _KnownNode]] = {}
        self._by_address: dict[Address, _KnownNode] = {}

    def live(self) -> list[NodeContact]:
        return [node.contact for node in self._by_address.values() if not node.failures]

    def closest(self, key: bytes, count: int, *, failing_too: bool = False) -> list[NodeContact]:
        target = int.from_bytes(key)
        contacts = [node.contact for node in self._by_address.values() if failing_too or not node.failures]
        return heapq.nsmallest(count, contacts, key=lambda contact: contact.position ^ target)

    def is_live(self, contact: NodeContact) -> bool:
        node = self._by_address.get(contact.address)
        return node is not None and node.contact == contact and not node.failures

    def features(self, contact: NodeContact) -> int:
        return self._by_address[contact.address].features if self.is_live(contact) else 0

    def has_answered_since(self, contact: NodeContact, moment: float) -> bool:
        return self.is_live(contact) and self._by_address[contact.address].tried_at > moment

    def wants(self, contact: NodeContact) -> bool:
        """Whether this contact would be added, if it answered."""
        if contact.position == self.position or self.is_live(contact):
            return False
        others = [
            node.contact.address
            for aid, node in self._bucket(contact).items()
            if not node.failures and aid != contact.aid and node.contact.address != contact.address
        ]
        if len(others) >= BUCKET_SIZE:
            return False
        if scope(contact.address[0]) is not Scope.PUBLIC:
            return True
        return [origin(address) for address in others].count(origin(contact.address)) < BUCKET_SHARE_MAX

    def handle_answer(self, contact: NodeContact, now: float, features: int = 0) -> bool:
        """Note that the contact answered. Return whether that made it newly live."""
        if self.is_live(contact):
            node = self._by_address[contact.address]
            if node.features != features:
                self.version += 1
            node.tried_at = now
            node.features = features
        if not self.wants(contact):
            return False
        bucket = self._bucket(contact)
        self._remove(self._by_address.get(contact.address))
        self._remove(bucket.get(contact.aid))
        if len(bucket) >= BUCKET_SIZE:
            self._remove(max(bucket.values(), key=lambda node: node.failures))
        bucket[contact.aid] = self._by_address[contact.address] = _KnownNode(contact, now, features)
        self.version += 1
        return True

    def handle_failure(self, contact: NodeContact, now: float) -> bool:
        """Note that the contact did not answer. Return whether it was live until now."""
        node = self._by_address.get(contact.address)
        if node is None or node.contact != contact:
            return False
        if not node.failures:
            self.version += 1
        node.failures += 1
        node.tried_at = now
        # When nobody answers, the fault is probably our own link, and these are our way back.
        if node.failures >= FAILURES_MAX and self.live():
            self._remove(node)
        return node.failures == 1

    def discard(self, contact: NodeContact) -> bool:
        """Remove the contact. Return whether it was there."""
        node = self._by_address.get(contact.address)
        if node is None or node.contact != contact:
            return False
        self._remove(node)
        self.version += 1
        return True

    def stalest(
        self, count: int, before: float, among: Container[NodeContact] | None = None
    ) -> list[NodeContact]:
        """The contacts, live or not, that were tried longest ago and before this time."""
        nodes = (
            node
            for node in self._by_address.values()
            if node.tried_at < before and (among is None or node.contact in among)
        )
        return [node.contact for node in heapq.nsmallest(count, nodes, key=lambda node: node.tried_at)]

    def freshest(self, count: int) -> list[NodeContact]:
        """The live contacts that answered most recently."""
        nodes = (node for node in self._by_address.values() if not node.failures)
        return [node.contact for node in heapq.nlargest(count, nodes, key=lambda node: node.tried_at)]

    def underfilled_buckets(self) -> list[int]:
        """The buckets, by bit length of distance, that are short of contacts though the network is not."""
        nearest = self.closest(self.position.to_bytes(32), BUCKET_SIZE)
        if len(nearest) < BUCKET_SIZE:
            return []
        first = (nearest[-1].position ^ self.position).bit_length() + 1
        return [bits for bits in range(first, 257) if self._count_live(bits) < BUCKET_SIZE // 2]

    def _count_live(self, bits: int) -> int:
        return sum(1 for node in self._buckets.get(bits, {}).values() if not node.failures)

    def _bucket(self, contact: NodeContact) -> dict[AID, _KnownNode]:
        return self._buckets.setdefault((contact.position ^ self.position).bit_length(), {})

    def _remove(self, node: _KnownNode | None) -> None:
        if node is not None:
            del self._bucket(node.contact)[node.contact.aid]
            del self._by_address[node.contact.address]


class Lookup:
    """One iterative lookup, which asks the closest known nodes until none of them knows a closer one.

    It looks for the `width` closest. It asks another node in place of one that is slow, so those that have
    left cost little, but a late answer still counts. `on_progress` is given each request that changes state.
    """

    def __init__(
        self,
        requests: Requests,
        table: RoutingTable,
        query: FindNode | FindValue,
        width: int,
        on_progress: Callable[[DhtRequest, Instant], None] | None = None,
    ) -> None:
        self._requests = requests
        self._query = query
        self._target = int.from_bytes(query.key)
        self._width = width
        self._on_progress = on_progress
        # Closest first. The whole contact is the key, so that a node's false address hides no true one.
        self._candidates: dict[NodeContact, DhtRequest | None] = {}
        self._sent: list[DhtRequest] = []
        self._is_stopped = False
        known = table.closest(query.key, LOOKUP_REQUESTS_MAX // 2)
        self._add_candidates(known or table.closest(query.key, width, failing_too=True))

    @property
    def is_settled(self) -> bool:
        """Whether the closest nodes that are not slow have all answered, or nobody will."""
        if self.is_exhausted:
            return True
        shortlist = self._shortlist()
        return bool(shortlist) and all(self._state(contact) is RequestState.ANSWERED for contact in shortlist)

    @property
    def is_exhausted(self) -> bool:
        """Whether no answer is awaited, not even a slow one."""
        return not any(request.is_pending for request in self._sent)

    def answered(self) -> list[NodeContact]:
        """The nodes that have answered, closest first."""
        return [contact for contact in self._candidates if self._state(contact) is RequestState.ANSWERED]

    def advance(self, now: Instant) -> None:
        """Ask the closest nodes that have not been asked, as many as may be in flight."""
        while len(self._sent) < LOOKUP_REQUESTS_MAX:
            shortlist = self._shortlist()
            contact = next((contact for contact in shortlist if self._candidates[contact] is None), None)
            if contact is None:
                return
            states = [request.state for request in self._sent]
            # Asking few at once saves requests only on the way to the key, and only while nodes answer.
            has_arrived = self._state(shortlist[0]) is RequestState.ANSWERED
            parallel = self._width if has_arrived or RequestState.SLOW in states else LOOKUP_PARALLEL
            if states.count(RequestState.SENT) >= parallel:
                return
            self._candidates[contact] = self._ask(contact, now)

    def widen(self, width: int, others: Iterable[Address], now: Instant) -> None:
        """Ask more of the closest nodes, and these others however far from the key they are."""
        self._width = width
        self.advance(now)
        asked = {request.send.address for request in self._sent}
        for address in others:
            if address not in asked:
                self._ask(address, now)

    def stop(self) -> None:
        self._is_stopped = True

    def _ask(self, peer: NodeContact | Address, now: Instant) -> DhtRequest:
        request = self._requests.ask(peer, self._query, now, self._handle_progress)
        self._sent.append(request)
        return request

    def _handle_progress(self, request: DhtRequest, now: Instant) -> None:
        if self._is_stopped:
            return
        if request.replier:
            self._add_candidates([request.replier])
        if request.reply and request.replier:
            assert isinstance(request.reply.body, Nodes | Values)
            self._candidates[request.replier] = request
            source_scope = scope(request.replier.address[0])
            named = request.reply.body.contacts
            self._add_candidates(contact for contact in named if may_follow(contact.address, source_scope))
        self.advance(now)
        if self._on_progress:
            self._on_progress(request, now)

    def _add_candidates(self, contacts: Iterable[NodeContact]) -> None:
        own_aid = self._requests.aid
        new = [contact for contact in contacts if contact not in self._candidates and contact.aid != own_aid]
        if new:
            ordered = sorted([*self._candidates, *new], key=lambda contact: contact.position ^ self._target)
            kept = ordered[:LOOKUP_CANDIDATES_MAX]
            self._candidates = {contact: self._candidates.get(contact) for contact in kept}

    def _shortlist(self) -> list[NodeContact]:
        """The closest candidates that are neither slow nor failed."""
        skipped = RequestState.SLOW, RequestState.FAILED
        usable = (contact for contact in self._candidates if self._state(contact) not in skipped)
        return list(islice(usable, self._width))

    def _state(self, contact: NodeContact) -> RequestState | None:
        request = self._candidates[contact]
        return None if request is None else request.state


class Bootstrap:
    """The part that joins the network and stays in it, by pinging seeds and contacts and refreshing buckets.

    It works in rounds: it asks the driver for the seeds, and pings them, until one answers. Backup nodes are
    pinged too when none does.
    """

    def __init__(
        self, requests: Requests, table: RoutingTable, random: Random, outputs: list[Output]
    ) -> None:
        self.seeds: Sequence[Address] = ()
        self.backups: Sequence[Address] = ()
        self.deadline: float | None = None  # of the next round
        self.has_reached_seed = False
        self._requests = requests
        self._table = table
        self._random = random
        self._outputs = outputs
        self._pinging: set[Address] = set()
        self._pinged_this_round: set[Address] = set()
        self._is_round_answered = False
        self._rounds = 0  # begun since a seed last answered
        self._refresh_at = 0.0

    @property
    def has_seeds(self) -> bool:
        """Whether the node was told to join, even if its seeds' names have not been looked up yet."""
        return self.deadline is not None

    def start_round(self, now: Instant) -> None:
        self._outputs.append(SeedsWanted())
        self._is_round_answered = False
        self._pinged_this_round.clear()
        self.deadline = now.mono + SEED_RETRY.delay_s(self._rounds)
        self._rounds += 1

    def ping(self, peer: NodeContact | Address, now: Instant) -> None:
        """Ping a node, unless it is being pinged already. `Dht` learns what there is to learn from that."""
        address = peer.address if isinstance(peer, NodeContact) else peer
        if address not in self._pinging and len(self._pinging) < PINGS_MAX:
            self._pinging.add(address)
            self._requests.ask(peer, Ping(self._requests.aid), now, self._handle_ping_progress)

    def handle_seeds(self, seeds: Sequence[Address], backups: Sequence[Address], now: Instant) -> None:
        self.seeds = seeds
        self.backups = backups
        addresses = list(seeds)
        if (not seeds or self._is_retrying) and not self._table.live():
            addresses += backups
        for address in addresses:
            # Each name's addresses arrive in a call of their own, together with all the earlier ones.
            if address in self._pinged_this_round:
                continue
            self._pinged_this_round.add(address)
            self._requests.ask(
                address,
                Ping(self._requests.aid),
                now,
                self._handle_seed_progress,
                timeout_s=LONG_TIMEOUT_S,
                extra=Features.TO_SEED,
            )

    def handle_joined(self, now: Instant) -> None:
        self._refresh(now)

    def handle_network_change(self, voters: Sequence[NodeContact], now: Instant) -> None:
        self._pinging.clear()
        for contact in [*voters, *self._table.stalest(KEEP_ALIVES_PER_TICK, math.inf)]:
            self.ping(contact, now)
        if self.has_seeds:
            self._rounds = 0
            self.start_round(now)

    def handle_lost_contact(self, contact: NodeContact, now: Instant) -> None:
        if self._is_round_answered and (contact.address in self.seeds or not self._table.live()):
            self.has_reached_seed = False
            self.start_round(now)

    def handle_timeout(self, now: Instant) -> None:
        if self.deadline is not None and now.mono >= self.deadline:
            self.start_round(now)

    def handle_tick(self, now: Instant) -> None:
        for contact in self._table.stalest(KEEP_ALIVES_PER_TICK, now.mono - KEEP_ALIVE_AFTER_S):
            self.ping(contact, now)
        if now.mono >= self._refresh_at:
            self._refresh(now)

    @property
    def _is_retrying(self) -> bool:
        """Whether a whole round has gone by with no answer from a seed."""
        return self._rounds > 1

    def _handle_ping_progress(self, request: DhtRequest, now: Instant) -> None:
        if not request.is_pending:
            self._pinging.discard(request.send.address)

    def _handle_seed_progress(self, request: DhtRequest, now: Instant) -> None:
        if not request.reply or self._is_round_answered:
            return
        if self._is_retrying:
            self._refresh(now, through=[request.send.address])  # it was away, and may know other nodes
        self.has_reached_seed = True
        self._is_round_answered = True
        self._rounds = 0
        self.deadline = now.mono + SEED_RECHECK_S

    def _refresh(self, now: Instant, through: Sequence[Address] = ()) -> None:
        """Look up our own position, and then a random one in each bucket that is short of contacts."""
        self._refresh_at = now.mono + REFRESH_S

        def handle_progress(_: DhtRequest, now: Instant) -> None:
            if own_lookup.is_settled:
                own_lookup.stop()
                for bits in self._table.underfilled_buckets():
                    self._fill_bucket(bits, now)

        query = FindNode(self._table.position.to_bytes(32))
        own_lookup = Lookup(self._requests, self._table, query, BUCKET_SIZE, handle_progress)
        own_lookup.widen(BUCKET_SIZE, through, now)

    def _fill_bucket(self, bits: int, now: Instant) -> None:
        distance = (1 << (bits - 1)) | self._random.getrandbits(bits - 1)
        query = FindNode((self._table.position ^ distance).to_bytes(32))
        Lookup(self._requests, self._table, query, BUCKET_SIZE // 2).advance(now)
