"""Keeping the dates of proofs right as the clock is set and as time passes."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import anyio
from attrs import evolve

from a2al._background import Alarm
from a2al._clock import Clock
from a2al._errors import StorageFailed
from a2al._features.master_keys import MasterKeys
from a2al._features.resident import Resident
from a2al._identity import MasterKey
from a2al._net.dht import DhtDriver
from a2al._store import retired_proofs
from a2al._store.database import Store, Turns
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import dating
from a2al.core.identity.authority import Authority
from a2al.core.identity.keys import Signer
from a2al.core.identity.proof import Grant, is_ahead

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
        turns: Turns,
        masters: MasterKeys,
        authority: Authority,
        dht: DhtDriver,
        clock: Clock,
        switched: Callable[[Resident], None],
    ) -> None:
        self._store = store
        self._turns = turns
        self._masters = masters
        self._authority = authority
        self._dht = dht
        self._clock = clock
        self._switched = switched
        self._changes_at: dict[Resident, float] = {}  # the wall time at which each next needs a look
        self._warned_of: dict[Resident, Grant] = {}

    @property
    def is_clock_slow(self) -> bool:
        """Whether peers say so. A proof that looks dated ahead may then be right."""
        return self._clock.is_wrong and (self._clock.offset_s or 0) > 0

    def watch(self, resident: Resident) -> None:
        self._changes_at[resident] = -math.inf

    def unwatch(self, resident: Resident) -> None:
        self._changes_at.pop(resident, None)
        self._warned_of.pop(resident, None)

    async def keep_redating(self) -> None:
        """Also forget other AIDs' proofs that turn out to be dated ahead."""
        alarm = Alarm()
        self._clock.listeners.append(alarm.ring)
        while True:
            for resident in list(self._changes_at):
                await self.redate_if_due(resident)
            if self._clock.is_confirmed:
                self._authority.forget_dated_ahead(self._wall())
            wall = self._wall()
            waits_s = [time - wall for time in self._changes_at.values() if time > wall]
            alarm.ring_by(anyio.current_time() + min([LOOK_S, *waits_s]))
            await alarm.wait()

    async def redate_if_due(self, resident: Resident) -> None:
        wall = self._wall()
        if is_ahead(resident.grant.issued_at, wall) or self._changes_at.get(resident, math.inf) <= wall:
            try:
                async with self._turns.take():
                    if not resident.removed:
                        await self.redate(resident)
            except StorageFailed as error:  # to be tried again
                logger.error("%s", error)

    async def redate(self, resident: Resident) -> None:
        """Call it in a turn. Peers that dispute our clock can stop all but a move to a later proof."""
        current, *retired = known = await self.known(resident)
        wanted = dating.grant_for_now(current, retired, self._wall())
        if wanted.issued_at < current.issued_at:
            await self.await_verdict()
            if self._clock.is_wrong:
                return
        wall = self._wall()
        try:
            await self._move_to(resident, dating.grant_for_now(current, retired, wall), known)
        except (InvalidIdentity, OSError) as error:
            self._warn(resident, known, error)
            return  # to be tried again, since the master key may be put back
        if self.is_outranked_by_own(resident.grant, known):  # as the node remembered at its start
            self._use(resident, resident.signer, known)
        self._changes_at[resident] = dating.next_change_at(resident.grant, known, wall) or math.inf

    async def known(self, resident: Resident) -> list[Grant]:
        return [resident.grant, *await self._store.run(partial(retired_proofs.load, current=resident.grant))]

    async def await_verdict(self) -> None:
        with anyio.move_on_after(VERDICT_S - self._clock.read().steady_s):
            while self._dht.machine.contacts and not (self._clock.is_confirmed or self._clock.is_wrong):
                await self._clock.changed.wait()

    async def switch(
        self, resident: Resident, signer: Signer, spare: Signer | None, known: list[Grant]
    ) -> None:
        """Save the signer and act under it. `spare` is its key again, with a proof for later."""
        await self._store.run(
            partial(retired_proofs.switch, signer=signer, spare=spare),
            lambda: self._use(resident, signer, known),
        )

    def is_outranked_by_own(self, grant: Grant, known: Sequence[Grant]) -> bool:
        """Whether what supersedes the grant is one of the agent's own proofs, which is dated ahead."""
        date = self._authority.superseded_at(grant)
        if date is None or self.is_clock_slow or not is_ahead(date + 1, self._wall()):
            return False
        return any(one.issued_at == date for one in known)

    async def _move_to(self, resident: Resident, wanted: Grant, known: list[Grant]) -> None:
        """Switch to the wanted proof, and keep one for later if the key needs that."""
        if not wanted.proof:
            master = await self._masters.find(resident.aid)
            await self.switch(resident, proved(resident.signer, wanted, master), None, known)
            logger.warning(
                "The agent %r had a proof that was dated by a wrong clock. Its key has a new one.",
                resident.name,
            )
        elif wanted != resident.grant:
            await self.switch(resident, evolve(resident.signer, proof=wanted.proof), None, known)
        if later := dating.grant_for_later(wanted, known):
            spare = proved(resident.signer, later, await self._masters.find(resident.aid))
            await self._store.run(partial(retired_proofs.switch, signer=resident.signer, spare=spare))
            known.append(later)

    def _use(self, resident: Resident, signer: Signer, known: list[Grant]) -> None:
        resident.use(signer)
        while self.is_outranked_by_own(resident.grant, known):
            self._authority.forget_latest(resident.aid)
        self._switched(resident)

    def _warn(self, resident: Resident, known: list[Grant], error: Exception) -> None:
        if self._warned_of.get(resident) == resident.grant:
            return
        self._warned_of[resident] = resident.grant
        if is_ahead(resident.grant.issued_at, wall := self._wall()):
            ahead_s = resident.grant.issued_at - wall
            trouble = f"cannot call or be found, since its proof is dated {ahead_s:.0f} s ahead"
        else:
            left_s = max(wall, *(one.issued_at for one in known)) - wall
            trouble = f"has a replaced key that is dated later than its own, and wins in {left_s:.0f} s"
        logger.warning("The agent %r %s. %s", resident.name, trouble, error)

    def _wall(self) -> float:
        return self._clock.read().wall


def proved(signer: Signer, grant: Grant, master: MasterKey) -> Signer:
    """The same key, with the proof of this grant."""
    return evolve(signer, proof=master._master.prove(grant))
