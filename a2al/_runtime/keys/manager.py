"""Adding, rotating and removing the keys of a node's agents, and telling the network's drivers of each."""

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
from a2al._runtime.keys import stored_keys
from a2al._runtime.keys.identity import Identity, MasterKey
from a2al._runtime.keys.redating import Redater, with_delegation
from a2al._runtime.keys.stored_keys import MasterKeyStore
from a2al.core.dht.publisher import RecordSpec
from a2al.core.dht.records import RecordType
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import dating
from a2al.core.identity.aid import node_id
from a2al.core.identity.delegation import Delegation, DelegationVerifier, is_ahead, read_proof
from a2al.core.identity.keys import Signer

logger = logging.getLogger("a2al.agents")


class KeyManager:
    """Keeps the keys of a node's agents the same on disk, in QUIC and in the DHT.

    A key is always saved before it is used. Wherever it is an argument, `known` has all of an agent's
    delegations, as `Redater.known_delegations` gives them.

    Attributes:
        lock: Whoever calls `add`, `rotate` or `remove` holds it.
        master_keys: The master keys that the node has.
        redater: What mends the dates of the agents' proofs.
    """

    def __init__(
        self,
        *,
        folder: Path | None,
        store: Store,
        verifier: DelegationVerifier,
        dht: DhtDriver,
        quic: QuicDriver,
        pool: Pool,
        environment: Environment,
        clock: Clock,
    ) -> None:
        self.lock = SerialLock(store)
        self.master_keys = MasterKeyStore(folder, store)
        self.redater = Redater(
            store=store,
            lock=self.lock,
            master_keys=self.master_keys,
            verifier=verifier,
            dht=dht,
            clock=clock,
            on_switch=self._handle_switch,
        )
        self._store = store
        self._verifier = verifier
        self._dht = dht
        self._quic = quic
        self._pool = pool
        self._environment = environment
        self._clock = clock

    def activate(self, agent_context: AgentContext, record_specs: Sequence[RecordSpec] = ()) -> None:
        """Answer handshakes and publish records under the agent's current key.

        `record_specs` are the saved records of an agent that is starting. One that is active already keeps
        those that it has, and they are signed afresh.
        """
        self.redater.watch(agent_context)
        self._warn_if_unusable(agent_context)
        self._quic.machine.host(agent_context.signer)
        with self._dht.act() as now:
            self._dht.machine.host(agent_context.signer, now, record_specs)

    async def check_rotation(self, agent_context: AgentContext) -> None:
        """Warn if the agent has rotated elsewhere, as one that was restored from an old backup may have."""
        await self.redater.redate_if_due(agent_context)
        await self._dht.published(agent_context.aid)
        if self._dht.machine.contacts:
            # The result is not needed. The verifier remembers the newest proof that the search comes across.
            await self._dht.search(node_id(agent_context.aid), RecordType.ENDPOINT)
            self._warn_if_unusable(agent_context)

    def check_usable(self, delegation: Delegation, known: Sequence[Delegation] = ()) -> None:
        """Raise `InvalidIdentity` if the delegation has expired, is dated ahead or has been superseded."""
        wall = self._environment.wall()
        check_dates(delegation, self._clock, wall)
        if not self.redater.is_outranked_by_own(delegation, known):
            # Not `verify`, which remembers the proof: if saving it failed, our saved key would be superseded.
            self._verifier.check_current(delegation, wall)

    async def add(self, name: str, identity: Identity, after_commit: Callable[[], object]) -> None:
        """Save a new agent. Its master key, if the identity has that, is on disk before the agent is."""

        async def save() -> None:
            if identity.master_key:
                await self.master_keys.save(identity.master_key)
            add_agent = partial(stored_keys.add_agent, name=name, signer=identity.signer)
            await self._store.run(add_agent, after_commit)

        self.check_usable(read_proof(identity.signer.proof))
        await run_shielded(save)

    async def rotate(
        self, agent_context: AgentContext, source: Identity | MasterKey | None, lifetime: float | None
    ) -> None:
        """Save a new key for the agent, and switch to it. `Agent.rotate` documents the arguments."""
        known = await self.redater.known_delegations(agent_context)
        if any(is_ahead(one.issued_at, self._environment.wall()) for one in known):
            await self.redater.wait_for_verdict()  # either that date is wrong, or our clock is
        if isinstance(source, Identity):
            master = None
            signer = source.signer
            current_proofs = [one.proof for one in known if one.key == agent_context.delegation.key]
            if signer.proof in current_proofs:
                return  # a program may pass the same identity to `node.agent` at every start
            self._check_replaces(agent_context, source, known)
        else:
            master = source or await self.master_keys.load(agent_context.aid)
            signer = self._issue(agent_context, master, lifetime, known)
        delegation = read_proof(signer.proof)
        self.check_usable(delegation, known)
        # A replaced key that is dated ahead would supersede the new one when its date came.
        later = dating.delegation_for_later(delegation, known)
        spare = None
        if later and master:
            spare = with_delegation(signer, later, master)
        await self.redater.switch(agent_context, signer, spare, known)
        if later:
            await self.redater.redate(agent_context)

    async def remove(self, agent_context: AgentContext, after_commit: Callable[[], object]) -> None:
        """Delete the agent from the database, and stop answering and publishing under its key."""

        def deactivate() -> None:
            agent_context.removed = True
            self.redater.unwatch(agent_context)
            self.master_keys.forget(agent_context.aid)
            self._dht.machine.unhost(agent_context.aid)
            self._quic.machine.unhost(agent_context.aid)
            self._quic.flush_soon()
            after_commit()

        await self._store.run(partial(stored_keys.remove_agent, aid=agent_context.aid), deactivate)

    def _issue(
        self, agent_context: AgentContext, master: MasterKey, lifetime: float | None, known: list[Delegation]
    ) -> Signer:
        """Issue the agent's next key.

        It is dated now even if the old one is dated ahead, since peers would refuse that date. But if they
        say that our clock is slow, the old date may be right, and the new key is dated after it.
        """
        signer = master.delegate(lifetime=lifetime, replacing=Identity(agent_context.signer)).signer
        if self.redater.is_clock_slow:
            return signer
        issued_at = dating.date_after(known, self._environment.wall())
        return with_delegation(signer, dating.redated(read_proof(signer.proof), issued_at), master)

    def _handle_switch(self, agent_context: AgentContext) -> None:
        self.activate(agent_context)
        self._pool.retire_all(agent_context.aid)  # its connections were made under the old proof

    def _check_replaces(
        self, agent_context: AgentContext, identity: Identity, known: list[Delegation]
    ) -> None:
        """Raise `InvalidIdentity` unless the identity is for this agent, and newer than those it has had."""
        if identity.aid != agent_context.aid:
            raise InvalidIdentity(
                f"The agent {agent_context.name!r} is {agent_context.aid}, "
                f"and this identity is {identity.aid}. Give it another name."
            )
        # Proofs that are dated ahead do not count, unless it is our own clock that is behind.
        wall = math.inf if self.redater.is_clock_slow else self._environment.wall()
        if any(identity.issued_at <= one.issued_at and not is_ahead(one.issued_at, wall) for one in known):
            raise InvalidIdentity(
                f"This identity was not issued after the one that {agent_context.name!r} has, so it cannot "
                "replace it. Leave it out, or issue one with `replacing=agent.identity`."
            )

    def _warn_if_unusable(self, agent_context: AgentContext) -> None:
        delegation = agent_context.delegation
        latest_date = self._verifier.superseded_at(delegation) or delegation.issued_at
        if is_ahead(latest_date, self._environment.wall()):
            return  # the redater mends that or warns of it, once peers have judged the clock
        try:
            self.check_usable(delegation)
        except InvalidIdentity as error:
            logger.warning("The agent %r cannot call or be found. %s", agent_context.name, error)
