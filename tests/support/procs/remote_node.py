"""A node in a process of its own, which takes calls from a pipe and answers them, in JSON."""

import hashlib
import json
import os
import ssl
import time
from contextlib import AsyncExitStack, suppress

import anyio
from attrs import asdict

import a2al
from tests.support.agents import open_agent
from tests.support.rooms import hears


class RemoteNode:
    """The calls that a test can make."""

    def __init__(self, stack):
        self._stack = stack

    async def open(self, turn=(), certificate=None, **options):
        if certificate:
            options["serve_hub"] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            options["serve_hub"].load_cert_chain(certificate)
        servers = [server if isinstance(server, str) else a2al.TurnServer(**server) for server in turn]
        self.node = await self._stack.enter_async_context(a2al.Node(turn=servers, **options))

    async def close(self):
        await self._stack.aclose()

    async def agent(self):
        self.me = await open_agent(self.node)
        return str(self.me.aid)

    async def status(self):
        return asdict(await self.node.status(), value_serializer=lambda _, __, value: _plain(value))

    async def fetch(self, peer):
        """How long it took, and the path and address that it took; or else the error."""
        start = time.perf_counter()
        try:
            (await self.me.fetch(peer, "/")).raise_for_status()
        except a2al.A2ALError as error:
            return {"seconds": time.perf_counter() - start, "error": f"{type(error).__name__}: {error}"}
        seconds, connections = time.perf_counter() - start, (await self.node.status()).connections
        used = [one for one in connections if str(one.peer) == peer][-1]
        return {"seconds": seconds, "path": used.path, "address": used.address}

    async def resolve(self, peer):
        try:
            location = await self.me.resolve(peer)
        except a2al.PeerNotFound:
            return {"endpoints": [], "nat_type": 0, "hubs": []}
        return {"endpoints": location.endpoints, "nat_type": location.nat_type, "hubs": location.hubs}

    async def invite(self):
        return await self.me.contacts.invite()

    async def add(self, invite):
        return (await self.me.contacts.add(invite)).state

    async def say(self, peer, text):
        await self.me.chat(peer).send(text)

    async def hear(self, timeout=30):
        await (message := await self.me.inbox.receive(timeout=timeout)).done()
        return message.text

    async def unread(self):
        return len(await self.me.inbox.list())

    async def share(self, peer, size):
        """Make a room with the peer, and post a file there. Return the file's hash."""
        room, data = await self.me.rooms.create("Lab"), b"0123456789" * (size // 10)
        await room.invite(peer)
        await room.append("a file", file=data)
        return hashlib.sha256(data).hexdigest()

    async def collect(self, path):
        """Join the room that we are invited to, and fetch its file. Return the file's hash."""
        await (invitation := await self.me.inbox.receive(timeout=30)).done()
        entry = await hears(await self.me.rooms.join(invitation.room_link), "a file")
        return hashlib.sha256((await self.me.objects.get(entry.file, path)).read_bytes()).hexdigest()


def _plain(value):
    return str(value) if isinstance(value, a2al.AID) else value


async def _serve(pipe):
    async with AsyncExitStack() as stack:
        remote = RemoteNode(stack)
        with suppress(EOFError):  # the test's process has ended
            while True:
                name, arguments, options = json.loads(await anyio.to_thread.run_sync(pipe.recv))
                pipe.send(json.dumps(await getattr(remote, name)(*arguments, **options)))


def run(pipe, backend, env):
    os.environ.update(env)
    anyio.run(_serve, pipe, backend=backend)
