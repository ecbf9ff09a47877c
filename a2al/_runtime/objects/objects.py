"""The public `Objects`, by which an agent puts, fetches, lists and removes its objects."""

import builtins
import inspect
import os
import shutil
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self, final

import anyio
from attrs import evolve, frozen

from a2al._base import arguments
from a2al._base.concurrency import run_shielded, with_checkpoints
from a2al._base.errors import ObjectUnavailable, StorageFailed
from a2al._base.forks import OwningProcess
from a2al._net.extra_connections import ExtraConnections
from a2al._net.pool import Pool
from a2al._runtime.objects import disk, objects_sql
from a2al._runtime.objects.client import ObjectFetch, find_sources
from a2al._runtime.objects.disk import PartialFile, as_text, user_path
from a2al._runtime.objects.download import FetchJob, Progress
from a2al._runtime.objects.mailbox_client import MailboxFileClient
from a2al._runtime.objects.mailbox_fetch import MailboxSearch
from a2al._runtime.objects.objects_sql import StoredObject
from a2al._runtime.objects.releaser import Releaser
from a2al._runtime.objects.store import BlobStore, GotObject
from a2al._runtime.service.access import PolicyStore
from a2al.core.objects.refs import ObjectRef, ObjectSource, file_name, object_id, source_of
from a2al.core.objects.wire import UNDECLARED_BYTES_MAX

StrPath = str | os.PathLike[str]


@final
@with_checkpoints
class Objects:
    """The objects of one agent, which is `agent.objects`.

    An object is a file of any size, named by its hash. None is fetched until it is asked for.
    """

    def __init__(
        self,
        blob_store: BlobStore,
        policy_store: PolicyStore,
        pool: Pool,
        extra: ExtraConnections,
        mailbox_client: MailboxFileClient,
        releaser: Releaser,
    ) -> None:
        self._process = OwningProcess()
        self._blob_store = blob_store
        self._agent_store = blob_store.agent_store
        self._policy_store = policy_store
        self._pool = pool
        self._extra = extra
        self._mailbox_client = mailbox_client
        self._releaser = releaser
        self._locks = blob_store.locks

    async def put(self, source: StrPath | bytes, *, name: str | None = None) -> ObjectRef:
        """Make an object of a file or of bytes. Nobody may fetch it until it is sent.

        Args:
            source: A path, whose file is served from where it lies until it changes, or bytes to copy.
            name: The name that peers see. By default it is the file's own.

        Returns:
            The reference to pass as `file=` when sending a message or appending an entry.

        Raises:
            OSError: The path is not that of a regular file that can be read.
            StorageFailed: The object could not be saved.
        """
        self._agent_store.check_open()
        if isinstance(source, bytes | bytearray | memoryview):
            safe_name = file_name("" if name is None else name)
            return await self._blob_store.put_copy(bytes(source), safe_name, is_users=True)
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
        """Fetch an object unless it is here already, and verify it. A fetch that was cut short goes on.

        Args:
            ref: The `file` of a message or an entry, or an object's id.
            dest: A file to replace, or a folder to add it to. By default it goes in the node's own folder.
            progress: A plain function, called with `done` and `total` bytes as they come. The total may be
                None.
            max_bytes: The largest size to accept. By default it is the size in the reference, or else 1 GiB.

        Returns:
            The path of a file that has the object's bytes.

        Raises:
            ObjectUnavailable: No peer or mailbox that is known to have it gave it.
            TooLarge: Its size is over `max_bytes`.
            StorageFailed: The disk is too full, or the file cannot be written.
            ValueError: The id is malformed, or `dest` is neither a file nor a folder.
        """
        check_progress(progress)
        return await self._get(ref, Destination.of(dest), progress, arguments.limit(max_bytes, "max_bytes"))

    async def remove(self, ref: ObjectRef | str) -> None:
        """Stop holding and serving an object. Our own copy is deleted, and never a file of the user's.

        A small file that has also come with another message stays available until that one is done.

        Args:
            ref: The object, or its id. One that is not held is ignored.

        Raises:
            ValueError: The id is malformed.
            StorageFailed: The change could not be saved, or the copy could not be deleted.
        """
        removed = _ref(ref)
        async with self._locks.setdefault(removed.id, anyio.Lock()):
            await self._blob_store.remove(removed.id, source_of(removed))

    async def list(self) -> builtins.list[ObjectRef]:
        """Return the objects that the agent has put, attached or fetched, oldest first."""
        found = await self._agent_store.run(lambda tx: objects_sql.listed(tx.db, tx.agent))
        return [stored.ref for stored in found]

    async def _get(
        self,
        ref: ObjectRef | str,
        destination: "Destination",
        progress: Progress | None,
        max_bytes: int | None,
    ) -> Path:
        store = self._blob_store
        wanted = _ref(ref)
        path = None
        with store.until_carried(wanted.id):  # pieces may come after what refers to them
            try:
                path = await self._obtain(ref, destination, progress, max_bytes)
            except ObjectUnavailable:
                await store.wait_for_pieces(wanted.id)
                raise
        if path is None:
            path = await self._obtain(ref, destination, progress, max_bytes)
        await store.report_got(GotObject(wanted.id, source_of(wanted), not destination.folder))
        return path

    async def _obtain(
        self,
        ref: ObjectRef | str,
        destination: "Destination",
        progress: Progress | None,
        max_bytes: int | None,
    ) -> Path:
        """Use a file that is in the right place already, or else copy one of ours, or else fetch it."""
        store = self._blob_store
        agent_context = self._agent_store.agent_context
        wanted = _ref(ref)
        report = _ignore_progress if progress is None else progress
        async with self._locks.setdefault(wanted.id, anyio.Lock()):
            places = await store.find(wanted.id)
            known = await find_sources(wanted, store, self._policy_store)
            search = MailboxSearch(known.waiting, self._mailbox_client)
            if isinstance(ref, str):
                wanted = places[0].ref if places else known.described
            elif places:
                wanted = evolve(wanted, size=places[0].ref.size)
            limit = _size_limit(wanted, max_bytes)
            fitting = [
                place for place in places if destination.is_met_by(store.path(place), place.ref, wanted)
            ]
            if stored := await store.first_intact(fitting, hash_anyway=True):
                report(limit, limit)
                self._release(wanted, search, None, destination)
                return store.path(stored)
            destination.check_free()
            folder = destination.folder or store.folder
            # The name has part of the AID, since two agents may be fetching into one folder.
            part = folder / f".{wanted.id}.{bytes(agent_context.aid).hex()[-8:]}.part"
            environment = self._agent_store.environment
            async with disk.writing(
                part, environment, resumable=True, private=destination.folder is None
            ) as file:
                await file.resume(limit)
                _check_free_space(wanted, folder, file.hasher.size)
                await self._copy(places, file, report)
                given_for = await self._copy_carried(wanted, known.room, limit, file)
                source = None
                if file.hasher.id != wanted.id:
                    job = FetchJob(wanted, limit, file, report)
                    fetch = ObjectFetch(job, self._agent_store, self._pool, self._extra, search)
                    source = await fetch.run(known.sources)
                else:  # an earlier call may have been cut short after the last byte
                    report(file.hasher.size, file.hasher.size)
                room = known.room if (source.room if source else given_for) == known.room else b""
                path = await run_shielded(partial(self._finish, wanted, file, destination, room))
                self._release(wanted, search, source, destination)
                return path

    def _release(
        self, ref: ObjectRef, search: MailboxSearch, source: ObjectSource | None, destination: "Destination"
    ) -> None:
        """Have the mailboxes told that we have an object, whether or not it came from one of them.

        An agent with no data folder needs it there for as long as its message could come again, and can
        never be sure of keeping a room's. Nor can any agent be sure of a file of the user's, which a handler
        may delete before it fails and is run again.
        """
        is_portable = self._agent_store.agent_context.is_portable
        places = search.to_release(source, of_rooms=not is_portable)
        may_be_lost = is_portable or bool(destination.folder)
        self._releaser.owe_once(places, waits_for=ref.id if may_be_lost else "")

    async def _finish(
        self, ref: ObjectRef, file: PartialFile, destination: "Destination", room: bytes
    ) -> Path:
        """Give a whole file its name, and record it. `room` is the one that it was fetched for, if any."""
        default_name = ref.name if destination.folder else ref.id
        path, stamp = await file.finish(destination.name or default_name, replace=destination.replaces)
        kept = ObjectRef(ref.id, ref.name, file.hasher.size)
        await self._blob_store.keep(StoredObject(kept, str(path) if destination.folder else "", stamp), room)
        return path

    async def _copy_carried(self, ref: ObjectRef, room: bytes, limit: int, file: PartialFile) -> bytes:
        """Fill the file from pieces that have come, if need be. Return any room that they came for."""
        if file.hasher.id == ref.id:
            return b""
        carried = await self._agent_store.run(lambda tx: self._blob_store.carried(tx, ref.id, room))
        if carried is None or len(carried.data) > limit:
            return b""
        await file.discard()
        await file.write([carried.data])
        return carried.room

    async def _copy(self, places: builtins.list[StoredObject], file: PartialFile, report: Progress) -> None:
        """Fill the file from one of our own, if any is intact."""
        async with AsyncExitStack() as stack:
            try:
                reader = await stack.enter_async_context(self._blob_store.reading(places))
            except OSError:
                return
            await file.discard()
            with suppress(disk.FileChanged):
                while data := await reader.read(file.hasher.size):
                    await file.write([data])
                    report(file.hasher.size, reader.size)


def check_progress(progress: Progress | None) -> None:
    if inspect.iscoroutinefunction(progress):
        raise TypeError("`progress` is a plain function, not an async one.")
    if progress is not None:
        arguments.function(progress, "progress", "done", "total")


def _ignore_progress(done: int, total: int | None) -> None:
    pass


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


def _check_free_space(ref: ObjectRef, folder: Path, done: int) -> None:
    needed = (ref.size or 0) - done
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise StorageFailed(
            f"The disk is too full: {ref.name!r} needs {needed:,} more bytes, and {folder} has {free:,}."
        )


@frozen
class Destination:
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
        path = user_path(dest, "dest")
        if path.exists() and not (path.is_dir() or path.is_file()):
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

    def is_met_by(self, path: Path, stored: ObjectRef, wanted: ObjectRef) -> bool:
        """Whether a file that we have will do. Equal bytes under two names make two files in a folder."""
        is_named = path.name == self.name if self.name else stored.name == wanted.name
        return self.folder is None or (self.folder == path.parent and is_named)
