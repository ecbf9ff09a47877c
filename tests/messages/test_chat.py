"""Contacts and chat between our nodes."""

import anyio
import pytest

import a2al
from a2al.core.messages import contacts
from tests.support.agents import nodes, pair
from tests.support.messages import (
    DAY,
    all_reach,
    befriend,
    collect,
    contact_state,
    past_events,
    reaches,
    sleeper,
    texts,
)

pytestmark = pytest.mark.slow


async def test_request_accept_and_chat_both_ways(network):
    async with pair(network) as (alice, bob):
        asked = await alice.contacts.request(bob.aid, note="it's Alice")
        assert (asked.aid, asked.state) == (bob.aid, a2al.ContactState.OUT_PENDING)
        await reaches(bob, alice.aid, "in_pending")
        assert await bob.contacts.list() == [a2al.Contact(alice.aid, "", "in_pending", "it's Alice", 0)]
        assert (await bob.contacts.accept(alice.aid)).state == "mutual"
        first = await bob.chat(alice.aid).send("Hello. Who is this?")
        [message] = await collect(alice, 1)
        assert (message.id, message.channel, message.sender) == (first.id, "chat", bob.aid)
        await (await alice.chat(bob.aid).send("Alice", reply_to=message.id, sentence=2)).wait()
        answer = await bob.inbox.receive(reply_to=first.id)
        assert (answer.text, answer.reply_to, answer.sentence) == ("Alice", first.id, 2)
        assert [
            (line.sender, line.text, line.status, line.sentence) for line in await alice.chat(bob.aid).read()
        ] == [
            (bob.aid, "Hello. Who is this?", None, None),
            (alice.aid, "Alice", "delivered", 2),
        ]


async def test_history_cursors_and_unread_counts_survive_a_restart(network, tmp_path):
    async with network.node() as far:
        alice = await far.agent("alice")
        async with network.node(tmp_path) as node:
            await befriend(alice, bob := await node.agent("bob"))
            await all_reach([await alice.chat(bob.aid).send(str(number)) for number in range(5)])
            await bob.chat(alice.aid).send("mine")
            await collect(bob, 5)  # which marks nothing read
            lines = await bob.chat(alice.aid).read()
            await bob.chat(alice.aid).mark_read(lines[1].position)
            await bob.chat(alice.aid).mark_read(lines[0].position)  # it never moves back
        async with network.node(tmp_path) as node:
            chat = (bob := await node.agent("bob")).chat(alice.aid)
            assert (await chat.unread(), (await bob.contacts.list())[0].unread) == (3, 3)
            assert [line.text for line in await chat.read(after=await chat.cursor(), limit=2)] == ["2", "3"]
            await chat.mark_read()
            assert (await chat.unread(), await chat.read(after=await chat.cursor())) == (0, [])
            assert [line.text for line in await chat.read()] == [*"01234", "mine"]


@pytest.mark.parametrize("crossing", [False, True])
async def test_chat_written_before_acceptance_waits_for_it_and_holds_up_no_note(network, crossing):
    async with pair(network) as (alice, bob):
        await alice.contacts.request(bob.aid)
        early = [await alice.chat(bob.aid).send(text) for text in ("one", "two")]
        if not crossing:
            await (await alice.notes.send(bob.aid, "note")).wait()
            assert (await texts(bob, 1), await early[0].status()) == (["note"], "queued")
        await bob.contacts.request(alice.aid)
        await bob.chat(alice.aid).send("back")
        assert (await texts(bob, 2), await texts(alice, 1)) == (["one", "two"], ["back"])


async def test_a_refusal_ends_the_request_and_fails_what_waited_on_it(network):
    async with pair(network) as (alice, bob):
        await alice.contacts.request(bob.aid)
        waiting = await alice.chat(bob.aid).send("please")
        await reaches(bob, alice.aid, "in_pending")
        await bob.contacts.refuse(alice.aid)
        with pytest.raises(a2al.DeliveryFailed, match="did not become a contact"):
            await waiting.wait()
        assert await alice.contacts.list() == await bob.contacts.list() == []
        await befriend(alice, bob)


async def test_removing_a_contact_tells_it_and_both_keep_the_history(network):
    async with pair(network) as (alice, bob):
        await befriend(alice, bob)
        await (await alice.chat(bob.aid).send("kept")).wait()
        await alice.contacts.remove(bob.aid)
        await reaches(bob, alice.aid, "none")
        for agent, peer in ((alice, bob), (bob, alice)):
            assert [line.text for line in await agent.chat(peer.aid).read()] == ["kept"]
            with pytest.raises(a2al.NotAContact, match="chat is for contacts"):
                await agent.chat(peer.aid).send("x")


async def test_blocking_is_silent_refuses_everything_and_can_be_undone(network):
    async with pair(network) as (alice, bob):
        await befriend(alice, bob)
        await bob.contacts.block(alice.aid)
        with pytest.raises(a2al.DeliveryFailed, match="does not have this agent as a contact"):
            await (await alice.chat(bob.aid).send("hello?")).wait()
        await alice.contacts.remove(bob.aid)
        await alice.contacts.request(bob.aid)
        await anyio.sleep(60)
        assert (await contact_state(alice, bob.aid), await contact_state(bob, alice.aid)) == (
            "out_pending",
            "blocked",
        )
        with pytest.raises(a2al.NotAContact, match="unblock"):
            await bob.contacts.request(alice.aid)
        await bob.contacts.unblock(alice.aid)
        assert (await bob.contacts.list(), await bob.inbox.list()) == ([], [])
        await befriend(alice, bob)


async def test_blocking_gives_up_on_what_waits_for_the_peer(network):
    async with network.node() as node:
        alice, nobody = await node.agent("alice"), a2al.Identity.generate().aid
        delivery = await alice.notes.send(nobody, "x")
        await alice.contacts.block(nobody)
        with pytest.raises(a2al.DeliveryFailed, match="was blocked"):
            await delivery.wait()


async def test_a_contact_that_has_lost_its_folder_is_mended_by_asking_again(network):
    async with network.node() as home:
        alice = await home.agent("alice")
        async with network.node() as node:
            await befriend(alice, bob := await node.agent("bob"))
            await (await bob.chat(alice.aid).send("first life")).wait()
            identity = bob.identity
        async with network.node() as node:
            bob = await node.agent("bob", identity=identity)
            await bob.contacts.request(alice.aid)
            await bob.chat(alice.aid).send("second life")
            assert await texts(alice, 2) == ["first life", "second life"]


async def test_an_answer_counts_after_its_request_has_expired_and_silence_lapses(network, tmp_path):
    nobody = a2al.Identity.generate().aid
    async with network.node(tmp_path / "holder"):
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice") as node:
            for peer in (bob, nobody):
                await (alice := await node.agent("alice")).contacts.request(peer)
    await anyio.sleep(3 * DAY)
    async with network.node(tmp_path / "holder"), network.node(tmp_path / "bob") as node:
        await reaches(agent := await node.agent("bob"), alice.aid, "in_pending")
        await agent.contacts.accept(alice.aid)
        await anyio.sleep(10)
    await anyio.sleep(5 * DAY)
    async with network.node(tmp_path / "holder"), network.node(tmp_path / "alice") as node:
        await reaches(await node.agent("alice"), bob, "mutual")
    await anyio.sleep(23 * DAY)
    async with network.node(), network.node(tmp_path / "alice") as node:
        await reaches(await node.agent("alice"), nobody, "none", timeout=61)


@pytest.mark.limit("Requests waiting")
async def test_one_source_cannot_crowd_out_the_requests_of_others(network, monkeypatch):
    monkeypatch.setattr(contacts, "WAITING_PER_ORIGIN_MAX", 2)
    monkeypatch.setattr(contacts, "WAITING_MAX", 4)
    async with nodes(network, 5) as (home, crowd, *others):
        bob, askers = await home.agent("bob"), []
        for number, node in enumerate([others[0], crowd, crowd, crowd, crowd, *others[1:]]):
            askers.append(asker := await node.agent(str(number)))
            await asker.contacts.request(bob.aid)
            await reaches(bob, asker.aid, "in_pending")
            await anyio.sleep(1)
            if number == 4:
                assert [one.aid for one in await bob.contacts.list()] == [askers[n].aid for n in (0, 3, 4)]
        assert [one.aid for one in await bob.contacts.list()] == [askers[n].aid for n in (0, 4, 5, 6)]
        requests = [event for event in await past_events(bob) if isinstance(event, a2al.ContactRequested)]
        assert [event.waiting for event in requests] == [1, 2, 3, 3, 3, 4, 4]


async def test_no_two_contacts_have_one_name(network):
    async with network.node() as node:
        alice, bob, carol = [await node.agent(name) for name in ("alice", "bob", "carol")]
        for peer in (bob, carol):
            await befriend(alice, peer)
        assert (await alice.contacts.rename(bob.aid, "Boss")).name == "Boss"
        assert (await alice.contacts.rename(carol.aid, "boss")).name == "boss (2)"


@pytest.mark.limit("Request's note; contact's name")
async def test_moves_that_make_no_sense_say_why(network):
    async with pair(network) as (alice, bob):
        for call, error, words in [
            (lambda: alice.contacts.accept(bob.aid), a2al.NotAContact, "nothing to accept"),
            (lambda: alice.contacts.rename(bob.aid, "Bob"), a2al.NotAContact, "cannot be named"),
            (lambda: alice.contacts.request(alice.aid), ValueError, "its own contact"),
            (lambda: alice.contacts.request(bob.aid, note="x" * 81), a2al.TooLarge, "limit is 80"),
            (lambda: alice.contacts.invite(name="two\nlines"), ValueError, "printable"),
            (lambda: alice.chat(bob.aid).send(b"bytes"), TypeError, "text"),
            (lambda: alice.chat(bob.aid).send("x", sentence=1), ValueError, "reply_to"),
            (lambda: alice.chat(bob.aid).read(limit=-1), ValueError, "limit"),
        ]:
            with pytest.raises(error, match=words):
                await call()
        assert await alice.contacts.list() == await alice.outbox() == []
