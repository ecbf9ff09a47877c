"""Finding damage in a database, and rebuilding it from the rows that match their checksums.

Looking for damage writes to neither the file nor its write-ahead log. In a repair, a row that does not match
is restored from its second copy, or corrected if one byte has changed. Failing that, only a bulky value may
be given up: otherwise the file is beyond repair. Indexes and the schema are made afresh. The file as it was
found is kept, in a folder of its own under `damaged`.
"""

import logging
import mmap
import shutil
import sqlite3
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

from a2al._db import checksums
from a2al._db.checksums import SHADOW_PREFIX, BulkyColumn, Fields, Table, checksum, names
from a2al._db.layout import Layout, Schema, read_objects, run_script

READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)
"""What reading a damaged file can raise: an error's text may quote the damage, and a length may be huge."""

_NOT_DAMAGE = ("SQLITE_BUSY", "SQLITE_IOERR", "SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_READONLY")
_LOG_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24

DAMAGED_FOLDER = "damaged"
NAMED_MAX = 20  # lost rows of one table, in the warning
_UNMATCHED_ROWS_TRIED = 16
_REBUILT_NAME = "rebuilt"
_PLACES_MAX = 4096  # at which one piece of a value is blanked, since a peer may choose it to be everywhere
_PIECE_BYTES = 32

logger = logging.getLogger("a2al.store")


def error_name(error: Exception) -> str:
    """SQLite's name for an error, such as "SQLITE_BUSY", or nothing for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorname", None) or ""


def raise_unless_damage(error: Exception) -> None:
    if error_name(error).startswith(_NOT_DAMAGE):
        raise error


def find_damage(db: sqlite3.Connection, schema: Schema) -> str | None:
    """The first fault of the file, in words. It reads the whole file."""
    try:
        if schema.has_shadows:
            return _find_damage(db, schema)
        return _find_damage_without_checksums(db, schema)
    except READ_ERRORS as error:
        raise_unless_damage(error)
        return str(error) or "a value has an impossible length"


def count_lost_commits(log: Path) -> int:
    """How many commits SQLite will drop from a log because they follow a frame whose checksum is wrong."""
    # The offsets are those of "The WAL File Format" in SQLite's description of its files.
    with log.open("rb") as file:
        header = file.read(_LOG_HEADER_BYTES)
        if len(header) < _LOG_HEADER_BYTES:
            return 0
        order = ">" if header[3] & 1 else "<"
        sums = _log_checksum(order, header[:24], (0, 0))
        if sums != struct.unpack(">2I", header[24:]):
            return 1  # or more: nothing in it can be read
        frame_bytes = _FRAME_HEADER_BYTES + int.from_bytes(header[8:12])
        is_broken = False
        lost = 0
        while len(frame := file.read(frame_bytes)) == frame_bytes:
            if not is_broken:
                sums = _log_checksum(order, frame[:8] + frame[_FRAME_HEADER_BYTES:], sums)
                is_broken = frame[8:16] != header[16:24] or sums != struct.unpack(">2I", frame[16:24])
            # A frame that is left from an earlier use of the file differs in both salts.
            is_current = frame[8:12] == header[16:20] or frame[12:16] == header[20:24]
            is_commit = any(frame[4:8])
            if is_broken and is_current and is_commit:
                lost += 1
    return lost


def _log_checksum(order: str, data: bytes, sums: tuple[int, int]) -> tuple[int, int]:
    first, second = sums
    for one, other in struct.iter_unpack(f"{order}2I", data):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return first, second


def _find_damage(db: sqlite3.Connection, schema: Schema) -> str | None:
    found = read_objects(db)
    for (type, name), sql in schema.objects.items():
        # Versions of SQLite differ in how they quote a name that ALTER TABLE has changed.
        if str(found.get((type, name))).replace('"', "") != sql.replace('"', ""):
            return f"the {type} {name} is missing or altered"
    [verdict] = db.execute("PRAGMA main.integrity_check(1)").fetchone()
    if verdict != "ok":
        return str(verdict.splitlines()[-1])
    for table in schema.tables:
        if not checksums.matches_shadow(db, table):
            return f"the table {table.name} does not match its checksums"
    return None


def _find_damage_without_checksums(db: sqlite3.Connection, schema: Schema) -> str | None:
    [verdict] = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        return str(verdict.splitlines()[-1])
    found = read_objects(db)
    if any(name.startswith(SHADOW_PREFIX) for _, name in found):
        return "its format number is wrong"
    if missing := schema.objects.keys() - found.keys():
        type, name = min(missing)
        return f"the {type} {name} is missing or altered"
    for table in schema.tables:
        columns = {name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", [table.name])}
        if table.types.keys() - columns - {"rowid"}:
            return f"the table {table.name} is missing or altered"
    return None


class BeyondRepair(Exception):
    """A repair would lose something essential, or cannot tell what it would lose."""


class Rebuilt:
    """A sound database, `db`, that will replace the damaged one. `lost` names rows by table and rowid."""

    def __init__(self, path: Path, layout: Layout, kept: Path) -> None:
        self.lost: dict[str, dict[int, str]] = {}
        (kept / _REBUILT_NAME).touch(mode=0o600)
        self.db = _connect(kept / _REBUILT_NAME)
        self._path = path
        self._layout = layout
        self._kept = kept

    def replace(self, damaged: sqlite3.Connection, fault: str) -> None:
        """Overwrite the damaged database, in one transaction.

        What is lost is logged first, since after a crash nothing would tell of it.
        """
        losses = []
        for rows in self.lost.values():
            more = f", and {len(rows) - NAMED_MAX:,} more" if len(rows) > NAMED_MAX else ""
            losses.append("; ".join(islice(rows.values(), NAMED_MAX)) + more)
        if losses:
            logger.warning("%s is damaged. These are set aside: %s.", self._path, "; ".join(losses))
        self.db.backup(damaged)
        logger.warning(
            "%s was damaged (%.200s), and is repaired.%s The file as it was is in %s. Check the disk.",
            self._path,
            fault,
            "" if losses else " Nothing is lost.",
            self._kept,
        )

    def fill(self, source: sqlite3.Connection, schema: Schema) -> None:
        """Copy the rows that can be saved from the damaged database."""
        db = self.db
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA auto_vacuum = INCREMENTAL; BEGIN")
        for sql in schema.sql_of("table").values():
            db.execute(sql)
        for table in schema.tables:
            if lost := _TableCopy(source, db, table).run():
                self.lost[table.name] = lost
        _copy_sequences(source, db)
        for sql in schema.sql_of("index", "trigger", "view").values():
            db.execute(sql)
        for name, rows in self.lost.items():
            db.execute("CREATE TEMP TABLE lost (number INTEGER PRIMARY KEY)")
            db.executemany("INSERT INTO lost VALUES (?)", [(rowid,) for rowid in rows])
            run_script(db, f"{self._layout.bulky[name].tidy}; DROP TABLE lost")
        checksums.fill_shadows(db, schema.tables)
        db.execute(f"PRAGMA application_id = {self._layout.application_id}")
        db.execute(f"PRAGMA user_version = {schema.format}")
        db.commit()


@contextmanager
def rebuilding(path: Path, layout: Layout, schema: Schema) -> Iterator[Rebuilt]:
    """Build a sound database from a copy of the damaged file. If the block fails, nothing is left behind."""
    kept = set_aside(path)
    try:
        rebuilt = Rebuilt(path, layout, kept)
        with closing(rebuilt.db):
            try:
                _restore_schema_text(kept / path.name, schema)
                with closing(_connect(kept / path.name)) as source:
                    source.text_factory = lambda data: data.decode(errors="replace")
                    source.execute("PRAGMA writable_schema = ON")  # pass over what does not parse
                    rebuilt.fill(source, schema)
            except READ_ERRORS as error:
                raise_unless_damage(error)
                raise BeyondRepair(str(error)) from error
            yield rebuilt
    except BaseException:
        _remove(kept)
        raise
    (kept / _REBUILT_NAME).unlink()


def set_aside(path: Path) -> Path:
    """Copy a database and its log to a new folder, and return that."""
    parent = path.with_name(DAMAGED_FOLDER)
    parent.mkdir(mode=0o700, exist_ok=True)
    numbered = (parent / str(number) for number in count(1))
    kept = next(folder for folder in numbered if not folder.exists())
    kept.mkdir(mode=0o700)
    try:
        for file in (path, path.with_name(f"{path.name}-wal")):
            if file.exists():
                shutil.copy(file, kept)
    except OSError:
        _remove(kept)
        raise
    return kept


def blank_in_copies(path: Path, values: Sequence[bytes]) -> None:
    """Overwrite these values in the copies of a database that have been set aside."""
    if not values:
        return
    for file in path.with_name(DAMAGED_FOLDER).glob(f"*/{path.name}*"):
        if file.stat().st_size:
            with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as data:
                for value in values:
                    _blank(data, value)
                data.flush()


def _blank(data: mmap.mmap, value: bytes) -> None:
    """Zero all that lines up with the value, wherever its start or its end lies.

    A long one goes on in another page, so both are needed. All places are found before any is changed, since
    a value that repeats itself is also found where it does not begin.
    """
    value = value.strip(b"\0")
    offsets = {0, max(0, len(value) - _PIECE_BYTES)}
    starts: set[int] = set()
    for offset in offsets:
        places = _places_of(value[offset : offset + _PIECE_BYTES], data)
        starts.update(at - offset for at in islice(places, _PLACES_MAX))
    for start in starts:
        for at, byte in enumerate(value, start):
            if 0 <= at < len(data) and data[at] == byte:
                data[at] = 0


def _places_of(piece: bytes, data: mmap.mmap) -> Iterator[int]:
    end = len(data) - 1  # in Python 3.11.2, `find` reads one byte past its end, which may not be mapped
    at = data.find(piece, 0, end)
    while at >= 0:
        yield at
        at = data.find(piece, at + 1, end)
    if piece and data[-len(piece) :] == piece:
        yield len(data) - len(piece)


def _remove(kept: Path) -> None:
    shutil.rmtree(kept, ignore_errors=True)
    if not any(kept.parent.iterdir()):
        kept.parent.rmdir()


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, isolation_level=None)
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    checksums.add_function(db)
    return db


def _restore_schema_text(path: Path, schema: Schema) -> None:
    """Put back each table's true definition, without which its rows cannot be read."""
    with closing(_connect(path)) as db:
        db.execute("PRAGMA writable_schema = ON")
        db.executemany(
            "UPDATE sqlite_master SET type = 'table', name = ?1, tbl_name = ?1, sql = ?2 "
            "WHERE (name = ?1 OR sql = ?2) AND (type, name, tbl_name, sql) IS NOT ('table', ?1, ?1, ?2)",
            schema.sql_of("table").items(),
        )


def _copy_sequences(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """Copy AUTOINCREMENT's counters. They have no checksums, but any value above the rows' will do."""
    try:
        query = "SELECT name, seq FROM sqlite_sequence WHERE seq BETWEEN 0 AND 1 << 30"
        for name, last in source.execute(query).fetchall():
            target.execute("DELETE FROM sqlite_sequence WHERE name = ? AND seq < ?", [name, last])
            target.execute(
                "INSERT INTO sqlite_sequence SELECT name, ?2 FROM sqlite_master "
                "WHERE name = ?1 AND name NOT IN (SELECT name FROM sqlite_sequence)",
                [name, last],
            )
    except READ_ERRORS as error:
        raise_unless_damage(error)


class _TableCopy:
    """The copying of one table's rows, each as its shadow says that it should be."""

    def __init__(self, source: sqlite3.Connection, target: sqlite3.Connection, table: Table) -> None:
        self._source = source
        self._target = target
        self._table = table
        fields = table.fields(table.columns("t"))
        self._rows = f"SELECT {fields} FROM {table.name} AS t"
        self._shadows = f"SELECT _checksum, _copy_checksum, {fields} FROM {table.shadow} AS t"
        self._copied: set[int] = set()  # checksums
        self._unmatched: list[Fields] = []  # rows that match no checksum
        self._lost: dict[int, str] = {}

    def run(self) -> dict[int, str]:
        """Return the names of the rows that have lost their bulky value, by rowid."""
        name = self._table.name
        is_whole = self._is_whole(name, self._rows)
        is_shadow_whole = self._is_whole(self._table.shadow, self._shadows)
        if not (is_whole or is_shadow_whole):
            raise BeyondRepair(f"neither the table {name} nor its copy can be read")
        expected = {stored for stored, *_ in self._scan(self._shadows)}
        for row in self._scan(self._rows):
            if checksum(*row) in expected or (not is_shadow_whole and self._is_uncontested(row)):
                self._insert(row)
            else:
                self._unmatched.append(row)
        recovered = 0
        for stored, stored_of_copy, *copy in self._scan(self._shadows):
            if stored in self._copied:
                continue
            if self._recover(stored, stored_of_copy, tuple(copy)):  # a tuple, to compare with a row
                recovered += 1
            elif is_shadow_whole:  # or it may be no row at all
                raise BeyondRepair(f"both copies of a row of the table {name} are damaged")
        if is_whole and len(self._unmatched) > recovered:
            raise BeyondRepair(f"the table {name} has a row that matches no checksum")
        return self._lost

    def _is_uncontested(self, row: Fields) -> bool:
        """Where the shadow's pages are what is damaged, a row stands unless a checksum speaks against it."""
        shadow = self._look_up(self._shadows, row)
        return shadow is None or shadow[0] == checksum(*row)

    def _recover(self, expected: object, expected_of_copy: object, copy: Fields) -> bool:
        """Save a row that did not match its checksum, and return whether that could be done."""
        row = self._look_up(self._rows, copy)
        bulky = self._table.bulky
        if row == copy:  # it is the checksum that has changed
            self._insert(copy)
            return True
        rows = [row] if row else self._unmatched[:_UNMATCHED_ROWS_TRIED]  # whose keys may be what has changed
        if bulky:
            # The copy may lack the bulky value, so it is also tried with that of each row.
            index = list(self._table.types).index(bulky.column)
            rows += [[*copy[:index], one[index], *copy[index + 1 :]] for one in rows]
        for candidate in [copy, *rows]:
            if found := checksums.correct(candidate, expected):
                self._insert(found)
                return True
        if bulky and (found := checksums.correct(copy, expected_of_copy)):
            self._insert(found)
            values = self._table.values(found)
            self._lost[values[self._table.key[0]]] = _describe(bulky, values)
            return True
        return False

    def _insert(self, row: Fields) -> None:
        if (number := checksum(*row)) not in self._copied:
            self._copied.add(number)
            values = self._table.values(row)
            marks = ", ".join("?" * len(values))
            query = f"INSERT INTO {self._table.name} ({names(values)}) VALUES ({marks})"
            self._target.execute(query, list(values.values()))

    def _look_up(self, query: str, like: Fields) -> Fields | None:
        """The row that has the same key."""
        values = self._table.values(like)
        key = self._table.key
        condition = " AND ".join(f't."{column}" = ?' for column in key)
        return next(self._read(f"{query} WHERE {condition} LIMIT 1", [values[one] for one in key]), None)

    def _scan(self, query: str) -> Iterator[Fields]:
        return self._read(f"{query} NOT INDEXED", [])

    def _read(self, query: str, values: list[Any]) -> Iterator[Fields]:
        """The rows of a query, as far as they can be read."""
        try:
            yield from self._source.execute(query, values)
        except READ_ERRORS as error:
            raise_unless_damage(error)

    def _is_whole(self, name: str, query: str) -> bool:
        """Whether a table's pages are in order, and each of its rows can be read."""
        try:
            deque(self._source.execute(f"{query} NOT INDEXED"), maxlen=0)
            return self._source.execute(f"PRAGMA quick_check({name})").fetchall() == [("ok",)]
        except READ_ERRORS as error:
            raise_unless_damage(error)
            return False


def _describe(bulky: BulkyColumn, values: dict[str, Any]) -> str:
    """How a warning names a row whose bulky value is lost."""
    parts = []
    for column in bulky.named_by:
        value = values[column]
        shown = value.hex() if isinstance(value, bytes) else value
        parts.append(f"{column} {shown!r:.80}")
    return f"{bulky.noun} with {', '.join(parts)}"
