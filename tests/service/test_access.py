import anyio
import pytest

import a2al
from tests.support.agents import echo, mirror, nodes


async def admitted(caller, service, token=None):
    try:
        await caller.fetch(service.aid, "/", token=token)
    except a2al.AccessDenied:
        return False
    return True


async def test_nobody_is_allowed_until_a_rule_says_so(network):
    async with nodes(network, 2) as (far, near):
        bob, alice, carol = await far.agent("bob"), await near.agent("alice"), await near.agent("carol")
        await bob.serve(mirror)
        for change, peer, expected in [
            (bob.access.forget, alice.aid, [False, False]),
            (bob.access.allow, str(alice.aid).lower(), [True, False]),
            (bob.access.allow, a2al.ANYONE, [True, True]),
            (bob.access.deny, alice.aid, [False, True]),
            (bob.access.forget, alice.aid, [True, True]),
            (bob.access.allow, carol.aid, [True, True]),
            (bob.access.forget, a2al.ANYONE, [False, True]),
        ]:
            await change(peer)
            assert [await admitted(alice, bob), await admitted(carol, bob)] == expected
        with pytest.raises(a2al.InvalidAID):
            await bob.access.allow("anyone")


@pytest.mark.limit("Access token")
async def test_a_token_admits_and_enrols_only_if_asked(network, tmp_path):
    async with network.node() as near:
        alice, mallory = await near.agent("alice"), await near.agent("mallory")
        async with network.node(tmp_path) as far:
            bob = await far.agent("bob")
            await bob.serve(mirror)
            await bob.access.set_token("sésame ouvre-toi")
            await bob.access.deny(mallory.aid)
            assert [await admitted(alice, bob, token) for token in ("wrong", "sésame ouvre-toi", None)] == [
                False,
                True,
                False,
            ]
            assert not await admitted(mallory, bob, "sésame ouvre-toi")
            await bob.access.set_token("another secret", enrol=True)
            async with alice.http_client(tokens={bob.aid: "another secret"}) as client:
                assert (await client.get(f"a2al://{bob.aid}/")).status_code == 200
            with pytest.raises(a2al.TooLarge):
                await bob.access.set_token("x" * 257)
            with pytest.raises(ValueError, match="empty"):
                await bob.access.set_token("")
        assert b"another secret" not in (tmp_path / "node.db").read_bytes()
        async with network.node(tmp_path) as far:
            bob = await far.agent("bob")
            await bob.serve(mirror)
            assert await bob.access.rules() == a2al.AccessRules(False, [alice.aid], [mallory.aid], True, True)
            await bob.access.set_token(None)
            assert await admitted(alice, bob)
            assert not await admitted(await near.agent("late"), bob, "another secret")


@pytest.mark.limit("Wrong tokens at one agent")
async def test_guessing_slows_the_guesser_and_nobody_beside_it(network):
    async with nodes(network, 2) as (far, near):
        bob, guesser, neighbour = (
            await far.agent("bob"),
            await near.agent("guesser"),
            await near.agent("neighbour"),
        )
        await bob.serve(mirror)
        await bob.access.set_token("right")
        for number in range(200):
            assert not await admitted(guesser, bob, f"guess {number}")
        assert not await admitted(guesser, bob, "right")
        assert await admitted(neighbour, bob, "right")
        await anyio.sleep(11)
        assert await admitted(guesser, bob, "right")


async def test_a_change_cuts_the_streams_that_it_no_longer_admits(network):
    async with nodes(network, 2) as (far, near):
        bob, alice, carol = await far.agent("bob"), await near.agent("alice"), await near.agent("carol")
        await bob.serve_streams(echo)
        await bob.access.allow(a2al.ANYONE)
        async with await alice.connect(bob.aid) as cut, await carol.connect(bob.aid) as kept:
            await bob.access.deny(alice.aid)
            with pytest.raises(a2al.ConnectionLost, match="withdrawn"):
                await cut.receive()
            await kept.send(b"still here")
            assert await kept.receive() == b"still here"


async def test_changes_made_at_once_or_cancelled_keep_memory_and_disk_alike(network, tmp_path):
    peers = sorted(a2al.Identity.generate().aid for _ in range(21))
    async with network.node(tmp_path) as node:
        bob = await node.agent("bob")
        async with anyio.create_task_group() as group:
            for peer in peers[1:]:
                group.start_soon(bob.access.allow, peer)
        with anyio.move_on_after(0):
            await bob.access.allow(peers[0])
        await bob.access.set_token(None)
        assert (await bob.access.rules()).allowed == peers
    async with network.node(tmp_path) as node:
        assert (await (await node.agent("bob")).access.rules()).allowed == peers
