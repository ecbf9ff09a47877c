"""An agent's objects, as its user manages them."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import final
from weakref import WeakValueDictionary

import anyio
from attrs import evolve

from a2al._errors import StorageFailed
from a2al._features import arguments
from a2al._features.messages.journal import Change
from a2al._features.objects import disk
from a2al._features.objects.disk import Partial
from a2al._features.objects.fetching import Fetch
from a2al._features.objects.shelf import Shelf
from a2al._features.rooms.seats import Seats
from a2al._net.pool import Pool
from a2al._store import entries, objects
from a2al._store.objects import Held
from a2al.core.errors import TooLarge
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
        path = _path(source, "source")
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
        wanted, target = _ref(ref), None if dest is None else _path(dest, "dest")
        async with self._locks.setdefault(wanted.id, anyio.Lock()):
            held, (sources, declared) = await self._shelf.find(wanted.id), await self._sources(wanted.id)
            known = held.ref if held else declared or wanted
            wanted = (
                known
                if isinstance(ref, str)
                else evolve(wanted, size=_first(held and known.size, wanted.size))
            )
            if max_bytes is not None and (wanted.size or 0) > arguments.whole(max_bytes, "max_bytes"):
                fact = f"{wanted.name!r} is {wanted.size} bytes, and `max_bytes` is {max_bytes}."
                raise TooLarge(fact, wanted.size or 0, max_bytes)
            is_folder = target is not None and (target.is_dir() or str(dest).endswith(("/", os.sep)))
            report = progress or (lambda done, total: None)
            if held and (path := await self._at_hand(held, target, is_folder=is_folder)):
                report(held.ref.size or 0, held.ref.size)
                return path
            limit = UNDECLARED_BYTES_MAX if max_bytes is None else max_bytes
            folder = self._shelf.folder if target is None else target if is_folder else target.parent
            draft = folder / f".{wanted.id}.{bytes(self._journal.resident.aid).hex()[-8:]}.part"
            async with disk.writing(draft, self._journal.system, resumable=True) as file:
                await file.resume(_first(wanted.size, limit) or 0)
                _check_room(wanted, folder, file.digest.size)
                is_copy, audience = bool(held and await self._copy(held, file, report)), b""
                if not is_copy and file.digest.id != wanted.id:
                    fetch = Fetch(wanted, file, self._journal.resident, self._pool, limit, report)
                    audience = (await fetch.run(sources)).room
                path, stamp = await file.finish(
                    lambda: _free_name(folder, wanted.name) if is_folder else target or folder / wanted.id
                )
            if not is_copy:
                place = None if target is None else str(path)
                await self._shelf.keep(Held(evolve(wanted, size=file.digest.size), place, stamp), audience)
            return path

    async def remove(self, ref: ObjectRef | str) -> None:
        """Stop holding and serving an object. Our own copy is deleted, and never a file of the user's."""
        id = _ref(ref).id
        async with self._locks.setdefault(id, anyio.Lock()):
            held = await self._shelf.find(id)
            await self._journal.run(lambda change: objects.remove(change.db, change.agent, id))
            for path in [*self._shelf.folder.glob(f".{id}.*.part"), *[self._shelf.folder / id] * bool(held)]:
                path.unlink(missing_ok=True)

    async def _at_hand(self, held: Held, target: Path | None, *, is_folder: bool) -> Path | None:
        path = self._shelf.path(held)
        if target is None or target == (path.parent if is_folder else path):
            with suppress(OSError):
                async with self._shelf.reading(held):
                    return path
        return None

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


def _path(path: StrPath, name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`{name}` is a path, not {type(path).__name__}.")
    return Path(path).expanduser().absolute()


def _first(*sizes: int | None) -> int | None:
    return next((size for size in sizes if size is not None), None)


def _check_room(ref: ObjectRef, folder: Path, done: int) -> None:
    if (needed := (ref.size or 0) - done) > (free := shutil.disk_usage(folder).free):
        raise StorageFailed(
            f"The disk is too full for {ref.name!r}: it needs {needed:,} more bytes, and {folder} has {free:,}."
        )


def _free_name(folder: Path, name: str) -> Path:
    """A peer chose the name, so it must replace nothing."""
    plain = Path(name)
    names = (f"{plain.stem} ({number}){plain.suffix}" if number > 1 else name for number in count(1))
    return next(folder / name for name in names if not os.path.lexists(folder / name))
