"""The errors of a failed dial, each of which says why the peer was not reached and what to do about it."""

from a2al._base.errors import PeerNotFound, PeerUnreachable
from a2al._net.dht import DhtDriver, key_advice
from a2al._net.nat.turn_client import TurnClient
from a2al.core.addresses import format_address
from a2al.core.identity.aid import AID
from a2al.core.nat.kinds import SYMMETRIC_TYPE, NatKind, describe, describe_type
from a2al.core.quic.dial import DialGaveUp

_OVER_TCP = "a TURN server that it can reach over TCP, with `Node(turn=...)`"


def not_found(peer: AID, dht: DhtDriver) -> PeerNotFound:
    """Make the error for a peer that has no record."""
    advice = _why_alone(dht) or (
        "Check the AID, and that both nodes are on one network. It may have been off for 8 days; or UDP "
        f"is blocked where it is, and its node needs {_OVER_TCP}."
    )
    return PeerNotFound(f"No record of {peer} was found. {advice}", peer)


def no_path(peer: AID, their_type: int, dht: DhtDriver) -> PeerUnreachable:
    """Make the error for a peer that answered at a hub, when no datagram got through."""
    ours = dht.machine.address_discovery.apparent_kind
    fact = (
        f"{peer} is awake, but there is no path between this node, with {describe(ours)}, and its node, "
        f"with {describe_type(their_type)}."
    )
    if ours not in (NatKind.SYMMETRIC, NatKind.UDP_BLOCKED) and their_type != SYMMETRIC_TYPE:
        fact += " One of them may well be symmetric, which takes two public peers to see."
    advice = _state_of(dht.mux.relay) or (
        "Give either node a TURN server, with `Node(turn=...)`; or forward a UDP port to one of them, and "
        "`announce` it."
    )
    return PeerUnreachable(f"{fact} {advice}", peer)


def unreachable(peer: AID, outcome: DialGaveUp, their_type: int, dht: DhtDriver) -> PeerUnreachable:
    """Make the error that lists why each of the peer's addresses and hubs failed."""
    reasons = [f"at {format_address(address)}, {reason}" for address, reason in outcome.reasons]
    reasons += [f"through the hub {url}, {reason}" for url, reason in outcome.hub_reasons]
    if their_type > 1 and not outcome.hub_reasons:
        reasons.append(
            f"it has {describe_type(their_type)} and names no hub, for a reason that its log gives"
        )
    advice = _why_alone(dht) or "Its node may be off; `wait_for` waits for it."
    why = "; ".join(reasons) or "its record gives no address that we may use"
    return PeerUnreachable(f"{peer} cannot be reached: {why}. {advice}", peer)


def _why_alone(dht: DhtDriver) -> str:
    """Say why this node has no peers. It is empty if the node has some."""
    if dht.peers:
        return ""
    if not dht.machine.address_discovery.seems_blocked:
        advice = "Give it a `bootstrap` seed that is running, or `wait_for` one."
        return f"This node has no peers to ask. {advice} {key_advice(dht.mux)}"
    advice = _state_of(dht.mux.relay) or f"If it is here, give this node {_OVER_TCP}."
    return f"UDP is blocked here, or at the seed, which answers over TCP alone. {advice}"


def _state_of(relay: TurnClient) -> str:
    """Say why our relay did not help. It is empty if we have no TURN server."""
    if relay.address:
        return f"Our TURN relay at {format_address(relay.address)} does not get through either."
    return f"Our TURN server gave no relay: {relay.failure}." if relay.is_configured else ""
