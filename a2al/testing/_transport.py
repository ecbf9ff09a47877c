"""A machine's way onto the in-memory network."""

import errno
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream, Listener

from a2al._base.concurrency import WakeTimer
from a2al.core.addresses import Address
from a2al.testing._fabric import Chute, Fabric
from a2al.testing._routers import Machine
from a2al.testing._streams import MemoryListener
from a2al.transports import Transport

CONNECT_TIMEOUT_S = 60.0


class _Arrival(NamedTuple):
    datagram: bytes
    source: Address
    is_past_downlink: bool = False


class MemoryTransport(Transport):
    """It listens on every address that its machine may come to have."""

    def __init__(self, fabric: Fabric, machine: Machine) -> None:
        self.machine = machine
        self.moved = WakeTimer()
        self.is_open = False
        self._fabric = fabric
        self._port = 0
        self._arriving: Chute[_Arrival] = Chute()

    @asynccontextmanager
    async def open(self, address: Address) -> AsyncIterator[Address]:
        ports = self._fabric.ports
        port = address[1] or next(port for port in count(49152) if (self.machine, port) not in ports)
        if (self.machine, port) in ports:
            raise _error(errno.EADDRINUSE)
        self._port, self._arriving, self.moved = port, Chute(), WakeTimer()
        ports[self.machine, port] = lambda item, due: self._arriving.put(_Arrival(*item), due)
        self.machine.is_off, self.is_open = False, True
        try:
            yield "0.0.0.0", port
        finally:
            self.is_open = False
            del ports[self.machine, port]

    def send(self, datagrams: list[bytes], address: Address) -> None:
        self._fabric.carry(datagrams, self.machine, self._port, address)

    async def receive(self) -> list[tuple[list[bytes], Address]]:
        runs: list[tuple[list[bytes], Address]] = []
        while not runs:
            for datagram, source, is_past_downlink in await self._arriving.take():
                if self.machine.is_off:
                    continue
                if self.machine.downlink and not is_past_downlink:
                    downlink, now = self.machine.downlink, anyio.current_time()
                    if not downlink.is_full(now):
                        crossed_at = downlink.enqueue(len(datagram), now)
                        self._arriving.put(_Arrival(datagram, source, is_past_downlink=True), crossed_at)
                    continue
                if not runs or runs[-1][1] != source:
                    runs.append(([], source))
                runs[-1][0].append(datagram)
        return runs

    def local_hosts(self) -> list[str]:
        return [self.machine.host]

    async def changed(self) -> None:
        await self.moved.wait()

    async def connect_tcp(self, address: Address) -> ByteStream:
        await anyio.sleep(2 * self._fabric.weather.delay_s)
        server = self._fabric.find(self.machine, address[0])
        if server is None or not self._fabric.are_linked(self.machine, server):
            await anyio.sleep(CONNECT_TIMEOUT_S)
            raise _error(errno.ETIMEDOUT)
        if (door := self._fabric.doors.get((server, address[1]))) is None:
            raise _error(errno.ECONNREFUSED)
        return door(self.machine)

    async def listen_tcp(self, address: Address) -> Listener[ByteStream]:
        return MemoryListener(self._fabric, self.machine, address[1])


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
