"""The SQL of what each agent keeps published, besides its endpoint. Each row of `drafts` is a `RecordSpec`.

It follows the agent from network to network, except that what was published under a network key stays there.
"""

from sqlite3 import Connection

from a2al._net.node_state_sql import PRESENT_KEY
from a2al.core.dht.publisher import RecordSpec
from a2al.core.identity.aid import AID


def load(db: Connection, agent: AID) -> list[RecordSpec]:
    """Read an agent's specs. One published under the present network key hides one published under none."""
    rows = db.execute(
        "SELECT key, type, payload, until FROM checked_drafts "
        f"WHERE agent = ? AND key_id IN (x'', {PRESENT_KEY}) ORDER BY key_id, rowid",
        [bytes(agent)],
    )
    specs = (RecordSpec(key, type, payload, until) for key, type, payload, until in rows)
    return list({(spec.key, spec.slot): spec for spec in specs}.values())


def save(db: Connection, agent: AID, spec: RecordSpec, expired_before: float) -> None:
    """Save a spec in its slot, and delete the agent's specs whose `until` is before this time."""
    # A withdrawal under a key stays for as long as it hides what was published under none.
    db.execute(
        "DELETE FROM drafts AS spent WHERE agent = ?1 AND until < ?2 AND NOT EXISTS (SELECT 1 FROM drafts "
        "WHERE agent = ?1 AND key = spent.key AND slot = spent.slot AND key_id = x'' AND until IS NULL)",
        [bytes(agent), expired_before],
    )
    row = [bytes(agent), spec.key, spec.slot, spec.type, spec.payload, spec.until]
    db.execute(f"INSERT OR REPLACE INTO drafts VALUES (?, ?, ?, ?, ?, ?, {PRESENT_KEY})", row)
