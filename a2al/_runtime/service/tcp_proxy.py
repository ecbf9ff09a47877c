"""Joining a stream to a TCP connection. A half-close passes through, and so does a cut, as a reset."""

from contextlib import suppress

import anyio
from attrs import Factory, define

from a2al._base.concurrency import open_tasks
from a2al._base.errors import ConnectionLost
from a2al._net.stream import AsyncStream
from a2al.transports._tcp import TcpSocket


@define
class Meter:
    """What has passed over some bridges. Times are the event loop's."""

    began_at: float = Factory(anyio.current_time)
    moved_at: float | None = None
    sent: int = 0  # to the peer
    received: int = 0
    begun: int = 0
    ended: int = 0


class TcpProxy:
    def __init__(self, channel: AsyncStream, tcp: TcpSocket, meter: Meter) -> None:
        self._meter = meter
        self._channel = channel
        self._stream = channel.stream
        self._tcp = tcp
        self._writing = False  # to the program
        self._delivered = False  # all that the peer sent, and its end
        self._refused = False  # the program takes no more

    async def run(self) -> None:
        """Carry bytes both ways until both have ended, and then close both."""
        self._meter.begun += 1
        try:
            async with open_tasks() as tasks:
                tasks.start(self._outward)
                tasks.start(self._inward)
                while not self._is_over:
                    await self._channel.changed()
            if self._delivered and not self._stream.read_fault:
                self._channel.close()
        finally:
            self._meter.ended += 1
            self._tcp.close(reset=not self._delivered)
            self._channel.abort()  # unless it was closed

    @property
    def _is_over(self) -> bool:
        sent = self._stream.finishing or self._stream.write_fault
        return bool(self._stream.read_fault or (sent and (self._delivered or self._refused)))

    async def _outward(self) -> None:
        with suppress(OSError):
            while data := await self._tcp.receive():
                self._meter.sent, self._meter.moved_at = self._meter.sent + len(data), anyio.current_time()
                self._channel.write(data)
                with suppress(ConnectionLost):
                    await self._channel.drain()
                # Once the peer reads no more, output is dropped, but only to keep the program reading.
                while self._stream.write_fault and not self._writing:
                    await self._channel.changed()
            if not self._refused:  # or this end may be a reset that the failed write used up
                self._channel.finish()
                self._channel.notify()
                return
        self._channel.flush()  # an early answer, such as a refusal of an upload, is worth having
        self._channel.abort()

    async def _inward(self) -> None:
        try:
            while data := await self._channel.receive():
                self._meter.received += len(data)
                self._writing, self._meter.moved_at = True, anyio.current_time()
                self._channel.notify()
                await self._tcp.send(data, abandoned=lambda: bool(self._stream.write_fault))
                self._stream.settle()
                self._writing = False
            self._tcp.send_eof()
            self._delivered = True
        except (ConnectionLost, OSError):
            self._refused = True
        self._channel.notify()
