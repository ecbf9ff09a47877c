"""A wrong clock costs no mail once it is set, whether it is the sender's, a holder's or the recipient's."""

import anyio
import pytest

import a2al
from a2al.core.messages.retry import HEAD_START_S
from tests.messages.test_handover import count_held
from tests.messages.test_mailbox import leave
from tests.support.agents import nodes
from tests.support.crowd import crowd_of
from tests.support.dht import Bench
from tests.support.messages import (
    CONFIRMED_S,
    DAY,
    all_reach,
    befriend,
    collect,
    contact_state,
    sleeper,
    texts,
)

pytestmark = pytest.mark.slow

HOUR = 3600
SWEPT_S = 61


def clock_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "a2al.clock"]


@pytest.mark.parametrize("offset_s", [-600, -HOUR, -40 * DAY, 8 * DAY, 40 * DAY])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_recipient_with_a_wrong_clock_leaves_its_mail_until_it_is_set(
    network, tmp_path, offset_s, restarts
):
    bodies = [str(number).ljust(1000) for number in range(5)]
    async with nodes(network, 3):
        bob = await sleeper(network, tmp_path)
        await anyio.sleep(HOUR / 4)  # so that the sender's key is the newer
        await leave(network, bob, bodies)
        async with network.node(tmp_path, clock_offset_s=offset_s) as node:
            await anyio.sleep(20)
            if not restarts:
                network.set_clock(node, 0)
                assert await texts(await node.agent("bob"), 5) == bodies
        if restarts:
            async with network.node(tmp_path) as node:
                assert await texts(await node.agent("bob"), 5) == bodies


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_note_queued_under_a_slow_clock_has_its_whole_week_after_it_is_set(
    network, tmp_path, restarts
):
    async with nodes(network, 2):
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice", clock_offset_s=-14 * DAY) as node:
            id = (await (await node.agent("alice")).notes.send(bob, "booted")).id
            if not restarts:
                await anyio.sleep(30)
                network.set_clock(node, 0)
                await anyio.sleep(SWEPT_S)
        async with network.node(tmp_path / "alice") as node:
            await anyio.sleep(SWEPT_S)
            assert await (await (await node.agent("alice")).delivery(id)).status() == "stored"
    for seconds, status in [(7 * DAY - 600, "queued"), (600, "expired")]:
        await anyio.sleep(seconds)
        async with network.node(), network.node(tmp_path / "alice") as node:
            await anyio.sleep(SWEPT_S)
            found = await (await (await node.agent("alice")).delivery(id)).status()
            assert found.replace("stored", "queued") == status


@pytest.mark.parametrize("peers", [0, 2])
async def test_a_fast_clock_expires_no_note_request_or_id(network, tmp_path, peers):
    async with nodes(network, peers), network.node(tmp_path) as node:
        alice, carol, absent = await node.agent("alice"), await node.agent("carol"), a2al.Identity.generate()
        await (done := await alice.notes.send(carol.aid, "done")).wait()
        await alice.contacts.request(carol.aid)
        waiting = await alice.notes.send(absent.aid, "waiting")
        network.set_clock(node, 60 * DAY)
        await anyio.sleep(HOUR + SWEPT_S)
        network.set_clock(node, 0)
        assert [await done.status(), await waiting.status()] == ["delivered", "queued"]
        assert await contact_state(carol, alice.aid) == "in_pending"
        assert await texts(await node.agent("absent", identity=absent), 1, timeout=400) == ["waiting"]


async def test_a_note_queued_under_a_fast_clock_still_expires_in_a_week(network, tmp_path):
    async with network.node():
        async with network.node(tmp_path) as node:
            alice = await node.agent("alice")
            network.set_clock(node, 365 * DAY)
            id = (await alice.notes.send(a2al.Identity.generate().aid, "early")).id
        async with network.node(tmp_path):
            await anyio.sleep(CONFIRMED_S)
    await anyio.sleep(7 * DAY)
    async with network.node(), network.node(tmp_path) as node:
        with pytest.raises(a2al.DeliveryFailed, match="expired"):
            await (await (await node.agent("alice")).delivery(id)).wait(timeout=2 * SWEPT_S)


async def test_nodes_of_one_machine_that_are_set_together_expire_nothing(network):
    async with network.node(clock_offset_s=-14 * DAY) as one, network.node(clock_offset_s=-14 * DAY) as two:
        waiting = await (await one.agent("alice")).notes.send(a2al.Identity.generate().aid, "booted")
        await anyio.sleep(30)
        for node in (one, two):
            network.set_clock(node, 0)
        await anyio.sleep(2 * SWEPT_S)
        assert await waiting.status() == "queued"


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_holder_with_a_fast_clock_drops_neither_mail_nor_records(network, tmp_path, restarts):
    async with network.node(tmp_path / "holder") as holder:
        bob = await sleeper(network, tmp_path / "bob")
        await leave(network, bob, ["one".ljust(1000)])
        if not restarts:
            network.set_clock(holder, 30 * DAY)
            await anyio.sleep(HOUR + SWEPT_S)
    if restarts:
        async with network.node(tmp_path / "holder", clock_offset_s=30 * DAY):
            await anyio.sleep(HOUR + SWEPT_S)
    async with network.node(tmp_path / "holder"):
        await leave(network, bob, ["two".ljust(1000)])
        async with network.node(tmp_path / "bob") as node:
            assert [text.strip() for text in await texts(await node.agent("bob"), 2)] == ["one", "two"]


async def test_a_neighbour_with_the_same_fast_clock_does_not_confirm_it(network, tmp_path):
    async with network.node(tmp_path / "holder"):
        bob = await sleeper(network, tmp_path / "bob")
        await leave(network, bob, [bytes(1000)])
    async with nodes(network, 4) as others, network.node(clock_offset_s=8 * DAY):
        for other in others:
            network.shape(other, up_kbit_s=500)  # so that the neighbour answers first
        async with network.node(tmp_path / "holder", clock_offset_s=8 * DAY) as holder:
            await anyio.sleep(5)
            assert await count_held(holder, bob) == 1


@pytest.mark.parametrize("offset_s", [-600, -30 * DAY, 40 * DAY])
async def test_holders_with_wrong_clocks_take_copies(network, tmp_path, offset_s):
    async with crowd_of(network, 1) as crowd:
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, [bytes(1000)])
        heir = await crowd.add(clock_offset_s=offset_s)
        await anyio.sleep(1)
        await crowd.close(crowd.nodes[0])
        network.set_clock(heir, 0)
        async with network.node(tmp_path) as node:
            assert len(await collect(await node.agent("bob"), 1)) == 1


async def test_mail_that_a_slow_holder_took_is_kept_for_a_week_after_it_is_set(network, tmp_path):
    async with network.node(tmp_path / "holder"), network.node(tmp_path / "alice") as node:
        async with network.node(tmp_path / "bob") as away:
            await befriend(await node.agent("alice"), bob := await away.agent("bob"))
    await anyio.sleep(20 * DAY)
    async with network.node(tmp_path / "holder", clock_offset_s=-14 * DAY) as holder:
        await leave(network, bob.aid, [bytes(1000)], tmp_path / "alice")
        network.set_clock(holder, 0)
        async with network.node():
            await anyio.sleep(SWEPT_S)
            async with network.node(tmp_path / "bob") as node:
                assert len(await collect(await node.agent("bob"), 1)) == 1


@pytest.mark.parametrize("offset_s", [-14 * DAY, -40 * DAY])
async def test_a_slow_sender_is_told_stored_only_of_what_will_arrive(network, tmp_path, offset_s):
    async with (
        network.node(),
        network.node(tmp_path / "alice") as node,
        network.node(tmp_path / "bob") as away,
    ):
        await befriend(await node.agent("alice"), bob := await away.agent("bob"))
    await anyio.sleep(50 * DAY)
    async with nodes(network, 2):
        async with network.node(tmp_path / "alice", clock_offset_s=offset_s) as node:
            delivery = await (await node.agent("alice")).notes.send(bob.aid, bytes(1000))
            await anyio.sleep(30)
            status = await delivery.status()
        async with network.node(tmp_path / "bob") as node:
            await anyio.sleep(30)
            arrived = len(await (await node.agent("bob")).inbox.list())
    assert (status, arrived) == (("stored", 1) if offset_s == -14 * DAY else ("queued", 0))


@pytest.mark.parametrize(("key_age_s", "offset_s"), [(0, -8 * DAY), (50 * DAY, -40 * DAY)])
async def test_a_step_back_while_holders_are_looked_up_stores_nothing_with_a_bad_date(
    network, tmp_path, key_age_s, offset_s
):
    await sleeper(network, tmp_path / "alice", "alice")
    await anyio.sleep(key_age_s)
    async with nodes(network, 2):
        bob, network.delay_s = await sleeper(network, tmp_path / "bob"), 0.1
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            await anyio.sleep(30)
            delivery = await alice.notes.send(bob, "x" * 1000)
            await anyio.sleep(HEAD_START_S + 3 * network.delay_s)  # the second lookup is under way
            network.set_clock(node, offset_s)
            await anyio.sleep(10)
            assert await delivery.status() == "queued"
            network.set_clock(node, 0)
            await all_reach([delivery], "stored")
        async with network.node(tmp_path / "bob") as node:
            assert await texts(await node.agent("bob"), 1) == ["x" * 1000]


async def test_a_message_deferred_under_a_fast_clock_is_due_after_its_delay(network):
    async with network.node(), network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        await alice.notes.send(bob.aid, "job")
        message = await bob.inbox.receive()
        network.set_clock(node, 30 * DAY)
        await message.defer(delay=100)
        network.set_clock(node, 0)
        with pytest.raises(TimeoutError):
            await bob.inbox.receive(timeout=90)
        assert (await bob.inbox.receive(timeout=120)).text == "job"


async def test_an_invite_is_not_refused_by_a_fast_clock(network):
    async with nodes(network, 4) as (home, away, *_):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        invite = await alice.contacts.invite()
        network.set_clock(home, 60 * DAY)
        await bob.contacts.add(invite)
        network.set_clock(home, 0)
        await all_reach([await bob.chat(alice.aid).send("hello")], timeout=60)


@pytest.mark.parametrize(("offset_s", "words"), [(-600, "0:10:00 slow"), (2 * DAY, "2 days, 0:00:00 fast")])
async def test_a_node_that_is_wrong_says_so_once_with_the_offset(network, caplog, offset_s, words):
    async with nodes(network, 3) as others, network.node(clock_offset_s=offset_s) as node:
        await anyio.sleep(300)
        [warning] = clock_warnings(caplog)
        assert words in warning
        assert (await node.status()).clock_offset_s == pytest.approx(-offset_s, abs=1)
        assert [(await other.status()).clock_offset_s for other in others] == [None] * 3
        network.set_clock(node, 0)
        assert (await node.status()).clock_offset_s is None


@pytest.mark.limit("Peers' word on the clock")
def test_the_latest_eight_origins_vote_on_the_clock():
    bench = Bench()
    check, now = bench.dht.clock, bench.now
    for number in range(20):
        check.handle_peer_time(f"wrong {number % 2}", now.wall + 301, now)
    for number in range(3):
        check.handle_peer_time(f"right {number}", now.wall + 300, now)
    bench.wait(2, wall=2)
    assert check.verdict.name == "CONFIRMED"
    for number in range(20):
        check.handle_peer_time(f"right {number}", now.wall, now)
    for number in range(5):
        check.handle_peer_time(f"wrong {number}", now.wall - 1000, now)
    assert (check.verdict.name, check.offset_s) == ("WRONG", -1000)
