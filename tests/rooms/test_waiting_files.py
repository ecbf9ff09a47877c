"""An entry's small file waits with it for the members that are away."""

from random import Random

import anyio
import pytest

import a2al
from a2al._runtime.messages import received_files
from a2al._runtime.rooms import entry_files
from a2al.core.rooms import quotas
from tests.support import limits
from tests.support.agents import nodes
from tests.support.rooms import agents_on, agreed, team
from tests.support.shifts import found_room, is_on_disk, warnings, workers

pytestmark = pytest.mark.slow

DATA = Random(0).randbytes(70_000)


async def read_files(worker, link):
    async with worker.shift() as me:
        room = await me.rooms.join(link)
        await room.sync()
        return [(await me.objects.get(entry.file)).read_bytes() for entry in await room.read(kind="file")]


async def large_parcels(holder):
    query = "SELECT count(*) FROM parcels WHERE bytes > 60000"
    return await holder._services.store.run(lambda db: db.execute(query).fetchone()[0])


async def test_a_file_reaches_an_invited_member_and_is_passed_on_to_a_later_one(network, tmp_path):
    async with network.node():
        ann, ben, cat = await workers(network, tmp_path, "ann ben cat", nat="port-restricted")
        link = await found_room(ann, ben)
        async with ann.shift() as me:
            room = await me.rooms.get(link)
            await room.grant_admin(ben.aid)
            await room.append(file=DATA)
        async with ben.shift():  # which collects it, long before joining
            await anyio.sleep(10)
        async with ben.visit(link) as room:
            await room.invite(cat.aid)
        assert await read_files(cat, link) == [DATA] == await read_files(ben, link)
        assert ben.rows("SELECT * FROM pieces") == []


async def test_a_member_with_no_folder_has_the_file_in_each_run(network, tmp_path):
    async with network.node():
        [ann] = await workers(network, tmp_path, "ann", nat="port-restricted")
        [ben] = await workers(network, tmp_path, "ben", nat="port-restricted", portable=True)
        link = await found_room(ann, ben)
        async with ann.visit(link) as room:
            await room.append(file=DATA)
        assert await read_files(ben, link) == [DATA] == await read_files(ben, link)


async def test_a_retraction_erases_the_pieces_at_holders_members_and_invited_agents(network, tmp_path):
    async with network.node() as seed:
        everyone = await workers(network, tmp_path, "ann joined invited away", nat="port-restricted")
        ann, joined, invited, _ = everyone
        link = await found_room(*everyone)
        async with ann.visit(link) as room:
            entry = await room.append(file=DATA)

        async def collect():
            async with joined.visit(link), invited.shift():
                await anyio.sleep(10)

        await collect()
        assert is_on_disk(joined.folder, DATA[:64]) and is_on_disk(invited.folder, DATA[:64])
        assert await large_parcels(seed) == 1
        async with ann.visit(link) as room:
            await room.retract(entry.id)
        assert await large_parcels(seed) == 0
        await collect()
        for worker in everyone:
            assert not is_on_disk(worker.folder, DATA[:64]) and not is_on_disk(worker.folder, DATA[-64:])
        assert not is_on_disk(ann.folder, entry.file.id.encode())


@pytest.mark.limit("Small files that wait with entries")
@pytest.mark.parametrize(("quota", "shipped"), [("MEMBER", 7 * 2**19), ("AGENT", 7 * 2**20)])
async def test_files_beyond_the_quota_keep_out_no_entry(network, tmp_path, monkeypatch, quota, shipped):
    limits.lower(monkeypatch, quotas, f"{quota}_FILE_BYTES_MAX", shipped, 160_000)
    async with network.node() as seed:
        ann, ben = await workers(network, tmp_path, "ann ben", nat="port-restricted")
        link = await found_room(ann, ben)
        async with ann.visit(link) as room:
            for number in [0, 0, 1, 2, 3]:
                await room.append(file=DATA[number:])
        assert await large_parcels(seed) == 2
        async with ben.visit(link) as room:
            assert len(await room.read(kind="file")) == 5


@pytest.mark.limit("Small files received with entries")
async def test_files_that_nobody_asks_for_are_kept_within_bounds(network, tmp_path, monkeypatch):
    limits.lower(monkeypatch, received_files, "KEPT_FILES_MAX", 2048, 2)
    limits.lower(monkeypatch, entry_files, "KEPT_S", 30 * 24 * 3600, 100)
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben", nat="port-restricted")
        link = await found_room(ann, ben)
        async with ann.visit(link) as room:
            for number in range(5):
                await room.append(file=bytes([number]))
        for wait_s, count in ((62, 2), (62, 0)):
            async with ben.visit(link):
                await anyio.sleep(wait_s)
            assert len(ben.rows("SELECT * FROM pieces")) == count


async def test_a_removed_members_files_are_withdrawn(network, tmp_path):
    async with network.node() as seed:
        ann, ben = await workers(network, tmp_path, "ann ben", nat="port-restricted")
        link = await found_room(ann, ben)
        async with ben.visit(link):
            pass
        async with ann.visit(link) as room:
            await room.append(file=DATA)
        assert await large_parcels(seed) == 1
        async with ann.visit(link) as room:
            await room.remove(ben.aid)
        assert await large_parcels(seed) == 0
        async with ben.shift() as me:
            with pytest.raises(a2al.NotAMember):
                await (await me.rooms.get(link)).sync()


async def test_a_private_file_is_not_passed_on_for_an_entry_that_only_names_it(network, tmp_path):
    async with network.node() as seed, network.node() as node:
        ann = await node.agent("ann")
        ben, cat = await workers(network, tmp_path, "ben cat", nat="port-restricted")
        room = await ann.rooms.create("Log")
        await room.invite(ben.aid)
        await room.grant_admin(ben.aid)
        async with ben.shift() as me:
            theirs = await me.rooms.join(room.link)
            await (await ann.notes.send(ben.aid, file=DATA)).wait_file(timeout=30)
            entry = await room.append(file=DATA)
            await theirs.sync()
            await me.objects.get(entry.file)
            await ann.objects.remove(entry.file)
            await theirs.invite(cat.aid)
        assert await large_parcels(seed) == 0


async def test_members_that_are_running_are_sent_no_pieces(network):
    async with nodes(network, 2) as both:
        ours, theirs = await team(await agents_on(both))
        await ours.append(file=DATA)
        await theirs.sync()
        await anyio.sleep(60)
        query = "SELECT * FROM received_files"
        assert await both[1]._services.store.run(lambda db: db.execute(query).fetchall()) == []


@pytest.mark.parametrize("is_running", [True, False])
async def test_a_close_leaves_a_file_once_for_each_member_that_has_its_entry_and_has_not_fetched_it(
    network, tmp_path, caplog, is_running
):
    async with network.node():
        ann, ben, cat = await workers(network, tmp_path, "ann ben cat")
        link = await found_room(ann, ben, cat)
        first, second = (ben, ann) if is_running else (ann, ben)
        async with first.visit(link) as outer, second.visit(link) as inner, cat.visit(link) as theirs:
            entry = await (inner if is_running else outer).append(file=DATA)
            await agreed([outer, inner, theirs])
            await (await cat.node.agent("cat")).objects.get(entry.file)
            await anyio.sleep(1)
        assert await read_files(ben, link) == [DATA]
        async with ann.visit(link):
            pass
        assert ann.rows("SELECT peer FROM sent_files") == [(bytes(ben.aid),)]
        assert not warnings(caplog)


async def test_a_file_that_a_close_cannot_leave_is_warned_of_and_is_left_by_the_next(
    network, tmp_path, caplog
):
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        async with ann.visit(link) as room, ben.visit(link) as theirs:
            await room.append(file=DATA)
            await agreed([room, theirs])
            network.kill(ann.node)
        assert any(link in line and "1 small file" in line for line in warnings(caplog))
        async with ann.shift():
            pass
        assert await read_files(ben, link) == [DATA]


async def test_a_member_that_leaves_the_room_gives_a_running_one_its_file_first(network):
    async with nodes(network, 2) as both:
        ann, ben = await agents_on(both)
        _, theirs = await team([ann, ben])
        entry = await theirs.append(file=DATA)
        await theirs.leave()
        assert (await ann.objects.get(entry.file)).read_bytes() == DATA


async def test_a_running_member_with_no_folder_is_sent_a_file_by_only_one_close(network, tmp_path, caplog):
    async with network.node():
        [ann] = await workers(network, tmp_path, "ann")
        [pat] = await workers(network, tmp_path, "pat", portable=True)
        link = await found_room(ann, pat)
        async with pat.visit(link):
            async with ann.visit(link) as room:
                await room.append(file=DATA)
            async with ann.visit(link):
                pass
            assert len(ann.rows("SELECT * FROM sent_files")) == 1 and not warnings(caplog)
