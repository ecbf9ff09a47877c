"""The part of this node's mailbox that keeps large files, for the agents that it serves and their peers."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio
from attrs import Factory, define, evolve, frozen

from a2al._base.environment import Environment, SharedWorker
from a2al._base.errors import ConnectionLost
from a2al._db.database import Store
from a2al._net.rpc import TIMEOUT_S, answer
from a2al._net.stream import AsyncStream
from a2al._runtime.clock import Clock
from a2al._runtime.mailbox import files_sql, mailbox_sql
from a2al._runtime.mailbox.file_folder import FileFolder
from a2al._runtime.mailbox.files_sql import HeldFile
from a2al._runtime.mailbox.piece_reader import BLOCK_BYTES, PieceReader
from a2al.core.addresses import origin
from a2al.core.bounded import FairSlots, RateLimiter
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import mailbox_files
from a2al.core.messages.letters import LIFETIME_S, frame
from a2al.core.messages.mailbox_files import (
    UNFINISHED_LIFETIME_S,
    FileRequest,
    FileState,
    FileStatus,
    GetFile,
    PutFile,
    QueryFile,
    ReleaseFile,
    whole_pieces,
)
from a2al.core.messages.mailbox_terms import MailboxTerms

T = TypeVar("T")

TRANSFERS_MAX = 32  # each has a block of memory
# An upload is made durable at whichever of these is reached first.
SAVE_BYTES = 8 * 2**20
SAVE_INTERVAL_S = 1.0
DISK_SPARE_BYTES = 64 * 2**20  # that files leave free, for the database
EARLY_RELEASES_PER_S = 2.0  # from one origin, of files that are not here
EARLY_RELEASES_BURST = 256

logger = logging.getLogger("a2al.store")


@define
class _Writer:
    """The right to write one file. `stream` is that of its latest upload."""

    lock: anyio.Lock = Factory(anyio.Lock)
    stream: AsyncStream | None = None


@frozen
class _Outcome:
    """What a request has found or done. `dropped` is the number of a file whose row has gone."""

    state: FileState
    file: HeldFile | None = None
    dropped: int | None = None


class FileServer:
    """Answers the requests of `mailbox_files`. With no `folder` it keeps no files."""

    def __init__(
        self, store: Store, clock: Clock, terms: MailboxTerms, folder: Path | None, environment: Environment
    ) -> None:
        self._store = store
        self._clock = clock
        self._terms = terms
        self._has_folder = folder is not None
        self._folder = FileFolder(folder or Path())
        self._worker = SharedWorker(environment)
        self._slots = FairSlots(TRANSFERS_MAX)
        self._early_releases = RateLimiter(per_s=EARLY_RELEASES_PER_S, burst=EARLY_RELEASES_BURST)
        self._writers: WeakValueDictionary[int, _Writer] = WeakValueDictionary()

    async def load(self) -> None:
        """Delete files with no row and rows with no file, which a crash or a backup may have left."""

        def work(db: Connection) -> None:
            listed = files_sql.numbers(db)
            try:
                on_disk = self._folder.tidy(listed, whole=files_sql.numbers(db, only_whole=True))
            except OSError as error:
                logger.error("The mailbox cannot tidy its files in %s: %s", self._folder.path, error)
                return
            for number in listed - on_disk:
                files_sql.remove(db, number)

        if self._has_folder:
            await self._store.run(work)

    async def sweep(self) -> None:
        """Drop the files that have expired."""
        reading = self._clock.read()
        cutoffs = reading.cutoff(LIFETIME_S), reading.cutoff(UNFINISHED_LIFETIME_S)
        if self._has_folder:
            await self._delete(await self._store.run(lambda db: files_sql.expire(db, *cutoffs)))

    async def serve(self, stream: AsyncStream, request: FileRequest, on_full: Callable[[AID], None]) -> None:
        """Answer one request. `on_full` is told of a sender whose file there is no space for."""
        peer_origin = origin(stream.connection.address)
        if not self._has_folder:
            status = FileStatus(FileState.REFUSED)
        elif isinstance(request, QueryFile):
            status = _status_of(await self._find_readable(request, stream.peer))
        elif isinstance(request, ReleaseFile):
            status = await self._release(request, stream.peer, peer_origin)
        elif not self._slots.has_slot_for(peer_origin):
            status = FileStatus(FileState.BUSY)
        elif isinstance(request, GetFile):
            with self._slots.occupy(peer_origin), self._worker.using():
                await self._send(stream, request)
            return
        else:
            with self._slots.occupy(peer_origin), self._worker.using():
                status = await self._put(stream, request, peer_origin)
            if status.state is FileState.FULL:
                on_full(stream.peer)
        answer(stream, frame(status.fields()))

    async def _find_readable(self, request: QueryFile | GetFile, asker: AID) -> HeldFile | None:
        file = await self._store.run(
            lambda db: files_sql.find(db, request.sender, request.handle), on_loop=True
        )
        return file if file and (asker == request.sender or asker in file.readers) else None

    async def _send(self, stream: AsyncStream, request: GetFile) -> None:
        """Send what is held, for as long as the reader has the right. An upload may add to it meanwhile."""
        file = await self._find_readable(request, stream.peer)
        stream.write(frame(_status_of(file).fields()))
        offset = request.start
        while file and offset < file.held:
            read = partial(self._folder.read, file.number, offset, min(BLOCK_BYTES, file.held - offset))
            try:
                data = await self._read(read)
            except OSError as error:
                logger.warning("The mailbox cannot read a file in %s: %s", self._folder.path, error)
                return
            if not data:
                return
            await stream.drain(TIMEOUT_S)
            stream.write(data)
            offset += len(data)
            file = await self._find_readable(request, stream.peer)

    async def _put(self, stream: AsyncStream, request: PutFile, peer_origin: str) -> FileStatus:
        """Take what a file lacks, and return the last status to answer with."""
        try:
            free_bytes = await self._read(self._folder.free_bytes)
            admit = partial(
                self._admit, stream.peer, request, peer_origin, free_bytes, self._clock.read().wall
            )
            outcome = await self._commit(admit)
            if outcome.file is None:
                return FileStatus(outcome.state)
            writer = self._writer(outcome.file.number, stream)
            async with writer.lock:
                return await self._resume(stream, request.handle)
        except OSError as error:
            logger.error("The mailbox cannot write a file in %s: %s", self._folder.path, error)
            return FileStatus(FileState.FULL)

    def _admit(
        self, sender: AID, request: PutFile, peer_origin: str, free_bytes: int, wall: float, db: Connection
    ) -> _Outcome:
        """Reserve space for a new file, or give one that is here its new readers."""
        is_guest = not self._terms.serves(sender)
        if is_guest and not (len(request.readers) == 1 and self._terms.serves(request.readers[0])):
            return _Outcome(FileState.REFUSED)
        released = files_sql.released_by(db, sender, request.handle)
        readers = tuple(reader for reader in request.readers if reader not in released)
        file = files_sql.find(db, sender, request.handle)
        if file and file.size != request.size:
            raise Malformed("the file has changed its size")
        if file:
            return _keep_for(db, file, readers)
        if not readers:
            return _Outcome(FileState.RELEASED)
        quota_bytes = mailbox_sql.served_free_bytes(db, self._terms, sender, readers[0], peer_origin)
        disk_bytes = free_bytes - files_sql.unwritten_bytes(db) - DISK_SPARE_BYTES
        if mailbox_files.charge(request.size) > min(quota_bytes, disk_bytes):
            return _Outcome(FileState.FULL)
        files_sql.add(db, sender, evolve(request, readers=readers), peer_origin, wall, is_guest=is_guest)
        return _Outcome(FileState.HELD, files_sql.find(db, sender, request.handle))

    async def _resume(self, stream: AsyncStream, handle: bytes) -> FileStatus:
        """Tell the sender how much is here, and take the rest. What has come is saved, however that ends."""
        file = await self._find_readable(QueryFile(stream.peer, handle), stream.peer)
        if file is None:
            return FileStatus(FileState.MISSING)
        on_disk = await self._read(partial(self._folder.size, file.number))
        if on_disk < file.held:
            file = await self._save(file, whole_pieces(on_disk, file.size))
        if file.held == file.size:
            return _status_of(file)
        stream.write(frame(_status_of(file).fields()))
        stream.push()
        reader = PieceReader(stream, file.size - file.held, TIMEOUT_S)
        written = file.held
        save_at = anyio.current_time() + SAVE_INTERVAL_S
        with suppress(ConnectionLost, TimeoutError):
            while data := await reader.read():
                await self._write(partial(self._folder.write, file.number, written, data))
                written += len(data)
                if written - file.held >= SAVE_BYTES or anyio.current_time() >= save_at:
                    file = await self._save(file, written)
                    save_at = anyio.current_time() + SAVE_INTERVAL_S
        if written > file.held:
            file = await self._save(file, written)
        return _status_of(await self._find_readable(QueryFile(stream.peer, handle), stream.peer))

    async def _save(self, file: HeldFile, held: int) -> HeldFile:
        """Make the first bytes of a file durable, and record that."""
        if held:
            await self._write(partial(self._folder.sync, file.number, is_new=not file.held))
        wall = self._clock.read().wall
        await self._store.run(lambda db: files_sql.set_held(db, file.number, held, wall), on_loop=True)
        if held == file.size:
            await self._write(partial(self._folder.finish, file.number))
        return evolve(file, held=held)

    async def _release(self, request: ReleaseFile, asker: AID, peer_origin: str) -> FileStatus:
        sender, handle = request.sender, request.handle
        wall = self._clock.read().wall
        is_served = self._terms.serves(sender) or self._terms.serves(asker)
        may_be_early = is_served and self._early_releases.try_acquire(peer_origin, anyio.current_time())

        def work(db: Connection) -> _Outcome:
            file = files_sql.find(db, sender, handle)
            is_reader = file is not None and asker in file.readers
            if asker != sender and (is_reader or may_be_early):
                files_sql.add_release(db, sender, handle, asker, wall)
            if file is None:
                return _Outcome(FileState.RELEASED)
            others = tuple(reader for reader in file.readers if reader != asker)
            return _keep_for(db, file, () if asker == sender else others)

        await self._commit(work)
        return FileStatus(FileState.RELEASED)  # whatever it has found, so that a stranger learns nothing

    async def _commit(self, work: Callable[[Connection], _Outcome]) -> _Outcome:
        outcome = await self._store.run(work)
        if outcome.dropped is not None:
            await self._delete([outcome.dropped])
        return outcome

    async def _delete(self, numbers: Collection[int]) -> None:
        """Delete the files whose rows have gone, each once its upload has stopped."""
        for number in numbers:
            writer = self._writer(number, None)
            async with writer.lock:
                try:
                    await self._write(partial(self._folder.delete, number))
                except OSError as error:
                    logger.error("The mailbox cannot delete a file in %s: %s", self._folder.path, error)

    async def _read(self, work: Callable[[], T]) -> T:
        with self._worker.using() as worker:
            return await worker.run(work)

    async def _write(self, work: Callable[[], None]) -> None:
        with self._worker.using() as worker:
            await worker.write(work)

    def _writer(self, number: int, stream: AsyncStream | None) -> _Writer:
        """Cut off any upload of a file, in favour of this one. Its sender may have restarted."""
        writer = self._writers.setdefault(number, _Writer())
        if writer.stream:
            writer.stream.abort()
        writer.stream = stream
        return writer


def _keep_for(db: Connection, file: HeldFile, readers: tuple[AID, ...]) -> _Outcome:
    """Keep a file for these readers only, or drop it if there are none."""
    if not readers:
        files_sql.remove(db, file.number)
        return _Outcome(FileState.RELEASED, dropped=file.number)
    files_sql.set_readers(db, file.number, readers)
    return _Outcome(FileState.HELD, file)


def _status_of(file: HeldFile | None) -> FileStatus:
    return FileStatus(FileState.HELD, file.held) if file else FileStatus(FileState.MISSING)
