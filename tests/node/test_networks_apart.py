"""A data folder that goes from one network to another, and hubs that only a peer names."""

import sqlite3
from contextlib import closing

import anyio
import pytest

import a2al
from a2al._net import node_state_sql as remembering
from a2al._net.node_state_sql import NETWORKS_MAX
from a2al._runtime import schema
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.responder import QUARANTINE_S
from a2al.core.identity.aid import node_id
from tests.support.agents import elsewhere, local_node, open_agent, until

pytestmark = pytest.mark.slow

KEY = "one long secret that the members share"


async def listed(agent, capability):
    return [listing.aid for listing in await agent.discover(capability)]


async def peers_of(*nodes):
    return [(await node.status()).peers for node in nodes]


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
            me = await open_agent(laptop, "me")
            await me.advertise("code.mine")
            async with network.node(tmp_path / "sleeper", **at_office) as node:
                sleeper = (await node.agent("sleeper")).aid
            hr = await office.agent("hr")
            await hr.advertise("data.payroll")
            await (await hr.notes.send(sleeper, "your pay")).wait(until="stored")

        async with network.node(tmp_path / "laptop", bootstrap=other.address) as laptop:
            await anyio.sleep(300)
            assert await peers_of(office, laptop, other) == [0, 1, 1]
            assert (await (await laptop.agent("me")).access.rules()).anyone == (not office_key)
            assert await listed(outsider, "data.payroll") == []
            assert await listed(outsider, "code.mine") == ([] if office_key else [me.aid])
            with pytest.raises(a2al.PeerNotFound):
                await outsider.resolve(sleeper)
        assert not other._services.dht.machine.responder.parcel_keys

        await close_office()
        async with network.node(tmp_path / "laptop", **at_office) as laptop:
            assert (await (await laptop.agent("me")).access.rules()).anyone
            options = {"network_key": office_key, "bootstrap": laptop.address}
            async with network.node(tmp_path / "sleeper", **options) as node:
                woken = await node.agent("sleeper")
                assert await listed(woken, "data.payroll") == [hr.aid]
                assert await listed(woken, "code.mine") == [me.aid]
                assert (await woken.inbox.receive(timeout=60)).text == "your pay"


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
        await until(lambda: seed._services.dht.peers)
        survey = await seed._services.dht.search_in_full(node_id(sleeper), 0)
        assert [one.has_parcels for one in survey.answerers] == [False]
        async with network.node(tmp_path / "sleeper", bootstrap=seed.address) as node:
            assert (await (await node.agent("sleeper")).inbox.receive(timeout=120)).text == "wake up"
            assert await peers_of(holder, node) == [2, 2]


async def test_the_old_networks_nodes_do_not_follow_a_node_that_keeps_its_port(network, tmp_path):
    async with network.node(bootstrap=()) as other, network.node(bootstrap=()) as office:
        async with (
            network.node(tmp_path / "laptop", bootstrap=office.address) as laptop,
            network.node(tmp_path / "colleague", bootstrap=office.address),
        ):
            await until(lambda: laptop._services.dht.peers == 2)
            network.kill(laptop)
        async with network.node(tmp_path / "laptop", bootstrap=other.address) as laptop:
            async with network.node(bootstrap=office.address):  # to which the office still names the laptop
                await anyio.sleep(QUARANTINE_S)
                assert await peers_of(laptop, other) == [1, 1]
            colleague = network.node(tmp_path / "colleague", bootstrap=office.address)
            network.move(colleague)
            async with colleague:  # which greets the laptop, from an address that is new to it
                await anyio.sleep(60)
                assert await peers_of(laptop, other) == [1, 1]


@pytest.mark.parametrize("lists_member", [False, True])
async def test_a_first_node_takes_its_members_to_another_network_only_if_it_lists_one(
    network, tmp_path, lists_member
):
    async with (
        network.node(bootstrap=()) as other,
        elsewhere(network, tmp_path, bootstrap=()) as (first, close_first),
        network.node(bootstrap=first.address) as member,
    ):
        await until(lambda: first._services.dht.peers)
        await close_first()
        seeds = [other.address, member.address] if lists_member else [other.address]
        async with network.node(tmp_path, bootstrap=seeds) as first:
            await anyio.sleep(90)
            assert await peers_of(first) == [len(seeds)]
            async with network.node(bootstrap=first.address) as newcomer:
                await until(lambda: newcomer._services.dht.peers)


async def test_a_listing_under_a_key_neither_replaces_nor_revives_one_under_none(network, tmp_path):
    async def briefs(key, change=None):
        async with network.node(tmp_path, network_key=key) as node:
            me = await node.agent("me")
            await (change(me) if change else anyio.sleep(3 * 3600))
            await me.advertise("other.thing")  # which forgets spent withdrawals
            return [listing.brief for listing in await me.discover("code.mine")]

    await briefs(None, lambda me: me.advertise("code.mine", brief="open"))
    await briefs(KEY, lambda me: me.advertise("code.mine", brief="private"))
    assert [await briefs(None), await briefs(KEY)] == [["open"], ["private"]]
    await briefs(KEY, lambda me: me.withdraw("code.mine"))
    assert [await briefs(KEY), await briefs(KEY), await briefs(None)] == [[], [], ["open"]]


async def test_a_first_node_that_names_a_member_as_its_seed_is_on_the_same_network(network, tmp_path):
    async with (
        elsewhere(network, tmp_path, bootstrap=()) as (first, close_first),
        elsewhere(network, bootstrap=first.address) as (second, close_second),
    ):
        agent, partner = await second.agent("agent"), second.address
        await agent.advertise("kept.here")
        await close_second()
        await close_first()
    for seeds in (partner, ()):
        async with network.node(tmp_path, bootstrap=seeds) as first:
            assert await listed(await first.agent("asker"), "kept.here") == [agent.aid]


@pytest.mark.anyio
async def test_each_network_has_its_own_port(tmp_path):
    async with local_node() as one, local_node() as other:
        addresses = []
        for seed in (one, other, one):
            async with local_node(tmp_path, bootstrap=seed.address) as node:
                addresses.append(node.address)
                await until(lambda: node._services.dht.peers)
    assert addresses[0] == addresses[2] != addresses[1]


@pytest.mark.limit("Networks that a folder remembers")
def test_only_the_latest_networks_are_remembered():
    aid = a2al.Identity.generate().aid
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(schema.NODE.migrations))
        for number in range(NETWORKS_MAX + 5):
            remembered = remembering.load(db, bytes(32), [f"192.0.2.1:{number + 1}"], b"", 0)
            remembering.save_peers(db, [NodeContact(aid, ("192.0.2.2", number))])
    assert remembered.former(0).addresses == {("192.0.2.2", port) for port in range(5, NETWORKS_MAX + 4)}


@pytest.mark.parametrize("is_named", [False, True])
async def test_a_node_on_a_lan_uses_a_public_hub_only_if_its_user_names_it(network, is_named):
    async with network.node(bootstrap=()) as hub, network.node(nat="full-cone", bootstrap=()) as seed:
        url, lan = f"ws://{hub.address}", {"nat": seed, "bootstrap": seed.address}
        async with network.node(**lan, hubs=[url] if is_named else []) as ours:
            options = {"nat": seed, "bootstrap": [seed.address, hub.address]}  # so ours meets a public node
            async with network.node(**options, hubs=url) as theirs:
                peer = (await open_agent(theirs)).aid
                assert (await theirs.status()).hubs == [url]
            with pytest.raises(a2al.PeerUnreachable) as failure:
                await (await ours.agent("caller")).fetch(peer, "/")
            assert ("name it in `hubs`" in str(failure.value)) != is_named
            assert ("not connected" in str(failure.value)) == is_named
