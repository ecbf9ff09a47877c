"""The entries of rooms, and the order in which each replica shows them.

A row's key is its room's number and then its own, so entries are appended and need no index by id.
An entry gets a `seq` when it can first be read, and a new one whenever it comes to be shown, so no reader
misses it.

A retracted entry's `wire` is its tombstone, and its `detail` is that tombstone's witness.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from attrs import frozen

from a2al.core.rooms.entries import ID_BYTES, RETRACT, Content, EntryHeader, SignedEntry
from a2al.core.rooms.history import READABLE, Moves, State
from a2al.core.rooms.tombstones import Tombstone, is_tombstone, read_stored

_SHOWN = f"state = {int(State.SHOWN)}"
_CHECKED_WIRE = "(SELECT wire FROM checked_entries WHERE rowid = e.key)"
_CONTENT_COLUMNS = "verified, id, parents, ts, author, rule, detail, kind, reply_to, mentions, ref, wire"


@frozen
class Filter:
    kind: str | None = None
    author: bytes | None = None
    to: bytes | None = None
    reply_to: bytes | None = None
    unverified: bool = False


class Copy(NamedTuple):
    """An entry, or its tombstone, as it is to be stored."""

    outline: EntryHeader
    entry: SignedEntry | Tombstone
    wire: bytes
    is_verified: bool


@frozen
class Line:
    id: bytes
    content: Content
    seq: int
    is_shown: bool
    is_retracted: bool


@frozen
class Counts:
    last_seq: int
    cursor: int
    unread: int


def outlines(db: Connection, room: int) -> Iterator[tuple[EntryHeader, State, bool, int]]:
    """Each with its state, whether it is verified, and its size."""
    ids: dict[bytes, bytes] = {}  # so that equal ones are one object
    same = ids.setdefault
    for key, id, parents, ts, author, rule, detail, retracts, state, verified, size in db.execute(
        f"SELECT key, id, parents, ts, author, rule, detail, iif(kind = '{RETRACT}', reply_to, NULL), state, "
        "verified, length(wire) FROM entries WHERE key BETWEEN ? AND ?",
        [_key(room, 0), _key(room + 1, 0) - 1],
    ):
        split = (parents[start : start + ID_BYTES] for start in range(0, len(parents), ID_BYTES))
        outline = EntryHeader(
            key - _key(room, 0),
            same(id, id),
            tuple(same(parent, parent) for parent in split),
            ts,
            same(author, author),
            rule,
            detail if rule else b"",
            b"" if rule else same(detail, detail),
            retracts or b"",
        )
        yield outline, State(state), verified, size


def wires(db: Connection, room: int, numbers: Sequence[int], bytes_max: int) -> list[bytes]:
    """The first of these, as many as fit, and at least one. One that damage has taken is empty."""
    found: list[bytes] = []
    query = (
        "SELECT wire FROM json_each(?) AS wanted CROSS JOIN checked_entries AS e ON e.key = ? + wanted.value"
    )
    for (wire,) in db.execute(query, [json.dumps(numbers), _key(room, 0)]):
        if (bytes_max := bytes_max - len(wire)) < 0 and found:
            break
        found.append(wire)
    return found


def bodiless(db: Connection, room: int, outline: EntryHeader) -> Content:
    """An entry's content without its body, which is known even if damage has taken its wire form."""
    query = "SELECT kind, reply_to, mentions, ref FROM checked_entries WHERE key = ?"
    kind, reply_to, mentions, ref = db.execute(query, [_key(room, outline.number)]).fetchone()
    to = tuple(bytes.fromhex(aid) for aid in mentions.split())
    return Content(outline.author, outline.parents, outline.ts, kind, reply_to or b"", to, b"", ref or b"")


def rewrite(db: Connection, room: int, copies: Iterable[Copy]) -> None:
    """Put these in place of the copies that are held. Each keeps its state and its `seq`."""
    rows = [(*_content_row(copy), _key(room, copy.outline.number)) for copy in copies]
    db.executemany(f"UPDATE entries SET ({_CONTENT_COLUMNS}) = (?{', ?' * 11}) WHERE key = ?", rows)


def apply(
    db: Connection,
    room: int,
    me: bytes,
    added: Mapping[bytes, Copy],
    moves: Moves,
    corrected: Collection[bytes] = (),
) -> tuple[list[tuple[EntryHeader, bool]], Counts, Counts]:
    """Store new entries, and the states that have moved. One that is `corrected` counts as never shown.

    Return those shown for the first time, with whether each mentions `me`, and the counts before and after.
    """
    before = counts(db, room)
    seq, placed, news, needs_recount = before.last_seq, {}, [], False
    for outline, state in moves:
        if new := added.get(outline.id):
            old_seq, was_shown, mentions_me = None, False, me in new.entry.content.to
        else:
            query = "SELECT seq, was_shown, instr(mentions, ?) FROM checked_entries WHERE key = ?"
            old_seq, was_shown, mentions_me = db.execute(
                query, [me.hex(), _key(room, outline.number)]
            ).fetchone()
        needs_recount |= bool(was_shown)
        was_shown = was_shown and outline.id not in corrected
        if is_news := state is State.SHOWN and not was_shown:
            news.append((outline, bool(mentions_me)))
        takes_seq = state is State.SHOWN or (old_seq is None and state in READABLE)
        seq += takes_seq
        placed[outline.id] = row = int(state), seq if takes_seq else old_seq, was_shown or is_news
        if not new:
            query = "UPDATE entries SET state = ?, seq = ?, was_shown = ? WHERE key = ?"
            db.execute(query, [*row, _key(room, outline.number)])
    waiting = int(State.WAITING), None, False
    rows = [
        (_key(room, new.outline.number), room, *placed.get(id, waiting), *_content_row(new))
        for id, new in added.items()
    ]
    db.executemany(f"INSERT INTO entries VALUES (?{', ?' * 16})", rows)
    unread = before.unread + sum(outline.author != me for outline, _ in news)
    after = Counts(
        seq, before.cursor, _count_unread(db, room, me, before.cursor) if needs_recount else unread
    )
    _save_counts(db, room, after)
    return news, before, after


def counts(db: Connection, room: int) -> Counts:
    row = db.execute("SELECT last_seq, cursor, unread FROM checked_rooms WHERE number = ?", [room]).fetchone()
    return Counts(*row or (0, 0, 0))


def mark_read(db: Connection, room: int, me: bytes, seq: int) -> None:
    before = counts(db, room)
    if (cursor := min(seq, before.last_seq)) > before.cursor:
        _save_counts(db, room, Counts(before.last_seq, cursor, _count_unread(db, room, me, cursor)))


def page(db: Connection, room: int, after: int, until: int, limit: int | None, wanted: Filter) -> list[Line]:
    conditions = {
        "kind = :kind": wanted.kind,
        "author = :author": wanted.author,
        "instr(mentions, :to)": wanted.to,
        "reply_to = :reply_to": wanted.reply_to,
    }
    rows = db.execute(
        f"SELECT {_CHECKED_WIRE}, seq, {_SHOWN}, EXISTS (SELECT 1 FROM entries INDEXED BY entries_replies "
        f"WHERE room = :room AND reply_to = e.id AND kind = '{RETRACT}' AND author = e.author AND {_SHOWN}) "
        f"FROM entries AS e INDEXED BY {'entries_replies' if wanted.reply_to else 'entries_in_order'} "
        f"WHERE room = :room AND seq > :after AND seq <= :until AND length(wire) "
        f"AND {_is_read(wanted.unverified)} "
        f"{''.join(f'AND {sql} ' for sql, value in conditions.items() if value is not None)}"
        "ORDER BY seq LIMIT :limit",
        {"room": room, "after": after, "until": until, "limit": -1 if limit is None else limit}
        | {"kind": wanted.kind, "author": wanted.author, "reply_to": wanted.reply_to}
        | {"to": wanted.to and wanted.to.hex()},
    )
    return [
        Line(*read_stored(wire), seq, bool(shown), is_retracted=bool(gone) or is_tombstone(wire))
        for wire, seq, shown, gone in rows
    ]


def referring(db: Connection, agent: bytes, ref: bytes) -> list[tuple[bytes, SignedEntry]]:
    """Each author's first shown entry that refers to an object, with its room's id."""
    rows = db.execute(
        f"SELECT rooms.id, {_CHECKED_WIRE} FROM entries AS e INDEXED BY entries_refs "
        "CROSS JOIN rooms ON number = room "
        f"WHERE ref = ? AND agent = ? AND {_SHOWN} GROUP BY room, author ORDER BY min(key) LIMIT 64",
        [ref, agent],
    )
    return [(room, SignedEntry.decode(wire)) for room, wire in rows]


def authors_referring(
    db: Connection, agent: bytes, ref: bytes, *, unverified: bool = False
) -> set[tuple[bytes, bytes]]:
    """The room's id and the author of each shown entry that refers to an object."""
    rows = db.execute(
        "SELECT DISTINCT rooms.id, author FROM entries INDEXED BY entries_refs "
        f"CROSS JOIN rooms ON number = room WHERE ref = ? AND agent = ? AND {_is_read(unverified)}",
        [ref, agent],
    )
    return set(rows)


def room_of(key: int) -> int:
    return key >> 32


def _is_read(unverified: bool) -> str:
    return f"state IN ({', '.join(str(int(state)) for state in READABLE)})" if unverified else _SHOWN


def _key(room: int, number: int) -> int:
    return room << 32 | number


def _content_row(copy: Copy) -> tuple[object, ...]:
    """The values of `_CONTENT_COLUMNS`."""
    outline, one = copy.outline, copy.entry.content
    shape = outline.id, b"".join(outline.parents), outline.ts, outline.author, outline.kind
    facets = one.kind, one.reply_to or None, " ".join(aid.hex() for aid in one.to), one.ref or None
    return copy.is_verified, *shape, outline.witness or outline.detail, *facets, copy.wire


def _count_unread(db: Connection, room: int, me: bytes, cursor: int) -> int:
    query = f"SELECT count(*) FROM entries WHERE room = ? AND seq > ? AND {_SHOWN} AND author != ?"
    return int(db.execute(query, [room, cursor, me]).fetchone()[0])


def _save_counts(db: Connection, room: int, new: Counts) -> None:
    query = "UPDATE rooms SET last_seq = ?, cursor = ?, unread = ? WHERE number = ?"
    db.execute(query, [new.last_seq, new.cursor, new.unread, room])
