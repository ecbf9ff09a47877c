"""`fetch` and `http_client`."""

import gzip
from contextlib import suppress

import anyio
import httpx2
import pytest

import a2al
from tests.support.agents import mirror, nodes, open_agent, pair

LAYERS = gzip.compress(gzip.compress(gzip.compress(b"") * 100) * 100)  # much work, and nothing comes of it


def replying(data):
    """A service that gives these bytes to any request."""

    async def handler(stream):
        await stream.receive()
        await stream.send(data)

    return handler


async def never_answers(scope, receive, send):
    if scope["type"] == "http":
        await anyio.sleep_forever()


async def test_a_request_arrives_as_it_was_made(network):
    async with pair(network) as (alice, bob):
        response = await alice.fetch(
            str(bob.aid), "/a b/é?x=1", params={"q": "a&b=c"}, headers={"X-One": "1"}
        )
        assert isinstance(response, httpx2.Response)
        seen = response.raise_for_status().json()
        assert (seen["method"], seen["path"], seen["query"]) == ("GET", "/a b/é", "x=1&q=a%26b%3Dc")
        assert seen["headers"]["x-one"] == "1"
        for options, method, body in [
            ({"json": {"a": "é"}}, "POST", '{"a":"é"}'),
            ({"json": []}, "POST", "[]"),
            ({"content": "text", "method": "put"}, "PUT", "text"),
            ({"content": b"x" * 3_000_000}, "POST", "x" * 3_000_000),
            ({"method": "DELETE"}, "DELETE", ""),
        ]:
            seen = (await alice.fetch(bob.aid, "no-slash", **options)).json()
            assert (seen["method"], seen["path"], seen["body"]) == (method, "/no-slash", body)
        assert (await alice.fetch(bob.aid, "/", method="HEAD")).content == b""


async def test_a_users_text_stays_text(network):
    async with pair(network) as (alice, bob):
        assert (await alice.fetch(bob.aid, "//@elsewhere/x")).json()["path"] == "//@elsewhere/x"
        for options in [{"headers": {"a": "b\r\nc: d"}}, {"method": "GET /x"}, {"content": b"", "json": 1}]:
            with pytest.raises(ValueError):
                await alice.fetch(bob.aid, "/", **options)
        with pytest.raises(ValueError, match="not a path"):
            await alice.fetch(bob.aid, "/\r\nHost: x")


async def test_four_failures_are_four_errors(network):
    async with nodes(network, 2) as (near, far):
        alice, idle, closed = await near.agent("alice"), await far.agent("idle"), await far.agent("closed")
        await closed.serve(mirror)
        async with network.node() as brief:
            dead = await open_agent(brief)
        for peer, error, words in [
            (a2al.Identity.generate().aid, a2al.PeerNotFound, "No record"),
            (dead.aid, a2al.PeerUnreachable, "no answer in 8 s"),
            (closed.aid, a2al.AccessDenied, str(alice.aid)),
            (idle.aid, a2al.NotServing, "serves nothing"),
        ]:
            start = anyio.current_time()
            with pytest.raises(a2al.A2ALError, match=words) as caught:
                await alice.fetch(peer, "/")
            assert (type(caught.value), caught.value.peer) == (error, peer)
            assert anyio.current_time() - start < (9 if error is a2al.PeerUnreachable else 3)
            with pytest.raises(error):
                await alice.connect(peer)
            async with alice.http_client() as client:
                with pytest.raises(httpx2.ConnectError) as wrapped:
                    await client.post(f"a2al://{peer}/")
            assert type(wrapped.value.__cause__) is error
        with pytest.raises(a2al.InvalidAID, match="41 digits"):
            await alice.fetch(str(idle.aid)[1:], "/")


async def test_timeouts(network):
    async with pair(network, never_answers) as (alice, bob):
        start = anyio.current_time()
        with pytest.raises(TimeoutError, match="60 s"):
            await alice.fetch(bob.aid, "/")
        assert anyio.current_time() - start == pytest.approx(60, abs=0.1)
        with anyio.move_on_after(1000) as patience:
            await alice.fetch(bob.aid, "/", timeout=None)
        assert patience.cancelled_caught
        async with alice.http_client(timeout=3) as client:
            start = anyio.current_time()
            with pytest.raises(httpx2.ReadTimeout):
                await client.post(f"a2al://{bob.aid}/", content=b"short")
            assert anyio.current_time() - start == pytest.approx(3, abs=0.1)
            with pytest.raises(httpx2.WriteTimeout):
                await client.post(f"a2al://{bob.aid}/", content=bytes(10_000_000))
            network.loss = 1
            with pytest.raises(httpx2.ConnectTimeout):
                await client.get(f"a2al://{bob.aid}/")


async def test_a_response_over_the_limit_is_refused_and_never_cut(network):
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(replying(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(1000)))
        assert len((await alice.fetch(bob.aid, "/", max_bytes=1000)).content) == 1000
        assert len((await alice.fetch(bob.aid, "/", max_bytes=None)).content) == 1000
        with pytest.raises(a2al.TooLarge) as caught:
            await alice.fetch(bob.aid, "/", max_bytes=999)
        assert (caught.value.size, caught.value.limit) == (1000, 999)
        await bob.stop_serving()
        await bob.serve_streams(
            replying(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + gzip.compress(bytes(10**6)))
        )
        assert (await alice.fetch(bob.aid, "/")).content == bytes(10**6)
        with pytest.raises(a2al.TooLarge):
            await alice.fetch(bob.aid, "/", max_bytes=100_000)


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (b"SSH-2.0-x\r\n\r\n", a2al.BadResponse),
        (b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 20_000, a2al.BadResponse),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 100, a2al.BadResponse),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nplain", a2al.BadResponse),
        (b"HTTP/1.1 200 OK\r\n" + b"Content-Encoding: GZIP\r\n" * 3 + b"\r\n" + LAYERS, a2al.BadResponse),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort", a2al.ConnectionLost),
        (b"", a2al.ConnectionLost),
    ],
    ids=["not HTTP", "endless head", "endless interim", "bad gzip", "layers", "short body", "nothing"],
)
@pytest.mark.limit("Head of a request or response", "Interim responses")
async def test_a_broken_response_is_our_own_error(network, answer, error):
    async with pair(network, None) as (alice, bob):
        await bob.serve_streams(replying(answer))
        with pytest.raises(error):
            await alice.fetch(bob.aid, "/")


async def test_the_client_resolves_a_relative_redirect(network):
    async def moving(scope, receive, send):
        if scope["type"] == "http" and scope["path"] == "/a/old":
            await send({"type": "http.response.start", "status": 307, "headers": [(b"location", place)]})
            await send({"type": "http.response.body"})
        else:
            await mirror(scope, receive, send)

    async with pair(network, moving) as (alice, bob), alice.http_client() as client:
        url = f"a2al://{bob.aid}/a/old"
        for place, path in [(b"/new", "/new"), (b"new", "/a/new"), (b"../new?b", "/new")]:
            assert (await client.get(url)).headers["location"] == place.decode()
            assert (await client.get(url, follow_redirects=True)).json()["path"] == path
        place = b"//xn--a..example/"
        with pytest.raises(httpx2.RemoteProtocolError, match="not a URL"):
            await client.get(url)


@pytest.mark.slow
async def test_the_client_streams_both_ways_at_once(network):
    async def shout(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            while (message := await receive())["more_body"]:
                await send({"type": "http.response.body", "body": message["body"].upper(), "more_body": True})
            await send({"type": "http.response.body", "body": message["body"].upper()})

    async def lines():
        for word in (b"one", b"two", b"three"):
            yield word
            await heard.acquire()  # so the next word cannot go until this one has come back

    heard, answers = anyio.Semaphore(0), []
    async with pair(network, shout) as (alice, bob), alice.http_client() as client:
        async with client.stream("POST", f"a2al://{bob.aid}/", content=lines()) as response:
            async for piece in response.aiter_bytes():
                answers.append(piece)
                heard.release()
        assert answers == [b"ONE", b"TWO", b"THREE"]
        assert (
            await client.post(f"a2al://{bob.aid}/", content=b"x" * 12_000_000)
        ).content == b"X" * 12_000_000
        with pytest.raises(httpx2.UnsupportedProtocol):
            await client.get("https://example.org/")


async def test_a_failing_request_body_raises_its_own_error(network):
    async def body():
        yield b"begun"
        raise KeyError("mine")

    async with pair(network) as (alice, bob):
        with pytest.raises(KeyError, match="mine"):
            await alice.fetch(bob.aid, "/", content=body())


async def test_more_calls_at_once_than_a_connection_has_streams(network):
    async def gather(scope, receive, send):
        if scope["type"] == "http":
            waiting.append(scope)
            if len(waiting) == 350:
                everyone.set()
            await everyone.wait()
            await mirror(scope, receive, send)

    async def call(number):
        paths.append((await alice.fetch(bob.aid, f"/{number}")).json()["path"])

    waiting, paths, everyone = [], [], anyio.Event()
    async with pair(network, gather) as (alice, bob), anyio.create_task_group() as group:
        for number in range(350):
            group.start_soon(call, number)
    assert sorted(paths) == sorted(f"/{number}" for number in range(350))


@pytest.mark.slow
async def test_calls_get_through_loss_and_disorder_and_a_post_runs_once(network):
    async def count(scope, receive, send):
        runs.append(scope.get("path"))
        await mirror(scope, receive, send)

    runs = []
    async with pair(network, count) as (alice, bob):
        network.loss, network.delay_s, network.jitter_s = 0.1, 0.02, 0.02
        for number in range(150):
            body = str(number) * 2000
            assert (await alice.fetch(bob.aid, f"/{number}", content=body)).json()["body"] == body
    assert runs == [None, *(f"/{number}" for number in range(150))]


async def test_a_call_cancelled_at_any_moment_leaves_the_node_usable(network):
    async with nodes(network, 2) as (near, far):
        bob = await open_agent(far)
        for step in range(150):
            alice = await near.agent(f"alice {step % 15}")
            with suppress(TimeoutError):
                await alice.fetch(
                    bob.aid, "/", content=b"x" * 20_000, timeout=step % 15 * 0.001 + step * 1e-5
                )
        for alice in await near.agents():
            assert (await alice.fetch(bob.aid, "/")).status_code == 200
        await anyio.sleep(330)
        assert (await near.status()).connections == (await far.status()).connections == []


@pytest.mark.parametrize("body", [{"content": b"x"}, {"json": {"é": [1, None]}}, {"json": 0}, {}])
async def test_a_fetch_has_the_request_and_the_response_that_httpx2_would_make(network, body):
    async with pair(network) as (alice, bob):
        response = await alice.fetch(bob.aid, "/a", **body)
    ours = response.request
    theirs = httpx2.Request(ours.method, f"a2al://{bob.aid}/a", **body)
    assert (ours.url, ours.headers.raw, ours.content) == (theirs.url, theirs.headers.raw, theirs.content)
    assert response.is_closed
    assert response.num_bytes_downloaded == len(response.content) > 0
    assert b"".join(response.iter_bytes()) == response.content


async def test_an_app_gets_a_method_that_no_standard_has(network):
    async with pair(network) as (alice, bob):
        answer = (await alice.fetch(bob.aid, "/pot", method="BREW", content=b"tea")).json()
    assert (answer["method"], answer["body"]) == ("BREW", "tea")
