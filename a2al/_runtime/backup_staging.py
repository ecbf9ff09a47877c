"""The folders in which backups are made, and removing those that a crash has left, since they hold keys.

A staging folder is locked while it is in use. The data folder has a file of the same name that says where
it is, so the node's next start finds it. So does the next backup to the same place, by any node.
"""

import os
import shutil
import stat
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from a2al._db.lock import FileLock

PREFIX = ".unfinished-backup-"
_LOCK, _DRAFT = "lock", "draft"
_LOCKING_PATIENCE_S = 60  # for which a new folder is left alone, since its maker may be about to lock it


class Staging:
    """One staging folder in `parent`, for a backup of `data_folder`. Its methods block."""

    def __init__(self, data_folder: Path, parent: Path) -> None:
        for other in parent.glob(f"{PREFIX}*"):
            _remove_if_abandoned(other)
        self._folder = Path(tempfile.mkdtemp(dir=parent, prefix=PREFIX))  # mode 0700
        self._pointer = data_folder / self._folder.name
        self._lock: FileLock | None = None

    def begin(self) -> Path:
        """Return an empty folder to make the copy in."""
        with suppress(OSError):  # a file system with no locks still takes a backup
            self._lock = FileLock(self._folder / _LOCK)
        with suppress(OSError):  # and a disk that is full can still be backed up
            self._pointer.touch(0o600)
            self._pointer.write_bytes(os.fsencode(self._folder))
        draft = self._folder / _DRAFT
        draft.mkdir(mode=0o700)
        return draft

    def close(self) -> None:
        """Remove it, with the draft unless that has been moved out."""
        if self._lock:
            self._lock.release()
        shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):
            self._pointer.unlink()


def remove_abandoned(data_folder: Path) -> None:
    """Remove what this folder's backups left when their process died. What cannot go yet is tried again."""
    for pointer in data_folder.glob(f"{PREFIX}*"):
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
        is_new = time.time() - status.st_mtime < _LOCKING_PATIENCE_S and not (folder / _DRAFT).exists()
        if stat.S_ISDIR(status.st_mode) and is_ours and not is_new:
            FileLock(folder / _LOCK).release()
            shutil.rmtree(folder)
