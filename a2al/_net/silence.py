"""Waiting for a node's outgoing work for as long as the network answers it, as the node closes."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from a2al._net.dht import DhtDriver
from a2al._net.quic import QuicDriver

SILENCE_S = 2.0


@asynccontextmanager
async def until_silence(
    quic: QuicDriver, dht: DhtDriver, may_go_on: Callable[[float], bool]
) -> AsyncIterator[None]:
    """End the block once nothing has moved for a while, or `may_go_on` refuses the seconds taken so far."""

    async def watch() -> None:
        began = anyio.current_time()
        while may_go_on(anyio.current_time() - began):
            progress, replies = quic.progress(), dht.machine.replies
            await anyio.sleep(SILENCE_S)
            if not quic.has_progressed(progress) and dht.machine.replies == replies:
                break
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        yield
        group.cancel_scope.cancel()
