"""Transports, which carry a node's datagrams.

A transport lies below QUIC and the DHT, so a new one inherits encryption, identity and every feature.
`Transport` is the interface, and the place to start reading. `UDPTransport` is the default, and
`StreamTransport` joins nodes over pipes or other byte streams.
"""

# This package has all of the library's use of sockets, so some of its modules are not transports:
#
#   _interface, _udp, _stream   the public classes
#   _dns, _portmap              name lookups, and port mapping on a router, for UDPTransport
#   _turn_server                the public TurnServer, and getting its credentials
#   _http                       one small HTTP exchange, with a router or a credential service
#   _tcp, _socket_owner         TCP to programs on this machine, and whose programs they are
#   _write_queue                writing to a byte stream without waiting

from a2al.core.addresses import Address
from a2al.core.public_names import set_public_module
from a2al.transports._interface import Transport
from a2al.transports._stream import StreamTransport, take_stdio
from a2al.transports._udp import UDPTransport

__all__ = ["Address", "StreamTransport", "Transport", "UDPTransport", "take_stdio"]

set_public_module(__name__)
