"""The node's agents and their keys."""

from sqlite3 import Connection

from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer, SigningKey


def load(db: Connection) -> dict[str, Signer]:
    rows = db.execute("SELECT name, aid, seed, proof FROM agents ORDER BY rowid")
    return {name: Signer(AID(aid), SigningKey.from_seed(seed), proof) for name, aid, seed, proof in rows}


def add(db: Connection, name: str, signer: Signer) -> None:
    db.execute(
        "INSERT INTO agents VALUES (?, ?, ?, ?)", [bytes(signer.aid), name, signer.key.seed, signer.proof]
    )


def rotate(db: Connection, signer: Signer) -> None:
    """The old key is kept, because peers go on encrypting notes to it."""
    aid = bytes(signer.aid)
    db.execute("INSERT INTO retired_keys SELECT aid, seed, proof FROM agents WHERE aid = ?", [aid])
    db.execute("UPDATE agents SET seed = ?, proof = ? WHERE aid = ?", [signer.key.seed, signer.proof, aid])


def remove(db: Connection, aid: AID) -> None:
    """Everything else that the agent owns goes with it."""
    db.execute("DELETE FROM agents WHERE aid = ?", [bytes(aid)])
