"""The QUIC endpoint of a whole node, which makes two-way connections with other such nodes."""

from collections.abc import Callable
from random import Random

from a2al.core.addresses import Address, Path
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant
from a2al.core.quic.connection import Connection
from a2al.core.quic.endpoint import QuicEndpoint, _ConnectionState
from a2al.core.quic.withdrawal import ConnectionHistory


class NodeEndpoint(QuicEndpoint):
    """A `QuicEndpoint` that offers and accepts two-way connections, and keeps their `history`.

    On one of those, either end may open streams, and the dialler need not wait for `Welcomed`. Its driver
    must therefore serve streams on every connection, take letters, and answer withdrawals.

    `folder_id` tells the node's data folder from a copy of it, which has the same key.
    """

    def __init__(
        self,
        node: Signer,
        random: Random,
        now: Instant,
        *,
        folder_id: bytes = b"",
        authority: DelegationVerifier | None = None,
        carries_large: Callable[[Address], bool] = lambda address: False,
        port: int = 0,
        overhead_bytes: int = 0,
    ) -> None:
        super().__init__(
            node, authority=authority, carries_large=carries_large, port=port, overhead_bytes=overhead_bytes
        )
        self.history = ConnectionHistory(node.key.seed + folder_id, random, now)

    def dial_two_way(self, local: AID, peer: AID, path: Path, now: Instant) -> Connection:
        """Begin a connection as `dial` does. It will be two-way if the peer agrees."""
        connection = self._connect(local, peer, path, now, dialled=True, ticket=self._issue_ticket())
        self._register(connection, _ConnectionState())
        return connection

    def _issue_ticket(self) -> bytes:
        return self.history.issue_ticket()

    def _register(self, connection: Connection, state: _ConnectionState) -> None:
        super()._register(connection, state)
        if ticket := connection._identities.ticket:
            self.history.add(ticket, connection._streams.seen)

    def _forget(self, connection: Connection, now: Instant) -> None:
        super()._forget(connection, now)
        if ticket := connection._identities.ticket:
            self.history.handle_closed(ticket, now)

    def refuse_unanswered(self) -> bool:
        """Before a restart, have callers try again what has not been admitted, and so has not run.

        A caller on any other kind of connection does that by itself, once the connection has closed.
        Return whether to wait before closing, because a refusal may not have arrived.
        """
        two_way = [one for one in self.connections if one.is_two_way]
        refusing = [one for one in two_way if one._streams.refuse_unanswered()]
        return bool(refusing) or any(one._engine.awaits_ack and not one._is_silent for one in two_way)
