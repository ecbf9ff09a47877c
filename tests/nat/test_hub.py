"""A node as a hub: the protocol, and its limits."""

import errno
import socket
from contextlib import AsyncExitStack

import anyio
import pytest
from wsproto import events

import a2al
from a2al.core.nat import hub as limits
from a2al.core.nat import signaling
from tests.support.agents import local_node
from tests.support.reference import free_port
from tests.support.signalling import guest


def test_a_rooms_name_and_a2alds_messages():
    aids = map(
        a2al.AID, ["A0e6513accc42c84eB319DfDe359a050Ef411DB94a", "A0F3c796813dead8895E73D4f3ba734f7B26BC4b4D"]
    )
    assert signaling.session_id_of(*aids) == "41f4e552f034f6a48d7a508adddd5ddf"
    for word, captured in [
        (signaling.Registered(), "a161746361636b"),
        (signaling.NoAgent(), "a16174676e6f6167656e74"),
        (signaling.NoMoreCandidates(), "a1617463656f63"),
        (signaling.PunchGo(), "a161746870756e63682d676f"),
    ]:
        assert (signaling.encode(word).hex(), signaling.decode(bytes.fromhex(captured))) == (captured, word)
    offer = "a461746a70756e63682d696e697465616464727381713139382e35312e3130302e333a34313231"
    offer += "6274731b000001a2ae38c317626e7401"
    assert signaling.decode(bytes.fromhex(offer)) == signaling.PunchOffer(
        (("198.51.100.3", 4121),), 1, 0x1A2AE38C317, False
    )


@pytest.mark.anyio
async def test_a_call_rings_and_the_room_copies_both_ways_until_one_leaves():
    with anyio.fail_after(30):
        async with local_node() as hub, guest(hub, "/signal") as callee:
            assert callee.answer.subprotocol == "a2al.ice.v1"
            await callee.put(events.BytesMessage(b"\xff not CBOR"))
            await callee.register("bob")
            async with guest(hub, "/ice?room=r&target=bob&caller=alice") as caller:
                await caller.say("cred", u="early")
                assert await callee.hear() == {"t": "incoming", "r": "r", "f": "alice", "g": "bob"}
                async with guest(hub, "/ice?room=r") as answer:
                    await answer.say("anything", x=1)
                    assert await answer.hear() == {"t": "cred", "u": "early"}
                    assert await caller.hear() == {"t": "anything", "x": 1}
                assert await caller.hear() is None
            async with guest(hub, "/ice?room=r&target=nobody&caller=alice") as caller:
                assert [await caller.hear(), await caller.hear()] == [{"t": "noagent"}, None]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "junk", [b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"\x16\x03\x01\r\n\r\n", b"GET /" + b"x" * 99_999]
)
async def test_what_is_no_websocket_is_hung_up_on(junk, caplog):
    with anyio.fail_after(30):
        async with local_node() as hub:
            async with await anyio.connect_tcp("127.0.0.1", int(hub.address.split(":")[1])) as stream:
                with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
                    await stream.send(junk)
                    await stream.receive()
            async with guest(hub, "/signal") as next_one:
                await next_one.register("bob")
    assert not caplog.records


@pytest.mark.anyio
async def test_no_hub_when_asked_or_when_the_tcp_port_is_taken(caplog):
    async with local_node(serve_hub=False) as node:
        with socket.socket() as probe:
            assert probe.connect_ex(("127.0.0.1", int(node.address.split(":")[1]))) == errno.ECONNREFUSED
    with socket.create_server(("127.0.0.1", port := free_port())):
        async with local_node(listen=f"127.0.0.1:{port}") as node:
            assert node.address == f"127.0.0.1:{port}" and "is no hub" in caplog.text


@pytest.mark.limit("Messages to a hub")
async def test_bad_requests_and_large_messages(network):
    async with network.node() as hub:
        transport = network.transport()
        for target, status in [
            ("/", 404),
            ("/ice", 400),
            ("/ice?room=r&target=x", 400),
            ("/ice?room=" + "r" * 65, 400),
        ]:
            async with guest(hub, target, transport) as one:
                assert one.answer.status_code == status
        async with guest(hub, "/signal", transport) as one:
            await one.put(events.BytesMessage(bytes(signaling.MESSAGE_BYTES_MAX + 1)))
            assert (await one.event()).code == 1009
        async with guest(hub, "/ice?room=r", transport) as one:
            for _ in range(limits.SESSION_MESSAGES_MAX + 1):
                await one.say("eoc")
            with anyio.fail_after(1):
                assert await one.hear() is None


@pytest.mark.parametrize(("target", "seconds"), [("/signal", 60), ("/ice?room=r", 30)])
@pytest.mark.limit("A socket at a hub")
async def test_an_idle_socket_is_dropped(network, target, seconds):
    async with network.node() as hub, guest(hub, target, network.transport()) as one:
        start = anyio.current_time()
        assert await one.hear() is None
        assert anyio.current_time() - start == pytest.approx(seconds, abs=0.1)


async def test_a_socket_that_has_left_is_not_paired_with_the_next(network):
    async with network.node() as hub:
        transport = network.transport()
        async with guest(hub, "/ice?room=r", transport) as gone:
            await gone.say("cred", u="stale")
        async with guest(hub, "/ice?room=r", transport) as one, guest(hub, "/ice?room=r", transport) as other:
            await other.say("cred", u="fresh")
            assert await one.hear() == {"t": "cred", "u": "fresh"}


async def test_a_squatter_does_not_take_a_names_calls_and_a_late_link_is_rung(network):
    async with network.node() as hub, AsyncExitStack() as stack:
        homes = [network.transport() for _ in range(3)]
        owner, squatter, moved = [
            await stack.enter_async_context(guest(hub, "/signal", one)) for one in homes
        ]
        await owner.register("bob")
        await squatter.register("bob")
        async with guest(hub, "/signal", homes[0]) as neighbour:
            await neighbour.register("bob")
        async with guest(hub, "/ice?room=r&target=bob&caller=alice", network.transport()):
            await moved.say("reg", a="bob")
            assert (await owner.hear())["t"] == (await moved.hear())["t"] == "incoming"


@pytest.mark.limit("A hub's sockets", "Names at a hub")
async def test_one_address_gets_only_its_share_of_sockets_and_names(network):
    async with network.node() as hub, AsyncExitStack() as stack:
        greedy = network.transport()
        guests = [
            await stack.enter_async_context(guest(hub, "/signal", greedy))
            for _ in range(limits.SOCKETS_PER_ORIGIN_MAX + 1)
        ]
        assert [one.answer is not None for one in guests] == [True] * limits.SOCKETS_PER_ORIGIN_MAX + [False]
        for number in range(limits.NAMES_PER_SOCKET_MAX + 1):
            await guests[0].say("reg", a=str(number))
        for number, word in [
            (limits.NAMES_PER_SOCKET_MAX - 1, None),
            (limits.NAMES_PER_SOCKET_MAX, {"t": "noagent"}),
        ]:
            async with guest(
                hub, f"/ice?room={number}&target={number}&caller=x", network.transport()
            ) as other:
                assert other.answer and await other.hear() == word


@pytest.mark.parametrize(
    "url", ["hub.example:4121", "http://hub.example", "ws://:1", "ws://a:0", "wss://" + "a" * 80]
)
@pytest.mark.limit("Hubs")
def test_a_bad_hub_url_is_refused_at_once(url):
    with pytest.raises(ValueError, match="not a hub's URL"):
        a2al.Node(hubs=url)
