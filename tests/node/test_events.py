"""Events: typed, durable and bounded."""

import anyio
import pytest

import a2al
from a2al._runtime import events as stored_events
from tests.support.agents import pair
from tests.support.limits import lower
from tests.support.messages import all_reach, befriend, past_events


async def test_what_each_side_hears(network):
    async with pair(network) as (alice, bob):
        await befriend(alice, bob)
        note = await alice.notes.send(bob.aid, "note")
        await all_reach(chat := [await alice.chat(bob.aid).send(text) for text in "ab"])
        first, second = (line.position for line in await bob.chat(alice.aid).read())
        assert await past_events(bob) == [
            a2al.ContactChanged(1, alice.aid, "in_pending"),
            a2al.ContactRequested(2, alice.aid, "", 1),
            a2al.ContactChanged(3, alice.aid, "mutual"),
            a2al.NoteReceived(4, alice.aid, note.id, "direct"),
            a2al.ChatReceived(5, alice.aid, chat[0].id, first),
            a2al.ChatUnread(6, alice.aid, 1),
            a2al.ChatReceived(7, alice.aid, chat[1].id, second),
        ]
        assert await past_events(alice, after=1) == [
            a2al.ContactChanged(2, bob.aid, "mutual"),
            *(
                a2al.DeliveryChanged(n, bob.aid, one.id, "delivered", "")
                for n, one in enumerate([note, *chat], 3)
            ),
        ]


async def test_a_listener_starts_at_the_call_and_can_resume_after_a_restart(network, tmp_path):
    peers = [a2al.Identity.generate().aid for _ in range(3)]
    async with network.node(tmp_path) as node:
        await (agent := await node.agent("a")).contacts.block(peers[0])
        events = agent.events()
        for peer in peers[1:]:
            await agent.contacts.block(peer)
        match await anext(events):
            case a2al.ContactChanged(seq, peer, a2al.ContactState.BLOCKED):
                assert (seq, peer) == (2, peers[1])
            case other:
                pytest.fail(f"{other} came")
    async with network.node(tmp_path) as node:
        agent = await node.agent("a")
        assert await past_events(agent, after=seq) == [a2al.ContactChanged(3, peers[2], "blocked")]
        assert await past_events(agent, after=99) == [a2al.EventsTruncated(3, 0)]
        events = agent.events()
    assert [event async for event in events] == []


@pytest.mark.anyio
@pytest.mark.limit("Events")
@pytest.mark.slow
async def test_a_slow_listener_holds_nothing_up_and_is_told_what_it_missed(monkeypatch):
    lower(monkeypatch, stored_events, "KEPT", 10_000, to=1000)
    async with pair() as (alice, bob):
        events = bob.events()
        await alice.notes.send(bob.aid, "first")
        assert (await anext(events)).seq == 1
        for _ in range(2100):
            last = await alice.notes.send(bob.aid, b"")
        await last.wait()
        gap = await anext(events)
        assert gap == a2al.EventsTruncated(gap.seq, gap.seq - 1)
        with anyio.fail_after(30):
            rest = [(await anext(events)).seq for _ in range(2101 - gap.seq)]
        assert rest == list(range(gap.seq + 1, 2102))
        assert 1000 <= len(rest) < 2000
