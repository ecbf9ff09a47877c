"""Keeping the dates of proofs right as the clock is set and as time passes."""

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
from a2al._runtime.keys import proofs_sql
from a2al._runtime.keys.identity import MasterKey
from a2al._runtime.keys.master_keys import MasterKeys
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import dating
from a2al.core.identity.delegation import Delegation, DelegationVerifier, is_ahead
from a2al.core.identity.keys import Signer

VERDICT_S = 10.0  # how long peers are given, from a start or a step, to judge our clock
LOOK_S = 60.0  # a proof's date arrives by the wall clock, which runs on while the machine sleeps

logger = logging.getLogger("a2al.agents")


class Redater:
    """Moves each agent's key to the proof that suits the time, as `dating` chooses it.

    `turns` are the keyring's, and `switched` is called once an agent has another signer. Wherever it is an
    argument, `known` has all of an agent's proofs: the current one, and then the retired.
    """

    def __init__(
        self,
        store: Store,
        turns: SerialLock,
        masters: MasterKeys,
        authority: DelegationVerifier,
        dht: DhtDriver,
        clock: Clock,
        switched: Callable[[AgentContext], None],
    ) -> None:
        self._store = store
        self._turns = turns
        self._masters = masters
        self._authority = authority
        self._dht = dht
        self._clock = clock
        self._switched = switched
        self._changes_at: dict[AgentContext, float] = {}  # the wall time at which each next needs a look
        self._warned_of: dict[AgentContext, Delegation] = {}

    @property
    def is_clock_slow(self) -> bool:
        """Whether peers say so. A proof that looks dated ahead may then be right."""
        return self._clock.is_wrong and (self._clock.offset_s or 0) > 0

    def watch(self, agent_context: AgentContext) -> None:
        self._changes_at[agent_context] = -math.inf

    def unwatch(self, agent_context: AgentContext) -> None:
        self._changes_at.pop(agent_context, None)
        self._warned_of.pop(agent_context, None)

    async def keep_redating(self) -> None:
        """Also forget other AIDs' proofs that turn out to be dated ahead."""
        timer = WakeTimer()
        self._clock.listeners.append(timer.wake)
        while True:
            for agent_context in list(self._changes_at):
                await self.redate_if_due(agent_context)
            if self._clock.is_confirmed:
                self._authority.forget_dated_ahead(self._wall())
            wall = self._wall()
            waits_s = [time - wall for time in self._changes_at.values() if time > wall]
            timer.wake_by(anyio.current_time() + min([LOOK_S, *waits_s]))
            await timer.wait()

    async def redate_if_due(self, agent_context: AgentContext) -> None:
        wall = self._wall()
        if (
            is_ahead(agent_context.grant.issued_at, wall)
            or self._changes_at.get(agent_context, math.inf) <= wall
        ):
            try:
                async with self._turns.take():
                    if not agent_context.removed:
                        await self.redate(agent_context)
            except StorageFailed as error:  # to be tried again
                logger.error("%s", error)

    async def redate(self, agent_context: AgentContext) -> None:
        """Call it in a turn. Peers that dispute our clock can stop all but a move to a later proof."""
        current, *retired = known = await self.known(agent_context)
        wanted = dating.delegation_for_now(current, retired, self._wall())
        if wanted.issued_at < current.issued_at:
            await self.await_verdict()
            if self._clock.is_wrong:
                return
        wall = self._wall()
        try:
            await self._move_to(agent_context, dating.delegation_for_now(current, retired, wall), known)
        except (InvalidIdentity, OSError) as error:
            self._warn(agent_context, known, error)
            return  # to be tried again, since the master key may be put back
        if self.is_outranked_by_own(agent_context.grant, known):  # as the node remembered at its start
            self._use(agent_context, agent_context.signer, known)
        self._changes_at[agent_context] = dating.next_change_at(agent_context.grant, known, wall) or math.inf

    async def known(self, agent_context: AgentContext) -> list[Delegation]:
        return [
            agent_context.grant,
            *await self._store.run(partial(proofs_sql.load, current=agent_context.grant)),
        ]

    async def await_verdict(self) -> None:
        with anyio.move_on_after(VERDICT_S - self._clock.read().steady_s):
            while self._dht.machine.contacts and not (self._clock.is_confirmed or self._clock.is_wrong):
                await self._clock.changed.wait()

    async def switch(
        self, agent_context: AgentContext, signer: Signer, spare: Signer | None, known: list[Delegation]
    ) -> None:
        """Save the signer and act under it. `spare` is its key again, with a proof for later."""
        await self._store.run(
            partial(proofs_sql.switch, signer=signer, spare=spare),
            lambda: self._use(agent_context, signer, known),
        )

    def is_outranked_by_own(self, grant: Delegation, known: Sequence[Delegation]) -> bool:
        """Whether what supersedes the grant is one of the agent's own proofs, which is dated ahead."""
        date = self._authority.superseded_at(grant)
        if date is None or self.is_clock_slow or not is_ahead(date + 1, self._wall()):
            return False
        return any(one.issued_at == date for one in known)

    async def _move_to(
        self, agent_context: AgentContext, wanted: Delegation, known: list[Delegation]
    ) -> None:
        """Switch to the wanted proof, and keep one for later if the key needs that."""
        if not wanted.proof:
            master = await self._masters.find(agent_context.aid)
            await self.switch(agent_context, proved(agent_context.signer, wanted, master), None, known)
            logger.warning(
                "The agent %r had a proof that was dated by a wrong clock. Its key has a new one.",
                agent_context.name,
            )
        elif wanted != agent_context.grant:
            await self.switch(agent_context, evolve(agent_context.signer, proof=wanted.proof), None, known)
        if later := dating.delegation_for_later(wanted, known):
            spare = proved(agent_context.signer, later, await self._masters.find(agent_context.aid))
            await self._store.run(partial(proofs_sql.switch, signer=agent_context.signer, spare=spare))
            known.append(later)

    def _use(self, agent_context: AgentContext, signer: Signer, known: list[Delegation]) -> None:
        agent_context.use(signer)
        while self.is_outranked_by_own(agent_context.grant, known):
            self._authority.forget_latest(agent_context.aid)
        self._switched(agent_context)

    def _warn(self, agent_context: AgentContext, known: list[Delegation], error: Exception) -> None:
        if self._warned_of.get(agent_context) == agent_context.grant:
            return
        self._warned_of[agent_context] = agent_context.grant
        if is_ahead(agent_context.grant.issued_at, wall := self._wall()):
            ahead_s = agent_context.grant.issued_at - wall
            trouble = f"cannot call or be found, since its proof is dated {ahead_s:.0f} s ahead"
        else:
            left_s = max(wall, *(one.issued_at for one in known)) - wall
            trouble = f"has a replaced key that is dated later than its own, and wins in {left_s:.0f} s"
        logger.warning("The agent %r %s. %s", agent_context.name, trouble, error)

    def _wall(self) -> float:
        return self._clock.read().wall


def proved(signer: Signer, grant: Delegation, master: MasterKey) -> Signer:
    """The same key, with the proof of this grant."""
    return evolve(signer, proof=master._master.prove(grant))
