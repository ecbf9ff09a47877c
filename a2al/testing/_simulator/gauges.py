"""Looking inside a node: its queues against their limits, and what must be gone once it is idle."""

from collections import Counter

from a2al import Node
from a2al._net import meetings
from a2al.core.nat.signals import HUBS_HELD
from a2al.core.quic import multiplexer, occupancy, pooling, stream
from a2al.testing._simulator.ledger import require


def check_limits(node: Node) -> None:
    wiring = node._wiring
    quic = wiring.quic.machine
    plexers = [connection._streams for connection in quic.connections]
    streams = [one for plexer in plexers for one in plexer._held]
    pairs = [pair for one in wiring.pools for pair in one._pairs.values()]
    seats = quic._occupancy
    origins = Counter(origin for connection, origin in seats.origins.items() if connection in quic._entries)
    require(origins == seats._counts, "the count of connections from each origin has drifted")
    require(seats.weight == sum(seats._weights.values()), "the weight of strangers' connections has drifted")
    for name, sizes, limit in [
        ("handshakes", [len(seats.handshaking)], occupancy.HANDSHAKES_MAX),
        ("connections from one origin", origins.values(), occupancy.ACCEPTED_PER_ORIGIN_MAX),
        ("bytes in hand for strangers", [seats.weight], occupancy.WEIGHT_BYTES_MAX),
        ("connections to one peer", [len(pair.connections) for pair in pairs], pooling.PER_PAIR_MAX),
        ("unread bytes of a connection", [plexer.unread for plexer in plexers], multiplexer.UNREAD_BYTES_MAX),
        ("unread bytes of a stream", [one.unread for one in streams], stream.CREDIT_MAX_BYTES),
        ("calls being answered", [wiring.traversal.meetings._answering], meetings.ANSWERING_MAX),
        ("hubs", [len(wiring.dht.machine.whereabouts.hubs)], HUBS_HELD),
    ]:
        require((most := max(sizes, default=0)) <= limit, f"a node has {most} {name}, of at most {limit}")


def leftovers(node: Node) -> list[str]:
    """What the node has in hand. Upkeep shows up here for a moment, and a leak for good."""
    wiring = node._wiring
    quic, dialler = wiring.quic.machine, wiring.roads.dialler
    tables = {
        "handshakes": len(quic._entries) - len(quic.connections),
        "streams": sum(len(connection._streams._held) for connection in quic.connections),
        "waiters on streams": len(wiring.quic.waiters),
        "dials": len(dialler.attempts) + len(dialler.meetings._listeners),
        "couriers": len(dialler._expecting),
        "meetings": len(dialler.meetings._visits) + dialler.meetings._answering,
        "searches": len(wiring.dht._watchers) + len(wiring.dht._posts),
        "requests": len(wiring.dht.machine._requests._pending),
        "jobs": len(wiring.store._jobs),
    }
    return [name for name, size in tables.items() if size]
