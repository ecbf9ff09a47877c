"""A checksum and a second copy of every row, since SQLite keeps neither.

Each table `t` has a shadow table, `_shadow_t`, that holds both. Shadows are made from the schema after each
migration, and temporary triggers keep them in step. Every row is checked when the file opens, and before it
is updated or deleted. A failed check is an error in SQLite, upon which the store repairs the file and runs
the job again.

A new table or column is covered as it is. What remains to do:

- Give each table a primary key or an index, or VACUUM would renumber its rows.
- If a column is too bulky to keep twice, describe it in `Layout.bulky`, with what to do once a value is lost.
- To check rows as they are read, select from the view `checked_t` in index of `t`. It has the same columns,
  and `rowid`. Do so wherever a row's content goes to a user or a peer.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from sqlite3 import Connection
from typing import Any

import cbor2
from attrs import frozen

SHADOW_PREFIX = "_shadow_"

Fields = Sequence[Any]
"""A row as it is checksummed. Text is given as its bytes, because damaged text may not be UTF-8."""

# A value of the other kind, which a changed type makes, is given in hex.
_TEXT_FIELD = "CASE WHEN {0} < x'' THEN CAST({0} AS BLOB) WHEN {0} NOTNULL THEN hex({0}) END"
_OTHER_FIELD = "CASE typeof({0}) WHEN 'text' THEN hex({0}) ELSE {0} END"
_SIGN = 2**63  # SQLite's integers are signed
_CRC_STEPS = [zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)]
_CRC_BYTE_BY_TOP = {step >> 24: byte for byte, step in enumerate(_CRC_STEPS)}


@frozen
class BulkyColumn:
    """A blob column that has no second copy, except in rows that meet the SQL condition `copied_when`.

    A value that is lost becomes empty, and a warning names its row by `noun` and the columns `named_by`.
    The script `tidy` is then run, with the rowids of such rows in the table `lost`.
    """

    column: str
    noun: str
    named_by: tuple[str, ...]
    tidy: str
    copied_when: str = "0"  # `{row}` stands for the row


@frozen
class Table:
    """One table and its shadow. `types` has each column's declared type, and `rowid` if no column is that.

    A shadow row is the row's checksum, the checksum of the copy if that may differ, and the copy.
    """

    name: str
    types: dict[str, str]
    key: tuple[str, ...]
    has_rowid: bool
    bulky: BulkyColumn | None

    @property
    def shadow(self) -> str:
        return SHADOW_PREFIX + self.name

    def columns(self, row: str) -> list[str]:
        """The SQL for each of a row's values."""
        return [f'{row}."{column}"' for column in self.types]

    def copy(self, row: str) -> list[str]:
        """The SQL for each value of a row's copy."""
        values = self.columns(row)
        if self.bulky:
            index = list(self.types).index(self.bulky.column)
            values[index] = f"iif({self.bulky.copied_when.format(row=row)}, {values[index]}, x'')"
        return values

    def fields(self, values: Sequence[str]) -> str:
        """The SQL for the `Fields` of those values."""
        forms = [_TEXT_FIELD if type == "TEXT" else _OTHER_FIELD for type in self.types.values()]
        return ", ".join(form.format(value) for form, value in zip(forms, values, strict=True))

    def values(self, fields: Fields) -> dict[str, Any]:
        """The inverse of `fields`, by column."""
        values = dict(zip(self.types, fields, strict=True))
        for column, field in values.items():
            is_text = isinstance(field, bytes if self.types[column] == "TEXT" else str)
            data = bytes.fromhex(field) if isinstance(field, str) else field
            values[column] = data.decode(errors="replace") if is_text else data
        return values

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
    if difference.to_bytes(8).count(0) >= 7:  # it is the checksum that has changed
        return fields
    # The CRCs differ by the CRC of the error alone. Run that backwards until it is a single byte.
    data = cbor2.dumps(fields)
    error = difference >> 32
    for position in reversed(range(len(data))):
        byte = _CRC_BYTE_BY_TOP[error >> 24]
        error = (error ^ _CRC_STEPS[byte]) << 8 | byte
        if 0 < error < 256:
            with suppress(cbor2.CBORDecodeError):
                found = cbor2.loads(data[:position] + bytes([data[position] ^ error]) + data[position + 1 :])
                if isinstance(found, list) and checksum(*found) == expected:
                    return found
    return None


def read_tables(db: Connection, bulky: Mapping[str, BulkyColumn]) -> list[Table]:
    """Describe the tables of a database, leaving out SQLite's own and the shadows."""
    tables = []
    for name, sql in db.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall():
        if name.startswith(("sqlite_", SHADOW_PREFIX)):
            continue
        columns = db.execute("SELECT name, upper(type), pk FROM pragma_table_info(?)", [name]).fetchall()
        types = {column: type for column, type, _ in columns}
        key_columns = {position: column for column, _, position in columns if position}  # 0 if not in the key
        key = tuple(key_columns[position] for position in sorted(key_columns))
        has_rowid = not sql.rstrip().upper().endswith("WITHOUT ROWID")
        if has_rowid and [types[column] for column in key] != ["INTEGER"]:
            key = ("rowid",)
            types = {"rowid": "INTEGER", **types}
        tables.append(Table(name, types, key, has_rowid, bulky.get(name)))
    return tables


def add_function(db: Connection) -> None:
    """Give a connection the SQL function `checksum`."""
    db.create_function("checksum", -1, checksum, deterministic=True)


def create_shadows(db: Connection, tables: Iterable[Table]) -> None:
    for table in tables:
        columns = ["_checksum INTEGER", "_copy_checksum INTEGER"]
        columns += [f'"{column}" {type}' for column, type in table.types.items()]
        options = "" if table.has_rowid else " WITHOUT ROWID"
        db.execute(
            f"CREATE TABLE {table.shadow} ({', '.join(columns)}, PRIMARY KEY ({names(table.key)})){options}"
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
        name = table.name
        shadow = table.shadow
        insert = f"INSERT INTO {shadow} VALUES ({_shadow_row(table, 'new')})"
        delete = f"DELETE FROM {shadow} WHERE {table.same_key(shadow, 'old')}"
        update = (
            f"UPDATE {shadow} SET (_checksum, _copy_checksum, {names(table.types)}) "
            f"= ({_shadow_row(table, 'new')}) WHERE {table.same_key(shadow, 'old')}"
        )
        check = f"SELECT {_check(table, 'old')}"
        steps = {"INSERT": insert, "UPDATE": f"{check}; {update}", "DELETE": f"{check}; {delete}"}
        script += [
            f"CREATE TEMP TRIGGER {shadow}_{event} AFTER {event} ON {name} BEGIN {step}; END"
            for event, step in steps.items()
        ]
        script.append(f"CREATE TEMP {_view(table)} WHERE {_check(table, 't')}")
    return ";".join(script)


def unchecked_script(tables: Iterable[Table]) -> str:
    """The views alone, for a database in memory."""
    return ";".join(f"CREATE {_view(table)}" for table in tables)


def matches_shadow(db: Connection, table: Table) -> bool:
    """Whether every row of a table has its checksum and its copy, and the shadow has no others."""
    same = [f"{_checksum_of(table, 't')} = s._checksum"]
    same += [f"{kept} IS {due}" for kept, due in zip(table.columns("s"), table.copy("t"), strict=True)]
    rows, sound = db.execute(
        f"SELECT count(*), total({' AND '.join(same)}) "
        f"FROM {table.name} AS t NOT INDEXED LEFT JOIN {table.shadow} AS s ON {table.same_key('s', 't')}"
    ).fetchone()
    [shadows] = db.execute(f"SELECT count(*) FROM {table.shadow}").fetchone()
    return bool(rows == sound == shadows)


def names(columns: Iterable[str]) -> str:
    """The SQL for a list of columns."""
    return ", ".join(f'"{column}"' for column in columns)


def _shadow_row(table: Table, row: str) -> str:
    of_copy = f"checksum({table.fields(table.copy(row))})" if table.bulky else "NULL"
    return ", ".join([_checksum_of(table, row), of_copy, *table.copy(row)])


def _checksum_of(table: Table, row: str) -> str:
    return f"checksum({table.fields(table.columns(row))})"


def _check(table: Table, row: str) -> str:
    stored = f"SELECT _checksum FROM {table.shadow} AS s WHERE {table.same_key('s', row)}"
    return f"iif({_checksum_of(table, row)} = ({stored}), 1, mismatch())"


def _view(table: Table) -> str:
    columns = "t.rowid AS rowid, t.*" if table.has_rowid else "t.*"
    return f"VIEW checked_{table.name} AS SELECT {columns} FROM {table.name} AS t"
