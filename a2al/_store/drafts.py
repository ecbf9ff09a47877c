"""What each agent keeps published, besides its endpoint.

It follows the agent from network to network, except that what was published under a network key stays there.
"""

from sqlite3 import Connection

from a2al._store.networks import PRESENT_KEY
from a2al.core.dht.publisher import Draft
from a2al.core.identity.aid import AID


def load(db: Connection, agent: AID) -> list[Draft]:
    rows = db.execute(
        "SELECT key, type, payload, until FROM checked_drafts "
        f"WHERE agent = ? AND key_id IN (x'', {PRESENT_KEY}) ORDER BY rowid",
        [bytes(agent)],
    )
    return [Draft(*row) for row in rows]


def save(db: Connection, agent: AID, draft: Draft, spent_before: float) -> None:
    db.execute("DELETE FROM drafts WHERE agent = ? AND until < ?", [bytes(agent), spent_before])
    row = [bytes(agent), draft.key, draft.slot, draft.type, draft.payload, draft.until]
    db.execute(f"INSERT OR REPLACE INTO drafts VALUES (?, ?, ?, ?, ?, ?, {PRESENT_KEY})", row)
