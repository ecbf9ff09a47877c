"""Files, read and written a block at a time on a thread of their own."""

import os
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from a2al._errors import StorageFailed
from a2al._system import System, Worker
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
        self._status = os.fstat(file.fileno())
        self.size, self.stamp = self._status.st_size, stamp_of(self._status)

    async def read(self, start: int, digest: Digest | None = None) -> bytes:
        def work() -> bytes:
            self._file.seek(start)
            data, now = self._file.read(BLOCK_BYTES), os.fstat(self._file.fileno())
            if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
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
async def reading(path: Path, system: System) -> AsyncIterator[Reader]:
    def work() -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for its writer
            raise OSError(f"{path} is not a regular file. Pass a file, or bytes.")
        opened.append(FileIO(path))

    opened: list[FileIO] = []
    with closing(system.worker()) as worker:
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
            for piece in pieces:
                rest = memoryview(piece)
                while rest:
                    rest = rest[self._file.write(rest) :]
                self.digest.absorb(piece)
            return True

        await self._run(work)

    async def discard(self) -> None:
        await self._run(lambda: self._file.seek(self._file.truncate(0)) == 0)
        self.digest = Digest()

    async def finish(self, name: Callable[[], Path]) -> tuple[Path, str]:
        """Give it its final name, durably. Return that and its stamp."""

        def work() -> bool:
            os.fsync(self._file.fileno())
            named.append(self._path.replace(name()))
            with suppress(PermissionError):  # Windows opens no folder
                descriptor = os.open(named[0].parent, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            return True

        named: list[Path] = []
        await self._run(work)
        return named[0], stamp_of(os.fstat(self._file.fileno()))

    async def _run(self, work: Callable[[], bool]) -> bool:
        with _as_storage_failure(self._path):
            return await self._worker.run(work)


@asynccontextmanager
async def writing(path: Path, system: System, *, resumable: bool) -> AsyncIterator[Partial]:
    """What is unfinished at the end stays, if it is `resumable` and not empty."""
    with _as_storage_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        flags = os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
        file = FileIO(path, "r+", opener=lambda name, mode: os.open(name, mode | flags, 0o600))
    try:
        with file, closing(system.worker()) as worker:
            yield Partial(path, file, worker)
    finally:
        _tidy(path, keep=resumable)


def _tidy(path: Path, *, keep: bool) -> None:
    with suppress(OSError):
        if not (keep and path.stat().st_size):
            path.unlink()


@contextmanager
def _as_storage_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageFailed(
            f"A file cannot be written in {path.parent}: {error.strerror or error}. Mend that first."
        ) from error
