"""What the node remembers of the network: its own key and port, its peers, and what it holds for others."""

from collections.abc import Iterable, Mapping
from sqlite3 import Connection

from attrs import frozen

from a2al._net import networks_sql
from a2al._net.networks_sql import PRESENT
from a2al._runtime import clock_sql
from a2al.core.addresses import Scope
from a2al.core.dht.messages import Contact
from a2al.core.dht.outputs import StoredRecord
from a2al.core.dht.records import Record, Verified
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, read_proof
from a2al.core.identity.keys import Signer
from a2al.core.identity.verifier import AIDS_REMEMBERED

PEERS_MAX = 64


@frozen
class Remembered:
    node: Signer
    entered: networks_sql.Entered
    holdings: list[StoredRecord]
    latest_proofs: list[tuple[AID, int]]
    unchecked_since: float | None


def load(db: Connection, fresh_seed: bytes, bootstrap: list[str], key_id: bytes, wall: float) -> Remembered:
    """Enter the network of these seeds and this key, and give what is remembered of it."""
    db.execute("INSERT OR IGNORE INTO node (id, seed) VALUES (1, ?)", [fresh_seed])
    entered = networks_sql.enter(db, bootstrap, key_id, wall)
    [seed] = db.execute("SELECT seed FROM node").fetchone()
    holdings = db.execute(
        f"SELECT key, record, informant, origin, until FROM holdings WHERE network = {PRESENT} ORDER BY rowid"
    )
    proofs = db.execute("SELECT aid, issued_at FROM latest_proofs ORDER BY rowid")
    return Remembered(
        Signer.from_seed(seed),
        entered,
        [held for row in holdings if (held := _holding(*row))],
        [(AID(aid), issued_at) for aid, issued_at in proofs],
        clock_sql.unchecked_since(db),
    )


def save_peers(db: Connection, peers: Iterable[Contact]) -> None:
    rows = [(*peer.address, bytes(peer.aid)) for peer in peers]
    db.executemany(f"INSERT OR REPLACE INTO peers VALUES (?, ?, {PRESENT}, ?)", rows)
    _keep_latest(db, "peers", PEERS_MAX, f"network = {PRESENT}")


def save_holdings(db: Connection, changes: Mapping[tuple[bytes, bytes], StoredRecord | None]) -> None:
    for (key, slot), held in changes.items():
        if held is None:
            db.execute(
                f"DELETE FROM holdings WHERE key = ? AND slot = ? AND network = {PRESENT}", [key, slot]
            )
        else:
            row = [key, slot, held.verified.record.encode(), held.informant, held.origin, held.until]
            db.execute(f"INSERT OR REPLACE INTO holdings VALUES (?, ?, ?, ?, ?, ?, {PRESENT})", row)


def save_latest_proofs(db: Connection, issued: Mapping[AID, int]) -> None:
    if issued:
        rows = [(bytes(aid), issued_at) for aid, issued_at in issued.items()]
        db.executemany("INSERT OR REPLACE INTO latest_proofs VALUES (?, ?)", rows)
        _keep_latest(db, "latest_proofs", AIDS_REMEMBERED)


def _keep_latest(db: Connection, table: str, count: int, among: str = "TRUE") -> None:
    cut = f"SELECT rowid FROM {table} WHERE {among} ORDER BY rowid DESC LIMIT 1 OFFSET ?"
    db.execute(f"DELETE FROM {table} WHERE {among} AND rowid <= ({cut})", [count])


def _holding(key: bytes, encoded: bytes, informant: int, origin: str, until: int) -> StoredRecord | None:
    """None if it is damaged. It is only a copy, which its author renews."""
    try:
        record = Record.decode(encoded)  # it was verified before it was saved
        grant = read_proof(record.proof) if record.proof else Delegation(record.aid, record.signing_key, 0)
        return StoredRecord(Verified(key, record, grant), Scope(informant), origin, until)
    except (ValueError, TypeError):
        return None
