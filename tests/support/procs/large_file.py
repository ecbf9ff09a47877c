"""One of the three ends of a large file that waits: ROLE BACKEND DATA_DIR SEED_NODE [MAILBOX] [PATH].

The mailbox reports its port, and runs until it is killed. The worker answers one question with the file at
PATH, and the planner fetches the answer's file to PATH. Those two then close, and report how many kB their
memory grew by at its peak.
"""

import sys
from pathlib import Path

import anyio

import a2al
from tests.support.process import resident_mb
from tests.support.procs.messages import report


async def main(role, data_dir, seed, mailbox=None, path=None):
    options = {"mailboxes": mailbox} if role == "worker" else {}
    if role == "mailbox":
        options["mailbox_for"] = a2al.ANYONE
    async with a2al.Node(data_dir, listen="127.0.0.1:0", bootstrap=seed, **options) as node:
        idle_mb = resident_mb()
        report("ready", node.address.rpartition(":")[2])
        if role == "mailbox":
            await anyio.sleep_forever()
        agent = await node.agent(role)
        message = await agent.inbox.receive()
        if role == "worker":
            await message.reply("here", file=Path(path), done=True)
        else:
            await agent.objects.get(message.file, path)
            await message.done()
    report("grew", round(1000 * (resident_mb(field="VmHWM") - idle_mb)))


if __name__ == "__main__":
    anyio.run(main, sys.argv[1], *sys.argv[3:], backend=sys.argv[2])
