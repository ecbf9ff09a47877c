"""Writing a host's log, and keeping its time.

An event is checked, numbered and on disk before anyone hears of it.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from sqlite3 import Connection

import anyio

from a2al import StorageFailed
from a2al._app_support import canonical_json
from a2al._app_support.agent_internals import Clock
from a2al._base.concurrency import Notifier
from a2al._base.environment import Environment
from a2al._db.database import SerialLock, Store
from a2al.coalition import _storage as storage
from a2al.coalition._errors import Refused
from a2al.coalition._rules import transitions, values
from a2al.coalition._rules.chain import Chain, CheckedEvent
from a2al.coalition._rules.messages import EnvelopeSigner
from a2al.coalition._rules.state import Stage, require
from a2al.coalition._rules.values import Json
from a2al.coalition._storage import AssignedSeat
from a2al.core.bounded import RateLimiter
from a2al.core.dht.clock_check import TOLERANCE_S

RETRY_AFTER_MS = 1000

STEADY_S = 600  # how long the clock must have run without a step, before a member's time confirms it


class Sequencer:
    """The one writer of a host's log. It takes the host's own events and its members', one at a time.

    No event is logged while another task holds `lock`. `changed` is notified after each event.
    """

    def __init__(
        self, chain: Chain, signer: EnvelopeSigner, store: Store, environment: Environment, clock: Clock
    ) -> None:
        self.chain = chain
        self.time = HostTime(chain, clock, environment)
        self.changed = Notifier()
        self.lock = SerialLock(store)
        self.environment = environment
        self._signer = signer
        self._store = store
        self._message_limiter = RateLimiter(per_s=20, burst=200)
        self._ripple_limiter = RateLimiter(per_s=0.1, burst=5)  # since each may undo everybody's work

    def new_id(self) -> str:
        return values.ulid(self.environment.wall(), self.environment.random.randbytes(10))

    async def post(
        self,
        type: str,
        payload: Callable[[], Json],
        also: Callable[[Connection], object] = lambda db: None,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """Log an event of the host's own.

        `payload` is called with the lock held. `also` runs in the event's transaction, and `then` after it.
        """
        async with self.lock.take():
            envelope = self._signer.write(type, payload(), self.new_id())
            await self._commit(self.chain.check(envelope, self._stamp()), also, then)

    async def submit(self, seat: AssignedSeat, given: Json) -> int:
        """Log a member's envelope, and return its `seq`, whether it is logged now or was before.

        If this is cancelled, it may have been logged.
        """
        require(given.get("sender") == seat.card_url, "`sender` is not the token's card.", "sender_mismatch")
        async with self.lock.take():
            if seq := self.chain.repeated(given):
                return seq
            now = anyio.current_time()
            require(self._message_limiter.try_acquire(seat.number, now), "Too many.", "rate_limited")
            if given.get("type") == "coalition.ripple":
                require(self._ripple_limiter.try_acquire(seat.number, now), "Too many.", "rate_limited")
            if id := _event_id(given):
                self.time.handle_member_time(values.ulid_seconds(id))
            is_seated = seat.is_live(now) and given.get("on_behalf_of") == seat.participant
            checked = self.chain.check(given, self._stamp(), seat.card if is_seated else None, seat.role)
            transitions.check_charter_accepted(self.chain.log_state, checked.event)
            await self._commit(checked, seat.save_joined, seat.handle_joined)
            return len(self.chain.records)

    def receipt(self, seq: int) -> Json:
        """Sign for the log up to this event.

        It is made from the log alone, so that a message that is sent again gets the very same receipt.
        """
        logged = self.chain.records[seq - 1]["envelope"]
        head = self.chain.hashes[seq]
        id = values.ulid(values.seconds(logged["ts"]), bytes.fromhex(head))
        payload = {"coalition_id": self._signer.coalition_id, "seq": seq, "head_hash": head}
        return self._signer.write("receipt", payload, id, causation_id=logged["event_id"])

    def error(self, seat: AssignedSeat, given: Json, refusal: Refused) -> Json:
        """Write the signed envelope that tells a member why its message was refused."""
        detail: Json = {} if refusal.code == "duplicate_mismatch" else {"message": str(refusal)}
        if refusal.code == "rate_limited":
            detail["retry_after_ms"] = RETRY_AFTER_MS

        scope = {"audience": "participants", "participants": [seat.participant]}
        return self._signer.write(
            "error",
            {"code": refusal.code, "detail": detail, "ref": _event_id(given)},
            self.new_id(),
            scope=scope,
        )

    async def keep_deadline(self) -> None:
        """Dissolve the coalition when its deadline has passed."""

        def ending() -> Json:
            require(self.time.is_past(state.charter.deadline), "The deadline has been put back.")
            return {"reason": "deadline", "skills_written": []}

        state = self.chain.log_state
        while state.stage is not Stage.DISSOLVE:
            left_s = state.charter.deadline - self.environment.wall()
            # It looks at least once a minute, since the wall clock may be stepped.
            with anyio.move_on_after(min(max(left_s, 1), 60)):
                await self.changed.wait()
            if self.time.is_past(state.charter.deadline):
                with suppress(Refused, StorageFailed):  # to be tried again in a second
                    await self.post("dissolve", ending)

    def _stamp(self) -> str:
        """The date of the next event, in whole milliseconds, which is never before the last one's."""
        milliseconds = max(math.ceil(self.time.now() * 1000), round(self.chain.clock * 1000))
        return canonical_json.timestamp(milliseconds / 1000)

    async def _commit(
        self, checked: CheckedEvent, also: Callable[[Connection], object], then: Callable[[], object]
    ) -> None:
        def write(db: Connection) -> None:
            storage.add_records(db, [checked.record])
            also(db)

        def apply() -> None:
            self.chain.append(checked)
            then()
            self.changed.notify()

        await self._store.run(write, apply, on_loop=True)


def _event_id(given: Json) -> str | None:
    """The id of an envelope that has not been checked, if it is well formed."""
    id = given.get("event_id")
    return id if isinstance(id, str) and values.ULID.fullmatch(id) else None


class HostTime:
    """The time by which a host dates events and lets deadlines pass.

    No event may be dated before the one before it, so a date from a fast clock could never be taken back, and
    nor could what expired by it. This time therefore runs on from the last event by the monotonic clock, and
    follows the wall clock only as far as the node's peers, or else a member, bear that out.
    """

    def __init__(self, chain: Chain, clock: Clock, environment: Environment) -> None:
        self._chain = chain
        self._clock = clock
        self._environment = environment
        self._opened_at = anyio.current_time()
        self._set(chain.clock)

    def now(self) -> float:
        """The time for the next event, which is never before the last one's."""
        wall = self._environment.wall()
        state = self._chain.log_state
        if self._clock.is_confirmed and wall >= self._chain.clock:
            self._set(wall)
        elif self._clock.is_wrong and self._clock.offset_s is not None:
            self._advance(self.earliest())
        for deadline in [state.charter.deadline, *state.undecided.values()]:
            if self._clock.has_passed(deadline) and not self._has_stepped():
                self._advance(wall)
        time = self._running()
        if self.earliest() <= state.charter.deadline:  # a log that is dated ahead waits for the true end
            time = min(time, state.charter.deadline)
        return max(time, self._chain.clock)

    def earliest(self) -> float:
        """The wall time, or the peers' if that is earlier. It will do to refuse by, but not to expire by."""
        return min(self._environment.wall(), self._clock.best_guess())

    def latest(self) -> float:
        """The latest that it may be, from which a new deadline is counted so that it is never too short."""
        return max(self.now(), self._clock.best_guess())

    def is_past(self, deadline: float) -> bool:
        return min(self.now(), self.earliest()) > deadline

    def handle_member_time(self, wall: float) -> None:
        """A member has dated a message. It is the only second opinion of a host that has no peers."""
        reading = self._clock.read()
        agrees = abs(wall - reading.wall) <= TOLERANCE_S
        if agrees and reading.steady_s >= STEADY_S and not self._clock.is_wrong:
            self._advance(reading.wall)

    def _has_stepped(self) -> bool:
        """Whether the wall clock has stepped since the opening. It may have landed just before a deadline."""
        open_s = anyio.current_time() - self._opened_at
        return self._clock.read().steady_s < open_s

    def _running(self) -> float:
        return self._time + anyio.current_time() - self._set_at

    def _set(self, time: float) -> None:
        self._time = time
        self._set_at = anyio.current_time()

    def _advance(self, time: float) -> None:
        self._set(max(time, self._running()))
