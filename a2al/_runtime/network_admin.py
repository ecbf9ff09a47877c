"""The operations on a node and its DHT records that only the `a2al run` host needs.

The host's API shows more than the library's does, such as records with their signatures. This module stands
above the features, and so may look inside a `Node` or an `Agent`. The host does not.
"""

from pathlib import Path
from typing import NamedTuple

from a2al._net.failures import not_found
from a2al._runtime.agent import Agent
from a2al._runtime.node import Node
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.service import Service
from a2al._runtime.service.service_admin import AdminClient
from a2al.core.addresses import parse_address
from a2al.core.dht import payloads
from a2al.core.dht.payloads import Listing, Location, Profile
from a2al.core.dht.records import Record, RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages.mailbox_terms import MAILBOX_BYTES_DEFAULT

# The host takes these from here, with the functions that use them.
__all__ = ["MAILBOX_BYTES_DEFAULT", "Record", "parse_address"]


class PublishedRecords(NamedTuple):
    """The records that one of our AIDs has published.

    `holders` counts the other nodes that have its `endpoint`. `findable_endpoint` is that record too, unless
    it has got no further than this node.
    """

    endpoint: Record | None
    findable_endpoint: Record | None
    holders: int
    listings: list[Listing]
    profile: Profile | None


def folder(node: Node) -> Path | None:
    """Return the node's data folder, or None if it keeps nothing on disk."""
    return node._services.folder


def seeds(node: Node) -> list[str]:
    """Return the node's seeds, as they were given."""
    return node._settings.seeds.given


def published(node: Node, aid: AID) -> PublishedRecords:
    """Report what the node has published for one of its AIDs, and how far that has got."""
    dht = node._services.dht.machine
    own = dht.published(aid)
    endpoint = next((record for record in own if record.type == RecordType.ENDPOINT), None)
    holders = own[endpoint] if endpoint else 0
    is_renewing = bool(dht.contacts) and dht.is_renewing(aid)  # a renewal counts its holders afresh
    is_shared = holders > 0 or is_renewing or _serves_client_mode_nodes(node)
    return PublishedRecords(
        endpoint=endpoint,
        findable_endpoint=endpoint if is_shared else None,
        holders=holders,
        listings=[payloads.decode_listing(aid, one.payload) for one in own if one.type == RecordType.LISTING],
        profile=next(filter(None, map(profile_in, own)), None),
    )


def is_findable(node: Node, aid: AID) -> bool:
    """Whether other nodes can find all of the AID's records, as they now stand."""
    holders = node._services.dht.machine.published(aid).values()
    return bool(holders) and (all(holders) or _serves_client_mode_nodes(node))


def has_reached_seed(node: Node) -> bool:
    return node._services.dht.machine.has_reached_seed


def is_private(node: Node) -> bool:
    """Whether the node has a network key."""
    return node._settings.network_key is not None


def is_alone(node: Node) -> bool:
    """Whether the node has no peers in the DHT."""
    return not node._services.dht.peers


def _serves_client_mode_nodes(node: Node) -> bool:
    """Whether some peers are behind NAT. They hold no records, and ask this node for them."""
    return node._services.dht.peers > len(node._services.dht.machine.contacts)


async def publish_again(node: Node, agent: Agent) -> None:
    """Sign and publish the agent's records afresh, and wait for that to be done."""
    agent._services.agent_context.check_can_sign()
    node._services.key_manager.activate(agent._services.agent_context)
    await agent._services.publications.settled()


async def put_profile(agent: Agent, payload: bytes) -> None:
    """Publish a profile that is already encoded."""
    await agent.records._put(RecordType.PROFILE, payload)


async def remove_profile(agent: Agent) -> None:
    await agent._services.publications.retract(node_id(agent.aid), RecordType.PROFILE)


def profile_in(record: Record) -> Profile | None:
    """Decode a record as a profile, or return None if it is not a valid one."""
    if record.type != RecordType.PROFILE:
        return None
    try:
        return payloads.decode_profile(record.aid, record.payload)
    except Malformed:
        return None


async def records(node: Node, aid: AID, type: int) -> list[Record]:
    """Search for the AID's own records of that type, or with 0 of any. Listings and mail are left out."""
    found = [one.verified.record for one in await node._services.dht.search(node_id(aid), type)]
    own = [record for record in found if record.type < RecordType.LISTING and record.payload]
    return sorted(own, key=lambda record: record.type)


async def resolve(node: Node, aid: AID) -> tuple[Location, Record]:
    """Search for the AID's endpoint record, and return it decoded and as it is. Raise `PeerNotFound`."""
    found = await records(node, aid, RecordType.ENDPOINT)
    if not found:
        raise not_found(aid, node._services.dht)
    record = found[0]
    return payloads.decode_location(aid, record.payload, record.timestamp), record


async def listings(node: Node, capability: str) -> list[tuple[Listing, Record]]:
    """Search for a capability's listings, and return each decoded and as it is, newest first."""
    key = payloads.capability_key(payloads.capability_name(capability))
    results = await node._services.dht.search(key, RecordType.LISTING)
    found = [one.verified.record for one in results if one.verified.record.type == RecordType.LISTING]
    found.sort(key=lambda record: record.timestamp, reverse=True)
    return [(payloads.decode_listing(record.aid, record.payload), record) for record in found]


def service(agent: Agent) -> Service:
    """Return the agent's service, which the functions of `service_admin` take."""
    return agent._services.service


def calling_as(node: Node, agent: Agent | None) -> AdminClient:
    """Make a client that calls as the agent, or with None as the node itself."""
    services = node._services
    if agent:
        client = agent._services.client
    else:
        client = ServiceClient(services.aid, services.tasks.check_open, services.pool)
    return AdminClient(client, services.tasks)
