"""The kinds of NAT, and what a node knows of its own position when it meets a peer."""

from enum import StrEnum
from typing import final

from attrs import frozen

from a2al.core.addresses import Address


@final
class NatKind(StrEnum):
    """What stands between a node and its peers, as far as the node has seen.

    `restricted` lets in replies only. Whether it also looks at their port cannot be told from inside.
    """

    UNKNOWN = "unknown"
    NONE = "none"
    FULL_CONE = "full-cone"
    RESTRICTED = "restricted"
    SYMMETRIC = "symmetric"
    UDP_BLOCKED = "udp-blocked"


SYMMETRIC_TYPE = 4
# A relay lets in only the hosts that its client has written to, as a restricted NAT does.
WIRE_TYPES = dict(zip(NatKind, (0, 1, 1, 2, SYMMETRIC_TYPE, 2), strict=True))

_TYPE_WORDS = {
    1: "no NAT or a full-cone one",
    2: "a restricted or port-restricted NAT",
    3: "a port-restricted NAT",
    SYMMETRIC_TYPE: "a symmetric NAT",
}
_KIND_WORDS = {
    NatKind.NONE: "no NAT",
    NatKind.FULL_CONE: "a full-cone NAT",
    NatKind.UDP_BLOCKED: "a firewall that blocks UDP",
}


def describe_type(wire_type: int) -> str:
    return _TYPE_WORDS.get(wire_type, "a NAT of unknown kind")


def describe(kind: NatKind) -> str:
    return _KIND_WORDS.get(kind) or describe_type(WIRE_TYPES[kind])


@frozen
class LocalCandidates:
    """Our port's addresses: `seen` from beyond a NAT, `own` ones that are of use there, and the `lan`."""

    kind: NatKind
    seen: tuple[Address, ...] = ()
    own: tuple[Address, ...] = ()
    lan: tuple[Address, ...] = ()

    def shares_router(self, address: Address) -> bool:
        """Whether a peer's address is on our own NAT. If so, the LAN is the better way to it."""
        return self.kind is not NatKind.UDP_BLOCKED and any(address[0] == host for host, _ in self.seen)
