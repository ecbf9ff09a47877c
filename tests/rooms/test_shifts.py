"""Rooms whose members are never on together: entries wait with holders."""

import anyio
import pytest

import a2al
from a2al._runtime.messages.store_and_forward import HoldersOutcome, StoreAndForward
from a2al.core.identity.hashes import sha256
from a2al.core.rooms import marks
from a2al.core.rooms.letters import EntriesLetter
from tests.support.agents import elsewhere, nodes, until
from tests.support.rooms import agents_on, agreed, said
from tests.support.rooms import team as make_team
from tests.support.shifts import absent, found_room, is_on_disk, parcels, send, warnings, workers

pytestmark = pytest.mark.slow

SECRET = "the password is hunter2"


@pytest.mark.scaled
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

        for _ in range(scale(1, 15)):
            for worker in team:
                await work(worker)
        async with ben.shift() as me:
            await me.rotate(ben.identity.master_key)
        for worker in (ben, cat):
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
        async with ann.visit(link) as room:
            await room.append("from ann")
        async with ben.shift(is_cut_off=True) as me:
            room = await me.rooms.get(link)
            await room.invite(dan.aid)
            assert await said(room) == []
        async with ben.visit(link):
            pass
        async with dan.visit(link) as room:
            assert await said(room) == ["from ann"]


async def test_a_member_reports_a_gap_and_another_fills_it(network, tmp_path):
    async with network.node(tmp_path / "seed") as seed:
        ann, ben, cat = await workers(network, tmp_path, "ann ben cat")
        link = await found_room(ann, ben, cat)
        async with cat.visit(link):
            pass
        async with ann.visit(link) as room:
            await room.append("lost on its way to cat")
        await seed._services.store.run(
            lambda db: db.execute("DELETE FROM parcels WHERE recipient = ?", [bytes(cat.aid)])
        )
        async with ben.visit(link) as room:
            await room.append("after it")
        async with cat.visit(link) as room:
            assert (await said(room), (await room.status()).hidden) == ([], {"waiting": 2})
        async with ben.visit(link):
            pass
        async with cat.visit(link) as room:
            assert await said(room) == ["lost on its way to cat", "after it"]


async def test_letters_that_have_expired_are_written_again(network, tmp_path):
    async with network.node(tmp_path / "seed"):
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        async with ann.visit(link) as room:
            await room.append("over a week old")
    later = {"clock_offset_s": 7.5 * 24 * 3600}
    async with network.node(tmp_path / "seed", **later) as seed:
        async with ann.shift(**later) as me:
            room = await me.rooms.get(link)
            await anyio.sleep(90)
            assert await absent(room) == {ben.aid: "stored"}
        assert ann.letters("status = 'expired'") and await parcels(seed, ben) == 1
        async with ben.visit(link, **later) as room:
            assert await said(room) == ["over a week old"]


async def test_what_is_not_stored_is_warned_of_does_not_pile_up_and_leaves_in_the_next_run(
    network, tmp_path, caplog
):
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        texts = [str(number) for number in range(6)]
        async with ann.shift() as me:
            room = await me.rooms.get(link)
            network.kill(ann.node)
            for text in texts:
                await room.append(text)
                await anyio.sleep(10)
            with pytest.raises(a2al.PeerUnreachable):
                await room.sync()
            assert await absent(room) == {ben.aid: "queued"}
        assert ann.letters() <= 2
        assert any(link in line and "not stored" in line for line in warnings(caplog))
        caplog.clear()
        async with ann.shift():
            pass
        async with ben.visit(link) as room:
            assert await said(room) == texts
        assert not warnings(caplog)


async def test_a_close_leaves_entries_for_a_member_that_has_only_just_been_killed(network, tmp_path):
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        async with ann.visit(link) as room:
            async with ben.visit(link):
                network.kill(ben.node)
            await room.append("just too late")
        async with ben.visit(link) as room:
            assert await said(room) == ["just too late"]


async def test_of_the_members_that_run_together_only_one_leaves_each_entry(network, tmp_path):
    async with network.node():
        ann, ben, cat = await workers(network, tmp_path, "ann ben cat")
        link = await found_room(ann, ben, cat)
        async with ann.visit(link) as ours, ben.visit(link) as theirs:
            for number, room in enumerate([ours, theirs]):
                await room.append(str(number))
                await anyio.sleep(50)
            assert await absent(ours) == await absent(theirs) == {cat.aid: "stored"}
        to_cat = f"peer = x'{bytes(cat.aid).hex()}'"
        assert (ann.letters(to_cat), ben.letters(to_cat)) == (2, 1)
        async with cat.visit(link) as room:
            assert await said(room) == ["0", "1"]


async def test_a_removal_withdraws_what_another_member_had_left(network, tmp_path):
    async with network.node():
        ann, ben, cat = await workers(network, tmp_path, "ann ben cat")
        link = await found_room(ann, ben, cat)
        for worker in (ben, cat):
            async with worker.visit(link):
                pass
        async with ben.visit(link) as room:
            await room.append(SECRET)
        async with ann.shift(is_cut_off=True) as me:
            await (await me.rooms.get(link)).remove(cat.aid)
        for worker in (ann, ben):
            async with worker.visit(link) as room:
                assert await said(room) == [SECRET] and cat.aid not in await room.members()
        async with cat.shift() as me:
            with pytest.raises(a2al.NotAMember):
                await (await me.rooms.get(link)).sync()
        assert not is_on_disk(cat.folder, SECRET.encode())


async def test_a_member_leaves_and_is_invited_back_in_shifts(network, tmp_path):
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        async with ben.visit(link) as room:
            await room.append("bye")
            await room.leave()
        async with ann.visit(link) as room:
            await anyio.sleep(1)
            assert (await said(room), await room.members()) == (["bye"], {ann.aid: "creator"})
        async with ben.shift():
            await anyio.sleep(1)
        assert ben.rows("SELECT count(*) FROM rooms") == [(0,)]
        async with ann.visit(link) as room:
            await room.invite(ben.aid)
        async with ben.visit(link) as room:
            assert await said(room) == ["bye"]


@pytest.mark.parametrize("has_collected", [False, True])
async def test_a_retracted_entry_is_erased_wherever_it_waits(network, tmp_path, has_collected):
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        async with ann.visit(link) as room:
            slip = await room.append(SECRET)
        if has_collected:
            async with ben.shift():
                await anyio.sleep(1)
            assert is_on_disk(ben.folder, SECRET.encode())
        async with ann.visit(link) as room:
            await room.retract(slip.id)
            assert not is_on_disk(ann.folder, SECRET.encode())
        async with ben.shift() as me:
            await anyio.sleep(1)
            assert not is_on_disk(ben.folder, SECRET.encode())
            [entry] = await (await me.rooms.join(link)).read(kind="msg")
            assert (entry.id, entry.retracted) == (slip.id, True)
        if not has_collected:  # the holder has dropped the letter, so ben was never given it
            assert ben.rows("SELECT count(*) FROM messages WHERE kind = 10 AND NOT outgoing") == [(2,)]


@pytest.mark.parametrize("when", ["after collecting", "before collecting", "cut off"])
async def test_what_a_retraction_withdraws_is_sent_again_though_another_member_has_vouched_for_it(
    network, tmp_path, when
):
    async with network.node():
        ann, ben, cat = await workers(network, tmp_path, "ann ben cat")
        async with ann.shift() as me:
            room = await me.rooms.create("Log")
            for worker in (ben, cat):
                await room.invite(worker.aid)
            await room.append("hello")
            slip = await room.append(SECRET)
        async with ben.visit(room.link) as theirs:  # whose letter says that cat has been sent all of that
            await theirs.append("from ben")
        async with ann.shift(is_cut_off=when == "cut off") as me:
            room = await me.rooms.get(room.link)
            if when == "after collecting":
                await room.sync()
            await room.retract(slip.id)
        if when == "cut off":
            async with ann.shift():
                await anyio.sleep(10)
        async with cat.visit(room.link) as room:
            assert await said(room) == ["hello", "", "from ben"]


async def test_a_member_that_was_once_dialled_in_vain_is_not_written_for_while_it_runs(network):
    async def count_letters():
        query = "SELECT count(*) FROM messages WHERE outgoing AND kind = 10"
        return [await home._services.store.run(lambda db: db.execute(query).fetchone()) for home in homes]

    async with nodes(network, 7) as homes:
        agents = await agents_on(homes)
        # Each is dialled between its invitation and its joining. Several rooms make several chains.
        rooms = [room for _ in range(4) for room in await make_team(agents)]
        await anyio.sleep(200)
        before = await count_letters()
        for room in rooms:
            await room.append("hello")
        await anyio.sleep(60)
        assert await count_letters() == before


async def test_a_blocked_member_is_heard_in_a_room_but_cannot_leave_another(network, tmp_path, monkeypatch):
    async with network.node():
        ann, ben = await workers(network, tmp_path, "ann ben")
        link = await found_room(ann, ben)
        async with ben.shift() as me:
            await me.rooms.join(link)
            await me.contacts.block(ann.aid)
            await me.access.deny(ann.aid)
        async with ann.visit(link) as room:
            await room.append("still heard")
        other = await found_room(ann, ben)
        async with ben.visit(link) as room:
            assert await said(room) == ["still heard"]
            await room.append("and answered")
        assert ben.rows("SELECT count(*) FROM kept_letters") == [(0,)]
        async with ann.visit(link) as room:
            assert await said(room) == ["still heard", "and answered"]
        sent = ann.letters()
        async with ann.shift() as me:
            await anyio.sleep(40)
            assert await absent(await me.rooms.get(other)) == {ben.aid: "refused"}
        assert ann.letters() == sent
        monkeypatch.setattr(marks, "REFUSED_PAUSE_S", 1)
        async with ann.shift():
            pass
        assert ann.letters() == sent + 1


async def test_an_agent_with_no_data_folder_has_the_room_again_in_each_run(network, tmp_path):
    async with network.node() as seed:
        [ann] = await workers(network, tmp_path, "ann")
        [pat] = await workers(network, tmp_path, "pat", portable=True)
        link = await found_room(ann, pat)
        async with ann.visit(link) as room:
            await room.append("first")
        for _ in range(2):
            async with pat.visit(link) as room:
                assert await said(room) == ["first"]
        async with pat.visit(link) as room:
            await room.append("second")
        async with ann.visit(link) as room:
            assert await said(room) == ["first", "second"]
        async with ann.visit(link) as ours:
            async with pat.visit(link) as theirs:
                await ours.append("third")
                await agreed([ours, theirs])
            await anyio.sleep(30)
        held = await parcels(seed, pat)
        async with ann.visit(link):
            pass
        assert await parcels(seed, pat) == held
        async with pat.visit(link) as room:
            assert await said(room) == ["first", "second", "third"]


async def test_closing_ends_a_sync_that_waits_for_holders(network, tmp_path):
    async with network.node(), anyio.create_task_group() as group:
        async with elsewhere(network) as (node, close):
            room = await (await node.agent("ann")).rooms.create()
            await room.invite(a2al.Identity.generate().aid)
            ended = []

            async def sync():
                with pytest.raises((a2al.NodeClosed, a2al.PeerUnreachable)):
                    await room.sync()
                ended.append(True)

            for _ in range(2):
                group.start_soon(sync)
            await anyio.sleep(2)
            await close()
        await until(lambda: len(ended) == 2, 1)


async def test_a_script_in_a_large_room_does_not_rely_on_a_running_member_to_store_its_entry(
    network, tmp_path, caplog
):
    async with network.node():
        everyone = await workers(network, tmp_path, "a b c d e f")
        link = await found_room(*everyone)
        room_id = bytes.fromhex(link.rpartition("/")[2])
        first, *_, away, author = sorted(everyone, key=lambda one: sha256(room_id + bytes(one.aid)))
        async with first.visit(link):
            await anyio.sleep(5)
            async with author.visit(link) as room:
                await room.append("hello")
            network.kill(first.node)
            assert not warnings(caplog)
        async with away.visit(link) as room:
            assert await said(room) == ["hello"]


async def test_a_member_is_not_said_to_be_covered_until_holders_have_its_letters(
    network, tmp_path, monkeypatch
):
    async def store_nothing(*_):
        return HoldersOutcome()

    async with network.node():
        ann, ben, cat = await workers(network, tmp_path, "ann ben cat")
        link = await found_room(ann, ben, cat)
        async with ben.visit(link) as theirs:
            with monkeypatch.context() as patch:
                async with ann.visit(link) as room:
                    patch.setattr(StoreAndForward, "store", store_nothing)
                    await room.append("hello")
                    await anyio.sleep(10)
                    assert await absent(room) == await absent(theirs) == {cat.aid: "queued"}
                    network.kill(ann.node)
        async with cat.visit(link) as room:
            assert await said(room) == ["hello"]


async def test_a_retracted_body_is_not_kept_in_the_letter_of_a_removed_member(network, tmp_path):
    async with network.node():
        ann, cat = await workers(network, tmp_path, "ann cat")
        link = await found_room(ann, cat)
        async with ann.visit(link) as room, cat.visit(link):
            slip = await room.append(SECRET)
            [wire] = await (await room._replica()).wires([bytes.fromhex(slip.id)], 2**16)
            await room.retract(slip.id)
            await room.remove(cat.aid)
            sender, recipient = await cat.node.agent("cat"), await ann.node.agent("ann")
            await send(sender, recipient, EntriesLetter(bytes.fromhex(room.id), (wire,)))
            await anyio.sleep(70)
        assert not is_on_disk(ann.folder, SECRET.encode())
