"""NAT-PMP (RFC 6886)."""

import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Self

from a2al.core.addresses import Address, Scope, scope
from a2al.transports._portmap.request import ask

PORT = 5351
WAITS_S = [0.25, 0.5]
_ADDRESS, _MAP_UDP, _ANSWER = 0, 1, 128


class PmpRouter:
    NAME = "NAT-PMP"

    def __init__(self, local: Address, gateway: str) -> None:
        self._local = local
        self._gateway = gateway, PORT

    @classmethod
    async def find(cls, local: Address) -> Self:
        router = cls(local, _gateway(local[0]))
        await router._ask(_ADDRESS, b"", 4)
        return router

    async def map(self, wanted_port: int, lifetime_s: int) -> tuple[Address, float]:
        host = socket.inet_ntoa(await self._ask(_ADDRESS, b"", 4))
        wish = struct.pack(">2xHHI", self._local[1], wanted_port, lifetime_s)
        _, port, granted_s = struct.unpack(">HHI", await self._ask(_MAP_UDP, wish, 8))
        return (host, port), granted_s

    async def unmap(self, port: int) -> None:
        await self._ask(_MAP_UDP, struct.pack(">2xHHI", self._local[1], 0, 0), 8)

    async def _ask(self, operation: int, content: bytes, answer_bytes: int) -> bytes:
        def read(data: bytes, source: Address) -> bytes | None:
            return data if source == self._gateway and data[:2] == bytes([0, _ANSWER + operation]) else None

        answer = await ask(self._local[0], self._gateway, bytes([0, operation]) + content, read, WAITS_S)
        if (result := int.from_bytes(answer[2:4])) or len(answer) != 8 + answer_bytes:
            raise OSError(f"the router refused, with result {result}")
        return answer[8:]


def _gateway(local: str) -> str:
    """The nearest router in Linux's table. Other systems show theirs to no plain call, so it is guessed."""
    if sys.platform != "linux":
        return f"{local.rpartition('.')[0]}.1"
    rows = [line.split() for line in Path("/proc/thread-self/net/route").read_text().splitlines()[1:]]
    hosts = [socket.inet_ntoa(int(row[2], 16).to_bytes(4, sys.byteorder)) for row in rows]
    ours = int.from_bytes(socket.inet_aton(local))
    with suppress(ValueError):
        private = (host for host in hosts if scope(host) is Scope.PRIVATE)
        return min(private, key=lambda host: int.from_bytes(socket.inet_aton(host)) ^ ours)
    raise OSError("there is no private gateway")
