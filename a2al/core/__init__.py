"""The protocol with no I/O: no `async`, socket, file, thread, clock or logging. Time is an argument.

These names are enough to drive it by hand. The modules below this package are not public.
"""

from a2al.core.dht.machine import Dht
from a2al.core.dht.messages import decode_message
from a2al.core.dht.outputs import Commit, Found, SearchEnded, SeedsWanted, Send
from a2al.core.dht.records import Record, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import node_id
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant
from a2al.core.quic.endpoint import QuicEndpoint, is_quic
from a2al.core.quic.events import Closed, Greeted, StreamOpened, StreamReady, Transmit, Welcomed

__all__ = [
    "Closed",
    "Commit",
    "Dht",
    "Found",
    "Greeted",
    "Instant",
    "Malformed",
    "QuicEndpoint",
    "Record",
    "RecordType",
    "SearchEnded",
    "SeedsWanted",
    "Send",
    "Signer",
    "StreamOpened",
    "StreamReady",
    "Transmit",
    "Welcomed",
    "decode_message",
    "is_quic",
    "node_id",
]
