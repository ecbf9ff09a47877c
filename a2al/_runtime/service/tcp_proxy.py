"""The proxy that joins a stream to a local program's TCP connection, for tunnels and TCP services."""

from contextlib import suppress

import anyio
from attrs import Factory, define

from a2al._base.concurrency import open_tasks
from a2al._base.errors import ConnectionLost
from a2al._net.stream import AsyncStream
from a2al.core.identity.delegation import Delegation
from a2al.transports._tcp import TcpSocket


@define
class TrafficMeter:
    """Counts the bytes and the connections that pass through some proxies. Times are the event loop's."""

    began_at: float = Factory(anyio.current_time)
    moved_at: float | None = None
    sent: int = 0  # to the peer
    received: int = 0
    begun: int = 0  # connections
    ended: int = 0


class TcpProxy:
    """Copies bytes between a stream and a TCP connection. Half-closes pass through, and so do resets."""

    def __init__(self, stream: AsyncStream, tcp: TcpSocket, meter: TrafficMeter) -> None:
        self.meter = meter
        self._stream = stream
        self._raw = stream.raw
        self._tcp = tcp
        self._writing = False  # to the program
        self._delivered = False  # all that the peer sent, and its end
        self._refused = False  # the program takes no more

    @property
    def peer(self) -> Delegation:
        return self._stream.connection.peer

    async def run(self) -> None:
        """Carry bytes both ways until both have ended, and then close both."""
        self.meter.begun += 1
        try:
            async with open_tasks() as tasks:
                tasks.start(self._copy_to_peer)
                tasks.start(self._copy_to_program)
                while not self._is_over:
                    await self._stream.changed()
            if self._delivered and not self._raw.read_fault:
                self._stream.close()
        finally:
            self.meter.ended += 1
            self._tcp.close(reset=not self._delivered)
            self._stream.abort()  # unless it was closed

    @property
    def _is_over(self) -> bool:
        sent = self._raw.finishing or self._raw.write_fault
        return bool(self._raw.read_fault or (sent and (self._delivered or self._refused)))

    async def _copy_to_peer(self) -> None:
        with suppress(OSError):
            while data := await self._tcp.receive():
                self.meter.sent += len(data)
                self.meter.moved_at = anyio.current_time()
                self._stream.write(data)
                with suppress(ConnectionLost):
                    await self._stream.drain()
                # Once the peer reads no more, output is dropped, but only to keep the program reading.
                while self._raw.write_fault and not self._writing:
                    await self._stream.changed()
            if not self._refused:  # or this end may be a reset that the failed write used up
                self._stream.finish()
                self._stream.notify()
                return
        self._stream.flush()  # an early answer, such as a refusal of an upload, is worth having
        self._stream.abort()

    async def _copy_to_program(self) -> None:
        try:
            while data := await self._stream.receive():
                self.meter.received += len(data)
                self.meter.moved_at = anyio.current_time()
                self._writing = True
                self._stream.notify()
                await self._tcp.send(data, abandoned=lambda: bool(self._raw.write_fault))
                self._raw.mark_handled()
                self._writing = False
            self._tcp.send_eof()
            self._delivered = True
        except (ConnectionLost, OSError):
            self._refused = True
        self._stream.notify()
