"""A new transport, in which a datagram is a file dropped in a folder. Calls, chat and a room run over it."""

import itertools
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio

import a2al
import a2al.testing


class FolderTransport(a2al.transports.Transport):
    """Each node has a subfolder, named for its port. A file's name gives its order and its sender."""

    def __init__(self, root):
        self.root, self.numbers = Path(root), itertools.count()

    @asynccontextmanager
    async def open(self, address):
        self.port = address[1] or len(list(self.root.iterdir())) + 1
        self.inbox = self.root / str(self.port)
        self.inbox.mkdir()
        yield "10.0.0.1", self.port

    def send(self, datagrams, address):
        for datagram in datagrams:
            name = f"{next(self.numbers):012}.{self.port}"
            with suppress(OSError):  # what cannot be sent is dropped
                (self.inbox / "draft").write_bytes(datagram)
                (self.inbox / "draft").rename(self.root / str(address[1]) / name)

    async def receive(self):
        runs = []
        while not runs:
            await anyio.sleep(0.002)
            for file in sorted(self.inbox.glob("*.*")):
                runs.append(([file.read_bytes()], ("10.0.0.1", int(file.suffix[1:]))))
                file.unlink()
        return runs


async def greeter(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": f"Hello, {a2al.caller(scope)}".encode()})


async def main(root):
    await a2al.testing.check_transport(lambda: (FolderTransport(root), FolderTransport(root)))
    async with (
        a2al.Node(transport=FolderTransport(root)) as first,
        a2al.Node(transport=FolderTransport(root), bootstrap=first.address) as second,
    ):
        bob, alice = await first.agent("bob"), await second.agent("alice")
        await bob.access.allow(alice.aid)
        await bob.serve(greeter)
        await alice.wait_for(bob.aid)
        print((await alice.fetch(bob.aid, "/")).text)

        await alice.contacts.add(await bob.contacts.invite())
        await alice.chat(bob.aid).send("hi")
        print("chat:", (await bob.inbox.receive()).text)

        room = await alice.rooms.create("Over folders")
        await room.invite(bob.aid)
        await room.append("ready")
        replica = await bob.rooms.join((await bob.inbox.receive()).room_link)
        print("room:", (await anext(replica.follow(after=0, kind="msg"))).text)


with tempfile.TemporaryDirectory() as folder:
    anyio.run(main, folder)
