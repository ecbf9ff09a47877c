"""The scenario of the sleepers: notes are left for agents that are away, and each holder is replaced."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

import anyio

from a2al import Agent
from a2al._base.concurrency import BackgroundTasks, open_tasks
from a2al.testing._network import Network
from a2al.testing._routers import Nat
from a2al.testing._simulator import quotas
from a2al.testing._simulator.holders import Holder, Holders
from a2al.testing._simulator.host import CLOCK_ERRORS_S, Host, wrong_offset_s
from a2al.testing._simulator.ledger import Ledger
from a2al.testing._simulator.mail import Mail
from a2al.testing._simulator.monitor import Monitor

FAULTS = ("kills", "wrong clocks", "narrow links", "loss", "full inboxes", "full holders", "full disks")
NATS: tuple[Nat, ...] = ("none", "full-cone", "port-restricted")
HOLDERS = 5
SMALL_SIZES = (20, 700, 2500)  # of notes that holders always have room for, so their sender never comes back
ANY_SIZES = (20, 700, 15_000)
SETTLE_S = 30.0  # between two changes among the holders
REPAIR_S = 300.0  # that holders are given to notice that one of them was killed


class Sleepers:
    """Each seed uses some of the faults. In all, no node that was given a note is left to hand it over."""

    def __init__(self, network: Network, folder: Path, random: Random, monitor: Monitor) -> None:
        self._faults = random.sample(FAULTS, random.randint(2, 5))
        self._network = network
        self._folder = folder
        self._random = random
        self._monitor = monitor
        self._ledger = Ledger(random)
        self._counts = self._ledger.counts
        self._mail = Mail(self._ledger, random)
        self._hosts: list[Host] = []
        self._returning: list[Host] = []  # senders that went with notes still queued

    async def run(self) -> Counter[str]:
        self._network.delay_s = self._random.choice([0.001, 0.02, 0.1])
        self._network.loss = 0.02 if "loss" in self._faults else 0
        with ExitStack() as stack:
            if "full inboxes" in self._faults:
                stack.enter_context(quotas.small_inboxes(self._counts))
            if "full holders" in self._faults:
                stack.enter_context(quotas.small_mailboxes())
            async with open_tasks() as tasks:
                await self._play(tasks)
        return self._counts

    async def _play(self, tasks: BackgroundTasks) -> None:
        tasks.start(self._monitor.keep_checking, self._hosts, 10)
        holders = Holders(self._network, self._folder, self._random, tasks)
        for _ in range(HOLDERS):
            await holders.add()
        sleepers = [await self._make_sleeper(tasks) for _ in range(2)]
        async with anyio.create_task_group() as group:
            group.start_soon(self._write_and_go, tasks, sleepers[0], ANY_SIZES)
            group.start_soon(self._write_and_go, tasks, sleepers[1], SMALL_SIZES)

        first_holders = self._random.sample(holders.running, HOLDERS)
        for holder in first_holders:
            await self._replace(holders, holder)
            if self._random.random() < 0.15:
                await self._look_in(sleepers[0])
        await self._write_and_go(tasks, sleepers[1], ANY_SIZES)  # which needs the sleeper's record

        async with anyio.create_task_group() as group:
            for host in [*sleepers, *self._returning]:
                group.start_soon(self._wake, host)
        self._network.loss = 0
        await self._monitor.demand(partial(self._mail.undelivered, [*sleepers, *self._returning]))
        self._monitor.check_logs()

    async def _make_sleeper(self, tasks: BackgroundTasks) -> Host:
        host = await self._make_host(tasks)
        if host.has_had_wrong_clock:
            await anyio.sleep(20)
            host.set_clock(0)
            await anyio.sleep(90)  # for the node to notice, and to publish the agent
        await anyio.sleep(10)
        self._send_away(host)
        return host

    async def _write_and_go(self, tasks: BackgroundTasks, sleeper: Host, sizes: Sequence[int]) -> None:
        host = await self._make_host(tasks)
        agent = await host.up()
        self._narrow_sometimes(host)
        if self._strikes("full disks", "senders with a full disk"):
            host.disk.failure_rate = 0.5
        for _ in range(self._random.randint(2, 6)):
            with host.allowing_refusals():
                await self._mail.send_note(agent, sleeper.aid, self._random.choice(sizes))
            if self._strikes("wrong clocks", "clocks stepped while sending", 0.1):
                host.set_clock(wrong_offset_s(self._random))
        host.disk.failure_rate = 0

        with anyio.move_on_after(60):
            await self._monitor.demand(partial(self._unstored, agent))
        if await self._unstored(agent):  # or else it goes with its clock still wrong
            host.set_clock(0)
            await self._monitor.demand(
                partial(self._unstored, agent, first_only="full holders" in self._faults)
            )
        await anyio.sleep(SETTLE_S)
        if await self._unstored(agent):
            self._counts["senders with notes that holders refused"] += 1
            self._returning.append(host)
        else:
            self._counts["senders gone for good"] += 1
        self._send_away(host)

    async def _unstored(self, agent: Agent, *, first_only: bool = False) -> str | None:
        deeds = {deed.id: deed for deed in self._ledger.messages()}
        for delivery in (await agent.outbox())[: 1 if first_only else None]:
            if await delivery.status() == "queued":
                return f"{deeds.get(delivery.id, 'a note')} has not been stored for its sleeping recipient"
        return None

    async def _replace(self, holders: Holders, old: Holder) -> None:
        new = await holders.add()
        if self._strikes("narrow links", "narrow links", 0.2):
            self._network.shape(new.node, up_kbit_s=256, down_kbit_s=256)
        await anyio.sleep(SETTLE_S)
        is_killed = self._strikes("kills", "holders killed")
        self._counts["holders closed"] += not is_killed
        await holders.remove(old, kill=is_killed)
        await anyio.sleep(REPAIR_S if is_killed else SETTLE_S)
        if self._strikes("wrong clocks", "holders with a wrong clock", 0.3):
            node = self._random.choice(holders.running).node
            self._network.set_clock(node, wrong_offset_s(self._random))
            await anyio.sleep(2 * SETTLE_S)
            self._network.set_clock(node, 0)
            await anyio.sleep(SETTLE_S)

    async def _look_in(self, sleeper: Host) -> None:
        """What it collects now must not come again, though holders may be handing it on meanwhile."""
        self._counts["brief wakings"] += 1
        await sleeper.start_again()
        await anyio.sleep(self._random.choice([0.5, 2, 20]))
        self._send_away(sleeper)

    async def _wake(self, host: Host) -> None:
        has_wrong_clock = self._strikes("wrong clocks", "wakings with a wrong clock", 0.8)
        # By the first the latest sender's key is from the future, and by the second all mail is too old.
        offset_s = self._random.choice([-CLOCK_ERRORS_S[0], CLOCK_ERRORS_S[-1], wrong_offset_s(self._random)])
        host.set_clock(offset_s if has_wrong_clock else 0)
        self._narrow_sometimes(host)
        if "full inboxes" in self._faults:
            host.busy_until = anyio.current_time() + 60
        await host.start_again()
        await anyio.sleep(20)
        host.set_clock(0)

    async def _make_host(self, tasks: BackgroundTasks) -> Host:
        folder = self._folder / str(len(self._hosts))
        host = Host(self._network, folder, self._random.choice(NATS), self._random, turn=False)
        self._hosts.append(host)
        if self._strikes("wrong clocks", "agents made under a wrong clock", 0.3):
            host.set_clock(wrong_offset_s(self._random))
        tasks.start(host.keep_running, self._live)
        await host.up()
        return host

    async def _live(self, host: Host, agent: Agent) -> None:
        await self._mail.check_disk(agent)
        async with open_tasks() as tasks:
            tasks.start(self._mail.keep_listening, agent)
            await self._mail.keep_taking(host, agent)

    def _send_away(self, host: Host) -> None:
        if self._strikes("kills", "crashes"):
            host.crash()
        else:
            host.stop()

    def _narrow_sometimes(self, host: Host) -> None:
        if self._strikes("narrow links", "narrow links"):
            self._network.shape(host.node, up_kbit_s=64, down_kbit_s=64)

    def _strikes(self, fault: str, counted_as: str, chance: float = 0.5) -> bool:
        strikes = fault in self._faults and self._random.random() < chance
        self._counts[counted_as] += strikes
        return strikes
