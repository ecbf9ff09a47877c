"""A team splits a job in a room: the lead gives each worker a file, and each answers with one.

No two members ever run at the same time. Another node holds their entries and files, and cannot read them.
"""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import a2al

CHAPTERS = [b"it was a bright day", b"the clocks were striking"]


async def hand_out(me, workers):
    room = await me.rooms.create("Shout the book")
    for number, (worker, chapter) in enumerate(zip(workers, CHAPTERS, strict=True), 1):
        await room.invite(worker)
        file = await me.objects.put(chapter, name=f"chapter{number}.txt")
        await room.append("Shout this", kind="task", to=worker, file=file)
    return room.link  # a clean close leaves the entries for those who are away


async def work(me):
    invitation = await me.inbox.receive(timeout=30)
    room = await me.rooms.join(invitation.room_link)  # though every member is off
    await invitation.done()
    for task in await room.read(after=await room.cursor(), kind="task", to=me.aid):
        chapter = await me.objects.get(task.file)
        result = await me.objects.put(chapter.read_bytes().upper(), name=task.file.name)
        await room.append(f"by {me.name}", kind="result", to=task.author, reply_to=task.id, file=result)
        await room.mark_read(task.seq)  # the next shift goes on from here


async def gather(me, link):
    room = await me.rooms.get(link)
    await room.sync()  # takes what has waited for us
    for task in await room.read(kind="task"):
        [result] = await room.read(reply_to=task.id)
        path = await me.objects.get(result.file)
        print(f"{result.file.name} {result.text}: {path.read_text()}")


async def main(folder):
    @asynccontextmanager
    async def shift(name):
        async with a2al.Node(folder / name, listen="127.0.0.1:0", bootstrap=holder.address) as node:
            yield await node.agent(name)

    async with a2al.Node(listen="127.0.0.1:0") as holder:
        workers = {}
        for name in ("ada", "ben"):  # an agent can be written to once it has run
            async with shift(name) as me:
                workers[name] = me.aid

        async with shift("lead") as me:
            link = await hand_out(me, workers.values())

        for name in workers:
            async with shift(name) as me:
                await work(me)

        async with shift("lead") as me:
            await gather(me, link)


with tempfile.TemporaryDirectory() as name:
    asyncio.run(main(Path(name)))
