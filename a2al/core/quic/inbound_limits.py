"""The connections that others made: how many, what they cost, and which goes when there is no room.

Keys cost nothing and addresses do, so wherever a limit is shared, the origin with the most loses some.
"""

from collections import Counter
from collections.abc import Collection

from a2al.core.bounded import RateLimiter
from a2al.core.quic.connection import Connection

ACCEPTED_MAX = 1024
ACCEPTED_PER_ORIGIN_MAX = 256
HANDSHAKES_MAX = 256
UNPROVEN_MAX = 64  # handshakes, beyond which a dialler must first prove its address
WEIGHT_BYTES_MAX = 48 * 2**20  # of the connections that are not vouched for


class InboundLimits:
    def __init__(self) -> None:
        self.origins: dict[Connection, str] = {}
        self.handshaking: dict[Connection, None] = {}
        self.weight = 0
        self._counts: Counter[str] = Counter()
        self._weights: dict[Connection, int] = {}
        self._arrivals = RateLimiter(per_s=100, burst=ACCEPTED_PER_ORIGIN_MAX)
        self._unproven = RateLimiter(per_s=50, burst=UNPROVEN_MAX)

    def takes_on_trust(self, now: float) -> bool:
        """Whether to begin a handshake with an address that may be forged. Such a one pushes nobody out."""
        is_quiet = len(self.handshaking) < UNPROVEN_MAX and len(self.origins) < ACCEPTED_MAX
        return is_quiet and self._unproven.spend(None, now)

    def admits(self, origin: str, now: float) -> bool:
        return self._counts[origin] < ACCEPTED_PER_ORIGIN_MAX and self._arrivals.spend(origin, now)

    def enter(self, connection: Connection, origin: str) -> bool:
        """Return whether there was room, or room could be made."""
        if len(self.handshaking) >= HANDSHAKES_MAX:
            self._evict(self._of_commonest_origin(self.handshaking)[0], "too many handshakes")
        elif len(self.origins) >= ACCEPTED_MAX:
            if (victim := self._most_expendable(origin)) is None:
                return False
            self._evict(victim, "too many connections")
        self.origins[connection], self.handshaking[connection] = origin, None
        self._counts[origin] += 1
        return True

    def leave(self, connection: Connection) -> None:
        if (origin := self.origins.pop(connection, None)) is not None:
            self.handshaking.pop(connection, None)
            self.weight -= self._weights.pop(connection, 0)
            self._counts[origin] -= 1
            if not self._counts[origin]:
                del self._counts[origin]

    def weigh(self, connection: Connection) -> None:
        """Call it after each of a connection's steps."""
        if connection in self.origins:
            self._reweigh(connection)
            if self.weight > WEIGHT_BYTES_MAX:
                self._shed()

    def lend(self, connection: Connection, wanted: int) -> int:
        """How much a stream's window may grow. Growth stops at half the limit, so it gets nobody cut.

        A connection's own weight counts twice, so that it leaves as much to others as it takes.
        """
        if connection.is_vouched or connection not in self.origins:
            return wanted
        own = self._weights.get(connection, 0)
        share = max(0, min(wanted, (WEIGHT_BYTES_MAX // 2 - self.weight - own) // 2))
        self._weights[connection] = own + share
        self.weight += share
        return share

    def _reweigh(self, connection: Connection) -> None:
        weight = 0 if connection.is_vouched else connection.weight
        self.weight += weight - self._weights.get(connection, 0)
        self._weights[connection] = weight

    def _shed(self) -> None:
        """Go well under the limit, since weighing everything afresh takes a while."""
        shares: Counter[str] = Counter()
        for connection, origin in self.origins.items():
            self._reweigh(connection)
            shares[origin] += self._weights[connection]
        while self.weight > WEIGHT_BYTES_MAX * 7 // 8:
            [(heaviest, _)] = shares.most_common(1)
            theirs = (connection for connection, origin in self.origins.items() if origin == heaviest)
            victim = max(theirs, key=self._weights.__getitem__)
            shares[heaviest] -= self._weights[victim]
            self._evict(victim, "too much in hand for callers that it does not know")

    def _most_expendable(self, newcomer: str) -> Connection | None:
        if unused := [c for c in self.origins if c not in self.handshaking and not c.in_use]:
            return min(unused, key=lambda connection: connection.used_at)
        crowd = self._of_commonest_origin([c for c in self.origins if not c.is_vouched])
        return crowd[0] if len(crowd) > self._counts[newcomer] + 1 else next(iter(self.handshaking), None)

    def _of_commonest_origin(self, connections: Collection[Connection]) -> list[Connection]:
        """Oldest first."""
        commonest = dict(Counter(self.origins[connection] for connection in connections).most_common(1))
        return [connection for connection in connections if self.origins[connection] in commonest]

    def _evict(self, connection: Connection, excess: str) -> None:
        connection.close(f"the node has {excess}")
        self.leave(connection)
