"""The records that this node holds for the network, within limits that are shared out by origin."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, KeysView

from a2al.core.addresses import Scope
from a2al.core.dht.clock_check import ClockCheck, ClockVerdict
from a2al.core.dht.outputs import Commit, StoredRecord
from a2al.core.dht.records import (
    AHEAD_MAX_S,
    LISTINGS_MAX,
    RecordCategory,
    RecordType,
    RecordVerifier,
    VerifiedRecord,
)

RECORDS_MAX = 20_000
PER_KEY_MAX = {RecordCategory.OWN: 8, RecordCategory.SERVICE: LISTINGS_MAX, RecordCategory.NOTE: 50}
NOTES_PER_SIGNER_MAX = 4
HELD_MAX_S = 8 * 24 * 3600
LOCAL_ORIGIN = ""  # of our own agents' records, which no peer can evict


class RecordStore:
    """The held records, in memory, by key and slot. Each change is returned for the driver to save.

    A record that seems to have expired is hidden at once, but deleted only by a clock that is trusted.
    """

    def __init__(
        self, verifier: RecordVerifier, clock: ClockCheck, saved: Iterable[StoredRecord] = ()
    ) -> None:
        self._verifier = verifier
        self._clock = clock
        self._by_key: dict[bytes, dict[bytes, StoredRecord]] = {}  # then by slot, in the order stored
        self._by_origin: dict[str, dict[int, StoredRecord]] = {}  # then by `id`, in the order stored
        # Other nodes' origins by how many records each has, so that the largest is found without a scan.
        self._origins_by_count: dict[int, dict[str, None]] = {}
        self._count = 0
        for stored in saved:
            self._add(stored)

    def __len__(self) -> int:
        return self._count

    @property
    def held_keys(self) -> KeysView[bytes]:
        return self._by_key.keys()

    def under(self, key: bytes, wall: float) -> dict[bytes, StoredRecord]:
        """The records under a key that are still current, by slot."""
        slots = self._by_key.get(key, {})
        return {slot: stored for slot, stored in slots.items() if self._is_current(stored, wall)}

    def in_slot_order(self, key: bytes, after: bytes, wall: float) -> Iterator[tuple[bytes, StoredRecord]]:
        """Yield the current records under a key, with their slots, from the first slot beyond `after`."""
        by_slot = self._by_key.get(key, {})
        slots = sorted(by_slot)
        for slot in slots[bisect_right(slots, after) :]:
            if self._is_current(by_slot[slot], wall):
                yield slot, by_slot[slot]

    def has_same_or_newer(self, verified: VerifiedRecord, wall: float) -> bool:
        stored = self._by_key.get(verified.key, {}).get(verified.record.slot)
        return stored is not None and self._is_current(stored, wall) and stored.verified.rank >= verified.rank

    def put(self, verified: VerifiedRecord, source_scope: Scope, origin: str, wall: float) -> Commit:
        """Hold a record in place of the one in its slot. If a limit evicts it at once, `held` is None."""
        new_slot = verified.record.slot
        dropped = [
            stored
            for slot, stored in self._by_key.get(verified.key, {}).items()
            if slot == new_slot or self._may_delete(stored, wall)
        ]
        for stored in dropped:
            self._remove(stored)
        until = min(verified.expires_at, int(wall) + HELD_MAX_S)
        new = StoredRecord(verified, source_scope, origin, until)
        self._add(new)
        if evicted := self._to_evict_under_key(new) or self._to_evict_in_all():
            self._remove(evicted)
            if evicted is new:
                return Commit(None, tuple(dropped))
            dropped.append(evicted)
        return Commit(new, tuple(dropped))

    def sweep(self, wall: float) -> tuple[StoredRecord, ...]:
        """Delete and return the records that have expired or been superseded."""
        everything = (stored for slots in self._by_key.values() for stored in slots.values())
        dropped = tuple(stored for stored in everything if self._may_delete(stored, wall))
        for stored in dropped:
            self._remove(stored)
        return dropped

    def _is_current(self, stored: StoredRecord, wall: float) -> bool:
        # One that we took under a fast clock is refused by all, and would outrank its author's next.
        is_ahead = stored.verified.record.timestamp > wall + AHEAD_MAX_S
        if is_ahead and self._clock.verdict is not ClockVerdict.WRONG:
            return False
        return wall <= stored.until and not self._verifier.is_superseded(stored.verified)

    def _may_delete(self, stored: StoredRecord, wall: float) -> bool:
        return self._clock.has_passed(stored.until, wall) or self._verifier.is_superseded(stored.verified)

    def _to_evict_under_key(self, new: StoredRecord) -> StoredRecord | None:
        """Choose the record to drop, if the new one has put its key over a limit."""
        record = new.verified.record
        category = RecordCategory.of(record.type)
        if category is RecordCategory.SERVICE and len(self._by_key[new.verified.key]) <= LISTINGS_MAX:
            return None  # which spares each new listing a pass over all the others
        candidates = [
            stored
            for stored in self._by_key[new.verified.key].values()
            if RecordCategory.of(stored.verified.record.type) is category
        ]
        if category is RecordCategory.NOTE:
            same_signer = [one for one in candidates if one.verified.record.signing_key == record.signing_key]
            if len(same_signer) > NOTES_PER_SIGNER_MAX:
                return min(same_signer, key=_signing_order)
        if len(candidates) <= PER_KEY_MAX[category]:
            return None
        if category is RecordCategory.OWN:
            return next(stored for stored in candidates if stored.verified.record.type != RecordType.ENDPOINT)
        # Fresh keys cost nothing, so the origin that has the most records here loses its oldest.
        counts = Counter(stored.origin for stored in candidates if stored.origin != LOCAL_ORIGIN)
        return min(candidates, key=lambda stored: (-counts[stored.origin], _signing_order(stored)))

    def _to_evict_in_all(self) -> StoredRecord | None:
        """Choose the record to drop, if the store is over its limit: the first of the largest origin's."""
        if self._count - len(self._by_origin.get(LOCAL_ORIGIN, ())) <= RECORDS_MAX:
            return None
        largest_origin = next(iter(self._origins_by_count[max(self._origins_by_count)]))
        return next(iter(self._by_origin[largest_origin].values()))

    def _add(self, stored: StoredRecord) -> None:
        self._by_key.setdefault(stored.verified.key, {})[stored.verified.record.slot] = stored
        self._by_origin.setdefault(stored.origin, {})[id(stored)] = stored
        self._recount(stored.origin, +1)

    def _remove(self, stored: StoredRecord) -> None:
        slots = self._by_key[stored.verified.key]
        del slots[stored.verified.record.slot]
        if not slots:
            del self._by_key[stored.verified.key]
        same_origin = self._by_origin[stored.origin]
        del same_origin[id(stored)]
        if not same_origin:
            del self._by_origin[stored.origin]
        self._recount(stored.origin, -1)

    def _recount(self, origin: str, change: int) -> None:
        self._count += change
        if origin == LOCAL_ORIGIN:
            return
        count = len(self._by_origin.get(origin, ()))
        count_before = count - change
        if count_before:
            del self._origins_by_count[count_before][origin]
            if not self._origins_by_count[count_before]:
                del self._origins_by_count[count_before]
        if count:
            self._origins_by_count.setdefault(count, {})[origin] = None


def _signing_order(stored: StoredRecord) -> tuple[int, int]:
    return stored.verified.record.timestamp, stored.verified.record.seq
