"""Notes and chat with a live a2ald, in both directions."""

import time
from contextlib import AsyncExitStack

import anyio
import pytest

import a2al
from a2al.core import RecordType, node_id
from a2al.core.addresses import parse_address
from a2al.transports import Transport, UDPTransport
from tests.support.agents import local_node, until
from tests.support.daemon import Theirs, daemon_at, mixed
from tests.support.dht import records_at
from tests.support.messages import all_reach, collect, reaches, texts

pytestmark = [pytest.mark.anyio, pytest.mark.a2ald, pytest.mark.slow]


async def test_notes_both_ways_between_waking_agents():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        bodies = [b"", "héllo".encode(), bytes(389)]
        await all_reach([await ours.notes.send(theirs.aid, body) for body in bodies])
        assert sorted(await theirs.notes(3)) == sorted(bodies)
        assert {note["sender"] for note in theirs.polled} == {str(ours.aid)}
        await theirs.send_note(ours.aid, b"back", type=200)
        [message] = await collect(ours, 1)
        assert (message.body, message.type, message.sender) == (b"back", 200, a2al.AID(theirs.aid))
        await (await message.reply("answer")).wait(timeout=30)
        assert b"answer" in await theirs.notes(4)


async def test_a_note_too_large_for_a2ald_fails_with_the_reason_and_holds_up_nothing():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        large, small = [await ours.notes.send(theirs.aid, bytes(size)) for size in (390, 1)]
        with pytest.raises(
            a2al.DeliveryFailed, match="390 bytes, and the recipient runs a2ald, which takes 389"
        ):
            await large.wait(timeout=30)
        await small.wait(timeout=30)
        assert (await large.status(), await theirs.notes(1)) == ("failed", [bytes(1)])


async def test_a2ald_takes_json_and_is_sent_no_message_with_headers():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        with_headers = await ours.notes.send(theirs.aid, "job", headers={"priority": "high"})
        with pytest.raises(a2al.DeliveryFailed, match=r"headers.*runs a2ald"):
            await with_headers.wait(timeout=30)
        await (await ours.notes.send(theirs.aid, json={"add": [20, 22]})).wait(timeout=30)
        assert await theirs.notes(1) == [b'{"add":[20,22]}']


async def test_a2ald_gets_no_ttl_and_confirms_no_cancel():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        timed = await ours.notes.send(theirs.aid, "timed", ttl=60)
        with pytest.raises(a2al.DeliveryFailed, match="`ttl`, and the recipient runs a2ald"):
            await timed.wait(timeout=30)
        await (plain := await ours.notes.send(theirs.aid, "plain")).wait(timeout=30)
        await plain.cancel()
        with pytest.raises(a2al.NotCancelled, match="runs a2ald, which cannot cancel"):
            await plain.wait(until="cancelled", timeout=30)
        assert (await plain.status(), await theirs.notes(1)) == ("delivered", [b"plain"])


@pytest.mark.parametrize("holder", ["ours", "theirs"])
async def test_a_sleeping_a2ald_gets_a_note_whose_sender_has_gone(holder):
    async with local_node() if holder == "ours" else daemon_at() as seed:
        async with local_node(bootstrap=seed.address) as node:
            ours = await node.agent("ours")
            async with daemon_at(seed.address) as daemon:
                keys = await daemon.rest("POST", "/identity/generate")
                key = node_id(a2al.AID(await daemon.agent(keys=keys)))
                await until(lambda: records_at(seed.address, key, RecordType.ENDPOINT))
            small, large = [await ours.notes.send(keys["aid"], body) for body in (b"wake up", bytes(390))]
            assert await small.wait(until="stored", timeout=30) == "stored"
            with pytest.raises(a2al.DeliveryFailed, match="runs a2ald"):
                await large.wait(timeout=30)
        async with daemon_at(seed.address) as daemon:
            assert await (await Theirs.on(daemon, keys=keys)).notes(1) == [b"wake up"]


@pytest.mark.parametrize("holder", ["ours", "theirs"])
async def test_we_wake_to_a_note_from_an_a2ald_that_has_gone(holder, tmp_path):
    async with local_node() if holder == "ours" else daemon_at() as seed:
        async with local_node(tmp_path, bootstrap=seed.address) as node:
            ours = await node.agent("ours")
        async with daemon_at(seed.address) as daemon:
            await (await Theirs.on(daemon)).send_note(ours.aid, b"while you slept")
            await until(lambda: records_at(seed.address, node_id(ours.aid), RecordType.NOTE))
        async with local_node(tmp_path, bootstrap=seed.address) as node:
            assert await texts(await node.agent("ours"), 1) == ["while you slept"]


async def test_their_note_and_chat_come_again_to_an_agent_with_no_folder():
    identity = a2al.Identity.generate()
    async with mixed() as (holder, daemon):
        async with local_node(bootstrap=holder.address) as node:
            ours = await node.agent("ours", identity=identity)
            theirs = await Theirs.on(daemon, found_by=ours)
            await theirs.post("chat/request", ours)
            await ours.contacts.accept(theirs.aid)
            await theirs.lists(ours, "friends")
            await theirs.post("chat/send", ours, text="chat")
            await theirs.send_note(ours.aid, b"note")
            first = [await ours.inbox.receive(timeout=30) for _ in range(2)]
        async with local_node(bootstrap=holder.address) as node:
            again = await collect(await node.agent("ours", identity=identity), 2)
            assert again == first
            await (await again[0].reply("answer")).wait(timeout=30)


async def test_their_request_refused_and_then_accepted_and_chat_both_ways():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        for decide, outcome in [(ours.contacts.refuse, "none"), (ours.contacts.accept, "friends")]:
            await theirs.post("chat/request", ours, note="may I?")
            assert [(one.state, one.note) for one in await ours.contacts.list()] == [("in_pending", "may I?")]
            await decide(theirs.aid)
            await theirs.lists(ours, outcome)
        assert (await theirs.post("chat/send", ours, text='<é "x">'))["status"] == "sent"
        [message] = await collect(ours, 1)
        await (await message.reply(largest := "é" * 8_150)).wait(timeout=30)
        assert [entry["body"] for entry in await theirs.history(ours)] == [message.text, largest]
        await theirs.post("chat/remove", ours)
        await reaches(ours, theirs.aid, "none")
        assert [line.text for line in await ours.chat(theirs.aid).read()] == ['<é "x">', largest]


async def test_our_request_refused_and_then_accepted_and_blocks_both_ways():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        await ours.contacts.request(theirs.aid, note="é" * 80)
        await theirs.lists(ours, "in_pending")
        await theirs.post("chat/refuse", ours)
        await reaches(ours, theirs.aid, "none")
        await theirs.befriend(ours)
        await ours.contacts.block(theirs.aid)
        assert (await theirs.post("chat/send", ours, text="hello?"))["status"] == "local"
        assert await ours.inbox.list() == []
        await ours.contacts.unblock(theirs.aid)
        await ours.contacts.request(theirs.aid)
        await reaches(ours, theirs.aid, "mutual")
        await theirs.post("chat/block", ours)
        with pytest.raises(a2al.DeliveryFailed, match="does not have this agent as a contact"):
            await (await ours.chat(theirs.aid).send("hello?")).wait(timeout=30)


async def test_an_a2ald_user_redeems_our_invite_by_pasting_it_into_a_request():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        await theirs.post("chat/request", ours, note=await ours.contacts.invite(name="Go user"))
        assert [(one.name, one.state) for one in await ours.contacts.list()] == [("Go user", "mutual")]
        await theirs.lists(ours, "friends")


async def test_five_hundred_chat_messages_go_in_order_on_one_connection():
    """A leak of a2ald's stream credit would stall a connection, or replace it, at every hundredth."""

    def dialled():
        return {connection for connection in node._services.quic.machine.connections if connection.dialled}

    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        await theirs.befriend(ours)
        await (await ours.chat(theirs.aid).send("0")).wait(timeout=30)
        before, longest = dialled(), 0
        for number in range(1, 500):
            start = time.monotonic()
            await (await ours.chat(theirs.aid).send(str(number))).wait(timeout=30)
            longest = max(longest, time.monotonic() - start)
        print(f"The slowest of 500 took {1000 * longest:.0f} ms.")
        assert dialled() <= before
        assert [entry["body"] for entry in await theirs.history(ours)] == [str(n) for n in range(500)]


async def test_our_queue_drains_after_a2ald_restarts():
    async with mixed() as (node, daemon):
        ours = await node.agent("ours")
        theirs = await Theirs.on(daemon, found_by=ours)
        await theirs.befriend(ours)
        await daemon.stop()
        sent = [await ours.chat(theirs.aid).send(f"{number}".ljust(500, ".")) for number in range(5)]
        await daemon.restart(same_port=False)
        await theirs.post("publish")
        await all_reach(sent, timeout=60)
        assert [entry["body"][0] for entry in await theirs.history(ours)] == [*"01234"]


async def test_both_queues_drain_after_we_restart(tmp_path):
    async with daemon_at() as daemon:
        async with local_node(tmp_path, bootstrap=daemon.address) as node:
            ours = await node.agent("ours")
            theirs = await Theirs.on(daemon, found_by=ours)
            await theirs.befriend(ours)
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: theirs.post("chat/send", ours, text="theirs"))  # which blocks for long
            await until(lambda: theirs.history(ours))
            async with local_node(tmp_path, transport=Fenced(daemon.address)) as node:
                await (await node.agent("ours")).chat(theirs.aid).send("ours")
            async with local_node(tmp_path, bootstrap=daemon.address) as node:
                ours = await node.agent("ours")
                assert await texts(ours, 1, timeout=60) == ["theirs"]
                await all_reach(await ours.outbox())
                assert [entry["body"] for entry in await theirs.history(ours)] == ["theirs", "ours"]


class Fenced(Transport):
    """UDP that neither reaches nor hears the addresses in `barred`."""

    def __init__(self, *barred):
        self._udp, self.barred = UDPTransport(), set(map(parse_address, barred))

    def open(self, address):
        return self._udp.open(address)

    async def receive(self):
        return [run for run in await self._udp.receive() if run[1] not in self.barred]

    def send(self, datagrams, address):
        if address not in self.barred:
            self._udp.send(datagrams, address)


@pytest.mark.scaled
async def test_fifty_notes_with_only_a2ald_holders_and_no_direct_path(scale):
    async with AsyncExitStack() as stack:
        seeds = [(await stack.enter_async_context(daemon_at())).address]
        seeds += [(await stack.enter_async_context(daemon_at(*seeds))).address for _ in range(2)]
        away = await stack.enter_async_context(local_node(bootstrap=seeds))
        fence = Fenced(away.address)
        home = await stack.enter_async_context(local_node(bootstrap=seeds, transport=fence))
        alice, bob = await home.agent("alice"), await away.agent("bob")
        start = time.monotonic()
        sent = [await alice.notes.send(bob.aid, str(number).ljust(300)) for number in range(50)]
        await sent[2].wait(timeout=60)
        with anyio.move_on_after(scale(0, 300)):
            await sent[-1].wait()
        waiting = {delivery.id for delivery in await alice.outbox()}
        arrived = {message.id for message in await bob.inbox.list()}
        print(f"{len(arrived)} of 50 came by way of the holders in {time.monotonic() - start:.0f} s.")
        assert all(delivery.id in arrived | waiting for delivery in sent)
        fence.barred.clear()
        await all_reach(sent, timeout=60)
        assert [message.id for message in await bob.inbox.list()] == [delivery.id for delivery in sent]
