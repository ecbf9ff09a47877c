"""Our side: a receiving process, and a sending process that prints one round's figures.

A message's text is the moment at which its send began, on the clock that all processes share.
"""

import json
import sys
import tempfile
import time

import anyio

import a2al
from benchmarks.chat import GAP_S, LOOP_S, MESSAGES, SENDERS, TEXT_BYTES, percentiles


def stamp():
    return str(time.monotonic()).ljust(TEXT_BYTES)


async def receive(folder):
    """Take and finish chat. A note asks for the report on the number of messages that it gives."""

    async def consume():
        async for message in me.inbox:
            if message.channel == "chat":
                delay = time.monotonic() - float(message.text)
                await message.done()
                delays.append(delay)
                continue
            while len(delays) < int(message.text):  # noqa: ASYNC110, because the last few are a commit away
                await anyio.sleep(0.001)
            figures = percentiles(delays)
            delays.clear()
            await message.reply(json.dumps(figures), done=True)

    async with a2al.Node(folder, listen="127.0.0.1:0") as node, anyio.create_task_group() as group:
        me, delays = await node.agent("receiver"), []
        for _ in range(SENDERS):
            group.start_soon(consume)
        print(node.address, me.aid, flush=True)
        async for event in me.events(0):
            if isinstance(event, a2al.ContactRequested):
                await me.contacts.accept(event.peer)
                if len(await me.contacts.list()) == SENDERS:
                    break


async def send(folder, seed, peer):
    async def report(count):
        return json.loads((await senders[0].notes.ask(peer, str(count), timeout=60)).text)

    async def keep_sending(chat):
        while time.monotonic() - start < LOOP_S:
            sent.append(await chat.send(stamp()))

    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seed) as node:
        senders = [await node.agent(str(number)) for number in range(SENDERS)]
        for agent in senders:
            await agent.contacts.request(peer)
            await (await agent.chat(peer).send(stamp())).wait()
        await report(SENDERS)
        for _ in range(MESSAGES):
            await (await senders[0].chat(peer).send(stamp())).wait()
            await anyio.sleep(GAP_S)
        latency, sent, start = await report(MESSAGES), [], time.monotonic()
        async with anyio.create_task_group() as group:
            for agent in senders:
                group.start_soon(keep_sending, agent.chat(peer))
        await report(len(sent))
        print(json.dumps({**latency, "per_s": len(sent) / (time.monotonic() - start)}))


if __name__ == "__main__":
    backend, role, *arguments = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        anyio.run({"serve": receive, "call": send}[role], folder, *arguments, backend=backend)
