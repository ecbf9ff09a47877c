"""The `shifts` scenario: a team whose members are seldom on together shares a room, and runs jobs.

Everything must wait with an ordinary seed or, in some runs, with a named mailbox. The first member is the
planner and the room's creator, and the others are its workers. At the end they are on only one at a time.
"""

from collections import Counter
from pathlib import Path
from random import Random

import anyio

import a2al
from a2al import Agent
from a2al._base.concurrency import BackgroundTasks, open_tasks
from a2al.testing._network import Network
from a2al.testing._simulator.checks import PLAINTEXT, Monitor, require
from a2al.testing._simulator.jobs import JobFailed, JobWorkload
from a2al.testing._simulator.participant import SimulatedNode, wrong_offset_s
from a2al.testing._simulator.shift_room import ShiftRoom
from a2al.testing._topology import Nat

FAULTS = (
    "crashes", "overlaps", "loss", "wrong clocks", "failed writes",
    "absent mailbox", "full mailbox", "removal",
)  # fmt: skip
NATS: tuple[Nat, ...] = ("full-cone", "port-restricted")
MEMBERS = 3
SHIFTS = 9
SHIFT_LENGTHS_S = (0.3, 3, 20)
CALM_SHIFT_S = 30.0
CALM_ROUNDS_MAX = 8
SMALL_MAILBOX_BYTES = 150_000
CHECK_INTERVAL_S = 10.0


class ShiftsScenario:
    """One run of `shifts`, with three members behind NAT and some of the `FAULTS`."""

    def __init__(self, network: Network, folder: Path, random: Random, monitor: Monitor) -> None:
        self._faults = random.sample(FAULTS, random.randint(2, 5))
        self._network = network
        self._folder = folder
        self._random = random
        self._monitor = monitor
        self._counts: Counter[str] = Counter()
        self._jobs = JobWorkload(self._counts, random)
        self._members: list[SimulatedNode] = []
        self._mailbox: SimulatedNode | None = None
        self._room: ShiftRoom | None = None
        monitor.expected_in_logs = (JobFailed, TimeoutError)

    @property
    def room(self) -> ShiftRoom:
        assert self._room is not None
        return self._room

    async def run(self) -> Counter[str]:
        """Run the scenario, and return counts of what happened."""
        self._network.delay_s = self._random.choice([0.001, 0.02, 0.1])
        async with self._network.node(self._folder / "seed"), open_tasks() as tasks:
            tasks.start(self._monitor.keep_checking, self._members, CHECK_INTERVAL_S)
            await self._set_up(tasks)
            self._network.loss = 0.02 if "loss" in self._faults else 0
            for _ in range(SHIFTS):
                await self._run_shift()
            self._network.loss = 0
            await self._recover()
            self._check_disks()
            self._monitor.check_logs()
        self._jobs.count_ends()
        return self._counts

    async def _set_up(self, tasks: BackgroundTasks) -> None:
        """Start the mailbox if there is one, have each member publish itself, and create the room."""
        if self._random.random() < 0.6:
            quota = SMALL_MAILBOX_BYTES if "full mailbox" in self._faults else 2**30
            self._mailbox = await self._add(
                tasks, "mailbox", "none", mailbox_for=a2al.ANYONE, mailbox_bytes=quota
            )
        for number in range(MEMBERS):
            names_it = self._mailbox is not None and self._random.random() < 0.7
            mailboxes = [self._mailbox.node.address] if self._mailbox and names_it else []
            self._counts["members that name a mailbox"] += names_it
            member = await self._add(tasks, str(number), self._random.choice(NATS), mailboxes=mailboxes)
            self._members.append(member)
            await anyio.sleep(5)
            await member.stop_and_wait()
        self._room = ShiftRoom([member.aid for member in self._members], self._counts, self._random)
        await self._room.create(await self._members[0].start_again())
        await self._members[0].stop_and_wait()

    async def _add(self, tasks: BackgroundTasks, name: str, nat: Nat, **options: object) -> SimulatedNode:
        participant = SimulatedNode(
            self._network, self._folder / name, nat, self._random, turn=False, **options
        )
        tasks.start(participant.keep_running, self._run_agent)
        await participant.wait_for_agent()
        return participant

    async def _run_agent(self, participant: SimulatedNode, agent: Agent) -> None:
        """What a member does by itself whenever it is on."""
        if participant is self._mailbox or participant not in self._members:
            await anyio.sleep_forever()
        async with open_tasks() as tasks:
            if participant is self._members[0]:
                await self._jobs.keep_planning(participant, agent)
            else:
                await self._jobs.keep_working(
                    participant, agent, lambda: tasks.start(self._join, participant, agent)
                )

    async def _join(self, participant: SimulatedNode, agent: Agent) -> None:
        with participant.ignoring_expected_errors():
            await self.room.join(agent)

    async def _run_shift(self) -> None:
        working = self._random.sample(self._members, 2 if self._draw_fault("overlaps") else 1)
        is_mailbox_absent = self._mailbox is not None and self._draw_fault("absent mailbox")
        if self._mailbox and is_mailbox_absent:
            self._mailbox.crash()
        async with anyio.create_task_group() as group:
            for member in working:
                group.start_soon(self._work, member)
        if self._mailbox and is_mailbox_absent:
            await self._mailbox.start_again()
        await anyio.sleep(self._random.choice([1, 60, 400]))

    async def _work(self, member: SimulatedNode) -> None:
        """Start a member, have it act a few times, and take it off again."""
        if self._draw_fault("wrong clocks"):
            member.set_clock(wrong_offset_s(self._random))
            self._jobs.has_had_wrong_clock |= member is self._members[0]
        await member.start_again()
        if self._draw_fault("failed writes"):
            member.disk.failure_rate = 0.2
        length_s = self._random.choice(SHIFT_LENGTHS_S)
        actions = self._random.randint(2, 8)
        for _ in range(actions):
            await member.run_while_up(self._act)
            await anyio.sleep(length_s / actions)
        member.disk.failure_rate = 0
        await member.wait_for_agent()
        if self._draw_fault("crashes"):
            self._jobs.handle_crash(member.aid)
            member.crash()
        await member.stop_and_wait()
        member.set_clock(0)

    async def _act(self, member: SimulatedNode, agent: Agent) -> None:
        is_planner = member is self._members[0]
        draw = self._random.random()
        with member.ignoring_expected_errors():
            if draw < 0.05:
                await agent.rotate()
                self._counts["rotations"] += 1
            elif not is_planner:
                await self.room.join(agent)
                await self.room.append(agent)
            elif draw < 0.3:
                await self.room.append(agent)
            elif draw < 0.4 and "removal" in self._faults:
                await self.room.remove_last(agent)
            else:
                for _ in range(self._random.randint(1, 3)):
                    await self._jobs.send(agent, self._random.choice(self._members[1:]).aid)
                if draw > 0.6:
                    await self._jobs.cancel_one(agent)
            await self.room.check(agent, with_files=False)

    async def _recover(self) -> None:
        """Run the members in turn, with no faults, until nothing is left to do."""
        self._jobs.is_calm = True
        problem = None
        for _ in range(CALM_ROUNDS_MAX):
            for member in self._members:
                await self._run_calmly(member)
            # A large file that no mailbox has taken can only go directly.
            if worker := self._jobs.find_file_with_worker():
                self._counts["meetings for a file"] += 1
                await self._run_calmly(self._members[0], *(one for one in self._members if one.aid == worker))
            problem = self._jobs.find_unfinished() or self.room.find_divergence()
            problem = problem or self.room.find_missing_file()
            if problem is None:
                return
        require(False, f"after {CALM_ROUNDS_MAX} shifts of each member, {problem}")

    async def _run_calmly(self, *members: SimulatedNode) -> None:
        async def check(member: SimulatedNode, agent: Agent) -> None:
            await self.room.join(agent)
            await self.room.check(agent, with_files=True)

        for member in members:
            await member.start_again()
        await anyio.sleep(CALM_SHIFT_S)
        for member in members:
            await member.run_while_up(check)
        for member in members:
            await member.stop_and_wait()
        if self._mailbox:
            quota = (await self._mailbox.node.status()).mailbox_quota
            require(quota and 0 <= quota.used_bytes <= quota.limit_bytes, f"a mailbox keeps {quota}")

    def _check_disks(self) -> None:
        for name in ("seed", "mailbox"):
            for path in (self._folder / name).rglob("*"):
                require(not path.is_file() or PLAINTEXT not in path.read_bytes(), f"the {name} has plaintext")

    def _draw_fault(self, fault: str) -> bool:
        """Decide whether a fault happens this time, and count it if so. It must be one that this run uses."""
        happens = fault in self._faults and self._random.random() < 0.3
        if happens:
            self._counts[fault] += 1
        return happens
