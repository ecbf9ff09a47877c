"""Members of a room that run in turn, each in its own data folder."""

import logging
import sqlite3
from contextlib import asynccontextmanager, closing

import a2al
from a2al._runtime.rooms.mail import queue_letter
from a2al.core.messages.letters import LetterKind
from tests.support.agents import until


class Worker:
    """An agent that runs only within `shift`. `portable` gives it a key and no data folder."""

    def __init__(self, network, tmp_path, name, *, portable=False, **options):
        self.identity = a2al.Identity.generate()
        self.aid = self.identity.aid
        self.folder = None if portable else tmp_path / name
        self.node = None
        self._network = network
        self._name = name
        self._options = options
        self._has_run = False

    @asynccontextmanager
    async def shift(self, *, is_cut_off=False, **options):
        self.node = self._network.node(self.folder, **self._options, **options)
        if is_cut_off:
            self._network.partition(self.node)
        async with self.node:
            identity = None if self._has_run and self.folder else self.identity
            self._has_run = True
            yield await self.node.agent(self._name, identity=identity)
        if is_cut_off:
            self._network.heal()

    @asynccontextmanager
    async def visit(self, link, **options):
        """A shift in which the agent has joined the room, and has taken what waited for it."""
        async with self.shift(**options) as me:
            room = await me.rooms.join(link)
            await room.sync()
            yield room

    def rows(self, query, *values):
        return rows(self.folder, query, *values)

    def letters(self, condition="true"):
        """How many letters of entries it has ever queued."""
        query = f"SELECT count(*) FROM messages WHERE outgoing AND kind = ? AND {condition}"
        return self.rows(query, LetterKind.ENTRIES)[0][0]


def rows(folder, query, *values):
    with closing(sqlite3.connect(folder / "node.db")) as db:
        return db.execute(query, values).fetchall()


def is_on_disk(folder, data):
    return any(data in path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def workers(network, tmp_path, names, **options):
    """Workers that have each run once, so that they can be written to."""
    found = [Worker(network, tmp_path, name, **options) for name in names.split()]
    for worker in found:
        async with worker.shift():
            pass
    return found


async def found_room(creator, *invited):
    """Have a worker make a room in one shift and invite others, and return its link."""
    async with creator.shift() as me:
        room = await me.rooms.create("Log")
        for worker in invited:
            await room.invite(worker.aid)
    return room.link


async def absent(room):
    return (await room.status()).absent


async def parcels(holder, worker):
    """How many parcels a running node holds for a worker from others."""
    query = "SELECT count(*) FROM parcels WHERE recipient = ?1 AND sender != ?1"
    return await holder._services.store.run(lambda db: db.execute(query, [bytes(worker.aid)]).fetchone()[0])


async def send(agent, peer, letter):
    """Send a letter of entries, and return its verdict."""
    store = agent._services.messaging.store
    id = await store.run(lambda tx: queue_letter(tx, bytes(peer.aid), letter.encode()))
    query = "SELECT verdict FROM messages WHERE id = ? AND outgoing"
    return await until(lambda: store.run(lambda tx: tx.db.execute(query, [id]).fetchone()[0]))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
