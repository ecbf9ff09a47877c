"""Nodes that are left alone for weeks stay reachable, and do not grow."""

import gc
from collections import deque

import anyio
import pytest

from tests.support.agents import open_agent

HOUR_S = 3600
SLACK = {"objects": 1500, "members": 5000, "pages": 2}  # as timers and caches come and go


async def weigh(*nodes):
    """Python's objects, what its containers hold, and the pages of the databases."""
    stores = [node._services.store for node in nodes]
    pages = [await store.run(lambda db: db.execute("PRAGMA page_count").fetchone()[0]) for store in stores]
    gc.collect()
    objects = gc.get_objects()
    loose = {
        id(one): one for one in gc.get_referents(*objects) if type(one) is dict and not gc.is_tracked(one)
    }
    containers = [one for one in objects if issubclass(type(one), list | dict | set | deque)]
    return {
        "objects": len(objects),
        "members": sum(map(len, [*containers, *loose.values()])),
        "pages": sum(pages),
    }


@pytest.mark.scaled
@pytest.mark.timeout(7200)
@pytest.mark.slow
async def test_idle_nodes_stay_reachable_and_flat(network, scale, tmp_path):
    async with (
        network.node(tmp_path / "near") as near,
        network.node(tmp_path / "far", nat="port-restricted") as far,
    ):
        bob, alice = await open_agent(far), await near.agent("alice")
        await bob.advertise("demo.idle")
        await alice.contacts.add(await bob.contacts.invite())
        await (room := await alice.rooms.create("Idle")).invite(bob.aid)
        theirs = await bob.rooms.join((await bob.inbox.receive()).room_link)
        weights = []
        for _ in range(3):
            await anyio.sleep(scale(0.6, 240) * HOUR_S)
            weights.append(await weigh(near, far))
        print(weights)
        async with network.node(nat="restricted") as newcomer:
            carol = await newcomer.agent("carol")
            assert [listing.aid for listing in await carol.discover("demo.idle")] == [bob.aid]
            assert (await carol.fetch(bob.aid, "/")).is_success
        with anyio.fail_after(60):
            await (await alice.chat(bob.aid).send("still there?")).wait()
            await room.append("still here")
            assert (await anext(theirs.follow(kind="msg"))).text == "still here"
    assert [name for name, slack in SLACK.items() if weights[2][name] > weights[1][name] + slack] == []
