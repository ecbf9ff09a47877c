"""The official MCP client, against a server in our own program and against proxies to a shared host."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server.transport_security import TransportSecuritySettings

import a2al.mcp
from a2al._host import process
from tests.support.agents import local_node, open_agent
from tests.support.hosted import ENV, ON_LOOPBACK

pytestmark = [pytest.mark.anyio, pytest.mark.sealed]

MESSAGING = """generate_invite add_contact list_contacts send_message get_messages mark_processed
defer_messages list_incoming_messages"""


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content[0].text
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def bodies(client, **options):
    return [message["body"] for message in (await call(client, "get_messages", **options))["messages"]]


async def statuses(client):
    return [message["status"] for message in (await call(client, "list_incoming_messages"))["messages"]]


# On trio, the SDK's legacy client leaves generators unclosed.
@pytest.mark.parametrize(
    ("mode", "anyio_backend"), [("auto", "trio"), ("auto", "asyncio"), ("legacy", "asyncio")]
)
async def test_the_tools_are_served_over_a_node_of_ones_own(mode, anyio_backend):
    async with local_node() as node, a2al.mcp.open_server(node) as server:
        bob, operator, desk = await open_agent(node), await node.agent("operator"), await node.agent("desk")
        await desk.access.allow(operator.aid)
        security = TransportSecuritySettings(allowed_hosts=[str(desk.aid)])
        await desk.serve(server.streamable_http_app(transport_security=security))
        async with (
            operator.http_client() as http,
            Client(streamable_http_client(f"a2al://{desk.aid}/mcp", http_client=http), mode=mode) as client,
        ):
            assert len((await client.list_tools()).tools) == 58
            fetched = await call(
                client, "a2al_fetch", remote_aid=str(bob.aid), path="/x?y", local_aid="operator"
            )
            assert json.loads(fetched["text"])["caller"] == str(operator.aid)
            for tool, arguments, cause in [
                ("a2al_agent_patch", {"service_tcp": "127.0.0.1:9"}, "has a service already"),
                ("group_object_put", {"path": "/etc/hostname"}, "takes no paths"),
                ("chat_send", {"peer": str(desk.aid), "text": "hi"}, "not_friends"),
            ]:
                result = await client.call_tool(tool, {"aid": str(bob.aid), **arguments})
                assert result.is_error and cause in result.content[0].text
            with pytest.raises(MCPError, match="takes aid; not 'surplus'"):
                await client.call_tool("a2al_agent_get", {"aid": "bob", "surplus": 1})


async def test_the_tools_end_their_own_services_and_never_the_programs():
    async def silent(stream):
        pass

    async with local_node() as node:
        identity = a2al.Identity.generate()
        await node.agent(str(identity.aid))  # the library allows a name that is another's AID
        ada, ben = await node.agent("ada", identity=identity), await node.agent("ben")
        async with a2al.mcp.open_server(node) as server, Client(server) as client:
            assert (await call(client, "a2al_agent_get", aid=str(ada.aid)))["name"] == "ada"
            for name in ("ada", "ben"):
                await call(client, "a2al_agent_patch", aid=name, service_tcp="127.0.0.1:9")
            await ben.stop_serving()
            await ben.serve_streams(silent)
            await call(client, "a2al_agent_patch", aid="ben", service_tcp="")
        await ada.serve_streams(silent)
        with pytest.raises(a2al.AlreadyServing):
            await ben.serve_streams(silent)


async def test_a_message_is_handed_out_once_unless_it_is_deferred(tmp_path):
    async with local_node() as far:
        bob = await far.agent("bob")
        async with local_node(tmp_path, bootstrap=far.address) as node:
            me = await node.agent("me")
            async with a2al.mcp.open_server(node, messaging=me) as server, Client(server) as client:
                assert [tool.name for tool in (await client.list_tools()).tools] == MESSAGING.split()
                for text in ("one", "two", "x" * 300):
                    await (await bob.notes.send(me.aid, text)).wait()
                one, two = (await call(client, "get_messages", limit=2))["messages"]
                assert (one["body"], one["from"], one["is_contact"]) == ("one", str(bob.aid), False)
                sent = await call(
                    client, "send_message", to=one["from"], text="ok", reply_to_wire_id=one["wire_id"]
                )
                answer = await bob.inbox.receive(reply_to=one["wire_id"])
                assert (answer.id, answer.text) == (sent["wire_id"], "ok")
                assert (await client.call_tool("send_message", {"to": "Nobody", "text": "hi"})).is_error
                empty = await client.call_tool("send_message", {"to": one["from"], "text": ""})
                assert empty.is_error and empty.content[0].text.startswith("bad argument: `text`")
                with pytest.raises(MCPError, match="not 'aid'"):
                    await client.call_tool("list_contacts", {"aid": str(bob.aid)})
        async with local_node(tmp_path, bootstrap=far.address) as node:
            async with (
                a2al.mcp.open_server(node, messaging=await node.agent("me")) as server,
                Client(server) as client,
            ):
                assert await statuses(client) == ["handed_out", "handed_out", "new"]
                assert [await bodies(client), await bodies(client)] == [["x" * 300], []]
                done = await call(client, "mark_processed", wire_ids=[one["wire_id"], "unknown"])
                assert done == {"processed": [one["wire_id"]], "not_in_inbox": ["unknown"]}
                await call(client, "defer_messages", wire_ids=[two["wire_id"]], delay_seconds=3600)
                assert await statuses(client) == ["deferred", "handed_out"]
                await call(client, "defer_messages", wire_ids=[two["wire_id"]])
                assert await bodies(client) == ["two"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_proxies_share_one_host_from_invite_to_reply(anyio_backend, tmp_path):
    async def proxy(mode, agent, work):
        arguments = ["-m", "a2al", "mcp", "--data-dir", str(tmp_path), *ON_LOOPBACK, "--agent", agent]
        parameters = StdioServerParameters(command=sys.executable, args=arguments, env=ENV)
        async with Client(parameters, mode=mode) as clients[work]:
            ready[work].set()
            await finished.wait()

    async def collect(client, into):
        while sum(map(len, shares)) < 20:
            into += await bodies(client, limit=1, wait_seconds=0.2)

    roles = [("auto", "ada", "new"), ("legacy", "ada", "old"), ("auto", "ben", "other")]
    clients, ready, finished = {}, {work: anyio.Event() for *_, work in roles}, anyio.Event()
    try:
        async with anyio.create_task_group() as group:
            for role in roles:
                group.start_soon(proxy, *role)  # at once, so that each starts a host and one of those wins
            for event in ready.values():
                await event.wait()
            new, old, ben = (clients[work] for work in ready)
            assert (new.protocol_version, old.protocol_version) == ("2026-07-28", "2025-11-25")
            for ada in (new, old):
                invite = (await call(ada, "generate_invite", name="Ben"))["invite"]
                assert (await call(ben, "add_contact", invite=invite, name="Ada"))["state"] == "mutual"
                asked = await call(ada, "send_message", to="ben", text="Lunch? Or dinner?")
                [question] = (await call(ben, "get_messages", wait_seconds=30))["messages"]
                assert (question["from"], question["wire_id"]) == ("Ada", asked["wire_id"])
                await call(
                    ben,
                    "send_message",
                    to="Ada",
                    text="Yes",
                    reply_to_wire_id=question["wire_id"],
                    reply_to_sentence=2,
                )
                [answer] = (await call(ada, "get_messages", wait_seconds=30))["messages"]
                assert (answer["body"], answer["reply_to"]) == (
                    "Yes",
                    {"wire_id": asked["wire_id"], "sentence": 2},
                )
            shares = [], []
            async with anyio.create_task_group() as readers:
                for client, share in zip((new, old), shares, strict=True):
                    readers.start_soon(collect, client, share)
                for number in range(20):
                    await call(ben, "send_message", to="Ada", text=str(number))
            assert sorted(map(int, shares[0] + shares[1])) == list(range(20))
            first = await anyio.to_thread.run_sync(process.stop, tmp_path)
            assert await bodies(old) == []  # from a host that it has started again
            finished.set()
        assert (await anyio.to_thread.run_sync(process.find, tmp_path)).pid != first.pid
    finally:
        process.stop(tmp_path)
    assert process.find(tmp_path) is None


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("says", "status", "cause"),
    [({"version": "99"}, 0, "They work together"), ({"contract": 99}, 1, "Run `a2al stop`")],
)
async def test_a_proxy_compares_itself_with_the_host_first(says, status, cause, anyio_backend, tmp_path):
    class OtherRelease(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path.partition("?")[0])
            proof = process.proof("token", api, self.path.partition("=")[2])
            said = {"contract": process.CONTRACT, "version": a2al.__version__, "pid": 1, "proof": proof}
            body = json.dumps(said | says | {"instructions": "", "tools": []}).encode()
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    asked = []
    with HTTPServer(("127.0.0.1", 0), OtherRelease) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            api = f"http://127.0.0.1:{server.server_port}"
            (tmp_path / "host.json").write_text(json.dumps({"api": api, "token": "another"}))
            assert process.find(tmp_path) is None  # since whoever has the port cannot show that token
            (tmp_path / "host.json").write_text(json.dumps({"api": api, "token": "token"}))
            command = [sys.executable, "-m", "a2al", "mcp", "--data-dir", tmp_path]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=ENV)
        finally:
            server.shutdown()
    assert (done.returncode, done.stdout, done.stderr.count(cause)) == (status, "", 1)
    assert set(asked) == ({"/host"} if status else {"/host", "/host/tools"})
