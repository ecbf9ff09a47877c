"""With a live a2ald, in both directions."""

import base64
import hashlib
import json
from contextlib import suppress

import anyio
import pytest

import a2al
from a2al.core import node_id
from a2al.core.dht.duplicates import HEARTBEAT_TYPE
from tests.service.test_back_pressure import GROWTH_MAX_MB, digest_of, keep_calling
from tests.support.agents import echo, echoed_by, local_node, open_agent, read_all, tcp_service, until
from tests.support.daemon import daemon_at, mixed
from tests.support.dht import records_at
from tests.support.process import release_free_memory, resident_mb
from tests.support.procs.server import pieces
from tests.support.reference import Refused

pytestmark = [pytest.mark.anyio, pytest.mark.a2ald]


async def web(stream):
    """An HTTP service: `/bytes/N` gives N bytes, and anything else `ok`."""
    path = (await stream.receive()).split()[1].decode()
    if path.startswith("/bytes/"):
        await stream.send(b"HTTP/1.1 200 OK\r\nContent-Length: %b\r\n\r\n" % path[7:].encode())
        for piece in pieces(int(path[7:])):
            await stream.send(piece)
    else:
        await stream.send(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")


@pytest.mark.parametrize("seed", ["ours", "theirs"])
async def test_bootstrap_resolve_and_discover(seed):
    async def found_by_them():
        return (await daemon.rest("POST", "/discover", services=["demo.ours"]))["entries"] or []

    async with mixed(seed) as (node, daemon):
        ours, theirs = await node.agent("ours"), await daemon.agent()
        await ours.advertise(
            "demo.ours", name="Ünï", tags=["a"], protocols=["mcp"], meta={"price": 2, "l": ["x"]}
        )
        await ours.records.set_profile(name="Ours")
        await ours.records.put(5, b"custom")
        await daemon.rest(
            "POST", f"/agents/{theirs}/services", services=["demo.theirs"], tags=["b"], meta={"n": {"a": 1}}
        )

        assert (await daemon.rest("POST", f"/resolve/{ours.aid}"))["endpoints"] == [f"quic://{node.address}"]
        assert (await ours.resolve(theirs)).endpoints == [f"quic://{daemon.address}"]
        [entry] = await found_by_them()
        assert (entry["aid"], entry["name"], entry["meta"]) == (
            str(ours.aid),
            "Ünï",
            {"price": 2, "l": ["x"]},
        )
        [listing] = await ours.discover("demo.theirs", tags="b")
        assert (str(listing.aid), listing.meta) == (theirs, {"n": {"a": 1}})
        assert await ours.discover("demo.theirs", awake=True) == [listing]
        assert (await ours.records.profile(theirs)).skills == ["demo.theirs"]
        [record] = (await daemon.rest("GET", f"/resolve/{ours.aid}/records?type=5"))["records"]
        assert base64.b64decode(record["payload_base64"]) == b"custom"
        await ours.withdraw("demo.ours")
        assert await found_by_them() == await ours.discover("demo.ours") == []


@pytest.mark.slow
async def test_five_hundred_fetches_each_way_on_one_connection_each():
    async with mixed() as (node, daemon), tcp_service(web) as port:
        ours, theirs = await open_agent(node), await daemon.agent(port)
        for number in range(500):
            assert (
                await ours.fetch(theirs, "/", method=("GET", "POST")[number % 2], timeout=4)
            ).content == b"ok"
            with anyio.fail_after(4):  # a stall for stream credit lasts five seconds or more
                status, body = await daemon.fetch(ours.aid, f"/{number}", local_aid=theirs)
            assert (status, json.loads(body)["path"], json.loads(body)["caller"]) == (
                200,
                f"/{number}",
                theirs,
            )
        assert sorted(connection.dialled for connection in (await node.status()).connections) == [False, True]


async def test_we_outlast_its_leak_of_stream_credit():
    async with mixed() as (node, daemon), tcp_service(web) as port:
        ours, theirs = await node.agent("ours"), a2al.AID(await daemon.agent(port))
        used = set()
        for _ in range(250):  # a2ald never frees a stream of an unknown kind that has more bytes
            with anyio.fail_after(4):
                channel = await node._services.pool.ask(ours.aid, theirs, lambda stream: None)
                channel.write(b"a2zz and more")
                assert await channel.receive() == b""
            channel.close()
            used.add(channel.connection)
        assert len(used) == 3
        assert (await ours.fetch(theirs, "/", timeout=4)).content == b"ok"


async def test_tunnels():
    data = b"".join(pieces(10_000_000))
    async with mixed() as (node, daemon), tcp_service(echo) as port:
        ours, theirs = await open_agent(node, app=None), await daemon.agent(port)
        await ours.serve_streams(echo)
        async with ours.tunnel(theirs) as tunnel:
            assert await echoed_by(tunnel.port, data) == data
        listening = (await daemon.rest("POST", f"/tunnel/{ours.aid}", local_aid=theirs))["listen"]
        assert await echoed_by(int(listening.split(":")[1]), data) == data


async def test_denials_tokens_and_no_service():
    async with mixed() as (node, daemon), tcp_service(web) as port:
        ours, theirs, idle = await node.agent("ours"), await daemon.agent(port), await daemon.agent()
        await daemon.rest("PATCH", f"/agents/{theirs}/acl", default="deny")
        await daemon.rest("POST", f"/agents/{theirs}/acl/allow", secret="open sesame")
        for token in (None, "wrong"):
            with pytest.raises(a2al.AccessDenied):
                await ours.fetch(theirs, "/", token=token)
        assert (await ours.fetch(theirs, "/", token="open sesame")).content == b"ok"
        with pytest.raises(a2al.NotServing):
            await ours.fetch(idle, "/")

        with pytest.raises(Refused, match=r"503.*no inbound"):
            await daemon.fetch(ours.aid, local_aid=theirs)
        await ours.serve_streams(web)
        await ours.access.set_token("our secret")
        for token in ("", "wrong"):
            with pytest.raises(Refused, match=r"403.*access denied"):
                await daemon.fetch(ours.aid, local_aid=theirs, access_token=token)
        assert await daemon.fetch(ours.aid, local_aid=theirs, access_token="our secret") == (200, b"ok")


@pytest.mark.parametrize("kind", ["ethereum", "paralism"])
async def test_wallet_agents(kind):
    async with mixed("theirs") as (node, daemon), tcp_service(web) as port:
        ours = await open_agent(node, identity=a2al.MasterKey.generate(kind=kind).delegate(lifetime=3600))
        theirs = await daemon.agent(port, keys=await daemon.rest("POST", "/agents/generate", chain=kind))
        assert (await ours.fetch(theirs, "/")).content == b"ok"
        assert json.loads((await daemon.fetch(ours.aid, local_aid=theirs))[1])["caller"] == theirs


async def test_an_identity_moves_to_it_and_from_it(tmp_path):
    async with mixed() as (node, daemon), tcp_service(web) as port:
        (identity := a2al.Identity.generate()).save(tmp_path / "ours.json")
        await daemon.agent(port, keys=json.loads((tmp_path / "ours.json").read_text()))
        assert (await (await node.agent("caller")).fetch(identity.aid, "/")).content == b"ok"

        theirs = await daemon.agent()
        (tmp_path / "theirs.json").write_text(
            json.dumps(await daemon.rest("GET", f"/agents/{theirs}/export"))
        )
        await daemon.rest("DELETE", f"/agents/{theirs}")
        moved = await open_agent(node, identity=a2al.Identity.load(tmp_path / "theirs.json"))
        await moved.rotate(moved.identity)
        assert (await daemon.fetch(theirs))[0] == 200


async def test_two_daemons_find_each_other_through_our_node_alone():
    async def fetched():
        with suppress(Refused):
            return await second.fetch(server)

    async with local_node() as node, tcp_service(web) as port, daemon_at(node.address) as first:
        server = await first.agent(port)
        async with daemon_at(node.address) as second:
            assert await until(fetched) == (200, b"ok")
            assert (await node.status()).connections == []


async def test_its_searches_see_past_two_listings_at_our_holder():
    async def all_seen():
        entries = (await daemon.rest("POST", "/discover", services=["demo.many"]))["entries"]
        seen.update(entry["aid"] for entry in entries)
        return seen == providers

    async with local_node() as node:
        providers, seen = set(), set()
        for number in range(10):
            await (agent := await node.agent(str(number))).advertise("demo.many")
            providers.add(str(agent.aid))
        async with daemon_at(node.address) as daemon:
            assert await until(all_seen)


@pytest.mark.scaled
@pytest.mark.slow
async def test_a_stalled_download_from_it_holds_memory_while_other_calls_move(scale):
    size = scale(100, 500) * 10**6
    async with mixed() as (node, daemon), tcp_service(web) as port:
        ours, theirs = await node.agent("ours"), await daemon.agent(port)
        release_free_memory()
        [idle] = await keep_calling(ours, theirs, 0, ["self"])
        async with (
            ours.http_client() as client,
            client.stream("GET", f"a2al://{theirs}/bytes/{size}") as response,
        ):
            await until(lambda: not node._services.quic.machine.connections[0].is_free)
            [peak] = await keep_calling(ours, theirs, scale(1, 60), ["self"])
            digest = hashlib.sha256()
            async for piece in response.aiter_raw():
                digest.update(piece)
        print(f"the caller grew by {peak - idle:.1f} MB")
        assert max(peak, resident_mb()) - idle < GROWTH_MAX_MB
        assert digest.hexdigest() == digest_of(size)


@pytest.mark.slow
async def test_an_unread_stream_from_it_is_stopped_once_it_blocks_another():
    async with mixed() as (node, daemon), tcp_service(web) as port:
        ours, theirs = await node.agent("ours"), await daemon.agent(port)
        async with await ours.connect(theirs) as unread, await ours.connect(theirs) as waiting:
            await unread.send(b"GET /bytes/100000000 ")
            await until(lambda: unread._stream.raw.unread > 4 * 2**20)
            await waiting.send(b"GET / ")
            assert (await read_all(waiting)).endswith(b"ok")
            with pytest.raises(a2al.ConnectionLost, match="left unread"):
                await unread.receive()


@pytest.mark.parametrize("same_port", [True, False])
async def test_we_reach_it_again_after_it_is_killed(same_port):
    async with mixed() as (node, daemon), tcp_service(web) as port:
        ours, theirs = await node.agent("ours"), await daemon.agent(port)
        await ours.fetch(theirs, "/")
        await daemon.restart(same_port=same_port)
        await until(daemon.has_joined)
        await daemon.rest("POST", f"/agents/{theirs}/publish")
        start = anyio.current_time()
        assert (await ours.fetch(theirs, "/", method="POST")).content == b"ok"
        print(f"reached again in {anyio.current_time() - start:.2f} s")


@pytest.mark.slow
async def test_an_a2ald_holds_the_heartbeats_of_a_duplicate():
    async def duplicates():
        return (await one.status()).duplicates and (await other.status()).duplicates

    async with mixed("theirs") as (one, daemon), local_node(bootstrap=daemon.address) as other:
        ours = await one.agent("ours")
        await other.agent("copy", identity=ours.identity)
        await until(duplicates)
        assert await records_at(daemon.address, node_id(ours.aid), HEARTBEAT_TYPE)
