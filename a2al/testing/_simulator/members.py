"""The scenario of the members: agents that know each other work through a storm, and it all comes right."""

from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import combinations, permutations
from pathlib import Path
from random import Random
from typing import get_args

import anyio

import a2al
from a2al._base.concurrency import TaskScope, open_tasks
from a2al.testing._network import Network
from a2al.testing._routers import Nat
from a2al.testing._simulator import gauges, quotas
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.impostor import keep_pretending
from a2al.testing._simulator.ledger import Ledger
from a2al.testing._simulator.monitor import Monitor
from a2al.testing._simulator.storm import Storm
from a2al.testing._simulator.workload import PASSING, Workload

SEEDS = 2


class Members:
    """Three to five hosts, of which the first two are the seeds."""

    def __init__(self, network: Network, folder: Path, random: Random, monitor: Monitor) -> None:
        turn = random.random() < 0.5  # without which only the kinds that always connect are used
        nats = [nat for nat in get_args(Nat) if turn or nat not in ("symmetric", "udp-blocked")]
        nats = nats if random.random() < 0.75 else ["none"]
        kinds = ["none"] * SEEDS + random.choices(nats, k=random.randint(1, 3))
        self._hosts = [Host(network, folder / str(n), nat, random, turn=turn) for n, nat in enumerate(kinds)]  # type: ignore[arg-type]
        self._network = network
        self._random = random
        self._monitor = monitor
        self._never_empty: dict[Host, list[str]] = {}
        self._ledger = Ledger(random)
        self._workload = Workload(self._hosts, self._ledger, random)
        self._storm = Storm(network, self._hosts, SEEDS, nats, random)

    async def run(self, storm_s: float) -> Counter[str]:
        has_full_inboxes = "full inboxes" in self._storm.faults
        with quotas.small_inboxes(self._ledger.counts) if has_full_inboxes else nullcontext():
            await self._play(storm_s)
        return self._ledger.counts + self._storm.counts

    async def _play(self, storm_s: float) -> None:
        async with open_tasks() as tasks:
            for host in self._hosts:
                tasks.start(host.keep_running, self._workload.live)
                await host.up()
            tasks.start(self._monitor.keep_checking, self._hosts, 1)
            await self._introduce()
            mischief = TaskScope(tasks)
            mischief.start(self._storm.blow)
            mischief.start(lambda: keep_pretending(self._network, self._hosts, self._ledger, self._random))
            await anyio.sleep(storm_s)
            mischief.close()
            self._storm.calm()
            self._workload.rest()
            await anyio.sleep(45)  # for the hosts that are down, and the last acts
            undelivered = partial(self._workload.mail.undelivered, self._hosts)
            for promise in (self._workload.room.unshared, undelivered, self._unreachable, self._left_in_hand):
                await self._monitor.demand(promise)
            self._monitor.check_logs()

    async def _introduce(self) -> None:
        agents = [await host.up() for host in self._hosts]
        for agent in agents:
            await agent.access.allow(a2al.ANYONE)
        await self._workload.room.create()
        for one, other in combinations(agents, 2):
            contact = (
                await one.contacts.add(await other.contacts.invite()) if self._random.random() < 0.3 else None
            )
            if contact is None:
                await one.contacts.request(other.aid)
                await other.contacts.request(one.aid)
        await self._monitor.demand(self._strangers)
        self._workload.ready.set()

    async def _strangers(self) -> str | None:
        for host in self._hosts:
            states = [contact.state for contact in await (await host.up()).contacts.list()]
            if states != ["mutual"] * (len(self._hosts) - 1):
                return f"an agent's contacts are {states}"
        return None

    async def _unreachable(self) -> str | None:
        for one, other in permutations(self._hosts, 2):
            agent, passing = await one.up(), PASSING + one.refusals
            try:
                await agent.resolve(other.aid)
                await self._workload.call(agent, other.aid)
            except passing as error:
                return f"an agent is out of reach: {error}"
        return None

    async def _left_in_hand(self) -> str | None:
        """Each table need only be seen empty once."""
        for host in self._hosts:
            now = gauges.leftovers(host.node)
            self._never_empty[host] = [name for name in self._never_empty.get(host, now) if name in now]
        names = sorted({name for names in self._never_empty.values() for name in names})
        return f"an idle node still has {' and '.join(names)}" if names else None
