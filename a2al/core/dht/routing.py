"""The routing table. A contact enters or moves only by answering a request of ours at its address."""

import heapq
from collections.abc import Container

from attrs import define

from a2al.core.addresses import Address, Scope, origin, scope
from a2al.core.dht.messages import Contact
from a2al.core.identity.aid import AID

BUCKET_SIZE = 16
BUCKET_SHARE_MAX = 4  # for one public origin, since fresh keys cost nothing
FAILURES_MAX = 5


@define
class _Entry:
    contact: Contact
    tried_at: float
    features: int = 0
    failures: int = 0


class RoutingTable:
    """Buckets by common prefix length. A failing contact stays, unused, until one that works replaces it.

    `version` counts the changes to the live contacts and their features.
    """

    def __init__(self, place: int) -> None:
        self.place = place
        self.version = 0
        self._buckets: dict[int, dict[AID, _Entry]] = {}
        self._by_address: dict[Address, _Entry] = {}

    def live(self) -> list[Contact]:
        return [entry.contact for entry in self._by_address.values() if not entry.failures]

    def closest(self, key: bytes, count: int, *, failing_too: bool = False) -> list[Contact]:
        target = int.from_bytes(key)
        contacts = [entry.contact for entry in self._by_address.values() if failing_too or not entry.failures]
        return heapq.nsmallest(count, contacts, key=lambda contact: contact.place ^ target)

    def is_live(self, contact: Contact) -> bool:
        entry = self._by_address.get(contact.address)
        return entry is not None and entry.contact == contact and not entry.failures

    def features(self, contact: Contact) -> int:
        return self._by_address[contact.address].features if self.is_live(contact) else 0

    def has_answered_since(self, contact: Contact, moment: float) -> bool:
        return self.is_live(contact) and self._by_address[contact.address].tried_at > moment

    def wants(self, contact: Contact) -> bool:
        """Whether this contact would be news, and would find room, if it answered."""
        if contact.place == self.place or self.is_live(contact):
            return False
        rivals = [
            entry.contact.address
            for aid, entry in self._bucket(contact).items()
            if not entry.failures and aid != contact.aid and entry.contact.address != contact.address
        ]
        if len(rivals) >= BUCKET_SIZE:
            return False
        if scope(contact.address[0]) is not Scope.PUBLIC:
            return True
        return [origin(rival) for rival in rivals].count(origin(contact.address)) < BUCKET_SHARE_MAX

    def handle_answer(self, contact: Contact, now: float, features: int = 0) -> bool:
        """Note that the contact answered. Return whether that made it newly live."""
        if self.is_live(contact):
            entry = self._by_address[contact.address]
            if entry.features != features:
                self.version += 1
            entry.tried_at, entry.features = now, features
        if not self.wants(contact):
            return False
        bucket = self._bucket(contact)
        self._remove(self._by_address.get(contact.address))
        self._remove(bucket.get(contact.aid))
        if len(bucket) >= BUCKET_SIZE:
            self._remove(max(bucket.values(), key=lambda entry: entry.failures))
        bucket[contact.aid] = self._by_address[contact.address] = _Entry(contact, now, features)
        self.version += 1
        return True

    def handle_failure(self, contact: Contact, now: float) -> bool:
        """Note that the contact did not answer. Return whether it was live until now."""
        entry = self._by_address.get(contact.address)
        if entry is None or entry.contact != contact:
            return False
        if not entry.failures:
            self.version += 1
        entry.failures += 1
        entry.tried_at = now
        # When nobody answers, the fault is probably our own link, and these are our way back.
        if entry.failures >= FAILURES_MAX and self.live():
            self._remove(entry)
        return entry.failures == 1

    def discard(self, contact: Contact) -> bool:
        """Return whether it was there."""
        if (
            is_there := (entry := self._by_address.get(contact.address)) is not None
            and entry.contact == contact
        ):
            self._remove(entry)
            self.version += 1
        return is_there

    def stalest(self, count: int, before: float, among: Container[Contact] | None = None) -> list[Contact]:
        entries = (
            entry
            for entry in self._by_address.values()
            if entry.tried_at < before and (among is None or entry.contact in among)
        )
        return [entry.contact for entry in heapq.nsmallest(count, entries, key=lambda entry: entry.tried_at)]

    def freshest(self, count: int) -> list[Contact]:
        entries = (entry for entry in self._by_address.values() if not entry.failures)
        return [entry.contact for entry in heapq.nlargest(count, entries, key=lambda entry: entry.tried_at)]

    def thin_buckets(self) -> list[int]:
        """The buckets, by bit length of distance, that are short of contacts though the network is not."""
        nearest = self.closest(self.place.to_bytes(32), BUCKET_SIZE)
        if len(nearest) < BUCKET_SIZE:
            return []
        return [
            bits
            for bits in range((nearest[-1].place ^ self.place).bit_length() + 1, 257)
            if sum(not entry.failures for entry in self._buckets.get(bits, {}).values()) < BUCKET_SIZE // 2
        ]

    def _bucket(self, contact: Contact) -> dict[AID, _Entry]:
        return self._buckets.setdefault((contact.place ^ self.place).bit_length(), {})

    def _remove(self, entry: _Entry | None) -> None:
        if entry is not None:
            del self._bucket(entry.contact)[entry.contact.aid], self._by_address[entry.contact.address]
