"""Nodes behind NAT on the in-memory network, in virtual time."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import a2al
import a2al.testing
from a2al.core.dht.address_discovery import AddressDiscovery
from a2al.core.dht.messages import NodeContact
from a2al.testing._transport import stream_pair
from tests.support.agents import elsewhere, nodes, open_agent, until
from tests.support.messages import befriend, texts
from tests.support.rooms import hears, team

pytestmark = pytest.mark.slow

KINDS = ["none", "full-cone", "restricted", "port-restricted", "symmetric", "udp-blocked"]
NEED_A_RELAY = [{"symmetric"}, {"symmetric", "port-restricted"}]


@asynccontextmanager
async def two(network, one="port-restricted", other="port-restricted", **options):
    """Two seeds, and then two nodes with an open agent each."""
    network.delay_s = 0.01
    async with nodes(network, 2), network.node(nat=one, **options) as here:
        async with network.node(nat=here if other == "the same" else other, **options) as there:
            yield here, there, await open_agent(here, "alice"), await open_agent(there)


async def path_to(node, peer):
    return [one for one in (await node.status()).connections if one.peer == peer.aid and one.dialled][-1]


@pytest.mark.parametrize("turn", [False, True], ids=["no relay", "relay"])
@pytest.mark.parametrize("callee", KINDS)
@pytest.mark.parametrize("caller", KINDS)
@pytest.mark.usefixtures("each_signaling")
def test_every_pair_of_kinds(caller, callee, turn):
    async def story(network):
        async with two(network, caller, callee, turn=turn) as (here, _, alice, bob):
            if is_direct or turn:
                with anyio.fail_after(0.5 if is_direct else 1.5):
                    await alice.fetch(bob.aid, "/")
                assert (await path_to(here, bob)).path == ("direct" if is_direct else "relay")
                return
            with pytest.raises((a2al.PeerUnreachable, a2al.PeerNotFound), match="TURN") as caught:
                with anyio.fail_after(15):
                    await alice.fetch(bob.aid, "/")
            assert is_blocked or all(f"{kind} NAT" in str(caught.value) for kind in (caller, callee))

    is_blocked = "udp-blocked" in (caller, callee)
    is_direct = not is_blocked and {caller, callee} not in NEED_A_RELAY
    a2al.testing.run(story, backend="asyncio" if turn else "trio")


@pytest.mark.parametrize(
    ("nat", "kind", "published"),
    [
        ("none", "none", 1),
        ("full-cone", "restricted", 2),
        ("port-restricted", "restricted", 2),
        ("symmetric", "symmetric", 4),
    ],
)
async def test_a_node_claims_only_the_kind_that_it_has_seen(network, nat, kind, published):
    async with two(network, "none", nat) as (_, there, alice, bob):
        status, location = await there.status(), await alice.resolve(bob.aid)
        assert (status.nat, location.nat_type) == (kind, published)
        assert bool(location.hubs) == (nat != "none")
        await anyio.sleep(400)
        assert (await alice.resolve(bob.aid)).hubs == (await there.status()).hubs
        async with network.node() as stranger:
            await (await stranger.agent("carol")).fetch(bob.aid, "/")
        assert (await there.status()).nat == ("full-cone" if nat == "full-cone" else kind)


async def test_a_public_node_holds_hubs_until_a_stranger_has_reached_it(network):
    async with network.node(), network.node() as node:
        await node.agent("bob")
        await anyio.sleep(30)
        assert len((await node.status()).hubs) == 1
        async with network.node() as stranger:
            await stranger.agent("carol")
            assert (await node.status()).hubs == []


async def test_many_nodes_behind_nat_find_each_other_through_one_seed(network):
    async with network.node() as seed, network.node() as public, AsyncExitStack() as stack:
        homes = [await stack.enter_async_context(network.node(nat="port-restricted")) for _ in range(20)]
        agents = [await open_agent(node) for node in homes]
        agents.append(await open_agent(public))
        await anyio.sleep(100)
        assert ((await seed.status()).peers, (await homes[0].status()).peers) == (21, 2)
        for caller, callee in zip(agents, [*agents[1:], agents[0]], strict=True):
            with anyio.fail_after(0.1):
                await caller.fetch(callee.aid, "/")


@pytest.mark.parametrize("nat", ["full-cone", "port-restricted", "symmetric"])
async def test_neighbours_use_the_lan_even_where_the_router_would_turn_their_packets_round(network, nat):
    async with two(network, nat, "the same") as (here, _, alice, bob):
        await alice.fetch(bob.aid, "/")
        assert (await path_to(here, bob)).address.startswith("192.168.")


@pytest.mark.parametrize("lag_s", [0, 0.015, 0.035, 0.06, 0.1])
@pytest.mark.parametrize(
    ("one", "other"), [("port-restricted",) * 2, ("symmetric", "restricted"), ("symmetric",) * 2]
)
@pytest.mark.usefixtures("each_signaling")
async def test_two_that_call_each_other_at_once_both_succeed(network, one, other, lag_s):
    async with two(network, one, other, turn=one == other == "symmetric") as (_, _, alice, bob):
        await anyio.sleep(1)
        with anyio.fail_after(1.5 if one == other == "symmetric" else 0.5):
            async with anyio.create_task_group() as group:
                group.start_soon(alice.fetch, bob.aid, "/")
                await anyio.sleep(lag_s)
                assert (await bob.fetch(alice.aid, "/")).status_code == 200


async def test_calls_get_through_loss(network):
    for _ in range(5):
        network.loss = 0
        async with two(network, "symmetric", "restricted") as (_, _, alice, bob):
            network.loss, network.jitter_s = 0.1, 0.02
            assert (await alice.fetch(bob.aid, "/")).status_code == 200


@pytest.mark.parametrize("how", ["stops", "goes silent"])
@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.usefixtures("each_signaling")
async def test_calls_go_on_when_a_hub_is_lost_and_another_is_found(network, which, how):
    async with elsewhere(network) as first, elsewhere(network) as second:
        async with network.node(nat="port-restricted") as here, network.node(nat="port-restricted") as there:
            alice, bob = await here.agent("alice"), await open_agent(there)
            async with network.node():
                await anyio.sleep(1000)
                (hub, close), before = (first, second)[which], (await there.status()).hubs
                assert f"ws://{hub.address}" in before
                await close() if how == "stops" else network.partition(hub)
                with anyio.fail_after(1):
                    await alice.fetch(bob.aid, "/")
                await anyio.sleep(60)
                assert len(set((await alice.resolve(bob.aid)).hubs) - set(before)) == 1


async def test_an_idle_node_stays_callable_for_hours(network):
    async with two(network, "symmetric", "udp-blocked", turn=True) as (_, there, alice, bob):
        await alice.fetch(bob.aid, "/")
        before = await there.status()
        await anyio.sleep(2 * 3600)
        with anyio.fail_after(1):
            await alice.fetch(bob.aid, "/")
        assert ((await there.status()).relay, (await there.status()).nat) == (before.relay, "udp-blocked")


MOVES = [
    ("none", "none"),
    ("none", "port-restricted"),
    ("port-restricted", "full-cone"),
    ("port-restricted", "renumbered"),
    ("symmetric", "renumbered"),
    ("port-restricted", "udp-blocked"),
    ("udp-blocked", "port-restricted"),
]


@pytest.mark.parametrize("speaker", ["the mover", "the other"])
@pytest.mark.parametrize(("start", "end"), MOVES)
async def test_messages_and_a_room_resume_within_five_seconds_of_a_move(network, start, end, speaker):
    async with two(network, "restricted", start, turn="udp-blocked" in (start, end)) as (
        _,
        there,
        alice,
        bob,
    ):
        await befriend(alice, bob)
        rooms = await team([alice, bob])
        (sender, room), (recipient, replica) = [(alice, rooms[0]), (bob, rooms[1])][
            :: 1 if speaker == "the other" else -1
        ]
        await anyio.sleep(12.3)
        for number in range(20):
            await sender.chat(recipient.aid).send(str(number))
            if number == 9:
                network.renumber(there) if end == "renumbered" else network.move(there, nat=end)
        await room.append("still here")
        with anyio.fail_after(5):
            assert await texts(recipient, 20) == [str(number) for number in range(20)]
        await hears(replica, "still here", timeout=5)
        await anyio.sleep(60)
        assert await recipient.inbox.list() == await sender.outbox() == []
        assert (await alice.resolve(bob.aid)).endpoints == (await there.status()).endpoints


async def test_a_relayed_pair_goes_direct_once_it_can(network):
    async with two(network, "symmetric", "symmetric", turn=True) as (here, there, alice, bob):
        await alice.fetch(bob.aid, "/")
        assert (await path_to(here, bob)).path == "relay"
        there_router = network._router_of(there)
        there_router.kind = "full-cone"
        for _ in range(3):
            await anyio.sleep(70)
            await alice.fetch(bob.aid, "/")
        assert (await path_to(here, bob)).path == "direct"


@pytest.mark.usefixtures("each_signaling")
async def test_contacts_by_invite_on_two_networks_reach_each_other_from_behind_nat(network, tmp_path):
    def home(name, seed):
        transport = network.transport(nat="port-restricted")
        return a2al.Node(tmp_path / name, bootstrap=seed.address, transport=transport)

    async with (
        a2al.Node(transport=network.transport()) as one,
        a2al.Node(transport=network.transport()) as other,
    ):
        async with home("alice", one) as here, home("bob", other) as there:
            alice, bob = await here.agent("alice"), await there.agent("bob")
            assert (await alice.contacts.add(await bob.contacts.invite())).state == "mutual"
        for turn in range(2):  # each time from new addresses
            async with home("alice", one) as here, home("bob", other) as there:
                sender, recipient = [await here.agent("alice"), await there.agent("bob")][:: 1 - 2 * turn]
                await sender.chat(recipient.aid).send("hello")
                assert await texts(recipient, 1, timeout=2) == ["hello"]
                assert (await one.status()).peers <= 3 and (await here.status()).peers == 1


async def test_a_peer_that_is_off_is_not_blamed_on_nat(network):
    async with network.node(), network.node(nat="port-restricted") as here:
        async with network.node(nat="symmetric") as there:
            bob = await there.agent("bob")
        with pytest.raises(a2al.PeerUnreachable, match="is not connected there") as caught:
            await (await here.agent("alice")).fetch(bob.aid, "/")
        assert "TURN" not in str(caught.value)


async def test_an_agent_added_later_is_callable_as_soon_as_it_is_returned(network):
    async with two(network) as (_, there, alice, _):
        carol = await open_agent(there, "carol")
        with anyio.fail_after(0.3):
            await alice.fetch(carol.aid, "/")
        for name in ("bob", "carol"):
            await there.remove_agent(name)
        await until(lambda: _has_no_hubs(there))


async def _has_no_hubs(node):
    return not (await node.status()).hubs


@pytest.mark.parametrize("delay_s", [0.15, 0.35])
@pytest.mark.usefixtures("each_signaling")
async def test_a_slow_link_is_not_taken_for_a_closed_one(network, delay_s):
    async with two(network, "none", "symmetric") as (_, _, alice, bob):
        await anyio.sleep(60)  # for the holes that joining made to close
        network.delay_s = delay_s
        assert (await alice.fetch(bob.aid, "/")).status_code == 200


async def test_neighbours_go_by_their_router_when_the_hub_is_silent(network):
    async with network.node() as seed, network.node(nat="full-cone") as here, network.node(nat=here) as there:
        alice, bob = await here.agent("alice"), await open_agent(there)
        network._topology.tcp_ports[network._computer(seed), 4121] = lambda client: stream_pair(
            network._topology, client, client
        )[0]
        with anyio.fail_after(2):
            await alice.fetch(bob.aid, "/")
        assert (await path_to(here, bob)).address == there.address


async def test_a_seed_behind_an_open_nat_keeps_its_address_when_all_its_peers_are_guests(network):
    async with network.node(nat="full-cone") as seed:
        bob, router = await open_agent(seed), network._router_of(seed)
        # The forwarded port.
        router.translate_outbound((network._computer(seed).host, 4121), ("198.18.9.9", 1), 0)
        transport = network.transport(nat="port-restricted")
        async with a2al.Node(bootstrap=f"{router.host}:4121", transport=transport) as node:
            await anyio.sleep(1500)
            assert (await (await node.agent("alice")).fetch(bob.aid, "/")).status_code == 200


async def test_a_dead_seed_is_not_taken_for_blocked_udp(network):
    async with elsewhere(network) as (_, close), network.node(nat="port-restricted", turn=True) as node:
        await node.agent("bob")
        before = await node.status()
        await close()
        await anyio.sleep(120)
        assert ((await node.status()).nat, (await node.status()).endpoints) == (
            "restricted",
            before.endpoints,
        )


async def test_heavy_loss_does_not_move_a_node_behind_a_symmetric_nat(network):
    async with two(network, "none", "symmetric") as (_, there, _, _):
        await there.agent("carol")
        network.loss, seen = 0.3, set()
        for _ in range(600):
            await anyio.sleep(1)
            seen.add(tuple((await there.status()).endpoints))
        assert len(seen) == 1


def test_one_voter_cannot_put_a_public_node_behind_nat():
    own, lie = ("198.51.100.7", 4121), ("198.51.100.66", 9)
    here, voters = (
        AddressDiscovery([]),
        [NodeContact(a2al.Identity.generate().aid, (f"192.0.2.{n}", 1)) for n in (1, 2)],
    )
    here.local = [own]
    for second in range(0, 100, 11):
        here.handle_report(voters[0], (lie[0], second + 1), second)
    assert (here.kind, here.is_client_mode, here.moves, own in here.addresses()) == ("none", False, 0, True)
    here.handle_report(voters[1], (lie[0], 100), 100)
    assert here.kind == "restricted"


@pytest.mark.parametrize("how", ["moves", "is renumbered"])
async def test_a_call_in_progress_fails_soon_when_its_callee_moves(network, how):
    async with two(network) as (_, there, alice, _):
        carol = await open_agent(there, "carol", app=None)
        await carol.serve_streams(lambda stream: anyio.sleep_forever())
        async with await alice.connect(carol.aid) as stream:
            await anyio.sleep(1)
            network.move(there, nat="port-restricted") if how == "moves" else network.renumber(there)
            with pytest.raises(a2al.ConnectionLost), anyio.fail_after(10):
                await stream.receive()


async def test_udp_that_is_blocked_in_mid_conversation_and_then_let_through_again(network):
    async with two(network, turn=True) as (here, _, alice, bob):
        for kind, path, seconds in [("port-restricted", "direct", 1), ("udp-blocked", "relay", 10)]:
            network._router_of(here).kind = kind
            if kind == "udp-blocked":  # in both directions
                network._router_of(here)._open_until.clear()
            with anyio.fail_after(seconds):
                await alice.fetch(bob.aid, "/")
            assert (await path_to(here, bob)).path == path
        network._router_of(here).kind = "port-restricted"
        await anyio.sleep(10)
        await alice.fetch(bob.aid, "/")
        assert (await here.status()).nat == "restricted"
        for _ in range(3):  # a relayed pair looks for a direct path every two minutes
            await anyio.sleep(70)
            await alice.fetch(bob.aid, "/")
        assert (await path_to(here, bob)).path == "direct"


async def test_loss_is_not_taken_for_blocked_udp(network):
    async with two(network, turn=True) as (here, _, alice, bob):
        await alice.fetch(bob.aid, "/")
        network.loss, kinds = 0.15, set()
        for _ in range(1200):
            await anyio.sleep(0.5)
            kinds.add((await here.status()).nat)
        assert kinds == {"restricted"}


async def test_a_node_that_no_hub_takes_says_why_once(network, caplog):
    async with a2al.Node(transport=network.transport(), serve_hub=False) as seed:
        async with a2al.Node(bootstrap=seed.address, transport=network.transport(nat="symmetric")) as node:
            await node.agent("bob")
            await anyio.sleep(300)
    [warning] = caplog.messages
    assert "No hub takes" in warning and "refused" in warning
