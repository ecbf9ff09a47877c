"""Sending notes: the outbox, and what a status means."""

import logging

import anyio
import pytest

import a2al
from tests.support.agents import elsewhere, nodes, pair
from tests.support.messages import DAY, all_reach, collect, past_events, sleeper, statuses, texts


async def test_a_note_arrives_with_its_senders_id_and_is_then_delivered(network):
    async with pair(network) as (alice, bob):
        delivery = await alice.notes.send(bob.aid, "héllo")
        message = await bob.inbox.receive()
        assert (message.id, message.sender, message.channel) == (delivery.id, alice.aid, "note")
        assert (message.body, message.text, message.type, message.reply_to) == (
            b"h\xc3\xa9llo",
            "héllo",
            3,
            None,
        )
        assert await delivery.wait() is a2al.DeliveryStatus.DELIVERED
        assert await delivery.wait(until="stored") == "delivered"
        assert (delivery.peer, await alice.outbox()) == (bob.aid, [])


@pytest.mark.anyio
async def test_notes_of_every_size_cross_real_sockets_in_order():
    bodies = [bytes([size % 251]) * size for size in (0, 1, 389, 390, 65_536, 65_536, 65_536, 7)]
    async with pair() as (alice, bob):
        await all_reach([await alice.notes.send(str(bob.aid), body, type=200) for body in bodies])
        assert [(one.body, one.type) for one in await collect(bob, len(bodies))] == [(b, 200) for b in bodies]


async def test_agents_of_one_node_need_no_network_and_one_may_write_to_itself(network):
    async with network.node() as node:
        alice, bob = await node.agent("alice"), await node.agent("bob")
        sent = [await alice.notes.send(peer.aid, peer.name) for peer in (bob, alice)]
        assert (await texts(bob, 1), await texts(alice, 1)) == (["bob"], ["alice"])
        await all_reach(sent)


@pytest.mark.slow
async def test_a_send_to_an_unknown_peer_returns_at_once_and_arrives_when_it_shows_up(network):
    identity = a2al.Identity.generate()
    async with nodes(network, 3) as (home, away, _):
        alice = await home.agent("alice")
        before = anyio.current_time()
        delivery = await alice.notes.send(identity.aid, "early")
        assert anyio.current_time() == before
        with pytest.raises(TimeoutError, match="is queued after 3000 s, and stays in the outbox"):
            await delivery.wait(until="stored", timeout=3000)
        assert await alice.outbox() == [delivery]
        bob = await away.agent("bob", identity=identity)
        assert await texts(bob, 1, timeout=2) == ["early"]
        await delivery.wait(timeout=1)


async def test_the_outbox_outlives_its_node_and_keeps_its_order(network, tmp_path, caplog):
    identity = a2al.Identity.generate()
    async with network.node() as far:
        async with network.node(tmp_path) as node:
            alice = await node.agent("alice")
            ids = [(await alice.notes.send(identity.aid, str(n))).id for n in range(300)]
        assert f"300 messages still queued: kept in {tmp_path}" in caplog.text
        bob = await far.agent("bob", identity=identity)
        async with network.node(tmp_path) as node:
            assert [message.id for message in await collect(bob, 300)] == ids
            assert await (await (await node.agent("alice")).delivery(ids[-1])).wait() == "delivered"


async def test_a_node_with_no_folder_warns_of_what_it_loses_and_only_of_that(network, caplog):
    caplog.set_level(logging.WARNING)
    async with network.node() as far:
        bob = await far.agent("bob")
        async with network.node() as node:
            await (await node.agent("alice")).notes.send(bob.aid, "sent on the way out")
        assert (await texts(bob, 1, timeout=0), caplog.text) == (["sent on the way out"], "")
        with pytest.raises(ZeroDivisionError):
            async with network.node() as node:
                await (await node.agent("alice")).notes.send(a2al.Identity.generate().aid, "to nobody")
                raise ZeroDivisionError
        assert "1 message still queued: lost" in caplog.text


@pytest.mark.parametrize("loss", [0.1, 0.3])
@pytest.mark.slow
async def test_a_lossy_network_with_outages_neither_repeats_nor_reorders(network, loss):
    async with nodes(network, 6) as (home, away, *_):
        alice, bob = await home.agent("alice"), await away.agent("bob")
        network.loss, network.delay_s, network.jitter_s, sent = loss, 0.02, 0.05, []
        for number in range(120):
            sent.append(await alice.notes.send(bob.aid, f"{number}:" + "x" * (number % 3 * 500)))
            await anyio.sleep(0.3)
            if number % 20 == 0:
                network.partition(away) if number % 40 else network.heal()
        network.heal()
        await all_reach(sent, timeout=1000)
        assert [message.id for message in await bob.inbox.list()] == [delivery.id for delivery in sent]


async def test_a_peer_that_is_cut_off_holds_up_no_other(network):
    async with nodes(network, 3) as (home, cut, other):
        alice, bob, carol = await home.agent("alice"), await cut.agent("bob"), await other.agent("carol")
        network.partition(cut)
        await alice.notes.send(bob.aid, "stuck")
        await (await alice.notes.send(carol.aid, "free")).wait(timeout=0.1)


@pytest.mark.limit("Time in the outbox")
@pytest.mark.slow
async def test_a_note_expires_after_a_week_and_says_so(network):
    async with network.node() as node:
        alice = await node.agent("alice")
        delivery, start = await alice.notes.send(a2al.Identity.generate().aid, "x"), anyio.current_time()
        with pytest.raises(a2al.DeliveryFailed, match=r"has expired: .* 7 days") as failure:
            await delivery.wait()
        assert 7 * DAY <= anyio.current_time() - start <= 7 * DAY + 600
        assert (failure.value.peer, await delivery.status(), await alice.outbox()) == (
            delivery.peer,
            "expired",
            [],
        )


@pytest.mark.parametrize("how", ["block", "deny"])
async def test_a_note_that_the_recipient_refuses_has_failed(network, how):
    async with pair(network) as (alice, bob):
        await (bob.contacts.block if how == "block" else bob.access.deny)(alice.aid)
        with pytest.raises(a2al.DeliveryFailed, match="takes nothing from this agent"):
            await (await alice.notes.send(bob.aid, "let me in")).wait()
        assert await bob.inbox.list() == []


@pytest.mark.slow
async def test_only_the_recipients_word_makes_a_note_delivered(network, tmp_path):
    async with nodes(network, 4) as (home, *_):
        alice, bob = await home.agent("alice"), await sleeper(network, tmp_path)
        delivery = await alice.notes.send(bob, "wake up")
        assert await delivery.wait(until="stored", timeout=5) == "stored"
        await anyio.sleep(3600)
        assert await statuses(await alice.outbox()) == ["stored"]
        async with network.node(tmp_path):
            await delivery.wait(timeout=2)
        changes = [event.status for event in await past_events(alice)]
        assert changes == ["stored", "delivered"]


async def test_a_peer_that_was_killed_gets_the_next_note_soon_after_it_is_back(network, tmp_path):
    async with network.node() as home:
        alice = await home.agent("alice")
        async with elsewhere(network, tmp_path) as (far, close):
            bob = await far.agent("bob")
            await (await alice.notes.send(bob.aid, "before")).wait()
            network.partition(far)  # so that its goodbye is lost
            await close()
        network.heal()
        async with network.node(tmp_path, port=5000) as far:
            bob = await far.agent("bob")
            await (await alice.notes.send(bob.aid, "after")).wait(timeout=2)
            assert await texts(bob, 2) == ["before", "after"]


@pytest.mark.limit("Note; chat message")
async def test_an_oversized_message_raises_and_stores_nothing(network):
    async with pair(network) as (alice, bob):
        await alice.contacts.request(bob.aid)
        before = await past_events(alice)
        with pytest.raises(a2al.TooLarge) as error:
            await alice.notes.send(bob.aid, bytes(65_537))
        assert (error.value.size, error.value.limit) == (65_537, 65_536)
        for text in ("x" * 16_301, "\n" * 8_151, "é" * 8_151):
            with pytest.raises(a2al.TooLarge):
                await alice.chat(bob.aid).send(text)
        assert (await alice.outbox(), await alice.chat(bob.aid).read()) == ([], [])
        assert await past_events(alice) == before


async def test_bad_arguments_say_what_is_wrong(network):
    async with pair(network) as (alice, bob):
        delivery = await alice.notes.send(bob.aid, "x")
        for call, error, words in [
            (lambda: alice.notes.send("nobody", "x"), a2al.InvalidAID, "nobody"),
            (lambda: alice.notes.send(bob.aid, {"a": 1}), TypeError, "`json=`"),
            (lambda: alice.notes.send(bob.aid, "x", type=4), ValueError, "carry chat"),
            (lambda: alice.notes.send(bob.aid, "x", type=256), ValueError, "type"),
            (lambda: alice.notes.send(bob.aid, "x", reply_to=delivery), TypeError, "`id`"),
            (lambda: alice.notes.send(bob.aid, "x", reply_to="7"), ValueError, "hex digits"),
            (lambda: alice.delivery("0" * 32), LookupError, "no record"),
            (lambda: delivery.wait(until="failed"), ValueError, "until"),
        ]:
            with pytest.raises(error, match=words):
                await call()
        assert await alice.delivery(f" {delivery.id.upper()}\n") == delivery


async def test_waits_end_when_the_node_closes_or_the_agent_is_removed(network):
    async def wait(delivery):
        with pytest.raises(a2al.NodeClosed):
            await delivery.wait()
        ended.append(delivery)

    ended, nobody = [], a2al.Identity.generate().aid
    async with anyio.create_task_group() as group, network.node() as node:
        for name in ("alice", "carol"):
            group.start_soon(wait, await (await node.agent(name)).notes.send(nobody, "x"))
        await node.remove_agent("alice")
        await anyio.sleep(1)
        assert len(ended) == 1
    assert len(ended) == 2


async def test_a_wait_that_runs_out_says_why(network):
    async with pair(network) as (alice, bob):
        astray = await alice.notes.send(a2al.Identity.generate().aid, "anyone?")
        with pytest.raises(TimeoutError, match=r"is queued .* At the last try: No record"):
            await astray.wait(until="stored", timeout=30)
        with pytest.raises(TimeoutError, match=r"The question is queued\. At the last try: No record"):
            await alice.inbox.receive(reply_to=astray.id, timeout=1)

        asked = await alice.notes.send(bob.aid, "well?")
        await (await bob.inbox.receive()).reply("yes")
        await alice.inbox.receive(reply_to=asked.id)
        with pytest.raises(TimeoutError, match=r"The question is delivered\.$"):
            await alice.inbox.receive(reply_to=asked.id, timeout=1)
