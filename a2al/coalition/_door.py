"""The door: who gets a seat. A refusal spends nothing, and names no member."""

import hmac
import math
import re
from collections import Counter
from random import Random
from sqlite3 import Connection

import anyio
from attrs import evolve, frozen

from a2al import AID
from a2al._db.database import Store
from a2al.coalition import _storage as storage
from a2al.coalition._clerk import Clerk
from a2al.coalition._rules import cards, signing
from a2al.coalition._rules.board import Stage, allow
from a2al.coalition._rules.signing import Json
from a2al.coalition._seats import HELD_S, Seat, fingerprint
from a2al.core.bounded import RateLimiter

INVITATION_PREFIX = "inv_"
_ALPHABET = "ABCDEFGHJKMNPQRSTUVWXYZ23456789"
_SHUT = "This code or invitation is unknown or used, or the coalition takes no more members."


def new_code(random: Random) -> str:
    letters = "".join(random.choices(_ALPHABET, k=7))
    return f"{letters[:3]}-{letters[3:]}"


def as_code(pasted: str) -> str | None:
    """In any case, and with any dash, space or quote in or around it."""
    letters = re.sub(r"[\W_]", "", pasted[:100]).upper()
    return f"{letters[:3]}-{letters[3:]}" if re.fullmatch(f"[{_ALPHABET}]{{7}}", letters) else None


@frozen
class Knock:
    """`caller` is the AID that has brought the card, if it came over A2AL."""

    card_url: str
    card: Json
    label: str | None
    role: str | None
    caller: AID | None


class Door:
    def __init__(
        self, clerk: Clerk, store: Store, seats: list[Seat], code: str | None, sizes: dict[str, int]
    ) -> None:
        self.code = code
        self.sizes = sizes
        self._clerk = clerk
        self._store = store
        self._board = clerk.chain.board
        self._seats = {seat.token_hash: seat for seat in seats}
        self._callers = RateLimiter(per_s=10 / 60, burst=10)
        self._uses = RateLimiter(per_s=30 / 60, burst=30)

    def resize(self, sizes: dict[str, int]) -> None:
        self.sizes = dict(sizes)

    def seats(self) -> list[Seat]:
        return list(self._seats.values())

    def labels(self) -> dict[str, str]:
        return {
            seat.participant: seat.label
            for seat in self._seats.values()
            if seat.label and not seat.held_until
        }

    def seat_of(self, token: str) -> Seat | None:
        seat = self._seats.get(fingerprint(token))
        return seat if seat and seat.is_live(anyio.current_time()) else None

    def count_try(self, source: str) -> None:
        allow(
            self._callers.spend(source, anyio.current_time()),
            "Too many tries. Wait a minute.",
            "rate_limited",
        )

    def preview(self, code: str) -> Json:
        self._check_code(code)
        taken = Counter(seat.role for seat in self._taken())
        return {
            "goal": self._board.charter.goal,
            "place": None,
            "closes_at": self._board.closes,
            "seats": sum(self.sizes.values()),
            "filled": taken.total(),
            "roles": [
                {"id": role, "label": role, "open": max(size - taken[role], 0)}
                for role, size in self.sizes.items()
            ],
        }

    async def admit(self, code: str, knock: Knock) -> tuple[Seat, str]:
        async with self._clerk.turns.take():
            self._check_code(code)
            return await self._seat(knock, None)

    async def redeem(self, invitation: str, knock: Knock) -> tuple[Seat, str]:
        """An invitation is spent for as long as its seat is held."""
        digest, query = fingerprint(invitation), "SELECT role FROM checked_invitations WHERE hash = ?"
        async with self._clerk.turns.take():
            row = await self._store.run(lambda db: db.execute(query, (digest,)).fetchone(), on_loop=True)
            now, others = anyio.current_time(), self._seats.values()
            users = {seat.card_url for seat in others if seat.invitation_hash == digest and seat.is_live(now)}
            allow(row and users <= {knock.card_url} and self._is_open(), _SHUT, "door_shut")
            return await self._seat(evolve(knock, role=row[0] or knock.role), digest, is_fixed=bool(row[0]))

    async def release(self, seat: Seat) -> None:
        """Free a seat that has not joined, and its invitation."""

        def forget() -> None:
            self._seats.pop(seat.token_hash).held_until = -math.inf

        async with self._clerk.turns.take():
            if seat.held_until is not None and seat.token_hash in self._seats:
                query = "DELETE FROM seats WHERE number = ?"
                await self._store.run(lambda db: db.execute(query, (seat.number,)), forget, on_loop=True)

    async def invite(self, role: str | None) -> str:
        allow(self._is_open(), "The coalition takes no more members.", "door_shut")
        secret = INVITATION_PREFIX + self._clerk.environment.random.randbytes(32).hex()
        await self._store.run(
            lambda db: db.execute("INSERT INTO invitations VALUES (?, ?)", (fingerprint(secret), role))
        )
        return secret

    async def set_code(self, code: str | None) -> None:
        await self._store.run(lambda db: storage.save(db, code=code), lambda: setattr(self, "code", code))

    def _is_open(self) -> bool:
        now = max(self._clerk.time.now(), self._clerk.time.earliest())
        return self._board.stage <= Stage.GATHER and now <= self._board.charter.deadline

    def _check_code(self, code: str) -> None:
        is_right = self.code and hmac.compare_digest(as_code(code) or "", self.code)
        allow(is_right and self._is_open(), _SHUT, "door_shut")
        allow(
            self._uses.spend(self.code, anyio.current_time()),
            "Too many tries. Wait a minute.",
            "rate_limited",
        )

    def _taken(self) -> list[Seat]:
        now, seats = anyio.current_time(), self._seats.values()
        return [
            seat
            for seat in seats
            if self._board.is_present(seat.participant) or (seat.held_until is not None and seat.is_live(now))
        ]

    async def _seat(
        self, knock: Knock, invitation: bytes | None, *, is_fixed: bool = False
    ) -> tuple[Seat, str]:
        """A card that knocks again before it has joined gets a new seat for its old one."""
        now = anyio.current_time()
        card = cards.read(knock.card, knock.card_url, "member", self._clerk.time.now())
        allow(
            knock.caller in (None, card.aid), "The card is not tied to the AID that presents it.", "bad_card"
        )
        used = {self._clerk.chain.host.url, *(person.card.url for person in self._board.people.values())}
        allow(card.url not in used, "This card has joined before, and nobody joins twice.", "bad_card")
        held = [seat.card for seat in self._taken() if seat.card_url == card.url]
        # Anyone can name a URL, whereas an AID has signed for its new key.
        allow(card.aid or held in ([], [knock.card]), "Another card holds a seat by this URL.", "bad_card")
        taken = Counter(seat.role for seat in self._taken() if seat.card_url != card.url)
        free = [
            role
            for role, size in self.sizes.items()
            if taken[role] < size and (role == knock.role or not is_fixed)
        ]
        allow(free, "Every seat is taken.", "full")
        token, role = (
            signing.encode(self._clerk.environment.random.randbytes(32)),
            knock.role if knock.role in free else free[0],
        )
        seat = Seat(
            0, card.url, knock.card, role, knock.label or "", fingerprint(token), invitation, now + HELD_S
        )
        gone = [one for one in self._seats.values() if not one.is_live(now) or one.card_url == card.url]

        def write(db: Connection) -> None:
            db.executemany("DELETE FROM seats WHERE number = ?", [(one.number,) for one in gone])
            row = (
                card.url,
                storage.dump(seat.card),
                role,
                seat.label,
                seat.token_hash,
                invitation,
                self._clerk.environment.wall() + HELD_S,
                seat.rules,
            )
            seat.number = (
                db.execute("INSERT INTO seats VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid or 0
            )

        def remember() -> None:
            for one in gone:
                self._seats.pop(one.token_hash).held_until = -math.inf  # for a `join` that is on its way
            self._seats[seat.token_hash] = seat

        await self._store.run(write, remember, on_loop=True)
        return seat, token
