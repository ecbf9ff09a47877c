"""py-libp2p's side: `tcp`, with its default Noise and yamux, or `quic`. It runs on trio only."""

import sys
from contextlib import asynccontextmanager

import trio
from libp2p import new_host
from libp2p.peer.peerinfo import info_from_p2p_addr
from multiaddr import Multiaddr

from benchmarks.peers.workload import answer, measure

PROTOCOL = "/benchmark/1.0.0"
LISTEN = {"tcp": "/ip4/127.0.0.1/tcp/0", "quic": "/ip4/127.0.0.1/udp/0/quic-v1"}
BULK_MIB = {"tcp": 256, "quic": 16}  # 256 MiB over its QUIC would take minutes
WRITE_BYTES = 2**16  # as in its own perf protocol


@asynccontextmanager
async def running_host(transport):
    addresses = [Multiaddr(LISTEN[transport])]
    host = new_host(listen_addrs=addresses)
    async with host.run(addresses):
        yield host


async def serve(transport):
    async with running_host(transport) as host:
        host.set_stream_handler(PROTOCOL, lambda stream: answer(stream.write, stream.read))
        print(host.get_addrs()[0], flush=True)
        await trio.sleep_forever()


async def call(transport, address):
    async with running_host(transport) as host:
        server = info_from_p2p_addr(Multiaddr(address))
        await host.connect(server)
        stream = await host.new_stream(server.peer_id, [PROTOCOL])
        await measure(stream.write, stream.read, bulk_mib=BULK_MIB[transport], write_bytes=WRITE_BYTES)


if __name__ == "__main__":
    transport, role, *arguments = sys.argv[1:]
    trio.run({"serve": serve, "call": call}[role], transport, *arguments)
