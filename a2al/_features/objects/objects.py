"""An agent's objects, as its user manages them."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Self, final
from weakref import WeakValueDictionary

import anyio
from attrs import evolve, frozen

from a2al._errors import StorageFailed
from a2al._features import arguments
from a2al._features.messages.journal import Change
from a2al._features.objects import disk
from a2al._features.objects.disk import Partial
from a2al._features.objects.fetching import Fetch
from a2al._features.objects.shelf import Shelf, user_path
from a2al._features.rooms.seats import Seats
from a2al._net.pool import Pool
from a2al._store import entries, objects
from a2al._store.objects import Held
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import Attachment, ObjectRef, file_name, object_id
from a2al.core.objects.transfer import Source
from a2al.core.rooms.membership import WRITERS

UNDECLARED_BYTES_MAX = 2**30

StrPath = str | os.PathLike[str]
Progress = Callable[[int, int | None], object]


@final
class Objects:
    """`agent.objects`: files of any size, named by their hash. None is fetched until it is asked for."""

    def __init__(self, shelf: Shelf, seats: Seats, pool: Pool) -> None:
        self._shelf = shelf
        self._journal = shelf.journal
        self._seats = seats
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
        wanted, target, report = _ref(ref), _Target.of(dest), progress or (lambda done, total: None)
        async with self._locks.setdefault(wanted.id, anyio.Lock()):
            held, (sources, declared) = await self._shelf.find(wanted.id), await self._sources(wanted.id)
            if isinstance(ref, str):
                wanted = held.ref if held else declared or wanted
            elif held:
                wanted = evolve(wanted, size=held.ref.size)
            limit = _size_limit(wanted, max_bytes)
            if held and target.includes(path := self._shelf.path(held)) and await self._shelf.is_sound(held):
                report(limit, limit)
                return path
            folder = target.folder or self._shelf.folder
            draft = folder / f".{wanted.id}.{bytes(self._journal.resident.aid).hex()[-8:]}.part"
            async with disk.writing(draft, self._journal.system, resumable=True) as file:
                await file.resume(limit)
                _check_room(wanted, folder, file.digest.size)
                is_copy, room = bool(held and await self._copy(held, file, report)), b""
                if file.digest.id != wanted.id:
                    fetch = Fetch(wanted, file, self._journal.resident, self._pool, limit, report)
                    room = (await fetch.run(sources)).room
                path, stamp = await file.finish(lambda: target.final_path(folder, wanted))
            if not is_copy:
                place = None if dest is None else str(path)
                await self._shelf.keep(Held(evolve(wanted, size=file.digest.size), place, stamp), room)
            return path

    async def remove(self, ref: ObjectRef | str) -> None:
        """Stop holding and serving an object. Our own copy is deleted, and never a file of the user's."""
        id = _ref(ref).id
        async with self._locks.setdefault(id, anyio.Lock()):
            held = await self._shelf.find(id)
            await self._journal.run(lambda change: objects.remove(change.db, change.agent, id))
            for path in [*self._shelf.folder.glob(f".{id}.*.part"), *[self._shelf.folder / id] * bool(held)]:
                path.unlink(missing_ok=True)

    async def _copy(self, held: Held, file: Partial, report: Progress) -> bool:
        """Fill the file from our own, if that is sound."""
        has_begun = False
        with suppress(OSError):
            async with self._shelf.reading(held) as reader:
                while data := await reader.read(file.digest.size):
                    has_begun = True
                    await file.write([data])
                    report(file.digest.size, reader.size)
        if not (is_right := file.digest.id == held.ref.id) and has_begun:
            await file.discard()
        return is_right

    async def _sources(self, id: str) -> tuple[list[Source], ObjectRef | None]:
        """Those who sent it, and then the other members of its rooms; and how the first described it."""

        def read(change: Change) -> list[tuple[AID, Attachment, bytes]]:
            in_rooms = [
                (
                    AID(entry.content.author),
                    Attachment.described(entry.content.ref, entry.content.body)[0],
                    room,
                )
                for room, entry in entries.referring(change.db, change.agent, bytes.fromhex(id))
            ]
            return [*((*offer, b"") for offer in objects.offers(change.db, change.agent, id)), *in_rooms]

        offers, senders, others = await self._journal.run(read), [], []
        for peer, attachment, room in offers:
            seat = await self._seats.find(room) if room else None
            roles = seat.replica.history.standing.roles if seat else {}
            if not room or roles.get(bytes(peer)) in WRITERS:
                senders.append(Source(peer, attachment.grant, room))
            others += [Source(AID(aid), attachment.grant, room) for aid in roles if roles[aid] in WRITERS]
        sources = [source for source in [*senders, *others] if source.peer != self._journal.resident.aid]
        return sources, offers[0][1].ref if offers else None

    async def list(self) -> list[ObjectRef]:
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
        path = user_path(dest, "dest")
        return (
            cls(path) if path.is_dir() or str(dest).endswith(("/", os.sep)) else cls(path.parent, path.name)
        )

    def includes(self, path: Path) -> bool:
        return self.folder in (None, path.parent) and self.name in ("", path.name)

    def final_path(self, folder: Path, ref: ObjectRef) -> Path:
        """A name that a peer chose replaces nothing."""
        if self.name or not self.folder:
            return folder / (self.name or ref.id)
        plain = Path(ref.name)
        names = (f"{plain.stem} ({number}){plain.suffix}" if number > 1 else ref.name for number in count(1))
        return next(folder / name for name in names if not os.path.lexists(folder / name))
