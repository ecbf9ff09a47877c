"""The limits on what an agent publishes, and on messages."""

import json
from itertools import pairwise
from random import Random

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._runtime import context
from a2al._runtime.mailbox.server import MailboxServer
from a2al._runtime.messages import history_sql, mailbox_reader, outbox_sql, polling
from a2al._runtime.messages.direct import DirectSender
from a2al.core import Malformed, Record, RecordType, cbor
from a2al.core.dht import payloads
from a2al.core.dht.records import check_fits
from a2al.core.identity.delegation import DelegationVerifier, read_proof
from a2al.core.machine import Instant
from a2al.core.messages import contacts, envelopes, intake, mailbox, notes
from a2al.core.messages.letters import Batch, Letter, LetterKind, LetterReceipt, LetterVerdict
from a2al.core.messages.retry import DeliveryMethod, RetryNeed, RetryScheduler
from tests.messages.test_mailbox import ask_mailbox
from tests.support.agents import nodes, until
from tests.support.limits import lower
from tests.support.messages import (
    CONFIRMED_S,
    DAY,
    all_reach,
    befriend,
    collect,
    contact_state,
    reaches,
    sleeper,
)

pytestmark = pytest.mark.slow

KIB, MIB = 2**10, 2**20
ALICE, BOB = a2al.Identity.generate(), a2al.Identity.generate()
SWEPT_S = 61  # after a node opens
IDS = "Ids of finished notes, for `delivery(id)` and for knowing a repeat"
INBOX = "Inbox, of messages not done, each counted with 256 bytes more"
MAIL = "Mail held for others, each message counted as at least 2 KiB"


def note(size=0, **fields):
    return Letter("", LetterKind.NOTE, 1, 1, bytes(size), salt=bytes(8), **fields)


def sealed(recipient, wall, ttl_s=3600):
    sealer = notes.Sealer(ALICE._signer, read_proof(recipient._signer.proof), wall)
    return sealer.sign(RecordType.NOTE, sealer.seal_plain(note(), bytes(32)), wall + ttl_s)


def junk(count, size):
    return tuple(mailbox.Parcel(number.to_bytes(16), 3600, bytes(size)) for number in range(count))


@pytest.mark.limit("Listing; its brief", "Profile")
@pytest.mark.parametrize(
    ("encode", "limit"),
    [
        (lambda name: payloads.encode_listing(a2al.Listing(BOB.aid, "x.y", name, "é" * 140)), 512),
        (lambda name: payloads.encode_profile(a2al.Profile(BOB.aid, name, "é" * 140)), 700),
    ],
    ids=["listing", "profile"],
)
def test_a_listing_or_a_profile_may_fill_its_limit_and_no_more(encode, limit):
    name = "x" * (limit - 300)
    name += "x" * (limit - len(encode(name)))
    assert len(encode(name)) == limit
    with pytest.raises(a2al.TooLarge, match=f"{limit + 1} bytes and the limit is {limit}"):
        encode(name + "x")


@pytest.mark.limit("Any record, with the agent's proof")
@pytest.mark.parametrize(("kind", "about"), [("native", 630), ("ethereum", 380), ("paralism", 380)])
def test_what_a_proof_leaves_for_a_records_content(kind, about):
    signer = a2al.MasterKey.generate(kind=kind).delegate()._signer
    with pytest.raises(a2al.TooLarge) as error:
        check_fits(signer, 3, bytes(960))
    check_fits(signer, 3, content := bytes(error.value.limit))
    assert len(content) == pytest.approx(about, abs=20)
    assert len(Record.sign(signer, 3, content, seq=2**63, timestamp=2**31, ttl_s=2**31).encode()) == 960


@pytest.mark.limit("`announce`")
def test_announced_addresses_are_limited_in_bytes_too():
    a2al.Node(announce=[f"192.0.2.1:{port}" for port in range(1, 9)])
    long = [f"[2001:db8:1111:2222:3333:4444:5555:6666]:{port}" for port in range(10_001, 10_008)]
    a2al.Node(announce=long[:6])
    with pytest.raises(ValueError, match="370 bytes"):
        a2al.Node(announce=long)


@pytest.mark.limit("Agent's name", "Access token")
async def test_the_longest_name_and_token(network):
    async with network.node() as node:
        await (agent := await node.agent("é" * 200)).access.set_token("é" * 128)
        with pytest.raises(ValueError, match="1 to 200"):
            await node.agent("x" * 201)
        with pytest.raises(a2al.TooLarge):
            await agent.access.set_token("é" * 128 + "x")


@pytest.mark.limit("Key file; its rounds of PBKDF2")
def test_a_key_file_that_is_too_large_or_too_slow_to_open_is_refused(tmp_path):
    BOB.save(path := tmp_path / "key.json")
    path.write_bytes(path.read_bytes().ljust(MIB))
    assert a2al.Identity.load(path).aid == BOB.aid
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(a2al.InvalidIdentity, match="not a key file"):
        a2al.Identity.load(path)
    for rounds, cause in [(5_000_000, "`salt`"), (5_000_001, "`iter`")]:
        path.write_text(json.dumps({"v": 1, "kdf": "pbkdf2-sha256", "iter": rounds, "data": "AA=="}))
        with pytest.raises(a2al.InvalidIdentity, match=cause):
            a2al.Identity.load(path, password="x")


@pytest.mark.limit("Note; chat message")
async def test_the_longest_chat_messages_arrive_and_a_file_takes_some_of_the_room(network):
    async with network.node() as node:
        await befriend(alice := await node.agent("alice"), bob := await node.agent("bob"))
        for text, file in [("x" * 16_300, None), ('"\\\n' * 2716 + "four", None), ("x" * 15_788, b"")]:
            await alice.chat(bob.aid).send(text, file=file)
            assert (await collect(bob, 1))[0].text == text
            with pytest.raises(a2al.TooLarge):
                await alice.chat(bob.aid).send(text + "x", file=file)


@pytest.mark.limit("Request's note; contact's name")
async def test_a_contacts_name_keeps_to_its_limit_even_with_a_number(network):
    async with network.node() as node:
        alice, *others = [await node.agent(name) for name in ("alice", "é" * 70 + "1", "é" * 70 + "2")]
        names = [(await alice.contacts.add(await other.contacts.invite())).name for other in others]
        assert names == ["é" * 64, "é" * 60 + " (2)"]
        with pytest.raises(ValueError, match="up to 64"):
            await alice.contacts.rename(others[0].aid, "x" * 65)


@pytest.mark.limit("Request's note; contact's name")
def test_a_peers_long_note_is_cut():
    assert envelopes.ContactRequest.read(json.dumps({"note": "é" * 81}).encode()).note == "é" * 80


@pytest.mark.limit("Time in the outbox")
@pytest.mark.parametrize(
    ("need", "direct_s", "holders_s"),
    [(RetryNeed.DELIVERY, 300, 1800), (RetryNeed.STORED, 3600, 3600), (RetryNeed.PULL, 21_600, 21_600)],
)
def test_the_pauses_between_tries_stop_growing(need, direct_s, holders_s):
    schedule, tries = RetryScheduler(Random(0)), {way: [] for way in DeliveryMethod}
    schedule.handle_work(Instant(0, 0), urgent=True)
    while (now := schedule.deadline) < DAY:
        for way in schedule.drain(Instant(now, now)):
            tries[way].append(now)
            if way is DeliveryMethod.DIRECT:
                schedule.handle_unreachable(Instant(now, now))
            else:
                schedule.handle_holders_done(Instant(now, now), need, all_held=True)
    direct, holders = (max(b - a for a, b in pairwise(tries[way])) for way in DeliveryMethod)
    assert 0.8 * direct_s < direct <= direct_s
    assert 0.8 * holders_s < holders <= holders_s


@pytest.mark.limit(INBOX)
@pytest.mark.parametrize(
    ("state", "account", "limit"),
    [
        ("mutual", "sender", 64 * MIB),
        ("none", "strangers", 256 * MIB),
        ("in_pending", "strangers", 256 * MIB),
        ("none", "total", 1024 * MIB),
        ("mutual", "total", 1024 * MIB),
    ],
)
def test_an_inbox_fills_to_the_byte(state, account, limit):
    usages = [intake.InboxUsage(**{account: limit - 1256 + more}) for more in (0, 1)]
    views = [intake.IntakeFacts(a2al.ContactState(state), 0, False, usage) for usage in usages]
    assert [intake.decide(view, note(1000)).verdict for view in views] == [
        LetterVerdict.TAKEN,
        LetterVerdict.LATER,
    ]


@pytest.mark.limit(INBOX)
async def test_the_reference_to_a_file_takes_room_in_the_inbox(network, monkeypatch):
    lower(monkeypatch, intake, "SENDER_BYTES_MAX", 64 * MIB, to=1000)
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        file = await alice.objects.put(b"", name="x" * 239)
        for _ in range(3):
            await alice.notes.send(bob.aid, file=file)
        await anyio.sleep(1)
        assert len(await bob.inbox.list()) == 1


@pytest.mark.limit("Chat history")
async def test_a_history_keeps_its_last_messages_and_those_that_are_not_done(network, monkeypatch):
    lower(monkeypatch, history_sql, "HISTORY_MAX", 100_000, to=3)
    async with network.node() as node:
        alice, bob, carol = [await node.agent(name) for name in ("alice", "bob", "carol")]
        for peer, lines in [(carol, "ab"), (bob, "12345")]:
            await befriend(alice, peer)
            await all_reach([await alice.chat(peer.aid).send(line) for line in lines])
        await bob.inbox.receive(hold=True)
        await collect(bob, 4)
        await anyio.sleep(SWEPT_S)
        chats = alice.chat(bob.aid), alice.chat(carol.aid), bob.chat(alice.aid)
        assert ["".join([line.text for line in await chat.read()]) for chat in chats] == ["345", "ab", "1345"]


@pytest.mark.limit(IDS)
async def test_ids_are_forgotten_by_number_and_by_age(network, tmp_path, monkeypatch):
    async def known_after(seconds):
        await anyio.sleep(seconds)
        async with network.node(), network.node(tmp_path) as node:
            alice, known = await node.agent("alice"), []
            await anyio.sleep(SWEPT_S)
            for delivery in sent:
                try:
                    known.append(bool(await alice.delivery(delivery.id)))
                except LookupError:
                    known.append(False)
            return known

    lower(monkeypatch, history_sql, "IDS_MAX", 1_000_000, to=2)
    async with network.node(), network.node(tmp_path) as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        await all_reach(sent := [await alice.notes.send(bob.aid, "x") for _ in range(3)])
        await anyio.sleep(CONFIRMED_S)
    assert await known_after(31 * DAY - 120) == [False, True, True]
    assert await known_after(120) == [False] * 3


@pytest.mark.limit(IDS)
def test_a_note_is_refused_before_its_id_can_be_forgotten():
    record = sealed(BOB, sent_at := ALICE.issued_at, ttl_s=365 * DAY)
    assert notes.verify(record, DelegationVerifier(), sent_at + 30 * DAY).aid == ALICE.aid
    with pytest.raises(Malformed, match="the note has expired"):
        notes.verify(record, DelegationVerifier(), sent_at + 30 * DAY + 1)


@pytest.mark.limit("Requests waiting")
async def test_a_request_waits_for_thirty_days(network, tmp_path):
    assert (contacts.WAITING_MAX, contacts.WAITING_PER_ORIGIN_MAX) == (256, 32)
    async with network.node(), network.node(tmp_path) as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        await alice.contacts.request(bob.aid)
        await reaches(bob, alice.aid, "in_pending")
        await anyio.sleep(CONFIRMED_S)
    for seconds, state in [(30 * DAY - 120, "in_pending"), (120, "none")]:
        await anyio.sleep(seconds)
        async with network.node(), network.node(tmp_path) as node:
            await anyio.sleep(SWEPT_S)
            assert await contact_state(await node.agent("bob"), alice.aid) == state


@pytest.mark.limit("Acknowledgements owed")
async def test_only_so_many_acknowledgements_are_owed_and_for_a_week(network, tmp_path, monkeypatch):
    def owe(change):
        for ids in ("ab", "cd", "e"):
            receipts = [LetterReceipt(id * 32, LetterVerdict.TAKEN) for id in ids]
            outbox_sql.owe(change.db, change.agent, ALICE.aid, receipts, change.wall)

    def owed(change):
        return len(outbox_sql.owed(change.db, change.agent, ALICE.aid))

    lower(monkeypatch, outbox_sql, "RECEIPTS_MAX", 20_000, to=3)
    async with network.node(), network.node(tmp_path) as node:
        await (await node.agent("bob"))._services.messaging.agent_store.run(owe)
        await anyio.sleep(CONFIRMED_S)
    for seconds, count in [(7 * DAY - 120, 3), (120, 0)]:
        await anyio.sleep(seconds)
        async with network.node(), network.node(tmp_path) as node:
            await anyio.sleep(SWEPT_S)
            assert await (await node.agent("bob"))._services.messaging.agent_store.run(owed) == count


@pytest.mark.limit("Batch on a stream")
@pytest.mark.parametrize(("count", "size", "batches"), [(257, 0, [256, 1]), (3, 64 * KIB, [2, 1])])
async def test_a_backlog_goes_in_batches(network, monkeypatch, count, size, batches):
    def measure(self, backlog, channel):
        sizes.append(len(backlog.letters))
        write(self, backlog, channel)

    sizes, write = [], DirectSender._write
    monkeypatch.setattr(DirectSender, "_write", measure)
    async with network.node() as node:
        alice, identity = await node.agent("alice"), a2al.Identity.generate()
        sent = [await alice.notes.send(identity.aid, bytes(size)) for _ in range(count)]
        await node.agent("bob", identity=identity)
        await sent[-1].wait(timeout=30)
    assert sizes == batches


@pytest.mark.limit("Batch on a stream")
@pytest.mark.parametrize("full", [(note(),) * 256, (note(64 * KIB),) * 2], ids=["messages", "bodies"])
def test_a_batch_with_more_is_refused(full):
    def read(letters):
        return Batch.read(cbor.Fields.decode(cbor.encode(Batch(letters).fields())), ALICE.aid, BOB.aid)

    assert len(read(full).letters) == len(full)
    with pytest.raises(Malformed, match="the batch is too"):
        read((*full, note(1)))


@pytest.mark.limit("a2ald's envelope; its note on a stream")
@pytest.mark.parametrize(
    ("read", "prefix", "size"),
    [(envelopes.split_inner, b"\x08chat.msg", 16 * KIB - 13), (notes.read_direct, bytes(32), 4 * KIB)],
    ids=["envelope", "note"],
)
def test_a2alds_frames_are_refused_as_soon_as_their_length_is_known(read, prefix, size):
    assert read(prefix + size.to_bytes(4), False) is None
    with pytest.raises(Malformed, match="too large"):
        read(prefix + (size + 1).to_bytes(4), False)


@pytest.mark.limit(MAIL)
def test_a_mailboxs_quotas():
    empty = mailbox.MailboxUsage(0, 0, 0, 0, 0)
    for account, mib in {"pair": 8, "sender": 16, "origin": 24, "recipient": 32, "total": 256}.items():
        assert evolve(empty, **{account: mib * MIB - 1}).free_bytes(on_disk=True) == 1
    assert evolve(empty, total=32 * MIB - 1).free_bytes(on_disk=False) == 1
    assert [mailbox.charge(bytes(size)) for size in (1, 2049)] == [2048, 2049]


@pytest.mark.limit(MAIL)
async def test_a_mailbox_on_disk_has_a_total_of_its_own(network, tmp_path, monkeypatch):
    lower(monkeypatch, mailbox, "DISK_BYTES_MAX", 256 * MIB, to=4 * KIB)
    async with network.node(tmp_path) as holder, network.node() as home:
        answer = await ask_mailbox(
            await home.agent("alice"), holder, mailbox.DepositRequest(BOB.aid, junk(3, 1))
        )
        assert len(mailbox.DepositReply.read(answer).tags) == 2


@pytest.mark.limit("Mail collected in one visit to a holder")
@pytest.mark.parametrize(("count", "size", "page"), [(513, 1, 128), (10, 64 * KIB, 3)])
async def test_a_visit_takes_so_many_pages_of_so_much(network, tmp_path, monkeypatch, count, size, page):
    async def measure(self, request, *asker):
        pages.append(len((answer := await hand_over(self, request, *asker)).parcels))
        return answer

    pages, hand_over, parcels = [], MailboxServer._collect, junk(count, size)
    monkeypatch.setattr(MailboxServer, "_collect", measure)
    lower(monkeypatch, mailbox_reader, "PAGES_MAX", 2048, to=4)
    async with network.node() as holder:
        bob = await sleeper(network, tmp_path)
        async with network.node() as home:
            for start in range(0, count, page):
                deposit = mailbox.DepositRequest(bob, parcels[start : start + page])
                await ask_mailbox(await home.agent("alice"), holder, deposit)
        async with network.node(tmp_path):
            await until(lambda: pages)
            await anyio.sleep(0.4)  # which is too soon for a second visit
            assert (len(pages), max(pages), pages[-1]) == (4, page, page)


@pytest.mark.limit("Mail collected in one visit to a holder")
async def test_only_so_many_holders_are_visited_at_once(network, tmp_path, monkeypatch):
    async def dawdle(self, request, *asker):
        visited.add(self)
        await anyio.sleep(3)
        return await hand_over(self, request, *asker)

    visited, hand_over = set(), MailboxServer._collect
    monkeypatch.setattr(MailboxServer, "_collect", dawdle)
    lower(monkeypatch, polling, "VISITS_MAX", 32, to=2)
    async with nodes(network, 3) as holders:
        alice, bob = await holders[0].agent("alice"), await sleeper(network, tmp_path)
        for holder in holders:
            await ask_mailbox(alice, holder, mailbox.DepositRequest(bob, junk(1, 1)))
        async with network.node(tmp_path):
            await until(lambda: visited)
            await anyio.sleep(5)
            assert len(visited) == 2
            await anyio.sleep(30)
            assert len(visited) == 3


@pytest.mark.limit("Retired keys tried on a note")
async def test_only_the_last_retired_keys_open_a_note(network, tmp_path, monkeypatch):
    def check(post):
        oldest, *rest = [sealed(identity, post.agent_store.environment.wall()) for identity in identities]
        assert all(post.inbound.unseal(record, "dht") for record in rest)
        with pytest.raises(Malformed, match="no key of ours"):
            post.inbound.unseal(oldest, "dht")

    lower(monkeypatch, context, "RETIRED_KEYS_TRIED", 64, to=2)
    async with network.node(tmp_path) as node:
        identities = [(bob := await node.agent("bob")).identity]
        for _ in range(3):
            await bob.rotate()
            identities.append(bob.identity)
        check(bob._services.messaging)
    async with network.node(tmp_path) as node:
        check((await node.agent("bob"))._services.messaging)
