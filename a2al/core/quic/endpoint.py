"""All the QUIC connections of one node as a machine: routing datagrams, admitting diallers, and timers."""

import heapq
from collections import Counter
from itertools import count, groupby
from typing import final

from attrs import Factory, define

from a2al.core.addresses import Address, origin
from a2al.core.bounded import Ration
from a2al.core.identity.aid import AID
from a2al.core.identity.authority import Authority
from a2al.core.identity.keys import Signer
from a2al.core.instant import Instant
from a2al.core.quic.connection import Connection, Phase
from a2al.core.quic.engine.engine import CONNECTION_ID_BYTES, Engine
from a2al.core.quic.events import Output
from a2al.core.quic.parties import Host, Parties

ACCEPTED_MAX = 1024
ACCEPTED_PER_ORIGIN_MAX = 256
HANDSHAKES_MAX = 256
_INITIAL_BYTES_MIN = 1200
_NEVER = float("inf")


def is_quic(datagram: bytes) -> bool:
    """QUIC shares its port with the DHT, whose datagrams never have this bit."""
    return bool(datagram and datagram[0] & 0x40)


@define
class _Entry:
    origin: str | None  # of a connection that we accepted
    ids: set[bytes] = Factory(set)
    armed_at: float = _NEVER


@final
class QuicEndpoint:
    """After any call on it, a connection or a stream, carry out what `drain` returns.

    While `has_work` is true there is more to drain. Call `handle_timeout` at `deadline`.
    """

    def __init__(self, node: Signer, *, authority: Authority | None = None) -> None:
        self._authority = authority or Authority()
        self._node = Host(node)
        self._hosts = {node.aid: self._node}
        self._entries: dict[Connection, _Entry] = {}
        self._routes: dict[bytes, Connection] = {}
        self._due: dict[Connection, None] = {}
        self._timers: list[
            tuple[float, int]
        ] = []  # a heap; an entry counts if it is its connection's `armed_at`
        self._numbered: dict[int, Connection] = {}
        self._numbers = count(1)
        self._handshaking: dict[Connection, None] = {}
        self._origins: Counter[str] = Counter()
        self._arrivals = Ration(per_s=100, burst=ACCEPTED_PER_ORIGIN_MAX)

    @property
    def connections(self) -> list[Connection]:
        return [connection for connection in self._entries if connection.phase is Phase.OPEN]

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    @property
    def deadline(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def hosts(self, aid: AID) -> bool:
        return aid in self._hosts

    def host(self, signer: Signer) -> None:
        """Answer for this AID, and dial as it. Connections made with an earlier key of its are left open."""
        self._hosts[signer.aid] = Host(signer)

    def unhost(self, aid: AID) -> None:
        del self._hosts[aid]
        for connection in self._entries:
            if connection.local == aid:
                connection.close("the agent was removed")

    def dial(self, local: AID, peer: AID, address: Address, now: Instant) -> Connection:
        """Begin a connection, which ends in `Welcomed` or `Closed`."""
        parties = Parties(self._authority, self._hosts[local], self._hosts, peer)
        engine = Engine(parties.trust(), server_name=str(peer))
        engine.connect(address, now.mono)
        connection = Connection(next(self._numbers), engine, parties, self._wake, now.mono)
        self._enter(connection, _Entry(None))
        return connection

    def close(self, reason: str) -> None:
        for connection in self._entries:
            connection.close(reason)

    def handle_datagrams(self, datagrams: list[bytes], source: Address, now: Instant) -> None:
        for connection_id, run in groupby(datagrams, _destination):
            if connection := self._routes.get(connection_id):
                connection.handle_datagrams(list(run), source, now)
                self._due[connection] = None
            elif initials := [datagram for datagram in run if _is_initial(datagram)]:
                self._accept(connection_id, initials, source, now)

    def handle_timeout(self, now: Instant) -> None:
        while self._timers and self._timers[0][0] <= now.mono:
            armed_at, number = heapq.heappop(self._timers)
            if (connection := self._numbered.get(number)) and self._entries[connection].armed_at == armed_at:
                self._entries[connection].armed_at = _NEVER
                connection.handle_timeout(now.mono)
                self._due[connection] = None

    def drain(self, now: Instant) -> list[Output]:
        outputs: list[Output] = []
        due, self._due = self._due, {}
        for connection in due:
            if (entry := self._entries.get(connection)) is None:
                continue
            connection.step(now.mono, outputs)
            if connection.engine.routes:
                self._update_routes(connection, entry)
            if connection.phase is Phase.OPEN:
                self._handshaking.pop(connection, None)
            if connection.phase is Phase.CLOSED:
                self._forget(connection)
            elif (deadline := connection.deadline) < entry.armed_at:
                self._arm(connection, entry, deadline)
        return outputs

    def _wake(self, connection: Connection) -> None:
        self._due[connection] = None

    def _arm(self, connection: Connection, entry: _Entry, deadline: float) -> None:
        entry.armed_at = deadline
        heapq.heappush(self._timers, (deadline, connection.number))
        if len(self._timers) > 4 * len(self._entries) + 64:  # mostly timers that an earlier one has replaced
            self._timers = sorted(
                (e.armed_at, c.number) for c, e in self._entries.items() if e.armed_at < _NEVER
            )

    def _accept(self, first_id: bytes, datagrams: list[bytes], source: Address, now: Instant) -> None:
        sender = origin(source)
        if self._origins[sender] >= ACCEPTED_PER_ORIGIN_MAX or not self._arrivals.spend(sender, now.mono):
            return
        parties = Parties(self._authority, self._node, self._hosts, None)
        engine = Engine(parties.trust(), first_id=first_id)
        connection = Connection(next(self._numbers), engine, parties, self._wake, now.mono)
        if connection.handle_datagrams(datagrams, source, now) and self._make_room():
            self._origins[sender] += 1
            self._handshaking[connection] = None
            self._routes[first_id] = connection
            self._enter(connection, _Entry(sender, {first_id}))

    def _make_room(self) -> bool:
        """Where a limit is reached, the oldest unfinished handshake or the longest unused connection goes."""
        full = self._origins.total() >= ACCEPTED_MAX
        if len(self._handshaking) >= HANDSHAKES_MAX or (full and self._handshaking):
            self._forget(next(iter(self._handshaking)))
        elif full:
            unused = [c for c in self.connections if not c.dialled and not c.in_use and not c.engine.failure]
            if not unused:
                return False
            min(unused, key=lambda connection: connection.used_at).close("the node has too many connections")
        return True

    def _enter(self, connection: Connection, entry: _Entry) -> None:
        self._entries[connection] = entry
        self._numbered[connection.number] = connection
        self._update_routes(connection, entry)
        self._due[connection] = None

    def _update_routes(self, connection: Connection, entry: _Entry) -> None:
        for connection_id, ours in connection.engine.routes:
            if ours:
                entry.ids.add(connection_id)
                self._routes[connection_id] = connection
            elif connection_id in entry.ids:
                entry.ids.remove(connection_id)
                del self._routes[connection_id]
        connection.engine.routes.clear()

    def _forget(self, connection: Connection) -> None:
        entry = self._entries.pop(connection)
        del self._numbered[connection.number]
        self._handshaking.pop(connection, None)
        for connection_id in entry.ids:
            del self._routes[connection_id]
        if entry.origin is not None:
            self._origins[entry.origin] -= 1
            if not self._origins[entry.origin]:
                del self._origins[entry.origin]


def _destination(datagram: bytes) -> bytes:
    if datagram[0] & 0x80:
        return datagram[6 : 6 + int.from_bytes(datagram[5:6])]
    return datagram[1 : 1 + CONNECTION_ID_BYTES]


def _is_initial(datagram: bytes) -> bool:
    """Whether this could begin a connection in QUIC version 1."""
    shaped = len(datagram) >= _INITIAL_BYTES_MIN and datagram[0] & 0xF0 == 0xC0
    return shaped and datagram[1:5] == b"\0\0\0\x01" and 8 <= datagram[5] <= 20
