"""Keeping the dates of agents' proofs right, as the clock is set and as time passes.

A proof that was issued under a fast clock is dated ahead. Peers refuse it until its date comes, and from then
on it supersedes every earlier one. So the agent's key may need one new proof for now, and another for then.
`a2al.core.identity.dating` chooses their dates. This module has them signed, saves them, and switches to each
in its time.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import anyio
from attrs import evolve

from a2al._base.concurrency import WakeTimer
from a2al._base.errors import StorageFailed
from a2al._db.database import SerialLock, Store
from a2al._net.dht import DhtDriver
from a2al._runtime.clock import Clock
from a2al._runtime.context import AgentContext
from a2al._runtime.keys import stored_keys
from a2al._runtime.keys.identity import MasterKey
from a2al._runtime.keys.stored_keys import MasterKeyStore
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import dating
from a2al.core.identity.delegation import Delegation, DelegationVerifier, is_ahead
from a2al.core.identity.keys import Signer

VERDICT_TIMEOUT_S = 10.0  # how long peers are given, from a start or a step, to judge our clock
RECHECK_INTERVAL_S = 60.0  # a proof's date arrives by the wall clock, which runs on while the machine sleeps

logger = logging.getLogger("a2al.agents")


class Redater:
    """Moves each agent's key to the proof that suits the time.

    `lock` is the `KeyManager`'s, and `on_switch` is called once an agent has another signer. Wherever it is
    an argument, `known` has all of an agent's delegations, as `known_delegations` gives them.
    """

    def __init__(
        self,
        *,
        store: Store,
        lock: SerialLock,
        master_keys: MasterKeyStore,
        verifier: DelegationVerifier,
        dht: DhtDriver,
        clock: Clock,
        on_switch: Callable[[AgentContext], None],
    ) -> None:
        self._store = store
        self._lock = lock
        self._master_keys = master_keys
        self._verifier = verifier
        self._dht = dht
        self._clock = clock
        self._on_switch = on_switch
        self._due_at: dict[AgentContext, float] = {}  # the wall time at which each must next be checked
        self._warned_of: dict[AgentContext, Delegation] = {}

    @property
    def is_clock_slow(self) -> bool:
        """Whether peers say that our clock is slow. A proof that looks dated ahead may then be right."""
        return self._clock.is_wrong and (self._clock.offset_s or 0) > 0

    def watch(self, agent_context: AgentContext) -> None:
        """Keep this agent's proof right from now on. It is due for a check at once."""
        self._due_at[agent_context] = -math.inf

    def unwatch(self, agent_context: AgentContext) -> None:
        self._due_at.pop(agent_context, None)
        self._warned_of.pop(agent_context, None)

    async def keep_redating(self) -> None:
        """Redate each agent when it is due, and forget other AIDs' proofs that turn out to be dated ahead."""
        timer = WakeTimer()
        self._clock.listeners.append(timer.wake)
        while True:
            for agent_context in list(self._due_at):
                await self.redate_if_due(agent_context)
            if self._clock.is_confirmed:
                self._verifier.forget_dated_ahead(self._wall())
            wall = self._wall()
            delays_s = [due_at - wall for due_at in self._due_at.values() if due_at > wall]
            timer.wake_by(anyio.current_time() + min([RECHECK_INTERVAL_S, *delays_s]))
            await timer.wait()

    async def redate_if_due(self, agent_context: AgentContext) -> None:
        """Take the lock and `redate`, if the agent is due for a check or its proof is dated ahead."""
        wall = self._wall()
        is_due = self._due_at.get(agent_context, math.inf) <= wall
        if not is_due and not is_ahead(agent_context.delegation.issued_at, wall):
            return
        try:
            async with self._lock.take():
                if not agent_context.removed:
                    await self.redate(agent_context)
        except StorageFailed as error:  # the agent stays due, so it is tried again
            logger.error("%s", error)

    async def redate(self, agent_context: AgentContext) -> None:
        """Switch the agent to the proof that suits the time. The caller holds the lock.

        A move to an earlier date is right only if our clock is, so peers that dispute the clock stop it.
        """
        known = await self.known_delegations(agent_context)
        current, *retired = known
        if dating.delegation_for_now(current, retired, self._wall()).issued_at < current.issued_at:
            await self.wait_for_verdict()
            if self._clock.is_wrong:
                return
        wall = self._wall()
        try:
            await self._move_to(agent_context, dating.delegation_for_now(current, retired, wall), known)
        except (InvalidIdentity, OSError) as error:
            self._warn(agent_context, known, error)
            return  # to be tried again, since the master key may be put back
        # The verifier starts with the proofs that it saw in earlier runs, which may include our misdated one.
        if self.is_outranked_by_own(agent_context.delegation, known):
            self._use(agent_context, agent_context.signer, known)
        self._due_at[agent_context] = dating.next_change_at(agent_context.delegation, known, wall) or math.inf

    async def known_delegations(self, agent_context: AgentContext) -> list[Delegation]:
        """Read all of the agent's delegations: the current one, and then the retired."""
        current = agent_context.delegation
        retired = await self._store.run(partial(stored_keys.load_retired_delegations, current=current))
        return [current, *retired]

    async def wait_for_verdict(self) -> None:
        """Give peers, if there are any, a moment to confirm or dispute our clock."""
        with anyio.move_on_after(VERDICT_TIMEOUT_S - self._clock.read().steady_s):
            while self._dht.machine.contacts and not (self._clock.is_confirmed or self._clock.is_wrong):
                await self._clock.changed.wait()

    async def switch(
        self, agent_context: AgentContext, signer: Signer, spare: Signer | None, known: list[Delegation]
    ) -> None:
        """Save the signer, and then act under it. `spare` is its key again, with a proof for later."""
        await self._store.run(
            partial(stored_keys.switch_signer, signer=signer, spare=spare),
            lambda: self._use(agent_context, signer, known),
        )

    def is_outranked_by_own(self, delegation: Delegation, known: Sequence[Delegation]) -> bool:
        """Whether what supersedes the delegation is one of the agent's own, which is dated ahead."""
        date = self._verifier.superseded_at(delegation)
        if date is None or self.is_clock_slow or not is_ahead(date + 1, self._wall()):
            return False
        return any(one.issued_at == date for one in known)

    async def _move_to(
        self, agent_context: AgentContext, wanted: Delegation, known: list[Delegation]
    ) -> None:
        """Switch to the wanted delegation, and save one for later if the key needs that."""
        if not wanted.proof:  # it is new, and the master key has yet to sign it
            master = await self._master_keys.load(agent_context.aid)
            signer = with_delegation(agent_context.signer, wanted, master)
            await self.switch(agent_context, signer, spare=None, known=known)
            logger.warning(
                "The agent %r had a proof that was dated by a wrong clock. Its key has a new one.",
                agent_context.name,
            )
        elif wanted != agent_context.delegation:
            signer = evolve(agent_context.signer, proof=wanted.proof)
            await self.switch(agent_context, signer, spare=None, known=known)
        if later := dating.delegation_for_later(wanted, known):
            master = await self._master_keys.load(agent_context.aid)
            signer = agent_context.signer
            spare = with_delegation(signer, later, master)
            await self._store.run(partial(stored_keys.switch_signer, signer=signer, spare=spare))
            known.append(later)

    def _use(self, agent_context: AgentContext, signer: Signer, known: list[Delegation]) -> None:
        """Act under a signer that has been saved, and stop our own verifier from refusing it."""
        agent_context.switch_to(signer)
        while self.is_outranked_by_own(agent_context.delegation, known):
            self._verifier.forget_latest(agent_context.aid)
        self._on_switch(agent_context)

    def _warn(self, agent_context: AgentContext, known: list[Delegation], error: Exception) -> None:
        """Log that a proof cannot be mended, once for each proof."""
        delegation = agent_context.delegation
        if self._warned_of.get(agent_context) == delegation:
            return
        self._warned_of[agent_context] = delegation
        wall = self._wall()
        if is_ahead(delegation.issued_at, wall):
            ahead_s = delegation.issued_at - wall
            problem = f"cannot call or be found, since its proof is dated {ahead_s:.0f} s ahead"
        else:
            left_s = max(wall, *(one.issued_at for one in known)) - wall
            problem = f"has a replaced key that is dated later than its own, and wins in {left_s:.0f} s"
        logger.warning("The agent %r %s. %s", agent_context.name, problem, error)

    def _wall(self) -> float:
        return self._clock.read().wall


def with_delegation(signer: Signer, delegation: Delegation, master: MasterKey) -> Signer:
    """Have the master key sign a delegation, and give the signer's key with that proof."""
    return evolve(signer, proof=master._master.prove(delegation))
