"""One end of a stream of messages, for killing: ROLE BACKEND DATA_DIR SEED_NODE PEER [FIRST].

It reports on standard output, a line for each step, written before the next step begins. A sender numbers
its messages from FIRST, and sends the even ones as notes and the odd ones as chat.
"""

import os
import sys
from itertools import count

import anyio

import a2al


def report(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


async def send(agent, peer, first):
    for number in count(int(first)):
        text = str(number).ljust(number % 7 * 300)
        await (agent.chat(peer).send(text) if number % 2 else agent.notes.send(peer, text))
        report("sent", number)
        await anyio.sleep(0.002)


async def receive(agent, peer):
    async for message in agent.inbox:
        assert message.sender == a2al.AID(peer)
        report("took", int(message.text))
        await message.done()
        report("done", int(message.text))


async def main(role, data_dir, seed, *arguments):
    async with a2al.Node(data_dir, listen="127.0.0.1:0", bootstrap=seed) as node:
        agent = await node.agent(role)
        report("ready", 0)
        await {"sender": send, "receiver": receive}[role](agent, *arguments)


if __name__ == "__main__":
    anyio.run(main, sys.argv[1], *sys.argv[3:], backend=sys.argv[2])
