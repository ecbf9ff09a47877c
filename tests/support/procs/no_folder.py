"""An agent with no data folder that takes messages and finishes none: BACKEND IDENTITY_FILE SEED_NODE."""

import sys

import anyio

import a2al
from tests.support.procs.messages import report


async def main(identity_file, seed):
    async with a2al.Node(listen="127.0.0.1:0", bootstrap=seed) as node:
        agent = await node.agent("bob", identity=a2al.Identity.load(identity_file))
        report("ready", 0)
        async for message in agent.inbox:
            report("took", int(message.text))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
