"""A note is reported `cancelled` only when no consumer has had it, or will."""

import anyio
import pytest

import a2al
import a2al.blocking
from a2al._runtime.messages import cancelling, transactions
from a2al._runtime.messages.transactions import LetterDraft
from a2al.core.messages import collection_log, intake
from a2al.core.messages.cancelling import CancelRequest
from a2al.core.messages.letters import LetterKind
from a2al.core.messages.mailbox import CollectRequest
from tests.messages.test_handover import holders_of
from tests.messages.test_named_mailboxes import send, team_of
from tests.support.agents import nodes, pair
from tests.support.crowd import crowd_of
from tests.support.limits import lower
from tests.support.messages import all_reach, befriend, past_events, sleeper, statuses, texts
from tests.support.sharing import shared_stage

slow = pytest.mark.slow


async def is_empty(agent, after_s=30):
    """Whether no consumer gets a message in that time, and the inbox has none."""
    with anyio.move_on_after(after_s):
        await agent.inbox.receive()
        return False
    return not await agent.inbox.list()


@slow
async def test_66_stored_jobs_are_cancelled_by_a_planner_that_exits_and_none_runs(network, tmp_path):
    async with crowd_of(network, 3) as crowd:
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            jobs = [await alice.notes.send(bob, f"job {number}".ljust(1000)) for number in range(66)]
            await all_reach([*jobs, await alice.notes.send(bob, "kept")], "stored")
            assert {await job.cancel() for job in jobs} == {"stored"}
        async with network.node(tmp_path / "bob") as node:
            worker = await node.agent("bob")
            assert await texts(worker, 1) == ["kept"]
            assert await is_empty(worker)
            assert len(await past_events(worker)) == 1  # no job was ever in the inbox
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            await all_reach([await alice.delivery(job.id) for job in jobs], "cancelled")
            await anyio.sleep(10)
            assert not await alice.outbox()
        assert not await holders_of(crowd, bob)


@slow
@pytest.mark.parametrize("whose", ["alice", "bob"])
async def test_a_named_mailboxs_word_cancels_with_the_recipient_away(network, tmp_path, whose):
    async with team_of(network, tmp_path) as team, team.mailbox():
        options = {"alice": {}, "bob": {}, whose: {"mailboxes": [team.address]}}
        bob = await team.publish("bob", **options["bob"])
        async with team.run("alice", **options["alice"]) as alice:
            await all_reach(jobs := await send(alice, bob, 4), "stored")
            for job in jobs[:3]:
                await job.cancel()
                await job.wait(until="cancelled", timeout=10)
                await anyio.sleep(5)
        async with team.run("bob", **options["bob"]) as worker:
            assert int((await texts(worker, 1))[0]) == 3
            assert await is_empty(worker)


@slow
@pytest.mark.parametrize("doubt", ["read", "restarted", "not named"])
async def test_a_mailbox_that_may_have_handed_a_note_out_confirms_nothing(network, tmp_path, doubt):
    identity = a2al.Identity.generate()
    async with crowd_of(network, 1) as crowd:
        mailbox = await crowd.add(tmp_path, mailbox_for=a2al.ANYONE)
        async with network.node(mailboxes=[] if doubt == "not named" else [mailbox.address]) as node:
            await node.agent("bob", identity=identity)
        async with network.node() as node:
            job = await (await node.agent("alice")).notes.send(identity.aid, "job")
            await job.wait(until="stored")
            if doubt == "read":  # by a recipient that dies before it releases anything
                await mailbox._services.handover._mailbox._collect(CollectRequest(), identity.aid, "")
            elif doubt == "restarted":
                await crowd.close(mailbox)
                await crowd.add(tmp_path, mailbox_for=a2al.ANYONE)
            await job.cancel()
            with pytest.raises(TimeoutError):
                await job.wait(until="cancelled", timeout=120)


@pytest.mark.limit("Parcels known to be unread")
def test_a_mailbox_that_loses_count_of_its_readers_vouches_for_no_earlier_parcel(monkeypatch):
    lower(monkeypatch, collection_log, "RECIPIENTS_MAX", 4096, 1)
    log, aids = collection_log.CollectionLog(0), [a2al.Identity.generate().aid for _ in range(3)]
    for number, aid in enumerate(aids[:2], start=5):
        assert not log.may_have_given(aids[2], 1)
        log.handle_begun(aid)
        assert log.may_have_given(aid, 99)
        log.handle_ended(aid, [number])
    assert [log.may_have_given(aids[2], number) for number in (6, 7)] == [True, False]


async def test_a_note_that_never_left_is_cancelled_at_once(network):
    async with network.node() as node:
        alice, absent = await node.agent("alice"), a2al.Identity.generate()
        job = await alice.notes.send(absent.aid, "job")
        await anyio.sleep(5)
        assert [await job.cancel(), await job.cancel(), await job.wait(until="cancelled")] == [
            "cancelled"
        ] * 3
        with pytest.raises(a2al.DeliveryFailed, match="is cancelled"):
            await alice.inbox.receive(reply_to=job.id)
        assert await is_empty(await node.agent("absent", identity=absent))


@slow
async def test_at_any_moment_after_the_send_a_note_is_cancelled_or_has_run_and_never_both(network):
    async def work(message):
        ran.add(message.id)

    ran, jobs = set(), []
    async with (
        network.node(),
        network.node() as near,
        network.node() as far,
        anyio.create_task_group() as group,
    ):
        alice, bob = await near.agent("alice"), await far.agent("bob")
        group.start_soon(bob.inbox.consume, work)
        for turns in range(16):
            jobs.append(await alice.notes.send(bob.aid, "job"))
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            await jobs[-1].cancel()
            await anyio.sleep(0.004)
        await anyio.sleep(30)
        assert await statuses(jobs) == ["delivered" if job.id in ran else "cancelled" for job in jobs]
        assert 0 < len(ran) < len(jobs)
        group.cancel_scope.cancel()


async def test_an_unread_note_is_cancelled_and_one_that_was_ever_taken_is_not(network):
    async with pair(network) as (alice, bob):
        done, deferred, taken, unread = jobs = [await alice.notes.send(bob.aid, str(n)) for n in range(4)]
        await all_reach(jobs)
        await (await bob.inbox.receive()).done()
        await (await bob.inbox.receive()).defer(delay=3600)
        await bob.inbox.receive()
        with pytest.raises(ValueError, match="Call `cancel` first"):
            await unread.wait(until="cancelled")
        assert [await job.cancel() for job in jobs] == ["delivered"] * 4
        await unread.wait(until="cancelled", timeout=30)
        for job in (done, deferred, taken):
            with pytest.raises(a2al.NotCancelled, match="too late"):
                await job.wait(until="cancelled", timeout=30)
        assert [message.id for message in await bob.inbox.list()] == [deferred.id, taken.id]
        changes = [event for event in await past_events(alice) if isinstance(event, a2al.DeliveryChanged)]
        assert [event.status for event in changes] == ["delivered"] * 4 + ["cancelled"]


@slow
async def test_a_note_that_was_taken_while_its_sender_was_away_is_delivered(network, tmp_path):
    async with nodes(network, 2):
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice") as node:
            job = await (await node.agent("alice")).notes.send(bob, "job")
        async with network.node(tmp_path / "bob") as node:
            await texts(await node.agent("bob"), 1)
            network.kill(node)
        async with network.node(tmp_path / "alice") as node:
            job = await (await node.agent("alice")).delivery(job.id)
            assert await job.cancel() == "stored"
            with pytest.raises(TimeoutError, match="has not said"):
                await job.wait(until="cancelled", timeout=10)
            async with network.node(tmp_path / "bob"):
                with pytest.raises(a2al.NotCancelled, match="too late"):
                    await job.wait(until="cancelled", timeout=60)
            assert await job.status() == "delivered"


@slow
async def test_a_copy_that_comes_after_the_cancel_is_refused(network, tmp_path):
    async with crowd_of(network, 1, tmp_path) as crowd:
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node() as near:
            job = await (await near.agent("alice")).notes.send(bob, "job")
            await job.wait(until="stored")
            await crowd.kill(crowd.nodes[0])
            await job.cancel()
            async with network.node(tmp_path / "bob") as far:
                await job.wait(until="cancelled", timeout=600)
                network.kill(near)
                await crowd.add(tmp_path / "0")
                assert await holders_of(crowd, bob)
                assert await is_empty(await far.agent("bob"), after_s=700)
                assert not await holders_of(crowd, bob)


@slow
async def test_a_recipient_with_no_folder_drops_the_note_and_promises_nothing(network):
    identity = a2al.Identity.generate()
    async with nodes(network, 2) as (near, _):
        async with network.node() as far:
            bob = await far.agent("bob", identity=identity)
            job = await (await near.agent("alice")).notes.send(bob.aid, "job")
            await job.wait()
            await bob.inbox.receive()
            network.kill(far)
        async with network.node() as far:
            bob = await far.agent("bob", identity=identity)
            await job.cancel()
            with pytest.raises(a2al.NotCancelled, match="no data folder"):
                await job.wait(until="cancelled", timeout=120)
            assert (await job.status(), await bob.inbox.list()) == ("failed", [])
        async with network.node() as far:
            assert await is_empty(await far.agent("bob", identity=identity))


async def test_chat_is_refused_and_nobody_cancels_anothers_note(network):
    async with pair(network) as (alice, bob), network.node() as node:
        await befriend(alice, bob)
        said = await alice.chat(bob.aid).send("said")
        with pytest.raises(ValueError, match="Only a note"):
            await said.cancel()
        await (job := await alice.notes.send(bob.aid, "job")).wait()
        eve, store = await node.agent("eve"), alice._services.messaging.store
        position = (await alice._services.messaging.outbox.find(job.id)).position
        seq, salt = await store.run(lambda tx: cancelling.cancelling_sql.seq_and_salt(tx.db, position))
        forged = LetterDraft(LetterKind.CANCEL, CancelRequest(seq, salt, False).encode(), reply_to=job.id)
        await eve._services.messaging.store.run(lambda tx: transactions.queue(tx, bob.aid, forged))
        await (await eve.notes.send(bob.aid, "behind it")).wait()
        assert await texts(bob, 3) == ["said", "job", "behind it"]


@slow
@pytest.mark.limit("Marks of cancelled and expired notes")
@pytest.mark.parametrize(
    ("name", "shipped"), [("MARKS_PER_SENDER_MAX", 50_000), ("STRANGERS_MARKS_MAX", 200_000)]
)
async def test_a_cancel_beyond_the_marks_is_not_confirmed(network, tmp_path, monkeypatch, name, shipped):
    lower(monkeypatch, cancelling, name, shipped, 2)
    async with nodes(network, 2) as (near, _):
        alice, bob = await near.agent("alice"), await sleeper(network, tmp_path)
        jobs = [await alice.notes.send(bob, "job") for _ in range(3)]
        await all_reach(jobs, "stored")
        for job in jobs:
            await job.cancel()
        await anyio.sleep(5)
        async with network.node(tmp_path):
            with pytest.raises(a2al.NotCancelled, match="no more cancellations"):
                await jobs[2].wait(until="cancelled", timeout=60)
        assert await statuses(jobs) == ["cancelled", "cancelled", "failed"]


@slow
async def test_any_process_of_a_shared_node_cancels(network, tmp_path):
    async with shared_stage(tmp_path, network=network) as stage:
        taken, unread = jobs = [
            await stage.mes[1].notes.send(stage.bob.aid, "job", ttl=600) for _ in range(2)
        ]
        await all_reach(jobs)
        await stage.bob.inbox.receive()
        assert [await job.cancel() for job in jobs] == ["delivered"] * 2
        assert await unread.wait(until="cancelled", timeout=30) == "cancelled"
        with pytest.raises(a2al.NotCancelled) as raised:
            await taken.wait(until="cancelled", timeout=30)
        assert "too late" in raised.value.reason


@slow
def test_the_blocking_api_cancels():
    with a2al.blocking.Node(listen="127.0.0.1:0") as node:
        alice, bob = node.agent("alice"), node.agent("bob")
        job = alice.notes.send(bob.aid, "job", ttl=60)
        job.wait(timeout=30)
        job.cancel()
        assert (job.wait(until="cancelled", timeout=30), bob.inbox.list()) == ("cancelled", [])


@slow
@pytest.mark.parametrize("path", ["direct", "holders"])
async def test_a_cancel_passes_the_notes_that_wait_for_space(network, tmp_path, monkeypatch, path):
    lower(monkeypatch, intake, "SENDER_BYTES_MAX", 64 * 2**20, to=130_000)
    async with nodes(network, 1), network.node(nat="symmetric") as near:
        alice = await near.agent("alice")
        async with network.node(tmp_path, nat="symmetric" if path == "holders" else "none") as far:
            bob = await far.agent("bob")
            jobs = await send(alice, bob.aid, 8, size=60_000)
            await all_reach(jobs[:2], timeout=120)
            await jobs[0].cancel()
            await jobs[0].wait(until="cancelled", timeout=120)
            assert [int(text) for text in await texts(bob, 7, timeout=120)] == list(range(1, 8))
