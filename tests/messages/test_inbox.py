"""The inbox: unread, taken, done."""

import sqlite3
from contextlib import asynccontextmanager

import anyio
import pytest

import a2al
from a2al._runtime.messages import inbox_sql
from a2al._runtime.messages.dispatcher import Dispatcher
from a2al.core.messages import intake
from tests.support.agents import nodes, pair
from tests.support.messages import all_reach, befriend, collect, statuses, texts


@asynccontextmanager
async def bob_with(network, data_dir, *bodies):
    """Bob, with these notes from Alice in his inbox."""
    async with network.node(data_dir) as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        await all_reach([await alice.notes.send(bob.aid, body) for body in bodies])
        yield bob


async def shown(agent):
    return [(message.text, message.state, message.attempts) for message in await agent.inbox.list()]


async def test_a_restart_brings_back_what_was_taken_and_not_done_or_held(network, tmp_path):
    async with bob_with(network, tmp_path, "done", "taken", "held", "deferred", "unread") as bob:
        await (await bob.inbox.receive()).done()
        await bob.inbox.receive()
        await bob.inbox.receive(hold=True)
        await (await bob.inbox.receive()).defer(delay=100)
        rest = [("held", "held", 1), ("deferred", "deferred", 1), ("unread", "unread", 0)]
        assert await shown(bob) == await shown(bob) == [("taken", "taken", 1), *rest]
        assert len(await bob.inbox.list(limit=2)) == 2
    async with bob_with(network, tmp_path) as bob:
        assert await shown(bob) == [("taken", "unread", 1), *rest]
        messages = await collect(bob, 3, timeout=101)
        assert [(one.text, one.attempts) for one in messages] == [
            ("taken", 2),
            ("unread", 1),
            ("deferred", 2),
        ]
        [held] = await bob.inbox.list()
        await held.done()
        await held.done()
        await held.defer(delay=0)  # what is done stays done
        assert await shown(bob) == []


async def test_a_notes_text_leaves_the_disk_once_it_is_done_and_delivered(network, tmp_path):
    async with bob_with(network, tmp_path, "burn after reading") as bob:
        await collect(bob, 1)
    assert not any(b"burn after" in path.read_bytes() for path in tmp_path.glob("node.db*"))


async def test_deferring_backs_off_and_lets_later_messages_pass(network):
    async with bob_with(network, None, "hard", "easy") as bob:
        seen, start = [], anyio.current_time()
        for _ in range(5):
            message = await bob.inbox.receive()
            seen.append((message.text, round(anyio.current_time() - start)))
            await (message.defer() if message.text == "hard" else message.done())
        assert seen == [("hard", 0), ("easy", 0), ("hard", 1), ("hard", 3), ("hard", 7)]


async def test_an_earlier_take_cannot_release_a_later_one(network):
    async with bob_with(network, None, "job") as bob:
        await (stale := await bob.inbox.receive()).defer(delay=0)
        await bob.inbox.receive()
        await stale.defer(delay=0)
        assert await shown(bob) == [("job", "taken", 2)]


async def test_a_timeout_of_zero_takes_only_what_is_waiting(network):
    async with bob_with(network, None, "there") as bob:
        assert (await bob.inbox.receive(timeout=0)).text == "there"
        with pytest.raises(TimeoutError, match="No message came"):
            await bob.inbox.receive(timeout=-1)
        for timeout, error in [("3", TypeError), (float("nan"), ValueError)]:
            with pytest.raises(error, match="`timeout` is a"):
                await bob.inbox.receive(timeout=timeout)


@pytest.mark.anyio
async def test_a_call_that_is_cancelled_at_any_moment_takes_nothing(tmp_path):
    async def receive():
        taken.append(await bob.inbox.receive())

    async with a2al.Node(tmp_path, listen="127.0.0.1:0") as node:
        bob, cancelled = await node.agent("bob"), 0
        for turns in range(60):
            await (await bob.notes.send(bob.aid, str(turns))).wait()
            taken = []
            async with anyio.create_task_group() as group:
                group.start_soon(receive)
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                group.cancel_scope.cancel()
            cancelled += not taken
            message = taken[0] if taken else await bob.inbox.receive(timeout=10)
            assert (message.text, message.attempts) == (str(turns), 1)
            await message.done()
        assert cancelled


@pytest.mark.anyio
async def test_each_message_goes_to_one_of_several_consumers_whose_loops_end_with_the_node():
    async def consume(mine):
        async for message in bob.inbox:
            mine.append(int(message.text))
            await message.done()
            if sum(map(len, shares)) == 200:
                finished.set()

    shares, finished = [[] for _ in range(4)], anyio.Event()
    async with anyio.create_task_group() as group, pair() as (alice, bob):
        for share in shares:
            group.start_soon(consume, share)
        for number in range(200):
            await alice.notes.send(bob.aid, str(number))
        await finished.wait()
    assert sorted(number for share in shares for number in share) == list(range(200))
    assert all(shares)


@asynccontextmanager
async def waiting_consumers(agent, *holds):
    """Have one task wait for a message for each of these values of `hold`. Yield what they take."""

    async def receive(hold):
        taken.append(await agent.inbox.receive(hold=hold, timeout=30))

    taken = []
    async with anyio.create_task_group() as group:
        for hold in holds:
            group.start_soon(receive, hold)
            await anyio.sleep(0.01)
        yield taken


async def test_messages_that_consumers_wait_for_are_taken_in_the_commit_that_stores_them(network, tmp_path):
    async with network.node() as home, network.node(tmp_path) as away:
        alice, bob = await home.agent("alice"), await away.agent("bob")
        await all_reach([await alice.notes.send(bob.aid, "warm up")])
        await collect(bob, 1)
        await anyio.sleep(10)
        async with waiting_consumers(bob, False, True) as taken:
            writes = away._services.store.writes
            for body in ("first", "second", "third"):
                await all_reach([await alice.notes.send(bob.aid, body)])
        assert away._services.store.writes == writes + 3
        assert taken == await bob.inbox.list(limit=2)
    async with bob_with(network, tmp_path) as bob:
        assert await shown(bob) == [("first", "unread", 1), ("second", "held", 1), ("third", "unread", 0)]


async def test_a_new_message_does_not_pass_a_deferred_one_that_is_due(network, monkeypatch):
    async def never_wake(self):
        pass

    monkeypatch.setattr(Dispatcher, "keep_waking", never_wake)
    async with bob_with(network, None, "old") as bob:
        await (await bob.inbox.receive()).defer(delay=1)
        async with waiting_consumers(bob, False) as taken:
            await anyio.sleep(2)
            await bob.notes.send(bob.aid, "new")
        assert [message.text for message in taken] == ["old"]


async def test_a_failure_to_store_a_message_leaves_its_consumer_waiting_for_the_repeat(network, monkeypatch):
    def fail_once(*arguments):
        monkeypatch.setattr(inbox_sql, "add", add)
        raise sqlite3.OperationalError("database or disk is full")

    add = inbox_sql.add
    monkeypatch.setattr(inbox_sql, "add", fail_once)
    async with bob_with(network, None) as bob:
        async with waiting_consumers(bob, False) as taken:
            await bob.notes.send(bob.aid, "again")
        assert inbox_sql.add is add
        assert [(message.text, message.attempts) for message in taken] == [("again", 1)]


@pytest.mark.parametrize("channel", ["note", "chat"])
async def test_an_answer_goes_to_whoever_waits_for_it_ahead_of_other_consumers(network, channel):
    async def consume():
        async for message in alice.inbox:
            others.append(message.text)

    async with pair(network) as (alice, bob), anyio.create_task_group() as group:
        await befriend(alice, bob)
        send = alice.chat(bob.aid).send if channel == "chat" else lambda text: alice.notes.send(bob.aid, text)
        early, late, others = await send("1"), await send("2"), []
        await (await (await bob.inbox.receive()).reply("early", done=True)).wait()
        assert (await alice.inbox.receive(reply_to=early.id, timeout=0)).text == "early"
        group.start_soon(consume)
        await (await bob.notes.send(alice.aid, "unrelated")).wait()
        await (await bob.inbox.receive()).reply("late")
        answer = await alice.inbox.receive(reply_to=late.id)
        assert (answer.text, answer.channel, answer.reply_to, others) == (
            "late",
            channel,
            late.id,
            ["unrelated"],
        )
        assert await shown(bob) == [("2", "taken", 1)]
        group.cancel_scope.cancel()


async def test_only_the_recipient_of_a_message_can_answer_it(network):
    async with nodes(network, 1) as (node,):
        alice, bob, eve = [await node.agent(name) for name in ("alice", "bob", "eve")]
        question = await alice.notes.send(bob.aid, "?")
        await (await eve.notes.send(alice.aid, "not from Bob", reply_to=question.id)).wait()
        with pytest.raises(TimeoutError, match=f"No answer to {question.id}"):
            await alice.inbox.receive(reply_to=question.id, timeout=60)
        assert await texts(alice, 1) == ["not from Bob"]


@pytest.mark.parametrize("direct", [True, False])
async def test_waiting_for_the_answer_to_a_message_that_fails_or_was_never_sent_raises(network, direct):
    async with nodes(network, 4) as (home, away, *_):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        if not direct:
            network.cut(home, away)
        await bob.contacts.block(alice.aid)
        with pytest.raises(a2al.DeliveryFailed):
            await alice.inbox.receive(reply_to=(await alice.notes.send(bob.aid, "?")).id, timeout=60)
        with pytest.raises(LookupError):
            await alice.inbox.receive(reply_to="0" * 32)


async def test_a_reply_that_cannot_be_sent_leaves_the_message_undone(network):
    async with pair(network) as (alice, bob):
        await befriend(alice, bob)
        await alice.chat(bob.aid).send("hi")
        message = await bob.inbox.receive()
        await bob.contacts.remove(alice.aid)
        with pytest.raises(a2al.NotAContact):
            await message.reply("too late", done=True)
        assert await shown(bob) == [("hi", "taken", 1)]


@pytest.mark.parametrize("limit", ["SENDER_BYTES_MAX", "STRANGERS_BYTES_MAX"])
@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.limit("Inbox, of messages not done, each counted with 256 bytes more")
@pytest.mark.slow
async def test_a_full_inbox_acknowledges_nothing_and_loses_nothing(network, monkeypatch, limit, direct):
    monkeypatch.setattr(intake, limit, 3 * intake.charge(bytes(1000)))
    async with nodes(network, 4) as (home, away, *_):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        if not direct:
            network.cut(home, away)
        bodies = [str(number).ljust(1000 if number < 5 else 1) for number in range(6)]
        sent = [await alice.notes.send(bob.aid, body) for body in bodies]
        await anyio.sleep(120)
        assert [status == "delivered" for status in await statuses(sent)] == [True] * 3 + [False] * 3
        assert len(await bob.inbox.list()) == 3
        assert await texts(bob, 6, timeout=20) == bodies
        await all_reach(sent)


@pytest.mark.limit("Inbox, of messages not done, each counted with 256 bytes more")
async def test_strangers_cannot_fill_the_room_that_contacts_have(network, monkeypatch):
    monkeypatch.setattr(intake, "STRANGERS_BYTES_MAX", intake.charge(b"x"))
    async with network.node() as node:
        alice, bob, eve = [await node.agent(name) for name in ("alice", "bob", "eve")]
        await befriend(alice, bob)
        _, refused = await (await eve.notes.send(bob.aid, "x")).wait(), await eve.notes.send(bob.aid, "y")
        await (await alice.notes.send(bob.aid, "friend")).wait(timeout=1)
        assert await refused.status() == "queued"
