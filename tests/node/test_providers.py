"""Many providers of one capability: finding them all, choosing those that answer, and failing over."""

from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest

import a2al
from a2al.core.dht import awake
from a2al.core.quic import inbound_limits, pool_policy
from tests.docs.test_examples import blocks
from tests.support.agents import mirror, nodes, open_agent
from tests.support.limits import lower

WORK = "demo.work"
PAGE = Path(__file__).parents[2] / "docs" / "how-to" / "finding.md"


async def providers(node, count, app=None, **listing):
    aids = []
    for number in range(count):
        agent = await open_agent(node, f"provider {number}", app) if app else await node.agent(f"{number}")
        await agent.advertise(WORK, **listing)
        aids.append(agent.aid)
    return aids


async def found(agent, **options):
    return [listing.aid for listing in await agent.discover(WORK, **options)]


async def connected(node):
    return {one.peer for one in (await node.status()).connections if one.dialled}


def recipe():
    """The manual's own `call_any`."""
    names = {"a2al": a2al}
    [source] = [block for block in blocks(PAGE) if "def call_any" in block]
    exec(source, names)
    return names["call_any"]


@pytest.mark.slow
@pytest.mark.scaled
@pytest.mark.timeout(1200)
async def test_providers_at_one_address_are_all_found_even_on_a_bad_link(network, scale):
    """Each of these listings fills a page, and there is one holder."""
    async with network.node(), network.node(nat="restricted") as near:
        async with network.node(nat="restricted") as far:
            aids = await providers(far, scale(12, 1000), meta={"about": "x" * 400})
        alice = await near.agent("alice")
        network.loss, network.delay_s = 0.12, 0.2
        assert sorted(await found(alice)) == sorted(aids)


@pytest.mark.slow
@pytest.mark.parametrize("nat", ["none", "port-restricted"])
async def test_only_those_that_answer_are_awake_and_their_connections_are_kept(network, nat):
    async with network.node(), network.node(nat=nat) as near, network.node(nat=nat) as far:
        async with network.node(nat=nat) as doomed:
            dead = await providers(doomed, 1)
            network.kill(doomed)
        serving, alice = await providers(far, 1, mirror), await near.agent("alice")
        [only_takes_notes] = await providers(far, 1)
        await alice.advertise(WORK)
        living = {*serving, only_takes_notes, alice.aid}
        assert set(await found(alice)) == {*living, *dead}
        assert await found(alice, awake=True, limit=0) == []
        assert sorted(await found(alice, awake=True)) == sorted(living)
        assert await connected(near) >= living
        network.delay_s = 0.05
        with anyio.fail_after(0.15):  # one round trip
            await alice.fetch(serving[0], "/")


@pytest.mark.slow
@pytest.mark.scaled
async def test_callers_spread_evenly_over_near_and_far_providers(network, scale):
    async with network.node(), network.node() as near, AsyncExitStack() as stack:
        aids = await providers(near, 1)
        for nat in ("none", "port-restricted"):
            aids += await providers(node := await stack.enter_async_context(network.node(nat=nat)), 1)
        network.shape(node, up_kbit_s=60)
        network.delay_s = 0.06  # so the others answer later than a probe counts as slow
        alice, calls = await near.agent("alice"), scale(24, 900)
        counts = Counter([(await found(alice, awake=True, limit=1))[0] for _ in range(calls)])
    print(counts)
    three_deviations = 3 * (calls * 2 / 9) ** 0.5
    assert all(abs(counts[aid] - calls / 3) < three_deviations for aid in aids)


@pytest.mark.slow
@pytest.mark.scaled
@pytest.mark.timeout(1200)
async def test_five_hundred_providers_behind_nat_of_which_most_then_die(network, scale):
    async def timed(**options):
        began = anyio.current_time()
        aids = await found(alice, **options)
        print(options, f"{len(aids)} in {anyio.current_time() - began:.1f} s")
        return sorted(aids)

    async with nodes(network, scale(1, 3)), AsyncExitStack() as stack:
        machines = [
            await stack.enter_async_context(network.node(nat="port-restricted")) for _ in range(scale(2, 10))
        ]
        aids = [aid for node in machines for aid in await providers(node, scale(3, 50))]
        living = sorted(aids[: scale(3, 50)])
        alice = await (near := await stack.enter_async_context(network.node(nat="restricted"))).agent("alice")
        network.delay_s = 0.025
        assert await timed() == sorted(aids)
        assert await timed(awake=True, limit=3) == sorted(await connected(near))
        assert await timed(awake=True) == sorted(aids)
        picks = [aid for _ in range(25) for aid in await found(alice, awake=True, limit=scale(1, 20))]
        by_machine = Counter(aids.index(aid) // len(living) for aid in picks)
        print(f"{len(picks)} picks of {len(set(picks))} providers, by machine:", sorted(by_machine.values()))
        share = len(picks) / len(machines)
        assert all(abs(by_machine[one] - share) < 3 * share**0.5 for one in range(len(machines)))
        assert len(set(picks)) > len(aids) / 2
        for node in machines[1:]:
            network.kill(node)
        assert len(set(await timed(awake=True, limit=3)).intersection(living)) == 3
        await anyio.sleep(10)
        assert await timed(awake=True) == living


@pytest.mark.slow
async def test_a_limit_spares_most_dials_and_dead_providers_cost_little(network):
    async with network.node(), network.node() as near, network.node() as far, network.node() as doomed:
        living, _ = await providers(far, 3), await providers(doomed, 9)
        alice = await near.agent("alice")
        assert set(await found(alice, awake=True, limit=2)) == await connected(near)
        network.kill(doomed)
        with anyio.fail_after(4):  # a dial of a dead one takes 8 s
            chosen = await found(alice, awake=True, limit=2)
        assert len(chosen) == 2 and set(chosen) < set(living)
        with anyio.fail_after(12):
            assert sorted(await found(alice, awake=True)) == sorted(living)
        with anyio.fail_after(1.5):  # those that are known to be dead are not waited for
            assert sorted(await found(alice, awake=True, limit=3)) == sorted(living)


@pytest.mark.slow
@pytest.mark.limit("Providers being dialled")
async def test_only_so_many_providers_are_dialled_at_once(network, monkeypatch):
    lower(monkeypatch, awake, "PROBES_MAX", 256, 2)
    async with network.node() as near, network.node() as doomed, anyio.create_task_group() as group:
        await providers(doomed, 3)
        alice = await near.agent("alice")
        network.kill(doomed)
        group.start_soon(lambda: found(alice, awake=True))
        await anyio.sleep(15)
        assert len((await near.status()).unreached) == 2


@pytest.mark.slow
@pytest.mark.limit("Dialled")
async def test_more_agents_of_one_node_are_awake_than_it_takes_connections(network, monkeypatch):
    lower(monkeypatch, inbound_limits, "ACCEPTED_PER_ORIGIN_MAX", 256, 6)
    lower(monkeypatch, pool_policy, "IDLE_PER_ADDRESS_MAX", 128, 3)
    async with network.node() as far, network.node() as near:
        aids = await providers(far, 10)
        assert sorted(await found(await near.agent("alice"), awake=True)) == sorted(aids)


@pytest.mark.slow
async def test_removing_the_agent_ends_its_search_with_an_error(network):
    async def search():
        with pytest.raises(a2al.NodeClosed):
            await found(alice, awake=True)

    async with network.node() as near, network.node() as doomed:
        await providers(doomed, 1)
        alice = await near.agent("alice")
        network.kill(doomed)
        async with anyio.create_task_group() as group:
            group.start_soon(search)
            await anyio.sleep(5)
            await near.remove_agent("alice")


@pytest.mark.slow
@pytest.mark.parametrize("safe_to_repeat", [False, True])
async def test_the_recipe_repeats_a_post_that_may_have_run_only_if_told_to(network, safe_to_repeat):
    def app_on(node):
        async def app(scope, receive, send):
            if scope["type"] == "http":
                runs.append(node)
                if len(runs) == 1:
                    network.kill(node)
                await mirror(scope, receive, send)

        return app

    call_any, runs = recipe(), []
    async with network.node(), network.node() as near, network.node() as one, network.node() as other:
        for node in (one, other):
            await providers(node, 1, app_on(node))
        await providers(near, 2)  # they serve nothing
        alice = await near.agent("alice")
        if not safe_to_repeat:
            with pytest.raises((a2al.ConnectionLost, TimeoutError)):
                await call_any(alice, WORK, "/", json=1)
            assert len(runs) == 1
        assert (await call_any(alice, WORK, "/", json=1, safe_to_repeat=safe_to_repeat)).is_success
        assert len(runs) == len(set(runs)) == 2
        network.kill(runs[1])
        with pytest.raises(LookupError):
            await call_any(alice, WORK, "/", json=1)
