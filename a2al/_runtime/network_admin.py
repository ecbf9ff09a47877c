"""Records as they travel, calls made as the node itself, and what passes over TCP."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple

import httpx2

from a2al import AID, Agent, Listing, Location, Node, Profile, Tunnel
from a2al._net.failures import not_found
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.http.transport import AgentTransport
from a2al._runtime.service.tcp_proxy import Meter
from a2al.core import Malformed, Record, RecordType, node_id
from a2al.core.access import encode_token
from a2al.core.addresses import parse_address
from a2al.core.dht import payloads

__all__ = ["Meter", "Record", "parse_address"]


class Published(NamedTuple):
    """What one of our agents has out. `holders` counts the other nodes that have its `endpoint`.

    `heard_endpoint` is that record too, unless it has got no further than this node.
    """

    endpoint: Record | None
    heard_endpoint: Record | None
    holders: int
    listings: list[Listing]
    profile: Profile | None


def folder(node: Node) -> Path | None:
    return node._services.folder


def seeds(node: Node) -> list[str]:
    return node._settings.seeds.given


def published(node: Node, aid: AID) -> Published:
    dht = node._services.dht.machine
    own = dht.published(aid)
    endpoint = next((record for record in own if record.type == RecordType.ENDPOINT), None)
    holders = own[endpoint] if endpoint else 0
    is_renewing = bool(dht.contacts) and dht.is_renewing(aid)  # a renewal counts its holders afresh
    return Published(
        endpoint,
        endpoint if holders or is_renewing or _has_guests(node) else None,
        holders,
        [payloads.decode_listing(aid, one.payload) for one in own if one.type == RecordType.LISTING],
        next(filter(None, map(profile_in, own)), None),
    )


def is_heard(node: Node, aid: AID) -> bool:
    """Whether other nodes can find all of the AID's records, as they now stand."""
    holders = node._services.dht.machine.published(aid).values()
    return bool(holders) and (all(holders) or _has_guests(node))


def has_reached_seed(node: Node) -> bool:
    return node._services.dht.machine.has_reached_seed


def is_private(node: Node) -> bool:
    return node._settings.network_key is not None


def is_alone(node: Node) -> bool:
    return not node._services.dht.peers


def _has_guests(node: Node) -> bool:
    """Guests are peers behind NAT. They hold no records, and ask this node for them."""
    return node._services.dht.peers > len(node._services.dht.machine.contacts)


async def publish_again(node: Node, agent: Agent) -> None:
    agent._services.agent_context.check_can_sign()
    node._services.key_manager.host(agent._services.agent_context, [])
    await agent._services.publications.settled()


async def put_profile(agent: Agent, payload: bytes) -> None:
    await agent.records._put(RecordType.PROFILE, payload)


async def remove_profile(agent: Agent) -> None:
    await agent._services.publications.retract(node_id(agent.aid), RecordType.PROFILE)


def profile_in(record: Record) -> Profile | None:
    try:
        return (
            payloads.decode_profile(record.aid, record.payload) if record.type == RecordType.PROFILE else None
        )
    except Malformed:
        return None


async def records(node: Node, aid: AID, type: int) -> list[Record]:
    """The AID's own records of that type, or with 0 of any."""
    found = (sighting.verified.record for sighting in await node._services.dht.search(node_id(aid), type))
    return sorted(
        (one for one in found if one.type < RecordType.LISTING and one.payload), key=lambda one: one.type
    )


async def resolve(node: Node, aid: AID) -> tuple[Location, Record]:
    for record in await records(node, aid, RecordType.ENDPOINT):
        return payloads.decode_location(aid, record.payload, record.timestamp), record
    raise not_found(aid, node._services.dht)


async def listings(node: Node, capability: str) -> list[tuple[Listing, Record]]:
    key = payloads.capability_key(payloads.capability_name(capability))
    sightings = await node._services.dht.search(key, RecordType.LISTING)
    found = [one.verified.record for one in sightings if one.verified.record.type == RecordType.LISTING]
    found.sort(key=lambda record: record.timestamp, reverse=True)
    return [(payloads.decode_listing(record.aid, record.payload), record) for record in found]


def transport(node: Node, agent: Agent | None, peer: AID, token: str | None) -> httpx2.AsyncBaseTransport:
    return AgentTransport(_caller(node, agent), {peer: encode_token(token)}, node._services.tasks)


def tunnel(
    node: Node, agent: Agent | None, peer: AID, port: int, token: str | None, meter: Meter
) -> AbstractAsyncContextManager[Tunnel]:
    return _caller(node, agent).tunnel(peer, port, encode_token(token), meter)


def service(agent: Agent) -> object:
    """It is the same object for as long as the agent has the same service."""
    return agent._services.service._handler


def session(agent: Agent, port: int) -> tuple[AID, bytes, Meter] | None:
    """The caller and its key, behind the connection that the agent's TCP service sees from that port."""
    if found := agent._services.service.sessions.get(port):
        return found[0].peer, found[0].connection.peer.key, found[1]
    return None


def _caller(node: Node, agent: Agent | None) -> ServiceClient:
    services = node._services
    return (
        agent._services.caller
        if agent
        else ServiceClient(services.aid, services.tasks.check_open, services.pools.calls)
    )
