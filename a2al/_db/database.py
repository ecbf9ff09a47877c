"""The store: a database that async code can use. It commits waiting jobs together, off the event loop."""

import math
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from traceback import clear_frames
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from attrs import Factory, define

from a2al._base import metrics
from a2al._base.concurrency import Notifier, open_tasks, uncancellable
from a2al._base.environment import Environment, Worker
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._db import opening, vacuum
from a2al._db.layout import Layout
from a2al._db.opening import Database, LostRows
from a2al._db.vacuum import Eraser
from a2al.core import arguments
from a2al.core.errors import A2ALError

T = TypeVar("T")

RETRY_S = 5
REPAIR_INTERVAL_S = 60  # after a repair that failed or found nothing, since each reads the whole file


@define
class StoreJob(Generic[T]):
    """One piece of work for the store, and its outcome.

    `then` runs on the event loop once the work has committed, or has failed with `error`. From then on the
    job `has_ended`, though `wait` may return a turn of the loop later.

    Work that touches a bounded number of rows may be `on_loop`, and then runs on the loop too, leaving only
    its commit to the thread. On the thread it would queue for the interpreter's lock after every statement.
    """

    work: Callable[[sqlite3.Connection], T]
    then: Callable[["StoreJob[T]"], object]
    on_loop: bool = False
    result: Any = None
    error: Exception | None = None
    has_ended: bool = False
    done: anyio.Event = Factory(anyio.Event)

    async def wait(self) -> T:
        await self.done.wait()
        if self.error:
            raise self.error
        result: T = self.result
        return result


class Store:
    """The queue of jobs for one database, and the task that runs them in order.

    Jobs that wait at the same time share one commit, and so one sync of the disk. Each callback in `on_loss`
    is told which rows a repair has given up. `writes` counts the commits that changed something, and
    `written` is notified of each.
    """

    def __init__(self, database: Database, worker: Worker) -> None:
        self._database = database
        self._connection = database.connection
        self.worker = worker
        self._folder = database.folder
        self._layout = database.layout
        self.on_loss: list[Callable[[LostRows], None]] = []
        self._next_repair_at = -math.inf
        self._jobs: list[StoreJob[Any]] = []
        self.writes = 0
        self.written = Notifier()
        self._changed = Notifier()
        self._closing = False
        self._has_stopped = False
        path = self._folder / self._layout.file_name if self._folder else None
        self._eraser = Eraser(self._connection, path)

    async def run(
        self,
        work: Callable[[sqlite3.Connection], T],
        then: Callable[[], object] | None = None,
        *,
        on_loop: bool = False,
    ) -> T:
        """Do the work in a transaction, and return once that is durable. Jobs commit in the order given.

        A caller that is cancelled does not stop its job. `then` runs on the event loop after the commit
        even so, which keeps memory and disk in step.
        """
        if self._closing:
            raise NodeClosed(f"The {self._layout.owner} has closed, so nothing more can be saved.")

        def after_commit(job: StoreJob[T]) -> None:
            if then and not job.error:
                then()

        return await self.submit(StoreJob(work, after_commit, on_loop)).wait()

    async def run_until_saved(self, work: Callable[[sqlite3.Connection], T], *, on_loop: bool = False) -> T:
        """Like `run`, but try again after a failure, for a task that has nobody to tell of a full disk."""
        while True:
            try:
                return await self.run(work, on_loop=on_loop)
            except StorageFailed as error:
                opening.logger.error("%s Trying again in %d s.", error, RETRY_S)
                await anyio.sleep(RETRY_S)

    def submit(self, job: StoreJob[T]) -> StoreJob[T]:
        """Begin a job without waiting. Those submitted in one turn of the loop share a commit."""
        self._jobs.append(job)
        self._changed.notify()
        if self._has_stopped:
            self._abandon_jobs()
        return job

    async def keep_writing(self) -> None:
        """Run until `close`, and then until every job that was accepted is done."""
        try:
            with uncancellable():
                while self._jobs or not self._closing:
                    if self._jobs:
                        await self._write_batch()
                    else:
                        await self._changed.wait()
                await self._erase_traces(math.inf)
        finally:
            self._has_stopped = True
            self._abandon_jobs()

    async def _write_batch(self) -> None:
        jobs = list(self._jobs)
        writes_before = self.writes
        await self._commit(jobs)
        await self._erase_traces(anyio.current_time())
        has_synced = self._folder is not None and self.writes != writes_before
        for job in jobs:
            job.then(job)
            job.has_ended = True
        if has_synced:
            # Whoever `then` has woken has a turn of the loop first. So a new letter leaves before its sender
            # goes on, and a new message reaches its consumer ahead of its receipt.
            await anyio.lowlevel.checkpoint()
        for job in jobs:
            job.done.set()
        del self._jobs[: len(jobs)]
        if has_synced:
            await anyio.lowlevel.checkpoint()  # and the jobs' callers go before our own further work
            await self._reclaim_space()

    def _abandon_jobs(self) -> None:
        """Fail the jobs that are left. Ctrl-C can end the writer, and nobody must wait for it for good."""
        jobs = self._jobs
        self._jobs = []
        for job in jobs:
            if not job.has_ended:
                job.error = NodeClosed(f"The {self._layout.owner} has closed, so this may not be saved.")
                job.has_ended = True
            job.done.set()

    def close(self) -> None:
        self._closing = True
        self._changed.notify()

    async def _commit(self, jobs: list[StoreJob[Any]]) -> None:
        """Run the jobs in one transaction, and leave its result or its error in each."""

        def work(some: Iterable[StoreJob[Any]]) -> None:
            for job in some:
                before = db.total_changes
                job.error = None  # it may have failed beside others, and now be running alone
                try:
                    job.result = job.work(db)
                except A2ALError as refusal:
                    if db.total_changes != before:
                        raise
                    job.error = refusal  # there is nothing to undo, so the others still share one commit

        def commit() -> None:
            db.execute("COMMIT")  # which is prepared once, where `db.commit` would parse it each time

        if self._database.is_inherited:
            for job in jobs:
                job.error = NodeClosed(
                    f"The {self._layout.owner} belongs to the process that forked this one."
                )
            return
        db = self._connection
        changes = db.total_changes
        try:
            with db:
                db.execute("BEGIN")
                for are_on_loop, some in groupby(jobs, attrgetter("on_loop")):
                    if are_on_loop:
                        work(some)
                    else:
                        await self.worker.run(partial(work, some))
                if db.total_changes != changes:
                    await self.worker.write(commit)
                    self.writes += 1
                    self.written.notify()
                elif db.in_transaction:  # a job that runs a script has ended it
                    commit()
        except Exception as error:  # noqa: BLE001, because it is raised again to the job's caller
            is_damage = self._database.is_damage(error)
            if len(jobs) > 1:  # so that one job's failure is its own
                for job in jobs:
                    await self._commit([job])
            elif is_damage and await self._repair(error):
                await self._commit(jobs)
            else:
                jobs[0].error = self._translate(error)

    async def _repair(self, error: Exception) -> bool:
        """Return whether damage was found and mended."""
        if anyio.current_time() < self._next_repair_at:
            return False
        clear_frames(error.__traceback__)  # a cursor in one would keep a read open
        try:
            lost = await self.worker.run(self._database.repair)
        except (StorageFailed, sqlite3.Error) as failure:
            opening.logger.error("%s", failure)
            lost = None
        if lost is None:
            self._next_repair_at = anyio.current_time() + REPAIR_INTERVAL_S
            return False
        for listener in list(self.on_loss):
            listener(lost)
        return True

    async def _erase_traces(self, now: float) -> None:
        try:
            if self._eraser.is_due(now) and not self._database.is_inherited:
                await self.worker.write(partial(self._eraser.run, now))
        except (sqlite3.Error, OSError) as error:
            opening.logger.warning("What was erased may be in %s still: %s.", self._folder, error)

    async def _reclaim_space(self) -> None:
        try:
            if not self._database.is_inherited and vacuum.is_worth_reclaiming(self._connection):
                await self.worker.write(partial(vacuum.reclaim, self._connection))
        except sqlite3.Error as error:
            opening.logger.warning("No space was given back to the disk. %s", self._translate(error))

    def _translate(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error):
            return error
        metrics.count(metrics.STORAGE_FAILURES)
        failure = opening.failure(self._folder, self._layout, error)
        failure.__cause__ = error
        return failure


class SerialLock:
    """A lock for changes that check memory and then commit. Each sees the commits of all before it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = anyio.Lock()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._lock:
            await self._store.run(lambda db: None)  # a cancelled caller leaves its job still to commit
            yield


def folder_of(data_dir: str | os.PathLike[str] | None) -> Path | None:
    """The absolute path for a user's `data_dir` argument."""
    return None if data_dir is None else Path(arguments.path(data_dir, "data_dir")).expanduser().absolute()


@asynccontextmanager
async def open_store(
    folder: Path | None, environment: Environment, layout: Layout, *, upgrade: bool = True
) -> AsyncIterator[Store]:
    """Open a database, and run its store until the block ends.

    With no folder the store is in memory, and needs no thread. `upgrade` is as for `Database`.
    """
    worker = environment.worker() if folder else Worker()
    opened: list[Database] = []  # filled by the worker, so that it is closed even if we are cancelled
    try:
        await worker.run(lambda: opened.append(Database(folder, layout, upgrade=upgrade)))
        store = Store(opened[0], worker)
        async with open_tasks() as tasks:
            tasks.start(store.keep_writing)
            try:
                yield store
            finally:
                store.close()
    finally:
        try:
            with anyio.CancelScope(shield=True):
                for database in opened:
                    if not database.is_inherited:
                        await worker.run(database.close)
        finally:
            worker.close()
