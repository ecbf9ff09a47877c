"""The `uploads` of an agent's large files to mailboxes, and the `owed_releases` that mailboxes are to get."""

from collections.abc import Iterable
from sqlite3 import Connection

from attrs import frozen

from a2al.core.addresses import Address, format_address, parse_address
from a2al.core.identity.aid import AID
from a2al.core.messages.mailbox_files import join_aids, split_aids
from a2al.core.objects.refs import Attachment
from a2al.core.objects.sealing import SealedFile


@frozen
class Upload:
    """A large file that one message or entry of ours refers to, and how far it has got.

    Attributes:
        attachment: How that refers to it. Its grant is the row's key.
        audience: The recipient's AID, or the room's id.
        message: The message's id, or empty for an entry.
        tried: The mailboxes that may have some of it, the latest first.
        stored_for: The readers for whom the first of those has all of it. None until it has.
    """

    attachment: Attachment
    audience: bytes
    message: str = ""
    tried: tuple[Address, ...] = ()
    stored_for: tuple[AID, ...] | None = None


@frozen
class OwedRelease:
    """A file that a mailbox is to be told we no longer need, once no message needs the object `waits_for`."""

    number: int
    mailbox: Address
    sender: AID
    handle: bytes
    waits_for: str


def add(db: Connection, agent: bytes, upload: Upload, wall: float) -> None:
    attachment = upload.attachment
    row = [agent, attachment.grant, attachment.encode(), upload.audience, upload.message, wall]
    db.execute("INSERT INTO uploads VALUES (?, ?, ?, ?, ?, ?, '', NULL)", row)


def save(db: Connection, agent: bytes, upload: Upload) -> None:
    tried = " ".join(map(format_address, upload.tried))
    stored_for = None if upload.stored_for is None else join_aids(upload.stored_for)
    query = "UPDATE uploads SET tried = ?, stored_for = ? WHERE agent = ? AND secret = ?"
    db.execute(query, [tried, stored_for, agent, upload.attachment.grant])


def remove(db: Connection, agent: bytes, upload: Upload) -> None:
    db.execute("DELETE FROM uploads WHERE agent = ? AND secret = ?", [agent, upload.attachment.grant])


def is_older(db: Connection, agent: bytes, upload: Upload, cutoff: float) -> bool:
    query = "SELECT 1 FROM uploads WHERE agent = ? AND secret = ? AND queued_at < ?"
    return db.execute(query, [agent, upload.attachment.grant, cutoff]).fetchone() is not None


def listed(db: Connection, agent: bytes) -> list[Upload]:
    """List the uploads, oldest first."""
    rows = db.execute(
        "SELECT attachment, audience, message, tried, stored_for FROM checked_uploads WHERE agent = ? "
        "ORDER BY queued_at",
        [agent],
    )
    uploads = []
    for text, audience, message, tried, stored_for in rows:
        if attachment := Attachment.decode(text):
            readers = None if stored_for is None else split_aids(stored_for)
            uploads.append(
                Upload(attachment, audience, message, tuple(map(parse_address, tried.split())), readers)
            )
    return uploads


def owe_releases(
    db: Connection, agent: bytes, places: Iterable[tuple[SealedFile, Address]], wall: float, waits_for: str
) -> None:
    rows = [
        (agent, format_address(mailbox), bytes(file.sender), file.handle, waits_for, wall)
        for file, mailbox in places
    ]
    db.executemany(
        "INSERT OR IGNORE INTO owed_releases (agent, mailbox, sender, handle, waits_for, owed_at) "
        "VALUES (?, ?, ?, ?, ?, ?)",
        rows,
    )


def owed_releases(db: Connection, agent: bytes) -> list[OwedRelease]:
    query = "SELECT number, mailbox, sender, handle, waits_for FROM checked_owed_releases WHERE agent = ?"
    return [
        OwedRelease(number, parse_address(mailbox), AID(sender), handle, waits_for)
        for number, mailbox, sender, handle, waits_for in db.execute(query, [agent])
    ]


def count_owed_releases(db: Connection, agent: bytes) -> int:
    return int(db.execute("SELECT count(*) FROM owed_releases WHERE agent = ?", [agent]).fetchone()[0])


def remove_release(db: Connection, number: int) -> None:
    db.execute("DELETE FROM owed_releases WHERE number = ?", [number])


def forget_releases(db: Connection, agent: bytes, before: float) -> None:
    db.execute("DELETE FROM owed_releases WHERE agent = ? AND owed_at < ?", [agent, before])
