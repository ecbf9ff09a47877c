"""The `a2al` command, against two real hosts."""

import base64
import hashlib
import json
import os
import plistlib
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

import a2al
from a2al._host.cli import client, command, node
from tests.support.hosted import ENV, eventually, hosted
from tests.support.reference import Reference, free_port
from tests.support.shell import CARD, HOSTILE, Shell, tcp_service

pytestmark = pytest.mark.sealed

DANGEROUS = "\x07\x9b\r\u202e"


@pytest.fixture(scope="module")
def service():
    with tcp_service() as server:
        yield server


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    top, seed = tmp_path_factory.mktemp("hosts"), f"127.0.0.1:{free_port()}"
    with ExitStack() as stack:
        first = stack.enter_context(hosted(top / "far", "--listen", seed))
        second = stack.enter_context(hosted(top / "near", "--bootstrap", seed, "--require-token"))
        yield Shell(first.folder, first), Shell(second.folder, second)


@pytest.fixture(scope="module")
def far(hosts, service):
    """It has bob, who serves anyone, and whatever agents the tests add."""
    shell = hosts[0]
    shell.aid = shell("register", "--name", "bob", "--service-tcp", service.address, "--public", "--quiet")
    return shell


@pytest.fixture(scope="module")
def near(hosts, far):
    """It demands its token, and has only ada, who is bob's contact."""
    shell = hosts[1]
    shell.aid = shell("--quiet", "agents", "new", "--name", "ada")
    assert shell.json("add", far("invite", "--aid", "bob"))["state"] == "mutual"
    return shell


@pytest.fixture
def hostless(tmp_path):
    return Shell(tmp_path / "none")


def assert_harmless(text):
    assert "[red]x[/]" in text and "\\u202e" in text
    assert not set(DANGEROUS) & set(text) and "\x1b]" not in text and "\n#9 forged" not in text


def test_every_command_has_help(hostless):
    def walk(one, *path):
        yield one, path
        for name, below in getattr(one, "commands", {}).items():
            yield from walk(below, *path, name)

    for one, path in walk(command):
        assert one.help and "--json" in hostless(*path, "--help"), path
    assert hostless("help", "group", "object", "get") == hostless("group", "object", "get", "-h")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("status", "Start one with `a2al run`"),
        ("register", "Start one with `a2al run`"),
        ("status --api 127.0.0.1:99999", "--api is a URL"),
        ("stop --api 127.0.0.1:1", "takes no --api"),
        ("frobnicate", "No such command"),
        ("chat send --text hi", "`a2al chat send --help`"),
        ("note send ada bob hello!", "add --text"),
        ("post bob / -d @/no/such/file", "No such file"),
        ("group read --group-id abc123", "64 hexadecimal digits"),
        ("group read --group-id a2al://zz/groups/" + "0" * 64, "--group-id"),
        ("chat send --txet hi", "--text"),
        ("status --jsno", "? See"),
        ("status --data-dir /no/such", "`a2al run --data-dir /no/such`"),
        ("group object get -o - --hash " + "0" * 64, "not standard output"),
        ("agents export ada -o -", "not standard output"),
        ("wake bind --cmd x", "events"),
        ("admin on", "leaves out"),
        ("update --check", "pip"),
        ("config set a b", "flags of `a2al run`"),
        ("service install", "`a2al service print`"),
        ("mcp add", "`a2al mcp print`"),
    ],
)
def test_a_failure_is_one_line(hostless, line, said):
    assert said in hostless.fails(*line.split())
    assert not hostless.folder.exists()


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['click'] = None; from a2al.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=ENV)
    assert done.returncode == 1
    assert done.stderr.splitlines()[0].endswith("pip install 'a2al-node[host]'")


def test_a_piped_command_imports_nothing_slow(near):
    line = [sys.executable, "-X", "importtime", "-m", "a2al", "status", "--data-dir", near.folder]
    done = subprocess.run(line, capture_output=True, text=True, env=ENV, check=True)
    imported = {row.split()[-1] for row in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"rich", "mcp", "starlette", "uvicorn", "pydantic"}
    assert near.aid in done.stdout


def test_common_flags_stand_anywhere(near, hostless):
    words = ["agents", "get", "ada"]
    for place in range(4):
        line = [*words[:place], "--json", "--data-dir", near.folder, *words[place:]]
        assert json.loads(hostless(*line))["aid"] == near.aid
    assert near("agents", "get", near.aid.lower(), "--quiet") == near("agents", "--quiet") == near.aid
    assert set(near.json("status")) == {"status", "agents", "cli"}
    assert near("config", "get", "api_addr") in near.api.url


def test_a_folders_token_goes_only_to_its_host(near, far, hostless, service):
    assert near("agents", "--quiet", "--api", near.api.url + "/") == near.aid
    assert "wants its token" in far.fails("agents", "--api", near.api.url)
    assert (
        hostless("agents", "--quiet", env={"A2AL_API": near.api.url, "A2AL_TOKEN": near.api.token})
        == near.aid
    )
    assert "No host answers" in near.fails("status", "--api", f"127.0.0.1:{free_port()}")
    service.seen.clear()
    assert "404" in near.fails("status", "--api", service.address)
    assert [headers["authorization"] for headers in service.seen] == [None]


def test_the_host_that_was_typed_is_the_one_used(near, far, hostless):
    others = {"A2AL_API": far.api.url, "A2AL_TOKEN": far.api.token}
    assert hostless("agents", "--quiet", "--data-dir", near.folder, env=others) == near.aid
    assert far.aid in hostless("agents", "--quiet", "--api", f" {far.api.url}/#/status\r")
    for flag in "--api", "--data-dir":
        assert "empty" in near.fails("agents", flag, "")


def test_the_master_key_is_saved_first_and_never_replaced(far, tmp_path):
    kept = far.folder / "master-keys" / f"{far.aid}.json"
    assert (str(a2al.MasterKey.load(kept).aid), kept.stat().st_mode & 0o777) == (far.aid, 0o600)
    before, path = far("agents", "--quiet"), tmp_path / "master.json"
    assert str(path) in far.fails("register", "--save-master", path, "--service-tcp", "no/port")
    saved = a2al.MasterKey.load(path)
    assert "exists" in far.fails("register", "--save-master", path)
    assert far.fails("register", "--save-master", path / "under a file")
    files = set(kept.parent.iterdir())
    for name, said in ("bob", "already"), ("a\tb", "printable"), ("n" * 201, "200"), (far.aid, "AID"):
        assert said in far.fails("register", "--name", name)
    assert set(kept.parent.iterdir()) == files
    assert (a2al.MasterKey.load(path).aid, far("agents", "--quiet")) == (saved.aid, before)


def test_an_agent_is_exported_removed_and_imported(far, service, tmp_path):
    keys, path = far.json("identity", "new-eth"), tmp_path / "id.enc"
    made = far.json("agents", "new-eth", "--eth-key", keys["ethereum_private_key_hex"], "--name", "a/b")
    assert made == {"aid": keys["aid"], "published": True, "access": "deny", "master_key_file": None}
    assert "several agents" in far.fails("chat", "contacts")
    assert "Nothing listens" in far.fails(
        "inbound", "bind", "--aid", "a/b", "--addr", f"127.0.0.1:{free_port()}"
    )
    assert "this API" in far.fails("inbound", "bind", "--aid", "a/b", "--addr", far.api.url)
    bound = far.run("inbound", "bind", "--aid", "a/b", "--addr", service.address, "--public")
    assert f"Anyone on the network can reach {service.address}" in bound.stderr
    assert "exists" in far.fails(
        "agents", "export", "a/b", "-o", far.folder / "master-keys" / f"{far.aid}.json"
    )
    far("agents", "export", "a/b", "-o", path, "--password", "horse")
    assert "is not replaced" in far.fails("group", "object", "get", "--hash", "0" * 64, "-o", path)
    far("agents", "del", "a/b")
    assert "no agent 'a/b'" in far.fails("agents", "heartbeat", "a/b")
    assert "encrypted" in far.fails("agents", "import", path)
    aid = far("agents", "import", path, "--quiet", "--password", input="horse\n").split()[-1]
    assert (aid, far("get", aid, "/")) == (keys["aid"], "hello")
    far("agents", "update", aid, "--service-tcp", "")
    assert service.address not in far("agents", "get", aid)
    assert "`a2al inbound bind`" in far.fails("get", aid, "/")


def test_every_way_of_binding_is_closed_and_says_how_to_open(near, far, service):
    nobody = f"Nobody can reach {service.address}"
    made = far.run("register", "--name", "shut", "--service-tcp", service.address)
    aid = far("agents", "get", "shut", "--quiet")
    assert nobody in made.stderr and f"`a2al agents acl-default {aid} public`" in made.stderr
    bind = "inbound", "bind", "--aid", aid, "--addr", service.address
    update = "agents", "update", aid, "--service-tcp", service.address
    for line in bind, update:
        assert nobody in far.run(*line).stderr and far.json(*line)["access"] == "deny"
        assert "denied access" in near.fails("get", aid, "/")
        assert far.json(*line, "--public")["access"] == far.json(*line)["access"] == "public"
        assert near("get", aid, "/") == "hello"
        far("agents", "acl-default", aid, "deny")
    assert nobody in far.run("publish", "t.shut", "--aid", aid).stderr
    assert "Nobody can reach the service of shut" in far.run("doctor").stdout
    far(*far.fails("get", aid, "/").split("`a2al ")[-1].rstrip("`.").split())
    assert far("get", aid, "/") == "hello"


def test_rest_makes_a_closed_agent_and_saves_a_master_key_that_it_is_given(near, far, service):
    keys, other = far.api.rest("POST", "/identity/generate"), far.api.rest("POST", "/identity/generate")
    path = far.folder / "master-keys" / f"{keys['aid']}.json"
    mixed = keys | {"master_private_key_hex": other["master_private_key_hex"]}
    assert far.api.post("/agents", json=mixed).status_code == 400 and not path.exists()
    made = far.api.rest("POST", "/agents", **keys, service_tcp=service.address)
    assert (made["master_key_file"], str(a2al.MasterKey.load(path).aid)) == (str(path), keys["aid"])
    assert "Nobody can reach" in made["hint"] and "denied access" in near.fails("get", made["aid"], "/")


def test_access_rules_move_with_an_agent(near, far, service, tmp_path):
    def move(**changes):
        far("agents", "del", aid)
        path.write_text(json.dumps(exported | changes))
        return far.run("agents", "import", path)

    aid, path = far("register", "--service-tcp", service.address, "--quiet"), tmp_path / "id.json"
    far("agents", "acl-allow", aid, near.aid)
    far("agents", "acl-allow", aid, "--secret", "sesame")
    far("agents", "acl-deny", aid, far.aid)
    far("agents", "export", aid, "-o", path)
    rules, exported = far.json("agents", "acl", aid), json.loads(path.read_text())
    assert exported["service_tcp"] == "" and "sesame" not in path.read_text()  # a2ald would open that field
    assert a2al.Identity.load(path).aid == a2al.AID(aid)
    assert "Only 1 allowed agent and whoever has the secret" in move().stderr
    assert far.json("agents", "acl", aid) == rules
    assert near("get", aid, "/", "--aid", "ada") == "hello" and "denied" in near.fails("get", aid, "/")
    assert near("get", aid, "/", "--access-token", "sesame") == near("get", aid, "/") == "hello"
    assert "denied" in far.fails("get", aid, "/", "--aid", "bob", "--access-token", "sesame")

    far("agents", "update", aid, "--service-tcp", "", "--public")
    assert "other access rules" in far.run("agents", "import", path).stderr
    here = far.json("agents", "get", aid)
    assert (here["acl"]["default"], here["service_tcp"]) == ("public", "")

    assert "Nobody can reach" in move(access_rules=None, service_tcp=service.address).stderr  # as a2ald's
    assert "denied" in near.fails("get", aid, "/")
    for damage, said in ({}, "access_rules.default"), ({"default": "public", "deny": ["A0"]}, "rules.deny.0"):
        assert said in move(access_rules=damage).stderr and aid not in far("agents", "--quiet")
        path.write_text(json.dumps(exported | {"access_rules": None}))
        far("agents", "import", path, "--public")
        assert near("get", aid, "/") == "hello"


def test_status_shows_an_agent_that_is_live_on_another_host(near, far, tmp_path):
    aid, path = far("register", "--quiet"), tmp_path / "id.json"
    far("agents", "export", aid, "-o", path)
    near("agents", "import", path)
    try:
        eventually(lambda: f"{aid} is also live on another node" in " ".join(near("status").split()))
    finally:
        near("agents", "del", aid)
        far("agents", "del", aid)
    assert near.json("status")["status"]["duplicates"] == []


def test_an_export_too_large_to_import_is_not_written(near, tmp_path, monkeypatch):
    monkeypatch.setattr("a2al._host.cli.keys.EXPORT_BYTES_MAX", 500)  # the real one takes 14,000 rules
    assert "over 500 bytes" in near.fails("agents", "export", "ada", "-o", tmp_path / "id.json")
    assert list(tmp_path.iterdir()) == []


def test_a_host_with_no_peers_does_not_say_that_it_was_heard(tmp_path):
    with hosted(tmp_path / "alone") as api:
        alone = Shell(api.folder, api)
        made = alone.json("register")
        assert made["published"] is False and "not yet" in alone("agents", "get", made["aid"])
        for line, said in [
            (("agents", "publish", made["aid"]), "No other node has"),
            (("publish", "t.sum"), "will be listed"),
            (("unpublish", "t.sum"), "have not been told"),
            (("search", "t.sum"), ""),
        ]:
            result = alone.run(*line)
            assert result.exit_code == 0 and said in result.stdout and "no peers" in result.stderr
        assert "no peers" in alone.run("agents", "publish", made["aid"], "--quiet").stderr
        checks = json.loads(alone.run("doctor", "--json").stdout)["checks"]
        assert "ok" not in {one["level"] for one in checks} and "is not published" in checks[-1]["fact"]
        assert "a network of your own" in alone.json("status")["status"]["hint"]


def test_names_and_aids_are_not_confused(far):
    other = far("register", "--quiet")
    assert "41 digits" in far.fails("agents", "get", far.aid[:-1])
    assert "5ec2e7" * 2 not in far.fails("resolve", key := "5ec2e7" * 11) + far.fails("agents", "get", key)
    far("add", far("invite", "--aid", "bob"), "--aid", other, "--name", "pest")
    far("chat", "block", "--aid", other, "--peer", "pest")
    assert far.aid in far("chat", "remove", "--aid", other, "--peer", "pest")


def test_listing_and_finding(near, far, service):
    far("publish", "t.sum", "--aid", "bob", "--from", f"http://{service.address}", "--name", "Mine", "-y")
    far("agents", "topic", "add", "bob", "t.a/b", "--url", "u", "--ttl", 60)
    [found] = near.json("search", "t.sum", "t.a/b", "--filter-tag", "maths", "--filter-protocol", "a2a")[
        "entries"
    ]
    assert (found["aid"], found["name"], found["brief"]) == (far.aid, "Mine", "From a card")
    assert near("search", "t.sum", "--filter-tag", "other") == ""
    assert far.api.address in near("resolve", far.aid) and "Carded" in near("info", far.aid)
    assert not any(map(str.isdigit, near("resolve", far.aid).split("NAT")[1].splitlines()[0]))
    far("unpublish", "t.a/b", "--aid", "bob")
    assert "not listed" in far.fails("agents", "topic", "del", "bob", "t.a/b")


@pytest.mark.limit("An agent card that the command reads")
def test_a_card_that_is_too_deep_or_too_large_counts_as_none(near, far, monkeypatch):
    def shown(extra):
        monkeypatch.setitem(CARD, "extra", extra)
        return near.json("info", far.aid)["card"]

    deepest = json.loads("[" * 31 + "]" * 31)
    assert shown(deepest)["extra"] == deepest
    assert shown([deepest]) is None
    assert shown("x" * 2**20) is None


def test_calling(near, far, service):
    assert near.run("get", far.aid, "/hostile").stdout_bytes == HOSTILE.encode() + b"\xff"
    assert near("post", far.aid, "/echo", "-d", "@-", "--header", "X-A: b:c", input="[1]") == "[1]"
    assert (service.seen[-1]["x-a"], service.seen[-1]["content-type"]) == ("b:c", "application/json")
    assert near("get", "bob", "/") == near("get", "bob", "/", "--aid", "ada") == "hello"
    missing = near.run("get", far.aid, "/absent", "--json")
    assert (missing.exit_code, json.loads(missing.stdout)["body"]) == (1, "missing")
    for words in (["connect"], ["tunnel", "open", "--idle-timeout", -1]):
        host, port = near(*words, far.aid).split(":")
        with socket.create_connection((host, port), 10) as stream, stream.makefile("rb") as answer:
            stream.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert answer.read().endswith(b"hello")
    id = near("tunnel", "--quiet")
    assert port in near("tunnel") and port in near("tunnel", "status", id)
    near("tunnel", "close", id)
    assert "closed" in near.fails("tunnel", "reset", id)


def test_access_rules(near, far, service):
    aid = far("register", "--service-tcp", service.address, "--quiet")
    assert "denies access" in near.fails("connect", aid)
    rule = far("agents", "acl-allow", aid, near.aid, "--quiet")
    assert near("get", aid, "/", "--local-aid", "ada") == "hello"
    assert "--local-aid" in near.fails("get", aid, "/")
    assert near("get", aid, "/", "--aid", "ada") == "hello"
    far("agents", "acl-del", aid, "allow", rule)
    far("agents", "acl-deny", aid, near.aid)
    secret = far("agents", "acl-allow", aid, "--secret", "open", "--quiet")
    assert far("get", aid, "/", "--access-token", "open") == "hello"
    assert aid in near.fails("get", aid, "/", "--local-aid", "ada", "--access-token", "open")
    assert ["deny", rule, near.aid] in [row.split() for row in far("agents", "acl", aid).splitlines()]
    far("agents", "acl-allow", aid, "bob")
    assert f"{far.aid} (bob)" in far("agents", "acl", aid)
    assert "still allowed" in far("agents", "acl-del", aid, "allow", secret)
    assert far("get", aid, "/") == "hello"


def test_chat_with_a_file(near, far, tmp_path):
    (path := tmp_path / "a file.bin").write_bytes(content := os.urandom(700_000))
    near("chat", "send", "--peer", "bob", "--text", HOSTILE, "--file", path)
    pair = "--aid", "bob", "--peer", "ada"
    [entry] = eventually(lambda: far.json("chat", "read", *pair)["entries"])
    assert (entry["body"], entry["name"]) == (HOSTILE, "a file.bin")
    assert_harmless(read := far("chat", "read", *pair))
    assert f"{near.aid} (ada)" in read
    get = "group", "object", "get", "--aid", "bob", "-o", (copy := tmp_path / "copy")
    assert "/700.0 kB" in far.on_terminal(*get, "--hash", entry["ref"])
    assert far.fails(*get, "--hash", "0" * 64)
    assert (copy.read_bytes(), sorted(tmp_path.iterdir())) == (content, [path, copy])
    assert far.json("chat", "mark-read", *pair)["unread_count"] == 0


def test_files_in_and_out_harm_nothing(near, tmp_path):
    (path := tmp_path / os.fsdecode(b"caf\xe9.txt")).write_text("menu")
    assert "room" in near.fails("group", "append", "--group-id", "0" * 64, "--file", path)
    id = hashlib.sha256(b"menu").hexdigest()
    assert "expired" in near("group", "object", "locate", "--hash", id)
    assert near.json("group", "object", "put", path)["name"] == "caf\ufffd.txt"
    get = "group", "object", "get", "--hash", id, "-o"
    assert "is not replaced" in near.fails(*get, near.folder / "master-keys" / f"{near.aid}.json")
    (private := tmp_path / "private").touch(0o600)
    near(*get, private)
    assert (private.read_text(), private.stat().st_mode & 0o777) == ("menu", 0o600)


def test_requests_and_notes(near, far):
    aid = far("register", "--quiet")
    far("chat", "request", "--aid", aid, "--peer", near.aid, "--note", HOSTILE)
    eventually(lambda: near.json("chat", "contacts")["in_pending"])
    assert "asks you" in near("chat", "contacts") and not set(DANGEROUS) & set(near("chat", "contacts"))
    assert near.json("chat", "accept", "--peer", aid) == {"state": "mutual"}
    assert "--text" in near.run("note", "send", "ada", aid, base64.b64encode(b"\xff").decode()).stderr
    near("note", "send", "ada", aid, HOSTILE, "--text")
    eventually(lambda: len(far.json("note", "list", aid)["messages"]) == 2)
    assert "2 notes" in far("agents")
    assert_harmless(taken := far("note", "poll", aid))
    assert "(base64) /w==" in taken and far("note", "list", aid) == ""
    assert near.json("chat", "block", "--peer", aid) == {"state": "blocked"}


def test_notes_that_the_terminal_cannot_encode_are_not_lost(near):
    assert (
        near.run("note", "send", "ada", "ada", base64.b64encode("snow \u2603".encode()).decode()).stderr == ""
    )
    result = CliRunner("cp1252").invoke(command, ["note", "poll", "--data-dir", str(near.folder)])
    assert result.exit_code == 0 and "snow \\u2603" in result.stdout


def test_a_room(near, far, tmp_path):
    (path := tmp_path / "plan.txt").write_text("the plan")
    ours = "--group-id", near("group", "create", "--title", HOSTILE, "--quiet")
    theirs, link = ("--aid", "bob", *ours), near("group", "get-link", *ours)
    assert "Not joined" in far.fails("group", "join", "--aid", "bob", "--link", link)
    near("group", "invite", *ours, "--target", "bob")
    first = near("group", "append", *ours, "--body", "oops", "--quiet")
    near("group", "retract", *ours, "--entry", first)
    near("group", "append", *ours, "--body", HOSTILE, "--file", path, "--to", "bob", "--reply-to", first)
    assert f"From {near.aid} (ada)" in eventually(lambda: far("note", "list", "bob"))
    far("group", "join", *theirs, "--creator", near.aid)
    assert far("note", "list", "bob") == ""
    far("group", "sync", *theirs, "--peer", "ada")
    assert_harmless(far("group", "list", "--aid", "bob"))
    assert_harmless(read := far("group", "read", *theirs))
    assert "(retracted)" in read and "plan.txt" in read and f"answers {first}" in read
    assert sorted(far("group", "members", *theirs, "--quiet").split()) == sorted([near.aid, far.aid])
    assert f"{near.aid} (ada)" in read and f"to {far.aid} (bob)" in read
    assert "ada" in far("group", "members", *theirs).split()
    assert "Stored" in far("group", "head", *theirs) and "STORED" in far("group", "list", "--aid", "bob")
    seq = far.json("group", "head", *theirs)["max_seq"]
    assert far.json("group", "mark-read", *theirs, "--seq", seq)["unread_count"] == 0
    wanted = "--aid", "bob", "--hash", near("group", "object", "put", path)
    assert "pending" in far("group", "object", "locate", *wanted)
    assert (far.folder / far("group", "object", "get", *wanted, "--hint", "ada")).read_text() == "the plan"
    assert "cannot leave" in near.fails("group", "leave", *ours)
    far("group", "leave", "--aid", "bob", "--group-id", link)
    eventually(lambda: ours[1] not in far("group", "list", "--aid", "bob"))


def test_a_peers_text_is_harmless_on_a_terminal(near, far):
    far("publish", "t.hostile", "--aid", "bob", "--name", HOSTILE)
    table, body = near.on_terminal("search", "t.hostile"), near.on_terminal("get", far.aid, "/hostile")
    assert_harmless(table)
    assert far.aid in table
    assert body == "\\x1b]0;owned\\x07\\x9b2J\\r\\u202e[red]x[/]\n#9 forged\\xff\n"
    assert near("search", "t.hostile", "--json").isascii()
    assert_harmless(near.fails("import", HOSTILE))


def test_the_doctor_finds_a_dead_service(near, far):
    assert f"Joined through {far.api.address}" in near("doctor")
    near("agents", "update", "ada", "--service-tcp", dead := f"127.0.0.1:{free_port()}")
    result = near.run("doctor", "--quiet")
    near("agents", "update", "ada", "--service-tcp", "")
    assert (result.exit_code, result.stdout) == (
        1,
        f"service: Nothing listens at {dead}, the service of ada.\n",
    )


@pytest.mark.parametrize(
    ("change", "level", "advice"),
    [
        ({"seeds": [], "dht_peers": 0}, "problem", "--bootstrap public"),
        ({"dht_peers": 0}, "problem", "UDP is open"),
        ({"has_reached_seed": False}, "warning", "same network key"),
        ({"nat": "restricted", "hubs": []}, "problem", "--port-mapping"),
        ({"nat": "symmetric", "hubs": ["ws://hub"]}, "warning", "A2AL_TURN"),
        ({"nat": "udp-blocked", "hubs": ["ws://hub"]}, "problem", "transport=tcp"),
        ({"duplicates": [{"agent": "A", "address": None}]}, "problem", "Stop one"),
        ({"clock_offset_s": 600.0}, "problem", "NTP"),
        ({"unreached": [{"peer": "P", "at": "noon", "reason": "Use `Node(turn=...)`"}]}, "warning", "--turn"),
    ],
)
def test_the_doctors_advice(near, change, level, advice):
    seen = near.json("status")
    [finding] = [
        one for one in node.examine(seen["status"] | change, seen["agents"], []) if one.level != "ok"
    ]
    assert finding.level == level and advice in finding.advice


def test_printed_configuration_quotes_paths(tmp_path):
    shell = Shell(tmp_path / 'a "b" \\ 100% $HOME <&>')
    start, folder = [sys.executable, "-P", "-m", "a2al"], ["--data-dir", str(shell.folder)]
    entry = json.loads(shell("mcp", "--bootstrap", "none", "print", "--tools", "messaging"))["mcpServers"][
        "a2al"
    ]
    flags = ["--bootstrap", "none", "--tools", "messaging"]
    assert [entry["command"], *entry["args"]] == [*start, "mcp", *folder, *flags]
    job = plistlib.loads(shell("service", "print", "--kind", "launchd", "--require-token").encode())
    assert job["ProgramArguments"] == [*start, "run", *folder, "--require-token"]
    line = shell("service", "print", "--kind", "systemd").split("ExecStart=")[1].splitlines()[0]
    assert shlex.split(line) == [*start, "run", "--data-dir", folder[1].replace("%", "%%").replace("$", "$$")]
    assert "control character" in Shell(tmp_path / "a\nb").fails("service", "print")
    assert list(tmp_path.iterdir()) == []


def test_printed_configuration_has_every_flag_and_no_bad_one(hostless):
    printed = hostless("mcp", "--port-mapping", "print", "--no-require-token")
    assert "--port-mapping" in printed and "--no-require-token" in printed
    assert '"--log-level" "info"' in hostless("service", "print", "--kind", "systemd", "--log-level", "info")
    for flag in "--bootstrap", "--listen", "--api-addr", "--announce":
        assert "here:99999" in hostless.fails("service", "print", flag, "here:99999")
    assert not hostless.folder.exists()


@pytest.mark.a2ald
def test_importing_a_folder_that_a2ald_wrote(near, far, service, monkeypatch):
    def contents():
        return {
            path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
            for path in folder.rglob("*")
        }

    def send(self, method, path, **options):
        if method == "PATCH" and "service_tcp" in options["json"]:
            rules_when_bound[path] = self.get(f"{path}/acl")
        return plain_send(self, method, path, **options)

    with Reference() as daemon:
        closed, plain, folder = daemon.agent(service.server_port), daemon.agent(), daemon.data_dir
        daemon.rest("PATCH", f"/agents/{closed}/acl", default="deny")
        daemon.rest("POST", f"/agents/{closed}/acl/allow", aid=near.aid)
        daemon.rest("POST", f"/agents/{closed}/acl/allow", secret="open")
        daemon.rest("POST", f"/agents/{closed}/acl/deny", aid=far.aid)
        daemon.rest("POST", f"/agents/{closed}/services", services=["t.old"], name="Old", meta={"url": "u"})
        daemon.rest("POST", f"/agents/{plain}/profile", name="Plain")
        assert closed in far("status", "--api", f"127.0.0.1:{daemon.api_port}")
        made = far.json("register", "--api", f"127.0.0.1:{daemon.api_port}")
        assert made["access"] == "deny"
        daemon.rest("DELETE", f"/agents/{made['aid']}")
        daemon.stop()
        before, rules_when_bound, plain_send = contents(), {}, client.ApiClient.send
        monkeypatch.setattr(client.ApiClient, "send", send)
        assert sorted(far("import", folder, "--quiet").split()) == sorted([closed, plain])
        far("agents", "acl-default", plain, "deny")
        again = far.json("import", folder)["agents"]
        assert contents() == before

    assert [(one["status"], one["access"]) for one in again] == [("already here", "deny")] * 2
    assert rules_when_bound == {f"/agents/{closed}": far.json("agents", "acl", closed)}
    assert near("get", closed, "/", "--local-aid", "ada") == "hello"
    assert closed in near.fails("get", closed, "/")
    assert far("get", closed, "/", "--access-token", "open") == "hello"
    assert closed in far.fails("get", closed, "/", "--access-token", "open", "--local-aid", "bob")
    assert [(one["aid"], one["meta"]) for one in near.json("search", "t.old")["entries"]] == [
        (closed, {"url": "u"})
    ]
    assert "Plain" in near("info", plain)


def test_a_second_import_finishes_the_first_and_then_reopens_nothing(near, service, tmp_path, monkeypatch):
    def interrupt(self, method, path, **options):
        if method == "PATCH" and "service_tcp" in options["json"]:
            raise KeyboardInterrupt
        return plain_send(self, method, path, **options)

    def state():
        one = near.json("import", tmp_path)["agents"][0]
        return one["service_tcp"], len(near.json("agents", "acl", saved["aid"])["allow"])

    acl = {"default": "deny", "allow": [{"aid": near.aid}]}
    saved, plain_send = saved_agent(near, service_tcp=service.address, acl=acl), client.ApiClient.send
    (tmp_path / "agents.json").write_text(json.dumps({"agents": [saved]}))
    with monkeypatch.context() as patch:
        patch.setattr(client.ApiClient, "send", interrupt)
        near.run("import", tmp_path)
    assert state() == (service.address, 1)
    near("agents", "update", saved["aid"], "--service-tcp", "")
    near(
        "agents", "acl-del", saved["aid"], "allow", near.json("agents", "acl", saved["aid"])["allow"][0]["id"]
    )
    assert state() == ("", 0)
    near("agents", "del", saved["aid"], "--yes")


def test_a_key_in_place_of_a_path_is_not_repeated(near):
    key = near.json("identity", "new")["master_private_key_hex"]
    for given in (key, json.dumps({"master_private_key_hex": key})):
        for line in (["import", given], ["backup", given], ["status", "--data-dir", given]):
            result = near.run(*line)
            assert result.exit_code and "looks like a key" in result.stderr and key[:16] not in result.stderr


def saved_agent(shell, **more):
    keys = shell.json("identity", "new")
    kept = {"aid": keys["aid"], "delegation_proof_hex": keys["delegation_proof_hex"]}
    return kept | {"op_private_key_hex": keys["operational_private_key_hex"], **more}


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        ({"acl": {"default": "closed"}}, "agents.1.acl.default"),
        ({"acl": {"default": "public", "deny": [{"aid": "A0"}]}}, "agents.1.acl.deny.0.aid"),
        ({"op_private_key_hex": "5ec2e7" * 3}, "18 digits"),
        ({"services": "all"}, "agents.1.services"),
    ],
)
def test_a_damaged_folder_imports_nothing(near, tmp_path, damage, said):
    assert "There is no" in near.fails("import", tmp_path)
    text = json.dumps({"agents": [saved_agent(near), saved_agent(near, **damage)]})
    (tmp_path / "agents.json").write_text(text[:-20])
    assert "Invalid JSON" in near.fails("import", tmp_path)
    (tmp_path / "agents.json").write_text(text)
    assert said in (line := near.fails("import", tmp_path)) and "5ec2e7" not in line
    assert near("agents", "--quiet") == near.aid


def test_a_folder_is_imported_as_an_editor_saved_it(far, tmp_path):
    text = json.dumps({"agents": [agent := saved_agent(far)], "by": "é"}, ensure_ascii=False)
    for encoding in "utf-8-sig", "utf-16":
        (tmp_path / "agents.json").write_text(text, encoding)
        assert far("import", tmp_path, "--quiet") == agent["aid"]
    (tmp_path / "agents.json").write_text(text, "latin-1")
    assert "not UTF-8" in far.fails("import", tmp_path)


def test_secrets_that_are_left_behind_are_counted_and_not_shown(near, far, service, tmp_path):
    rules = {"default": "deny", "allow": [{"secret": "0lder"}, {"secret": "n3wer"}]}
    agent = saved_agent(far, service_tcp=service.address, acl=rules)
    (tmp_path / "agents.json").write_text(json.dumps({"agents": [agent]}))
    result = far.run("import", tmp_path)
    assert result.exit_code == 1 and "2 secrets" in result.stderr and "0lder" not in result.output
    assert near.fails("get", agent["aid"], "/", "--access-token", "0lder")
    assert near("get", agent["aid"], "/", "--access-token", "n3wer") == "hello"


def test_what_cannot_be_imported_is_said_and_left_unbound(far, service, tmp_path):
    rules = {"default": "deny", "allow": [{"secret": "s" * 5000}], "deny": None}
    agents = [
        saved_agent(far, service_tcp=f"https://{service.address}", topics=["t.older"]),
        saved_agent(far, service_tcp=service.address, acl=rules),
    ]
    (tmp_path / "agents.json").write_text(json.dumps({"agents": agents}))
    result = far.run("import", tmp_path, "--json")
    outcomes = [(one["service_tcp"], one["services"]) for one in json.loads(result.stdout)["agents"]]
    assert (result.exit_code, outcomes) == (1, [("", ["t.older"]), ("", [])])
    assert "TLS" in result.stderr and "access rules are incomplete" in result.stderr
