"""Sealing letters and receipts into parcels for mailboxes: one for each letter, and few for many receipts."""

from collections.abc import Sequence

from a2al.core.dht.records import RecordType
from a2al.core.identity.hashes import sha256
from a2al.core.messages.delivery import Queued, receipt_secret
from a2al.core.messages.letters import LETTERS_MAX, LIFETIME_S, Batch, Receipt
from a2al.core.messages.mailbox import TAG_BYTES, Parcel
from a2al.core.messages.notes import Sealer


class Packer:
    """A parcel is sealed only when a holder is found to lack it, and then once for all of them.

    `receipts` has those that are owed, by the tag of the parcel that they go in.
    """

    def __init__(self, sealer: Sealer, receipts: Sequence[Receipt]) -> None:
        self._sealer = sealer
        self._sealed: dict[bytes, Parcel] = {}
        self.receipts: dict[bytes, tuple[Receipt, ...]] = {}
        for start in range(0, len(receipts), LETTERS_MAX):
            some = tuple(receipts[start : start + LETTERS_MAX])
            self.receipts[self.tag("receipts " + "".join(receipt.id for receipt in some))] = some

    def tag(self, name: str) -> bytes:
        """A new key on either side makes a new tag, since the old parcel may no longer be opened."""
        return sha256(name.encode() + self._sealer.recipient.key + self._sealer.signer.key.public)[:TAG_BYTES]

    def pack_letter(self, queued: Queued) -> Parcel:
        return self._pack(self.tag(queued.letter.id), Batch((queued.letter,)), queued.secret, queued.ttl_s)

    def pack_receipts(self, tag: bytes) -> Parcel:
        return self._pack(tag, Batch(receipts=self.receipts[tag]), receipt_secret(self._sealer), LIFETIME_S)

    def _pack(self, tag: bytes, batch: Batch, secret: bytes, ttl_s: float) -> Parcel:
        if tag not in self._sealed:
            payload = self._sealer.batch(batch, secret)
            record = self._sealer.sign(RecordType.PARCEL, payload, self._sealer.wall + ttl_s)
            self._sealed[tag] = Parcel(tag, record.ttl_s, record.encode())
        return self._sealed[tag]
