"""Many jobs over three workers that crash, raise, hang and sleep. Every job comes to an end that is true."""

from collections import Counter
from functools import partial
from random import Random

import anyio
import pytest

import a2al
from a2al._base.concurrency import open_tasks
from tests.support.agents import nodes
from tests.support.jobs import consuming, kill_handlers
from tests.support.messages import past_events, sleeper

POISON = 7
TTL_S = 15
TTL_SLACK_S = 1  # for the estimate of another machine's clock
ENDS = ("cancelled", "expired", "dead")


class Workers:
    """Works in shifts, each of which ends in a clean close, a kill from outside, or a crash by the poison."""

    def __init__(self, network):
        self.network = network
        self.starts = {}  # the times at which each job's handler began
        self.troubles = Counter()

    async def keep_working(self, folder, random):
        while True:
            with anyio.CancelScope() as life:
                async with anyio.create_task_group() as group, self.network.node(folder) as node:
                    [agent] = await node.agents()
                    die = partial(self._die, node, agent, life)
                    handle = partial(self._handle, die)
                    group.start_soon(partial(agent.inbox.consume, handle, concurrency=8, timeout=10))
                    await anyio.sleep(random.uniform(5, 40))
                    if random.random() < 0.5:
                        await die("killed")
                    self.troubles["closed"] += 1
            await anyio.sleep(random.choice([5, 30]))

    async def _die(self, node, agent, life, cause):
        self.troubles[cause] += 1
        self.network.kill(node)
        kill_handlers(agent)
        life.cancel()
        await anyio.sleep_forever()

    async def _handle(self, die, message):
        number = message.json()
        starts = self.starts.setdefault(number, [])
        starts.append(anyio.current_time())
        await anyio.sleep(1 + number % 3)
        if number == POISON:
            await die("crashed")
        if number % 11 == 0 and len(starts) <= 2:
            self.troubles["raised"] += 1
            raise OSError("a passing fault")
        if number % 17 == 0 and len(starts) == 1:
            self.troubles["hung"] += 1
            await anyio.sleep_forever()
        await message.reply(json=number**2, done=True)


@pytest.mark.slow
async def test_each_job_is_answered_cancelled_expired_or_dead(network, tmp_path, scale):
    async def collect(answer):
        answers.setdefault(answer.reply_to, []).append(answer.json())

    async def cancel_later(delivery, delay_s):
        await anyio.sleep(delay_s)
        await delivery.cancel()

    async def ends():
        return ["answered" if job.id in answers else str(await job.status()) for job in jobs]

    count, random, workers = scale(45, 1000), Random(1), Workers(network)
    jobs, answers, deadlines = [], {}, {}
    folders = [tmp_path / name for name in "abc"]
    async with nodes(network, 2) as (_, home), open_tasks() as tasks:
        planner = await home.agent("planner")
        aids = [await sleeper(network, folder, "worker") for folder in folders]
        for seed, folder in enumerate(folders):
            tasks.start(workers.keep_working, folder, Random(seed))
        async with consuming(planner, collect, concurrency=8):
            for number in range(count):
                ttl = TTL_S if number % 5 == 3 else None
                if ttl:
                    deadlines[number] = anyio.current_time() + ttl
                jobs.append(await planner.notes.send(aids[number % 3], json=number, ttl=ttl))
                if number % 5 == 4:
                    tasks.start(cancel_later, jobs[-1], random.uniform(0, 10))
                await anyio.sleep(scale(1, 0.3))
            with anyio.move_on_after(3600):
                while True:
                    await anyio.sleep(10)
                    if set(await ends()) <= {"answered", *ENDS}:
                        break
                await anyio.sleep(scale(0, 300))  # for any answer that would prove an end false
        found = await ends()
        reported = [await job.status() for job in jobs]
        cancelled = {event.id for event in await _changes(planner) if event.status == "cancelled"}

    print(dict(Counter(found)), dict(workers.troubles), sum(map(len, workers.starts.values())), "runs")
    assert set(found) == {"answered", *ENDS}
    assert [number for number, status in enumerate(reported) if status == "dead"] == [POISON]
    for number, (job, end) in enumerate(zip(jobs, found, strict=True)):
        assert answers.get(job.id) == ([number**2] if end == "answered" else None)
        assert (end == "answered") == (reported[number] == "delivered")
        assert not (job.id in cancelled and number in workers.starts)
        if number in deadlines:
            assert max(workers.starts.get(number, [0])) < deadlines[number] + TTL_SLACK_S
    assert set(workers.troubles) == {"closed", "killed", "crashed", "raised", "hung"}


async def _changes(agent):
    return [event for event in await past_events(agent) if isinstance(event, a2al.DeliveryChanged)]
