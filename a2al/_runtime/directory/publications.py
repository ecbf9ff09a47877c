"""Keeping one agent's records published, by saving them on disk and handing them to the DHT to renew."""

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
    """The records that one agent keeps published, besides its endpoint."""

    def __init__(
        self,
        agent_context: AgentContext,
        saved: Iterable[RecordSpec],
        dht: DhtDriver,
        store: Store,
        environment: Environment,
    ) -> None:
        self._agent_context = agent_context
        self._specs = {(spec.key, spec.slot): spec for spec in saved}
        self._dht = dht
        self._store = store
        self._lock = SerialLock(store)
        self._environment = environment

    async def put(self, spec: RecordSpec) -> None:
        """Publish a record. Return once its spec is saved, and it is with the holders that answer."""
        self._agent_context.check_can_sign()
        check_fits(self._agent_context.signer, int(spec.type), spec.payload)
        async with self._lock.take():
            if spec.type in CUSTOM_TYPES:
                self._check_custom_limit(spec.type)
            await self._save(spec)
        await self.settled()

    def has(self, key: bytes, type: int) -> bool:
        return (key, int(type)) in self._specs

    async def retract(self, key: bytes, type: int) -> None:
        """Take back a record, also one that the agent published from another node."""
        self._agent_context.check_present()
        slot = key, int(type)
        found = None if slot in self._specs else await self._find(key, type)
        async with self._lock.take():
            spec = self._specs.get(slot, found)
            if spec and not spec.until:  # one with an end has been retracted already
                await self._overwrite(spec)
        await self.settled()

    async def retract_all(self) -> None:
        async with self._lock.take():
            for spec in [spec for spec in self._specs.values() if not spec.until]:
                await self._overwrite(spec)
        await self.settled()

    async def settled(self) -> None:
        """Wait until the agent's records are with the holders that answer."""
        await self._dht.published(self._agent_context.aid)

    def _check_custom_limit(self, type: int) -> None:
        self._forget_expired()
        custom_types = {spec.type for spec in self._specs.values() if spec.type in CUSTOM_TYPES}
        count = len(custom_types | {type})
        if count > CUSTOM_MAX:
            raise TooLarge(
                f"This would be custom record {count} and the limit is {CUSTOM_MAX}. Reuse a type; "
                "one that was removed counts for two hours more.",
                count,
                CUSTOM_MAX,
            )

    def _forget_expired(self) -> float:
        """Drop the specs whose last record has expired. Return the `until` that such specs are before."""
        before = self._environment.wall() - TTL_S
        self._specs = {
            slot: spec for slot, spec in self._specs.items() if spec.until is None or spec.until >= before
        }
        return before

    async def _find(self, key: bytes, type: int) -> RecordSpec | None:
        """Search the DHT for a record of this agent's."""
        for found in await self._dht.search(key, type):
            record = found.verified.record
            if record.aid == self._agent_context.aid and record.type == type:
                return RecordSpec(key, type, record.payload)
        return None

    async def _overwrite(self, spec: RecordSpec) -> None:
        """Publish a blank in a record's place until that would have expired, since the DHT cannot delete."""
        until = int(self._environment.wall()) + TTL_S
        if spec.type == RecordType.LISTING:
            listing = payloads.decode_listing(self._agent_context.aid, spec.payload)
            bare = payloads.encode_listing(payloads.Listing(listing.aid, listing.capability))
            await self._save(RecordSpec(spec.key, RecordType.WITHDRAWAL, bare, until))
        else:
            await self._save(evolve(spec, payload=b"", until=until))

    async def _save(self, spec: RecordSpec) -> None:
        """Save a spec, and publish it after the commit, even if the caller is cancelled meanwhile."""

        def publish() -> None:
            self._specs[spec.key, spec.slot] = spec
            with self._dht.act() as now:
                self._dht.machine.publish(self._agent_context.aid, spec, now)

        self._agent_context.check_present()
        save = partial(
            publications_sql.save,
            agent=self._agent_context.aid,
            spec=spec,
            expired_before=self._forget_expired(),
        )
        await self._store.run(save, publish)
