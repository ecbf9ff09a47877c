"""Dialling: running the searches and handshakes that a `Dial` machine asks for."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import anyio

from a2al._errors import NodeClosed, PeerNotFound, PeerUnreachable
from a2al._net.dht import DhtDriver
from a2al._net.quic import SAME_NODE, QuicDriver
from a2al._net.seeds import resolve
from a2al._system import System
from a2al._tasks import Alarm, Tasks, open_tasks
from a2al.core.addresses import Address, Scope, as_ip, format_address
from a2al.core.bounded import Recent
from a2al.core.dht.outputs import Found, SearchEnded
from a2al.core.dht.payloads import decode_location, dialable
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.quic.connection import Connection
from a2al.core.quic.dial import Attempt, Dial, GaveUp, StartSearch
from a2al.core.quic.events import Closed, Greeted, Welcomed
from a2al.transports import Transport

ADDRESSES_REMEMBERED = 4096

logger = logging.getLogger("a2al.connections")


def not_found(peer: AID, dht: DhtDriver) -> PeerNotFound:
    if dht.machine.contacts:
        advice = "Check the AID, and that both nodes are on one network; or it may have been off for a week."
    else:
        advice = "This node has no peers to ask. Give it a `bootstrap` seed that is running."
    return PeerNotFound(f"No record of {peer} was found. {advice}", peer)


class Dialler:
    """`introduced` has the addresses that invites gave, by our agent and its contact."""

    def __init__(self, quic: QuicDriver, dht: DhtDriver, transport: Transport, system: System) -> None:
        self.quic = quic
        self.dht = dht
        self.transport = transport
        self.system = system
        self.attempts: dict[Connection, tuple[_Race, Address]] = {}
        self._last_reached: Recent[tuple[AID, AID], Address] = Recent(ADDRESSES_REMEMBERED)
        self.introduced: dict[AID, dict[AID, Sequence[Address]]] = {}
        self._expecting: dict[AID, list[Callable[[Sequence[Address]], None]]] = {}
        quic.on(Welcomed, self._handle_outcome)
        quic.on(Closed, self._handle_outcome)
        quic.on(Greeted, self._handle_greeting)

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

    def _handle_greeting(self, event: Greeted) -> None:
        if event.connection.address != SAME_NODE:
            peer, address = event.connection.peer.aid, event.connection.address
            self._last_reached.put((event.connection.local, peer), address)
            self.handle_sign_of_life(peer, [address])

    def _handle_outcome(self, event: Welcomed | Closed) -> None:
        if isinstance(event, Closed):
            logger.debug("A connection with %s closed: %s", event.connection.address, event.reason)
        if attempt := self.attempts.pop(event.connection, None):
            attempt[0].handle_outcome(attempt[1], event)

    async def dial(self, local: AID, peer: AID, at: Address | None = None) -> Welcomed:
        """A new connection, or `PeerNotFound` or `PeerUnreachable`. With `at`, nothing is searched for."""
        if self.quic.machine.hosts(peer):
            machine = Dial.direct(SAME_NODE, anyio.current_time())
        elif at:
            machine = Dial.direct(at, anyio.current_time())
        else:
            await self.dht.joined()
            last, introduced = self._last_reached.get((local, peer)), self.introduced.get(local, {})
            machine = Dial([*filter(None, [last]), *introduced.get(peer, ())], anyio.current_time())
        async with open_tasks() as tasks:
            with ExitStack() as cleanup:
                race = _Race(self, machine, local, peer, tasks, cleanup)
                cleanup.enter_context(self.expecting(peer, race.handle_sign_of_life))
                winner = await race.run()
        if winner.connection.address != SAME_NODE:
            self._last_reached.put((local, peer), winner.connection.address)
        return winner


class _Race:
    """The driver of one `Dial`. `cleanup` ends its searches and its losing handshakes."""

    def __init__(
        self, dialler: Dialler, machine: Dial, local: AID, peer: AID, tasks: Tasks, cleanup: ExitStack
    ) -> None:
        self._dialler = dialler
        self._machine = machine
        self._local = local
        self._peer = peer
        self._tasks = tasks
        self._cleanup = cleanup
        self._alarm = Alarm()
        self._winner: Welcomed | None = None

    async def run(self) -> Welcomed:
        while self._winner is None:
            for output in self._machine.drain(anyio.current_time()):
                match output:
                    case StartSearch():
                        search = self._dialler.dht.searching(
                            node_id(self._peer), RecordType.ENDPOINT, self._watch
                        )
                        self._cleanup.enter_context(search)
                    case Attempt(address):
                        self._attempt(address)
                    case GaveUp():
                        raise self._failure(output)
            self._alarm.ring_by(self._machine.deadline)
            await self._alarm.wait()
        return self._winner

    def handle_outcome(self, address: Address, event: Welcomed | Closed) -> None:
        if isinstance(event, Welcomed):
            self._winner = self._winner or event
        else:
            self._machine.handle_refusal(address, event.reason, anyio.current_time())
        self._alarm.ring()

    def handle_sign_of_life(self, addresses: Sequence[Address]) -> None:
        self._machine.handle_sign_of_life(addresses, anyio.current_time())
        self._alarm.ring()

    def _watch(self, output: Found | SearchEnded) -> None:
        if isinstance(output, SearchEnded):
            self._machine.handle_search_ended(anyio.current_time())
        else:
            record, informant = output.sighting.verified.record, output.sighting.informant
            addresses = dialable(decode_location(record.aid, record.payload, record.timestamp))
            if named := [address for address in addresses if not as_ip(address[0])]:
                self._machine.handle_resolving()
                self._tasks.start(self._resolve, named, informant)
            literal = [address for address in addresses if address not in named]
            self._machine.handle_addresses(literal, informant, anyio.current_time())
        self._alarm.ring()

    async def _resolve(self, named: list[Address], informant: Scope) -> None:
        addresses = await resolve(named, self._dialler.transport)
        self._machine.handle_resolved(addresses, informant, anyio.current_time())
        self._alarm.ring()

    def _attempt(self, address: Address) -> None:
        quic = self._dialler.quic
        if not quic.machine.hosts(self._local):
            raise NodeClosed(f"The agent {self._local} has been removed from its node.")
        connection = quic.machine.dial(self._local, self._peer, address, self._dialler.system.now())
        self._dialler.attempts[connection] = self, address
        self._cleanup.callback(self._drop_unless_winner, connection)
        quic.flush_soon()

    def _drop_unless_winner(self, connection: Connection) -> None:
        if self._winner is None or connection is not self._winner.connection:
            self._dialler.attempts.pop(connection, None)
            connection.close("the dialler no longer needs it")
            self._dialler.quic.flush_soon()

    def _failure(self, outcome: GaveUp) -> PeerNotFound | PeerUnreachable:
        if not outcome.found:
            return not_found(self._peer, self._dialler.dht)
        reasons = "; ".join(f"at {format_address(address)}, {reason}" for address, reason in outcome.reasons)
        return PeerUnreachable(
            f"{self._peer} cannot be reached: {reasons or 'its record gives no address that we may use'}. "
            "`wait_for` returns when it can be.",
            self._peer,
        )
