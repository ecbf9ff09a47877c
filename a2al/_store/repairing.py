"""Rebuilding a damaged database from the rows that match their checksums.

A row that does not match is restored from its second copy, or corrected if one byte has changed. Failing
that it is left out if its table is expendable, and otherwise the file is beyond repair. Indexes and the
schema are made afresh. The file as it was found is kept, in a folder of its own under `damaged`.
"""

import logging
import shutil
import sqlite3
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from a2al._store import checksums
from a2al._store.checksums import Fields, Table, checksum, names
from a2al._store.examining import READ_ERRORS, raise_unless_damage
from a2al._store.layout import Layout, Schema

DAMAGED_FOLDER = "damaged"
NAMED_MAX = 20  # lost rows of one table, in the warning
_STRAYS_TRIED = 16

logger = logging.getLogger("a2al.store")


class BeyondRepair(Exception):
    """Something that cannot be done without is lost, or there is no telling what is."""


class Rebuilt:
    """A sound database, `db`, that is yet to replace the damaged one. `lost` names rows, by their table."""

    def __init__(self, path: Path, layout: Layout, kept: Path) -> None:
        self.lost: dict[str, list[str]] = {}
        self.db = _connect(kept / "rebuilt")
        self._path = path
        self._layout = layout
        self._kept = kept

    def replace(self, damaged: sqlite3.Connection, fault: str) -> None:
        """In one transaction."""
        self.db.backup(damaged)
        losses = []
        for rows in self.lost.values():
            more = f", and {len(rows) - NAMED_MAX:,} more" if len(rows) > NAMED_MAX else ""
            losses.append("; ".join(rows[:NAMED_MAX]) + more)
        outcome = f"These are set aside: {'; '.join(losses)}." if losses else "Nothing is lost."
        logger.warning(
            "%s was damaged (%.200s), and is repaired. %s The file as it was is in %s. Check the disk.",
            self._path,
            fault,
            outcome,
            self._kept,
        )

    def fill(self, source: sqlite3.Connection, schema: Schema) -> None:
        db = self.db
        db.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = OFF; BEGIN")
        for sql in schema.sql_of("table").values():
            db.execute(sql)
        for table in schema.tables:
            if lost := _TableCopy(source, db, table, self._layout).run():
                self.lost[table.name] = lost
        _copy_sequences(source, db)
        for sql in schema.sql_of("index", "trigger", "view").values():
            db.execute(sql)
        for name in self.lost:
            db.executescript(self._layout.expendable[name].tidy)
        checksums.fill_shadows(db, schema.tables)
        db.execute(f"PRAGMA application_id = {self._layout.application_id}")
        db.execute(f"PRAGMA user_version = {schema.format}")
        db.commit()


@contextmanager
def rebuilding(path: Path, layout: Layout, schema: Schema) -> Iterator[Rebuilt]:
    """It reads a copy of the file. If the block fails, nothing is left behind."""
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
    (kept / "rebuilt").unlink()


def set_aside(path: Path) -> Path:
    """Copy a database and its log to a new folder, and return that."""
    (parent := path.with_name(DAMAGED_FOLDER)).mkdir(mode=0o700, exist_ok=True)
    kept = next(folder for number in count(1) if not (folder := parent / str(number)).exists())
    kept.mkdir(mode=0o700)
    try:
        for file in (path, path.with_name(f"{path.name}-wal")):
            if file.exists():
                shutil.copy(file, kept)
    except OSError:
        _remove(kept)
        raise
    return kept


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
    """A table's rows can be read only by its true definition."""
    with closing(_connect(path)) as db:
        db.execute("PRAGMA writable_schema = ON")
        db.executemany(
            "UPDATE sqlite_master SET type = 'table', name = ?1, tbl_name = ?1, sql = ?2 "
            "WHERE (name = ?1 OR sql = ?2) AND (type, name, tbl_name, sql) IS NOT ('table', ?1, ?1, ?2)",
            schema.sql_of("table").items(),
        )


def _copy_sequences(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    """AUTOINCREMENT's counters have no checksums. Any value that is above the rows' numbers will do."""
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
    """The copying of one table. A shadow row is its checksum, and then the fields of its columns."""

    def __init__(
        self, source: sqlite3.Connection, target: sqlite3.Connection, table: Table, layout: Layout
    ) -> None:
        self._source = source
        self._target = target
        self._table = table
        self._expendable = layout.expendable.get(table.name)
        self._rows = f"SELECT {table.fields('t')} FROM {table.name} AS t"
        self._shadows = (
            f"SELECT _checksum, {table.fields('t', table.shadow_columns)} FROM {table.shadow} AS t"
        )
        self._is_whole = self._passes_check(table.name, self._rows)
        self._is_shadow_whole = self._passes_check(table.shadow, self._shadows)
        self._copied: set[int] = set()  # checksums
        self._strays: list[Fields] = []  # rows that match no checksum

    def run(self) -> list[str]:
        """Return the names of the rows that are lost."""
        if not (self._is_whole or self._is_shadow_whole):
            raise BeyondRepair(f"neither the table {self._table.name} nor its checksums can be read")
        expected = {shadow[0] for shadow in self._scan(self._shadows)}
        for row in self._scan(self._rows):
            if checksum(*row) in expected or self._has_lost_its_shadow(row):
                self._copy(row)
            else:
                self._strays.append(row)
        lost = []
        for shadow in self._scan(self._shadows):
            if shadow[0] not in self._copied and not self._recover(shadow):
                lost.append(self._describe(shadow))
        if not self._is_shadow_whole:  # it may have made up rows, and the table itself says what there is
            lost = [self._describe_row(row) for row in self._strays]
        elif self._is_whole and len(self._strays) > len(lost):
            raise BeyondRepair(f"the table {self._table.name} has rows with no checksum")
        if lost and not self._expendable:
            raise BeyondRepair(f"both copies of {lost[0]} are damaged")
        return lost

    def _has_lost_its_shadow(self, row: Fields) -> bool:
        """Where only the shadow's pages are damaged, a row stands unless a checksum speaks against it."""
        if self._is_shadow_whole:
            return False
        shadow = self._look_up(self._shadows, self._key(row, list(self._table.types)))
        return shadow is None or shadow[0] == checksum(*row)

    def _recover(self, shadow: Fields) -> bool:
        table, expected, copy = self._table, shadow[0], shadow[1:]
        row = self._look_up(self._rows, self._key(copy, table.shadow_columns))
        candidates = [copy] if table.has_copy else []
        candidates += [row] if row else []
        candidates += self._strays[:_STRAYS_TRIED]  # whose keys may be what has changed
        for candidate in candidates:
            found = candidate if candidate is row and row == copy else checksums.correct(candidate, expected)
            if found:
                self._copy(found)
                self._forget_stray(row if row in self._strays else candidate, found)
                return True
        return False

    def _forget_stray(self, damaged: Fields, sound: Fields) -> None:
        """Take off the list the row that a sound one replaces: that one, or else the most like it."""
        if damaged not in self._strays:
            damaged = max(self._strays[:_STRAYS_TRIED], key=lambda row: _likeness(row, sound), default=())
        if damaged:
            self._strays.remove(damaged)

    def _copy(self, row: Fields) -> None:
        table = self._table
        if (number := checksum(*row)) not in self._copied:
            self._copied.add(number)
            marks = ", ".join("?" * len(row))
            self._target.execute(
                f"INSERT INTO {table.name} ({names(table.types)}) VALUES ({marks})", table.values(row)
            )

    def _describe(self, shadow: Fields) -> str:
        key = self._key(shadow[1:], self._table.shadow_columns)
        row = self._look_up(self._rows, key)
        return self._describe_row(row) if row else self._name(dict(zip(self._table.key, key, strict=True)))

    def _describe_row(self, row: Fields) -> str:
        values = dict(zip(self._table.types, self._table.values(row), strict=True))
        columns = self._expendable.named_by if self._expendable else self._table.key
        return self._name({column: values[column] for column in columns})

    def _name(self, values: dict[str, Any]) -> str:
        noun = self._expendable.noun if self._expendable else f"the row of {self._table.name}"
        shown = {name: one.hex() if isinstance(one, bytes) else one for name, one in values.items()}
        return f"{noun} with " + ", ".join(f"{name} {one!r:.80}" for name, one in shown.items())

    def _key(self, fields: Fields, columns: Sequence[str]) -> list[Any]:
        key = self._table.key
        return self._table.values([fields[columns.index(column)] for column in key], key)

    def _look_up(self, query: str, key: list[Any]) -> Fields | None:
        condition = " AND ".join(f't."{column}" = ?' for column in self._table.key)
        return next(self._read(f"{query} WHERE {condition} LIMIT 1", key), None)

    def _scan(self, query: str) -> Iterator[Fields]:
        return self._read(f"{query} NOT INDEXED", [])

    def _read(self, query: str, values: list[Any]) -> Iterator[Fields]:
        """As far as it can be read."""
        try:
            yield from self._source.execute(query, values)
        except READ_ERRORS as error:
            raise_unless_damage(error)

    def _passes_check(self, name: str, query: str) -> bool:
        """Whether a table's pages are in order, and each of its rows can be read."""
        try:
            deque(self._source.execute(f"{query} NOT INDEXED"), maxlen=0)
            return self._source.execute(f"PRAGMA quick_check({name})").fetchall() == [("ok",)]
        except READ_ERRORS as error:
            raise_unless_damage(error)
            return False


def _likeness(row: Fields, other: Fields) -> int:
    return sum(one == another for one, another in zip(row, other, strict=True))
