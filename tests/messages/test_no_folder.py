"""An agent whose key outlives a node with no data folder gets its unfinished messages again."""

from contextlib import asynccontextmanager, suppress
from random import Random

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._runtime.messages.copy_client import CopyClient
from a2al.core import node_id
from a2al.core.messages import copying, inbox_copies, mailbox
from a2al.core.messages.copy_holders import DepositCopies
from a2al.core.messages.letters import Letter, LetterKind
from tests.support import limits
from tests.support.agents import elsewhere, local_node, nodes, until
from tests.support.messages import DAY, all_reach, befriend, collect, contact_state, texts
from tests.support.process import Process


@asynccontextmanager
async def run_of(network, identity, *, killed=False, **options):
    """One run of the agent, on a new computer."""
    with anyio.CancelScope() as scope:
        async with network.node(**options) as node:
            yield await node.agent("bob", identity=identity)
            if killed:
                network.kill(node)
                scope.cancel()


async def check_nothing_comes(agent):
    with pytest.raises(TimeoutError):
        await agent.inbox.receive(timeout=30)


def holding(holders, agent):
    key = node_id(agent.aid)
    return [node for node in holders if node._services.dht.machine.responder.has_parcels(key)]


async def parcels_at(node):
    return await node._services.store.run(lambda db: db.execute("SELECT digest FROM parcels").fetchall())


def described(message):
    fields = "id sender channel body type reply_to sentence sent_at file"
    return [getattr(message, name) for name in fields.split()]


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
async def test_what_is_not_done_comes_again_as_it_was_though_its_sender_has_gone(network, killed):
    identity = a2al.Identity.generate()
    async with nodes(network, 2) as holders:
        async with run_of(network, identity, killed=killed) as bob, network.node() as node:
            alice = await node.agent("alice")
            await befriend(alice, bob)
            first = await alice.notes.send(bob.aid, "done")
            sent = [
                await alice.notes.send(bob.aid, "taken", type=200, reply_to=first.id),
                await alice.chat(bob.aid).send("held", reply_to=first.id, sentence=2),
                await alice.notes.send(bob.aid, "deferred", file=b"a file"),
                await alice.notes.send(bob.aid, bytes(65_536), file=b"another"),
            ]
            await all_reach(sent)
            await collect(bob, 1)
            await bob.inbox.receive()
            await bob.inbox.receive(hold=True)
            await (await bob.inbox.receive()).defer(delay=DAY)
            unfinished = await bob.inbox.list()
        async with run_of(network, identity, nat="port-restricted") as bob:
            assert list(map(described, await collect(bob, 4))) == list(map(described, unfinished))
            assert await contact_state(bob, alice.aid) == "mutual"
        assert holding(holders, bob) == []


@pytest.mark.slow
async def test_what_came_from_a_mailbox_comes_again_ahead_of_what_was_sent_since(network):
    identity = a2al.Identity.generate()
    async with nodes(network, 3) as (node, *_):
        alice = await node.agent("alice")
        async with run_of(network, identity):
            pass
        stored = [await alice.notes.send(identity.aid, text) for text in "abc"]
        await all_reach(stored, "stored")
        async with run_of(network, identity, killed=True) as bob:
            await all_reach(stored)
        await all_reach([await alice.notes.send(identity.aid, "d")], "stored")
        async with run_of(network, identity) as bob:
            await alice.notes.send(bob.aid, "e")
            assert await texts(bob, 5) == list("abcde")
        async with run_of(network, identity) as bob:
            await check_nothing_comes(bob)


@pytest.mark.slow
async def test_a_question_stays_with_holders_until_its_answer_has_left(network):
    identity = a2al.Identity.generate()
    async with nodes(network, 2) as holders, network.node(nat="full-cone") as node:
        alice = await node.agent("alice")
        async with run_of(network, identity, killed=True) as bob:
            question = await alice.notes.send(bob.aid, "question")
            await question.wait()
            network.shape(node, down_kbit_s=0.001)
            await (await bob.inbox.receive()).reply("lost", done=True)
            await anyio.sleep(0.3)  # long enough for a release, and too short for the answer to be stored
        network.shape(node)
        async with run_of(network, identity) as bob:
            await (await bob.inbox.receive(timeout=30)).reply("answer", done=True)
        assert "answer" in [message.text for message in await alice.inbox.list()]
        assert holding(holders, bob) == []


@pytest.mark.slow
@pytest.mark.scaled
async def test_kills_at_seeded_moments_lose_no_question_and_keep_the_order(network, scale):
    random = Random(1)
    identity = a2al.Identity.generate()
    network.delay_s, network.jitter_s = 0.01, 0.01
    sent = []

    async def ask():
        while True:
            sent.append((await alice.notes.send(identity.aid, str(len(sent)))).id)
            await anyio.sleep(random.uniform(0, 0.2))

    async def answer(bob):
        seen = []
        async for message in bob.inbox:
            seen.append(int(message.text))
            await anyio.sleep(random.choice([0, 0.02, 0.3]))
            await message.reply(done=True)
            assert seen[-1] == max(seen) or seen[-1] in taken_before
            taken.add(seen[-1])

    async def has_every_answer():
        return {message.reply_to for message in await alice.inbox.list()} >= set(sent)

    taken = set()
    async with nodes(network, 3) as (node, *_):
        alice = await node.agent("alice")
        for _ in range(scale(3, 60)):
            taken_before = set(taken)
            async with run_of(network, identity, killed=True) as bob, anyio.create_task_group() as group:
                group.start_soon(ask)
                group.start_soon(answer, bob)
                await anyio.sleep(random.uniform(0, 3))
                group.cancel_scope.cancel()
        taken_before = set(taken)
        async with run_of(network, identity) as bob, anyio.create_task_group() as group:
            group.start_soon(answer, bob)
            await until(has_every_answer, 300)
            group.cancel_scope.cancel()


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["generated", "with a folder", "quick"])
async def test_no_copy_is_made_where_none_is_needed(network, tmp_path, agent):
    identity = None if agent == "generated" else a2al.Identity.generate()
    async with network.node() as holder, network.node(tmp_path if agent == "with a folder" else None) as node:
        alice, bob = await holder.agent("alice"), await node.agent("bob", identity=identity)
        async with anyio.create_task_group() as group:
            if agent == "quick":
                group.start_soon(collect, bob, 1)
            await all_reach([await alice.notes.send(bob.aid, "hello")])
        assert bob.aid not in holder._services.handover._mailbox.recipients


async def test_a_lone_node_acknowledges_with_a_warning_and_copies_once_it_has_a_holder(network, caplog):
    identity = a2al.Identity.generate()
    async with elsewhere(network) as (node, close):
        alice, bob = await node.agent("alice"), await node.agent("bob", identity=identity)
        await all_reach([await alice.notes.send(bob.aid, text) for text in "ab"], timeout=5)
        assert caplog.text.count("No other node takes copies of the messages for 'bob'") == 1
        async with network.node() as holder:
            await until(lambda: holding([holder], bob))
            await close()
            async with run_of(network, identity) as bob:
                assert await texts(bob, 2) == ["a", "b"]


@pytest.mark.slow
@pytest.mark.limit("Waiting for holders to take an inbox copy")
async def test_a_receipt_waits_for_a_holder_that_is_silent_but_not_for_ever(network, caplog):
    async with network.node() as holder, network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob", identity=a2al.Identity.generate())
        await all_reach([await alice.notes.send(bob.aid, "copied")])
        network.kill(holder)
        delivery = await alice.notes.send(bob.aid, "not copied")
        with pytest.raises(TimeoutError):
            await delivery.wait(timeout=copying.PATIENCE_S)
        assert len(await bob.inbox.list()) == 2
        await delivery.wait(timeout=60)
        assert "No other node takes copies" in caplog.text


@pytest.mark.slow
@pytest.mark.limit("Inbox copies")
@pytest.mark.parametrize("full", ["our share", "the holder"])
async def test_with_no_space_for_copies_messages_are_handed_over_and_not_acknowledged(
    network, monkeypatch, caplog, full
):
    if full == "our share":
        limits.lower(monkeypatch, copying, "COPIES_BYTES_MAX", 7 * 2**20, to=2 * 2048)
    else:
        limits.lower(monkeypatch, mailbox, "PAIR_BYTES_MAX", 8 * 2**20, to=2 * 2048)
    async with network.node() as node, run_of(network, a2al.Identity.generate()) as bob:
        alice = await node.agent("alice")
        caplog.set_level("INFO", "a2al.messages")
        sent = [await alice.notes.send(bob.aid, text) for text in "abc"]
        await all_reach(sent[:2])
        with pytest.raises(TimeoutError):
            await sent[-1].wait(timeout=60)
        assert len(await bob.inbox.list()) == 3
        assert "no space for more copies" in caplog.text
        assert "stay in the outbox" not in caplog.text  # as it would say if a stream had got no answer
        await collect(bob, 1)
        await sent[-1].wait(timeout=60)


@pytest.mark.slow
async def test_a_copy_is_released_at_a_holder_that_others_have_handed_it_on_to(network):
    async with network.node() as first:
        async with elsewhere(network) as (node, close):
            bob = await node.agent("bob", identity=a2al.Identity.generate())
            await all_reach([await (await first.agent("alice")).notes.send(bob.aid, "hello")])
            async with network.node() as second:
                await until(lambda: holding([second], bob), 300)
                await anyio.sleep(30)  # so that the poll which this has caused is over
                await collect(bob, 1)
                await close()
                assert holding([first, second], bob) == []


@pytest.mark.slow
async def test_copies_are_renewed_before_holders_let_them_expire(network, monkeypatch):
    limits.lower(monkeypatch, copying, "RENEWAL_S", DAY, to=50)
    limits.lower(monkeypatch, copying, "SEARCH_INTERVAL_S", 600, to=50)
    identity = a2al.Identity.generate()
    async with network.node() as node:
        async with run_of(network, identity, killed=True) as bob:
            await all_reach([await (await node.agent("alice")).notes.send(bob.aid, "held")])
            [first] = await parcels_at(node)
            await anyio.sleep(120)
            [renewed] = await parcels_at(node)
            assert renewed != first
        async with run_of(network, identity) as bob:
            assert await texts(bob, 1) == ["held"]


@pytest.mark.slow
async def test_copies_follow_a_new_key_that_comes_in_a_run_or_between_two(network, caplog):
    first = a2al.Identity.generate()
    second = first.master_key.delegate(replacing=first)
    async with network.node() as node:
        alice = await node.agent("alice")
        async with run_of(network, first, killed=True) as bob:
            await anyio.sleep(10)  # so the copy is dated after the second key, which is not yet in use
            await all_reach([await alice.notes.send(bob.aid, "hello")])
        async with network.node() as other:
            await other.agent("bob", identity=first)
            await other.agent("bob", identity=second)
            await until((await other.agent("bob")).inbox.list)
        async with run_of(network, second) as bob:
            assert (await bob.inbox.receive(timeout=30)).text == "hello"
        assert "only its key can open" not in caplog.text
        async with run_of(network, first.master_key.delegate(replacing=second)) as bob:
            await check_nothing_comes(bob)
        assert "only its key can open" in caplog.text


@pytest.mark.slow
@pytest.mark.limit("Keys whose inbox copies are believed")
async def test_only_the_agents_own_present_key_can_vouch_for_a_sender(network):
    old = a2al.Identity.generate()
    async with network.node() as holder, network.node() as node:
        alice, bob = await holder.agent("alice"), await node.agent("bob", identity=old)
        await bob.rotate()
        services = node._services
        client = CopyClient(bob._services.agent_context, services.pool)
        [contact] = services.dht.machine.contacts
        dated = old.issued_at
        await anyio.sleep(601)
        stranger = evolve(a2al.Identity.generate().signer, aid=bob.aid)
        signers = {"a stranger": stranger, "the old key": old.signer, "the new key": bob.identity.signer}
        for number, (text, signer) in enumerate(signers.items()):
            letter = Letter(f"{number:032x}", LetterKind.NOTE, 1, 1, text.encode())
            copy = inbox_copies.InboxCopy(letter, alice._services.agent_context.delegation, True, False)
            parcel = inbox_copies.seal(copy, signer, b"secret", dated)
            await client.deposit(DepositCopies(contact, (parcel,)))
        assert await texts(bob, 1, timeout=700) == ["the new key"]
        await check_nothing_comes(bob)


@pytest.mark.slow
async def test_a_run_with_a_folder_takes_the_copies_over_and_a_removed_contact_stays_so(network, tmp_path):
    identity = a2al.Identity.generate()
    async with network.node() as node:
        alice = await node.agent("alice")
        async with run_of(network, identity) as bob:
            await befriend(alice, bob)
            await all_reach([await alice.chat(bob.aid).send("hello")])
            await bob.contacts.block(alice.aid)
        async with run_of(network, identity, data_dir=tmp_path) as bob:
            assert (await bob.inbox.receive(timeout=30)).text == "hello"
            assert await contact_state(bob, alice.aid) == "none"
            await until(lambda: not holding([node], bob))


@pytest.mark.slow
@pytest.mark.limit("Done notes that the DHT still has")
async def test_a_note_from_the_dht_comes_again_until_it_is_done(network, monkeypatch):
    limits.lower(monkeypatch, copying, "DONE_COPIES_MAX", 256, to=1)
    identity = a2al.Identity.generate()
    async with network.node():
        async with run_of(network, identity):
            pass
        with monkeypatch.context() as patch:
            limits.lower(patch, mailbox, "PAIR_BYTES_MAX", 8 * 2**20, to=0)  # which leaves only the DHT
            async with network.node() as node:
                for name in ("alice", "carol"):
                    await all_reach([await (await node.agent(name)).notes.send(identity.aid, name)], "stored")
        async with run_of(network, identity) as bob:
            await until(lambda: count_in(bob, 2))
        async with run_of(network, identity) as bob:
            assert await texts(bob, 2) == ["alice", "carol"]
        async with run_of(network, identity) as bob:
            assert await texts(bob, 1) == ["alice"]  # which is beyond the limit
            await check_nothing_comes(bob)


async def count_in(agent, count):
    return len(await agent.inbox.list()) == count


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_process_that_is_killed_gets_what_it_had_acknowledged(tmp_path, anyio_backend):
    identity = a2al.Identity.generate()
    identity.save(tmp_path / "identity")
    async with local_node() as holder, anyio.create_task_group() as group:
        process = Process(group, "no_folder", anyio_backend, tmp_path / "identity", holder.address)
        await process.start()
        try:
            async with local_node(bootstrap=holder.address) as node:
                alice = await node.agent("alice")
                await all_reach([await alice.notes.send(identity.aid, str(number)) for number in range(5)])
                await process.kill()
            await process.start()
            await until(lambda: process.numbers("took")[-10:] == [*range(5), *range(5)])
        finally:
            with suppress(ProcessLookupError):
                await process.kill()


@pytest.mark.slow
async def test_a_message_with_no_space_for_its_copy_holds_up_no_other_senders_mail(network, monkeypatch):
    limits.lower(monkeypatch, copying, "COPIES_BYTES_MAX", 7 * 2**20, to=0)
    identity = a2al.Identity.generate()
    async with network.node() as holder:
        async with run_of(network, identity):
            pass
        async with network.node() as node:
            for name in ("alice", "carol"):  # each fills a page
                sender = await node.agent(name)
                await all_reach([await sender.notes.send(identity.aid, bytes(65_536))], "stored")
        async with run_of(network, identity) as bob:
            messages = [await bob.inbox.receive(timeout=60) for _ in range(2)]
            await anyio.sleep(60)
            assert len(await parcels_at(holder)) == 2
            for message in messages:
                await message.done()
            await anyio.sleep(15)
            assert holding([holder], bob) == []
