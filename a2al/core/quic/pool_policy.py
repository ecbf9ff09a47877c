"""The rules of the connection pool: which connection takes a stream, and when to dial another.

`PoolPolicy` keeps the connections that we dialled. A `StreamRequest` is one caller's attempt to get a stream
that the peer answers. `a2al._net.pool.Pool` drives both.
"""

from attrs import Factory, define, frozen

from a2al.core.addresses import Address
from a2al.core.errors import A2ALError, InvalidIdentity
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.machine import Instant, Machine
from a2al.core.quic.connection import Connection, ConnectionPhase
from a2al.core.quic.stream import Stream
from a2al.core.quic.timeouts import ProgressTimeout

PER_PAIR_MAX = 16
IDLE_MAX = 256  # unused connections in the whole pool
LOOK_FOR_DIRECT_S = 120.0  # between dials that look for a direct path while a relayed one works
ATTEMPTS = 3  # streams for one request
ANSWER_TIMEOUT_S = 10.0  # without progress, of the request or of the answer

Pair = tuple[AID, AID]
"""An AID of ours, and the peer that it calls."""


@define(eq=False)
class SharedDial:
    """One dial of a peer, which everybody who needs a connection to that peer waits for."""

    local: AID
    peer: AID
    at: Address | None
    is_done: bool = False
    error: A2ALError | None = None


@frozen
class StartDial:
    """Dial the peer. Give the connection to `PoolPolicy.add`, and always call `handle_dial_ended`."""

    dial: SharedDial


@frozen
class PairChanged:
    """Whoever waits for a connection or a dial of this pair should look again."""

    pair: Pair


@frozen
class UseConnection:
    """Open a stream on this connection, write to it, and call `StreamRequest.handle_written`."""

    connection: Connection


@frozen
class StreamAccepted:
    """The stream is the one to use: the peer has answered on it, or no answer was due."""


@frozen
class StreamAbandoned:
    """Abort the stream, and drain the request again for the next attempt."""


@frozen
class DialFailed:
    """The request has failed, because the peer cannot be reached."""

    error: A2ALError


@frozen
class NeverAnswered:
    """The request has failed, because the peer answered none of its streams."""

    attempts: int
    reason: str


RequestOutput = UseConnection | StreamAccepted | StreamAbandoned | DialFailed | NeverAnswered


@define
class _PeerConnections:
    """The connections from one of our AIDs to one peer, oldest first, and the dial that is running."""

    connections: list[Connection] = Factory(list)
    dial: SharedDial | None = None
    dialled_at: float = 0.0

    @property
    def is_full(self) -> bool:
        return len(self.connections) >= PER_PAIR_MAX

    def choose(self, *, has_dialled: bool) -> Connection | None:
        """The newest that is free. One with little window left will do only if no better is to be had."""
        for connection in reversed(self.connections):
            if connection.is_free and (connection._has_spare_window or has_dialled or self.is_full):
                return connection
        return None

    def wants_direct(self, chosen: Connection, now: float) -> bool:
        """Whether to look for a direct path meanwhile, for later streams to take."""
        return not (chosen.is_direct or self.is_full) and now >= self.dialled_at + LOOK_FOR_DIRECT_S


class PoolPolicy(Machine[StartDial | PairChanged]):
    """The machine that keeps the connections that we dialled, and runs one dial at a time for each pair.

    Drain it after each call on it, and after each drain of one of its `StreamRequest` machines.
    """

    def __init__(self, verifier: DelegationVerifier) -> None:
        self._verifier = verifier
        self._pairs: dict[Pair, _PeerConnections] = {}
        self._outputs: list[StartDial | PairChanged] = []

    @property
    def deadline(self) -> None:
        """It has no timer. An unused connection closes itself."""
        return None

    def drain(self, now: Instant) -> list[StartDial | PairChanged]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def dial(self, local: AID, peer: AID, at: Address | None, now: Instant) -> SharedDial:
        """Start a dial of the peer, or join the one that is running."""
        pooled = self._pairs.setdefault((local, peer), _PeerConnections())
        if pooled.dial is None:
            pooled.dial = SharedDial(local, peer, at)
            pooled.dialled_at = now.mono
            self._outputs.append(StartDial(pooled.dial))
        return pooled.dial

    def add(self, dial: SharedDial, connection: Connection) -> bool:
        """Take a dial's connection. If it cannot carry a stream, close it and return False.

        The idle connections that it replaces are closed, and so are the pool's longest unused.
        """
        if not connection.is_free:
            connection.close("the connection takes no streams")
            return False
        pooled = self._pairs[dial.local, dial.peer]
        idle = [one for others in self._pairs.values() for one in others.connections if not one._in_use]
        idle.sort(key=lambda one: one.used_at, reverse=True)
        replaced = [one for one in idle if one in pooled.connections]
        pooled.connections.append(connection)
        for surplus in idle[IDLE_MAX:] + replaced:
            surplus.close("the connection is unused")
        return True

    def retire_all(self, local: AID) -> None:
        """Make an AID's next streams go on new connections. Open streams go on."""
        for (owner, _), pooled in list(self._pairs.items()):
            if owner == local:
                for connection in list(pooled.connections):
                    self._retire(connection)

    def handle_dial_ended(self, dial: SharedDial, error: A2ALError | None) -> None:
        pair = (dial.local, dial.peer)
        pooled = self._pairs[pair]
        dial.is_done = True
        dial.error = error
        pooled.dial = None
        for connection in pooled.connections:
            connection._wake_streams()  # a request on a silent connection may be waiting for this dial
        self._report_change(pair)

    def handle_streams_available(self, connection: Connection) -> None:
        pair = (connection.local, connection.peer.aid)
        if pair in self._pairs:
            self._outputs.append(PairChanged(pair))

    def handle_closed(self, connection: Connection) -> None:
        """Take the close of any connection, whether or not it is in this pool."""
        if connection.dialled and connection.is_verified:
            self._retire(connection)

    def _choose(self, pair: Pair, now: Instant, *, has_dialled: bool) -> Connection | None:
        """Pick a connection for a new stream, retiring any whose peer's key is no longer valid."""
        while pooled := self._pairs.get(pair):
            chosen = pooled.choose(has_dialled=has_dialled)
            # With none free, all are checked: busy ones to an old key must not keep a new one out.
            for connection in [chosen] if chosen else pooled.connections:
                if not self._has_current_key(connection, now):
                    self._retire(connection)
                    break
            else:
                return chosen
        return None

    def _is_full(self, pair: Pair) -> bool:
        return pair in self._pairs and self._pairs[pair].is_full

    def _has_current_key(self, connection: Connection, now: Instant) -> bool:
        try:
            self._verifier.check_current(connection.peer, now.wall)
        except InvalidIdentity:
            return False
        return True

    def _retire(self, connection: Connection) -> None:
        """Take a connection out of the pool. It closes itself once it has been unused for long enough."""
        pair = (connection.local, connection.peer.aid)
        pooled = self._pairs.get(pair)
        if pooled and connection in pooled.connections:
            pooled.connections.remove(connection)
            self._report_change(pair)

    def _report_change(self, pair: Pair) -> None:
        self._outputs.append(PairChanged(pair))
        pooled = self._pairs[pair]
        if not pooled.connections and pooled.dial is None:
            del self._pairs[pair]


class StreamRequest(Machine[RequestOutput]):
    """The machine that gets one caller a stream which the peer answers, in up to `ATTEMPTS` tries.

    Silence is not death: a peer that has restarted ignores our old connection, but so does one whose event
    loop is busy. So on silence we dial again, and abandon the stream only if the new connection succeeds
    while the old one is still silent. The peer is then there, and no longer knows the old one.

    A drain gives at most one output. After none, drain it again on `PairChanged` while it has no stream, and
    otherwise on the stream's `StreamReady` or at `deadline`.
    """

    def __init__(self, policy: PoolPolicy, local: AID, peer: AID, at: Address | None = None) -> None:
        self.pair = (local, peer)
        self._policy = policy
        self._at = at
        self._attempts = 0
        self._dial: SharedDial | None = None  # the one that this step of this attempt has waited for
        self._connection: Connection | None = None
        self._stream: Stream | None = None
        self._is_answer_due = False
        self._timeout: ProgressTimeout | None = None

    @property
    def deadline(self) -> float | None:
        return self._timeout.deadline if self._timeout else None

    def handle_written(self, stream: Stream) -> None:
        """Take the new stream, before what is written on it has been sent. It may have nothing written."""
        self._stream = stream
        self._is_answer_due = stream.unsent > 0

    def drain(self, now: Instant) -> list[RequestOutput]:
        connection = self._connection
        stream = self._stream
        if connection is not None and stream is not None:
            output = self._check_answer(connection, stream, now)
            if output is not None:
                stream.set_awaited(False)
                self._stream = self._dial = self._timeout = None
        elif connection is not None and self._attempts >= ATTEMPTS:
            output = NeverAnswered(self._attempts, connection.failure or "it was silent")
        else:
            output = self._find_connection(now)
        return [] if output is None else [output]

    def _find_connection(self, now: Instant) -> RequestOutput | None:
        policy = self._policy
        connection = policy._choose(self.pair, now, has_dialled=self._dial is not None)
        if connection is None:
            if self._dial and self._dial.error:
                return DialFailed(self._dial.error)
            if not policy._is_full(self.pair):
                self._dial = self._start_dial(now)
            return None
        if policy._pairs[self.pair].wants_direct(connection, now.mono):
            self._start_dial(now)
        self._connection = connection
        self._attempts += 1
        self._dial = None
        return UseConnection(connection)

    def _check_answer(self, connection: Connection, stream: Stream, now: Instant) -> RequestOutput | None:
        if not self._is_answer_due:
            return StreamAccepted()
        if stream.readable:
            # A reset on a living connection is an answer too. A fault that came with its death is not.
            is_answered = stream.received or stream.ended or connection._phase is ConnectionPhase.OPEN
            return StreamAccepted() if is_answered else StreamAbandoned()
        if self._timeout is None:
            self._timeout = ProgressTimeout(ANSWER_TIMEOUT_S, connection, stream, now.mono)
            stream.set_awaited(True)
        if not connection._is_silent:
            self._dial = None
        elif self._dial is None:
            self._dial = self._start_dial(now)
        elif self._dial.error:
            return DialFailed(self._dial.error)
        elif self._dial.is_done:
            return StreamAbandoned()
        if not self._timeout.check(now.mono):
            self._policy._retire(connection)
            return StreamAbandoned()
        return None

    def _start_dial(self, now: Instant) -> SharedDial:
        local, peer = self.pair
        return self._policy.dial(local, peer, self._at, now)
