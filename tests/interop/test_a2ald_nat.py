"""Calls to and from an a2ald behind NAT."""

import re
from contextlib import ExitStack, suppress

import anyio
import pytest

from a2al.core.nat.signaling import session_id_of
from tests.support.internet import PASSWORD, PORT, USER, Away, Remote, coturn, wait_until
from tests.support.reference import Refused
from tests.support.signalling import guest

pytestmark = [pytest.mark.natlab, pytest.mark.a2ald]

STUN = "meta l4proto udp @th,96,32 0x2112a442"


@pytest.fixture
def stack(lab):
    with ExitStack() as stack:
        yield stack


def meet(lab, stack, folder, hub, ours, theirs, settings=""):
    """A seed that is the hub, and then our node and an a2ald, as strangers."""
    host, node = lab.host(), Remote(lab.host(ours), "trio" if hub == "ours" else "asyncio")
    lab.make_strangers(node.host, home := lab.host(theirs))
    coturn(host, folder)
    seed = Remote(host).start(agent=False) if hub == "ours" else Away(stack, host, [])
    daemon = Away(stack, home, [seed], settings.format(server=host.address))
    node.start(seed)
    wait_until(lambda: node.status()["hubs"] or ours == "none")
    return node, daemon


def serve_once_it_has_a_hub(stack, daemon, node):
    def is_callable():
        with suppress(Refused):
            daemon.rest("POST", f"/agents/{daemon.aid}/publish")
            return node.resolve(daemon.aid)["hubs"]

    wait_until(lambda: daemon.rest("GET", "/status")["dht_peers"])
    daemon.serve(stack)
    wait_until(is_callable)


def callers_address(node):
    return [one["address"] for one in node.status()["connections"] if not one["dialled"]][-1]


@pytest.mark.parametrize("hub", ["ours", "theirs"])
@pytest.mark.parametrize("way", ["punch", "ice"])
@pytest.mark.parametrize("caller", ["we", "it"])
def test_a_call_by_each_way_through_each_hub(lab, stack, tmp_path, hub, way, caller):
    node, daemon = meet(lab, stack, tmp_path, hub, "port-restricted", "port-restricted")
    # ICE is all STUN, and a2ald does it on other ports than its main one.
    node.host.drop(STUN if way == "punch" else f"ip daddr {daemon.host.public_address} udp dport {PORT}")
    if caller == "we":
        serve_once_it_has_a_hub(stack, daemon, node)
        result = node.fetch(daemon.aid)
        assert result.get("path") == "direct", result
        address = result["address"]
    else:
        wait_until(lambda: daemon.rest("GET", "/status")["dht_peers"])
        assert daemon.fetch(node.aid)[0] == 200
        address = callers_address(node)
    assert (address == daemon.address) == (way == "punch")


def test_its_punch_alone_gets_out_of_a_symmetric_nat_and_we_dial_back(lab, stack, tmp_path):
    node, daemon = meet(lab, stack, tmp_path, "ours", "none", "symmetric")
    node.host.drop(STUN)
    serve_once_it_has_a_hub(stack, daemon, node)
    assert node.fetch(daemon.aid).get("path") == "direct"


def test_our_punch_alone_gets_out_of_a_symmetric_nat_and_it_calls_on_that(lab, stack, tmp_path):
    node, daemon = meet(lab, stack, tmp_path, "ours", "symmetric", "full-cone")
    node.host.drop(STUN)
    wait_until(lambda: daemon.rest("GET", "/status")["dht_peers"])
    for _ in range(3):
        assert daemon.fetch(node.aid)[0] == 200


def test_its_relay_is_used_in_both_directions(lab, stack, tmp_path):
    turn = f'[[turn_servers]]\nurl = "turn:{{server}}:3478"\nusername = "{USER}"\ncredential = "{PASSWORD}"'
    node, daemon = meet(lab, stack, tmp_path, "ours", "symmetric", "symmetric", turn)
    serve_once_it_has_a_hub(stack, daemon, node)
    assert node.fetch(daemon.aid).get("path") == "relay"
    assert daemon.fetch(node.aid)[0] == 200
    assert {one["path"] for one in node.status()["connections"]} == {"relay"}


@pytest.mark.scaled
def test_its_ice_path_lasts_because_we_go_on_answering_its_checks(lab, stack, tmp_path, scale):
    """It gives up a path after 30 s with no answer."""
    node, daemon = meet(lab, stack, tmp_path, "ours", "port-restricted", "port-restricted")
    node.host.drop(f"ip daddr {daemon.host.public_address} udp dport {PORT}")
    wait_until(lambda: daemon.rest("GET", "/status")["dht_peers"])
    assert daemon.fetch(node.aid)[0] == 200
    address = callers_address(node)
    node.host.run("nft", "add rule ip own out", f"ip daddr {daemon.host.public_address} {STUN} counter")
    wait_until(lambda: _counted(node.host) >= scale(3, 25), timeout=90)
    assert (daemon.fetch(node.aid)[0], callers_address(node)) == (200, address)


def _counted(host):
    return int(re.search(r"counter packets (\d+)", host.run("nft", "list table ip own"))[1])


def test_it_and_we_call_each_other_at_once(lab, stack, tmp_path):
    node, daemon = meet(lab, stack, tmp_path, "theirs", "port-restricted", "port-restricted")
    serve_once_it_has_a_hub(stack, daemon, node)
    node.begin("fetch", daemon.aid)
    assert daemon.fetch(node.aid)[0] == 200
    assert node.finish().get("path") == "direct"


def test_two_of_ours_meet_at_its_hub_though_a_dead_socket_is_in_their_room(lab, stack):
    seed, nodes = Away(stack, lab.host(), []), [Remote(lab.host("port-restricted")) for _ in range(2)]
    lab.make_strangers(*(node.host for node in nodes))
    alice, bob = (node.start(seed) for node in nodes)

    async def come_and_go():
        async with guest(seed, f"/ice?room={session_id_of(alice.aid, bob.aid)}") as room:
            await room.say("cred", u="stale", p="stale")

    with alice.host.inside():
        anyio.run(come_and_go)
    assert alice.fetch(bob.aid).get("path") == "direct"
