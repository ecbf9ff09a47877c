"""Every public call of `a2al.tasks` refuses a bad argument by name, before it sends or saves anything."""

import inspect
from functools import partial
from pathlib import Path

import pytest
from attrs import asdict

from a2al import tasks
from a2al.tasks import USDC_ON_BASE, Buyer, Job, Payments, Price, Seller, Ticket, Token, Wallet
from tests.support.tasks_fixtures import events, stall, trading

ADDRESS, HELLO, NAN = "0x" + "1" * 40, {"text": "hello"}, float("nan")
TEXT = [None, 1, b"a"], ["\ud800"]
AMOUNT = [None, 0.1, True], ["$1", -1, "NaN", 10**18]
FLAG = ["false", 1, None], []
TIMEOUT = ["3", [3]], [NAN]
URL = [1, b"http://a"], ["a.example", "http://", "http://a:99999", "http://a:b", "ftp://a"]
AN_AID = [], [None, "nobody"]
INPUT = ["hi", [("text", "a")], {1: "a"}], [{"text": object()}, {"text": 2**60}]
REFERENCE = [1, b"a"], ["x" * 201, "\ud800"]


async def check(call, good, **wrong):
    """Each of `wrong` has the values of an argument that are a TypeError, and those that are a ValueError."""
    for name, (types, values) in wrong.items():
        for error, value in [*((TypeError, one) for one in types), *((ValueError, one) for one in values)]:
            with pytest.raises(error, match=f"`{name}`"):
                if inspect.isawaitable(result := call(**good | {name: value})):
                    await result
                pytest.fail(f"{call} took {name}={value!r}.")


async def test_a_bad_argument_is_named_and_nothing_is_done(network):
    async def counting(scope, receive, send):
        requests.append(scope["path"])
        await m.shop(scope, receive, send)

    async def open_shop(agent, data_dir):
        async with seller.open(agent, data_dir):
            pass

    seller, requests, jobs = stall(sandbox=True), [], []

    @seller.service("job.keep")
    async def keep(job: Job) -> None:
        jobs.append(job)

    async with network.node() as node, trading(seller, bob := await node.agent("bob"), bob) as m:
        quote = await m.buyer.quote("job.keep", {})
        done = await m.buyer.collect(ticket := await m.buyer.order(quote))
        before = await events(m.shop)
        await bob.stop_serving()
        await bob.serve(counting, lifespan=False)

        asked = {"service": "text.paid", "input": HELLO}
        terms = {"max_price": AMOUNT, "reference": REFERENCE}
        await check(
            m.buyer.buy, asked | {"max_price": 1}, service=TEXT, input=INPUT, timeout=TIMEOUT, **terms
        )
        await check(m.buyer.quote, asked, service=TEXT, input=INPUT)
        await check(m.buyer.order, {"quote": quote}, quote=([quote.id, ticket], []), **terms)
        foreign = Ticket(**ticket.document | {"seller": ADDRESS})
        await check(
            m.buyer.collect, {"ticket": ticket}, ticket=([ticket.document], [foreign]), timeout=TIMEOUT
        )
        await check(m.shop.issue_key, {"name": "a"}, name=(TEXT[0], ["", "a/b"]), on_account=FLAG)
        await check(m.shop.revoke_key, {}, name=TEXT)
        await check(jobs[0].report, {}, units=(["1", True, None], [-1, NAN]))
        await check(jobs[0].notify, {}, text=([None, {}], []))
        await check(
            open_shop, {"agent": bob, "data_dir": None}, agent=(["bob"], []), data_dir=([1, b"a"], [])
        )
        assert requests == [] and await events(m.shop) == before

    await check(
        Buyer,
        {"seller": bob.aid, "agent": bob},
        seller=AN_AID,
        agent=([bob.aid], []),
        wallet=(["11" * 32], []),
        api_key=([1, b"key"], ["clé"]),
        allow_sandbox=FLAG,
    )
    await check(partial(Buyer, bob.aid), {}, url=URL)
    digits = [None], ["", "../admin"]
    await check(Ticket, ticket.document, seller=AN_AID, task_id=digits, input_hash=digits, read_token=digits)
    await check(Ticket, ticket.document, service=(TEXT[0], []), order=([{}], ["{}"]))
    await check(Ticket.from_note, {}, message=([None, "{}"], []))
    await check(
        Wallet,
        {"private_key": "11" * 32, "token": USDC_ON_BASE},
        private_key=([None, 1], ["1"]),
        token=([""], []),
    )
    address = [None, 1], ["0x1", str(bob.aid)]
    await check(Token, asdict(USDC_ON_BASE), chain_id=(["1"], [0]), address=address, decimals=([6.0], [-1]))
    await check(Token, asdict(USDC_ON_BASE), name=TEXT, version=TEXT)
    await check(Price, {}, base=AMOUNT, per=(["text", {1: 1}, {"text": 0.1}], [{"text": "-1"}]))
    await check(
        Payments,
        {"token": USDC_ON_BASE, "pay_to": ADDRESS, "facilitator": "https://a.example"},
        token=(["USDC"], []),
        pay_to=address,
        facilitator=([None, tasks.Facilitator], URL[1]),
    )
    await check(
        Seller,
        {"name": "a"},
        name=TEXT,
        description=TEXT,
        admin_token=([1, b"x" * 20], []),
        payments=([ADDRESS], []),
        sandbox=FLAG,
        policy=(["open"], []),
        daily_tasks=(["1", True], [0]),
        daily_budget=(["1", True], [0, NAN]),
    )
    await check(
        seller.service,
        {"name": "a"},
        name=([None], ["a b"]),
        price=AMOUNT,
        daily_slots=([1.5], [-1]),
        concurrency=([None], [0]),
        timeout=(["1", None, True], [0, NAN]),
        max_input_bytes=(["1mb"], [2**21]),
    )
    await check(
        tasks.guarded_client,
        {},
        max_bytes=(["1mb"], [-1]),
        timeout=(["1", None], [-1]),
        allow=([None, [1]], [["localhost"]]),
        resolver=(["dns"], []),
        verify=([False, "ca.pem"], []),
    )
    given = {"document": done, "seller": bob.aid}
    await check(tasks.verify_deliverable, given, document=([Path("a.json")], []), seller=AN_AID, input=INPUT)
    await check(
        tasks.verify_ledger, {"lines": []}, lines=([None, "{}", {}], []), deliverables=([done, [{}], "a"], [])
    )
