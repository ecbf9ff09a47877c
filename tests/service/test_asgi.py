"""Serving ASGI apps."""

import asyncio
import contextvars
import logging
from contextlib import asynccontextmanager

import anyio
import fastapi
import httpx2
import pydantic
import pytest
import wsproto
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.routing import Route, WebSocketRoute
from wsproto import events

import a2al
import a2al.testing
from tests.support.agents import local_node, mirror, pair, read_all, until


class Order(pydantic.BaseModel):
    count: int


@pytest.mark.anyio
async def test_a_fastapi_app_runs_unchanged():
    @asynccontextmanager
    async def lifespan(app):
        steps.append("up")
        yield {"price": 3}
        await anyio.lowlevel.checkpoint()
        steps.append("down")

    steps, app = [], fastapi.FastAPI(lifespan=lifespan)

    @app.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "yes"
        return response

    @app.post("/orders/")
    def order(order: Order, request: fastapi.Request):
        return {"total": order.count * request.state.price, "for": str(a2al.caller(request))}

    async with pair(app=app) as (alice, bob):
        assert steps == ["up"]
        response = await alice.fetch(bob.aid, "/orders/", json={"count": 2})
        assert (response.json(), response.headers["x-stamp"]) == ({"total": 6, "for": str(alice.aid)}, "yes")
        assert (await alice.fetch(bob.aid, "/orders/", json={})).status_code == 422
        assert (await alice.fetch(bob.aid, "/openapi.json")).json()["paths"].keys() == {"/orders/"}
        async with alice.http_client() as client:
            response = await client.post(f"a2al://{bob.aid}/orders", json={"count": 1}, follow_redirects=True)
            assert (response.json()["total"], len(response.history)) == (3, 1)
    assert steps == ["up", "down"]


async def test_no_header_changes_the_caller(network):
    async with pair(network) as (alice, bob):
        headers = {name: str(bob.aid) for name in ("X-Forwarded-For", "X-A2AL-Caller", "Forwarded", "Host")}
        assert (await alice.fetch(bob.aid, "/", headers=headers)).json()["caller"] == str(alice.aid)
    with pytest.raises(LookupError):
        a2al.caller({"type": "http", "client": (str(bob.aid), 0), "extensions": None})


async def test_a_cancelled_call_is_a_disconnect(network, caplog):
    async def waits(request):
        await request.body()
        seen.append((await request.receive())["type"])
        return PlainTextResponse("too late")

    async def ticks():
        try:
            yield b"tick"
            await anyio.sleep_forever()
        finally:
            seen.append("stream ended")

    async def streams(request):
        return StreamingResponse(ticks())

    seen, app = [], Starlette(routes=[Route("/wait", waits), Route("/ticks", streams)])
    async with pair(network, app) as (alice, bob), alice.http_client() as client:
        with anyio.move_on_after(5):
            await alice.fetch(bob.aid, "/wait")
        assert await until(lambda: seen, timeout=1) == ["http.disconnect"]
        async with client.stream("GET", f"a2al://{bob.aid}/ticks") as response:
            pieces = response.aiter_raw()
            assert await anext(pieces) == b"tick"
            await pieces.aclose()
        await until(lambda: "stream ended" in seen, timeout=1)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_an_apps_failure_ends_only_its_request(network, caplog):
    async def app(scope, receive, send):
        if scope.get("path") == "/midway":
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"half", "more_body": True})
        if scope.get("path") in ("/midway", "/early"):
            raise KeyError(scope["path"])
        if scope.get("path") != "/silent":
            await mirror(scope, receive, send)

    async with pair(network, app) as (alice, bob):
        assert (await alice.fetch(bob.aid, "/early")).status_code == 500
        assert (await alice.fetch(bob.aid, "/silent")).status_code == 500
        with pytest.raises(a2al.ConnectionLost, match="raised an exception"):
            await alice.fetch(bob.aid, "/midway")
        assert (await alice.fetch(bob.aid, "/")).status_code == 200
    assert [record.exc_info[0] for record in caplog.records] == [KeyError, RuntimeError, KeyError]


async def test_the_caller_does_not_wait_for_background_work_or_to_finish_a_refused_upload(network):
    async def refuse(request):
        return JSONResponse("no", 413, background=BackgroundTask(anyio.sleep, 100))

    async with pair(network, Starlette(routes=[Route("/", refuse, methods=["POST"])])) as (alice, bob):
        response = await alice.fetch(bob.aid, "/", content=bytes(50_000_000), timeout=1)
        assert (response.status_code, response.json()) == (413, "no")


@pytest.mark.limit("Head of a request or response", "Wait for a request's head, and between requests")
async def test_what_a_client_of_a_tunnel_may_send(network):
    async def say(data):
        async with await alice.connect(bob.aid) as stream:
            await stream.send(data)
            return await read_all(stream)

    async with pair(network) as (alice, bob):
        start = anyio.current_time()
        kept_alive = await say(
            b"GET /1 HTTP/1.1\r\nHost: a\r\n\r\nGET http://a/2?b HTTP/1.1\r\nHost: a\r\n\r\n"
        )
        assert b'"/1"' in kept_alive and b'"/2"' in kept_alive
        assert anyio.current_time() - start == pytest.approx(30, abs=1.5)
        assert (await say(b"nonsense\r\n\r\n")).startswith(b"HTTP/1.1 400")
        assert (await say(b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 20_000)).startswith(b"HTTP/1.1 431")
        assert (await say(b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n")).startswith(b"HTTP/1.1 501")
        assert (await say(b"GET / HTTP/1.0\r\nUpgrade: websocket\r\n\r\n")).startswith(b"HTTP/1.1 400")
        async with await alice.connect(bob.aid) as stream:
            await stream.send(
                b"PUT / HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
            )
            assert (await stream.receive()).startswith(b"HTTP/1.1 100")
            await stream.send(b"hi")
            await stream.send_eof()
            assert b'"body": "hi"' in await read_all(stream)


async def test_a_websocket_route(network):
    async def chat(socket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(f"{a2al.caller(socket)} said {text}")
        ended.append(True)

    async def dial(path):
        client, stream = wsproto.WSConnection(wsproto.ConnectionType.CLIENT), await alice.connect(bob.aid)

        async def exchange(*outgoing):
            await stream.send(b"".join(map(client.send, outgoing)))
            client.receive_data(await stream.receive())
            return next(client.events())

        return exchange, await exchange(events.Request("bob", path))

    ended = []
    async with pair(network, Starlette(routes=[WebSocketRoute("/chat", chat)])) as (alice, bob):
        assert (await dial("/missing"))[1].status_code == 403
        exchange, answer = await dial("/chat")
        assert isinstance(answer, events.AcceptConnection)
        answer = await exchange(events.TextMessage("hé", message_finished=False), events.TextMessage("llo"))
        assert answer.data == f"{alice.aid} said héllo"
        assert await exchange(events.Ping(b"1")) == events.Pong(b"1")
        assert (await exchange(events.CloseConnection(1000))).code == 1000
        assert await until(lambda: ended)


async def test_one_service_at_a_time_and_stopping_lets_calls_end(network):
    async def slow(scope, receive, send):
        if scope["type"] == "http":
            await anyio.sleep(float(scope["path"][1:]))
            await mirror(scope, receive, send)

    async def call(seconds):
        try:
            results[seconds] = (await alice.fetch(bob.aid, f"/{seconds}")).status_code
        except a2al.A2ALError as error:
            results[seconds] = type(error)

    results = {}
    async with pair(network, slow) as (alice, bob):
        with pytest.raises(a2al.AlreadyServing):
            await bob.serve_tcp("127.0.0.1", 80)
        async with anyio.create_task_group() as group:
            group.start_soon(call, 2)
            group.start_soon(call, 9)
            await anyio.sleep(1)
            await bob.stop_serving()
        await call(0)
        assert results == {2: 200, 9: a2al.ConnectionLost, 0: a2al.NotServing}
        await bob.serve(mirror)
        assert (await alice.fetch(bob.aid, "/")).status_code == 200


async def test_a_failed_start_up_is_raised_and_leaves_no_service(network):
    @asynccontextmanager
    async def lifespan(app):
        raise KeyError("no model")
        yield

    async def state_of(request):
        return JSONResponse(request.state.given)

    app = Starlette(routes=[Route("/", state_of)], lifespan=lifespan)
    async with pair(network, None) as (alice, bob):
        with pytest.raises(a2al.AppStartupFailed, match="no model") as caught:
            await bob.serve(app)
        assert isinstance(caught.value.__cause__, KeyError)
        await bob.serve(app, lifespan=False, state={"given": 7})
        assert (await alice.fetch(bob.aid, "/")).json() == 7


@pytest.mark.anyio
@pytest.mark.parametrize("kept", [False, True])
async def test_serving_an_app_from_its_own_lifespan_says_what_to_do(kept, tmp_path):
    @asynccontextmanager
    async def lifespan(app):
        async with local_node(tmp_path if kept else None) as node:
            await (await node.agent("me")).serve(app)
            yield

    with pytest.raises(a2al.AppStartupFailed, match="lifespan=False"):
        async with lifespan(Starlette(lifespan=lifespan)):
            pass


async def test_the_app_shuts_down_when_its_node_is_cancelled(network):
    @asynccontextmanager
    async def lifespan(app):
        yield
        await anyio.sleep(1)
        steps.append("down")

    steps = []
    with anyio.move_on_after(5):
        async with pair(network, Starlette(lifespan=lifespan)):
            await anyio.sleep_forever()
    assert steps == ["down"]


@pytest.mark.parametrize("place", ["route", "shutdown", "upload"])
def test_a_stray_cancellation_on_asyncio_is_that_codes_failure_alone(place, caplog):
    async def stray(here):
        if here == place:
            (task := asyncio.create_task(asyncio.sleep(9))).cancel()
            await task

    @asynccontextmanager
    async def lifespan(app):
        yield
        await stray("shutdown")

    async def route(request):
        await request.body()
        await stray("route")
        return PlainTextResponse("ok")

    async def body():
        await stray("upload")
        yield b"x"

    async def story(network):
        async with pair(
            network, Starlette(routes=[Route("/", route, methods=["POST"])], lifespan=lifespan)
        ) as (alice, bob):
            try:
                result = (await alice.fetch(bob.aid, "/", content=body())).status_code
            except RuntimeError:
                result = "raised"
            await bob.stop_serving()
            await anyio.sleep(1)
            return result

    assert (
        a2al.testing.run(story, backend="asyncio")
        == {"route": 500, "shutdown": 200, "upload": "raised"}[place]
    )
    assert ("A cancellation escaped" in caplog.text) == (place != "upload")


@pytest.mark.parametrize("ending", ["the caller dies", "denied"])
async def test_a_last_piece_that_nobody_reads_does_not_wait_for_ever(network, ending):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(5_000_000)})
        ended.append(True)

    ended = []
    async with pair(network, None) as (alice, bob), alice.http_client(base_url=f"a2al://{bob.aid}") as client:
        await bob.serve(app, lifespan=False)
        async with client.stream("GET", "/") as response:
            if ending == "denied":
                await bob.access.deny(alice.aid)
            else:
                network.loss = 1
            await until(lambda: ended, timeout=166)
            with pytest.raises(httpx2.ReadError):
                await response.aread()


async def test_shutdown_comes_once_and_after_the_last_request(network):
    async def app(scope, receive, send):
        while scope["type"] == "lifespan":  # with no return, as hand-written ones often are
            steps.append(kind := (await receive())["type"])
            await send({"type": f"{kind}.complete"})
        try:
            await anyio.sleep_forever()
        finally:
            steps.append("request ended")

    steps = []
    async with pair(network, app) as (alice, bob), await alice.connect(bob.aid) as stream:
        await stream.send(b"GET / HTTP/1.0\r\n\r\n")
        await bob.stop_serving()
        assert steps == ["lifespan.startup", "request ended", "lifespan.shutdown"]


async def test_a_closing_node_takes_no_service(network):
    @asynccontextmanager
    async def lifespan(app):
        yield
        with pytest.raises(a2al.NodeClosed, match="closing"):
            await other.serve(Starlette())
        refused.append(True)

    refused = []
    async with network.node() as node:
        other = await node.agent("other")
        await (await node.agent("bob")).serve(Starlette(lifespan=lifespan))
    assert refused


async def test_a_handler_sees_no_callers_context_variables(network):
    async def app(scope, receive, send):
        seen.append(user.get(None))
        await mirror(scope, receive, send)

    async def call(name):
        user.set(name)
        for _ in range(3):
            await bob.fetch(bob.aid, "/")

    seen, user = [], contextvars.ContextVar("user")
    async with pair(network, app) as (_, bob), anyio.create_task_group() as group:
        for name in "abcd":
            group.start_soon(call, name)
    assert seen == [None] * 13
