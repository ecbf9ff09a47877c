"""Making and answering calls through hubs, and passing on the paths that they open.

`TraversalManager` has all the node's signaling sessions, and drives `IncomingCalls` and `UdpPunches`.
A `SignalingSession` is one socket to a hub, and drives one `Rendezvous`.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

import anyio
from attrs import evolve

from a2al._base.concurrency import BackgroundTasks, Notifier, open_tasks
from a2al._base.driver import MachineLoop
from a2al._net.nat import tcp
from a2al._net.nat.websocket import WebSocket, open_websocket
from a2al._net.net_stack import NetStack
from a2al.core.access import Policy
from a2al.core.addresses import Address, Path, Scope, scope
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.nat import signaling
from a2al.core.nat.calls import PAIRS_REMEMBERED, CallThroughHub, IncomingCalls, OpenSession, Pair, pair_of
from a2al.core.nat.ice import PathSelected, SendDatagram
from a2al.core.nat.kinds import LocalCandidates
from a2al.core.nat.rendezvous import (
    CheckReceived,
    PeerAnswered,
    PunchNow,
    Rendezvous,
    RendezvousOutput,
    SessionEnded,
)
from a2al.core.nat.signaling import Hub, Incoming, PunchRequest, SendSignal
from a2al.core.nat.stun import StunMessage
from a2al.core.nat.udp_punch import PathOpened, UdpPunches, udp_address_of
from a2al.core.quic.connection import Connection
from a2al.core.quic.events import Greeted, PunchReceived, Welcomed
from a2al.transports._interface import Unsupported
from a2al.transports._write_queue import BROKEN

ProgressListener = Callable[[PeerAnswered | SessionEnded], None]
"""Is told how a call goes: `SessionEnded` in the end, and before that perhaps `PeerAnswered`."""

PathEvent = PunchNow | PathSelected | CheckReceived
"""What a rendezvous finds out about a path."""

logger = logging.getLogger("a2al.nat")


class PathListener(Protocol):
    """The driver of a dial, which passes what it is told to the `Dial` methods of the same names."""

    def handle_path(self, path: Path) -> None: ...

    def handle_check(self, path: Path) -> None: ...


class TraversalManager:
    """Runs the node's signaling sessions, as caller and as callee.

    A session makes no connection. It finds paths, and every dial of that pair that is `listening` tries them.
    A pair has only one session on a hub, so its dials share that too.

    `policies` gives the access rules of each agent that may be called. `nat_types` has the number by which
    each peer last described its NAT. `own_hubs` are the user's choice.
    """

    def __init__(self, net: NetStack, own_hubs: Sequence[Hub], tasks: BackgroundTasks) -> None:
        self.policies: dict[AID, Callable[[], Policy]] = {}
        self.nat_types: LruCache[Pair, int] = LruCache(PAIRS_REMEMBERED)
        self._net = net
        self._own_hubs = own_hubs
        self._tasks = tasks
        self._incoming = IncomingCalls()
        self._udp_punches = UdpPunches(net.environment.random)
        self._sessions: dict[Pair, list[SignalingSession]] = {}
        self._listeners: dict[Pair, list[PathListener]] = {}
        # a2ald does not say when its end of a connection is a relay, so we remember what ICE showed.
        self._peer_relays: LruCache[Pair, Address] = LruCache(PAIRS_REMEMBERED)
        net.stun.on_punch_response = self._handle_punch_response
        net.quic.on(PunchReceived, self._handle_punch)
        net.quic.on(Greeted, self._handle_connection)
        net.quic.on(Welcomed, self._handle_connection)

    @contextmanager
    def listening(self, pair: Pair, listener: PathListener) -> Iterator[None]:
        """Tell `listener` of each path to the peer that is worth dialling now, during the block."""
        listeners = self._listeners.setdefault(pair, [])
        listeners.append(listener)
        for session in self._open_sessions(pair):
            if session.path:
                listener.handle_path(session.path)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[pair]

    async def call(self, pair: Pair, call: CallThroughHub, report: ProgressListener) -> None:
        """Call a peer through a hub. If the pair is in a session there already, report on that one.

        A punch is asked for over UDP as well. Its path goes to the listeners, and nothing is reported of it.
        """
        reaches_internet = self._net.dht.machine.reaches_internet
        may_be_public = call.may_be_public(self._own_hubs, reaches_internet=reaches_internet)
        if hub_address := udp_address_of(call, may_be_public=may_be_public):
            self._request_punch(pair, hub_address)
        for session in self._open_sessions(pair):
            if session.hub == call.hub:
                await session.follow(report)
                return
        session = self._add_session(
            pair,
            call.hub,
            call.source_scope,
            may_be_public=may_be_public,
            answer_timeout_s=call.answer_timeout_s,
        )
        await self._run_session(pair, session, report)

    def handle_incoming(self, hub: Hub, incoming: Incoming) -> None:
        """A hub that we are registered at has announced a call."""
        pair = pair_of(incoming)
        if pair is None or self._tasks.closed:
            return
        now = self._net.environment.now()
        sessions = [session.summary() for session in self._open_sessions(pair)]
        self._incoming.handle_call(pair, hub, self._policy(pair), sessions, now)
        for answer in self._incoming.drain(now):
            # We chose this hub ourselves, so it may be anywhere.
            session = self._add_session(
                answer.pair, answer.hub, Scope.MACHINE, may_be_public=True, answer_timeout_s=None
            )
            self._tasks.start(self._answer, answer.pair, session)

    def handle_punch_request(self, hub: Hub, hub_scope: Scope, request: PunchRequest) -> None:
        """A hub that we are registered at has passed on a request for a punch."""
        if pair := pair_of(request):
            local = self._net.dht.machine.address_discovery.local_candidates(hub_scope)
            now = self._net.environment.now()
            self._udp_punches.handle_request(request, pair, self._policy(pair), hub, hub_scope, local, now)
            self._drain_udp_punches()

    def handle_moved(self) -> None:
        """Abandon all sessions. The addresses that they gave are stale, and their sockets probably dead."""
        for sessions in self._sessions.values():
            for session in sessions:
                session.abandon()

    def handle_relay(self) -> None:
        """The node's relay has changed."""
        for sessions in self._sessions.values():
            for session in sessions:
                session.handle_relay()

    def _request_punch(self, pair: Pair, hub_address: Address) -> None:
        hub_host, _ = hub_address
        local = self._net.dht.machine.address_discovery.local_candidates(scope(hub_host))
        self._udp_punches.request(pair, hub_address, local, self._net.environment.now())
        self._drain_udp_punches()

    def _handle_punch_response(self, response: StunMessage, path: Path) -> None:
        self._udp_punches.handle_response(response, path, self._net.environment.now())
        self._drain_udp_punches()

    def _drain_udp_punches(self) -> None:
        for output in self._udp_punches.drain(self._net.environment.now()):
            if self._net.environment.trace:
                self._net.environment.trace(output)
            match output:
                case SendDatagram(datagram, path):
                    self._net.port.send([datagram], path.address, path.relayed)
                case PathOpened(pair, path):
                    self._announce_path(pair, path)

    def _policy(self, pair: Pair) -> Policy | None:
        local, _ = pair
        return self.policies[local]() if local in self.policies else None

    def _open_sessions(self, pair: Pair) -> list["SignalingSession"]:
        return [session for session in self._sessions.get(pair, ()) if session.is_open]

    def _add_session(
        self,
        pair: Pair,
        hub: Hub,
        source_scope: Scope,
        *,
        may_be_public: bool,
        answer_timeout_s: float | None,
    ) -> "SignalingSession":
        session = SignalingSession(
            self._net,
            pair,
            hub,
            source_scope,
            known=self._incoming.is_known(pair, self._policy(pair)),
            may_be_public=may_be_public,
            answer_timeout_s=answer_timeout_s,
        )
        self._sessions.setdefault(pair, []).append(session)
        return session

    async def _answer(self, pair: Pair, session: "SignalingSession") -> None:
        try:
            await self._run_session(pair, session, report=lambda _: None)
        finally:
            self._incoming.handle_answer_ended()

    async def _run_session(self, pair: Pair, session: "SignalingSession", report: ProgressListener) -> None:
        local, peer = pair
        punches: list[Connection] = []  # the handshakes that we start as callee, to open our NAT

        def handle_path(found: PathEvent) -> None:
            if isinstance(found, CheckReceived):
                for listener in self._listeners.get(pair, ()):
                    listener.handle_check(found.path)
                return
            self.nat_types.put(pair, session.peer_nat_type)
            match found:
                case PathSelected(path, peer_relayed=True):
                    self._peer_relays.put(pair, path.address)
                case PunchNow(path, is_callee=True):
                    punches.extend(self._net.quic.offer(local, peer, path))
            self._announce_path(pair, found.path)

        try:
            await session.run(report, handle_path)
        finally:
            self._sessions[pair].remove(session)
            if not self._sessions[pair]:
                del self._sessions[pair]
            for connection in punches:
                if not connection.is_greeted:
                    connection.close("the caller took another")
            self._net.quic.flush_soon()

    def _announce_path(self, pair: Pair, path: Path) -> None:
        for listener in self._listeners.get(pair, ()):
            listener.handle_path(path)

    def _handle_punch(self, event: PunchReceived) -> None:
        """The peer's half of a punch got through, so its NAT is open to us at that address.

        We dial it there. Taking its connection for ours could take one that it made to call us.
        """
        connection = event.connection
        self._announce_path((connection.local, connection.peer.aid), connection.path)

    def _handle_connection(self, event: Greeted | Welcomed) -> None:
        connection = event.connection
        pair = connection.local, connection.peer.aid
        if self._peer_relays.get(pair) == connection.address:
            connection.handle_peer_relayed()
        self._incoming.handle_connected(pair, dialled=connection.dialled)


class SignalingSession:
    """Our end of one signaling session: the socket to the hub, and the `Rendezvous` that runs over it.

    A caller gives `answer_timeout_s`, and a callee gives None. `source_scope` and `may_be_public` limit where
    the hub may be, as for `tcp.locate`. `path` is the latest that the rendezvous has found.
    """

    def __init__(
        self,
        net: NetStack,
        pair: Pair,
        hub: Hub,
        source_scope: Scope,
        *,
        known: bool,
        may_be_public: bool,
        answer_timeout_s: float | None,
    ) -> None:
        self.hub = hub
        self.path: Path | None = None
        self._net = net
        self._pair = pair
        self._source_scope = source_scope
        self._known = known
        self._may_be_public = may_be_public
        self._answer_timeout_s = answer_timeout_s
        self._is_calling = answer_timeout_s is not None
        self._began_at = anyio.current_time()
        self._scope = anyio.CancelScope()
        self._progress = Notifier()
        self._ended: SessionEnded | None = None
        # These two are made once the socket is open and our addresses are known.
        self._machine: Rendezvous | None = None
        self._loop: MachineLoop[RendezvousOutput] | None = None
        # These two are given to `run`.
        self._report: ProgressListener = lambda _: None
        self._on_path: Callable[[PathEvent], None] = lambda _: None

    @property
    def is_open(self) -> bool:
        """Whether we are still in the session at the hub. The rendezvous may go on a little longer."""
        return self._ended is None

    @property
    def answered_at(self) -> float | None:
        return self._machine.answered_at if self._machine else None

    @property
    def peer_nat_type(self) -> int:
        return self._machine.peer_nat_type if self._machine else 0

    def summary(self) -> OpenSession:
        return OpenSession(self.hub, self._is_calling, self._began_at, self.answered_at)

    def handle_relay(self) -> None:
        """Offer the node's relay to the peer, if there is one."""
        if self._machine and self._net.port.relay.address:
            self._machine.handle_relay(self._net.port.relay.address, self._net.environment.now())
            self._wake()

    def abandon(self) -> None:
        self._scope.cancel()

    async def follow(self, report: ProgressListener) -> None:
        """Report how the session goes to a second dial, which shares it with whoever runs it."""
        while self._ended is None and self.answered_at is None:
            await self._progress.wait()
        if self.answered_at is not None:
            report(PeerAnswered())
        while self._ended is None:
            await self._progress.wait()
        report(self._ended)

    async def run(self, report: ProgressListener, on_path: Callable[[PathEvent], None]) -> None:
        """Join the session, and run the rendezvous until it is over. A failure is reported, not raised."""
        self._report = report
        self._on_path = on_path
        ended = SessionEnded("the call was cut short")
        try:
            with self._scope:
                async with open_websocket(
                    self._net.port.transport,
                    self.hub,
                    self._source_scope,
                    self._request_target(),
                    cipher=self._net.port.cipher,
                    may_be_public=self._may_be_public,
                ) as (socket, hub_address):
                    candidates = await self._gather_candidates(hub_address)
                    await self._run_rendezvous(socket, candidates, scope(hub_address[0]))
        except (tcp.ForbiddenAddress, Unsupported) as error:
            ended = SessionEnded(str(error), retry=None)
        except BROKEN as error:
            ended = SessionEnded(tcp.describe_failure(error))
        except Exception:  # a fault of ours that a stranger can reach must cost no more than its session
            logger.exception("A signaling session at %s failed", self.hub.url)
        finally:
            self._end(ended)

    def _request_target(self) -> str:
        local, peer = self._pair
        target = f"/ice?room={signaling.session_id_of(local, peer)}"
        if self._is_calling:
            target += f"&target={peer}&caller={local}"
        return target

    async def _gather_candidates(self, hub_address: Address) -> LocalCandidates:
        """Collect our addresses. If none is known in the hub's address family, ask the hub for one."""
        hub_host, _ = hub_address
        candidates = self._net.dht.machine.address_discovery.local_candidates(scope(hub_host))
        hub_is_ipv6 = ":" in hub_host
        if any((":" in host) == hub_is_ipv6 for host, _ in candidates.seen + candidates.own):
            return candidates
        if seen := await self._net.stun.ask_our_address(hub_address):
            return evolve(candidates, seen=(seen, *candidates.seen))
        return candidates

    async def _run_rendezvous(self, socket: WebSocket, candidates: LocalCandidates, hub_scope: Scope) -> None:
        environment = self._net.environment
        with self._net.stun.checking(self._handle_stun) as credentials:
            now = environment.now()
            machine = Rendezvous(
                credentials,
                candidates,
                hub_scope,
                environment.random,
                now,
                known=self._known,
                opening_s=now.mono - self._began_at,
                answer_timeout_s=self._answer_timeout_s,
            )
            self._machine = machine
            self.handle_relay()
            self._loop = MachineLoop(machine, partial(self._carry_out, socket), environment)
            async with open_tasks() as tasks:
                tasks.start(self._keep_reading, machine, socket)
                await self._loop.run(until=lambda: machine.is_over)

    async def _keep_reading(self, machine: Rendezvous, socket: WebSocket) -> None:
        with suppress(*BROKEN):
            while self.is_open:
                signal = signaling.decode(await socket.receive())
                machine.handle_signal(signal, self._net.environment.now())
                self._wake()
        machine.handle_socket_closed(self._net.environment.now())
        self._wake()

    def _handle_stun(self, message: StunMessage, path: Path) -> None:
        if self._machine:
            self._machine.handle_stun(message, path, self._net.environment.now())
            self._wake()

    def _wake(self) -> None:
        if self._loop:
            self._loop.wake()

    def _carry_out(self, socket: WebSocket, output: RendezvousOutput) -> None:
        if self._net.environment.trace:
            self._net.environment.trace(output)
        match output:
            case SendSignal(signal):
                socket.send(signaling.encode(signal))
            case SendDatagram(datagram, path):
                self._net.port.send([datagram], path.address, path.relayed)
            case PeerAnswered():
                self._report(output)
                self._progress.notify()
            case PunchNow(path) | PathSelected(path):
                self.path = path
                self._on_path(output)
            case CheckReceived():
                self._on_path(output)
            case SessionEnded():
                socket.close()
                self._end(output)

    def _end(self, ended: SessionEnded) -> None:
        """Report the end of the session. Only the first reason counts."""
        if self._ended is None:
            self._ended = ended
            self._report(ended)
            self._progress.notify()
