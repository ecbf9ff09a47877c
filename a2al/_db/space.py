"""Giving the space of deleted rows back to the disk."""

import logging
import sqlite3
from pathlib import Path

FREE_PAGES_KEPT = 256  # 1 MiB, which the next rows will use
LOG_BYTES_KEPT = 2**22  # about what the log grows to between checkpoints

logger = logging.getLogger("a2al.store")


def start(db: sqlite3.Connection, path: Path, *, empty_log: bool) -> None:
    """At the opening. A file of an earlier release cannot shrink until it has been written afresh, once."""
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
    """The file shrinks only at a checkpoint."""
    db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")


def _can_shrink(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA auto_vacuum").fetchone()[0])
