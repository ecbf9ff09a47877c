"""The spans of calls and messages, and the context that joins them across nodes."""

import logging
import subprocess
import sys
import threading

import anyio
import httpx2
import pytest
from fastapi import FastAPI
from opentelemetry import baggage, context, trace

import a2al
import a2al.blocking
from tests.support.agents import mirror, open_agent, pair, until
from tests.support.jobs import consuming
from tests.support.messages import befriend
from tests.support.sharing import shared_stage

TRACE_ID = "ab" * 16
TRACEPARENT = f"00-{TRACE_ID}-{'cd' * 8}-01"


async def test_one_trace_runs_through_a_call_and_a_note_into_the_peers_handler(network, spans):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await bob.notes.send(carol.aid, "secret job")
            await mirror(scope, receive, send)

    async with pair(network, app) as (alice, bob), network.node() as node:
        carol = await node.agent("carol")
        token = context.attach(baggage.set_baggage("user", "secret"))
        with spans.open("caller"):
            response = await alice.fetch(bob.aid, "/jobs?key=secret", content="secret", token="secret")
        context.detach(token)
        message = await carol.inbox.receive()
        with message.trace(), spans.open("handler"):
            await message.done()
        assert not trace.get_current_span().get_span_context().is_valid

    [handler] = spans.named("handler")
    assert spans.lineage(handler) == [
        "internal caller",
        "client POST",
        "server POST",
        "producer send note",
        "consumer process note",
        "internal handler",
    ]
    server, client = spans.named("POST")
    assert client.attributes["url.full"] == f"a2al://{bob.aid}/jobs"
    assert (server.attributes["url.path"], server.attributes["a2al.peer"]) == ("/jobs", str(alice.aid))
    assert server.attributes["http.response.status_code"] == 200
    assert spans.named("send note")[0].attributes["messaging.message.id"] == message.id
    assert "baggage" not in response.json()["headers"]
    assert "secret" not in "".join(span.to_json() for span in spans.get_finished_spans())


async def test_a_handler_continues_its_jobs_trace_and_sees_only_the_senders_own_headers(network, spans):
    async def handle(job):
        with spans.open("work"):
            await job.reply(json=job.headers, done=True)

    async with pair(network) as (alice, bob), consuming(bob, handle):
        assert (await alice.notes.ask(bob.aid, headers={"a": "1"}, timeout=30)).json() == {"a": "1"}
    [work] = spans.named("work")
    assert spans.lineage(work)[1:] == ["producer send note", "consumer process note", "internal work"]


async def test_answers_stay_in_their_questions_trace_and_no_message_inherits_anothers(network, spans):
    async def answer():
        await (await bob.inbox.receive()).reply("answer", done=True)

    async with pair(network) as (alice, bob):
        async with anyio.create_task_group() as group:
            group.start_soon(answer)
            await (await alice.notes.ask(bob.aid, "question")).done()
        assert spans.lineage(spans.named("receive note")[-1]) == [
            "internal ask note",
            "producer send note",
            "producer send note",
            "consumer receive note",
        ]
        await befriend(alice, bob)
        for name in ("first", "second"):
            with spans.open(name):
                await alice.chat(bob.aid).send(name)
        for _ in range(2):
            message = await bob.inbox.receive()
            with pytest.raises(KeyError), message.trace():
                raise KeyError("secret")
    processed = spans.named("process chat")
    assert [spans.lineage(span)[0] for span in processed] == ["internal first", "internal second"]
    assert (processed[0].attributes["error.type"], processed[0].status.is_ok) == ("KeyError", False)
    assert "secret" not in processed[0].to_json()


async def test_a_clients_span_lasts_through_the_body_and_names_the_failure(network, spans):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"part", "more_body": True})
            await anyio.sleep(10)
            await send({"type": "http.response.body"})

    async with pair(network, app) as (alice, bob), alice.http_client(base_url=f"a2al://{bob.aid}") as client:
        async with client.stream("GET", "/", headers={"traceparent": TRACEPARENT}) as response:
            assert spans.named("GET") == []
            await response.aread()
        assert [f"{span.context.trace_id:x}" for span in spans.named("GET")] == [TRACE_ID] * 2
        with pytest.raises(httpx2.ReadTimeout):
            await client.put("/", timeout=1)
        with pytest.raises(httpx2.ConnectError):
            await client.delete(f"a2al://{a2al.Identity.generate().aid}/")
        with pytest.raises(TimeoutError):
            await alice.fetch(bob.aid, "/", method="PATCH", timeout=1)
        await until(lambda: len(spans.named("PATCH")) == 2)
    errors = [
        span.attributes["error.type"] for name in ("PUT", "DELETE", "PATCH") for span in spans.named(name)
    ]
    assert errors == ["ReadTimeout", "cancelled", "PeerNotFound", "TimeoutError", "cancelled"]


async def test_a_peers_bad_context_is_ignored_without_a_word(network, spans, caplog):
    async with pair(network) as (alice, bob):
        for parent, state in [(TRACEPARENT, "a=1,a=2"), (TRACEPARENT, "é"), ("0" * 600, "a=1")]:
            async with await alice.connect(bob.aid) as stream:
                head = f"GET / HTTP/1.1\r\nhost: a\r\ntraceparent: {parent}\r\ntracestate: {state}\r\n\r\n"
                await stream.send(head.encode())
                assert (await stream.receive()).startswith(b"HTTP/1.1 200")
    assert [span.parent is not None for span in spans.named("GET")] == [True, True, False]
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


async def test_fastapis_span_takes_the_place_of_ours_or_goes_under_it(network, spans):
    async def wrapped(scope, receive, send):
        await app(scope, receive, send)

    app = FastAPI()

    @app.get("/items/{number}")
    async def item(number: int):
        with spans.open("handler"):
            return number

    async with network.node() as node:
        alice = await node.agent("alice")
        for served, count in [(app, 1), (wrapped, 2)]:
            bob = await open_agent(node, f"bob {count}", served)
            await alice.fetch(bob.aid, "/items/7")
            lineage = spans.lineage(spans.named("handler")[0])
            assert lineage[: count + 1] == ["client GET", *["server GET /items/{number}"] * count]
            assert len(spans.named("GET /items/{number}")) == count
            assert any(
                span.attributes.get("a2al.peer") == str(alice.aid) for span in spans.named(lineage[1][7:])
            )
            spans.clear()


def test_the_blocking_api_carries_a_threads_context_through_a_wsgi_app(spans):
    def app(environ, start_response):
        bob.notes.send(alice.aid, "job")
        start_response("200 OK", [("Content-Length", "2")])
        yield b"ok"
        has_read.wait(30)

    has_read = threading.Event()
    with a2al.blocking.Node(listen="127.0.0.1:0") as node:
        alice, bob = node.agent("alice"), node.agent("bob")
        bob.access.allow(alice.aid)
        bob.serve(app)
        with spans.open("caller"), alice.http_client() as client:
            client.get(f"a2al://{bob.aid}/")
        has_read.set()
        with alice.inbox.receive(timeout=30).trace(), spans.open("handler"):
            pass
    kinds = [step.split()[0] for step in spans.lineage(spans.named("handler")[0])]
    assert kinds == ["internal", "client", "server", "producer", "consumer", "internal"]
    assert [span.attributes.get("error.type") for span in spans.named("GET")] == [None, None]


@pytest.mark.anyio
async def test_a_trace_runs_through_a_process_that_does_not_own_a_shared_node(spans, tmp_path):
    async def app(scope, receive, send):
        await me.notes.send(me.aid, "job")
        await mirror(scope, receive, send)

    async with shared_stage(tmp_path / "node") as stage:
        me = stage.mes[1]
        await me.access.allow(me.aid)
        await me.serve(app, lifespan=False)
        await me.fetch(me.aid, "/")
        with (await me.inbox.receive(timeout=30)).trace():
            pass
    [span] = spans.named("process note")
    assert spans.lineage(span) == ["client GET", "server GET", "producer send note", "consumer process note"]


LATE_SDK = """
import sys, a2al.blocking

def app(environ, start_response):
    start_response("200 OK", [])
    return [environ.get("HTTP_TRACEPARENT", "none").encode()]

def work():
    me.notes.send(me.aid, "job")
    with me.inbox.receive().trace():
        return me.fetch(me.aid, "/").text

with a2al.blocking.Node(listen="127.0.0.1:0") as node:
    me = node.agent("me")
    me.access.allow(me.aid)
    me.serve(app)
    assert work() == "none" and "opentelemetry" not in sys.modules
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    assert work() == "none"
    trace.set_tracer_provider(TracerProvider())
    assert work().startswith("00-")
"""


def test_nothing_is_loaded_or_sent_until_a_provider_is_set():
    subprocess.run([sys.executable, "-c", LATE_SDK], check=True)
