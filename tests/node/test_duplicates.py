"""One AID that is live on two nodes is noticed by both, and nothing else is taken for that."""

import pickle
import shutil
from contextlib import AsyncExitStack

import anyio
import pytest

import a2al
from a2al.core.dht import duplicates
from tests.support.agents import open_agent, until
from tests.support.limits import lower

pytestmark = pytest.mark.slow


async def duplicates_of(node):
    return (await node.status()).duplicates


async def noticed(*nodes, timeout=3):
    return [await until(lambda node=node: duplicates_of(node), timeout) for node in nodes]


def warnings_in(caplog):
    return [one for one in caplog.records if "also live" in one.getMessage()]


@pytest.mark.parametrize(
    ("nat", "clock_offset_s"), [("symmetric", 0), ("port-restricted", -200), ("none", 200)]
)
async def test_both_nodes_notice_and_it_clears_when_one_has_gone(network, caplog, nat, clock_offset_s):
    async with network.node() as seed, network.node(nat=nat) as first:
        bob = await open_agent(first)
        await anyio.sleep(250)
        identity = bob.identity
        async with network.node(nat=nat, clock_offset_s=clock_offset_s) as second:
            await second.agent("copy", identity=identity)
            [[at_first], [at_second]] = await noticed(first, second)
            assert at_first.agent == at_second.agent == bob.aid
            assert (at_first.address, at_second.address) == (second.address, first.address)
            await anyio.sleep(200)
            [later] = await duplicates_of(first)
            assert later.seen_at > at_first.seen_at + 150 and pickle.loads(pickle.dumps(later)) == later
            network.kill(second)
        await anyio.sleep(76)
        assert await duplicates_of(first) == []
        assert [one.name for one in warnings_in(caplog)] == ["a2al.agents"] * 2
        assert "shared=True" in caplog.text and "one capability" in caplog.text
        assert (await (await seed.agent("alice")).fetch(bob.aid, "/")).is_success


async def test_a_seed_notices_a_node_behind_nat_though_it_is_the_only_holder(network):
    async with network.node() as seed, network.node(nat="restricted") as other:
        await other.agent("bob", identity=(await seed.agent("bob")).identity)
        await noticed(seed, other)


async def test_two_copies_of_a_data_folder_notice_each_other(network, tmp_path):
    async with network.node():
        async with network.node(tmp_path / "one") as node:
            await node.agent("bob")
        shutil.copytree(tmp_path / "one", tmp_path / "two")
        async with network.node(tmp_path / "one") as one, network.node(tmp_path / "two") as two:
            await noticed(one, two)


@pytest.mark.limit("Other nodes that run one of our agents")
async def test_more_replicas_than_are_remembered_all_notice(network, monkeypatch):
    lower(monkeypatch, duplicates, "OTHERS_MAX", 8, 2)
    async with network.node(), AsyncExitStack() as stack:
        replicas = [await stack.enter_async_context(network.node(nat="restricted")) for _ in range(4)]
        identity = (await replicas[0].agent("bob")).identity
        for node in replicas[1:]:
            await node.agent("bob", identity=identity)
        await noticed(*replicas, timeout=30)


async def test_restarts_moves_and_records_left_with_holders_raise_no_alarm(network, caplog, tmp_path):
    async with network.node() as seed:
        identity = (await seed.agent("first")).identity
        await seed.remove_agent("first")
        # A run with a slower clock finds that the last run's records outrank its own, and sends heartbeats.
        # The next run finds those.
        runs = [(tmp_path, 200), (tmp_path, 200), (None, 100), (None, 0), (None, 0)]
        for number, (folder, offset_s) in enumerate(runs):
            async with network.node(
                folder, port=5000 + number, nat="restricted", clock_offset_s=offset_s
            ) as node:
                await node.agent("bob", identity=identity)
                await anyio.sleep(5)
                network.move(node, nat="restricted")
                await anyio.sleep(5)
                if number:
                    network.kill(node)
    assert warnings_in(caplog) == []


async def test_a_node_whose_key_was_rotated_away_is_no_duplicate(network, caplog):
    async with network.node(), network.node() as old, network.node() as new:
        master = a2al.MasterKey.generate()
        bob = await old.agent("bob", identity=master.delegate())
        await bob.rotate(master)
        await anyio.sleep(5)
        await new.agent("bob", identity=master.delegate(replacing=bob.identity))
        await anyio.sleep(60)
    assert warnings_in(caplog) == []


async def test_callers_come_back_after_a_copy_that_ran_for_a_moment(network):
    async with network.node() as seed, network.node() as first:
        bob = await open_agent(first)
        await anyio.sleep(600)  # by when it renews its record only rarely
        network.partition(first)
        async with network.node() as second:
            await second.agent("copy", identity=bob.identity)
        network.heal()
        await anyio.sleep(90)
        assert (await (await seed.agent("alice")).fetch(bob.aid, "/")).is_success
