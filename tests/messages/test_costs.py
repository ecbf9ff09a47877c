"""What mail costs: on a slow link, behind a backlog, and for peers that are asleep."""

import anyio
import pytest

from a2al._runtime.messages import mailbox_reader
from a2al._runtime.messages.direct import DirectSender
from tests.messages.test_mailbox import leave
from tests.support.agents import nodes
from tests.support.crowd import Traffic
from tests.support.messages import all_reach, collect, sleeper, statuses, texts

HOUR = 3600
SLOW_KBIT_S = 64


def seconds_for(size):
    return size * 8 / (SLOW_KBIT_S * 1000)


async def send_many(agent, peer, count):
    async with anyio.create_task_group() as group:
        for _ in range(count):
            group.start_soon(agent.notes.send, peer, "job")


async def test_large_notes_cross_a_slow_link_once_and_not_to_holders_too(network, monkeypatch):
    traffic, size = Traffic(monkeypatch), 4 * 60_000
    async with nodes(network, 6) as (home, away, *_):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        network.delay_s = 0.15
        network.shape(home, up_kbit_s=SLOW_KBIT_S, down_kbit_s=SLOW_KBIT_S)
        traffic.reset()
        sent = [await alice.notes.send(bob.aid, body) for body in [bytes(60_000)] * 4 + ["small"]]
        await sent[-1].wait(timeout=1.6 * seconds_for(size))
        assert await statuses(sent) == ["delivered"] * 5
        assert traffic.sent(home) < 1.6 * size


@pytest.mark.limit("Batch on a stream")
async def test_batches_shrink_to_what_the_link_carries_in_seconds(network, monkeypatch):
    def measure(self, backlog, channel):
        sizes.append(sum(queued.letter.size for queued in backlog.letters))
        write(self, backlog, channel)

    sizes, write = [], DirectSender._write
    monkeypatch.setattr(DirectSender, "_write", measure)
    async with nodes(network, 2) as (home, away):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        network.shape(home, up_kbit_s=SLOW_KBIT_S)
        await all_reach([await alice.notes.send(bob.aid, bytes(2000)) for _ in range(150)], timeout=120)
        assert 2 < seconds_for(sizes[-2]) < 5
        network.shape(home)
        await all_reach([await alice.notes.send(bob.aid, bytes(2000)) for _ in range(150)])
        assert max(sizes[-3:]) > 60_000


@pytest.mark.slow
async def test_notes_are_stored_over_a_slow_link(network, tmp_path):
    async with nodes(network, 5) as (home, *_):
        alice, bob = await home.agent("alice"), await sleeper(network, tmp_path)
        network.delay_s = 0.15
        network.shape(home, up_kbit_s=SLOW_KBIT_S, down_kbit_s=SLOW_KBIT_S)
        sent = [await alice.notes.send(bob, body) for body in [bytes(60_000)] * 2 + ["small"]]
        await sent[-1].wait(until="stored", timeout=1.6 * 4 * seconds_for(120_000))


@pytest.mark.limit("A clean close")
@pytest.mark.parametrize(("count", "arrive"), [(2, 2), (12, 6)])
async def test_a_close_waits_up_to_a_minute_for_notes_that_are_moving(network, count, arrive):
    async with network.node() as away:
        bob = await away.agent("bob")
        async with network.node() as home:
            alice, network.delay_s = await home.agent("alice"), 0.15
            network.shape(home, up_kbit_s=SLOW_KBIT_S)
            for _ in range(count):
                await alice.notes.send(bob.aid, bytes(60_000))
            began = anyio.current_time()
        assert anyio.current_time() - began < 68
        assert arrive <= len(await bob.inbox.list()) <= arrive + 1


@pytest.mark.parametrize(("delay_s", "kbit_s"), [(0.3, None), (0.03, SLOW_KBIT_S)])
@pytest.mark.slow
async def test_a_script_that_sends_and_exits_has_its_note_stored(network, tmp_path, delay_s, kbit_s):
    async with nodes(network, 6):
        bob = await sleeper(network, tmp_path)
        network.delay_s, script = delay_s, network.node()
        network.shape(script, up_kbit_s=kbit_s, down_kbit_s=kbit_s)
        async with script:
            await (await script.agent("alice")).notes.send(bob, "job".ljust(1000))
        async with network.node(tmp_path) as node:
            assert len(await collect(await node.agent("bob"), 1)) == 1


async def test_a_mailbox_whose_turn_has_come_and_gone_still_gets_to_send(network):
    """The event loop may be blocked for longer than a turn, just as one begins."""

    async def visit():
        async with turns.take():
            visited.append(anyio.current_time())

    turns, visited = mailbox_reader._ExpiringLock(), []
    async with anyio.create_task_group() as group:
        async with turns.take():
            for _ in range(2):
                group.start_soon(visit)
            await anyio.sleep(1)
        turns._ends_at -= mailbox_reader.TURN_MAX_S + 1
    assert visited == [pytest.approx(anyio.current_time())] * 2


@pytest.mark.scaled
@pytest.mark.slow
async def test_stored_notes_cross_a_slow_link_once_though_four_holders_have_them(
    network, tmp_path, monkeypatch, scale
):
    bodies = [str(number).ljust(2048) for number in range(scale(100, 300))]
    traffic, size = Traffic(monkeypatch), len(bodies) * 2600  # as parcels
    async with nodes(network, 6):
        await leave(network, await sleeper(network, tmp_path), bodies)
        await anyio.sleep(200)
        network.delay_s, node = 0.15, network.node(tmp_path)
        network.shape(node, up_kbit_s=SLOW_KBIT_S, down_kbit_s=SLOW_KBIT_S)
        traffic.reset()
        async with node:
            began = anyio.current_time()
            assert await texts(await node.agent("bob"), len(bodies)) == bodies
            print(f"{anyio.current_time() - began:.0f} s, {traffic.received(node)} bytes")
            await anyio.sleep(60)
            assert traffic.received(node) < 2 * size


@pytest.mark.scaled
@pytest.mark.slow
async def test_one_more_note_costs_the_same_behind_a_backlog(network, tmp_path, monkeypatch, scale):
    async def cost():
        await anyio.sleep(20)
        traffic.reset()
        for _ in range(5):
            await (await alice.notes.send(bob, "job")).wait(until="stored", timeout=1)
            await anyio.sleep(3)
        return traffic.sent(home) + traffic.received(home)

    traffic = Traffic(monkeypatch)
    async with nodes(network, 5) as (home, *_):
        alice, bob = await home.agent("alice"), await sleeper(network, tmp_path)
        await send_many(alice, bob, 10)
        first = await cost()
        await send_many(alice, bob, scale(1000, 4000))
        assert await cost() < 1.5 * first


@pytest.mark.slow
async def test_all_receipts_reach_a_sender_that_is_never_awake_with_its_recipient(network, tmp_path):
    async with network.node():
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice") as node:
            await send_many(await node.agent("alice"), bob, 2000)
            await anyio.sleep(5)
        async with network.node(tmp_path / "bob") as node:
            await anyio.sleep(5)
            assert len(await (await node.agent("bob")).inbox.list()) == 2000
        async with network.node(tmp_path / "alice") as node:
            await anyio.sleep(5)
            assert await (await node.agent("alice")).outbox() == []


@pytest.mark.slow
@pytest.mark.parametrize("has_mail", [False, True])
async def test_sleeping_contacts_cost_little(network, tmp_path, monkeypatch, has_mail):
    async def sent_in_an_hour():
        traffic.reset()
        await anyio.sleep(HOUR)
        return traffic.sent(node)

    traffic, count = Traffic(monkeypatch), 5
    async with nodes(network, 2):
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            alone = await sent_in_an_hour()
            async with network.node(tmp_path / "others") as others:
                for number in range(count):
                    await (await others.agent(str(number))).contacts.add(await alice.contacts.invite())
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            sent = [await alice.chat(one.aid).send("hi") for one in await alice.contacts.list() if has_mail]
            await anyio.sleep(HOUR)
            assert (await sent_in_an_hour() - alone) / count < alone / 5
            async with network.node(tmp_path / "others") as others:
                await all_reach(sent, timeout=10)
                await (await alice.chat((agent := await others.agent("0")).aid).send("awake?")).wait(
                    timeout=5
                )
                assert len(await collect(agent, 1 + has_mail)) == 1 + has_mail
