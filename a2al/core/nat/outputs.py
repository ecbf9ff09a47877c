"""What the punch and ICE ask of their driver."""

from attrs import field, frozen

from a2al.core.addresses import Path
from a2al.core.nat.signaling import Word


@frozen
class SendSignal:
    """Send this to the peer, through the hub."""

    word: Word


@frozen
class SendDatagram:
    """Send this datagram from the node's port."""

    datagram: bytes = field(repr=False)
    path: Path


@frozen
class PunchNow:
    """Dial this path now. The peer is dialling us at the same moment."""

    path: Path


@frozen
class Selected:
    """This path has been shown to work both ways. `peer_relayed` if it ends at the peer's relay."""

    path: Path
    peer_relayed: bool


Output = SendSignal | SendDatagram | PunchNow | Selected
