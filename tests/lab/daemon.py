"""A live a2ald, for async tests."""

from contextlib import asynccontextmanager
from functools import partial

import anyio

from tests.lab.agents import local_node, until
from tests.lab.reference import Reference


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
