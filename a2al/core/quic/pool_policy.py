"""The rules of the connection pool: which connection takes a stream, and when to dial another.

`a2al._net.pool.Pool` drives `PoolPolicy`, and a `StreamRequest` for each caller.
"""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from attrs import Factory, define, frozen

from a2al.core.addresses import Address
from a2al.core.bounded import LruCache
from a2al.core.errors import A2ALError, InvalidIdentity
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.machine import Instant, Machine
from a2al.core.quic.connection import Connection

PER_PAIR_MAX = 16  # connections dialled for one kind of traffic
IDLE_MAX = 256  # unused connections that we dialled, in the whole pool
IDLE_PER_ADDRESS_MAX = 128  # half of what a node accepts from one origin, so its other agents can be dialled
SHARED_STREAMS_MAX = 50  # open on a connection, of its 100, beyond which it is left to its own traffic
LOOK_FOR_DIRECT_S = 120.0  # between dials that look for a direct path while a relayed one works
KEY_CHECK_LASTS_S = 120.0  # and one that is in use is renewed after half of that
KEY_CHECKS_REMEMBERED = 4096

Pair = tuple[AID, AID]
"""An AID of ours, and the peer that it calls."""


class Traffic(Enum):
    """The kinds of stream that must not be able to hold each other up."""

    CALLS = auto()
    MESSAGES = auto()
    ROOMS = auto()
    OBJECTS = auto()


@define(eq=False)
class SharedDial:
    """One dial of a peer, which everybody who needs a connection to that peer waits for."""

    local: AID
    peer: AID
    traffic: Traffic
    at: Address | None
    is_done: bool = False
    error: A2ALError | None = None


@frozen
class StartDial:
    """Dial the peer. Give the connection to `PoolPolicy.add`, and always call `handle_dial_ended`."""

    dial: SharedDial


@frozen
class CheckKey:
    """Search for the peer's record, which may show a newer key. Then call `handle_key_checked`."""

    peer: AID


@frozen
class PairChanged:
    """Whoever waits for a connection or a dial of this pair should look again."""

    pair: Pair


PoolOutput = StartDial | CheckKey | PairChanged


@define
class _PeerConnections:
    """The connections between one of our AIDs and one peer, and the dial that is running.

    They are in order, oldest first, each with the traffic that it was dialled for. That is None if the peer
    dialled it.
    """

    connections: dict[Connection, Traffic | None] = Factory(dict)
    dial: SharedDial | None = None
    dialled_at: float = 0.0

    def is_full(self, traffic: Traffic) -> bool:
        return list(self.connections.values()).count(traffic) >= PER_PAIR_MAX

    def choose(
        self, traffic: Traffic, is_key_checked: Callable[[Connection], bool], *, has_dialled: bool
    ) -> Connection | None:
        """The newest that is free and has room to spare, or failing a new one, any that is free.

        Where each stream has its own credit, none can stall another, so any traffic may use the connection.
        """
        for connection, dialled_for in reversed(self.connections.items()):
            streams = connection._streams
            is_own = dialled_for is traffic
            if not (connection.dialled or is_key_checked(connection) or has_dialled):
                continue
            if (is_own or streams.has_stream_credit) and connection.is_free:
                has_room = streams.has_spare_window and (is_own or streams.own_count < SHARED_STREAMS_MAX)
                if has_room or has_dialled or self.is_full(traffic):
                    return connection
        return None


class PoolPolicy(Machine[PoolOutput]):
    """The machine that keeps the connections on which we may open streams, and runs one dial for each pair.

    Those are the ones that it has had dialled, and the two-way ones that peers have. Drain it after each call
    on it, and after each drain of one of its `StreamRequest` machines.

    A dial looks for the peer's newest record. So a connection that the peer dialled is preferred to a dial
    only after a recent search, or the thief of a key that has been rotated away could draw our calls.
    """

    def __init__(self, verifier: DelegationVerifier) -> None:
        self._verifier = verifier
        self._pairs: dict[Pair, _PeerConnections] = {}
        self._two_way: set[Connection] = set()  # those that have been pooled, even if they are retired now
        self._key_checked_at: LruCache[AID, float] = LruCache(KEY_CHECKS_REMEMBERED)
        self._checking: set[AID] = set()
        self._outputs: list[PoolOutput] = []

    @property
    def deadline(self) -> None:
        """It has no timer. An unused connection closes itself."""
        return None

    def drain(self, now: Instant) -> list[PoolOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def dial(self, pair: Pair, traffic: Traffic, at: Address | None, now: Instant) -> SharedDial:
        """Start a dial of the peer, or join the one that is running."""
        pooled = self._pairs.setdefault(pair, _PeerConnections())
        if pooled.dial is None:
            pooled.dial = SharedDial(*pair, traffic, at)
            pooled.dialled_at = now.mono
            self._outputs.append(StartDial(pooled.dial))
        return pooled.dial

    def add(self, dial: SharedDial, connection: Connection) -> bool:
        """Take a dial's connection, once it is welcomed. If it takes no streams, close it and return False.

        The idle connections that it replaces are closed, and so are the pool's longest unused.
        """
        pooled = self._pairs[dial.local, dial.peer]
        if connection not in self._two_way:
            if not connection.is_free:
                connection.close("the connection takes no streams")
                return False
            pooled.connections[connection] = dial.traffic
        elif connection in pooled.connections:  # it is to be chosen before the dial's other handshakes
            pooled.connections[connection] = pooled.connections.pop(connection)
        dialled = [one for others in self._pairs.values() for one in others.connections if one.dialled]
        idle = [one for one in dialled if not one._in_use and one is not connection]
        idle.sort(key=lambda one: one.used_at, reverse=True)
        is_for_all = connection._streams.has_stream_credit
        replaced = [
            one for one, traffic in pooled.connections.items() if is_for_all or traffic is dial.traffic
        ]
        same_node = [one for one in idle if one.address == connection.address]
        excess = idle[IDLE_MAX:] + same_node[IDLE_PER_ADDRESS_MAX:]
        for surplus in excess + [one for one in idle if one in replaced]:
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

    def handle_streams_available(self, connection: Connection, now: Instant) -> None:
        """Take any connection's `StreamsAvailable`. A two-way one joins the pool at its first."""
        pair = (connection.local, connection.peer.aid)
        if connection.is_two_way and connection not in self._two_way:
            self._two_way.add(connection)
            pooled = self._pairs.setdefault(pair, _PeerConnections(dialled_at=now.mono))
            dial = pooled.dial if connection.dialled else None
            pooled.connections[connection] = dial.traffic if dial else None
        if pair in self._pairs:
            self._outputs.append(PairChanged(pair))

    def check_key(self, peer: AID) -> None:
        """Have the network searched for a newer key of the peer's, unless that is being done."""
        if peer not in self._checking:
            self._checking.add(peer)
            self._outputs.append(CheckKey(peer))

    def handle_key_checked(self, peer: AID, now: Instant) -> None:
        """The search of a `CheckKey` has ended, and the verifier knows of any newer key that it found."""
        self._checking.discard(peer)
        self._key_checked_at.put(peer, now.mono)
        self._outputs += [PairChanged(pair) for pair in self._pairs if pair[1] == peer]

    def handle_closed(self, connection: Connection) -> None:
        """Take the close of any connection, whether or not it is in the pool."""
        self._two_way.discard(connection)
        if connection.is_verified:
            self._retire(connection)

    def _choose(self, pair: Pair, traffic: Traffic, now: Instant, *, has_dialled: bool) -> Connection | None:
        """Pick a connection for a new stream, retiring any whose peer's key is no longer valid."""
        while pooled := self._pairs.get(pair):
            chosen = pooled.choose(traffic, partial(self._renew_key_check, now), has_dialled=has_dialled)
            # With none free, all are checked: busy ones to an old key must not keep a new one out.
            for connection in [chosen] if chosen else pooled.connections:
                if not self._has_current_key(connection, now):
                    self._retire(connection)
                    break
            else:
                return chosen
        return None

    def _is_full(self, pair: Pair, traffic: Traffic) -> bool:
        return pair in self._pairs and self._pairs[pair].is_full(traffic)

    def _is_direct_path_due(self, pair: Pair, traffic: Traffic, now: Instant) -> bool:
        """Whether to look for a direct path beside a relayed one, for later streams to take."""
        pooled = self._pairs[pair]
        return not pooled.is_full(traffic) and now.mono >= pooled.dialled_at + LOOK_FOR_DIRECT_S

    def _renew_key_check(self, now: Instant, connection: Connection) -> bool:
        """Begin a check of its peer's key if one is due. Return whether the last one still holds."""
        peer = connection.peer
        if not peer.issued_at:  # the AID is made from this very key, which is never replaced
            return True
        checked_at = self._key_checked_at.get(peer.aid)
        age_s = math.inf if checked_at is None else now.mono - checked_at
        if age_s > KEY_CHECK_LASTS_S / 2:
            self.check_key(peer.aid)
        return age_s <= KEY_CHECK_LASTS_S

    def _has_current_key(self, connection: Connection, now: Instant) -> bool:
        try:
            self._verifier.check_current(connection.peer, now.wall)
        except InvalidIdentity:
            return False
        return True

    def _retire(self, connection: Connection) -> None:
        """Take a connection out of the pool. It is closed once it has been unused for long enough."""
        pair = (connection.local, connection.peer.aid)
        pooled = self._pairs.get(pair)
        if pooled and connection in pooled.connections:
            del pooled.connections[connection]
            self._report_change(pair)

    def _report_change(self, pair: Pair) -> None:
        self._outputs.append(PairChanged(pair))
        pooled = self._pairs[pair]
        if not pooled.connections and pooled.dial is None:
            del self._pairs[pair]
