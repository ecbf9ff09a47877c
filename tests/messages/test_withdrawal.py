"""Holders drop the letters that their sender has given up, and nobody else's."""

import anyio
import pytest

from a2al._runtime.mailbox import mailbox_sql
from a2al.core.messages import handover
from tests.messages.test_handover import RELEASES, count_held, holders_of
from tests.messages.test_mailbox import ask_mailbox, leave
from tests.support.crowd import crowd_of
from tests.support.limits import lower
from tests.support.messages import all_reach, sleeper, texts

pytestmark = pytest.mark.slow


async def test_a_holder_that_was_away_is_told_by_the_others(network, tmp_path):
    async with crowd_of(network, 4, tmp_path) as crowd:
        bob = await sleeper(network, tmp_path / "bob")
        async with network.node() as node:
            alice = await node.agent("alice")
            await all_reach([await alice.notes.send(bob, "regretted") for _ in range(3)], "stored")
            await anyio.sleep(5)
            await crowd.kill(crowd.nodes[3])
            await alice.contacts.block(bob)
            await anyio.sleep(30)
        assert not await holders_of(crowd, bob)
        returned = await crowd.add(tmp_path / "3")
        assert await count_held(returned, bob) == 3
        await anyio.sleep(60)
        assert not await holders_of(crowd, bob)


async def test_a_withdrawal_that_could_not_be_made_is_made_in_the_next_run(network, tmp_path):
    async with crowd_of(network, 2) as crowd:
        bob = await sleeper(network, tmp_path / "bob")
        await leave(network, bob, ["regretted"], tmp_path / "alice")
        async with network.node(tmp_path / "alice") as node:
            network.partition(node)
            await (await node.agent("alice")).contacts.block(bob)
        network.heal()
        assert await holders_of(crowd, bob)
        async with network.node(tmp_path / "alice"):
            pass
        assert not await holders_of(crowd, bob)


@pytest.mark.limit(RELEASES)
async def test_a_stranger_withdraws_nothing_and_pushes_out_no_recipients_release(
    network, tmp_path, monkeypatch
):
    lower(monkeypatch, mailbox_sql, "RELEASES_PER_RECIPIENT_MAX", 256, 2)
    async with crowd_of(network, 1) as crowd:
        [first] = crowd.nodes
        run = first._services.store.run
        bob = await sleeper(network, tmp_path / "bob")
        await leave(network, bob, ["taken"])
        async with network.node(tmp_path / "bob") as node:
            await texts(await node.agent("bob"), 1)
            await anyio.sleep(1)
        before = await run(lambda db: mailbox_sql.load_releases(db, bob))
        await leave(network, bob, ["kept"])
        [listed] = await run(lambda db: mailbox_sql.list_parcels(db, bob, 0, 10, kept_too=True))
        second = await crowd.add()
        async with network.node() as node:
            eve = await node.agent("eve")
            for number in range(4):
                digests = [listed.digest, number.to_bytes(16)]
                [request] = handover.withdrawal_requests(
                    eve.identity._signer, bob, digests, node._services.clock.read().wall
                )
                for holder in (first, second):
                    await ask_mailbox(eve, holder, request)
        after = await run(lambda db: mailbox_sql.load_releases(db, bob))
        assert before and after[:-2] == before
        await crowd.close(first)
        async with network.node(tmp_path / "bob") as node:
            assert await texts(await node.agent("bob"), 1) == ["kept"]
