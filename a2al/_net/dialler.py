"""Dialling: running the searches, calls and handshakes that a `Dial` machine asks for."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import anyio

from a2al._base.concurrency import BackgroundTasks, WakeTimer, open_tasks
from a2al._base.errors import NodeClosed, PeerNotFound, PeerUnreachable
from a2al._net import failures
from a2al._net.nat.signaling import NetStack
from a2al._net.nat.traversal import TraversalManager
from a2al._net.quic import SAME_NODE
from a2al._net.seeds import resolve
from a2al.core.addresses import Address, Path, Scope, as_ip, format_address
from a2al.core.bounded import LruCache
from a2al.core.dht.outputs import Found, SearchEnded
from a2al.core.dht.payloads import decode_location, dialable
from a2al.core.dht.records import RecordType
from a2al.core.errors import A2ALError
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages.invites import Introduction
from a2al.core.nat.attempts import Call
from a2al.core.nat.rendezvous import Answered, Left
from a2al.core.nat.signaling import Hub
from a2al.core.quic.connection import Connection, Phase
from a2al.core.quic.dial import Attempt, Dial, GaveUp, StartSearch
from a2al.core.quic.events import Closed, Greeted, Overdue, Welcomed

ADDRESSES_REMEMBERED = 4096
FAILURES_REMEMBERED = 256

logger = logging.getLogger("a2al.connections")


class Dialler:
    """`introduced` has what invites said of where to find each contact, by our agent and its contact.

    `failures` has, for each peer that the last dial did not reach, the reason and the Unix time.
    """

    def __init__(self, net: NetStack, meetings: TraversalManager, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self.net = net
        self.quic = net.quic
        self.meetings = meetings
        self.attempts: dict[Connection, tuple[_DialDriver, Address]] = {}
        self._last_reached: LruCache[tuple[AID, AID], Address] = LruCache(ADDRESSES_REMEMBERED)
        self.introduced: dict[AID, dict[AID, Introduction]] = {}
        self.failures: LruCache[AID, tuple[str, float]] = LruCache(FAILURES_REMEMBERED)
        self._expecting: dict[AID, list[Callable[[Sequence[Address]], None]]] = {}
        self._probed: set[Connection] = set()
        self.quic.on(Overdue, self._handle_overdue)
        self.quic.on(Welcomed, self._handle_outcome)
        self.quic.on(Closed, self._handle_outcome)
        self.quic.on(Greeted, self._handle_greeting)

    @contextmanager
    def expecting(self, peer: AID, listener: Callable[[Sequence[Address]], None]) -> Iterator[None]:
        """Hear of it when the peer shows up, and where if that is known, for the length of the block."""
        (listeners := self._expecting.setdefault(peer, [])).append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._expecting[peer]

    def handle_sign_of_life(self, peer: AID, addresses: Sequence[Address] = ()) -> None:
        for listener in self._expecting.get(peer, ()):
            listener(addresses)

    def is_introduced(self, peer: AID) -> bool:
        return any(peer in contacts for contacts in self.introduced.values())

    async def dial(self, local: AID, peer: AID, at: Address | None = None) -> Welcomed:
        """A new connection, or `PeerNotFound` or `PeerUnreachable`. With `at`, nothing is searched for."""
        if self.quic.machine.hosts(peer):
            machine = Dial.direct(SAME_NODE, anyio.current_time())
        elif at:
            machine = Dial.direct(at, anyio.current_time())
        else:
            await self.net.dht.joined()
            last, now = self._last_reached.get((local, peer)), anyio.current_time()
            introduction = self.introduced.get(local, {}).get(peer, Introduction())
            machine = Dial([*filter(None, [last]), *introduction.addresses], now)
            machine.handle_invited_hubs(introduction.hubs, introduction.informant, now)
        async with open_tasks() as tasks:
            with ExitStack() as cleanup:
                race = _DialDriver(self, machine, local, peer, tasks, cleanup)
                cleanup.enter_context(self.expecting(peer, race.handle_sign_of_life))
                cleanup.enter_context(self.meetings.listening((local, peer), race.handle_path))
                try:
                    winner = await race.run()
                except (PeerNotFound, PeerUnreachable) as error:
                    self.failures.put(peer, (str(error), self.net.environment.wall()))
                    raise
        self.failures.discard(peer)
        self._remember(winner.connection)
        return winner

    def _handle_greeting(self, event: Greeted) -> None:
        if (connection := event.connection).address != SAME_NODE:
            self._remember(connection)
            self.handle_sign_of_life(connection.peer.aid, [connection.address] * connection.is_direct)

    def _handle_outcome(self, event: Welcomed | Closed) -> None:
        if isinstance(event, Closed):
            logger.debug("A connection with %s closed: %s", _name(event.connection), event.reason)
            if event.connection.was_left_behind and not self._tasks.closed:
                self._tasks.start(self._probe, event.connection, "the node has moved")
        if attempt := self.attempts.pop(event.connection, None):
            attempt[0].handle_outcome(attempt[1], event)

    def _handle_overdue(self, event: Overdue) -> None:
        if event.connection not in self._probed and not self._tasks.closed:
            self._probed.add(event.connection)
            self._tasks.start(self._probe, event.connection, "the dialler only wanted a sign of life")

    async def _probe(self, old: Connection, reason: str) -> None:
        """Dial the peer of a silent connection, and hang up.

        A peer that is busy does not answer. If one of us has restarted or moved, the new connection makes
        both ends give up the old one.
        """
        with suppress(A2ALError):
            (await self.dial(old.local, old.peer.aid)).connection.close(reason)
            self.quic.flush_soon()
        self._probed.discard(old)

    def _remember(self, connection: Connection) -> None:
        """A relay is not remembered, so that the next dial looks for a direct path first."""
        pair = connection.local, connection.peer.aid
        may_have_moved = self._last_reached.get(pair) not in (None, connection.address)
        for other in self.quic.machine.connections:
            if (may_have_moved or other.is_silent) and other.peer.aid == pair[1]:
                if may_have_moved and other.address != connection.address:
                    other.doubt(anyio.current_time())
                else:
                    other.handle_peer_reached(anyio.current_time())
        self.quic.flush_soon()
        if connection.is_direct and connection.address != SAME_NODE:
            self._last_reached.put(pair, connection.address)


def _name(connection: Connection) -> str:
    place = "this node" if connection.address == SAME_NODE else format_address(connection.address)
    return f"{connection.peer.aid} at {place}" if connection.is_verified else place


class _DialDriver:
    """The driver of one `Dial`. `cleanup` ends its searches and its losing handshakes."""

    def __init__(
        self,
        dialler: Dialler,
        machine: Dial,
        local: AID,
        peer: AID,
        tasks: BackgroundTasks,
        cleanup: ExitStack,
    ) -> None:
        self._dialler = dialler
        self._net = dialler.net
        self._machine = machine
        self._local = local
        self._peer = peer
        self._tasks = tasks
        self._cleanup = cleanup
        self._timer = WakeTimer()
        self._connections: list[Connection] = []
        self._latest: dict[Path, Connection] = {}
        self._winner: Welcomed | None = None

    async def run(self) -> Welcomed:
        while self._winner is None:
            running = (one for one in self._connections if one.phase is not Phase.CLOSED)
            self._machine.handle_handshakes(one.establish_by for one in running if one.has_heard)
            for output in self._machine.drain(anyio.current_time()):
                match output:
                    case StartSearch():
                        search = self._net.dht.searching(
                            node_id(self._peer), RecordType.ENDPOINT, self._watch
                        )
                        self._cleanup.enter_context(search)
                    case Attempt(address, None):
                        self._attempt(Path(address, self._net.port.needs_relay(address)))
                    case Attempt(address, relayed):
                        self._attempt(Path(address, bool(relayed)))
                    case Call(hub):
                        pair, report = (self._local, self._peer), partial(self._hear, hub)
                        self._tasks.start(self._dialler.meetings.call, pair, output, report)
                    case GaveUp():
                        raise self._failure(output)
            self._timer.wake_by(self._machine.deadline)
            await self._timer.wait()
        return self._winner

    def handle_outcome(self, address: Address, event: Welcomed | Closed) -> None:
        if isinstance(event, Welcomed):
            self._winner = self._winner or event
        else:
            self._machine.handle_refusal(address, event.reason, anyio.current_time())
        self._timer.wake()

    def handle_sign_of_life(self, addresses: Sequence[Address]) -> None:
        self._machine.handle_sign_of_life(addresses, anyio.current_time())
        self._timer.wake()

    def handle_path(self, path: Path) -> None:
        if not ((earlier := self._latest.get(path)) and earlier.has_heard):
            self._machine.handle_path(path)
            self._timer.wake()

    def _hear(self, hub: Hub, news: Answered | Left) -> None:
        if isinstance(news, Answered):
            self._machine.calls.handle_answered(anyio.current_time())
        else:
            self._machine.calls.handle_ended(hub, news, anyio.current_time())
        self._timer.wake()

    def _watch(self, output: Found | SearchEnded) -> None:
        if isinstance(output, SearchEnded):
            self._machine.handle_search_ended(anyio.current_time())
        else:
            record, informant = output.sighting.verified.record, output.sighting.informant
            location = decode_location(record.aid, record.payload, record.timestamp)
            if named := [address for address in dialable(location) if not as_ip(address[0])]:
                self._machine.handle_resolving()
                self._tasks.start(self._resolve, named, informant)
            vantage = self._net.dht.machine.whereabouts.vantage(informant)
            self._machine.handle_record(location, record.seq, informant, vantage, anyio.current_time())
        self._timer.wake()

    async def _resolve(self, named: list[Address], informant: Scope) -> None:
        addresses = await resolve(named, self._net.port.transport)
        self._machine.handle_resolved(addresses, informant, anyio.current_time())
        self._timer.wake()

    def _attempt(self, path: Path) -> None:
        quic, now = self._net.quic, self._net.environment.now()
        if not quic.machine.hosts(self._local):
            raise NodeClosed(f"The agent {self._local} has been removed from its node.")
        connection = quic.machine.dial(self._local, self._peer, path.address, now, relayed=path.relayed)
        self._dialler.attempts[connection], self._latest[path] = (self, path.address), connection
        self._connections.append(connection)
        self._cleanup.callback(self._drop_unless_winner, connection)
        quic.flush_soon()

    def _drop_unless_winner(self, connection: Connection) -> None:
        if self._winner is None or connection is not self._winner.connection:
            self._dialler.attempts.pop(connection, None)
            connection.close("the dialler no longer needs it")
            self._net.quic.flush_soon()

    def _failure(self, outcome: GaveUp) -> PeerNotFound | PeerUnreachable:
        if not outcome.found:
            return failures.not_found(self._peer, self._net.dht)
        if outcome.met and not outcome.was_refused:
            said = self._dialler.meetings.nat_types.get((self._local, self._peer))
            return failures.no_path(self._peer, said or self._machine.peer_nat_type, self._net.dht)
        return failures.unreachable(self._peer, outcome, self._machine.peer_nat_type, self._net.dht)
