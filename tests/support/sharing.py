"""Shared nodes whose processes are all in this one, which their locks and sockets cannot tell apart."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio

from tests.support.agents import local_node, open_agent


async def crash(node):
    """End a node that `open` has opened at once, with no handover, as the end of its process would."""
    with anyio.CancelScope() as scope:
        scope.cancel()
        await node.aclose()


def client_of(node):
    return node._running._client


def lose_answers(owner):
    """Keep the owner's frames from the last process to join, as if it had died first. Return their list."""
    *_, session = client_of(owner).owner._sessions
    lost = []
    session.link.send_now = lost.append
    return lost


@asynccontextmanager
async def shared_stage(folder, processes=2, network=None, **options):
    """A node `far` with the open agent `bob`, and a shared node. `nodes[0]` is its owner.

    `join` adds a process. Each of `mes` is the same agent, in one of the processes.
    """

    async def join(**more):
        given = {"shared": True, **options, **more}
        node = (
            network.node(folder, **given) if network else local_node(folder, bootstrap=far.address, **given)
        )
        stage.nodes.append(await node.open())
        stage.mes.append(await node.agent("me"))
        return stage.mes[-1]

    async with network.node() if network else local_node() as far:
        stage = SimpleNamespace(far=far, bob=await open_agent(far), nodes=[], mes=[], join=join)
        try:
            for _ in range(processes):
                await join()
            await stage.mes[0].access.allow(stage.bob.aid)
            yield stage
        finally:
            for node in reversed(stage.nodes):
                await crash(node)
