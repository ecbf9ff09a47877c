"""Joining the network and staying in it: seeds, keep-alives and refreshing the routing table."""

import math
from collections.abc import Sequence
from random import Random

from a2al.core.addresses import Address
from a2al.core.dht.lookup import Lookup
from a2al.core.dht.messages import Contact, Features, FindNode, Ping
from a2al.core.dht.outputs import Output, SeedsWanted
from a2al.core.dht.requests import LONG_TIMEOUT_S, Request, Requests
from a2al.core.dht.routing import BUCKET_SIZE, RoutingTable
from a2al.core.machine import Instant

RETRY_FIRST_S = 1.0
RETRY_MAX_S = 20.0
RECHECK_S = 300.0  # even when all is well, so that a network that was split grows together again
REFRESH_S = 900.0
KEEP_ALIVES = 2  # at each tick
QUIET_S = 10.0
PINGS_MAX = 256


class Bootstrap:
    """Seeds are asked for, and pinged, until one answers. Backup nodes stand in when none does."""

    def __init__(
        self, requests: Requests, table: RoutingTable, random: Random, outputs: list[Output]
    ) -> None:
        self.seeds: Sequence[Address] = ()
        self.backups: Sequence[Address] = ()
        self.deadline: float | None = None
        self.has_reached_seed = False
        self._requests = requests
        self._table = table
        self._random = random
        self._outputs = outputs
        self._pinging: set[Address] = set()
        self._pinged_seeds: set[Address] = set()  # in this round
        self._retry_s = RETRY_FIRST_S
        self._seeded = False
        self._refresh_at = 0.0

    @property
    def has_seeds(self) -> bool:
        """It is so even while their names have not been looked up."""
        return self.deadline is not None

    def want_seeds(self, now: Instant) -> None:
        self._outputs.append(SeedsWanted())
        self._seeded = False
        self._pinged_seeds.clear()
        self.deadline = now.mono + self._retry_s
        self._retry_s = min(2 * self._retry_s, RETRY_MAX_S)

    def handle_seeds(self, seeds: Sequence[Address], backups: Sequence[Address], now: Instant) -> None:
        self.seeds, self.backups = seeds, backups
        stranded = (not seeds or self._retry_s > 2 * RETRY_FIRST_S) and not self._table.live()
        for address in [*seeds, *(backups if stranded else ())]:
            if address in self._pinged_seeds:  # each name's addresses arrive separately, with all the others
                continue
            self._pinged_seeds.add(address)
            ping = Ping(self._requests.aid)
            self._requests.ask(
                address, ping, now, self._handle_seed, timeout_s=LONG_TIMEOUT_S, extra=Features.TO_SEED
            )

    def ping(self, peer: Contact | Address, now: Instant) -> None:
        address = peer.address if isinstance(peer, Contact) else peer
        if address not in self._pinging and len(self._pinging) < PINGS_MAX:
            self._pinging.add(address)
            self._requests.ask(peer, Ping(self._requests.aid), now, self._handle_pong)

    def handle_joined(self, now: Instant) -> None:
        self._refresh(now)

    def handle_network_change(self, voters: Sequence[Contact], now: Instant) -> None:
        self._pinging.clear()
        for contact in [*voters, *self._table.stalest(KEEP_ALIVES, math.inf)]:
            self.ping(contact, now)
        if self.has_seeds:
            self._retry_s = RETRY_FIRST_S
            self.want_seeds(now)

    def handle_lost_contact(self, contact: Contact, now: Instant) -> None:
        if self._seeded and (contact.address in self.seeds or not self._table.live()):
            self.has_reached_seed = False
            self.want_seeds(now)

    def handle_tick(self, now: Instant) -> None:
        for contact in self._table.stalest(KEEP_ALIVES, now.mono - QUIET_S):
            self.ping(contact, now)
        if now.mono >= self._refresh_at:
            self._refresh(now)

    def _handle_pong(self, request: Request, now: Instant) -> None:
        if not request.pending:
            self._pinging.discard(request.send.address)

    def _handle_seed(self, request: Request, now: Instant) -> None:
        if not request.reply or self._seeded:
            return
        if self._retry_s > 2 * RETRY_FIRST_S:
            self._refresh(now, through=request.send.address)  # it was away, and may know others than we do
        self.has_reached_seed = True
        self._seeded, self._retry_s, self.deadline = True, RETRY_FIRST_S, now.mono + RECHECK_S

    def _refresh(self, now: Instant, through: Address | None = None) -> None:
        """Look up our own place, and then a place in each bucket that is short of contacts."""
        self._refresh_at = now.mono + REFRESH_S

        def handle_progress(_: Request, now: Instant) -> None:
            if own.settled:
                own.stop()
                for bits in self._table.thin_buckets():
                    distance = 1 << bits - 1 | self._random.getrandbits(bits - 1)
                    question = FindNode((self._table.place ^ distance).to_bytes(32))
                    Lookup(self._requests, self._table, question, BUCKET_SIZE // 2, lambda *_: None).advance(
                        now
                    )

        question = FindNode(self._table.place.to_bytes(32))
        own = Lookup(self._requests, self._table, question, BUCKET_SIZE, handle_progress)
        own.widen(BUCKET_SIZE, [through] if through else [], now)
