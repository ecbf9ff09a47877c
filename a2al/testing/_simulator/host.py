"""One machine of a simulation, and its node's runs: starting, stopping and crashing."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from random import Random

import anyio
from attrs import evolve

from a2al import AID, Agent, Node, StorageFailed
from a2al._background import Signal
from a2al._system import current_system
from a2al.testing._network import Network
from a2al.testing._routers import Nat
from a2al.testing._simulator.disk import Disk

Life = Callable[["Host", Agent], Awaitable[None]]


class Host:
    """It has an `agent` while its node runs. `life` is that agent's program, begun anew in each run."""

    node: Node
    aid: AID

    def __init__(self, network: Network, folder: Path, nat: Nat, random: Random, *, turn: bool) -> None:
        self.folder = folder
        self.nat = nat
        self.disk = Disk(random)
        self.skew_s = 0.0
        self.agent: Agent | None = None
        self._network = network
        self._turn = turn
        self._changed = Signal()
        self._running = self._living = anyio.CancelScope()
        self._down_s = 0.0

    async def keep_running(self, life: Life) -> None:
        true = current_system.get()
        current_system.set(evolve(true, wall=lambda: true.wall() + self.skew_s, worker=lambda: self.disk))
        while True:
            self.node = self._network.node(self.folder, nat=self.nat, turn=self._turn)
            self._down_s, self.disk.is_off = 1.0, False
            with anyio.CancelScope() as self._running, suppress(StorageFailed):
                async with self.node:
                    await self._live(life)
            await anyio.sleep(self._down_s)

    async def up(self) -> Agent:
        while self.agent is None:
            await self._changed.wait()
        return self.agent

    def stop(self, down_s: float) -> None:
        self._down_s, self.agent = down_s, None
        self._living.cancel()

    def crash(self, down_s: float) -> None:
        """Nothing that the node does from here on reaches its disk or the network."""
        self._network.kill(self.node)
        self.disk.is_off = True
        self._down_s, self.agent = down_s, None
        self._running.cancel()

    async def _live(self, life: Life) -> None:
        agent = await self.node.agent("agent")
        with anyio.CancelScope() as self._living:
            try:
                self.agent, self.aid = agent, agent.aid
                self._changed.notify()
                await life(self, agent)
            finally:
                self.agent = None
