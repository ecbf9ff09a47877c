"""A TURN server on the in-memory network. It speaks TCP, asks for no password, and keeps the time limits."""

from itertools import count

import anyio
from anyio.abc import ByteStream

from a2al.core.addresses import Address
from a2al.core.nat import stun
from a2al.core.nat.stun import Attribute, StunKind, StunMessage, StunMethod
from a2al.testing._fabric import Fabric
from a2al.testing._routers import Machine
from a2al.testing._streams import stream_pair

PERMISSION_S = 300.0


class MemoryTurn:
    PORT = 3478

    def __init__(self, fabric: Fabric) -> None:
        self._fabric = fabric
        self._machine = fabric.place(Machine(""), None)
        self._ports = count(10_000)
        self.url = f"turn:test:test@{self._machine.host}:{self.PORT}?transport=tcp"
        fabric.doors[self._machine, self.PORT] = self._admit

    def _admit(self, client: Machine) -> ByteStream:
        return _Allocation(self._fabric, self._machine, next(self._ports), client).clients_end


class _Allocation:
    def __init__(self, fabric: Fabric, machine: Machine, port: int, client: Machine) -> None:
        self.clients_end, self._stream = stream_pair(fabric, client, machine)
        self.clients_end.deliver = self._handle_bytes
        self._fabric = fabric
        self._place = machine, port
        self._unread = b""
        self._expires_at = 0.0
        self._permitted_until: dict[str, float] = {}
        fabric.ports[self._place] = self._handle_datagram

    def _handle_bytes(self, data: bytes, due: float) -> None:
        if not data:
            del self._fabric.ports[self._place]
        frames, self._unread = stun.split(self._unread + data)
        for message in map(stun.decode, frames):
            if message.method != StunMethod.SEND:
                answer = self._grant(message, due)
                self._stream.write(stun.encode(message.method, StunKind.SUCCESS, message.transaction, answer))
            elif self._permits(peer := message.address(Attribute.PEER_ADDRESS)):
                self._fabric.carry([message.attributes[Attribute.DATA]], *self._place, peer)

    def _grant(self, request: StunMessage, now: float) -> stun.Attributes:
        if request.method == StunMethod.CREATE_PERMISSION:
            self._permitted_until[request.address(Attribute.PEER_ADDRESS)[0]] = now + PERMISSION_S
            return {}
        self._expires_at = now + int.from_bytes(request.attributes[Attribute.LIFETIME])
        return {Attribute.RELAYED_ADDRESS: (self._place[0].host, self._place[1])}

    def _handle_datagram(self, arrival: tuple[bytes, Address], due: float) -> None:
        if self._permits(arrival[1]):
            content: stun.Attributes = {Attribute.PEER_ADDRESS: arrival[1], Attribute.DATA: arrival[0]}
            self._stream.write(
                stun.encode(StunMethod.DATA, StunKind.INDICATION, bytes(stun.TRANSACTION_BYTES), content)
            )

    def _permits(self, peer: Address) -> bool:
        return anyio.current_time() < min(self._expires_at, self._permitted_until.get(peer[0], 0))
