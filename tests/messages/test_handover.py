"""Stored mail, and the records of absent agents, outlive the nodes that hold them."""

from random import Random

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._runtime.mailbox import mailbox_sql
from a2al.core import Malformed, Record, RecordType, cbor, node_id
from a2al.core.dht import handover
from a2al.core.dht import messages as m
from a2al.core.identity.delegation import read_proof
from a2al.core.messages import handover as mail_handover
from a2al.core.messages import mailbox
from a2al.core.messages.letters import Batch
from a2al.core.messages.notes import Sealer
from tests.messages.test_mailbox import ask_mailbox, leave
from tests.support.crowd import Traffic, crowd_of
from tests.support.dht import Bench
from tests.support.limits import lower
from tests.support.messages import CONFIRMED_S, DAY, all_reach, collect, sleeper, texts

pytestmark = pytest.mark.slow

MINUTE, HOUR = 60, 3600
COPIES = "Copies between holders"
RELEASES = "Collected mail that a holder remembers"


async def count_held(node, recipient):
    listed = await node._services.store.run(
        lambda db: mailbox_sql.list_parcels(db, recipient, 0, 10_000, kept_too=True)
    )
    return len(listed)


async def holders_of(crowd, recipient):
    return [node for node in crowd.nodes if await count_held(node, recipient)]


async def wake(network, folder, count):
    async with network.node(folder) as node:
        return await texts(await node.agent("bob"), count)


def parcel_from(sender, recipient, number, wall):
    """A genuine parcel, as a holder would have it."""
    sealer = Sealer(sender._signer, read_proof(recipient._signer.proof), wall)
    record = sealer.sign(RecordType.PARCEL, sealer.seal_batch(Batch(), number.to_bytes(32)), wall + HOUR)
    return mailbox.Parcel(number.to_bytes(16), HOUR, record.encode())


@pytest.mark.scaled
async def test_stored_notes_arrive_and_sleepers_can_be_written_to_after_a_day_of_churn(
    network, tmp_path, scale, monkeypatch
):
    """At full size, 20% of 30 nodes are replaced each hour. Half have a folder, and two thirds are killed."""
    size, sleepers, replacements, pause_s = scale((8, 4, 18, 3 * MINUTE), (30, 100, 144, 10 * MINUTE))
    random, traffic = Random(0), Traffic(monkeypatch)
    async with crowd_of(network, size, tmp_path) as crowd:
        async with network.node(tmp_path / "sleepers") as node:
            aids = [(await node.agent(f"sleeper {number}")).aid for number in range(sleepers)]
        async with network.node() as node:
            sender = await node.agent("sender")
            sent = [
                await sender.notes.send(aid, f"job {turn}".ljust(2000)) for turn in (1, 2) for aid in aids
            ]
            await all_reach(sent, "stored")
        traffic.reset()
        for number in range(replacements):
            await anyio.sleep(pause_s)
            await (crowd.kill if number % 3 else crowd.close)(random.choice(crowd.nodes))
            await crowd.add(tmp_path / f"new {number}" if number % 2 else None)
        print(
            f"{traffic.sent() / size / (replacements * pause_s / HOUR) / 1000:.0f} KB from a node in an hour"
        )
        async with network.node() as node:
            stranger = await node.agent("stranger")
            await all_reach(
                [await stranger.notes.send(aid, "job 3".ljust(2000)) for aid in aids], "stored", 120
            )
        async with network.node(tmp_path / "sleepers") as node:
            await anyio.sleep(2 * MINUTE)
            inboxes = [
                [one.text.strip() for one in await agent.inbox.list()] for agent in await node.agents()
            ]
    print(f"{sum(map(len, inboxes)) - sleepers} of {len(sent)} notes arrived")
    assert [inbox.count("job 3") for inbox in inboxes] == [1] * sleepers
    assert [[text for text in inbox if text != "job 3"] for inbox in inboxes] == [
        ["job 1", "job 2"]
    ] * sleepers


async def test_a_holder_that_closes_leaves_its_mail_and_records_with_a_node_that_stays(network, tmp_path):
    bodies = [str(number).ljust(3000) for number in range(30)]
    async with crowd_of(network, 12) as crowd:
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, bodies)
        await crowd.add()
        for node in crowd.nodes[:-1]:  # all within seconds
            await crowd.close(node)
        await leave(network, bob, ["from a stranger"])
        assert await wake(network, tmp_path, 31) == [*bodies, "from a stranger"]


@pytest.mark.limit("A clean close")
async def test_the_only_holder_takes_the_time_that_a_slow_link_needs_to_hand_on(network, tmp_path):
    async with crowd_of(network, 1) as crowd:
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, [bytes(60_000)] * 5)
        network.shape(crowd.nodes[0], up_kbit_s=64)
        heir, began = await crowd.add(), anyio.current_time()
        await anyio.sleep(0.2)
        await crowd.close(crowd.nodes[0])
        assert anyio.current_time() - began > 30
        assert await count_held(heir, bob) == 5


@pytest.mark.parametrize("is_last", [False, True])
async def test_closing_with_the_only_copy_warns_unless_every_other_node_has_gone(
    network, tmp_path, monkeypatch, caplog, is_last
):
    async with crowd_of(network, 1) as crowd:
        await leave(network, await sleeper(network, tmp_path), ["one"])
        monkeypatch.setattr(mailbox, "RECIPIENT_BYTES_MAX", 0)  # so the next node takes no copy
        other = await crowd.add()
        if is_last:
            await crowd.kill(other)
        await crowd.close(crowd.nodes[0])
    assert ("before it could hand on the mail of 1 " in caplog.text) == (not is_last)


async def test_the_only_holder_copies_to_a_newcomer_at_once(network, tmp_path):
    async with crowd_of(network, 1) as crowd:
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, ["one"])
        await anyio.sleep(10 * MINUTE)
        await crowd.add()
        await anyio.sleep(1)
        await crowd.kill(crowd.nodes[0])
        await leave(network, bob, ["two"])
        assert await wake(network, tmp_path, 2) == ["one", "two"]


async def test_copies_are_restored_within_minutes_when_holders_vanish(network, tmp_path):
    async with crowd_of(network, 12) as crowd:
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, ["one", "two"])
        await anyio.sleep(3 * MINUTE)
        for _ in range(2):
            for node in (await holders_of(crowd, bob))[1:]:
                await crowd.kill(node)
            await anyio.sleep(5 * MINUTE)
            assert [await count_held(node, bob) for node in await holders_of(crowd, bob)] == [2] * 4


async def test_mail_and_records_follow_their_key_as_closer_nodes_join(network, tmp_path):
    async with crowd_of(network, 2) as crowd:
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, ["one"])
        first = crowd.nodes[:]
        for _ in range(10):
            await crowd.add()
        await anyio.sleep(MINUTE)
        for node in first:
            await crowd.kill(node)
        await leave(network, bob, ["two"])
        assert sorted(await wake(network, tmp_path, 2)) == ["one", "two"]


async def test_holders_that_have_lasted_are_preferred(network, tmp_path):
    async with crowd_of(network, 4) as crowd:
        old = crowd.nodes[:]
        await anyio.sleep(HOUR + MINUTE)
        for _ in range(7):
            await crowd.add()
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, ["one"])
        await anyio.sleep(5 * MINUTE)
        assert await holders_of(crowd, bob) == old


async def test_a_holder_that_missed_the_collection_does_not_bring_the_mail_back(network, tmp_path):
    async with crowd_of(network, 4, tmp_path) as crowd:
        bob = await sleeper(network, tmp_path / "bob")
        await leave(network, bob, ["one", "two"])
        await crowd.kill(crowd.nodes[0])
        async with network.node(tmp_path / "bob") as node:
            await collect(agent := await node.agent("bob"), 2)
            await anyio.sleep(5)
            identity = agent.identity
        for number, witness in enumerate(crowd.nodes[:]):  # none that saw it is left
            await crowd.add(tmp_path / f"new {number}")
            await anyio.sleep(3 * MINUTE)
            await crowd.kill(witness)
        assert await count_held(await crowd.add(tmp_path / "0"), bob) == 2
        await anyio.sleep(MINUTE)
        assert await holders_of(crowd, bob) == []
        async with network.node() as node:  # with no memory of them, so it would take them again
            with pytest.raises(TimeoutError):
                await (await node.agent("bob", identity=identity)).inbox.receive(timeout=60)


async def test_a_copy_expires_with_its_original(network, tmp_path):
    async with crowd_of(network, 2, tmp_path) as crowd:
        bob = await sleeper(network, tmp_path / "bob")
        await leave(network, bob, [bytes(2000)])
        await anyio.sleep(CONFIRMED_S)
    await anyio.sleep(7 * DAY - 30 * MINUTE)
    async with crowd_of(network, 2, tmp_path) as crowd:
        newcomer = await crowd.add()
        await anyio.sleep(MINUTE)
        assert await count_held(newcomer, bob) == 1
        await anyio.sleep(HOUR + MINUTE)
        assert await holders_of(crowd, bob) == []


@pytest.mark.limit(COPIES)
async def test_copies_keep_to_the_quotas_and_leave_no_gap(network, monkeypatch):
    monkeypatch.setattr(mailbox, "PAIR_BYTES_MAX", 2 * mailbox.CHARGE_MIN_BYTES)
    monkeypatch.setattr(mailbox, "ORIGIN_BYTES_MAX", 3 * mailbox.CHARGE_MIN_BYTES)
    alice, carol, bob = (a2al.Identity.generate() for _ in range(3))
    senders = [alice, alice, alice, carol, carol]
    offered = [parcel_from(sender, bob, number, alice.issued_at) for number, sender in enumerate(senders)]
    digests = [
        mail_handover.digest(sender.aid, one.data) for sender, one in zip(senders, offered, strict=True)
    ]
    async with network.node() as holder, network.node() as other:
        answer = await ask_mailbox(
            await other.agent("x"), holder, mailbox.CopyRequest(bob.aid, tuple(offered))
        )
        assert mailbox.LackingReply.read(answer).digests == (digests[2], digests[4])
        assert await count_held(holder, bob.aid) == 3


@pytest.mark.limit(COPIES)
async def test_copies_leave_room_for_deposits(network, tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "RECIPIENT_BYTES_MAX", 4 * mailbox.CHARGE_MIN_BYTES)
    monkeypatch.setattr(mailbox, "DISK_BYTES_MAX", 8 * mailbox.CHARGE_MIN_BYTES)
    alice, bob, carol = (a2al.Identity.generate() for _ in range(3))
    async with network.node(tmp_path) as holder, network.node() as other:
        asker = await other.agent("x")
        for recipient in (bob, carol):
            offered = tuple(parcel_from(alice, recipient, number, alice.issued_at) for number in range(5))
            await ask_mailbox(asker, holder, mailbox.CopyRequest(recipient.aid, offered))
        assert [await count_held(holder, one.aid) for one in (bob, carol)] == [4, 3]
        await ask_mailbox(
            asker, holder, mailbox.DepositRequest(bob.aid, (mailbox.Parcel(bytes(16), 1, b"x"),))
        )
        assert await count_held(holder, bob.aid) == 5


async def test_a_holder_cannot_shorten_a_copys_life_or_pass_it_off_as_another(network):
    alice, bob = a2al.Identity.generate(), a2al.Identity.generate()
    first, second = (parcel_from(alice, bob, number, alice.issued_at) for number in (1, 2))
    async with network.node() as holder, network.node() as other:
        false = evolve(first, tag=second.tag, ttl_s=1)
        await ask_mailbox(await other.agent("eve"), holder, mailbox.CopyRequest(bob.aid, (false,)))
        await anyio.sleep(10)
        await holder._services.handover._mailbox._sweep()
        assert await count_held(holder, bob.aid) == 1
        sender = await other.agent("alice", identity=alice)
        answer = await ask_mailbox(sender, holder, mailbox.DepositRequest(bob.aid, (first, second)))
        assert set(mailbox.DepositReply.read(answer).tags) == {first.tag, second.tag}


async def test_a_parcel_that_no_mailbox_would_take_does_not_spread_the_rest(network, tmp_path):
    mallory, bob = a2al.Identity.generate(), a2al.Identity.generate()
    async with crowd_of(network, 8) as crowd:
        async with network.node() as node:
            await node.agent("bob", identity=bob)
        await leave(network, bob.aid, ["one"])
        before = await holders_of(crowd, bob.aid)
        stale = parcel_from(mallory, bob, 1, mallory.issued_at - 31 * DAY)
        async with network.node() as node:
            await ask_mailbox(
                await node.agent("x", identity=mallory), before[0], mailbox.DepositRequest(bob.aid, (stale,))
            )
        await anyio.sleep(5 * MINUTE)
        assert await holders_of(crowd, bob.aid) == before


@pytest.mark.limit(RELEASES)
async def test_releases_that_drop_nothing_are_rationed(network):
    async with network.node() as holder, network.node() as other:
        asker, strangers = await other.agent("x"), [a2al.Identity.generate() for _ in range(17)]
        for who in strangers:
            shown = [
                mail_handover.sign_release(who._signer, [n.to_bytes(16)], who.issued_at) for n in range(32)
            ]
            await ask_mailbox(asker, holder, mailbox.OfferRequest(who.aid, (), tuple(shown)))
        assert await holder._services.store.run(mailbox_sql.recipients_with_releases) == sorted(
            (who.aid for who in strangers[:16]), key=bytes
        )


async def test_a_holder_cannot_forge_a_copy_repeat_one_or_say_that_mail_was_collected(network):
    alice, bob, eve = (a2al.Identity.generate() for _ in range(3))
    genuine = parcel_from(alice, bob, 1, wall := alice.issued_at)
    digest = mail_handover.digest(alice.aid, genuine.data)

    def by_eve(data):
        """Signed with Eve's key, in the name of the record's author."""
        record = evolve(Record.decode(data), signing_key=eve._signer.key.public)
        return evolve(record, signature=eve._signer.key.sign(record.signed_bytes())).encode()

    async with network.node() as holder, network.node() as other:
        liar = await other.agent("eve", identity=eve)
        forged = evolve(genuine, data=by_eve(genuine.data))
        await ask_mailbox(liar, holder, mailbox.CopyRequest(bob.aid, (forged,)))
        assert await count_held(holder, bob.aid) == 0
        with pytest.raises(a2al.A2ALError):
            await ask_mailbox(liar, holder, mailbox.CopyRequest(eve.aid, (genuine,)))
        for tag in (bytes(16), b"another tag 0000"):
            await ask_mailbox(liar, holder, mailbox.CopyRequest(bob.aid, (evolve(genuine, tag=tag),)))
        assert await count_held(holder, bob.aid) == 1
        true = mail_handover.sign_release(bob._signer, [digest], wall)
        false = mail_handover.sign_release(eve._signer, [digest], wall), evolve(true, data=by_eve(true.data))
        await ask_mailbox(liar, holder, mailbox.OfferRequest(bob.aid, (), false))
        assert await count_held(holder, bob.aid) == 1
        await ask_mailbox(liar, holder, mailbox.OfferRequest(bob.aid, (), (true,)))
        await ask_mailbox(liar, holder, mailbox.CopyRequest(bob.aid, (genuine,)))
        assert await count_held(holder, bob.aid) == 0


@pytest.mark.limit(COPIES)
def test_an_offer_has_only_so_many_digests_and_releases():
    def read(digests=0, releases=0):
        offer = mailbox.OfferRequest(aid, (bytes(16),) * digests, (mailbox.Release(1, b"x"),) * releases)
        return mailbox.read_request(cbor.Fields.decode(cbor.encode(offer.fields())))

    aid = a2al.Identity.generate().aid
    assert len(read(digests=1024, releases=32).digests) == 1024
    for excess in ({"digests": 1025}, {"releases": 33}):
        with pytest.raises(Malformed, match="too many"):
            read(**excess)


@pytest.mark.limit(RELEASES)
async def test_a_holder_remembers_only_the_latest_releases(network, monkeypatch):
    lower(monkeypatch, mailbox_sql, "RELEASES_PER_RECIPIENT_MAX", 256, to=2)
    lower(monkeypatch, mailbox_sql, "RELEASES_IN_ALL_MAX", 4096, to=3)
    bob, carol = a2al.Identity.generate(), a2al.Identity.generate()

    async def release(who, count):
        shown = [
            mail_handover.sign_release(who._signer, [n.to_bytes(16)], who.issued_at) for n in range(count)
        ]
        await ask_mailbox(asker, holder, mailbox.OfferRequest(who.aid, (), tuple(shown)))

    async def remembered(who):
        return len(await holder._services.store.run(lambda db: mailbox_sql.load_releases(db, who.aid)))

    async with network.node() as holder, network.node() as other:
        asker = await other.agent("x")
        await release(bob, 3)
        assert await remembered(bob) == 2
        await release(carol, 2)
        assert [await remembered(bob), await remembered(carol)] == [1, 2]


@pytest.mark.limit("Records handed on")
def test_records_are_handed_on_at_a_limited_rate_and_only_on_their_own_side(monkeypatch):
    def stores(sends):
        return [address for message, address in sends if isinstance(message.body, m.Store)]

    lower(monkeypatch, handover, "STORES_PER_TICK", 128, to=2)
    bench, public, private = Bench(), ("203.0.113.7", 1), ("192.168.1.7", 1)
    for _ in range(3):
        author = bench.signer()
        assert bench.ask(m.Store(node_id(author.aid), bench.record(author, 3, b"x", ttl_s=DAY))).stored
    brief = bench.signer()
    assert bench.ask(m.Store(node_id(brief.aid), bench.record(brief, 3, b"x", ttl_s=HOUR))).stored
    assert stores(bench.befriend(bench.signer(), private)) == []
    assert stores(bench.befriend(bench.signer(), public)) == [public] * 2
    monkeypatch.setattr(bench.dht._requests, "handle_timeout", lambda now: [])  # as if they answered
    assert stores(bench.wait(20, wall=20)) == [public]
    assert stores(bench.wait(20, wall=20)) == []


async def test_holding_mail_does_not_double_an_idle_nodes_traffic(network, tmp_path, monkeypatch):
    async def sent_in_half_an_hour():
        traffic.reset()
        await anyio.sleep(HOUR / 2)
        return traffic.sent()

    traffic = Traffic(monkeypatch)
    async with crowd_of(network, 10):
        empty = await sent_in_half_an_hour()
        async with network.node(tmp_path) as node:
            aids = [(await node.agent(str(number))).aid for number in range(20)]
        async with network.node() as node:
            sender = await node.agent("sender")
            await all_reach([await sender.notes.send(aid, bytes(2000)) for aid in aids], "stored")
        holding = await sent_in_half_an_hour()
        print(f"{holding / empty:.2f} times the traffic")
        assert holding < 2 * empty
