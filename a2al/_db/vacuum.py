"""Clearing up after deleted rows: giving their space back to the disk, and leaving no trace of erased values.

SQLite zeroes what it deletes, but the old pages stay in the file and its log until a checkpoint. And when it
moves a row to another page it may leave a copy in the first one's unused space, which only VACUUM clears.
That happens to about one row in a thousand, so the file is searched before it is written afresh.
"""

import logging
import math
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from a2al._db import damage

ALWAYS_SEARCHED_BYTES = 16 * 2**20
# In a larger file, searching and rewriting are rate-limited, since peers can cause either.
SEARCHED_BYTES_PER_S = 50e6
REWRITTEN_BYTES_PER_S = 2e6
_START_BYTES = 32  # of a value; unused space is overwritten from its end, so a copy keeps its start longest
_TABLE_LEAF = 0x0D  # the first byte of a page that holds a table's rows
_LEAF_HEADER_BYTES = 8
_LOCK_PAGE_AT = 2**30  # which holds no data, and which Windows lets nobody else read

FREE_PAGES_KEPT = 256  # 1 MiB, which the next rows will use
LOG_BYTES_KEPT = 2**22  # about what the log grows to between checkpoints

logger = logging.getLogger("a2al.store")


def enable_shrinking(db: sqlite3.Connection, path: Path, *, empty_log: bool) -> None:
    """Let a file that has just been opened shrink. One of format 5 must first be written afresh, once."""
    try:
        try:
            if not _can_shrink(db):
                db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        finally:
            if empty_log:  # all the more if VACUUM has failed, and left the disk full of log
                reclaim(db)
    except sqlite3.OperationalError as error:
        logger.warning("%s cannot give space back to the disk yet: %s.", path, error)


def is_worth_reclaiming(db: sqlite3.Connection) -> bool:
    return db.execute("PRAGMA freelist_count").fetchone()[0] > FREE_PAGES_KEPT and _can_shrink(db)


def reclaim(db: sqlite3.Connection) -> None:
    """Give the free pages back. The file shrinks only at a checkpoint."""
    db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")


def _can_shrink(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA auto_vacuum").fetchone()[0])


def erase_traces(db: sqlite3.Connection, value: bytes = b"", *, at_once: bool = False) -> None:
    """Have the `Eraser` clear a value after the commit. Call it in the job that deletes or overwrites that.

    `at_once` is for what the user has asked for, which is never put off.
    """
    db.execute("SELECT erase_traces(?, ?)", [value, at_once])


class Eraser:
    """Clears one database's files of erased values. With no `path` it is in memory, and has no traces."""

    def __init__(self, db: sqlite3.Connection, path: Path | None) -> None:
        self._db = db
        self._path = path
        self._committed: list[bytes] = []
        self._unsearched: set[bytes] = set()  # the starts of values
        self._next_search_at = -math.inf
        db.create_function("erase_traces", 2, self._remember)

    def _remember(self, value: bytes, at_once: int) -> None:
        if self._path:
            self._committed.append(value)
            if at_once:
                self._next_search_at = -math.inf

    def is_due(self, now: float) -> bool:
        return bool(self._committed or (self._unsearched and now >= self._next_search_at))

    def run(self, now: float) -> None:
        """Clear what is due, between transactions. It blocks. What fails is tried again by a later call."""
        assert self._path
        if self._committed:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            values = [value for value in self._committed if value]
            damage.blank_in_copies(self._path, values)
            self._unsearched.update(value[:_START_BYTES] for value in values)
            self._committed.clear()
        if self._unsearched and now >= self._next_search_at:
            self._search(self._path, now)

    def _search(self, path: Path, now: float) -> None:
        size = path.stat().st_size
        paced_bytes = size if size > ALWAYS_SEARCHED_BYTES else 0
        self._next_search_at = now + paced_bytes / SEARCHED_BYTES_PER_S
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        [page_bytes] = self._db.execute("PRAGMA page_size").fetchone()
        if any(start in unused for unused in _unused_space(path, page_bytes) for start in self._unsearched):
            self._next_search_at = now + paced_bytes / REWRITTEN_BYTES_PER_S
            try:
                self._db.execute("VACUUM")
            finally:
                reclaim(self._db)
        self._unsearched.clear()


def _unused_space(path: Path, page_bytes: int) -> Iterator[bytes]:
    """What lies between the rows of a table's page and its pointers to them, wherever that is not zeros."""
    with path.open("rb", buffering=0) as file:
        for position in range(page_bytes, path.stat().st_size, page_bytes):
            if position == _LOCK_PAGE_AT:
                continue
            file.seek(position)
            page = file.read(page_bytes)
            if page[0] == _TABLE_LEAF:
                rows = int.from_bytes(page[3:5])
                first_row_at = int.from_bytes(page[5:7])
                unused = page[_LEAF_HEADER_BYTES + 2 * rows : first_row_at]
                if unused.count(0) < len(unused):
                    yield unused
