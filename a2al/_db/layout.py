"""What describes one kind of database, and the schema that a file of each of its formats should have."""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, cached_property

from attrs import Factory, frozen

from a2al._db import checksums
from a2al._db.checksums import BulkyColumn, Table

_SERIALIZE_SINCE = 3, 36  # earlier versions of SQLite are built without it by default


@frozen
class Layout:
    """The description of one kind of database: a node's, a seller's, or a coalition host's or member's.

    Attributes:
        owner: What opens it, as errors name that.
        file_name: Its file in the data folder.
        application_id: The mark by which SQLite tells its files from other programs'.
        migrations: SQL scripts. The first builds `first_format`, and each later one the next format.
        checksums_since: The first format whose rows have checksums.
        first_format: The earliest format that can be opened.
        bulky: By table, the column that is too large to keep twice.
        last_resort: What an error advises for a damaged file that has no backup.
        when_in_use: What an error also advises if another process has the file open.
        keys_folder: A folder beside the file, whose presence shows that the file has been in use.
        find_fault: A further check for a file that has no checksums. It returns the fault in words.
    """

    owner: str
    file_name: str
    application_id: int
    migrations: list[str]
    checksums_since: int
    first_format: int = 1
    bulky: Mapping[str, BulkyColumn] = Factory(dict)
    last_resort: str = ""
    when_in_use: str = ""
    keys_folder: str | None = None
    find_fault: Callable[[sqlite3.Connection], str | None] = lambda db: None

    @property
    def latest_format(self) -> int:
        return self.first_format + len(self.migrations) - 1

    def steps_after(self, format: int) -> list[str]:
        """The scripts that bring a file of this format up to date."""
        return self.migrations[self._count_steps(format) :]

    def schema(self, format: int | None = None) -> "Schema":
        """The schema of a format, by default of the latest. Format 0 is that of an empty file."""
        if format is None:
            format = self.latest_format
        steps = tuple(self.migrations[: self._count_steps(format)])
        return _build(format, steps, tuple(self.bulky.items()), has_shadows=format >= self.checksums_since)

    def _count_steps(self, format: int) -> int:
        """How many of the scripts a file of this format has had."""
        return format - self.first_format + 1 if format else 0


@frozen(slots=False)
class Schema:
    """The tables, indexes and triggers of one format.

    `objects` has the SQL of each by its type and name, in the order in which they were made.
    """

    format: int
    objects: dict[tuple[str, str], str]
    tables: list[Table]
    has_shadows: bool

    @cached_property
    def maintenance_script(self) -> str:
        """What each connection runs so that rows are checksummed as they change."""
        return checksums.maintenance_script(self.tables)

    def create(self, db: sqlite3.Connection, *, with_shadows: bool) -> None:
        """Make it in an empty database. This is quicker than the steps, some of which undo others."""
        for (_, name), sql in self.objects.items():
            if with_shadows or not name.startswith(checksums.SHADOW_PREFIX):
                db.execute(sql)

    def create_in_memory(self, db: sqlite3.Connection) -> None:
        """Make it, with no checksums, in an empty database in memory. Copying pages is the quicker way."""
        if sqlite3.sqlite_version_info < _SERIALIZE_SINCE or not hasattr(db, "serialize"):
            self._create_unchecked(db)
            return
        # Through a second connection, since a database that is deserialized cannot grow past 1 GiB.
        with closing(sqlite3.connect(":memory:")) as model:
            model.deserialize(self._unchecked_pages)
            model.backup(db)

    @cached_property
    def _unchecked_pages(self) -> bytes:
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as model:
            self._create_unchecked(model)
            return model.serialize()

    def _create_unchecked(self, db: sqlite3.Connection) -> None:
        self.create(db, with_shadows=False)
        db.executescript(checksums.unchecked_script(self.tables))

    def sql_of(self, *types: str) -> dict[str, str]:
        """The SQL of the objects of these types, such as "table", by name."""
        return {name: sql for (type, name), sql in self.objects.items() if type in types}


def read_objects(db: sqlite3.Connection) -> dict[tuple[str, str], str]:
    """What a database really has, in the form of `Schema.objects`."""
    rows = db.execute(
        "SELECT type, name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY rowid"
    )
    return {(type, name): sql for type, name, sql in rows}


def run_script(db: sqlite3.Connection, script: str) -> None:
    """Run a script within the open transaction, which `executescript` would commit."""
    for statement in _statements(script):
        db.execute(statement).fetchall()


def _statements(script: str) -> Iterator[str]:
    """Split a script. A semicolon inside a trigger or a string ends no statement."""
    statement = ""
    for piece in script.split(";"):
        statement += piece + ";"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


@cache
def _build(
    format: int, steps: Sequence[str], bulky: Sequence[tuple[str, BulkyColumn]], *, has_shadows: bool
) -> Schema:
    """Run the steps in memory, and read back the schema that they leave."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as model:
        model.executescript(";\n".join(steps))
        tables = checksums.read_tables(model, dict(bulky))
        if has_shadows:
            checksums.create_shadows(model, tables)
        return Schema(format, read_objects(model), tables, has_shadows)
