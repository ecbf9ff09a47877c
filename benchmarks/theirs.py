"""a2ald's side: two daemons, a service behind one, and this process calling through the other.

The caller and the service are bare sockets, which flatters a2ald: an HTTP library would add to its times.
"""

import asyncio
import base64
import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

from benchmarks.workload import BLOCK, BODY, BULK_BYTES, measure
from tests.lab.process import resident_mb
from tests.lab.reference import Reference


def serve():
    """Answer HTTP with 64 bytes; or, on a connection that starts with S, be a sink."""

    def sink(peer, first):
        with peer:
            left, room = BULK_BYTES - len(first), bytearray(2**20)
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
                peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 64\r\nConnection: close\r\n\r\n" + BODY)


@contextmanager
def joined(seed):
    with Reference([seed]) as daemon:
        while not daemon.rest("GET", "/status")["dht_peers"]:
            time.sleep(0.02)
        yield daemon


async def call(near, alice, bob, cleanup):
    body = json.dumps({"path": "/", "local_aid": alice}).encode()
    head = f"POST /fetch/{bob} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body

    async def new_fetcher():
        reader, writer = await asyncio.open_connection("127.0.0.1", near.api_port)
        cleanup.callback(writer.close)

        async def fetch():
            writer.write(request)
            size = (await reader.readuntil(b"\r\n\r\n")).split(b"Content-Length:")[1].split(b"\r\n")[0]
            if base64.b64decode(json.loads(await reader.readexactly(int(size)))["body"]) != BODY:
                raise RuntimeError("the answer is wrong")

        return fetch

    async def push():
        with socket.create_connection((host, int(port))) as peer:
            for _ in range(BULK_BYTES // len(BLOCK)):
                peer.sendall(BLOCK)
            if peer.recv(1) != b"!":
                raise RuntimeError("the sink did not get every byte")

    host, port = near.rest("POST", f"/tunnel/{bob}", local_aid=alice)["listen"].split(":")
    with cleanup:
        return await measure(new_fetcher, push)


def one_round():
    with ExitStack() as stack:
        service = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", __name__], stdout=subprocess.PIPE)
        )
        stack.callback(service.kill)
        near = stack.enter_context(Reference())
        far = stack.enter_context(joined(near.address))
        alice, bob = near.agent(), far.agent(int(service.stdout.readline()))
        near.fetch(bob, local_aid=alice)
        idle_mb = max(resident_mb(near.process.pid), resident_mb(far.process.pid))
        return {**asyncio.run(call(near, alice, bob, ExitStack())), "idle_mb": idle_mb}


if __name__ == "__main__":
    serve()
