"""Keeping track of whether the files that an agent has attached to messages still need its node.

Whoever puts such a file somewhere else calls `transactions.set_file_place`. A recipient that runs this
library says in a receipt when it has a file. Any other is taken to have what it has fetched to the end.
"""

import math
from sqlite3 import Connection

import anyio

from a2al._base.concurrency import Notifier
from a2al._runtime.messages import sent_files_sql, transactions
from a2al._runtime.messages.sent_files_sql import FilePlace
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al._runtime.objects.store import BlobStore
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import LIFETIME_S, MESSAGE_KINDS, LetterSupport

FETCH_EXPECTED_S = 2.0  # after a message is delivered, for which a closing node expects its file's fetch


class SentFiles:
    """Records the fetches of one agent's attached files, and lets a closing node wait for one to begin."""

    def __init__(self, store: MessageStore, blob_store: BlobStore) -> None:
        self._store = store
        self._delivered_at = -math.inf
        self._changed = Notifier()
        blob_store.on_served.append(self._handle_served)

    def handle_commit(self, tx: MessageTransaction) -> None:
        for sent in tx.status_changes.values():
            if sent.status is DeliveryStatus.DELIVERED and sent.kind in MESSAGE_KINDS:
                self._delivered_at = anyio.current_time()
        if tx.file_changes:
            self._changed.notify()

    async def wait_for_recipients(self, served_at: float) -> None:
        """Give recipients a moment to ask for their files, or to say that they have them.

        The moment counts from the last delivery, or from when an object was last `served_at`.
        """

        def count(tx: MessageTransaction) -> int:
            return sent_files_sql.count_needed(
                tx.db, tx.agent, (DeliveryStatus.DELIVERED,), tx.wall - LIFETIME_S
            )

        deadline = max(self._delivered_at, served_at) + FETCH_EXPECTED_S
        if anyio.current_time() >= deadline:
            return
        with anyio.CancelScope(deadline=deadline):
            while await self._store.run(count):
                await self._changed.wait()

    def _handle_served(self, peer: AID, object_id: str) -> None:
        def work(tx: MessageTransaction) -> None:
            if tx.peer(peer).support is not LetterSupport.FULL:
                for id in sent_files_sql.unfetched(tx.db, tx.agent, peer, object_id):
                    transactions.set_file_place(tx, id, FilePlace.RECIPIENT)

        self._store.submit(work)


def count_stranded(db: Connection, agent: bytes, wall: float) -> int:
    """How many messages of the last 7 days have left this node, and have a file that has not."""
    statuses = (DeliveryStatus.STORED, DeliveryStatus.DELIVERED)
    return sent_files_sql.count_needed(db, agent, statuses, wall - LIFETIME_S)
