"""Which of the connections that we dialled takes a new stream, when to dial another, and which to close."""

from collections.abc import Iterable

from a2al.core.quic.connection import Connection

PER_PAIR_MAX = 16
IDLE_MAX = 256
LOOK_FOR_DIRECT_S = 120.0


class PeerConnections:
    """The connections from one of our agents to one peer, oldest first."""

    def __init__(self) -> None:
        self.connections: list[Connection] = []
        self.dialled_at = 0.0

    @property
    def is_full(self) -> bool:
        return len(self.connections) >= PER_PAIR_MAX

    def choose(self, *, has_dialled: bool) -> Connection | None:
        """The newest that is free. One with little window left will do only if no better is to be had."""
        for connection in reversed(self.connections):
            if connection.is_free and (connection.is_roomy or has_dialled or self.is_full):
                return connection
        return None

    def wants_better(self, chosen: Connection, now: float) -> bool:
        """Whether to look for a direct path meanwhile, for later streams to take."""
        return not (chosen.is_direct or self.is_full) and now >= self.dialled_at + LOOK_FOR_DIRECT_S

    def add(self, connection: Connection, bundles: Iterable["PeerConnections"]) -> list[Connection]:
        """Return those to close: the idle ones that it replaces, and the pool's longest unused."""
        idle = [other for bundle in bundles for other in bundle.connections if not other.in_use]
        idle.sort(key=lambda other: other.used_at, reverse=True)
        surplus = [*idle[IDLE_MAX:], *(other for other in idle if other in self.connections)]
        self.connections.append(connection)
        return surplus
