"""The node's agents' keys: making, saving, rotating and removing them, and answering under them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from a2al._background import see_through
from a2al._errors import StorageFailed
from a2al._features.resident import Resident
from a2al._identity import Identity, MasterKey
from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.quic import QuicDriver
from a2al._store import agents
from a2al._store.database import Store, Turns
from a2al._store.opening import MASTER_KEYS_FOLDER
from a2al._system import System
from a2al.core.dht.publisher import Draft
from a2al.core.dht.records import RecordType
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.authority import Authority
from a2al.core.identity.keys import Signer
from a2al.core.identity.proof import read_proof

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
    ) -> None:
        self.turns = Turns(store)
        self._folder = folder
        self._store = store
        self._authority = authority
        self._dht = dht
        self._quic = quic
        self._pools = pools
        self._system = system
        self._unsaved_masters: dict[AID, MasterKey] = {}  # of a node with no data folder

    def host(self, resident: Resident, drafts: list[Draft]) -> None:
        self._warn_if_unusable(resident)
        self._quic.machine.host(resident.signer)
        with self._dht.act() as now:
            self._dht.machine.host(resident.signer, now, drafts)

    async def check_rotation(self, resident: Resident) -> None:
        """Learn whether the agent has rotated elsewhere, as one restored from an old backup may have."""
        if self._dht.machine.contacts:
            await self._dht.search(node_id(resident.aid), RecordType.ENDPOINT)
            self._warn_if_unusable(resident)

    async def add(self, name: str, identity: Identity, then: Callable[[], object]) -> None:
        """The master key, if the identity has it, is on disk before the agent is."""
        self._check_usable(identity._signer)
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
        if isinstance(source, Identity):
            if lifetime is not None:
                raise ValueError("An identity has its lifetime already. Give `lifetime` where it is issued.")
            identity = source
        elif not isinstance(source, MasterKey | None):
            raise TypeError(f"`rotate` takes a MasterKey or an Identity, not {type(source).__name__}.")
        else:
            master = source or await self._find_master(resident.aid)
            identity = master.delegate(lifetime=lifetime, replacing=Identity(resident.signer))
        if identity.aid != resident.aid:
            raise InvalidIdentity(
                f"The agent {resident.name!r} is {resident.aid}, and this identity is {identity.aid}. "
                "Give it another name."
            )
        if (signer := identity._signer) == resident.signer:
            return
        if identity.issued_at <= resident.grant.issued_at:
            raise InvalidIdentity(
                f"This identity was not issued after the one that {resident.name!r} has, so it cannot "
                "replace it. Leave it out, or issue one with `replacing=agent.identity`."
            )
        self._check_usable(signer)

        def switch() -> None:
            resident.use(signer)
            self.host(resident, [])
            for pool in self._pools:
                pool.retire_all(resident.aid)

        await self._store.run(partial(agents.rotate, signer=signer), switch)

    async def remove(self, resident: Resident, then: Callable[[], object]) -> None:
        """The master key's file stays, since it may be the only copy."""

        def unhost() -> None:
            resident.removed = True
            self._unsaved_masters.pop(resident.aid, None)
            self._dht.machine.unhost(resident.aid)
            self._quic.machine.unhost(resident.aid)
            self._quic.flush_soon()
            then()

        await self._store.run(partial(agents.remove, aid=resident.aid), unhost)

    def _warn_if_unusable(self, resident: Resident) -> None:
        try:
            self._check_usable(resident.signer)
        except InvalidIdentity as error:
            logger.warning("The agent %r cannot call or be found. %s", resident.name, error)

    def _check_usable(self, signer: Signer) -> None:
        # The proof is not shown to the authority: were the save to fail, our saved key would be superseded.
        self._authority.check_current(read_proof(signer.proof), self._system.wall())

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
