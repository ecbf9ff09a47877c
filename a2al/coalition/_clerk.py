"""The host's one writer. An event is checked, numbered and on disk before anyone hears of it."""

import math
from collections.abc import Callable
from contextlib import suppress
from sqlite3 import Connection

import anyio

from a2al import StorageFailed
from a2al._app_support import canonical_json as documents
from a2al._base.concurrency import Notifier
from a2al._base.environment import Environment
from a2al._db.database import SerialLock, Store
from a2al._runtime.clock import Clock
from a2al.coalition import _storage as storage
from a2al.coalition._errors import Refused
from a2al.coalition._rules import shapes, working
from a2al.coalition._rules.board import Stage, allow
from a2al.coalition._rules.chain import Chain, Passed
from a2al.coalition._rules.messages import Voice
from a2al.coalition._rules.signing import Json
from a2al.coalition._seats import Seat
from a2al.coalition._timing import HostTime
from a2al.core.bounded import RateLimiter

RETRY_AFTER_MS = 1000


class Clerk:
    def __init__(
        self, chain: Chain, voice: Voice, store: Store, environment: Environment, clock: Clock
    ) -> None:
        self.chain = chain
        self.time = HostTime(chain, clock, environment)
        self.changed = Notifier()
        self.turns = SerialLock(store)
        self.environment = environment
        self._voice = voice
        self._store = store
        self._messages = RateLimiter(per_s=20, burst=200)
        self._ripples = RateLimiter(per_s=0.1, burst=5)  # since each may undo everybody's work

    def new_id(self) -> str:
        return shapes.ulid(self.environment.wall(), self.environment.random.randbytes(10))

    async def post(
        self,
        type: str,
        payload: Callable[[], Json],
        also: Callable[[Connection], object] = lambda db: None,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """Log an event of the host's own. `payload` is called in its turn, and `also` joins its commit."""
        async with self.turns.take():
            envelope = self._voice.write(type, payload(), self.new_id())
            await self._commit(self.chain.check(envelope, self._stamp()), also, then)

    async def submit(self, seat: Seat, given: Json) -> int:
        """The event's `seq`, whether it is logged now or was before. If cancelled, it may have been."""
        allow(given.get("sender") == seat.card_url, "`sender` is not the token's card.", "sender_mismatch")
        async with self.turns.take():
            if seq := self.chain.repeated(given):
                return seq
            now, is_ripple = anyio.current_time(), given.get("type") == "coalition.ripple"
            is_in_time = self._messages.spend(seat.number, now)
            allow(
                is_in_time and (not is_ripple or self._ripples.spend(seat.number, now)),
                "Too many.",
                "rate_limited",
            )
            if isinstance(id := given.get("event_id"), str) and shapes.ULID.fullmatch(id):
                self.time.handle_member_time(shapes.ulid_seconds(id))
            is_seated = seat.is_live(now) and given.get("on_behalf_of") == seat.participant
            passed = self.chain.check(given, self._stamp(), seat.card if is_seated else None, seat.role)
            working.check_standing(self.chain.board, passed.event)
            await self._commit(passed, seat.keep, seat.handle_kept)
            return len(self.chain.records)

    def receipt(self, seq: int) -> Json:
        """Made from the log alone, so that a message sent again gets the very same one."""
        logged, head = self.chain.records[seq - 1]["envelope"], self.chain.hashes[seq]
        id = shapes.ulid(shapes.seconds(logged["ts"]), bytes.fromhex(head))
        payload = {"coalition_id": self._voice.coalition_id, "seq": seq, "head_hash": head}
        return self._voice.write("receipt", payload, id, causation_id=logged["event_id"])

    def error(self, seat: Seat, given: Json, refusal: Refused) -> Json:
        detail: Json = {} if refusal.code == "duplicate_mismatch" else {"message": str(refusal)}
        if refusal.code == "rate_limited":
            detail["retry_after_ms"] = RETRY_AFTER_MS
        ref = id if isinstance(id := given.get("event_id"), str) and shapes.ULID.fullmatch(id) else None
        scope = {"audience": "participants", "participants": [seat.participant]}
        return self._voice.write(
            "error", {"code": refusal.code, "detail": detail, "ref": ref}, self.new_id(), scope=scope
        )

    async def keep_deadline(self) -> None:
        def ending() -> Json:
            allow(self.time.is_past(board.charter.deadline), "The deadline has been put back.")
            return {"reason": "deadline", "skills_written": []}

        board = self.chain.board
        while board.stage is not Stage.DISSOLVE:
            left_s = board.charter.deadline - self.environment.wall()
            with anyio.move_on_after(min(max(left_s, 1), 60)):
                await self.changed.wait()
            if self.time.is_past(board.charter.deadline):
                with suppress(Refused, StorageFailed):  # to be tried again in a second
                    await self.post("dissolve", ending)

    def _stamp(self) -> str:
        return documents.timestamp(
            max(math.ceil(self.time.now() * 1000), round(self.chain.clock * 1000)) / 1000
        )

    async def _commit(
        self, passed: Passed, also: Callable[[Connection], object], then: Callable[[], object]
    ) -> None:
        def write(db: Connection) -> None:
            storage.add_records(db, [passed.record])
            also(db)

        def apply() -> None:
            self.chain.append(passed)
            then()
            self.changed.notify()

        await self._store.run(write, apply, on_loop=True)
