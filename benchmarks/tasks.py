"""Whole purchases over A2AL, from a seller whose books are on disk and hold a ledger of a given length."""

import tempfile
import time
from statistics import median

import anyio

import a2al
from a2al.tasks import Buyer, Seller
from tests.support.agents import pair

LINES = 1000, 100_000
LINES_A_TASK = 4
TIMED = 100
BUYERS = 32


def make_seller():
    seller = Seller("Bench", admin_token="not-a-real-secret", sandbox=True, daily_tasks=10**6)

    async def echo(text: str) -> str:
        return text

    for name, price in (("free", 0), ("paid", "0.01")):
        seller.service(name, price=price, daily_slots=10**6, concurrency=BUYERS)(echo)
    return seller


async def per_second(buyer, service, count):
    async def keep_buying():
        for _ in turns:
            await buyer.buy(service, {"text": "x" * 100}, max_price=1)

    turns, start = iter(range(count)), time.perf_counter()
    async with anyio.create_task_group() as group:
        for _ in range(BUYERS):
            group.start_soon(keep_buying)
    return count / (time.perf_counter() - start)


async def latency_ms(buyer):
    times = []
    for _ in range(TIMED):
        start = time.perf_counter()
        await buyer.buy("free", {"text": "x" * 100})
        times.append(1000 * (time.perf_counter() - start))
    return median(times)


async def columns():
    """The ledger is grown by real purchases."""
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        async with pair(app=None) as (alice, bob), make_seller().open(bob, folder) as shop:
            await bob.access.allow(a2al.ANYONE)
            await bob.serve(shop)
            buyer = Buyer(bob.aid, agent=alice)
            for lines in LINES:
                await per_second(
                    buyer, "free", (lines - (await shop.stats())["ledger"]["lines"]) // LINES_A_TASK
                )
                figures.append(
                    {
                        "One free task, p50, ms": await latency_ms(buyer),
                        f"Free tasks a second, {BUYERS} buyers": await per_second(buyer, "free", 5 * TIMED),
                        f"Paid tasks a second, {BUYERS} buyers": await per_second(buyer, "paid", TIMED),
                    }
                )
    return figures


def report(count):
    few, many = anyio.run(columns)
    print("| | {:,} ledger lines | {:,} | ratio |\n|---|--:|--:|--:|".format(*LINES))
    for title in few:
        print(f"| {title} | {few[title]:.1f} | {many[title]:.1f} | {many[title] / few[title]:.2f} |")
