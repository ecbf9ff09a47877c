"""Quotes that are open. One that is taken up becomes a task, which keeps its terms."""

from sqlite3 import Connection

from attrs import astuple, frozen

from a2al.tasks._errors import Refused

BINDING_S = 15 * 60
FOR_ONE_MAX = 256
IN_ALL_MAX = 100_000
SWEPT_AT_ONCE = 16


@frozen
class Deal:
    """`caller` and `payer` are None where anyone who has the id may be that. `requirement` is x402's."""

    quote_id: str
    service: str
    input_hash: str
    caller: str | None
    payer: str | None
    price: str
    requirement: str | None

    @property
    def is_free(self) -> bool:
        return self.price == "0"

    @property
    def identities(self) -> list[str]:
        """A new AID costs nothing, so a wallet has one quota under all that it uses."""
        return [*filter(None, [self.caller, self.payer and f"wallet:{self.payer}"])]


def add(db: Connection, now: float, deal: Deal, source: str) -> None:
    """Asking costs nothing, so where others may have used up the room, a paid quote replaces an old one."""
    sweep = "DELETE FROM quotes WHERE id IN (SELECT id FROM quotes WHERE expires_at <= ? LIMIT ?)"
    db.execute(sweep, (now, SWEPT_AT_ONCE))
    query = (
        "SELECT count(*), (SELECT quotes FROM shop) FROM quotes "
        "WHERE source = ? AND expires_at > ? AND (price = '0') = ?"
    )
    for_one, in_all = db.execute(query, (source, now, deal.is_free)).fetchone()
    if (for_one >= FOR_ONE_MAX and deal.caller) or (in_all >= IN_ALL_MAX and deal.is_free):
        raise Refused("Too many quotes are open. Use one, or wait for one to expire.", "too_many_quotes", 429)
    if for_one >= FOR_ONE_MAX:  # of an IP address, which many buyers may share
        oldest = "SELECT id FROM quotes WHERE source = ? AND expires_at > ? ORDER BY expires_at LIMIT 1"
        db.execute(f"DELETE FROM quotes WHERE id = ({oldest})", (source, now))
    elif in_all >= IN_ALL_MAX:
        oldest = "SELECT id FROM quotes ORDER BY price != '0', expires_at LIMIT 1"
        db.execute(f"DELETE FROM quotes WHERE id = ({oldest})")
    db.execute(
        "INSERT INTO quotes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", (*astuple(deal), now + BINDING_S, source)
    )


def find(db: Connection, now: float, id: str) -> Deal:
    row = db.execute("SELECT * FROM checked_quotes WHERE id = ? AND expires_at > ?", (id, now)).fetchone()
    if not row:
        raise Refused("There is no such quote, or its 15 minutes are over. Ask again.", "quote_expired", 410)
    return Deal(*row[:-2])


def remove(db: Connection, id: str) -> None:
    db.execute("DELETE FROM quotes WHERE id = ?", (id,))
