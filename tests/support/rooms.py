"""Steps that many tests of rooms share."""

import anyio

from tests.support.agents import until


async def admit(room, agent):
    """Invite the agent, and have it join by the note that it gets."""
    await room.invite(agent.aid)
    invitation = await agent.inbox.receive(timeout=30)
    await invitation.done()
    return await agent.rooms.join(invitation.room_link)


async def team(agents, title="Team"):
    """Each agent's replica of a room that the first makes, once all know of all."""
    first = await agents[0].rooms.create(title)
    rooms = [first, *[await admit(first, agent) for agent in agents[1:]]]
    await agreed(rooms)
    return rooms


async def agents_on(nodes):
    return [await node.agent(f"agent {number}") for number, node in enumerate(nodes)]


async def said(room, **filters):
    return [entry.text for entry in await room.read(kind="msg", **filters)]


async def hears(room, text, timeout=30):
    with anyio.fail_after(timeout):
        async for entry in room.follow(after=0):
            if entry.text == text:
                return entry
    raise AssertionError("the room has closed")


async def agreed(rooms, timeout=60):
    """Wait until the replicas show the same entries and members."""

    async def are_alike():
        counts = {(await room.status()).entries for room in rooms}
        views = [await view(room) for room in rooms] if len(counts) == 1 else [None]
        return views[0] and all(one == views[0] for one in views)

    async def view(room):
        return [entry.id for entry in await room.read(canonical=True)], await room.members()

    await until(are_alike, timeout)
