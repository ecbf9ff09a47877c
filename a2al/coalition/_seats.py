"""A place that the door has given: held for five minutes, and for good once its `join` is logged."""

import hashlib
import json
from sqlite3 import Connection

import anyio
from attrs import define, field

from a2al._runtime.clock import Clock
from a2al.coalition._rules.messages import RULES
from a2al.coalition._rules.signing import Json

HELD_S = 300
LABEL_CHARACTERS_MAX = 64


@define
class Seat:
    """A member's place. `held_until` is by the monotonic clock, and None once the member has joined.

    `rules` are those by which it last read the log.
    """

    number: int
    card_url: str
    card: Json = field(repr=False)
    role: str
    label: str
    token_hash: bytes = field(repr=False)
    invitation_hash: bytes | None = field(repr=False)
    held_until: float | None
    rules: int = RULES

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
    """Their `held_until` is the wall time that was stored, until `resume`."""
    return [
        Seat(number, url, json.loads(card), *rest)
        for number, url, card, *rest in db.execute("SELECT * FROM seats")
    ]


def resume(seats: list[Seat], clock: Clock) -> None:
    """Go on holding the seats of an earlier run: for their whole time again, if the clock is in doubt."""
    for seat in seats:
        if seat.held_until is not None:
            seat.held_until = anyio.current_time() + clock.read().remaining_s(seat.held_until, HELD_S)


def fingerprint(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
