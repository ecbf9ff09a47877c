"""Opening a database: locking it, repairing it if need be, and bringing its schema up to date.

One that is beyond repair, newer or another program's is refused, and is not written to.
"""

import logging
import os
import sqlite3
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from traceback import clear_frames

from a2al._base.errors import DataDirInUse, StorageFailed
from a2al._db import checksums, damage, vacuum
from a2al._db.layout import Layout, Schema, read_objects, run_script
from a2al._db.lock import FileLock
from a2al.core.errors import A2ALError

SQLITE_VERSION_MIN = 3, 34

_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_SETTINGS = (
    "journal_mode = WAL",
    f"journal_size_limit = {vacuum.LOG_BYTES_KEPT}",
    "synchronous = FULL",
    "fullfsync = ON",  # without which macOS does not flush the drive
    "foreign_keys = ON",
    "secure_delete = ON",
)

LostRows = Mapping[str, set[int]]
"""The rowids, by table, of the rows whose bulky value a repair has given up."""

logger = logging.getLogger("a2al.store")

_open: set["Database"] = set()


class Database:
    """A connection that has its file to itself, with the schema up to date. With no folder it is in memory.

    Without `upgrade`, a file is checked and stays in its format, and is good only for copying.
    It `is_inherited` in a forked child, where it must be neither used nor closed.
    """

    def __init__(self, folder: Path | None, layout: Layout, *, upgrade: bool = True) -> None:
        self.folder = folder
        self.layout = layout
        self.is_inherited = False
        self._has_failed_check = False
        _check_sqlite()
        try:
            with ExitStack() as self._closing:
                if folder:
                    self._open_file(folder, upgrade=upgrade)
                else:
                    self._open_in_memory()
                self._closing = self._closing.pop_all()
        except (OSError, sqlite3.Error) as error:
            raise failure(folder, layout, error) from error

    def close(self) -> None:
        self._closing.close()

    def is_damage(self, error: Exception) -> bool:
        """Whether a job's error comes of a failed check, a bad page or bad text. Ask once for each error."""
        has_failed_check = self._has_failed_check
        self._has_failed_check = False
        if self.folder is None or not isinstance(error, sqlite3.Error):
            return False
        if str(error).startswith("user-defined function") and not has_failed_check:
            # Nothing but a signal's handler raises within `checksum`, and sqlite3 discards what it raised.
            raise KeyboardInterrupt
        is_bad_text = str(error).startswith("Could not decode to UTF-8")
        return has_failed_check or is_bad_text or damage.error_name(error).startswith(_DAMAGE)

    def repair(self) -> LostRows | None:
        """Repair the file, between transactions. Return what is lost, or None if no damage is found."""
        assert self.folder
        schema = self.layout.schema()
        fault = damage.find_damage(self.connection, schema)
        if fault is None:
            return None
        try:
            with self._rebuilding(self.folder, schema, fault) as rebuilt:
                rebuilt.replace(self.connection, fault)
        except (OSError, sqlite3.Error) as error:
            raise failure(self.folder, self.layout, error) from error
        return {table: set(rows) for table, rows in rebuilt.lost.items()}

    def _open_in_memory(self) -> None:
        db = self._connect(":memory:")
        self.layout.schema().create_in_memory(db)
        db.execute("PRAGMA foreign_keys = ON")

    def _open_file(self, folder: Path, *, upgrade: bool) -> None:
        layout = self.layout
        path = folder / layout.file_name
        log = folder / f"{layout.file_name}-wal"
        _make_folder(folder, path)
        self._closing.callback(FileLock(_make_lock_file(path)).release)
        is_new = _make_file(folder, layout, path, log)
        has_crashed = log.exists()  # a clean close removes the log
        if has_crashed:
            # Any connection that can write would fold the log into the file as it closed.
            with _reading_only(path) as reader:
                schema, fault = _examine(reader, folder, layout)
        else:
            self._connect_exclusively(path)
            if is_new:
                schema = layout.schema(0)
                fault = None
            else:
                schema, fault = _examine(self.connection, folder, layout)
        with ExitStack() as stack:
            rebuilt = stack.enter_context(self._rebuilding(folder, schema, fault)) if fault else None
            if has_crashed:
                _report_lost_commits(path, log)
                self._connect_exclusively(path)
            with _lenient_schema(self.connection):
                if is_new:  # first, while it is empty. Later this would be a write, which a full disk refuses
                    self.connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
                for setting in _SETTINGS:
                    self.connection.execute(f"PRAGMA {setting}")
                if rebuilt and fault:
                    rebuilt.replace(self.connection, fault)
                elif upgrade and schema.format < layout.latest_format:
                    _renew_triggers(self.connection, schema)
        if upgrade:
            _migrate(self.connection, layout, schema)
            vacuum.enable_shrinking(self.connection, path, empty_log=has_crashed or schema.format > 0)
            self.connection.executescript(layout.schema().maintenance_script)

    def _connect_exclusively(self, path: Path) -> None:
        """Connect, holding SQLite's lock too: other programs, and release 0.1.0, know no lock file."""
        try:
            self._closing.callback(FileLock(path, against_sqlite=True).release)
            db = self._connect(f"{path.as_uri()}?vfs=unix-none", uri=True)
        except NotImplementedError:
            db = self._connect(str(path))
        db.execute("PRAGMA locking_mode = EXCLUSIVE")

    def _connect(self, name: str, *, uri: bool = False) -> sqlite3.Connection:
        db = sqlite3.connect(
            name, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=256, uri=uri
        )
        self.connection = db
        _open.add(self)
        self._closing.callback(_open.discard, self)
        self._closing.callback(db.close)
        checksums.add_function(db)
        db.create_function("mismatch", 0, self._fail_check)
        return db

    def _fail_check(self) -> None:
        """The SQL function `mismatch`. sqlite3 discards the exception, so the flag carries the cause."""
        self._has_failed_check = True
        raise ValueError("A row does not match its checksum.")

    @contextmanager
    def _rebuilding(self, folder: Path, schema: Schema, fault: str) -> Iterator[damage.Rebuilt]:
        try:
            with damage.rebuilding(folder / self.layout.file_name, self.layout, schema) as rebuilt:
                yield rebuilt
        except damage.BeyondRepair as error:
            reason = fault if str(error) in fault else f"{fault:.90}, and {error}"
            raise _damaged(folder, self.layout, reason) from error


def failure(folder: Path | None, layout: Layout, error: OSError | sqlite3.Error) -> A2ALError:
    """The public error for one of SQLite's or the system's."""
    name = damage.error_name(error)
    if name == "SQLITE_BUSY" or isinstance(error, BlockingIOError):
        return DataDirInUse(
            f"Another {layout.owner} has the data folder {folder} open. "
            f"Close it, or give this one its own folder.{layout.when_in_use}"
        )
    if str(error).startswith("user-defined function"):
        return _damaged(folder, layout, "a row does not match its checksum")
    if name.startswith(_DAMAGE):
        return _damaged(folder, layout, error)
    return StorageFailed(f"The data folder {folder} cannot be used: {error!s:.200}.")


@contextmanager
def decoding(folder: Path | None, layout: Layout) -> Iterator[None]:
    """Report a row that cannot be decoded as damage to the file.

    It is for reading rows at the start. One may have been damaged before its format had checksums.
    """
    try:
        yield
    except (A2ALError, ValueError, TypeError, LookupError) as error:
        clear_frames(error.__traceback__)  # a cursor in one would keep the file open after it is closed
        if isinstance(error, StorageFailed):
            raise
        raise _damaged(folder, layout, error) from error


def _check_sqlite() -> None:
    if sqlite3.sqlite_version_info < SQLITE_VERSION_MIN:
        needed = ".".join(str(part) for part in SQLITE_VERSION_MIN)
        raise StorageFailed(
            f"This Python has SQLite {sqlite3.sqlite_version}, and a2al needs {needed} or later. "
            "Upgrade the system's SQLite, or use a Python that brings its own, as uv's and conda's do."
        )


def _make_folder(folder: Path, path: Path) -> None:
    if folder.is_file():
        raise NotADirectoryError("it is a file")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.exists() and not (os.access(folder, os.W_OK) and os.access(path, os.W_OK)):
        raise PermissionError(f"it or its {path.name} is not writable")


def _make_lock_file(database: Path) -> Path:
    """Make the lock file if it is missing, and return its path.

    One that root makes, as in `sudo a2al backup`, goes to the database's owner, or it would lock them out.
    """
    path = database.with_name(f"{database.name}.lock")
    with suppress(FileExistsError), open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        if sys.platform != "win32" and os.geteuid() == 0:
            with suppress(OSError):  # there is no database yet, or the file system has no owners
                status = database.stat()
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
    return path


def _make_file(folder: Path, layout: Layout, path: Path, log: Path) -> bool:
    """Make the database's file if it is missing, and return whether it was."""
    if log.exists() and not (path.exists() and path.stat().st_size):
        raise _damaged(folder, layout, f"it is missing or empty, and {log.name} is there")
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)
        if layout.keys_folder and any((folder / layout.keys_folder).glob("*.json")):
            logger.warning("%s has master keys and no %s. New agents will get new AIDs.", folder, path.name)
        return True
    return False


@contextmanager
def _reading_only(path: Path) -> Iterator[sqlite3.Connection]:
    """A connection that changes nothing, and leaves no file of SQLite's behind."""
    index = path.with_name(f"{path.name}-shm")
    had_index = index.exists()
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as db:
            checksums.add_function(db)
            yield db
    finally:
        if not had_index:
            index.unlink(missing_ok=True)


@contextmanager
def _lenient_schema(db: sqlite3.Connection) -> Iterator[None]:
    """Pass over what does not parse: damage, or in an earlier format a trigger that needs SQLite 3.35."""
    db.execute("PRAGMA writable_schema = ON")
    try:
        yield
    finally:
        db.execute("PRAGMA writable_schema = OFF")


def _examine(db: sqlite3.Connection, folder: Path, layout: Layout) -> tuple[Schema, str | None]:
    """The schema of the file's format, and any fault that a repair may mend."""
    with decoding(folder, layout), _lenient_schema(db):
        [format] = db.execute("PRAGMA user_version").fetchone()
        [application] = db.execute("PRAGMA application_id").fetchone()
        [objects] = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
        if objects and application != layout.application_id:
            raise StorageFailed(
                f"{layout.file_name} in {folder} belongs to another program. Choose another folder."
            )
        if not objects and layout.keys_folder and (folder / layout.keys_folder).exists():
            raise _damaged(folder, layout, "it is empty")
        if format > layout.latest_format:
            raise StorageFailed(
                f"The data folder {folder} is of format {format}, and this release reads up to "
                f"{layout.latest_format}. Upgrade a2al-node."
            )
        if format < 0 or (objects and not format):
            raise _damaged(folder, layout, "it has no format number")
        if 0 < format < layout.first_format:
            raise _damaged(folder, layout, f"its format number is {format}, which no release has written")
        schema = layout.schema(format)
        fault = damage.find_damage(db, schema)
        if format and not schema.has_shadows:  # so there is nothing to repair it from
            fault = fault or layout.find_fault(db)
            if fault:
                raise _damaged(folder, layout, fault)
        return schema, fault


def _report_lost_commits(path: Path, log: Path) -> None:
    if damage.count_lost_commits(log):
        logger.warning(
            "%s is damaged, so its latest commits are lost: after a power cut, only one that was never "
            "acknowledged. The files as they were are in %s.",
            log,
            damage.set_aside(path),
        )


def _renew_triggers(db: sqlite3.Connection, schema: Schema) -> None:
    """Replace the triggers that format 5 first had, which need SQLite 3.35.

    DROP misses one that SQLite could not parse, so that one is deleted from the schema's own table.
    """
    with db:
        db.execute("BEGIN")
        for name, sql in schema.sql_of("trigger").items():
            if read_objects(db).get(("trigger", name)) != sql:
                db.execute(f"DROP TRIGGER IF EXISTS {name}")
                if ("trigger", name) in read_objects(db):
                    db.execute("DELETE FROM sqlite_master WHERE type = 'trigger' AND name = ?", [name])
                db.execute(sql)


def _migrate(db: sqlite3.Connection, layout: Layout, before: Schema) -> None:
    """Bring the file up to date in one transaction, and make the shadow tables afresh at its end."""
    if before.format == layout.latest_format:
        return
    after = layout.schema()
    with db:
        db.execute("BEGIN")
        if before.format == 0:
            after.create(db, with_shadows=True)
        else:
            if before.has_shadows:
                checksums.drop_shadows(db, before.tables)
            else:
                db.execute("REINDEX")  # nothing has checked that they agree with their tables
            for script in layout.steps_after(before.format):
                run_script(db, script)
            checksums.create_shadows(db, after.tables)
            checksums.fill_shadows(db, after.tables)
        db.execute(f"PRAGMA application_id = {layout.application_id}")
        db.execute(f"PRAGMA user_version = {after.format}")


def _damaged(folder: Path | None, layout: Layout, cause: object) -> StorageFailed:
    return StorageFailed(
        f"{layout.file_name} in {folder} is damaged: {str(cause).rstrip('.'):.300}. Restore a backup into an "
        f"empty folder, since an old {layout.file_name}-wal would spoil it.{layout.last_resort}"
    )


def _disown_in_child() -> None:
    """Keep a forked child from ever closing its parent's connections.

    Closing one folds the log into the file and deletes it, under the parent that is using it. Python closes
    a connection as it frees it, at the latest on exit. A spare reference prevents that.
    """
    for database in _open:
        import ctypes  # here, since few programs fork

        database.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(database.connection))
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
