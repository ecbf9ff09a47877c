"""The QUIC endpoint of a node, which routes datagrams to connections, accepts diallers and keeps timers."""

import heapq
from collections.abc import Callable
from functools import partial
from itertools import count, groupby
from typing import NamedTuple

from attrs import Factory, define

from a2al.core import arguments
from a2al.core.addresses import Address, Path, check_ip_address, origin
from a2al.core.bounded import FairQueue, RateLimiter
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier, WalletProofLimiter
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant, Machine
from a2al.core.quic.certificates import LocalIdentity, MayCheck, TlsIdentities
from a2al.core.quic.connection import Connection, ConnectionPhase
from a2al.core.quic.engine.engine import CONNECTION_ID_BYTES, DATAGRAM_BYTES, LARGE_DATAGRAM_BYTES, Engine
from a2al.core.quic.engine.retry import RetryTokens
from a2al.core.quic.events import Output, Transmit
from a2al.core.quic.inbound_limits import InboundLimits

DIALLERS_WAITING_MAX = 256
ACCEPTS_AT_ONCE = 4  # each costs a signature and a key exchange, and open connections must not wait for many

_INITIAL_SIZES = range(1200, 2049)
_LARGE_SIZES = 1021  # how many different sizes of large datagram are offered
_FLIGHT_MAX = 4  # datagrams in a dialler's first flight
_NEVER = float("inf")


def is_quic(datagram: bytes) -> bool:
    """Tell whether a datagram is QUIC's. QUIC shares its port with the DHT and with STUN.

    Args:
        datagram: A datagram as it arrived.

    Returns:
        Whether it has QUIC's fixed bit, which the others never have.
    """
    return bool(datagram and datagram[0] & 0x40)


@define
class _ConnectionState:
    """What the endpoint keeps for a connection: the ids that route to it, and when its timer is set for."""

    ids: set[bytes] = Factory(set)
    armed_at: float = _NEVER


class _WaitingDialler(NamedTuple):
    """The first datagrams of a peer whose handshake has not been begun."""

    datagrams: list[bytes]
    path: Path
    before_retry: bytes | None  # the connection id that it began with, if it has answered a Retry


class QuicEndpoint(Machine[Output]):
    """The state machine for all the QUIC connections on one port.

    After any call on it, on a connection or on a stream, carry out what `drain` returns, and go on while
    `has_work` is true. Call `handle_timeout` at `deadline`.

    Args:
        node: The node's own signer. It answers a dialler that names no AID, or an unknown one.
        authority: What verifies peers' delegations. Share one with the DHT, so that a key which is known to
            be superseded is refused here too.
        carries_large: Says whether datagrams of up to 32 KB can reach an address, as on loopback.
        port: Our own port. It matters only for large datagrams, whose size depends on both ends' ports.
        overhead_bytes: How much the driver adds to each datagram on its way out.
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
        arguments.instance(node, "node", Signer)
        self._overhead_bytes = overhead_bytes
        self._port = port
        self._carries_large = carries_large
        self._verifier = authority or DelegationVerifier()
        self._node = LocalIdentity(node)
        self._identities = {node.aid: self._node}
        self._states: dict[Connection, _ConnectionState] = {}
        self._routes: dict[bytes, Connection] = {}
        self._due: dict[Connection, None] = {}
        self._timers: list[tuple[float, int]] = []  # a heap; one counts if it is its connection's `armed_at`
        self._numbered: dict[int, Connection] = {}
        self._numbers = count(1)
        self._limits = InboundLimits()
        self._retry_tokens = RetryTokens(node.key.seed)
        self._challenges: list[Output] = []
        self._diallers: FairQueue[_WaitingDialler] = FairQueue(DIALLERS_WAITING_MAX)
        self._has_diallers = False  # `has_work` is read at every write, and this is quicker than the queue
        # The peer names the address, and each offer may send 12 KB to it.
        self._offer_limiter = RateLimiter(per_s=2, burst=32)
        self._wallet_checks = WalletProofLimiter(self._verifier)

    @property
    def connections(self) -> list[Connection]:
        """The connections that are open: welcomed, and not yet closed."""
        return [connection for connection in self._states if connection._phase is ConnectionPhase.OPEN]

    @property
    def has_work(self) -> bool:
        """Whether `drain` has more to do."""
        return bool(self._due or self._challenges or self._has_diallers)

    @property
    def deadline(self) -> float | None:
        """When to call `handle_timeout`, on the monotonic clock, or None if no timer is set."""
        return self._timers[0][0] if self._timers else None

    def hosts(self, aid: AID) -> bool:
        """Tell whether this endpoint answers for an AID.

        Args:
            aid: Any AID.
        """
        return aid in self._identities

    def host(self, signer: Signer) -> None:
        """Answer for one more AID, and be able to dial as it.

        Args:
            signer: The AID's signer. It replaces any earlier one, whose connections are left open.
        """
        arguments.instance(signer, "signer", Signer)
        self._identities[signer.aid] = LocalIdentity(signer)

    def unhost(self, aid: AID) -> None:
        """Stop answering for an AID, and close its connections.

        Args:
            aid: An AID that was given to `host`.

        Raises:
            KeyError: The endpoint does not answer for it.
        """
        del self._identities[aid]
        for connection in self._states:
            if connection.local == aid:
                connection.close("the agent was removed")

    def dial(
        self, local: AID, peer: AID, address: Address, now: Instant, *, relayed: bool = False
    ) -> Connection:
        """Begin a connection to a peer.

        Args:
            local: The AID to dial as: the node's, or one that was given to `host`.
            peer: The AID that must answer.
            address: The peer's IP address and port.
            now: The current time.
            relayed: Whether its datagrams are to go through our relay.

        Returns:
            The connection, for which `Welcomed` or `Closed` will be reported.

        Raises:
            KeyError: The endpoint does not answer for `local`.
            ValueError: `address` has a host's name in place of an IP address.
        """
        connection = self._connect(local, peer, Path(address, relayed), now, dialled=True)
        self._register(connection, _ConnectionState())
        return connection

    def offer(self, local: AID, peer: AID, path: Path, now: Instant) -> Connection | None:
        """Begin a connection to a peer that is calling us, as our half of a hole punch.

        We are QUIC's client, but the peer may use the connection as if it had dialled.

        Args:
            local: The AID that is being called.
            peer: The caller.
            path: The way to the caller.
            now: The current time.

        Returns:
            The connection, for which `Greeted` or `Closed` will be reported. None if a limit forbids it.

        Raises:
            KeyError: The endpoint does not answer for `local`.
        """
        sender = origin(path.address)
        if not (self._offer_limiter.try_acquire(sender, now.mono) and self._limits.admits(sender, now.mono)):
            return None
        connection = self._connect(local, peer, path, now, dialled=False)
        if not self._limits.add(connection, sender):
            connection._release()
            return None
        self._register(connection, _ConnectionState())
        return connection

    def close(self, reason: str) -> None:
        """End every connection. Drain once more, so that the peers hear of it.

        Args:
            reason: What the peers are told.
        """
        self._diallers = FairQueue(DIALLERS_WAITING_MAX)
        self._has_diallers = False
        for connection in self._states:
            connection.close(reason)

    def handle_datagrams(
        self, datagrams: list[bytes], source: Address, now: Instant, *, relayed: bool = False
    ) -> None:
        """Take datagrams from one sender. Any that is malformed or forged is dropped.

        Args:
            datagrams: Datagrams for which `is_quic` is true, in the order of their arrival.
            source: The sender's address.
            now: The current time.
            relayed: Whether they came through our relay.
        """
        if isinstance(datagrams, bytes):
            raise TypeError("`datagrams` is a list of datagrams, not one datagram.")
        for connection_id, run in groupby(datagrams, _destination):
            if connection := self._routes.get(connection_id):
                if connection._relayed == relayed:
                    connection._handle_datagrams(list(run), source, now)
                    self._due[connection] = None
            elif initials := [datagram for datagram in run if _is_initial(datagram)]:
                self._screen(initials[:_FLIGHT_MAX], Path(source, relayed), now)

    def handle_timeout(self, now: Instant) -> None:
        """Act on the timers that are due. Calling it early does no harm.

        Args:
            now: The current time.
        """
        while self._timers and self._timers[0][0] <= now.mono:
            armed_at, number = heapq.heappop(self._timers)
            connection = self._numbered.get(number)
            if connection and self._states[connection].armed_at == armed_at:
                self._states[connection].armed_at = _NEVER
                connection._handle_timeout(now.mono, late_s=now.mono - armed_at)
                self._due[connection] = None

    def drain(self, now: Instant) -> list[Output]:
        """Do the work that is waiting.

        Args:
            now: The current time.

        Returns:
            What the driver is to do, and what has happened since the last call.
        """
        if self._has_diallers:
            for dialler in self._diallers.take(ACCEPTS_AT_ONCE):
                self._accept(dialler, now)
            self._has_diallers = bool(self._diallers)
        outputs, self._challenges = self._challenges, []
        due, self._due = self._due, {}
        for connection in due:
            state = self._states.get(connection)
            if state is None:
                continue
            connection._step(now.mono, outputs)
            if connection._engine.routes:
                self._update_routes(connection, state)
            if connection._phase is ConnectionPhase.CLOSED:
                self._forget(connection, now)
                continue
            if connection._is_called:
                self._limits.handle_stepped(connection)
            deadline = connection._deadline
            if deadline < state.armed_at:  # a later one is set when the present timer goes off
                self._arm(connection, state, deadline)
        return outputs

    def _wake(self, connection: Connection) -> None:
        self._due[connection] = None

    def _arm(self, connection: Connection, state: _ConnectionState, deadline: float) -> None:
        state.armed_at = deadline
        heapq.heappush(self._timers, (deadline, connection._number))
        if len(self._timers) > 4 * len(self._states) + 64:  # mostly timers that an earlier one has replaced
            self._timers = sorted(
                (its.armed_at, one._number) for one, its in self._states.items() if its.armed_at < _NEVER
            )

    def _screen(self, datagrams: list[bytes], path: Path, now: Instant) -> None:
        """Queue a new dialler, or under load make it prove its address first."""
        before_retry = self._retry_tokens.first_id(datagrams[0], path.address, now.wall)
        if before_retry is not None or self._limits.allows_unproven(now.mono):
            self._diallers.offer(origin(path.address), _WaitingDialler(datagrams, path, before_retry))
            self._has_diallers = bool(self._diallers)
        elif challenge := self._retry_tokens.challenge(datagrams[0], path.address, now.wall):
            self._challenges.append(Transmit([challenge], path.address, path.relayed))

    def _accept(self, dialler: _WaitingDialler, now: Instant) -> None:
        datagrams, path, before_retry = dialler
        first_id = _destination(datagrams[0])
        sender = origin(path.address)
        if first_id in self._routes:  # an earlier datagram of this dialler's was waiting too
            self.handle_datagrams(datagrams, path.address, now, relayed=path.relayed)
        elif self._limits.admits(sender, now.mono):
            may_check = self._proof_limiter(sender)
            identities = TlsIdentities(
                self._verifier, self._node, self._identities, None, may_check, self._issue_ticket()
            )
            size = self._size_to_offer(path)
            engine = Engine(
                identities.trust(), first_id=first_id, before_retry=before_retry, offered_bytes=size
            )
            connection = self._make(engine, identities, path, now, dialled=False)
            is_real = connection._handle_datagrams(datagrams, path.address, now)
            if is_real and self._limits.add(connection, sender):
                self._routes[first_id] = connection
                self._register(connection, _ConnectionState({first_id}))
            else:
                connection._release()

    def _issue_ticket(self) -> bytes:
        """Make our ticket for a new connection. With an empty one, it cannot be two-way."""
        return b""

    def _connect(
        self, local: AID, peer: AID, path: Path, now: Instant, *, dialled: bool, ticket: bytes = b""
    ) -> Connection:
        arguments.instance(local, "local", AID)
        arguments.instance(peer, "peer", AID)
        arguments.instance(now, "now", Instant)
        check_ip_address(path.address, "address")
        may_check = None if dialled else self._proof_limiter(origin(path.address))
        ours = self._identities[local]
        identities = TlsIdentities(self._verifier, ours, self._identities, peer, may_check, ticket)
        engine = Engine(identities.trust(), server_name=str(peer), offered_bytes=self._size_to_offer(path))
        engine.connect(path.address, now.mono)
        return self._make(engine, identities, path, now, dialled=dialled)

    def _make(
        self, engine: Engine, identities: TlsIdentities, path: Path, now: Instant, *, dialled: bool
    ) -> Connection:
        return Connection(
            number=next(self._numbers),
            engine=engine,
            identities=identities,
            wake=self._wake,
            lend=self._limits.lend,
            now=now.mono,
            dialled=dialled,
            relayed=path.relayed,
        )

    def _size_to_offer(self, path: Path) -> int:
        """Choose the size of datagram to offer. A large size is used only if both ends offer the same.

        It depends on both ports, so the ends disagree if a proxy, which may cut datagrams, lies between.
        """
        if path.relayed or not self._carries_large(path.address):
            return DATAGRAM_BYTES - self._overhead_bytes
        return LARGE_DATAGRAM_BYTES - self._overhead_bytes - (self._port + path.address[1]) % _LARGE_SIZES

    def _proof_limiter(self, sender: str) -> MayCheck:
        return partial(self._wallet_checks.allows, sender)

    def _register(self, connection: Connection, state: _ConnectionState) -> None:
        self._states[connection] = state
        self._numbered[connection._number] = connection
        self._update_routes(connection, state)
        self._due[connection] = None

    def _update_routes(self, connection: Connection, state: _ConnectionState) -> None:
        for connection_id, ours in connection._engine.routes:
            if ours:
                state.ids.add(connection_id)
                self._routes[connection_id] = connection
            elif connection_id in state.ids:
                state.ids.remove(connection_id)
                del self._routes[connection_id]
        connection._engine.routes.clear()

    def _forget(self, connection: Connection, now: Instant) -> None:
        state = self._states.pop(connection)
        del self._numbered[connection._number]
        self._limits.remove(connection)
        for connection_id in state.ids:
            del self._routes[connection_id]


def _destination(datagram: bytes) -> bytes:
    """Read the connection id that a datagram is for."""
    if datagram[0] & 0x80:  # a long header, which gives the id's length
        return datagram[6 : 6 + int.from_bytes(datagram[5:6])]
    return datagram[1 : 1 + CONNECTION_ID_BYTES]


def _is_initial(datagram: bytes) -> bool:
    """Whether this could begin a connection in QUIC version 1."""
    is_initial_packet = len(datagram) in _INITIAL_SIZES and datagram[0] & 0xF0 == 0xC0
    return is_initial_packet and datagram[1:5] == b"\0\0\0\x01" and 8 <= datagram[5] <= 20
