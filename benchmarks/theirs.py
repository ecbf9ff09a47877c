"""a2ald's side: two daemons, a service behind one, and this process calling through the other.

The caller and the service are bare sockets, which flatters a2ald: an HTTP library would add to its times.
"""

import asyncio
import base64
import json
import socket
import threading
import time
from contextlib import AsyncExitStack, contextmanager

from benchmarks.rounds import serving
from benchmarks.workload import BODY, CALLERS, POSTED, blocks, check, measure, measure_calls
from tests.support.reference import Reference


def serve():
    """Echo a POST of 64 bytes, and answer a GET with as many. A connection that starts with S is a sink."""

    def sink(peer, first):
        with peer:
            left, room = int(first[1:16]) - len(first), bytearray(2**20)
            while left > 0 and (count := peer.recv_into(room)):
                left -= count
            peer.sendall(b"!" if left == 0 else b"?")

    listener = socket.create_server(("127.0.0.1", 0), backlog=512)
    print(listener.getsockname()[1], flush=True)
    while True:
        peer, _ = listener.accept()
        if (first := peer.recv(65536)).startswith(b"S"):
            threading.Thread(target=sink, args=(peer, first), daemon=True).start()
            continue
        with peer:
            if first:
                body = read_posted(peer, first) if first.startswith(b"POST") else BODY
                peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 64\r\nConnection: close\r\n\r\n" + body)


def read_posted(peer, request):
    """Read the rest of a POST that has begun so, and return its body."""
    while len(body := request.partition(b"\r\n\r\n")[2]) < len(POSTED) and (more := peer.recv(65536)):
        request += more
    return body


def wait_until_joined(daemon):
    while not daemon.rest("GET", "/status")["dht_peers"]:
        time.sleep(0.02)


@contextmanager
def joined(seed):
    with Reference([seed]) as daemon:
        wait_until_joined(daemon)
        yield daemon


class Caller(AsyncExitStack):
    """A program beside the daemon `near`, that calls as `alice`."""

    def __init__(self, near, alice, bob):
        super().__init__()
        self._near, self.alice, self.bob = near, alice, bob

    async def new_fetcher(self, posted=b""):
        """Return a function that makes one GET, or one POST of these bytes, on a connection of its own."""
        fields = {"path": "/", "local_aid": self.alice}
        if posted:
            fields |= {"method": "POST", "body_base64": base64.b64encode(posted).decode()}
        body = json.dumps(fields).encode()
        head = f"POST /fetch/{self.bob} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        reader, writer = await asyncio.open_connection("127.0.0.1", self._near.api_port)
        self.callback(writer.close)

        async def fetch():
            writer.write(request)
            size = (await reader.readuntil(b"\r\n\r\n")).split(b"Content-Length:")[1].split(b"\r\n")[0]
            answer = json.loads(await reader.readexactly(int(size)))
            check(base64.b64decode(answer["body"]), posted or BODY)

        return fetch

    async def push(self, size):
        tunnel = self._near.rest("POST", f"/tunnel/{self.bob}", local_aid=self.alice)
        host, port = tunnel["listen"].split(":")
        with socket.create_connection((host, int(port))) as peer:
            for block in blocks(size):
                peer.sendall(block)
            if peer.recv(1) != b"!":
                raise RuntimeError("the sink did not get every byte")


@contextmanager
def pair():
    """Two daemons, and a caller of the one behind which the service is."""
    with serving(__name__) as (_, [port]), Reference() as near, joined(near.address) as far:
        yield near, far, Caller(near, near.agent(), far.agent(int(port)))


def one_round():
    async def call():
        async with caller:
            return await measure([await caller.new_fetcher() for _ in range(CALLERS)], caller.push)

    with pair() as (_, _, caller):
        figures = asyncio.run(call())
    return {**figures, "large_mb_per_s": figures["mb_per_s"]}


def post_round():
    async def call():
        async with caller:
            return await measure_calls([await caller.new_fetcher(POSTED) for _ in range(CALLERS)])

    with pair() as (_, _, caller):
        return asyncio.run(call())


if __name__ == "__main__":
    serve()
