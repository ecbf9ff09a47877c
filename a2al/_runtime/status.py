"""The values that describe a node at one moment, and reading them from its parts."""

from typing import Literal, final

from attrs import Factory, frozen

from a2al._net.quic import SAME_NODE
from a2al._runtime.directory.duplicates import Duplicate
from a2al._runtime.mailbox.named import MailboxStatus
from a2al._runtime.mailbox.server import MailboxQuota
from a2al._runtime.startup import NodeServices
from a2al.core.addresses import format_address
from a2al.core.identity.aid import AID
from a2al.core.nat.kinds import NatKind
from a2al.core.quic.connection import Connection


@final
@frozen
class ConnectionStatus:
    """One connection of a node's, on which the peer has proved its AID.

    Attributes:
        agent: The AID at our end, which is an agent's or the node's own.
        peer: The AID at the other end.
        address: The peer's `host:port`, or None if both ends are on this node.
        dialled: Whether our end opened the connection.
        round_trip_s: The estimated round-trip time, in seconds.
        path: `local` if both ends are on this node, `relay` if the connection goes through a TURN server,
            and otherwise `direct`.
    """

    agent: AID
    peer: AID
    address: str | None
    dialled: bool
    round_trip_s: float
    path: Literal["local", "direct", "relay"]


@final
@frozen
class Unreached:
    """A peer that the node's last attempt to connect did not reach.

    Attributes:
        peer: The peer's AID.
        reason: The error's message, which says what went wrong and what to do.
        at: The Unix time of the failure.
    """

    peer: AID
    reason: str
    at: float


@final
@frozen
class NodeStatus:
    """The state of a node at one moment, from `Node.status`.

    Attributes:
        aid: The node's own AID, with which it takes part in the network. It serves nothing.
        endpoints: The addresses that it publishes, as `quic://host:port`.
        peers: How many DHT nodes answer it. With none, it is alone.
        records_held: How many DHT records it holds.
        connections: The open connections of the node and all its agents.
        nat: The kind of NAT that it seems to be behind.
        hubs: The URLs of the hubs through which its agents can be called.
        relay: The `host:port` that its TURN server has given it, if any.
        unreached: The peers that it failed to reach, the latest first. One leaves the list once reached.
        clock_offset_s: None, unless peers say that this machine's clock is wrong by over five minutes. It is
            then the number of seconds that they would add to the clock.
        duplicates: Its agents that are live on another node too, which is a fault to mend.
        mailboxes: The state of each of its `mailboxes`.
        mailbox_quota: How much it keeps for the agents in its `mailbox_for`, or None if that is empty.
    """

    aid: AID
    endpoints: list[str]
    peers: int
    records_held: int
    connections: list[ConnectionStatus]
    nat: NatKind
    hubs: list[str]
    relay: str | None
    unreached: list[Unreached]
    clock_offset_s: float | None
    duplicates: list[Duplicate] = Factory(list)
    mailboxes: list[MailboxStatus] = Factory(list)
    mailbox_quota: MailboxQuota | None = None


async def read_status(services: NodeServices, duplicates: list[Duplicate]) -> NodeStatus:
    mailbox_quota = await services.mailbox_server.quota()
    dht = services.dht.machine
    relay = services.traversal.relay.address
    failures = reversed(services.dialler.failures.items())
    return NodeStatus(
        aid=services.aid,
        endpoints=[f"quic://{format_address(address)}" for address in dht.endpoints],
        peers=services.dht.peers,
        records_held=dht.records_held,
        connections=[_status_of(connection) for connection in services.quic.machine.connections],
        nat=dht.address_discovery.apparent_kind,
        hubs=[hub.url for hub in dht.address_discovery.hubs],
        relay=format_address(relay) if relay else None,
        unreached=[Unreached(peer, reason, at) for peer, (reason, at) in failures],
        clock_offset_s=services.clock.offset_s if services.clock.is_wrong else None,
        duplicates=duplicates,
        mailboxes=services.named_mailboxes.statuses(),
        mailbox_quota=mailbox_quota,
    )


def _status_of(connection: Connection) -> ConnectionStatus:
    path: Literal["local", "direct", "relay"]
    if connection.address == SAME_NODE:
        address = None
        path = "local"
    else:
        address = format_address(connection.address)
        path = "direct" if connection.is_direct else "relay"
    return ConnectionStatus(
        agent=connection.local,
        peer=connection.peer.aid,
        address=address,
        dialled=connection.dialled,
        round_trip_s=connection.round_trip_s,
        path=path,
    )
