"""A participant of a simulation: one agent with its node, its wall clock and its disk."""

import errno
import math
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import anyio
from attrs import evolve

from a2al import AID, Agent, InvalidIdentity, Node, StorageFailed
from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.environment import Worker, current_environment
from a2al.testing._network import Network
from a2al.testing._topology import Nat

T = TypeVar("T")

Program = Callable[["SimulatedNode", Agent], Awaitable[None]]
"""What a participant's agent does. It starts anew each time that the node does."""

CLOCK_ERRORS_S = (420, 3600, 86_400, 8 * 86_400, 31 * 86_400)
FAST_WRITE_S = 0.002
RETRY_DELAY_S = 1.0  # before a node that its disk has stopped is started again


def wrong_offset_s(random: Random) -> float:
    """Pick the error of a wrong clock: from minutes to a month, slow or fast."""
    return random.choice([-1, 1]) * random.choice(CLOCK_ERRORS_S)


class _WriteFailed(sqlite3.OperationalError, OSError):
    """A failed write. It is of both the type that a commit raises and the type that a file's write does."""


class Disk(Worker):
    """A disk whose writes take time and may fail. All of them fail while it `is_off`.

    A write takes effect half way through its time, so a crash may come before it, or between it and its
    answer.
    """

    def __init__(self, random: Random) -> None:
        self.failure_rate = 0.0
        self.slowest_s = FAST_WRITE_S
        self.is_off = False
        self._random = random

    async def write(self, work: Callable[[], T]) -> T:
        half_s = self._random.random() * self.slowest_s / 2
        with anyio.CancelScope(shield=True):  # as with a real worker, work that has begun is waited for
            await anyio.sleep(half_s)
            if self.is_off or self._random.random() < self.failure_rate:
                raise _WriteFailed(errno.EIO, "disk I/O error")
            result = work()
            await anyio.sleep(half_s)
        return result


class SimulatedNode:
    """One agent on a computer of its own, whose node can be stopped, crashed and started again.

    `options` go to each of its nodes.

    Attributes:
        node: The latest node. Each start makes a new one, on the same data folder.
        aid: The agent's AID, from the first start on.
        agent: The agent, or None while the node is down.
        busy_until: The agent finishes no message before this time, so that its inbox fills.
    """

    node: Node
    aid: AID

    def __init__(
        self, network: Network, folder: Path, nat: Nat, random: Random, *, turn: bool, **options: Any
    ) -> None:
        self.nat = nat
        self.disk = Disk(random)
        self.agent: Agent | None = None
        self.busy_until = 0.0
        self.has_had_wrong_clock = False
        self._network = network
        self._folder = folder
        self._options = {"turn": turn, **options}
        self._is_open = False
        self._closed = Notifier()
        self._action_scope = anyio.CancelScope()
        self._clock_offset_s = 0.0
        self._started = Notifier()
        self._restart_timer = WakeTimer()
        self._node_scope = anyio.CancelScope()
        self._program_scope = anyio.CancelScope()
        self._downtime_s = 0.0

    async def keep_running(self, program: Program) -> None:
        """Run the node and the agent's program, and start both again after each stop or crash."""
        environment = evolve(current_environment.get(), worker=lambda: self.disk)

        def wall() -> float:
            return environment.wall() + self._clock_offset_s

        while True:
            current_environment.set(environment)  # to which the network adds the clock's error
            self.node = self._network.node(
                self._folder, nat=self.nat, clock_offset_s=self._clock_offset_s, **self._options
            )
            # The program reads the computer's clock too, when it makes keys.
            current_environment.set(evolve(environment, wall=wall))
            self._downtime_s = RETRY_DELAY_S
            self.disk.is_off = False
            self._is_open = True
            with anyio.CancelScope() as self._node_scope, suppress(StorageFailed):
                async with self.node:
                    await self._run_program(program)
            self._is_open = False
            self._closed.notify()
            self._restart_timer.wake_by(anyio.current_time() + self._downtime_s)
            await self._restart_timer.wait()

    async def wait_for_agent(self) -> Agent:
        """Wait until the node is up, and return its agent."""
        while self.agent is None:
            await self._started.wait()
        return self.agent

    def set_clock(self, offset_s: float) -> None:
        """Set the error of the wall clock. This may be called before the first start."""
        self._clock_offset_s = offset_s
        if abs(offset_s) >= min(CLOCK_ERRORS_S):
            self.has_had_wrong_clock = True
        if hasattr(self, "node"):
            self._network.set_clock(self.node, offset_s)

    @property
    def expected_errors(self) -> tuple[type[Exception], ...]:
        """What the node may rightly raise when it is asked to send or to sign."""
        if self.has_had_wrong_clock:
            return StorageFailed, InvalidIdentity
        return (StorageFailed,)

    @contextmanager
    def ignoring_expected_errors(self) -> Iterator[None]:
        """Suppress `expected_errors`, as they are when one is raised: the clock may go wrong in the block."""
        try:  # noqa: SIM105, because `suppress` would look them up now
            yield
        except self.expected_errors:
            pass

    def stop(self, downtime_s: float = math.inf) -> None:
        """Close the node in the ordinary way, and start it again after this long."""
        self._downtime_s = downtime_s
        self.agent = None
        self._program_scope.cancel()

    async def stop_and_wait(self) -> None:
        """Close the node unless it has been stopped already, and wait until it has closed."""
        while self._is_open or self._downtime_s < math.inf:
            if self._downtime_s < math.inf:  # it may be starting again after a crash
                await self.wait_for_agent()
                self.stop()
            await self._closed.wait()

    async def run_while_up(self, action: Program) -> None:
        """Run an action once the node is up. A crash cancels it."""
        agent = await self.wait_for_agent()
        with anyio.CancelScope() as self._action_scope:
            await action(self, agent)

    def crash(self, downtime_s: float = math.inf) -> None:
        """Like `stop`, but nothing that the node does from now on reaches its disk or the network."""
        self._network.kill(self.node)
        self.disk.is_off = True
        self._downtime_s = downtime_s
        self.agent = None
        self._action_scope.cancel()
        self._node_scope.cancel()

    async def start_again(self) -> Agent:
        """End the node's downtime now, and return its agent once it is up."""
        self._restart_timer.wake()
        return await self.wait_for_agent()

    async def _run_program(self, program: Program) -> None:
        agent = await self.node.agent("agent")
        with anyio.CancelScope() as self._program_scope:
            try:
                self.agent = agent
                self.aid = agent.aid
                self._started.notify()
                await program(self, agent)
            finally:
                self.agent = None
