"""Thousands of DHT machines on one event queue, with churn: `python -m benchmarks.scale [SIZE ...]`.

They are the shipped machines. Only their datagrams are left unencoded and unsigned; records are verified.
"""

import heapq
import math
import sys
from ipaddress import IPv4Address
from itertools import count
from random import Random
from statistics import linear_regression, mean
from unittest import mock

from attrs import define

from a2al.core import Commit, Dht, Found, Instant, RecordType, SearchEnded, SeedsWanted, Send, Signer, node_id
from a2al.core.dht import messages as m
from a2al.core.dht import requests

SEEDS = 3
JOINING_S = 600
HOUR_S = 3600
CHURN = 0.2  # of the nodes, each hour
DELAY_S = (0.01, 0.1)


@define
class Lookup:
    """`rounds` is how many requests in a row led to the record, and None if it was not found."""

    messages: int = 0
    rounds: int | None = None
    depth: int = 0


class Peer:
    def __init__(self, address, random, now):
        node, self.agent = (Signer.from_seed(random.randbytes(32)) for _ in range(2))
        self.address, self.node, self.dht, self.wake_at = address, node, Dht(node, random, now), math.inf
        self.lookups = {}  # by the number of the search, and by its key
        self.dht.handle_local_addresses([address], now)
        for signer in (node, self.agent):
            self.dht.host(signer, now)
        self.dht.join(now)


class Swarm:
    def __init__(self, seed=0):
        self.random, self.time, self.sent = Random(seed), 0.0, 0
        self.peers, self.settled = {}, []  # all by address, and those that have had a minute to publish
        self._events, self._order, self._hosts = [], count(), count(int(IPv4Address("198.18.0.1")))
        self._seeds, self._aids, self._depths = [], {}, {}

    def unsigned(self):
        def encode(key, transaction, body, features):
            return m.DhtMessage(self._aids[key.public], transaction, body, features)

        return mock.patch.object(requests, "encode_message", encode), mock.patch.object(
            m, "decode_message", lambda it: it
        )

    def at(self, time, act, *arguments):
        heapq.heappush(self._events, (time, next(self._order), act, arguments))

    def run_for(self, seconds):
        end = self.time + seconds
        while self._events and self._events[0][0] <= end:
            self.time, _, act, arguments = heapq.heappop(self._events)
            act(*arguments)
        self.time = end

    def spread(self, times, seconds, act):
        for _ in range(times):
            self.at(self.time + self.random.random() * seconds, act)

    def add(self):
        peer = Peer((str(IPv4Address(next(self._hosts))), 4121), self.random, self._now())
        self.peers[peer.address], self._aids[peer.node.key.public] = peer, peer.node.aid
        if len(self._seeds) < SEEDS:
            self._seeds.append(peer.address)
        else:
            self.at(self.time + 60, self.settled.append, peer)
        self._step(peer)

    def kill(self):
        """Without a word. The seeds stay."""
        del self.peers[self.settled.pop(self.random.randrange(len(self.settled))).address]

    def look_up(self, results):
        seeker, sought = self.random.sample(self.settled, 2)
        if (key := node_id(sought.agent.aid)) not in seeker.lookups:
            lookup = seeker.lookups[key] = Lookup()
            seeker.lookups[seeker.dht.search(key, RecordType.ENDPOINT, self._now())] = key
            self.at(self.time + 25, lambda: seeker.address in self.peers and results.append(lookup))
            self._step(seeker)

    def _now(self):
        return Instant(self.time, 1.8e9 + self.time)

    def _arrive(self, message, source, destination):
        if peer := self.peers.get(destination):
            peer.dht.handle_datagram(message, source, self._now())
            self._step(
                peer, None if m.is_request(message.body) else self._depths.pop(message.transaction, None)
            )

    def _wake(self, peer):
        if peer.address in self.peers and peer.wake_at == self.time:
            peer.wake_at = math.inf
            peer.dht.handle_timeout(self._now())
            self._step(peer)

    def _step(self, peer, depth=None):
        while outputs := peer.dht.drain(self._now()):
            for output in outputs:
                match output.reply if isinstance(output, Commit) else output:
                    case Send() as send:
                        self._send(peer, send, depth)
                    case SeedsWanted():
                        peer.dht.handle_seeds(self._seeds, [], self._now())
                    case Found(number) if (lookup := peer.lookups[peer.lookups[number]]).rounds is None:
                        lookup.rounds = depth or 0
                    case SearchEnded(number):
                        del peer.lookups[peer.lookups.pop(number)]
        if (deadline := max(peer.dht.deadline, self.time)) < peer.wake_at:
            peer.wake_at = deadline
            self.at(deadline, self._wake, peer)

    def _send(self, peer, send, depth):
        self.sent += 1
        if isinstance(send.body, m.FindValue) and (lookup := peer.lookups.get(send.body.key)):
            lookup.messages += 1
            own = self._depths.setdefault(
                send.datagram.transaction, (lookup.depth if depth is None else depth) + 1
            )
            lookup.depth = max(lookup.depth, own)
        self.at(
            self.time + self.random.uniform(*DELAY_S), self._arrive, send.datagram, peer.address, send.address
        )


def measure(size, lookups=10_000, hours=1.0):
    swarm, steady, after = Swarm(), [], []
    encoding, decoding = swarm.unsigned()
    with encoding, decoding:
        swarm.spread(size, JOINING_S, swarm.add)
        swarm.run_for(JOINING_S + 60)
        before, seconds = swarm.sent, hours * HOUR_S
        for act in (swarm.add, swarm.kill):
            swarm.spread(round(size * CHURN * hours), seconds, act)
        swarm.spread(lookups, seconds, lambda: swarm.look_up(steady))
        swarm.run_for(seconds + 30)
        upkeep = (swarm.sent - before - 2 * sum(one.messages for one in steady)) / size / seconds
        contacts = mean(len(peer.dht.contacts) for peer in swarm.settled)
        for _ in range(size // 2):
            swarm.kill()
        swarm.spread(lookups // 5, 10, lambda: swarm.look_up(after))
        swarm.run_for(40)
    found = [one for one in steady if one.rounds is not None]
    return {
        "Found, %": 100 * len(found) / len(steady),
        "Rounds to the record": mean(one.rounds for one in found),
        "Requests for a whole lookup": mean(one.messages for one in steady),
        "Upkeep, datagrams sent a second": upkeep,
        "Contacts": contacts,
        "Found just after half have gone, %": 100 * mean(one.rounds is not None for one in after),
    }


def main(sizes):
    columns = []
    for size in sizes:
        columns.append(measure(size))
        print(size, columns[-1], file=sys.stderr, flush=True)
    print(f"| Nodes | {' | '.join(f'{size:,}' for size in sizes)} | 1,000,000, by a fit to log n |")
    print(f"|---|{'--:|' * (len(sizes) + 1)}")
    for title in columns[0]:
        figures, far = [column[title] for column in columns], ""
        if "%" not in title and len(sizes) > 1:
            slope, intercept = linear_regression([math.log10(size) for size in sizes], figures)
            far = f"{intercept + 6 * slope:.2f}"
        print(f"| {title} | {' | '.join(f'{figure:.2f}' for figure in figures)} | {far} |")


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [100, 1000, 10_000])
