"""Files, read and written a block at a time on a thread of their own."""

import os
import stat
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from io import FileIO
from itertools import count
from pathlib import Path

from a2al._base.environment import Environment, Worker
from a2al._base.errors import StorageFailed
from a2al._base.folder_sync import sync_folder
from a2al._base.forks import Origin
from a2al._runtime.objects.paths import for_system
from a2al.core.objects.refs import NAME_BYTES_MAX
from a2al.core.objects.transfer import Digest

BLOCK_BYTES = 2**20


class Changed(OSError):
    """A file is not as it was when it was hashed."""


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class Reader:
    """Every read raises `Changed` if the file has been written to since it was opened."""

    def __init__(self, file: FileIO, worker: Worker) -> None:
        self._file = file
        self._worker = worker
        status = os.fstat(file.fileno())
        self.size, self.stamp = status.st_size, stamp_of(status)

    async def read(self, start: int, digest: Digest | None = None) -> bytes:
        def work() -> bytes:
            self._file.seek(start)
            data = self._file.read(BLOCK_BYTES)
            if stamp_of(os.fstat(self._file.fileno())) != self.stamp:
                raise Changed("The file changed while it was being read.")
            if digest:
                digest.absorb(data)
            return data

        return await self._worker.run(work)

    async def digest(self) -> Digest:
        digest = Digest()
        while await self.read(digest.size, digest):
            pass
        return digest


@asynccontextmanager
async def reading(path: Path, environment: Environment) -> AsyncIterator[Reader]:
    def work() -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for its writer
            raise OSError(f"{path} is not a regular file. Pass a file, or bytes.")
        opened.append(FileIO(path))

    opened: list[FileIO] = []
    with closing(environment.worker()) as worker:
        try:
            await worker.run(work)
            yield Reader(opened[0], worker)
        finally:
            for file in opened:
                file.close()


class Partial:
    """A file that is on its way, under a name of its own. `digest` is of all that is in it."""

    def __init__(self, path: Path, file: FileIO, worker: Worker) -> None:
        self.digest = Digest()
        self._path = path
        self._file = file
        self._worker = worker

    async def resume(self, size_max: int) -> None:
        """Take in what an earlier run left."""

        def read() -> bool:
            self.digest.absorb(data := self._file.read(BLOCK_BYTES))
            return bool(data)

        while await self._run(read):
            pass
        if self.digest.size > size_max:
            await self.discard()

    async def write(self, pieces: list[bytes]) -> None:
        def work() -> bool:
            start = self.digest.size
            for piece in pieces:
                rest = memoryview(piece)
                while rest:
                    rest = rest[self._file.write(rest) :]
                self.digest.absorb(piece)
            if sys.platform == "linux":  # the disk starts on it now, which leaves little for the final sync
                os.posix_fadvise(self._file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
            return True

        await self._run(work)

    async def discard(self) -> None:
        await self._run(lambda: self._file.seek(self._file.truncate(0)) == 0)
        self.digest = Digest()

    async def finish(self, name: str, *, replace: bool) -> tuple[Path, str]:
        """Give it its final name, durably, with a number if that is taken. Return the path and its stamp."""

        def work() -> bool:
            with self._file as file:  # Windows renames no open file
                os.fsync(file.fileno())
                written = os.fstat(file.fileno())
            path = self._path.with_name(for_system(name))
            path = self._path.replace(path) if replace else _move_beside(self._path, path)
            if not os.path.samestat(written, status := path.stat()):
                raise Changed(f"another file has taken the place of {path.name}")
            named.append((path, stamp_of(status)))
            sync_folder(path.parent)
            return True

        named: list[tuple[Path, str]] = []
        await self._run(work)
        return named[0]

    async def _run(self, work: Callable[[], bool]) -> bool:
        with as_storage_failure(self._path):
            return await self._worker.write(work)


@asynccontextmanager
async def writing(
    path: Path, environment: Environment, *, resumable: bool, private: bool
) -> AsyncIterator[Partial]:
    """What is unfinished at the end stays, if it is `resumable` and not empty."""
    origin = Origin()
    with as_storage_failure(path):
        file = _open_part(path, 0o600 if private else 0o666)
    try:
        with file, closing(environment.worker()) as worker:
            yield Partial(path, file, worker)
    finally:
        if not origin.is_parent:
            _tidy(path, keep=resumable)


def _open_part(path: Path, mode: int) -> FileIO:
    """In a shared folder, anything else under its name may have been put there to be written through."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        if not stat.S_ISREG((found := path.lstat()).st_mode) or found.st_nlink != 1:
            path.unlink()
    extra = os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    return FileIO(path, "r+", opener=lambda name, flags: os.open(name, flags | extra, mode))


def _move_beside(source: Path, wanted: Path) -> Path:
    """Move to the first free name. Linking claims one in a single step, so no other file can be replaced."""
    for number in count(1):
        path = _numbered(wanted, number)
        try:
            path.hardlink_to(source)
        except OSError:
            if os.path.lexists(path):
                continue
            return source.replace(path)  # this file system has no links
        source.unlink()
        break
    return path


def _numbered(wanted: Path, number: int) -> Path:
    """The first has no number. A name that would be too long loses the end of its stem."""
    label = f" ({number})" if number > 1 else ""
    stem, suffix = wanted.stem, wanted.suffix
    while len(os.fsencode(stem + label + suffix)) > NAME_BYTES_MAX:
        if len(stem) > 1:
            stem = stem[:-1]
        else:
            suffix = suffix[:-1]
    return wanted.with_name(stem + label + suffix)


def _tidy(path: Path, *, keep: bool) -> None:
    with suppress(OSError):
        if not (keep and path.stat().st_size):
            path.unlink()


@contextmanager
def as_storage_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageFailed(
            f"A file cannot be written in {path.parent}: {error.strerror or error}. Mend that first."
        ) from error
