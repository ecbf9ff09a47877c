"""Calls, mail and files between this version and the released one, in each role."""

import json
from pathlib import Path
from random import Random

import anyio
import pytest

import a2al
from a2al.core.addresses import parse_address
from a2al.core.messages.letters import LetterKind
from tests.support import released
from tests.support.agents import local_node, open_agent, until
from tests.support.messages import all_reach, texts
from tests.support.released import released_node
from tests.support.shifts import absent, rows, warnings

pytestmark = [pytest.mark.anyio, pytest.mark.git, pytest.mark.slow]

BODIES = [str(number).ljust(3000) for number in range(20)]


@pytest.fixture
def source(tmp_path):
    if not released.unpack(tmp_path / "source"):
        pytest.skip(f"this checkout's history does not have {released.COMMIT}")
    return tmp_path / "source"


async def test_notes_go_both_ways_and_a_released_peer_confirms_our_clock(source, tmp_path):
    async with released_node(source, tmp_path / "old") as old, local_node(bootstrap=old.address) as node:
        new = await node.agent("new")
        await all_reach([await new.notes.send(old.aid, body) for body in BODIES])
        assert await old.do("receive", 20) == BODIES
        await old.do("send", str(new.aid), BODIES, "delivered")
        assert await texts(new, 20) == BODIES
        await until(lambda: node._services.clock.is_confirmed)


async def test_posts_go_both_ways_each_on_a_connection_that_its_caller_dialled(source, tmp_path):
    async with released_node(source, tmp_path / "old") as old, local_node(bootstrap=old.address) as node:
        new = await open_agent(node)
        await old.do("serve")
        assert json.loads(await old.do("post", str(new.aid), "theirs"))["body"] == "theirs"
        assert (await new.fetch(old.aid, "/", content="ours")).text == "ours"
        await all_reach([await new.notes.send(old.aid, "on the connection of the call")])
        connections = (await node.status()).connections
        assert [one.dialled for one in connections if str(one.peer) == old.aid] == [False, True]


async def test_a_large_file_for_a_released_recipient_stays_with_its_sender(source, tmp_path):
    data = Random(0).randbytes(2**20 + 1)
    async with (
        released_node(source, tmp_path / "old") as old,
        local_node(tmp_path / "mailbox", bootstrap=old.address, mailbox_for=a2al.ANYONE) as mailbox,
        local_node(tmp_path / "new", bootstrap=old.address, mailboxes=mailbox.address) as node,
    ):
        new = await node.agent("new")
        delivery = await new.notes.send(old.aid, file=data)
        new._services.uploader.hurry(anyio.current_time())  # as a close does
        await new._services.uploader.flushed()
        assert not (tmp_path / "mailbox" / "mailbox").exists()
        with pytest.raises(TimeoutError):
            await delivery.wait_file(timeout=0.1)
        assert Path(await old.do("fetch in two goes")).read_bytes() == data


async def test_files_go_both_ways_and_are_resumed(source, tmp_path):
    data = Random(0).randbytes(3 * 2**20)
    (theirs := tmp_path / "theirs").write_bytes(data[::-1])
    async with released_node(source, tmp_path / "old") as old, local_node(bootstrap=old.address) as node:
        new = await node.agent("new")
        for sent in (data, b"too small to need a fetch from this version"):
            delivery = await new.notes.send(old.aid, file=sent)
            await delivery.wait(timeout=30)
            with pytest.raises(TimeoutError):
                await delivery.wait_file(timeout=0)
            assert Path(await old.do("fetch in two goes")).read_bytes() == sent
            await delivery.wait_file(timeout=30)
        await (await new.notes.send(old.aid, file=data)).wait_file(timeout=30)  # which it has already
        await old.do("send file", str(new.aid), str(theirs))
        file = (await new.inbox.receive(timeout=30)).file
        with anyio.CancelScope() as scope:
            await new.objects.get(file, progress=lambda *_: scope.cancel())
        assert (await new.objects.get(file)).read_bytes() == data[::-1]


async def test_a_released_peer_gets_no_ttl_and_confirms_no_cancel(source, tmp_path):
    async with released_node(source, tmp_path / "old") as old, local_node(bootstrap=old.address) as node:
        new = await node.agent("new")
        timed, plain = await new.notes.send(old.aid, "timed", ttl=60), await new.notes.send(old.aid, "plain")
        with pytest.raises(a2al.DeliveryFailed, match=r"`ttl`, and the recipient runs release 0\.1\.0"):
            await timed.wait(timeout=30)
        await plain.wait(timeout=30)
        await plain.cancel()
        with pytest.raises(a2al.NotCancelled, match="cannot cancel"):
            await plain.wait(until="cancelled", timeout=30)
        assert (await plain.status(), await old.do("receive", 1)) == ("delivered", ["plain"])


async def test_what_a_released_holder_keeps_is_cancelled_at_its_recipient(source, tmp_path):
    async with released_node(source, tmp_path / "holder") as holder:
        async with local_node(tmp_path / "bob", bootstrap=holder.address) as node:
            bob = (await node.agent("bob")).aid
        async with local_node(bootstrap=holder.address) as near:
            alice = await near.agent("alice")
            jobs = [await alice.notes.send(bob, body) for body in BODIES * 4]  # more than a page
            kept = await alice.notes.send(bob, "kept", ttl=600)
            await all_reach([*jobs, kept], "stored")
            for job in jobs:
                await job.cancel()
        async with local_node(tmp_path / "bob", bootstrap=holder.address) as node:
            worker = await node.agent("bob")
            assert await texts(worker, 1) == ["kept"]
            assert (await anext(worker.events(after=0))).id == kept.id  # no job was ever in the inbox


async def test_a_released_holder_keeps_a_message_without_its_small_file(source, tmp_path):
    async with released_node(source, tmp_path / "holder") as holder:
        async with local_node(tmp_path / "bob", bootstrap=holder.address) as node:
            bob = await node.agent("bob")
        async with local_node(bootstrap=holder.address) as node:
            delivery = await (await node.agent("alice")).notes.send(bob.aid, file=b"a file")
            await delivery.wait(until="stored", timeout=30)
            with pytest.raises(TimeoutError, match="neither its recipient nor a mailbox"):
                await delivery.wait_file(timeout=0.5)


async def test_a_released_member_that_is_away_is_left_nothing_and_syncs_when_back(
    source, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("a2al.core.rooms.absence.AWAY_S", 0.1)
    async with local_node() as seed:
        async with (
            local_node(tmp_path / "ann", bootstrap=seed.address) as node,
            released_node(source, tmp_path / "old", seed.address) as old,
        ):
            room = await (await node.agent("ann")).rooms.create()
            await room.invite(old.aid)
            assert await old.do("join", room.link) == []
        caplog.clear()
        async with local_node(tmp_path / "ann", bootstrap=seed.address) as node:
            room = await (await node.agent("ann")).rooms.get(room.link)
            await room.append("while it was away")
            began = anyio.current_time()
        assert anyio.current_time() - began < 10
        [warning] = warnings(caplog)
        assert "release 0.1.0" in warning and "mailboxes" not in warning
        async with local_node(tmp_path / "ann", bootstrap=seed.address) as node:
            room = await (await node.agent("ann")).rooms.get(room.link)

            async def is_reported():
                return await absent(room) == {a2al.AID(old.aid): "unsupported"}

            await until(is_reported)
            async with released_node(source, tmp_path / "old", seed.address) as old:
                assert await old.do("join", room.link) == ["while it was away"]
                assert await absent(room) == {}
    assert rows(tmp_path / "ann", "SELECT * FROM messages WHERE kind = ?", LetterKind.ENTRIES) == []


async def test_a_released_holder_keeps_our_mail(source, tmp_path):
    async with released_node(source, tmp_path / "holder") as holder:
        async with local_node(tmp_path / "bob", bootstrap=holder.address) as node:
            bob = (await node.agent("bob")).aid
        async with local_node(bootstrap=holder.address) as node:
            alice = await node.agent("alice")
            await all_reach([await alice.notes.send(bob, body) for body in BODIES], "stored")
        async with local_node(tmp_path / "bob", bootstrap=holder.address) as node:
            assert await texts(await node.agent("bob"), 20) == BODIES


async def test_a_released_holder_keeps_the_inbox_of_an_agent_with_no_folder_until_it_is_done(
    source, tmp_path
):
    identity = a2al.Identity.generate()
    async with released_node(source, tmp_path / "old") as old:
        async with local_node(bootstrap=old.address) as node:
            bob = await node.agent("bob", identity=identity)
            await old.do("send", str(bob.aid), BODIES, "delivered")
            assert await texts(bob, 5) == BODIES[:5]
        async with local_node(bootstrap=old.address) as node:
            assert await texts(await node.agent("bob", identity=identity), 15) == BODIES[5:]


async def test_our_holders_hand_on_what_a_released_sender_left_for_a_released_sleeper(source, tmp_path):
    async def hold(task_status):
        async with local_node() as node:
            task_status.started(node)
            await closing.wait()
        closed.set()

    closing, closed = anyio.Event(), anyio.Event()
    async with anyio.create_task_group() as group:
        first = await group.start(hold)
        async with released_node(source, tmp_path / "bob", first.address) as bob:
            pass
        async with released_node(source, tmp_path / "alice", first.address) as alice:
            await alice.do("send", bob.aid, BODIES, "stored")
        async with local_node(bootstrap=first.address) as second:
            address = parse_address(second.address)
            await until(lambda: address in [one.address for one in first._services.dht.machine.contacts])
            closing.set()
            await closed.wait()
            async with released_node(source, tmp_path / "bob", second.address) as bob:
                assert await bob.do("receive", 20) == BODIES
                async with released_node(source, tmp_path / "alice", second.address) as alice:
                    await alice.do("await receipts")


async def test_a_released_callers_posts_all_get_through_a_shared_nodes_handover(source, tmp_path):
    async def keep_posting():
        while not is_over:
            assert json.loads(await old.do("post", str(me.aid), "theirs"))["body"] == "theirs"
            answers.append(True)

    answers, is_over = [], False
    async with released_node(source, tmp_path / "old") as old:
        owner = await local_node(tmp_path / "new", bootstrap=old.address, shared=True).open()
        async with local_node(tmp_path / "new", shared=True) as node, anyio.create_task_group() as group:
            me = await open_agent(node)
            group.start_soon(keep_posting)
            await until(lambda: answers)
            await owner.aclose()
            goal = len(answers) + 3
            await until(lambda: len(answers) > goal)
            is_over = True
