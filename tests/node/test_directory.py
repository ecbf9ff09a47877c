"""Publishing and finding, among whole nodes."""

import re
from contextlib import AsyncExitStack, nullcontext, suppress

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._base.environment import current_environment
from a2al.core import node_id
from tests.support.agents import elsewhere, nodes, open_agent, pair, until

pytestmark = pytest.mark.slow


async def by_distance(all_nodes, aid):
    target = int.from_bytes(node_id(aid))
    distances = {node: int.from_bytes(node_id((await node.status()).aid)) ^ target for node in all_nodes}
    return sorted(all_nodes, key=distances.get)


def holders(network, aid):
    """The hosts that have committed the AID's records since the trace began."""
    pattern = re.compile(rf"\S+ (\S+) Commit\(held=StoredRecord\(.*?Record\(aid=AID\('{aid}'\)")
    return {found[1] for line in network.trace if (found := pattern.match(line))}


def hosts(some_nodes):
    return {node.address.partition(":")[0] for node in some_nodes}


@pytest.mark.scaled
async def test_every_one_of_many_providers_is_found(network, scale):
    network.loss, network.delay_s, network.jitter_s = 0.05, 0.02, 0.02
    async with AsyncExitStack() as stack:
        providers = []
        # Each advertises before the next joins, so the closest holders keep changing.
        for number in range(scale(25, 50)):
            agent = await (await stack.enter_async_context(network.node())).agent("provider")
            await agent.advertise("lang.translate", name=f"number {number}", brief="x" * 100)
            providers.append(agent)
        for seeker in providers[::12]:
            found = await seeker.discover("lang.translate")
            assert sorted(listing.aid for listing in found) == sorted(agent.aid for agent in providers)
        for agent in providers[:10]:
            await agent.withdraw("lang.translate")
        for seeker in providers[::12]:
            found = await seeker.discover("lang.translate")
            assert sorted(listing.aid for listing in found) == sorted(agent.aid for agent in providers[10:])


async def test_a_record_goes_to_the_eight_closest_and_to_the_next_when_one_leaves(network):
    async with AsyncExitStack() as stack:
        closers = dict([await stack.enter_async_context(elsewhere(network)) for _ in range(24)])
        await anyio.sleep(5)
        home, *others = closers
        network.trace = []
        agent = await home.agent("bob")
        ranked = await by_distance(others, agent.aid)
        assert holders(network, agent.aid) == hosts([home, *ranked[:8]])
        await closers[ranked[0]]()
        await until(lambda: hosts([ranked[8]]) <= holders(network, agent.aid), timeout=400)


@pytest.mark.scaled
async def test_records_outlast_their_ttl_and_go_when_their_agent_does(network, scale):
    async with nodes(network, scale(2, 5)) as (home, *_):
        seeker = await home.agent("seeker")
        async with network.node() as node:
            bob = await node.agent("bob")
            await bob.advertise("demo.lasting")
            await anyio.sleep(2.5 * 3600)
            assert len(await seeker.discover("demo.lasting")) == 1
            assert (await seeker.resolve(bob.aid)).endpoints == [f"quic://{node.address}"]
        await anyio.sleep(3601)
        assert await seeker.discover("demo.lasting") == []


async def test_an_endpoint_lasts_eight_days_after_its_agent_has_gone(network, tmp_path):
    async with network.node(tmp_path), network.node() as node:
        bob = await node.agent("bob")
    await anyio.sleep(8 * 24 * 3600 - 60)
    async with network.node(tmp_path) as holder:
        seeker = await holder.agent("seeker")
        assert (await seeker.resolve(bob.aid)).aid == bob.aid
        await anyio.sleep(120)
        with pytest.raises(a2al.PeerNotFound):
            await seeker.resolve(bob.aid)


async def test_held_records_survive_their_holders_restart(network, tmp_path):
    async with network.node(tmp_path), network.node() as node:
        bob = await node.agent("bob")
        await bob.advertise("demo.kept")
        await bob.records.put(7, b"kept")
    async with network.node(tmp_path), network.node() as node:
        seeker = await node.agent("seeker")
        assert [listing.aid for listing in await seeker.discover("demo.kept")] == [bob.aid]
        assert await seeker.records.get(bob.aid, 7) == b"kept"
        assert (await seeker.resolve(bob.aid)).aid == bob.aid


async def test_a_dead_seed_delays_two_seconds_at_most_and_a_late_one_is_joined(network):
    late = network.node()
    async with network.node() as early:
        start = anyio.current_time()
        bob = await open_agent(early)
        await early.agent("another")
        await bob.advertise("demo.early")
        assert anyio.current_time() - start <= 2
        with pytest.raises(a2al.PeerNotFound, match="no peers"):
            await bob.resolve(a2al.Identity.generate().aid)
        await anyio.sleep(1000)
        async with late:
            alice = await late.agent("alice")
            await alice.wait_for(bob.aid, timeout=25)
            assert len(await until(lambda: alice.discover("demo.early"), timeout=1)) == 1


async def test_saved_peers_stand_in_for_dead_seeds(network, tmp_path):
    async with elsewhere(network) as (_, close_seed):
        network.node(), network.node()  # the other two seeds never start
        returning = network.node(tmp_path)
        async with network.node() as other:
            bob = await open_agent(other)
            async with returning:
                await (await returning.agent("alice")).resolve(bob.aid)
            await close_seed()
            await anyio.sleep(2 * 3600)
            async with returning:
                await returning.agent("alice")
                assert (await returning.status()).peers == 1


@pytest.mark.scaled
async def test_a_split_network_grows_together_again(network, scale):
    async with nodes(network, scale(6, 8)) as everyone:
        await anyio.sleep(5)
        network.partition(everyone[4:])
        await anyio.sleep(3700)
        alice, bob = await everyone[3].agent("alice"), await open_agent(everyone[-1])
        network.heal()
        await alice.wait_for(bob.aid, timeout=60)
        assert (await alice.fetch(bob.aid, "/")).status_code == 200


async def test_listings_are_filtered_replaced_and_advertised_again(network):
    async with pair(network) as (alice, bob):
        meta = {"price": 2, "rate": 0.1, "free": False, "langs": ["de", "en"]}
        await bob.advertise("x.y", name="Bob", brief="b", tags=["de", "en"], protocols="mcp", meta=meta)
        await alice.advertise("x.y", tags=["de"], protocols=["a2a"])

        async def found(**filters):
            return {listing.aid for listing in await alice.discover("x.y", **filters)}

        assert await alice.discover("x.y", tags="en") == [
            a2al.Listing(bob.aid, "x.y", "Bob", "b", ["de", "en"], ["mcp"], meta)
        ]
        assert await found(tags=["de"]) == await found(protocols=["mcp", "a2a"]) == {alice.aid, bob.aid}
        assert await found(tags=["de", "fr"]) == await found(limit=0) == set()
        assert len(await found(limit=1)) == 1
        await bob.withdraw("x.y")
        await bob.withdraw("never.advertised")
        assert await found() == {alice.aid}
        await bob.advertise("x.y", tags=["fr"])
        assert await found(tags="fr") == {bob.aid}


async def test_a_withdrawal_made_offline_is_published_after_a_restart(network, tmp_path):
    async with network.node() as seed:
        seeker = await seed.agent("seeker")
        async with network.node(tmp_path) as node:
            bob = await node.agent("bob")
            await bob.advertise("demo.brief")
            network.partition(node)
            await bob.withdraw("demo.brief")
        network.heal()
        assert len(await seeker.discover("demo.brief")) == 1
        async with network.node(tmp_path) as node:
            await node.agent("bob")
            assert await seeker.discover("demo.brief") == []


@pytest.mark.limit("Listing; its brief", "Any record, with the agent's proof")
async def test_what_cannot_be_published_is_refused_and_changes_nothing(network):
    async with network.node() as node:
        bob = await node.agent("bob", identity=a2al.MasterKey.generate(kind="ethereum").delegate())
        await bob.advertise("x.y", name="first")
        for error, cause, options in [
            (a2al.TooLarge, "141 characters", {"brief": "é" * 141}),
            (a2al.TooLarge, "limit is 512", {"name": "x" * 600}),
            (a2al.TooLarge, "beside this agent's proof", {"name": "x" * 450}),
            (ValueError, "nested", {"meta": {"a": {"b": 1}}}),
            (ValueError, "finite", {"meta": {"a": [float("nan")]}}),
            (TypeError, "`tags` is text", {"tags": [1]}),
        ]:
            with pytest.raises(error, match=cause):
                await bob.advertise("x.y", **options)
        with pytest.raises(ValueError, match="empty"):
            await bob.advertise("")
        assert [listing.name for listing in await bob.discover("x.y")] == ["first"]


@pytest.mark.limit("Custom records")
async def test_profiles_and_custom_records(network):
    async with pair(network) as (alice, bob):
        assert await alice.records.profile(bob.aid) is None
        await bob.records.set_profile(name="Bob", skills=["x.y"], meta={"n": 1})
        assert await alice.records.profile(str(bob.aid)) == a2al.Profile(
            bob.aid, "Bob", skills=["x.y"], meta={"n": 1}
        )
        for type in range(3, 9):
            await bob.records.put(type, bytes([type]))
        with pytest.raises(a2al.TooLarge):
            await bob.records.put(9, b"x")
        with pytest.raises(ValueError, match="from 3 to 15"):
            await bob.records.put(1, b"x")
        await bob.records.put(3, b"new")
        await bob.records.remove(4)
        assert [await alice.records.get(bob.aid, type) for type in (3, 4, 5, 9)] == [
            b"new",
            None,
            b"\x05",
            None,
        ]
        assert (await alice.records.profile(bob.aid)).name == "Bob"


async def test_many_listings_are_all_read_over_a_slow_link(network):
    async with nodes(network, 3) as (home, *_):
        for number in range(120):
            await (await home.agent(str(number))).advertise("demo.crowd")
        async with network.node() as node:
            seeker, network.delay_s = await node.agent("seeker"), 0.2
            with anyio.fail_after(10):
                assert len(await seeker.discover("demo.crowd")) == 120


async def test_nodes_that_have_just_left_cost_a_newcomer_little(network):
    async with network.node() as seed:
        await (await seed.agent("bob")).advertise("demo.x")
        for _ in range(25):
            start = anyio.current_time()
            async with network.node() as node:
                assert len(await (await node.agent("brief")).discover("demo.x")) == 1
            assert anyio.current_time() - start < 2


async def test_what_was_published_from_an_earlier_machine_can_be_taken_back(network):
    async with network.node() as seed:
        seeker = await seed.agent("seeker")
        async with network.node() as old:
            bob = await old.agent("bob")
            await bob.advertise("demo.moved")
            await bob.records.put(5, b"old")
        async with network.node() as new:
            moved = await new.agent("bob", identity=bob.identity)
            await moved.withdraw("demo.moved")
            await moved.records.remove(5)
        assert (await seeker.discover("demo.moved"), await seeker.records.get(bob.aid, 5)) == ([], None)


@pytest.mark.limit("Custom records")
async def test_custom_records_put_at_once_keep_to_their_limit(network):
    async def put(type):
        with suppress(a2al.TooLarge):
            await bob.records.put(type, b"x")

    async with pair(network) as (alice, bob):
        await bob.records.set_profile(name="Bob")
        with pytest.raises(ValueError, match="an int"):
            await bob.records.put(5.0, b"x")
        async with anyio.create_task_group() as group:
            for type in range(3, 12):
                group.start_soon(put, type)
        assert [await alice.records.get(bob.aid, type) for type in range(3, 12)].count(b"x") == 6
        assert (await alice.records.profile(bob.aid)).name == "Bob"


@pytest.mark.scaled
async def test_a_search_is_complete_just_after_our_own_outage(network, scale):
    network.delay_s, network.jitter_s = 0.02, 0.05
    async with nodes(network, 24) as everyone:
        for node in everyone[:6]:
            await (await node.agent("provider")).advertise("demo.x")
        for node in everyone[-scale(3, 8) :]:
            seeker = await node.agent("seeker")
            network.partition(node)
            with anyio.move_on_after(1.9):
                await seeker.discover("demo.x")
            network.heal()
            network.trace = []
            assert len(await seeker.discover("demo.x")) == 6
            assert sum("body=Values" in line for line in network.trace) >= 16
            network.trace = None


@pytest.mark.limit("Record held")
@pytest.mark.parametrize(("ahead_s", "is_found"), [(290, True), (900, False)])
async def test_a_fast_clock_is_borne_for_five_minutes_and_then_warned_of(network, caplog, ahead_s, is_found):
    async with network.node() as seed:
        alice, true = await seed.agent("alice"), current_environment.get()
        identity = a2al.Identity.generate()
        current_environment.set(evolve(true, wall=lambda: true.wall() + ahead_s))
        async with network.node() as hasty:
            bob = await hasty.agent("bob", identity=identity)
            await anyio.sleep(600)
            with nullcontext() if is_found else pytest.raises(a2al.PeerNotFound):
                await alice.resolve(bob.aid)
    warnings = [record.getMessage() for record in caplog.records if record.name == "a2al.clock"]
    assert sum("This machine's clock is 0:15:00 fast" in warning for warning in warnings) == (not is_found)
