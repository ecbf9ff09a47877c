"""The node's agents' keys: making, saving, rotating, dating and removing them, and answering under them."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from attrs import evolve

from a2al._background import see_through
from a2al._clock import Clock
from a2al._errors import StorageFailed
from a2al._features.resident import Resident, check_dates
from a2al._identity import Identity, MasterKey
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.quic import QuicDriver
from a2al._store import agents, retired_proofs
from a2al._store.database import Store, Turns
from a2al._store.opening import MASTER_KEYS_FOLDER
from a2al._system import System
from a2al.core.dht.publisher import Draft
from a2al.core.dht.records import RecordType
from a2al.core.errors import InvalidIdentity
from a2al.core.identity import dating
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.authority import Authority
from a2al.core.identity.keys import Signer
from a2al.core.identity.proof import Grant, is_ahead, read_proof

VERDICT_S = 10.0  # how long peers are given, from a start or a step, to judge our clock

logger = logging.getLogger("a2al.agents")


class Keyring:
    """Take one of `turns` for any change to who the agents are."""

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
        self._folder = folder
        self._store = store
        self._authority = authority
        self._dht = dht
        self._quic = quic
        self._pools = pools
        self._system = system
        self._clock = clock
        self._changes_at: dict[Resident, float] = {}  # when each agent's dates next need a look
        self._warned: set[tuple[Resident, Grant]] = set()
        self._unsaved_masters: dict[AID, MasterKey] = {}  # of a node with no data folder

    @property
    def next_change_at(self) -> float:
        """The wall time at which `redate_all` next has work."""
        return min(self._changes_at.values(), default=math.inf)

    def host(self, resident: Resident, drafts: list[Draft]) -> None:
        self._changes_at[resident] = -math.inf
        self._warn_if_unusable(resident)
        self._quic.machine.host(resident.signer)
        with self._dht.act() as now:
            self._dht.machine.host(resident.signer, now, drafts)

    async def check_rotation(self, resident: Resident) -> None:
        """Learn whether the agent has rotated elsewhere, as one restored from an old backup may have."""
        await self._redate(resident)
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
            if (path := self._master_path(master.aid)) is None:
                self._unsaved_masters[master.aid] = master
            elif not path.exists():
                try:
                    await self._store.worker.run(partial(master.save, path))
                except OSError as error:
                    raise StorageFailed(f"The master key cannot be saved as {path}: {error}.") from error
        await self._store.run(partial(agents.add, name=name, signer=identity._signer), then)

    async def rotate(
        self, resident: Resident, source: Identity | MasterKey | None, lifetime: float | None
    ) -> None:
        """The new key is dated now, even if the old one is dated ahead, unless peers say that we are slow."""
        if not isinstance(source, Identity | MasterKey | None):
            raise TypeError(f"`rotate` takes a MasterKey or an Identity, not {type(source).__name__}.")
        if isinstance(source, Identity) and lifetime is not None:
            raise ValueError("An identity has its lifetime already. Give `lifetime` where it is issued.")
        known = [resident.grant, *await self._load_retired(resident)]
        if any(is_ahead(one.issued_at, self._system.wall()) for one in known):
            await self._await_verdict()
        if isinstance(source, Identity):
            master, signer = None, source._signer
            if signer.proof in [one.proof for one in known if one.key == resident.grant.key]:
                return
            self._check_replaces(resident, source, known)
        else:
            master = source or await self._find_master(resident.aid)
            signer = master.delegate(lifetime=lifetime, replacing=Identity(resident.signer))._signer
            if not self._is_slow:
                issued_at = dating.date_after(known, self._system.wall())
                signer = _proved(signer, dating.redated(read_proof(signer.proof), issued_at), master)
        self._check_usable(grant := read_proof(signer.proof), known)
        later = dating.grant_for_later(grant, known)
        spare = _proved(signer, later, master) if later and master else None
        await self._switch(resident, signer, spare, known)
        if later:
            await self._try_redating(resident)

    async def redate_all(self) -> None:
        for resident in list(self._changes_at):
            await self._redate(resident)

    async def remove(self, resident: Resident, then: Callable[[], object]) -> None:
        """The master key's file stays, since it may be the only copy."""

        def unhost() -> None:
            resident.removed = True
            self._changes_at.pop(resident, None)
            self._unsaved_masters.pop(resident.aid, None)
            self._dht.machine.unhost(resident.aid)
            self._quic.machine.unhost(resident.aid)
            self._quic.flush_soon()
            then()

        await self._store.run(partial(agents.remove, aid=resident.aid), unhost)

    async def _redate(self, resident: Resident) -> None:
        """Give the agent's key the proof that suits the time, unless peers say that our clock is wrong."""
        wall = self._system.wall()
        if is_ahead(resident.grant.issued_at, wall) or self._changes_at.get(resident, math.inf) <= wall:
            async with self.turns.take():
                if not resident.removed:
                    await self._try_redating(resident)

    async def _try_redating(self, resident: Resident) -> None:
        retired = await self._load_retired(resident)
        if dating.grant_for_now(resident.grant, retired, self._system.wall()) != resident.grant:
            await self._await_verdict()
            if self._clock.is_wrong:
                return
        wall, known = self._system.wall(), [resident.grant, *retired]
        try:
            await self._use_dates(resident, dating.grant_for_now(resident.grant, retired, wall), known)
        except (InvalidIdentity, OSError) as error:
            self._warn_of_dates(resident, known, error)
            return  # to be tried again, since the master key may be put back
        if self._is_outranked_by_own(resident.grant, known):  # as the node remembered at its start
            self._use(resident, resident.signer, known)
        self._changes_at[resident] = dating.next_change_at(resident.grant, known, wall) or math.inf

    async def _use_dates(self, resident: Resident, wanted: Grant, known: list[Grant]) -> None:
        """Switch to the wanted proof, and keep one for later if the key needs that."""
        signer = resident.signer
        if wanted != resident.grant:
            master = None if wanted.proof else await self._find_master(resident.aid)
            signer = _proved(signer, wanted, master) if master else evolve(signer, proof=wanted.proof)
            await self._switch(resident, signer, None, known)
            if master:
                logger.warning(
                    "The agent %r had a proof that was dated by a wrong clock. Its key has a new one.",
                    resident.name,
                )
        if later := dating.grant_for_later(wanted, known):
            spare = _proved(signer, later, await self._find_master(resident.aid))
            await self._store.run(partial(retired_proofs.switch, signer=signer, spare=spare))

    async def _switch(
        self, resident: Resident, signer: Signer, spare: Signer | None, known: list[Grant]
    ) -> None:
        await self._store.run(
            partial(retired_proofs.switch, signer=signer, spare=spare),
            lambda: self._use(resident, signer, known),
        )

    def _use(self, resident: Resident, signer: Signer, known: list[Grant]) -> None:
        resident.use(signer)
        while self._is_outranked_by_own(resident.grant, known):
            self._authority.forget_latest(resident.aid)
        self.host(resident, [])
        for pool in self._pools:
            pool.retire_all(resident.aid)

    async def _load_retired(self, resident: Resident) -> list[Grant]:
        return await self._store.run(partial(retired_proofs.load, current=resident.grant))

    async def _await_verdict(self) -> None:
        with anyio.move_on_after(VERDICT_S - self._clock.read().steady_s):
            while self._dht.machine.contacts and not (self._clock.is_confirmed or self._clock.is_wrong):
                await self._clock.changed.wait()

    @property
    def _is_slow(self) -> bool:
        return self._clock.is_wrong and (self._clock.offset_s or 0) > 0

    def _is_outranked_by_own(self, grant: Grant, known: Sequence[Grant]) -> bool:
        """Whether all that supersedes the grant is one of the agent's own proofs, which is dated ahead."""
        date = self._authority.superseded_at(grant)
        if date is None or self._is_slow or not is_ahead(date + 1, self._system.wall()):
            return False
        return any(one.issued_at == date for one in known)

    def _check_replaces(self, resident: Resident, identity: Identity, known: list[Grant]) -> None:
        if identity.aid != resident.aid:
            raise InvalidIdentity(
                f"The agent {resident.name!r} is {resident.aid}, and this identity is {identity.aid}. "
                "Give it another name."
            )
        wall = math.inf if self._is_slow else self._system.wall()
        if any(identity.issued_at <= one.issued_at and not is_ahead(one.issued_at, wall) for one in known):
            raise InvalidIdentity(
                f"This identity was not issued after the one that {resident.name!r} has, so it cannot "
                "replace it. Leave it out, or issue one with `replacing=agent.identity`."
            )

    def _check_usable(self, grant: Grant, known: Sequence[Grant] = ()) -> None:
        # The proof is not shown to the authority: were the save to fail, our saved key would be superseded.
        check_dates(grant, self._clock, wall := self._system.wall())
        if not self._is_outranked_by_own(grant, known):
            self._authority.check_current(grant, wall)

    def _warn_if_unusable(self, resident: Resident) -> None:
        if is_ahead(
            self._authority.superseded_at(resident.grant) or resident.grant.issued_at, self._system.wall()
        ):
            return  # which is mended or warned of, once peers have had their say on the clock
        try:
            self._check_usable(resident.grant)
        except InvalidIdentity as error:
            logger.warning("The agent %r cannot call or be found. %s", resident.name, error)

    def _warn_of_dates(self, resident: Resident, known: list[Grant], error: Exception) -> None:
        if (resident, resident.grant) in self._warned:
            return
        self._warned.add((resident, resident.grant))
        ahead_s = max(one.issued_at for one in known) - self._system.wall()
        if is_ahead(resident.grant.issued_at, self._system.wall()):
            trouble = f"cannot call or be found, since its proof is dated {ahead_s:.0f} s ahead"
        else:
            trouble = (
                f"has a replaced key that is dated later than its own, and wins in {max(ahead_s, 0):.0f} s"
            )
        logger.warning("The agent %r %s. %s", resident.name, trouble, error)

    def _master_path(self, aid: AID) -> Path | None:
        return self._folder and self._folder / MASTER_KEYS_FOLDER / f"{aid}.json"

    async def _find_master(self, aid: AID) -> MasterKey:
        if path := self._master_path(aid):
            with suppress(FileNotFoundError):
                return await self._store.worker.run(partial(MasterKey.load, path))
        if master := self._unsaved_masters.get(aid):
            return master
        raise InvalidIdentity(
            f"The master key of {aid} is not {f'at {path}' if path else 'on this node'}. "
            "Pass it to `rotate`, or pass an identity that it has issued."
        )


def _proved(signer: Signer, grant: Grant, master: MasterKey) -> Signer:
    """The same key, with the proof of this grant."""
    return evolve(signer, proof=master._master.prove(grant))
