"""Timeouts for a closing node's outgoing work, which last for as long as the network answers it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from a2al._net.dht import DhtDriver
from a2al._net.quic import MOVING_BYTES_MIN, QuicDriver
from a2al.core.quic.connection import Connection

SILENCE_S = 2.0
ROUND_TRIP_MAX_S = 4.0


@asynccontextmanager
async def until_silence(
    quic: QuicDriver,
    dht: DhtDriver,
    max_s: float,
    must_go_on: Callable[[float], bool] = lambda taken_s: False,
) -> AsyncIterator[None]:
    """End the block once nothing has moved for a while, or after `max_s`, unless it `must_go_on`."""

    async def watch() -> None:
        began = anyio.current_time()
        is_wanted = True
        while is_wanted:
            progress = quic.progress()
            replies = dht.machine.replies
            round_trip_s = max((connection.round_trip_s for connection in progress), default=0)
            await anyio.sleep(SILENCE_S + 2 * min(round_trip_s, ROUND_TRIP_MAX_S))
            has_moved = quic.has_progressed(progress) or dht.machine.replies != replies
            taken_s = anyio.current_time() - began
            is_wanted = (has_moved and taken_s < max_s) or must_go_on(taken_s)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        yield
        group.cancel_scope.cancel()


async def answers_delivered(quic: QuicDriver) -> None:
    """Wait for what has been written to our callers to arrive, for as long as it keeps moving."""
    while before := {one: one.moved_bytes for one in quic.machine.connections if _is_answering(one)}:
        with anyio.move_on_after(SILENCE_S):
            await quic.flushed(before)
        if all(one.moved_bytes - moved < MOVING_BYTES_MIN for one, moved in before.items()):
            return


def _is_answering(connection: Connection) -> bool:
    return connection.is_flushing and not connection.is_calling  # `until_silence` sees to the others
