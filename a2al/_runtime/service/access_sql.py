"""Each agent's access rules.

On a private network `ANYONE` means its members, so that rule holds only under the key that it was made under.
"""

from sqlite3 import Connection

from a2al._net.networks_sql import PRESENT_KEY
from a2al.core.access import Policy
from a2al.core.identity.aid import AID


def load(db: Connection, agent: AID) -> Policy:
    row = db.execute(
        f"SELECT anyone AND key_id IN (x'', {PRESENT_KEY}), token_hash, enrol FROM checked_access "
        "WHERE agent = ?",
        [bytes(agent)],
    ).fetchone()
    anyone, token_hash, enrol = row or (False, b"", False)
    peers = db.execute(
        "SELECT peer, allowed FROM checked_access_peers WHERE agent = ?", [bytes(agent)]
    ).fetchall()
    allowed = frozenset(AID(peer) for peer, is_allowed in peers if is_allowed)
    denied = frozenset(AID(peer) for peer, is_allowed in peers if not is_allowed)
    return Policy(bool(anyone), allowed, denied, token_hash, bool(enrol))


def save(db: Connection, agent: AID, old: Policy, new: Policy) -> None:
    aid = bytes(agent)
    db.execute("INSERT OR IGNORE INTO access VALUES (?, 0, x'', 0, x'')", [aid])
    db.execute(
        "UPDATE access SET token_hash = ?, enrol = ? WHERE agent = ?", [new.token_hash, new.enrol, aid]
    )
    if new.anyone != old.anyone:
        db.execute(f"UPDATE access SET anyone = ?, key_id = {PRESENT_KEY} WHERE agent = ?", [new.anyone, aid])
    for peer in (old.allowed ^ new.allowed) | (old.denied ^ new.denied):
        db.execute("DELETE FROM access_peers WHERE agent = ? AND peer = ?", [aid, bytes(peer)])
        if peer in new.allowed or peer in new.denied:
            db.execute("INSERT INTO access_peers VALUES (?, ?, ?)", [aid, bytes(peer), peer in new.allowed])
