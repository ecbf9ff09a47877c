"""The limits on connections that others make: how many, how much memory, and which is closed for a new one.

An origin is a dialler's IP address, or its prefix in IPv6. Keys cost nothing and addresses do, so wherever a
limit is shared, the origin with the most loses some.
"""

from collections import Counter
from collections.abc import Collection

from a2al.core import addresses
from a2al.core.bounded import RateLimiter
from a2al.core.quic.connection import Connection, ConnectionPhase

ACCEPTED_MAX = 1024
ACCEPTED_PER_ORIGIN_MAX = 256
HANDSHAKES_MAX = 256
UNPROVEN_MAX = 64  # handshakes, beyond which a dialler must first prove its address
WEIGHT_BYTES_MAX = 48 * 2**20  # of memory, for all untrusted connections together


class InboundLimits:
    """Counts an endpoint's inbound connections and their weight, the memory that they make us use.

    A two-way connection that we dialled is not counted, but the streams that its peer opens are weighed.
    """

    def __init__(self) -> None:
        self.origins: dict[Connection, str] = {}
        self.handshaking: dict[Connection, None] = {}
        self.weight = 0
        self._counts: Counter[str] = Counter()
        self._weights: dict[Connection, int] = {}
        self._arrivals = RateLimiter(per_s=100, burst=ACCEPTED_PER_ORIGIN_MAX)
        self._unproven = RateLimiter(per_s=50, burst=UNPROVEN_MAX)

    def allows_unproven(self, now: float) -> bool:
        """Whether to begin a handshake with an address that may be forged. That must evict nobody."""
        is_quiet = len(self.handshaking) < UNPROVEN_MAX and len(self.origins) < ACCEPTED_MAX
        return is_quiet and self._unproven.try_acquire(None, now)

    def admits(self, origin: str, now: float) -> bool:
        """Whether this origin may begin one more handshake, which is then counted against its rate."""
        return self._counts[origin] < ACCEPTED_PER_ORIGIN_MAX and self._arrivals.try_acquire(origin, now)

    def add(self, connection: Connection, origin: str) -> bool:
        """Count a new connection, evicting another if need be. Return False if it cannot be taken."""
        if len(self.handshaking) >= HANDSHAKES_MAX:
            self._evict(self._of_commonest_origin(self.handshaking)[0], "too many handshakes")
        elif len(self.origins) >= ACCEPTED_MAX:
            victim = self._most_expendable(origin)
            if victim is None:
                return False
            self._evict(victim, "too many connections")
        self.origins[connection] = origin
        self.handshaking[connection] = None
        self._counts[origin] += 1
        return True

    def remove(self, connection: Connection) -> None:
        self.weight -= self._weights.pop(connection, 0)
        origin = self.origins.pop(connection, None)
        if origin is not None:
            self.handshaking.pop(connection, None)
            self._counts[origin] -= 1
            if not self._counts[origin]:
                del self._counts[origin]

    def handle_stepped(self, connection: Connection) -> None:
        """Weigh a connection after one of its steps, and close the heaviest if the limit is passed."""
        if connection._phase is ConnectionPhase.OPEN and connection in self.handshaking:
            del self.handshaking[connection]
        if self._is_weighed(connection):
            self._reweigh(connection)
            if self.weight > WEIGHT_BYTES_MAX:
                self._shed()

    def lend(self, connection: Connection, wanted: int) -> int:
        """Return how much a stream's window may grow. Growth stops at half the limit, so it evicts nobody.

        A connection's own weight counts twice, so that it leaves as much to others as it takes.
        """
        if connection.is_trusted or not self._is_weighed(connection):
            return wanted
        own = self._weights.get(connection, 0)
        share = max(0, min(wanted, (WEIGHT_BYTES_MAX // 2 - self.weight - own) // 2))
        self._weights[connection] = own + share
        self.weight += share
        return share

    def _is_weighed(self, connection: Connection) -> bool:
        return connection in self.origins or (connection.dialled and not connection.failure)

    def _reweigh(self, connection: Connection) -> None:
        weight = 0 if connection.is_trusted else connection._weight
        self.weight += weight - self._weights.get(connection, 0)
        self._weights[connection] = weight

    def _shed(self) -> None:
        """Close connections until well under the limit, since weighing everything afresh takes a while."""
        shares: Counter[str] = Counter()
        origins = {one: self.origins.get(one) or addresses.origin(one.address) for one in self._weights}
        for connection, origin in origins.items():
            self._reweigh(connection)
            shares[origin] += self._weights[connection]
        while self.weight > WEIGHT_BYTES_MAX * 7 // 8:
            [(heaviest, _)] = shares.most_common(1)
            theirs = (connection for connection in self._weights if origins[connection] == heaviest)
            victim = max(theirs, key=self._weights.__getitem__)
            shares[heaviest] -= self._weights[victim]
            if victim._shed_streams():
                self._reweigh(victim)
                shares[heaviest] += self._weights[victim]
            else:
                self._evict(victim, "too much memory in use for callers that it does not know")

    def _most_expendable(self, newcomer: str) -> Connection | None:
        """Choose the longest unused connection; or one of an origin with many more; or a handshake."""
        if unused := [one for one in self.origins if one not in self.handshaking and not one._in_use]:
            return min(unused, key=lambda connection: connection.used_at)
        commonest = self._of_commonest_origin([one for one in self.origins if not one.is_trusted])
        if len(commonest) > self._counts[newcomer] + 1:
            return commonest[0]
        return next(iter(self.handshaking), None)

    def _of_commonest_origin(self, connections: Collection[Connection]) -> list[Connection]:
        """Those of the connections that come from the origin with the most, oldest first."""
        commonest = dict(Counter(self.origins[connection] for connection in connections).most_common(1))
        return [connection for connection in connections if self.origins[connection] in commonest]

    def _evict(self, connection: Connection, excess: str) -> None:
        connection.close(f"the node has {excess}")
        self.remove(connection)
