"""Payment: against the x402 SDK and a local chain, and against a facilitator that fails as told."""

import base64
import json
import secrets
import threading
from collections import Counter
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import partial
from random import Random

import anyio
import httpx
import httpx2
import pytest
from attrs import evolve

import a2al.httpx
from a2al._app_support.http_service import retry_while_unavailable
from a2al.core.identity.wallets import CURVE_ORDER
from a2al.tasks import USDC_ON_BASE, Buyer, Payments, TooExpensive, Wallet, verify_deliverable, verify_ledger
from a2al.tasks._x402 import header
from tests.support import chain as chains
from tests.support.agents import local_node, until
from tests.support.netns import is_sealed
from tests.support.process import Process
from tests.support.reference import free_port
from tests.support.tasks_fixtures import ADMIN, bearer, events, market, refusal, stall, stranger, verdict

HELLO = {"text": "hello"}
PRICE = 15_000


@pytest.fixture(scope="module")
def chain():
    with chains.running() as chain:
        yield chain


def new_wallet(token=USDC_ON_BASE):
    return Wallet(secrets.token_bytes(32), token)


@asynccontextmanager
async def on_chain(chain, folder):
    payments = Payments(token=chain.token, pay_to=new_wallet().address, facilitator=chain.facilitator)
    async with market(None, seller := stall(payments=payments), folder) as m:
        m.key, m.payee, m.runs = secrets.token_hex(32), payments.pay_to, seller.runs
        m.wallet = Wallet(m.key, chain.token)
        chain.fund(m.wallet.address, 100_000)
        yield m


def sdk_client(key):
    assert is_sealed(), "the x402 SDK must run in a namespace that has only loopback"
    from eth_account import Account
    from x402 import x402Client
    from x402.mechanisms.evm.exact.register import register_exact_evm_client
    from x402.mechanisms.evm.signers import EthAccountSigner

    client = register_exact_evm_client(x402Client(), EthAccountSigner(Account.from_key(key)))
    return client.set_spend_controls({"allowed_assets": True})


async def quoted(http, input=HELLO, **more):
    quote = (await http.post("/quote", json={"service": "text.paid", "input": input, **more})).json()
    return {"quote_id": quote["quote_id"], "input": input}


def decoded(text):
    return json.loads(base64.b64decode(text))


@pytest.mark.chain
@pytest.mark.anyio
@pytest.mark.slow
async def test_the_sdks_client_buys_in_both_versions_and_the_balance_moves(chain, tmp_path):
    from x402.http.clients.httpx import x402AsyncTransport
    from x402.schemas.v1 import PaymentRequiredV1

    async with on_chain(chain, tmp_path) as m, stranger(m.shop) as outside:
        transport = x402AsyncTransport(sdk_client(m.key), a2al.httpx.AgentTransport(m.alice))
        async with httpx.AsyncClient(transport=transport, base_url=f"a2al://{m.bob.aid}", timeout=60) as http:
            second = await http.post("/execute", json=(order := await quoted(http)))
            assert (await http.post("/execute", json=order)).json()["task_id"] == second.json()["task_id"]
        demand = await outside.post("/execute", json=(order := await quoted(outside)))
        assert verdict(demand) == (402, "payment_required")
        payment = await sdk_client(m.key).create_payment_payload(
            PaymentRequiredV1.model_validate(demand.json())
        )
        first = await outside.post(
            "/execute", json=order, headers={"x-payment": header(payment.model_dump(by_alias=True))}
        )
        for answer, network in ((second, "eip155:84532"), (first, "base-sepolia")):
            assert answer.status_code == 202
            path, token = (
                f"/v1/tasks/{answer.json()['task_id']}/deliverable?wait=60",
                answer.json()["read_token"],
            )
            result = await outside.get(path, headers={"authorization": f"Bearer {token}"})
            assert verify_deliverable(result.content, m.bob.aid, input=HELLO).output == "HELLO"
            paid = decoded(result.headers["payment-response"])
            assert (paid["payer"], paid["network"], len(paid["transaction"])) == (
                m.wallet.address,
                network,
                66,
            )
        assert (chain.balance(m.payee), chain.balance(m.wallet.address)) == (2 * PRICE, 100_000 - 2 * PRICE)


@pytest.mark.chain
@pytest.mark.anyio
async def test_a_payment_that_is_not_exactly_right_is_refused(chain, tmp_path):
    from x402.schemas import PaymentRequired

    async def signed(changes=(), *, claiming=(), key=None):
        asked = demand["accepts"][0] | dict(changes)
        required = PaymentRequired.model_validate({**demand, "accepts": [asked]})
        payment = (await sdk_client(key or m.key).create_payment_payload(required)).model_dump(by_alias=True)
        payment["accepted"] |= dict(claiming)
        return payment

    async def pay(order, payment):
        answer = await m.http.post(
            "/execute", json=order, headers={"payment-signature": header(payment)}, timeout=60
        )
        return *verdict(answer), answer.json()["message"]

    async with on_chain(chain, tmp_path) as m:
        order, another = await quoted(m.http), await quoted(m.http)
        demand = decoded((await m.http.post("/execute", json=order)).headers["payment-required"])
        good, high = await signed(), await signed()
        raw = bytes.fromhex(high["payload"]["signature"][2:])
        high["payload"]["signature"] = (
            f"0x{raw[:32].hex()}{CURVE_ORDER - int.from_bytes(raw[32:64]):064x}{55 - raw[64]:x}"
        )
        for payment, words in [
            (await signed({"amount": str(PRICE - 1)}), "exactly"),
            (await signed({"amount": str(PRICE + 1)}), "exactly"),
            (await signed({"payTo": m.wallet.address}), "payee"),
            (await signed({"network": "eip155:1"}), "not for the network"),
            (await signed({"network": "eip155:1"}, claiming={"network": "eip155:84532"}), "signature"),
            (await signed({"asset": m.payee}), "signature"),
            (await signed({"maxTimeoutSeconds": 100}), "outlast"),
            (await signed(key=secrets.token_hex(32)), "facilitator refused"),  # which has no funds
            (high, "signature"),
            ({"x402Version": 2}, "exact scheme"),
        ]:
            status, code, message = await pay(order, payment)
            assert (status, code) == (402, "payment_invalid") and words in message
        assert (await pay({**order, "input": {"text": "other"}}, good))[:2] == (409, "input_changed")
        assert m.runs == []
        assert (await pay(order, good))[0] == 202
        good["payload"]["authorization"]["nonce"] = (
            "0x" + good["payload"]["authorization"]["nonce"][2:].upper()
        )
        assert (await pay(another, good))[:2] == (402, "payment_reused")
        await until(lambda: chain.balance(m.payee) == PRICE)


@pytest.mark.chain
@pytest.mark.anyio
async def test_our_buyer_pays_under_its_cap_and_only_for_work_that_is_delivered(chain, tmp_path):
    async with on_chain(chain, tmp_path) as m:
        buyer = Buyer(m.bob.aid, agent=m.alice, wallet=m.wallet)
        for unable, cap in (
            (buyer, 0),
            (buyer, "0.0149"),
            (m.buyer, 1),
            (Buyer(m.bob.aid, agent=m.alice, wallet=new_wallet()), 1),
        ):
            with pytest.raises(TooExpensive) as caught:
                await unable.buy("text.paid", HELLO, max_price=cap)
            assert caught.value.price == Decimal("0.015")
        assert await refusal(buyer.buy("text.paid", {"text": "fail"}, max_price=1)) == "too_quiet"
        done = await buyer.buy("text.paid", HELLO, max_price="0.015")
        assert await events(m.shop, done.task_id) == [
            "accepted",
            "authorized",
            "started",
            "checked",
            "settled",
            "done",
        ]
        chain.meddle = lambda step, request: step == "before settle" and chain.fund(m.wallet.address, 0)
        try:
            assert await refusal(buyer.buy("text.paid", HELLO, max_price=1)) == "payment_failed"
        finally:
            chain.meddle = lambda step, request: None
        assert chain.balance(m.payee) == PRICE


@asynccontextmanager
async def vendor(chain, folder):
    async with local_node(folder) as node:
        aid = (await node.agent("vendor")).aid
    payee, port = new_wallet().address, free_port()
    async with anyio.create_task_group() as group:
        process = Process(group, "seller", folder, port, chain.token.address, payee, chain.facilitator)
        await process.start()
        try:
            yield process, aid, f"http://127.0.0.1:{port}", payee
        finally:
            chain.meddle = lambda step, request: None
            await process.kill()


async def export(url):
    async with httpx2.AsyncClient() as http:
        return (await http.get(f"{url}/v1/ledger/export?format=json", headers=ADMIN)).json()


@pytest.mark.chain
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_kill_with_a_task_at_each_stage_loses_none_and_charges_each_once(chain, tmp_path):
    def meddle(step, request):
        if (
            stages[request["paymentPayload"]["payload"]["authorization"]["from"]] == step
            and not killed.is_set()
        ):
            reached.add(step)
            killed.wait()
            raise ConnectionError

    async def buy(number, stage):
        stages[(wallet := new_wallet(chain.token)).address] = stage
        chain.fund(wallet.address, 100_000)
        buyer = Buyer(aid, url=url, wallet=wallet)
        quote = await buyer.quote("echo", {"number": number, "hang": stage == "running"})
        if stage != "quoted":
            ticket = await buyer.order(quote, max_price=1)
        if stage == "done":
            await buyer.collect(ticket)
        if stage in ("quoted", "done", "queued"):
            reached.add(stage)
        await until(killed.is_set, 120)
        done.append(await buyer.collect(await buyer.order(quote, max_price=1)))
        assert (done[-1].output, chain.balance(wallet.address)) == (number, 90_000)

    def is_at(number, stage):
        return number in process.numbers(stage) or stage in reached

    order = ["quoted", "after verify", "done", "before settle", "after settle", "running", "queued"]
    stages, reached, killed, done, chain.meddle = {}, set(), threading.Event(), [], meddle
    async with vendor(chain, tmp_path) as (process, aid, url, payee):
        async with anyio.create_task_group() as group:
            try:
                for number, stage in enumerate(order):
                    group.start_soon(buy, number, stage)
                    await until(partial(is_at, number, stage))
                await process.kill()
            finally:
                killed.set()
            await process.start()
        verify_ledger(lines := await export(url), deliverables=done)
    assert chain.balance(payee) == 70_000
    assert Counter(process.numbers("running")) == dict.fromkeys(range(7), 1) | {5: 2}
    counts = Counter(line["event"] for line in lines)
    assert (counts["accepted"], counts["settled"], counts["unconfirmed"], counts["done"]) == (7, 6, 1, 7)


@pytest.mark.chain
@pytest.mark.scaled
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_kills_at_any_moment_charge_once_for_each_result(chain, tmp_path, scale):
    async def keep_buying():
        while lives:
            quote = await retry_while_unavailable(lambda: buyer.quote("echo", {"number": len(done)}))
            done.append(await buyer.collect(await buyer.order(quote, max_price=1)))

    chain.fund((wallet := new_wallet(chain.token)).address, 10**9)
    done, lives, random = [], scale(1, 30), Random(0)
    async with vendor(chain, tmp_path) as (process, aid, url, payee):
        buyer = Buyer(aid, url=url, wallet=wallet)
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(keep_buying)
            while lives:
                enough = len(process.log) + random.randrange(2, 6)
                await until(lambda: len(process.log) >= enough, 60)  # noqa: B023
                await anyio.sleep(random.random() / 5)  # which only picks the moment
                await process.kill()
                lives -= 1
                await process.start()
        counts = Counter(line["event"] for line in await export(url))
    assert chain.balance(payee) == 10_000 * len(done) and counts["accepted"] == len(done)
    print(f"{len(done)} results, {counts['unconfirmed']} of them unconfirmed.")


class Scripted:
    """Gives its answers to `settle` in turn, and then the last for ever."""

    def __init__(self, *answers):
        self.answers, self.requests, self.down_for = list(answers), [], 0

    async def verify(self, request):
        self.requests.append(request)
        if len(self.requests) <= self.down_for:
            raise OSError("down")
        return {"isValid": True}

    async def settle(self, request):
        answer = self.answers.pop(0) if self.answers[1:] else self.answers[0]
        return await anyio.sleep_forever() if answer is None else answer


PAID, NO = {"success": True, "transaction": "0x1"}, {"success": False, "errorReason": "no"}
PENDING = {"success": False, "errorReason": "settlement_pending"}


def scripted(facilitator, **options):
    return stall(
        payments=Payments(token=USDC_ON_BASE, pay_to="0x" + "1" * 40, facilitator=facilitator), **options
    )


@pytest.mark.parametrize(
    ("answers", "charge"),
    [([None, PENDING, {}, PAID], "settled"), ([NO], "uncharged"), ([PENDING, NO], "unconfirmed")],
)
async def test_a_result_is_held_until_settlement_ends(network, tmp_path, answers, charge):
    (facilitator := Scripted(*answers)).down_for = 2
    async with market(network, scripted(facilitator), tmp_path) as m:
        buyer = Buyer(m.bob.aid, agent=m.alice, wallet=new_wallet())
        ticket = await buyer.order(quote := await buyer.quote("text.paid", HELLO), max_price=1)
        assert (
            len({request["paymentPayload"]["payload"]["signature"] for request in facilitator.requests}) == 1
        )
        assert quote.id not in json.dumps(facilitator.requests)
        path = f"/v1/tasks/{ticket.task_id}"
        if charge != "uncharged":
            assert verdict(await m.http.get(f"{path}/deliverable", headers=bearer(ticket))) == (
                409,
                "not_ready",
            )
        await anyio.sleep(200)
        assert (await m.http.get(path, headers=bearer(ticket))).json()["charge"] == charge
        assert (await m.http.get(f"{path}/deliverable", headers=bearer(ticket))).is_success == (
            charge != "uncharged"
        )


@pytest.mark.limit("Payments")
async def test_a_stranger_is_its_wallet(network, tmp_path):
    async def pay(order, wallet):
        text = wallet._pay(asked, order["quote_id"], a2al.testing._virtual_time.EPOCH + anyio.current_time())
        return await http.post("/execute", json=order, headers={"payment-signature": text})

    one, other = new_wallet(), new_wallet()
    async with (
        market(network, scripted(Scripted(PAID), daily_tasks=2), tmp_path) as m,
        stranger(m.shop) as http,
    ):
        asked = (await m.buyer.quote("text.paid", HELLO))._asked
        order, bound, late = (
            await quoted(http),
            await quoted(http, payer=one.address.lower()),
            await quoted(http),
        )
        answers = []
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(collect, answers, pay(order, one))
        assert len({answer.json()["read_token"] for answer in answers}) == 1
        assert verdict(await http.post("/execute", json=order)) == (402, "payment_required")
        for taken in (order, bound):
            assert verdict(await pay(taken, other)) == (403, "wrong_caller")
        await Buyer(m.bob.aid, agent=m.alice, wallet=one).buy("text.paid", HELLO, max_price=1)
        assert verdict(await pay(bound, one)) == (429, "quota_spent")
        await anyio.sleep(900)
        assert verdict(await pay(late, other)) == (410, "quote_expired")
        junk = decoded(one._pay(asked, "", 0))
        junk["payload"]["signature"] = "0x" + "f" * 130
        codes = [
            verdict(await http.post("/execute", json=order, headers={"x-payment": text}))[1]
            for text in [header(junk | {"pad": "x" * 8192}), "!", *[header(junk)] * 201]
        ]
        assert codes == ["payment_invalid"] * 202 + ["rate_limited"]


async def collect(answers, call):
    answers.append(await call)


async def test_work_is_not_begun_on_a_payment_that_has_expired(network, tmp_path):
    async with market(network, seller := scripted(Scripted(PAID), service={"concurrency": 1}), tmp_path) as m:
        buyer = Buyer(m.bob.aid, agent=m.alice, wallet=new_wallet())
        await buyer.order(await buyer.quote("text.paid", {"text": "first", "seconds": 50}), max_price=1)
        quote = await buyer.quote("text.paid", HELLO)
        ticket = await buyer.order(
            evolve(quote, asked=quote._asked.model_copy(update={"maxTimeoutSeconds": 130})), max_price=1
        )
        await m.shop.kill()
        await anyio.sleep(100)
        await m.shop.resume()
        assert await refusal(buyer.collect(ticket)) == "payment_expired" and "hello" not in seller.runs


async def test_a_sandbox_never_asks_for_a_real_token_or_calls_the_facilitator(network):
    async with market(network, scripted(facilitator := Scripted(PAID), sandbox=True)) as m:
        assert not (await m.buyer.quote("text.paid", HELLO))._asked.is_in(USDC_ON_BASE)
        for service in ("text.paid", "text.shout"):
            assert (await m.buyer.buy(service, HELLO, max_price=1)).document["sandbox"] is True
        assert facilitator.requests == []


def test_keys_and_addresses_are_taken_as_people_paste_them():
    key, address = "11" * 32, "0x19E7E376E7C213B7E7e7e46cc70A5dD086DAff2A"
    assert {Wallet(one, USDC_ON_BASE).address for one in (key, f' "0x{key}"\r\n', bytes.fromhex(key))} == {
        address
    }
    assert key not in repr(Wallet(key, USDC_ON_BASE))
    for wrong in (address, "00" * 32, key[1:]):
        with pytest.raises(ValueError, match="64 hexadecimal"):
            Wallet(wrong, USDC_ON_BASE)
    for pay_to, facilitator, words in [
        (address.replace("E7", "e7", 1), "https://a.example", "checksum"),
        ("0x" + "0" * 40, "https://a.example", "is lost"),
        (address, "a.example", "URL"),
    ]:
        with pytest.raises(ValueError, match=words):
            Payments(token=USDC_ON_BASE, pay_to=pay_to, facilitator=facilitator)
