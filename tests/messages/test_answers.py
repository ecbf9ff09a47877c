"""Answers reach whoever asked."""

import threading
from contextlib import asynccontextmanager, suppress

import anyio
import anyio.lowlevel
import pytest

import a2al
from a2al import blocking
from a2al._base.concurrency import open_tasks
from a2al._runtime.messages.messages_admin import unread_notes
from tests.support.agents import local_node, nodes, pair
from tests.support.blocked_loop import block_the_loop
from tests.support.messages import DAY, texts


@asynccontextmanager
async def consuming(agent, handle):
    """Run a loop over the whole inbox for the length of the block."""

    async def consume():
        async for message in agent.inbox:
            await handle(message)

    async with open_tasks() as tasks:
        tasks.start(consume)
        yield


async def shout_back(message):
    await message.reply(message.text.upper(), done=True)


async def answered(alice, bob):
    """The id of a question whose answer is in Alice's inbox."""
    question = await alice.notes.send(bob.aid, "well?")
    await (await (await bob.inbox.receive()).reply("yes", done=True)).wait()
    return question.id


async def ask_200_beside_a_loop(alice, bob):
    async def ask(number):
        answers[number] = (await alice.notes.ask(bob.aid, f"q{number}", timeout=60)).text

    async def answer(message):
        await bob.notes.send(alice.aid, "news")
        await shout_back(message)

    async def keep(message):
        others.append(message.text)
        if len(others) == 200:
            heard_all.set()

    answers, others, heard_all = {}, [], anyio.Event()
    async with consuming(bob, answer), consuming(alice, keep):
        async with anyio.create_task_group() as group:
            for number in range(200):
                group.start_soon(ask, number)
        await heard_all.wait()
    assert answers == {number: f"Q{number}" for number in range(200)}
    assert others == ["news"] * 200


@pytest.mark.slow
async def test_200_questions_beside_a_loop_over_the_inbox_each_get_their_answer(network):
    async with pair(network) as (alice, bob):
        await ask_200_beside_a_loop(alice, bob)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("on_disk", [True, False])
async def test_so_do_200_questions_within_one_node(on_disk, tmp_path):
    async with local_node(tmp_path if on_disk else None) as node:
        await ask_200_beside_a_loop(await node.agent("alice"), await node.agent("bob"))


@pytest.mark.anyio
async def test_the_hosts_poll_takes_no_answer_that_is_waited_for():
    """A second consumer keeps a round under way, so that an answer lies unread until the next one."""

    async def poll():
        polled.extend(await unread_notes(alice.inbox, finish=True))

    async def look():
        with suppress(TimeoutError):
            await alice.inbox.receive(timeout=0)

    async def crowd():
        while True:
            tasks.start(look)
            tasks.start(poll)
            await anyio.lowlevel.checkpoint()

    async with local_node() as node:
        alice, bob, polled = await node.agent("alice"), await node.agent("bob"), []
        async with consuming(bob, shout_back):
            await alice.notes.ask(bob.aid, "to connect")
            async with open_tasks() as tasks:
                tasks.start(crowd)
                for number in range(10):
                    assert (await alice.notes.ask(bob.aid, f"q{number}", timeout=10)).text == f"Q{number}"
    assert polled == []


async def test_a_question_has_the_options_of_a_note(network, tmp_path):
    async def describe(message):
        file = await bob.objects.get(message.file)
        await message.reply(f"{message.type} {message.reply_to} {file.read_text()}")

    async with network.node() as home, network.node(tmp_path) as away:
        alice, bob = await home.agent("alice"), await away.agent("bob")
        async with consuming(bob, describe):
            answer = await alice.notes.ask(bob.aid, type=9, reply_to="a" * 32, file=b"data")
        assert (answer.text, answer.sender) == (f"9 {'a' * 32} data", bob.aid)


async def test_an_answer_that_comes_after_a_timeout_or_a_cancellation_enters_the_inbox(network):
    async with pair(network) as (alice, bob):
        with pytest.raises(a2al.NoAnswer) as late:
            await alice.notes.ask(bob.aid, "first", timeout=5)
        assert isinstance(late.value, TimeoutError)
        with anyio.move_on_after(5):
            await alice.notes.ask(bob.aid, "second")
        async with consuming(bob, shout_back):
            assert (await alice.inbox.receive(reply_to=late.value.id)).text == "FIRST"
            assert await texts(alice, 1) == ["SECOND"]


async def test_only_the_peer_that_was_asked_can_answer(network):
    async def answer_second(question):
        await (await eve.notes.send(alice.aid, "from Eve", reply_to=question.id)).wait()
        await question.reply("from Bob")

    async with nodes(network, 1) as (node,):
        alice, bob, eve = [await node.agent(name) for name in ("alice", "bob", "eve")]
        async with consuming(bob, answer_second):
            assert (await alice.notes.ask(bob.aid, "?")).text == "from Bob"
        assert await texts(alice, 1) == ["from Eve"]


async def test_a_question_that_is_refused_raises(network):
    async with pair(network) as (alice, bob):
        await bob.contacts.block(alice.aid)
        with pytest.raises(a2al.DeliveryFailed, match="takes nothing from this agent"):
            await alice.notes.ask(bob.aid, "?")


async def test_a_question_that_expires_raises(network):
    async def skip_most_of_the_week():
        await anyio.sleep(60)
        block_the_loop(7 * DAY - 600)

    async with network.node() as node, anyio.create_task_group() as group:
        alice = await node.agent("alice")
        group.start_soon(skip_most_of_the_week)
        with pytest.raises(a2al.DeliveryFailed, match="expired"):
            await alice.notes.ask(a2al.Identity.generate().aid, "?", timeout=9 * DAY)


async def test_a_bad_timeout_sends_nothing(network):
    async with network.node() as node:
        alice = await node.agent("alice")
        with pytest.raises(TypeError, match="`timeout`"):
            await alice.notes.ask(a2al.Identity.generate().aid, "?", timeout="30")
        assert await alice.outbox() == []


@pytest.mark.parametrize("fate", ["taken", "held", "done", "listed and done", "polled"])
async def test_a_wait_says_at_once_that_another_consumer_has_the_answer(network, fate, tmp_path):
    async def check(agent):
        with pytest.raises(a2al.AnswerTaken, match=id) as taken, anyio.fail_after(0.1):
            await agent.inbox.receive(reply_to=id)
        assert taken.value.id == id

    async with network.node(tmp_path) as node:
        id = await answered(alice := await node.agent("alice"), await node.agent("bob"))
        if fate == "polled":
            await unread_notes(alice.inbox, finish=True)
        elif fate == "listed and done":
            await (await alice.inbox.list())[0].done()
        else:
            message = await alice.inbox.receive(hold=fate == "held")
            if fate == "done":
                await message.done()
        await check(alice)
    async with network.node(tmp_path) as node:
        alice = await node.agent("alice")
        if fate == "taken":  # and so unread again
            assert (await alice.inbox.receive(reply_to=id)).text == "yes"
        else:
            await check(alice)


async def test_an_answer_that_another_consumer_has_deferred_is_waited_for(network):
    async with pair(network) as (alice, bob):
        id = await answered(alice, bob)
        await (await alice.inbox.receive()).defer(delay=10)
        async with consuming(alice, a2al.Message.done):
            assert (await alice.inbox.receive(reply_to=id)).text == "yes"


async def test_whoever_took_one_answer_may_wait_for_the_next(network):
    async def answer_twice(question):
        await question.reply("begun")
        await anyio.sleep(10)
        await question.reply("finished")

    async with pair(network) as (alice, bob), consuming(bob, answer_twice):
        await (first := await alice.notes.ask(bob.aid, "work")).done()
        assert (await alice.inbox.receive(reply_to=first.reply_to)).text == "finished"


def test_a_thread_may_ask():
    def answer():
        for message in bob.inbox:
            message.reply(message.text.upper(), done=True)

    with blocking.Node(listen="127.0.0.1:0") as node:
        alice, bob = node.agent("alice"), node.agent("bob")
        with pytest.raises(blocking.NoAnswer):
            alice.notes.ask(bob.aid, "early", timeout=0)
        (thread := threading.Thread(target=answer)).start()
        (message := alice.notes.ask(bob.aid, "well?", timeout=30)).done()
        assert (type(message), message.text) == (blocking.Message, "WELL?")
    thread.join()
