"""Reading the files in which a2ald keeps its agents' contacts, chat, notes, rooms and objects.

    mailbox_store.cbor                  every agent's notes, as the signed records that arrived
    files/                              the objects that a2ald has fetched, or was given as bytes
    agents/AID/cas-map.json             where each object lies, and which chats and rooms refer to it
    agents/AID/chat/roster.cbor         contacts, each with its read position
    agents/AID/chat/peers/AID/log.cbor  both sides of one chat
    agents/AID/groups/ID/               a room's meta.cbor, entries.log and cursor

Nothing is written there. Each reader returns what is intact, and counts the rest in a `Tally`.
"""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import cbor2
from attrs import Factory, define, frozen
from pydantic import BaseModel

from a2al.core.cbor import DEPTH_MAX, Fields
from a2al.core.dht.records import Record, record_from_fields
from a2al.core.errors import InvalidAID, Malformed
from a2al.core.identity.aid import AID, AID_BYTES
from a2al.core.json_depth import parse_json
from a2al.core.messages import envelopes
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.letters import INT64_MAX, Letter
from a2al.core.objects.refs import object_id
from a2al.core.rooms.entries import GENESIS, ID_BYTES, SignedEntry
from a2al.core.rooms.values import RoomLink

T = TypeVar("T")

_DAMAGE = (Malformed, InvalidAID, ValueError, cbor2.CBORDecodeError)
_FRAME_HEAD_BYTES = 8  # the entry's length and its CRC-32
_ENTRY_ID_KEY = b"\x01\x58\x20"  # what follows the first byte of every entry


@define
class Tally:
    """What an import has added, by kind, and what it has left behind, by kind and reason."""

    added: Counter[str] = Factory(Counter)
    left: Counter[tuple[str, str]] = Factory(Counter)

    def leave(self, kind: str, reason: str, count: int = 1) -> None:
        """Count things that are left behind."""
        if count:
            self.left[kind, reason] += count

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.added + other.added, self.left + other.left)


@frozen
class SavedContact:
    """A contact as a2ald has stored it. `read_count` is how many lines of its chat are marked read."""

    peer: AID
    state: ContactState
    since: int
    note: str
    read_count: int


@frozen
class SavedLine:
    """One message of a chat. `number` counts the log's lines from 1, the damaged ones too."""

    number: int
    letter: Letter
    is_ours: bool
    is_unsent: bool


@frozen
class SavedNote:
    """A note as a2ald has stored it."""

    record: Record
    received_at: int
    is_read: bool


@frozen
class SavedRoom:
    """A room as a2ald has stored it.

    `wires` are its encoded entries in the order that a2ald stored them, and `read_ids` those marked read.
    """

    link: RoomLink
    wires: list[bytes]
    authors: set[bytes]
    read_ids: set[str]
    is_damaged: bool


class _Reference(BaseModel):
    """Where a2ald has noted that an object was mentioned."""

    kind: str
    id: str


class SavedObject(BaseModel):
    """An object in a2ald's list. Its `path` is empty if a2ald has only heard of it."""

    path: str = ""
    resources: list[_Reference] | None = None

    def is_only_in(self, room_ids: set[str]) -> bool:
        """Whether some of these rooms refer to it, and nothing else does."""
        if not self.resources:
            return False
        return all(reference.kind == "group" and reference.id in room_ids for reference in self.resources)


class AgentFiles:
    """Reads one agent's part of an a2ald data folder. Its methods block, so run them on a thread."""

    def __init__(self, folder: Path, aid: AID, tally: Tally) -> None:
        self.folder = folder
        self._aid = aid
        self._agent_folder = folder / "agents" / bytes(aid).hex()
        self._tally = tally

    def contacts(self) -> list[SavedContact]:
        def read(number: int, fields: Fields) -> SavedContact:
            note = fields.get(4, str, "")[: envelopes.REQUEST_NOTE_MAX]
            peer = AID(fields.sized(1, AID_BYTES))
            state = ContactState(fields.get(2, str))
            return SavedContact(
                peer,
                state,
                since=fields.uint(3, INT64_MAX, 0),
                note=note,
                read_count=fields.uint(6, default=0),
            )

        return self._items(self._agent_folder / "chat" / "roster.cbor", "contact", read, under=1)

    def chats(self) -> dict[AID, list[SavedLine]]:
        found = {}
        for folder in self._folders(self._agent_folder / "chat" / "peers"):
            with self._counting_damage(folder):
                peer = AID(bytes.fromhex(folder.name))
                found[peer] = self._chat(folder / "log.cbor", peer)
        return found

    def notes(self) -> list[SavedNote]:
        """The notes for this agent, oldest first. One file has those of all agents."""

        def read(number: int, fields: Fields) -> SavedNote | None:
            if fields.sized(1, AID_BYTES) != bytes(self._aid):
                return None
            return SavedNote(
                record_from_fields(fields.map(2)),
                received_at=fields.uint(3),
                is_read=bool(fields.get(5, int, 0)),
            )

        found = filter(None, self._items(self.folder / "mailbox_store.cbor", "note", read))
        return sorted(found, key=lambda note: (note.received_at, note.record.seq))

    def room_folders(self) -> list[Path]:
        return self._folders(self._agent_folder / "groups")

    def room(self, folder: Path) -> SavedRoom | None:
        """Read a room. Return None if it has no entries, or if its creator cannot be told."""
        entries: list[SignedEntry | None] = []
        path = folder / "entries.log"
        with self._counting_damage(path):
            entries = list(_read_entries(_content(path)))
        intact = [entry for entry in entries if entry]
        self._tally.leave("room entry", f"damaged in {self._name(path)}", len(entries) - len(intact))
        link = self._link(folder, intact)
        if link is None:
            self._tally.leave("room", f"it cannot be told who made {self._name(folder)}")
            return None
        if not intact:
            self._tally.leave("room", f"no entry of {link} is there, so join it by that link")
            return None
        read_count = self._read_count(folder / "cursor")
        return SavedRoom(
            link,
            wires=[entry.encode() for entry in intact],
            authors={entry.content.author for entry in intact},
            read_ids={entry.id.hex() for entry in entries[:read_count] if entry},
            is_damaged=len(intact) < len(entries),
        )

    def objects(self) -> dict[str, SavedObject] | None:
        """Read the objects by their ids. Return None if the list of them is damaged."""
        found: dict[str, SavedObject] = {}
        path = self._agent_folder / "cas-map.json"
        with self._counting_damage(path):
            listed = parse_json(_content(path)) if path.exists() else {}
            if not isinstance(listed, dict):
                raise Malformed("the list of objects is not a JSON object")
            for id, fields in listed.items():
                try:
                    found[object_id(id)] = SavedObject.model_validate(fields)
                except ValueError:
                    self._tally.leave("file", f"damaged in {self._name(path)}")
            return found
        return None

    def _chat(self, path: Path, peer: AID) -> list[SavedLine]:
        def read(number: int, fields: Fields) -> SavedLine:
            is_ours = fields.get(2, str) == "out"
            if not is_ours and fields.get(2, str) != "in":
                raise Malformed("the message has no direction")
            body = {
                "seq": fields.get(1, int),
                "ts": fields.get(3, int),
                "body": fields.get(5, str, ""),
                "ref": fields.get(6, bytes, b"").hex(),
                "name": fields.get(7, str, ""),
                "size": fields.get(8, int, 0),
                "grant": fields.get(11, str, ""),
            }
            # Read as the envelope that carried it, it gets the id that a second copy from its sender would.
            sender, recipient = (self._aid, peer) if is_ours else (peer, self._aid)
            letter = envelopes.read_letter(b"chat.msg", json.dumps(body).encode(), sender, recipient, "", 0)
            if is_ours and (letter.seq >= INT64_MAX or letter.sent_at_ms < 0):
                raise Malformed("the message's number or time is out of range")
            return SavedLine(number, letter, is_ours, is_unsent=is_ours and fields.get(9, str) == "local")

        return self._items(path, "chat message", read, under=1)

    def _read_count(self, path: Path) -> int:
        """How many of a room's entries are marked read. It is 0 if its cursor is absent or damaged."""
        with self._counting_damage(path, may_be_absent=True):
            cursor = _content(path)
            if len(cursor) != 8:
                raise Malformed("a cursor has 8 bytes")
            return int.from_bytes(cursor, "little")
        return 0

    def _link(self, folder: Path, entries: list[SignedEntry]) -> RoomLink | None:
        """Find a room's link in meta.cbor or, if that is damaged, from its entries and its folder's name.

        Return None if neither tells, or if the two disagree on its creator.
        """
        first = _first_author(entries)
        path = folder / "meta.cbor"
        with self._counting_damage(path):
            fields = Fields.decode(_content(path))
            link = RoomLink(AID(fields.sized(3, AID_BYTES)), fields.sized(2, ID_BYTES))
            if link.room.hex() != folder.name:
                raise Malformed("it is of another room")
            return link if first in (None, link.creator) else None
        with suppress(ValueError):
            room = bytes.fromhex(folder.name)
            if first and len(room) == ID_BYTES:
                return RoomLink(first, room)
        return None

    def _items(self, path: Path, kind: str, read: Callable[[int, Fields], T], under: int = 0) -> list[T]:
        """Read the intact items of a CBOR list, which is the whole file, or is `under` that key of it."""
        items: list[object] = []
        with self._counting_damage(path, may_be_absent=True):
            value = cbor2.loads(_content(path), str_errors="replace", max_depth=DEPTH_MAX)
            if under and Fields(value).raw and under not in value:
                raise Malformed("the list is missing")
            container = value if under else {0: value}  # so that `Fields` checks the type either way
            items = Fields(container).get(under, list, [])
        found = []
        for number, item in enumerate(items, 1):
            try:
                found.append(read(number, Fields(item)))
            except _DAMAGE:
                self._tally.leave(kind, f"damaged in {self._name(path)}")
        return found

    def _folders(self, parent: Path) -> list[Path]:
        with self._counting_damage(parent, may_be_absent=True):
            return sorted(path for path in parent.iterdir() if path.is_dir())
        return []

    @contextmanager
    def _counting_damage(self, path: Path, *, may_be_absent: bool = False) -> Iterator[None]:
        """End the block, and count the file as unreadable, if reading or parsing it fails."""
        try:
            yield
        except OSError as error:
            if not (may_be_absent and isinstance(error, FileNotFoundError)):
                self._tally.leave("unreadable file", f"{self._name(path)}: {error.strerror or error}")
        except _DAMAGE:
            self._tally.leave("unreadable file", f"{self._name(path)} is damaged")

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()


def _content(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # reading a pipe would wait for its writer
        raise OSError("it is not a regular file")
    return path.read_bytes()


def _first_author(entries: list[SignedEntry]) -> AID | None:
    """Who made the room, if the entries are all there and have a single root."""
    ids = {entry.id for entry in entries}
    roots = [entry.content for entry in entries if not entry.content.parents]
    is_whole = all(ids.issuperset(entry.content.parents or ()) for entry in entries)
    if is_whole and len(roots) == 1 and roots[0].kind == GENESIS:
        return AID(roots[0].author)
    return None


def _read_entries(log: bytes) -> Iterator[SignedEntry | None]:
    """Yield each entry of a log, or None for a damaged one.

    After damage, reading goes on at the next place where an entry seems to begin.
    """
    start = 0
    while start < len(log):
        body_at = start + _FRAME_HEAD_BYTES
        end = body_at + int.from_bytes(log[start : start + 4])
        entry = None
        if end <= len(log) and zlib.crc32(log[body_at:end]).to_bytes(4) == log[start + 4 : body_at]:
            with suppress(Malformed):
                entry = SignedEntry.decode(log[body_at:end])
        yield entry
        if entry:
            start = end
        else:
            key_at = log.find(_ENTRY_ID_KEY, body_at + 2)
            start = len(log) if key_at < 0 else key_at - 1 - _FRAME_HEAD_BYTES
