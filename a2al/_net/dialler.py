"""The dialler makes new connections, by running the searches, hub calls and handshakes of a `Dial`."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from a2al._base import metrics
from a2al._base.concurrency import BackgroundTasks, open_tasks
from a2al._base.driver import MachineLoop
from a2al._base.errors import NodeClosed, PeerNotFound, PeerUnreachable
from a2al._net import failures
from a2al._net.nat.traversal import TraversalManager
from a2al._net.net_stack import NetStack
from a2al._net.quic import SAME_NODE
from a2al._net.seeds import resolve
from a2al.core.addresses import Address, Path, Scope, as_ip, format_address
from a2al.core.bounded import LruCache
from a2al.core.dht.outputs import Found, SearchEnded
from a2al.core.dht.payloads import decode_location, dialable
from a2al.core.dht.records import RecordType
from a2al.core.errors import A2ALError
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages.contacts import Introduction
from a2al.core.nat.calls import CallThroughHub
from a2al.core.nat.rendezvous import PeerAnswered, SessionEnded
from a2al.core.nat.signaling import Hub
from a2al.core.quic.connection import Connection
from a2al.core.quic.dial import (
    Dial,
    DialGaveUp,
    DialOutput,
    DropHandshake,
    LastAddresses,
    StartHandshake,
    StartSearch,
)
from a2al.core.quic.events import Closed, Greeted, PeerOverdue, Welcomed

FAILURES_REMEMBERED = 256

logger = logging.getLogger("a2al.connections")


class Dialler:
    """Makes a node's outgoing connections, and keeps what helps the next dial of each peer.

    `introduced` has what invites said of where to find each contact, by our agent and its contact.
    `failures` has, for each peer that the last dial did not reach, the reason and the Unix time.
    """

    def __init__(self, net: NetStack, traversal: TraversalManager, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._net = net
        self.quic = net.quic
        self.traversal = traversal
        self.attempts: dict[Connection, tuple[_DialDriver, Address]] = {}  # the handshakes that are running
        self._last_addresses = LastAddresses(SAME_NODE)
        self.introduced: dict[AID, dict[AID, Introduction]] = {}
        self.failures: LruCache[AID, tuple[str, float]] = LruCache(FAILURES_REMEMBERED)
        self._expecting: dict[AID, list[Callable[[Sequence[Address]], None]]] = {}
        self._probed: set[Connection] = set()
        self.quic.on(PeerOverdue, self._handle_overdue)
        self.quic.on(Welcomed, self._handle_outcome)
        self.quic.on(Closed, self._handle_outcome)
        self.quic.on(Greeted, self._handle_greeting)

    @contextmanager
    def expecting(self, peer: AID, listener: Callable[[Sequence[Address]], None]) -> Iterator[None]:
        """Within the block, call the listener when the peer shows up, with its addresses if known."""
        listeners = self._expecting.setdefault(peer, [])
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._expecting[peer]

    def handle_sign_of_life(self, peer: AID, addresses: Sequence[Address] = ()) -> None:
        """Tell whoever is `expecting` the peer that it has shown up."""
        for listener in self._expecting.get(peer, ()):
            listener(addresses)

    def is_introduced(self, peer: AID) -> bool:
        """Whether any of our agents knows the peer from an invite."""
        return any(peer in contacts for contacts in self.introduced.values())

    async def dial(
        self, local: AID, peer: AID, at: Address | Path | None = None, *, two_way: bool = False
    ) -> Welcomed:
        """Make a new connection, or raise `PeerNotFound` or `PeerUnreachable`. `at` spares the search.

        A connection that is `two_way` belongs to the pools at both ends, from the end of its handshake.
        """
        machine = await self._make_dial(local, peer, at)
        async with open_tasks() as tasks:
            with ExitStack() as cleanup:
                driver = _DialDriver(self, self._net, machine, local, peer, tasks, cleanup, two_way=two_way)
                cleanup.enter_context(self.expecting(peer, driver.handle_sign_of_life))
                cleanup.enter_context(self.traversal.listening((local, peer), driver))
                try:
                    winner = await driver.run()
                except (PeerNotFound, PeerUnreachable) as error:
                    self.failures.put(peer, (str(error), self._net.environment.wall()))
                    metrics.count(metrics.DIAL_FAILURES, {"error.type": type(error).__name__})
                    raise
        self.failures.discard(peer)
        self._remember(winner.connection)
        return winner

    async def _make_dial(self, local: AID, peer: AID, at: Address | Path | None) -> Dial:
        if self.quic.machine.hosts(peer):
            return Dial.direct(SAME_NODE, self._net.environment.now())
        if isinstance(at, Path):
            return Dial.along(at, self._net.environment.now())
        if at:
            return Dial.direct(at, self._net.environment.now())
        await self._net.dht.joined()
        now = self._net.environment.now()
        introduction = self.introduced.get(local, {}).get(peer, Introduction())
        remembered = list(introduction.addresses)
        if last := self._last_addresses.get(local, peer):
            remembered.insert(0, last)
        machine = Dial(remembered, now)
        machine.handle_invited_hubs(introduction.hubs, introduction.source_scope, now)
        return machine

    def _handle_greeting(self, event: Greeted) -> None:
        connection = event.connection
        if connection.address != SAME_NODE:
            self._remember(connection)
            addresses = [connection.address] if connection.is_direct else []
            self.handle_sign_of_life(connection.peer.aid, addresses)

    def _handle_outcome(self, event: Welcomed | Closed) -> None:
        if isinstance(event, Closed):
            logger.debug("A connection with %s closed: %s", _name(event.connection), event.reason)
            if event.connection.was_lost_in_move and not self._tasks.closed:
                self._tasks.start(self._probe, event.connection, "the node has moved")
        if attempt := self.attempts.pop(event.connection, None):
            driver, address = attempt
            driver.handle_outcome(address, event)

    def _handle_overdue(self, event: PeerOverdue) -> None:
        if event.connection not in self._probed and not self._tasks.closed:
            self._probed.add(event.connection)
            self._tasks.start(self._probe, event.connection, "the dialler only wanted a sign of life")

    async def _probe(self, old: Connection, reason: str) -> None:
        """Dial the peer of a silent connection, and close the new connection at once.

        A peer that is busy does not answer. If one of us has restarted or moved, the new connection makes
        both ends give up the old one.
        """
        with suppress(A2ALError):
            welcomed = await self.dial(old.local, old.peer.aid)
            welcomed.connection.close(reason)
            self.quic.flush_soon()
        self._probed.discard(old)

    def _remember(self, connection: Connection) -> None:
        others = self.quic.machine.connections
        self._last_addresses.handle_connected(connection, others, self._net.environment.now())
        self.quic.flush_soon()


def _name(connection: Connection) -> str:
    place = "this node" if connection.address == SAME_NODE else format_address(connection.address)
    return f"{connection.peer.aid} at {place}" if connection.is_verified else place


class _DialDriver:
    """Drives one `Dial` until it has a connection or gives up.

    `cleanup` ends its searches and its losing handshakes.
    """

    def __init__(
        self,
        dialler: Dialler,
        net: NetStack,
        machine: Dial,
        local: AID,
        peer: AID,
        tasks: BackgroundTasks,
        cleanup: ExitStack,
        *,
        two_way: bool,
    ) -> None:
        self._two_way = two_way
        self._dialler = dialler
        self._net = net
        self._machine = machine
        self._local = local
        self._peer = peer
        self._tasks = tasks
        self._cleanup = cleanup
        self._loop = MachineLoop(machine, self._carry_out, net.environment)
        self._winner: Welcomed | None = None

    async def run(self) -> Welcomed:
        await self._loop.run(until=lambda: self._winner is not None)
        assert self._winner is not None
        return self._winner

    def handle_outcome(self, address: Address, event: Welcomed | Closed) -> None:
        if isinstance(event, Welcomed):
            self._winner = self._winner or event
            self._machine.handle_connected()
        else:
            self._machine.handle_handshake_failed(address, event.reason, self._net.environment.now())
        self._loop.wake()

    def handle_sign_of_life(self, addresses: Sequence[Address]) -> None:
        self._machine.handle_sign_of_life(addresses, self._net.environment.now())
        self._loop.wake()

    def handle_path(self, path: Path) -> None:
        if self._machine.handle_path(path):
            self._loop.wake()

    def handle_check(self, path: Path) -> None:
        if self._machine.handle_check(path):
            self._loop.wake()

    def _carry_out(self, output: DialOutput) -> None:
        match output:
            case StartSearch():
                search = self._net.dht.searching(
                    node_id(self._peer), RecordType.ENDPOINT, self._handle_search
                )
                self._cleanup.enter_context(search)
            case StartHandshake(address, relayed):
                if relayed is None:
                    relayed = self._net.port.needs_relay(address)
                self._start_handshake(Path(address, relayed))
            case DropHandshake(connection):
                self._drop_unless_winner(connection)
            case CallThroughHub(hub):
                report = partial(self._handle_hub_event, hub)
                self._tasks.start(self._dialler.traversal.call, (self._local, self._peer), output, report)
            case DialGaveUp():
                raise self._failure(output)

    def _handle_hub_event(self, hub: Hub, event: PeerAnswered | SessionEnded) -> None:
        if isinstance(event, PeerAnswered):
            self._machine.handle_hub_answered(self._net.environment.now())
        else:
            self._machine.handle_session_ended(hub, event, self._net.environment.now())
        self._loop.wake()

    def _handle_search(self, output: Found | SearchEnded) -> None:
        now = self._net.environment.now()
        if isinstance(output, SearchEnded):
            self._machine.handle_search_ended(now)
        else:
            record = output.sighting.verified.record
            source_scope = output.sighting.source_scope
            location = decode_location(record.aid, record.payload, record.timestamp)
            if named := [(host, port) for host, port in dialable(location) if not as_ip(host)]:
                self._machine.handle_resolving()
                self._tasks.start(self._resolve, named, source_scope)
            ours = self._net.dht.machine.address_discovery.local_candidates(source_scope)
            self._machine.handle_record(location, record.seq, source_scope, ours, now)
        self._loop.wake()

    async def _resolve(self, named: list[Address], source_scope: Scope) -> None:
        addresses = await resolve(named, self._net.port.transport)
        self._machine.handle_resolved(addresses, source_scope, self._net.environment.now())
        self._loop.wake()

    def _start_handshake(self, path: Path) -> None:
        quic = self._net.quic
        now = self._net.environment.now()
        if not quic.machine.hosts(self._local):
            raise NodeClosed(f"The agent {self._local} has been removed from its node.")
        if self._two_way:
            connection = quic.machine.dial_two_way(self._local, self._peer, path, now)
        else:
            connection = quic.machine.dial(self._local, self._peer, path.address, now, relayed=path.relayed)
        self._dialler.attempts[connection] = (self, path.address)
        self._machine.handle_handshake_started(path, connection)
        self._cleanup.callback(self._drop_unless_winner, connection)
        quic.flush_soon()

    def _drop_unless_winner(self, connection: Connection) -> None:
        self._dialler.attempts.pop(connection, None)
        is_winner = self._winner is not None and connection is self._winner.connection
        if not is_winner and not connection.has_had_streams:  # as a two-way one may, before any welcome
            connection.close("the dialler no longer needs it")
            self._net.quic.flush_soon()

    def _failure(self, outcome: DialGaveUp) -> PeerNotFound | PeerUnreachable:
        if not outcome.found:
            return failures.not_found(self._peer, self._net.dht)
        if outcome.answered_at_hub and not outcome.was_refused:
            signaled_type = self._dialler.traversal.nat_types.get((self._local, self._peer))
            return failures.no_path(self._peer, signaled_type or self._machine.peer_nat_type, self._net.dht)
        return failures.unreachable(self._peer, outcome, self._machine.peer_nat_type, self._net.dht)
