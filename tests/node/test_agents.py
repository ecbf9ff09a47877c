"""Agents on a node: keeping, moving, rotating and removing them."""

import math
import sqlite3
from contextlib import closing, suppress

import anyio
import pytest

import a2al
from a2al.core.identity.delegation import read_proof
from tests.support.agents import elsewhere, local_node, nodes, open_agent


async def test_an_agent_keeps_its_aid_rules_and_listings_across_a_restart(network, tmp_path):
    async with network.node(tmp_path) as node:
        before = await open_agent(node, "Übersetzer / 1")
        await before.advertise("lang.translate", tags=["de"])
    (tmp_path / "master-keys" / f"{before.aid}.json").unlink()
    await anyio.sleep(2 * 3600)
    async with network.node(tmp_path) as node, network.node() as other:
        assert [(agent.name, agent.aid) for agent in await node.agents()] == [("Übersetzer / 1", before.aid)]
        assert (await (await node.agent("Übersetzer / 1")).access.rules()).anyone
        [listing] = await (await other.agent("seeker")).discover("lang.translate")
        assert (listing.aid, listing.tags) == (before.aid, ["de"])


async def test_an_agent_moves_to_another_machine(network, tmp_path):
    async with network.node() as seed:
        alice = await seed.agent("alice")
        async with network.node() as old:
            bob = await open_agent(old)
            bob.identity.save(tmp_path / "bob.json")
            await alice.fetch(bob.aid, "/")
        async with network.node() as new:
            await open_agent(new, "moved", identity=a2al.Identity.load(tmp_path / "bob.json"))
            assert (await alice.fetch(bob.aid, "/")).status_code == 200
            assert (await alice.resolve(bob.aid)).endpoints == [f"quic://{new.address}"]


@pytest.mark.parametrize("kind", ["native", "ethereum", "paralism"])
async def test_each_kind_of_aid_calls_and_is_called(network, kind):
    async with nodes(network, 2) as both:
        one, two = [
            await open_agent(node, identity=a2al.MasterKey.generate(kind=kind).delegate()) for node in both
        ]
        assert (await one.fetch(two.aid, "/")).json()["caller"] == str(one.aid)
        async with two.http_client() as client:
            assert (await client.get(f"a2al://{one.aid}/")).json()["caller"] == str(two.aid)


@pytest.mark.slow
async def test_many_agents_share_a_node_and_call_each_other_with_no_network(network):
    async with nodes(network, 2) as (home, away):
        agents = [await open_agent(home, f"agent {number}") for number in range(40)]
        visitor = await away.agent("visitor")
        for agent in agents:
            assert (await visitor.fetch(agent.aid, "/")).json()["headers"]["host"] == str(agent.aid).lower()
        network.loss = 1
        for agent in agents:
            assert (await agent.fetch(agents[0].aid, "/")).json()["caller"] == str(agent.aid)


async def test_one_name_asked_for_twice_at_once_is_one_agent(network, tmp_path):
    async def ask():
        aids.add((await node.agent("twin")).aid)

    aids = set()
    async with network.node(tmp_path) as node, anyio.create_task_group() as group:
        group.start_soon(ask)
        group.start_soon(ask)
    assert [path.stem for path in (tmp_path / "master-keys").iterdir()] == [str(aid) for aid in aids]


async def test_a_name_and_an_identity_must_agree(network):
    async with network.node() as node:
        agent = await node.agent("one")
        assert await node.agent("one", identity=agent.identity) is agent
        with pytest.raises(a2al.InvalidIdentity, match="Give it another name"):
            await node.agent("one", identity=a2al.Identity.generate())
        with pytest.raises(a2al.InvalidIdentity, match="under the name 'one'"):
            await node.agent("two", identity=agent.identity)
        with pytest.raises(ValueError, match="name"):
            await node.agent("")
        assert await node.agents() == [agent]


async def test_rotation_keeps_the_aid_and_the_old_key_for_notes(network, tmp_path):
    async with network.node(tmp_path) as home, network.node() as away:
        bob, alice = await open_agent(home), await open_agent(away)
        await bob.advertise("demo.rotate")
        await alice.fetch(bob.aid, "/")
        old = bob.identity
        await bob.rotate()
        assert (bob.identity.aid, bob.identity.issued_at) == (old.aid, old.issued_at + 1)
        assert [listing.aid for listing in await alice.discover("demo.rotate")] == [bob.aid]
        assert (await alice.fetch(bob.aid, "/")).status_code == 200
        assert (await bob.fetch(alice.aid, "/")).json()["caller"] == str(old.aid)
    async with network.node(tmp_path) as home:
        assert (await home.agent("bob")).identity == bob.identity
        with pytest.raises(a2al.InvalidIdentity, match="not issued after"):
            await home.agent("bob", identity=old)
    with closing(sqlite3.connect(tmp_path / "node.db")) as db:
        assert db.execute("SELECT seed FROM retired_keys").fetchall() == [(old._signer.key.seed,)]


async def test_rotation_says_where_it_looked_for_an_offline_master_key(network, tmp_path):
    async with network.node(tmp_path / "node") as node:
        bob = await node.agent("bob")
        offline = (tmp_path / "node" / "master-keys" / f"{bob.aid}.json").rename(tmp_path / "safe.json")
        with pytest.raises(a2al.InvalidIdentity, match="master-keys"):
            await bob.rotate()
        with pytest.raises(a2al.InvalidIdentity, match="cannot replace"):
            await bob.rotate(a2al.MasterKey.generate())
        await bob.rotate(a2al.MasterKey.load(offline), lifetime=100)
        assert bob.identity.expires_at == bob.identity.issued_at + 100
        assert not list((tmp_path / "node" / "master-keys").iterdir())


async def test_a_master_key_that_cannot_be_read_is_not_called_missing(network, tmp_path):
    async with network.node(tmp_path) as node:
        bob = await node.agent("bob")
        (path := tmp_path / "master-keys" / f"{bob.aid}.json").unlink()
        path.symlink_to(path)  # a mode would not keep root out
        with pytest.raises(OSError, match="symbolic links"):
            await bob.rotate()


async def test_a_superseded_key_is_refused_on_old_and_new_connections_and_after_a_restart(network, tmp_path):
    master = a2al.MasterKey.generate()
    stolen = master.delegate()
    async with network.node() as hideout, elsewhere(network, tmp_path) as (shop, close_shop):
        service, thief = await open_agent(shop), await hideout.agent("thief", identity=stolen)
        await thief.fetch(service.aid, "/")
        async with network.node() as home:
            network.partition(hideout)
            await home.agent("owner", identity=master.delegate(replacing=stolen))
        network.heal()
        with pytest.raises((a2al.PeerUnreachable, a2al.InvalidIdentity), match="rotated to a newer key"):
            await thief.fetch(service.aid, "/")
        await close_shop()
    await anyio.sleep(9 * 24 * 3600)  # every record of the new key has expired
    async with network.node(tmp_path) as shop, network.node() as hideout:
        await open_agent(shop)
        thief = await hideout.agent("thief", identity=stolen)
        with pytest.raises(a2al.PeerUnreachable, match="rotated to a newer key"):
            await thief.fetch(service.aid, "/")
        with pytest.raises(a2al.PeerNotFound):
            await (await shop.agent("bob")).resolve(stolen.aid)


async def test_an_expired_agent_is_refused_until_it_rotates(network):
    async with nodes(network, 2) as (home, away):
        bob = await open_agent(home, identity=a2al.Identity.generate(lifetime=600))
        alice = await open_agent(away)
        await alice.fetch(bob.aid, "/")
        await anyio.sleep(700)
        with pytest.raises(a2al.InvalidIdentity, match="expired"):
            await bob.fetch(alice.aid, "/")
        with pytest.raises(a2al.PeerUnreachable, match="expired"):
            await alice.fetch(bob.aid, "/")
        with pytest.raises(a2al.InvalidIdentity, match="expired"):
            await away.agent("late", identity=bob.identity)
        await bob.rotate()
        assert (await alice.fetch(bob.aid, "/")).status_code == 200


async def test_a_removed_agent_is_gone_but_for_its_master_key(network, tmp_path):
    async with network.node(tmp_path) as home, network.node() as away:
        bob, alice = await open_agent(home), await away.agent("alice")
        await bob.advertise("demo.gone")
        await alice.fetch(bob.aid, "/")
        await home.remove_agent("bob")
        assert await alice.discover("demo.gone") == []
        with pytest.raises(a2al.PeerUnreachable, match="answered in its place"):
            await alice.fetch(bob.aid, "/")
        with pytest.raises(a2al.NodeClosed, match="removed"):
            await bob.fetch(alice.aid, "/")
        with pytest.raises(LookupError):
            await home.remove_agent("bob")
    async with network.node(tmp_path) as home:
        assert await home.agents() == []
    assert a2al.MasterKey.load(tmp_path / "master-keys" / f"{bob.aid}.json").aid == bob.aid
    assert bob.identity._signer.key.seed not in (tmp_path / "node.db").read_bytes()


async def test_rotation_keeps_a_lifetime_unless_it_is_lifted(network):
    async with network.node() as node:
        bob = await node.agent("bob", identity=a2al.Identity.generate(lifetime=600))
        await bob.rotate()
        assert bob.identity.expires_at == bob.identity.issued_at + 600
        await bob.rotate(lifetime=math.inf)
        assert bob.identity.expires_at is None


async def test_an_agent_restored_from_before_a_rotation_is_told_so(network, caplog):
    identity = a2al.Identity.generate()
    async with network.node() as seed:
        alice = await open_agent(seed)
        async with network.node() as node:
            backup = (bob := await node.agent("bob", identity=identity)).identity
            await bob.rotate()
        await anyio.sleep(5)
        async with network.node() as node:
            bob = await node.agent("bob", identity=backup)
            assert "rotated to a newer key" in caplog.text
            with pytest.raises(a2al.InvalidIdentity, match="rotate again"):
                await bob.fetch(alice.aid, "/")
            await bob.rotate(identity.master_key)
            assert (await bob.fetch(alice.aid, "/")).status_code == 200


async def cancelled_after(turns, call, *arguments):
    async with anyio.create_task_group() as group:
        group.start_soon(call, *arguments)
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()
        group.cancel_scope.cancel()


@pytest.mark.anyio
async def test_a_change_cancelled_at_any_moment_can_be_made_again(tmp_path):
    async with local_node(tmp_path) as node:
        for turns in range(0, 120, 2):
            await cancelled_after(turns, node.agent, "bob")
            bob = await node.agent("bob")
            await cancelled_after(turns, bob.rotate)
            await bob.rotate()
            issued = await node._services.store.run(
                lambda db: db.execute("SELECT proof FROM retired_keys").fetchall()
            )
            assert all(read_proof(proof).issued_at < bob.identity.issued_at for (proof,) in issued)
            await cancelled_after(turns, bob.advertise, "demo.x")
            await bob.withdraw("demo.x")
            assert await bob.discover("demo.x") == []
            await cancelled_after(turns, node.remove_agent, "bob")
            with suppress(LookupError):
                await node.remove_agent("bob")
            assert await node.agents() == []
