"""What each agent keeps published, besides its endpoint."""

from sqlite3 import Connection

from a2al.core.dht.publisher import Draft
from a2al.core.identity.aid import AID


def load(db: Connection, agent: AID) -> list[Draft]:
    rows = db.execute(
        "SELECT key, type, payload, until FROM checked_drafts WHERE agent = ? ORDER BY rowid", [bytes(agent)]
    )
    return [Draft(*row) for row in rows]


def save(db: Connection, agent: AID, draft: Draft, spent_before: float) -> None:
    db.execute("DELETE FROM drafts WHERE agent = ? AND until < ?", [bytes(agent), spent_before])
    row = [bytes(agent), draft.key, draft.slot, draft.type, draft.payload, draft.until]
    db.execute("INSERT OR REPLACE INTO drafts VALUES (?, ?, ?, ?, ?, ?)", row)
