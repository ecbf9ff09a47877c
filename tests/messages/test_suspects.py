"""After a crash, `Inbox.consume` tries the messages that were in a handler one at a time."""

import subprocess
import sys
from collections import Counter
from functools import partial

import anyio
import pytest

import a2al
from a2al import blocking
from a2al._base.concurrency import open_tasks
from tests.support.agents import nodes, until
from tests.support.jobs import consuming, crash_in_handler, kill_handlers, leave_jobs, states
from tests.support.sharing import crash, shared_stage

HEALTHY = [f"job {number}" for number in range(7)]
LIVES_MAX = 20


class Worker:
    """A program with these agents, which is started again after each crash.

    A job takes `seconds[text]`, or 2 s. `poison` takes 1 s by default, and then kills the program.
    """

    def __init__(self, network, folder, names=("me",), **options):
        self.open = partial(network.node, folder)
        self.names = names
        self.options = options
        self.seconds = {"poison": 1}
        self.runs = Counter()
        self.crashes = 0

    async def handle(self, agent, message):
        self.runs[message.text] += 1
        await anyio.sleep(self.seconds.get(message.text, 2))
        if message.text == "poison":
            await crash_in_handler(agent)

    async def leave(self, **texts):
        async with self.open() as node:
            for name in self.names:
                await leave_jobs(await node.agent(name), *texts[name])

    async def live(self, *, killed_after_s=None):
        """Run once. Return what is left if no job is still to be done, and None after a crash."""

        async def consume(agent):
            await agent.inbox.consume(partial(self.handle, agent), **self.options)
            crashed.set()

        crashed, began = anyio.Event(), anyio.current_time()
        async with self.open() as node, open_tasks() as tasks:
            agents = [await node.agent(name) for name in self.names]
            for agent in agents:
                tasks.start(consume, agent)
            while not crashed.is_set():
                left = {text: state for agent in agents for text, state in (await states(agent)).items()}
                if set(left.values()) <= {"dead"}:
                    return left
                if killed_after_s and anyio.current_time() >= began + killed_after_s:
                    kill_handlers(agents[0])
                assert anyio.current_time() < began + 2000, left
                with anyio.move_on_after(1):
                    await crashed.wait()
        self.crashes += 1
        return None

    async def live_until_done(self, **options):
        for _ in range(LIVES_MAX):
            if (left := await self.live(**options)) is not None:
                return left
        raise AssertionError(f"it is still crashing, after {self.runs}")


@pytest.mark.slow
@pytest.mark.parametrize("max_attempts", [1, 2])
async def test_only_the_job_that_kills_the_process_is_dead(network, tmp_path, max_attempts):
    worker = Worker(network, tmp_path, concurrency=8, max_attempts=max_attempts)
    await worker.leave(me=[*HEALTHY[:3], "poison", *HEALTHY[3:], "behind"])
    assert await worker.live_until_done() == {"poison": "dead"}
    assert worker.runs == dict.fromkeys(HEALTHY, 2) | {"poison": 1 + max_attempts, "behind": 1}
    async with worker.open() as node:
        [dead] = await (await node.agent("me")).inbox.list()
        assert dead.attempts == 1 + max_attempts
        await dead.defer(delay=0)
    assert await worker.live_until_done() == {"poison": "dead"}
    assert worker.runs["poison"] == 1 + 2 * max_attempts


@pytest.mark.slow
async def test_a_suspect_is_kept_apart_from_the_handlers_of_other_agents(network, tmp_path):
    async def handle(agent, message):
        running.append(message)
        try:
            if len(running) > 1 and any(one.attempts > 1 for one in running):
                crowds.append([one.text for one in running])
            await Worker.handle(worker, agent, message)
        finally:
            running.remove(message)

    running, crowds = [], []
    worker = Worker(network, tmp_path, names=("one", "two"), concurrency=4, max_attempts=1)
    worker.handle = handle
    await worker.leave(one=["first"], two=["a", "poison", "b", "c"])
    assert await worker.live() is None
    await worker.leave(one=HEALTHY, two=["d"])
    assert await worker.live_until_done() == {"poison": "dead"}
    assert (worker.crashes, crowds) == (2, [])


@pytest.mark.slow
async def test_a_job_that_defers_itself_and_then_kills_the_process_is_dead(network, tmp_path):
    async def handle(agent, message):
        await message.defer(delay=3)
        await crash_in_handler(agent)

    worker = Worker(network, tmp_path, max_attempts=1)
    worker.handle = handle
    await worker.leave(me=["poison"])
    assert await worker.live_until_done() == {"poison": "dead"}


@pytest.mark.slow
async def test_a_worker_that_is_often_killed_from_outside_has_no_dead_job(network, tmp_path):
    worker = Worker(network, tmp_path, concurrency=4)
    await worker.leave(me=[str(number) for number in range(20)])
    assert await worker.live_until_done(killed_after_s=5) == {}
    assert worker.crashes >= 3


@pytest.mark.slow
async def test_a_suspect_that_waits_for_another_agents_handler_is_not_kept_waiting_for_good(
    network, tmp_path
):
    async def handle(agent, message):
        if agent.name == "back":
            await anyio.sleep(5)
            await message.reply("done")
        else:
            await (await agent.notes.ask(back, "part")).done()

    worker = Worker(network, tmp_path, names=("front", "back"), max_attempts=1)
    worker.handle = handle
    async with worker.open() as node:
        await leave_jobs(await node.agent("front"), "whole")
        back = (await node.agent("back")).aid
    assert await worker.live(killed_after_s=2) is None
    worker.handle = lambda agent, message: anyio.sleep(1) if message.reply_to else handle(agent, message)
    assert await worker.live() == {}


@pytest.mark.slow
async def test_a_job_that_is_slow_to_kill_the_process_gets_longer_alone_until_it_is_dead(network, tmp_path):
    worker = Worker(network, tmp_path, names=("one", "two"), max_attempts=1)
    worker.seconds = {"poison": 100, "slow": 110}
    await worker.leave(one=["poison"], two=["slow"])
    assert await worker.live_until_done() == {"poison": "dead"}
    assert worker.runs["poison"] > 2


@pytest.mark.slow
async def test_the_jobs_of_a_process_that_dies_are_tried_alone_by_the_others(network, tmp_path):
    async def handle(process, message):
        runs[message.text] += 1
        await anyio.sleep(1 if message.text == "poison" else 2)
        if message.text == "poison":
            await crash_in_handler(stage.mes[process])

    async def work(process):
        await stage.mes[process].inbox.consume(partial(handle, process), concurrency=8, max_attempts=1)
        await crash(stage.nodes[process])
        crashed.append(process)

    async def is_done():
        return await states(stage.mes[-1]) == {"poison": "dead"}

    runs, crashed = Counter(), []
    async with shared_stage(tmp_path, processes=4, network=network) as stage, open_tasks() as tasks:
        await leave_jobs(stage.mes[-1], *HEALTHY[:3], "poison", *HEALTHY[3:])
        tasks.start(work, 0)
        await until(lambda: len(runs) == 8)
        tasks.start(work, 1)
        tasks.start(work, 2)
        await leave_jobs(stage.mes[-1], *"abcdefghijkl")
        await until(is_done, timeout=60)
    assert (len(crashed), runs["poison"]) == (2, 2)


@pytest.mark.slow
async def test_an_agent_with_no_folder_counts_crashes_in_its_inbox_copies(network):
    async def handle(node, agent, message):
        runs[message.text] += 1
        if message.text == "poison":
            await anyio.sleep(1 if runs["poison"] < 3 else 0)
            network.kill(node)
            await crash_in_handler(agent)
        await anyio.sleep(2)
        await message.reply("yes", done=True)

    runs, identity = Counter(), a2al.Identity.generate()
    async with nodes(network, 3) as (*_, home):
        boss = await home.agent("boss")
        sent = {text: await boss.notes.send(identity.aid, text) for text in ["a", "poison", "b", "c"]}
        for _ in range(LIVES_MAX):
            async with network.node(nat="port-restricted") as node:
                me = await node.agent("me", identity=identity)
                await sent["c"].wait(timeout=600)
                with anyio.move_on_after(60) as quiet:
                    await me.inbox.consume(partial(handle, node, me), concurrency=4, max_attempts=2)
            if quiet.cancelled_caught:
                break
        assert runs == dict.fromkeys("abc", 3) | {"poison": 4}
        assert [text for text, one in sent.items() if await one.status() == "dead"] == ["poison"]
        assert len(await boss.inbox.list()) == 3


@pytest.mark.slow
async def test_receive_takes_a_suspect_as_any_other_message(network, tmp_path):
    worker = Worker(network, tmp_path, concurrency=2)
    await worker.leave(me=["a", "poison"])
    assert await worker.live() is None
    async with worker.open() as node:
        me = await node.agent("me")
        taken = [await me.inbox.receive(timeout=0) for _ in range(2)]
        assert [(one.text, one.attempts) for one in taken] == [("a", 2), ("poison", 2)]
        await leave_jobs(me, "next")
        async with consuming(me, partial(worker.handle, me)):
            await until(lambda: worker.runs["next"])


PROGRAM = """
import os, sys
import anyio
import a2al

async def main():
    async def handle(job):
        started.append(job)
        if job.text == "poison":
            while job.attempts == 1 and len(started) < 8:
                await anyio.sleep(0.01)
            os._exit(9)
        await anyio.sleep(30 if job.attempts == 1 else 0)

    started = []
    async with a2al.Node(sys.argv[1], listen="127.0.0.1:0") as node, anyio.create_task_group() as group:
        inbox = (await node.agent("me")).inbox
        group.start_soon(lambda: inbox.consume(handle, concurrency=8, max_attempts=1))
        while any(job.state != "dead" for job in await inbox.list()):
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()

anyio.run(main)
"""


@pytest.mark.slow
def test_a_real_process_that_a_job_kills_loses_none_of_the_seven_beside_it(tmp_path):
    with blocking.Node(tmp_path, listen="127.0.0.1:0") as node:
        boss, me = node.agent("boss"), node.agent("me")
        sent = [boss.notes.send(me.aid, text) for text in [*HEALTHY[:3], "poison", *HEALTHY[3:]]]
        sent[-1].wait(timeout=30)
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    assert [subprocess.run(command, timeout=60, check=False).returncode for _ in range(3)] == [9, 9, 0]
    with blocking.Node(tmp_path, listen="127.0.0.1:0") as node:
        assert [(job.text, job.state) for job in node.agent("me").inbox.list()] == [("poison", "dead")]
        with pytest.raises(blocking.DeliveryFailed, match="crashed"):
            node.agent("boss").inbox.receive(reply_to=sent[3].id, timeout=30)
