"""A recipient's word that a message is dead is final, and nobody else's counts."""

import anyio
import pytest

import a2al
from a2al._runtime.messages import outcomes, transactions
from a2al._runtime.messages.outcomes import report_outcome
from a2al.core.messages.letters import LetterReceipt, LetterVerdict
from a2al.core.messages.outcomes import REASON_MAX
from tests.support.agents import nodes, pair
from tests.support.limits import lower
from tests.support.messages import all_reach, past_events, statuses


async def report_dead(agent, peer, id, reason="its handler kept failing"):
    store = agent._services.messaging.store
    await store.run(lambda tx: report_outcome(tx, peer.aid, id, a2al.DeliveryStatus.DEAD, reason))


async def test_a_waiting_ask_raises_and_a_later_answer_still_arrives(network):
    async def set_aside():
        taken.append(await bob.inbox.receive())
        await anyio.sleep(1)
        await report_dead(bob, alice, taken[0].id)

    taken = []
    async with pair(network) as (alice, bob), anyio.create_task_group() as group:
        group.start_soon(set_aside)
        with pytest.raises(a2al.DeliveryFailed, match="is dead: its handler kept failing"):
            await alice.notes.ask(bob.aid, "job", timeout=30)
        late = [LetterReceipt(taken[0].id, LetterVerdict.TAKEN)]
        await alice._services.messaging.store.run(lambda tx: transactions.apply_receipts(tx, bob.aid, late))
        changes = [event for event in await past_events(alice) if isinstance(event, a2al.DeliveryChanged)]
        assert [event.status for event in changes] == ["delivered", "dead"]
        await taken[0].reply("revived")
        assert (await alice.inbox.receive(timeout=30)).text == "revived"


@pytest.mark.limit("The reason in an outcome")
async def test_only_the_recipient_is_believed_and_its_reason_is_cut(network):
    async with pair(network) as (alice, bob), network.node() as node:
        eve = await node.agent("eve")
        await (await alice.notes.send(eve.aid, "hello")).wait()
        await (delivery := await alice.notes.send(bob.aid, "job")).wait()
        await report_dead(eve, alice, delivery.id)
        await (await eve.notes.send(alice.aid, "behind the outcome")).wait()
        assert await delivery.status() == "delivered"
        await report_dead(bob, alice, delivery.id, "x\n" * 5000)
        with pytest.raises(a2al.DeliveryFailed) as raised:
            await alice.inbox.receive(reply_to=delivery.id, timeout=30)
        assert raised.value.reason == "x " * (REASON_MAX // 2)


@pytest.mark.slow
@pytest.mark.limit("Outcomes waiting")
@pytest.mark.parametrize(("name", "shipped"), [("WAITING_PER_PEER_MAX", 20_000), ("WAITING_MAX", 100_000)])
async def test_notes_that_expire_unread_cannot_fill_the_outbox(network, monkeypatch, name, shipped):
    lower(monkeypatch, outcomes, name, shipped, 2)
    async with nodes(network, 2) as (near, far):
        alice, bob = await near.agent("alice"), await far.agent("bob")
        for _ in range(2):  # since those that have been sent no longer count
            jobs = [await alice.notes.send(bob.aid, "job", ttl=10 + number // 3) for number in range(4)]
            await all_reach(jobs)
            network.partition(near)
            await anyio.sleep(20)
            network.heal()
            await anyio.sleep(120)
            assert await statuses(jobs) == ["expired", "expired", "delivered", "delivered"]
