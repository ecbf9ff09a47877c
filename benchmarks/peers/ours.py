"""Our side, on the backend that the first argument names."""

import sys
import tempfile

import anyio

import a2al
from a2al.transports import UDPTransport
from benchmarks.peers.workload import answer, measure

BULK_MIB = 256
WRITE_BYTES = 2**20


def new_node(folder, **options):
    return a2al.Node(folder, listen="127.0.0.1:0", transport=UDPTransport(large_datagrams=False), **options)


async def serve(folder):
    async with new_node(folder) as node:
        me = await node.agent("server")
        await me.serve_streams(lambda stream: answer(stream.send, stream.receive))
        await me.access.allow(a2al.ANYONE)
        print(node.address, me.aid, flush=True)
        await anyio.sleep_forever()


async def call(folder, seed, server):
    async with new_node(folder, bootstrap=seed) as node:
        me = await node.agent("caller")
        async with await me.connect(server) as stream:
            await measure(stream.send, stream.receive, bulk_mib=BULK_MIB, write_bytes=WRITE_BYTES)


if __name__ == "__main__":
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run({"serve": serve, "call": call}[role], folder, *arguments, backend=backend)
