"""Keys that are made, rotated or seen under a wrong clock."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import a2al
from a2al._base.environment import current_environment
from a2al.core.identity.delegation import DelegationVerifier, read_proof
from tests.support.agents import nodes, open_agent, until
from tests.support.messages import clock_at

pytestmark = pytest.mark.slow

AHEAD_S, DAY = 900, 86400


@asynccontextmanager
async def among_peers(network):
    """Three nodes whose clocks are right, and an open agent on the first."""
    async with nodes(network, 3) as peers:
        yield await open_agent(peers[0], "alice")


async def new_agent(node, name="bob"):
    """An open agent whose key is dated by the node's clock, and not by the test's."""
    token = current_environment.set(node._services.environment)
    identity = a2al.Identity.generate()
    current_environment.reset(token)
    return await open_agent(node, name, identity=identity)


def key_of(agent):
    return agent.identity._signer.key.public


def take_master_offline(folder, agent):
    master = a2al.MasterKey.load(path := folder / "master-keys" / f"{agent.aid}.json")
    path.unlink()
    return master


async def check_reach(one, other):
    assert (await one.fetch(other.aid, "/")).json()["caller"] == str(one.aid)
    assert (await other.fetch(one.aid, "/")).json()["caller"] == str(other.aid)


async def check_refused(network, identity, by):
    """A thief, who is not known to have a superseded key on its own node, cannot call."""
    async with network.node() as node:
        thief = await node.agent("thief", identity=identity)
        with pytest.raises((a2al.InvalidIdentity, a2al.PeerUnreachable), match="rotated"):
            await thief.fetch(by.aid, "/")


@pytest.mark.parametrize("fast_s", [600, 365 * DAY])
async def test_a_key_made_under_a_fast_clock_mends_itself_at_the_next_start(network, tmp_path, fast_s):
    async with among_peers(network) as alice:
        async with network.node(tmp_path, clock_offset_s=fast_s) as node:
            await (bob := await new_agent(node)).rotate(lifetime=30 * DAY)
            before = bob.identity
        async with network.node(tmp_path) as node:
            await check_reach(bob := await open_agent(node), alice)
            assert bob.identity.issued_at < before.issued_at - 500
            assert bob.identity.expires_at == bob.identity.issued_at + 30 * DAY
            assert await node.agent("bob", identity=before) is bob  # as a program does at each start
            await check_reach(bob, alice)


async def test_a_key_mends_itself_when_the_clock_is_set_and_what_was_queued_leaves(network):
    async with among_peers(network) as alice, network.node(clock_offset_s=DAY) as node:
        bob = await new_agent(node)
        first = await bob.notes.send(alice.aid, "first")
        await anyio.sleep(AHEAD_S)
        network.set_clock(node, 0)
        second = await bob.notes.send(alice.aid, "second")
        await second.wait(timeout=120)
        await first.wait(timeout=1)
        assert [message.text for message in await alice.inbox.list()] == ["first", "second"]
        await check_reach(bob, alice)


async def test_a_key_is_left_alone_when_it_is_the_clock_that_is_slow(network, tmp_path):
    async with among_peers(network) as alice:
        async with network.node(tmp_path) as node:
            before = (await open_agent(node)).identity
        async with network.node(tmp_path, clock_offset_s=-DAY) as node:
            bob = await open_agent(node)
            delivery = await bob.notes.send(alice.aid, "hello")
            await anyio.sleep(300)
            for call in (bob.rotate, lambda: bob.fetch(alice.aid, "/")):
                with pytest.raises(a2al.InvalidIdentity, match="Set the clock"):
                    await call()
            assert bob.identity == before
            network.set_clock(node, 0)
            await delivery.wait(timeout=120)
            await check_reach(bob, alice)
            assert bob.identity == before


async def test_a_slow_clock_with_no_peer_to_say_so_replaces_nothing_for_good(network, tmp_path):
    async with network.node(tmp_path) as node:
        before = (await node.agent("bob", identity=a2al.Identity.generate(lifetime=DAY))).identity
    async with network.node(tmp_path, clock_offset_s=-365 * DAY) as node:
        bob = await open_agent(node)
        assert (await bob.fetch(bob.aid, "/")).is_success
        take_master_offline(tmp_path, bob)
        network.set_clock(node, 0)
        await until(lambda: bob.identity == before, timeout=120)
        assert (await bob.fetch(bob.aid, "/")).is_success


@pytest.mark.parametrize("how", ["master in the folder", "master passed", "identity passed"])
async def test_a_replaced_key_does_not_win_back_when_its_date_arrives(network, tmp_path, how):
    async with among_peers(network) as alice:
        async with network.node(tmp_path, clock_offset_s=AHEAD_S) as node:
            stolen = (bob := await new_agent(node)).identity
            master = take_master_offline(tmp_path, bob)
        async with network.node(tmp_path) as node:
            bob = await open_agent(node)
            if how != "master passed":
                master.save(tmp_path / "master-keys" / f"{bob.aid}.json")
            await anyio.sleep(2)
            sources = {"master passed": master, "identity passed": master.delegate()}
            await bob.rotate(sources.get(how))
            (tmp_path / "master-keys" / f"{bob.aid}.json").unlink(missing_ok=True)
            key = key_of(bob)
            assert key != stolen._signer.key.public and bob.identity.issued_at < stolen.issued_at
            await check_reach(bob, alice)
        async with network.node(tmp_path) as node:
            bob = await open_agent(node)
            await anyio.sleep(AHEAD_S - 200)
            assert key_of(bob) == key and bob.identity.issued_at > stolen.issued_at
            await check_refused(network, stolen, by=alice)
            await check_reach(bob, alice)


async def test_a_fast_moment_that_passes_a_proofs_date_is_undone(network, tmp_path):
    async with among_peers(network) as alice, network.node(tmp_path, clock_offset_s=DAY) as node:
        ahead = (bob := await new_agent(node)).identity
        network.set_clock(node, 0)
        mended = await until(lambda: bob.identity != ahead and bob.identity, timeout=120)
        take_master_offline(tmp_path, bob)
        network.set_clock(node, 2 * DAY)
        await until(lambda: bob.identity == ahead, timeout=120)
        network.set_clock(node, 0)
        await until(lambda: bob.identity == mended, timeout=120)
        await check_reach(bob, alice)


async def test_without_the_master_key_the_remedy_is_named_and_notes_wait(network, tmp_path, caplog):
    async with among_peers(network) as alice:
        async with network.node(tmp_path, clock_offset_s=DAY) as node:
            master = take_master_offline(tmp_path, await new_agent(node))
        async with network.node(tmp_path) as node:
            bob = await open_agent(node)
            delivery = await bob.notes.send(alice.aid, "hello")
            await anyio.sleep(300)
            [warning] = [line for line in caplog.messages if "'bob' cannot call or be found" in line]
            assert "s ahead" in warning and "Pass it to `rotate`" in warning
            with pytest.raises(a2al.InvalidIdentity, match="pass `rotate` the master key"):
                await bob.fetch(alice.aid, "/")
            with pytest.raises(a2al.InvalidIdentity, match="without `replacing`"):
                await bob.rotate(master.delegate(replacing=bob.identity))
            await bob.rotate(master.delegate())
            assert "has a replaced key that is dated later" in caplog.text
            await delivery.wait(timeout=120)


async def test_a_key_dated_ahead_does_not_let_a_retired_one_back_in(network, tmp_path):
    async with among_peers(network) as alice, network.node(tmp_path) as node:
        retired = (bob := await open_agent(node)).identity
        await anyio.sleep(5)
        network.set_clock(node, DAY)
        await bob.rotate()
        master = take_master_offline(tmp_path, bob)
        network.set_clock(node, 0)
        with pytest.raises(a2al.InvalidIdentity, match="not issued after"):
            await bob.rotate(retired)
        await bob.rotate(master)
        await check_reach(bob, alice)
        await check_refused(network, retired, by=alice)


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_peer_that_met_the_key_under_the_same_fast_clock_takes_the_mended_one(
    network, tmp_path, restarts
):
    async with nodes(network, 3), network.node(clock_offset_s=DAY) as home:
        bob = await new_agent(home)
        async with network.node(tmp_path, clock_offset_s=DAY) as away:
            carol = await new_agent(away, "carol")
            await carol.contacts.add(await bob.contacts.invite())
            network.set_clock(home, 0)
            network.set_clock(away, 0)
            if not restarts:
                await anyio.sleep(120)
                await check_reach(bob, carol)
                await (await carol.notes.send(bob.aid, "hello")).wait(timeout=60)
                known = await carol._services.messaging.store.run(lambda tx: tx.peer(bob.aid))
                assert known.delegation.issued_at == bob.identity.issued_at  # for when its record has gone
                return
        await anyio.sleep(120)
        async with network.node(tmp_path) as away:
            await check_reach(bob, await open_agent(away, "carol"))


async def test_an_agent_is_found_again_when_every_node_had_the_same_fast_clock(network):
    async with AsyncExitStack() as stack:
        everyone = [await stack.enter_async_context(network.node(clock_offset_s=DAY)) for _ in range(4)]
        alice = await new_agent(everyone[0], "alice")
        async with network.node(clock_offset_s=DAY) as home:
            bob = await new_agent(home)
            for node in [home, *everyone]:
                network.set_clock(node, 0)
                await anyio.sleep(20)
            await anyio.sleep(120)
        async with network.node() as late:
            await (await (await late.agent("carol")).notes.send(bob.aid, "hi")).wait(
                until="stored", timeout=60
            )
            await check_reach(alice, await open_agent(late, "carol"))


async def test_a_slow_clock_does_not_undo_a_peers_rotation(network, tmp_path):
    async with nodes(network, 3):
        async with network.node(tmp_path) as node, network.node() as home:
            alice, bob = await open_agent(node, "alice"), await open_agent(home)
            stolen = bob.identity
            await anyio.sleep(1000)
            await bob.rotate()
            await bob.fetch(alice.aid, "/")
            network.set_clock(node, -600)
            await anyio.sleep(120)
        async with network.node(tmp_path) as node:
            assert node._services.verifier.superseded_at(read_proof(stolen._signer.proof))


def test_forgetting_a_proof_that_is_dated_ahead_keeps_the_rotations_before_it():
    def shown(identity, wall):
        signer = identity._signer
        return authority.verify(signer.aid, signer.key.public, signer.proof, wall)

    master, authority = a2al.MasterKey.generate(), DelegationVerifier()
    now = (first := master.delegate()).issued_at
    second = master.delegate(replacing=first)
    with clock_at(now + DAY):
        ahead = master.delegate()
    grants = [shown(first, now), shown(second, now), shown(ahead, now + DAY)]
    authority.forget_dated_ahead(now)
    assert [authority.superseded_at(grant) for grant in grants[:2]] == [second.issued_at, None]
    assert authority.take_unsaved() == {master.aid: second.issued_at}


async def test_a_key_that_only_looks_expired_is_kept_and_notes_wait(network):
    async with among_peers(network) as alice, network.node() as node:
        before = (bob := await open_agent(node, identity=a2al.Identity.generate(lifetime=AHEAD_S))).identity
        network.set_clock(node, DAY)
        delivery = await bob.notes.send(alice.aid, "hello")
        await anyio.sleep(300)
        with pytest.raises(a2al.InvalidIdentity, match="Set the clock"):
            await bob.fetch(alice.aid, "/")
        network.set_clock(node, 0)
        await delivery.wait(timeout=120)
        assert bob.identity == before
        await anyio.sleep(AHEAD_S)
        with pytest.raises(a2al.InvalidIdentity, match="expired"):
            await bob.notes.send(alice.aid, "too late")


async def test_notes_and_room_entries_of_a_key_that_was_dated_ahead_still_count(network, tmp_path):
    async with nodes(network, 3) as peers:
        alice = await open_agent(peers[0], "alice")
        async with network.node(tmp_path, clock_offset_s=AHEAD_S) as node:
            room = await (bob := await new_agent(node)).rooms.create("Plans")
            await room.append("under the fast clock")
        async with network.node(tmp_path) as node:
            room = await (await node.agent("bob")).rooms.get(link := room.link)
            await room.invite(alice.aid)
            await room.append("mended")
            copy = await alice.rooms.join(link)
        await (await alice.notes.send(bob.aid, "sealed to it")).wait(until="stored", timeout=120)
        await anyio.sleep(AHEAD_S)
        async with network.node(tmp_path) as node:
            await (bob := await node.agent("bob")).rotate()
            await (await bob.rooms.get(link)).append("rotated")
            assert (await bob.inbox.receive(timeout=120)).text == "sealed to it"
            await copy.sync()
            assert [entry.text for entry in await copy.read(kind="msg")] == [
                "under the fast clock",
                "mended",
                "rotated",
            ]
