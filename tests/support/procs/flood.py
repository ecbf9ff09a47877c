"""Flood a node on loopback, whose every port is an origin: PORT AID SECONDS KIND...

It prints how many of each kind it sent, as JSON.
"""

import json
import os
import selectors
import socket
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from itertools import cycle

import a2al
from a2al.core import Closed, Instant, QuicEndpoint, Record, Signer, Transmit, Welcomed, is_quic, node_id
from a2al.core.dht import messages as m

PER_S = {"junk": 5000, "stores": 800, "handshakes": 400, "streams": 15}  # the last are connections
SOCKETS = 400
STREAMS = 99  # on each connection
JUNK = [b"", b"\xa4\x01", b"\x40", b"\xc0\0\0\0\x01\x08", b"\0\x01\0\0\x21\x12\xa4\x42"]
# What streams say before they fall silent: every third one sends part of a head.
OPENINGS = [b"a2s1\x07\0\0", b"a2s1\x07\0\0GET / HTTP/1.1\r\nx: " + b"x" * 8000, b"a2s1\x07\0\0"]


class Flood:
    def __init__(self, port, aid):
        self.target, self.aid, self.sent = ("127.0.0.1", port), aid, Counter()
        self._selector = selectors.DefaultSelector()
        self._mute = cycle([self._socket() for _ in range(SOCKETS)])
        self._junk, self._openings = cycle(JUNK), cycle(OPENINGS)
        self._half_open, self._callers = deque(), {}

    def run(self, seconds, kinds):
        """The kinds share the time. Each keeps its pace if it can, and none bursts to catch up."""
        began = time.monotonic()
        due = dict.fromkeys(kinds, began)
        while (now := time.monotonic()) < began + seconds:
            for kind in kinds:
                due[kind] = max(due[kind], now - 0.05)
                while due[kind] <= now:
                    getattr(self, kind)()
                    self.sent[kind] += 1
                    due[kind] += len(kinds) / PER_S[kind]
            for key, _ in self._selector.select(0.005):
                key.data(key.fileobj)
            for udp, endpoint in list(self._callers.items()):
                if endpoint.has_work or (endpoint.deadline or now) < now:
                    self._step(udp, endpoint)

    def junk(self):
        self._send(next(self._mute), next(self._junk) + os.urandom(1250 if self.sent["junk"] % 2 else 40))

    def stores(self):
        signer = a2al.Identity.generate()._signer
        record = Record.sign(signer, 3, os.urandom(620), seq=1, timestamp=int(time.time()), ttl_s=3600)
        message = m.encode_message(signer.key, os.urandom(20), m.Store(node_id(signer.aid), record))
        self._send(next(self._mute), message)

    def handshakes(self):
        """Every other one proves its address when it is asked to, and none goes further."""

        def answer(udp):
            for datagram in self._received(udp):
                if datagram[0] & 0xF0 == 0xF0:
                    endpoint.handle_datagrams([datagram], self.target, _now())
                    self._step(udp, endpoint)

        endpoint = self._dial()
        if self.sent["handshakes"] % 2:
            self._step(next(self._mute), endpoint)
            return
        self._half_open.append(udp := self._socket(answer))
        self._step(udp, endpoint)
        if len(self._half_open) > SOCKETS:
            self._close(self._half_open.popleft())

    def streams(self):
        def listen(udp):
            endpoint.handle_datagrams(self._received(udp), self.target, _now())

        self._callers[self._socket(listen)] = endpoint = self._dial()

    def _dial(self):
        endpoint = QuicEndpoint(signer := Signer.from_seed(os.urandom(32)))
        endpoint.dial(signer.aid, self.aid, self.target, _now())
        return endpoint

    def _step(self, udp, endpoint):
        endpoint.handle_timeout(_now())
        for output in endpoint.drain(_now()):
            if isinstance(output, Transmit):
                self._send(udp, *output.datagrams)
            elif isinstance(output, Welcomed):
                for _ in range(STREAMS):
                    output.connection.open_stream().write(next(self._openings))
                self.sent["idle streams"] += STREAMS
            elif isinstance(output, Closed) and self._callers.pop(udp, None):
                self.sent["shed"] += "too much memory in use" in output.reason
                self._close(udp)

    def _socket(self, on_readable=None):
        udp = socket.socket(type=socket.SOCK_DGRAM)
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        if on_readable:
            self._selector.register(udp, selectors.EVENT_READ, on_readable)
        return udp

    def _close(self, udp):
        self._selector.unregister(udp)
        udp.close()

    def _send(self, udp, *datagrams):
        for datagram in datagrams:
            with suppress(BlockingIOError):
                udp.sendto(datagram, self.target)

    def _received(self, udp):
        datagrams = []
        with suppress(BlockingIOError):
            while True:
                datagrams.append(udp.recv(2048))
        return list(filter(is_quic, datagrams))


def _now():
    return Instant(time.monotonic(), time.time())


if __name__ == "__main__":
    flood = Flood(int(sys.argv[1]), a2al.AID(sys.argv[2]))
    flood.run(float(sys.argv[3]), sys.argv[4:])
    print(json.dumps(flood.sent))
