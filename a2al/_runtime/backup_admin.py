"""Backups that also have the host's settings, of a folder whose node is open or is not."""

from collections.abc import Callable
from pathlib import Path

from a2al import Node, StorageFailed
from a2al._base.environment import current_environment
from a2al._db.database import open_store
from a2al._runtime import backup, schema


async def of_node(node: Node, target: Path, add_to: Callable[[Path], object]) -> None:
    await node._back_up(target, add_to)


async def of_folder(folder: Path, target: Path, add_to: Callable[[Path], object]) -> None:
    """It opens only the database, so nothing is sent or received. An earlier release can open both still."""
    if not (folder / schema.FILE_NAME).exists():
        raise StorageFailed(f"{folder} is not a data folder: it has no {schema.FILE_NAME}. Check --data-dir.")
    async with open_store(
        folder, environment := current_environment.get(), schema.NODE, upgrade=False
    ) as store:
        await backup.back_up(store, folder, target, environment, add_to)
