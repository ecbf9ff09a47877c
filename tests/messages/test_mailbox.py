"""Messages to an agent that is away, by way of our nodes' mailboxes."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import a2al
from a2al._net import rpc
from a2al._runtime.mailbox.server import MailboxServer
from a2al.core.addresses import parse_address
from a2al.core.messages import intake, mailbox
from tests.support.agents import elsewhere, nodes
from tests.support.messages import (
    CONFIRMED_S,
    DAY,
    all_reach,
    befriend,
    collect,
    past_events,
    reaches,
    sleeper,
    statuses,
    texts,
)

pytestmark = pytest.mark.slow


@asynccontextmanager
async def holders(network, folder, count=6):
    """Nodes on disk, which come back with what they held when this is entered again."""
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(network.node(folder / f"holder{n}")) for n in range(count)]


async def leave(network, peer, bodies, data_dir=None):
    """Send from a node that then goes, and return the ids."""
    async with network.node(data_dir) as node:
        alice = await node.agent("alice")
        sent = [await alice.notes.send(peer, body) for body in bodies]
        await all_reach(sent, "stored")
    return [delivery.id for delivery in sent]


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.glob("holder*/node.db*"))


@pytest.mark.scaled
async def test_fifty_notes_outlive_their_sender_and_a_restart_of_every_holder(network, tmp_path, scale):
    bodies = [f"for your eyes {number}".encode().ljust(1024) for number in range(50)]
    async with holders(network, tmp_path):
        bob = await sleeper(network, tmp_path / "bob")
        ids = await leave(network, bob, bodies)
    assert b"for your eyes" not in on_disk(tmp_path)
    async with holders(network, tmp_path):
        async with network.node(tmp_path / "bob") as node:
            messages = await collect(bob := await node.agent("bob"), 50, timeout=5)
            assert [(message.id, message.body) for message in messages] == list(zip(ids, bodies, strict=True))
            assert {event.source for event in await past_events(bob)} == {"mailbox"}
            await anyio.sleep(scale(600, 1800))
            assert await bob.inbox.list() == []
            identity = bob.identity
        async with network.node() as node:  # with no memory of them, so they would be taken again if held
            bob = await node.agent("bob", identity=identity)
            await anyio.sleep(60)
            assert await bob.inbox.list() == []


async def test_a_stranger_reaches_an_agent_in_its_seventh_day_away_and_the_note_waits_six_more(
    network, tmp_path
):
    async with holders(network, tmp_path, 3):
        bob = await sleeper(network, tmp_path / "bob")
    await anyio.sleep(7 * DAY - 60)
    async with holders(network, tmp_path, 3):
        await leave(network, bob, [largest := bytes(65_536)])
    await anyio.sleep(7 * DAY - 120)
    async with holders(network, tmp_path, 3), network.node(tmp_path / "bob") as node:
        assert (await (await node.agent("bob")).inbox.receive(timeout=5)).body == largest


async def test_holders_drop_a_note_after_a_week(network, tmp_path):
    async with holders(network, tmp_path, 3):
        await leave(network, await sleeper(network, tmp_path / "bob"), [bytes(60_000)])
        await anyio.sleep(CONFIRMED_S)
    await anyio.sleep(7 * DAY + 60)
    async with holders(network, tmp_path, 3):
        await anyio.sleep(CONFIRMED_S)
        async with network.node(tmp_path / "bob") as node:
            with pytest.raises(TimeoutError):
                await (await node.agent("bob")).inbox.receive(timeout=60)


async def test_two_agents_that_are_never_awake_together_converse_and_get_receipts(network, tmp_path):
    async with nodes(network, 5):
        bob = await sleeper(network, tmp_path / "bob")
        [id] = await leave(network, bob, ["question"], tmp_path / "alice")
        async with network.node(tmp_path / "bob") as node:
            question = await (await node.agent("bob")).inbox.receive(timeout=5)
            await question.reply("answer", done=True)
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            assert (await alice.inbox.receive(reply_to=id, timeout=5)).text == "answer"
            await (await alice.delivery(id)).wait(timeout=5)


async def test_a_request_and_chat_reach_a_sleeper_whose_sender_has_gone(network, tmp_path):
    async with nodes(network, 5):
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node(tmp_path / "alice") as node:
            alice = await node.agent("alice")
            await alice.contacts.request(bob)
        async with network.node(tmp_path / "bob") as node:
            await reaches(agent := await node.agent("bob"), alice.aid, "in_pending")
            await agent.contacts.accept(alice.aid)
            await all_reach([await agent.chat(alice.aid).send("é" * 8_000)], "stored")
        async with network.node(tmp_path / "alice") as node:
            [message] = await collect(await node.agent("alice"), 1)
            assert (message.channel, message.text) == ("chat", "é" * 8_000)


async def test_an_agent_that_is_awake_but_out_of_reach_is_told_of_its_mail_at_once(network):
    async with nodes(network, 6) as (home, away, *_):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        await befriend(alice, bob)
        await anyio.sleep(3000)  # so that its polls are far apart
        network.cut(home, away)
        for text in ("one", "two"):
            delivery = await alice.chat(bob.aid).send(text)
            assert await texts(bob, 1, timeout=2) == [text]
            await delivery.wait(timeout=3)


async def test_notes_are_stored_again_when_their_holders_are_lost(network, tmp_path):
    async with network.node() as home:
        alice = await home.agent("alice")
        async with nodes(network, 3):
            bob = await sleeper(network, tmp_path)
            sent = [await alice.notes.send(bob, f"{number}".ljust(1000)) for number in range(5)]
            await all_reach(sent, "stored")
        await anyio.sleep(600)
        async with nodes(network, 3):
            await anyio.sleep(60)
            network.partition(home)
            async with network.node(tmp_path) as node:
                messages = await collect(await node.agent("bob"), 5)
        assert [message.id for message in messages] == [delivery.id for delivery in sent]


async def test_a_note_opens_after_its_recipient_has_rotated_and_its_sender_too(network, tmp_path):
    async with nodes(network, 4) as (*others,), elsewhere(network, tmp_path / "bob") as (away, _):
        bob = await away.agent("bob")
        network.partition(away)
        async with network.node(tmp_path / "alice") as home:
            alice = await home.agent("alice")
            await all_reach([await alice.notes.send(bob.aid, "old keys".ljust(1000))], "stored")
            await anyio.sleep(5)
            await bob.rotate()
            network.partition(away, others)  # so that the note is not sealed and stored anew
            await alice.rotate()
        network.heal()
        assert (await texts(bob, 1, timeout=700))[0].strip() == "old keys"


async def test_one_recipient_cannot_collect_or_release_anothers_mail(network, tmp_path):
    async with nodes(network, 1) as (holder,):
        bob = await sleeper(network, tmp_path)
        await leave(network, bob, [bytes(1000)])
        async with network.node() as node:
            eve = await node.agent("eve")
            answer = await ask_mailbox(eve, holder, mailbox.CollectRequest(release=tuple(range(100))))
            assert mailbox.ParcelPage.read(answer).parcels == {}
        async with network.node(tmp_path) as node:
            assert len(await collect(await node.agent("bob"), 1)) == 1


@pytest.mark.parametrize(
    ("quota", "same"),
    [
        ("PAIR_BYTES_MAX", {"sender", "origin", "recipient"}),
        ("SENDER_BYTES_MAX", {"sender", "origin"}),
        ("ORIGIN_BYTES_MAX", {"origin"}),
        ("RECIPIENT_BYTES_MAX", {"recipient"}),
        ("MEMORY_BYTES_MAX", set()),
    ],
)
@pytest.mark.limit("Mail held for others, each message counted as at least 2 KiB")
async def test_each_quota_refuses_what_is_beyond_it_and_drops_nothing(network, monkeypatch, quota, same):
    """Two deposits of three parcels, alike in the ways given, meet a quota of four."""
    monkeypatch.setattr(mailbox, quota, 4 * mailbox.CHARGE_MIN_BYTES)
    parcels = tuple(mailbox.Parcel(bytes([number]) * 16, 3600, b"x") for number in range(9))
    first, second, third = (a2al.Identity.generate().aid for _ in range(3))
    async with nodes(network, 4) as (holder, one, two, three):

        async def held(agent, recipient, parcels):
            answer = await ask_mailbox(agent, holder, mailbox.DepositRequest(recipient, parcels))
            return len(mailbox.DepositReply.read(answer).tags)

        alice = await one.agent("alice")
        other = await (one if "origin" in same else two).agent("alice" if "sender" in same else "carol")
        assert await held(alice, first, parcels[:3]) == 3
        assert await held(other, first if "recipient" in same else second, parcels[3:6]) == (
            4 if len(same) == 3 else 1
        )
        assert await held(alice, first, ()) >= 3
        assert await held(await three.agent("dave"), third, parcels[6:]) == (3 if same else 0)


@pytest.mark.limit("Mail held for others, each message counted as at least 2 KiB")
async def test_what_a_mailbox_refuses_stays_queued_and_follows_in_order(network, tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox, "RECIPIENT_BYTES_MAX", 4 * mailbox.CHARGE_MIN_BYTES)
    async with nodes(network, 3) as (home, *_):
        alice, bob = await home.agent("alice"), await sleeper(network, tmp_path)
        sent = [await alice.notes.send(bob, str(number)) for number in range(10)]
        await anyio.sleep(60)
        assert await statuses(sent) == ["stored"] * 4 + ["queued"] * 6
        async with network.node(tmp_path) as away:
            network.cut(home, away)
            assert await texts(await away.agent("bob"), 10) == [str(number) for number in range(10)]


async def test_a_slow_mailbox_holds_up_no_other(network, monkeypatch):
    async def dawdle(self, request, *asker):
        if self._dht is not slow._services.dht:
            return await collect_honestly(self, request, *asker)
        await anyio.sleep(9)
        return mailbox.ParcelPage({request.after + 1: b"junk"}, next_bytes=4)

    collect_honestly = MailboxServer._collect
    monkeypatch.setattr(MailboxServer, "_collect", dawdle)
    async with nodes(network, 5) as (home, away, slow, *_):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        network.cut(home, away)
        for text in ("one", "two"):
            await alice.notes.send(bob.aid, text.ljust(1000))
            await collect(bob, 1, timeout=3)
            await anyio.sleep(20)


async def test_mail_that_does_not_fit_is_fetched_again_only_when_there_is_room(
    network, tmp_path, monkeypatch
):
    async def count(self, request, *asker):
        handed.extend((page := await collect_honestly(self, request, *asker)).parcels)
        return page

    handed, collect_honestly = [], MailboxServer._collect
    monkeypatch.setattr(MailboxServer, "_collect", count)
    monkeypatch.setattr(intake, "SENDER_BYTES_MAX", intake.charge(bytes(1000)))
    async with network.node():
        await leave(network, await sleeper(network, tmp_path), [bytes(1000)] * 3)
        async with network.node(tmp_path) as node:
            await anyio.sleep(600)
            assert len(handed) == 3
            await collect(await node.agent("bob"), 3, timeout=15)


async def ask_mailbox(agent, holder, request):
    """Say to a holder what the public API never would."""
    node, pool = await holder.status(), agent._services.messaging._delivery_network.pool
    fields, address = request.fields(), parse_address(holder.address)
    return await rpc.request(pool, agent.aid, node.aid, mailbox.MAGIC, fields, 2**20, address)
