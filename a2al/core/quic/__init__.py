"""QUIC between two AIDs, each verified by the other, as a state machine that does no I/O.

Make a `QuicEndpoint`, give it the datagrams for which `is_quic` is true, and carry out each `Output` of its
`drain`. It owns every `Connection`, and a connection owns every `Stream`. Only the end that dialled opens
streams.

To call an agent's service, wait for `Welcomed`, open a stream, and write `AdmissionRequest(token).encode()`.
Give what arrives to `read_admission_result`. If that says yes, the rest of the stream is the service's own
protocol, which is usually HTTP/1.1.

To serve, answer `Greeted` with `Connection.welcome`. On each `StreamOpened`, `read_magic` says what the
stream is for. After `SERVICE_MAGIC`, `read_admission_request` gives the caller's token, and the answer is
`ADMISSION_ALLOWED` or `ADMISSION_DENIED`.
"""

# The modules of this package are not public. Start reading at `endpoint`.
#
#   endpoint        QuicEndpoint: routes datagrams, accepts diallers and keeps the timers
#   node_endpoint   NodeEndpoint: what a whole node adds, which is two-way connections
#   connection      one connection's life, from the handshake to the close
#   multiplexer     shares a connection between its streams, and does their flow control
#   stream          one stream's buffers
#   events          the outputs of QuicEndpoint.drain
#   control         the messages at the start of a connection and of a stream
#   certificates    the certificates that we present and accept
#   timeouts        when a peer or a stream has been silent or slow for too long
#   inbound_limits  limits on the connections that others make
#   dial            Dial: the machine that finds a peer and races the ways to it
#   pool_policy     PoolPolicy: the machine that keeps connections, and chooses one for a stream
#   stream_request  StreamRequest: the machine that gets one stream answered, on one connection or the next
#   withdrawal      how a caller learns that an unanswered request has not run, and never will
#   engine          the only code that knows the QUIC library
#
# These modules use each other's underscored names. The underscore only keeps a name out of the public API.

from a2al.core.quic.connection import Connection
from a2al.core.quic.control import (
    ADMISSION_ALLOWED,
    ADMISSION_DENIED,
    SERVICE_MAGIC,
    AdmissionRequest,
    Greeting,
    StreamErrorCode,
    Welcome,
    read_admission_request,
    read_admission_result,
    read_magic,
)
from a2al.core.quic.endpoint import QuicEndpoint, is_quic
from a2al.core.quic.events import (
    Closed,
    Greeted,
    Output,
    PeerOverdue,
    PunchReceived,
    StreamOpened,
    StreamReady,
    StreamsAvailable,
    Transmit,
    Welcomed,
)
from a2al.core.quic.stream import Stream, StreamFault

__all__ = [
    "ADMISSION_ALLOWED",
    "ADMISSION_DENIED",
    "SERVICE_MAGIC",
    "AdmissionRequest",
    "Closed",
    "Connection",
    "Greeted",
    "Greeting",
    "Output",
    "PeerOverdue",
    "PunchReceived",
    "QuicEndpoint",
    "Stream",
    "StreamErrorCode",
    "StreamFault",
    "StreamOpened",
    "StreamReady",
    "StreamsAvailable",
    "Transmit",
    "Welcome",
    "Welcomed",
    "is_quic",
    "read_admission_request",
    "read_admission_result",
    "read_magic",
]
