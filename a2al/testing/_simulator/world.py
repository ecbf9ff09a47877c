"""One simulation: set the agents up, blow the storm, calm it, and demand that everything comes right."""

import logging
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import combinations, permutations
from pathlib import Path
from random import Random
from typing import get_args

import anyio

import a2al
from a2al._background import Errands, open_tasks
from a2al.testing._network import Network
from a2al.testing._routers import Nat
from a2al.testing._simulator import gauges
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.impostor import keep_pretending
from a2al.testing._simulator.ledger import Ledger, Violation, require
from a2al.testing._simulator.storm import Storm
from a2al.testing._simulator.workload import PASSING, Workload
from a2al.testing._virtual_time import run

SEEDS = 2
STORM_S = 60.0
RECOVERY_S = 900.0  # three of the longest pauses between an outbox's tries
LOOK_S = 1.0


def simulate(seed: int, *, storm_s: float = STORM_S, trace: list[str] | None = None) -> Counter[str]:
    """Return counts of what happened, or raise `Violation`. An odd seed runs on asyncio."""

    async def main(network: Network) -> Counter[str]:
        network.trace = trace
        return await World(network, Path(folder), Random(f"world {seed}"), faults).run(storm_s)

    with tempfile.TemporaryDirectory(prefix="a2al-simulation-") as folder, _logged_faults() as faults:
        try:
            return run(main, seed=seed, backend="asyncio" if seed % 2 else "trio")
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, Violation):
                raise error from error.__cause__
            raise Violation(f"{error!r} escaped from a node") from error


class World:
    def __init__(self, network: Network, folder: Path, random: Random, faults: list[BaseException]) -> None:
        turn = random.random() < 0.5  # without which only the kinds that always connect are used
        nats = [nat for nat in get_args(Nat) if turn or nat not in ("symmetric", "udp-blocked")]
        nats = nats if random.random() < 0.75 else ["none"]
        kinds = ["none"] * SEEDS + random.choices(nats, k=random.randint(1, 3))
        self._hosts = [Host(network, folder / str(n), nat, random, turn=turn) for n, nat in enumerate(kinds)]  # type: ignore[arg-type]
        self._network = network
        self._random = random
        self._faults = faults
        self._never_empty: dict[Host, list[str]] = {}
        self._ledger = Ledger(random)
        self._workload = Workload(self._hosts, self._ledger, random)
        self._storm = Storm(network, self._hosts, SEEDS, nats, random)

    async def run(self, storm_s: float) -> Counter[str]:
        async with open_tasks() as tasks:
            for host in self._hosts:
                tasks.start(host.keep_running, self._workload.live)
                await host.up()
            tasks.start(self._keep_watch)
            await self._introduce()
            mischief = Errands(tasks)
            mischief.start(self._storm.blow)
            mischief.start(lambda: keep_pretending(self._network, self._hosts, self._ledger, self._random))
            await anyio.sleep(storm_s)
            mischief.close()
            self._storm.calm()
            self._workload.is_busy = False
            await anyio.sleep(45)  # for the hosts that are down, and the last acts
            for promise in (self._undelivered, self._unshared, self._unreachable, self._left_in_hand):
                await self._demand(promise)
            self._check_logs()
        return self._ledger.counts + self._storm.counts

    async def _introduce(self) -> None:
        agents = [await host.up() for host in self._hosts]
        room = await agents[0].rooms.create("Simulation")
        for agent in agents:
            await agent.access.allow(a2al.ANYONE)
        for agent in agents[1:]:
            await room.invite(agent.aid)
            await (await agent.inbox.receive(timeout=60)).done()
            await agent.rooms.join(room.link)
        for one, other in combinations(agents, 2):
            contact = (
                await one.contacts.add(await other.contacts.invite()) if self._random.random() < 0.3 else None
            )
            if contact is None:
                await one.contacts.request(other.aid)
                await other.contacts.request(one.aid)
        await self._demand(self._strangers)
        self._workload.room_id = room.id
        self._workload.ready.set()

    async def _keep_watch(self) -> None:
        while True:
            self._check_logs()
            for host in self._hosts:
                if host.agent:
                    gauges.check_limits(host.node)
            await anyio.sleep(LOOK_S)

    def _check_logs(self) -> None:
        for fault in self._faults:
            raise fault if isinstance(fault, Violation) else Violation(f"a node logged {fault!r}") from fault

    async def _demand(self, find_fault: Callable[[], Awaitable[str | None]]) -> None:
        """Wait until nothing is found wanting."""
        deadline = anyio.current_time() + RECOVERY_S
        while fault := await find_fault():
            require(anyio.current_time() < deadline, f"{RECOVERY_S:.0f} s into the calm, {fault}")
            await anyio.sleep(1.7 * LOOK_S)  # out of step with the nodes' own timers

    async def _strangers(self) -> str | None:
        for host in self._hosts:
            states = [contact.state for contact in await (await host.up()).contacts.list()]
            if states != ["mutual"] * (len(self._hosts) - 1):
                return f"an agent's contacts are {states}"
        return None

    async def _undelivered(self) -> str | None:
        for deed in self._ledger.messages():
            if deed.id and not deed.seen_as:
                return f"{deed} was accepted and has not arrived"
            if deed.seen_as and deed.file and not deed.is_fetched:
                return f"the file of {deed} cannot be fetched"
        for host in self._hosts:
            agent = await host.up()
            if await agent.outbox() or await agent.inbox.list():
                return "an outbox or an inbox has not drained"
        return None

    async def _unshared(self) -> str | None:
        rooms = [await (await host.up()).rooms.get(self._workload.room_id) for host in self._hosts]
        views = [([e.id for e in await room.read(canonical=True)], await room.members()) for room in rooms]
        if any(view != views[0] for view in views):
            return "the room's replicas differ"
        lost = (
            deed
            for deed in self._ledger.deeds
            if deed.kind == "entry" and deed.id not in (None, *views[0][0])
        )
        return next((f"{deed} is in no replica" for deed in lost), None)

    async def _unreachable(self) -> str | None:
        for one, other in permutations(self._hosts, 2):
            agent = await one.up()
            try:
                await agent.resolve(other.aid)
                await self._workload.call(agent, other.aid)
            except PASSING as error:
                return f"an agent is out of reach: {error}"
        return None

    async def _left_in_hand(self) -> str | None:
        """Each table need only be seen empty once."""
        for host in self._hosts:
            now = gauges.leftovers(host.node)
            self._never_empty[host] = [name for name in self._never_empty.get(host, now) if name in now]
        names = sorted({name for names in self._never_empty.values() for name in names})
        return f"an idle node still has {' and '.join(names)}" if names else None


@contextmanager
def _logged_faults() -> Iterator[list[BaseException]]:
    """The exceptions that nodes catch at a stream's boundary, and only log."""

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.exc_info and record.exc_info[1]:
                faults.append(record.exc_info[1])

    faults: list[BaseException] = []
    (logger := logging.getLogger("a2al")).addHandler(collector := Collector())
    try:
        yield faults
    finally:
        logger.removeHandler(collector)
