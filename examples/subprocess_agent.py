"""Two nodes that meet over a subprocess's pipes, with no socket at all. POSIX only."""

import sys

import anyio
from anyio.streams.stapled import StapledByteStream

import a2al
from a2al.transports import StreamTransport, take_stdio


async def child():
    async with a2al.Node(transport=StreamTransport(take_stdio())) as node:
        me = await node.agent("shouter")
        await me.advertise("text.shout")
        message = await me.inbox.receive()
        await (await message.reply(message.text.upper(), done=True)).wait()


async def parent():
    async with await anyio.open_process([sys.executable, __file__, "child"], stderr=None) as process:
        pipes = StapledByteStream(process.stdin, process.stdout)
        async with a2al.Node(transport=StreamTransport(pipes)) as node:
            me = await node.agent("boss")
            while not (listings := await me.discover("text.shout")):  # noqa: ASYNC110
                await anyio.sleep(0.05)
            await me.notes.send(listings[0].aid, "shout")
            print((await me.inbox.receive()).text)
            await process.wait()


anyio.run(child if sys.argv[1:] == ["child"] else parent)
