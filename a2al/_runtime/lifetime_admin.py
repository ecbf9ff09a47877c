"""The library's own way of owning tasks, and whether a folder is in use."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from anyio.abc import TaskGroup

from a2al._base.concurrency import open_tasks
from a2al._runtime.schema import FILE_NAME


def is_in_use(folder: Path) -> bool:
    """The log goes when a node closes its database. One that has crashed leaves it, though."""
    return (folder / f"{FILE_NAME}-wal").exists()


@asynccontextmanager
async def open_task_group() -> AsyncIterator[TaskGroup]:
    """Its tasks are cancelled when the block ends, and the block's exception comes out as itself."""
    async with open_tasks() as tasks:
        yield tasks._group
