"""The `members` scenario: agents that know each other work together under faults, and must then recover."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import combinations, permutations
from pathlib import Path
from random import Random
from typing import get_args

import anyio

import a2al
from a2al._base.concurrency import BackgroundTasks, TaskScope, open_tasks
from a2al.testing._network import Network
from a2al.testing._simulator.checks import Monitor, RunHistory, leftovers
from a2al.testing._simulator.faults import FaultInjector, keep_impersonating, small_inboxes
from a2al.testing._simulator.participant import SimulatedNode
from a2al.testing._simulator.workload import CALL_ERRORS, Workload
from a2al.testing._topology import Nat

SEED_NODES = 2
CHECK_INTERVAL_S = 1.0
SETTLE_S = 45.0  # after the faults, for the nodes that are down to start and the last actions to end


class MembersScenario:
    """One run of `members`, with three to five participants.

    The first two are the network's seeds, so they are public and keep their addresses.
    """

    def __init__(self, network: Network, folder: Path, random: Random, monitor: Monitor) -> None:
        turn = random.random() < 0.5
        nats = _choose_nats(random, turn=turn)
        placements: list[Nat] = ["none"] * SEED_NODES
        placements += random.choices(nats, k=random.randint(1, 3))
        self._participants = [
            SimulatedNode(network, folder / str(number), nat, random, turn=turn)
            for number, nat in enumerate(placements)
        ]
        self._network = network
        self._random = random
        self._monitor = monitor
        self._never_empty: dict[SimulatedNode, set[str]] = {}
        self._history = RunHistory(random)
        self._workload = Workload(self._participants, self._history, random)
        self._injector = FaultInjector(
            network, self._participants, random, movable=self._participants[SEED_NODES:], nats=nats
        )

    async def run(self, storm_s: float) -> Counter[str]:
        """Run with faults for `storm_s` seconds, check the recovery, and return counts of what happened."""
        with ExitStack() as stack:
            if "full inboxes" in self._injector.faults:
                stack.enter_context(small_inboxes(self._history.counts))
            async with open_tasks() as tasks:
                for participant in self._participants:
                    tasks.start(participant.keep_running, self._workload.run_agent)
                    await participant.wait_for_agent()
                tasks.start(self._monitor.keep_checking, self._participants, CHECK_INTERVAL_S)
                await self._introduce()
                await self._work_under_faults(tasks, storm_s)
                await self._check_recovery()
        return self._history.counts + self._injector.counts

    async def _introduce(self) -> None:
        """Make every agent a member of the room, and a contact of every other."""
        agents = [await participant.wait_for_agent() for participant in self._participants]
        for agent in agents:
            await agent.access.allow(a2al.ANYONE)
        await self._workload.room.create()
        for one, other in combinations(agents, 2):
            if self._random.random() < 0.3:
                await one.contacts.add(await other.contacts.invite())
            else:
                await one.contacts.request(other.aid)
                await other.contacts.request(one.aid)
        await self._monitor.wait_until_clear(self._find_missing_contact)

    async def _work_under_faults(self, tasks: BackgroundTasks, storm_s: float) -> None:
        self._workload.start()
        faults = TaskScope(tasks)
        faults.start(self._injector.keep_injecting)
        faults.start(
            partial(keep_impersonating, self._network, self._participants, self._history.counts, self._random)
        )
        await anyio.sleep(storm_s)
        faults.close()
        self._injector.heal()
        self._workload.stop()

    async def _check_recovery(self) -> None:
        await anyio.sleep(SETTLE_S)
        await self._monitor.wait_until_clear(self._workload.room.find_divergence)
        await self._monitor.wait_until_clear(
            partial(self._workload.mail.find_undelivered, self._participants)
        )
        await self._monitor.wait_until_clear(self._find_unreachable)
        await self._monitor.wait_until_clear(self._find_leak)
        self._monitor.check_logs()

    async def _find_missing_contact(self) -> str | None:
        for participant in self._participants:
            agent = await participant.wait_for_agent()
            states = [contact.state for contact in await agent.contacts.list()]
            if states != ["mutual"] * (len(self._participants) - 1):
                return f"an agent's contacts are {states}"
        return None

    async def _find_unreachable(self) -> str | None:
        for one, other in permutations(self._participants, 2):
            agent = await one.wait_for_agent()
            expected_errors = CALL_ERRORS + one.expected_errors
            try:
                await agent.resolve(other.aid)
                await self._workload.call(agent, other.aid)
            except expected_errors as error:
                return f"an agent is out of reach: {error}"
        return None

    async def _find_leak(self) -> str | None:
        """Name the tables that have never been seen empty. Once is enough, since routine work goes on."""
        leaks: set[str] = set()
        for participant in self._participants:
            in_use = set(leftovers(participant.node))
            never_empty = self._never_empty.setdefault(participant, in_use)
            never_empty.intersection_update(in_use)
            leaks |= never_empty
        return f"an idle node still has {' and '.join(sorted(leaks))}" if leaks else None


def _choose_nats(random: Random, *, turn: bool) -> list[Nat]:
    """Pick the kinds of router that a run may use. Without TURN, they are only those that always connect."""
    if random.random() >= 0.75:
        return ["none"]
    return [nat for nat in get_args(Nat) if turn or nat not in ("symmetric", "udp-blocked")]
