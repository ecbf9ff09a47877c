"""QUIC endpoints joined by a simulated link, with no event loop at all."""

import heapq
from itertools import count
from math import inf
from random import Random

from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant
from a2al.core.quic.endpoint import QuicEndpoint
from a2al.core.quic.events import Greeted, StreamOpened, Transmit, Welcomed

CLIENT, SERVER = ("192.0.2.1", 1), ("192.0.2.2", 2)


class Link:
    def __init__(self, seed=0, *, loss=0.0, jitter_s=0.0, duplicates=0.0, delay_s=0.01):
        self.random = Random(seed)
        self.loss, self.jitter_s, self.duplicates, self.delay_s = loss, jitter_s, duplicates, delay_s
        self.late, self.late_s = 0.0, 0.0  # the share of datagrams that are delayed, and by how much
        self.drops = lambda datagram, source: False
        self.signers = {address: Signer.from_seed(self.random.randbytes(32)) for address in (CLIENT, SERVER)}
        self.endpoints = {address: QuicEndpoint(signer) for address, signer in self.signers.items()}
        self.now = Instant(0.0, 1.8e9)
        self._on_the_way = []
        self._order = count()

    def dial(self, source=CLIENT, signer=None):
        if source not in self.endpoints:
            self.signers[source] = signer or Signer.from_seed(self.random.randbytes(32))
            self.endpoints[source] = QuicEndpoint(self.signers[source])
        aids = self.signers[source].aid, self.signers[SERVER].aid
        return self.endpoints[source].dial(*aids, SERVER, self.now)

    def connect(self, source=CLIENT):
        connection = self.dial(source)
        while not any(isinstance(event, Welcomed) for event in self.step()):
            assert not connection.failure
        return connection

    def step(self, latest=inf):
        """Send what is due, or else go on to the next arrival or timer. Return both sides' events."""
        if not any(endpoint.has_work for endpoint in self.endpoints.values()):
            self._advance(latest)
        events = []
        for address, endpoint in self.endpoints.items():
            for output in endpoint.drain(self.now):
                if isinstance(output, Transmit):
                    self._carry(output, address)
                    continue
                if isinstance(output, Greeted):
                    output.connection.welcome()
                events.append(output)
        return events

    def run_for(self, seconds):
        events, end = [], self.now.mono + seconds
        while self.now.mono < end:
            events += self.step(end)
        return events

    def _advance(self, latest):
        times = [endpoint.deadline for endpoint in self.endpoints.values() if endpoint.deadline is not None]
        times += [arrival[0] for arrival in self._on_the_way[:1]]
        self.now = Instant(max(self.now.mono, min([*times, latest])), self.now.wall)
        while self._on_the_way and self._on_the_way[0][0] <= self.now.mono:
            _, _, datagrams, source, destination = heapq.heappop(self._on_the_way)
            if endpoint := self.endpoints.get(destination):
                endpoint.handle_datagrams(datagrams, source, self.now)
        for endpoint in self.endpoints.values():
            endpoint.handle_timeout(self.now)

    def _carry(self, transmit, source):
        datagrams = [datagram for datagram in transmit.datagrams if not self.drops(datagram, source)]
        runs = [(datagrams, 0.0)]
        if self.loss or self.jitter_s or self.duplicates:
            kept = [datagram for datagram in datagrams if self.random.random() >= self.loss]
            runs = [([d], 0.0) for d in kept for _ in range(1 + (self.random.random() < self.duplicates))]
        if self.late:
            runs = [part for run, _ in runs for part in self._delay_some(run)]
        for run, late_s in runs:
            due = self.now.mono + self.delay_s + late_s + self.random.random() * self.jitter_s
            heapq.heappush(self._on_the_way, (due, next(self._order), run, source, transmit.address))

    def _delay_some(self, datagrams):
        punctual, late = [], []
        for datagram in datagrams:
            (late if self.random.random() < self.late else punctual).append(datagram)
        return [(punctual, 0.0), (late, self.late_s)]


def exchange(link, connection, request, response):
    """Make one call, check what each end has read, and return how long it took.

    The response is sent as soon as the request has begun, so both may move at once.
    """
    began, ours, theirs = link.now.mono, connection.open_stream(), None
    ours.write(request)
    ours.finish()
    asked, answered = bytearray(), bytearray()
    while not (ours.ended and theirs.ended and not theirs.unread and not ours.unread):
        for event in link.step():
            if isinstance(event, StreamOpened):
                theirs = event.stream
                theirs.write(response)
                theirs.finish()
        asked += theirs.read() if theirs else b""
        answered += ours.read()
        assert not connection.failure, connection.failure
    assert (asked, answered) == (request, response)
    ours.close()
    theirs.close()
    return link.now.mono - began
