"""A coalition whose host or member has a wall clock that is stepped, or wrong for a while."""

from contextlib import asynccontextmanager, nullcontext
from datetime import UTC, datetime

import anyio
import pytest
from attrs import evolve

from a2al._base.environment import current_environment
from a2al.coalition import Refused, replay
from a2al.coalition._rules import values
from tests.support.agents import nodes, until
from tests.support.coalition_fixtures import CHARTER, Owner, circle, hosting, seated

pytestmark = pytest.mark.slow

DAY = 86400


def true_time():
    return current_environment.get().wall()


def ending_in(seconds):
    return evolve(CHARTER, deadline=datetime.fromtimestamp(true_time() + seconds, UTC))


def last_date(host):
    return values.seconds(host.log[-1]["envelope"]["ts"])


@asynccontextmanager
async def among(network, peers, **options):
    async with nodes(network, peers), circle(network, 1, **options) as parts:
        yield parts


async def propose(host, member, **options):
    await member.offer(await host.need("Shop"))
    await host.propose(**options)
    return (await member.wait_for(lambda state: state.mine.asks, timeout=10))[0]


@pytest.mark.parametrize("peers", [0, 3])
async def test_a_fast_moment_ends_nothing_and_leaves_no_mark_on_the_log(network, peers):
    async with among(network, peers) as (host, member):
        ask = await propose(host, member)
        network.set_clock(host.node, 365 * DAY)
        await anyio.sleep(120)
        await host.need("Cook")
        assert host.state.needs[0].status == "proposed"
        assert last_date(host) == pytest.approx(true_time(), abs=1)
        network.set_clock(host.node, 0)
        assert await member.decide(ask)
        assert replay(host.log, host=host.agent.aid).needs[0].status == "decided"


@pytest.mark.parametrize("peers", [0, 3])
async def test_a_step_to_just_before_the_deadline_dissolves_nothing(network, peers):
    async with among(network, peers, charter=ending_in(DAY)) as (host, member):
        ask = await propose(host, member)
        network.set_clock(host.node, DAY - 100)
        await anyio.sleep(240)
        network.set_clock(host.node, 0)
        assert host.state.phase != "ended" and await member.decide(ask)
        assert last_date(host) == pytest.approx(true_time(), abs=1)


@pytest.mark.parametrize("peers", [0, 3])
async def test_a_restart_under_a_fast_clock_ends_nothing(network, tmp_path, peers):
    async with nodes(network, peers):
        async with network.node(tmp_path) as node, hosting(await node.agent("host"), tmp_path):
            pass
        async with (
            network.node(tmp_path, clock_offset_s=365 * DAY) as node,
            hosting(await node.agent("host"), tmp_path) as host,
        ):
            await anyio.sleep(120)
            await host.need("Cook")
            assert host.state.phase != "ended" and last_date(host) <= true_time() + 1


@pytest.mark.parametrize(("peers", "offset_s"), [(0, 0), (3, 0), (3, 1000), (3, -1000)])
async def test_the_true_deadline_still_dissolves_it(network, peers, offset_s):
    async with among(network, peers, charter=ending_in(200)) as (host, _):
        network.set_clock(host.node, offset_s)
        await anyio.sleep(190)
        assert host.state.phase != "ended"
        network.set_clock(host.node, max(offset_s, 0))
        await until(lambda: host.state.phase == "ended", timeout=80)


@pytest.mark.parametrize(("peers", "patience_s"), [(0, 220), (3, 10)])
async def test_a_deadline_that_passed_while_the_host_was_away_dissolves_it(
    network, tmp_path, peers, patience_s
):
    async with nodes(network, peers):
        async with (
            network.node(tmp_path) as node,
            hosting(await node.agent("host"), tmp_path, charter := ending_in(200)),
        ):
            pass
        await anyio.sleep(300)
        async with (
            network.node(tmp_path) as node,
            hosting(await node.agent("host"), tmp_path, charter) as host,
        ):
            with pytest.raises(Refused, match="no more members"):
                await host.invite()
            await host.wait_for(lambda state: state.phase == "ended", timeout=patience_s)


async def test_a_host_with_no_peers_takes_up_the_wall_time_when_a_member_agrees(network, tmp_path):
    async with network.node(tmp_path) as node, hosting(await node.agent("host"), tmp_path):
        pass
    await anyio.sleep(DAY)
    async with (
        network.node(tmp_path) as node,
        hosting(agent := await node.agent("host"), tmp_path) as host,
    ):
        await anyio.sleep(600)
        async with seated(await node.agent("member"), agent.aid, host.code):
            assert last_date(host) == pytest.approx(true_time(), abs=1)


async def test_a_log_that_is_dated_ahead_goes_on_working(network, tmp_path):
    async with network.node() as node:
        agent, other = await node.agent("host"), await node.agent("member")
        network.set_clock(node, 30 * DAY)
        async with hosting(agent, tmp_path) as host:
            network.set_clock(node, 0)
            async with seated(other, agent.aid, host.code) as member:
                await propose(host, member, lifetime=100)
                await host.wait_for(lambda state: state.needs[0].status == "negotiating", timeout=110)
                await host.propose()
                await member.wait_for(lambda state: len(host.log) == len(member.log))
                assert await member.decide(member.state.mine.asks[0])


@pytest.mark.parametrize(("offset_s", "thinks_s", "is_seated"), [(DAY, 100, True), (-DAY, 301, False)])
async def test_a_seat_is_held_for_five_minutes_whatever_the_clock_does(
    network, offset_s, thinks_s, is_seated
):
    async def think(question):
        if question.kind == "join":
            network.set_clock(node, DAY + offset_s)
            await anyio.sleep(thinks_s)
        return owner.key.approve(question)

    (owner := Owner()).answer = think
    async with network.node() as node:
        agent, other = await node.agent("host"), await node.agent("member")
        network.set_clock(node, DAY)
        async with hosting(agent) as host:
            with nullcontext() if is_seated else pytest.raises(Refused):
                async with seated(other, agent.aid, host.code, owner=owner):
                    pass
            assert len(host.state.seats) == is_seated


@pytest.mark.parametrize("offset_s", [-1000, 1000])
async def test_a_members_wrong_clock_neither_voids_its_offer_nor_hides_an_ask(network, offset_s):
    async with nodes(network, 3) as peers, network.node() as node:
        agent, other = await peers[0].agent("host"), await node.agent("member")
        await anyio.sleep(1000)  # so that the keys do not look dated ahead
        async with hosting(agent) as host, seated(other, agent.aid, host.code) as member:
            network.set_clock(node, offset_s)
            await anyio.sleep(30)
            await member.offer(await host.need("Shop"), lifetime=100)
            await host.propose(lifetime=100)
            assert await member.decide((await member.wait_for(lambda state: state.mine.asks, timeout=10))[0])
