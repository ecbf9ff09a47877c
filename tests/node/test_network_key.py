"""Private networks. A capture of one behind real NATs is in `test_natlab.py`."""

import base64
import socket
from random import Random

import anyio
import pytest

import a2al
from a2al.core.addresses import parse_address
from a2al.core.errors import Malformed
from a2al.core.network_key import FRAME_BYTES_MAX, NONCES_REMEMBERED, NetworkCipher, NetworkKey
from a2al.transports import UDPTransport
from tests.support.agents import local_node, open_agent, sink, until

KEY, OTHER_KEY = "one long secret that the members share", "another long secret, which is theirs"


def cipher(key=KEY, seed=0):
    return NetworkCipher(NetworkKey(key), Random(seed))


@pytest.mark.slow
@pytest.mark.parametrize(("nat", "path"), [("port-restricted", "direct"), ("udp-blocked", "relay")])
async def test_members_call_and_write_through_hubs_and_relays(network, nat, path):
    options = {"network_key": KEY, "turn": path == "relay"}
    async with (
        network.node(network_key=KEY),
        network.node(nat=nat, **options) as far,
        network.node(nat="port-restricted", **options) as near,
    ):
        if path == "direct":
            network.shape(near, mtu=1308)  # which is as little as a node needs with no key
        bob, alice = await open_agent(far, app=sink), await near.agent("alice")
        await alice.wait_for(bob.aid, timeout=60)
        assert (await alice.fetch(bob.aid, "/", method="POST", content=bytes(100_000))).text == "100000"
        assert path in {one.path for one in (await near.status()).connections if one.peer == bob.aid}
        await alice.notes.send(bob.aid, "hello")
        assert (await bob.inbox.receive(timeout=60)).text == "hello"


@pytest.mark.anyio
async def test_large_datagrams_and_a_key_as_a_file_gives_it():
    async with (
        local_node(network_key=KEY) as far,
        local_node(network_key=f"\ufeff{KEY}\r\n", bootstrap=far.address) as near,
    ):
        bob, alice = await open_agent(far, app=sink), await near.agent("alice")
        assert (await alice.fetch(bob.aid, "/", method="POST", content=bytes(10**6))).text == "1000000"


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, OTHER_KEY])
async def test_a_node_without_the_key_is_alone_and_is_told_what_to_check(network, key, caplog):
    async with network.node(network_key=KEY) as member, network.node(network_key=key) as outsider:
        bob, eve = await open_agent(member), await outsider.agent("eve")
        with pytest.raises(a2al.PeerNotFound, match="network_key"):
            await eve.fetch(bob.aid, "/")
        await until(lambda: "network_key" in caplog.text)
        assert [(await node.status()).peers for node in (member, outsider)] == [0, 0]
        assert (await outsider.status()).hubs == []


class Recording(UDPTransport):
    def __init__(self):
        super().__init__()
        self.sent = []

    def send(self, datagrams, address):
        self.sent += [(datagram, address) for datagram in datagrams]
        super().send(datagrams, address)


@pytest.mark.anyio
@pytest.mark.slow
async def test_nothing_is_sent_to_one_with_no_key_a_wrong_key_or_a_members_old_datagram():
    seeds_own, members_own, others = Recording(), Recording(), [Recording(), Recording()]
    async with local_node(network_key=KEY, transport=seeds_own) as seed:
        place = parse_address(seed.address)
        async with (
            local_node(bootstrap=seed.address, transport=others[0]),
            local_node(bootstrap=seed.address, transport=others[1], network_key=OTHER_KEY),
            local_node(bootstrap=seed.address, transport=members_own, network_key=KEY) as member,
            await anyio.connect_tcp(*place) as plain,
            await anyio.connect_tcp(*place) as wrongly_keyed,
        ):
            alice = await member.agent("alice")
            await plain.send(b"GET /signal HTTP/1.1\r\nHost: hub\r\nUpgrade: websocket\r\n\r\n")
            await wrongly_keyed.send(cipher(OTHER_KEY).begin_link()[1])
            with socket.socket(type=socket.SOCK_DGRAM) as replayer:
                replayer.sendto(members_own.sent[0][0], place)
                replayer.sendto(b"\x00\x01\x00\x00\x21\x12\xa4\x42" + bytes(12), place)  # STUN
            await alice.fetch((await open_agent(seed)).aid, "/")  # so the seed has read all that came before
            assert all(transport.sent for transport in others)
            assert {address for _, address in seeds_own.sent} == {parse_address(member.address)}
            for stream in (plain, wrongly_keyed):
                await stream.send_eof()
                assert [data async for data in stream] == []


async def test_an_invite_does_not_carry_the_key_and_works_with_it(network):
    async with (
        network.node(network_key=KEY) as ours,
        network.node(network_key=KEY, bootstrap=()) as theirs,
        network.node(bootstrap=()) as keyless,
    ):
        alice = await ours.agent("alice")
        invite = await alice.contacts.invite()
        text = invite.partition(":")[2][2:]
        content = base64.b32decode(text + "=" * (-len(text) % 8), casefold=True)
        assert bytes(alice.aid) in content
        assert not [part for part in (KEY.encode(), NetworkKey(KEY).id) if part[:6] in content]
        with pytest.raises(a2al.InvalidInvite, match="network_key") as refusal:
            await (await keyless.agent("eve")).contacts.add(invite)
        assert refusal.value.reason == "network"
        assert (await (await theirs.agent("bob")).contacts.add(invite)).state == "mutual"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"network_key": ""}, ValueError, "0 characters"),
        ({"network_key": f" {KEY[:31]}\n"}, ValueError, "needs 32"),
        ({"network_key": f"{KEY}\n{KEY}"}, ValueError, "one line"),
        ({"network_key": KEY.encode()}, TypeError, "not bytes"),
        ({"network_key": KEY, "bootstrap": a2al.PUBLIC_NETWORK}, ValueError, "public network"),
    ],
)
def test_a_bad_key_is_refused_and_not_quoted(options, error, words):
    with pytest.raises(error, match=words) as caught:
        a2al.Node(**options)
    assert "secret that" not in str(caught.value)


def link_ends():
    guest, hub = cipher(seed=1), cipher(seed=2)
    salt, hello = guest.begin_link()
    answer, hubs_end = hub.accept_link(hello)
    with pytest.raises(Malformed):
        hub.accept_link(hello)
    with pytest.raises(Malformed):
        guest.finish_link(guest.begin_link()[0], answer)
    return guest.finish_link(salt, answer), hubs_end


@pytest.mark.limit("A private network's link to a hub")
def test_a_link_takes_frames_cut_anywhere_but_none_that_is_changed_repeated_or_too_large():
    ours, hubs = link_ends()
    data = Random(0).randbytes(FRAME_BYTES_MAX + 100)
    sent = ours.encrypt(data)
    assert b"".join(hubs.decrypt(sent[at : at + 7]) for at in range(0, len(sent), 7)) == data
    with pytest.raises(Malformed, match="changed"):
        hubs.decrypt(sent)
    ours, hubs = link_ends()
    with pytest.raises(Malformed, match="changed"):
        ours.decrypt(ours.encrypt(b"sent back to its sender"))
    with pytest.raises(Malformed, match="too large"):
        ours = link_ends()[0]
        hubs.decrypt(ours._sending.encrypt((FRAME_BYTES_MAX + 1).to_bytes(2)))


@pytest.mark.limit("Repeats on a private network")
def test_only_so_many_datagrams_are_remembered_as_seen():
    sent, receiver = cipher().encrypt_datagrams([b"\xa4"] * (NONCES_REMEMBERED + 1)), cipher()
    assert len(receiver.decrypt_datagrams(sent)) == len(sent)
    assert receiver.decrypt_datagrams([sent[1], b"", sent[1][:-1]]) == []
    assert receiver.decrypt_datagrams([sent[0]]) == [b"\xa4"]
