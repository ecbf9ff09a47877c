"""What an agent's messages can tell the objects feature: who has sent what, and who is blocked."""

from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import peers_sql, received_files_sql
from a2al._runtime.messages.received_files_sql import FileState
from a2al._runtime.objects.store import CarriedObject, ObjectReferrer
from a2al.core.identity.aid import AID
from a2al.core.messages.contacts import ContactState
from a2al.core.objects.refs import Attachment, ObjectOffer, ObjectSource


class MessageAttachments(ObjectReferrer):
    """The `ObjectReferrer` for the files that came attached to messages."""

    def offers(self, tx: Transaction, id: str) -> list[ObjectOffer]:
        return _select_offers(tx, id, "GROUP BY peer ORDER BY min(position) LIMIT 64")

    def latest_offers(self, tx: Transaction, id: str) -> list[ObjectOffer]:
        return _select_offers(tx, id, "ORDER BY position DESC LIMIT 8")

    def carried(self, tx: Transaction, id: str, room: bytes) -> CarriedObject | None:
        whole = [file for file in received_files_sql.of_object(tx.db, tx.agent, id) if file.is_whole]
        file = max(whole, key=lambda file: file.room == room, default=None)
        return CarriedObject(b"".join(received_files_sql.read(tx.db, file)), file.room) if file else None

    def forget_carried(self, tx: Transaction, id: str, source: ObjectSource | None) -> None:
        for file in received_files_sql.of_object(tx.db, tx.agent, id):
            message = received_files_sql.find_message(tx.db, tx.agent, file.carrier_id)
            is_for_another = message is not None and message.is_in_inbox and not message.gave(source)
            if file.state is not FileState.EARLY and not is_for_another:
                received_files_sql.remove(tx.db, file)

    def blocked(self, tx: Transaction, only: AID | None = None) -> set[AID]:
        if only is None:
            peers = peers_sql.contacts(tx.db, tx.agent)
        else:
            peers = [peers_sql.load(tx.db, tx.agent, only)]
        return {known.peer for known in peers if known.state is ContactState.BLOCKED}


def _select_offers(tx: Transaction, id: str, ordering: str) -> list[ObjectOffer]:
    rows = tx.db.execute(
        "SELECT peer, (SELECT attachment FROM checked_messages WHERE rowid = messages.rowid) "
        "FROM messages INDEXED BY messages_files WHERE agent = ? "
        f"AND json_extract(attachment, '$.ref') = ? AND attachment IS NOT NULL AND NOT outgoing {ordering}",
        [tx.agent, id],
    )
    offers = []
    for peer, text in rows:
        if attachment := Attachment.decode(text):
            offers.append(ObjectOffer(AID(peer), attachment))
    return offers
