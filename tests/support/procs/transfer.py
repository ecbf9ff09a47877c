"""One end of a large transfer, for killing and for weighing: BACKEND DATA_DIR SEED_NODE [OBJECT_ID DEST].

It prints a line when it is ready. With an object it fetches that, and prints how far it has got as it goes.
"""

import sys

import anyio

import a2al
from tests.support.procs.messages import report


async def main(data_dir, seed, id=None, dest=None):
    async with a2al.Node(data_dir, listen="127.0.0.1:0", bootstrap=seed) as node:
        [agent] = await node.agents()
        report("ready", 0)
        if id:
            await agent.objects.get(id, dest, progress=lambda done, total: report("has", done))
            report("whole", 0)
        await anyio.sleep_forever()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[2:], backend=sys.argv[1])
