"""The objects that one agent holds: its own copies, and users' files that are served from where they lie."""

import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
from attrs import evolve

from a2al._base.concurrency import run_shielded
from a2al._base.errors import StorageFailed
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.objects import disk, objects_sql
from a2al._runtime.objects.disk import Changed, Reader
from a2al._runtime.objects.objects_sql import Held
from a2al._runtime.objects.paths import user_path
from a2al._runtime.rooms import entries_sql
from a2al.core.bounded import LruCache
from a2al.core.objects.refs import Attachment, ObjectRef

File = ObjectRef | os.PathLike[str] | bytes
"""What a `file=` option takes."""

ALWAYS_HASHED_BYTES = 8 * 2**20  # so small a file can be hashed and then changed within one tick of its times

logger = logging.getLogger("a2al.objects")


def check_file(file: File) -> None:
    if not isinstance(file, ObjectRef | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"`file` is an ObjectRef, a Path or bytes, not {type(file).__name__}.")


class BlobStore:
    """With no `folder`, copies go in a temporary one that is removed at the close.

    Whoever fetches or removes an object holds its lock in `locks`.
    """

    def __init__(self, agent_store: AgentStore, folder: Path | None) -> None:
        self.agent_store = agent_store
        self.locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._folder = folder
        self._is_temporary = folder is None
        self._spoilt: LruCache[Held, str] = LruCache(
            1024
        )  # the stamp at which each was found to have changed
        self._copying: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        for draft in folder.glob("*.copy") if folder else ():  # which a crash has left
            with suppress(OSError):
                draft.unlink()

    @property
    def folder(self) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="a2al-"))
        return self._folder

    def close(self) -> None:
        if self._folder and (self._is_temporary or self.agent_store.agent_context.removed):
            shutil.rmtree(self._folder, ignore_errors=True)

    def path(self, held: Held) -> Path:
        return Path(held.path) if held.path else self.folder / held.ref.id

    async def find(self, id: str) -> list[Held]:
        return await self.agent_store.run(
            lambda change: objects_sql.find(change.db, change.agent, id), on_loop=True
        )

    async def put_in_place(self, path: Path, name: str) -> ObjectRef:
        async with disk.reading(path, self.agent_store.environment) as reader:
            ref = ObjectRef((await reader.digest()).id, name, reader.size)
        await self.keep(Held(ref, str(path), reader.stamp))
        return ref

    async def put_copy(self, source: Path | bytes, name: str, *, is_users: bool = False) -> ObjectRef:
        """One that `is_users` was asked for by itself, and not as the file of a message or an entry."""

        async def settle() -> None:
            if is_users:
                await self.agent_store.run(
                    lambda change: objects_sql.mark_put(change.db, change.agent, ref.id)
                )
            # To replace a sound copy would cut off those who are fetching it.
            await self.keep(Held(ref, "", stamp or (await file.finish(ref.id, replace=True))[1]))

        self.agent_store.check_open()
        environment = self.agent_store.environment
        draft = self.folder / f"{environment.random.randbytes(16).hex()}.copy"
        async with disk.writing(draft, environment, resumable=False, private=True) as file:
            if isinstance(source, bytes):
                await file.write([source])
            else:
                async with disk.reading(source, environment) as reader:
                    while data := await reader.read(file.digest.size):
                        await file.write([data])
            ref = ObjectRef(file.digest.id, name, file.digest.size)
            async with self._copying.setdefault(ref.id, anyio.Lock()):
                stamp = await self._own_stamp(ref.id)
                await run_shielded(settle)
        return ref

    async def _own_stamp(self, id: str) -> str | None:
        """That of our own copy, if it is sound."""
        for held in await self.find(id):
            if not held.path:
                with suppress(OSError):
                    async with self._checked(held, hash_anyway=True) as reader:
                        return reader.stamp
        return None

    async def keep(self, held: Held, room: bytes = b"") -> None:
        """`room` is the one that it was fetched for. Its entry may have been retracted meanwhile."""

        def work(change: Transaction) -> None:
            objects_sql.save(change.db, change.agent, held)
            id = bytes.fromhex(held.ref.id)
            referring = entries_sql.authors_referring(change.db, change.agent, id, unverified=True)
            if any(where == room for where, _ in referring):
                objects_sql.share(change.db, change.agent, held.ref.id, room)

        await self.agent_store.run(work)

    async def remove(self, id: str) -> None:
        async def forget_and_delete() -> None:
            await self.agent_store.run(lambda change: objects_sql.remove(change.db, change.agent, id))
            await self._delete(id)

        await run_shielded(forget_and_delete)

    async def delete_withdrawn(self, only: str | None = None) -> None:
        """Delete our copies of retracted entries' files, or `only` one, unless anything else needs them."""

        def read(change: Transaction) -> list[str]:
            return [id for id in objects_sql.withdrawn(change.db, change.agent) if only in (None, id)]

        try:
            ids = await self.agent_store.run(read, on_loop=True)
            for id in sorted(ids, key=lambda id: id in self.locks):  # those that are being fetched last
                async with (
                    self.locks.setdefault(id, anyio.Lock()),
                    self._copying.setdefault(id, anyio.Lock()),
                ):
                    await run_shielded(partial(self._delete_if_unused, id))
        except StorageFailed as error:
            logger.error("A retracted file is not served, and will be deleted at the next start. %s", error)

    async def _delete_if_unused(self, id: str) -> None:
        if await self.agent_store.run(
            lambda change: objects_sql.forget_withdrawn(change.db, change.agent, id)
        ):
            await self._delete(id)
        await self.agent_store.run(lambda change: objects_sql.finish_withdrawal(change.db, change.agent, id))

    async def _delete(self, id: str) -> None:
        def work(folder: Path) -> None:
            for path in [folder / id, *folder.glob(f".{id}.*.part")]:
                with disk.as_storage_failure(path):
                    path.unlink(missing_ok=True)

        if self._folder:
            with closing(self.agent_store.environment.worker()) as worker:
                await worker.run(partial(work, self._folder))

    async def attach(self, file: File | None) -> Attachment | None:
        if file is None:
            return None
        check_file(file)
        if isinstance(file, ObjectRef):
            async with self._copying.setdefault(file.id, anyio.Lock()):
                held = await self.first_sound(await self.find(file.id), hash_anyway=False)
            if held is None:
                advice = "or its file has changed. Call `objects.get` or `objects.put`"
                raise LookupError(f"This agent does not hold {file.id}, {advice}.")
            ref = evolve(file, size=held.ref.size, source=None)
        elif isinstance(file, os.PathLike):
            ref = await self.put_copy(path := user_path(file, "file"), path.name)
        else:
            ref = await self.put_copy(bytes(file), "")
        return Attachment(ref, self.agent_store.environment.random.randbytes(32).hex())

    async def first_sound(self, places: list[Held], *, hash_anyway: bool) -> Held | None:
        for held in places:
            with suppress(OSError):
                async with self._checked(held, hash_anyway=hash_anyway):
                    return held
        return None

    @asynccontextmanager
    async def reading(self, places: list[Held]) -> AsyncIterator[Reader]:
        """The first that still has the object's bytes. Else raise `Changed`, or `OSError` if it has gone."""
        fault: OSError = FileNotFoundError("It has been removed.")
        async with AsyncExitStack() as stack:
            for held in places:
                try:
                    reader = await stack.enter_async_context(self._checked(held, hash_anyway=False))
                except OSError as error:
                    fault = error
                else:
                    yield reader
                    return
        raise fault

    @asynccontextmanager
    async def _checked(self, held: Held, *, hash_anyway: bool) -> AsyncIterator[Reader]:
        async with disk.reading(self.path(held), self.agent_store.environment) as reader:
            is_large = reader.size > ALWAYS_HASHED_BYTES
            is_trusted = is_large and reader.stamp == held.stamp and not hash_anyway
            is_spoilt = reader.size != held.ref.size or (is_large and self._spoilt.get(held) == reader.stamp)
            if is_spoilt or not (is_trusted or (await reader.digest()).id == held.ref.id):
                if not held.path and self._spoilt.get(held) != reader.stamp:
                    logger.warning(
                        "%s is damaged, and is not used until it is put or fetched again.", self.path(held)
                    )
                self._spoilt.put(held, reader.stamp)
                raise Changed(f"{self.path(held)} has changed.")
            if reader.stamp != held.stamp:  # it was only touched, or its folder was moved
                await self.agent_store.run(
                    lambda change: objects_sql.restamp(change.db, change.agent, held, reader.stamp)
                )
            yield reader
