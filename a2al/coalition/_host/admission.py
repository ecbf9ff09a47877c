"""Deciding who gets a seat, by a code or an invitation. The draft calls this the door.

A refusal spends nothing, and names no member.
"""

import hmac
import math
from collections import Counter
from sqlite3 import Connection

import anyio
from attrs import evolve, frozen

from a2al import AID
from a2al._db.database import Store
from a2al.coalition import _storage as storage
from a2al.coalition._host.sequencer import Sequencer
from a2al.coalition._rules import cards, values
from a2al.coalition._rules.state import Stage, require
from a2al.coalition._rules.values import Json
from a2al.coalition._storage import HELD_S, AssignedSeat
from a2al.coalition._wire import as_code, fingerprint
from a2al.core.bounded import RateLimiter

INVITATION_PREFIX = "inv_"

_NOT_ADMITTED = "This code or invitation is unknown or used, or the coalition takes no more members."


@frozen
class JoinRequest:
    """A request for a seat. `caller` is the AID that has brought the card, if it came over A2AL."""

    card_url: str
    card: Json
    label: str | None
    role: str | None
    caller: AID | None


class SeatAdmission:
    """Gives out a coalition's seats, and finds the seat that a token stands for.

    `code` is what anyone may join with, and `sizes` has the number of seats in each role.
    """

    def __init__(
        self,
        sequencer: Sequencer,
        store: Store,
        seats: list[AssignedSeat],
        code: str | None,
        sizes: dict[str, int],
    ) -> None:
        self.code = code
        self.sizes = sizes
        self._sequencer = sequencer
        self._store = store
        self._log_state = sequencer.chain.log_state
        self._seats = {seat.token_hash: seat for seat in seats}
        self._try_limiter = RateLimiter(per_s=10 / 60, burst=10)
        self._code_limiter = RateLimiter(per_s=30 / 60, burst=30)

    def resize(self, sizes: dict[str, int]) -> None:
        self.sizes = dict(sizes)

    def seats(self) -> list[AssignedSeat]:
        return list(self._seats.values())

    def labels(self) -> dict[str, str]:
        """The names that members who have joined gave themselves, by participant."""
        return {
            seat.participant: seat.label
            for seat in self._seats.values()
            if seat.label and not seat.held_until
        }

    def seat_of(self, token: str) -> AssignedSeat | None:
        seat = self._seats.get(fingerprint(token))
        return seat if seat and seat.is_live(anyio.current_time()) else None

    def count_try(self, source: str) -> None:
        """Count a try at a code or an invitation, and raise `Refused` if this source makes too many."""
        require(
            self._try_limiter.try_acquire(source, anyio.current_time()),
            "Too many tries. Wait a minute.",
            "rate_limited",
        )

    def preview(self, code: str) -> Json:
        """What anyone who has the code is shown before joining."""
        self._check_code(code)
        taken = Counter(seat.role for seat in self._taken())
        return {
            "goal": self._log_state.charter.goal,
            "place": None,
            "closes_at": self._log_state.closes,
            "seats": sum(self.sizes.values()),
            "filled": taken.total(),
            "roles": [
                {"id": role, "label": role, "open": max(size - taken[role], 0)}
                for role, size in self.sizes.items()
            ],
        }

    async def admit(self, code: str, join_request: JoinRequest) -> tuple[AssignedSeat, str]:
        """Give a seat for a code, and return it with its token."""
        async with self._sequencer.lock.take():
            self._check_code(code)
            return await self._reserve(join_request, None)

    async def redeem(self, invitation: str, join_request: JoinRequest) -> tuple[AssignedSeat, str]:
        """Give a seat for an invitation, which is spent for as long as that seat is held."""
        digest = fingerprint(invitation)
        query = "SELECT role FROM checked_invitations WHERE hash = ?"
        async with self._sequencer.lock.take():
            row = await self._store.run(lambda db: db.execute(query, (digest,)).fetchone(), on_loop=True)
            now = anyio.current_time()
            others = self._seats.values()
            users = {seat.card_url for seat in others if seat.invitation_hash == digest and seat.is_live(now)}
            require(row and users <= {join_request.card_url} and self._is_open(), _NOT_ADMITTED, "door_shut")
            [role] = row
            return await self._reserve(
                evolve(join_request, role=role or join_request.role), digest, is_fixed=bool(role)
            )

    async def release(self, seat: AssignedSeat) -> None:
        """Free a seat that has not joined, and its invitation."""

        def forget() -> None:
            self._seats.pop(seat.token_hash).held_until = -math.inf

        async with self._sequencer.lock.take():
            if seat.held_until is not None and seat.token_hash in self._seats:
                query = "DELETE FROM seats WHERE number = ?"
                await self._store.run(lambda db: db.execute(query, (seat.number,)), forget, on_loop=True)

    async def invite(self, role: str | None) -> str:
        require(self._is_open(), "The coalition takes no more members.", "door_shut")
        secret = INVITATION_PREFIX + self._sequencer.environment.random.randbytes(32).hex()
        await self._store.run(
            lambda db: db.execute("INSERT INTO invitations VALUES (?, ?)", (fingerprint(secret), role))
        )
        return secret

    async def set_code(self, code: str | None) -> None:
        def remember() -> None:
            self.code = code

        await self._store.run(lambda db: storage.save(db, code=code), remember)

    def _is_open(self) -> bool:
        now = max(self._sequencer.time.now(), self._sequencer.time.earliest())
        return self._log_state.stage <= Stage.GATHER and now <= self._log_state.charter.deadline

    def _check_code(self, code: str) -> None:
        is_right = self.code and hmac.compare_digest(as_code(code) or "", self.code)
        require(is_right and self._is_open(), _NOT_ADMITTED, "door_shut")
        require(
            self._code_limiter.try_acquire(self.code, anyio.current_time()),
            "Too many tries. Wait a minute.",
            "rate_limited",
        )

    def _taken(self) -> list[AssignedSeat]:
        """The seats of present members, and those that are still reserved."""
        now = anyio.current_time()
        seats = self._seats.values()
        return [
            seat
            for seat in seats
            if self._log_state.is_present(seat.participant)
            or (seat.held_until is not None and seat.is_live(now))
        ]

    def _check_card(self, join_request: JoinRequest) -> cards.Card:
        card = cards.read(join_request.card, join_request.card_url, "member", self._sequencer.time.now())
        require(
            join_request.caller in (None, card.aid),
            "The card is not tied to the AID that presents it.",
            "bad_card",
        )
        used = {
            self._sequencer.chain.host.url,
            *(member.card.url for member in self._log_state.participants.values()),
        }
        require(card.url not in used, "This card has joined before, and nobody joins twice.", "bad_card")
        held = [seat.card for seat in self._taken() if seat.card_url == card.url]
        # Anyone can name a URL, whereas an AID has signed for its new key.
        require(
            card.aid or held in ([], [join_request.card]),
            "Another card holds a seat by this URL.",
            "bad_card",
        )
        return card

    def _choose_role(self, join_request: JoinRequest, is_fixed: bool) -> str:
        """The role that is asked for if it has a free seat, or else the first that has."""
        taken = Counter(seat.role for seat in self._taken() if seat.card_url != join_request.card_url)
        free = [role for role, size in self.sizes.items() if taken[role] < size]
        if join_request.role in free:
            return join_request.role
        require(free and not is_fixed, "Every seat is taken.", "full")
        return free[0]

    async def _reserve(
        self, join_request: JoinRequest, invitation: bytes | None, *, is_fixed: bool = False
    ) -> tuple[AssignedSeat, str]:
        """Reserve a seat, and return it with its token.

        A card that asks again before it has joined gets a new seat for its old one. With `is_fixed`, no role
        will do but the one that is asked for.
        """
        now = anyio.current_time()
        card = self._check_card(join_request)
        role = self._choose_role(join_request, is_fixed)
        token = values.to_base64url(self._sequencer.environment.random.randbytes(32))
        seat = AssignedSeat(
            number=0,  # until its row is written
            card_url=card.url,
            card=join_request.card,
            role=role,
            label=join_request.label or "",
            token_hash=fingerprint(token),
            invitation_hash=invitation,
            held_until=now + HELD_S,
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
                self._sequencer.environment.wall() + HELD_S,
                seat.rules,
            )
            cursor = db.execute("INSERT INTO seats VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            seat.number = cursor.lastrowid or 0

        def remember() -> None:
            for one in gone:
                self._seats.pop(one.token_hash).held_until = -math.inf  # for a `join` that is on its way
            self._seats[seat.token_hash] = seat

        await self._store.run(write, remember, on_loop=True)
        return seat, token
