"""A network of nodes that come and go in any order, and a count of what nodes send."""

from collections import Counter
from contextlib import asynccontextmanager

import anyio

from a2al.testing._transport import MemoryTransport


class Crowd:
    """`nodes` are those that are open, oldest first. Each lives in a task of its own."""

    def __init__(self, network, group):
        self.nodes = []
        self._network = network
        self._group = group
        self._ends = {}

    async def add(self, data_dir=None, **options):
        async def live(task_status):
            async with node:
                task_status.started()
                await closing.wait()
            closed.set()

        node, closing, closed = self._network.node(data_dir, **options), anyio.Event(), anyio.Event()
        self._ends[node] = closing, closed
        await self._group.start(live)
        self.nodes.append(node)
        return node

    async def close(self, node):
        self.nodes.remove(node)
        closing, closed = self._ends.pop(node)
        closing.set()
        await closed.wait()

    async def kill(self, node):
        self._network.kill(node)
        await self.close(node)


@asynccontextmanager
async def crowd_of(network, count, folder=None):
    """With a folder, each of the first nodes has a data folder in it, named by its number."""
    async with anyio.create_task_group() as group:
        crowd = Crowd(network, group)
        for number in range(count):
            await crowd.add(folder and folder / str(number))
        yield crowd
        group.cancel_scope.cancel()


class Traffic:
    """The bytes of the datagrams that each host has sent, and that were sent to it."""

    def __init__(self, monkeypatch):
        def counted(transport, datagrams, to):
            size = sum(map(len, datagrams))
            self._sent[transport.local_hosts()[0]] += size
            self._received[to[0]] += size
            send(transport, datagrams, to)

        self._sent, self._received, send = Counter(), Counter(), MemoryTransport.send
        monkeypatch.setattr(MemoryTransport, "send", counted)

    def sent(self, node=None):
        return self._sent[node.address.split(":")[0]] if node else self._sent.total()

    def received(self, node):
        return self._received[node.address.split(":")[0]]

    def reset(self):
        self._sent.clear()
        self._received.clear()
