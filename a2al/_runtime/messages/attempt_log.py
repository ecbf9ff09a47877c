"""The node's side of `Inbox.consume`: committing the changes in `attempts`, and telling the other parts.

An agent with no data folder loses its store in a crash. So once a message has come back from an inbox copy,
that copy says what `inbox_sql.recover` would find, and is renewed before a handler starts.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from a2al._runtime.messages import inbox_sql
from a2al._runtime.messages.attempts import Attempt, AttemptChange, Returned, Started
from a2al._runtime.messages.copying import InboxCopier
from a2al._runtime.messages.inbox_sql import InboxRow
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction


class AttemptLog:
    """Records one agent's attempts. `wake` begins a round of the dispatcher."""

    def __init__(
        self,
        store: MessageStore,
        copier: InboxCopier | None,
        wake: Callable[[], None],
        wait_for_holders: Callable[[], Awaitable[None]],
    ) -> None:
        self._store = store
        self._copier = copier
        self._wake = wake
        self._wait_for_holders = wait_for_holders

    async def wait_for_first_check(self) -> None:
        """Let holders deliver any letter that cancels a message which is in the inbox already."""
        if not await self._store.run(lambda tx: inbox_sql.is_empty(tx.db, tx.agent), on_loop=True):
            await self._wait_for_holders()

    def attempt_at(self, row: InboxRow) -> Attempt:
        """Describe a take that has just been committed."""
        return Attempt(
            id=row.letter.id,
            kind=row.letter.kind,
            sender=row.sender,
            position=row.position,
            key=row.taken_by,
            number=row.attempts,
            failures=row.failures,
            suspicion=row.suspicion,
            is_restored=self._copier is not None and self._copier.scheduler.is_restored(row.letter.id),
            time_left_s=row.expires_at - self._store.environment.wall(),
        )

    async def record(self, attempt: Attempt, change: AttemptChange) -> None:
        def work(tx: MessageTransaction) -> None:
            change.apply(tx, attempt)
            if not is_plain_success:
                tx.after_commit(self._wake)
            if copier and (counts := inbox_sql.counts_after_crash(tx.db, tx.agent, attempt.position)):
                tx.after_commit(partial(copier.handle_counts, attempt.id, *counts))

        copier = self._copier if attempt.is_restored else None
        is_plain_success = isinstance(change, Returned) and not attempt.suspicion
        await self._store.run(work, on_loop=is_plain_success)
        if copier and (attempt.suspicion or isinstance(change, Started)):
            # A suspect's earlier copy may blame it for a crash, so that must go before another handler runs.
            await copier.wait_for_renewal(attempt.id, and_releases=attempt.suspicion > 0)
