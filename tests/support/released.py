"""The released version of this library, as a peer in a process of its own.

Run as a script, with that version on the path, it is one node with one agent. It reads a command from each
line, and writes one line of JSON in answer.
"""

import json
import os
import subprocess
import sys
import tarfile
from contextlib import asynccontextmanager, suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

COMMIT = "369391c"
SOURCE = Path.home() / ".cache" / "a2al-reference" / f"release-{COMMIT}"


def unpack(folder):
    """Make the folder a link to the release's source. Return False if this checkout's history lacks that.

    Tests share one copy, so that it is compiled once.
    """
    if not SOURCE.exists():
        root = Path(__file__).parents[2]
        archive = subprocess.run(["git", "archive", COMMIT, "a2al"], cwd=root, capture_output=True)
        if archive.returncode:
            return False
        SOURCE.parent.mkdir(parents=True, exist_ok=True)
        with (
            TemporaryDirectory(dir=SOURCE.parent) as home,
            tarfile.open(fileobj=BytesIO(archive.stdout)) as files,
        ):
            files.extraction_filter = getattr(tarfile, "data_filter", None)  # which is new in Python 3.11.4
            files.extractall(draft := Path(home, "draft"))
            with suppress(OSError):  # another worker was first
                draft.rename(SOURCE)
    Path(folder).symlink_to(SOURCE.resolve(strict=True), target_is_directory=True)
    return True


class ReleasedNode:
    def __init__(self, process):
        self._process = process
        self._lines = BufferedByteReceiveStream(process.stdout)

    async def read(self):
        return json.loads(await self._lines.receive_until(b"\n", 2**20))

    async def do(self, *command):
        await self._process.stdin.send(json.dumps(command).encode() + b"\n")
        return await self.read()


@asynccontextmanager
async def released_node(source, *arguments, script=__file__):
    """A script begins by writing its address if it has one, its AID, and where it found the package."""
    command = [sys.executable, "-P", script, *map(str, arguments)]
    paths = filter(None, [str(source), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    async with await anyio.open_process(command, env=environment, stderr=None) as process:
        node = ReleasedNode(process)
        *address, node.aid, package = await node.read()
        node.address = address[0] if address else None
        assert Path(package).is_relative_to(source)
        yield node
        await process.stdin.aclose()
        assert await process.wait() == 0


async def main(data_dir, *seeds):
    import a2al

    async def send(peer, bodies, status):
        for delivery in [await agent.notes.send(peer, body) for body in bodies]:
            await delivery.wait(until=status, timeout=60)

    async def receive(count):
        messages = [await agent.inbox.receive(timeout=60) for _ in range(count)]
        for message in messages:
            await message.done()
        return [message.text for message in messages]

    async def await_receipts():
        for delivery in await agent.outbox():
            await delivery.wait(timeout=60)

    async def echo(scope, receive, send):
        body = (await receive())["body"]
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})

    async def serve():
        await agent.access.allow(a2al.ANYONE)
        await agent.serve(echo, lifespan=False)

    async def post(peer, body):
        return (await agent.fetch(peer, "/", content=body)).text

    async def send_file(peer, path):
        await agent.notes.send(peer, file=Path(path))

    async def fetch_in_two_goes():
        file = (await agent.inbox.receive(timeout=60)).file
        with anyio.CancelScope() as scope:
            await agent.objects.get(file, progress=lambda *_: scope.cancel())
        return str(await agent.objects.get(file))

    async def join(link):
        room = await agent.rooms.join(link)
        await room.sync()
        return [entry.text for entry in await room.read(kind="msg")]

    commands = {
        "join": join,
        "send": send,
        "receive": receive,
        "await receipts": await_receipts,
        "send file": send_file,
        "fetch in two goes": fetch_in_two_goes,
        "serve": serve,
        "post": post,
    }
    async with a2al.Node(data_dir, listen="127.0.0.1:0", bootstrap=seeds) as node:
        agent = await node.agent("old")
        print(json.dumps([node.address, str(agent.aid), a2al.__file__]), flush=True)
        while line := await anyio.to_thread.run_sync(sys.stdin.readline):
            name, *arguments = json.loads(line)
            print(json.dumps(await commands[name](*arguments)), flush=True)


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:])
