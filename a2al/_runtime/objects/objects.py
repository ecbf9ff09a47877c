"""An agent's objects, as its user manages them."""

import builtins
import inspect
import os
import shutil
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Self, final

import anyio
from attrs import evolve, frozen

from a2al._base import arguments
from a2al._base.concurrency import run_shielded, with_checkpoints
from a2al._base.errors import StorageFailed
from a2al._base.forks import Origin
from a2al._net.pool import Pool
from a2al._runtime.objects import disk, objects_sql
from a2al._runtime.objects.client import Fetch
from a2al._runtime.objects.disk import Partial
from a2al._runtime.objects.objects_sql import Held
from a2al._runtime.objects.paths import as_text, user_path
from a2al._runtime.objects.sources import find_leads
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.rooms.manager import RoomManager
from a2al._runtime.service.access import PolicyStore
from a2al.core.objects.refs import ObjectRef, file_name, object_id

UNDECLARED_BYTES_MAX = 2**30

StrPath = str | os.PathLike[str]
Progress = Callable[[int, int | None], object]


@final
@with_checkpoints
class Objects:
    """`agent.objects`: files of any size, named by their hash. None is fetched until it is asked for."""

    def __init__(
        self, blob_store: BlobStore, room_manager: RoomManager, policy_store: PolicyStore, pool: Pool
    ) -> None:
        self._origin = Origin()
        self._blob_store = blob_store
        self._agent_store = blob_store.agent_store
        self._room_manager = room_manager
        self._policy_store = policy_store
        self._pool = pool
        self._locks = blob_store.locks

    async def put(self, source: StrPath | bytes, *, name: str | None = None) -> ObjectRef:
        """Hash a file where it lies, or keep a copy of bytes. Nobody may fetch it until it is sent."""
        self._agent_store.check_open()
        if isinstance(source, bytes | bytearray | memoryview):
            return await self._blob_store.put_copy(
                bytes(source), file_name("" if name is None else name), is_users=True
            )
        path = _source_path(source)
        return await self._blob_store.put_in_place(path, file_name(path.name if name is None else name))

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
        check_progress(progress)
        return await self._get(ref, Target.of(dest), progress, arguments.limit(max_bytes, "max_bytes"))

    async def _get(
        self, ref: ObjectRef | str, target: "Target", progress: Progress | None, max_bytes: int | None
    ) -> Path:
        async def settle() -> Path:
            name = target.name or (wanted.name if target.folder else wanted.id)
            path, stamp = await file.finish(name, replace=target.replaces)
            kept = ObjectRef(wanted.id, wanted.name, file.digest.size)
            await self._blob_store.keep(Held(kept, str(path) if target.folder else "", stamp), room)
            return path

        wanted = _ref(ref)
        report: Progress = (lambda done, total: None) if progress is None else progress
        async with self._locks.setdefault(wanted.id, anyio.Lock()):
            places, leads = (
                await self._blob_store.find(wanted.id),
                await find_leads(wanted, self._room_manager, self._policy_store),
            )
            if isinstance(ref, str):
                wanted = places[0].ref if places else leads.described
            elif places:
                wanted = evolve(wanted, size=places[0].ref.size)
            limit = _size_limit(wanted, max_bytes)
            fitting = [
                held for held in places if target.is_met_by(self._blob_store.path(held), held.ref, wanted)
            ]
            if held := await self._blob_store.first_sound(fitting, hash_anyway=True):
                report(limit, limit)
                return self._blob_store.path(held)
            target.check_free()
            folder, room = target.folder or self._blob_store.folder, b""
            draft = folder / f".{wanted.id}.{bytes(self._agent_store.agent_context.aid).hex()[-8:]}.part"
            async with disk.writing(
                draft, self._agent_store.environment, resumable=True, private=target.folder is None
            ) as file:
                await file.resume(limit)
                _check_room(wanted, folder, file.digest.size)
                await self._copy(places, file, report)
                if file.digest.id != wanted.id:
                    fetch = Fetch(wanted, file, self._agent_store.agent_context, self._pool, limit, report)
                    room = leads.room if (await fetch.run(leads.sources)).room == leads.room else b""
                else:  # an earlier call may have been cut short after the last byte
                    report(file.digest.size, file.digest.size)
                return await run_shielded(settle)

    async def remove(self, ref: ObjectRef | str) -> None:
        """Stop holding and serving an object. Our own copy is deleted, and never a file of the user's."""
        async with self._locks.setdefault(id := _ref(ref).id, anyio.Lock()):
            await self._blob_store.remove(id)

    async def _copy(self, places: builtins.list[Held], file: Partial, report: Progress) -> None:
        """Fill the file from one of our own, if any is sound."""
        async with AsyncExitStack() as stack:
            try:
                reader = await stack.enter_async_context(self._blob_store.reading(places))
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
            for held in await self._agent_store.run(
                lambda change: objects_sql.listed(change.db, change.agent)
            )
        ]


def check_progress(progress: Progress | None) -> None:
    if inspect.iscoroutinefunction(progress):
        raise TypeError("`progress` is a plain function, not an async one.")
    if progress is not None:
        arguments.function(progress, "progress", "done", "total")


def _source_path(source: StrPath) -> Path:
    path = user_path(source, "source")
    if arguments.is_bare_key(os.fspath(source)) and not os.path.lexists(path):
        raise FileNotFoundError("`source` names no file. It looks like an object's id, or a key.")
    return path


def _ref(ref: ObjectRef | str) -> ObjectRef:
    if not isinstance(ref, ObjectRef | str):
        raise TypeError(
            f"Pass an ObjectRef, such as a message's `file`, or its id, not {type(ref).__name__}."
        )
    return ref if isinstance(ref, ObjectRef) else ObjectRef(object_id(ref))


def _size_limit(ref: ObjectRef, max_bytes: int | None) -> int:
    limit = UNDECLARED_BYTES_MAX if max_bytes is None else max_bytes
    if ref.size is not None and max_bytes is not None:
        arguments.check_size("object", ref.size, limit, "Raise `max_bytes` to fetch it.")
    return limit if ref.size is None else ref.size


def _check_room(ref: ObjectRef, folder: Path, done: int) -> None:
    if (needed := (ref.size or 0) - done) > (free := shutil.disk_usage(folder).free):
        raise StorageFailed(
            f"The disk is too full: {ref.name!r} needs {needed:,} more bytes, and {folder} has {free:,}."
        )


@frozen
class Target:
    """Where an object is wanted. With no `folder` any will do, and so with no `name`.

    Unless it `replaces`, no file is written over: the object gets a number if its name is taken.
    """

    folder: Path | None = None
    name: str = ""
    replaces: bool = True

    @classmethod
    def of(cls, dest: StrPath | None) -> Self:
        if dest is None:
            return cls()
        if (path := user_path(dest, "dest")).exists() and not (path.is_dir() or path.is_file()):
            raise ValueError(f"`dest` is a file or a folder, and {path} is neither.")
        if path.is_dir() or str(dest).endswith(("/", os.sep)):
            return cls(path, replaces=False)
        return cls(path.parent, path.name)

    def check_free(self) -> None:
        """Refuse a name that the caller chose and cannot have, before anything is fetched."""
        if self.folder and self.name and not self.replaces and os.path.lexists(self.folder / self.name):
            raise FileExistsError(
                f"{as_text(self.folder / self.name)} exists, and is not replaced. Choose another name."
            )

    def is_met_by(self, path: Path, held: ObjectRef, wanted: ObjectRef) -> bool:
        """Equal bytes under two names make two files in a folder."""
        is_named = path.name == self.name if self.name else held.name == wanted.name
        return self.folder is None or (self.folder == path.parent and is_named)
