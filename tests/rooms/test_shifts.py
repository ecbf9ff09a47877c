"""Rooms whose members are never on together: entries wait with holders."""

import logging

import anyio
import pytest

import a2al
from tests.support.rooms import said
from tests.support.shifts import found_room, is_on_disk, workers

pytestmark = pytest.mark.slow

DAY_S = 24 * 3600


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def test_three_members_behind_nat_keep_one_log_through_a_removal_and_a_rotation(
    network, tmp_path, scale, caplog
):
    async with network.node(tmp_path / "seed"):
        ann, ben, cat = team = await workers(network, tmp_path, "ann ben cat", nat="port-restricted")
        link = await found_room(ann, ben, cat)
        log = []

        async def work(worker):
            async with worker.visit(link) as room:
                assert await said(room) == log
                log.append(f"shift {len(log)} of the log")
                await room.append(log[-1])
                written_at = anyio.current_time()
            assert anyio.current_time() - written_at < 1.5

        for _ in range(scale(2, 15)):
            for worker in team:
                await work(worker)
        async with ben.shift() as me:
            await me.rotate(ben.identity.master_key)
        for worker in (ann, ben, cat):
            await work(worker)
        async with ann.visit(link) as room:
            await room.remove(cat.aid)
        known_to_cat = list(log)
        for _ in range(scale(1, 10)):
            for worker in (ben, ann):
                await work(worker)
        async with cat.shift() as me:
            room = await me.rooms.get(link)
            with pytest.raises(a2al.NotAMember):
                await room.sync()
            assert await said(room) == known_to_cat
        async with ben.visit(link) as room:
            status = await room.status()
            assert await said(room) == log and not status.hidden and not status.absent
        assert not is_on_disk(tmp_path / "seed", b"of the log")
        assert not is_on_disk(tmp_path / "seed", bytes.fromhex(room.id))
        assert not is_on_disk(tmp_path / "seed", room.id.encode())
    # Each entry went once to each other member, from its author.
    assert sum(worker.letters() for worker in team) <= 2 * (len(log) + 2)
    assert not warnings(caplog)


@pytest.mark.parametrize("waits_for_invitation", [False, True])
async def test_an_invited_agent_joins_promptly_while_every_member_is_off(
    network, tmp_path, waits_for_invitation
):
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        texts = [f"{number:02000}" for number in range(100)]
        async with ann.shift() as me:
            room = await me.rooms.create("Log")
            for text in texts:
                await room.append(text)
            await room.invite(ben.aid)
        assert ann.letters() == 4
        async with ben.shift() as me:
            began = anyio.current_time()
            if waits_for_invitation:
                assert (await me.inbox.receive(timeout=5)).room_link == room.link
            assert await me.rooms.list() == []
            theirs = await me.rooms.join(room.link)
            assert anyio.current_time() - began < 1.5
            assert await said(theirs) == texts
        assert ben.rows("SELECT count(*) FROM kept_entries") == [(0,)]
        assert ben.rows("SELECT max(bytes) FROM inbox_usage")[0][0] < 1000  # the invitation alone


async def test_an_invited_agent_that_was_running_joins_after_the_members_have_gone(network, tmp_path):
    async with network.node(), network.node() as node:
        [ann] = await workers(network, tmp_path, "ann")
        ben = await node.agent("ben")
        async with ann.shift() as me:
            room = await me.rooms.create("Log")
            await room.invite(ben.aid)
            await room.append("hello")
        assert await ben.rooms.list() == []
        assert await said(await ben.rooms.join(room.link)) == ["hello"]
        with pytest.raises(a2al.PeerUnreachable):  # for which nothing waits
            await ben.rooms.join(room.link[:-4] + "0000")


async def test_a_newcomer_gets_what_an_author_wrote_unaware_of_it(network, tmp_path):
    async with network.node():
        ann, ben, dan = await workers(network, tmp_path, "ann ben dan")
        link = await found_room(ben, ann)
        async with ann.visit(link):
            pass
        async with ben.shift() as me:
            await (await me.rooms.get(link)).invite(dan.aid)
        async with ann.shift() as me:
            room = await me.rooms.get(link)
            await room.append("from ann")
        async with ben.visit(link):
            pass
        async with dan.visit(link) as room:
            assert await said(room) == ["from ann"]
