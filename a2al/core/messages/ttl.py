"""How a letter's time to live is written, and how its recipient reads it.

A sealed letter may wait for days, so it has its whole `ttl_ms` and a date by the network's clock. A letter on
a stream has the time that it has left, and the date that this gives by its sender's clock.
"""

import math

from attrs import evolve, frozen

from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.messages.deadlines import Deadline, Moment
from a2al.core.messages.letters import Batch, Letter

SENDERS_MAX = 1024  # whose clocks are remembered
# A batch that seems to have been on its way for a tenth of a `ttl` is asked for again, within these bounds.
DELAY_DOUBTED_MIN_S = 0.5
DELAY_DOUBTED_MAX_S = 10.0


def for_sealing(letter: Letter, deadline: Deadline, now: Moment) -> Letter:
    return _with(letter, deadline.best_date(now), deadline.ttl_s)


def for_stream(letter: Letter, deadline: Deadline, now: Moment) -> Letter:
    remaining_s = max(deadline.as_of(now).remaining_s(now), 0)
    return _with(letter, now.wall + remaining_s, remaining_s)


def read_deadline(letter: Letter, now: Moment, *, is_sealed: bool) -> Deadline:
    """A letter that is not sealed must have been through `TransitTimer.redate`."""
    date = letter.expires_at_ms / 1000
    if is_sealed:
        return Deadline.on(date, letter.ttl_ms / 1000, now)
    return Deadline.after(min(date - now.wall, letter.ttl_ms / 1000), now)


@frozen
class _SenderClock:
    """How far a sender's clock is known to be behind ours, and what became of its last batch."""

    behind_s: float
    received_at: float
    was_refused: bool


class TransitTimer:
    """Tells how long each batch on a stream has been on its way, which is long if our loop was blocked.

    Dates cannot tell a delay from a clock that is behind ours. But a sender writes a batch only after the
    last was answered, which bounds the delay. So a batch that looks late is asked for once more.
    """

    def __init__(self) -> None:
        self._senders: LruCache[AID, _SenderClock] = LruCache(SENDERS_MAX)

    def redate(self, sender: AID, batch: Batch, wall: float, mono: float) -> Batch | None:
        """Date a batch's deadlines by our clock. Return None if its letters should be sent again."""
        timed = [letter for letter in batch.letters if letter.expires_at_ms]
        if not timed:
            return batch
        lag_s = wall - (timed[0].expires_at_ms - timed[0].ttl_ms) / 1000
        last = self._senders.get(sender)
        behind_s = min(max(last.behind_s, lag_s - (mono - last.received_at)) if last else 0, lag_s)
        shortest_s = min(letter.ttl_ms for letter in timed) / 1000
        doubted_s = min(max(shortest_s / 10, DELAY_DOUBTED_MIN_S), DELAY_DOUBTED_MAX_S)
        is_refused = lag_s - behind_s > doubted_s and not (last and last.was_refused)
        self._senders.put(sender, _SenderClock(behind_s, mono, is_refused))
        if is_refused:
            return None
        sent_at = wall - (lag_s - behind_s)
        letters = [
            _with(one, sent_at + one.ttl_ms / 1000, one.ttl_ms / 1000) if one.expires_at_ms else one
            for one in batch.letters
        ]
        return evolve(batch, letters=tuple(letters))


def _with(letter: Letter, date: float, ttl_s: float) -> Letter:
    return evolve(
        letter, expires_at_ms=max(math.floor(date * 1000), 1), ttl_ms=max(math.floor(ttl_s * 1000), 0)
    )
