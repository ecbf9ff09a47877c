"""A TURN server on the in-memory network, for the nodes that are made with `turn=True`."""

from itertools import count

import anyio
from anyio.abc import ByteStream

from a2al.core.addresses import Address
from a2al.core.nat import stun
from a2al.core.nat.stun import Attribute, StunKind, StunMessage, StunMethod
from a2al.testing._topology import Computer, Topology
from a2al.testing._transport import stream_pair

TURN_PORT = 3478
FIRST_RELAY_PORT = 10_000
PERMISSION_LIFETIME_S = 300.0


class MemoryTurnServer:
    """A TURN server on a public computer of its own.

    Clients reach it over TCP. It asks for no password, but allocations and permissions do expire.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._computer = topology.add_computer(router=None)
        self._relay_ports = count(FIRST_RELAY_PORT)
        self.url = f"turn:test:test@{self._computer.host}:{TURN_PORT}?transport=tcp"
        topology.tcp_ports[self._computer, TURN_PORT] = self._accept

    def _accept(self, client: Computer) -> ByteStream:
        return _Allocation(self._topology, self._computer, next(self._relay_ports), client).client_end


class _Allocation:
    """One client's TCP connection to the server, and the UDP port that relays for it.

    It has no task: it handles bytes and datagrams as they are sent, and not when they are due.
    """

    def __init__(self, topology: Topology, server: Computer, port: int, client: Computer) -> None:
        self.client_end, self._server_end = stream_pair(topology, client, server)
        self.client_end.deliver = self._handle_bytes
        self._topology = topology
        self._server = server
        self._port = port
        self._unread = b""
        self._expires_at = 0.0
        self._permitted_until: dict[str, float] = {}  # by the peer's host
        topology.udp_ports[server, port] = self._handle_datagram

    def _handle_bytes(self, data: bytes, due: float) -> None:
        if not data:  # the client has closed the connection
            del self._topology.udp_ports[self._server, self._port]
        frames, self._unread = stun.split(self._unread + data)
        for message in map(stun.decode, frames):
            if message.method == StunMethod.SEND:
                self._relay_to_peer(message)
            else:
                granted = self._grant(message, due)
                response = stun.encode(message.method, StunKind.SUCCESS, message.transaction, granted)
                self._server_end.write(response)

    def _relay_to_peer(self, indication: StunMessage) -> None:
        peer = indication.address(Attribute.PEER_ADDRESS)
        if self._permits(peer):
            self._topology.send([indication.attributes[Attribute.DATA]], self._server, self._port, peer)

    def _grant(self, request: StunMessage, now: float) -> stun.Attributes:
        """Grant a permission, an allocation or a refresh, and return the attributes of the response."""
        if request.method == StunMethod.CREATE_PERMISSION:
            peer_host, _ = request.address(Attribute.PEER_ADDRESS)
            self._permitted_until[peer_host] = now + PERMISSION_LIFETIME_S
            return {}
        self._expires_at = now + int.from_bytes(request.attributes[Attribute.LIFETIME])
        return {Attribute.RELAYED_ADDRESS: (self._server.host, self._port)}

    def _handle_datagram(self, datagram: bytes, source: Address, due: float) -> None:
        if self._permits(source):
            attributes: stun.Attributes = {Attribute.PEER_ADDRESS: source, Attribute.DATA: datagram}
            transaction = bytes(stun.TRANSACTION_BYTES)
            self._server_end.write(stun.encode(StunMethod.DATA, StunKind.INDICATION, transaction, attributes))

    def _permits(self, peer: Address) -> bool:
        peer_host, _ = peer
        return anyio.current_time() < min(self._expires_at, self._permitted_until.get(peer_host, 0))
