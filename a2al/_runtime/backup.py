"""Copying a node's data folder while it is in use.

The copy is made in a staging folder beside its destination, and moved out once it is whole and on disk.
"""

import os
import re
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from a2al._base.concurrency import run_shielded
from a2al._base.environment import Environment
from a2al._base.errors import StorageFailed
from a2al._base.folder_sync import sync_folder
from a2al._db import opening
from a2al._db.database import Store
from a2al._runtime import schema
from a2al._runtime.backup_staging import Staging
from a2al._runtime.keys import master_keys

OBJECTS_FOLDER = "objects"
BLOCK_BYTES = 2**20
_SQLITE_LOCKS = range(2**30, 2**30 + 512)  # bytes that hold no data, and that Windows lets nobody else read


async def back_up(
    store: Store,
    source: Path,
    target: Path,
    environment: Environment,
    add_to: Callable[[Path], object] | None = None,
) -> None:
    """`store` is the open database of `source`. `add_to` may put more files in the copy."""
    copy = _Copy(source, target)
    with closing(environment.worker()) as worker:
        try:
            await worker.run(copy.begin)
            # Most objects are copied here, a block at a time, while the node goes on committing.
            with closing(copy.update_files()) as steps:
                while await worker.write(partial(next, steps, False)):
                    pass
            await run_shielded(lambda: store.run(lambda db: copy.take_snapshot()))
            if add_to:
                await worker.write(partial(add_to, copy.draft))
            await worker.write(copy.finish)
        except _Taken:
            raise FileExistsError(f"{target} exists, and is not an empty folder. Name a new one.") from None
        except OSError as error:
            raise StorageFailed(f"No backup could be made in {target}: {error}.") from error
        finally:
            await run_shielded(partial(worker.run, copy.discard))


class _Taken(OSError):
    """Something is where the copy should go."""


class _Copy:
    """One backup on its way. Its methods block."""

    draft: Path  # from `begin`

    def __init__(self, source: Path, target: Path) -> None:
        self._source = source
        self._target = target
        self._copied: set[Path] = set()  # relative to either folder
        self._staging: Staging | None = None

    def begin(self) -> None:
        self._target = target = Path(os.path.realpath(self._target))
        if target.is_relative_to(self._source.resolve()):
            raise ValueError(f"A backup goes outside the data folder, and {target} is inside it.")
        self._check_free()
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._staging = Staging(self._source, target.parent)
        self.draft = self._staging.begin()

    def update_files(self) -> Generator[bool, None, None]:
        """Bring the keys and objects up to date, yielding after each block. No such file ever changes."""
        names = set(self._list(Path(master_keys.MASTER_KEYS_FOLDER), r".*\.json"))
        for agent in self._list(Path(OBJECTS_FOLDER), "[0-9a-f]+"):
            names.update(self._list(agent, "[0-9a-f]{64}"))  # and so no file that is still on its way
        for name in self._copied - names:
            (self.draft / name).unlink()
        self._copied &= names
        for name in sorted(names - self._copied):
            if (yield from self._copy_file(name)):
                self._copied.add(name)

    def take_snapshot(self) -> None:
        """As a job of the store, so that nothing commits meanwhile.

        The database and its log then stand still. So does every file that a row names, since a file is made
        before its row is committed, and deleted only after its row has gone.
        """
        for _ in self.update_files():
            pass
        for name in (schema.FILE_NAME, f"{schema.FILE_NAME}-wal"):
            for _ in self._copy_file(Path(name), skip=_SQLITE_LOCKS if name == schema.FILE_NAME else None):
                pass

    def finish(self) -> None:
        # Opening the copy checks it, and closing folds the log into it.
        opening.Database(self.draft, schema.NODE, upgrade=False).close()
        for folder, _, names in os.walk(self.draft, topdown=False):
            for name in names:
                with Path(folder, name).open("r+b") as file:
                    os.fsync(file.fileno())
            sync_folder(Path(folder))
        self._check_free()
        with suppress(FileNotFoundError):
            self._target.rmdir()  # Windows renames nothing onto a folder, even an empty one
        self.draft.rename(self._target)
        sync_folder(self._target.parent)

    def discard(self) -> None:
        if self._staging:
            self._staging.close()

    def _list(self, folder: Path, pattern: str) -> list[Path]:
        """Unlike `glob`, it raises if the folder cannot be read."""
        try:
            return [
                folder / name for name in os.listdir(self._source / folder) if re.fullmatch(pattern, name)
            ]
        except FileNotFoundError:
            return []

    def _check_free(self) -> None:
        if os.path.lexists(self._target) and (not self._target.is_dir() or any(self._target.iterdir())):
            raise _Taken

    def _copy_file(self, name: Path, skip: range | None = None) -> Generator[bool, None, bool]:
        """Yield after each block. Return whether the file was there."""
        try:
            original = (self._source / name).open("rb", buffering=0)
        except FileNotFoundError:
            return False
        with original:
            for folder in reversed(name.parents):
                (self.draft / folder).mkdir(mode=0o700, exist_ok=True)
            with open(self.draft / name, "wb", opener=partial(os.open, mode=0o600)) as copy:
                while block := original.read(BLOCK_BYTES):
                    copy.write(block)
                    if skip and copy.tell() == skip.start:
                        copy.seek(original.seek(skip.stop))
                    yield True
        return True
