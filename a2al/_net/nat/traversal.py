"""The node's meetings at hubs, as caller and as callee, and the paths that they open."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import anyio

from a2al._base.concurrency import BackgroundTasks
from a2al._net.nat.signaling import NetStack, Report, SignalingSession
from a2al.core.access import Policy
from a2al.core.addresses import Address, Path, Scope
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.errors import InvalidAID
from a2al.core.identity.aid import AID
from a2al.core.nat.attempts import Call
from a2al.core.nat.outputs import PunchNow, Selected
from a2al.core.nat.rendezvous import Answered, Left, covers_ring
from a2al.core.nat.signaling import Hub, Incoming
from a2al.core.quic.connection import Connection
from a2al.core.quic.events import Greeted, PunchReceived, Welcomed

ANSWERING_MAX = 64
ANSWERING_PER_PAIR_MAX = 4
PAIRS_REMEMBERED = 4096

Pair = tuple[AID, AID]  # our agent, and the peer


class TraversalManager:
    """A pair has one room on a hub, so all its dials share what any of them finds there.

    `policies` gives the access rules of each agent that may be called. `own_hubs` are the user's choice.
    """

    def __init__(self, net: NetStack, own_hubs: Sequence[Hub], tasks: BackgroundTasks) -> None:
        self._own_hubs = own_hubs
        self.policies: dict[AID, Callable[[], Policy]] = {}
        self.nat_types: LruCache[Pair, int] = LruCache(PAIRS_REMEMBERED)  # as each peer last gave its own
        self._net = net
        self._tasks = tasks
        self._visits: dict[Pair, list[SignalingSession]] = {}
        self._listeners: dict[Pair, list[Callable[[Path], None]]] = {}
        self._acquainted: LruCache[Pair, bool] = LruCache(PAIRS_REMEMBERED)
        self._relays: LruCache[Pair, Address] = LruCache(
            PAIRS_REMEMBERED
        )  # a2ald does not say when it uses one
        self._answering = 0
        self._rings = RateLimiter(per_s=10, burst=ANSWERING_MAX)
        net.quic.on(PunchReceived, self._handle_knock)
        net.quic.on(Greeted, self._handle_connection)
        net.quic.on(Welcomed, self._handle_connection)

    @contextmanager
    def listening(self, pair: Pair, listener: Callable[[Path], None]) -> Iterator[None]:
        """Hear of each path to the peer that is worth dialling now, for the length of the block."""
        (listeners := self._listeners.setdefault(pair, [])).append(listener)
        for visit in self._visits.get(pair, ()):
            if visit.is_in_room and visit.path:
                listener(visit.path)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[pair]

    async def call(self, pair: Pair, call: Call, report: Report) -> None:
        """`report` is told `Left` in the end, and before that perhaps `Answered`."""
        visits = self._visits.get(pair, ())
        if other := next((visit for visit in visits if visit.is_in_room and visit.hub == call.hub), None):
            await other.follow(report)
        else:
            reaches_internet = self._net.dht.machine.reaches_internet
            may_be_public = call.may_be_public(self._own_hubs, reaches_internet=reaches_internet)
            visit = self._visit(pair, call.hub, call.informant, call.patience_s, may_be_public=may_be_public)
            await self._stay(pair, visit, report)

    def handle_incoming(self, hub: Hub, ring: Incoming) -> None:
        """Who is calling is only a claim. The connection's certificate will decide."""
        try:
            pair = AID(ring.target), AID(ring.caller)
        except InvalidAID:
            return
        visits, now = self._visits.get(pair, []), anyio.current_time()
        if pair[0] not in self.policies or pair[1] in self.policies[pair[0]]().denied:
            return
        present = [visit for visit in visits if visit.is_in_room]
        if any(
            covers_ring(v.began_at, v.answered_at, now, same_hub=v.hub == hub, calling=v.is_calling)
            for v in present
        ):
            return
        full = self._answering >= ANSWERING_MAX or len(present) >= ANSWERING_PER_PAIR_MAX
        if not full and not self._tasks.closed and self._rings.spend(hub, now):
            self._answering += 1
            self._tasks.start(
                self._answer, pair, self._visit(pair, hub, Scope.MACHINE, None, may_be_public=True)
            )

    def handle_moved(self) -> None:
        """What was said in the rooms is out of date, and their sockets are probably dead."""
        for visits in self._visits.values():
            for visit in visits:
                visit.abandon()

    def handle_relay(self) -> None:
        for visits in self._visits.values():
            for visit in visits:
                visit.wake()

    def _visit(
        self, pair: Pair, hub: Hub, informant: Scope, patience_s: float | None, *, may_be_public: bool
    ) -> SignalingSession:
        policy = self.policies.get(pair[0], Policy)()
        known = pair[1] in policy.allowed or bool(self._acquainted.get(pair))
        visit = SignalingSession(
            self._net,
            *pair,
            hub,
            informant,
            known=known,
            may_be_public=may_be_public,
            patience_s=patience_s,
        )
        self._visits.setdefault(pair, []).append(visit)
        return visit

    async def _answer(self, pair: Pair, visit: SignalingSession) -> None:
        try:
            await self._stay(pair, visit, lambda _: None)
        finally:
            self._answering -= 1

    async def _stay(self, pair: Pair, visit: SignalingSession, report: Report) -> None:
        offered: list[Connection] = []

        def take(news: Answered | Left | PunchNow | Selected) -> None:
            if isinstance(news, Answered | Left):
                report(news)
                return
            self.nat_types.put(pair, visit.peer_nat_type)
            if isinstance(news, Selected) and news.peer_relayed:
                self._relays.put(pair, news.path.address)
            elif isinstance(news, PunchNow) and not visit.is_calling:
                offered.extend(self._net.quic.offer(*pair, news.path))
            self._tell(pair, news.path)

        try:
            await visit.run(take)
        finally:
            self._visits[pair].remove(visit)
            if not self._visits[pair]:
                del self._visits[pair]
            for connection in offered:
                if not connection.is_greeted:
                    connection.close("the caller took another")
            self._net.quic.flush_soon()

    def _tell(self, pair: Pair, path: Path) -> None:
        for listener in self._listeners.get(pair, ()):
            listener(path)

    def _handle_knock(self, event: PunchReceived) -> None:
        """The peer's half of a punch got through, so its NAT is open to us at that address.

        We dial it there. Taking its connection for ours could take one that it made to call us.
        """
        self._tell((event.connection.local, event.connection.peer.aid), event.connection.path)

    def _handle_connection(self, event: Greeted | Welcomed) -> None:
        connection = event.connection
        pair = connection.local, connection.peer.aid
        connection.peer_relayed |= self._relays.get(pair) == connection.address
        if connection.dialled:
            self._acquainted.put(pair, True)
