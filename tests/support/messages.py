"""Steps that many tests of messages share."""

import time
from contextlib import contextmanager

import anyio
from attrs import evolve

import a2al
from a2al._base.environment import current_environment

DAY = 24 * 3600
CONFIRMED_S = 3  # after a node with peers opens, by when they have confirmed its clock


async def befriend(asker, asked):
    await asker.contacts.request(asked.aid)
    await reaches(asked, asker.aid, "in_pending")
    await asked.contacts.accept(asker.aid)
    await reaches(asker, asked.aid, "mutual")


async def contact_state(agent, peer):
    return next((one.state for one in await agent.contacts.list() if one.aid == a2al.AID(peer)), "none")


async def reaches(agent, peer, state, timeout=30):
    """Wait until the peer is a contact of the agent in that state."""
    events = agent.events()
    with anyio.fail_after(timeout):
        while await contact_state(agent, peer) != state:
            await anext(events)


async def collect(agent, count, timeout=30):
    """Take that many messages and finish them."""
    messages = []
    for _ in range(count):
        messages.append(await agent.inbox.receive(timeout=timeout))
        await messages[-1].done()
    return messages


async def texts(agent, count, timeout=30):
    return [message.text for message in await collect(agent, count, timeout)]


async def all_reach(deliveries, status="delivered", timeout=30):
    for delivery in deliveries:
        await delivery.wait(until=status, timeout=timeout)


async def statuses(deliveries):
    return [await delivery.status() for delivery in deliveries]


async def past_events(agent, after=0):
    """In virtual time: the events that are kept."""
    events = []
    with anyio.move_on_after(0.001):
        async for event in agent.events(after):
            events.append(event)
    return events


async def sleeper(network, data_dir, name="bob"):
    """The AID of an agent that has been published and has gone."""
    async with network.node(data_dir) as node:
        return (await node.agent(name)).aid


@contextmanager
def clock_at(wall):
    """Nodes made in this block have a clock that runs on from then."""
    offset = wall - time.time()
    token = current_environment.set(evolve(current_environment.get(), wall=lambda: time.time() + offset))
    try:
        yield
    finally:
        current_environment.reset(token)
