"""Connections outside the pool, on which an object's ranges come side by side."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from a2al._base.errors import ConnectionLost
from a2al._net.dialler import Dialler
from a2al._net.stream import AsyncStream
from a2al.core.objects.concurrency import ParallelPermit
from a2al.core.quic.connection import Connection


class ExtraConnections:
    """Makes further connections to peers that the node has reached. Only the holder of `permit` is to ask."""

    def __init__(self, dialler: Dialler) -> None:
        self.permit = ParallelPermit()
        self._dialler = dialler

    @asynccontextmanager
    async def beside(self, first: Connection) -> AsyncIterator[Connection]:
        """Dial the path of a connection, which any NAT has opened already. The block's end closes it."""
        welcomed = await self._dialler.dial(first.local, first.peer.aid, first.path)
        try:
            yield welcomed.connection
        finally:
            welcomed.connection.close("the download no longer needs it")
            self._dialler.quic.flush_soon()

    def open_stream(self, connection: Connection) -> AsyncStream:
        """Open a stream on this very connection, or raise `ConnectionLost`."""
        if not connection.is_free:
            peer = connection.peer.aid
            raise ConnectionLost(f"The connection to {peer} takes no more streams.", peer)
        return AsyncStream(self._dialler.quic, connection, connection.open_stream())
