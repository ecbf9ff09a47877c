"""All the QUIC connections of one node as a machine: routing datagrams, admitting diallers, and timers."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count, groupby
from typing import final

from attrs import Factory, define

from a2al.core.addresses import Address, Path, origin
from a2al.core.bounded import FairQueue, RateLimiter
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer
from a2al.core.identity.verifier import DelegationVerifier, WalletChecks
from a2al.core.machine import Instant
from a2al.core.quic.connection import Connection, Phase
from a2al.core.quic.engine.engine import CONNECTION_ID_BYTES, DATAGRAM_BYTES, LARGE_DATAGRAM_BYTES, Engine
from a2al.core.quic.engine.retry import RetryTokens
from a2al.core.quic.events import Output, Transmit
from a2al.core.quic.inbound_limits import InboundLimits
from a2al.core.quic.tls_identities import LocalIdentity, MayCheck, TlsIdentities

DIALLERS_WAITING_MAX = 256
ACCEPTS_AT_ONCE = 4  # each costs a signature and a key exchange, and open connections must not wait for many

_INITIAL_SIZES = range(1200, 2049)
_LARGE_SIZES = 1021
_FLIGHT_MAX = 4  # datagrams in a dialler's first flight
_NEVER = float("inf")


def is_quic(datagram: bytes) -> bool:
    """QUIC shares its port with the DHT, whose datagrams never have this bit."""
    return bool(datagram and datagram[0] & 0x40)


@define
class _Entry:
    ids: set[bytes] = Factory(set)
    armed_at: float = _NEVER


@final
class QuicEndpoint:
    """After any call on it, a connection or a stream, carry out what `drain` returns.

    While `has_work` is true there is more to drain. Call `handle_timeout` at `deadline`.
    `carries_large` says to which addresses large datagrams may be offered, from our own `port`.
    `overhead_bytes` is what will be added to each on its way out.
    """

    def __init__(
        self,
        node: Signer,
        *,
        authority: DelegationVerifier | None = None,
        carries_large: Callable[[Address], bool] = lambda address: False,
        port: int = 0,
        overhead_bytes: int = 0,
    ) -> None:
        self._overhead_bytes = overhead_bytes
        self._port = port
        self._carries_large = carries_large
        self._authority = authority or DelegationVerifier()
        self._node = LocalIdentity(node)
        self._hosts = {node.aid: self._node}
        self._entries: dict[Connection, _Entry] = {}
        self._routes: dict[bytes, Connection] = {}
        self._due: dict[Connection, None] = {}
        self._timers: list[tuple[float, int]] = []  # a heap; one counts if it is its connection's `armed_at`
        self._numbered: dict[int, Connection] = {}
        self._numbers = count(1)
        self._occupancy = InboundLimits()
        self._retries = RetryTokens(node.key.seed)
        self._challenges: list[Output] = []
        self._diallers: FairQueue[tuple[list[bytes], Path, bytes | None]] = FairQueue(DIALLERS_WAITING_MAX)
        self._offers = RateLimiter(
            per_s=2, burst=32
        )  # the peer names the address, and each may draw 12 KB to it
        self._wallet_checks = WalletChecks(self._authority)

    @property
    def connections(self) -> list[Connection]:
        return [connection for connection in self._entries if connection.phase is Phase.OPEN]

    @property
    def has_work(self) -> bool:
        """Whether `drain` has more to do."""
        return bool(self._due or self._challenges or self._diallers)

    @property
    def deadline(self) -> float | None:
        """When to call `handle_timeout`, on the monotonic clock."""
        return self._timers[0][0] if self._timers else None

    def hosts(self, aid: AID) -> bool:
        return aid in self._hosts

    def host(self, signer: Signer) -> None:
        """Answer for this AID, and dial as it. Connections made with an earlier key of its are left open."""
        self._hosts[signer.aid] = LocalIdentity(signer)

    def unhost(self, aid: AID) -> None:
        del self._hosts[aid]
        for connection in self._entries:
            if connection.local == aid:
                connection.close("the agent was removed")

    def dial(
        self, local: AID, peer: AID, address: Address, now: Instant, *, relayed: bool = False
    ) -> Connection:
        """Begin a connection, which ends in `Welcomed` or `Closed`."""
        connection = self._connect(local, peer, Path(address, relayed), now, dialled=True)
        self._enter(connection, _Entry())
        return connection

    def offer(self, local: AID, peer: AID, path: Path, now: Instant) -> Connection | None:
        """Begin a connection for a peer that is calling us, which it may then use as if it had dialled."""
        sender = origin(path.address)
        if not (self._offers.spend(sender, now.mono) and self._occupancy.admits(sender, now.mono)):
            return None
        connection = self._connect(local, peer, path, now, dialled=False)
        if not self._occupancy.enter(connection, sender):
            connection.release()
            return None
        self._enter(connection, _Entry())
        return connection

    def close(self, reason: str) -> None:
        """End every connection. The peers are told the reason."""
        self._diallers = FairQueue(DIALLERS_WAITING_MAX)
        for connection in self._entries:
            connection.close(reason)

    def handle_datagrams(
        self, datagrams: list[bytes], source: Address, now: Instant, *, relayed: bool = False
    ) -> None:
        """Take some from one sender, for each of which `is_quic` is true."""
        for connection_id, run in groupby(datagrams, _destination):
            if connection := self._routes.get(connection_id):
                if connection.relayed == relayed:
                    connection.handle_datagrams(list(run), source, now)
                    self._due[connection] = None
            elif initials := [datagram for datagram in run if _is_initial(datagram)]:
                self._screen(initials[:_FLIGHT_MAX], Path(source, relayed), now)

    def handle_timeout(self, now: Instant) -> None:
        """Do whatever is due."""
        while self._timers and self._timers[0][0] <= now.mono:
            armed_at, number = heapq.heappop(self._timers)
            if (connection := self._numbered.get(number)) and self._entries[connection].armed_at == armed_at:
                self._entries[connection].armed_at = _NEVER
                connection.handle_timeout(now.mono, late_s=now.mono - armed_at)
                self._due[connection] = None

    def drain(self, now: Instant) -> list[Output]:
        """What is to be done, and what has happened, since the last call."""
        if self._diallers:
            for dialler in self._diallers.take(ACCEPTS_AT_ONCE):
                self._accept(*dialler, now)
        outputs, self._challenges = self._challenges, []
        due, self._due = self._due, {}
        for connection in due:
            if (entry := self._entries.get(connection)) is None:
                continue
            connection.step(now.mono, outputs)
            if connection.engine.routes:
                self._update_routes(connection, entry)
            if connection.phase is Phase.OPEN:
                self._occupancy.handshaking.pop(connection, None)
            if connection.phase is Phase.CLOSED:
                self._forget(connection)
                continue
            self._occupancy.weigh(connection)
            if (deadline := connection.deadline) < entry.armed_at:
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

    def _screen(self, datagrams: list[bytes], path: Path, now: Instant) -> None:
        before_retry = self._retries.first_id(datagrams[0], path.address, now.wall)
        if before_retry is not None or self._occupancy.takes_on_trust(now.mono):
            self._diallers.offer(origin(path.address), (datagrams, path, before_retry))
        elif challenge := self._retries.challenge(datagrams[0], path.address, now.wall):
            self._challenges.append(Transmit([challenge], *path))

    def _accept(self, datagrams: list[bytes], path: Path, before_retry: bytes | None, now: Instant) -> None:
        id, sender = _destination(datagrams[0]), origin(path.address)
        if id in self._routes:  # an earlier datagram of this dialler's was waiting too
            self.handle_datagrams(datagrams, path.address, now, relayed=path.relayed)
        elif self._occupancy.admits(sender, now.mono):
            parties = TlsIdentities(self._authority, self._node, self._hosts, None, self._rationed(sender))
            size = self._size_to_offer(path)
            engine = Engine(parties.trust(), first_id=id, before_retry=before_retry, offered_bytes=size)
            connection = self._make(engine, parties, path, now, dialled=False)
            is_real = connection.handle_datagrams(datagrams, path.address, now)
            if is_real and self._occupancy.enter(connection, sender):
                self._routes[id] = connection
                self._enter(connection, _Entry({id}))
            else:
                connection.release()

    def _connect(self, local: AID, peer: AID, path: Path, now: Instant, *, dialled: bool) -> Connection:
        may_check = None if dialled else self._rationed(origin(path.address))
        parties = TlsIdentities(self._authority, self._hosts[local], self._hosts, peer, may_check)
        engine = Engine(parties.trust(), server_name=str(peer), offered_bytes=self._size_to_offer(path))
        engine.connect(path.address, now.mono)
        return self._make(engine, parties, path, now, dialled=dialled)

    def _make(
        self, engine: Engine, parties: TlsIdentities, path: Path, now: Instant, *, dialled: bool
    ) -> Connection:
        parts = next(self._numbers), engine, parties, self._wake, self._occupancy.lend, now.mono
        return Connection(*parts, dialled=dialled, relayed=path.relayed)

    def _size_to_offer(self, path: Path) -> int:
        """It depends on both ports, so the two ends disagree if a proxy, which may cut it, lies between."""
        if path.relayed or not self._carries_large(path.address):
            return DATAGRAM_BYTES - self._overhead_bytes
        return LARGE_DATAGRAM_BYTES - self._overhead_bytes - (self._port + path.address[1]) % _LARGE_SIZES

    def _rationed(self, sender: str) -> MayCheck:
        return partial(self._wallet_checks.allows, sender)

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
        self._occupancy.leave(connection)
        for connection_id in entry.ids:
            del self._routes[connection_id]


def _destination(datagram: bytes) -> bytes:
    if datagram[0] & 0x80:
        return datagram[6 : 6 + int.from_bytes(datagram[5:6])]
    return datagram[1 : 1 + CONNECTION_ID_BYTES]


def _is_initial(datagram: bytes) -> bool:
    """Whether this could begin a connection in QUIC version 1."""
    shaped = len(datagram) in _INITIAL_SIZES and datagram[0] & 0xF0 == 0xC0
    return shaped and datagram[1:5] == b"\0\0\0\x01" and 8 <= datagram[5] <= 20
