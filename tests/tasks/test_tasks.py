"""Selling and buying: the catalogue, quotes, the queue, privacy and signatures."""

import json
import re
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated

import anyio
import jsonschema
import pydantic
import pytest
from attrs import evolve

import a2al
from a2al import tasks
from a2al.tasks import Buyer, Job, NotVerified, Price, Seller, TaskFailed, Ticket, verify_deliverable
from a2al.tasks._db import quotas
from tests.support.agents import local_node, pair, until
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

pytestmark = pytest.mark.slow

limit = pytest.mark.limit
HELLO = {"text": "hello"}


async def test_one_call_quotes_waits_and_verifies(network):
    async with market(network, stall()) as m:
        [listing] = await m.alice.discover("text.shout")
        assert (listing.aid, listing.name, listing.brief) == (m.bob.aid, "Stall", "Says it louder.")
        done = await m.buyer.buy("text.shout", {"text": "héllo", "seconds": 45})
        assert (done.output, done.seller, done.sandbox) == ("HÉLLO", m.bob.aid, False)
        assert await events(m.shop) == ["accepted", "started", "checked", "done"]
        await anyio.sleep(60)
        assert await m.alice.inbox.list() == []


async def test_a_deliverable_verifies_offline_and_no_change_to_it_does(network):
    async with market(network, stall()) as m:
        document = (await m.buyer.buy("text.shout", HELLO)).document
    for saved in (document, json.dumps(document, indent=2), json.dumps(document).encode("utf-8-sig")):
        assert verify_deliverable(saved, str(m.bob.aid), input=HELLO).output == "HELLO"
    changes = [{**document, name: not value} for name, value in document.items()] + [{**document, "more": 1}]
    changes += [
        {**document, "signature": document["signature"] + "A"},
        "[]",
        "{",
        {**document, "output": 2**60},
    ]
    for changed in changes:
        with pytest.raises(NotVerified):
            verify_deliverable(changed, m.bob.aid)
    with pytest.raises(NotVerified, match="not from"):
        verify_deliverable(document, m.alice.aid)
    with pytest.raises(NotVerified, match="another input"):
        verify_deliverable(document, m.bob.aid, input={"text": "bye"})


@pytest.mark.parametrize("kind", ["native", "ethereum", "paralism"])
async def test_a_signature_counts_for_one_aid_content_and_purpose_while_its_key_did(network, kind):
    identity = a2al.MasterKey.generate(kind=kind).delegate(lifetime=100)
    signature = identity.sign(b"words", purpose="test")
    await anyio.sleep(1000)
    assert (
        a2al.verify_signature(identity.aid, b"words", signature + "\n", purpose="test") == identity.issued_at
    )
    other = a2al.Identity.generate()
    impostor = a2al.Identity(evolve(other._signer, aid=identity.aid))
    for aid, content, given, purpose in [
        (other.aid, b"words", signature, "test"),
        (identity.aid, b"word", signature, "test"),
        (identity.aid, b"words", signature, "other"),
        (identity.aid, b"words", "é", "test"),
        (identity.aid, b"words", identity.sign(b"words", purpose="test"), "test"),
        (identity.aid, b"words", impostor.sign(b"words", purpose="test"), "test"),
    ]:
        with pytest.raises(a2al.InvalidIdentity):
            a2al.verify_signature(aid, content, given, purpose=purpose)


class Place(pydantic.BaseModel):
    name: str
    visits: int = pydantic.Field(ge=0)


def typed():
    seller = Seller("Typed", admin_token=ADMIN_TOKEN, sandbox=True)

    @seller.service("trip.plan", price=Price(per={"places": "0.5", "days": "0.0000001"}), max_input_bytes=200)
    async def plan(
        places: list[Place], start: date, days: Annotated[int, pydantic.Field(le=9)] = 2, json: str = ""
    ) -> Place:
        places[0].visits += days * (-1 if start.year < 2000 else 1)
        return places[0]

    return seller


TRIP = {"places": [{"name": "Oslo", "visits": 1}], "start": "2030-01-02"}


@limit("A service's input; its output")
async def test_schemas_come_from_the_function_and_hold_both_ways(network, caplog):
    async with market(network, typed()) as m:
        assert (quote := await m.buyer.quote("trip.plan", TRIP)).price == Decimal(
            "0.500001"
        ) and quote.sandbox
        done = await m.buyer.buy("trip.plan", {**TRIP, "days": 3.0}, max_price=1)
        assert (done.output, done.document["sandbox"]) == ({"name": "Oslo", "visits": 4}, True)
        for wrong in (
            {"days": "3"},
            {"days": 10},
            {"start": "soon"},
            {"other": 1},
            {"input__days": 1},
            {"places": [{"name": "", "visits": 1, "vists": 2}]},
            {"places": [{}]},
        ):
            assert await refusal(m.buyer.quote("trip.plan", TRIP | wrong)) == "invalid_input"
        for size in (200, 100_000):
            assert await refusal(m.buyer.quote("trip.plan", TRIP | {"json": "x" * size})) == "input_too_large"
        assert await refusal(m.buyer.quote("trip", TRIP)) == "unknown_service"
        assert (
            await refusal(m.buyer.buy("trip.plan", {**TRIP, "start": "1999-01-01"}, max_price=1))
            == "invalid_output"
        )
        assert "less than the minimum" in caplog.text
        assert (await events(m.shop)).count("settled") == 1


@limit("A service's input; its output")
@pytest.mark.parametrize("result", [None, 7, "\ud800", "x" * 2**20, object()], ids=lambda one: ascii(one)[:8])
async def test_a_result_that_is_not_what_was_promised_fails(network, result):
    seller = Seller("Odd", admin_token=ADMIN_TOKEN)

    @seller.service("odd")
    async def odd() -> str:
        return result

    async with market(network, seller) as m:
        assert await refusal(m.buyer.buy("odd", {})) == "invalid_output"


async def test_dataclasses_and_dates_go_both_ways(network):
    @dataclass
    class Stay:
        start: date
        nights: int = 1

    seller = Seller("Inn", admin_token=ADMIN_TOKEN)

    @seller.service("stay.extend")
    async def extend(stays: list[Stay]) -> Stay:
        return Stay(stays[0].start, stays[0].nights + 1)

    async with market(network, seller) as m:
        done = await m.buyer.buy("stay.extend", input := {"stays": [Stay(date(2030, 1, 2))]})
        assert verify_deliverable(done, m.bob.aid, input=input).output == {"start": "2030-01-02", "nights": 2}
        with pytest.raises(TypeError, match="parameter's name"):
            await m.buyer.buy("stay.extend", "hi")


@limit("JSON for a seller or a coalition")
async def test_a_body_with_no_one_meaning_is_refused(network):
    inputs = ['{"text":"a","text":"b"}', '{"text":"\\ud800"}', '{"units":NaN}', '{"units":1e999}', "[]"]
    inputs += ['{"units":9007199254740993}', *(f'{{"a":{"[" * n}{"]" * n}}}' for n in (31, 50_000))]
    async with market(network, stall()) as m:
        for body in [b"", b"\xff", *(f'{{"service":"text.shout","input":{one}}}' for one in inputs)]:
            assert verdict(await m.http.post("/quote", content=body)) == (400, "bad_request"), body[:80]
        deepest = f'{{"service":"text.shout","input":{{"a":{"[" * 30}{"]" * 30}}}}}'
        assert verdict(await m.http.post("/quote", content=deepest)) == (422, "invalid_input")
        assert verdict(await m.http.get("/quote")) == (405, "method_not_allowed")


async def test_a_seller_describes_itself(network):
    from a2a.types import AgentCard
    from fastapi.openapi.models import OpenAPI
    from google.protobuf.json_format import ParseDict

    async with market(network, typed()) as m, stranger(m.shop) as outside:
        links = (await m.http.get("/.well-known/agent.json")).json()["links"]
        assert links["quote"] == f"a2al://{m.bob.aid}/quote"
        assert (await outside.get("/.well-known/agent.json")).json()["links"][
            "mcp"
        ] == "http://shop.example/mcp"
        [entry] = (await m.http.get(links["catalog"])).json()["services"]
        assert (entry["price"]["formula"], entry["daily_slots"]) == (
            "0 + 0.5 * places + 0.0000001 * days",
            20,
        )
        assert entry["input_schema"]["required"] == ["places", "start"] and entry["max_input_bytes"] == 200
        assert ParseDict((await m.http.get(links["card"])).json(), AgentCard()).skills[0].id == "trip.plan"
        assert "trip.plan" in (await m.http.get(links["llms"])).text
        assert "Disallow: /v1/tasks/" in (await m.http.get("/robots.txt")).text
        OpenAPI.model_validate(api := (await m.http.get(links["openapi"])).json())

        def fits(name, value):
            return jsonschema.Draft202012Validator({**api, "$ref": f"#/components/schemas/{name}"}).is_valid(
                value
            )

        assert fits("QuoteRequest", request := {"service": "trip.plan", "input": TRIP})
        assert not fits("QuoteRequest", {**request, "input": {**TRIP, "places": [{"name": 1}]}})
        assert fits("QuoteAnswer", (await m.http.post("/quote", json=request)).json())
        ticket = await m.buyer.order(await m.buyer.quote("trip.plan", TRIP), max_price=1)
        assert fits("Deliverable", (await m.buyer.collect(ticket)).document)
        assert fits(
            "StatusAnswer", (await m.http.get(f"/v1/tasks/{ticket.task_id}", headers=bearer(ticket))).json()
        )
        assert (await m.http.get(links["slots"])).json()["services"]["trip.plan"]["left"] == 19


@limit("Quotes")
async def test_a_quote_is_for_one_input_one_caller_and_fifteen_minutes(network, monkeypatch):
    async with market(network, seller := stall()) as m, stranger(m.shop) as outside:
        quote, late = [await m.buyer.quote("text.shout", HELLO) for _ in range(2)]
        assert re.fullmatch("[0-9a-f]{32}", quote.id)
        assert await refusal(m.buyer.order(evolve(quote, input={"text": "bye"}))) == "input_changed"
        assert await refusal(Buyer(m.bob.aid, agent=m.bob).order(quote)) == "wrong_caller"
        assert verdict(await outside.post("/execute", json={"quote_id": quote.id, "input": HELLO}))[0] == 403
        await anyio.sleep(895)
        ticket = await m.buyer.order(quote)
        await anyio.sleep(10)
        assert await refusal(m.buyer.order(late)) == "quote_expired"
        assert await m.buyer.order(quote) == ticket and seller.runs == ["hello"]
        assert await refusal(Buyer(m.bob.aid, agent=m.bob).order(quote)) == "wrong_caller"

        assert (quotas.QUOTES_FOR_ONE_MAX, quotas.QUOTES_IN_ALL_MAX) == (256, 100_000)
        monkeypatch.setattr(quotas, "QUOTES_FOR_ONE_MAX", 2)
        monkeypatch.setattr(quotas, "QUOTES_IN_ALL_MAX", 3)
        for buyer, count in ((m.buyer, 2), (Buyer(m.bob.aid, agent=m.bob), 1)):
            for _ in range(count):
                await buyer.quote("text.shout", HELLO)
            assert await refusal(buyer.quote("text.shout", HELLO)) == "too_many_quotes"
        await anyio.sleep(900)
        await m.buyer.quote("text.shout", HELLO)


@limit("Quotes")
async def test_a_caller_that_keeps_being_refused_stops_reaching_the_policy(network):
    def policy(order):
        seen.append(order.buyer)
        return "Not you." if order.buyer == m.alice.aid else None

    async def ask():
        request = {"service": "text.shout", "input": HELLO}
        statuses.append((await m.alice.fetch(m.bob.aid, "/quote", json=request)).status_code)

    seen, statuses = [], []
    async with market(network, stall(policy=policy)) as m:
        began = anyio.current_time()
        for _ in range(15):
            async with anyio.create_task_group() as group:
                for _ in range(20):
                    group.start_soon(ask)
        assert 200 <= len(seen) <= 200 + 20 * (anyio.current_time() - began) < 300
        assert sorted(statuses) == [403] * len(seen) + [429] * (300 - len(seen))
        await Buyer(m.bob.aid, agent=m.bob).quote("text.shout", HELLO)
        await anyio.sleep(1)
        assert await refusal(m.buyer.quote("text.shout", HELLO)) == "policy"


async def test_a_policy_is_shown_the_order_and_may_refuse_it(network):
    async def policy(order):
        seen.append(order)
        return "No greetings." if order.input["text"] == "hello" else None

    seen = []
    async with market(network, stall(policy=policy, sandbox=True)) as m:
        with pytest.raises(tasks.Refused, match="No greetings"):
            await m.buyer.quote("text.paid", HELLO)
        await m.buyer.quote("text.shout", {"text": "bye"})
    assert seen[0] == tasks.Order(
        "text.paid", HELLO | {"seconds": 0, "units": 0}, Decimal("0.015"), m.alice.aid, None
    )


@limit("Waiting for a task")
async def test_a_task_opens_only_to_its_own_token_in_the_header(network):
    async with market(network, stall()) as m:
        mine, other = [await m.buyer.order(await m.buyer.quote("text.shout", HELLO)) for _ in range(2)]
        assert len(mine.task_id) == 32 and len(mine.read_token) == 64 and mine.read_token not in repr(mine)
        for part in ("", "/deliverable", "/verify", "/ledger"):
            path = f"/v1/tasks/{mine.task_id}{part}"
            for headers in (
                {},
                bearer(other),
                {"authorization": mine.read_token},
                {"authorization": b"Bearer \xe9"},
            ):
                answer = await m.http.get(path, headers=headers, params={"read_token": mine.read_token})
                assert verdict(answer) == (401, "unauthorized")
            assert (
                await m.http.get(f"/v1/tasks/{'0' * 32}{part}", headers=bearer(mine))
            ).json() == answer.json()
            assert (answer := await m.http.get(path, headers=bearer(mine))).is_success
        assert {line["task_id"] for line in answer.json()} == {mine.task_id}
        assert (await m.http.get(f"/v1/tasks/{mine.task_id}/verify", headers=bearer(mine))).json()["valid"]
    async with market(network, stall(service={"timeout": 999})) as m:
        slow = await m.buyer.order(await m.buyer.quote("text.shout", {"text": "", "seconds": 500}))
        start, path = anyio.current_time(), f"/v1/tasks/{slow.task_id}/deliverable"
        assert verdict(await m.http.get(f"{path}?wait=999", headers=bearer(slow), timeout=99)) == (
            409,
            "not_ready",
        )
        assert round(anyio.current_time() - start) == 60
        assert verdict(await m.http.get(f"{path}?wait=nan", headers=bearer(slow))) == (400, "bad_request")


async def test_the_queue_is_bounded_in_width_and_in_time(network):
    async with market(network, seller := stall(service={"concurrency": 2, "timeout": 30})) as m:
        start = anyio.current_time()
        inputs = [{"text": str(number), "seconds": 20} for number in range(5)]
        tickets = [await m.buyer.order(await m.buyer.quote("text.shout", one)) for one in inputs]
        assert [(await m.buyer.collect(ticket)).output for ticket in tickets] == seller.runs == list("01234")
        assert round(anyio.current_time() - start) == 60
        assert await refusal(m.buyer.buy("text.shout", {"text": "", "seconds": 31})) == "timeout"
        with pytest.raises(TaskFailed, match="would not be shouted") as caught:
            await m.buyer.buy("text.shout", {"text": "fail"})
        assert caught.value.code == "too_quiet"
        with pytest.raises(TaskFailed, match="Its log has the cause"):
            await m.buyer.buy("text.shout", {"text": "", "units": -1})


@pytest.mark.anyio
async def test_a_thread_that_overruns_fails_on_time_and_keeps_its_place():
    seller, release, runs = Seller("Plain", admin_token=ADMIN_TOKEN), threading.Event(), []

    @seller.service("plain", concurrency=1, timeout=0.5)
    def plain(job: Job, hang: bool) -> bool:
        anyio.from_thread.run(job.report, 1)
        runs.append(hang)
        return hang and release.wait()

    async with market(None, seller) as m:
        try:
            assert await refusal(m.buyer.buy("plain", {"hang": True})) == "timeout"
            ticket = await m.buyer.order(await m.buyer.quote("plain", {"hang": False}))
            assert (await m.shop.stats())["tasks"]["queued"] == 1
        finally:
            release.set()
        assert (await m.buyer.collect(ticket)).output is False and runs == [True, False]


async def test_a_buyer_who_has_gone_gets_a_note_even_across_the_sellers_restart(network, tmp_path):
    async with pair(network, None) as agents:
        async with trading(seller := stall(), *agents, tmp_path) as m:
            quote = await m.buyer.quote("text.shout", {"text": "later", "seconds": 50})
            ticket = await m.buyer.order(quote)
        for _ in range(4):  # clean stops, which do not count as crashes
            async with trading(seller, *agents, tmp_path):
                await anyio.sleep(1)
        async with trading(seller, *agents, tmp_path):
            await anyio.sleep(51)
        async with trading(seller, *agents, tmp_path):
            note = await m.alice.inbox.receive(timeout=20)
            assert Ticket.from_note(note) == ticket == Ticket(**json.loads(json.dumps(ticket.document)))
            assert (await m.buyer.collect(ticket)).output == "LATER"
            for text in ("hello", "[]", note.text.replace("a2al.tasks", "other")):
                await m.bob.notes.send(m.alice.aid, text)
                assert Ticket.from_note(await m.alice.inbox.receive()) is None


async def test_a_buyer_waits_out_a_restart_and_a_withdrawn_service_fails_its_tasks(network, tmp_path):
    async def collect():
        assert await refusal(m.buyer.collect(ticket)) == "withdrawn"

    async with pair(network, None) as agents, anyio.create_task_group() as group:
        async with trading(stall(sandbox=True), *agents, tmp_path) as m:
            ticket = await m.buyer.order(
                await m.buyer.quote("text.paid", {"text": "", "seconds": 50}), max_price=1
            )
            group.start_soon(collect)
        await anyio.sleep(200)
        async with trading(typed(), *agents, tmp_path):
            assert await m.alice.discover("text.paid") == []
            await anyio.sleep(100)


@limit("A task")
async def test_a_task_that_keeps_crashing_its_seller_is_given_up(network, tmp_path, monkeypatch):
    monkeypatch.setattr("a2al.tasks._db.queue.requeue_running", lambda db: None)  # as after a crash
    async with pair(network, None) as agents:
        async with trading(seller := stall(), *agents, tmp_path) as m:
            ticket = await m.buyer.order(await m.buyer.quote("text.shout", {"text": "", "seconds": 50}))
            await until(lambda: seller.runs)
        for _ in range(2):
            async with trading(seller, *agents, tmp_path):
                await anyio.sleep(1)
        async with trading(seller, *agents, tmp_path):
            assert await refusal(m.buyer.collect(ticket)) == "crashed" and len(seller.runs) == 3


@limit("An answer to a buyer or a member")
async def test_a_buyer_believes_only_what_its_seller_signed_for_its_task(network):
    async def meddling(scope, receive, send):
        if not scope["path"].endswith("/deliverable"):
            await shop(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": json.dumps(answer).encode()})

    async with market(network, stall()) as m:
        shop, earlier = m.shop, (await m.buyer.buy("text.shout", HELLO)).document
        await m.bob.stop_serving()
        await m.bob.serve(meddling, lifespan=False)
        cases = [
            (earlier, NotVerified),
            (earlier | {"output": ""}, NotVerified),
            ("x" * 2**23, a2al.TooLarge),
        ]
        for answer, error in cases:  # noqa: B007, because the app reads it
            with pytest.raises(error):
                await m.buyer.buy("text.shout", HELLO)


@pytest.mark.anyio
async def test_a_seller_that_is_set_up_wrongly_does_not_start(tmp_path, monkeypatch):
    async def fails(seller, agent, folder, error, words):
        with pytest.raises(error, match=words):
            async with seller.open(agent, folder):
                pass

    async def echo(text: str) -> str:
        return text

    monkeypatch.delenv("A2AL_ADMIN_TOKEN", raising=False)
    (plain := Seller("Plain")).service("echo.one")(echo)
    for name, options, handler, words in [
        ("echo_one", {}, echo, "already"),
        ("a b", {}, echo, "letters"),
        ("two", {}, lambda text: text, "annotations"),
        ("two", {"price": "1"}, echo, "needs `payments="),
        ("two", {"price": 0.1}, echo, "not float"),
        ("two", {"price": "$1"}, echo, "not an amount"),
        ("two", {"price": "NaN"}, echo, "not an amount"),
        ("two", {"price": Price(per={"txet": 0})}, echo, "per 'txet'"),
        ("two", {"timeout": 8 * 86400}, echo, "at most"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            plain.service(name, **options)(handler)
    async with local_node(tmp_path) as node:
        bob = await node.agent("bob")
        await fails(plain, bob, tmp_path, ValueError, "needs a secret")
        monkeypatch.setenv("A2AL_ADMIN_TOKEN", ADMIN_TOKEN)
        async with plain.open(bob, tmp_path):
            await fails(plain, bob, tmp_path, a2al.DataDirInUse, "Another seller")
        await fails(plain, await node.agent("eve"), tmp_path, ValueError, "has the database of")
        await fails(stall(sandbox=True), bob, tmp_path, ValueError, "has real sales")
        payments = tasks.Payments(
            token=tasks.USDC_ON_BASE, pay_to="0x" + "1" * 40, facilitator="http://127.0.0.1:9"
        )
        await fails(stall(payments=payments), bob, None, ValueError, "needs a `data_dir`")
        (tmp_path / "tasks.db").write_bytes(b"not a database" * 100)
        await fails(plain, bob, tmp_path, a2al.StorageFailed, "tasks.db in .* is damaged")
