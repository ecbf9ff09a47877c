"""Steps that the tests of `Inbox.consume` share."""

from contextlib import asynccontextmanager
from functools import partial

import anyio

import a2al
from a2al._base.concurrency import open_tasks


@asynccontextmanager
async def consuming(agent, handler, **options):
    """Run `consume` for the length of a block, and then cancel it."""
    async with open_tasks() as tasks:
        tasks.start(partial(agent.inbox.consume, handler, **options))
        yield


async def states(agent):
    return {message.text: message.state for message in await agent.inbox.list()}


async def leave_jobs(agent, *texts):
    """Put notes in an agent's inbox, from itself. Return their deliveries."""
    deliveries = [await agent.notes.send(agent.aid, text) for text in texts]
    await deliveries[-1].wait(timeout=30)
    return deliveries


class _GoneInbox:
    def __getattr__(self, name):
        raise a2al.NodeClosed("The process has died.")


def kill_handlers(agent):
    """End every call of `consume` in the agent's process as its death would: the store is told nothing."""
    for call in agent.inbox._consumers._calls:
        call._inbox = _GoneInbox()
        call.cancel()


async def crash_in_handler(agent):
    kill_handlers(agent)
    await anyio.sleep_forever()
