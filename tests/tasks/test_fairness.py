"""Free work and failed work do not use up, or pause, what paid work needs."""

import threading
import time
from contextlib import asynccontextmanager

import anyio
import pytest

from a2al.tasks import Buyer, Price, Seller
from a2al.tasks._db import quotas
from a2al.tasks._seller import intake
from a2al.tasks._x402 import Payment, Requirement
from tests.support.agents import local_node, until
from tests.support.limits import lower
from tests.support.tasks_fixtures import ADMIN_TOKEN, refusal, stall, stranger, trading, verdict
from tests.tasks.test_payment import HELLO, NO, PAID, PENDING, Scripted, new_wallet, scripted

pytestmark = pytest.mark.slow
limit = pytest.mark.limit


@asynccontextmanager
async def selling(network, seller, folder=None):
    """`buyer` and `other` have an AID each, and a wallet each."""
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        async with trading(seller, alice, bob, folder) as m:
            m.buyer, m.other = (
                Buyer(bob.aid, agent=agent, wallet=new_wallet(), allow_sandbox=True) for agent in (alice, bob)
            )
            yield m


def paid(buyer, **input):
    return buyer.buy("text.paid", HELLO | input, max_price=1)


async def order(buyer, service, **input):
    return await buyer.order(await buyer.quote(service, input), max_price=1)


def by_the_letter(**limits):
    """A seller of one service, in which the empty text costs nothing."""
    seller = Seller("Letters", admin_token=ADMIN_TOKEN, sandbox=True)
    seller.runs = []

    @seller.service("letters", price=Price(per={"text": "0.01"}), **limits)
    async def letters(text: str = "") -> int:
        seller.runs.append(text)
        await anyio.sleep(20)
        return len(text)

    return seller


@limit("A day's tasks")
async def test_a_failed_task_gives_back_its_slot_and_counts_only_against_its_buyer(network):
    async with selling(network, stall(sandbox=True, daily_tasks=3, service={"daily_slots": 3})) as m:
        for _ in range(2):
            assert await refusal(paid(m.buyer, text="fail")) == "too_quiet"
        for _ in range(2):
            await paid(m.buyer)
        assert await refusal(paid(m.buyer, text="fail")) == "too_quiet"
        assert await refusal(paid(m.buyer)) == "quota_spent"
        assert (await m.shop.stats())["services"]["text.paid"]["left"] == 1
        await paid(m.other)
        assert await refusal(paid(m.other)) == "no_slots"


@limit("A day's tasks")
async def test_free_tasks_leave_the_paid_quota_and_slots_whole(network):
    async with selling(network, stall(sandbox=True, daily_tasks=1)) as m:
        await m.buyer.buy("text.shout", HELLO)
        assert await refusal(m.buyer.buy("text.shout", HELLO)) == "quota_spent"
        await paid(m.buyer)
        assert await refusal(paid(m.buyer)) == "quota_spent"
    async with selling(network, by_the_letter(daily_slots=1)) as m:
        await order(m.buyer, "letters")
        assert await refusal(order(m.other, "letters")) == "no_slots"
        await order(m.other, "letters", text="a")


async def test_free_work_that_spends_its_budget_pauses_only_itself(network, tmp_path):
    seller = stall(sandbox=True, daily_budget=10, service={"concurrency": 1})
    async with network.node() as node:
        bob = await node.agent("bob")
        async with trading(seller, bob, bob, tmp_path) as m:
            quote = await m.buyer.quote("text.shout", {"text": "spends", "units": 10, "seconds": 5})
            await order(m.buyer, "text.shout", text="first", seconds=5)
            await m.buyer.order(quote)
            held = await order(m.buyer, "text.shout", text="held")
            await anyio.sleep(20)
        async with trading(seller, bob, bob, tmp_path) as m:
            assert await refusal(m.buyer.quote("text.shout", HELLO)) == "paused"
            await paid(m.buyer, units=9)
            slots = (await m.http.get("/v1/slots")).json()
            assert [slots["paused"], *(one["paused"] for one in slots["services"].values())] == [
                False,
                True,
                False,
            ]
            assert (await m.shop.stats())["paused"] == "free_budget" and "held" not in seller.runs
            await m.shop.resume()
            await m.buyer.collect(held)
            assert (await m.shop.stats())["units"] == {"free": 0, "paid": 9, "failed": 0, "unfinished": 0}


@limit("A day's tasks")
async def test_units_pause_the_seller_only_once_they_are_paid_for(network, tmp_path):
    facilitator = Scripted(PAID, NO, PENDING, PENDING, PAID)
    async with selling(network, seller := scripted(facilitator, daily_budget=10), tmp_path) as m:
        failing = await order(m.buyer, "text.paid", text="fail", units=50, seconds=30)
        await paid(m.other, units=1)
        assert await refusal(m.buyer.collect(failing)) == "too_quiet"
        assert await refusal(paid(m.buyer)) == "quota_spent"
        assert await refusal(paid(m.other, units=9)) == "payment_failed"
        last = await order(m.other, "text.paid", text="last", units=9)
        await order(m.other, "text.paid", text="over")
        await m.other.collect(last)
        stats = await m.shop.stats()
        assert (stats["paused"], stats["units"]["paid"], stats["units"]["failed"]) == ("budget", 10, 59)
        assert "over" not in seller.runs


async def test_paid_tasks_go_first_and_free_ones_leave_them_places(network):
    async with selling(network, seller := by_the_letter(concurrency=2)) as m:
        free = [await order(m.buyer, "letters") for _ in range(3)]
        for text in "ab":
            await order(m.other, "letters", text=text)
        assert seller.runs == ["", "a"]
        await m.buyer.collect(free[-1])
        assert seller.runs == ["", "a", "b", "", ""]


@limit("A task")
async def test_crashes_beside_a_free_task_do_not_count_against_a_paid_one(network, tmp_path, monkeypatch):
    monkeypatch.setattr("a2al.tasks._db.queue.requeue_running", lambda db: None)  # as after a crash
    async with network.node() as node:
        seller, bob = stall(sandbox=True), await node.agent("bob")
        for life in range(3):
            async with trading(seller, bob, bob, tmp_path) as m:
                if life == 0:
                    tickets = [
                        await order(m.buyer, f"text.{one}", text=one, seconds=50) for one in ("shout", "paid")
                    ]
                await until(lambda: len(seller.runs) == 2 * life + 2)  # noqa: B023
        async with trading(seller, bob, bob, tmp_path):
            assert await refusal(m.buyer.collect(tickets[0])) == "crashed"
            assert (await m.buyer.collect(tickets[1])).output == "PAID"


@limit("Quotes")
async def test_quotes_that_others_hold_do_not_keep_out_a_paid_one(network, monkeypatch):
    lower(monkeypatch, quotas, "QUOTES_FOR_ONE_MAX", 256, to=2)
    lower(monkeypatch, quotas, "QUOTES_IN_ALL_MAX", 100_000, to=3)
    async with selling(network, stall(sandbox=True)) as m, stranger(m.shop) as http:
        oldest = await m.other.quote("text.paid", HELLO)
        free = [await m.buyer.quote("text.shout", HELLO) for _ in range(2)]
        await paid(m.buyer)
        assert await refusal(m.buyer.order(free[0])) == "quote_expired"
        await m.other.order(oldest, max_price=1)
        ids = []
        for _ in range(3):
            ids.append(
                (await http.post("/quote", json={"service": "text.paid", "input": HELLO})).json()["quote_id"]
            )
            await anyio.sleep(1)
        answers = [await http.post("/execute", json={"quote_id": id, "input": HELLO}) for id in ids]
        assert [answer.status_code for answer in answers] == [410, 402, 402]
        await m.buyer.quote("text.paid", HELLO)
        await paid(m.other)  # when every open quote is a paid one


@limit("Quotes")
async def test_refused_requests_for_free_work_do_not_ration_paid_quotes(network):
    async with selling(network, stall(sandbox=True)) as m, stranger(m.shop) as http:
        for _ in range(201):
            answer = await http.post("/quote", json={"service": "text.shout", "input": HELLO})
        assert verdict(answer) == (429, "rate_limited")
        assert (await http.post("/quote", json={"service": "text.paid", "input": HELLO})).is_success


@limit("Payments")
@pytest.mark.anyio
async def test_one_caller_cannot_take_every_place_for_checking_payments(monkeypatch):
    def slow(payment, asked):
        release.wait()
        return real(payment, asked)

    async def pay(key):
        quote = (await http.post("/quote", json={"service": "text.paid", "input": HELLO}, headers=key)).json()
        payment = new_wallet()._pay(Requirement.model_validate(quote["accepts"][0]), "", time.time())
        request = {"quote_id": quote["quote_id"], "input": HELLO}
        answer = await http.post("/execute", json=request, headers=key | {"x-payment": payment})
        statuses.append(answer.status_code)

    release, real, statuses = threading.Event(), Payment.check_signature, []
    monkeypatch.setattr(Payment, "check_signature", slow)
    lower(monkeypatch, intake, "CHECKS_AT_ONCE", 256, to=2)
    async with (
        local_node() as node,
        stall(sandbox=True).open(await node.agent("bob"), None) as shop,
        stranger(shop) as http,
        anyio.create_task_group() as group,
    ):
        try:
            for _ in range(2):
                group.start_soon(pay, {})
            await until(lambda: statuses, 10)
            group.start_soon(pay, {"x-api-key": await shop.issue_key("honest")})
            await anyio.wait_all_tasks_blocked()
        finally:
            release.set()
    assert statuses == [429, 202, 202]
