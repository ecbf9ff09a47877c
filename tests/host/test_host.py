"""The host's port: who may use it, what it keeps from peers, and what it remembers."""

import base64
import json
import shutil
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anyio
import httpx2
import pytest

from a2al import Identity
from a2al._host import process, server
from a2al._host.host import open_host
from a2al._host.settings import HostSettings
from a2al._host.web.app import open_app
from tests.support.agents import local_node
from tests.support.hosted import A2AL, ENV, ON_LOOPBACK, eventually, hosted
from tests.support.other_user import other_user

pytestmark = pytest.mark.sealed


class Service(BaseHTTPRequestHandler):
    """It answers with the request, and with whatever headers `X-Answer` asks for; or with `X-Raw`."""

    def do_GET(self):
        if raw := self.headers.get("x-raw"):
            self.wfile.write(raw.replace("|", "\r\n").encode())
            return
        sent = self.rfile.read(int(self.headers.get("content-length", 0)))
        seen = {
            "path": self.path,
            "headers": {k.lower(): v for k, v in self.headers.items()},
            "body": sent.decode(),
        }
        body = bytes(int(self.path[7:])) if self.path.startswith("/bytes/") else json.dumps(seen).encode()
        self.send_response_only(200)
        for name, value in {
            "content-length": len(body),
            **json.loads(self.headers.get("x-answer", "{}")),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


@pytest.fixture(scope="module")
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.handle_error = lambda *_: None  # a caller may stop reading
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def api(tmp_path_factory, service):
    with hosted(tmp_path_factory.mktemp("host") / "data") as api:
        api.bob = api.agent("bob", service_tcp=service, public=True)
        yield api


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/status", {"host": "localhost:2121"}, 200),
        ("/status", {"host": "rebound.example:2121"}, 400),
        ("/status", {"host": "127.0.0.1.rebound.example"}, 400),
        ("/status", {"origin": "{url}", "sec-fetch-site": "same-origin"}, 200),
        ("/status", {"origin": "http://127.0.0.1:1"}, 403),
        ("/status", {"origin": "null"}, 403),
        ("/status", {"sec-fetch-site": "same-site"}, 403),
        ("/mcp/", {"origin": "https://other.example"}, 403),
        ("/status", {"x-forwarded-for": "198.51.100.1"}, 401),
        ("/aid/{bob}/", {"x-forwarded-for": "198.51.100.1"}, 401),
        ("/aid/{bob}/", {"origin": "https://other.example"}, 403),
        ("/status", {"x-forwarded-for": "198.51.100.1", "authorization": "Bearer wrong"}, 401),
        (
            "/status",
            {"x-forwarded-for": "198.51.100.1", "host": "a.example", "authorization": "Bearer {token}"},
            200,
        ),
        ("/agents/bob/export", {}, 401),
        ("/agents/bob/export", {"authorization": "Bearer {token}"}, 200),
    ],
)
def test_who_may_use_the_api(api, path, headers, status):
    names = {"url": api.url, "token": api.token, "bob": api.bob}
    headers = {name: value.format_map(names) for name, value in headers.items()}
    assert api.get(path.format_map(names), headers=headers).status_code == status


@pytest.mark.anyio
@pytest.mark.parametrize("caller", ["192.0.2.7", "127.0.0.1"])
async def test_a_caller_from_afar_or_whose_user_cannot_be_told_needs_the_token(caller):
    async with (
        local_node() as node,
        open_host(node, HostSettings(token="secret"), None) as host,
        open_app(host) as app,
        httpx2.AsyncClient(
            transport=httpx2.ASGITransport(app, client=(caller, 1)), base_url="http://localhost"
        ) as client,
    ):
        for path in ("/health", "/mcp/", "/events", f"/aid/{node.address}/"):
            assert (await client.get(path)).status_code == 401
        assert (await client.get("/health", headers={"authorization": "Bearer secret"})).is_success


def test_another_user_of_the_machine_needs_the_token(api):
    def statuses(*routes, header="content-type: application/json"):
        requests = [f"{route} HTTP/1.1\r\nhost: localhost\r\n{header}\r\n\r\n" for route in routes]
        return {line.split()[1] for line in as_other_user(api.base_url.port, *requests)}

    as_other_user = other_user()
    guarded = ["DELETE /agents/bob", "POST /mcp/", "POST /mcp/call", f"GET /aid/{api.bob}/", "GET /events"]
    assert statuses(*guarded, "GET /agents/bob/events", "GET /host/changes", "GET /config") == {"401"}
    assert statuses("GET /", "GET /page/static/token.js") == {"200"}  # the page, which asks for the token
    assert statuses("GET /agents/bob", header=f"authorization: Bearer {api.token}") == {"200"}
    assert api.rest("GET", "/agents/bob")["aid"] == api.bob


@pytest.mark.limit("A request to the API")
@pytest.mark.parametrize(
    ("content", "media_type", "status", "code"),
    [
        (b"{}", "text/plain", 415, "unsupported_media_type"),
        (b"[]", "application/json", 400, "invalid_json"),
        (b"[" * 100_000, "application/json", 400, "invalid_json"),
        (b'{"services": "' + b"x" * 2**20 + b'"}', "application/json", 400, "too_large"),
        (b'{"services": ["\\ud800"]}', "application/json", 400, "invalid_json"),
        (b'\xef\xbb\xbf{"services": ["a"]}', "application/json; charset=utf-8", 200, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_bodies(api, content, media_type, status, code):
    response = api.post("/discover", content=content, headers={"content-type": media_type})
    assert response.status_code == status
    assert code is None or response.json()["code"] == code


def test_an_error_has_a_code_and_the_limit(api):
    body = {"recipient": api.bob, "body_base64": base64.b64encode(bytes(65_537)).decode()}
    refusal = api.post("/agents/bob/mailbox/send", json=body).json()
    assert (refusal["error"], refusal["code"], refusal["limit"]) == (
        "mailbox send failed",
        "too_large",
        65_536,
    )
    stranger = {"peer": str(Identity.generate().aid), "text": "hi"}
    assert api.post("/agents/bob/chat/send", json=stranger).json()["code"] == "not_a_contact"


@pytest.mark.parametrize(
    "route",
    [
        "GET /update/status",
        "POST /update/apply",
        "PUT /agents/bob/wake",
        "POST /agents/bob/wake/test",
        "POST /demo/start",
        "GET /debug/store",
        "PATCH /node/remote-admin",
        "GET /node/address-book",
        "PATCH /config",
        "GET /config/schema",
    ],
)
def test_what_is_left_out_says_so(api, route):
    response = api.request(*route.split())
    assert (response.status_code, "leaves out" in response.json()["detail"]) == (501, True)


def test_the_gateway_carries_a_request_and_nothing_of_ours(api):
    ours = {"cookie": "session=1", "authorization": f"Bearer {api.token}", "x-mine": "kept"}
    answer = {
        "set-cookie": "a=b",
        "access-control-allow-origin": "*",
        "content-security-policy": "default-src *",
    }
    response = api.post(
        f"/aid/{api.bob}/a%2Fb/c?x=%26", content=b"sent", headers=ours | {"x-answer": json.dumps(answer)}
    )
    seen = response.json()
    assert (seen["path"], seen["body"], seen["headers"].keys() & ours.keys()) == (
        "/a%2Fb/c?x=%26",
        "sent",
        {"x-mine"},
    )
    assert not {"set-cookie", "access-control-allow-origin"} & response.headers.keys()
    policies = response.headers.get_list("content-security-policy")
    assert policies[-1].startswith("sandbox") and "allow-same-origin" not in policies[-1]
    assert api.get("/aid/junk/").json()["error"] == "bad aid address"


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("/login?a=1", "/login?a=1"),
        ("next", "/a/next"),
        ("../../../../agents", "/agents"),
        ("%2e%2e/%2e%2e/%2e%2e/agents", None),
        ("http://127.0.0.1:2121/agents", None),
        ("//other.example/", None),
    ],
)
def test_a_redirect_stays_within_the_agent(api, given, kept):
    response = api.get(f"/aid/{api.bob}/a/b", headers={"x-answer": json.dumps({"location": given})})
    assert response.headers.get("location") == (kept and f"/aid/{api.bob}{kept}")


def test_a_peers_broken_answer_is_no_fault_of_the_gateways(api):
    def get(raw):
        return api.get(f"/aid/{api.bob}/", headers={"x-raw": f"HTTP/1.1 {raw}"})

    assert get("999 What|content-length: 0||").json()["code"] == "bad_response"
    assert get("200 OK|content-length: 1|transfer-encoding: chunked||2|ab|0||").text == "ab"
    with pytest.raises(httpx2.RemoteProtocolError):
        get("200 OK|transfer-encoding: chunked||2|ab|")
    assert "Traceback" not in api.folder.with_suffix(".log").read_text()


@pytest.mark.limit("A fetch through the API")
def test_a_fetch_is_cut_and_the_gateway_is_not(api):
    cut = api.tool("a2al_fetch", remote_aid=api.bob, path=f"/bytes/{(size := 4 * 2**20) + 1}")
    assert (len(base64.b64decode(cut["body"])), cut["truncated"]) == (size, True)
    assert len(api.get(f"/aid/{api.bob}/bytes/{size + 1}").content) == size + 1
    connections = api.rest("GET", "/host/connections")["connections"]
    assert (api.bob, "local") in {(one["remote_aid"], one["path"]) for one in connections}
    text = api.tool("a2al_fetch", remote_aid=api.bob, method="post", body_text="é", headers={"X-A": ["1"]})[
        "text"
    ]
    assert (json.loads(text)["body"], json.loads(text)["headers"]["x-a"]) == ("é", "1")


def test_the_api_cannot_be_an_agents_service(api):
    assert "this API" in api.patch("/agents/bob", json={"service_tcp": api.url}).json()["detail"]
    assert api.rest("GET", "/agents/bob/probe")["service_tcp_ok"]


@pytest.mark.limit("Tunnels of a host")
def test_an_unused_tunnel_closes_and_there_are_only_so_many(api):
    idle = api.rest("POST", f"/tunnel/{api.bob}", idle_timeout_sec=1)
    eventually(lambda: not api.rest("GET", "/tunnel")["tunnels"])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(idle["listen"].split(":")[1])))
    ids = [api.rest("POST", f"/tunnel/{api.bob}")["id"] for _ in range(256)]
    assert api.post(f"/tunnel/{api.bob}").json()["limit"] == 256
    for id in ids:
        api.rest("DELETE", f"/tunnel/{id}")


def test_tools_stay_inside_the_files_folder(api, tmp_path):
    def refusal(tool, **arguments):
        return (
            api.post("/mcp/call", json={"tool": tool, "args": {"aid": "bob", **arguments}})
            .json()
            .get("error")
        )

    (files := api.folder / "files").joinpath("a.txt").write_text("inside")
    (outside := tmp_path / "secret").write_text("outside")
    (files / "link").symlink_to(outside)
    (files / "loop").symlink_to("loop")
    put = api.tool("group_object_put", aid="bob", path="a.txt")
    assert "No such file" in refusal("group_object_put", path="~nobody-here/x")
    for path in (str(outside), "../node.db", "link", "~/x", "loop", "loop/../link"):
        assert refusal("group_object_put", path=path) == "path outside files_root"
        assert refusal("chat_send", peer=api.bob, path=path) == "path outside files_root"
        assert refusal("group_object_get", object_id=put["object_id"], dest=path) == "path outside files_root"
    got = api.tool("group_object_get", aid="bob", object_id=put["object_id"], dest="new/")
    assert (got["path"], outside.read_text()) == (str(files / "new" / api.bob / "a.txt"), "outside")
    copy = api.tool("group_object_put", aid="bob", body_base64="aGk=", name="b.txt")
    shutil.rmtree(files)
    assert api.tool("group_object_get", aid="bob", object_id=copy["object_id"])["path"] == str(
        files / "received" / api.bob / "b.txt"
    )


def test_an_object_is_sent_as_a_download(api):
    put = api.post("/agents/bob/cas", params={"name": "../a.html"}, content=b"<script>").json()
    response = api.get(f"/agents/bob/cas/{put['object_id']}")
    assert (put["name"], response.content, response.headers["etag"]) == (
        "a.html",
        b"<script>",
        f'"{put["object_id"]}"',
    )
    assert response.headers["content-disposition"].startswith("attachment")
    assert response.headers["content-type"] == "application/octet-stream"
    assert api.get(f"/aid/{api.bob}/cas/{'0' * 64}").status_code == 403


def first_frames(api, path, count, **headers):
    with api.stream("GET", path, headers=headers) as response:
        lines = (line for line in response.iter_lines() if line.startswith(("id:", "event:")))
        return [next(lines) for _ in range(count)]


def legacy_session(api, path):
    """The headers for further requests in the 2025-11-25 protocol."""
    headers = {"accept": "application/json, text/event-stream"}
    client = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
    first = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
    headers["mcp-session-id"] = api.post(path, json=first, headers=headers).headers["mcp-session-id"]
    api.post(path, json={"jsonrpc": "2.0", "method": "notifications/initialized"}, headers=headers)
    return headers


def test_a_restarted_host_remembers_its_seeds_services_and_event_numbers(api, service, tmp_path):
    def note(host):
        host.rest("POST", "/agents/ada/mailbox/send", recipient=ada)

    with hosted(tmp_path / "data", "-bootstrap", api.address) as host:
        ada = host.agent("ada", service_tcp=service, public=True)
        note(host)
        host.process.kill()
    (left := tmp_path / "data" / ".upload-1").mkdir()
    with hosted(tmp_path / "data", "--files", tmp_path) as host:
        assert not left.exists()
        assert (status := host.rest("GET", "/status"))["seeds"] == [api.address] and status[
            "files_root"
        ] == str(tmp_path)
        assert eventually(lambda: api.post(f"/fetch/{ada}").json().get("status")) == 200
        note(host)
        first, second = host.tool("a2al_events_poll", aid="ada")["events"]
        resumed = first_frames(
            host, "/agents/ada/events?last_event_id=999", 2, **{"last-event-id": str(first["seq"])}
        )
        assert resumed == ["event: pending", f"id: {second['seq']}"]
        lost = first_frames(host, "/agents/ada/events?last_event_id=999", 3)
        assert lost == ["event: pending", "event: log.truncated", f"id: {first['seq']}"]
        private = {"tool": "group_object_put", "args": {"aid": "ada", "path": "data/host.json"}}
        assert host.post("/mcp/call", json=private).json()["error"] == "path outside files_root"
        address = "127.0.0.1", int(host.url.rpartition(":")[2])
        with (
            socket.create_connection(address) as stalled,
            host.stream("GET", "/events") as open_stream,
        ):
            stalled.sendall(b"POST /agents/ada/cas HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n")
            eventually(lambda: list(host.folder.glob(".upload-*")))
            host.process.send_signal(signal.SIGINT)
            open_stream.read()
            assert stalled.recv(12) == b"HTTP/1.1 503"
        assert host.process.wait() == 0
    assert "no seeds" in api.rest("GET", "/status")["hint"]
    assert not (tmp_path / "data" / "node.db-wal").exists()


def test_a_poll_waits_for_an_event_and_a_caller_that_leaves_takes_nothing(api):
    aid, take = api.agent("waiter"), {"tool": "get_messages", "args": {"wait_seconds": 60}}
    assert api.tool("a2al_events_poll", aid=aid, wait_seconds=0.01)["events"] == []
    with pytest.raises(httpx2.ReadTimeout):
        api.post("/mcp/call?messaging=waiter", json=take, timeout=0.2)
    headers, call = legacy_session(api, "/mcp/"), {"name": take["tool"], "arguments": take["args"]}
    with pytest.raises(httpx2.ReadTimeout):
        request = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call}
        api.post("/mcp/?messaging=waiter", json=request, headers=headers, timeout=0.2)
    sender = threading.Timer(0.2, lambda: api.rest("POST", "/agents/bob/mailbox/send", recipient=aid))
    sender.start()
    assert [one["type"] for one in api.tool("a2al_events_poll", aid=aid, wait_seconds=60)["events"]] == [
        "mailbox.received"
    ]
    sender.join()
    assert len(api.rest("POST", "/mcp/call?messaging=waiter", tool="get_messages")["messages"]) == 1


def test_chat_that_is_marked_read_leaves_the_inbox(api):
    def waiting():
        return api.rest("POST", "/mcp/call?messaging=reader", tool="list_incoming_messages")["messages"]

    reader = api.agent("reader")
    invite = api.rest("POST", "/mcp/call?messaging=reader", tool="generate_invite")["invite"]
    api.rest("POST", "/mcp/call?messaging=bob", tool="add_contact", args={"invite": invite})
    api.tool("chat_send", aid="bob", peer=reader, text="hello")
    assert len(eventually(waiting)) == 1
    assert api.tool("a2al_mailbox_poll", aid=reader)["messages"] == []
    api.tool("chat_mark_read", aid=reader, peer=api.bob)
    assert waiting() == []


def test_a_second_host_on_the_folder_says_why_it_cannot_run(api):
    done = subprocess.run(
        [*A2AL, "run", "--data-dir", api.folder, *ON_LOOPBACK], capture_output=True, text=True, env=ENV
    )
    assert (done.returncode, "Another node has the data folder" in done.stderr) == (3, True)
    assert api.get("/agents/bob/export", headers={"authorization": f"Bearer {api.token}"}).is_success


def test_a_name_cannot_pass_for_an_aid(api):
    def call(agent, tool, **arguments):
        return api.post(f"/mcp/call?messaging={agent}", json={"tool": tool, "args": arguments}).json()

    refused = api.post("/agents", json=api.rest("POST", "/identity/generate") | {"name": api.bob.lower()})
    assert refused.status_code == 400 and "another agent's AID" in refused.json()["detail"]
    namesake, victim = api.agent(), api.agent("victim")
    refusal = call(namesake, "send_message", to=victim, text="hi", reply_to_sentence=1)
    assert "without `reply_to_sentence`" in refusal["detail"]
    invite = call(namesake, "generate_invite")["invite"]
    assert call(victim, "add_contact", invite=invite, name=api.bob)["name"] == api.bob
    call(namesake, "send_message", to=victim, text="It is Bob")
    assert [one["from"] for one in call(victim, "get_messages", wait_seconds=30)["messages"]] == [namesake]


def test_a_token_that_no_header_can_carry_is_refused(tmp_path):
    options = server.RunOptions(tmp_path, "127.0.0.1:0", "127.0.0.1:0", token="sésame")
    with pytest.raises(ValueError, match="printable ASCII"):
        anyio.run(server.run, options, lambda host: host.stopping.set())


def test_a_host_is_started_again_once_the_last_has_let_go(tmp_path, monkeypatch):
    def launch(command, environment, log):
        statuses.append(status := None if statuses else process.IN_USE)
        return SimpleNamespace(poll=lambda: status, returncode=status)

    statuses = []
    monkeypatch.setattr(process, "_launch", launch)
    monkeypatch.setattr(process, "find", lambda folder: "found" if None in statuses else None)
    assert process.start(tmp_path, [], {}) == "found"


def test_ctrl_c_ends_a_proxy_whose_input_is_open(api):
    command = [*A2AL, "mcp", "--data-dir", api.folder, *ON_LOOPBACK]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, env=ENV
    ) as proxy:
        proxy.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert proxy.stdout.readline()
        proxy.send_signal(signal.SIGINT)
        assert proxy.wait(10) == -signal.SIGINT
    assert api.get("/health").is_success


def test_the_hosts_tunnels_are_for_its_own_user(api):
    as_other_user, lasting = other_user(), api.rest("POST", f"/tunnel/{api.bob}")
    for address in lasting["listen"], api.rest("POST", f"/connect/{api.bob}")["tunnel"]:
        assert as_other_user(address.partition(":")[2], "GET / HTTP/1.0\r\n\r\n") == ["reset"]
        assert api.get(f"http://{address}/ours").json()["path"] == "/ours"  # the one session is not used up
    api.rest("DELETE", f"/tunnel/{lasting['id']}")


def test_an_agents_tunnels_go_with_it(api):
    api.rest("POST", f"/tunnel/{api.bob}", local_aid=(aid := api.agent()), idle_timeout_sec=-1)
    api.rest("DELETE", f"/agents/{aid}")
    eventually(lambda: not api.rest("GET", "/tunnel")["tunnels"])
