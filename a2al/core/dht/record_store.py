"""The records that this node holds for the network, within limits that are shared out by origin."""

from collections import Counter
from collections.abc import Iterable, KeysView

from a2al.core.addresses import Scope
from a2al.core.dht.clock_check import ClockCheck, ClockVerdict
from a2al.core.dht.outputs import Commit, StoredRecord
from a2al.core.dht.records import AHEAD_MAX_S, Category, RecordType, Verified, Verifier

RECORDS_MAX = 20_000
PER_KEY_MAX = {Category.OWN: 8, Category.SERVICE: 256, Category.NOTE: 50}
NOTES_PER_SIGNER_MAX = 4
HELD_MAX_S = 8 * 24 * 3600
LOCAL = ""  # the origin of our own agents' records, which no peer can push out


class RecordStore:
    """A record that seems to have expired is hidden at once, and deleted only by a clock that is trusted."""

    def __init__(self, verifier: Verifier, clock: ClockCheck, holdings: Iterable[StoredRecord] = ()) -> None:
        self._verifier = verifier
        self._clock = clock
        self._keys: dict[bytes, dict[bytes, StoredRecord]] = {}  # by key, then by slot, in the order stored
        self._origins: dict[str, dict[int, StoredRecord]] = {}
        self._by_share: dict[int, dict[str, None]] = {}  # the origins of others, by how many each has
        self._count = 0
        for holding in holdings:
            self._add(holding)

    def __len__(self) -> int:
        return self._count

    @property
    def held_keys(self) -> KeysView[bytes]:
        return self._keys.keys()

    def under(self, key: bytes, wall: float) -> dict[bytes, StoredRecord]:
        """The records that still stand under a key, by slot."""
        return {slot: held for slot, held in self._keys.get(key, {}).items() if self._stands(held, wall)}

    def has_as_new(self, verified: Verified, wall: float) -> bool:
        held = self._keys.get(verified.key, {}).get(verified.record.slot)
        return held is not None and self._stands(held, wall) and held.verified.rank >= verified.rank

    def put(self, verified: Verified, informant: Scope, origin: str, wall: float) -> Commit:
        """Hold a record in place of the one in its slot. If it is itself the one to go, `held` is None."""
        slot, slots = verified.record.slot, self._keys.get(verified.key, {})
        dropped = [held for other, held in slots.items() if other == slot or self._is_over(held, wall)]
        for held in dropped:
            self._remove(held)
        self._add(
            new := StoredRecord(verified, informant, origin, min(verified.expires_at, int(wall) + HELD_MAX_S))
        )
        if excess := self._excess_under_key(new) or self._excess_in_all():
            self._remove(excess)
            if excess is new:
                return Commit(None, tuple(dropped))
            dropped.append(excess)
        return Commit(new, tuple(dropped))

    def sweep(self, wall: float) -> tuple[StoredRecord, ...]:
        gone = [held for slots in self._keys.values() for held in slots.values() if self._is_over(held, wall)]
        for held in gone:
            self._remove(held)
        return tuple(gone)

    def _stands(self, held: StoredRecord, wall: float) -> bool:
        # One that we took under a fast clock is refused by all, and would outrank its author's next.
        is_ahead = held.verified.record.timestamp > wall + AHEAD_MAX_S
        if is_ahead and self._clock.verdict is not ClockVerdict.WRONG:
            return False
        return wall <= held.until and not self._verifier.is_superseded(held.verified)

    def _is_over(self, held: StoredRecord, wall: float) -> bool:
        return self._clock.has_passed(held.until, wall) or self._verifier.is_superseded(held.verified)

    def _excess_under_key(self, new: StoredRecord) -> StoredRecord | None:
        record = new.verified.record
        category = record.category
        rivals = [
            held
            for held in self._keys[new.verified.key].values()
            if held.verified.record.category is category
        ]
        if category is Category.NOTE:
            same_signer = [held for held in rivals if held.verified.record.signing_key == record.signing_key]
            if len(same_signer) > NOTES_PER_SIGNER_MAX:
                return min(same_signer, key=_age)
        if len(rivals) <= PER_KEY_MAX[category]:
            return None
        if category is Category.OWN:
            return next(held for held in rivals if held.verified.record.type != RecordType.ENDPOINT)
        # Fresh keys cost nothing, so the origin that takes the most room is the one to lose some.
        shares = Counter(held.origin for held in rivals if held.origin != LOCAL)
        return min(rivals, key=lambda held: (-shares[held.origin], _age(held)))

    def _excess_in_all(self) -> StoredRecord | None:
        if self._count - len(self._origins.get(LOCAL, ())) <= RECORDS_MAX:
            return None
        largest = self._origins[next(iter(self._by_share[max(self._by_share)]))]
        return next(iter(largest.values()))

    def _add(self, held: StoredRecord) -> None:
        self._keys.setdefault(held.verified.key, {})[held.verified.record.slot] = held
        self._origins.setdefault(held.origin, {})[id(held)] = held
        self._recount(held.origin, +1)

    def _remove(self, held: StoredRecord) -> None:
        slots, share = self._keys[held.verified.key], self._origins[held.origin]
        del slots[held.verified.record.slot], share[id(held)]
        if not slots:
            del self._keys[held.verified.key]
        if not share:
            del self._origins[held.origin]
        self._recount(held.origin, -1)

    def _recount(self, origin: str, change: int) -> None:
        self._count += change
        if origin != LOCAL:
            if before := (size := len(self._origins.get(origin, ()))) - change:
                del self._by_share[before][origin]
                if not self._by_share[before]:
                    del self._by_share[before]
            if size:
                self._by_share.setdefault(size, {})[origin] = None


def _age(held: StoredRecord) -> tuple[int, int]:
    return held.verified.record.timestamp, held.verified.record.seq
