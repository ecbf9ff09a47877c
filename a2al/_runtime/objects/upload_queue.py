"""Where messages and rooms hand over their large files for upload, and say when something has changed."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Protocol

from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects import uploads_sql
from a2al._runtime.objects.uploads_sql import Upload
from a2al.core.addresses import Address
from a2al.core.objects.refs import Attachment, ObjectOffer


class UploadNeed(Enum):
    """What a message or an entry needs of its file's upload."""

    SOON = auto()  # unless the file is fetched first
    NOW = auto()  # the recipient is away
    FETCHED = auto()  # nothing more, but what a mailbox has whole is its readers' to release
    WITHDRAWN = auto()  # nobody is to have the file


class UploadSubject(Protocol):
    """The feature whose messages or entries have large files. It subclasses this."""

    def need(self, tx: Transaction, upload: Upload) -> UploadNeed:
        """Say what is needed of an upload now."""

    def can_fetch(self, tx: Transaction, upload: Upload) -> bool:
        """Whether the readers are known to run a release that fetches from mailboxes."""
        return True

    def record_stored(self, tx: Transaction, upload: Upload, *, is_there: bool) -> None:
        """Record that a mailbox has the whole file, or has it no longer."""
        return

    def record_fetched(self, tx: Transaction, upload: Upload) -> None:
        """Record that all the readers have released the file."""
        return

    def is_unfinished(self, tx: Transaction, id: str) -> bool:
        """Whether something that refers to this object may yet be handed to a consumer again."""
        return False


class UploadQueue:
    """The link between one agent's features and its `Uploader`, which is made after them.

    Attributes:
        mailboxes: The node's own.
        messages: What messages say of their uploads. They set it.
        rooms: The same for rooms.
        on_added: Each is called with an upload that has been committed.
        on_changed: Each is called with the id of a message, or an audience, whose uploads may need something
            else now. None means all.
        on_finished: Each is called when a message may have ceased to be `is_unfinished`.
        on_unwanted: Each is called, in a transaction, with a peer's offer that will never be fetched.
    """

    messages: UploadSubject
    rooms: UploadSubject

    def __init__(self, mailboxes: Sequence[Address]) -> None:
        self.mailboxes = tuple(mailboxes)
        self.on_added: list[Callable[[Upload], None]] = []
        self.on_changed: list[Callable[[str | bytes | None], None]] = []
        self.on_finished: list[Callable[[], None]] = []
        self.on_unwanted: list[Callable[[Transaction, ObjectOffer], None]] = []

    def subject(self, upload: Upload) -> UploadSubject:
        return self.messages if upload.message else self.rooms

    def add(self, tx: Transaction, attachment: Attachment, audience: bytes, message: str = "") -> None:
        """Queue an attachment's upload, if it is large and may have somewhere to go."""
        if attachment.is_large and (message or self.mailboxes):
            upload = Upload(attachment, audience, message)
            uploads_sql.add(tx.db, tx.agent, upload, tx.wall)
            for listener in self.on_added:
                tx.after_commit(partial(listener, upload))

    def handle_changed(self, key: str | bytes | None = None) -> None:
        for listener in self.on_changed:
            listener(key)

    def handle_finished(self) -> None:
        for listener in self.on_finished:
            listener()

    def handle_unwanted(self, tx: Transaction, offer: ObjectOffer) -> None:
        for listener in self.on_unwanted:
            listener(tx, offer)
