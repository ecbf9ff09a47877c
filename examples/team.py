"""A team splits a job in a room: the lead gives each worker a file, and each answers with one."""

import asyncio
from contextlib import AsyncExitStack

import a2al

CHAPTERS = [b"it was a bright day", b"the clocks were striking"]


async def work(me):
    invitation = await me.inbox.receive(timeout=30)
    room = await me.rooms.join(invitation.room_link)
    await invitation.done()
    async for task in room.follow(kind="task", to=me.aid):
        chapter = await me.objects.get(task.file)
        result = await me.objects.put(chapter.read_bytes().upper(), name=task.file.name)
        await room.append(f"by {me.name}", kind="result", to=task.author, reply_to=task.id, file=result)
        await room.mark_read(task.seq)  # after a restart, `follow` goes on from here
        return


async def lead(me, workers):
    room, tasks = await me.rooms.create("Shout the book"), []
    for number, (worker, chapter) in enumerate(zip(workers, CHAPTERS, strict=True), 1):
        await room.invite(worker)
        file = await me.objects.put(chapter, name=f"chapter{number}.txt")
        tasks.append(await room.append("Shout this", kind="task", to=worker, file=file))
    for task in tasks:
        result = await anext(room.follow(reply_to=task.id))
        path = await me.objects.get(result.file)
        print(f"{result.file.name} {result.text}: {path.read_text()}")


async def main():
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(a2al.Node(listen="127.0.0.1:0"))
        workers = []
        for name in ("ada", "ben"):
            node = await stack.enter_async_context(a2al.Node(listen="127.0.0.1:0", bootstrap=first.address))
            workers.append(await node.agent(name))
        await asyncio.gather(lead(await first.agent("lead"), [w.aid for w in workers]), *map(work, workers))


asyncio.run(main())
