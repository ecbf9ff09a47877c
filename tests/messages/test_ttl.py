"""A note is handed to no consumer after its `ttl`, and to one before it, whatever the clocks say."""

import time

import anyio
import pytest

import a2al
from a2al.core.messages import ttl
from a2al.core.messages.letters import Batch, Letter, LetterKind
from tests.messages.test_cancel import is_empty
from tests.support.agents import local_node, nodes, pair, until
from tests.support.jobs import consuming, kill_handlers
from tests.support.limits import lower
from tests.support.messages import CONFIRMED_S, all_reach, past_events, sleeper, statuses, texts

slow = pytest.mark.slow
HOUR = 3600


async def test_an_ask_of_an_absent_agent_raises_on_time(network):
    async with network.node() as node:
        alice, absent = await node.agent("alice"), a2al.Identity.generate()
        began = anyio.current_time()
        with pytest.raises(a2al.DeliveryFailed, match="`ttl` ran out before the recipient acknowledged"):
            await alice.notes.ask(absent.aid, "job", ttl=90)
        assert anyio.current_time() - began == pytest.approx(90, abs=0.1)
        assert await is_empty(await node.agent("absent", identity=absent))


async def test_a_note_expires_in_the_inbox_unless_a_consumer_has_it(network):
    async with pair(network) as (alice, bob):
        jobs = [await alice.notes.send(bob.aid, str(number), ttl=10) for number in range(4)]
        await all_reach(jobs)
        running, failing, deferred = [await bob.inbox.receive() for _ in range(3)]
        await deferred.defer(delay=20)
        await anyio.sleep(9)
        assert await statuses(jobs) == ["delivered"] * 4
        await anyio.sleep(2)
        assert await statuses(jobs) == ["delivered", "delivered", "expired", "expired"]
        await failing.defer(delay=0)
        await running.reply("answer", done=True)
        assert await is_empty(bob)
        assert (await alice.inbox.receive(reply_to=jobs[0].id)).text == "answer"
        for job, why in [(jobs[1], "had taken it"), (jobs[3], "unread")]:
            with pytest.raises(a2al.DeliveryFailed, match=why):
                await alice.inbox.receive(reply_to=job.id)


@slow
async def test_a_note_that_was_taken_in_time_is_delivered_once_its_receipt_comes(network, tmp_path):
    async with nodes(network, 2) as (near, _):
        alice, bob = await near.agent("alice"), await sleeper(network, tmp_path)
        await (job := await alice.notes.send(bob, "job", ttl=30)).wait(until="stored")
        await anyio.sleep(1)
        network.partition(near)
        async with network.node(tmp_path) as far:
            await texts(await far.agent("bob"), 1)
            await anyio.sleep(40)
            assert await job.status() == "expired"
            network.heal()
            await anyio.sleep(600)
        assert await job.status() == "delivered"


@slow
async def test_a_sender_that_was_away_reads_its_receipts_before_it_expires_anything(network, tmp_path):
    async with nodes(network, 2):
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice") as node:
            await (await node.agent("alice")).notes.send(bob, "job", ttl=60)
        async with network.node(tmp_path / "bob") as node:
            await texts(await node.agent("bob"), 1)
        await anyio.sleep(120)
        async with network.node(tmp_path / "alice") as node:
            await anyio.sleep(10)
            events = await past_events(await node.agent("alice"))
        assert [event.status for event in events] == ["stored", "delivered"]


@slow
@pytest.mark.parametrize(("sender_s", "recipient_s"), [(0, 0), (100, -100), (-100, 100), (0, HOUR)])
async def test_stored_notes_expire_by_the_networks_clock(network, tmp_path, sender_s, recipient_s):
    async with nodes(network, 3):
        bob = await sleeper(network, tmp_path)
        async with network.node(clock_offset_s=sender_s) as node:
            alice = await node.agent("alice")
            await alice.notes.send(bob, "stale", ttl=20)
            await alice.notes.send(bob, "fresh", ttl=60)
        await anyio.sleep(30)
        async with network.node(tmp_path, clock_offset_s=recipient_s) as node:
            worker = await node.agent("bob")
            assert await texts(worker, 1) == ["fresh"]
            assert await is_empty(worker, after_s=5)


@slow
@pytest.mark.parametrize("offset_s", [-100, 100])
async def test_two_nodes_alone_go_by_the_time_that_is_left(network, offset_s):
    async with network.node() as near, network.node(clock_offset_s=offset_s) as far:
        alice, bob = await near.agent("alice"), await far.agent("bob")
        await all_reach([await alice.notes.send(bob.aid, str(ttl_s), ttl=ttl_s) for ttl_s in (5, 15)])
        await anyio.sleep(8)
        assert await texts(bob, 1) == ["15"]


@slow
@pytest.mark.parametrize("offset_s", [-HOUR, HOUR])
@pytest.mark.parametrize("restarts", [False, True])
async def test_the_inbox_keeps_its_deadlines_across_a_step_or_a_crash(network, tmp_path, offset_s, restarts):
    async with nodes(network, 3) as (near, *_):
        alice = await near.agent("alice")
        async with network.node(tmp_path) as far:
            bob = await far.agent("bob")
            await all_reach([await alice.notes.send(bob.aid, str(ttl_s), ttl=ttl_s) for ttl_s in (20, 90)])
            if restarts:
                await bob.inbox.receive()
                network.kill(far)
            else:
                await anyio.sleep(CONFIRMED_S)
                network.set_clock(far, offset_s)
                await anyio.sleep(30)
                assert await texts(bob, 1) == ["90"]
        if restarts:
            await anyio.sleep(30)
            async with network.node(tmp_path, clock_offset_s=offset_s) as far:
                assert await texts(await far.agent("bob"), 1) == ["90"]


@slow
async def test_a_lone_node_neither_runs_nor_drops_what_only_its_clock_calls_stale(network):
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        await (job := await alice.notes.send(bob.aid, "job", ttl=100)).wait()
        network.set_clock(node, HOUR)
        with pytest.raises(TimeoutError):
            await bob.inbox.receive(timeout=20)
        network.set_clock(node, 0)
        await (await bob.inbox.receive(timeout=70)).defer(delay=200)
        await anyio.sleep(85)
        assert await job.status() == "expired"


@slow
async def test_an_inbox_copy_keeps_its_deadline(network):
    identity = a2al.Identity.generate()
    async with nodes(network, 2) as (near, _):
        alice = await near.agent("alice")
        async with network.node() as far:
            await far.agent("bob", identity=identity)
            jobs = [await alice.notes.send(identity.aid, str(ttl_s), ttl=ttl_s) for ttl_s in (20, 200)]
            await all_reach(jobs)
            network.kill(far)
        await anyio.sleep(30)
        async with network.node() as far:
            assert await texts(await far.agent("bob", identity=identity), 1) == ["200"]
            with pytest.raises(a2al.DeliveryFailed, match="expired"):
                await alice.inbox.receive(reply_to=jobs[0].id, timeout=60)


@slow
async def test_a_suspect_that_waits_for_its_turn_past_its_ttl_is_not_run(network, tmp_path):
    async def handle(message):
        ran.append(message.text)
        await anyio.sleep(30)

    ran = []
    async with nodes(network, 2) as (near, _):
        alice = await near.agent("alice")
        async with network.node(tmp_path) as far, anyio.create_task_group() as group:
            bob = await far.agent("bob")
            group.start_soon(bob.inbox.consume, handle)
            await (job := await alice.notes.send(bob.aid, "suspect", ttl=20)).wait()
            await anyio.sleep(1)
            kill_handlers(bob)
            network.kill(far)
        async with network.node(tmp_path) as far, anyio.create_task_group() as group:
            bob, carol = await far.agent("bob"), await far.agent("carol")
            group.start_soon(carol.inbox.consume, handle)
            await (await alice.notes.send(carol.aid, "long")).wait()
            await anyio.sleep(1)
            group.start_soon(bob.inbox.consume, handle)
            with pytest.raises(a2al.DeliveryFailed, match="expired"):
                await alice.inbox.receive(reply_to=job.id, timeout=60)
            assert ran == ["suspect", "long"]
            group.cancel_scope.cancel()


def left_after(timer, sender, *, written_at, read_at):
    """What a note that had 5 s when it was written has left, or None if it is asked for again."""
    letter = Letter("", LetterKind.NOTE, 1, 1, expires_at_ms=1000 * (written_at + 5), ttl_ms=5000)
    batch = timer.redate(sender, Batch((letter,)), wall=read_at, mono=read_at)
    return batch and batch.letters[0].expires_at_ms / 1000 - read_at


def test_a_batch_that_waited_for_a_blocked_loop_is_not_given_its_time_again():
    timer, sender = ttl.TransitTimer(), a2al.Identity.generate().aid
    assert left_after(timer, sender, written_at=100, read_at=100) == 5
    assert left_after(timer, sender, written_at=101, read_at=121) is None
    assert left_after(timer, sender, written_at=122, read_at=142) == -15


@pytest.mark.limit("Time to live")
def test_a_senders_slow_clock_is_learnt_once_until_it_is_forgotten(monkeypatch):
    lower(monkeypatch, ttl, "SENDERS_MAX", 1024, 1)
    timer, (one, other) = ttl.TransitTimer(), [a2al.Identity.generate().aid for _ in range(2)]
    assert left_after(timer, one, written_at=100, read_at=200) is None
    assert left_after(timer, one, written_at=100, read_at=200) == 5
    assert left_after(timer, one, written_at=900, read_at=1000) == 5
    left_after(timer, other, written_at=1000, read_at=1000)
    assert left_after(timer, one, written_at=901, read_at=1001) is None


@slow
@pytest.mark.anyio
async def test_no_handler_starts_late_behind_one_that_blocks_the_loop():
    async def block(job):
        ran.append(job.id)
        time.sleep(0.5)

    async def has_ended():
        return not await agent.inbox.list()

    ran = []
    async with local_node() as node:
        agent = await node.agent("worker")
        jobs = [await agent.notes.send(agent.aid, "job", ttl=0.5) for _ in range(2)]
        await all_reach(jobs)
        async with consuming(agent, block, concurrency=2):
            await until(has_ended)
    assert len(ran) <= 1
