"""Objects' files on disk: their paths, and reading and writing them by blocks on a thread of their own."""

import os
import stat
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext, suppress
from io import FileIO
from itertools import count
from pathlib import Path
from typing import TypeVar

from a2al._base.environment import Environment, Worker
from a2al._base.errors import StorageFailed
from a2al._base.folder_sync import sync_folder
from a2al._base.forks import OwningProcess
from a2al._runtime.forwarded import current_call
from a2al.core import arguments
from a2al.core.objects.refs import NAME_BYTES_MAX, ObjectHasher

BLOCK_BYTES = 2**20

T = TypeVar("T")


def user_path(path: str | os.PathLike[str], name: str) -> Path:
    """Return the absolute path that the argument `name` gives."""
    return current_call.get().absolute(Path(path_text(path, name)).expanduser())


def path_text(path: str | os.PathLike[str], name: str) -> str:
    """Check the argument `name`, and return it as this system spells it."""
    return for_system(arguments.path(path, name))


def for_system(name: str) -> str:
    """Spell a name for the disk: in UTF-8 if the locale cannot, as "C" spells only ASCII."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name


def as_text(path: Path) -> str:
    """Reverse `for_system`, for a path that must be valid Unicode, as in JSON."""
    return str(path).encode(errors="surrogateescape").decode(errors="replace")


class FileChanged(OSError):
    """A file is not as it was when it was hashed."""


def stamp_of(status: os.stat_result) -> str:
    """Make a file's *stamp*, which changes when the file does, and so can save hashing it again."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


class FileReader:
    """An open file. Every read raises `FileChanged` if it has been written to since it was opened."""

    def __init__(self, file: FileIO, worker: Worker) -> None:
        self._file = file
        self._worker = worker
        status = os.fstat(file.fileno())
        self.size = status.st_size
        self.stamp = stamp_of(status)

    async def read(self, start: int, hasher: ObjectHasher | None = None, *, size: int = BLOCK_BYTES) -> bytes:
        """Read up to one block, which is empty at the end. A hasher is given it on the same thread."""

        def work() -> bytes:
            data = self._read(start, size)
            if hasher:
                hasher.update(data)
            return data

        return await self._worker.run(work)

    async def read_as(self, start: int, convert: Callable[[bytes], bytes]) -> bytes:
        """Read up to one block, and convert it on the same thread."""
        return await self._worker.run(lambda: convert(self._read(start, BLOCK_BYTES)))

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        data = self._file.read(min(size, BLOCK_BYTES))
        if stamp_of(os.fstat(self._file.fileno())) != self.stamp:
            raise FileChanged("The file changed while it was being read.")
        return data

    async def hash(self) -> ObjectHasher:
        hasher = ObjectHasher()
        while await self.read(hasher.size, hasher):
            pass
        return hasher


@asynccontextmanager
async def reading(
    path: Path, environment: Environment, shared: Worker | None = None
) -> AsyncIterator[FileReader]:
    """Open a regular file for reading, with a worker of its own unless one is `shared`."""
    opened: list[FileIO] = []  # so that it is closed even if we are cancelled while it opens

    def work() -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for its writer
            raise OSError(f"{path} is not a regular file. Pass a file, or bytes.")
        opened.append(FileIO(path))

    with nullcontext(shared) if shared else closing(environment.worker()) as worker:
        try:
            await worker.run(work)
            yield FileReader(opened[0], worker)
        finally:
            for file in opened:
                file.close()


class PartialFile:
    """A file that is being written, under a temporary name. `hasher` has been given all that is in it."""

    def __init__(self, path: Path, file: FileIO, worker: Worker) -> None:
        self.hasher = ObjectHasher()
        self._path = path
        self._file = file
        self._worker = worker

    async def resume(self, size_max: int) -> None:
        """Take in what an earlier run left."""

        def read() -> bool:
            data = self._file.read(BLOCK_BYTES)
            self.hasher.update(data)
            return bool(data)

        while await self._run(read):
            pass
        if self.hasher.size > size_max:
            await self.discard()

    async def write(self, pieces: list[bytes]) -> None:
        await self._run(lambda: self._write(pieces))

    async def write_made(self, make: Callable[[], bytes]) -> None:
        """Write the bytes that a function makes, which is called on the file's thread too."""
        await self._run(lambda: self._write([make()]))

    def _write(self, pieces: list[bytes]) -> None:
        start = self.hasher.size
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[self._file.write(rest) :]
            self.hasher.update(piece)
        if sys.platform == "linux":  # the disk starts on it now, which leaves little for the final sync
            os.posix_fadvise(self._file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)

    async def discard(self) -> None:
        """Empty the file."""

        def work() -> None:
            self._file.truncate(0)
            self._file.seek(0)

        await self._run(work)
        self.hasher = ObjectHasher()

    async def finish(self, name: str, *, replace: bool) -> tuple[Path, str]:
        """Give it its final name, durably, with a number if that is taken. Return the path and its stamp."""

        def work() -> tuple[Path, str]:
            with self._file as file:  # Windows renames no open file
                os.fsync(file.fileno())
                written = os.fstat(file.fileno())
            wanted = self._path.with_name(for_system(name))
            path = self._path.replace(wanted) if replace else _move_beside(self._path, wanted)
            status = path.stat()
            if not os.path.samestat(written, status):
                raise FileChanged(f"another file has taken the place of {path.name}")
            sync_folder(path.parent)
            return path, stamp_of(status)

        return await self._run(work)

    async def _run(self, work: Callable[[], T]) -> T:
        with as_storage_failure(self._path):
            return await self._worker.write(work)


@asynccontextmanager
async def writing(
    path: Path, environment: Environment, *, resumable: bool, private: bool
) -> AsyncIterator[PartialFile]:
    """Open a partial file. If left unfinished it is deleted, unless it is `resumable` and not empty."""
    process = OwningProcess()
    with as_storage_failure(path):
        file = _open_part(path, 0o600 if private else 0o666)
    try:
        with file, closing(environment.worker()) as worker:
            yield PartialFile(path, file, worker)
    finally:
        if not process.is_another:  # a forked child leaves its parent's file alone
            _tidy(path, keep=resumable)


def _open_part(path: Path, mode: int) -> FileIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a shared folder, a link under this name may have been put there to be written through.
    with suppress(FileNotFoundError):
        found = path.lstat()
        if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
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
    """Number a name, unless it is the first. One that would be too long loses the end of its stem."""
    label = f" ({number})" if number > 1 else ""
    stem = wanted.stem
    suffix = wanted.suffix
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
    """Turn an error in writing at this path into `StorageFailed`."""
    try:
        yield
    except OSError as error:
        raise StorageFailed(
            f"A file cannot be written in {path.parent}: {error.strerror or error}. Mend that first."
        ) from error
