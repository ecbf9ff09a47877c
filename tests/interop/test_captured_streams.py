"""The streams that were captured from a2ald, replayed to a node on loopback, which answers as a2ald did."""

import json

import anyio
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import a2al
from a2al.core import Record, Signer, decode_message
from a2al.core.quic import control
from tests.support.agents import local_node, open_agent, read_all, until
from tests.support.aioquic_peer import Aioquic, certificate, credentials_of
from tests.support.reference import free_port
from tests.vectors import CONNECTIONS, each

MESSAGES = ("note", "note_badid", "env_unknown", "env_zero")  # tested with the other messages


async def captured_service(stream):
    """Behaves as the service behind a2ald did during the capture."""
    data = b""
    async for piece in stream:
        data += piece
        while b"\r\n\r\n" in data:
            head, data = data.split(b"\r\n\r\n", 1)
            await stream.send(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")
            if b"close" in head:
                return
    if data:
        await stream.send(b"after-eof:" + data)


@pytest.mark.anyio
@each([case for case in CONNECTIONS["streams_to_a2ald"] if case["name"] not in (*MESSAGES, "dht_node")])
async def test_streams_are_answered_as_a2ald_answered_them(case):
    name = case["name"]
    async with local_node() as node:
        web = await node.agent("web")
        await web.access.set_token("open sesame")
        if not name.startswith(("denied", "token")):
            await web.access.allow(a2al.ANYONE)
        if name == "unreachable":
            await web.serve_tcp("127.0.0.1", free_port())
        elif not name.startswith("no_inbound"):
            await web.serve_streams(captured_service)
        with Aioquic(*credentials_of(a2al.Identity.generate())) as peer:
            await peer.greet(node.address, web.aid)
            stream = peer.send(bytes.fromhex(case["sent"]), fin=case["sent_fin"])
            if case["ended_by"] == "fin":
                await peer.until(lambda: stream in peer.ended)
            else:
                await peer.until(lambda: stream in peer.resets and stream in peer.stops)
                assert {"reset": peer.resets[stream], "stop_sending": peer.stops[stream]} == case["ended_by"]
            assert peer.received[stream].hex() == case["received"]


@pytest.mark.anyio
@each([case for case in CONNECTIONS["streams_from_a2ald"] if case["name"] not in MESSAGES])
async def test_a2alds_requests_reach_the_app(case):
    caller, data = a2al.Identity.generate(), bytes.fromhex(case["bytes"])
    async with local_node() as node:
        web = await open_agent(node)
        with Aioquic(*credentials_of(caller)) as peer:
            await peer.greet(node.address, web.aid)
            for start in range(0, len(data), 3):
                stream = peer.send(data[start : start + 3], stream=4)
                await peer.until(lambda: True)
            await peer.until(lambda: stream in peer.ended)
    assert peer.received[stream].startswith(control.ADMISSION_ALLOWED + b"HTTP/1.1 200 OK")
    seen = json.loads(peer.received[stream].split(b"\r\n\r\n")[1].split(b"\r\n")[1])
    expected = {"fetch_get": ("GET", "/p", "q=1", ""), "fetch_post": ("POST", "/p", "", "hi")}
    assert (seen["method"], seen["path"], seen["query"], seen["body"]) == expected.get(
        case["name"], ("GET", "/a/b/c", "x=1", "")
    )
    assert seen["caller"] == str(caller.aid)


@pytest.mark.anyio
async def test_a_dht_message_on_a_stream_to_the_node_is_answered_by_datagram():
    [case] = [case for case in CONNECTIONS["streams_to_a2ald"] if case["name"] == "dht_node"]
    async with local_node() as node:
        with Aioquic(*credentials_of(a2al.Identity.generate())) as peer:
            await peer.greet(node.address, (await node.status()).aid)
            stream = peer.send(ping := bytes.fromhex(case["sent"]), fin=True)
            await peer.until(lambda: stream in peer.ended and peer.other_datagrams)
    assert peer.received[stream] == b""
    assert decode_message(peer.other_datagrams[0]).transaction == decode_message(ping).transaction


@pytest.mark.anyio
async def test_an_undelegated_caller_that_sends_no_admission_is_served():
    key = Ed25519PrivateKey.generate()
    async with local_node() as node:
        web = await open_agent(node)
        with Aioquic(certificate(key), key) as peer:
            peer.dial(node.address, str(web.aid).lower())
            peer.send(control.Greeting(web.aid)._encode(), fin=True)
            await peer.until(lambda: 0 in peer.ended)
            stream = peer.send(b"GET / HTTP/1.0\r\n\r\n")
            await peer.until(lambda: stream in peer.ended)
    assert str(Signer.from_seed(key.private_bytes_raw()).aid).encode() in peer.received[stream]


@pytest.mark.anyio
async def test_an_acceptor_that_knows_no_admission_gets_the_bare_payload():
    async def call():
        async with await alice.connect(identity.aid) as stream:
            await stream.send(b"plain")
            answers.append(await read_all(stream))

    identity, answers = a2al.Identity.generate(), []
    with Aioquic(*credentials_of(identity)) as peer:
        async with peer.published_as(identity) as alice, anyio.create_task_group() as group:
            group.start_soon(call)
            await peer.until(lambda: 0 in peer.ended)
            peer.send(b"", fin=True, stream=0)
            await peer.until(lambda: peer.received[4] == b"plain")
            peer.send(b"answer", fin=True, stream=4)
            await peer.until(lambda: 4 in peer.ended)
            assert await until(lambda: answers) == [b"answer"]


@pytest.mark.anyio
@pytest.mark.parametrize(("held_seq", "expected"), [(0, 1), (2**64 - 1, 0)])
async def test_our_welcome_has_the_listings_that_the_dialler_lacks(held_seq, expected):
    async with local_node() as node:
        web = await node.agent("web")
        await web.advertise("lab.echo")
        with Aioquic(*credentials_of(a2al.Identity.generate())) as peer:
            peer.dial(node.address, str(web.aid))
            peer.send(control.Greeting(web.aid, held_seq)._encode(), fin=True)
            await peer.until(lambda: 0 in peer.ended)
    welcome = control.read_welcome(peer.received[0])
    assert welcome.seen_as == ("127.0.0.1", int(peer.address.split(":")[1]))
    assert [Record.decode(listing).aid for listing in welcome.listings] == [web.aid] * expected
