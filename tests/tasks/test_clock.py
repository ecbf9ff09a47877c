"""A seller whose wall clock is stepped, or wrong for a while."""

from contextlib import asynccontextmanager

import anyio
import pytest

import a2al
from a2al.tasks import Buyer, Ticket
from a2al.tasks._db import quotas
from tests.support.agents import nodes, until
from tests.support.limits import lower
from tests.support.tasks_fixtures import events, refusal, stall, trading
from tests.tasks.test_payment import HELLO, PAID, PENDING, Scripted, new_wallet, scripted

pytestmark = pytest.mark.slow

DAY = 86400


@asynccontextmanager
async def market(network, seller, folder=None, *, peers=2, identity=None):
    """The buyer is on the seller's `node`, so that a wrong clock does not part them."""
    async with nodes(network, peers), network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob", identity=identity)
        async with trading(seller, alice, bob, folder) as m:
            m.node, m.buyer = node, Buyer(bob.aid, agent=alice, wallet=new_wallet(), allow_sandbox=True)
            yield m


async def order(m, service="text.paid", **input):
    return await m.buyer.order(await m.buyer.quote(service, HELLO | input), max_price=1)


@pytest.mark.parametrize("peers", [0, 2])
async def test_a_fast_clock_does_not_expire_the_payment_of_a_task_that_waits(network, tmp_path, peers):
    seller = scripted(Scripted(PAID), service={"concurrency": 1})
    async with market(network, seller, tmp_path, peers=peers) as m:
        await order(m, seconds=20)
        ticket = await order(m)
        network.set_clock(m.node, 30 * DAY)
        assert (await m.buyer.collect(ticket)).output == "HELLO"
        assert "settled" in await events(m.shop, ticket.task_id)


@pytest.mark.parametrize("peers", [0, 2])
async def test_a_fast_clock_does_not_end_settling(network, tmp_path, peers):
    async with market(network, scripted(Scripted(*[PENDING] * 5, PAID)), tmp_path, peers=peers) as m:
        ticket = await order(m)
        network.set_clock(m.node, 30 * DAY)
        await m.buyer.collect(ticket)
        assert (await events(m.shop, ticket.task_id))[-2:] == ["settled", "done"]


@pytest.mark.parametrize("offset_s", [DAY, -DAY], ids=["looks expired", "looks dated ahead"])
async def test_a_result_waits_while_the_clock_makes_the_key_invalid(network, tmp_path, offset_s, caplog):
    identity = a2al.MasterKey.generate().delegate(lifetime=3600)
    async with market(network, seller := stall(sandbox=True), identity=identity) as m:
        ticket = await order(m, seconds=10)
        network.set_clock(m.node, offset_s)
        await anyio.sleep(100)
        assert (await events(m.shop, ticket.task_id))[-1] == "started"
        assert f"The result of the task {ticket.task_id} waits" in caplog.text
        network.set_clock(m.node, 0)
        assert (await m.buyer.collect(ticket)).output == "HELLO" and seller.runs == ["hello"]


async def test_a_buyer_is_told_to_try_again_while_the_sellers_clock_is_wrong(network):
    async def set_the_clock_later():
        await anyio.sleep(30)
        network.set_clock(m.node, 0)

    async with market(network, stall(sandbox=True)) as m, anyio.create_task_group() as group:
        network.set_clock(m.node, 30 * DAY)
        await until(lambda: m.node._services.clock.is_wrong)
        group.start_soon(set_the_clock_later)
        assert (await m.buyer.buy("text.paid", HELLO, max_price=1)).output == "HELLO"


async def test_a_quote_lasts_its_15_minutes_whatever_the_clock_does(network):
    async with market(network, stall(), peers=0) as m:
        early = await m.buyer.quote("text.shout", HELLO)
        network.set_clock(m.node, DAY)
        late = await m.buyer.quote("text.shout", HELLO)
        await m.buyer.order(early)
        network.set_clock(m.node, 0)
        await anyio.sleep(901)
        assert await refusal(m.buyer.order(late)) == "quote_expired"


async def test_quotes_from_under_a_fast_clock_do_not_shut_their_caller_out(network, tmp_path, monkeypatch):
    lower(monkeypatch, quotas, "QUOTES_FOR_ONE_MAX", 256, to=1)
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        network.set_clock(node, 365 * DAY)
        async with trading(stall(), alice, bob, tmp_path) as m:
            await m.buyer.quote("text.shout", HELLO)
        network.set_clock(node, 0)
        async with trading(stall(), alice, bob, tmp_path) as m:
            await anyio.sleep(901)
            assert (await m.buyer.buy("text.shout", HELLO)).output == "HELLO"


async def test_the_note_for_a_task_that_ended_under_a_fast_clock_is_not_held_back(network):
    async with market(network, stall()) as m:
        network.set_clock(m.node, 365 * DAY)
        ticket = await order(m, "text.shout")
        await anyio.sleep(1)
        network.set_clock(m.node, 0)
        assert Ticket.from_note(await m.alice.inbox.receive(timeout=60)) == ticket
