"""A live a2ald, for async tests."""

import base64
from contextlib import asynccontextmanager
from functools import partial

import anyio

from tests.support.agents import local_node, until
from tests.support.messages import reaches
from tests.support.reference import Reference


class Daemon:
    """A `Reference` whose calls wait in a thread, so that our node runs meanwhile."""

    def __init__(self, reference):
        self._reference = reference

    @property
    def address(self):
        return self._reference.address

    def __getattr__(self, name):
        call = getattr(self._reference, name)
        return lambda *args, **options: anyio.to_thread.run_sync(partial(call, *args, **options))

    async def has_joined(self):
        return (await self.rest("GET", "/status"))["dht_peers"]


@asynccontextmanager
async def daemon_at(*seeds):
    with await anyio.to_thread.run_sync(Reference, seeds) as reference:
        daemon = Daemon(reference)
        if seeds:
            await until(daemon.has_joined)
        yield daemon


@asynccontextmanager
async def mixed(seed="ours"):
    if seed == "ours":
        async with local_node() as node, daemon_at(node.address) as daemon:
            yield node, daemon
    else:
        async with daemon_at() as daemon, local_node(bootstrap=daemon.address) as node:
            await until(daemon.has_joined)
            yield node, daemon


class Theirs:
    """An agent that lives on a2ald."""

    def __init__(self, daemon, aid):
        self.daemon, self.aid, self.polled = daemon, aid, []

    @classmethod
    async def on(cls, daemon, *, found_by=None, keys=None):
        theirs = cls(daemon, await daemon.agent(keys=keys))
        if found_by:
            await found_by.wait_for(theirs.aid, timeout=30)
        return theirs

    async def post(self, path, peer=None, **body):
        body |= {"peer": str(peer.aid)} if peer else {}
        return await self.daemon.rest("POST", f"/agents/{self.aid}/{path}", **body)

    async def tool(self, name, **arguments):
        return await self.daemon.tool(name, aid=self.aid, **arguments)

    async def send_note(self, recipient, body, type=3):
        encoded = base64.b64encode(body).decode()
        return await self.post("mailbox/send", recipient=str(recipient), msg_type=type, body_base64=encoded)

    async def notes(self, count):
        async def poll():
            self.polled += (await self.post("mailbox/poll"))["messages"] or []
            return len(self.polled) >= count

        await until(poll)
        return [base64.b64decode(note["body_base64"] or "") for note in self.polled]

    async def lists(self, peer, state):
        async def is_so():
            contacts = await self.daemon.rest("GET", f"/agents/{self.aid}/chat/contacts")
            return state == next((name for name in contacts if str(peer.aid) in str(contacts[name])), "none")

        await until(is_so)

    async def history(self, peer):
        entries = []
        while True:
            path = f"/agents/{self.aid}/chat/peers/{peer.aid}?after_seq={len(entries)}&limit=100"
            if not (page := (await self.daemon.rest("GET", path))["entries"]):
                return entries
            entries += page

    async def befriend(self, ours):
        await ours.contacts.request(self.aid)
        await self.lists(ours, "in_pending")
        await self.post("chat/accept", ours)
        await reaches(ours, self.aid, "mutual")
