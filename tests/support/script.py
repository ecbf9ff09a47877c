"""One script of REST and MCP calls for two daemons of either kind. It keeps every answer, by its step."""

import base64
import json
import socket
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from a2al.core import cbor
from a2al.core.identity import wallets
from a2al.core.identity.aid import AidKind
from tests.support.hosted import eventually

HI = base64.b64encode(b"hi").decode()
SEED = "07" * 32


class Side:
    """One daemon. A path is a template, filled from `names`."""

    def __init__(self, api, answers, names, **own):
        self.api, self.answers, self.names, self.own, self.headers = api, answers, names, own, {}

    def __call__(self, route, /, *, content=None, **body):
        method, template = route.split()
        path = template.replace("~", "/agents/{me}").format_map(self.names | self.own)
        sent = {"content": content} if content is not None or method == "GET" else {"json": body}
        response = self.api.request(method, path, headers=self.headers, **sent)
        answer = response.json() if response.content[:1] == b"{" else response.text
        self.answers[f"{len(self.answers)} {route}"] = response.status_code, answer
        return answer

    def tool(self, name, /, **arguments):
        answer = self._rpc("tools/call", name=name, arguments=arguments)
        result = answer.get("result", {})
        outcome = "error" if "error" in answer else "failed" if result.get("isError") else "ok"
        self.answers[f"{len(self.answers)} {name}"] = outcome, result.get("structuredContent")
        return result.get("structuredContent")

    def mine(self, name, /, **arguments):
        return self.tool(name, aid=self.own["me"], **arguments)

    def tools(self):
        return {tool["name"]: tool for tool in self._rpc("tools/list")["result"]["tools"]}

    def peek(self, path):
        return self.api.get(path.replace("~", "/agents/{me}").format_map(self.names | self.own)).json()

    def _rpc(self, method, **params):
        def post(message):
            accept = {"accept": "application/json, text/event-stream"}
            return self.api.post("/mcp/", json={"jsonrpc": "2.0", **message}, headers=accept | self.headers)

        if "mcp-session-id" not in self.headers:
            hello = {
                "protocolVersion": "2025-06-18",
                "capabilities": {},
                "clientInfo": {"name": "x", "version": "1"},
            }
            self.headers["mcp-session-id"] = post({"id": 0, "method": "initialize", "params": hello}).headers[
                "mcp-session-id"
            ]
            post({"method": "notifications/initialized"})
        return json.loads(
            post({"id": len(self.answers) + 1, "method": method, "params": params}).text.split("data:", 1)[1]
        )


@contextmanager
def service(side):
    """It asks its daemon who is calling."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            side.names["port"] = self.client_address[1]
            body = side("GET /sessions/{port}")["caller_aid"].encode() if self.path == "/who" else b"hello"
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def play(first, second, *, token=None):
    """Return the answers, and the tools that are offered."""
    answers, names = {}, {}
    a, b = Side(first, answers, names), Side(second, answers, names)
    a.headers |= {"authorization": f"Bearer {token}"} if token else {}
    eventually(lambda: all(side.peek("/status")["dht_peers"] for side in (a, b)))
    with service(b) as address:
        for part in (
            node,
            wallets_and_keys,
            agents,
            finding,
            calling,
            access,
            notes,
            chat,
            rooms,
            events,
            endings,
        ):
            part(a, b, names, address)
    return answers, a.tools()


def node(a, b, names, address):
    for route in ("GET /health", "GET /status", "GET /config", "GET /nowhere", "PUT /health"):
        b(route)
    a("POST /discover", content=b"{")
    a.tool("a2al_status")
    a.tool("a2al_status", surplus=1)
    a.tool("no_such_tool")
    a("POST /mcp/call", tool="a2al_status", args={})
    a("POST /mcp/call", tool="no_such_tool", args={})
    a("POST /mcp/call", tool="a2al_agent_get", args={"aid": "junk"})


def wallets_and_keys(a, b, names, address):
    times = {"issued_at": int(time.time()), "expires_at": 0}
    a("POST /agents/generate", chain="dogecoin")
    paralism = a("POST /agents/generate", chain="paralism")["paralism_private_key_hex"]
    a("POST /agents/paralism/proof", paralism_private_key_hex=paralism, **times)
    a.tool("a2al_agents_generate_ethereum")
    for is_rest in (True, False):
        wallet = a("POST /agents/generate")

        def call(route, tool, is_rest=is_rest, **arguments):
            return a(f"POST /agents/ethereum/{route}", **arguments) if is_rest else a.tool(tool, **arguments)

        secret, grant = (
            wallet["ethereum_private_key_hex"],
            {"agent": wallet["aid"], "operational_private_key_seed_hex": SEED},
        )
        call("proof", "a2al_ethereum_proof", ethereum_private_key_hex=secret, **times)
        message = call("delegation-message", "a2al_ethereum_delegation_message", **grant, **times)["message"]
        for text in ("something else", message):
            signature = wallets.sign(AidKind.ETHEREUM, bytes.fromhex(secret), text).hex()
            call(
                "register",
                "a2al_ethereum_register",
                eth_signature_hex=signature,
                service_tcp="",
                **grant,
                **times,
            )
        a.tool("a2al_agent_delete", aid=wallet["aid"])


def agents(a, b, names, address):
    keys = b.tool("a2al_identity_generate")
    fields = {name: keys[name] for name in ("operational_private_key_hex", "delegation_proof_hex")}
    b.own["me"] = names["b"] = b.tool("a2al_agent_register", **fields)["aid"]
    a.own["me"] = names["a"] = a("POST /agents", **a("POST /identity/generate"))["aid"]
    b("POST /agents", **fields)
    b("PATCH ~", service_tcp=address, operational_private_key_hex=fields["operational_private_key_hex"])
    b("PATCH ~", service_tcp="127.0.0.1:1/path")
    b.mine("a2al_agent_patch", service_tcp=address)
    b("PATCH ~/acl", default="public")  # which a2ald's agents are from the start, and ours are not
    a("POST ~/publish")
    b.mine("a2al_agent_publish")
    for route in ("POST ~/heartbeat", "GET ~/export", "GET /agents", "GET /agents/junk", "GET /agents/{b}"):
        a(route)
    b("GET ~/probe")
    for tool in ("a2al_agent_heartbeat", "a2al_agent_probe", "a2al_agent_get"):
        b.mine(tool)
    b.tool("a2al_agents_list")


def finding(a, b, names, address):
    listing = {
        "name": "Bob",
        "brief": "b",
        "protocols": ["http"],
        "tags": ["t"],
        "meta": {"k": "v"},
        "ttl": 3600,
    }
    b("POST ~/services", services=["demo.one"], **listing)
    b.mine("a2al_service_register", services=["demo.two"], **listing)
    b("POST ~/services", services=["demo.big"], name="x" * 600)
    b("POST ~/records", rec_type=5, payload_base64=base64.b64encode(cbor.encode({1: 1})).decode(), ttl=600)
    b("POST ~/records", rec_type=99, payload_base64=HI, ttl=600)
    b.mine("a2al_agent_publish_record", rec_type=6, payload_base64="oA==", ttl=600)
    assert a("POST /discover", services=["demo.one", "demo.two"], filter={"tags": ["t"]})["entries"]
    assert not a("POST /discover", services=["demo.one"], filter={"protocols": ["mcp"]})["entries"]
    a("POST /discover")
    assert a.tool("a2al_discover", services=["demo.two"])["entries"]
    assert a("GET /resolve/{b}/records?type=2")["records"][0]["profile"]["skills"]
    b("POST ~/profile", name="Bob", brief="b", skills=["s"], card_hash="11" * 32)
    b("GET ~")
    a("POST /resolve/{b}")
    a.tool("a2al_resolve", aid=names["b"])
    assert a.tool("a2al_resolve_records", aid=names["b"], type=5)["records"]
    names["nobody"] = a.api.post("/identity/generate").json()["aid"]
    a("POST /resolve/{nobody}")
    b("DELETE ~/profile")
    b("DELETE ~/services/demo.one")
    b.mine("a2al_service_unregister", service="demo.two")


def calling(a, b, names, address):
    assert (
        base64.b64decode(a("POST /fetch/{b}", path="/who", local_aid=names["a"])["body"]).decode()
        == names["a"]
    )
    assert a("GET /aid/{b}/who") == a.peek("/status")["node_aid"]
    a("POST /fetch/{b}", headers={"x": "not a list"})
    b("POST /fetch/{a}")
    b("GET /sessions/1")
    for opened in (a("POST /connect/{b}")["tunnel"], a.tool("a2al_connect", remote_aid=names["b"])["tunnel"]):
        assert _through(opened).endswith(b"hello")
    tunnel = a("POST /tunnel/{b}", local_aid=names["a"], idle_timeout_sec=-1)
    assert _through(tunnel["listen"]).endswith(b"hello")
    a("POST /tunnel/{b}", local_port=int(address.split(":")[1]))
    names["tunnel"] = tunnel["id"]
    assert a("GET /tunnel/{tunnel}")["bytes_down"]
    a("GET /tunnel")
    a.tool("a2al_tunnel_list")
    for _ in range(2):
        a("DELETE /tunnel/{tunnel}")
    a.tool("a2al_tunnel_close", tunnel_id=a.tool("a2al_tunnel_open", remote_aid=names["b"])["id"])
    names["tunnel"] = a("POST /tunnel/{b}")["id"]
    a("POST /tunnel/{tunnel}/reset")


def _through(address):
    with socket.create_connection(("127.0.0.1", int(address.split(":")[1])), 30) as tcp:
        tcp.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with tcp.makefile("rb") as reply:
            return reply.read(len(b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello"))


def access(a, b, names, address):
    b("PATCH ~/acl", default="deny")
    b("PATCH ~/acl", default="maybe")
    a("POST /fetch/{b}", local_aid=names["a"])
    assert a("POST /tunnel/{b}", local_aid=names["a"])["allowed"] is False
    names["secret"] = b("POST ~/acl/allow", secret="open sesame")["id"]
    assert a("POST /fetch/{b}", local_aid=names["a"], access_token="open sesame")["status"] == 200
    b("POST ~/acl/allow", aid=names["a"])  # which the secret has enrolled
    names["denial"] = b("POST ~/acl/deny", aid=names["nobody"])["id"]
    b("POST ~/acl/allow", aid=a.peek("/status")["node_aid"])
    b("DELETE ~/acl/allow/{secret}")
    b("GET ~/acl")
    for _ in range(2):
        b("DELETE ~/acl/deny/{denial}")
    b("PATCH ~/acl", default="public")


def notes(a, b, names, address):
    a("POST ~/mailbox/send", recipient=names["b"], msg_type=1, body_base64="not base64")
    a("POST ~/mailbox/send", recipient=names["b"], msg_type=1, body_base64=HI)
    eventually(lambda: b.peek("~/mailbox")["messages"])
    b("GET ~/mailbox")
    b("GET /status")
    b.mine("a2al_mailbox_list")
    assert b("POST ~/mailbox/poll")["messages"][0]["body_base64"] == HI
    a.mine("a2al_mailbox_send", recipient=names["b"], msg_type=3, body_base64="aGV5")
    eventually(lambda: b.peek("~/mailbox")["messages"])
    assert len(b.mine("a2al_mailbox_poll")["messages"]) == 1


def chat(a, b, names, address):
    def sees(side, state, count=1):
        eventually(lambda: len(side.peek("~/chat/contacts")[state]) == count)

    to_a, to_b = {"peer": names["a"]}, {"peer": names["b"]}
    a("POST ~/chat/send", text="too soon", **to_b)
    a("POST ~/chat/request", **to_a)
    b("POST ~/chat/accept", **to_a)
    for ask, refuse in [
        (lambda: a("POST ~/chat/request", note="hello", **to_b), lambda: b("POST ~/chat/refuse", **to_a)),
        (lambda: a.mine("chat_request", **to_b), lambda: b.mine("chat_refuse", **to_a)),
        (
            lambda: a.mine("chat_request", **to_b),
            lambda: b.mine("chat_accept", **to_a) and b.mine("chat_remove", **to_a),
        ),
    ]:
        ask()
        sees(b, "in_pending")
        a.mine("chat_contacts")
        b("GET ~/chat/contacts")
        refuse()
        sees(a, "out_pending", 0)
        sees(a, "friends", 0)
    a.mine("chat_request", **to_b)
    sees(b, "in_pending")
    b("POST ~/chat/accept", **to_a)
    sees(a, "friends")
    a("POST ~/chat/send", **to_b)
    a("POST ~/chat/send", text="x" * 17_000, **to_b)
    names["object"] = a("POST ~/cas?name=a.txt", content=b"the bytes")["object_id"]
    a("POST ~/chat/send", object_id=names["object"], name="b.txt", **to_b)
    a.mine("chat_send", text="one", **to_b)
    eventually(lambda: b.peek("~/chat/contacts")["unread"] == 2)
    b("GET ~/chat/contacts")
    newest = b("GET ~/chat/peers/{a}?limit=1")
    assert (newest["entries"][0]["body"], newest["has_older"], newest["total"]) == ("one", True, 2)
    oldest = b.mine("chat_read", after_seq=0, limit=1, **to_a)
    assert (oldest["entries"][0]["name"], oldest["has_more"]) == ("b.txt", True)
    b("GET ~/chat/peers/{a}?limit=0")
    assert b.mine("chat_mark_read", scanned_to=oldest["scanned_to"], **to_a)["unread_count"] == 1
    assert b("POST ~/chat/mark-read", **to_a)["unread_count"] == 0
    assert b("GET ~/cas/{object}") == a("GET /aid/{a}/cas/{object}") == "the bytes"
    b("GET ~/cas/junk")


def rooms(a, b, names, address):
    room = {"group_id": (made := a.mine("group_create", title="Plans"))["group_id"]}
    names["room"] = made["group_id"]
    assert a.mine("group_get_link", **room)["link"] == made["link"]
    a.mine("group_invite", target_aid=names["b"], **room)
    said = a.mine("group_append", body=HI, to=[names["b"]], **room)["entry_id"]
    assert b.mine("group_join", link=made["link"], inviter_aid=names["a"])["is_member"]
    put = a.mine("group_object_put", body_base64=HI, name="hi.txt")
    a("POST ~/groups/{room}/append", object_id=put["object_id"])
    a("POST ~/groups/{room}/append", text="plain")
    a.mine(
        "group_retract", entry_id=a.mine("group_append", body=HI, reply_to=said, **room)["entry_id"], **room
    )
    b.mine("group_sync", peer_aid=names["a"], **room)
    eventually(lambda: b.peek("~/groups/{room}/entries")["entries"][-1]["kind"] == "retract")
    for kind in ("meta", "invite", "file", "retract"):
        assert len(b.mine("group_read", kind=kind, **room)["entries"]) == 1
    [mention] = b.mine("group_read", to=names["b"], **room)["entries"]
    assert (mention["id"], mention["body"]) == (said, HI)
    assert b("GET ~/groups/{room}/entries?limit=1")["has_more"]
    for tool in ("group_head", "group_members"):
        b.mine(tool, **room)
    b.mine("group_list")
    assert b.mine("group_mark_read", seq=mention["seq"], **room)["advanced"]
    for route in ("GET ~/groups", "GET ~/groups/{room}", "GET ~/groups/junk", "GET ~/groups/" + "0" * 64):
        a(route)
    assert a.mine("group_object_locate", object_id=put["object_id"])["status"] == "available"
    assert b.mine("group_object_locate", object_id="0" * 64)["status"] == "expired"
    assert b.mine("group_object_get", object_id=put["object_id"])["size"] == 2
    a("POST ~/groups/{room}/leave")


def events(a, b, names, address):
    found = [event for side in (a, b) for event in side.mine("a2al_events_poll", after_seq=0)["events"]]
    for kind, event in sorted({event["type"]: event for event in found}.items()):
        a.answers[f"event {kind}"] = "ok", event
    b("GET ~/events?after_seq=1")
    with b.api.stream("GET", f"/agents/{names['b']}/events?types=chat.received&last_event_id=1") as one:
        with b.api.stream("GET", "/events?types=chat.received") as every:
            a.mine("chat_send", peer=names["b"], text="live")
            a.answers["0 GET /events"] = every.headers["content-type"], _frames(every, "chat.received")
        headers = [one.headers[name] for name in ("content-type", "cache-control", "x-accel-buffering")]
        a.answers["0 GET ~/events"] = headers, _frames(one, "chat.received")


def _frames(response, last):
    """Each frame by its fields' names, in order, and its type."""
    frames, frame = {}, {}
    for line in response.iter_lines():
        if line:
            name, value = line.split(": ", 1)
            frame[name] = json.loads(value) if name == "data" and frame["event"] != "pending" else value
            continue
        frames[" ".join([*frame, frame.get("event", "")])], frame, event = frame, {}, frame.get("event")
        if event == last:
            break
    return frames


def endings(a, b, names, address):
    b("POST ~/groups/{room}/leave")
    a("POST ~/chat/remove", peer=names["b"])
    a("POST ~/chat/block", peer=names["b"])
    b.mine("chat_block", peer=names["a"])
    for _ in range(2):
        a("DELETE ~")
