"""The lower layers of a node's networking, as one value."""

from attrs import frozen

from a2al._base.environment import Environment
from a2al._net.dht import DhtDriver
from a2al._net.mux import DatagramMux
from a2al._net.nat.stun import StunDispatcher
from a2al._net.quic import QuicDriver


@frozen
class NetStack:
    """The node's port and the three protocols that share it, which dialling and NAT traversal build on."""

    port: DatagramMux
    stun: StunDispatcher
    dht: DhtDriver
    quic: QuicDriver
    environment: Environment
