"""A host and members that many tests begin with.

`python -m tests.support.coalition_fixtures FOLDER` writes their data, for later releases to open.
"""

import inspect
import json
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from attrs import evolve

import a2al
import a2al.testing
from a2al.coalition import Charter, OwnerKey, join, open_host

CHARTER = Charter("A trip", roles={"lead": 1, "help": 2}, required="lead", deciders="lead")
LIST = {"items": [{"label": "bread"}]}


class Owner:
    """It approves everything, unless it is given another `answer`, and keeps the `questions`."""

    def __init__(self):
        self.key, self.questions = OwnerKey.generate(), []
        self.answer = self.key.approve

    async def ask(self, question):
        self.questions.append(question)
        answer = self.answer(question)
        return await answer if inspect.isawaitable(answer) else answer


@asynccontextmanager
async def hosting(agent, folder=None, charter=CHARTER, wrap=lambda app: app, **options):
    async with open_host(agent, charter, folder, **options) as host:
        await agent.access.allow(a2al.ANYONE)
        await agent.serve(wrap(host), lifespan=False)
        try:
            yield host
        finally:
            await agent.stop_serving()


@asynccontextmanager
async def seated(agent, place, code, folder=None, owner=None, **options):
    """A member that has accepted the charter. Its `owner` is the test's."""
    owner = owner or Owner()
    async with join(agent, place, code, folder, owner=owner.ask, **options) as member:
        member.owner = owner
        for ask in member.state.mine.asks[:1]:
            if ask.kind == "charter":
                await member.decide(ask)
        yield member


@asynccontextmanager
async def circle(network, count=2, **options):
    """The host, and its members, all on one node. The host has its `agent`, and the `node`."""
    async with (
        network.node() as node,
        hosting(agent := await node.agent("host"), **options) as host,
        AsyncExitStack() as stack,
    ):
        host.agent, host.node = agent, node
        agents = [await node.agent(f"member {number}") for number in range(count)]
        yield host, *[await stack.enter_async_context(seated(one, agent.aid, host.code)) for one in agents]


async def assign(host, lead, member, kind="list"):
    await member.offer(task := await host.need("Shop", kind=kind, detail="Before noon"), capacity=9)
    await host.propose()
    await lead.decide((await lead.wait_for(lambda state: state.mine.asks))[0])
    await member.wait_for(lambda state: task in [one.task_id for one in state.mine.tasks])
    return task


async def keep(network, folder):
    async with network.node() as node:
        agents = {name: await node.agent(name) for name in ("host", "member")}
        async with (
            hosting(agents["host"], folder) as host,
            seated(agents["member"], agents["host"].aid, host.code, folder) as member,
        ):
            await host.invite()
            # So that the log has each extension.
            async with join(
                await node.agent("silent"), agents["host"].aid, host.code, None, owner=Owner().ask
            ):
                await member.offer(task := await host.need("Shop", kind="list", detail="Before noon"))
            await host.propose()
            await host.revise(evolve(CHARTER, deciders=["p1", "p2"]))
            await member.wait_for(lambda state: not state.seats[0].signed)
            await member.decide(member.state.mine.asks[0])
            await host.propose()
            await member.decide((await member.wait_for(lambda state: state.mine.asks))[0])
            await host.remove("p2")
            await member.commit(task)
            await member.publish(task, "list", LIST)
            facts = {"code": host.code, "state": member.state.model_dump()}
        for name, agent in agents.items():
            agent.identity.save(folder / f"{name}.json")
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    a2al.testing.run(lambda network: keep(network, Path(sys.argv[1])), seed=1)  # or ids would repeat in tests
