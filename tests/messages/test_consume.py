"""`Inbox.consume`: finishing, retrying, setting aside as dead, and stopping."""

import asyncio
import contextvars
import sys
import threading
from collections import Counter
from functools import partial

import anyio
import pytest

import a2al
from a2al import blocking
from a2al._runtime.messages import attempts, dead_messages
from tests.support.agents import local_node, nodes, pair, until
from tests.support.jobs import consuming, leave_jobs, states
from tests.support.sharing import crash, shared_stage


async def emptied(agent, timeout=30):
    async def is_empty():
        return not await agent.inbox.list()

    await until(is_empty, timeout)


async def fail(message):
    raise KeyError("a secret")


async def test_a_handler_that_returns_has_finished_its_message_unless_it_deferred_it(network):
    async def handle(message):
        running.add(message.id)
        seen.append((len(running), tenant.get(None)))
        tenant.set(message.text)
        await anyio.sleep(1)
        running.remove(message.id)
        if message.text == "later" and message.attempts < 3:
            await message.defer(delay=1)
        elif message.text == "answered":
            await message.reply("yes", done=True)

    running, seen, tenant = set(), [], contextvars.ContextVar("tenant")
    async with pair(network) as (alice, bob), consuming(bob, handle, concurrency=3, max_attempts=1):
        for text in ["later", *"abcdef"]:
            await alice.notes.send(bob.aid, text)
        assert (await alice.notes.ask(bob.aid, "answered", timeout=30)).text == "yes"
        await emptied(bob)
    assert (len(seen), max(seen)) == (10, (3, None))


@pytest.mark.slow
async def test_a_message_that_fails_is_retried_later_and_later_and_then_is_dead(network, caplog):
    async def handle(message):
        times.append(anyio.current_time())
        if message.text == "hangs":
            await anyio.sleep_forever()
        if not is_mended:
            await fail(message)

    times, is_mended = [], False
    async with pair(network) as (alice, bob), consuming(bob, handle, timeout=2, max_attempts=4):
        with pytest.raises(a2al.DeliveryFailed, match="its handler raised KeyError") as raised:
            await alice.notes.ask(bob.aid, "raises", timeout=60)
        assert [round(time - times[0]) for time in times] == [0, 1, 3, 7]
        assert "secret" not in str(raised.value)
        assert caplog.text.count("KeyError: 'a secret'") == 4
        with pytest.raises(a2al.DeliveryFailed, match="timed out"):
            await alice.notes.ask(bob.aid, "hangs", timeout=60)

        raises, hangs = await bob.inbox.list()
        assert [(one.state, one.attempts) for one in (raises, hangs)] == [("dead", 4)] * 2
        assert await (await alice.delivery(raises.id)).status() == "dead"
        with pytest.raises(TimeoutError):
            await bob.inbox.receive(timeout=5)
        await hangs.done()
        await raises.defer(delay=0)
        await until(lambda: len(times) == 10)  # so it has more than one attempt before it
        is_mended = True
        await emptied(bob)


@pytest.mark.slow
async def test_a_handler_that_defers_and_raises_has_its_delay_and_still_fails(network):
    async def handle(message):
        times.append(anyio.current_time())
        await message.defer(delay=5)
        await fail(message)

    times = []
    async with pair(network) as (alice, bob), consuming(bob, handle, max_attempts=2):
        with pytest.raises(a2al.DeliveryFailed):
            await alice.notes.ask(bob.aid, timeout=60)
    assert round(times[1] - times[0]) == 5


async def test_a_cancelled_handler_is_not_blamed_and_its_message_is_unread_at_once(network):
    async def handle(message):
        started.append(message.attempts)
        try:
            await anyio.sleep_forever()
        finally:
            if message.attempts == 2:
                await fail(message)

    started = []
    async with network.node() as node:
        me = await node.agent("me")
        await leave_jobs(me, "job")
        for count in (1, 2, 3):
            async with consuming(me, handle, max_attempts=1):
                await until(lambda count=count: len(started) == count, timeout=0.9)
            assert await states(me) == {"job": "unread"}


@pytest.mark.parametrize("shared", [False, True])
async def test_a_clean_close_lets_handlers_finish_for_a_time_and_blames_none(network, tmp_path, shared):
    async def handle(message):
        started.append(message.text)
        with anyio.CancelScope(shield=message.text == "stubborn"):
            await anyio.sleep(3 if message.text == "brief" else 20)
        await message.reply("done")

    started = []
    async with anyio.create_task_group() as group:
        async with network.node(tmp_path, shared=shared, shutdown_timeout=5) as node:
            me = await node.agent("me")
            await leave_jobs(me, "brief", "long", "stubborn", "not begun")
            group.start_soon(partial(me.inbox.consume, handle, concurrency=3, max_attempts=1))
            await until(lambda: len(started) == 3)
            began = anyio.current_time()
        assert 5 <= anyio.current_time() - began < 10
    with pytest.raises(a2al.NodeClosed):
        await me.inbox.consume(handle)
    started.clear()
    async with network.node(tmp_path) as node:
        me = await node.agent("me")
        assert await states(me) == dict.fromkeys(["long", "stubborn", "not begun", "done"], "unread")
        async with consuming(me, handle, concurrency=4):
            await until(lambda: len(started) == 4, timeout=2)  # together, so none is a suspect


async def test_it_returns_when_its_handler_closes_the_node_or_its_agent_is_removed(network, tmp_path):
    node = await network.node(tmp_path).open()
    me, other = await node.agent("me"), await node.agent("other")
    await leave_jobs(me, "stop")
    with anyio.fail_after(10):
        async with anyio.create_task_group() as group:
            group.start_soon(other.inbox.consume, fail)
            await anyio.sleep(0.1)
            await node.remove_agent("other")
        await me.inbox.consume(lambda message: node.aclose())
        await node.aclose()
    async with network.node(tmp_path) as node:
        assert await states(await node.agent("me")) == {}


async def test_a_plain_function_is_refused_and_an_exit_counts_as_a_failure(network):
    async def leave(message):
        sys.exit(3)

    async with network.node() as node:
        me = await node.agent("me")
        await leave_jobs(me, "job")
        with pytest.raises(TypeError, match="must be an async function"):
            await me.inbox.consume(lambda message: None, max_attempts=1)
        assert await states(me) == {"job": "unread"}
        with pytest.raises(SystemExit):
            await me.inbox.consume(leave, max_attempts=1)
        assert await states(me) == {"job": "dead"}


@pytest.mark.slow
async def test_a_job_that_was_cancelled_while_its_worker_slept_is_not_run(network, tmp_path):
    async def handle(message):
        runs.append(message.text)

    runs = []
    async with nodes(network, 2):
        async with network.node(tmp_path / "planner") as home:
            planner = await home.agent("planner")
            async with network.node(tmp_path / "worker") as node:
                aid = (await node.agent("worker")).aid
                jobs = [await planner.notes.send(aid, text) for text in ("cancelled", "kept")]
                await jobs[-1].wait(timeout=30)
            await jobs[0].cancel()
            await anyio.sleep(10)  # for the request to be left with holders
        network.delay_s = 0.05
        async with network.node(tmp_path / "worker") as node:
            [worker] = await node.agents()
            async with consuming(worker, handle):
                await emptied(worker)
    assert runs == ["kept"]


@pytest.mark.slow
@pytest.mark.parametrize("has_network", [False, True])
async def test_it_starts_at_once_with_no_network_or_an_empty_inbox(network, tmp_path, has_network):
    async def handle(message):
        handled.set()

    handled = anyio.Event()
    async with nodes(network, int(has_network)):
        async with network.node(tmp_path) as node:
            me = await node.agent("me")
            if not has_network:
                await leave_jobs(me, "left")
        network.delay_s = 0.3  # so that the first check is slow
        async with network.node(tmp_path) as node:
            [me] = await node.agents()
            async with consuming(me, handle):
                with anyio.fail_after(0.1):
                    await anyio.sleep(0.01)
                    await me.notes.send(me.aid, "new")
                    await handled.wait()


async def test_it_outlasts_a_store_that_fails_for_a_while(network, monkeypatch):
    def apply(change, tx, attempt):
        if not failures:
            failures.append(attempt)
            raise a2al.StorageFailed("The disk is full.")
        original(change, tx, attempt)

    async def handle(message):
        runs.append(message.text)

    failures, runs, original = [], [], attempts.Returned.apply
    monkeypatch.setattr(attempts.Returned, "apply", apply)
    async with network.node() as node:
        me = await node.agent("me")
        await leave_jobs(me, "a", "b")
        async with consuming(me, handle):
            await emptied(me)
    assert (runs, len(failures)) == (["a", "b"], 1)


@pytest.mark.limit("Dead messages")
async def test_the_sender_with_most_dead_messages_loses_its_oldest(network, monkeypatch, caplog):
    monkeypatch.setattr(dead_messages, "DEAD_BYTES_MAX", 4 * 257)
    async with network.node() as node:
        me, rare, noisy = [await node.agent(name) for name in ("me", "rare", "noisy")]
        async with consuming(me, fail, max_attempts=1):
            for sender, text in [(rare, "r"), *((noisy, text) for text in "12345")]:
                with pytest.raises(a2al.DeliveryFailed):
                    await sender.notes.ask(me.aid, text, timeout=30)
        assert await states(me) == dict.fromkeys("r345", "dead")
        assert caplog.text.count("too many dead messages") == 2

        monkeypatch.setattr(dead_messages, "DEAD_BYTES_MAX", 10_000)
        async with network.node() as far, consuming(me, fail, max_attempts=1):
            sender = await far.agent("sender")
            for text in "ab":
                with pytest.raises(a2al.DeliveryFailed):
                    await sender.notes.ask(me.aid, text, file=text.encode() * 6000, timeout=30)
        assert await states(me) == dict.fromkeys("r345b", "dead")
        assert (await me.objects.get((await me.inbox.list())[-1].file)).read_text() == "b" * 6000


@pytest.mark.slow
async def test_a_dead_message_does_not_come_back_to_an_agent_with_no_folder(network):
    identity = a2al.Identity.generate()
    async with nodes(network, 2) as (_, home):
        alice = await home.agent("alice")
        async with network.node() as node:
            bob = await node.agent("bob", identity=identity)
            await (await alice.notes.send(bob.aid, "bad")).wait(timeout=30)
            async with consuming(bob, fail, max_attempts=1):
                await until(lambda: _has_states(bob, {"bad": "dead"}))
            await (await alice.notes.send(bob.aid, "good")).wait(timeout=30)
        async with network.node() as node:
            bob = await node.agent("bob", identity=identity)
            await bob.inbox.receive(timeout=30)
            assert await states(bob) == {"good": "taken"}


async def _has_states(agent, wanted):
    return await states(agent) == wanted


@pytest.mark.slow
async def test_handlers_run_in_each_process_of_a_shared_node_and_outlast_its_owner(network, tmp_path):
    async def handle(process, message):
        runs[process, message.text] += 1
        await anyio.sleep(2)
        if message.text == "bad":
            await fail(message)

    runs = Counter()
    async with shared_stage(tmp_path, processes=3, network=network) as stage:
        _, one, two = stage.mes
        async with (
            consuming(one, partial(handle, 1), max_attempts=1),
            consuming(two, partial(handle, 2), max_attempts=1),
        ):
            await leave_jobs(one, "a", "b", "c", "bad")
            await until(lambda: len(runs) == 2)
            await crash(stage.nodes[0])
            await until(lambda: _has_states(one, {"bad": "dead"}))
    assert (list(runs.values()), {process for process, _ in runs}) == ([1] * 4, {1, 2})


def test_blocking_handlers_have_threads_and_one_that_overruns_is_left_running():
    def handle(message):
        if message.text == "hangs":
            released.wait(30)
            ended.set()
        elif message.text != "last":
            together.wait(30)
            message.reply(json=message.json() * 2)

    released, ended, together = threading.Event(), threading.Event(), threading.Barrier(2)
    with blocking.Node(listen="127.0.0.1:0") as node:
        boss, me = node.agent("boss"), node.agent("me")
        with pytest.raises(TypeError, match="plain function"):
            me.inbox.consume(fail)
        sent = [boss.notes.send(me.aid, json=number) for number in (1, 2)]
        with pytest.raises(TypeError, match="plain function"):
            me.inbox.consume(lambda message: fail(message))
        options = {"concurrency": 2, "timeout": 1, "max_attempts": 1}
        worker = threading.Thread(target=me.inbox.consume, args=[handle], kwargs=options)
        worker.start()
        assert [boss.inbox.receive(reply_to=one.id, timeout=30).json() for one in sent] == [2, 4]
        with pytest.raises(a2al.DeliveryFailed, match="timed out"):
            boss.notes.ask(me.aid, "hangs", timeout=30)
        assert not ended.is_set()
        released.set()
    worker.join(30)
    assert not worker.is_alive()


def test_the_end_of_asyncio_run_blames_no_handler(tmp_path, caplog):
    async def handle(message):
        started.set()
        await anyio.sleep_forever()

    async def start_and_leave():
        me = await (await local_node(tmp_path).open()).agent("me")
        await leave_jobs(me, "job")
        tasks.append(asyncio.create_task(me.inbox.consume(handle, max_attempts=1)))
        await started.wait()

    async def look():
        async with local_node(tmp_path) as node:
            return await states(await node.agent("me"))

    started, tasks = asyncio.Event(), []
    asyncio.run(start_and_leave())
    assert (asyncio.run(look()), caplog.text) == ({"job": "unread"}, "")
