"""A coalition's host and a member of the released version, in a process of their own.

It is run and commanded as `released.py` is. Its owner approves everything.
"""

import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path

import anyio

import a2al
from a2al.coalition import Charter, OwnerKey, join, open_host


class Commands:
    def __init__(self, agent, folder, stack):
        self.agent, self.folder, self.stack = agent, folder, stack

    async def host(self):
        self.hosted = await self.stack.enter_async_context(
            open_host(self.agent, Charter("A trip"), self.folder)
        )
        await self.agent.access.allow(a2al.ANYONE)
        await self.agent.serve(self.hosted)
        return [self.hosted.code, await self.hosted.need("Shop")]

    async def propose(self):
        return await self.hosted.propose()

    async def state(self):
        return self.hosted.state.model_dump()

    async def join(self, host, code):
        self.member = await self.stack.enter_async_context(
            join(self.agent, host, code, self.folder, owner=OwnerKey.generate().approve)
        )

    async def decide(self):
        asks = await self.member.wait_for(lambda state: state.mine.asks, timeout=30)
        return await self.member.decide(asks[0])

    async def read(self, count):
        """The needs once the member has that many events, or else the error that has stopped it."""
        try:
            with anyio.fail_after(30):
                while len(self.member.history()) < count:
                    await self.member._source.changed.wait()
        except a2al.A2ALError as error:
            return [type(error).__name__, getattr(error, "code", None), len(self.member.log)]
        return self.member.state.model_dump()["needs"]


async def main(folder, seed):
    async with a2al.Node(listen="127.0.0.1:0", bootstrap=seed) as node, AsyncExitStack() as stack:
        agent = await node.agent("old")
        agent.identity.save(Path(folder) / "identity.json")
        commands = Commands(agent, folder, stack)
        print(json.dumps([str(agent.aid), a2al.__file__]), flush=True)
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            name, *arguments = json.loads(line)
            print(json.dumps(await getattr(commands, name)(*arguments)), flush=True)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
