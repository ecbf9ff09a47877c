"""The kinds of NAT, and the addresses that a node can offer to a peer."""

from enum import StrEnum
from typing import final

from attrs import frozen

from a2al.core.addresses import Address


@final
class NatKind(StrEnum):
    """What stands between a node and its peers, as far as the node has seen.

    Attributes:
        UNKNOWN: No peer has said where it sees the node.
        NONE: Peers see the node's own address.
        FULL_CONE: There is a NAT, and it lets strangers in.
        RESTRICTED: There is a NAT that lets in replies only, or nothing has shown that it lets in more.
            Whether it also looks at their port cannot be told from inside.
        SYMMETRIC: Each peer sees the node at another port.
        UDP_BLOCKED: Nothing answers over UDP, though something does over TCP or through the relay.
    """

    UNKNOWN = "unknown"
    NONE = "none"
    FULL_CONE = "full-cone"
    RESTRICTED = "restricted"
    SYMMETRIC = "symmetric"
    UDP_BLOCKED = "udp-blocked"


SYMMETRIC_TYPE = 4

WIRE_TYPES = {
    NatKind.UNKNOWN: 0,
    NatKind.NONE: 1,
    NatKind.FULL_CONE: 1,
    NatKind.RESTRICTED: 2,
    NatKind.SYMMETRIC: SYMMETRIC_TYPE,
    # A relay lets in only the hosts that its client has written to, as a restricted NAT does.
    NatKind.UDP_BLOCKED: 2,
}
"""The number that stands for each kind in endpoint records and in punch offers."""

_TYPE_DESCRIPTIONS = {
    1: "no NAT or a full-cone one",
    2: "a restricted or port-restricted NAT",
    3: "a port-restricted NAT",
    SYMMETRIC_TYPE: "a symmetric NAT",
}
_KIND_DESCRIPTIONS = {
    NatKind.NONE: "no NAT",
    NatKind.FULL_CONE: "a full-cone NAT",
    NatKind.UDP_BLOCKED: "a firewall that blocks UDP",
}


def describe_type(wire_type: int) -> str:
    """Describe a peer's NAT for an error message, given the number that the peer sent."""
    return _TYPE_DESCRIPTIONS.get(wire_type, "a NAT of unknown kind")


def describe(kind: NatKind) -> str:
    """Describe our own NAT for an error message."""
    return _KIND_DESCRIPTIONS.get(kind) or describe_type(WIRE_TYPES[kind])


@frozen
class LocalCandidates:
    """The addresses of our port that a peer might reach us at, and the kind of NAT in front of them.

    Attributes:
        kind: The kind of our NAT.
        seen: Our addresses as they are seen from beyond the NAT.
        own: The addresses of our interfaces that are of use where the peer is.
        lan: The other private addresses of our interfaces, which only a peer on our LAN can use.
    """

    kind: NatKind
    seen: tuple[Address, ...] = ()
    own: tuple[Address, ...] = ()
    lan: tuple[Address, ...] = ()

    def shares_router(self, address: Address) -> bool:
        """Say whether a peer's address is on our own NAT. If so, the LAN is the better way to it.

        Args:
            address: An address that the peer gave.
        """
        if self.kind is NatKind.UDP_BLOCKED:  # `seen` is then the relay's address, which others use too
            return False
        return any(address[0] == host for host, _ in self.seen)
