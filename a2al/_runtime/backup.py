"""Copying a node's data folder while it is in use.

The copy is made in a staging folder beside its destination, and moved out once it is whole and on disk.

A staging folder that a crash leaves has keys in it, so it must not be forgotten. The data folder has a file
of the same name that says where it is, and the node's next start removes it. So does the next backup to the
same place, by any node. One that is still in use is locked, and so is left alone.
"""

import os
import re
import shutil
import stat
import sys
import tempfile
import time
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
from a2al._db.lock import FileLock
from a2al._runtime import schema
from a2al._runtime.keys.stored_keys import MASTER_KEYS_FOLDER
from a2al._runtime.mailbox.file_folder import FINISHED_NAME

BLOCK_BYTES = 2**20
_SQLITE_LOCKS = range(2**30, 2**30 + 512)  # bytes that hold no data, and that Windows lets nobody else read

_STAGING_PREFIX = ".unfinished-backup-"
_LOCK_FILE = "lock"
_DRAFT_FOLDER = "draft"
_LOCK_GRACE_S = 60  # for which a new staging folder is left alone, since its maker may be about to lock it


async def back_up(
    store: Store,
    source: Path,
    target: Path,
    environment: Environment,
    add_files: Callable[[Path], object] | None = None,
) -> None:
    """Copy the data folder `source`, whose open database is `store`, to `target`. See `Node.backup`.

    `add_files` is called with the unfinished copy, on a worker thread, and may put more files in it.
    """
    copy = _Copy(source, target)
    with closing(environment.worker()) as worker:
        try:
            await worker.run(copy.begin)
            # Most objects are copied here, a block at a time, while the node goes on committing.
            with closing(copy.update_files()) as steps:
                while await worker.write(partial(next, steps, False)):
                    pass
            await run_shielded(lambda: store.run(lambda db: copy.take_snapshot()))
            if add_files:
                await worker.write(partial(add_files, copy.draft))
            await worker.write(copy.finish)
        except _TargetInUse:
            raise FileExistsError(f"{target} exists, and is not an empty folder. Name a new one.") from None
        except OSError as error:
            raise StorageFailed(f"No backup could be made in {target}: {error}.") from error
        finally:
            await run_shielded(partial(worker.run, copy.discard))


class _TargetInUse(OSError):
    """Something other than an empty folder is where the copy should go."""


class _Copy:
    """One backup in the making, as the steps that `back_up` takes. Its methods block."""

    draft: Path  # the unfinished copy, from `begin` on

    def __init__(self, source: Path, target: Path) -> None:
        self._source = source
        self._target = target
        self._copied: set[Path] = set()  # relative to either folder
        self._staging: StagingFolder | None = None

    def begin(self) -> None:
        """Check the target, and make the staging folder beside it."""
        target = Path(os.path.realpath(self._target))
        self._target = target
        if target.is_relative_to(self._source.resolve()):
            raise ValueError(f"A backup goes outside the data folder, and {target} is inside it.")
        self._check_free()
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._staging = StagingFolder(self._source, target.parent)
        self.draft = self._staging.begin()

    def update_files(self) -> Generator[bool, None, None]:
        """Bring the copy's master keys, objects and mailbox's files up to date, yielding after each block.

        No such file ever changes, so it is enough to compare their names.
        """
        names = set(self._list(Path(MASTER_KEYS_FOLDER), r".*\.json"))
        for agent_folder in self._list(Path(schema.OBJECTS_FOLDER), "[0-9a-f]+"):
            names.update(self._list(agent_folder, "[0-9a-f]{64}"))  # which leaves out unfinished files
        names.update(self._list(Path(schema.MAILBOX_FOLDER), FINISHED_NAME))
        for name in self._copied - names:
            (self.draft / name).unlink()
        self._copied &= names
        for name in sorted(names - self._copied):
            was_there = yield from self._copy_file(name)
            if was_there:
                self._copied.add(name)

    def take_snapshot(self) -> None:
        """Copy the database, and the files that have come since `update_files`.

        Run it as a job of the store, so that nothing commits meanwhile. The database and its log then stand
        still. So does every file that a row names, since a file is made before its row is committed, and
        deleted only after its row has gone.
        """
        for _ in self.update_files():
            pass
        for _ in self._copy_file(Path(schema.FILE_NAME), skip=_SQLITE_LOCKS):
            pass
        for _ in self._copy_file(Path(f"{schema.FILE_NAME}-wal")):
            pass

    def finish(self) -> None:
        """Check the copy, make it durable, and move it to the target."""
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
        """Remove the staging folder, whether or not the backup has succeeded."""
        if self._staging:
            self._staging.close()

    def _list(self, folder: Path, pattern: str) -> list[Path]:
        """List the source's matching names in a folder. `glob` would hide that it cannot be read."""
        try:
            names = os.listdir(self._source / folder)
        except FileNotFoundError:
            return []
        return [folder / name for name in names if re.fullmatch(pattern, name)]

    def _check_free(self) -> None:
        if os.path.lexists(self._target) and (not self._target.is_dir() or any(self._target.iterdir())):
            raise _TargetInUse

    def _copy_file(self, name: Path, skip: range | None = None) -> Generator[bool, None, bool]:
        """Copy a file but for the bytes in `skip`, yielding after each block. Return whether it was there."""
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


class StagingFolder:
    """A temporary folder in `parent`, in which a backup of `data_folder` is made. Its methods block."""

    def __init__(self, data_folder: Path, parent: Path) -> None:
        for other in parent.glob(f"{_STAGING_PREFIX}*"):
            _remove_if_abandoned(other)
        self._folder = Path(tempfile.mkdtemp(dir=parent, prefix=_STAGING_PREFIX))  # mode 0700
        self._pointer = data_folder / self._folder.name
        self._lock: FileLock | None = None

    def begin(self) -> Path:
        """Lock the folder and note where it is. Return an empty folder inside it, to make the copy in."""
        with suppress(OSError):  # a file system with no locks still takes a backup
            self._lock = FileLock(self._folder / _LOCK_FILE)
        with suppress(OSError):  # and a disk that is full can still be backed up
            self._pointer.touch(0o600)
            self._pointer.write_bytes(os.fsencode(self._folder))
        draft = self._folder / _DRAFT_FOLDER
        draft.mkdir(mode=0o700)
        return draft

    def close(self) -> None:
        """Remove the folder, with the copy unless that has been moved out."""
        if self._lock:
            self._lock.release()
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):
            self._pointer.unlink()


def remove_abandoned(data_folder: Path) -> None:
    """Remove what this folder's backups left when their process died. What cannot go yet is tried again."""
    for pointer in data_folder.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError, ValueError):
            folder = Path(os.fsdecode(pointer.read_bytes()))
            if folder.name == pointer.name:
                _remove_if_abandoned(folder)
            if folder.name != pointer.name or not folder.exists():
                pointer.unlink()


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):  # it is locked, or has gone
        status = folder.lstat()
        is_ours = sys.platform == "win32" or status.st_uid == os.geteuid()
        is_new = time.time() - status.st_mtime < _LOCK_GRACE_S and not (folder / _DRAFT_FOLDER).exists()
        if stat.S_ISDIR(status.st_mode) and is_ours and not is_new:
            FileLock(folder / _LOCK_FILE).release()
            shutil.rmtree(folder)
