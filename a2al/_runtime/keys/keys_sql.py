"""The node's agents and their keys."""

from sqlite3 import Connection

from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import verify_proof
from a2al.core.identity.keys import Signer, SigningKey

RETIRED_KEYS_TRIED = 64


def load(db: Connection) -> dict[str, Signer]:
    rows = db.execute("SELECT name, aid, seed, proof FROM agents ORDER BY rowid")
    return {name: Signer(AID(aid), SigningKey.from_seed(seed), proof) for name, aid, seed, proof in rows}


def find_unsound(db: Connection) -> str | None:
    """The name of an agent whose AID, key and proof do not agree."""
    for name, signer in load(db).items():
        grant = verify_proof(signer.proof)
        if (grant.aid, grant.key) != (signer.aid, signer.key.public):
            return name
    return None


def add(db: Connection, name: str, signer: Signer) -> None:
    db.execute(
        "INSERT INTO agents VALUES (?, ?, ?, ?)", [bytes(signer.aid), name, signer.key.seed, signer.proof]
    )


def rotate(db: Connection, signer: Signer) -> None:
    """The old key is kept, because peers go on encrypting notes to it."""
    aid = bytes(signer.aid)
    db.execute("INSERT INTO retired_keys SELECT aid, seed, proof FROM agents WHERE aid = ?", [aid])
    db.execute("UPDATE agents SET seed = ?, proof = ? WHERE aid = ?", [signer.key.seed, signer.proof, aid])


def retired_keys(db: Connection, aid: AID) -> list[SigningKey]:
    """The latest first."""
    query = (
        "SELECT seed FROM checked_retired_keys WHERE agent = ? GROUP BY seed ORDER BY max(rowid) DESC LIMIT ?"
    )
    return [SigningKey.from_seed(seed) for (seed,) in db.execute(query, [bytes(aid), RETIRED_KEYS_TRIED])]


def remove(db: Connection, aid: AID) -> None:
    """Everything else that the agent owns goes with it."""
    db.execute("DELETE FROM agents WHERE aid = ?", [bytes(aid)])
