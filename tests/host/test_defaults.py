"""What a model gets from a host by default: closed agents, saved master keys, and no false `published`."""

import json
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client

import a2al.mcp
from tests.support.agents import local_node, until
from tests.support.shell import tcp_service

pytestmark = pytest.mark.sealed

CHANGES = [
    ("a2al_service_register", {"services": ["t.kept", "t.dropped"]}),
    ("a2al_service_unregister", {"service": "t.dropped"}),
    ("a2al_agent_publish_record", {"rec_type": 5, "payload_base64": "oA=="}),
    ("a2al_agent_publish", {}),
    ("a2al_agent_heartbeat", {}),
]


class Model:
    """A client of a node's tools. `shown` is all that they have said to it."""

    def __init__(self, client):
        self.client, self.shown = client, ""

    async def __call__(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        self.shown += result.content[0].text
        assert not result.is_error, result.content[0].text
        return result.structured_content

    async def fails(self, tool, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error
        return result.content[0].text

    async def register(self, keys=None, **options):
        keys = keys or await self("a2al_identity_generate")
        fields = {name: keys[name] for name in ("operational_private_key_hex", "delegation_proof_hex")}
        return await self("a2al_agent_register", **fields, **options)


@asynccontextmanager
async def model_of(node):
    async with a2al.mcp.open_server(node) as server, Client(server) as client:
        yield Model(client)


async def is_admitted(caller, aid, **options):
    try:
        return (await caller.fetch(aid, "/", **options)).text == "hello"
    except a2al.AccessDenied:
        return False


@pytest.fixture(scope="module")
def service():
    with tcp_service() as server:
        yield server.address


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_models_agent_is_closed_until_its_tools_open_it(service):
    async with local_node() as node, local_node(bootstrap=node.address) as far, model_of(node) as model:
        ada, eve = await far.agent("ada"), await far.agent("eve")

        async def admitted():
            return [one.name for one in (ada, eve) if await is_admitted(one, aid)]

        made = await model.register(service_tcp=service)
        aid = made["aid"]
        assert made["access"] == "deny" and made["hint"].startswith(f"Nobody can reach {service}")
        assert "a2al_access_allow" in made["hint"] and await admitted() == []
        await model("a2al_access_allow", aid=aid, peer=str(ada.aid))
        bound = await model("a2al_agent_patch", aid=aid, service_tcp=service)
        assert bound["hint"].startswith("Only 1 allowed agent can") and await admitted() == ["ada"]

        assert "Port 0" in await model.fails("a2al_agent_patch", aid=aid, service_tcp=":0", public=True)
        assert await admitted() == ["ada"]
        opened = await model("a2al_agent_patch", aid=aid, public=True)
        assert opened["hint"].startswith("Anyone") and await admitted() == ["ada", "eve"]
        denied = await model("a2al_access_deny", aid=aid, peer=str(ada.aid))
        assert "except 1 denied agent" in denied["hint"] and await admitted() == ["eve"]
        await model("a2al_access_forget", aid=aid, peer=str(ada.aid))
        assert await admitted() == ["ada", "eve"]
        await model("a2al_access_set_default", aid=aid, default="deny")
        assert await admitted() == []

        await model("a2al_access_allow", aid=aid, secret="sesame")
        assert await is_admitted(ada, aid, token="sesame")
        await model("a2al_access_forget", aid=aid, secret=True)
        assert not await is_admitted(eve, aid, token="sesame")
        rules = await model("a2al_access_get", aid=aid)
        assert [one["aid"] for one in rules["allow"]] == [str(ada.aid)]
        for tool in "a2al_access_allow", "a2al_access_forget":
            assert "either `peer`" in await model.fails(tool, aid=aid)


async def test_a_stored_agent_keeps_its_rules_and_a_removed_one_does_not(network, tmp_path):
    async with network.node(tmp_path) as node, model_of(node) as model:
        keys = await model("a2al_identity_generate")
        assert (await model.register(keys, public=True))["access"] == "public"
    async with network.node(tmp_path) as node, model_of(node) as model:
        assert (await model.register(keys))["access"] == "public"
        assert (await model.register(keys, public=False))["access"] == "deny"
        await model.register(keys, public=True)
        await model("a2al_agent_delete", aid=keys["aid"])
        assert (await model.register(keys))["access"] == "deny"


async def test_a_master_key_is_saved_and_not_shown_to_the_model(network, tmp_path):
    async with network.node(tmp_path) as node, model_of(node) as model:
        for tool in "a2al_identity_generate", "a2al_agents_generate_ethereum":
            keys = await model(tool)
            path = tmp_path / "master-keys" / f"{keys['aid']}.json"
            assert (keys["master_key_file"], path.stat().st_mode & 0o777) == (str(path), 0o600)
            await model.register(keys, name=tool)
            [secret] = [value for name, value in json.loads(path.read_text()).items() if name != "aid"]
            assert secret[:64] not in model.shown
            agent = await node.agent(tool)
            before = agent.identity
            await agent.rotate()
            assert agent.identity != before

        (tmp_path / "master-keys").rename(tmp_path / "offline")
        (tmp_path / "master-keys").touch()
        assert "cannot be saved" in await model.fails("a2al_identity_generate")


async def test_a_node_with_no_folder_hands_the_master_key_over(network, tmp_path):
    async with network.node() as node, model_of(node) as model:
        keys = await model("a2al_identity_generate")
    (path := tmp_path / "keys.json").write_text(json.dumps(keys))
    assert str(a2al.MasterKey.load(path).aid) == keys["aid"] and "master_key_file" not in keys


async def claims(model, aid):
    """Each way in which the tools say that the node and the agent are published."""
    status, agent = await model("a2al_status"), await model("a2al_agent_get", aid=aid)
    said = [status["node_published"], status["node_last_publish_at"]]
    said += [agent["published_to_dht"], agent["last_publish_at"], agent["dht_record_expires_at"]]
    said.append((await model("a2al_agent_probe", aid=aid))["published_endpoints"])
    said += [(await model(tool, aid=aid, **arguments))["published"] for tool, arguments in CHANGES]
    return {bool(one) for one in said}


@pytest.mark.slow
@pytest.mark.parametrize("nat", ["none", "port-restricted"])
async def test_nothing_is_published_until_a_peer_can_find_it(network, nat):
    async with network.node() as node, model_of(node) as model:
        made = await model.register()
        aid = made["aid"]
        assert made["published"] is False and await claims(model, aid) == {False}
        again = await model("a2al_agent_publish", aid=aid)
        assert again["ok"] is False and "no peers" in again["hint"]
        note = await model("a2al_mailbox_send", aid=aid, recipient=str(a2al.Identity.generate().aid))
        assert note["status"] == "queued" and "no peers" in note["hint"]
        assert "nobody else was asked" in (await model("a2al_discover", services=["t.other"]))["hint"]

        async with network.node(nat=nat) as far:
            reader = await far.agent("reader")
            assert [str(one.aid) for one in await reader.discover("t.kept")] == [aid]

            async def is_published():
                return (await model("a2al_agent_heartbeat", aid=aid))["published"]

            await until(is_published)
            assert await claims(model, aid) == {True}
            assert "hint" not in await model("a2al_discover", services=["t.other"])
        if nat == "none":  # the peer has gone, and the node does not know it yet
            assert (await model("a2al_agent_publish", aid=aid))["published"] is False


@pytest.mark.slow
async def test_an_agent_made_as_the_only_peer_dies_is_never_said_to_be_published(network):
    async with network.node() as far, network.node() as node, model_of(node) as model:
        await until(lambda: node._services.dht.peers)
        network.kill(far)
        said = set()
        async with anyio.create_task_group() as group:
            group.start_soon(model.register)
            for _ in range(20):
                await anyio.sleep(0.25)
                said |= {one["published_to_dht"] for one in (await model("a2al_agents_list"))["agents"]}
    assert said == {False}


@pytest.mark.slow
async def test_a_node_that_rejoins_by_a_saved_peer_does_not_say_that_a_seed_answered(network, tmp_path):
    key = "the key by which the folder knows its network"
    async with network.node(network_key=key) as far:
        for seed in (far.address, "198.18.9.9:4121"):
            async with (
                network.node(tmp_path, bootstrap=seed, network_key=key) as node,
                model_of(node) as model,
            ):
                await anyio.sleep(5)
                status = await model("a2al_status")
                assert (status["dht_peers"], status["has_reached_seed"]) == (1, seed == far.address)
