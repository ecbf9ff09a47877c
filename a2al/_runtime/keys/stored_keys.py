"""The keys that a node stores: operational keys in its database, and master keys in files beside that.

The table `agents` has each agent's current key and proof. `retired_keys` has all its others: those of the
keys that it has replaced, and other proofs of its current key. Master keys are kept out of the database, so
that a user can take one offline.
"""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection

from a2al._base.errors import StorageFailed
from a2al._db.database import Store
from a2al._runtime import context
from a2al._runtime.keys.identity import MasterKey
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, read_proof, verify_proof
from a2al.core.identity.keys import Signer, SigningKey

MASTER_KEYS_FOLDER = "master-keys"

logger = logging.getLogger("a2al.store")


def load_agents(db: Connection) -> dict[str, Signer]:
    """Read each agent's current key and proof, by its name, the oldest agent first."""
    rows = db.execute("SELECT name, aid, seed, proof FROM agents ORDER BY rowid")
    return {name: Signer(AID(aid), SigningKey.from_seed(seed), proof) for name, aid, seed, proof in rows}


def find_damaged_agent(db: Connection) -> str | None:
    """Give the name of an agent whose AID, key and proof do not agree, if there is one."""
    for name, signer in load_agents(db).items():
        delegation = verify_proof(signer.proof)
        if delegation.aid != signer.aid or delegation.key != signer.key.public:
            return name
    return None


def add_agent(db: Connection, name: str, signer: Signer) -> None:
    db.execute(
        "INSERT INTO agents VALUES (?, ?, ?, ?)", [bytes(signer.aid), name, signer.key.seed, signer.proof]
    )


def remove_agent(db: Connection, aid: AID) -> None:
    """Delete an agent. The schema deletes all its other rows with it."""
    db.execute("DELETE FROM agents WHERE aid = ?", [bytes(aid)])


def switch_signer(db: Connection, signer: Signer, spare: Signer | None) -> None:
    """Make the signer its agent's current one. `spare` is the same key, with a proof to keep for later."""
    if spare:
        _replace_current(db, spare)  # which the next step moves among the retired
    _replace_current(db, signer)


def _replace_current(db: Connection, signer: Signer) -> None:
    # The old key is kept, because peers go on encrypting notes to it.
    aid = bytes(signer.aid)
    db.execute("INSERT INTO retired_keys SELECT aid, seed, proof FROM agents WHERE aid = ?", [aid])
    db.execute("UPDATE agents SET seed = ?, proof = ? WHERE aid = ?", [signer.key.seed, signer.proof, aid])


def load_retired_keys(db: Connection, aid: AID) -> list[SigningKey]:
    """Read the retired keys that are worth trying on a note, the latest first."""
    query = (
        "SELECT seed FROM checked_retired_keys WHERE agent = ? GROUP BY seed ORDER BY max(rowid) DESC LIMIT ?"
    )
    rows = db.execute(query, [bytes(aid), context.RETIRED_KEYS_TRIED])
    return [SigningKey.from_seed(seed) for (seed,) in rows]


def load_retired_delegations(db: Connection, current: Delegation) -> list[Delegation]:
    """Read the delegations that an agent has beside its current one.

    Only those that could replace the current one are verified, since a wallet's proof takes milliseconds.
    """
    delegations = []
    query = "SELECT DISTINCT proof FROM retired_keys WHERE agent = ?"
    for (proof,) in db.execute(query, [bytes(current.aid)]):
        try:
            delegation = read_proof(proof)
            if delegation.key == current.key or delegation.issued_at >= current.issued_at:
                delegation = verify_proof(proof)
        except (InvalidIdentity, TypeError):
            logger.warning("The proof of a retired key of %s is damaged, and is left out.", current.aid)
        else:
            delegations.append(delegation)
    return delegations


class MasterKeyStore:
    """The master keys of a node's agents: a file for each, or in memory if the node has no data folder."""

    def __init__(self, folder: Path | None, store: Store) -> None:
        self._folder = folder
        self._store = store
        self._in_memory: dict[AID, MasterKey] = {}

    async def save(self, master: MasterKey) -> Path | None:
        """Save a key unless its file exists. Return the file, or None if the node has no data folder."""
        path = self._path(master.aid)
        if path is None:
            self._in_memory[master.aid] = master
        elif not path.exists():
            try:
                await self._store.worker.run(partial(master.save, path))
            except OSError as error:
                raise StorageFailed(f"The master key cannot be saved as {path}: {error}.") from error
        return path

    async def load(self, aid: AID) -> MasterKey:
        """Read an AID's master key, or raise `InvalidIdentity` if the node does not have it."""
        path = self._path(aid)
        if path:
            with suppress(FileNotFoundError):
                return await self._store.worker.run(partial(MasterKey.load, path))
        if master := self._in_memory.get(aid):
            return master
        place = f"at {path}" if path else "on this node"
        raise InvalidIdentity(
            f"The master key of {aid} is not {place}. "
            "Pass it to `rotate`, or pass an identity that it has issued."
        )

    def forget(self, aid: AID) -> None:
        """Drop a key from memory. A file stays, since it may be the only copy."""
        self._in_memory.pop(aid, None)

    def _path(self, aid: AID) -> Path | None:
        if self._folder is None:
            return None
        return self._folder / MASTER_KEYS_FOLDER / f"{aid}.json"
