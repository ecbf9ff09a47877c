"""A file of up to 1 MiB goes with its message, and a sender can tell when a file no longer needs it."""

import logging
import tracemalloc
from random import Random

import anyio
import pytest

import a2al
from a2al._runtime.messages import received_files
from a2al._runtime.objects.shared_reading import SharedReader
from a2al.core import cbor
from a2al.core.errors import Malformed
from a2al.core.messages import carrying, intake, mailbox, pieces
from a2al.core.messages.letters import Letter
from tests.support import limits
from tests.support.agents import elsewhere, nodes, until
from tests.support.messages import DAY, all_reach, befriend, collect, sleeper

pytestmark = pytest.mark.slow

MIB = 2**20
THREE_PIECES = 2 * pieces.PIECE_BYTES + 7


def content(size, seed=0):
    return Random(seed).randbytes(size)


async def rows(node, query):
    return await node._services.store.run(lambda db: db.execute(query).fetchall())


async def count(node, table):
    return (await rows(node, f"SELECT count(*) FROM {table}"))[0][0]


async def is_empty(node, table):
    return not await count(node, table)


async def charged(node):
    return (await rows(node, "SELECT total(abs(bytes)) FROM inbox_usage"))[0][0]


async def fetched(agent, message, dest=None):
    return (await agent.objects.get(message.file, dest)).read_bytes()


async def still_needs_sender(delivery):
    try:
        await delivery.wait_file(timeout=20)
    except TimeoutError:
        return True
    return False


@pytest.mark.limit("Small file")
async def test_a_file_of_up_to_a_mebibyte_outlasts_its_sender_a_done_and_a_restart(network, tmp_path, caplog):
    files = [content(size) for size in (0, 1, pieces.PIECE_BYTES, MIB, MIB + 1)]
    async with network.node(tmp_path) as home:
        bob = await home.agent("bob")
        async with network.node() as node:
            alice = await node.agent("alice")
            await befriend(alice, bob)
            events = alice.events()
            sent = [await alice.chat(bob.aid).send(file=files[0])]
            sent += [await alice.notes.send(bob.aid, file=data) for data in files[1:]]
            assert {one.id for one in await alice.outbox()} <= {one.id for one in sent}
            await all_reach(sent)
            assert [await still_needs_sender(one) for one in sent] == [False] * 4 + [True]
            assert [(await anext(events)).id for _ in sent] == [one.id for one in sent]
        assert "closed with 1 sent file that only it has" in caplog.text
        messages = await collect(bob, 5)
        assert await bob.inbox.list() == [] == await bob.objects.list()
        assert not await charged(home)
    async with network.node(tmp_path) as home:
        bob = await home.agent("bob")
        assert [await fetched(bob, message) for message in messages[:4]] == files[:4]
        assert await is_empty(home, "pieces")
        with pytest.raises(a2al.ObjectUnavailable):
            await bob.objects.get(messages[4].file)


async def test_a_file_waits_with_holders_though_the_two_are_never_on_together(network, tmp_path, caplog):
    data = content(THREE_PIECES)
    async with nodes(network, 2) as holders:
        bob_aid = await sleeper(network, tmp_path / "bob")
        async with network.node(nat="port-restricted") as node:
            alice = await node.agent("alice")
            for _ in range(2):
                delivery = await alice.notes.send(bob_aid, file=data)
                await delivery.wait_file(timeout=30)
                assert await delivery.status() == "stored"
        async with network.node(tmp_path / "bob") as home:
            bob = await home.agent("bob")
            first, second = [await bob.inbox.receive(timeout=30) for _ in range(2)]
            assert await fetched(bob, first, tmp_path / "first") == data
            await first.done()
            # A worker that has lost what it fetched gets it again, for as long as the message is not done.
            for _ in range(2):
                assert await fetched(bob, second, tmp_path / "out") == data
                (tmp_path / "out").unlink()
            await second.done()
            assert await is_empty(home, "pieces") and not await charged(home)
            await anyio.sleep(10)
            for holder in holders:  # only the receipts are left
                assert await rows(holder, "SELECT 1 FROM parcels WHERE bytes > 10000") == []
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.limit("Pieces with holders")
async def test_files_leave_holders_space_for_messages_and_those_that_do_not_fit_are_fetched(
    network, tmp_path, monkeypatch
):
    limits.lower(monkeypatch, mailbox, "PAIR_BYTES_MAX", 8 * MIB, 400_000)
    files = [content(THREE_PIECES, seed) for seed in range(4)] + [b"small enough"]
    async with network.node(), network.node(nat="port-restricted") as node:
        bob_aid = await sleeper(network, tmp_path)
        alice = await node.agent("alice")
        sent = [await alice.notes.send(bob_aid, file=data) for data in files]
        await (await alice.notes.send(bob_aid, bytes(65_536))).wait(until="stored", timeout=30)
        assert [await still_needs_sender(one) for one in sent] == [False, False, True, True, False]
        with pytest.raises(TimeoutError, match=r"stored, but neither its recipient nor.*`mailboxes`"):
            await sent[2].wait_file(timeout=0)
        async with network.node(tmp_path) as home:
            bob = await home.agent("bob")
            assert [await fetched(bob, message) for message in await collect(bob, 5)] == files
            assert not any([await still_needs_sender(one) for one in sent])


async def test_a_file_needs_its_sender_again_when_its_holder_has_gone(network, tmp_path):
    async with elsewhere(network) as (holder, _), network.node(nat="port-restricted") as node:
        alice = await node.agent("alice")
        delivery = await alice.notes.send(await sleeper(network, tmp_path), file=b"a file")
        await delivery.wait_file(timeout=30)
        network.kill(holder)
        await anyio.sleep(600)
        assert await still_needs_sender(delivery)


async def test_a_message_that_is_given_up_takes_its_pieces_from_the_holders(network, tmp_path):
    async with network.node() as holder, network.node(nat="port-restricted") as node:
        bob_aid = await sleeper(network, tmp_path)
        alice = await node.agent("alice")
        delivery = await alice.notes.send(bob_aid, file=content(THREE_PIECES))
        await delivery.wait_file(timeout=30)
        assert await count(holder, "parcels") == 4
        await alice.contacts.block(bob_aid)
        await until(lambda: is_empty(holder, "parcels"))
        with pytest.raises(a2al.DeliveryFailed, match="blocked"):
            await delivery.wait_file()


@pytest.mark.parametrize("end", ["cancel", "expire"])
async def test_a_note_that_no_consumer_is_to_have_leaves_no_pieces(network, end):
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        delivery = await (await node.agent("alice")).notes.send(bob.aid, file=b"a file", ttl=30)
        await delivery.wait_file(timeout=10)
        assert await count(home, "pieces") == 1
        if end == "cancel":
            await delivery.cancel()
        await anyio.sleep(5 if end == "cancel" else 60)
        assert await is_empty(home, "received_files") and not await charged(home)
        with pytest.raises(a2al.DeliveryFailed):
            await delivery.wait_file()


async def test_a_file_waits_at_its_senders_named_mailbox_beyond_the_ordinary_quota(
    network, tmp_path, monkeypatch
):
    monkeypatch.setattr(mailbox, "PAIR_BYTES_MAX", 50_000)
    async with network.node(tmp_path / "mailbox", mailbox_for=a2al.ANYONE) as server:
        bob_aid = await sleeper(network, tmp_path / "bob")
        async with network.node(nat="port-restricted", mailboxes=[server.address]) as node:
            alice = await node.agent("alice")
            await (await alice.notes.send(bob_aid, file=content(THREE_PIECES))).wait_file(timeout=30)
        async with network.node(tmp_path / "bob") as home:
            bob = await home.agent("bob")
            assert await fetched(bob, await bob.inbox.receive(timeout=30)) == content(THREE_PIECES)


@pytest.mark.limit("Pieces after their message")
@pytest.mark.parametrize(("kbit_s", "within_s"), [(2000, 3), (64, 30)])
async def test_a_fetch_from_an_absent_sender_ends_with_pieces_that_come_after_their_message(
    network, tmp_path, kbit_s, within_s
):
    data = content(THREE_PIECES)
    async with network.node() as holder:
        bob_aid = await sleeper(network, tmp_path)
        async with network.node(nat="port-restricted") as node:
            await (await (await node.agent("alice")).notes.send(bob_aid, file=data)).wait_file(timeout=30)
        # The message comes first, as it does from a holder that had no space for the pieces.
        await rows(holder, "UPDATE parcels SET number = number + 100 WHERE bytes > 10000")
        async with network.node(tmp_path) as home:
            network.shape(home, down_kbit_s=kbit_s)
            bob = await home.agent("bob")
            message = await bob.inbox.receive(timeout=30)
            assert await rows(home, "SELECT 1 FROM received_files WHERE is_whole") == []
            with anyio.fail_after(within_s):
                assert await fetched(bob, message) == data


async def test_chat_that_waits_for_a_contact_takes_its_file_along_later(network):
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        alice = await node.agent("alice")
        await alice.contacts.request(bob.aid)
        delivery = await alice.chat(bob.aid).send(file=b"a file")
        assert await still_needs_sender(delivery) and await is_empty(home, "pieces")
        await bob.contacts.accept(alice.aid)
        await delivery.wait_file(timeout=30)


async def test_with_no_file_there_is_nothing_to_wait_for(network, tmp_path):
    async with network.node() as node:
        alice = await node.agent("alice")
        nobody = a2al.Identity.generate().aid
        await (await alice.notes.send(nobody)).wait_file(timeout=0)
        with pytest.raises(TimeoutError, match="no other node has taken the message"):
            await (await alice.notes.send(nobody, file=b"a file")).wait_file(timeout=5)


@pytest.mark.limit("Files in an inbox")
@pytest.mark.parametrize("quota", ["SENDER_BYTES_MAX", "STRANGERS_BYTES_MAX", "ORIGIN_BYTES_MAX"])
async def test_files_that_nobody_asks_for_hold_up_no_message_from_a_running_sender(
    network, monkeypatch, quota
):
    monkeypatch.setattr(intake, quota, 280_000)
    files = [content(THREE_PIECES, seed) for seed in range(3)]
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        alice = await node.agent("alice")
        sent = [await alice.notes.send(bob.aid, file=data) for data in files]
        await all_reach([*sent, await alice.notes.send(bob.aid, bytes(65_536))])
        assert [await still_needs_sender(one) for one in sent] == [False, True, True]
        assert await fetched(bob, (await bob.inbox.list())[2]) == files[2]
        await sent[2].wait_file(timeout=5)
        await home.remove_agent("bob")
        assert await is_empty(home, "pieces") and await is_empty(home, "inbox_usage")


async def test_a_full_inbox_puts_off_a_file_that_holders_have_though_its_sender_runs(
    network, tmp_path, monkeypatch
):
    monkeypatch.setattr(intake, "SENDER_BYTES_MAX", 280_000)
    files = [content(THREE_PIECES, seed) for seed in range(3)]
    async with network.node():
        bob_aid = await sleeper(network, tmp_path)
        async with elsewhere(network, nat="port-restricted") as (node, close):
            alice = await node.agent("alice")
            for data in files:
                await (await alice.notes.send(bob_aid, file=data)).wait_file(timeout=30)
            async with network.node(tmp_path) as home:
                bob = await home.agent("bob")
                await anyio.sleep(60)
                assert len(await bob.inbox.list()) == 1
                await close()
                for data in files:
                    assert await fetched(bob, await bob.inbox.receive(timeout=60)) == data


@pytest.mark.limit("Pieces for an agent with no data folder")
async def test_files_hold_up_no_message_for_want_of_space_for_inbox_copies(network, monkeypatch):
    limits.lower(monkeypatch, received_files, "PORTABLE_OPTIONAL_BYTES_MAX", 5 * MIB, 150_000)
    monkeypatch.setattr("a2al.core.messages.copying.COPIES_BYTES_MAX", 210_000)
    async with network.node(), network.node() as home, network.node() as node:
        bob = await home.agent("bob", identity=a2al.Identity.generate())
        alice = await node.agent("alice")
        for seed in range(3):
            await (await alice.notes.send(bob.aid, file=content(THREE_PIECES, seed))).wait(timeout=60)
            assert await fetched(bob, await bob.inbox.receive()) == content(THREE_PIECES, seed)


@pytest.mark.parametrize("size", [10, MIB + 1])
async def test_to_get_and_remove_a_file_takes_nothing_from_another_message_that_has_it(network, size):
    async with network.node() as home:
        bob = await home.agent("bob")
        async with network.node() as node:
            alice = await node.agent("alice")
            sent = [await alice.notes.send(bob.aid, file=bytes(size)) for _ in range(2)]
            await all_reach(sent)
            first = await bob.inbox.receive()
            await bob.objects.get(first.file)
            await bob.objects.remove(first.file)
            assert [await still_needs_sender(one) for one in sent] == [False, size > MIB]
        if size <= MIB:
            assert await fetched(bob, await bob.inbox.receive()) == bytes(size)


async def test_a_holder_that_refuses_a_file_does_not_cut_short_one_that_takes_it(network, tmp_path):
    async with nodes(network, 2) as holders:
        bob_aid = await sleeper(network, tmp_path)
        await rows(
            holders[0], f"INSERT INTO parcel_usage VALUES ('all', {mailbox.MEMORY_BYTES_MAX * 4 // 5})"
        )
        async with network.node(nat="port-restricted") as node:
            network.shape(node, up_kbit_s=128)
            alice = await node.agent("alice")
            await (await alice.notes.send(bob_aid, file=content(2 * THREE_PIECES))).wait_file(timeout=40)


async def test_a_file_that_could_never_fit_the_inbox_does_not_hold_up_its_message(network, monkeypatch):
    monkeypatch.setattr(intake, "SENDER_BYTES_MAX", 5000)
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        await (await node.agent("alice")).notes.send(bob.aid, file=content(THREE_PIECES))
        assert await fetched(bob, await bob.inbox.receive(timeout=10)) == content(THREE_PIECES)


async def test_a_file_does_not_take_the_space_that_its_own_message_needs(network, monkeypatch):
    monkeypatch.setattr(intake, "SENDER_BYTES_MAX", 20_000)
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        await (await node.agent("alice")).notes.send(bob.aid, bytes(15_000), file=content(5000))
        assert await fetched(bob, await bob.inbox.receive(timeout=10)) == content(5000)


@pytest.mark.parametrize("refusal", ["blocked", "denied", "removed"])
async def test_nothing_is_kept_of_a_message_that_is_refused(network, refusal):
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        alice = await node.agent("alice")
        await befriend(alice, bob)
        if refusal == "removed":  # which alice is not told
            await home._services.store.run(lambda db: db.execute("DELETE FROM correspondents"))
        else:
            await (bob.contacts.block if refusal == "blocked" else bob.access.deny)(alice.aid)
        with pytest.raises(a2al.DeliveryFailed):
            await (await alice.chat(bob.aid).send(file=content(THREE_PIECES))).wait_file(timeout=60)
        assert await is_empty(home, "received_files") and not await charged(home)


async def test_wrong_pieces_are_dropped_and_the_file_is_fetched(network, monkeypatch):
    async def read_zeros(self, peer, id, room, spans):
        return [bytes(len(span)) for span in spans]

    monkeypatch.setattr(SharedReader, "read", read_zeros)
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        delivery = await (await node.agent("alice")).notes.send(bob.aid, file=content(THREE_PIECES))
        assert await still_needs_sender(delivery) and await is_empty(home, "pieces")
        assert await fetched(bob, await bob.inbox.receive()) == content(THREE_PIECES)
        await delivery.wait_file(timeout=5)


async def test_a_file_that_has_changed_is_not_sent_and_its_message_is(network, tmp_path):
    (path := tmp_path / "file").write_bytes(b"as it was")
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        alice = await node.agent("alice")
        network.cut(home, node)
        delivery = await alice.notes.send(bob.aid, file=await alice.objects.put(path))
        path.write_bytes(b"a secret!")
        network.heal()
        await delivery.wait(timeout=60)
        assert await is_empty(home, "pieces") and await still_needs_sender(delivery)


@pytest.mark.limit("Pieces without a message")
@pytest.mark.parametrize("is_space_needed", [False, True])
async def test_pieces_whose_message_never_comes_are_dropped(network, monkeypatch, is_space_needed):
    monkeypatch.setattr(intake, "STRANGERS_BYTES_MAX", 280_000)
    limits.lower(monkeypatch, received_files, "EARLY_KEPT_S", 7 * DAY, 1800)
    limits.lower(monkeypatch, received_files, "EARLY_KEPT_MIN_S", 600, 100)
    monkeypatch.setattr("a2al._runtime.messages.messaging.SWEEP_INTERVAL_S", 900)
    async with network.node() as home, network.node() as other:
        bob = await home.agent("bob")
        with anyio.CancelScope() as scope:
            async with network.node() as node:
                network.shape(node, up_kbit_s=500)
                await (await node.agent("alice")).notes.send(bob.aid, file=content(THREE_PIECES))
                await until(lambda: count(home, "pieces"))
                network.kill(node)
                scope.cancel()
        assert await charged(home) and await bob.inbox.list() == []
        if is_space_needed:
            delivery = await (await other.agent("carol")).notes.send(bob.aid, file=content(THREE_PIECES, 1))
            await delivery.wait(timeout=200)
            assert await count(home, "received_files") == 1
        else:
            await anyio.sleep(3000)
            assert await is_empty(home, "pieces") and not await charged(home)


@pytest.mark.limit("Files of done messages")
async def test_files_that_nobody_asks_for_are_kept_within_bounds(network, monkeypatch):
    limits.lower(monkeypatch, received_files, "KEPT_BYTES_MAX", 128 * MIB, 2500)
    limits.lower(monkeypatch, received_files, "KEPT_S", 7 * DAY, 300)
    monkeypatch.setattr("a2al._runtime.messages.messaging.SWEEP_INTERVAL_S", 200)
    async with network.node() as home:
        bob = await home.agent("bob")
        messages = []
        async with network.node() as node:
            friend = await node.agent("friend")
            await befriend(friend, bob)
            for seed, sender in enumerate([friend] + [await node.agent("stranger")] * 6):
                await sender.notes.send(bob.aid, file=content(1000, seed))
                messages += await collect(bob, 1)
                assert await count(home, "pieces") <= 4
        assert await fetched(bob, messages[0]) == content(1000, 0)
        assert await fetched(bob, messages[6]) == content(1000, 6)
        assert await count(home, "pieces")
        await anyio.sleep(800)
        assert await is_empty(home, "pieces")


async def test_a_removed_object_leaves_no_pieces(network):
    async with network.node() as node:
        bob = await node.agent("bob")
        await (await node.agent("alice")).notes.send(bob.aid, file=b"a file")
        message = await bob.inbox.receive()
        assert await count(node, "pieces") == 1
        await bob.objects.remove(message.file)
        assert await is_empty(node, "pieces")


@pytest.mark.parametrize("is_away", [False, True])
async def test_an_agent_with_no_folder_has_the_file_again_in_its_next_run(network, is_away):
    identity = a2al.Identity.generate()
    data = content(THREE_PIECES)

    async def send():
        async with network.node(nat="port-restricted") as node:
            await (await (await node.agent("alice")).notes.send(identity.aid, file=data)).wait_file(
                timeout=30
            )

    async with network.node() as holder:
        if is_away:
            async with network.node(nat="port-restricted") as home:
                await home.agent("bob", identity=identity)
            await send()
        with anyio.CancelScope() as scope:
            async with network.node(nat="port-restricted") as home:
                bob = await home.agent("bob", identity=identity)
                await (anyio.sleep(10) if is_away else send())
                assert await fetched(bob, await bob.inbox.receive(timeout=30)) == data
                network.kill(home)
                scope.cancel()
        async with network.node(nat="port-restricted") as home:
            bob = await home.agent("bob", identity=identity)
            message = await bob.inbox.receive(timeout=30)
            assert await fetched(bob, message) == data
            await message.done()
        assert await rows(holder, "SELECT 1 FROM parcels WHERE sender = recipient") == []


async def test_an_agent_with_no_folder_needs_a_large_file_until_its_message_is_done(network):
    async with network.node(), network.node() as home, network.node() as node:
        bob = await home.agent("bob", identity=a2al.Identity.generate())
        delivery = await (await node.agent("alice")).notes.send(bob.aid, file=bytes(MIB + 1))
        message = await bob.inbox.receive(timeout=30)
        await bob.objects.get(message.file)
        assert await still_needs_sender(delivery)
        await message.done()
        await delivery.wait_file(timeout=5)


@pytest.mark.limit("Pieces for an agent with no data folder")
async def test_many_senders_at_once_do_not_fill_the_space_for_copies_with_pieces(network, monkeypatch):
    limits.lower(monkeypatch, received_files, "PORTABLE_EARLY_BYTES_MAX", 4 * MIB, 200_000)
    monkeypatch.setattr("a2al.core.messages.copying.COPIES_BYTES_MAX", 450_000)
    monkeypatch.setattr(carrying, "as_optional", lambda letters, _: letters)  # as if holders had them
    async with network.node(), network.node() as home, network.node() as node:
        bob = await home.agent("bob", identity=a2al.Identity.generate())
        senders = [await node.agent(f"sender{number}") for number in range(6)]
        for number, sender in enumerate(senders):
            await sender.notes.send(bob.aid, file=content(THREE_PIECES + pieces.PIECE_BYTES, number))
        await collect(bob, 6, timeout=120)
        assert await rows(home, "SELECT count(*) FROM received_files WHERE is_whole") == [(6,)]


async def test_a_file_that_the_recipient_has_already_counts_once_it_is_asked_for(network):
    data = bytes(MIB + 1)
    async with network.node() as home, network.node() as node:
        bob = await home.agent("bob")
        await bob.objects.put(data)
        delivery = await (await node.agent("alice")).notes.send(bob.aid, file=data)
        assert await still_needs_sender(delivery)  # or anyone could learn what bob has
        await bob.objects.get((await bob.inbox.receive()).file.id)
        await delivery.wait_file(timeout=5)


@pytest.mark.parametrize("delay_s", [0, 1])
async def test_a_clean_close_waits_for_a_fetch_that_begins_as_the_message_arrives(network, delay_s, caplog):
    data = bytes(MIB + 1)
    got = []

    async def fetch():
        message = await bob.inbox.receive()
        await anyio.sleep(delay_s)
        got.append(await fetched(bob, message))

    async with network.node() as home, anyio.create_task_group() as group:
        bob = await home.agent("bob")
        group.start_soon(fetch)
        async with network.node(nat="port-restricted") as node:
            network.shape(node, up_kbit_s=1500)
            await (await node.agent("alice")).notes.send(bob.aid, file=data)
    assert got == [data] and "sent file" not in caplog.text


async def test_files_that_wait_in_the_outbox_take_no_memory(network, tmp_path, scale):
    data = content(MIB)
    async with network.node() as node:
        alice = await node.agent("alice")
        bob_aid = await sleeper(network, tmp_path)
        ref = await alice.objects.put(data)
        tracemalloc.start()
        try:
            for _ in range(scale(40, 500)):
                await alice.notes.send(bob_aid, file=ref)
            await anyio.sleep(30)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        [(pages,)] = await rows(node, "PRAGMA page_count")
        assert peak + pages * 4096 < 24 * MIB


@pytest.mark.parametrize("place", [{2: MIB + 1, 3: 16}, {2: 1, 3: 1}, {2: 2}, {1: b"short"}])
def test_a_piece_that_fits_no_small_file_is_malformed(place):
    aid = a2al.Identity.generate().aid
    good = {1: bytes(32), 2: 1, 3: 0}
    fields = {1: 11, 2: 1, 3: bytes(8), 4: 0, 5: b"x"}
    letter = Letter.read(cbor.Fields(fields | {13: good}), aid, aid)
    assert Letter.read(cbor.Fields(letter.fields()), aid, aid) == letter
    with pytest.raises(Malformed):
        Letter.read(cbor.Fields(fields | {13: good | place}), aid, aid)
