"""Setting a message aside as dead, and keeping the dead ones from filling the inbox."""

import logging
from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection

from a2al._runtime.messages import inbox_sql
from a2al._runtime.messages.outcomes import report_outcome
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import LetterKind

DEAD_BYTES_MAX = 16 * 2**20  # for one agent, with their files. It is well within every quota of the inbox

# The sender, position and bytes of each dead message, and of each file that has come with one.
_DEAD = """(
    SELECT peer, position, bytes FROM inbox INDEXED BY inbox_dead WHERE agent = ?1 AND state = 'dead'
    UNION ALL
    SELECT inbox.peer, position, size FROM received_files CROSS JOIN inbox USING (agent, position)
    WHERE agent = ?1 AND inbox.state = 'dead'
)"""

logger = logging.getLogger("a2al.consuming")


def set_aside(tx: MessageTransaction, id: str, sender: AID, position: int, reason: str) -> None:
    """Make a message dead, and tell its sender. Its inbox copy goes, or each later run would try it again."""
    query = "UPDATE inbox SET state = 'dead', failures = 0, taken_by = NULL WHERE agent = ? AND position = ?"
    tx.db.execute(query, [tx.agent, position])
    tx.finished.append(id)
    report_outcome(tx, sender, id, DeliveryStatus.DEAD, reason)
    tx.after_commit(partial(logger.error, "The message %s from %s is dead: %s.", id, sender, reason))
    discard_surplus(tx)


def discard_surplus(tx: MessageTransaction) -> None:
    """The sweep calls this too, since a file's pieces may come after its message is dead."""
    discarded = []
    while tx.db.execute(f"SELECT total(bytes) FROM {_DEAD}", [tx.agent]).fetchone()[0] > DEAD_BYTES_MAX:
        id, kind = _next_to_discard(tx.db, tx.agent)
        inbox_sql.finish(tx.db, tx.agent, id, kind)
        discarded.append(id)
    if discarded:
        tx.has_freed_space = True
        tx.after_commit(partial(_warn_of_discarded, discarded))


def _next_to_discard(db: Connection, agent: bytes) -> tuple[str, LetterKind]:
    """The oldest dead message of the sender that has most, so that one sender cannot push out the rest."""
    position = f"SELECT min(position) FROM {_DEAD} GROUP BY peer ORDER BY sum(bytes) DESC, 1 LIMIT 1"
    id, kind = db.execute(f"SELECT id, kind FROM messages WHERE position = ({position})", [agent]).fetchone()
    return id, LetterKind(kind)


def _warn_of_discarded(ids: Sequence[str]) -> None:
    logger.warning("The inbox has too many dead messages, so these are discarded: %s.", ", ".join(ids))
