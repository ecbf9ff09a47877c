"""The public nodes of a simulation that only hold things for others, and that come and go."""

from pathlib import Path
from random import Random

import anyio
from attrs import Factory, define

from a2al import Node
from a2al._base.concurrency import BackgroundTasks
from a2al.testing._network import Network


@define(eq=False)
class Holder:
    node: Node
    opened: anyio.Event = Factory(anyio.Event)
    leaving: anyio.Event = Factory(anyio.Event)
    closed: anyio.Event = Factory(anyio.Event)
    running: anyio.CancelScope = Factory(anyio.CancelScope)


class Holders:
    """The holders that are running, oldest first. Each has a new machine, and half have no data folder."""

    def __init__(self, network: Network, folder: Path, random: Random, tasks: BackgroundTasks) -> None:
        self.running: list[Holder] = []
        self._network = network
        self._folder = folder
        self._random = random
        self._tasks = tasks
        self._count = 0

    async def add(self) -> Holder:
        self._count += 1
        folder = self._folder / f"holder{self._count}" if self._random.random() < 0.5 else None
        holder = Holder(self._network.node(folder))
        self._tasks.start(self._run, holder)
        await holder.opened.wait()
        self.running.append(holder)
        return holder

    async def remove(self, holder: Holder, *, kill: bool) -> None:
        self.running.remove(holder)
        if kill:
            self._network.kill(holder.node)
            holder.running.cancel()
        holder.leaving.set()
        await holder.closed.wait()

    async def _run(self, holder: Holder) -> None:
        with holder.running:
            async with holder.node:
                holder.opened.set()
                await holder.leaving.wait()
        holder.closed.set()
