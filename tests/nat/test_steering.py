"""What a stranger can make a node send, and learn from it, through records and hubs."""

from collections import Counter

import anyio
import pytest

import a2al
from a2al._base.environment import current_environment
from a2al.core import Found, Record, Signer, node_id
from a2al.core.addresses import Scope, parse_address, scope
from a2al.core.dht import messages as m
from a2al.core.dht.payloads import encode_location
from a2al.core.nat import ice, signaling, stun
from a2al.transports import Transport
from tests.support.dht import PUBLIC, Bench
from tests.support.signalling import calling, guest

pytestmark = pytest.mark.slow

INWARD = ["127.0.0.1", "169.254.169.254", "10.0.0.1", "192.168.0.9", "::1", "fe80::1", "0.0.0.0", "224.0.0.1"]
INWARD_PLACES = ["127.0.0.1:22", "169.254.169.254:80", "10.0.0.1:22", "inside.example:22"]


class Tapped(Transport):
    """An in-memory transport that notes what is sent inwards. Every name is a private address."""

    def __init__(self, inner):
        self.inner, self.datagrams, self.connections = inner, [], []
        self.open, self.receive, self.local_hosts = inner.open, inner.receive, inner.local_hosts

    open = receive = None

    def send(self, datagrams, address):
        if scope(address[0]) is not Scope.PUBLIC:
            self.datagrams += [(datagram, address) for datagram in datagrams]
        self.inner.send(datagrams, address)

    async def connect_tcp(self, address):
        if scope(address[0]) is not Scope.PUBLIC:
            self.connections.append(address)
        return await self.inner.connect_tcp(address)

    async def resolve_host(self, name):
        return ["10.0.0.2"]


@pytest.mark.parametrize("hubs", [INWARD_PLACES[:2], INWARD_PLACES[2:]])
async def test_a_public_record_sends_us_to_no_inward_endpoint_or_hub(network, hubs):
    tap, mallory = Tapped(network.transport(nat="port-restricted")), Signer.from_seed(bytes(32))
    payload = encode_location(list(map(parse_address, INWARD_PLACES)), 2, [f"ws://{hub}" for hub in hubs])
    record = Record.sign(
        mallory, 1, payload, seq=1, timestamp=int(current_environment.get().wall()), ttl_s=3600
    )
    store = m.encode_message(mallory.key, bytes(20), m.Store(node_id(mallory.aid), record))
    async with (
        network.node() as seed,
        a2al.Node(bootstrap=seed.address, transport=tap) as node,
        (outside := network.transport()).open(("", 0)),
    ):
        outside.send([store], parse_address(seed.address))
        with pytest.raises(a2al.PeerUnreachable, match="private address, named by a peer that is outside"):
            await (await node.agent("alice")).fetch(mallory.aid, "/")
    assert (tap.datagrams, tap.connections) == ([], [])


@pytest.mark.parametrize("source", [PUBLIC, ("192.168.0.7", 4121)], ids=["public", "private"])
@pytest.mark.parametrize("features", [0, m.Features.PAGING], ids=["a2ald", "ours"])
def test_a_neighbour_that_passes_on_a_public_record_lends_it_no_trust(source, features):
    holder, seeker, lan = Bench(), Bench(node=Signer.from_seed(bytes(32))), ("192.168.0.2", 4121)
    key = node_id((author := holder.signer()).aid)
    holder.ask(m.Store(key, holder.record(author, 1, encode_location([("10.0.0.1", 22)]))), source)
    seeker.befriend(holder.node, lan)
    seeker.befriend(holder.asker, PUBLIC)
    seeker.dht.search(key, 1, seeker.now)
    [question] = [message for message, to in seeker.sent() if to == lan]
    answer = holder.ask(question.body, ("192.168.0.3", 4121), features=features)
    seeker.tell(answer, lan, signer=holder.node, transaction=question.transaction, features=features)
    [found] = [output for output in seeker.others if isinstance(output, Found)]
    assert found.sighting.source_scope is (Scope.PRIVATE if features and source != PUBLIC else Scope.PUBLIC)


async def words_to(room):
    words = []
    with anyio.move_on_after(15):
        while word := await room.hear():
            words.append(word)
    return words


@pytest.mark.limit("A peer's ICE candidates")
async def test_a_caller_gets_only_a_few_checks_sent_to_private_addresses(network):
    tap, caller = Tapped(network.transport(nat="port-restricted")), a2al.Identity.generate().aid
    async with network.node() as seed, a2al.Node(bootstrap=seed.address, transport=tap) as node:
        bob = await node.agent("bob")
        async with guest(seed, calling(caller, bob.aid), network.transport()) as room:
            await room.say("cred", u="user", p="password")
            for host in [*INWARD, *(f"10.1.0.{number}" for number in range(90))]:
                await room.say("cand", c=f"1 1 udp 2130706431 {host} 22 typ host")
            await room.say("punch-init", addrs=["127.0.0.1:22", "169.254.169.254:80", "10.0.0.1:22"], nt=4)
            await room.say("punch-go")
            assert "punch-ack" in [word["t"] for word in await words_to(room)]
    counts = Counter(address for _, address in tap.datagrams)
    assert all(stun.is_stun(datagram) and len(datagram) < 120 for datagram, _ in tap.datagrams)
    assert {scope(host) for host, _ in counts} == {Scope.PRIVATE}
    assert len(counts) <= ice.CANDIDATES_MAX and max(counts.values()) == ice.CHECKS_MAX


@pytest.mark.parametrize("standing", ["stranger", "allowed", "neighbour", "denied"])
async def test_lan_addresses_go_only_to_allowed_callers_and_neighbours(network, standing):
    caller = a2al.Identity.generate().aid
    async with network.node() as seed, network.node(nat="port-restricted") as node:
        bob = await node.agent("bob")
        await bob.access.allow(caller if standing == "allowed" else a2al.ANYONE)
        if standing == "denied":
            await bob.access.deny(caller)
        async with guest(seed, calling(caller, bob.aid), network.transport()) as room:
            await room.say("cred", u="user", p="password")
            host = parse_address(node.address)[0] if standing == "neighbour" else "198.18.9.9"
            await room.say("cand", c=f"1 1 udp 1694498815 {host} 999 typ srflx raddr 0.0.0.0 rport 999")
            words = await words_to(room)
    assert bool(words) == (standing != "denied")
    assert ("192.168." in repr(words)) == (standing in ("allowed", "neighbour"))


@pytest.mark.usefixtures("sessions_only")
async def test_whoever_answers_in_the_room_is_not_taken_for_the_peer(network):
    """A squatter is rung too, and gets into the first hub's room ahead of the callee."""
    async with network.node() as first, network.node(), network.node(nat="port-restricted") as here:
        async with network.node(nat="port-restricted") as there, network.node() as impostor:
            alice, bob = await here.agent("alice"), await there.agent("bob")
            await anyio.sleep(1)
            room_name = signaling.session_id_of(alice.aid, bob.aid)
            async with guest(first, f"/ice?room={room_name}", network.transport()) as room:
                await room.say("cred", u="user", p="password")
                await room.say("punch-ack", addrs=[impostor.address], nt=1)
                await alice.wait_for(bob.aid, timeout=3)
                assert "punch-go" in [word["t"] for word in await words_to(room)]
            [connection] = [
                one for one in (await here.status()).connections if one.peer == bob.aid and one.dialled
            ]
            assert connection.address == there.address


@pytest.mark.usefixtures("sessions_only")
async def test_a_stranger_who_rings_and_hangs_up_keeps_no_caller_out(network):
    async def pester():
        while True:
            async with guest(seed, calling(a2al.Identity.generate().aid, bob.aid), outside):
                await anyio.sleep(1 / 19)

    outside = network.transport()
    async with network.node() as seed, network.node(nat="port-restricted") as node:
        bob = await node.agent("bob")
        async with anyio.create_task_group() as group:
            group.start_soon(pester)
            for _ in range(4):
                await anyio.sleep(7)
                async with network.node(nat="port-restricted") as home:
                    await (await home.agent("alice")).wait_for(bob.aid, timeout=0.2)
            group.cancel_scope.cancel()


def test_a_hub_url_that_no_request_could_name_is_left_out():
    assert signaling.read_hubs(["ws://0x" + "0" * 52 + "c6120001:4121", "ws://a..b", "ws://ok"]) == (
        signaling.Hub(("ok", 80), False),
    )
