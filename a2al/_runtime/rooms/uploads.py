"""What an agent's entries need of their large files' uploads."""

from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects.upload_queue import UploadNeed, UploadQueue, UploadSubject
from a2al._runtime.objects.uploads_sql import Upload
from a2al._runtime.rooms import entries_sql, rooms_sql
from a2al._runtime.rooms.manager import RoomManager
from a2al.core.objects.refs import Attachment


class RoomUploads(UploadSubject):
    """The `UploadSubject` for rooms."""

    def __init__(self, room_manager: RoomManager, queue: UploadQueue) -> None:
        if queue.mailboxes:
            room_manager.on_members.append(queue.handle_changed)

    def need(self, tx: Transaction, upload: Upload) -> UploadNeed:
        if not rooms_sql.listed(tx.db, tx.agent, upload.audience):  # the others keep the entry
            return UploadNeed.FETCHED
        ref = bytes.fromhex(upload.attachment.ref.id)
        for content in entries_sql.own_referring(tx.db, tx.agent, ref, upload.audience):
            attachment, _ = Attachment.described(ref, content.body)
            if attachment.grant == upload.attachment.grant:
                return UploadNeed.SOON
        return UploadNeed.WITHDRAWN
