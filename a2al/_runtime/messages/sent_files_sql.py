"""The `sent_files` table, which says where the file of each message that the agent has sent now is.

A file *needs this node* until one of those places has it. A row lasts as long as its message's in the log.
"""

from enum import StrEnum
from sqlite3 import Connection

from a2al.core.identity.aid import AID
from a2al.core.messages.letters import LetterKind
from a2al.core.messages.mailbox import DIGEST_BYTES
from a2al.core.objects.refs import ObjectRef

_JOINED = "sent_files CROSS JOIN messages USING (position)"
# Holders drop the pieces with their message, so those count only while it is stored.
_NEEDED = "NOT (with_recipient OR in_mailbox OR (with_holders AND status = 'stored'))"
_POSITION = "(SELECT position FROM messages WHERE agent = ?1 AND id = ?2 AND outgoing = 1)"


class FilePlace(StrEnum):
    """A place besides this node where a message's file can be. Its value is the name of its column."""

    HOLDERS = "with_holders"  # as pieces, ahead of the message
    MAILBOX = "in_mailbox"  # a named one
    RECIPIENT = "with_recipient"


def add(db: Connection, agent: bytes, peer: AID, position: int, ref: ObjectRef, *, is_fetched: bool) -> None:
    row = [position, agent, bytes(peer), ref.id, ref.size, is_fetched]
    db.execute("INSERT INTO sent_files VALUES (?, ?, ?, ?, ?, x'', 0, 0, ?)", row)


def add_digest(db: Connection, agent: bytes, message_id: str, digest: bytes) -> None:
    """Record that a parcel with a piece of this message's file may be with holders."""
    known = digests(db, agent, message_id)
    if digest not in known:
        query = f"UPDATE sent_files SET digests = ?3 WHERE position = {_POSITION}"
        db.execute(query, [agent, message_id, b"".join([*known, digest])])


def digests(db: Connection, agent: bytes, message_id: str) -> list[bytes]:
    query = f"SELECT digests FROM checked_sent_files WHERE position = {_POSITION}"
    [data] = db.execute(query, [agent, message_id]).fetchone() or [b""]
    return [data[start : start + DIGEST_BYTES] for start in range(0, len(data), DIGEST_BYTES)]


def with_holders(db: Connection, agent: bytes, peer: AID) -> list[tuple[str, int, str]]:
    """The peer's files that holders were last known to have: each message's id, the size, and the status."""
    query = (
        "SELECT id, size, status FROM sent_files INDEXED BY sent_files_with_holders CROSS JOIN messages "
        "USING (position) WHERE sent_files.agent = ? AND sent_files.peer = ? AND with_holders"
    )
    return db.execute(query, [agent, bytes(peer)]).fetchall()


def set_place(db: Connection, agent: bytes, message_id: str, place: FilePlace, *, is_there: bool) -> bool:
    """Record whether a message's file is in a place, and return whether that is news."""
    query = f"UPDATE sent_files SET {place} = ?3 WHERE position = {_POSITION} AND {place} != ?3"
    return db.execute(query, [agent, message_id, is_there]).rowcount > 0


def is_needed(db: Connection, agent: bytes, message_id: str) -> bool:
    """Whether a message has a file that needs this node."""
    query = f"SELECT 1 FROM {_JOINED} WHERE position = {_POSITION} AND {_NEEDED}"
    return db.execute(query, [agent, message_id]).fetchone() is not None


def is_with_recipient(db: Connection, agent: bytes, message_id: str) -> bool:
    query = f"SELECT 1 FROM sent_files WHERE position = {_POSITION} AND with_recipient"
    return db.execute(query, [agent, message_id]).fetchone() is not None


def has_file(db: Connection, agent: bytes, message_id: str) -> bool:
    query = "SELECT 1 FROM messages WHERE agent = ? AND id = ? AND outgoing = 1 AND attachment IS NOT NULL"
    return db.execute(query, [agent, message_id]).fetchone() is not None


def is_fetched(db: Connection, agent: bytes, peer: AID, object_id: str) -> bool:
    """Whether the peer has had this object for any message."""
    query = "SELECT 1 FROM sent_files WHERE agent = ? AND peer = ? AND object = ? AND with_recipient"
    return db.execute(query, [agent, bytes(peer), object_id]).fetchone() is not None


def unfetched(db: Connection, agent: bytes, peer: AID, object_id: str) -> list[str]:
    """The ids of the messages by which the peer was sent this object, and is not known to have it."""
    query = (
        f"SELECT id FROM {_JOINED} "
        "WHERE sent_files.agent = ? AND sent_files.peer = ? AND object = ? AND NOT with_recipient"
    )
    return [id for (id,) in db.execute(query, [agent, bytes(peer), object_id])]


def count_needed(db: Connection, agent: bytes, statuses: tuple[str, ...], sent_since: float) -> int:
    """How many messages of these statuses have a file that needs this node, and that it still serves."""
    query = f"""
        SELECT count(*) FROM {_JOINED}
        WHERE sent_files.agent = ?1 AND {_NEEDED} AND logged_at >= ?2 AND kind != {int(LetterKind.ENTRIES)}
        AND status IN ({", ".join("?" * len(statuses))})
        AND EXISTS (SELECT 1 FROM shares WHERE agent = ?1 AND id = object AND audience = sent_files.peer)
    """
    return int(db.execute(query, [agent, sent_since, *statuses]).fetchone()[0])
