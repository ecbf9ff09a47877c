"""The node's agents' keys: making, saving, rotating and removing them, and answering under them."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from a2al._background import see_through
from a2al._clock import Clock
from a2al._features.master_keys import MasterKeys
from a2al._features.redating import Redater, proved
from a2al._features.resident import Resident, check_dates
from a2al._identity import Identity, MasterKey
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.quic import QuicDriver
from a2al._store import agents
from a2al._store.database import Store, Turns
from a2al._system import System
from a2al.core.dht.publisher import Draft
from a2al.core.dht.records import RecordType
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import dating
from a2al.core.identity.aid import node_id
from a2al.core.identity.authority import Authority
from a2al.core.identity.proof import Grant, is_ahead, read_proof

logger = logging.getLogger("a2al.agents")


class Keyring:
    """The keys of a node's agents. Take one of `turns` for any change to who the agents are."""

    def __init__(
        self,
        folder: Path | None,
        store: Store,
        authority: Authority,
        dht: DhtDriver,
        quic: QuicDriver,
        pools: Sequence[Pool],
        system: System,
        clock: Clock,
    ) -> None:
        self.turns = Turns(store)
        self._masters = MasterKeys(folder, store)
        self.redater = Redater(store, self.turns, self._masters, authority, dht, clock, self._handle_switch)
        self._store = store
        self._authority = authority
        self._dht = dht
        self._quic = quic
        self._pools = pools
        self._system = system
        self._clock = clock

    def host(self, resident: Resident, drafts: list[Draft]) -> None:
        self.redater.watch(resident)
        self._warn_if_unusable(resident)
        self._quic.machine.host(resident.signer)
        with self._dht.act() as now:
            self._dht.machine.host(resident.signer, now, drafts)

    async def check_rotation(self, resident: Resident) -> None:
        """Learn whether the agent has rotated elsewhere, as one restored from an old backup may have."""
        await self.redater.redate_if_due(resident)
        await self._dht.published(resident.aid)
        if self._dht.machine.contacts:
            await self._dht.search(node_id(resident.aid), RecordType.ENDPOINT)
            self._warn_if_unusable(resident)

    async def add(self, name: str, identity: Identity, then: Callable[[], object]) -> None:
        """The master key, if the identity has it, is on disk before the agent is."""
        self._check_usable(read_proof(identity._signer.proof))
        await see_through(partial(self._save, name, identity, then))

    async def _save(self, name: str, identity: Identity, then: Callable[[], object]) -> None:
        if master := identity.master_key:
            await self._masters.save(master)
        await self._store.run(partial(agents.add, name=name, signer=identity._signer), then)

    async def rotate(
        self, resident: Resident, source: Identity | MasterKey | None, lifetime: float | None
    ) -> None:
        """The new key is dated now, even if the old one is dated ahead, unless peers say that we are slow."""
        known = await self.redater.known(resident)
        if any(is_ahead(one.issued_at, self._system.wall()) for one in known):
            await self.redater.await_verdict()
        if isinstance(source, Identity):
            master, signer = None, source._signer
            if signer.proof in [one.proof for one in known if one.key == resident.grant.key]:
                return
            self._check_replaces(resident, source, known)
        else:
            master = source or await self._masters.find(resident.aid)
            signer = master.delegate(lifetime=lifetime, replacing=Identity(resident.signer))._signer
            if not self.redater.is_clock_slow:
                issued_at = dating.date_after(known, self._system.wall())
                signer = proved(signer, dating.redated(read_proof(signer.proof), issued_at), master)
        self._check_usable(grant := read_proof(signer.proof), known)
        later = dating.grant_for_later(grant, known)
        spare = proved(signer, later, master) if later and master else None
        await self.redater.switch(resident, signer, spare, known)
        if later:
            await self.redater.redate(resident)

    async def remove(self, resident: Resident, then: Callable[[], object]) -> None:
        """The master key's file stays, since it may be the only copy."""

        def unhost() -> None:
            resident.removed = True
            self.redater.unwatch(resident)
            self._masters.forget(resident.aid)
            self._dht.machine.unhost(resident.aid)
            self._quic.machine.unhost(resident.aid)
            self._quic.flush_soon()
            then()

        await self._store.run(partial(agents.remove, aid=resident.aid), unhost)

    def _handle_switch(self, resident: Resident) -> None:
        self.host(resident, [])
        for pool in self._pools:
            pool.retire_all(resident.aid)

    def _check_replaces(self, resident: Resident, identity: Identity, known: list[Grant]) -> None:
        if identity.aid != resident.aid:
            raise InvalidIdentity(
                f"The agent {resident.name!r} is {resident.aid}, and this identity is {identity.aid}. "
                "Give it another name."
            )
        wall = math.inf if self.redater.is_clock_slow else self._system.wall()
        if any(identity.issued_at <= one.issued_at and not is_ahead(one.issued_at, wall) for one in known):
            raise InvalidIdentity(
                f"This identity was not issued after the one that {resident.name!r} has, so it cannot "
                "replace it. Leave it out, or issue one with `replacing=agent.identity`."
            )

    def _check_usable(self, grant: Grant, known: Sequence[Grant] = ()) -> None:
        # The proof is not shown to the authority: were the save to fail, our saved key would be superseded.
        check_dates(grant, self._clock, wall := self._system.wall())
        if not self.redater.is_outranked_by_own(grant, known):
            self._authority.check_current(grant, wall)

    def _warn_if_unusable(self, resident: Resident) -> None:
        latest = self._authority.superseded_at(resident.grant) or resident.grant.issued_at
        if is_ahead(latest, self._system.wall()):
            return  # which is mended or warned of, once peers have had their say on the clock
        try:
            self._check_usable(resident.grant)
        except InvalidIdentity as error:
            logger.warning("The agent %r cannot call or be found. %s", resident.name, error)
