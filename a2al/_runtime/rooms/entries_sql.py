"""The queries on the entries of rooms, and on the order in which each replica shows them.

Here `room` is a replica's number on this node. A row's key is its room's number and then its own, so
entries are appended and need no index by id. An entry gets a `seq` when it can first be read, and a new one
whenever it comes to be shown, so no reader misses it.

A retracted entry's `wire` is its tombstone, and its `detail` is that tombstone's witness.
"""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from sqlite3 import Connection

from attrs import Factory, define, frozen

from a2al.core.rooms.entries import (
    ID_BYTES,
    RETRACT,
    EntryContent,
    EntryHeader,
    SignedEntry,
    is_tombstone,
    read_stored,
)
from a2al.core.rooms.history import READABLE, EntryState, Moves
from a2al.core.rooms.replica import EntryCopy
from a2al.core.rooms.values import StoredEntry

_SHOWN = f"state = {int(EntryState.SHOWN)}"
_CHECKED_WIRE = "(SELECT wire FROM checked_entries WHERE rowid = e.key)"
_CONTENT_COLUMNS = "verified, id, parents, ts, author, rule, detail, kind, reply_to, mentions, ref, wire"


@frozen
class EntryFilter:
    """Which entries a reader wants. A field that is None matches all."""

    kind: str | None = None
    author: bytes | None = None
    to: bytes | None = None
    reply_to: bytes | None = None
    unverified: bool = False


@frozen
class ReadCounts:
    """A replica's highest `seq`, its read cursor, and how many of others' entries are beyond that."""

    last_seq: int
    cursor: int
    unread: int


@frozen
class Applied:
    """What storing an update came to. Each entry in `first_shown` comes with whether it mentions us."""

    first_shown: list[tuple[EntryHeader, bool]]
    before: ReadCounts
    after: ReadCounts


@define
class StoredHeaders:
    """The headers of all a replica's entries. `states` leaves out those that wait for parents."""

    headers: list[EntryHeader] = Factory(list)
    unverified: set[bytes] = Factory(set)
    states: dict[bytes, EntryState] = Factory(dict)
    size_bytes: int = 0


def headers(db: Connection, room: int) -> StoredHeaders:
    found = StoredHeaders()
    shared: dict[bytes, bytes] = {}
    intern = shared.setdefault  # so that equal ids are one object, which saves memory
    first_key = _key(room, 0)
    rows = db.execute(
        f"SELECT key, id, parents, ts, author, rule, detail, iif(kind = '{RETRACT}', reply_to, NULL), state, "
        "verified, length(wire) FROM entries WHERE key BETWEEN ? AND ?",
        [first_key, _key(room + 1, 0) - 1],
    )
    for key, id, parents, ts, author, rule, detail, retracts, state, verified, size in rows:
        split = (parents[start : start + ID_BYTES] for start in range(0, len(parents), ID_BYTES))
        header = EntryHeader(
            number=key - first_key,
            id=intern(id, id),
            parents=tuple(intern(parent, parent) for parent in split),
            ts=ts,
            author=intern(author, author),
            kind=rule,
            detail=detail if rule else b"",
            witness=b"" if rule else intern(detail, detail),
            retracts=retracts or b"",
        )
        found.headers.append(header)
        found.size_bytes += size
        if not verified:
            found.unverified.add(header.id)
        if state != EntryState.WAITING:
            found.states[header.id] = EntryState(state)
    return found


def wires(db: Connection, room: int, numbers: Sequence[int], bytes_max: int) -> list[bytes]:
    """Read the first of these, as many as fit, and at least one. One that damage has taken is empty."""
    found: list[bytes] = []
    size = 0
    query = (
        "SELECT wire FROM json_each(?) AS wanted CROSS JOIN checked_entries AS e ON e.key = ? + wanted.value"
    )
    for (wire,) in db.execute(query, [json.dumps(numbers), _key(room, 0)]):
        size += len(wire)
        if found and size > bytes_max:
            break
        found.append(wire)
    return found


def files_of(db: Connection, room: int, numbers: Sequence[int]) -> list[str]:
    """The ids of the objects that those of these entries refer to which are shown."""
    query = (
        "SELECT ref FROM json_each(?) AS wanted CROSS JOIN entries AS e ON e.key = ? + wanted.value "
        f"WHERE ref IS NOT NULL AND {_SHOWN}"
    )
    return [ref.hex() for (ref,) in db.execute(query, [json.dumps(numbers), _key(room, 0)])]


def content_without_body(db: Connection, room: int, header: EntryHeader) -> EntryContent:
    """Read an entry's content less its body, which is known even if damage has taken its wire form."""
    query = "SELECT kind, reply_to, mentions, ref FROM checked_entries WHERE key = ?"
    kind, reply_to, mentions, ref = db.execute(query, [_key(room, header.number)]).fetchone()
    to = tuple(bytes.fromhex(aid) for aid in mentions.split())
    return EntryContent(header.author, header.parents, header.ts, kind, reply_to or b"", to, b"", ref or b"")


def rewrite(db: Connection, room: int, copies: Iterable[EntryCopy]) -> None:
    """Put these in place of the copies that are held. Each keeps its state and its `seq`."""
    rows = [(*_content_row(copy), _key(room, copy.header.number)) for copy in copies]
    db.executemany(f"UPDATE entries SET ({_CONTENT_COLUMNS}) = (?{', ?' * 11}) WHERE key = ?", rows)


def apply(
    db: Connection,
    room: int,
    me: bytes,
    added: Mapping[bytes, EntryCopy],
    moves: Moves,
    corrected: Collection[bytes] = (),
) -> Applied:
    """Store new entries, and the states that have moved. One that is `corrected` counts as never shown."""
    before = counts(db, room)
    last_seq = before.last_seq
    first_shown = []
    needs_recount = False
    state_columns = {}  # `state`, `seq` and `was_shown`, by id
    for header, state in moves:
        key = _key(room, header.number)
        if new := added.get(header.id):
            seq = None
            was_shown = False
            mentions_me = me in new.entry.content.to
        else:
            query = "SELECT seq, was_shown, instr(mentions, ?) FROM checked_entries WHERE key = ?"
            seq, was_shown, mentions_me = db.execute(query, [me.hex(), key]).fetchone()
        if was_shown:  # so it may be among the unread already
            needs_recount = True
        if header.id in corrected:
            was_shown = False
        if state is EntryState.SHOWN and not was_shown:
            first_shown.append((header, bool(mentions_me)))
            was_shown = True
        if state is EntryState.SHOWN or (seq is None and state in READABLE):
            last_seq += 1
            seq = last_seq
        if new:
            state_columns[header.id] = int(state), seq, was_shown
        else:
            query = "UPDATE entries SET state = ?, seq = ?, was_shown = ? WHERE key = ?"
            db.execute(query, [int(state), seq, was_shown, key])
    waiting = int(EntryState.WAITING), None, False
    rows = [
        (_key(room, copy.header.number), room, *state_columns.get(id, waiting), *_content_row(copy))
        for id, copy in added.items()
    ]
    db.executemany(f"INSERT INTO entries VALUES (?{', ?' * 16})", rows)
    if needs_recount:
        unread = _count_unread(db, room, me, before.cursor)
    else:
        unread = before.unread + len([header for header, _ in first_shown if header.author != me])
    after = ReadCounts(last_seq, before.cursor, unread)
    _save_counts(db, room, after)
    return Applied(first_shown, before, after)


def counts(db: Connection, room: int) -> ReadCounts:
    row = db.execute("SELECT last_seq, cursor, unread FROM checked_rooms WHERE number = ?", [room]).fetchone()
    last_seq, cursor, unread = row or (0, 0, 0)
    return ReadCounts(last_seq, cursor, unread)


def mark_read(db: Connection, room: int, me: bytes, seq: int) -> None:
    before = counts(db, room)
    cursor = min(seq, before.last_seq)
    if cursor > before.cursor:
        _save_counts(db, room, ReadCounts(before.last_seq, cursor, _count_unread(db, room, me, cursor)))


def page(
    db: Connection, room: int, after: int, until: int, limit: int | None, wanted: EntryFilter
) -> list[StoredEntry]:
    """Read the entries that match, of those whose `seq` is above `after` and up to `until`."""
    filters = {
        "kind = :kind": wanted.kind,
        "author = :author": wanted.author,
        "instr(mentions, :to)": wanted.to,
        "reply_to = :reply_to": wanted.reply_to,
    }
    conditions = "".join(f"AND {sql} " for sql, value in filters.items() if value is not None)
    index = "entries_replies" if wanted.reply_to else "entries_in_order"
    has_retraction = (
        "EXISTS (SELECT 1 FROM entries INDEXED BY entries_replies "
        f"WHERE room = :room AND reply_to = e.id AND kind = '{RETRACT}' AND author = e.author AND {_SHOWN})"
    )
    rows = db.execute(
        f"SELECT {_CHECKED_WIRE}, seq, {_SHOWN}, {has_retraction} FROM entries AS e INDEXED BY {index} "
        "WHERE room = :room AND seq > :after AND seq <= :until AND length(wire) "
        f"AND {_is_read(wanted.unverified)} {conditions}ORDER BY seq LIMIT :limit",
        {
            "room": room,
            "after": after,
            "until": until,
            "limit": -1 if limit is None else limit,
            "kind": wanted.kind,
            "author": wanted.author,
            "to": wanted.to.hex() if wanted.to else None,
            "reply_to": wanted.reply_to,
        },
    )
    found = []
    for wire, seq, is_shown, is_retracted in rows:
        id, content = read_stored(wire)
        found.append(StoredEntry(id, content, seq, bool(is_shown), bool(is_retracted) or is_tombstone(wire)))
    return found


def own_entry(db: Connection, room: int, id: bytes) -> StoredEntry:
    """Read an entry that the agent has lately written, as it was then. The search begins at the newest."""
    wire, seq = db.execute(
        f"SELECT {_CHECKED_WIRE}, seq FROM entries AS e INDEXED BY entries_in_order "
        "WHERE room = ? AND id = ? ORDER BY seq DESC LIMIT 1",
        [room, id],
    ).fetchone()
    _, content = read_stored(wire)
    return StoredEntry(id, content, seq, is_shown=True, is_retracted=is_tombstone(wire))


def referring(db: Connection, agent: bytes, ref: bytes) -> list[tuple[bytes, EntryContent]]:
    """Read each author's first shown entry that refers to an object, with its room's id."""
    rows = db.execute(
        f"SELECT rooms.id, {_CHECKED_WIRE} FROM entries AS e INDEXED BY entries_refs "
        "CROSS JOIN rooms ON number = room "
        f"WHERE ref = ? AND agent = ? AND {_SHOWN} GROUP BY room, author ORDER BY min(key) LIMIT 64",
        [ref, agent],
    )
    return [(room, SignedEntry.decode(wire).content) for room, wire in rows]


def own_referring(db: Connection, agent: bytes, ref: bytes, room_id: bytes) -> list[EntryContent]:
    """Read the agent's own shown entries in one room that refer to an object."""
    rows = db.execute(
        f"SELECT {_CHECKED_WIRE} FROM entries AS e INDEXED BY entries_refs CROSS JOIN rooms ON number = room "
        f"WHERE ref = ? AND agent = ? AND rooms.id = ? AND author = agent AND {_SHOWN}",
        [ref, agent, room_id],
    )
    return [SignedEntry.decode(wire).content for (wire,) in rows]


def rooms_referring(db: Connection, agent: bytes, ref: bytes, *, unverified: bool) -> set[bytes]:
    """Find the ids of the rooms with an entry that refers to an object, and is shown or else `unverified`."""
    return {room_id for room_id, _ in _references(db, agent, ref, unverified=unverified)}


def authors_referring(db: Connection, agent: bytes, ref: bytes, room_id: bytes) -> set[bytes]:
    """Find the authors of one room's shown entries that refer to an object."""
    return {author for id, author in _references(db, agent, ref, unverified=False) if id == room_id}


def room_of(key: int) -> int:
    return key >> 32


def _references(db: Connection, agent: bytes, ref: bytes, *, unverified: bool) -> list[tuple[bytes, bytes]]:
    return db.execute(
        "SELECT DISTINCT rooms.id, author FROM entries INDEXED BY entries_refs "
        f"CROSS JOIN rooms ON number = room WHERE ref = ? AND agent = ? AND {_is_read(unverified)}",
        [ref, agent],
    ).fetchall()


def _is_read(unverified: bool) -> str:
    """The condition for an entry that a reader gets."""
    if not unverified:
        return _SHOWN
    states = ", ".join(str(int(state)) for state in READABLE)
    return f"state IN ({states})"


def _key(room: int, number: int) -> int:
    return room << 32 | number


def _content_row(copy: EntryCopy) -> tuple[object, ...]:
    """The values of `_CONTENT_COLUMNS`."""
    header = copy.header
    content = copy.entry.content
    return (
        copy.is_verified,
        header.id,
        b"".join(header.parents),
        header.ts,
        header.author,
        header.kind,
        header.witness or header.detail,
        content.kind,
        content.reply_to or None,
        " ".join(aid.hex() for aid in content.to),
        content.ref or None,
        copy.wire,
    )


def _count_unread(db: Connection, room: int, me: bytes, cursor: int) -> int:
    query = f"SELECT count(*) FROM entries WHERE room = ? AND seq > ? AND {_SHOWN} AND author != ?"
    return int(db.execute(query, [room, cursor, me]).fetchone()[0])


def _save_counts(db: Connection, room: int, new: ReadCounts) -> None:
    query = "UPDATE rooms SET last_seq = ?, cursor = ?, unread = ? WHERE number = ?"
    db.execute(query, [new.last_seq, new.cursor, new.unread, room])
