"""iroh's side, through its Python binding, on asyncio: a direct address, no relay and no discovery."""

import asyncio
import sys

import iroh

from benchmarks.peers.workload import answer, measure

ALPN = b"benchmark/1"
# The binding copies what is written one byte at a time, in Python. That sets the rate, not iroh itself.
BULK_MIB = 32
WRITE_BYTES = 2**16


async def bind():
    options = iroh.EndpointOptions(
        preset=iroh.preset_minimal(),
        relay_mode=iroh.RelayMode.disabled(),
        bind_addr="127.0.0.1:0",
        alpns=[ALPN],
    )
    return await iroh.Endpoint.bind(options)


async def serve():
    endpoint = await bind()
    address = next(bound for bound in endpoint.bound_sockets() if bound.startswith("127.0.0.1:"))
    print(endpoint.id().to_bytes().hex(), address, flush=True)
    incoming = await endpoint.accept_next()
    connection = await (await incoming.accept()).connect()
    stream = await connection.accept_bi()
    await answer(stream.send().write_all, stream.recv().read)
    await connection.closed()


async def call(key, address):
    endpoint = await bind()
    server = iroh.EndpointAddr(iroh.EndpointId.from_bytes(bytes.fromhex(key)), None, [address])
    connection = await endpoint.connect(server, ALPN)
    stream = await connection.open_bi()
    await measure(stream.send().write_all, stream.recv().read, bulk_mib=BULK_MIB, write_bytes=WRITE_BYTES)
    await endpoint.close()


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    asyncio.run({"serve": serve, "call": call}[role](*arguments))
