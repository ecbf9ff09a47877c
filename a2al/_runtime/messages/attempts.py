"""What the store records of each attempt that `Inbox.consume` makes at a message.

A row's `handling` says that a handler has it, from the commit that takes it until one of the changes here
ends the attempt. A row that still says so when its process has gone was there at a crash, and
`inbox_sql.recover` makes it a *suspect*. Its `suspicion` is then 1, and rises each time that it outlasts the
time for which it may run alone. `failures` counts towards `max_attempts`.

The changes are values, so that they can go to the owner of a shared node. None does harm if it is repeated.
"""

from attrs import frozen

from a2al._runtime.messages import dead_messages, inbox_sql
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import LetterKind


@frozen
class Attempt:
    """One take of a message for a handler. `key` and `number` are the row's `taken_by` and `attempts`.

    The message `is_restored` if it has come back from an inbox copy. `time_left_s` is what its `ttl` had
    left at the take.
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
    time_left_s: float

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
            dead_messages.set_aside(tx, attempt.id, attempt.sender, attempt.position, self.reason)
        elif inbox_sql.is_taken(tx.db, tx.agent, attempt.position, attempt.number):  # or it chose a delay
            inbox_sql.defer(tx.db, tx.agent, attempt.id, attempt.number, tx.wall, self.delay_s)


@frozen
class Condemned:
    """A suspect has no attempt left, so its handler is not run. It stays a suspect, in case it is revived."""

    def apply(self, tx: MessageTransaction, attempt: Attempt) -> None:
        if attempt.update(tx, "handling = NULL, attempts = attempts - 1"):
            dead_messages.set_aside(tx, attempt.id, attempt.sender, attempt.position, "its handler crashed")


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
