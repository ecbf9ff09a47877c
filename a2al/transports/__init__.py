"""How a node's datagrams travel. A transport lies below QUIC and the DHT, so it inherits every feature."""

from a2al.transports._interface import Transport
from a2al.transports._udp import UDPTransport

__all__ = ["Transport", "UDPTransport"]
