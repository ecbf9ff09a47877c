"""A data folder that goes from one network to another, and hubs that only a peer names."""

import sqlite3
from contextlib import closing

import anyio
import pytest

import a2al
from a2al._store import network as remembering
from a2al._store import schema
from a2al._store.networks import NETWORKS_MAX
from a2al.core.identity.aid import node_id
from tests.lab.agents import elsewhere, local_node, open_agent, until

KEY = "one long secret that the members share"


async def listed(agent, capability):
    return [listing.aid for listing in await agent.discover(capability)]


async def peers_of(*nodes):
    return [(await node.status()).peers for node in nodes]


@pytest.mark.slow
@pytest.mark.parametrize("office_key", [None, KEY], ids=["open", "private"])
async def test_what_is_held_for_one_network_is_not_shown_on_another_and_is_not_lost(
    network, tmp_path, office_key
):
    """The laptop keeps its address, and the office's node goes on calling it there."""
    at_office = {"network_key": office_key}
    async with (
        network.node(bootstrap=()) as other,
        elsewhere(network, bootstrap=(), **at_office) as (office, close_office),
    ):
        outsider, at_office["bootstrap"] = await other.agent("outsider"), office.address
        async with network.node(tmp_path / "laptop", **at_office) as laptop:
            me = await laptop.agent("me")
            await me.advertise("code.mine")
            async with network.node(tmp_path / "sleeper", **at_office) as node:
                sleeper = (await node.agent("sleeper")).aid
            hr = await office.agent("hr")
            await hr.advertise("data.payroll")
            await (await hr.notes.send(sleeper, "your pay")).wait(until="stored")

        async with network.node(tmp_path / "laptop", bootstrap=other.address) as laptop:
            await anyio.sleep(300)
            assert await peers_of(office, laptop, other) == [0, 1, 1]
            assert await listed(outsider, "data.payroll") == []
            assert await listed(outsider, "code.mine") == ([] if office_key else [me.aid])
            with pytest.raises(a2al.PeerNotFound):
                await outsider.resolve(sleeper)
        assert not other._wiring.dht.machine.responder.parcel_keys

        await close_office()
        async with network.node(tmp_path / "laptop", **at_office) as laptop:
            options = {"network_key": office_key, "bootstrap": laptop.address}
            async with network.node(tmp_path / "sleeper", **options) as node:
                woken = await node.agent("sleeper")
                assert await listed(woken, "data.payroll") == [hr.aid]
                assert await listed(woken, "code.mine") == [me.aid]
                assert (await woken.inbox.receive(timeout=60)).text == "your pay"


@pytest.mark.slow
async def test_when_a_seed_moves_its_network_goes_on_and_mail_still_reaches_its_recipient(network, tmp_path):
    async with elsewhere(network, bootstrap=()) as (old_seed, close_old_seed):
        before = {"bootstrap": old_seed.address}
        async with network.node(tmp_path / "holder", **before):
            async with network.node(tmp_path / "sleeper", **before) as node:
                sleeper = (await node.agent("sleeper")).aid
            sender = await old_seed.agent("sender")
            await (await sender.notes.send(sleeper, "wake up")).wait(until="stored")
            await close_old_seed()
    async with (
        network.node(bootstrap=()) as seed,
        network.node(tmp_path / "holder", bootstrap=seed.address) as holder,
    ):
        await until(lambda: seed._wiring.dht.peers)
        survey = await seed._wiring.dht.survey(node_id(sleeper), 0)
        assert [one.has_parcels for one in survey.answerers] == [False]
        async with network.node(tmp_path / "sleeper", bootstrap=seed.address) as node:
            assert (await (await node.agent("sleeper")).inbox.receive(timeout=120)).text == "wake up"
            assert await peers_of(holder, node) == [2, 2]


async def test_a_seed_that_changes_its_own_seeds_keeps_those_who_name_it(network, tmp_path):
    async with (
        network.node(bootstrap=()) as new_partner,
        elsewhere(network, tmp_path, bootstrap="198.18.9.9:4121") as (seed, close_seed),
        network.node(bootstrap=seed.address) as member,
    ):
        await until(lambda: seed._wiring.dht.peers)
        await close_seed()
        async with network.node(tmp_path, bootstrap=new_partner.address) as seed:
            await anyio.sleep(90)
            assert await peers_of(seed, member) == [2, 2]


async def test_a_first_node_that_names_a_member_as_its_seed_is_on_the_same_network(network, tmp_path):
    async with (
        elsewhere(network, tmp_path, bootstrap=()) as (first, close_first),
        elsewhere(network, bootstrap=first.address) as (second, close_second),
    ):
        agent, partner = await second.agent("agent"), second.address
        await agent.advertise("kept.here")
        await close_second()
        await close_first()
    async with network.node(tmp_path, bootstrap=partner) as first:
        assert await listed(await first.agent("asker"), "kept.here") == [agent.aid]


@pytest.mark.anyio
async def test_each_network_has_its_own_port(tmp_path):
    addresses = []
    for seed in ("127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:1"):
        with anyio.CancelScope() as scope:
            async with local_node(tmp_path, bootstrap=seed) as node:
                addresses.append(node.address)
                scope.cancel()
    assert addresses[0] == addresses[2] != addresses[1]


@pytest.mark.limit("Networks that a folder remembers")
def test_only_the_latest_networks_are_remembered():
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(schema.MIGRATIONS))
        for number in range(NETWORKS_MAX + 5):
            remembered = remembering.load(db, bytes(32), [f"192.0.2.1:{number + 1}"], b"")
            remembering.save_peers(db, [("192.0.2.2", number)])
        assert remembered.former_peers == {("192.0.2.2", port) for port in range(4, NETWORKS_MAX + 4)}


@pytest.mark.parametrize("is_named", [False, True])
async def test_a_node_on_a_lan_uses_a_public_hub_only_if_its_user_names_it(network, is_named):
    async with network.node(bootstrap=()) as hub, network.node(nat="full-cone", bootstrap=()) as seed:
        url, lan = f"ws://{hub.address}", {"nat": seed, "bootstrap": seed.address}
        async with network.node(**lan, hubs=[url] if is_named else []) as ours:
            async with network.node(**lan, hubs=url) as theirs:
                peer = (await open_agent(theirs)).aid
                assert (await theirs.status()).hubs == [url]
            with pytest.raises(a2al.PeerUnreachable) as failure:
                await (await ours.agent("caller")).fetch(peer, "/")
            assert ("name it in `hubs`" in str(failure.value)) != is_named
            assert ("not connected" in str(failure.value)) == is_named
