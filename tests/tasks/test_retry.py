"""A purchase that is cut short leaves its ticket, and its retry does not pay again. Sandboxes."""

import json
import pickle
import shutil
import time
from contextlib import asynccontextmanager

import anyio
import pytest

import a2al
from a2al.tasks import Buyer, NotVerified, Refused, Ticket, TooExpensive, Unfinished
from a2al.tasks._x402 import Requirement
from tests.support.agents import local_node, until
from tests.support.tasks_fixtures import events, market, on_a_port, refusal, stall, stranger, trading, verdict
from tests.tasks.test_payment import HELLO, PAID, Scripted, new_wallet, scripted
from tests.tasks.test_surfaces import connected

SLOW = HELLO | {"seconds": 30}


class Cutting:
    """A shop behind a link that loses each request whose path has `part`, or else its answer."""

    def __init__(self, shop):
        self.shop, self.part, self.loses, self.is_cut = shop, None, None, False

    def lose(self, loses, part):
        self.loses, self.part, self.is_cut = loses, part, False

    async def __call__(self, scope, receive, send):
        async def drop(message):
            pass

        if scope["type"] != "http":
            return
        if not self.part or self.part not in scope["path"]:
            await self.shop(scope, receive, send)
            return
        if self.loses == "answer":
            await self.shop(scope, receive, drop)
        self.is_cut = True
        while (await receive())["type"] != "http.disconnect":
            pass


@asynccontextmanager
async def selling(network, folder, **options):
    """A seller of real money behind a `link`. Every Buyer from `new_buyer` has one AID and one wallet."""
    async with network.node() as node:
        alice, bob, wallet = await node.agent("alice"), await node.agent("bob"), new_wallet()
        async with trading(scripted(Scripted(PAID), **options), alice, bob, folder) as m:
            await bob.stop_serving()
            m.link = Cutting(m.shop)
            await bob.serve(m.link, lifespan=False)
            m.new_buyer = lambda: Buyer(bob.aid, agent=alice, wallet=wallet)
            m.buyer, m.buyers_agent = m.new_buyer(), alice
            yield m


def buy(buyer, input=HELLO, **options):
    return buyer.buy("text.paid", input, **{"max_price": 1, **options})


async def give_up(call):
    with pytest.raises(TimeoutError) as caught:
        await call
    return caught.value.ticket


async def cancel_when(condition, call):
    async def run():
        await call
        pytest.fail("It ended before it could be cancelled.")

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        await until(condition)
        group.cancel_scope.cancel()


async def accepted(shop):
    return (await events(shop)).count("accepted")


@pytest.mark.slow
async def test_a_buy_that_times_out_gives_its_ticket_and_its_retry_resumes(network, tmp_path):
    async with selling(network, tmp_path) as m:
        with pytest.raises(Unfinished, match="Neither pays again") as caught:
            await buy(m.buyer, SLOW, timeout=10)
        ticket = pickle.loads(pickle.dumps(caught.value)).ticket
        assert m.buyer.pending == [ticket] and ticket.read_token not in repr(caught.value)
        assert await give_up(buy(m.buyer, SLOW, timeout=10)) == ticket
        assert await give_up(m.buyer.collect(ticket, timeout=1)) == ticket
        other = await give_up(buy(m.buyer, SLOW, reference="another", timeout=1))
        assert (await buy(m.buyer, SLOW)).task_id == ticket.task_id != other.task_id
        await m.buyer.collect(other)
        assert m.buyer.pending == [] and (await events(m.shop)).count("settled") == 2
        assert (await buy(m.buyer, SLOW)).task_id != ticket.task_id


@pytest.mark.slow
async def test_whichever_message_is_lost_one_purchase_is_one_task(network, tmp_path):
    cuts = [
        (loses, part) for part in ("/execute", "/tasks", "/deliverable") for loses in ("request", "answer")
    ]
    async with selling(network, tmp_path, daily_tasks=99) as m:
        m.link.lose("answer", "/quote")
        assert await give_up(buy(m.buyer, timeout=5)) is None
        done = []
        for cut in cuts:
            m.link.lose(*cut)
            saved = json.dumps((await give_up(buy(m.buyer, timeout=5))).document)
            m.link.lose(None, None)
            done.append(await m.new_buyer().collect(Ticket(**json.loads(saved))))
            assert await buy(m.buyer) == done[-1], cut

            m.link.lose(*cut)
            await cancel_when(lambda: m.link.is_cut, buy(m.buyer))
            m.link.lose(None, None)
            [ticket] = m.buyer.pending
            done.append(await buy(m.buyer))
            assert await m.buyer.collect(ticket) == done[-1] and m.buyer.pending == [], cut
        assert await accepted(m.shop) == len({one.task_id for one in done}) == 2 * len(cuts)


@pytest.mark.slow
async def test_a_new_buyer_pays_once_for_each_of_equal_purchases_and_for_a_result_that_was_lost(
    network, tmp_path
):
    async def time_out():
        tickets.append(await give_up(buy(m.buyer, SLOW, timeout=5)))

    async with selling(network, tmp_path) as m:
        tickets = []
        async with anyio.create_task_group() as group:
            group.start_soon(time_out)
            group.start_soon(time_out)
        resumed = {(await buy(m.new_buyer(), SLOW)).task_id for _ in tickets}
        assert resumed == {ticket.task_id for ticket in tickets} and await accepted(m.shop) == 2

        m.link.lose("answer", "/deliverable")
        ticket = await give_up(buy(m.new_buyer(), timeout=5))
        m.link.lose("request", "/collected")
        assert (await buy(m.new_buyer())).task_id == ticket.task_id
        m.link.lose(None, None)
        assert (await buy(m.new_buyer())).task_id != ticket.task_id  # though the seller was never told
        assert await accepted(m.shop) == 4


@pytest.mark.slow
async def test_a_result_that_is_collected_by_its_note_is_no_longer_pending(network, tmp_path):
    async with selling(network, tmp_path) as m:
        m.link.lose("answer", "/execute")
        await give_up(buy(m.buyer, timeout=5))
        m.link.lose(None, None)
        first = await m.buyer.collect(Ticket.from_note(await m.buyers_agent.inbox.receive(timeout=60)))
        assert m.buyer.pending == [] and (await buy(m.buyer)).task_id != first.task_id


@pytest.mark.slow
async def test_an_order_that_never_arrived_is_held_to_the_new_cap_and_quoted_afresh_once_old(
    network, tmp_path
):
    async with selling(network, tmp_path) as m:
        m.link.lose("request", "/execute")
        ticket = await give_up(buy(m.buyer, timeout=5))
        m.link.lose(None, None)
        with pytest.raises(TooExpensive) as caught:
            await buy(m.buyer, max_price=0)
        assert caught.value.ticket == ticket
        await anyio.sleep(900)
        assert await refusal(m.new_buyer().collect(ticket)) == "quote_expired"
        assert (await buy(m.buyer)).output == "HELLO" and await accepted(m.shop) == 1


@pytest.mark.slow
async def test_a_new_buyer_resumes_across_the_sellers_restart_with_no_slot_left(network, tmp_path):
    seller, wallet = scripted(Scripted(PAID), service={"daily_slots": 1}), new_wallet()
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        async with trading(seller, alice, bob, tmp_path):
            ticket = await give_up(buy(Buyer(bob.aid, agent=alice, wallet=wallet), SLOW, timeout=5))
        async with trading(seller, alice, bob, tmp_path) as m:
            for other in (Buyer(bob.aid, agent=bob, wallet=wallet), Buyer(bob.aid, agent=alice)):
                with pytest.raises(Refused, match="no slot") as caught:
                    await buy(other, SLOW)
                assert caught.value.ticket is None
            assert (await buy(Buyer(bob.aid, agent=alice, wallet=wallet), SLOW)).task_id == ticket.task_id
            assert await refusal(buy(Buyer(bob.aid, agent=alice, wallet=wallet), SLOW)) == "no_slots"
            assert (await events(m.shop)).count("settled") == 1


@pytest.mark.slow
async def test_every_other_error_has_the_ticket_too(network, tmp_path):
    async with selling(network, tmp_path) as m:
        ticket = await give_up(buy(m.buyer, SLOW, timeout=1))
        await m.bob.access.deny(m.alice.aid)
        with pytest.raises(a2al.AccessDenied) as caught:
            await buy(m.buyer, SLOW)
        assert (caught.value.ticket, caught.value.peer) == (ticket, m.bob.aid)


@pytest.mark.slow
async def test_a_seller_that_has_lost_the_task_is_not_paid_for_it_again(network, tmp_path):
    seller = scripted(Scripted(PAID))
    async with network.node() as node:
        bob = await node.agent("bob")
        buyer = Buyer(bob.aid, agent=bob, wallet=new_wallet())
        async with trading(seller, bob, bob, tmp_path / "live"):
            pass
        shutil.copytree(tmp_path / "live", tmp_path / "backup")
        async with trading(seller, bob, bob, tmp_path / "live"):
            ticket = await give_up(buy(buyer, SLOW, timeout=1))
            await give_up(buyer.buy("text.shout", SLOW, timeout=1))
        async with trading(seller, bob, bob, tmp_path / "backup") as m:
            assert await refusal(buyer.buy("text.shout", SLOW)) == "unknown_task"
            for _ in range(2):
                assert await refusal(buy(buyer, SLOW)) == "unknown_task"
            assert buyer.pending == [ticket] and await accepted(m.shop) == 0
            assert (await buyer.buy("text.shout", SLOW)).output == "HELLO"


@pytest.mark.slow
async def test_calls_that_overlap_and_calls_after_a_failure_are_purchases_of_their_own(network, tmp_path):
    async def start(buyer, after_s):
        await anyio.sleep(after_s)
        done.add((await buy(buyer, SLOW)).task_id)

    done, failing = set(), {"text": "fail", "seconds": 5}
    async with selling(network, tmp_path) as m:
        async with anyio.create_task_group() as group:
            for after_s, buyer in enumerate([m.buyer, m.buyer, m.new_buyer()]):
                group.start_soon(start, buyer, after_s)
        assert len(done) == 3
        await give_up(buy(m.buyer, failing, timeout=1))
        await anyio.sleep(10)
        assert await refusal(buy(m.buyer, failing)) == "too_quiet" and await accepted(m.shop) == 4
        assert await refusal(buy(m.buyer, failing)) == "too_quiet" and await accepted(m.shop) == 5


@pytest.mark.limit("Quotes")
@pytest.mark.slow
async def test_two_quotes_with_one_retry_key_make_one_task(network, tmp_path):
    async with selling(network, tmp_path) as m:
        m.http.headers["x-api-key"] = await m.shop.issue_key("acme", on_account=True)
        request = {"service": "text.paid", "input": SLOW}
        for wrong in ("k" * 31, "k" * 129):
            answer = await m.http.post("/quote", json=request, headers={"x-retry-key": wrong})
            assert verdict(answer) == (400, "bad_request")
        m.http.headers["x-retry-key"] = "k" * 32
        quotes = [(await m.http.post("/quote", json=request)).json()["quote_id"] for _ in range(2)]
        answers = [await m.http.post("/execute", json={"quote_id": id, "input": SLOW}) for id in quotes]
        assert len({answer.json()["task_id"] for answer in answers}) == 1 == await accepted(m.shop)


@pytest.mark.slow
async def test_a_buyer_with_a_wallet_takes_nothing_from_a_sandbox_unless_it_allows_that(network):
    async with market(network, stall(sandbox=True)) as m:
        careful = Buyer(m.bob.aid, agent=m.alice, wallet=new_wallet())
        for service in ("text.paid", "text.shout"):
            with pytest.raises(NotVerified, match="allow_sandbox=True"):
                await careful.buy(service, HELLO, max_price=1)
        assert await events(m.shop) == []
        ticket = await m.buyer.order(await m.buyer.quote("text.paid", HELLO), max_price=1)
        with pytest.raises(NotVerified, match="allow_sandbox=True"):
            await careful.collect(ticket)
        assert (await buy(Buyer(m.bob.aid, agent=m.alice, wallet=new_wallet(), allow_sandbox=True))).sandbox


def gated(**options):
    """A seller of real money whose service `gated` ends when `seller.gates[text]` is set."""
    seller = scripted(Scripted(PAID), **options)
    seller.gates = {}

    @seller.service("gated", price=1)
    async def wait(text: str) -> str:
        await seller.gates.setdefault(text, anyio.Event()).wait()
        return text

    return seller


async def has_done(shop, count):
    return (await shop.stats())["tasks"]["done"] == count


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_at_a_url_the_wallet_alone_finds_its_task_again(tmp_path):
    seller, wallet = gated(), new_wallet()
    async with local_node() as node, seller.open(bob := await node.agent("bob"), tmp_path) as shop:
        async with on_a_port(link := Cutting(shop)) as url:
            link.lose("answer", "/execute")
            first = Buyer(bob.aid, url=url, wallet=wallet)
            await cancel_when(lambda: link.is_cut and seller.gates, first.buy("gated", HELLO, max_price=1))
            link.lose(None, None)
            seller.gates["hello"].set()
            theirs = await Buyer(bob.aid, url=url, wallet=new_wallet()).buy("gated", HELLO, max_price=1)
            mine = await Buyer(bob.aid, url=url, wallet=wallet).buy("gated", HELLO, max_price=1)
            assert await first.collect(*first.pending) == mine != theirs
        assert (await events(shop)).count("settled") == 2


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_call_that_its_host_gave_up_is_resumed_by_the_same_call(tmp_path, mode):
    async with market(None, seller := gated(), tmp_path) as m:
        m.http.headers["x-api-key"] = await m.shop.issue_key("acme", on_account=True)
        async with connected(m.http, mode) as client:
            await cancel_when(lambda: seller.gates, client.call_tool("gated", HELLO))
            await client.list_tools()  # which follows the cancellation to the seller
            seller.gates["hello"].set()
            await until(lambda: has_done(m.shop, 1))
            assert (await client.call_tool("gated", HELLO)).structured_content["output"] == "hello"
            assert await accepted(m.shop) == 1
            await client.call_tool("gated", HELLO)
            assert await accepted(m.shop) == 2


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_mcp_client_that_signs_afresh_after_a_restart_pays_once(tmp_path):
    async def pay(client):
        demand = (await client.call_tool("gated", HELLO)).structured_content
        payment = wallet._pay(
            Requirement.model_validate(demand["accepts"][0]), demand["quote_id"], time.time()
        )
        return await client.call_tool("gated", HELLO | {"quote_id": demand["quote_id"], "payment": payment})

    seller, wallet = gated(), new_wallet()
    async with local_node() as node:
        bob = await node.agent("bob")
        async with seller.open(bob, tmp_path) as shop, stranger(shop) as http, connected(http) as client:
            await cancel_when(lambda: seller.gates, pay(client))
        async with stranger(shop) as http, connected(http) as client:
            assert (await client.call_tool("gated", HELLO)).structured_content["error"] == "unavailable"
        seller.gates["hello"].set()
        async with seller.open(bob, tmp_path) as shop, stranger(shop) as http, connected(http) as client:
            assert (await pay(client)).structured_content["output"] == "hello"
            assert (await events(shop)).count("settled") == 1
