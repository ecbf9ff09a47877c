"""What the QUIC endpoint asks of its driver, and what it reports."""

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
    """Send these datagrams: through the relay, on a connection that began as `relayed`."""

    datagrams: list[bytes] = field(repr=False)
    address: Address
    relayed: bool = False


@final
@frozen
class PunchReceived:
    """A verified peer has dialled us and asked for nothing yet, as one does that is opening a path to us."""

    connection: "Connection"


@final
@frozen
class Greeted:
    """A verified peer has dialled us. Answer with `connection.welcome`."""

    connection: "Connection"
    greeting: Greeting


@final
@frozen
class Welcomed:
    """The peer that we dialled is verified and has accepted us. Streams may be opened."""

    connection: "Connection"
    welcome: Welcome


@final
@frozen
class StreamsAvailable:
    """A dialled connection can take a new stream again."""

    connection: "Connection"


@final
@frozen
class Overdue:
    """A peer that we are calling has been silent for some seconds. This comes again while that lasts."""

    connection: "Connection"


@final
@frozen
class StreamOpened:
    """The peer has opened a stream, whose first bytes may be there to read."""

    connection: "Connection"
    stream: Stream


@final
@frozen
class StreamReady:
    """Whoever waits on this stream should look again. `received` is its count of bytes so far."""

    stream: Stream
    received: int


@final
@frozen
class Closed:
    """The connection is over, and so is every stream on it."""

    connection: "Connection"
    reason: str


Output = (
    Transmit
    | PunchReceived
    | Greeted
    | Welcomed
    | StreamsAvailable
    | Overdue
    | StreamOpened
    | StreamReady
    | Closed
)
