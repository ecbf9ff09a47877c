"""A place that the door has given: held for five minutes, and for good once its `join` is logged."""

import hashlib
import json
from sqlite3 import Connection

from attrs import define, field

from a2al.coalition._rules.signing import Json


@define
class Seat:
    number: int
    card_url: str
    card: Json = field(repr=False)
    role: str
    label: str
    token_hash: bytes = field(repr=False)
    invitation_hash: bytes | None = field(repr=False)
    held_until: float | None

    @property
    def participant(self) -> str:
        return f"p{self.number}"

    def is_live(self, now: float) -> bool:
        return self.held_until is None or now <= self.held_until

    def keep(self, db: Connection) -> None:
        if self.held_until is not None:
            db.execute("UPDATE seats SET held_until = NULL WHERE number = ?", (self.number,))

    def handle_kept(self) -> None:
        self.held_until = None


def load(db: Connection) -> list[Seat]:
    return [
        Seat(number, url, json.loads(card), *rest)
        for number, url, card, *rest in db.execute("SELECT * FROM seats")
    ]


def fingerprint(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
