"""A search finds every listing of a capability, among `Dht` machines that are driven with public names."""

from collections import deque
from random import Random

import a2al
from a2al.core import Instant, Signer, dht, node_id

KEY = dht.capability_key("demo.work")
SEED = ("198.18.0.1", 4121)


class Machines:
    """Machines that exchange datagrams at once, except those that are lost."""

    def __init__(self):
        self.random = Random(0)
        self.now = Instant(0.0, 1_800_000_000.0)
        self.loss = 0.0
        self.nodes = {}
        self.ended = []

    def signer(self):
        return Signer.from_seed(self.random.randbytes(32))

    def add(self, signer):
        address = (f"198.18.0.{len(self.nodes) + 1}", 4121)
        node = dht.Dht(signer, self.random, self.now, announce=[address])
        self.nodes[address] = node
        if address != SEED:
            node.join(self.now)
        self.deliver()
        return node

    def deliver(self):
        due = deque(self.nodes)
        while due:
            node = self.nodes[at := due.popleft()]
            for output in node.drain(self.now):
                match output:
                    case dht.Send(to, _, datagram) | dht.Commit(reply=dht.Send(to, _, datagram)):
                        if self.random.random() >= self.loss:
                            self.nodes[to].handle_datagram(datagram, at, self.now)
                            due.append(to)
                    case dht.SeedsWanted():
                        node.handle_seeds([SEED], [], self.now)
                        due.append(at)
                    case dht.SearchEnded():
                        self.ended.append(output)

    def wait(self, seconds):
        self.now = Instant(self.now.mono + seconds, self.now.wall + seconds)
        for node in self.nodes.values():
            node.handle_timeout(self.now)
        self.deliver()

    def providers_found_by(self, node):
        node.search(KEY, dht.RecordType.LISTING, self.now)
        self.deliver()
        while not self.ended:
            self.wait(0.2)
        return {found.verified.record.aid for found in self.ended.pop().sightings}


def listing_of(signer, **fields):
    return dht.encode_listing(a2al.Listing(signer.aid, "demo.work", **fields))


def test_five_hundred_listings_that_each_fill_a_page_are_found_on_a_lossy_link():
    machines = Machines()
    machines.add(machines.signer())
    poster, providers = machines.add(machines.signer()), [machines.signer() for _ in range(500)]
    options = {"seq": 1, "timestamp": int(machines.now.wall), "ttl_s": 3600}
    payload = listing_of(providers[0], meta={"about": "x" * 470})
    records = [dht.Record.sign(one, dht.RecordType.LISTING, payload, **options) for one in providers]
    poster.post(KEY, records, machines.now)
    machines.deliver()
    seeker = machines.add(machines.signer())
    machines.loss = 0.2
    assert machines.providers_found_by(seeker) == {one.aid for one in providers}


def test_a_listing_follows_its_key_as_the_network_grows():
    """The provider's bucket for the key fills with far nodes, so it never meets the closer ones."""

    def distance(signer):
        return int.from_bytes(node_id(signer.aid)) ^ int.from_bytes(KEY)

    machines = Machines()
    signers = sorted((machines.signer() for _ in range(80)), key=distance)
    closest, early, late, provider = signers[:18], signers[18:34], signers[-13:-1], signers[-1]
    for signer in early:
        machines.add(signer)
    spec = dht.RecordSpec(KEY, dht.RecordType.LISTING, listing_of(provider))
    machines.add(provider).host(provider, machines.now, [spec])
    seeker, *_ = [machines.add(signer) for signer in [*closest, *late]]
    # A search that finds nothing asks more nodes, which would hide the fault.
    seeker.host(closest[0], machines.now, [spec])
    machines.wait(20)
    assert machines.providers_found_by(seeker) == {provider.aid, closest[0].aid}
