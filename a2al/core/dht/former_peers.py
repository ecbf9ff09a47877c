"""Keeping out the nodes of networks that this one has left, which still know its address."""

from collections.abc import Iterable
from random import Random

from a2al.core.addresses import Address
from a2al.core.bounded import Ration
from a2al.core.dht.lookup import Lookup
from a2al.core.dht.messages import Contact, Features, FindNode
from a2al.core.dht.requests import Requests
from a2al.core.dht.routing import BUCKET_SIZE, RoutingTable
from a2al.core.instant import Instant

_PREFIX_BYTES = 2  # enough to find a node among a million, and too little to say which is meant


class FormerPeers:
    """The addresses whose requests are not answered, since answering one would join two networks.

    New seeds may also be of the same network as the old. So an address is let in once this network has named
    it, which is shown by our asking it something, or when its user has named this node as a seed.
    """

    def __init__(
        self, addresses: Iterable[Address], requests: Requests, table: RoutingTable, random: Random
    ) -> None:
        self._addresses = set(addresses)
        self._requests = requests
        self._table = table
        self._random = random
        self._lookups = Ration(per_s=1 / 300, burst=3)

    def admits(self, sender: Contact, features: int, now: Instant) -> bool:
        """If it does not, it looks for the sender on this network, so that a later request may pass."""
        if sender.address not in self._addresses:
            return True
        if features & Features.TO_SEED or self._requests.is_asking(sender.address):
            self._addresses.remove(sender.address)
            return True
        if self._lookups.spend(sender.address, now.mono):
            nearby = sender.place.to_bytes(32)[:_PREFIX_BYTES] + self._random.randbytes(32 - _PREFIX_BYTES)
            Lookup(self._requests, self._table, FindNode(nearby), BUCKET_SIZE, lambda *_: None).advance(now)
        return False

    def handle_answer(self, address: Address) -> None:
        self._addresses.discard(address)
