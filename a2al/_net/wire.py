"""The node's one port: opening it, and sorting what arrives between QUIC and the DHT."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anyio.lowlevel

from a2al.core.addresses import Address, format_address
from a2al.core.quic.endpoint import is_quic
from a2al.transports import Transport

Runs = list[tuple[list[bytes], Address]]


@asynccontextmanager
async def listen(transport: Transport, address: Address, last_port: int) -> AsyncIterator[Address]:
    """Port 0 takes `last_port` if that is free, so that the records which name it stay true."""
    async with AsyncExitStack() as stack:
        bound = None
        if address[1] == 0 and last_port:
            with suppress(OSError):
                bound = await stack.enter_async_context(transport.open((address[0], last_port)))
        try:
            bound = bound or await stack.enter_async_context(transport.open(address))
        except OSError as error:
            reason = f"Cannot listen on {format_address(address)}: {error.strerror or error}"
            raise OSError(error.errno, f"{reason}. Choose another `listen` address.") from error
        yield bound


async def keep_receiving(
    transport: Transport, quic: Callable[[Runs], None], dht: Callable[[Runs], None]
) -> None:
    while True:
        for_quic: Runs = []
        for_dht: Runs = []
        for datagrams, source in await transport.receive():
            if run := list(filter(is_quic, datagrams)):
                for_quic.append((run, source))
            if len(run) < len(datagrams):
                for_dht.append(([datagram for datagram in datagrams if not is_quic(datagram)], source))
        if for_quic:
            quic(for_quic)
            await anyio.lowlevel.checkpoint()  # those that it woke go first; listening again can wait
        if for_dht:
            dht(for_dht)
