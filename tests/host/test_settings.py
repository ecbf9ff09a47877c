"""A host's flags: remembered, changed back, refused where they cannot count, and kept out of sight."""

import json
import socket
import subprocess
from types import SimpleNamespace

import anyio
import psutil
import pytest

from a2al import blocking
from a2al._host import process as locating
from a2al._host import server
from a2al._host.cli import hosting
from a2al._host.settings import HostSettings, RunOptions, flag_name, setting_names
from tests.support.hosted import A2AL, ENV, SECRET_VARIABLES, Api, eventually, hosted
from tests.support.shell import Shell

pytestmark = pytest.mark.sealed

KEY, OTHER_KEY = "a key of the network, long enough to be one", "another key, which is also long enough"
PASSWORD, TOKEN = "the-relays-password", "the-hosts-token"
ON_LOOPBACK = {"listen": "127.0.0.1:0", "api_addr": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def no_secrets_of_the_developers(monkeypatch):
    for name in SECRET_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def start_and_stop(folder, **given):
    """Return what the host would show as its configuration."""

    def stop(host):
        shown.update(host.config)
        host.stopping.set()

    shown = {}
    anyio.run(server.run, RunOptions(folder, **given), stop)
    return shown


def saved(folder):
    return json.loads((folder / "host.json").read_text())


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A host that `a2al mcp` has started, with a new key and no other flag, after one that had them all."""
    top = tmp_path_factory.mktemp("strict")
    (key_file := top / "key").write_text(f"{KEY}\n")
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        flags = {
            "announce": address,
            "files": str(top / "shared"),
            "require_token": True,
            "log_level": "info",
        }
        secrets = {"token": TOKEN, "turn": f"turn:me:{PASSWORD}@{address}?transport=udp"}
        start_and_stop(folder := top / "data", **ON_LOOPBACK, **flags, **secrets, network_key=OTHER_KEY)
        try:
            command = [*A2AL, "mcp", "--data-dir", folder, "--network-key-file", key_file]
            subprocess.run(command, stdin=subprocess.DEVNULL, env=ENV, check=True)
            found = locating.find(folder)
            with Api(found.api, None, folder) as api:
                process, shell = psutil.Process(found.pid), Shell(folder)
                yield SimpleNamespace(api=api, process=process, shell=shell, top=top, address=address)
        finally:
            locating.stop(folder)


def test_a_host_that_mcp_starts_is_as_strict_as_the_last(strict):
    assert {one.laddr.ip for one in strict.process.net_connections() if one.type == socket.SOCK_STREAM} == {
        "127.0.0.1"
    }
    assert strict.api.get("/config").status_code == 401
    config = strict.api.get("/config", headers={"authorization": f"Bearer {TOKEN}"}).json()
    expected = {
        "listen_addr": "127.0.0.1:0",
        "announce": strict.address,
        "files_root": str(strict.top / "shared"),
        "log_level": "info",
        "turn": "***",
        "network_key": "***",
    }
    assert {name: config[name] for name in expected} == expected
    assert not config["api_addr"].endswith(":2121")


def test_the_hosts_network_is_that_of_its_key(strict):
    listening = {one.laddr.port for one in strict.process.net_connections() if one.status == "LISTEN"}
    [port] = listening - {strict.api.base_url.port}  # its hub's, which has the number of its UDP port
    with blocking.Node(listen="127.0.0.1:0", bootstrap=f"127.0.0.1:{port}", network_key=KEY) as node:
        node.agent("joiner")
        assert eventually(lambda: node.status().peers) == 1


def test_no_secret_shows(strict):
    shell, variables = strict.shell, {"A2AL_NETWORK_KEY": KEY, "A2AL_API_TOKEN": TOKEN}
    shown = [
        *strict.process.cmdline(),
        (shell.folder / "host.log").read_text(),
        shell("config", "--json"),
        shell("status", "--json"),
        shell("service", "print", "--kind", "systemd", env=variables),
        shell("service", "print", "--kind", "launchd", "--network-key-file", strict.top / "key"),
        shell("mcp", "print", env=variables),
        shell.fails("run", "--network-key-file", KEY),
        repr(HostSettings.load(shell.folder)),
    ]
    assert [secret for secret in (KEY, PASSWORD, TOKEN) if secret in "".join(shown)] == []
    assert "As last time: --listen 127.0.0.1:0" in "".join(shown)
    assert (shell.folder / "host.json").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("words", "variables", "name"),
    [
        ("--listen 127.0.0.2:0", {}, "listen"),
        ("--api-addr 127.0.0.1:1", {}, "api-addr"),
        ("--bootstrap 127.0.0.1:1", {}, "bootstrap"),
        ("--announce 127.0.0.1:1", {}, "announce"),
        ("--files elsewhere", {}, "files"),
        ("--port-mapping", {}, "port-mapping"),
        ("--no-require-token", {}, "require-token"),
        ("--log-level debug", {}, "log-level"),
        ("--reset network-key", {}, "network-key"),
        ("", {"A2AL_NETWORK_KEY": OTHER_KEY}, "network-key"),
        ("", {"A2AL_TURN": "turn:me:other@127.0.0.1:1"}, "turn"),
        ("", {"A2AL_API_TOKEN": "other"}, "api-token"),
    ],
)
def test_mcp_refuses_a_flag_that_the_running_host_does_not_obey(strict, words, variables, name):
    agreed = ["--listen", "127.0.0.1:0", "--require-token", "--bootstrap", "none", "--no-port-mapping"]
    said = strict.shell.fails("mcp", *agreed, *words.split(), env=variables)
    assert f"another setting for {name}. Run `a2al stop`" in said


def test_a_running_host_takes_up_mcps_require_token(tmp_path):
    with hosted(tmp_path) as api:
        assert api.post("/host/require-token", json={}).status_code == 401
        assert api.get("/agents").status_code == 200
        command = [*A2AL, "mcp", "--data-dir", tmp_path, "--require-token"]
        subprocess.run(command, stdin=subprocess.DEVNULL, env=ENV, check=True)
        assert api.get("/agents").status_code == 401
    assert saved(tmp_path)["require_token"]


def test_every_flag_of_run_is_remembered_and_can_be_put_back(tmp_path):
    given = ON_LOOPBACK | {
        "bootstrap": ["127.0.0.1:1"],
        "announce": "127.0.0.1:1",
        "port_mapping": True,
        "shutdown_timeout": 5.0,
        "mailboxes": ["127.0.0.1:1"],
        "mailbox_for": ["anyone"],
        "mailbox_bytes": 1000,
        "files": str(tmp_path / "shared"),
        "require_token": True,
        "log_level": "debug",
        "token": TOKEN,
        "turn": "turn:me:secret@127.0.0.1:1",
        "network_key": KEY,
    }
    options = {one.name: one for one in hosting.run.params if one.expose_value}
    assert {name.removesuffix("_file") for name in options} == {*given, "reset"}
    assert set(options["reset"].type.choices) == set(map(flag_name, given))
    RunOptions(tmp_path, **given).settings().save(tmp_path)
    assert RunOptions(tmp_path).settings().model_dump(include=set(given)) == given
    for name in given:
        after = RunOptions(tmp_path, reset=setting_names([flag_name(name)])).settings()
        assert {one for one in given if getattr(after, one) != given[one]} == {name}
        assert name == "token" or getattr(after, name) == getattr(HostSettings(), name)
    assert not RunOptions(tmp_path, port_mapping=False).settings().port_mapping


def test_the_file_of_release_0_1_0_opens_and_a_failed_start_changes_nothing(tmp_path):
    old = {"format": 1, "token": "t", "bootstrap": [], "require_token": True, "files": None, "services": {}}
    (tmp_path / "host.json").write_text(json.dumps(old | {"api": "http://127.0.0.1:2121"}))
    # That release's host may be running, and has not said how it listens.
    assert RunOptions(tmp_path, listen=":0", require_token=True).unmet() == ["listen"]
    assert start_and_stop(tmp_path, **ON_LOOPBACK)["require_token"]
    assert (before := saved(tmp_path)).items() >= old.items()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="--reset api-addr"):
        start_and_stop(tmp_path, api_addr=f"127.0.0.1:{taken.getsockname()[1]}", require_token=False)
    assert saved(tmp_path) == before


@pytest.fixture
def shell(tmp_path, monkeypatch, caplog):
    """For commands that must fail before they start anything."""
    caplog.set_level("WARNING", "a2al")  # which undoes what `run` sets
    monkeypatch.setattr("logging.basicConfig", lambda **settings: None)
    monkeypatch.chdir(tmp_path)
    return Shell(tmp_path / "data")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--mailbox-for", ","], "is empty"),
        (["--mailbox-for", "anyone", "--mailbox-bytes", "20"], "too few"),
        (["--mailbox-for", "anyone", "--mailbox-bytes", "lots"], "not a size"),
        (["--mailbox-bytes", "1GB"], "without --mailbox-for"),
        (["--mailbox-for", "bob", "--mailbox-for", "anyone"], "bob"),  # so the first is not dropped
    ],
)
def test_a_mailboxs_flag_that_could_do_nothing_is_refused(shell, flags, words):
    assert words in shell.fails("run", *flags)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"bootstrap": "127.0.0.1:4121"}, "`bootstrap`"),
        ({"services": {"ada": 80}}, "`services.ada`"),
        ({"listen": "everywhere"}, "`--reset listen`"),
        ({"require_tokn": True}, "`require_tokn`"),
        ({"turn": [PASSWORD]}, "`turn`"),
        ({"turn": f"turn:{PASSWORD}@"}, "`turn`"),
        ({"network_key": PASSWORD}, "`--reset network-key`"),
    ],
)
def test_a_fault_in_host_json_is_named_and_not_quoted(shell, fields, named):
    shell.folder.mkdir()
    (shell.folder / "host.json").write_text(json.dumps(fields))
    said = shell.fails("run")
    assert named in said and "host.json" in said and PASSWORD not in said
    assert saved(shell.folder) == fields


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["run", "--listen", ""], {}, "It is empty"),
        (["run", "--files", ""], {}, "It is empty"),
        (["run", "--api-token", ""], {}, "It is empty"),
        (["run"], {"A2AL_NETWORK_KEY": ""}, "32"),
        (["mcp", "--network-key-file", "short"], {}, "32"),
        (["run", "--network-key-file", "binary"], {}, "not UTF-8"),
        (["run", "--network-key-file", "long"], {}, "over 4096 bytes"),
        (["run", "--network-key-file", "key", "--files", "."], {}, "Tools can read"),
        (["run", "--reset", "network-key"], {"A2AL_NETWORK_KEY": KEY}, "Drop one"),
        (["mcp", "print", "--network-key-file", "key", "--bootstrap", "public"], {}, "`--reset NAME`"),
        (["service", "print"], {"A2AL_NETWORK_KEY": KEY}, "give --network-key-file"),
        (["mcp", "--tools", "all", "--agent", "ada"], {}, "cannot go with"),
    ],
)
def test_what_cannot_take_effect_is_refused_before_anything_is_made(shell, tmp_path, words, variables, cause):
    for name, content in {
        "key": KEY.encode(),
        "short": b"k",
        "binary": b"\xff" * 40,
        "long": b"k" * 4097,
    }.items():
        (tmp_path / name).write_bytes(content)
    assert cause in shell.fails(*words, env=variables)
    assert not shell.folder.exists()
