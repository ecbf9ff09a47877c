"""Seeds by name, the public network's backup nodes, and address families, with a mock DNS server."""

import socket
from contextlib import asynccontextmanager

import anyio
import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
import pytest

import a2al
from a2al.transports import UDPTransport
from tests.support.agents import local_node, open_agent, until
from tests.support.reference import free_port

pytestmark = [pytest.mark.anyio, pytest.mark.sealed, pytest.mark.slow]

SEEDS, BACKUPS = "_a2al-bootstrap.a2al.org.", "_a2al-bootstrap.tngld.net."


@asynccontextmanager
async def name_server(zone):
    """Yield a function that makes nodes which use this server, and the list of the names asked for."""

    async def answer():
        async for packet, client in udp:
            reply = dns.message.make_response(query := dns.message.from_wire(packet))
            name, kind = str(query.question[0].name), dns.rdatatype.to_text(query.question[0].rdtype)
            asked.append(name)
            if name not in zone:
                reply.set_rcode(dns.rcode.NXDOMAIN)
            elif records := zone[name].get(kind):
                reply.answer.append(dns.rrset.from_text(name, 60, "IN", kind, *records))
            await udp.send((reply.to_wire(), client))

    asked = []
    async with (
        await anyio.create_udp_socket(local_host="127.0.0.1") as udp,
        anyio.create_task_group() as group,
    ):
        group.start_soon(answer)
        server = f"127.0.0.1:{udp.extra(anyio.abc.SocketAttribute.local_port)}"
        yield (
            lambda *args, **options: local_node(
                *args, transport=UDPTransport(nameservers=[server]), **options
            ),
            asked,
        )
        group.cancel_scope.cancel()


async def has_peers(node, count):
    return (await node.status()).peers == count


async def test_a_dns_seed_is_read_in_every_form_and_no_public_name_is_asked_for():
    async with local_node() as one, local_node() as two, local_node() as three:
        named = two.address.replace("127.0.0.1", "two.test")
        records = [f'"junk, {one.address[:5]}" "{one.address[5:]};{named} gone.test:1"', f'"{three.address}"']
        zone = {"seeds.test.": {"TXT": records}, "two.test.": {"A": ["127.0.0.1"]}}
        async with (
            name_server(zone) as (new_node, asked),
            new_node(bootstrap=["dns:seeds.test", "dns:no.test"]) as node,
        ):
            await until(lambda: has_peers(node, 3))
            with pytest.raises(a2al.PeerNotFound):
                await (await node.agent("alice")).resolve(a2al.Identity.generate().aid)
    assert all(name.endswith(".test.") for name in asked)


async def test_a_name_that_is_listed_late_is_joined():
    async with (
        local_node() as seed,
        name_server(zone := {}) as (new_node, asked),
        new_node(bootstrap="dns:late.test") as node,
    ):
        await until(lambda: asked)
        zone["late.test."] = {"TXT": [seed.address]}
        await until(lambda: has_peers(node, 1))
        assert (await seed.status()).endpoints == [f"quic://{seed.address}"]


async def test_the_public_networks_backup_nodes_hold_our_records_and_are_asked_last():
    async with local_node() as seed, local_node() as backup:
        hidden = await open_agent(backup)
        await hidden.advertise("demo.hidden")
        zone = {SEEDS: {"TXT": [seed.address]}, BACKUPS: {"TXT": [backup.address]}}
        async with name_server(zone) as (new_node, _), new_node(bootstrap=a2al.PUBLIC_NETWORK) as node:
            alice = await node.agent("alice")
            assert [listing.aid for listing in await until(lambda: alice.discover("demo.hidden"))] == [
                hidden.aid
            ]
            assert (await alice.fetch(hidden.aid, "/")).status_code == 200
            await alice.advertise("demo.shown")
        assert (await hidden.resolve(alice.aid)).aid == alice.aid


async def test_backup_nodes_are_seeds_of_last_resort():
    async with local_node() as backup:
        zone = {SEEDS: {"TXT": [f"127.0.0.1:{free_port()}"]}, BACKUPS: {"TXT": [backup.address]}}
        async with name_server(zone) as (new_node, asked), new_node(bootstrap=a2al.PUBLIC_NETWORK) as node:
            await until(lambda: has_peers(node, 1))
    assert set(asked) == {SEEDS, BACKUPS}


async def test_saved_peers_are_not_greeted_under_other_seeds(tmp_path):
    async with local_node() as old, local_node() as new:
        async with local_node(tmp_path, bootstrap=old.address) as node:
            await node.agent("alice")
        for bootstrap, peers in [((), 0), (new.address, 1)]:
            async with local_node(tmp_path, listen=f"127.0.0.1:{free_port()}", bootstrap=bootstrap) as node:
                await node.agent("alice")
                assert (await node.status()).peers == peers


@pytest.mark.parametrize("offload", [True, False])
async def test_ipv4_and_ipv6_nodes_meet_through_one_that_has_both(offload):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this system has no IPv6")

    def node(listen, *seeds):
        return a2al.Node(listen=listen, bootstrap=seeds, transport=UDPTransport(offload=offload))

    port, body = free_port(), "0123456789" * 200_000
    async with (
        node(f":{port}") as both,
        node("127.0.0.1:0", both.address) as four,
        node("[::1]:0", f"[::1]:{port}") as six,
    ):
        agents = [await open_agent(node) for node in (both, four, six)]
        assert six.address.startswith("[::1]:")
        for one, other in [(0, 1), (1, 0), (0, 2), (2, 0)]:
            assert (await agents[one].fetch(agents[other].aid, "/", content=body)).json()["body"] == body
        assert (await agents[1].resolve(agents[2].aid)).endpoints == [f"quic://{six.address}"]
