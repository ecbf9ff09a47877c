"""Looking inside a node: its queues against their limits, and what must be gone once it is idle."""

from collections import Counter

from a2al import Node
from a2al.core.nat.calls import ANSWERING_MAX
from a2al.core.nat.signaling import HUBS_HELD
from a2al.core.quic import inbound_limits, multiplexer, pool_policy, stream
from a2al.testing._simulator.ledger import require


def check_limits(node: Node) -> None:
    services = node._services
    quic = services.quic.machine
    plexers = [connection._streams for connection in quic.connections]
    streams = [one for plexer in plexers for one in plexer._unclosed]
    pairs = [pair for one in services.pools for pair in one._policy._pairs.values()]
    limits = quic._limits
    origins = Counter(origin for connection, origin in limits.origins.items() if connection in quic._states)
    require(origins == limits._counts, "the count of connections from each origin has drifted")
    require(
        limits.weight == sum(limits._weights.values()),
        "the weight of strangers' connections has drifted",
    )
    for name, sizes, limit in [
        ("handshakes", [len(limits.handshaking)], inbound_limits.HANDSHAKES_MAX),
        ("connections from one origin", origins.values(), inbound_limits.ACCEPTED_PER_ORIGIN_MAX),
        ("bytes in hand for strangers", [limits.weight], inbound_limits.WEIGHT_BYTES_MAX),
        ("connections to one peer", [len(pair.connections) for pair in pairs], pool_policy.PER_PAIR_MAX),
        ("unread bytes of a connection", [plexer.unread for plexer in plexers], multiplexer.UNREAD_BYTES_MAX),
        ("unread bytes of a stream", [one.unread for one in streams], stream.CREDIT_MAX_BYTES),
        ("calls being answered", [services.traversal.manager._incoming.answering], ANSWERING_MAX),
        ("hubs", [len(services.dht.machine.address_discovery.hubs)], HUBS_HELD),
    ]:
        require((most := max(sizes, default=0)) <= limit, f"a node has {most} {name}, of at most {limit}")


def leftovers(node: Node) -> list[str]:
    """What the node has in hand. Upkeep shows up here for a moment, and a leak for good."""
    services = node._services
    quic, dialler = services.quic.machine, services.delivery_network.dialler
    tables = {
        "handshakes": len(quic._states) - len(quic.connections),
        "streams": sum(len(connection._streams._unclosed) for connection in quic.connections),
        "waiters on streams": len(services.quic.waiters),
        "dials": len(dialler.attempts) + len(dialler.traversal._listeners),
        "couriers": len(dialler._expecting),
        "signaling sessions": len(dialler.traversal._sessions) + dialler.traversal._incoming.answering,
        "searches": len(services.dht._search_listeners) + len(services.dht._posts),
        "requests": len(services.dht.machine._requests._pending),
        "jobs": len(services.store._jobs),
    }
    return [name for name, size in tables.items() if size]
