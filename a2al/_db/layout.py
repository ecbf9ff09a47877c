"""What describes one kind of database, and the schema that a file of each of its formats should have."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, cached_property

from attrs import Factory, frozen

from a2al._db import checksums
from a2al._db.checksums import Bulky, Table


@frozen
class Layout:
    """One kind of database. A file's format, its `user_version`, is how many `migrations` it has had."""

    owner: str
    file_name: str
    application_id: int
    migrations: list[str]
    checksums_since: int  # the first format whose rows have them
    bulky: Mapping[str, Bulky] = Factory(dict)  # by table
    last_resort: str = ""  # what to do with a damaged file that has no backup
    keys_folder: str | None = None  # beside the file, and a sign that the file has been used
    find_fault: Callable[[sqlite3.Connection], str | None] = lambda db: None

    def schema(self, format: int | None = None) -> "Schema":
        """By default, of the latest format."""
        steps = tuple(self.migrations[:format])
        return _build(steps, tuple(self.bulky.items()), has_shadows=len(steps) >= self.checksums_since)


@frozen(slots=False)
class Schema:
    """`objects` has the SQL of each table, index and trigger by its type and name, in the order of making."""

    format: int
    objects: dict[tuple[str, str], str]
    tables: list[Table]
    has_shadows: bool

    @cached_property
    def maintenance_script(self) -> str:
        return checksums.maintenance_script(self.tables)

    def create(self, db: sqlite3.Connection, *, with_shadows: bool) -> None:
        """In an empty database. It is quicker than the steps, some of which undo others."""
        for (_, name), sql in self.objects.items():
            if with_shadows or not name.startswith(checksums.SHADOW_PREFIX):
                db.execute(sql)

    def sql_of(self, *types: str) -> dict[str, str]:
        return {name: sql for (type, name), sql in self.objects.items() if type in types}


def read_objects(db: sqlite3.Connection) -> dict[tuple[str, str], str]:
    rows = db.execute(
        "SELECT type, name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY rowid"
    )
    return {(type, name): sql for type, name, sql in rows}


def run_script(db: sqlite3.Connection, script: str) -> None:
    """Within the open transaction, which `executescript` would commit."""
    for statement in _statements(script):
        db.execute(statement).fetchall()


def _statements(script: str) -> Iterator[str]:
    statement = ""
    for piece in script.split(";"):
        statement += piece + ";"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


@cache
def _build(steps: Sequence[str], bulky: Sequence[tuple[str, Bulky]], *, has_shadows: bool) -> Schema:
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as model:
        model.executescript(";\n".join(steps))
        tables = checksums.read_tables(model, dict(bulky))
        if has_shadows:
            checksums.create_shadows(model, tables)
        return Schema(len(steps), read_objects(model), tables, has_shadows)
