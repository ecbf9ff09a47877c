"""The protocol with no I/O: no `async`, socket, file, thread, clock or logging. Time is an argument.

Four packages below this one are public: `a2al.core.dht`, `a2al.core.quic`, `a2al.core.rooms` and
`a2al.core.objects`. This one has what they share, which is the shape of a `Machine`, addresses and keys. It
also has the most used names of the first two. No other module below it is public.
"""

from a2al.core import dht, objects, quic, rooms
from a2al.core.addresses import Address, Path, Scope
from a2al.core.dht import (
    Commit,
    Dht,
    Found,
    Record,
    RecordType,
    SearchEnded,
    SeedsWanted,
    Send,
    decode_message,
)
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AidKind, node_id
from a2al.core.identity.delegation import Delegation, DelegationVerifier
from a2al.core.identity.keys import Signer, SigningKey
from a2al.core.machine import Instant, Machine
from a2al.core.public_names import set_public_module
from a2al.core.quic import (
    Closed,
    Greeted,
    QuicEndpoint,
    StreamOpened,
    StreamReady,
    Transmit,
    Welcomed,
    is_quic,
)

__all__ = [
    "Address",
    "AidKind",
    "Closed",
    "Commit",
    "Delegation",
    "DelegationVerifier",
    "Dht",
    "Found",
    "Greeted",
    "Instant",
    "Machine",
    "Malformed",
    "Path",
    "QuicEndpoint",
    "Record",
    "RecordType",
    "Scope",
    "SearchEnded",
    "SeedsWanted",
    "Send",
    "Signer",
    "SigningKey",
    "StreamOpened",
    "StreamReady",
    "Transmit",
    "Welcomed",
    "decode_message",
    "is_quic",
    "node_id",
]

set_public_module(__name__)
set_public_module(dht.__name__)
set_public_module(objects.__name__)
set_public_module(quic.__name__)
set_public_module(rooms.__name__)
