"""What the store records of each attempt that `Inbox.consume` makes at a message.

A row's `handling` says that a handler has it, from the commit that takes it until one of the changes here
ends the attempt. A row that still says so when its process has gone was there at a crash, and
`inbox_sql.recover` makes it a *suspect*. Its `suspicion` is then 1, and rises each time that it outlasts the
time for which it may run alone. `failures` counts towards `max_attempts`.

The changes are values, so that they can go to the owner of a shared node. None does harm if it is repeated.
"""

import logging
from collections.abc import Sequence
from functools import partial
from sqlite3 import Connection

from attrs import frozen

from a2al._runtime.messages import inbox_sql
from a2al._runtime.messages.outcomes import report_outcome
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import LetterKind

DEAD_BYTES_MAX = 16 * 2**20  # for one agent, counted as in its inbox. It is well within every quota there

logger = logging.getLogger("a2al.consuming")


@frozen
class Attempt:
    """One take of a message for a handler. `key` and `number` are the row's `taken_by` and `attempts`.

    The message `is_restored` if it has come back from an inbox copy.
    """

    id: str
    kind: LetterKind
    sender: AID
    position: int
    key: str | None
    number: int
    failures: int
    suspicion: int
    is_restored: bool

    def update(self, tx: MessageTransaction, columns: str, condition: str = "true", **values: object) -> bool:
        """Set columns of the message's row, unless the attempt has ended. Return whether they were set."""
        query = (
            f"UPDATE inbox SET {columns} WHERE agent = :agent AND position = :position "
            f"AND taken_by = :key AND handling IS NOT NULL AND {condition}"
        )
        row = {"agent": tx.agent, "position": self.position, "key": self.key}
        return tx.db.execute(query, row | values).rowcount > 0


@frozen
class Started:
    """A suspect or a restored message is about to be handled. If it `is_alone`, a crash counts against it."""

    is_alone: bool

    def apply(self, tx: MessageTransaction, attempt: Attempt) -> None:
        attempt.update(tx, "handling = :handling", handling="alone" if self.is_alone else "together")


@frozen
class Outlasted:
    """A suspect has run alone for as long as it may, and other handlers are about to join it."""

    def apply(self, tx: MessageTransaction, attempt: Attempt) -> None:
        attempt.update(tx, "handling = 'together', suspicion = suspicion + 1", "handling = 'alone'")


@frozen
class Returned:
    """The handler has returned. That finishes its message, unless it has deferred it."""

    def apply(self, tx: MessageTransaction, attempt: Attempt) -> None:
        if inbox_sql.is_taken(tx.db, tx.agent, attempt.position, attempt.number):
            inbox_sql.finish(tx.db, tx.agent, attempt.id, attempt.kind)
            tx.finished.append(attempt.id)
        else:
            attempt.update(tx, "handling = NULL, suspicion = 0")


@frozen
class Failed:
    """The handler has raised or overrun. `reason` is for the sender, and `delay_s` is None for a last try."""

    reason: str
    delay_s: float | None

    def apply(self, tx: MessageTransaction, attempt: Attempt) -> None:
        if not attempt.update(tx, "handling = NULL, suspicion = 0, failures = failures + 1"):
            return
        if self.delay_s is None:
            _set_aside(tx, attempt, self.reason)
        elif inbox_sql.is_taken(tx.db, tx.agent, attempt.position, attempt.number):  # or it chose a delay
            inbox_sql.defer(tx.db, tx.agent, attempt.id, attempt.number, tx.wall, self.delay_s)


@frozen
class Condemned:
    """A suspect has no attempt left, so its handler is not run. It stays a suspect, in case it is revived."""

    def apply(self, tx: MessageTransaction, attempt: Attempt) -> None:
        if attempt.update(tx, "handling = NULL, attempts = attempts - 1"):
            _set_aside(tx, attempt, "its handler crashed")


@frozen
class Interrupted:
    """The attempt has ended through no fault of the message's, which is unread again at once."""

    has_run: bool

    def apply(self, tx: MessageTransaction, attempt: Attempt) -> None:
        columns = (
            "handling = NULL, attempts = attempts - :undone, state = iif(state = 'taken', 'unread', state)"
        )
        attempt.update(tx, columns, undone=not self.has_run)


AttemptChange = Started | Outlasted | Returned | Failed | Condemned | Interrupted


def _set_aside(tx: MessageTransaction, attempt: Attempt, reason: str) -> None:
    """Make a message dead. Its inbox copy is released, or every later run would try it again."""
    query = "UPDATE inbox SET state = 'dead', failures = 0, taken_by = NULL WHERE agent = ? AND position = ?"
    tx.db.execute(query, [tx.agent, attempt.position])
    tx.finished.append(attempt.id)
    report_outcome(tx, attempt.sender, attempt.id, DeliveryStatus.DEAD, reason)
    tx.after_commit(
        partial(logger.error, "The message %s from %s is dead: %s.", attempt.id, attempt.sender, reason)
    )
    discarded = []
    while _dead_bytes(tx.db, tx.agent) > DEAD_BYTES_MAX:
        id, kind = _next_to_discard(tx.db, tx.agent)
        inbox_sql.finish(tx.db, tx.agent, id, kind)
        discarded.append(id)
    if discarded:
        tx.after_commit(partial(_warn_of_discarded, discarded))


def _dead_bytes(db: Connection, agent: bytes) -> float:
    query = "SELECT total(bytes) FROM inbox INDEXED BY inbox_dead WHERE agent = ? AND state = 'dead'"
    return float(db.execute(query, [agent]).fetchone()[0])


def _next_to_discard(db: Connection, agent: bytes) -> tuple[str, LetterKind]:
    """The oldest dead message of the sender that has most, so that one sender cannot push out the rest."""
    id, kind = db.execute(
        "SELECT id, kind FROM messages WHERE position = ("
        "SELECT min(position) FROM inbox INDEXED BY inbox_dead WHERE agent = ? AND state = 'dead' "
        "GROUP BY peer ORDER BY sum(bytes) DESC, 1 LIMIT 1)",
        [agent],
    ).fetchone()
    return id, LetterKind(kind)


def _warn_of_discarded(ids: Sequence[str]) -> None:
    logger.warning("The inbox has too many dead messages, so these are discarded: %s.", ", ".join(ids))
