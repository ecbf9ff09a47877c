"""What must not stop a seller, lose a result or give work away: odd handlers, facilitators and moments."""

import functools
import runpy
import shutil
import threading
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

import anyio
import httpx2
import pytest

import a2al
from a2al.tasks import (
    USDC_ON_BASE,
    Buyer,
    NotVerified,
    Payments,
    Price,
    Seller,
    ServiceUnavailable,
    TaskFailed,
    Ticket,
    verify_ledger,
)
from a2al.tasks._x402 import Payment, Requirement
from tests.support.agents import local_node, tcp_service, until
from tests.support.tasks_fixtures import (
    ADMIN_TOKEN,
    bearer,
    events,
    market,
    refusal,
    stall,
    stranger,
    trading,
    verdict,
)
from tests.tasks.test_payment import NO, Scripted, new_wallet, scripted

HELLO = {"text": "hello"}


class Abort(BaseException):
    pass


class Wordless(TaskFailed):
    def __init__(self):
        pass


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("how", "code"),
    [("deep", "invalid_output"), ("abort", "error"), ("wordless", "error"), ("cleanup", "timeout")],
)
async def test_an_odd_handler_costs_only_its_own_task(network, how, code):
    async def fail_in_cleanup():
        try:
            await anyio.sleep_forever()
        finally:
            raise Abort

    seller = Seller("Odd", admin_token=ADMIN_TOKEN)

    @seller.service("odd")
    async def odd(how: str) -> Any:
        if how in ("abort", "wordless"):
            raise Abort() if how == "abort" else Wordless()
        if how == "cleanup":
            async with anyio.create_task_group() as group:
                group.start_soon(fail_in_cleanup)
        return nested(32 if how == "deep" else 31)

    async with market(network, seller) as m:
        assert await refusal(m.buyer.buy("odd", {"how": how})) == code
        assert (await m.buyer.buy("odd", {"how": "well"})).output == nested(31)


@pytest.mark.anyio
async def test_an_async_handler_may_have_a_plain_decorator():
    async def echo(text: str) -> str:
        return text

    seller = Seller("Wrapped", admin_token=ADMIN_TOKEN)
    seller.service("echo")(functools.wraps(echo)(lambda **given: echo(**given)))
    async with market(None, seller) as m:
        assert (await m.buyer.buy("echo", HELLO)).output == "hello"


async def test_a_price_counts_what_the_handler_gets_and_has_a_ceiling(network):
    async def exact(size: Decimal) -> None: ...

    async def rough(size: float) -> None: ...

    seller = Seller("Scales", admin_token=ADMIN_TOKEN, sandbox=True)
    sell = seller.service("weigh", price=Price(per={"size": 1}))
    sell(rough)
    async with market(network, seller) as m:
        for size in (1e18, 1e65, 1e300):
            assert await refusal(m.buyer.quote("weigh", {"size": size})) == "invalid_input"
    with pytest.raises(ValueError, match="per 'size'"):
        seller.service("exact", price=Price(per={"size": 1}))(exact)


async def test_a_buyer_that_gives_up_while_waiting_gets_the_note(network):
    async with market(network, stall(sandbox=True)) as m:
        with pytest.raises(TimeoutError):
            await m.buyer.buy("text.paid", HELLO | {"seconds": 5}, max_price=1, timeout=4)
        ticket = Ticket.from_note(await m.alice.inbox.receive(timeout=60))
        assert (await m.buyer.collect(ticket)).output == "HELLO"


async def test_a_seller_closes_cleanly_at_any_moment_of_a_task(network):
    async with network.node() as node:
        bob = await node.agent("bob")
        for turns in range(10):
            async with stall(sandbox=True).open(bob, None) as shop, stranger(shop) as http:
                order = {"service": "text.shout", "input": HELLO}
                http.headers["x-api-key"] = await shop.issue_key("buyer")
                quote = (await http.post("/quote", json=order)).json()
                await http.post("/execute", json={"quote_id": quote["quote_id"], "input": HELLO})
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()


@pytest.mark.anyio
async def test_a_seller_closes_while_a_payment_is_being_checked(monkeypatch):
    def slow(payment, asked):
        began.set()
        closing.wait()
        return real(payment, asked)

    began, closing, real = threading.Event(), threading.Event(), Payment.check_signature
    monkeypatch.setattr(Payment, "check_signature", slow)
    async with (
        local_node() as node,
        anyio.create_task_group() as group,
        stall(sandbox=True).open(await node.agent("bob"), None) as shop,
    ):
        quote = (await stranger(shop).post("/quote", json={"service": "text.paid", "input": HELLO})).json()
        asked = Requirement.model_validate(quote["accepts"][0])
        headers = {"x-payment": new_wallet()._pay(asked, "", time.time())}
        order = {"quote_id": quote["quote_id"], "input": HELLO}
        group.start_soon(functools.partial(stranger(shop).post, "/execute", json=order, headers=headers))
        await until(began.is_set)
        closing.set()


async def test_a_seller_outlives_its_agent(network):
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        async with stall().open(bob, None) as shop:
            await bob.access.allow(a2al.ANYONE)
            await bob.serve(shop)
            buyer = Buyer(bob.aid, agent=alice)
            ticket = await buyer.order(await buyer.quote("text.shout", HELLO | {"seconds": 5}))
            await node.remove_agent("bob")
            await anyio.sleep(200)
            async with stranger(shop) as http:
                assert (await http.get(f"/v1/tasks/{ticket.task_id}", headers=bearer(ticket))).is_success


async def test_nobody_pays_for_a_result_that_an_expired_key_signed(network):
    async with network.node() as node:
        bob = await node.agent("bob", identity=a2al.MasterKey.generate().delegate(lifetime=100))
        async with trading(stall(sandbox=True, service={"timeout": 9999}), bob, bob) as m:
            quote = await m.buyer.quote("text.paid", HELLO | {"seconds": 1000})
            ticket = await m.buyer.order(quote, max_price=1)
            await anyio.sleep(1100)
            assert (await events(m.shop, ticket.task_id))[-2:] == ["started", "failed"]


async def test_only_a_plain_yes_or_no_from_the_facilitator_is_taken_as_one(network, tmp_path):
    async def refuse(request):
        return {"isValid": False, "invalidReason": ""}

    facilitator = Scripted({"success": "true"}, NO)
    async with market(network, seller := scripted(facilitator), tmp_path) as m:
        buyer = Buyer(m.bob.aid, agent=m.alice, wallet=new_wallet())
        await buyer.buy("text.paid", HELLO, max_price=1)
        assert "unconfirmed" in await events(m.shop)
        facilitator.verify = refuse
        assert await refusal(buyer.buy("text.paid", HELLO, max_price=1)) == "payment_invalid"
        assert seller.runs == ["hello"]


def test_a_ledger_with_a_line_that_is_no_object_is_not_verified():
    for line in (None, 1, []):
        with pytest.raises(NotVerified, match="Line 1"):
            verify_ledger([line])


@pytest.mark.anyio
@pytest.mark.sealed
async def test_a_facilitators_url_stays_out_of_its_errors():
    async def broken(stream):
        await stream.receive()
        await stream.send(b"HTTP/1.1 500 Broken\r\nContent-Length: 0\r\n\r\n")

    async with tcp_service(broken) as port:
        url = f"http://127.0.0.1:{port}/secret"
        payments = Payments(token=USDC_ON_BASE, pay_to="0x" + "1" * 40, facilitator=url)
        with pytest.raises(ServiceUnavailable, match="500") as caught:
            await payments.facilitator.verify({})
    assert "secret" not in repr(caught.value)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_body_of_unstated_length_is_refused_with_the_usual_code():
    async def pieces():
        for _ in range(40):
            yield b" " * 10_000

    async with market(None, stall()) as m, stranger(m.shop) as http:
        assert verdict(await http.post("/quote", content=pieces())) == (413, "input_too_large")


async def test_a_ticket_for_a_task_that_a_restored_backup_lacks_is_refused(network, tmp_path):
    async with network.node() as node:
        bob = await node.agent("bob")
        async with trading(stall(), bob, bob, tmp_path / "live"):
            pass
        shutil.copytree(tmp_path / "live", tmp_path / "backup")
        async with trading(stall(), bob, bob, tmp_path / "live") as m:
            ticket = await m.buyer.order(await m.buyer.quote("text.shout", HELLO))
        async with trading(stall(), bob, bob, tmp_path / "backup") as m:
            assert await refusal(m.buyer.collect(ticket, timeout=1)) == "unknown_task"


def test_the_example_finds_only_what_is_on_a_page_and_in_linear_time():
    find = runpy.run_path(str(Path(__file__).parents[2] / "examples/tasks_seller.py"))["find"]
    began = time.process_time()
    for quote, page, charset, match in [
        ("a & b", b'<p title="x > y">a &amp;\n<i>b</i></p>', "", "found"),
        ("y", b'<p title="x > y"><!-- > y --><SCRIPT>y</script >', "", "not_found"),
        ("a < b", b"a < b", "", "found"),
        ("102", b"10<sup>2</sup>", "", "not_found"),
        ("潮水", "今天潮水上涨".encode(), "", "found"),
        ("café", b"caf\xe9", "ISO-8859-1", "found"),
        ("café", b"<meta charset=latin1>caf\xe9", "", "unchecked"),
        ("a", b"a-", "punycode", "unchecked"),
        ("a", b"&#" + b"9" * 5000, "", "unchecked"),
        ("\x1c", b"a", "", "unchecked"),
        ("x", b"<![x[ ", "", "not_found"),
        ("x", b"<a " * 20_000, "", "not_found"),
        ("a " * 999 + "b", b"a " * 100_000, "", "not_found"),
    ]:
        headers = {"content-type": "text/html" + f"; charset={charset}" * bool(charset)}
        assert find(quote, httpx2.Response(200, headers=headers, content=page)) == match, page[:60]
    assert time.process_time() - began < 3
