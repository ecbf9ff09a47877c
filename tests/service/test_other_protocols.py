"""Classic httpx, MCP and A2A over an AID, against the real libraries. The servers are the examples'."""

import gzip
import importlib
import sys

import anyio
import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import a2al
from a2al.httpx import AgentTransport
from tests.support.agents import mirror, open_agent, pair


def classic(agent, tokens=None, **options):
    return httpx.AsyncClient(transport=AgentTransport(agent, tokens=tokens), **options)


def replying(data):
    async def handler(stream):
        await stream.receive()
        await stream.send(data)

    return handler


async def moving(scope, receive, send):
    """Redirects to wherever the request's `to` header says, unless it has arrived at a `new` path."""
    if scope["type"] == "http" and "new" not in scope["path"]:
        headers = [(b"location", dict(scope["headers"])[b"to"])]
        await send({"type": "http.response.start", "status": 307, "headers": headers})
        await send({"type": "http.response.body"})
    else:
        await mirror(scope, receive, send)


def test_a_missing_httpx_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    monkeypatch.delitem(sys.modules, "a2al.httpx")
    with pytest.raises(ModuleNotFoundError, match="pip install httpx"):
        importlib.import_module("a2al.httpx")


async def test_a_classic_request_arrives_as_it_was_made(network):
    async with pair(network) as (alice, bob), classic(alice, base_url=f"a2al://{bob.aid}") as client:
        response = await client.put("/a b/é", params={"q": "a&b"}, headers={"X-One": "1"}, json=[1])
        seen = response.json()
        assert (response.http_version, response.reason_phrase) == ("HTTP/1.1", "OK")
        assert (seen["caller"], seen["method"], seen["path"]) == (str(alice.aid), "PUT", "/a b/é")
        assert (seen["query"], seen["headers"]["x-one"], seen["body"]) == ("q=a%26b", "1", "[1]")
        assert "in a file" in (await client.post("/", files={"f": b"in a file"})).json()["body"]
        response = await client.get(f"a2al://not:this@{bob.aid}/", auth=("a", "b"))
        assert response.json()["headers"]["authorization"] == "Basic YTpi"
        with pytest.raises(TypeError, match="not AID"):
            AgentTransport(alice.aid)


async def test_a_classic_response_is_unpacked_once(network):
    async with pair(network, None) as (alice, bob), classic(alice) as client:
        head = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\n"
        await bob.serve_streams(replying(head + gzip.compress(b"packed")))
        assert (await client.get(f"a2al://{bob.aid}/")).text == "packed"


async def test_classic_httpx_streams_both_ways_at_once(network):
    async def shout(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200})
            while (message := await receive())["more_body"]:
                await send({"type": "http.response.body", "body": message["body"].upper(), "more_body": True})
            await send({"type": "http.response.body"})

    async def words():
        for word in (b"one", b"two", b"three"):
            yield word
            await heard.acquire()  # so the next word cannot go until this one has come back

    heard, answers = anyio.Semaphore(0), []
    async with pair(network, shout) as (alice, bob), classic(alice) as client:
        async with client.stream("POST", f"a2al://{bob.aid}/", content=words()) as response:
            async for piece in response.aiter_bytes():
                answers.append(piece)
                heard.release()
    assert answers == [b"ONE", b"TWO", b"THREE"]


async def test_classic_timeouts_and_a_closed_response_reach_the_app(network):
    async def stalls(scope, receive, send):
        if scope.get("path") == "/begun":
            await send({"type": "http.response.start", "status": 200})
            while (await receive())["type"] != "http.disconnect":
                pass
            left.release()
        elif scope["type"] == "http":
            await anyio.sleep_forever()

    left = anyio.Semaphore(0)
    timeout = httpx.Timeout(None, read=3, write=4, connect=5)
    async with pair(network, stalls) as (alice, bob):
        async with classic(alice, base_url=f"a2al://{bob.aid}", timeout=timeout) as client:
            async with client.stream("GET", "/begun"):
                pass
            with anyio.fail_after(1):
                await left.acquire()
            for path in ("/", "/begun"):
                start = anyio.current_time()
                with pytest.raises(httpx.ReadTimeout):
                    await client.get(path)
                assert anyio.current_time() - start == pytest.approx(3, abs=0.1)
            with pytest.raises(httpx.WriteTimeout):
                await client.post("/", content=bytes(10_000_000))
            with anyio.move_on_after(100) as patience:
                await client.get("/", timeout=None)
            assert patience.cancelled_caught
            network.loss = 1
            with pytest.raises(httpx.ConnectTimeout):
                await client.get("/")


async def test_classic_errors_are_caused_by_ours(network):
    async def failing_body():
        yield b"begun"
        raise KeyError("mine")

    async def fails(url, error, cause, **options):
        with pytest.raises(error) as caught:
            await client.get(url, **options)
        assert (type(caught.value.__cause__), caught.value.request.url) == (cause, url)

    async with pair(network) as (alice, bob), classic(alice) as client:
        url = f"a2al://{bob.aid}/"
        await fails("https://elsewhere.invalid/", httpx.UnsupportedProtocol, a2al.InvalidAID)
        await fails(f"a2al://{a2al.Identity.generate().aid}/", httpx.ConnectError, a2al.PeerNotFound)
        await fails(url, httpx.LocalProtocolError, ValueError, headers={"a": "b\r\nc: d"})
        with pytest.raises(KeyError, match="mine"):
            await client.post(url, content=failing_body())
        for answer, error, cause in [
            (b"SSH-2.0-x\r\n\r\n", httpx.RemoteProtocolError, a2al.BadResponse),
            (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nshort", httpx.ReadError, a2al.ConnectionLost),
        ]:
            await bob.stop_serving()
            await bob.serve_streams(replying(answer))
            await fails(url, error, cause)
        await bob.access.forget(a2al.ANYONE)
        await bob.access.set_token("open sesame")
        await fails(url, httpx.ConnectError, a2al.AccessDenied)
        async with classic(alice, {str(bob.aid): "open sesame"}) as admitted:
            async with admitted.stream("GET", url) as response:
                assert response.status_code == 200


async def test_both_clients_follow_the_same_redirects(network):
    async with pair(network, moving) as (alice, bob), network.node() as third:
        carol = await open_agent(third)
        for client in (alice.http_client(), classic(alice)):
            async with client:
                for place, url, keeps_secret in [
                    ("/new", f"a2al://{bob.aid}/new", True),
                    ("new?b", f"a2al://{bob.aid}/a/new?b", True),
                    (f"http://{bob.aid}/new", f"a2al://{bob.aid}/new", True),
                    (f"http://{carol.aid}/new", f"http://{carol.aid}/new", False),
                    (f"a2al://{carol.aid}/new", f"a2al://{carol.aid}/new", False),
                ]:
                    response = await client.post(
                        f"a2al://{bob.aid}/a/old",
                        content="again",
                        headers={"to": place, "authorization": "secret"},
                        follow_redirects=True,
                    )
                    seen = response.json()
                    assert (response.url, len(response.history), seen["body"]) == (url, 1, "again")
                    assert ("authorization" in seen["headers"]) == keeps_secret


async def test_a_redirect_to_no_url_is_a_classic_error(network):
    async with pair(network, moving) as (alice, bob), classic(alice) as client:
        for place in ["//xn--a..example/", "http://xn--a/", "http://a:b/", "a:b", "a2al:x"]:
            with pytest.raises(httpx.RemoteProtocolError):
                await client.get(f"a2al://{bob.aid}/", headers={"to": place})


# The SDKs are slow to import, so only the tests that use them do.


# The SDK drops its event streams half read, which trio warns of.
@pytest.mark.filterwarnings("ignore:Async generator 'httpx2:ResourceWarning")
@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_an_mcp_tool_knows_each_caller(network, mode, version, caplog):
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    from examples.mcp_server import make_app

    async with pair(network, None) as (alice, bob), network.node() as third:
        await bob.serve(make_app(bob.aid))
        # The second path is redirected, and the SDK follows a redirect only within its origin.
        for agent, path in [(alice, "/mcp"), (await third.agent("carol"), "/mcp/")]:
            async with agent.http_client() as http:
                http.headers["X-Forwarded-For"] = str(bob.aid)
                transport = streamable_http_client(f"a2al://{bob.aid}{path}", http_client=http)
                async with Client(transport, mode=mode) as client:
                    assert client.protocol_version == version
                    assert [tool.name for tool in (await client.list_tools()).tools] == ["greet"]
                    result = await client.call_tool("greet", {"greeting": "Hi"})
                    assert result.content[0].text == f"Hi, {agent.aid}"
    assert [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []


@pytest.fixture
def example():
    return importlib.import_module("examples.a2a_agent")


def on_asyncio(test):
    """The A2A SDK's server does not run on trio."""
    return pytest.mark.anyio(pytest.mark.sealed(pytest.mark.parametrize("anyio_backend", ["asyncio"])(test)))


@on_asyncio
async def test_an_a2a_card_is_accepted_only_from_its_own_aid(example):
    async def ask_with(agent, card, key):
        await agent.stop_serving()
        await agent.serve(example.make_app(card, key.public_key()))
        return await example.ask(alice, agent.aid, "hello")

    key, other_key = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    async with pair(app=None) as (alice, bob):
        await alice.access.allow(alice.aid)
        card = example.sign(example.make_card(bob.aid), key)
        assert await ask_with(bob, card, key) == f"HELLO for {alice.aid}"

        changed = example.sign(example.make_card(bob.aid), key)
        changed.description = "Says it softer."
        forked = example.make_card(bob.aid)
        forked.supported_interfaces.add(
            url=f"a2al://{bob.aid}@{alice.aid}/a2a", protocol_binding="JSONRPC", protocol_version="1.0"
        )
        for wrong, words in [
            (changed, "No valid signature"),
            (example.make_card(bob.aid), "no signatures"),
            (example.sign(example.make_card(bob.aid), other_key), "No valid signature"),
            (example.sign(forked, key), "not the card of"),
        ]:
            with pytest.raises(example.SignatureVerificationError, match=words):
                await ask_with(bob, wrong, key)

        # Bob's true card and key, served by another AID: the signature is good, and it is still refused.
        with pytest.raises(example.SignatureVerificationError, match=f"not the card of {alice.aid}"):
            await ask_with(alice, card, key)


@on_asyncio
async def test_a_card_cannot_choose_its_key_or_algorithm(example):
    async def keys(scope, receive, send):
        asked.append(scope.get("path"))
        await app(scope, receive, send)

    key, asked = Ed25519PrivateKey.generate(), []
    async with pair(app=None) as (alice, bob):
        app = example.make_app(example.sign(example.make_card(bob.aid), key), key.public_key())
        await bob.serve(keys)
        verify = await example.verifier_for(alice, bob.aid)
        for secret, header in [
            (Ed25519PrivateKey.generate(), {"alg": "EdDSA", "jku": f"a2al://{bob.aid}/other-keys"}),
            (key.public_key().public_bytes_raw().hex(), {"alg": "HS256"}),
        ]:
            card = example.create_agent_card_signer(secret, {"kid": "card", **header})(
                example.make_card(bob.aid)
            )
            with pytest.raises(example.SignatureVerificationError, match="No valid signature"):
                verify(card)
    assert asked == [None, example.KEY_PATH]
