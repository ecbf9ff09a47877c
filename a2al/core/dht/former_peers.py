"""Keeping out the nodes of networks that this one has left, which may still know its address."""

import math
from random import Random

from attrs import frozen

from a2al.core.addresses import Address
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.dht.lookup import Lookup
from a2al.core.dht.messages import Contact, Features, FindNode
from a2al.core.dht.requests import Requests
from a2al.core.dht.routing import BUCKET_SIZE, RoutingTable
from a2al.core.identity.aid import AID
from a2al.core.machine import Instant

QUARANTINE_S = 900.0  # in which the old network's nodes find that we do not answer, and stop naming us
ADMITTED_MAX = 4096
_PREFIX_BYTES = 2  # enough to find a node among a million, and too little to say which is meant


@frozen
class FormerNetworks:
    """The peers that a node knew on other networks.

    `left_port_at` is the Unix time at which it last left one that knew it at its present port.
    """

    addresses: frozenset[Address] = frozenset()
    aids: frozenset[AID] = frozenset()
    left_port_at: float = -math.inf


class FormerPeers:
    """Decides whose requests are not answered, since answering one node would join two networks.

    Those are the former peers, and for a while after a move every stranger, whom they may have told of us.
    New seeds may also be of the same network as the old. So a node is let in once this network has named it,
    which is shown by our asking it something.
    """

    def __init__(
        self, former: FormerNetworks, requests: Requests, table: RoutingTable, random: Random, now: Instant
    ) -> None:
        self._former = former
        self._requests = requests
        self._table = table
        self._random = random
        self._quarantine_until = now.mono + min(former.left_port_at + QUARANTINE_S - now.wall, QUARANTINE_S)
        self._admitted: LruCache[Contact, bool] = LruCache(ADMITTED_MAX)
        self._lookups_for_each = RateLimiter(per_s=1 / 300, burst=3)
        self._lookups_in_all = RateLimiter(per_s=1, burst=64)

    def admits(self, sender: Contact, features: int, now: Instant, *, has_seeds: bool) -> bool:
        """If it does not, it looks for the sender on this network, so that a later request may pass."""
        if not self._is_in_doubt(sender, now) or self._admitted.get(sender):
            return True
        # A former peer may name us as its seed only because nobody has told it that we have moved. But a
        # first node can be joined in no other way.
        is_joining = features & Features.TO_SEED and not (has_seeds and self._is_former(sender))
        if is_joining or self._requests.is_asking(sender.address):
            self._admitted.put(sender, True)
            return True
        if self._lookups_for_each.spend(sender.address, now.mono) and self._lookups_in_all.spend(
            None, now.mono
        ):
            nearby = sender.place.to_bytes(32)[:_PREFIX_BYTES] + self._random.randbytes(32 - _PREFIX_BYTES)
            Lookup(self._requests, self._table, FindNode(nearby), BUCKET_SIZE, lambda *_: None).advance(now)
        return False

    def handle_answer(self, node: Contact, now: Instant) -> None:
        if self._is_in_doubt(node, now):
            self._admitted.put(node, True)

    def _is_in_doubt(self, node: Contact, now: Instant) -> bool:
        return now.mono < self._quarantine_until or self._is_former(node)

    def _is_former(self, node: Contact) -> bool:
        return node.address in self._former.addresses or node.aid in self._former.aids
