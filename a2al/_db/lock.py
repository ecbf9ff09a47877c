"""The locks that keep a database to one process.

SQLite's own are POSIX record locks, which a process loses as soon as it closes any descriptor of the file,
as a program that copies its data folder does. Ours belong to one descriptor each, and go when that is
closed or the process dies. A forked child closes its copies at once.
"""

import errno
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

_SQLITE_LOCK_START = 2**30  # where the file format puts SQLite's locks
_SQLITE_LOCK_BYTES = 512

_held: set["FileLock"] = set()


class FileLock:
    """An exclusive lock on a file, which is made if it is missing. Raises `BlockingIOError` if it is held.

    With `against_sqlite`, it excludes those who use SQLite's locks on that file. Where the system has no
    such lock, it raises `NotImplementedError`.
    """

    def __init__(self, path: Path, *, against_sqlite: bool = False) -> None:
        self._against_sqlite = against_sqlite
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        _held.add(self)
        try:
            _set_lock(self._descriptor, is_locked=True, against_sqlite=against_sqlite)
        except (OSError, NotImplementedError):
            self._close()
            raise

    def release(self) -> None:
        if self in _held:
            # Closing is not enough: a child that has only just been forked still shares the descriptor.
            with suppress(OSError):
                _set_lock(self._descriptor, is_locked=False, against_sqlite=self._against_sqlite)
            self._close()

    def _close(self) -> None:
        _held.remove(self)
        os.close(self._descriptor)


if sys.platform == "win32":
    import msvcrt

    def _set_lock(descriptor: int, *, is_locked: bool, against_sqlite: bool) -> None:
        if against_sqlite:
            raise NotImplementedError  # nor needed: here SQLite's own lock belongs to its handle
        os.lseek(descriptor, _SQLITE_LOCK_START, os.SEEK_SET)  # far out, since locked bytes cannot be read
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK if is_locked else msvcrt.LK_UNLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(errno.EAGAIN, "The file is locked") from error

else:
    import fcntl

    def _set_lock(descriptor: int, *, is_locked: bool, against_sqlite: bool) -> None:
        """Take or release the lock, without waiting.

        On macOS and the BSDs, `flock` excludes record locks too. Linux keeps the two kinds apart.
        """
        if sys.platform == "linux" and against_sqlite:
            if not hasattr(fcntl, "F_OFD_SETLK"):
                raise NotImplementedError
            kind = fcntl.F_WRLCK if is_locked else fcntl.F_UNLCK
            request = struct.pack("hhqqi0q", kind, os.SEEK_SET, _SQLITE_LOCK_START, _SQLITE_LOCK_BYTES, 0)
            try:
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
            except PermissionError as error:
                raise BlockingIOError(errno.EAGAIN, "The file is locked") from error
            except OSError as error:
                if error.errno == errno.EINVAL:
                    raise NotImplementedError from error
                raise
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)

    def _close_in_child() -> None:
        """Close a forked child's copies of the descriptors. Unlocking would unlock for the parent too."""
        for lock in list(_held):
            lock._close()

    os.register_at_fork(after_in_child=_close_in_child)
