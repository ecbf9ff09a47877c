"""Opening a database. One that is damaged, newer or another program's is refused, and is not written to."""

import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from traceback import clear_frames

from attrs import frozen

from a2al._errors import DataDirInUse, StorageFailed
from a2al._store import agents
from a2al._store.schema import APPLICATION_ID, MIGRATIONS
from a2al.core.errors import A2ALError

FILE_NAME = "node.db"
MASTER_KEYS_FOLDER = "master-keys"

_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")
_SETTINGS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "fullfsync = ON",  # without which macOS does not flush the drive
    "foreign_keys = ON",
    "secure_delete = ON",
)
_HEADER = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version, pragma_application_id"
_COLUMNS = """
    SELECT m.type, m.name, c.name FROM sqlite_master AS m LEFT JOIN pragma_table_info(m.name) AS c
    WHERE m.name NOT LIKE 'sqlite%'
"""

logger = logging.getLogger("a2al.store")


@frozen
class Layout:
    """One kind of database. A file's `user_version` is how many of the `migrations` it has had."""

    owner: str
    file_name: str
    application_id: int
    migrations: list[str]
    last_resort: str = ""  # what to do with a damaged file that has no backup
    keys_folder: str | None = None  # beside the file, and a sign that the file has been used
    find_fault: Callable[[sqlite3.Connection], str | None] = lambda db: None


def _find_unsound_agent(db: sqlite3.Connection) -> str | None:
    return (name := agents.find_unsound(db)) and f"the key of the agent {name!r} does not match its proof"


NODE = Layout(
    "node",
    FILE_NAME,
    APPLICATION_ID,
    MIGRATIONS,
    " With no backup, move both files away, and bring each agent back from its key in `master-keys`.",
    MASTER_KEYS_FOLDER,
    _find_unsound_agent,
)


def connect(folder: Path | None, layout: Layout) -> sqlite3.Connection:
    """A connection that has the folder to itself, with the schema up to date."""
    try:
        is_examined = folder is None or _ready_file(folder, layout)
        db = sqlite3.connect(
            folder / layout.file_name if folder else ":memory:",
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            # SQLite's own lock, held until we close and freed if we die, is what keeps a second node out.
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if not is_examined:
                _examine(db, folder, layout)
            for setting in _SETTINGS:
                db.execute(f"PRAGMA {setting}")
            _migrate(db, layout, len(layout.migrations))
        except (sqlite3.Error, StorageFailed):
            db.close()
            raise
    except (OSError, sqlite3.Error) as error:
        raise failure(folder, layout, error) from error
    return db


def failure(folder: Path | None, layout: Layout, error: OSError | sqlite3.Error) -> A2ALError:
    name = getattr(error, "sqlite_errorname", None) or ""
    if name == "SQLITE_BUSY":
        return DataDirInUse(
            f"Another {layout.owner} has the data folder {folder} open. "
            "Close it, or give this one its own folder."
        )
    if name.startswith(_DAMAGE):
        return _damaged(folder, layout, error)
    return StorageFailed(f"The data folder {folder} cannot be used: {error!s:.200}.")


@contextmanager
def decoding(folder: Path | None, layout: Layout = NODE) -> Iterator[None]:
    """For reading rows at the start. SQLite has no checksums, so it gives a damaged value like any other."""
    try:
        yield
    except (A2ALError, ValueError, TypeError, LookupError) as error:
        clear_frames(error.__traceback__)  # a cursor in one would keep the file locked after it is closed
        if isinstance(error, StorageFailed):
            raise
        raise _damaged(folder, layout, error) from error


def _ready_file(folder: Path, layout: Layout) -> bool:
    """Return whether it needs no more examining."""
    if folder.is_file():
        raise NotADirectoryError("it is a file")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path, log, index = (folder / f"{layout.file_name}{suffix}" for suffix in ("", "-wal", "-shm"))
    if log.exists() and not (path.exists() and path.stat().st_size):
        raise _damaged(folder, layout, f"it is missing or empty, and {log.name} is there")
    # Only a new file is opened here: closing any descriptor would drop this process's lock on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        if layout.keys_folder and any((folder / layout.keys_folder).glob("*.json")):
            logger.warning("%s has master keys and no %s. New agents will get new AIDs.", folder, path.name)
        return True
    if not (os.access(folder, os.W_OK) and os.access(path, os.W_OK)):
        raise PermissionError(f"it or its {path.name} is not writable")
    if not log.exists():
        return False
    # A crash has left a log, which any connection that can write would fold into the file as it closed.
    had_index = index.exists()
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as db:
            _examine(db, folder, layout)
    finally:
        if not had_index:
            index.unlink(missing_ok=True)
    return True


def _examine(db: sqlite3.Connection, folder: Path | None, layout: Layout) -> None:
    with decoding(folder, layout):
        version, application, tables = db.execute(_HEADER).fetchone()
        if tables and application != layout.application_id:
            raise StorageFailed(
                f"{layout.file_name} in {folder} belongs to another program. Choose another folder."
            )
        if not tables and folder and layout.keys_folder and (folder / layout.keys_folder).exists():
            raise _damaged(folder, layout, "it is empty")
        if version > len(layout.migrations):
            raise StorageFailed(
                f"The data folder {folder} is of format {version}, and this release reads up to "
                f"{len(layout.migrations)}. Upgrade a2al-node."
            )
        if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise _damaged(folder, layout, verdict.splitlines()[-1])
        with closing(sqlite3.connect(":memory:")) as model:
            _migrate(model, layout, version)
            if missing := set(model.execute(_COLUMNS)) - set(db.execute(_COLUMNS)):
                raise _damaged(
                    folder, layout, "the {} {} is missing or altered".format(*min(missing, key=str))
                )
        if version < 0 or (tables and not version):
            raise _damaged(folder, layout, "it has no format number")
        if version and (fault := layout.find_fault(db)):
            raise _damaged(folder, layout, fault)


def _migrate(db: sqlite3.Connection, layout: Layout, target: int) -> None:
    [version] = db.execute("PRAGMA user_version").fetchone()
    for number, script in enumerate(layout.migrations[version:target], version + 1):
        stamp = f"PRAGMA application_id = {layout.application_id}; PRAGMA user_version = {number}"
        db.executescript(f"BEGIN; {script}; {stamp}; COMMIT")


def _damaged(folder: Path | None, layout: Layout, cause: object) -> StorageFailed:
    return StorageFailed(
        f"{layout.file_name} in {folder} is damaged: {str(cause).rstrip('.'):.200}. Restore a backup into an "
        f"empty folder, since an old {layout.file_name}-wal would spoil it.{layout.last_resort}"
    )
