"""Leaving no trace in a database's files of a value that has been erased from its rows.

SQLite zeroes what it deletes, but the old pages stay in the file and its log until a checkpoint. And when it
moves a row to another page it may leave a copy in the first one's unused space, which only VACUUM clears.
That befalls about one row in a thousand, so the file is searched before it is written afresh.
"""

import math
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from a2al._db import repairing, space

ALWAYS_SEARCHED_BYTES = 16 * 2**20
SEARCHED_BYTES_PER_S, REWRITTEN_BYTES_PER_S = 50e6, 2e6  # in a larger file, since peers can cause either
_START_BYTES = 32  # of a value; unused space is overwritten from its end, so a copy keeps its start longest
_TABLE_LEAF, _LEAF_HEADER_BYTES = 0x0D, 8
_LOCK_PAGE_AT = 2**30  # which holds no data, and which Windows lets nobody else read


def erase_traces(db: sqlite3.Connection, value: bytes = b"", *, at_once: bool = False) -> None:
    """Within a job that deletes or overwrites the value: have the `Eraser` follow the commit.

    `at_once` is for what the user has asked for, which is never put off.
    """
    db.execute("SELECT erase_traces(?, ?)", [value, at_once])


class Eraser:
    """What one database has yet to be cleared of. With no `path` it is in memory, and has no traces."""

    def __init__(self, db: sqlite3.Connection, path: Path | None) -> None:
        self._db = db
        self._path = path
        self._committed: list[bytes] = []
        self._unsearched: set[bytes] = set()  # the starts of values
        self._rests_until = -math.inf
        db.create_function("erase_traces", 2, self._note)

    def _note(self, value: bytes, at_once: int) -> None:
        if self._path:
            self._committed.append(value)
            if at_once:
                self._rests_until = -math.inf

    def is_due(self, now: float) -> bool:
        return bool(self._committed or (self._unsearched and now >= self._rests_until))

    def run(self, now: float) -> None:
        """Between transactions. It blocks. What fails is tried again by a later call."""
        assert self._path
        if self._committed:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            repairing.blank_in_copies(self._path, values := [value for value in self._committed if value])
            self._unsearched.update(value[:_START_BYTES] for value in values)
            self._committed.clear()
        if self._unsearched and now >= self._rests_until:
            self._search(self._path, now)

    def _search(self, path: Path, now: float) -> None:
        size = path.stat().st_size
        paced_bytes = size if size > ALWAYS_SEARCHED_BYTES else 0
        self._rests_until = now + paced_bytes / SEARCHED_BYTES_PER_S
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        [page_bytes] = self._db.execute("PRAGMA page_size").fetchone()
        if any(start in unused for unused in _unused_space(path, page_bytes) for start in self._unsearched):
            self._rests_until = now + paced_bytes / REWRITTEN_BYTES_PER_S
            try:
                self._db.execute("VACUUM")
            finally:
                space.reclaim(self._db)
        self._unsearched.clear()


def _unused_space(path: Path, page_bytes: int) -> Iterator[bytes]:
    """What lies between the rows of a table's page and its pointers to them, wherever that is not zeros."""
    with path.open("rb", buffering=0) as file:
        for position in range(page_bytes, path.stat().st_size, page_bytes):
            file.seek(position)
            if position != _LOCK_PAGE_AT and (page := file.read(page_bytes))[0] == _TABLE_LEAF:
                rows, first_row_at = int.from_bytes(page[3:5]), int.from_bytes(page[5:7])
                unused = page[_LEAF_HEADER_BYTES + 2 * rows : first_row_at]
                if unused.count(0) < len(unused):
                    yield unused
