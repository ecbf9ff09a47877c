"""The folder in which a shared node's processes find each other.

Each process holds a lock on a file of its own, and the owner holds one more. The system releases a lock when
its process ends, however that happens, so nobody is ever wrongly taken to be alive or dead.
"""

import hashlib
import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path

from a2al._base.errors import StorageFailed
from a2al._base.forks import OwningProcess
from a2al._db.lock import FileLock

FOLDER_NAME = "processes"
_OWNER_LOCK = "owner.lock"
_PROCESS_SUFFIX = ".process"


class ProcessFolder:
    """This process's place among those that share a data folder.

    Attributes:
        process: The name by which the others know this process.
        socket: Where the owner listens.
    """

    def __init__(self, data_folder: Path) -> None:
        if sys.platform == "win32":
            raise ValueError("`shared` needs Unix sockets, which Python does not have on Windows.")
        self.process = secrets.token_hex(8)
        self._path = data_folder / FOLDER_NAME
        self._made_by = OwningProcess()
        self._lock: FileLock | None = None
        # Frames are pickles of private classes, so only the same library on the same Python may connect.
        versions = f"{sys.modules['a2al'].__version__} {sys.version_info[:2]}"
        self.socket = self._path / f"{hashlib.sha256(versions.encode()).hexdigest()[:8]}.sock"
        self._own_file = self._path / f"{self.process}{_PROCESS_SUFFIX}"
        try:
            data_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_private()
        except OSError as error:
            raise StorageFailed(f"The data folder {data_folder} cannot be shared: {error}.") from error

    def enter(self) -> None:
        """Count among the live processes, until `leave`."""
        if self._lock is None:
            # Under its final name it is never unlocked, or it would be taken for a dead process's.
            new_file = self._own_file.with_suffix(".new")
            self._lock = FileLock(new_file)
            new_file.rename(self._own_file)

    def leave(self) -> None:
        if self._lock and not self._made_by.is_another:
            with suppress(OSError):
                self._own_file.unlink()
            self._lock.release()
            self._lock = None

    def try_to_own(self) -> FileLock | None:
        """Take the owner's lock, unless another process has it."""
        try:
            return FileLock(self._path / _OWNER_LOCK)
        except BlockingIOError:
            return None

    def live_processes(self) -> set[str]:
        """Name the processes that have the node open, and delete the files of those that were killed."""
        live = set()
        for path in self._path.glob(f"*{_PROCESS_SUFFIX}"):
            try:
                FileLock(path).release()
                path.unlink(missing_ok=True)
            except OSError:  # it is locked, or we cannot tell
                live.add(path.stem)
        return live

    def _make_private(self) -> None:
        """Whoever can reach the socket can do all that the node can, so only its user may enter."""
        self._path.mkdir(mode=0o700, exist_ok=True)
        if self._path.lstat().st_uid != os.geteuid():
            raise PermissionError("it is another user's, and only one user's processes can share a node")
        self._path.chmod(0o700)
