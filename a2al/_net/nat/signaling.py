"""The driver of one `Rendezvous`: its socket to the hub's room, and its datagrams."""

import logging
from collections.abc import Callable
from contextlib import suppress

import anyio
from attrs import evolve, frozen

from a2al._base.concurrency import Notifier, WakeTimer, open_tasks
from a2al._base.environment import Environment
from a2al._net.dht import DhtDriver
from a2al._net.mux import DatagramMux
from a2al._net.nat import tcp
from a2al._net.nat.stun import StunDispatcher
from a2al._net.nat.websocket import WebSocket, open_websocket
from a2al._net.quic import QuicDriver
from a2al.core.addresses import Address, Path, Scope, scope
from a2al.core.identity.aid import AID
from a2al.core.nat import signaling
from a2al.core.nat.kinds import LocalCandidates
from a2al.core.nat.outputs import PunchNow, Selected, SendDatagram, SendSignal
from a2al.core.nat.rendezvous import Answered, Left, Rendezvous
from a2al.core.nat.signaling import Hub
from a2al.core.nat.stun import Message
from a2al.transports._interface import Unsupported
from a2al.transports._write_queue import BROKEN

Report = Callable[[Answered | Left], None]
Taker = Callable[[Answered | Left | PunchNow | Selected], None]

logger = logging.getLogger("a2al.nat")


@frozen
class NetStack:
    """What all of a node's meetings share."""

    port: DatagramMux
    stun: StunDispatcher
    dht: DhtDriver
    quic: QuicDriver
    environment: Environment


class SignalingSession:
    """A caller gives `patience_s`. `path` is the latest that the meeting has opened."""

    def __init__(
        self,
        net: NetStack,
        local: AID,
        peer: AID,
        hub: Hub,
        informant: Scope,
        *,
        known: bool,
        may_be_public: bool,
        patience_s: float | None,
    ) -> None:
        self.hub = hub
        self.is_calling = patience_s is not None
        self.began_at = anyio.current_time()
        self.path: Path | None = None
        self._net = net
        self._informant = informant
        self._known = known
        self._may_be_public = may_be_public
        self._patience_s = patience_s
        self._target = (
            f"/ice?room={signaling.room_of(local, peer)}" + f"&target={peer}&caller={local}" * self.is_calling
        )
        self._machine: Rendezvous | None = None
        self._left: Left | None = None
        self._scope, self._timer, self._changed = anyio.CancelScope(), WakeTimer(), Notifier()

    @property
    def is_in_room(self) -> bool:
        return self._left is None

    @property
    def answered_at(self) -> float | None:
        return self._machine.answered_at if self._machine else None

    @property
    def peer_nat_type(self) -> int:
        return self._machine.peer_nat_type if self._machine else 0

    def wake(self) -> None:
        self._timer.wake()

    def abandon(self) -> None:
        self._scope.cancel()

    async def follow(self, report: Report) -> None:
        """Report how it goes to another dial than its own."""
        while self._left is None and self.answered_at is None:
            await self._changed.wait()
        if self.answered_at is not None:
            report(Answered())
        while self._left is None:
            await self._changed.wait()
        report(self._left)

    async def run(self, take: Taker) -> None:
        left = Left("the call was cut short")
        try:
            with self._scope:
                opening = open_websocket(
                    self._net.port.transport,
                    self.hub,
                    self._informant,
                    self._target,
                    cipher=self._net.port.cipher,
                    may_be_public=self._may_be_public,
                )
                async with opening as (socket, place):
                    await self._meet(socket, await self._vantage(place), scope(place[0]), take)
        except (tcp.OutOfBounds, Unsupported) as error:
            left = Left(str(error), None)
        except BROKEN as error:
            left = Left(tcp.why(error))
        except Exception:  # a fault of ours that a stranger can reach must cost no more than its meeting
            logger.exception("A meeting at %s failed", self.hub.url)
        finally:
            self._leave(left, take)

    async def _vantage(self, hub: Address) -> LocalCandidates:
        vantage = self._net.dht.machine.whereabouts.vantage(scope(hub[0]))
        is_placed = any((":" in host) == (":" in hub[0]) for host, _ in (*vantage.seen, *vantage.own))
        if not is_placed and (seen := await self._net.stun.reflect(hub)):
            return evolve(vantage, seen=(seen, *vantage.seen))
        return vantage

    async def _meet(self, socket: WebSocket, vantage: LocalCandidates, side: Scope, take: Taker) -> None:
        def hear(message: Message, path: Path) -> None:
            machine.handle_stun(message, path, anyio.current_time())
            self._timer.wake()

        async def keep_reading() -> None:
            with suppress(*BROKEN):
                while self._left is None:
                    machine.handle_word(signaling.decode(await socket.receive()), environment.now())
                    self._timer.wake()
            machine.handle_hangup("the hub closed the room", anyio.current_time())
            self._timer.wake()

        environment, relay = self._net.environment, self._net.port.relay
        with self._net.stun.checking(hear) as credentials:
            options = environment.random, anyio.current_time()
            self._machine = machine = Rendezvous(
                credentials,
                vantage,
                side,
                *options,
                known=self._known,
                opening_s=anyio.current_time() - self.began_at,
                patience_s=self._patience_s,
            )
            async with open_tasks() as tasks:
                tasks.start(keep_reading)
                while True:
                    if relay.address:
                        machine.handle_relay(relay.address, anyio.current_time())
                    self._step(machine, socket, take)
                    if machine.is_over:
                        return
                    self._timer.wake_by(machine.deadline)
                    await self._timer.wait()

    def _step(self, machine: Rendezvous, socket: WebSocket, take: Taker) -> None:
        for output in machine.drain(anyio.current_time()):
            if self._net.environment.trace:
                self._net.environment.trace(output)
            match output:
                case SendSignal(word):
                    socket.send(signaling.encode(word))
                case SendDatagram(datagram, path):
                    self._net.port.send([datagram], *path)
                case Left():
                    socket.close()
                    self._leave(output, take)
                case Answered():
                    take(output)
                    self._changed.notify()
                case PunchNow(path) | Selected(path):
                    self.path = path
                    take(output)

    def _leave(self, left: Left, take: Taker) -> None:
        if self._left is None:
            self._left = left
            take(left)
            self._changed.notify()
