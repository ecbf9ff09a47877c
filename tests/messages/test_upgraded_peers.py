"""A peer that ran release 0.1.0 when it was last seen may have been upgraded since."""

import anyio
import pytest

import a2al
from a2al.core.messages.letters import LetterSupport
from tests.support.agents import nodes
from tests.support.jobs import consuming
from tests.support.messages import statuses, texts

pytestmark = pytest.mark.slow


async def as_release_left_it(node):
    """Have a node's folder say of every peer what release 0.1.0 wrote."""
    query = f"UPDATE correspondents SET takes_letters = {LetterSupport.BASIC:d}"
    await node._services.store.run(lambda db: db.execute(query).rowcount)


async def test_it_is_told_of_a_dead_job(network):
    async def fail(job):
        raise RuntimeError

    async with nodes(network, 2) as (near, far):
        alice, bob = await near.agent("alice"), await far.agent("bob")
        await (job := await alice.notes.send(bob.aid, "job")).wait()
        await as_release_left_it(far)
        async with consuming(bob, fail, max_attempts=1):
            with pytest.raises(a2al.DeliveryFailed, match="is dead"):
                await alice.inbox.receive(reply_to=job.id, timeout=30)


async def test_its_messages_wait_in_order_while_it_has_no_record(network, tmp_path):
    options = {"nat": "port-restricted"}
    async with (
        network.node() as seed,
        network.node(tmp_path / "alice", bootstrap=seed.address, **options) as near,
        network.node(tmp_path / "bob", bootstrap=seed.address, **options) as far,
    ):
        alice, bob = await near.agent("alice"), await far.agent("bob")
        await (old := await alice.notes.send(bob.aid, "old")).wait()
        await as_release_left_it(near)
    async with network.node() as seed, network.node(tmp_path / "alice", bootstrap=seed.address) as near:
        alice = await near.agent("alice")
        await (old := await alice.delivery(old.id)).cancel()
        sent = [
            await alice.notes.send(bob.aid, "first"),
            await alice.notes.send(bob.aid, "second", ttl=3600, headers={"a": "b"}),
            await alice.notes.send(bob.aid, "third"),
        ]
        await anyio.sleep(30)
        assert await statuses(sent) == ["stored", "queued", "queued"]
        async with network.node(tmp_path / "bob", bootstrap=seed.address) as far:
            bob = await far.agent("bob")
            await old.wait(until="cancelled", timeout=60)
            assert await texts(bob, 3, timeout=60) == ["first", "second", "third"]
