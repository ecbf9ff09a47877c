"""A checksum for every row, since SQLite keeps none.

Each table `t` has a shadow table, `_shadow_t`, with the key and checksum of each row, and a second copy of
the row unless the layout calls the table expendable. Shadows are made from the schema after each migration,
and temporary triggers keep them in step. Every row is checked when the file opens, and before it is updated.

A new table or column needs nothing, but for these rules:

- Declare a column that holds text as TEXT.
- Give each table a primary key or an index, or VACUUM would renumber its rows.
- List a table of bulky rows in `Layout.expendable`, with the SQL that tidies up after the loss of a row.
- To check rows as they are read, select from the view `checked_t` in place of `t`. It has the same columns,
  and `rowid`. Do so wherever a row's content goes to a user or a peer.

A failed check raises an error in SQLite, upon which the store repairs the file and runs the job again.
"""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

import cbor2
from attrs import frozen

SHADOW_PREFIX = "_shadow_"

Fields = Sequence[Any]
"""A row as it is checksummed. Text is given as its bytes, because it may not be valid UTF-8."""

_TEXT_FIELD = "CASE WHEN {0} < x'' THEN CAST({0} AS BLOB) WHEN {0} NOTNULL THEN hex({0}) END"
_SIGN = 2**63  # SQLite's integers are signed
_CRC_STEPS = [zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)]
_CRC_BYTE_BY_TOP = {step >> 24: byte for byte, step in enumerate(_CRC_STEPS)}


@frozen
class Table:
    """One table and its shadow. `types` has each column's declared type, and `rowid` if no column is that."""

    name: str
    types: dict[str, str]
    key: tuple[str, ...]
    has_rowid: bool
    has_copy: bool

    @property
    def shadow(self) -> str:
        return SHADOW_PREFIX + self.name

    @property
    def shadow_columns(self) -> Sequence[str]:
        return list(self.types) if self.has_copy else self.key

    def fields(self, row: str, columns: Iterable[str] | None = None) -> str:
        """The SQL for a row's `Fields`. A blob in a text column is given as hex, to tell it from text."""
        found = []
        for column in self.types if columns is None else columns:
            value = f'{row}."{column}"'
            if self.types[column] == "TEXT":
                value = _TEXT_FIELD.format(value)
            found.append(value)
        return ", ".join(found)

    def values(self, fields: Fields, columns: Iterable[str] | None = None) -> list[Any]:
        """The inverse of `fields`."""
        found: list[Any] = []
        for column, field in zip(self.types if columns is None else columns, fields, strict=True):
            if self.types[column] == "TEXT" and isinstance(field, bytes):
                found.append(field.decode(errors="replace"))
            elif self.types[column] == "TEXT" and isinstance(field, str):
                found.append(bytes.fromhex(field))
            else:
                found.append(field)
        return found

    def same_key(self, row: str, other: str) -> str:
        return " AND ".join(f'{row}."{column}" = {other}."{column}"' for column in self.key)


def checksum(*fields: Any) -> int:
    """CRC-32, which can locate a changed byte, and Adler-32, which confirms the correction."""
    data = cbor2.dumps(fields)
    return (zlib.crc32(data) << 32 | zlib.adler32(data)) - _SIGN


def correct(fields: Fields, expected: object) -> Fields | None:
    """The row that had this checksum, if no more than one byte of the row or the checksum has changed."""
    if not isinstance(expected, int):
        return None
    difference = (checksum(*fields) + _SIGN) ^ (expected + _SIGN)
    if difference.to_bytes(8).count(0) >= 7:
        return fields
    # The CRCs differ by the CRC of the error alone. Run that backwards until it is a single byte.
    data, error = cbor2.dumps(fields), difference >> 32
    for position in reversed(range(len(data))):
        byte = _CRC_BYTE_BY_TOP[error >> 24]
        error = (error ^ _CRC_STEPS[byte]) << 8 | byte
        if 0 < error < 256:
            with suppress(cbor2.CBORDecodeError):
                found = cbor2.loads(data[:position] + bytes([data[position] ^ error]) + data[position + 1 :])
                if isinstance(found, list) and checksum(*found) == expected:
                    return found
    return None


def read_tables(db: Connection, expendable: Iterable[str]) -> list[Table]:
    tables = []
    for name, sql in db.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall():
        if name.startswith(("sqlite_", SHADOW_PREFIX)):
            continue
        columns = db.execute("SELECT name, upper(type), pk FROM pragma_table_info(?)", [name]).fetchall()
        types = {column: type for column, type, _ in columns}
        key = tuple(column for column, _, place in sorted(columns, key=lambda one: one[2]) if place)
        has_rowid = not sql.rstrip().upper().endswith("WITHOUT ROWID")
        if has_rowid and [types[column] for column in key] != ["INTEGER"]:
            key, types = ("rowid",), {"rowid": "INTEGER", **types}
        tables.append(Table(name, types, key, has_rowid, has_copy=name not in expendable))
    return tables


def add_function(db: Connection) -> None:
    db.create_function("checksum", -1, checksum, deterministic=True)


def create_shadows(db: Connection, tables: Iterable[Table]) -> None:
    for table in tables:
        columns = ", ".join(f'"{column}" {table.types[column]}' for column in table.shadow_columns)
        db.execute(
            f"CREATE TABLE {table.shadow} (_checksum INTEGER, {columns}, PRIMARY KEY ({names(table.key)}))"
            + ("" if table.has_rowid else " WITHOUT ROWID")
        )


def fill_shadows(db: Connection, tables: Iterable[Table]) -> None:
    for table in tables:
        db.execute(f"INSERT INTO {table.shadow} SELECT {_shadow_row(table, 't')} FROM {table.name} AS t")


def drop_shadows(db: Connection, tables: Iterable[Table]) -> None:
    for table in tables:
        db.execute(f"DROP TABLE {table.shadow}")


def maintenance_script(tables: Iterable[Table]) -> str:
    """The triggers and views of one connection. A failed check calls the SQL function `mismatch`."""
    script = ["PRAGMA recursive_triggers = ON"]  # or a row that REPLACE deletes would keep its shadow
    for table in tables:
        name, shadow = table.name, table.shadow
        insert = f"INSERT INTO {shadow} VALUES ({_shadow_row(table, 'new')})"
        delete = f"DELETE FROM {shadow} WHERE {table.same_key(shadow, 'old')}"
        update = (
            f"UPDATE {shadow} SET (_checksum, {names(table.shadow_columns)}) = ({_shadow_row(table, 'new')}) "
            f"WHERE {table.same_key(shadow, 'old')}"
        )
        steps = {"INSERT": insert, "UPDATE": f"SELECT {_check(table, 'old')}; {update}", "DELETE": delete}
        script += [
            f"CREATE TEMP TRIGGER {shadow}_{event} AFTER {event} ON {name} BEGIN {step}; END"
            for event, step in steps.items()
        ]
        script.append(f"{_view(table)} WHERE {_check(table, 't')}")
    return ";".join(script)


def unchecked_script(tables: Iterable[Table]) -> str:
    """The views alone, for a database in memory."""
    return ";".join(_view(table) for table in tables)


def matches_shadow(db: Connection, table: Table) -> bool:
    same = [f"checksum({table.fields('t')}) = s._checksum"]
    same += [f's."{column}" IS t."{column}"' for column in table.shadow_columns]
    rows, sound = db.execute(
        f"SELECT count(*), total({' AND '.join(same)}) "
        f"FROM {table.name} AS t NOT INDEXED LEFT JOIN {table.shadow} AS s ON {table.same_key('s', 't')}"
    ).fetchone()
    [shadows] = db.execute(f"SELECT count(*) FROM {table.shadow}").fetchone()
    return bool(rows == sound == shadows)


def names(columns: Iterable[str]) -> str:
    return ", ".join(f'"{column}"' for column in columns)


def _shadow_row(table: Table, row: str) -> str:
    copied = ", ".join(f'{row}."{column}"' for column in table.shadow_columns)
    return f"checksum({table.fields(row)}), {copied}"


def _check(table: Table, row: str) -> str:
    stored = f"SELECT _checksum FROM {table.shadow} AS s WHERE {table.same_key('s', row)}"
    return f"iif(checksum({table.fields(row)}) = ({stored}), 1, mismatch())"


def _view(table: Table) -> str:
    columns = "t.rowid AS rowid, t.*" if table.has_rowid else "t.*"
    return f"CREATE TEMP VIEW checked_{table.name} AS SELECT {columns} FROM {table.name} AS t"
