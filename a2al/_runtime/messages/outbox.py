"""The outbox as users meet it: queueing a message, and following its delivery.

Nothing here touches the network. `sending` takes over once a letter is committed.
"""

import math
from collections.abc import Callable
from typing import final
from weakref import WeakValueDictionary

import anyio
from attrs import Factory, define, evolve, field, frozen

from a2al._base import arguments, metrics
from a2al._base.concurrency import Notifier
from a2al._base.errors import DeliveryFailed
from a2al._db.opening import LostRows
from a2al._runtime.agent_store import Transaction
from a2al._runtime.forwarded import current_call
from a2al._runtime.mailbox.named import NamedMailboxes
from a2al._runtime.messages import cancelling, history_sql, outbox_sql, sent_files_sql, tracing, transactions
from a2al._runtime.messages.history_sql import SentLetter
from a2al._runtime.messages.transactions import LetterDraft, MessageStore, MessageTransaction
from a2al._runtime.objects.store import BlobStore, File
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import GIVEN_UP, PROGRESS, WAITING, DeliveryStatus
from a2al.core.messages.letters import (
    MESSAGE_KINDS,
    LetterKind,
)


@final
@frozen
class Delivery:
    """A handle on a message that an agent has sent, by which to follow its progress.

    The message is on the sender's disk. It is sent until its recipient acknowledges it, for up to 7 days.

    Attributes:
        id: The message's id. Between two nodes of this library, it is also the recipient's `message.id`.
        peer: The recipient.
    """

    id: str
    peer: AID
    _outbox: "Outbox" = field(repr=False, eq=False)

    async def status(self) -> DeliveryStatus:
        """Return how far the message has got.

        Raises:
            LookupError: The agent no longer has a record of it. A note's is kept for 31 days.
        """
        return (await self._outbox.find(self.id)).status

    async def wait(
        self, *, until: DeliveryStatus | str = "delivered", timeout: float | None = None
    ) -> DeliveryStatus:
        """Wait until the message has reached a status, or gone beyond it.

        Args:
            until: The status to wait for: `queued`, `stored` or `delivered`. After `cancel`, it may be
                `cancelled`.
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            The status that the message has then.

        Raises:
            DeliveryFailed: The message has failed or expired, or is cancelled or dead.
            NotCancelled: In place of that, for `cancelled`: the message will never have that status.
            TimeoutError: The time ran out. That withdraws nothing, and undoes no `cancel`.
            ValueError: `until` is none of those four, or is `cancelled` and `cancel` has not been called.
            LookupError: The agent no longer has a record of the message.
        """
        if arguments.text(until, "until") == DeliveryStatus.CANCELLED:
            return await self._outbox.wait_cancelled(self.id, timeout=arguments.timeout(timeout))
        if until not in PROGRESS:
            raise ValueError(
                f"`until` is 'queued', 'stored', 'delivered' or 'cancelled', not {arguments.quoted(until)}."
            )
        wanted = PROGRESS[PROGRESS.index(until) :]
        return await self._outbox.reach(self.id, wanted, timeout=arguments.timeout(timeout))

    async def cancel(self) -> DeliveryStatus:
        """Withdraw a note that no consumer has taken, wherever it waits.

        This returns once the request is on our disk, without waiting for the network. The status becomes
        `cancelled` only when it is certain that no consumer has had the note, or will. To learn that, or that
        it was too late, call `wait(until="cancelled")`.

        Returns:
            The status that the note has then. It is `cancelled` at once if the note has never left this node.

        Raises:
            ValueError: It is a chat message, which both sides' histories keep.
            LookupError: The agent no longer has a record of the note.
        """
        return await self._outbox.cancel(self.id)

    async def wait_file(self, *, timeout: float | None = None) -> None:
        """Wait until the message's file no longer needs this node, which may then close for good.

        That is when the message is `stored` or `delivered`, and its file is with the recipient, with holders
        or in one of the `mailboxes`. For a message with no file, this returns at once.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            DeliveryFailed: The message has failed, has expired or was cancelled.
            TimeoutError: The time ran out. The file is still served.
            LookupError: The agent no longer has a record of the message.
        """
        await self._outbox.wait_file(self.id, timeout=arguments.timeout(timeout))


@define
class _StatusWatch:
    """The latest status of one letter, shared by all the tasks that wait on it."""

    latest: SentLetter | None = None
    changes: int = 0  # to its status, or to where its file is
    changed: Notifier = Factory(Notifier)


class Outbox:
    """Queues an agent's messages, and tells those who wait on one when its status changes.

    `dial_failures` is the dialler's table of why each peer was last not reached, for use in error messages.
    """

    def __init__(
        self,
        store: MessageStore,
        blob_store: BlobStore,
        dial_failures: LruCache[AID, tuple[str, float]],
        named_mailboxes: NamedMailboxes,
    ) -> None:
        self._store = store
        self._blob_store = blob_store
        self._dial_failures = dial_failures
        self._named_mailboxes = named_mailboxes
        self._watches: WeakValueDictionary[str, _StatusWatch] = WeakValueDictionary()
        store.agent_store.on_loss.append(self._handle_loss)

    async def send(
        self,
        peer: AID,
        draft: LetterDraft,
        file: File | None,
        also: Callable[[MessageTransaction], None] | None = None,
    ) -> Delivery:
        """Commit a message to the outbox, with any work in `also`. `Messaging.handle_commit` sends it."""

        def work(tx: MessageTransaction) -> str:
            if also:
                also(tx)
            id = transactions.queue(tx, peer, draft)
            if draft.attachment:
                self._blob_store.uploads.add(tx.transaction, draft.attachment, bytes(peer), id)
            call.record(tx.db, id)
            return id

        call = current_call.get()
        if earlier := await call.earlier_result(self._store.agent_store):
            return Delivery(earlier, peer, self)
        self._store.agent_context.check_can_queue()
        with tracing.sending(self._store.agent_context.aid, peer, draft) as span:
            if span:
                draft = span.draft
            if file is not None:
                if draft.kind is LetterKind.CHAT:  # so that no copy is made for what will be refused
                    await self._store.run(lambda tx: transactions.check_can_chat(tx, peer))
                draft = evolve(draft, attachment=await self._blob_store.attach(file))
            id = await self._store.run(work, on_loop=True)
            if span:
                span.set_id(id)
        return Delivery(id, peer, self)

    def queue_note(self, tx: Transaction, peer: AID, body: bytes, type: int) -> None:
        """Queue a note inside another feature's transaction. It is sent if that commits."""
        transactions.queue(self._store.join(tx), peer, LetterDraft(LetterKind.NOTE, body, type))

    async def delivery(self, id: str) -> Delivery:
        return Delivery(id, (await self.find(id)).peer, self)

    async def listed(self) -> list[Delivery]:
        """The messages that are still in the outbox, oldest first."""
        rows = await self._store.run(lambda tx: outbox_sql.listed(tx.db, tx.agent))
        return [Delivery(row.id, row.peer, self) for row in rows if row.kind in MESSAGE_KINDS]

    async def find(self, id: str) -> SentLetter:
        """Read what has become of a letter, or raise `LookupError`."""
        sent = await self._store.run(lambda tx: history_sql.find_sent(tx.db, tx.agent, id), on_loop=True)
        if sent is None:
            raise unknown_id_error(id)
        return sent

    async def wait_for(
        self, id: str, wanted: tuple[DeliveryStatus, ...], timeout: float | None
    ) -> SentLetter:
        """Return the letter once it has a wanted status or is given up, or else as it is at the timeout."""
        watch = self._watches.setdefault(id, _StatusWatch())  # before the read, so that no change is missed
        found = await self.find(id)
        with anyio.move_on_after(timeout):
            while (watch.latest or found).status not in (*wanted, *GIVEN_UP):
                self._store.check_open()
                await watch.changed.wait()
        return watch.latest or found

    async def reach(
        self, id: str, wanted: tuple[DeliveryStatus, ...], *, timeout: float | None
    ) -> DeliveryStatus:
        """Do what `Delivery.wait` documents."""
        sent = await self.wait_for(id, wanted, timeout)
        if sent.status in GIVEN_UP:
            raise delivery_error(sent)
        if sent.status not in wanted:
            raise TimeoutError(
                f"The message to {sent.peer} is {sent.status} after {timeout} s, and stays in the outbox."
                + self.describe_last_try(sent.peer)
            )
        return sent.status

    async def cancel(self, id: str) -> DeliveryStatus:
        """Do what `Delivery.cancel` documents."""
        sent = await cancelling.cancel(self._store, id)
        if sent is None:
            raise unknown_id_error(id)
        if sent.kind is not LetterKind.NOTE:
            raise ValueError("Only a note can be cancelled. A chat message stays in both sides' histories.")
        return sent.status

    async def wait_cancelled(self, id: str, *, timeout: float | None) -> DeliveryStatus:
        """Do what `Delivery.wait` documents for `cancelled`."""
        request = await self._store.run(lambda tx: cancelling.find_request(tx, id), on_loop=True)
        sent = await self.find(id)
        if request is None and sent.status not in GIVEN_UP:
            raise ValueError(
                f"The message {id} is {sent.status}, and is not being cancelled. Call `cancel` first."
            )
        if request and sent.status is not DeliveryStatus.CANCELLED:
            request = await self.wait_for(request.id, (DeliveryStatus.DELIVERED,), timeout)
            sent = await self.find(id)
        if sent.status is DeliveryStatus.CANCELLED:
            return sent.status
        if request and request.status in WAITING:
            raise TimeoutError(
                f"{sent.peer} has not said in {timeout} s whether the note is cancelled. The request stands."
                + self.describe_last_try(sent.peer)
            )
        raise cancelling.not_cancelled_error(sent, request)

    async def wait_file(self, id: str, *, timeout: float | None) -> None:
        """Do what `Delivery.wait_file` documents."""

        def read(tx: MessageTransaction) -> tuple[SentLetter | None, bool]:
            """Return the message, and whether there is more to wait for."""
            sent = history_sql.find_sent(tx.db, tx.agent, id)
            if sent is None or not sent_files_sql.has_file(tx.db, tx.agent, id):
                return sent, False
            has_left = sent.status in (DeliveryStatus.STORED, DeliveryStatus.DELIVERED)
            return sent, not has_left or sent_files_sql.is_needed(tx.db, tx.agent, id)

        watch = self._watches.setdefault(id, _StatusWatch())
        deadline = math.inf if timeout is None else anyio.current_time() + timeout
        while True:
            changes = watch.changes
            sent, must_wait = await self._store.run(read, on_loop=True)
            if sent is None:
                raise unknown_id_error(id)
            if not must_wait:
                return
            if sent.status in GIVEN_UP:
                raise delivery_error(sent)
            with anyio.CancelScope(deadline=deadline) as scope:
                while watch.changes == changes:
                    self._store.check_open()
                    await watch.changed.wait()
            if scope.cancelled_caught:
                raise self._file_timeout_error(sent, timeout)

    def _file_timeout_error(self, sent: SentLetter, timeout: float | None) -> TimeoutError:
        if sent.status is DeliveryStatus.QUEUED:
            cause = "no other node has taken the message"
        else:
            cause = f"the message is {sent.status}, but neither its recipient nor a mailbox has the file"
        return TimeoutError(
            f"The file for {sent.peer} still needs this node after {timeout} s: {cause}. "
            + self._named_mailboxes.advice()
            + self.describe_last_try(sent.peer)
        )

    def describe_last_try(self, peer: AID) -> str:
        """A sentence to append to an error, if the last dial did not reach the peer."""
        failure = dict(self._dial_failures.items()).get(peer)  # the cache's own `get` would disturb its order
        if failure is None:
            return ""
        reason, _ = failure
        return f" At the last try: {reason}"

    def handle_commit(self, tx: MessageTransaction) -> None:
        """Wake the tasks that wait on a letter whose status has changed, and count those that have left."""
        for id, sent in tx.status_changes.items():
            if metrics.is_on() and sent.kind in MESSAGE_KINDS and sent.status not in WAITING:
                metrics.count(metrics.DELIVERIES, {"status": sent.status.value})
            if watch := self._watches.get(id):
                watch.latest = sent
        for id in (*tx.status_changes, *tx.file_changes):
            if watch := self._watches.get(id):
                watch.changes += 1
                watch.changed.notify()

    def close(self) -> None:
        for watch in self._watches.values():
            watch.changed.notify()

    def _handle_loss(self, lost: LostRows) -> None:
        """Tell those who wait for a letter that a repair of the database has marked as failed."""
        watched = list(self._watches)

        def work(tx: MessageTransaction) -> None:
            for id in watched:
                sent = history_sql.find_sent(tx.db, tx.agent, id)
                if sent and sent.position in lost.get("messages", ()):
                    tx.status_changes[id] = sent

        self._store.submit(work)


def delivery_error(sent: SentLetter) -> DeliveryFailed:
    verb = "is" if sent.status in (DeliveryStatus.CANCELLED, DeliveryStatus.DEAD) else "has"
    return DeliveryFailed(
        f"The message to {sent.peer} {verb} {sent.status}: {sent.reason}.", sent.peer, sent.reason
    )


def unknown_id_error(id: str) -> LookupError:
    return LookupError(f"This agent has no record of sending {id}. A note's is kept for 31 days.")
