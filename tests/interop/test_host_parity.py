"""What a2ald's users have written works against us."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from a2al._host.api.toolbox import OPERATIONS
from tests.support import reference, script
from tests.support.hosted import Api, hosted

pytestmark = pytest.mark.a2ald

NOT_KEPT = {"https_url", "replica_seen_at"}  # which a2ald itself may leave out
MASTER_KEYS = {"master_private_key_hex", "ethereum_private_key_hex"}  # which our tools save, and do not show
SETTINGS = ("ice_stun_urls",)  # which the lab gives to a2ald alone
STREAMS = [
    "GET /events",
    "GET ~/events",
    "POST ~/cas",
    "GET ~/cas/{}",
    "GET /aid/{}/cas/{}",
    "POST /mcp/call",
]
OUR_WORDS = re.compile(
    "PATCH ~|~/(acl|chat|records|groups)|/mcp/call|after_seq"
)  # where `error` is a sentence


def differences(theirs, ours, at):
    """Ours may have more fields. Go writes null for whatever is empty."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        if at.endswith(".pending"):  # by AID
            return differences(list(theirs.values()), list(ours.values()), at + "[]")
        missing = [f"{at} lacks {key}" for key in theirs.keys() - ours.keys() - NOT_KEPT]
        return missing + [
            one
            for key in theirs.keys() & ours.keys()
            for one in differences(theirs[key], ours[key], f"{at}.{key}")
        ]
    if isinstance(theirs, list) and isinstance(ours, list) and not at.endswith(SETTINGS):
        return [
            one
            for item in theirs
            for one in min((differences(item, own, at) for own in ours), key=len, default=[f"{at} is empty"])
        ]
    kinds = {float if type(value) is int else type(value) for value in (theirs, ours)}
    return (
        [] if len(kinds) == 1 or (theirs is None and not ours) else [f"{at}: {theirs!r:.60} and {ours!r:.60}"]
    )


def bare(route):
    return re.sub(r"\{[^}]*\}|demo\.one", "{}", route.partition("?")[0].replace("/allow/", "/{}/"))


def test_one_script_gets_answers_of_the_same_shapes(tmp_path):
    with ExitStack() as stack:
        first = stack.enter_context(reference.Reference())
        daemons = first, stack.enter_context(reference.Reference([first.address]))
        apis = [
            stack.enter_context(Api(f"http://127.0.0.1:{one.api_port}", one.address, None)) for one in daemons
        ]
        theirs, their_tools = script.play(*apis)
    with hosted(tmp_path / "a") as a, hosted(tmp_path / "b", "--bootstrap", a.address) as b:
        ours, our_tools = script.play(a, b, token=a.token)

    assert list(ours) == list(theirs)
    found = []
    for step, (status, answer) in theirs.items():
        found += [f"{step}: {status} and {ours[step][0]}: {answer} {ours[step][1]}"] * (
            status != ours[step][0]
        )
        if "a2al_" in step and "generate" in step:
            answer = {name: value for name, value in answer.items() if name not in MASTER_KEYS}
        found += differences(answer, ours[step][1], step)
        if isinstance(answer, dict) and "error" in answer and not OUR_WORDS.search(step):
            found += [f"{step}: {answer} and {ours[step][1]}"] * (
                answer["error"] != ours[step][1].get("error")
            )
    assert not found, "\n".join(found)

    our_tools = {name: tool for name, tool in our_tools.items() if not name.startswith("a2al_access_")}
    assert our_tools.keys() == their_tools.keys() - {"a2al_wake_handle"}
    for name, tool in our_tools.items():
        own, other = tool["inputSchema"], their_tools[name]["inputSchema"]
        assert own["properties"].keys() >= other.get("properties", {}).keys(), name
        assert set(own.get("required", ())) <= set(other.get("required", ())), name
        assert tool["description"] not in ("", their_tools[name]["description"])
    steps = {bare(step.split(" ", 1)[1]) for step in ours}
    routes = {bare(one.route) for one in OPERATIONS if one.route and "/host/" not in one.route}
    assert (routes | set(STREAMS) | our_tools.keys()) - steps == {
        "a2al_fetch"
    }  # which a2ald's schema refuses


SIDECAR = """
import base64, sys, a2al
client = a2al.Client(sys.argv[1])
assert client.health() == {"status": "ok"} and client.config_get()["api_addr"] in sys.argv[1]
aid = client.agent_register(client.identity_generate() | {"service_tcp": sys.argv[2], "public": True})["aid"]
assert (published := client.agent_publish(aid))["ok"] is published["published"] is False  # it has no peers
assert client.agents_list()["agents"][0]["aid"] == client.resolve(aid)["address"]
assert base64.b64decode(client.fetch(aid, headers={"X-A": ["b"]})["body"]) == b"hello"
assert client.connect(aid)["allowed"]
id = client.tunnel_open(aid, local_aid=aid, idle_timeout_sec=60)["id"]
assert client.tunnel_status(id)["id"] == client.tunnel_list()["tunnels"][0]["id"]
assert client.tunnel_close(id) is None
try:
    client.tunnel_status(id)
except RuntimeError as error:
    print(a2al.__file__, error)
"""


def test_the_sidecars_client_works(tmp_path):
    with hosted(tmp_path / "a") as api, script.service(script.Side(api, {}, {})) as address:
        command = [sys.executable, "-S", "-c", SIDECAR, api.url, address]
        said = subprocess.check_output(command, cwd=reference.SIDECAR.parent, text=True)
    assert str(reference.SIDECAR) in said and "HTTP 404" in said and "tunnel not found" in said
