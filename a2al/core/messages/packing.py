"""Packing a backlog into parcels for mailboxes: one for each letter, and a last one for the receipts."""

from collections.abc import Container

from a2al.core.dht.records import RecordType
from a2al.core.identity.hashes import sha256
from a2al.core.messages.delivery import Backlog, receipt_secret
from a2al.core.messages.letters import LIFETIME_S, Batch, Receipt
from a2al.core.messages.mailbox import PAGE_BYTES_MAX, PAGE_PARCELS_MAX, TAG_BYTES, Parcel
from a2al.core.messages.notes import Sealer


class Packer:
    """A parcel is sealed only when a holder is found to lack it, and then once for all of them."""

    def __init__(self, sealer: Sealer, backlog: Backlog) -> None:
        self._sealer = sealer
        self._receipts = backlog.receipts
        self._receipts_tag = self._tag("receipts " + "".join(receipt.id for receipt in backlog.receipts))
        self._ids = {self._tag(queued.letter.id): queued.letter.id for queued in backlog.letters}
        self._contents = {
            tag: (Batch((queued.letter,)), queued.secret, queued.expires_at)
            for tag, queued in zip(self._ids, backlog.letters, strict=True)
        }
        if backlog.receipts:
            batch = Batch(receipts=backlog.receipts)
            self._contents[self._receipts_tag] = batch, receipt_secret(sealer), sealer.wall + LIFETIME_S
        self._sealed: dict[bytes, Parcel] = {}

    def page(self, besides: Container[bytes]) -> tuple[Parcel, ...]:
        """The first parcels whose tags are not among these."""
        page, room = list[Parcel](), PAGE_BYTES_MAX
        for tag in (tag for tag in self._contents if tag not in besides):
            if len(page) == PAGE_PARCELS_MAX or (room := room - len(self._parcel(tag).data)) < 0:
                break
            page.append(self._parcel(tag))
        return tuple(page)

    def held(self, tags: Container[bytes]) -> tuple[set[str], tuple[Receipt, ...]]:
        """The ids of the letters, and the receipts, that parcels with these tags hold."""
        ids = {id for tag, id in self._ids.items() if tag in tags}
        return ids, self._receipts if self._receipts_tag in tags else ()

    def _tag(self, name: str) -> bytes:
        """A new key on either side makes a new tag, since the old parcel may no longer be opened."""
        return sha256(name.encode() + self._sealer.recipient.key + self._sealer.signer.key.public)[:TAG_BYTES]

    def _parcel(self, tag: bytes) -> Parcel:
        if tag not in self._sealed:
            batch, secret, expires_at = self._contents[tag]
            record = self._sealer.sign(RecordType.PARCEL, self._sealer.batch(batch, secret), expires_at)
            self._sealed[tag] = Parcel(tag, record.ttl_s, record.encode())
        return self._sealed[tag]
