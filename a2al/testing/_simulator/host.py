"""One machine of a simulation, and its node's runs: starting, stopping and crashing."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import anyio
from attrs import evolve

from a2al import AID, Agent, InvalidIdentity, Node, StorageFailed
from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.environment import current_environment
from a2al.testing._network import Network
from a2al.testing._routers import Nat
from a2al.testing._simulator.disk import Disk

Life = Callable[["Host", Agent], Awaitable[None]]

CLOCK_ERRORS_S = (420, 3600, 86_400, 8 * 86_400, 31 * 86_400)


def wrong_offset_s(random: Random) -> float:
    """From minutes to a month, slow or fast."""
    return random.choice([-1, 1]) * random.choice(CLOCK_ERRORS_S)


class Host:
    """It has an `agent` while its node runs. `life` is that agent's program, begun anew in each run.

    That program finishes no message before `busy_until`.
    """

    node: Node
    aid: AID

    def __init__(self, network: Network, folder: Path, nat: Nat, random: Random, *, turn: bool) -> None:
        self.folder = folder
        self.nat = nat
        self.disk = Disk(random)
        self.agent: Agent | None = None
        self.busy_until = 0.0
        self.has_had_wrong_clock = False
        self._network = network
        self._turn = turn
        self._clock_offset_s = 0.0
        self._changed = Notifier()
        self._restart = WakeTimer()
        self._running = self._living = anyio.CancelScope()
        self._down_s = 0.0

    async def keep_running(self, life: Life) -> None:
        on_disk = evolve(current_environment.get(), worker=lambda: self.disk)
        while True:
            current_environment.set(on_disk)
            self.node = self._network.node(
                self.folder, nat=self.nat, turn=self._turn, clock_offset_s=self._clock_offset_s
            )
            # The program reads the machine's clock too, when it makes keys.
            current_environment.set(evolve(on_disk, wall=lambda: on_disk.wall() + self._clock_offset_s))
            self._down_s, self.disk.is_off = 1.0, False
            with anyio.CancelScope() as self._running, suppress(StorageFailed):
                async with self.node:
                    await self._live(life)
            self._restart.wake_by(anyio.current_time() + self._down_s)
            await self._restart.wait()

    async def up(self) -> Agent:
        while self.agent is None:
            await self._changed.wait()
        return self.agent

    def set_clock(self, offset_s: float) -> None:
        """It may be called before the first run."""
        self._clock_offset_s = offset_s
        self.has_had_wrong_clock |= abs(offset_s) >= CLOCK_ERRORS_S[0]
        if hasattr(self, "node"):
            self._network.set_clock(self.node, offset_s)

    @property
    def refusals(self) -> tuple[type[Exception], ...]:
        """What its node may raise when it is asked to send or to sign."""
        return (StorageFailed, InvalidIdentity) if self.has_had_wrong_clock else (StorageFailed,)

    @contextmanager
    def allowing_refusals(self) -> Iterator[None]:
        """They are looked up only when one is raised, since the clock may go wrong during the block."""
        try:  # noqa: SIM105, because `suppress` would look them up now
            yield
        except self.refusals:
            pass

    def stop(self, down_s: float = math.inf) -> None:
        self._down_s, self.agent = down_s, None
        self._living.cancel()

    def crash(self, down_s: float = math.inf) -> None:
        """Nothing that the node does from here on reaches its disk or the network."""
        self._network.kill(self.node)
        self.disk.is_off = True
        self._down_s, self.agent = down_s, None
        self._running.cancel()

    async def start_again(self) -> Agent:
        self._restart.wake()
        return await self.up()

    async def _live(self, life: Life) -> None:
        agent = await self.node.agent("agent")
        with anyio.CancelScope() as self._living:
            try:
                self.agent, self.aid = agent, agent.aid
                self._changed.notify()
                await life(self, agent)
            finally:
                self.agent = None
