"""The driver of the node's `QuicEndpoint`: it feeds it, sends its datagrams and hands out its events."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.environment import Environment
from a2al._net.mux import DatagramMux, Runs
from a2al._net.stream_waiters import StreamWaiters
from a2al.core.addresses import Address, Path
from a2al.core.identity.aid import AID
from a2al.core.quic.connection import Connection
from a2al.core.quic.events import StreamReady, Transmit
from a2al.core.quic.node_endpoint import NodeEndpoint

E = TypeVar("E")

MOVING_BYTES_MIN = 1000  # more than keep-alives move
SAME_NODE: Address = ("0.0.0.0", 1)
"""Where an agent of this node is dialled. Datagrams sent there never reach the transport."""

BUSY_OUTPUTS = 3  # more outputs than this from one batch of datagrams means that several streams are moving
HELD_PUSHES_MAX = 8  # messages held back at most, so that the peer works on these while we make more
REFUSALS_TIMEOUT_S = 1.0
REFUSALS_CHECK_S = 0.01
_TIMER_SLACK_S = 1e-6  # an event loop may run a timer this much early


class QuicDriver:
    """Runs a `QuicEndpoint` on the event loop.

    Tasks act on connections and streams directly, and then call `flush_soon`. The sending is left to one
    task, so that all that they write in one turn of the loop shares datagrams. It does not use `MachineLoop`,
    because arriving datagrams and whole messages are flushed at once, without waiting for a turn.
    """

    def __init__(self, machine: NodeEndpoint, mux: DatagramMux, environment: Environment) -> None:
        self.machine = machine
        self._mux = mux
        self._environment = environment
        self._timer = WakeTimer()
        self.waiters = StreamWaiters(self._timer)
        self._flush_wanted = Notifier()
        self._flush_done = Notifier()
        self._is_busy = False
        self._is_closed = False
        self._held_pushes = 0
        self._listeners: dict[type, list[Callable[[Any], None]]] = {}

    def on(self, event: type[E], listener: Callable[[E], None]) -> None:
        """Add a listener for a kind of event. It must not wait, or call `flush`."""
        self._listeners.setdefault(event, []).append(listener)

    def offer(self, local: AID, peer: AID, path: Path) -> list[Connection]:
        """Dial a peer that is calling us. Return nothing if a limit forbids it, or the agent has gone."""
        connection = None
        if self.machine.hosts(local):
            connection = self.machine.offer(local, peer, path, self._environment.now())
        self.flush_soon()
        return [connection] if connection else []

    def flush_soon(self) -> None:
        """Have any waiting work done in the next turn of the event loop."""
        if self.machine.has_work:
            self._flush_wanted.notify()

    def push(self) -> None:
        """Send a whole message now, unless other streams are likely to add to it."""
        self._held_pushes += 1
        if self._is_busy and self._held_pushes < HELD_PUSHES_MAX:
            self.flush_soon()
        elif self.machine.has_work:
            self.flush()

    async def pushed(self) -> None:
        """Like `push`, but return only when that step has been taken."""
        self.push()
        if self._held_pushes and self.machine.has_work:
            await self._flush_done.wait()

    def flush(self, arrived: Runs | None = None, relayed: bool = False) -> None:
        """Take one step: feed the machine, carry out its outputs, and set the timer."""
        machine = self.machine
        now = self._environment.now()
        trace = self._environment.trace
        if self._is_closed:
            arrived = None  # a peer that dials again at once must reach the next node, and not this one
        for datagrams, source in arrived or ():
            machine.handle_datagrams(datagrams, source, now, relayed=relayed)
        machine.handle_timeout(now)
        outputs = machine.drain(now)
        self._held_pushes = 0
        if arrived:
            self._is_busy = len(outputs) > BUSY_OUTPUTS
        for output in outputs:
            if type(output) is Transmit:
                if output.address == SAME_NODE:
                    machine.handle_datagrams(output.datagrams, SAME_NODE, now)
                else:
                    self._mux.send(output.datagrams, output.address, output.relayed)
                continue
            if trace:
                trace(output)
            if type(output) is not StreamReady:
                for listener in self._listeners[type(output)]:
                    listener(output)
            else:
                self.waiters.wake(output.stream)
        self.flush_soon()
        self._timer.wake_by(machine.deadline)
        self._flush_done.notify()

    async def keep_time(self) -> None:
        """Serve the deadlines of the machine and of those who wait on streams, until cancelled."""
        while True:
            await self._timer.wait()
            self.flush()
            self.waiters.wake_due(anyio.current_time() + _TIMER_SLACK_S)
            self._timer.wake_by(self.waiters.deadline)

    async def keep_flushing(self) -> None:
        """Flush whenever `flush_soon` asks for it, until cancelled."""
        while True:
            if not self.machine.has_work:
                await self._flush_wanted.wait()
            await anyio.lowlevel.checkpoint()  # so that tasks woken along with this one can write first
            if self.machine.has_work:
                self.flush()

    def progress(self) -> dict[Connection, int]:
        """Count the bytes moved so far on each open connection on which we are calling."""
        return {one: one.moved_bytes for one in self.machine.connections if one.is_calling}

    def has_progressed(self, before: dict[Connection, int]) -> bool:
        """Whether a dial has been answered since, or more has moved than keep-alives account for."""
        return any(
            connection not in before or moved - before[connection] >= MOVING_BYTES_MIN
            for connection, moved in self.progress().items()
        )

    async def flushed(self, only: Collection[Connection] | None = None) -> None:
        """Wait for what has been written to finished streams to arrive, on all connections or only these."""
        while any(one.is_flushing for one in self.machine.connections if only is None or one in only):
            await self._flush_done.wait()

    async def close_for_restart(self) -> None:
        """Close, in such a way that callers who have had no answer go on to the node that opens next."""
        with anyio.move_on_after(REFUSALS_TIMEOUT_S):
            while self.machine.refuse_unanswered():
                self.flush()
                await anyio.sleep(REFUSALS_CHECK_S)
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self.machine.close("the node has closed")
        self.flush()
