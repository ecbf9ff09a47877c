"""The node's agents' keys: making, saving, rotating and removing them, and answering under them."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from a2al._base.concurrency import run_shielded
from a2al._base.environment import Environment
from a2al._db.database import SerialLock, Store
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.quic import QuicDriver
from a2al._runtime.clock import Clock
from a2al._runtime.context import AgentContext, check_dates
from a2al._runtime.keys import keys_sql
from a2al._runtime.keys.identity import Identity, MasterKey
from a2al._runtime.keys.master_keys import MasterKeys
from a2al._runtime.keys.redating import Redater, proved
from a2al.core.dht.publisher import RecordSpec
from a2al.core.dht.records import RecordType
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import dating
from a2al.core.identity.aid import node_id
from a2al.core.identity.delegation import Delegation, DelegationVerifier, is_ahead, read_proof

logger = logging.getLogger("a2al.agents")


class KeyManager:
    """The keys of a node's agents. Take one of `turns` for any change to who the agents are."""

    def __init__(
        self,
        folder: Path | None,
        store: Store,
        authority: DelegationVerifier,
        dht: DhtDriver,
        quic: QuicDriver,
        pools: Sequence[Pool],
        environment: Environment,
        clock: Clock,
    ) -> None:
        self.turns = SerialLock(store)
        self._masters = MasterKeys(folder, store)
        self.redater = Redater(store, self.turns, self._masters, authority, dht, clock, self._handle_switch)
        self._store = store
        self._authority = authority
        self._dht = dht
        self._quic = quic
        self._pools = pools
        self._environment = environment
        self._clock = clock

    def host(self, agent_context: AgentContext, drafts: list[RecordSpec]) -> None:
        self.redater.watch(agent_context)
        self._warn_if_unusable(agent_context)
        self._quic.machine.host(agent_context.signer)
        with self._dht.act() as now:
            self._dht.machine.host(agent_context.signer, now, drafts)

    async def check_rotation(self, agent_context: AgentContext) -> None:
        """Learn whether the agent has rotated elsewhere, as one restored from an old backup may have."""
        await self.redater.redate_if_due(agent_context)
        await self._dht.published(agent_context.aid)
        if self._dht.machine.contacts:
            await self._dht.search(node_id(agent_context.aid), RecordType.ENDPOINT)
            self._warn_if_unusable(agent_context)

    async def add(self, name: str, identity: Identity, then: Callable[[], object]) -> None:
        """The master key, if the identity has it, is on disk before the agent is."""
        self._check_usable(read_proof(identity.signer.proof))
        await run_shielded(partial(self._save, name, identity, then))

    async def _save(self, name: str, identity: Identity, then: Callable[[], object]) -> None:
        if master := identity.master_key:
            await self._masters.save(master)
        await self._store.run(partial(keys_sql.add, name=name, signer=identity.signer), then)

    async def rotate(
        self, agent_context: AgentContext, source: Identity | MasterKey | None, lifetime: float | None
    ) -> None:
        """The new key is dated now, even if the old one is dated ahead, unless peers say that we are slow."""
        known = await self.redater.known(agent_context)
        if any(is_ahead(one.issued_at, self._environment.wall()) for one in known):
            await self.redater.await_verdict()
        if isinstance(source, Identity):
            master, signer = None, source.signer
            if signer.proof in [one.proof for one in known if one.key == agent_context.grant.key]:
                return
            self._check_replaces(agent_context, source, known)
        else:
            master = source or await self._masters.find(agent_context.aid)
            signer = master.delegate(lifetime=lifetime, replacing=Identity(agent_context.signer))._signer
            if not self.redater.is_clock_slow:
                issued_at = dating.date_after(known, self._environment.wall())
                signer = proved(signer, dating.redated(read_proof(signer.proof), issued_at), master)
        self._check_usable(grant := read_proof(signer.proof), known)
        later = dating.delegation_for_later(grant, known)
        spare = proved(signer, later, master) if later and master else None
        await self.redater.switch(agent_context, signer, spare, known)
        if later:
            await self.redater.redate(agent_context)

    async def remove(self, agent_context: AgentContext, then: Callable[[], object]) -> None:
        """The master key's file stays, since it may be the only copy."""

        def unhost() -> None:
            agent_context.removed = True
            self.redater.unwatch(agent_context)
            self._masters.forget(agent_context.aid)
            self._dht.machine.unhost(agent_context.aid)
            self._quic.machine.unhost(agent_context.aid)
            self._quic.flush_soon()
            then()

        await self._store.run(partial(keys_sql.remove, aid=agent_context.aid), unhost)

    def _handle_switch(self, agent_context: AgentContext) -> None:
        self.host(agent_context, [])
        for pool in self._pools:
            pool.retire_all(agent_context.aid)

    def _check_replaces(
        self, agent_context: AgentContext, identity: Identity, known: list[Delegation]
    ) -> None:
        if identity.aid != agent_context.aid:
            raise InvalidIdentity(
                f"The agent {agent_context.name!r} is {agent_context.aid}, "
                f"and this identity is {identity.aid}. "
                "Give it another name."
            )
        wall = math.inf if self.redater.is_clock_slow else self._environment.wall()
        if any(identity.issued_at <= one.issued_at and not is_ahead(one.issued_at, wall) for one in known):
            raise InvalidIdentity(
                f"This identity was not issued after the one that {agent_context.name!r} has, so it cannot "
                "replace it. Leave it out, or issue one with `replacing=agent.identity`."
            )

    def _check_usable(self, grant: Delegation, known: Sequence[Delegation] = ()) -> None:
        # The proof is not shown to the authority: were the save to fail, our saved key would be superseded.
        check_dates(grant, self._clock, wall := self._environment.wall())
        if not self.redater.is_outranked_by_own(grant, known):
            self._authority.check_current(grant, wall)

    def _warn_if_unusable(self, agent_context: AgentContext) -> None:
        latest = self._authority.superseded_at(agent_context.grant) or agent_context.grant.issued_at
        if is_ahead(latest, self._environment.wall()):
            return  # which is mended or warned of, once peers have had their say on the clock
        try:
            self._check_usable(agent_context.grant)
        except InvalidIdentity as error:
            logger.warning("The agent %r cannot call or be found. %s", agent_context.name, error)
