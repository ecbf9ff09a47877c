"""What each agent keeps published, besides its endpoint.

It follows the agent from network to network, except that what was published under a network key stays there.
"""

from sqlite3 import Connection

from a2al._net.networks_sql import PRESENT_KEY
from a2al.core.dht.publisher import RecordSpec
from a2al.core.identity.aid import AID


def load(db: Connection, agent: AID) -> list[RecordSpec]:
    """One that was published under the present key takes the place of one that was published under none."""
    rows = db.execute(
        "SELECT key, type, payload, until FROM checked_drafts "
        f"WHERE agent = ? AND key_id IN (x'', {PRESENT_KEY}) ORDER BY key_id, rowid",
        [bytes(agent)],
    )
    drafts = (RecordSpec(*row) for row in rows)
    return list({(draft.key, draft.slot): draft for draft in drafts}.values())


def save(db: Connection, agent: AID, draft: RecordSpec, spent_before: float) -> None:
    # A withdrawal under a key stays for as long as it hides what was published under none.
    db.execute(
        "DELETE FROM drafts AS spent WHERE agent = ?1 AND until < ?2 AND NOT EXISTS (SELECT 1 FROM drafts "
        "WHERE agent = ?1 AND key = spent.key AND slot = spent.slot AND key_id = x'' AND until IS NULL)",
        [bytes(agent), spent_before],
    )
    row = [bytes(agent), draft.key, draft.slot, draft.type, draft.payload, draft.until]
    db.execute(f"INSERT OR REPLACE INTO drafts VALUES (?, ?, ?, ?, ?, ?, {PRESENT_KEY})", row)
