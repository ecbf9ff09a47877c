"""Capabilities and addresses as people type them."""

import socket

import anyio
import pytest

import a2al
from a2al.core.addresses import parse_address
from a2al.core.dht import payloads
from a2al.core.dht.publisher import RecordSpec
from a2al.core.dht.records import RecordType
from a2al.core.nat.signaling import Hub
from a2al.transports import UDPTransport
from a2al.transports._turn_server import endpoints
from tests.support.agents import local_node, pair


async def test_white_space_around_a_capability_or_a_tag_does_not_hide_a_listing(network):
    async with pair(network) as (alice, bob):
        await alice.advertise("\ufefflang.translate\r\n", tags=[" de\n"], protocols="mcp\u00a0")
        [listing] = await bob.discover("lang.translate", tags="de", protocols="mcp")
        assert (listing.capability, listing.tags, listing.protocols) == ("lang.translate", ["de"], ["mcp"])
        assert await bob.discover(" lang.translate ", tags="de ", protocols=" mcp") == [listing]
        await alice.withdraw("lang.translate\n")
        assert await bob.discover("lang.translate") == []


async def test_a_listing_that_was_stored_with_its_white_space_can_be_withdrawn(network):
    async def types_held():
        sightings = await node._services.dht.search(key, RecordType.LISTING)
        return [sighting.verified.record.type for sighting in sightings]

    async with network.node() as node, network.node():
        alice, key = await node.agent("alice"), payloads.capability_key("old\n")
        payload = payloads.encode_listing(a2al.Listing(alice.aid, "old\n"))
        await alice._services.publications.put(RecordSpec(key, RecordType.LISTING, payload))
        assert await types_held() == [RecordType.LISTING]
        await alice.withdraw("old\n")
        assert RecordType.LISTING not in await types_held()


@pytest.mark.parametrize("host", ["192.000.002.010", "\uff11\uff19\uff12.0.2.\uff10\uff11\uff10"], ids=ascii)
def test_padded_numbers_are_decimal_in_every_address(host):
    address = "192.0.2.10", 4121
    assert parse_address(f"{host}:4121") == address
    assert Hub.parse("ws://192.000.002.010:4121").address == address
    assert endpoints(a2al.TurnServer(f"turn:{host}:4121", secret="s"))[0][1] == address
    assert UDPTransport(nameservers=f"{host}:4121")._nameservers == [address]


@pytest.mark.parametrize(
    "host",
    ["10.1", "2130706433", "0x7f.0.0.1", "0x7f000001", "0177.0.0.1", "256.0.0.1", "1.2.3.4.", "1.2.3.4.5"],
)
def test_a_number_that_a_resolver_would_guess_at_is_refused(host):
    for option in ("bootstrap", "listen", "announce"):
        with pytest.raises(ValueError, match="four numbers from 0 to 255"):
            a2al.Node(**{option: f"{host}:4121"})


@pytest.mark.parametrize(
    "name", ["localhost", "1.example.org", "3com", "node-1", "example.org.", "bücher.de"]
)
def test_a_name_with_digits_is_still_a_name(name):
    assert parse_address(f"{name}:1") == (name, 1)


@pytest.mark.sealed
@pytest.mark.anyio
async def test_a_padded_address_reaches_the_machine_that_was_meant():
    async with local_node(listen="127.000.000.010:0") as far:
        host, port = far.address.split(":")
        async with local_node(bootstrap=f"127.000.000.010:{port}") as near:
            alice, bob = await near.agent("alice"), await far.agent("bob")
            await bob.access.allow(alice.aid)
            with socket.create_server(("127.0.0.10", 0)) as service, anyio.fail_after(30):
                await bob.serve_tcp("127.000.000.010", service.getsockname()[1])
                async with await alice.connect(bob.aid):
                    await anyio.wait_readable(service)
    assert host == "127.0.0.10"
