"""Looking for damage in a database and in its write-ahead log, without writing to either."""

import sqlite3
import struct
from pathlib import Path

from a2al._db import checksums
from a2al._db.checksums import SHADOW_PREFIX
from a2al._db.layout import Schema, read_objects

READ_ERRORS = (sqlite3.DatabaseError, UnicodeDecodeError, MemoryError)
"""What reading a damaged file can raise: an error's text may quote the damage, and a length may be huge."""

_NOT_DAMAGE = ("SQLITE_BUSY", "SQLITE_IOERR", "SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_READONLY")
_LOG_HEADER_BYTES = 32
_FRAME_HEADER_BYTES = 24


def error_name(error: Exception) -> str:
    return getattr(error, "sqlite_errorname", None) or ""


def raise_unless_damage(error: Exception) -> None:
    if error_name(error).startswith(_NOT_DAMAGE):
        raise error


def find_damage(db: sqlite3.Connection, schema: Schema) -> str | None:
    """The first fault of the file, in words. It reads the whole file."""
    try:
        return _find_damage(db, schema) if schema.has_shadows else _find_damage_without_checksums(db, schema)
    except READ_ERRORS as error:
        raise_unless_damage(error)
        return str(error) or "a value has an impossible length"


def count_lost_commits(log: Path) -> int:
    """How many commits SQLite will drop from a log because they follow a frame whose checksum is wrong."""
    with log.open("rb") as file:
        if len(header := file.read(_LOG_HEADER_BYTES)) < _LOG_HEADER_BYTES:
            return 0
        order = ">" if header[3] & 1 else "<"
        sums = _log_checksum(order, header[:24], (0, 0))
        if sums != struct.unpack(">2I", header[24:]):
            return 1  # or more: nothing in it can be read
        frame_bytes = _FRAME_HEADER_BYTES + int.from_bytes(header[8:12])
        is_broken, lost = False, 0
        while len(frame := file.read(frame_bytes)) == frame_bytes:
            if not is_broken:
                sums = _log_checksum(order, frame[:8] + frame[_FRAME_HEADER_BYTES:], sums)
                is_broken = frame[8:16] != header[16:24] or sums != struct.unpack(">2I", frame[16:24])
            # A frame that is left from an earlier use of the file differs in both salts.
            is_current = frame[8:12] == header[16:20] or frame[12:16] == header[20:24]
            if is_broken and is_current and any(frame[4:8]):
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
    if (verdict := db.execute("PRAGMA main.integrity_check(1)").fetchone()[0]) != "ok":
        return str(verdict.splitlines()[-1])
    for table in schema.tables:
        if not checksums.matches_shadow(db, table):
            return f"the table {table.name} does not match its checksums"
    return None


def _find_damage_without_checksums(db: sqlite3.Connection, schema: Schema) -> str | None:
    if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        return str(verdict.splitlines()[-1])
    found = read_objects(db)
    if any(name.startswith(SHADOW_PREFIX) for _, name in found):
        return "its format number is wrong"
    if missing := schema.objects.keys() - found.keys():
        return "the {} {} is missing or altered".format(*min(missing))
    for table in schema.tables:
        columns = {name for (name,) in db.execute("SELECT name FROM pragma_table_info(?)", [table.name])}
        if table.types.keys() - columns - {"rowid"}:
            return f"the table {table.name} is missing or altered"
    return None
