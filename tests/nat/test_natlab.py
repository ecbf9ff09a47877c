"""Our nodes behind real NAT routers, in network namespaces."""

import os
import signal
import time
from collections import Counter

import pytest
import trustme

import a2al
from tests.support.capture import capture
from tests.support.internet import PORT, Remote, befriend, mappings, miniupnpd, network_of, wait_until
from tests.support.natlab import NatLab

pytestmark = pytest.mark.natlab

PUNCH_REQUEST = "meta l4proto udp @th,64,16 0x02e0 @th,96,32 0x2112a442"


@pytest.mark.parametrize(
    ("caller", "callee"),
    [("port-restricted", "port-restricted"), ("full-cone", "symmetric"), ("symmetric", "full-cone")],
)
def test_strangers_connect_directly_by_a_session(lab, caller, callee):
    seeds, alice, bob = network_of(lab, lab.host(caller), lab.host(callee))
    alice.host.drop(PUNCH_REQUEST)
    result = alice.fetch(bob.aid)
    assert (result.get("path"), result.get("address", "").split(":")[0]) == (
        "direct",
        bob.host.public_address,
    )
    wait_until(lambda: bob.status()["hubs"] == [f"ws://{seed.address}" for seed in seeds])
    assert bob.status()["nat"] == ("symmetric" if callee == "symmetric" else "restricted")
    assert seeds[0].status()["nat"] == "none"


@pytest.mark.parametrize(("caller", "callee"), [("port-restricted",) * 2, ("full-cone", "symmetric")])
def test_strangers_connect_directly_by_a_punch_over_udp_alone(lab, caller, callee):
    _, alice, bob = network_of(lab, lab.host(caller), lab.host(callee))
    alice.host.drop(f"tcp dport {PORT}")
    assert alice.fetch(bob.aid).get("path") == "direct"


def test_an_impossible_pair_is_told_why(lab):
    _, alice, bob = network_of(lab, lab.host("port-restricted"), lab.host("symmetric"))
    error = alice.fetch(bob.aid)["error"]
    assert error.startswith("PeerUnreachable")
    assert all(words in error for words in ("port-restricted NAT", "symmetric NAT", "TURN"))


def test_chat_a_room_and_an_object_between_two_nats_and_the_loss_of_a_hub(lab, tmp_path):
    seeds, alice, bob, carol = network_of(lab, *(lab.host("port-restricted") for _ in range(3)))
    befriend(alice, bob)
    for speaker, listener in ((alice, bob), (bob, alice)):
        speaker.say(listener.aid, "hello")
        assert listener.hear() == "hello"
    assert alice.share(bob.aid, 3_000_000) == bob.collect(tmp_path / "file")
    wait_until(lambda: len(carol.resolve(bob.aid)["hubs"]) == 2)
    seeds[0].process.kill()
    assert carol.fetch(bob.aid).get("path") == "direct"
    wait_until(lambda: bob.status()["hubs"] == [f"ws://{seeds[1].address}"])


def test_neighbours_use_their_lan(lab):
    first = lab.host("symmetric")
    _, alice, bob = network_of(lab, first, lab.behind(first.router))
    assert not [endpoint for endpoint in alice.resolve(bob.aid)["endpoints"] if "192.168" in endpoint]
    assert alice.fetch(bob.aid).get("address") == f"{bob.host.address}:{PORT}"


@pytest.mark.parametrize("kind", ["none", "port-restricted"])
def test_a_conversation_goes_on_after_a_change_of_address(lab, kind):
    """A public host sees its interface change. One behind a router is told nothing."""
    _, alice, bob = network_of(lab, lab.host("port-restricted"), lab.host(kind))
    befriend(alice, bob)
    edge = bob.host.router or bob.host
    for number in range(6):
        if number == 3:
            lab.renumber(edge)
        for speaker, listener in ((alice, bob), (bob, alice)):
            speaker.say(listener.aid, str(number))
            assert listener.hear() == str(number)
    wait_until(lambda: alice.resolve(bob.aid)["endpoints"] == [f"quic://{edge.address}:{PORT}"])
    assert (alice.unread(), bob.unread()) == (0, 0)


def test_a_node_that_wakes_elsewhere_publishes_its_new_address(lab):
    seeds, alice, bob = network_of(lab, lab.host("port-restricted"), lab.host("port-restricted"), seeds=1)
    os.kill(bob.process.pid, signal.SIGSTOP)
    lab.renumber(bob.host.router)
    time.sleep(6.5)  # the sleep that is being tested
    os.kill(bob.process.pid, signal.SIGCONT)
    # Its next keep-alive would show the same, but not for ten seconds more.
    wait_until(lambda: alice.resolve(bob.aid)["endpoints"] == [f"quic://{bob.host.router.address}:{PORT}"], 8)
    assert alice.fetch(bob.aid).get("path") == "direct"
    assert bob.status()["hubs"] == [f"ws://{seeds[0].address}"]


def test_an_invite_from_behind_nat_works_for_a_node_of_no_network_through_a_wss_hub(lab, tmp_path):
    seed, authority = Remote(lab.host()), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(seed.host.address).private_key_and_cert_chain_pem.write_to_path(tmp_path / "hub.pem")
    trusting = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    bob, alice = (Remote(lab.host("port-restricted"), backend, trusting) for backend in ("trio", "asyncio"))
    doubter = Remote(lab.host("port-restricted"))
    seed.start(port=443, certificate=tmp_path / "hub.pem", agent=False)
    bob.start(f"{seed.host.address}:443")
    assert bob.status()["hubs"] == [f"wss://{seed.host.address}:443"]
    befriend(alice.start(), bob)
    bob.say(alice.aid, "welcome")
    assert (alice.hear(), alice.status()["peers"]) == ("welcome", 0)
    assert doubter.start(f"{seed.host.address}:443").status()["hubs"] == []


@pytest.mark.parametrize(
    "network_key", [None, "the key of the lab's private network"], ids=["open", "private"]
)
def test_a_network_of_ones_own_sends_nothing_beyond_its_members_and_with_a_key_nothing_legible(
    lab, network_key
):
    hosts = [lab.host("port-restricted"), lab.host("port-restricted"), lab.host()]
    for host in hosts:  # so that whatever is meant for the outside would be sent, and seen
        host.ip(f"route add default via {f'{host.router.lan}.1' if host.router else hosts[0].public_address}")
    with capture(*hosts) as packets:
        seed = Remote(hosts[2]).start(network_key=network_key)
        alice, bob = (Remote(host).start(seed, network_key=network_key) for host in hosts[:2])
        befriend(alice, bob)
        assert alice.fetch(bob.aid).get("path") == seed.fetch(bob.aid).get("path") == "direct"
        assert alice.close() is bob.close() is seed.close() is None
    members = {address for host in hosts for address in (host.address, host.public_address)}
    assert {(packet.protocol, packet.port) for packet in packets} >= {("udp", PORT), ("tcp", PORT)}
    assert [packet for packet in packets if packet.destination not in members or packet.port == 53] == []

    sent, aid = b"".join(packet.payload for packet in packets), a2al.AID(bob.aid)
    legible = {
        "an AID": bytes(aid),
        "an AID as text": str(aid).encode(),
        "a record": f"quic://{bob.host.public_address}".encode(),
        "a hub's request": b"HTTP/1.1",
        "STUN's header": b"\x21\x12\xa4\x42",
        "QUIC's header": b"\x00\x00\x00\x01\x08",
    }
    assert [what for what, sign in legible.items() if sign in sent] == ([] if network_key else list(legible))
    # No header of any other kind, either: what packets begin with hardly ever comes twice.
    beginnings = Counter(packet.payload[:3] for packet in packets if packet.protocol == "udp")
    assert (beginnings.most_common(1)[0][1] <= 2) == bool(network_key)


@pytest.mark.parametrize("protocol", ["upnp", "natpmp"])
def test_port_mapping_opens_a_symmetric_nat_and_is_undone_at_the_end(protocol, tmp_path):
    with NatLab(public="100.128.0") as lab:  # miniupnpd maps no port on a documentation range
        home, other = lab.host("symmetric"), lab.host("symmetric")
        miniupnpd(home.router, tmp_path, protocol)
        bob, neighbour = Remote(home, "trio"), Remote(lab.behind(home.router))
        seeds, alice, bystander = network_of(lab, other, lab.behind(home.router), seeds=1)
        assert (bystander.status()["nat"], mappings(home.router)) == ("restricted", [])
        for node in (bob, neighbour):  # which want the same port
            node.start(*seeds, port_mapping=True)
            wait_until(lambda node=node: alice.resolve(node.aid)["nat_type"] == 1)
        assert sorted(mappings(home.router)) == sorted(f"{n.host.address}:{PORT}" for n in (bob, neighbour))
        assert alice.fetch(bob.aid).get("path") == alice.fetch(neighbour.aid).get("path") == "direct"
        bob.close()
        assert mappings(home.router) == [f"{neighbour.host.address}:{PORT}"]
