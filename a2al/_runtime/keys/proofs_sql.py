"""The proofs that an agent has beside its current one: those of replaced keys, and its own key's others."""

import logging
from sqlite3 import Connection

from a2al._runtime.keys import keys_sql
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.delegation import Delegation, read_proof, verify_proof
from a2al.core.identity.keys import Signer

logger = logging.getLogger("a2al.store")


def load(db: Connection, current: Delegation) -> list[Delegation]:
    """Only those that could replace the current one are verified, since a wallet's takes milliseconds."""
    grants = []
    query = "SELECT DISTINCT proof FROM retired_keys WHERE agent = ?"
    for (proof,) in db.execute(query, [bytes(current.aid)]):
        try:
            grant = read_proof(proof)
            is_contender = grant.key == current.key or grant.issued_at >= current.issued_at
            grants.append(verify_proof(proof) if is_contender else grant)
        except (InvalidIdentity, TypeError):
            logger.warning("The proof of a retired key of %s is damaged, and is left out.", current.aid)
    return grants


def switch(db: Connection, signer: Signer, spare: Signer | None) -> None:
    """Retire the current proof for the signer's. `spare` is the same key, with a proof for later."""
    if spare:
        keys_sql.rotate(db, spare)
    keys_sql.rotate(db, signer)
