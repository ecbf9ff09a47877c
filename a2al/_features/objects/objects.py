"""An agent's objects, as its user manages them."""

import builtins
import inspect
import os
import shutil
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Self, final
from weakref import WeakValueDictionary

import anyio
from attrs import evolve, frozen

from a2al._background import see_through, with_checkpoints
from a2al._errors import StorageFailed
from a2al._features import arguments
from a2al._features.access import Rulebook
from a2al._features.objects import disk
from a2al._features.objects.disk import Partial
from a2al._features.objects.fetching import Fetch
from a2al._features.objects.shelf import Shelf, user_path
from a2al._features.objects.sources import find_leads
from a2al._features.rooms.seats import Seats
from a2al._forks import Origin
from a2al._net.pool import Pool
from a2al._store import objects
from a2al._store.objects import Held
from a2al.core.objects.refs import ObjectRef, file_name, object_id

UNDECLARED_BYTES_MAX = 2**30

StrPath = str | os.PathLike[str]
Progress = Callable[[int, int | None], object]


@final
@with_checkpoints
class Objects:
    """`agent.objects`: files of any size, named by their hash. None is fetched until it is asked for."""

    def __init__(self, shelf: Shelf, seats: Seats, rulebook: Rulebook, pool: Pool) -> None:
        self._origin = Origin()
        self._shelf = shelf
        self._journal = shelf.journal
        self._seats = seats
        self._rulebook = rulebook
        self._pool = pool
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def put(self, source: StrPath | bytes, *, name: str | None = None) -> ObjectRef:
        """Hash a file where it lies, or keep a copy of bytes. Nobody may fetch it until it is sent."""
        self._journal.check_open()
        if isinstance(source, bytes | bytearray | memoryview):
            return await self._shelf.put_copy(bytes(source), file_name("" if name is None else name))
        path = user_path(source, "source")
        return await self._shelf.put_in_place(path, file_name(path.name if name is None else name))

    async def get(
        self,
        ref: ObjectRef | str,
        dest: StrPath | None = None,
        *,
        progress: Progress | None = None,
        max_bytes: int | None = None,
    ) -> Path:
        """The path of the verified bytes, fetched if need be. A fetch that was cut short goes on.

        `dest` is a file to replace, or a folder to add it to. `progress(done, total)` is called as it comes.
        """

        async def settle() -> Path:
            name = target.name or (wanted.name if target.folder else wanted.id)
            path, stamp = await file.finish(name, replace=bool(target.name) or dest is None)
            kept = ObjectRef(wanted.id, wanted.name, file.digest.size)
            await self._shelf.keep(Held(kept, "" if dest is None else str(path), stamp), room)
            return path

        wanted, target, report = _ref(ref), _Target.of(dest), progress or (lambda done, total: None)
        if inspect.iscoroutinefunction(progress):
            raise TypeError("`progress` is a plain function, not an async one.")
        async with self._locks.setdefault(wanted.id, anyio.Lock()):
            places, leads = (
                await self._shelf.find(wanted.id),
                await find_leads(wanted, self._seats, self._rulebook),
            )
            if isinstance(ref, str):
                wanted = places[0].ref if places else leads.described
            elif places:
                wanted = evolve(wanted, size=places[0].ref.size)
            limit = _size_limit(wanted, max_bytes)
            fitting = [held for held in places if target.is_met_by(self._shelf.path(held), held.ref, wanted)]
            if held := await self._shelf.first_sound(fitting, hash_anyway=True):
                report(limit, limit)
                return self._shelf.path(held)
            folder, room = target.folder or self._shelf.folder, b""
            draft = folder / f".{wanted.id}.{bytes(self._journal.resident.aid).hex()[-8:]}.part"
            async with disk.writing(
                draft, self._journal.system, resumable=True, private=dest is None
            ) as file:
                await file.resume(limit)
                _check_room(wanted, folder, file.digest.size)
                await self._copy(places, file, report)
                if file.digest.id != wanted.id:
                    fetch = Fetch(wanted, file, self._journal.resident, self._pool, limit, report)
                    room = leads.room if (await fetch.run(leads.sources)).room == leads.room else b""
                else:  # an earlier call may have been cut short after the last byte
                    report(file.digest.size, file.digest.size)
                return await see_through(settle)

    async def remove(self, ref: ObjectRef | str) -> None:
        """Stop holding and serving an object. Our own copy is deleted, and never a file of the user's."""
        async with self._locks.setdefault(id := _ref(ref).id, anyio.Lock()):
            await self._shelf.remove(id)

    async def _copy(self, places: builtins.list[Held], file: Partial, report: Progress) -> None:
        """Fill the file from one of our own, if any is sound."""
        async with AsyncExitStack() as stack:
            try:
                reader = await stack.enter_async_context(self._shelf.reading(places))
            except OSError:
                return
            await file.discard()
            with suppress(disk.Changed):
                while data := await reader.read(file.digest.size):
                    await file.write([data])
                    report(file.digest.size, reader.size)

    async def list(self) -> builtins.list[ObjectRef]:
        """What the agent has put, attached or fetched, oldest first."""
        return [
            held.ref
            for held in await self._journal.run(lambda change: objects.listed(change.db, change.agent))
        ]


def _ref(ref: ObjectRef | str) -> ObjectRef:
    if not isinstance(ref, ObjectRef | str):
        raise TypeError(
            f"Pass an ObjectRef, such as a message's `file`, or its id, not {type(ref).__name__}."
        )
    return ref if isinstance(ref, ObjectRef) else ObjectRef(object_id(ref))


def _size_limit(ref: ObjectRef, max_bytes: int | None) -> int:
    limit = UNDECLARED_BYTES_MAX if max_bytes is None else arguments.whole(max_bytes, "max_bytes")
    if ref.size is not None and max_bytes is not None:
        arguments.check_size("object", ref.size, limit, "Raise `max_bytes` to fetch it.")
    return limit if ref.size is None else ref.size


def _check_room(ref: ObjectRef, folder: Path, done: int) -> None:
    if (needed := (ref.size or 0) - done) > (free := shutil.disk_usage(folder).free):
        raise StorageFailed(
            f"The disk is too full: {ref.name!r} needs {needed:,} more bytes, and {folder} has {free:,}."
        )


@frozen
class _Target:
    """Where an object is wanted. With no `folder` any will do, and so with no `name`."""

    folder: Path | None = None
    name: str = ""

    @classmethod
    def of(cls, dest: StrPath | None) -> Self:
        if dest is None:
            return cls()
        if (path := user_path(dest, "dest")).exists() and not (path.is_dir() or path.is_file()):
            raise ValueError(f"`dest` is a file or a folder, and {path} is neither.")
        return (
            cls(path) if path.is_dir() or str(dest).endswith(("/", os.sep)) else cls(path.parent, path.name)
        )

    def is_met_by(self, path: Path, held: ObjectRef, wanted: ObjectRef) -> bool:
        """Equal bytes under two names make two files in a folder."""
        is_named = path.name == self.name if self.name else held.name == wanted.name
        return self.folder is None or (self.folder == path.parent and is_named)
