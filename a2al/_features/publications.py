"""What one agent keeps published: remembered on disk, and renewed by the DHT."""

from collections.abc import Iterable
from functools import partial

from attrs import evolve

from a2al._features.resident import Resident
from a2al._net.dht import DhtDriver
from a2al._store import drafts
from a2al._store.database import Store
from a2al._system import System
from a2al.core.dht import payloads
from a2al.core.dht.publisher import TTL_S, Draft
from a2al.core.dht.records import RecordType, check_fits


class Publications:
    def __init__(
        self, resident: Resident, saved: Iterable[Draft], dht: DhtDriver, store: Store, system: System
    ) -> None:
        self._resident = resident
        self._drafts = {(draft.key, draft.slot): draft for draft in saved}
        self._dht = dht
        self._store = store
        self._system = system

    def current(self) -> list[Draft]:
        """Those that are published for good, and not only to displace an earlier record."""
        return [draft for draft in self._drafts.values() if draft.until is None]

    def occupied_types(self) -> set[int]:
        wall = self._system.wall()
        return {
            draft.type for draft in self._drafts.values() if draft.until is None or draft.until + TTL_S > wall
        }

    async def put(self, draft: Draft) -> None:
        """Return once the draft is saved, and its record is with the holders that answer."""
        self._resident.check_can_sign()
        check_fits(self._resident.signer, int(draft.type), draft.payload)
        await self._save(draft)
        await self.settled()

    async def retract(self, retracted: Iterable[Draft]) -> None:
        """Nothing can be deleted from the DHT, so each record is displaced until it would have expired."""
        self._resident.check_present()
        until = int(self._system.wall()) + TTL_S
        for draft in retracted:
            if draft.type == RecordType.LISTING:
                listing = payloads.decode_listing(self._resident.aid, draft.payload)
                bare = payloads.encode_listing(payloads.Listing(listing.aid, listing.capability))
                await self._save(Draft(draft.key, RecordType.WITHDRAWAL, bare, until))
            else:
                await self._save(evolve(draft, payload=b"", until=until))
        await self.settled()

    async def settled(self) -> None:
        await self._dht.published(self._resident.aid)

    async def _save(self, draft: Draft) -> None:
        def publish() -> None:
            self._drafts[draft.key, draft.slot] = draft
            with self._dht.act() as now:
                self._dht.machine.publish(self._resident.aid, draft, now)

        await self._store.run(partial(drafts.save, agent=self._resident.aid, draft=draft), publish)
