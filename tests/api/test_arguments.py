"""Every public call checks its arguments before it acts, and repeats no secret when it refuses one.

`CALLS` has a row for each parameter of each call in `COVERED`. A new parameter needs a row.
"""

import inspect
import io
import json
import math
import re
from collections import Counter
from types import SimpleNamespace

import anyio
import httpx2
import pytest

import a2al
import a2al.httpx
import a2al.mcp
import a2al.testing
import a2al.transports
from a2al import blocking
from a2al.core.identity import files, wallets
from tests.support.agents import echo, mirror

KINDS = "AID Agent Access Records Objects ObjectRef PeerStream Identity MasterKey WalletRequest TurnServer"
COVERED = {name: getattr(a2al, name) for name in [*KINDS.split(), "caller", "verify_signature"]} | {
    "AgentTransport": a2al.httpx.AgentTransport,
    "open_server": a2al.mcp.open_server,
}
COVERED |= {name: getattr(a2al.testing, name) for name in a2al.testing.__all__}
COVERED |= {name: getattr(a2al.transports, name) for name in ("UDPTransport", "StreamTransport")}
MADE_BY_THE_LIBRARY = {"Agent", "Access", "Records", "Objects", "PeerStream", "Identity", "MasterKey"}
CALLED_BY_THE_LIBRARY = {"AgentTransport.handle_async_request"} | {
    f"{kind}.{method}"
    for kind in ("UDPTransport", "StreamTransport")
    for method in vars(a2al.transports.Transport)
}
NEVER_RETURN_HERE = {"run", "check_transport", "StreamTransport.carry"}  # with good values; others test those

MASTER = a2al.MasterKey.generate()
KEY_JSON = json.dumps(files.master_document(MASTER._master))
KEY_HEX = json.loads(KEY_JSON)["master_private_key_hex"]
TOKEN = "tK7" + KEY_HEX[:29]
WALLET = "0x0Fb87cC8cA0dd7143bc362Bd58C6B74c435fb63C"


class Row:
    """A value that the parameter takes, and values that it refuses with an error that has `word` in it."""

    def __init__(self, good, *bad, word=None):
        self.good, self.bad, self.word = good, bad, word


class Of:
    """A value that the test makes: the attribute of that name in its scene."""

    def __init__(self, name):
        self.name = name


PEER = Row(Of("peer"), "bob", None, 7, word="AID")
TEXT = Row("text", None, b"text", 7, "\udc80")
TEXTS = Row(["text"], None, b"text", [7], {"a": "b"})
FLAG = Row(False, "false", None, 0)
BYTES = Row(b"bytes", "text", None, 7)
META = Row({"a": 1}, "a=1", 0, [1], {"a": {"b": 1}}, {1: 1})
TIMEOUT = Row(5, "5", True, math.nan)
LIFETIME = Row(None, "1d", 0, -1, True, math.nan)
ACCESS_TOKEN = Row(None, b"token", "", 7, "x" * 10**5, word="token")
CAPABILITY = Row("lang.translate", None, b"x", "", " \n", "two\nlines")
RECORD_TYPE = Row(5, "5", 2, 16, 5.0, None)
REF = Row(Of("ref"), None, "abc", 7, word="ObjectRef|id")
PASSWORD = Row(None, b"horse", 7, "\udc80")
REPLACING = Row(None, "identity.json", MASTER)
TOKENS = Row(None, "token", [1], {"bob": "token"}, {WALLET: 7}, word="token|AID")
NODE = Row(Of("spare"), "node", None, word="node")
NAT = Row("none", "full", None, 7)
CHANCE = Row(0, "0.1", -0.1, 10, math.nan)
DELAY = Row(0, "1ms", -1, math.inf)
OFFSET = Row(0, "1h", None, math.nan, -(10**11))
RATE = Row(None, "1M", 0, math.nan)
SEED = Row(0, "0", None, 1.5)


def path_row(good):
    return Row(good, 7, "", "a\0b", KEY_JSON)


CALLS = {
    "AID": {"value": PEER},
    "caller": {"request_or_scope": Row(Of("scope"), "text", None, word="request")},
    "Agent.chat": {"peer": PEER},
    "Agent.delivery": {"id": Row(Of("sent"), None, "abc", 7)},
    "Agent.events": {"after": Row(0, "0", -1, 1.5)},
    "Agent.advertise": {
        "capability": CAPABILITY,
        "name": TEXT,
        "brief": Row("text", None, "x" * 141),
        "tags": TEXTS,
        "protocols": TEXTS,
        "meta": META,
    },
    "Agent.discover": {
        "capability": CAPABILITY,
        "tags": TEXTS,
        "protocols": TEXTS,
        "limit": Row(1, "1", -1, 1.5, True),
        "awake": FLAG,
    },
    "Agent.withdraw": {"capability": CAPABILITY},
    "Agent.resolve": {"peer": PEER},
    "Agent.wait_for": {"peer": PEER, "timeout": TIMEOUT},
    "Agent.fetch": {
        "peer": PEER,
        "path": Row("/", None, b"/", "https://example.org/", "/a\nb"),
        "method": Row("PUT", 7, b"PUT", "", "P T"),
        "headers": Row(
            {"a": "b"},
            "a: b",
            ["a"],
            {"a": 1},
            {"a": "é"},
            {"a b": "c"},
            {"authorization": f"Bearer {TOKEN}\n"},
        ),
        "params": Row({"a": [1, 2]}, 7, ["a"], {"a": {"b": 1}}),
        "content": Row(None, 7, {"a": 1}, ["text"], io.StringIO("text"), "\udc80"),
        "json": Row(None, {1, 2}, math.nan, b"bytes"),
        "token": ACCESS_TOKEN,
        "timeout": TIMEOUT,
        "max_bytes": Row(2**20, "1mb", -1, 1.5, True),
    },
    "Agent.http_client": {
        "base_url": Row(f"a2al://{WALLET}/", None, WALLET, "https://example.org"),
        "tokens": TOKENS,
        "timeout": Row(httpx2.Timeout(5), "5", math.nan, httpx2.Timeout(5, read="5")),
    },
    "Agent.connect": {"peer": PEER, "token": ACCESS_TOKEN},
    "Agent.tunnel": {"peer": PEER, "port": Row(0, "80", -1, 65536, True), "token": ACCESS_TOKEN},
    "Agent.serve": {
        "app": Row(mirror, "main:app", None, lambda: mirror),
        "lifespan": FLAG,
        "state": Row({"a": 1}, "text", 0, [1]),
    },
    "Agent.serve_streams": {"handler": Row(lambda stream: None, None, "text", mirror)},
    "Agent.serve_tcp": {
        "host": Row("127.0.0.1", None, "", "127.0.0.1:80", "http://localhost", "127.1"),
        "port": Row(80, "80", 0, 65536, True),
    },
    "PeerStream.send": {"item": BYTES},
    "PeerStream.receive": {"max_bytes": Row(1, "1", 0, 1.5, None)},
    "Access.allow": {"peer": PEER},
    "Access.deny": {"peer": PEER},
    "Access.forget": {"peer": PEER},
    "Access.set_token": {"token": ACCESS_TOKEN, "enrol": FLAG},
    "Records.set_profile": {
        "name": TEXT,
        "brief": TEXT,
        "protocols": TEXTS,
        "skills": TEXTS,
        "modalities": TEXTS,
        "card_hash": BYTES,
        "meta": META,
    },
    "Records.profile": {"peer": PEER},
    "Records.put": {"type": RECORD_TYPE, "payload": Row(b"bytes", "text", b"", None)},
    "Records.get": {"peer": PEER, "type": RECORD_TYPE},
    "Records.remove": {"type": RECORD_TYPE},
    "ObjectRef": {
        "id": Row("0" * 64, None, "abc"),
        "name": Row("a.txt", None, b"a.txt"),
        "size": Row(1, "1", -1, 1.5),
    },
    "Objects.put": {"source": path_row(b"bytes"), "name": Row("a.txt", 7, b"a.txt")},
    "Objects.get": {
        "ref": REF,
        "dest": path_row("got"),
        "progress": Row(None, True, 0, "bar", lambda done: None, echo),
        "max_bytes": Row(100, "1mb", -1, 1.5),
    },
    "Objects.remove": {"ref": REF},
    "Identity.generate": {"lifetime": LIFETIME},
    "Identity.save": {"path": path_row("keys/identity"), "password": Row(None, b"horse", "")},
    "Identity.to_json": {"password": Row(None, b"horse", "")},
    "Identity.from_json": {"text": Row(Of("identity_json"), None, 7, "", "key.json"), "password": PASSWORD},
    "Identity.load": {"path": path_row("keys/identity"), "password": PASSWORD},
    "Identity.sign": {"content": BYTES, "purpose": TEXT},
    "verify_signature": {
        "signer": Row(MASTER.aid, "bob", None, word="AID"),
        "content": BYTES,
        "signature": Row(Of("signature"), None, b"bytes", "text"),
        "purpose": TEXT,
    },
    "MasterKey.generate": {"kind": Row("native", "bitcoin", None, ["native"])},
    "MasterKey.save": {"path": path_row("keys/master"), "password": Row(None, b"horse", "")},
    "MasterKey.to_json": {"password": Row(None, b"horse", "")},
    "MasterKey.from_json": {"text": Row(KEY_JSON, None, 7, "", "key.json"), "password": PASSWORD},
    "MasterKey.load": {"path": path_row("keys/master"), "password": PASSWORD},
    "MasterKey.delegate": {"lifetime": LIFETIME, "replacing": REPLACING},
    "WalletRequest": {
        "wallet": Row(WALLET, "bob", None, word="AID"),
        "lifetime": LIFETIME,
        "replacing": REPLACING,
    },
    "WalletRequest.complete": {"signature": Row(Of("wallet_signature"), None, 7, "0x00", [0] * 65)},
    "TurnServer": {
        "url": Row("turn:192.0.2.7", None, "stun:192.0.2.7", "turn:192.0.2", word="url|host"),
        "username": TEXT,
        "password": Row("", None, b"horse"),
        "secret": Row("", None, b"horse"),
        "credential_url": Row("https://example.org", None, "example.org", "http://192.0.2.010/"),
        "authorization": Row("", None, f"Bearer {TOKEN}\n"),
    },
    "AgentTransport": {"agent": Row(Of("Agent"), None, "alice"), "tokens": TOKENS},
    "open_server": {
        "node": Row(Of("node"), None, "data"),
        "messaging": Row(Of("Agent"), "alice", 7),
        "files": path_row("files"),
    },
    "UDPTransport": {
        "nameservers": Row((), 7, "192.0.2.7", "example.org:53", word="nameservers|host:port"),
        "offload": FLAG,
        "large_datagrams": FLAG,
    },
    "StreamTransport": {"streams": Row(Of("PeerStream"), None, "text")},
    "StreamTransport.carry": {"stream": Row(Of("PeerStream"), None, "text")},
    "check_transport": {
        "make_pair": Row(tuple, None, (1, 2), echo),
        "listen": Row("127.0.0.1:0", 7, "127.0.0.1", word="address|host:port"),
    },
    "as_caller": {"app": Row(mirror, None, "main:app", echo), "aid": PEER},
    "run": {"async_fn": Row(echo, None, mirror), "seed": SEED, "backend": Row("trio", "curio", None)},
    "Network": {"seed": SEED, "loss": CHANCE, "delay_s": DELAY, "jitter_s": DELAY, "duplicates": CHANCE},
    "Network.node": {
        "data_dir": path_row("data"),
        "port": Row(4121, "4121", -1, 65536),
        "nat": NAT,
        "turn": FLAG,
        "clock_offset_s": OFFSET,
        "options": Row({}, {"listen": ":1"}, {"colour": 1}, word="listen|colour"),
    },
    "Network.transport": {"nat": NAT},
    "Network.set_clock": {"node": NODE, "offset_s": OFFSET},
    "Network.shape": {
        "node": NODE,
        "up_kbit_s": RATE,
        "down_kbit_s": RATE,
        "mtu": Row(None, "1500", 10),
        "queue_s": Row(0.1, "1", -1),
    },
    "Network.renumber": {"node": NODE},
    "Network.move": {"node": NODE, "nat": NAT},
    "Network.partition": {"groups": NODE},
    "Network.cut": {"one": NODE, "other": NODE},
    "Network.kill": {"node": NODE},
    "Agent.rotate": {"source": Row(None, "master.json", 7), "lifetime": LIFETIME},
}


def public_calls(covered):
    for name, member in covered.items():
        if name not in MADE_BY_THE_LIBRARY:
            yield name, member
        for method in vars(member) if inspect.isclass(member) else ():
            if method[0] != "_" and callable(getattr(member, method)):
                yield f"{name}.{method}", getattr(member, method)


@pytest.mark.parametrize("package", [a2al, blocking], ids=["async", "blocking"])
def test_every_parameter_has_a_row(package):
    found = {}
    for name, call in public_calls({name: getattr(package, name, one) for name, one in COVERED.items()}):
        parameters = set(inspect.signature(call).parameters) - {"self"}
        if parameters and name not in CALLED_BY_THE_LIBRARY:
            found[name] = parameters - {"source"} if name == "ObjectRef" else parameters  # which is private
    assert found == {name: set(rows) for name, rows in CALLS.items()}
    assert all(row.bad for rows in CALLS.values() for row in rows.values())


async def result(value):
    return await value if inspect.isawaitable(value) else value


async def set_scene(near, far, **more):
    """Alice could do all that the table has with Bob, who counts the streams and the bytes that reach him."""
    alice, bob, reached = await result(near.agent("alice")), await result(far.agent("bob")), Counter()
    await result(bob.access.allow(alice.aid))

    async def app(scope, receive, send):
        reached["requests"] += 1
        await mirror(scope, receive, send)

    await result(bob.serve(app, lifespan=False))
    await result(bob.notes.send(alice.aid, file=b"a file"))
    message = await result(alice.inbox.receive(hold=True))
    sent = await result(alice.notes.send(bob.aid, "hello"))
    await result(sent.wait())
    identity, wallet = MASTER.delegate(), a2al.MasterKey.generate(kind="ethereum")
    request = a2al.WalletRequest(wallet.aid)
    return SimpleNamespace(
        Agent=alice,
        Access=alice.access,
        Records=alice.records,
        Objects=alice.objects,
        PeerStream=await result(alice.connect(bob.aid)),
        Identity=identity,
        identity_json=identity.to_json(),
        MasterKey=MASTER,
        WalletRequest=request,
        node=near,
        peer=bob.aid,
        ref=message.file,
        sent=sent.id,
        scope={"extensions": {"a2al": {"caller": bob.aid}}},
        signature=identity.sign(BYTES.good, purpose=TEXT.good),
        wallet_signature=wallets.sign(wallet._master.kind, wallet._master.secret, request.message),
        reached=reached,
        StreamTransport=a2al.transports.StreamTransport(),
        **more,
    )


async def make_call(scene, name, **changes):
    owner, _, method = name.partition(".")
    call = getattr(getattr(scene, owner), method) if method else COVERED[name]
    given = {parameter: row.good for parameter, row in CALLS[name].items()} | changes
    given = {key: getattr(scene, one.name) if isinstance(one, Of) else one for key, one in given.items()}
    if isinstance(options := given.pop("options", {}), dict):
        given |= options
    first = next(iter(given))
    is_positional = inspect.signature(call).parameters[first].kind is not inspect.Parameter.KEYWORD_ONLY
    made = await result(call(*[given.pop(first)] if is_positional else [], **given))
    if name == "open_server":
        async with made:
            pass
    if name.startswith("Agent.serve"):
        await result(scene.Agent.stop_serving())


def assert_discreet(error, where):
    """Neither the error nor any behind it, whether or not a traceback would show that one."""
    while error is not None:
        said = f"{error} {error!r} {vars(error)} {getattr(error, 'filename', '')}"
        assert KEY_HEX[:12] not in said and KEY_HEX[52:64] not in said, where
        error = error.__cause__ or error.__context__


async def check_refusals(scene, names, effects):
    for name in names:
        for parameter, row in CALLS[name].items():
            for bad in row.bad:
                where, before = f"{name}({parameter}={bad!r:.40})", await effects()
                try:
                    await make_call(scene, name, **{parameter: bad})
                except (TypeError, ValueError, a2al.TooLarge) as error:
                    assert re.search(row.word or parameter, str(error), re.IGNORECASE), f"{where}: {error}"
                    assert_discreet(error, where)
                else:
                    pytest.fail(f"{where} was not refused")
                assert await effects() == before, where


def files_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*")}


async def test_a_bad_argument_is_refused_before_anything_is_sent_or_stored(network, tmp_path, monkeypatch):
    async def effects():
        for _ in range(10):  # so that whatever the call has started gets to act, while no time passes
            await anyio.lowlevel.checkpoint()
        changes = await near._services.store.run(lambda db: db.total_changes)
        return anyio.current_time(), len(network.trace), changes, files_in(tmp_path), dict(scene.reached)

    monkeypatch.chdir(tmp_path)
    async with network.node() as far, network.node() as near, network.node(nat="full-cone") as spare:
        scene = await set_scene(near, far, Network=network, spare=spare)
        await anyio.sleep(10)
        network.trace = []
        await check_refusals(scene, CALLS, effects)
        # The good values do work, so each refusal was of its bad one. And `effects` does see what they do.
        await scene.PeerStream.send(b"GET / HTTP/1.0\r\n\r\n")
        for name in [name for name in CALLS if name not in NEVER_RETURN_HERE]:
            before = await effects()
            await make_call(scene, name)
            if name in ("Agent.fetch", "Agent.discover", "Access.allow", "Objects.put", "MasterKey.save"):
                assert (await effects())[1:] != before[1:], name


def test_a_blocking_call_refuses_the_same(tmp_path, monkeypatch):
    async def effects():
        return files_in(tmp_path), dict(scene.reached), alice.access.rules(), alice.objects.list()

    monkeypatch.chdir(tmp_path)
    with blocking.Node(listen="127.0.0.1:0") as node:
        scene = anyio.run(set_scene, node, node)
        alice, identity = scene.Agent, scene.Agent.identity
        twins = [
            name
            for name in CALLS
            if type(getattr(scene, name.split(".")[0], 0)).__module__.startswith(blocking.__name__)
        ]
        assert {"Agent.fetch", "Objects.get", "PeerStream.receive"} < set(twins)
        anyio.run(check_refusals, scene, twins, effects)
        assert (alice.discover(CAPABILITY.good), alice.records.profile(alice.aid)) == ([], None)
        assert alice.identity == identity
        alice.serve(mirror)  # so no other service was put in place


@pytest.mark.slow
async def test_a_secret_in_the_wrong_place_is_in_no_error(network, tmp_path, monkeypatch):
    refused = set()
    async with network.node() as far, network.node() as near, network.node(nat="full-cone") as spare:
        scene = await set_scene(near, far, Network=network, spare=spare)
        for name, rows in CALLS.items():
            (tmp_path / name).mkdir()
            monkeypatch.chdir(tmp_path / name)
            for parameter in rows.keys() - {"password", "options"}:  # the right place; and those of `Node`
                is_path = KEY_JSON in rows[parameter].bad  # a word such as a token is a good name for a file
                for secret in [
                    KEY_JSON,
                    KEY_HEX,
                    KEY_JSON.encode(),
                    json.loads(KEY_JSON),
                    *[TOKEN] * (not is_path),
                ]:
                    try:
                        await make_call(scene, name, **{parameter: secret})
                    except (TypeError, ValueError, LookupError, OSError, a2al.A2ALError) as error:
                        assert_discreet(error, f"{name}({parameter}=)")
                        refused.add((name, parameter))
        for call in (near.agent, near.remove_agent, a2al.Identity, a2al.MasterKey):
            with pytest.raises((TypeError, ValueError, LookupError)) as caught:
                await result(call(KEY_JSON))
            assert_discreet(caught.value, call)
    assert {("Identity.load", "path"), ("Objects.put", "source"), ("Agent.fetch", "peer")} < refused


def test_a_damaged_key_file_is_in_no_error(tmp_path):
    for content in (KEY_JSON[:-1].encode(), KEY_JSON.encode() + b"\xff"):
        (tmp_path / "key").write_bytes(content)
        with pytest.raises(a2al.InvalidIdentity, match="not JSON") as caught:
            a2al.MasterKey.load(tmp_path / "key")
        assert_discreet(caught.value, content[-1:])
