"""A host and three members, each on its own node, plan a picnic. Needs the `coalition` extra."""

import asyncio
from contextlib import AsyncExitStack

import anyio

import a2al
from a2al.coalition import Charter, OwnerKey, join, open_host

CHARTER = Charter(
    "A picnic on Saturday", roles={"organiser": 1, "helper": 2}, required="organiser", deciders="organiser"
)
NEEDS = {
    "place": "Find a spot",
    "schedule": "Plan the day",
    "budget": "Cost it",
    "list": "List what to bring",
    "draft": "Write the invitation",
}
# The minutes that each member would need for each kind of work.
SKILLS = {
    "Ada": {"place": 10, "schedule": 10, "draft": 10},
    "Ben": {"budget": 15, "list": 5, "schedule": 30},
    "Cy": {"draft": 20, "list": 25},
}
WORK = {
    "place": {"options": [{"name": "The orchard", "why": "Shade"}], "chosen": "The orchard"},
    "schedule": {
        "items": [{"title": "Lunch", "start": "2030-06-01T12:00:00Z", "end": "2030-06-01T14:00:00Z"}]
    },
    "budget": {"currency": "EUR", "rows": [{"label": "Food", "amount": 4500}], "total": 4500},
    "list": {"items": [{"label": "Blankets"}, {"label": "Bread"}]},
    "draft": {"subject": "Picnic", "body": "Come to the orchard at noon."},
}


def owner_of(name):
    """This stands in for a person, who would read `question.content` and might refuse."""
    key = OwnerKey.generate()

    async def owner(question):
        if question.kind == "commitment":
            print(f"{name}'s owner approves: {question.summary}")
        return key.approve(question)

    return owner


async def take_part(member, skills):
    """Each step follows from the state, so this also goes on rightly after a restart."""
    offered = set()
    async for state in member.follow():
        for ask in state.mine.asks:
            if ask.kind != "commitment":
                await member.decide(ask)
        for need in state.needs:
            if (
                need.kind in skills
                and need.status in ("open", "negotiating", "no offers")
                and need.id not in offered
            ):
                await member.offer(need.id, capacity=2, minutes=skills[need.kind])
                offered.add(need.id)
        for task in state.mine.tasks:
            if task.status != "done" and await member.commit(task.task_id):
                [kind] = [need.kind for need in state.needs if need.id == task.task_id]
                if not task.result:
                    await member.publish(task.task_id, kind, WORK[kind])
                await member.done(task.task_id)


async def be_member(agent, host_aid, code):
    role = "organiser" if agent.name == "Ada" else "helper"
    async with join(
        agent, host_aid, code, None, owner=owner_of(agent.name), name=agent.name, role=role
    ) as member:
        await take_part(member, SKILLS[agent.name])
        await member.audit()  # the mirror agrees with the rules and with this member's receipts


async def main():
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(a2al.Node(listen="127.0.0.1:0"))
        agents = []
        for name in SKILLS:
            node = await stack.enter_async_context(a2al.Node(listen="127.0.0.1:0", bootstrap=first.address))
            agents.append(await node.agent(name))
        me = await first.agent("host")
        async with open_host(me, CHARTER, None) as host, anyio.create_task_group() as members:
            await me.access.allow(a2al.ANYONE)
            await me.serve(host)
            print(host.state.phase)
            for agent in agents:
                members.start_soon(be_member, agent, me.aid, host.code)
            for kind, title in NEEDS.items():
                await host.need(title, kind=kind)
            await host.wait_for(
                lambda state: sum(need.offers for need in state.needs) == sum(map(len, SKILLS.values()))
            )
            await host.propose()
            await host.wait_for(lambda state: all(need.status == "done" for need in state.needs))
            print(host.state.phase)
            names = {seat.seat: seat.label for seat in host.state.seats}
            for result in sorted(host.state.results, key=lambda result: result.kind):
                print(f"{result.kind} by {names[result.by]}")
            await host.dissolve()


if __name__ == "__main__":
    asyncio.run(main())
