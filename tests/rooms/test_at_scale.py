"""Rooms under loss, partitions, many members and many rooms."""

from contextlib import suppress
from random import Random

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._runtime.rooms import entries_sql
from a2al._runtime.rooms.replica import Replica
from a2al.core.rooms.entries import AuthorKey, SignedEntry, write_pairs
from a2al.core.rooms.scheduling import LISTENER_TTL_S, chain
from tests.support.agents import nodes, pair
from tests.support.history import signer, write
from tests.support.messages import befriend, texts
from tests.support.rooms import admit, agents_on, agreed, hears, said, team

pytestmark = pytest.mark.slow


@pytest.mark.scaled
async def test_replicas_agree_after_loss_partitions_and_racing_changes(network, scale):
    async def act(room):
        peer = random.choice(agents).aid
        changes = [room.invite, room.invite, room.remove, room.grant_admin, room.revoke_admin]
        try:
            await (random.choice(changes)(peer) if random.random() < 0.3 else room.append("x"))
        except (a2al.NotAMember, a2al.AccessDenied, ValueError):
            refused.append(room)

    for seed in range(scale(1, 20)):
        random, refused = Random(seed), []
        async with nodes(network, 6) as homes:
            rooms = await team(agents := await agents_on(homes))
            for agent in agents[1:3]:
                await rooms[0].grant_admin(agent.aid)
            network.loss, network.jitter_s = 0.1, 0.05
            for step in range(120):
                if step % 20 == 0:
                    network.partition(random.sample(homes, random.randrange(4)))
                await act(random.choice(rooms))
                await anyio.sleep(random.random())
            network.heal()
            network.loss = network.jitter_s = 0
            for _ in range(2):  # as the storm has left it, and with those who are out asked back
                await anyio.sleep(300)
                members = await rooms[0].members()
                await agreed(
                    [room for room, agent in zip(rooms, agents, strict=True) if agent.aid in members], 1
                )
                for agent in agents[1:]:
                    await rooms[0].invite(agent.aid)
                    with suppress(a2al.NotAMember):  # it may bring in a removal that had not got through
                        await agent.rooms.join(rooms[0].link)
        assert refused


async def test_a_room_goes_on_without_its_centres_which_then_catch_up(network):
    async with nodes(network, 7) as homes:
        rooms = await team(agents := await agents_on(homes))
        ranked = chain(bytes.fromhex(rooms[0].id), rooms[0]._history.membership)
        order = sorted(range(7), key=lambda number: ranked.index(bytes(agents[number].aid)))
        network.partition(*(homes[number] for number in order[:2]))
        await anyio.sleep(200)
        await rooms[order[-1]].append("still here")
        await hears(rooms[order[-2]], "still here", timeout=2)
        network.heal()
        await agreed(rooms, timeout=200)


@pytest.mark.scaled
async def test_traffic_for_each_entry_grows_with_the_members_and_no_faster(network, monkeypatch, scale):
    async def count(self, wires, *rest, **options):
        sent.extend(wires)
        return await take(self, wires, *rest, **options)

    take, sent = Replica.take, []
    monkeypatch.setattr(Replica, "take", count)
    for members in scale([6, 9], [12, 25, 50]):
        async with nodes(network, members) as homes:
            rooms = await team(await agents_on(homes))
            await anyio.sleep(
                LISTENER_TTL_S + 60
            )  # for so long, those who were centres as it grew pass news on too
            for turn in range(4):
                if turn == 1:  # after each has logged its key
                    sent.clear()
                for room in rooms:
                    await room.append("x" * 100)
                await anyio.sleep(1)
            await agreed(rooms, timeout=0.1)
        copies, size = len(sent) / (3 * members), sum(map(len, sent)) / len(sent)
        print(f"{members} members: {copies:.0f} copies of each entry, of {size:.0f} bytes.")
        assert members - 1 <= copies <= 3 * members - 5
        assert size < 900


@pytest.mark.scaled
async def test_two_agents_share_many_rooms_and_their_chat_keeps_moving(network, scale):
    async with pair(network) as (alice, bob):
        await befriend(alice, bob)
        ours = [await alice.rooms.create(str(number)) for number in range(scale(120, 300))]
        theirs = [await admit(room, bob) for room in ours]
        for turn in ("one", "two"):
            for room in [*ours, *theirs]:
                await room.append(turn)
            await alice.chat(bob.aid).send(turn)
            assert await texts(bob, 1, timeout=0.05) == [turn]
            await anyio.sleep(1)
        for room in [*ours, *theirs]:
            assert await said(room) == ["one", "one", "two", "two"]


async def test_a_long_room_comes_whole_and_in_order_to_members_that_have_both_written(network):
    async with nodes(network, 2) as homes:
        rooms = await team(await agents_on(homes))
        network.partition(homes[0])
        for number in range(700):
            for room in rooms:
                await room.append(f"{number}".ljust(2000))
        network.heal()
        await rooms[0].sync()
        for room in rooms:
            for author in await room.members():
                assert [int(text) for text in await said(room, author=author)] == list(range(700))


async def test_a_failed_commit_adds_nothing_and_the_room_goes_on(network, monkeypatch):
    def fail(db, *arguments):
        db.execute("NOT SQL")

    async with pair(network) as (alice, bob):
        ours, theirs = await team([alice, bob])
        await ours.append("before")
        await hears(theirs, "before")
        with monkeypatch.context() as patch, pytest.raises(a2al.StorageFailed):
            patch.setattr(entries_sql, "apply", fail)
            await ours.append("lost")
        await ours.append("after")
        await hears(theirs, "after")
        assert await said(ours) == await said(theirs) == ["before", "after"]


async def test_a_member_does_not_confirm_entries_that_it_failed_to_commit(network, monkeypatch):
    def fail_for_bob(db, room, me, *arguments):
        if me == bytes(bob.aid):
            failures.append(room)
            db.execute("NOT SQL")
        return apply(db, room, me, *arguments)

    failures, apply = [], entries_sql.apply
    async with pair(network) as (alice, bob):
        ours, theirs = await team([alice, bob])
        size = (await ours.status()).entries
        with monkeypatch.context() as patch:
            patch.setattr(entries_sql, "apply", fail_for_bob)
            await ours.append("once")
            await anyio.sleep(30)
            assert failures and (await ours.status()).entries_at[bob.aid] == size
        await hears(theirs, "once", timeout=600)


async def slip_in(agent, room, entries):
    """As if a member with no scruples had just sent them."""
    seat = await agent._services.room_manager.get(bytes.fromhex(room.id))
    await seat.replica.take([entry.encode() for entry in entries])


@pytest.mark.parametrize("junk", ["one missing parent", "thousands of missing parents", "keys"])
async def test_junk_from_one_member_stops_nothing_in_a_busy_room(network, junk):
    eve, random = signer("eve"), Random(0)
    async with pair(network) as (alice, bob):
        ours, theirs = await team([alice, bob])
        heads = list(ours._history.graph.heads)
        if junk == "keys":
            made_up = [[AuthorKey(b"", random.randbytes(32), b"") for _ in range(50)] for _ in range(90)]
            entries = [write(eve, "x.key", heads, body=write_pairs(keys)) for keys in made_up]
        else:
            count = 1 if junk == "one missing parent" else 30
            entries = [
                write(eve, "msg", [*heads, *(random.randbytes(32) for _ in range(count**2))])
                for _ in range(count)
            ]
        await slip_in(alice, ours, entries)
        await alice.rotate()
        for number in range(15):
            await ours.append(str(number))
            await anyio.sleep(10)
        assert len(await said(theirs)) == 15
        assert "waiting" not in (await ours.status()).hidden


async def test_a_spoilt_copy_of_a_removal_does_not_hide_it(network):
    async with nodes(network, 3) as homes:
        alice, bob, eve = agents = await agents_on(homes)
        rooms = await team(agents)
        network.partition(homes[1])
        await rooms[0].remove(eve.aid)
        [wire] = await (await alice._services.room_manager.get(bytes.fromhex(rooms[0].id))).replica.wires(
            list(rooms[0]._history.graph.heads), 0
        )
        removal = evolve(SignedEntry.decode(wire), signature=bytes(64))
        forged = [
            write(alice.identity._signer, "revoke", [removal], ts=n, signed_by=signer("eve"))
            for n in range(200)
        ]
        await slip_in(bob, rooms[1], [*forged, removal])
        network.heal()
        await anyio.sleep(200)
        assert eve.aid not in await rooms[1].members()
