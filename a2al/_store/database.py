"""The database: one connection that commits waiting jobs together, and never syncs on the event loop."""

import os
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import anyio
from attrs import Factory, define

from a2al._errors import DataDirInUse, NodeClosed, StorageFailed
from a2al._store.schema import APPLICATION_ID, MIGRATIONS
from a2al._system import System, Worker
from a2al._tasks import Signal, open_tasks

T = TypeVar("T")
FILE_NAME = "node.db"


@define
class Job(Generic[T]):
    """`then` runs on the event loop once the work has committed, or has failed with `error`.

    Work that touches a bounded number of rows may be `brief`, and then runs on the loop too, leaving only
    its commit to the thread. There it would queue for the interpreter's lock after every statement.
    """

    work: Callable[[sqlite3.Connection], T]
    then: Callable[["Job[T]"], object]
    brief: bool = False
    result: Any = None
    error: Exception | None = None
    done: anyio.Event = Factory(anyio.Event)

    async def wait(self) -> T:
        await self.done.wait()
        if self.error:
            raise self.error
        result: T = self.result
        return result


class Store:
    def __init__(self, connection: sqlite3.Connection, worker: Worker, folder: Path | None) -> None:
        self._connection = connection
        self.worker = worker
        self._folder = folder
        self._jobs: list[Job[Any]] = []
        self._changed = Signal()
        self._closing = False

    async def run(
        self, work: Callable[[sqlite3.Connection], T], then: Callable[[], object] | None = None
    ) -> T:
        """Do the work in a transaction, and return once that is durable. Jobs commit in the order given.

        A caller that is cancelled does not stop its job. `then` runs on the event loop after the commit
        even so, which keeps memory and disk in step.
        """
        if self._closing:
            raise NodeClosed("The node has closed, so nothing more can be saved.")
        return await self.submit(Job(work, lambda job: job.error or not then or then())).wait()

    def submit(self, job: Job[T]) -> Job[T]:
        """Begin a job without waiting. Those submitted in one turn of the loop share a commit."""
        self._jobs.append(job)
        self._changed.notify()
        return job

    async def keep_writing(self) -> None:
        """Run until `close`, and then until every job that was accepted is done."""
        with anyio.CancelScope(shield=True):
            while self._jobs or not self._closing:
                if not self._jobs:
                    await self._changed.wait()
                    continue
                jobs, self._jobs = self._jobs, []
                await self._commit(jobs)
                for job in jobs:
                    job.then(job)
                for job in jobs:  # second, so that a new message's consumer runs ahead of its receipt
                    job.done.set()

    def close(self) -> None:
        self._closing = True
        self._changed.notify()

    async def _commit(self, jobs: list[Job[Any]]) -> None:
        def work() -> None:
            for job in jobs:
                job.result = job.work(db)

        changes = (db := self._connection).total_changes
        try:
            with db:
                db.execute("BEGIN")
                if all(job.brief for job in jobs):
                    work()
                else:
                    await self.worker.run(work)
                if db.total_changes != changes:
                    await self.worker.run(db.commit)
        except Exception as error:  # noqa: BLE001, because it is raised again to the job's caller
            if len(jobs) == 1:
                jobs[0].error = self._translate(error)
            else:  # so that one job's failure is its own
                for job in jobs:
                    await self._commit([job])

    def _translate(self, error: Exception) -> Exception:
        if not isinstance(error, sqlite3.Error):
            return error
        failure = StorageFailed(f"The data folder {self._folder} cannot be used: {error}.")
        failure.__cause__ = error
        return failure


class Turns:
    """For changes that check memory and then commit: one at a time, each seeing all those before it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = anyio.Lock()

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._lock:
            await self._store.run(lambda db: None)  # a cancelled caller leaves its job still to commit
            yield


@asynccontextmanager
async def open_store(folder: Path | None, system: System) -> AsyncIterator[Store]:
    """With no folder the store is in memory, and needs no thread."""
    worker = system.worker() if folder else Worker()
    opened: list[sqlite3.Connection] = []
    try:
        await worker.run(lambda: opened.append(_open(folder)))
        store = Store(opened[0], worker, folder)
        async with open_tasks() as tasks:
            tasks.start(store.keep_writing)
            try:
                yield store
            finally:
                store.close()
    finally:
        try:
            with anyio.CancelScope(shield=True):
                for connection in opened:
                    await worker.run(connection.close)
        finally:
            worker.close()


def _open(folder: Path | None) -> sqlite3.Connection:
    try:
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Only a new file is opened here: closing any descriptor would drop this process's lock on it.
            with suppress(FileExistsError):
                os.close(os.open(folder / FILE_NAME, os.O_CREAT | os.O_EXCL, 0o600))
        connection = sqlite3.connect(
            folder / FILE_NAME if folder else ":memory:",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            _prepare(connection, folder)
        except (sqlite3.Error, StorageFailed):
            connection.close()
            raise
    except (OSError, sqlite3.Error) as error:
        if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY":
            raise DataDirInUse(
                f"Another node has the data folder {folder} open. Close it, or give this one its own folder."
            ) from error
        raise StorageFailed(f"The data folder {folder} cannot be opened: {error}.") from error
    return connection


def _prepare(connection: sqlite3.Connection, folder: Path | None) -> None:
    # SQLite's own lock, held until we close and freed if we die, is what keeps a second node out.
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    version, application, tables = (
        connection.execute(query).fetchone()[0]
        for query in ("PRAGMA user_version", "PRAGMA application_id", "SELECT count(*) FROM sqlite_master")
    )
    if tables and application != APPLICATION_ID:
        raise StorageFailed(f"{FILE_NAME} in {folder} belongs to another program. Choose another folder.")
    if version > len(MIGRATIONS):
        raise StorageFailed(
            f"The data folder {folder} is of format {version}, and this release reads up to "
            f"{len(MIGRATIONS)}. Upgrade a2al-node."
        )
    for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {setting}")
    for number, script in enumerate(MIGRATIONS[version:], version + 1):
        connection.executescript(
            f"BEGIN; {script}; PRAGMA application_id = {APPLICATION_ID}; "
            f"PRAGMA user_version = {number}; COMMIT"
        )
