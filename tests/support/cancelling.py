"""Cancelling a call at a chosen suspension, and looking at what that leaves behind."""

import asyncio
import os
import types
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count

import anyio
import anyio.lowlevel
from attrs import evolve

from a2al._base.concurrency import wait_shielded
from a2al._base.environment import Worker, current_environment
from a2al.testing._simulator.checks import leftovers
from tests.support.agents import open_agent
from tests.support.messages import befriend

WORK_S = 0.0004
SCENARIO_TIMEOUT_S = 300
HUB_TASKS = ("a2al._net.nat.hub_server", "a2al._net.nat.hub_client", "a2al.transports._write_queue")


class Canceller:
    """Cancels a call at its suspension number `at`.

    `scope` cancels an anyio scope, and `task` calls asyncio's `Task.cancel`, which no shield stops. With
    `-late` that is done just as the awaited thing completes, and with `-thrice` at the next two as well.
    """

    def __init__(self, way, at):
        self.has_cancelled = False
        self._way = way
        self._points = range(at, at + (3 if way == "task-thrice" else 1))
        self._scope = anyio.CancelScope()

    @contextmanager
    def caught(self):
        """The cancellation reaches as far out as this block."""
        if self._way.startswith("scope"):
            with self._scope:
                yield
            return
        try:
            yield
        except asyncio.CancelledError:
            if not self.has_cancelled:
                raise
            while asyncio.current_task().uncancel():
                pass

    async def run(self, call):
        result = await self._drive(call().__await__())
        if self.has_cancelled:
            assert self._way.startswith("scope"), "the cancellation was swallowed"
        return result

    @types.coroutine
    def _drive(self, steps):
        resume, value = steps.send, None
        for number in count():
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            if is_due := number in self._points:
                self.has_cancelled = True
                self._before_waiting(awaited)
            try:
                resume, value = steps.send, (yield awaited)
            except BaseException as error:  # noqa: BLE001, because it is thrown into the call
                resume, value = steps.throw, error
            if is_due and self._way == "scope-late":
                self._scope.cancel()

    def _before_waiting(self, awaited):
        if self._way == "scope":
            self._scope.cancel()
        elif self._way == "task-late" and awaited is not None:
            task = asyncio.current_task()
            awaited.add_done_callback(lambda _: task.cancel())  # it is ahead of the task's own wake-up
        elif self._way != "scope-late":
            asyncio.current_task().cancel()


class SlowWorker(Worker):
    """Like the thread, it works in order and apart from its caller, who waits in the same way."""

    def __init__(self, group, unclosed):
        self._group = group
        self._unclosed = unclosed
        self._last = None
        unclosed.add(self)

    async def run(self, work):
        async def do():
            if before:
                await before.wait()
            await anyio.sleep(WORK_S)
            try:
                results.append(work())
            except Exception as error:  # noqa: BLE001, because it is raised again to the caller
                errors.append(error)
            await anyio.sleep(WORK_S)
            done.set()

        before, done, results, errors = self._last, anyio.Event(), [], []
        self._last = done
        self._group.start_soon(do)
        await wait_shielded(done)
        if errors:
            raise errors.pop()
        return results[0]

    def close(self):
        assert self._last is None or self._last.is_set(), "a worker was closed in the middle of its work"
        self._unclosed.remove(self)


class _Abandoned(Exception):
    """Ends a scenario whose call has been cancelled."""


class Stage:
    """`me` is on the node under test. On another are `bob`, its contact, and `carol`, a stranger."""

    def __init__(self, network, folder, workers, bob, carol):
        self.network, self.folder, self.bob, self.carol = network, folder, bob, carol
        self.node = self.me = None
        self.downloads = folder / "downloads"
        self._workers = workers
        self._numbers = count()
        self._known = set()  # every AID that the node has had
        self._canceller = self._follow_up = self._seen = None

    def fresh(self):
        return f"fresh{next(self._numbers)}"

    async def cancel(self, call, *, if_done=()):
        """Make the call, cancel it, and give what it returns when made again.

        `if_done` is what it may then raise, if the first took effect.
        """
        if self._follow_up == "close":
            result = await self._canceller.run(call)
            if not self._canceller.has_cancelled:
                return result
            await anyio.lowlevel.checkpoint()
        with self._canceller.caught():
            return await self._canceller.run(call)
        if self._follow_up == "reopen":
            raise _Abandoned
        with suppress(if_done):
            return await call()

    async def play(self, scenarios, way, follow_up):
        """Cancel each scenario's call at every suspension in turn. Return how many there were.

        The `follow_up` is that the call is made `again` at once; or that the node is looked at and then made
        to `reopen`; or that the same cancellation makes the node `close`.
        """
        self._follow_up, left, at, total = follow_up, list(scenarios), 0, 0
        try:
            while left:
                self._canceller = Canceller(way, at)
                with self._canceller.caught() if follow_up == "close" else suppress(_Abandoned):
                    async with self._opened():
                        while left:
                            await self._play_once(left[0])
                            if not self._canceller.has_cancelled:
                                del left[0]
                                at = 0
                            else:
                                at, total = at + 1, total + 1
                            if follow_up == "close":
                                break
                            self._canceller = Canceller(way, at)
                    continue
                at, total = at + 1, total + 1
            async with self._opened():
                return total
        except BaseException as error:
            error.add_note(f"In {left[0].__name__ if left else 'the end'}, by {way} at suspension {at}.")
            raise

    async def _play_once(self, scenario):
        with anyio.fail_after(SCENARIO_TIMEOUT_S):
            try:
                await scenario(self)
            except _Abandoned:
                await anyio.sleep(3)
                await self._check_whole()
                self._seen = await _view(self.node)
                raise
            await anyio.sleep(0.1)
            await self._check_whole()
            await self._clear()
        await self._check_idle()

    @asynccontextmanager
    async def _opened(self):
        async with self.network.node(self.folder / "node") as self.node:
            if self._seen:
                assert await _view(self.node) == self._seen
            self._seen, self.me = None, await self.node.agent("me")
            if not self._known:
                await befriend(self.me, self.bob)
            await self._check_whole()
            await self._clear()
            await anyio.sleep(0.1)
            self._tasks, self._descriptors = _tasks(), len(os.listdir("/dev/fd"))
            yield

    async def _clear(self):
        for agent in await self.node.agents():
            if agent is not self.me:
                await self.node.remove_agent(agent.name)
        await self.me.stop_serving()
        for agent in (self.me, self.bob, self.carol):
            for seat in list(agent._services.room_manager._rooms.values()):
                await agent._services.room_manager.drop(seat).wait()  # one that is left would stay for days
            for delivery in await agent.outbox():
                await delivery.wait()
            for ref in await agent.objects.list():
                await agent.objects.remove(ref)
        for agent in (self.me, self.bob, self.carol):
            for message in await agent.inbox.list():
                await message.done()
        for path in [*self.downloads.glob("*"), *self.me._services.blob_store.folder.glob("*.part")]:
            path.unlink()

    def knows(self, agent):
        self._known.add(str(agent.aid))

    async def _check_whole(self):
        """What must hold as soon as the store has caught up."""
        await self.node._services.store.run(check_database)
        for agent in await self.node.agents():
            self.knows(agent)
        assert {path.stem for path in self.folder.glob("node/master-keys/*")} <= self._known
        parts = self.me._services
        rooms = await query(self.node, "SELECT count(*) FROM rooms")
        assert [
            (sum(bool(seat.replica.history.graph) for seat in parts.room_manager._rooms.values()),)
        ] == rooms
        kept = await query(self.node, "SELECT id, path FROM objects")
        assert {path for path in self._files() if path.suffix != ".part"} == {
            path
            for path in (
                parts.blob_store.folder / id if not at else self.folder / os.fsdecode(at) for id, at in kept
            )
            if path.parent != self.folder
        }
        assert bool(parts.service._handler) >= bool(parts.service._lifespan)
        locks = [self.node._services.key_manager.lock._lock, parts.publications._lock._lock]
        locks += [*parts.objects._locks.values(), *parts.blob_store._copying.values()]
        assert not any(lock.locked() for lock in locks)
        assert not parts.messaging._dispatcher._consumers
        assert not any(seat.joiners for seat in parts.room_manager._rooms.values())

    async def _check_idle(self):
        """Upkeep shows for a moment, and a leak for good."""
        for delay_s in (0.1, 1, 3, 10, 30, 60):
            await anyio.sleep(delay_s)
            held = [*leftovers(self.node), *(_tasks() - self._tasks)]
            held += ["a worker"] * (len(self._workers) - 1)
            held += ["a file or socket"] * (len(os.listdir("/dev/fd")) - self._descriptors)
            held += ["a stream at the peer"] * len(self.bob._services.server._admitted)
            held += ["a listener"] * (len(self.node._services.dht._subscribers) - 1)
            if not held:
                return
        raise AssertionError(f"The node still has {held}.")

    def _files(self):
        return [*self.me._services.blob_store.folder.glob("*"), *self.downloads.glob("*")]


@asynccontextmanager
async def open_stage(network, folder, app):
    """No task or worker may outlast it."""
    workers, before = set(), len(anyio.get_running_tasks())
    async with network.node() as far, anyio.create_task_group() as group:
        bob, carol = await open_agent(far, app=app), await far.agent("carol")
        current_environment.set(evolve(current_environment.get(), worker=lambda: SlowWorker(group, workers)))
        yield Stage(network, folder, workers, bob, carol)
    await anyio.sleep(1)
    assert (len(anyio.get_running_tasks()), workers) == (before, set())


async def query(node, text):
    return await node._services.store.run(lambda db: db.execute(text).fetchall())


def check_database(db):
    assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert db.execute("PRAGMA foreign_key_check").fetchall() == []


def _tasks():
    """By name. Those of the network's own upkeep come and go."""
    names = (task.name for task in anyio.get_running_tasks())
    return Counter(name for name in names if not name.startswith(HUB_TASKS))


async def _view(node):
    return {agent.name: await _agent_view(agent) for agent in await node.agents()}


async def _agent_view(agent):
    contacts = await agent.contacts.list()
    return {
        "key": (agent.aid, agent.identity.issued_at),
        "rules": await agent.access.rules(),
        "published": agent._services.publications._specs,
        "contacts": contacts,
        "chats": [(await agent.chat(one.aid).read(), await agent.chat(one.aid).cursor()) for one in contacts],
        "inbox": [(message.id, message.attempts) for message in await agent.inbox.list()],
        "outbox": await agent.outbox(),
        "last event": agent._services.messaging.agent_store.last_seq,
        "objects": await agent.objects.list(),
        "rooms": [
            (room.link, room.title, await room.read(), await room.members(), await room.cursor())
            for room in await agent.rooms.list()
        ],
    }
