"""What one agent keeps published: remembered on disk, and renewed by the DHT."""

from collections.abc import Iterable
from functools import partial

from attrs import evolve

from a2al._base.environment import Environment
from a2al._db.database import SerialLock, Store
from a2al._net.dht import DhtDriver
from a2al._runtime.context import AgentContext
from a2al._runtime.directory import publications_sql
from a2al.core.dht import payloads
from a2al.core.dht.publisher import TTL_S, RecordSpec
from a2al.core.dht.records import CUSTOM_TYPES, RecordType, check_fits
from a2al.core.errors import TooLarge

CUSTOM_MAX = 6  # holders keep eight records for an AID, and two are its endpoint and its profile


class Publications:
    def __init__(
        self,
        agent_context: AgentContext,
        saved: Iterable[RecordSpec],
        dht: DhtDriver,
        store: Store,
        environment: Environment,
    ) -> None:
        self._agent_context = agent_context
        self._drafts = {(draft.key, draft.slot): draft for draft in saved}
        self._dht = dht
        self._store = store
        self._turns = SerialLock(store)
        self._environment = environment

    async def put(self, draft: RecordSpec) -> None:
        """Return once the draft is saved, and its record is with the holders that answer."""
        self._agent_context.check_can_sign()
        check_fits(self._agent_context.signer, int(draft.type), draft.payload)
        async with self._turns.take():
            if draft.type in CUSTOM_TYPES:
                self._check_room(draft.type)
            await self._save(draft)
        await self.settled()

    def has(self, key: bytes, type: int) -> bool:
        return (key, int(type)) in self._drafts

    async def retract(self, key: bytes, type: int) -> None:
        """Take back a record, also one that the agent published from another node."""
        self._agent_context.check_present()
        slot = key, int(type)
        found = None if slot in self._drafts else await self._find(key, type)
        async with self._turns.take():
            if (draft := self._drafts.get(slot, found)) and not draft.until:
                await self._displace(draft)
        await self.settled()

    async def retract_all(self) -> None:
        async with self._turns.take():
            for draft in [draft for draft in self._drafts.values() if not draft.until]:
                await self._displace(draft)
        await self.settled()

    async def settled(self) -> None:
        await self._dht.published(self._agent_context.aid)

    def _check_room(self, type: int) -> None:
        self._forget_spent()
        if (
            count := len({type, *(d.type for d in self._drafts.values() if d.type in CUSTOM_TYPES)})
        ) > CUSTOM_MAX:
            raise TooLarge(
                f"This would be custom record {count} and the limit is {CUSTOM_MAX}. Reuse a type; "
                "one that was removed counts for two hours more.",
                count,
                CUSTOM_MAX,
            )

    def _forget_spent(self) -> float:
        """Drop the drafts whose last record has expired. Return the `until` that such drafts are before."""
        before = self._environment.wall() - TTL_S
        self._drafts = {slot: d for slot, d in self._drafts.items() if d.until is None or d.until >= before}
        return before

    async def _find(self, key: bytes, type: int) -> RecordSpec | None:
        for sighting in await self._dht.search(key, type):
            if ((record := sighting.verified.record).aid, record.type) == (self._agent_context.aid, type):
                return RecordSpec(key, type, record.payload)
        return None

    async def _displace(self, draft: RecordSpec) -> None:
        """Nothing can be deleted from the DHT, so a record is displaced until it would have expired."""
        until = int(self._environment.wall()) + TTL_S
        if draft.type == RecordType.LISTING:
            listing = payloads.decode_listing(self._agent_context.aid, draft.payload)
            bare = payloads.encode_listing(payloads.Listing(listing.aid, listing.capability))
            await self._save(RecordSpec(draft.key, RecordType.WITHDRAWAL, bare, until))
        else:
            await self._save(evolve(draft, payload=b"", until=until))

    async def _save(self, draft: RecordSpec) -> None:
        def publish() -> None:
            self._drafts[draft.key, draft.slot] = draft
            with self._dht.act() as now:
                self._dht.machine.publish(self._agent_context.aid, draft, now)

        self._agent_context.check_present()
        save = partial(
            publications_sql.save,
            agent=self._agent_context.aid,
            draft=draft,
            spent_before=self._forget_spent(),
        )
        await self._store.run(save, publish)
