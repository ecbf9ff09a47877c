"""The objects that one agent holds: its own copies, and users' files that are served from where they lie."""

import logging
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel
from attrs import evolve, field, frozen

from a2al._base.concurrency import run_shielded
from a2al._base.environment import Worker
from a2al._base.errors import StorageFailed
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.objects import disk, objects_sql
from a2al._runtime.objects.disk import FileChanged, FileReader, user_path
from a2al._runtime.objects.objects_sql import StoredObject
from a2al._runtime.objects.upload_queue import UploadQueue
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Attachment, ObjectOffer, ObjectRef, ObjectSource

File = ObjectRef | os.PathLike[str] | bytes
"""What a `file=` option takes."""

ALWAYS_HASHED_BYTES = 8 * 2**20  # so small a file can be hashed and then changed within one tick of its times

PIECES_AWAITED_S = 600.0  # in which a link of 64 kbit/s brings several files

logger = logging.getLogger("a2al.objects")


def check_file(file: File) -> None:
    if not isinstance(file, ObjectRef | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"`file` is an ObjectRef, a Path or bytes, not {type(file).__name__}.")


@frozen
class GotObject:
    """An object that the user has asked for and been given, in a file of theirs unless it `is_own_copy`.

    `source` is that of the reference, if the user gave one that came with a message or an entry.
    """

    id: str
    source: ObjectSource | None
    is_own_copy: bool


@frozen
class CarriedObject:
    """A small object that has come whole with a message or, if it has a `room`, with an entry."""

    data: bytes = field(repr=False)
    room: bytes


class ObjectReferrer(Protocol):
    """A feature whose contents refer to objects, which messages and rooms do.

    Those features build on this one, so it asks them through these methods and knows nothing else of them.
    Each subclasses this, and overrides the questions that it has an answer to.
    """

    def offers(self, tx: Transaction, id: str) -> list[ObjectOffer]:
        """List the first mention of an object by each agent, earliest first."""

    def latest_offers(self, tx: Transaction, id: str) -> list[ObjectOffer]:
        """List the last few mentions of an object, latest first. Each has its own copy at a mailbox."""
        return []

    def refers_to(self, tx: Transaction, id: str) -> bool:
        """Whether there is any offer of an object."""
        return bool(self.offers(tx, id))

    def carried(self, tx: Transaction, id: str, room: bytes) -> CarriedObject | None:
        """Read an object that has come with what refers to it: for this room, if it has."""
        return None

    def forget_carried(self, tx: Transaction, id: str, source: ObjectSource | None) -> None:
        """Delete what `carried` reads, except for unfinished messages other than that of `source`."""
        return

    def is_posted_in(self, tx: Transaction, id: str, room: bytes) -> bool:
        """Whether an entry of a room refers to an object, even one that is unverified."""
        return False

    def blocked(self, tx: Transaction, only: AID | None = None) -> set[AID]:
        """Find the peers that the agent has blocked, looking at all of them or at `only` one."""
        return set()

    async def members(self, room: bytes) -> list[bytes]:
        """List the AIDs of those who may write to a room."""
        return []


class BlobStore:
    """The files of one agent's objects, which it checks against their ids before they are used.

    With no `folder`, copies go in a temporary one that is removed at the close. Whoever fetches or removes an
    object holds its lock in `locks`. Each of `on_served` is called when a peer has had an object to its end.
    Each of `on_got` is run in a transaction when the user has been given one. Messages set
    `wait_for_mail`, which returns once no holder is being read.
    """

    def __init__(
        self,
        agent_store: AgentStore,
        folder: Path | None,
        referrers: Sequence[ObjectReferrer],
        uploads: UploadQueue,
    ) -> None:
        self.agent_store = agent_store
        self.uploads = uploads
        self.locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self.on_served: list[Callable[[AID, str], None]] = []
        self.on_got: list[Callable[[Transaction, GotObject], None]] = []
        self.wait_for_mail: Callable[[], Awaitable[None]] = anyio.lowlevel.checkpoint
        self._awaited: dict[anyio.CancelScope, str] = {}
        self._folder = folder
        self._referrers = referrers
        self._is_temporary = folder is None
        # The stamp at which each file was found to have changed, so that it is not hashed again in vain.
        self._changed_at: LruCache[StoredObject, str] = LruCache(1024)
        self._intact_at: LruCache[StoredObject, str] = LruCache(1024)  # and at which it was last found intact
        self._copying: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        if folder:
            for leftover in folder.glob("*.copy"):  # which a crash has left
                with suppress(OSError):
                    leftover.unlink()

    @property
    def folder(self) -> Path:
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="a2al-"))
        return self._folder

    def close(self) -> None:
        if self._folder and (self._is_temporary or self.agent_store.agent_context.removed):
            shutil.rmtree(self._folder, ignore_errors=True)

    def path(self, stored: StoredObject) -> Path:
        return Path(stored.path) if stored.path else self.folder / stored.ref.id

    def offers(self, tx: Transaction, id: str) -> list[ObjectOffer]:
        return [offer for referrer in self._referrers for offer in referrer.offers(tx, id)]

    def latest_offers(self, tx: Transaction, id: str) -> list[ObjectOffer]:
        return [offer for referrer in self._referrers for offer in referrer.latest_offers(tx, id)]

    def blocked(self, tx: Transaction, only: AID | None = None) -> set[AID]:
        return {peer for referrer in self._referrers for peer in referrer.blocked(tx, only)}

    async def members(self, room: bytes) -> list[bytes]:
        found = []
        for referrer in self._referrers:
            found += await referrer.members(room)
        return found

    async def find(self, id: str) -> list[StoredObject]:
        """Find where an object lies: our own copy first, and then the latest. None has been checked."""
        return await self.agent_store.run(lambda tx: objects_sql.find(tx.db, tx.agent, id), on_loop=True)

    def carried(self, tx: Transaction, id: str, room: bytes) -> CarriedObject | None:
        return next(filter(None, (referrer.carried(tx, id, room) for referrer in self._referrers)), None)

    @contextmanager
    def until_carried(self, id: str) -> Iterator[None]:
        """End the block if the object's last piece comes meanwhile."""
        with anyio.CancelScope() as scope:
            self._awaited[scope] = id
            try:
                yield
            finally:
                del self._awaited[scope]

    async def wait_for_pieces(self, id: str) -> None:
        """Wait while holders are being read, if an object is small enough to be among what they have."""
        offers = await self.agent_store.run(lambda tx: self.offers(tx, id))
        if any(not offer.attachment.is_large for offer in offers):
            with anyio.move_on_after(PIECES_AWAITED_S):
                await self.wait_for_mail()

    def handle_carried(self, id: str) -> None:
        for scope, awaited in self._awaited.items():
            if awaited == id:
                scope.cancel()

    async def report_got(self, got: GotObject) -> None:
        def work(tx: Transaction) -> None:
            for listener in self.on_got:
                listener(tx, got)

        with suppress(StorageFailed):  # the user has the file all the same
            await self.agent_store.run(work)

    async def put_in_place(self, path: Path, name: str) -> ObjectRef:
        """Hash a user's file, which is then served from where it lies."""
        async with disk.reading(path, self.agent_store.environment) as reader:
            ref = ObjectRef((await reader.hash()).id, name, reader.size)
        await self.keep(StoredObject(ref, str(path), reader.stamp))
        return ref

    async def put_copy(self, source: Path | bytes, name: str, *, is_users: bool = False) -> ObjectRef:
        """Make a copy of our own. It `is_users` if it was put by itself, and not as an attachment."""

        async def finish(stamp: str | None) -> None:
            if is_users:
                await self.agent_store.run(lambda tx: objects_sql.mark_put(tx.db, tx.agent, ref.id))
            if stamp is None:  # to replace an intact copy would cut off those who are fetching it
                _, stamp = await file.finish(ref.id, replace=True)
            await self.keep(StoredObject(ref, "", stamp))

        self.agent_store.check_open()
        environment = self.agent_store.environment
        temporary = self.folder / f"{environment.random.randbytes(16).hex()}.copy"
        async with disk.writing(temporary, environment, resumable=False, private=True) as file:
            if isinstance(source, bytes):
                await file.write([source])
            else:
                async with disk.reading(source, environment) as reader:
                    while data := await reader.read(file.hasher.size):
                        await file.write([data])
            ref = ObjectRef(file.hasher.id, name, file.hasher.size)
            async with self._copying.setdefault(ref.id, anyio.Lock()):
                stamp = await self._own_stamp(ref.id)
                await run_shielded(partial(finish, stamp))
        return ref

    async def _own_stamp(self, id: str) -> str | None:
        """Return the stamp of our own copy, if it is intact."""
        for stored in await self.find(id):
            if not stored.path:
                with suppress(OSError):
                    async with self._checked(stored, hash_anyway=True) as reader:
                        return reader.stamp
        return None

    async def keep(self, stored: StoredObject, room: bytes = b"") -> None:
        """Record where an object lies, and share it with the `room` that it was fetched for, if any."""

        def work(tx: Transaction) -> None:
            id = stored.ref.id
            objects_sql.save(tx.db, tx.agent, stored)
            # Its entry may have been retracted while it was being fetched.
            if room and any(referrer.is_posted_in(tx, id, room) for referrer in self._referrers):
                objects_sql.share(tx.db, tx.agent, id, room)

        await self.agent_store.run(work)

    async def remove(self, id: str, source: ObjectSource | None) -> None:
        def forget(tx: Transaction) -> None:
            objects_sql.remove(tx.db, tx.agent, id)
            for referrer in self._referrers:
                referrer.forget_carried(tx, id, source)

        async def forget_and_delete() -> None:
            await self.agent_store.run(forget)
            self.uploads.handle_changed()
            await self._delete(id)

        await run_shielded(forget_and_delete)

    async def delete_withdrawn(self, only: str | None = None) -> None:
        """Delete our copies of retracted entries' files, or `only` one, unless anything else needs them."""

        def read(tx: Transaction) -> list[str]:
            return [id for id in objects_sql.withdrawn(tx.db, tx.agent) if only in (None, id)]

        try:
            ids = await self.agent_store.run(read, on_loop=True)
            self.uploads.handle_changed()
            for id in sorted(ids, key=lambda id: id in self.locks):  # those that are being fetched last
                async with (
                    self.locks.setdefault(id, anyio.Lock()),
                    self._copying.setdefault(id, anyio.Lock()),
                ):
                    await run_shielded(partial(self._delete_if_unused, id))
        except StorageFailed as error:
            logger.error("A retracted file is not served, and will be deleted at the next start. %s", error)

    async def _delete_if_unused(self, id: str) -> None:
        def forget(tx: Transaction) -> bool:
            if any(referrer.refers_to(tx, id) for referrer in self._referrers):
                return False
            return objects_sql.forget_withdrawn(tx.db, tx.agent, id)

        if await self.agent_store.run(forget):
            await self._delete(id)
        await self.agent_store.run(lambda tx: objects_sql.finish_withdrawal(tx.db, tx.agent, id))

    async def _delete(self, id: str) -> None:
        def work(folder: Path) -> None:
            for path in [folder / id, *folder.glob(f".{id}.*.part")]:
                with disk.as_storage_failure(path):
                    path.unlink(missing_ok=True)

        if self._folder:
            with closing(self.agent_store.environment.worker()) as worker:
                await worker.run(partial(work, self._folder))

    async def attach(self, file: File | None) -> Attachment | None:
        """Make sure that we hold what a `file=` option names. The caller must still share it."""
        if file is None:
            return None
        check_file(file)
        if isinstance(file, ObjectRef):
            async with self._copying.setdefault(file.id, anyio.Lock()):
                stored = await self.first_intact(await self.find(file.id), hash_anyway=False)
            if stored is None:
                advice = "or its file has changed. Call `objects.get` or `objects.put`"
                raise LookupError(f"This agent does not hold {file.id}, {advice}.")
            ref = evolve(file, size=stored.ref.size, source=None)
        elif isinstance(file, os.PathLike):
            path = user_path(file, "file")
            ref = await self.put_copy(path, path.name)
        else:
            ref = await self.put_copy(bytes(file), "")
        grant = self.agent_store.environment.random.randbytes(32).hex()
        return Attachment(ref, grant).waiting_at(self.uploads.mailboxes)

    async def first_intact(self, places: list[StoredObject], *, hash_anyway: bool) -> StoredObject | None:
        """Return the first that still has the object's bytes."""
        for stored in places:
            with suppress(OSError):
                async with self._checked(stored, hash_anyway=hash_anyway):
                    return stored
        return None

    @asynccontextmanager
    async def reading(
        self, places: list[StoredObject], *, range_worker: Worker | None = None
    ) -> AsyncIterator[FileReader]:
        """Open the first that is intact. Else raise `FileChanged`, or `OSError` if the file has gone.

        Pass a `range_worker` to read one range of many. A small file is then judged by its stamp too, if it
        has been hashed for an earlier request.
        """
        fault: OSError = FileNotFoundError("It has been removed.")
        async with AsyncExitStack() as stack:
            for stored in places:
                try:
                    checked = self._checked(stored, hash_anyway=False, range_worker=range_worker)
                    reader = await stack.enter_async_context(checked)
                except OSError as error:
                    fault = error
                else:
                    yield reader
                    return
        raise fault

    @asynccontextmanager
    async def _checked(
        self, stored: StoredObject, *, hash_anyway: bool, range_worker: Worker | None = None
    ) -> AsyncIterator[FileReader]:
        """Open a file, or raise `FileChanged`. A large one is judged by its stamp, unless `hash_anyway`."""
        async with disk.reading(self.path(stored), self.agent_store.environment, range_worker) as reader:
            is_large = reader.size > ALWAYS_HASHED_BYTES
            is_further_range = range_worker is not None and self._intact_at.get(stored) == reader.stamp
            is_trusted = (is_large or is_further_range) and reader.stamp == stored.stamp and not hash_anyway
            was_found_changed = self._changed_at.get(stored) == reader.stamp
            has_changed = reader.size != stored.ref.size or (is_large and was_found_changed)
            if has_changed or not (is_trusted or (await reader.hash()).id == stored.ref.id):
                if not stored.path and self._changed_at.get(stored) != reader.stamp:
                    logger.warning(
                        "%s is damaged, and is not used until it is put or fetched again.", self.path(stored)
                    )
                self._changed_at.put(stored, reader.stamp)
                self._intact_at.discard(stored)
                raise FileChanged(f"{self.path(stored)} has changed.")
            self._intact_at.put(stored, reader.stamp)
            if reader.stamp != stored.stamp:  # it was only touched, or its folder was moved
                await self.agent_store.run(
                    lambda tx: objects_sql.restamp(tx.db, tx.agent, stored, reader.stamp)
                )
            yield reader
