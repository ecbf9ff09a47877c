"""How a node's datagrams travel. A transport lies below QUIC and the DHT, so it inherits every feature."""

from a2al.core.addresses import Address
from a2al.transports._interface import Transport
from a2al.transports._stdio import take_stdio
from a2al.transports._stream import StreamTransport
from a2al.transports._udp import UDPTransport

__all__ = ["Address", "StreamTransport", "Transport", "UDPTransport", "take_stdio"]
