"""The `sleepers` scenario: notes are left for agents that are offline, and every holder is then replaced.

A sleeper is such a recipient. By the time it starts, no node that was given a note is left, so the note
arrives only if the holders have handed it on.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from random import Random

import anyio
from attrs import Factory, define

from a2al import Agent, Node
from a2al._base.concurrency import BackgroundTasks, open_tasks
from a2al.testing._network import Network
from a2al.testing._simulator.checks import Monitor, RunHistory
from a2al.testing._simulator.faults import small_inboxes, small_mailboxes
from a2al.testing._simulator.participant import CLOCK_ERRORS_S, SimulatedNode, wrong_offset_s
from a2al.testing._simulator.workload import LARGE_MESSAGE_BYTES, MailWorkload
from a2al.testing._topology import Nat

FAULTS = ("kills", "wrong clocks", "narrow links", "loss", "full inboxes", "full holders", "full disks")
NATS: tuple[Nat, ...] = ("none", "full-cone", "port-restricted")
HOLDERS = 5
SMALL_SIZES = (20, 700, 2500)  # of notes that holders always have space for, so their sender never comes back
ANY_SIZES = (20, 700, LARGE_MESSAGE_BYTES)
CHECK_INTERVAL_S = 10.0
SETTLE_S = 30.0  # between two changes among the holders
REPAIR_S = 300.0  # that holders are given to notice that one of them was killed


@define(eq=False)
class HolderNode:
    """A public node with no agent, which only keeps records and mail for others."""

    node: Node
    opened: anyio.Event = Factory(anyio.Event)
    closing: anyio.Event = Factory(anyio.Event)
    closed: anyio.Event = Factory(anyio.Event)
    scope: anyio.CancelScope = Factory(anyio.CancelScope)

    async def run(self) -> None:
        with self.scope:
            async with self.node:
                self.opened.set()
                await self.closing.wait()
        self.closed.set()


class HolderSet:
    """The holders that are running, oldest first. Each has a new computer, and half have no data folder."""

    def __init__(self, network: Network, folder: Path, random: Random, tasks: BackgroundTasks) -> None:
        self.running: list[HolderNode] = []
        self._network = network
        self._folder = folder
        self._random = random
        self._tasks = tasks
        self._added = 0

    async def add(self) -> HolderNode:
        """Start a new holder, and wait until it is open."""
        self._added += 1
        folder = self._folder / f"holder{self._added}" if self._random.random() < 0.5 else None
        holder = HolderNode(self._network.node(folder))
        self._tasks.start(holder.run)
        await holder.opened.wait()
        self.running.append(holder)
        return holder

    async def remove(self, holder: HolderNode, *, kill: bool) -> None:
        """Close or kill a holder, and wait until it has gone."""
        self.running.remove(holder)
        if kill:
            self._network.kill(holder.node)
            holder.scope.cancel()
        holder.closing.set()
        await holder.closed.wait()


class SleepersScenario:
    """One run of `sleepers`, with two sleepers, three senders and some of the `FAULTS`."""

    def __init__(self, network: Network, folder: Path, random: Random, monitor: Monitor) -> None:
        self._faults = random.sample(FAULTS, random.randint(2, 5))
        self._network = network
        self._folder = folder
        self._random = random
        self._monitor = monitor
        self._history = RunHistory(random)
        self._counts = self._history.counts
        self._mail = MailWorkload(self._history, random)
        self._participants: list[SimulatedNode] = []
        self._returning: list[SimulatedNode] = []  # senders that went offline with notes still queued

    async def run(self) -> Counter[str]:
        """Run the scenario, and return counts of what happened."""
        self._network.delay_s = self._random.choice([0.001, 0.02, 0.1])
        self._network.loss = 0.02 if "loss" in self._faults else 0
        with ExitStack() as stack:
            if "full inboxes" in self._faults:
                stack.enter_context(small_inboxes(self._counts))
            if "full holders" in self._faults:
                stack.enter_context(small_mailboxes())
            async with open_tasks() as tasks:
                await self._run_steps(tasks)
        return self._counts

    async def _run_steps(self, tasks: BackgroundTasks) -> None:
        tasks.start(self._monitor.keep_checking, self._participants, CHECK_INTERVAL_S)
        holders = HolderSet(self._network, self._folder, self._random, tasks)
        for _ in range(HOLDERS):
            await holders.add()
        first_sleeper = await self._make_sleeper(tasks)
        second_sleeper = await self._make_sleeper(tasks)
        async with anyio.create_task_group() as group:
            group.start_soon(self._run_sender, tasks, first_sleeper, ANY_SIZES)
            group.start_soon(self._run_sender, tasks, second_sleeper, SMALL_SIZES)

        for holder in self._random.sample(holders.running, HOLDERS):
            await self._replace_holder(holders, holder)
            if self._random.random() < 0.15:
                await self._wake_briefly(first_sleeper)
        # A new sender needs the sleeper's record, so that must have been handed on too.
        await self._run_sender(tasks, second_sleeper, ANY_SIZES)

        waking = [first_sleeper, second_sleeper, *self._returning]
        async with anyio.create_task_group() as group:
            for participant in waking:
                group.start_soon(self._wake, participant)
        self._network.loss = 0
        await self._monitor.wait_until_clear(partial(self._mail.find_undelivered, waking))
        self._monitor.check_logs()

    async def _make_sleeper(self, tasks: BackgroundTasks) -> SimulatedNode:
        """Start a new agent, give its node the time to publish it, and take it offline."""
        sleeper = await self._add_participant(tasks)
        if sleeper.has_had_wrong_clock:
            await anyio.sleep(20)
            sleeper.set_clock(0)
            await anyio.sleep(90)  # for the node to notice, and to publish the agent
        await anyio.sleep(10)
        self._take_offline(sleeper)
        return sleeper

    async def _run_sender(self, tasks: BackgroundTasks, sleeper: SimulatedNode, sizes: Sequence[int]) -> None:
        """Start a new agent, which sends a sleeper some notes and goes offline once holders have them."""
        sender = await self._add_participant(tasks)
        agent = await sender.wait_for_agent()
        self._maybe_narrow_link(sender)
        if self._draw_fault("full disks", "senders with a full disk"):
            sender.disk.failure_rate = 0.5
        for _ in range(self._random.randint(2, 6)):
            with sender.ignoring_expected_errors():
                await self._mail.send_note(agent, sleeper.aid, self._random.choice(sizes))
            if self._draw_fault("wrong clocks", "clocks stepped while sending", chance=0.1):
                sender.set_clock(wrong_offset_s(self._random))
        sender.disk.failure_rate = 0

        with anyio.move_on_after(60):
            await self._monitor.wait_until_clear(partial(self._find_unstored, agent))
        if await self._find_unstored(agent):  # or else it goes offline with its clock still wrong
            sender.set_clock(0)
            first_only = "full holders" in self._faults  # which may refuse the rest
            await self._monitor.wait_until_clear(partial(self._find_unstored, agent, first_only=first_only))
        await anyio.sleep(SETTLE_S)
        if await self._find_unstored(agent):
            self._counts["senders with notes that holders refused"] += 1
            self._returning.append(sender)
        else:
            self._counts["senders gone for good"] += 1
        self._take_offline(sender)

    async def _find_unstored(self, agent: Agent, *, first_only: bool = False) -> str | None:
        """Describe a note in the agent's outbox that no holder has yet."""
        notes = {note.id: note for note in self._history.messages()}
        deliveries = await agent.outbox()
        if first_only:
            deliveries = deliveries[:1]
        for delivery in deliveries:
            if await delivery.status() == "queued":
                return f"{notes.get(delivery.id, 'a note')} has not been stored for its sleeping recipient"
        return None

    async def _replace_holder(self, holders: HolderSet, old: HolderNode) -> None:
        new = await holders.add()
        if self._draw_fault("narrow links", "narrow links", chance=0.2):
            self._network.shape(new.node, up_kbit_s=256, down_kbit_s=256)
        await anyio.sleep(SETTLE_S)
        if self._draw_fault("kills", "holders killed"):
            await holders.remove(old, kill=True)
            await anyio.sleep(REPAIR_S)
        else:
            self._counts["holders closed"] += 1
            await holders.remove(old, kill=False)
            await anyio.sleep(SETTLE_S)
        if self._draw_fault("wrong clocks", "holders with a wrong clock", chance=0.3):
            node = self._random.choice(holders.running).node
            self._network.set_clock(node, wrong_offset_s(self._random))
            await anyio.sleep(2 * SETTLE_S)
            self._network.set_clock(node, 0)
            await anyio.sleep(SETTLE_S)

    async def _wake_briefly(self, sleeper: SimulatedNode) -> None:
        """Start a sleeper for a moment. What it collects must not come again, though holders hand it on."""
        self._counts["brief wakings"] += 1
        await sleeper.start_again()
        await anyio.sleep(self._random.choice([0.5, 2, 20]))
        self._take_offline(sleeper)

    async def _wake(self, participant: SimulatedNode) -> None:
        """Start a participant for the rest of the run."""
        has_wrong_clock = self._draw_fault("wrong clocks", "wakings with a wrong clock", chance=0.8)
        a_little_slow = -min(CLOCK_ERRORS_S)  # so the latest sender's key seems to be from the future
        very_fast = max(CLOCK_ERRORS_S)  # so all mail seems too old
        offset_s = self._random.choice([a_little_slow, very_fast, wrong_offset_s(self._random)])
        participant.set_clock(offset_s if has_wrong_clock else 0)
        self._maybe_narrow_link(participant)
        if "full inboxes" in self._faults:
            participant.busy_until = anyio.current_time() + 60
        await participant.start_again()
        await anyio.sleep(20)
        participant.set_clock(0)

    async def _add_participant(self, tasks: BackgroundTasks) -> SimulatedNode:
        folder = self._folder / str(len(self._participants))
        participant = SimulatedNode(
            self._network, folder, self._random.choice(NATS), self._random, turn=False
        )
        self._participants.append(participant)
        if self._draw_fault("wrong clocks", "agents made under a wrong clock", chance=0.3):
            participant.set_clock(wrong_offset_s(self._random))
        tasks.start(participant.keep_running, self._run_agent)
        await participant.wait_for_agent()
        return participant

    async def _run_agent(self, participant: SimulatedNode, agent: Agent) -> None:
        await self._mail.check_disk(agent)
        async with open_tasks() as tasks:
            tasks.start(self._mail.keep_watching_deliveries, agent)
            await self._mail.keep_receiving(participant, agent)

    def _take_offline(self, participant: SimulatedNode) -> None:
        if self._draw_fault("kills", "crashes"):
            participant.crash()
        else:
            participant.stop()

    def _maybe_narrow_link(self, participant: SimulatedNode) -> None:
        if self._draw_fault("narrow links", "narrow links"):
            self._network.shape(participant.node, up_kbit_s=64, down_kbit_s=64)

    def _draw_fault(self, fault: str, counted_as: str, chance: float = 0.5) -> bool:
        """Decide whether a fault happens this time, and count it if so. It must be one that this run uses."""
        happens = fault in self._faults and self._random.random() < chance
        if happens:
            self._counts[counted_as] += 1
        return happens
