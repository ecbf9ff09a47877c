"""The entries of rooms, and the order in which each replica shows them.

A row's key is its room's number and then its own, so entries are appended and need no index by id.
An entry gets a `seq` when it can first be read, and a new one whenever it comes to be shown, so no reader
misses it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from sqlite3 import Connection

from attrs import frozen

from a2al.core.rooms.entries import ID_BYTES, RETRACT, Outline, SignedEntry
from a2al.core.rooms.history import READABLE, Moves, State

_SHOWN = f"state = {int(State.SHOWN)}"
_CHECKED_WIRE = "(SELECT wire FROM checked_entries WHERE rowid = e.key)"


@frozen
class Filter:
    kind: str | None = None
    author: bytes | None = None
    to: bytes | None = None
    reply_to: bytes | None = None
    unverified: bool = False


@frozen
class Line:
    entry: SignedEntry
    seq: int
    is_shown: bool
    is_retracted: bool


@frozen
class Counts:
    last_seq: int
    cursor: int
    unread: int


def outlines(db: Connection, room: int) -> Iterator[tuple[Outline, State, bool, int]]:
    """Each with its state, whether it is verified, and its size."""
    ids: dict[bytes, bytes] = {}  # so that equal ones are one object
    same = ids.setdefault
    for key, id, parents, ts, author, rule, detail, state, verified, size in db.execute(
        "SELECT key, id, parents, ts, author, rule, detail, state, verified, length(wire) FROM entries "
        "WHERE key BETWEEN ? AND ?",
        [_key(room, 0), _key(room + 1, 0) - 1],
    ):
        split = (parents[start : start + ID_BYTES] for start in range(0, len(parents), ID_BYTES))
        named = tuple(same(parent, parent) for parent in split)
        outline = Outline(key - _key(room, 0), same(id, id), named, ts, same(author, author), rule, detail)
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


def set_verified(db: Connection, room: int, entries: Sequence[tuple[Outline, bytes]]) -> None:
    rows = [(wire, _key(room, outline.number)) for outline, wire in entries]
    db.executemany("UPDATE entries SET verified = 1, wire = ? WHERE key = ?", rows)


def apply(
    db: Connection,
    room: int,
    me: bytes,
    added: Mapping[bytes, tuple[Outline, SignedEntry, bytes, bool]],
    moves: Moves,
) -> tuple[list[tuple[Outline, bool]], Counts, Counts]:
    """Store new entries, each with its wire form and whether it is verified, and the states that have moved.

    Return those shown for the first time, with whether each mentions `me`, and the counts before and after.
    """
    before = counts(db, room)
    seq, placed, news, needs_recount = before.last_seq, {}, [], False
    for outline, state in moves:
        if new := added.get(outline.id):
            old_seq, was_shown, mentions_me = None, False, me in new[1].content.to
        else:
            query = "SELECT seq, was_shown, instr(mentions, ?) FROM checked_entries WHERE key = ?"
            old_seq, was_shown, mentions_me = db.execute(
                query, [me.hex(), _key(room, outline.number)]
            ).fetchone()
        if is_news := state is State.SHOWN and not was_shown:
            news.append((outline, bool(mentions_me)))
        needs_recount |= bool(was_shown)
        takes_seq = state is State.SHOWN or (old_seq is None and state in READABLE)
        seq += takes_seq
        placed[outline.id] = row = int(state), seq if takes_seq else old_seq, was_shown or is_news
        if not new:
            query = "UPDATE entries SET state = ?, seq = ?, was_shown = ? WHERE key = ?"
            db.execute(query, [*row, _key(room, outline.number)])
    waiting = int(State.WAITING), None, False
    rows = [_row(room, *new, placed.get(id, waiting)) for id, new in added.items()]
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
    states = ", ".join(str(int(state)) for state in (READABLE if wanted.unverified else [State.SHOWN]))
    rows = db.execute(
        f"SELECT {_CHECKED_WIRE}, seq, {_SHOWN}, EXISTS (SELECT 1 FROM entries INDEXED BY entries_replies "
        f"WHERE room = :room AND reply_to = e.id AND kind = '{RETRACT}' AND author = e.author AND {_SHOWN}) "
        f"FROM entries AS e INDEXED BY {'entries_replies' if wanted.reply_to else 'entries_in_order'} "
        f"WHERE room = :room AND seq > :after AND seq <= :until AND state IN ({states}) AND length(wire) "
        f"{''.join(f'AND {sql} ' for sql, value in conditions.items() if value is not None)}"
        "ORDER BY seq LIMIT :limit",
        {"room": room, "after": after, "until": until, "limit": -1 if limit is None else limit}
        | {"kind": wanted.kind, "author": wanted.author, "reply_to": wanted.reply_to}
        | {"to": wanted.to and wanted.to.hex()},
    )
    return [Line(SignedEntry.decode(wire), seq, bool(shown), bool(gone)) for wire, seq, shown, gone in rows]


def referring(db: Connection, agent: bytes, ref: bytes) -> list[tuple[bytes, SignedEntry]]:
    """Each author's first shown entry that refers to an object, with its room's id."""
    rows = db.execute(
        f"SELECT rooms.id, {_CHECKED_WIRE} FROM entries AS e INDEXED BY entries_refs "
        "CROSS JOIN rooms ON number = room "
        f"WHERE ref = ? AND agent = ? AND {_SHOWN} GROUP BY room, author ORDER BY min(key) LIMIT 64",
        [ref, agent],
    )
    return [(room, SignedEntry.decode(wire)) for room, wire in rows]


def room_of(key: int) -> int:
    return key >> 32


def _key(room: int, number: int) -> int:
    return room << 32 | number


def _row(
    room: int, outline: Outline, entry: SignedEntry, wire: bytes, verified: bool, placed: tuple[object, ...]
) -> tuple[object, ...]:
    one = entry.content
    shape = outline.id, b"".join(outline.parents), outline.ts, outline.author, outline.kind, outline.detail
    facets = one.kind, one.reply_to or None, " ".join(aid.hex() for aid in one.to), one.ref or None
    return _key(room, outline.number), room, *placed, verified, *shape, *facets, wire


def _count_unread(db: Connection, room: int, me: bytes, cursor: int) -> int:
    query = f"SELECT count(*) FROM entries WHERE room = ? AND seq > ? AND {_SHOWN} AND author != ?"
    return int(db.execute(query, [room, cursor, me]).fetchone()[0])


def _save_counts(db: Connection, room: int, new: Counts) -> None:
    query = "UPDATE rooms SET last_seq = ?, cursor = ?, unread = ? WHERE number = ?"
    db.execute(query, [new.last_seq, new.cursor, new.unread, room])
