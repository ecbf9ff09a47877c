"""The released version of this library as a member of a room, in a process of its own.

It is run and spoken to as `released.py` is.
"""

import json
import sys

import anyio


async def main(seed):
    import a2al
    from a2al.core.rooms import chores

    async def join(link):
        rooms.append(await agent.rooms.join(link))

    async def append(text):
        return (await rooms[-1].append(text)).id

    async def retract(id):
        await rooms[-1].retract(id)

    async def view():
        said = [entry.text for entry in await rooms[-1].read(kind="msg")]
        members = sorted(str(aid) for aid in await rooms[-1].members())
        return {"said": said, "members": members, "hidden": (await rooms[-1].status()).hidden}

    chores.GAP_PATIENCE_S = 0.5  # in place of a minute
    rooms, commands = [], {"join": join, "append": append, "retract": retract, "view": view}
    async with a2al.Node(listen="127.0.0.1:0", bootstrap=seed) as node:
        agent = await node.agent("old")
        print(json.dumps([str(agent.aid), a2al.__file__]), flush=True)
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            name, *arguments = json.loads(line)
            print(json.dumps(await commands[name](*arguments)), flush=True)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
