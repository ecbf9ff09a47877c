"""The objects that one agent holds: its own copies, and users' files that are served from where they lie."""

import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from attrs import evolve

from a2al._features.messages.journal import Change, Journal
from a2al._features.objects import disk
from a2al._features.objects.disk import Changed, Reader
from a2al._store import objects
from a2al._store.objects import Held
from a2al.core.objects.refs import Attachment, ObjectRef

File = ObjectRef | os.PathLike[str] | bytes
"""What a `file=` option takes."""

ALWAYS_HASHED_BYTES = (
    8 * 2**20
)  # so small a file can be written, hashed and changed within one tick of its times


def user_path(path: str | os.PathLike[str], name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`{name}` is a path, not {type(path).__name__}.")
    return Path(path).expanduser().absolute()


class Shelf:
    """With no `folder`, copies go in a temporary one that is removed at the close."""

    def __init__(self, journal: Journal, folder: Path | None) -> None:
        self.journal = journal
        self._folder = folder
        self._is_temporary = folder is None

    @property
    def folder(self) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="a2al-"))
        return self._folder

    def close(self) -> None:
        if self._folder and (self._is_temporary or self.journal.resident.removed):
            shutil.rmtree(self._folder, ignore_errors=True)

    def path(self, held: Held) -> Path:
        return Path(held.path) if held.path else self.folder / held.ref.id

    async def find(self, id: str) -> Held | None:
        return await self.journal.run(lambda change: objects.find(change.db, change.agent, id), brief=True)

    async def put_in_place(self, path: Path, name: str) -> ObjectRef:
        async with disk.reading(path, self.journal.system) as reader:
            ref = ObjectRef((await reader.digest()).id, name, reader.size)
        await self.keep(Held(ref, str(path), reader.stamp))
        return ref

    async def put_copy(self, source: Path | bytes, name: str) -> ObjectRef:
        self.journal.check_open()
        system = self.journal.system
        draft = self.folder / f"{system.random.randbytes(16).hex()}.copy"
        async with disk.writing(draft, system, resumable=False) as partial:
            if isinstance(source, bytes):
                await partial.write([source])
            else:
                async with disk.reading(source, system) as reader:
                    while data := await reader.read(partial.digest.size):
                        await partial.write([data])
            ref = ObjectRef(partial.digest.id, name, partial.digest.size)
            _, stamp = await partial.finish(lambda: self.folder / ref.id)
        await self.keep(Held(ref, None, stamp))
        return ref

    async def keep(self, held: Held, audience: bytes = b"") -> None:
        """A copy of our own is not given up for a user's file, which may change."""

        def work(change: Change) -> None:
            before = objects.find(change.db, change.agent, held.ref.id)
            if not (held.path and before and not before.path and self.path(before).exists()):
                objects.save(change.db, change.agent, held)
            if audience:
                objects.share(change.db, change.agent, held.ref.id, audience)

        await self.journal.run(work)

    async def attach(self, file: File | None) -> Attachment | None:
        if file is None:
            return None
        if isinstance(file, ObjectRef):
            if (held := await self.find(file.id)) is None:
                raise LookupError(f"This agent does not hold {file.id}. Call `objects.get` or `objects.put`.")
            ref = evolve(file, size=held.ref.size)
        elif isinstance(file, os.PathLike):
            ref = await self.put_copy(path := user_path(file, "file"), path.name)
        elif isinstance(file, bytes | bytearray | memoryview):
            ref = await self.put_copy(bytes(file), "")
        else:
            raise TypeError(f"`file` is an ObjectRef, a Path or bytes, not {type(file).__name__}.")
        return Attachment(ref, self.journal.system.random.randbytes(32).hex())

    async def is_sound(self, held: Held) -> bool:
        with suppress(OSError):
            async with self.reading(held):
                return True
        return False

    @asynccontextmanager
    async def reading(self, held: Held) -> AsyncIterator[Reader]:
        """Raise `Changed` unless the file still has the object's bytes, and `OSError` if it has gone."""
        async with disk.reading(self.path(held), self.journal.system) as reader:
            is_trusted = reader.stamp == held.stamp and reader.size > ALWAYS_HASHED_BYTES
            if reader.size != held.ref.size or not (is_trusted or (await reader.digest()).id == held.ref.id):
                raise Changed(f"{self.path(held)} has changed.")
            if reader.stamp != held.stamp:  # it was only touched, or its folder was moved
                await self.keep(evolve(held, stamp=reader.stamp))
            yield reader
