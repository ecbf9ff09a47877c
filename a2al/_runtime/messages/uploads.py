"""What an agent's messages need of their large files' uploads, and what they record of them."""

from functools import partial

from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import history_sql, peers_sql, sent_files_sql, transactions
from a2al._runtime.messages.sent_files_sql import FilePlace
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al._runtime.objects.upload_queue import UploadNeed, UploadQueue, UploadSubject
from a2al._runtime.objects.uploads_sql import Upload
from a2al.core.identity.aid import AID
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import LetterSupport
from a2al.core.objects.refs import Attachment, ObjectOffer

# A dead message is not among them, since its recipient can still list it and fetch its file.
_WITHDRAWN = (DeliveryStatus.CANCELLED, DeliveryStatus.EXPIRED, DeliveryStatus.FAILED)


class MessageUploads(UploadSubject):
    """The `UploadSubject` for messages."""

    def __init__(self, store: MessageStore, queue: UploadQueue) -> None:
        self._store = store
        self._queue = queue
        queue.messages = self

    def handle_commit(self, tx: MessageTransaction) -> None:
        for id in (*tx.status_changes, *tx.file_changes):
            self._queue.handle_changed(id)
        for peer, row in tx.saved_peers.items():
            if row.state is ContactState.BLOCKED:
                self._queue.handle_changed(bytes(peer))
        if tx.finished or tx.status_changes:
            self._queue.handle_finished()
        if tx.unwanted_files:
            self._store.submit(partial(self._release_unwanted, files=tx.unwanted_files))

    def _release_unwanted(self, tx: MessageTransaction, files: list[tuple[AID, str]]) -> None:
        """Release the large ones of these files, since their senders may never run again."""
        for peer, text in files:
            if attachment := Attachment.decode(text):
                self._queue.handle_unwanted(tx.transaction, ObjectOffer(peer, attachment))

    def need(self, tx: Transaction, upload: Upload) -> UploadNeed:
        sent = history_sql.find_sent(tx.db, tx.agent, upload.message)
        if sent and sent.status in _WITHDRAWN:
            return UploadNeed.WITHDRAWN
        if sent is None or sent_files_sql.is_with_recipient(tx.db, tx.agent, upload.message):
            return UploadNeed.FETCHED
        return UploadNeed.NOW if sent.status is DeliveryStatus.STORED else UploadNeed.SOON

    def can_fetch(self, tx: Transaction, upload: Upload) -> bool:
        return peers_sql.load(tx.db, tx.agent, AID(upload.audience)).support is LetterSupport.FULL

    def record_stored(self, tx: Transaction, upload: Upload, *, is_there: bool) -> None:
        transactions.set_file_place(
            self._store.join(tx), upload.message, FilePlace.MAILBOX, is_there=is_there
        )

    def record_fetched(self, tx: Transaction, upload: Upload) -> None:
        transactions.set_file_place(self._store.join(tx), upload.message, FilePlace.RECIPIENT)

    def is_unfinished(self, tx: Transaction, id: str) -> bool:
        """Whether such a message is in the inbox, or has an answer that no other node has yet."""
        query = """
            SELECT 1 FROM messages AS question INDEXED BY messages_files
            WHERE agent = ?1 AND json_extract(attachment, '$.ref') = ?2 AND attachment IS NOT NULL
            AND NOT outgoing AND (
                EXISTS (SELECT 1 FROM inbox WHERE agent = ?1 AND position = question.position)
                OR EXISTS (
                    SELECT 1 FROM outbox CROSS JOIN messages USING (position)
                    WHERE outbox.agent = ?1 AND outbox.peer = question.peer
                    AND reply_to = question.id AND status = 'queued'
                )
            )
        """
        return tx.db.execute(query, [tx.agent, id]).fetchone() is not None
