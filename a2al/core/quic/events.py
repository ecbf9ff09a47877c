"""The outputs of `QuicEndpoint.drain`: what the endpoint asks of its driver, and what it reports."""

from typing import TYPE_CHECKING, final

from attrs import field, frozen

from a2al.core.addresses import Address
from a2al.core.quic.control import Greeting, Welcome
from a2al.core.quic.stream import Stream

if TYPE_CHECKING:
    from a2al.core.quic.connection import Connection


@final
@frozen
class Transmit:
    """Send these datagrams.

    Attributes:
        datagrams: The datagrams, in order.
        address: Where they go.
        relayed: Whether they go through our relay, as on a connection that began as `relayed`.
    """

    datagrams: list[bytes] = field(repr=False)
    address: Address
    relayed: bool = False


@final
@frozen
class PunchReceived:
    """A verified peer has dialled us and has not yet sent a greeting.

    A peer that is opening a path to us through its NAT does this. No answer is needed.

    Attributes:
        connection: The connection, whose `path` is open to us.
    """

    connection: "Connection"


@final
@frozen
class Greeted:
    """A verified peer has dialled us. Answer with `connection.welcome`, or with `connection.close`.

    Attributes:
        connection: The connection.
        greeting: What the peer said.
    """

    connection: "Connection"
    greeting: Greeting


@final
@frozen
class Welcomed:
    """The peer that we dialled is verified and has accepted us, so streams may be opened.

    Attributes:
        connection: The connection.
        welcome: What the peer said.
    """

    connection: "Connection"
    welcome: Welcome


@final
@frozen
class StreamsAvailable:
    """A connection can take a new stream of ours, which it could not before.

    Attributes:
        connection: The connection, whose `is_free` has become true.
    """

    connection: "Connection"


@final
@frozen
class PeerOverdue:
    """A peer that we are calling has been silent for some seconds. This comes again while that lasts.

    It comes only after `Connection.allow_busy_peer`. A new dial shows whether the peer is busy or restarted.

    Attributes:
        connection: The silent connection.
    """

    connection: "Connection"


@final
@frozen
class StreamOpened:
    """The peer has opened a stream.

    Attributes:
        connection: The connection.
        stream: The new stream, whose first bytes may be there to read.
    """

    connection: "Connection"
    stream: Stream


@final
@frozen
class StreamReady:
    """A stream may have changed, so whoever waits to read it or to write to it should look again.

    Attributes:
        stream: The stream.
        received: How many bytes it has received so far.
    """

    stream: Stream
    received: int


@final
@frozen
class Closed:
    """The connection is over, and so is every stream on it.

    Attributes:
        connection: The connection. Its `peer` is known only if it `is_verified`.
        reason: Why it ended, in words.
    """

    connection: "Connection"
    reason: str


Output = (
    Transmit
    | PunchReceived
    | Greeted
    | Welcomed
    | StreamsAvailable
    | PeerOverdue
    | StreamOpened
    | StreamReady
    | Closed
)
"""Anything that `QuicEndpoint.drain` returns. A driver must act on `Transmit` and `Greeted`."""
