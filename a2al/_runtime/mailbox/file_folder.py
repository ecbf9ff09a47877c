"""The folder in which this node's mailbox keeps others' sealed files, each under its row's number."""

import os
import re
import shutil
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from a2al._base.folder_sync import sync_folder

FINISHED_NAME = "[0-9]+"
_UNFINISHED = ".part"


class FileFolder:
    """The files of a mailbox. Its methods block, and raise `OSError`.

    A file is written after its row is committed, and is deleted after its row has gone. One that is whole
    loses its suffix, and never changes again. No file stays open between calls, so with one thread to make
    them all, even Windows can rename or delete any.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path.parent).free

    def size(self, number: int) -> int:
        try:
            return self._path_of(number).stat().st_size
        except FileNotFoundError:
            return 0

    def read(self, number: int, offset: int, count: int) -> bytes:
        with self._path_of(number).open("rb") as file:
            file.seek(offset)
            return file.read(count)

    def write(self, number: int, offset: int, data: bytes) -> None:
        """Write a part of a file. It is durable only after `sync`."""
        if not offset:
            self.path.mkdir(mode=0o700, exist_ok=True)
        with open(
            self._path_of(number), "r+b" if offset else "wb", opener=partial(os.open, mode=0o600)
        ) as file:
            file.seek(offset)
            file.write(data)
            if sys.platform == "linux":  # the disk starts on it now, which leaves little for the sync
                os.posix_fadvise(file.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)

    def sync(self, number: int, *, is_new: bool) -> None:
        with self._path_of(number).open("r+b") as file:
            os.fsync(file.fileno())
        if is_new:
            sync_folder(self.path)
            sync_folder(self.path.parent)

    def finish(self, number: int) -> None:
        """Mark a file as whole, so that backups copy it. It is read under either name."""
        with suppress(FileNotFoundError):
            (self.path / f"{number}{_UNFINISHED}").replace(self.path / str(number))

    def delete(self, number: int) -> None:
        self._path_of(number).unlink(missing_ok=True)

    def tidy(self, listed: set[int], whole: set[int]) -> set[int]:
        """Delete the files that are not listed, and finish those that are whole. Return those that stay."""
        try:
            stems = [name.removesuffix(_UNFINISHED) for name in os.listdir(self.path)]
        except FileNotFoundError:
            return set()
        found = {int(stem) for stem in stems if re.fullmatch(FINISHED_NAME, stem)}
        for number in found - listed:
            self.delete(number)
        for number in found & whole:
            self.finish(number)
        return found & listed

    def _path_of(self, number: int) -> Path:
        finished = self.path / str(number)
        return finished if finished.exists() else self.path / f"{number}{_UNFINISHED}"
