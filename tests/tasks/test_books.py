"""A seller's quotas, budget, switch, keys and ledger."""

import csv
import io
import json
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import anyio
import pytest

import a2al
from a2al.tasks import Buyer, NotVerified, Refused, Ticket, verify_ledger
from a2al.tasks._db.schema import MIGRATIONS
from a2al.tasks._verify import line_hash
from tests.support import write_seller_fixture
from tests.support.agents import pair
from tests.support.tasks_fixtures import ADMIN, events, market, refusal, stall, stranger, trading, verdict

pytestmark = pytest.mark.slow

HELLO = {"text": "hello"}
KEPT = Path(__file__).parents[1] / "folders"


@pytest.mark.anyio
async def test_a_hundred_buyers_at_once_get_exactly_the_twenty_slots(tmp_path):
    async def order(http, key, quote):
        answer = await http.post(
            "/execute", json={"quote_id": quote["quote_id"], "input": HELLO}, headers=key
        )
        outcomes[verdict(answer)] += 1

    outcomes = Counter()
    async with market(None, stall(), tmp_path) as m, stranger(m.shop) as http:
        keys = [{"x-api-key": await m.shop.issue_key(f"buyer {number}")} for number in range(100)]
        request = {"service": "text.shout", "input": HELLO}
        quotes = [(await http.post("/quote", json=request, headers=key)).json() for key in keys]
        async with anyio.create_task_group() as group:
            for key, quote in zip(keys, quotes, strict=True):
                group.start_soon(order, http, key, quote)
        assert outcomes == {(202, None): 20, (429, "no_slots"): 80}
        assert (await events(m.shop)).count("accepted") == 20


@pytest.mark.limit("A day's tasks")
async def test_ten_a_day_for_an_identity_across_restarts_and_then_a_new_day(network, tmp_path):
    async with pair(network, None) as agents:
        for _ in range(2):
            async with trading(stall(), *agents, tmp_path) as m:
                spare = await m.buyer.quote("text.shout", HELLO)
                for _ in range(5):
                    await m.buyer.buy("text.shout", HELLO)
        async with trading(stall(), *agents, tmp_path) as m:
            assert await refusal(m.buyer.quote("text.shout", HELLO)) == "quota_spent"
            assert await refusal(m.buyer.order(spare)) == "quota_spent"
            await Buyer(m.bob.aid, agent=m.bob).buy("text.shout", HELLO)
    await anyio.sleep(86400)
    async with network.node() as node:
        bob = await node.agent("bob", identity=m.bob.identity)
        async with trading(stall(), await node.agent("alice", identity=m.alice.identity), bob, tmp_path) as m:
            await m.buyer.buy("text.shout", HELLO)
            stats = await m.shop.stats()
            assert (stats["origins"]["today"]["machine"], stats["origins"]["ever"]["machine"]) == (1, 12)


async def test_a_spent_budget_pauses_the_seller_until_its_owner_resumes_it(network, tmp_path, caplog):
    seller = stall(daily_budget=10, service={"concurrency": 1})
    async with network.node() as node:
        bob = await node.agent("bob")
        async with trading(seller, bob, bob, tmp_path) as m:
            quotes = [
                await m.buyer.quote("text.shout", {"text": text, "units": 6, "seconds": 5}) for text in "abc"
            ]
            tickets = [await m.buyer.order(quote) for quote in quotes]
            await m.buyer.collect(tickets[1])
            assert await refusal(m.buyer.quote("text.shout", HELLO)) == "paused" and "budget" in caplog.text
            await m.shop.resume()
            await m.buyer.collect(tickets[2])
            assert (await m.shop.stats())["budget"] == {"units": 10, "spent": 6}
            await m.buyer.buy("text.shout", {"text": "", "units": 4})
    await anyio.sleep(2 * 86400)
    async with network.node() as node:
        bob = await node.agent("bob", identity=bob.identity)
        async with trading(seller, bob, bob, tmp_path) as m:
            assert await refusal(m.buyer.quote("text.shout", HELLO)) == "paused"
            assert (await m.shop.stats())["paused"] == "budget"


async def test_kill_stops_work_and_loses_none(network, tmp_path):
    async with pair(network, None) as agents:
        async with trading(seller := stall(), *agents, tmp_path) as m:
            spare = await m.buyer.quote("text.shout", HELLO)
            ticket = await m.buyer.order(await m.buyer.quote("text.shout", {"text": "a", "seconds": 30}))
            assert (await m.http.post("/v1/admin/kill", headers=ADMIN)).is_success
            await anyio.sleep(100)
            assert await refusal(m.buyer.order(spare)) == "paused"
        async with trading(seller, *agents, tmp_path) as m:
            await anyio.sleep(100)
            assert (await m.shop.stats())["tasks"]["queued"] == 1 and seller.runs == ["a"]
            assert (await m.http.get("/v1/slots")).json()["paused"] is True
            assert (await m.http.post("/v1/admin/resume", headers=ADMIN)).is_success
            await anyio.sleep(5)
            await m.shop.kill()
            await m.shop.resume()
            assert (await m.buyer.collect(ticket)).output == "A" and seller.runs == ["a"] * 3


async def test_admin_routes_need_the_token_and_strangers_need_a_key(network):
    routes = ["GET /v1/admin/stats", "GET /v1/ledger/export", "POST /v1/admin/kill", "POST /v1/admin/resume"]
    request = {"service": "text.shout", "input": HELLO}
    async with market(network, stall(sandbox=True)) as m, stranger(m.shop) as http:
        for route in [*routes, "POST /v1/admin/keys", "DELETE /v1/admin/keys/x"]:
            for headers in ({}, {"x-admin-token": ADMIN["x-admin-token"][:-1]}, {"x-admin-token": b"\xe9"}):
                assert verdict(await http.request(*route.split(), headers=headers)) == (401, "unauthorized")
        assert verdict(await http.post("/quote", json=request)) == (401, "identity_required")
        issued = await http.post("/v1/admin/keys", json={"name": "acme", "on_account": True}, headers=ADMIN)
        assert (await http.post("/v1/admin/keys", json={"name": "acme"}, headers=ADMIN)).status_code == 400
        buyer = Buyer(m.bob.aid, agent=m.alice, api_key=f" {issued.json()['key']}\n")
        assert await refusal(buyer.buy("text.paid", {"text": "fail"}, max_price=1)) == "too_quiet"
        await buyer.buy("text.paid", HELLO, max_price=1)
        owed = [(line["identity"], line["amount"]) async for line in m.shop.ledger() if line["amount"]]
        assert owed == [("key:acme", "0.015")]
        stats = (await http.get("/v1/admin/stats", headers=ADMIN)).json()
        assert (stats["identities"]["used"], stats["tasks"]["failed"]) == ({"key:acme": 2}, 1)
        assert (await http.delete("/v1/admin/keys/acme", headers=ADMIN)).status_code == 204
        with pytest.raises(Refused, match="revoked"):
            await buyer.quote("text.shout", HELLO)


async def test_the_ledger_is_exported_whole_and_a_change_to_it_is_detected(network, tmp_path, monkeypatch):
    monkeypatch.setattr("a2al.tasks._db.shop.LEDGER_PAGE_LINES", 7)
    references = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", 'a;=1,"b"\né']
    async with market(network, stall(), tmp_path) as m:
        assert (await m.http.get("/v1/ledger/export?format=json", headers=ADMIN)).json() == []
        done = [await m.buyer.buy("text.shout", HELLO, reference=one) for one in references]
        jsonl, whole, table = [
            await m.http.get(f"/v1/ledger/export?format={name}", headers=ADMIN)
            for name in ("jsonl", "json", "csv")
        ]
        head, lines = (await m.shop.stats())["ledger"]["hash"], whole.json()
    assert verify_ledger(io.BytesIO(jsonl.content), deliverables=done) == verify_ledger(lines) == head
    rows = list(csv.DictReader(io.StringIO(table.content.decode("utf-8-sig"), newline="")))
    assert [row["hash"] for row in rows] == [line["hash"] for line in lines]
    assert [row["reference"] for row in rows[::4]] == [f"'{one}" for one in references[:-1]] + references[-1:]

    changed = lines[5] | {"amount": "1"}
    rewritten = [*lines[:5]]
    for line in [changed, *lines[6:]]:
        line = line | {"prev_hash": rewritten[-1]["hash"]}
        rewritten.append(line | {"hash": line_hash(line)})
    for forged, words in [
        ([*lines[:5], changed, *lines[6:]], "Line 6 .* changed"),
        ([*rewritten[:6], *lines[6:]], "Line 7 .* does not follow"),
        (lines[:5] + lines[6:], "Line 6 .* does not follow"),
        (lines[:-2], "lacks the line"),
        (rewritten, "lacks the line"),
        (["{"], "Line 1"),
    ]:
        with pytest.raises(NotVerified, match=words):
            verify_ledger(forged, deliverables=done)
    with closing(sqlite3.connect(tmp_path / "tasks.db")) as db:
        for statement in ("DELETE FROM ledger", "UPDATE ledger SET line = ''"):
            with pytest.raises(sqlite3.IntegrityError, match="append only"):
                db.execute(statement)


@pytest.mark.parametrize("number", range(1, len(MIGRATIONS) + 1))
async def test_books_of_every_format_open_whole(network, number, tmp_path):
    shutil.copytree(KEPT / f"tasks-format-{number}", folder := tmp_path / "books")
    facts = json.loads((folder / "facts.json").read_text())
    async with network.node() as node:
        bob = await node.agent("bob", identity=a2al.Identity.load(folder / "identity.json"))
        async with trading(stall(sandbox=True), bob, bob, folder) as m:
            assert (await m.shop.stats())["identities"]["used"][f"aid:{bob.aid}"] == 3
            await m.shop.resume()
            done = [await m.buyer.collect(Ticket(**ticket)) for ticket in facts["tickets"]]
            assert [one.output for one in done] == [text.upper() for text in write_seller_fixture.TEXTS]
            verify_ledger([line async for line in m.shop.ledger()], deliverables=done)
            await Buyer(bob.aid, agent=bob, api_key=facts["key"]).buy("text.shout", HELLO)
