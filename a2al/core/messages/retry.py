"""The machine that says when to try one peer directly, and when to leave its letters with holders.

Every delay between two attempts to deliver a letter is decided here, in `RetryScheduler._back_off`.
"""

import math
from enum import Enum, auto
from random import Random

from attrs import define, frozen

from a2al.core.backoff import Backoff
from a2al.core.machine import Instant, Machine

HEAD_START_S = 0.6  # that a direct attempt gets, before holders are used as well
PROGRESS_GRACE_S = 3.0  # the same, after a batch was seen to be getting through
DIRECT_BACKOFF = Backoff(first_s=0.5, max_s=300.0)
HOLDERS_BACKOFF = Backoff(first_s=4.0, max_s=1800.0)
PEER_FULL_DELAY_MAX_S = 15.0  # takes the place of `max_s` while the peer's inbox is full
STORED_DELAY_MAX_S = 3600.0  # and this one, while mailboxes have every letter

# A pull is a letter that asks a contact for what it has waiting. While only that is to be sent, both methods
# use these instead.
PULL_DELAY_FIRST_S = 300.0
PULL_DELAY_MAX_S = 6 * 3600.0
PULL_DELAY_FACTOR = 16


class DeliveryMethod(Enum):
    """One of the two ways to get letters to a peer. As an output, it says to start an attempt in that way."""

    DIRECT = auto()
    HOLDERS = auto()


@frozen
class CheckProgress:
    """An output that asks whether the direct attempt is getting through. Answer it, and drain again."""


class RetryNeed(Enum):
    """How much the peer depends on our trying again."""

    DELIVERY = auto()  # some letter may reach it in no other way
    STORED = auto()  # mailboxes have every letter, and keep them until it wakes and sends its receipts
    PULL = auto()  # we have only to say that we are back, and a peer that wakes says the same to us


@define
class _Attempts:
    """The timer of one delivery method. `delay_s` is the last delay, or 0 if it is to start afresh."""

    backoff: Backoff
    delay_s: float = 0.0
    next_at: float = math.inf
    not_before: float = -math.inf
    is_running: bool = False


class RetryScheduler(Machine[DeliveryMethod | CheckProgress]):
    """Schedules the attempts to deliver what waits for one peer.

    Start an attempt for each method that `drain` gives. The two may run at once. A direct attempt ends with
    `handle_all_sent`, `handle_peer_full` or `handle_unreachable`, and the other with `handle_holders_done`.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._direct = _Attempts(DIRECT_BACKOFF)
        self._holders = _Attempts(HOLDERS_BACKOFF)
        self._is_unreachable = False
        self._need = RetryNeed.DELIVERY
        self._check_at = math.inf
        self._has_just_checked = False
        self._untried: set[DeliveryMethod] = set()  # those that have yet to finish with the latest letter
        self._begun_since: set[DeliveryMethod] = set()  # those that have begun since it was queued

    @property
    def deadline(self) -> float | None:
        at = self._check_at
        for attempts in (self._direct, self._holders):
            if not attempts.is_running:
                at = min(at, attempts.next_at)
        return None if at == math.inf else at

    @property
    def is_idle(self) -> bool:
        """Whether no attempt is running or planned."""
        return not self._direct.is_running and not self._holders.is_running and self.deadline is None

    @property
    def is_urgent(self) -> bool:
        """Whether a user's letter has neither left nor been tried by every method."""
        return bool(self._untried)

    @property
    def is_sending_directly(self) -> bool:
        """Whether letters are going directly, as far as is known."""
        return self._direct.is_running and not self._is_unreachable

    @property
    def wants_subscription(self) -> bool:
        """Whether to subscribe to the peer's record, which costs a few datagrams every minute."""
        if self._need is RetryNeed.STORED:
            return self._direct.delay_s < DIRECT_BACKOFF.max_s
        return self._need is RetryNeed.DELIVERY

    def drain(self, now: Instant) -> list[DeliveryMethod | CheckProgress]:
        if not self._has_just_checked and self._is_check_due(now.mono):
            return [CheckProgress()]  # alone, since the answer may put off the holders
        self._has_just_checked = False
        outputs: list[DeliveryMethod | CheckProgress] = []
        for method, attempts in (
            (DeliveryMethod.DIRECT, self._direct),
            (DeliveryMethod.HOLDERS, self._holders),
        ):
            if not attempts.is_running and attempts.next_at <= now.mono:
                attempts.is_running = True
                attempts.next_at = math.inf
                self._begun_since.add(method)
                outputs.append(method)
        if self._direct.is_running and self._holders.is_running:
            self._check_at = min(self._check_at, now.mono + HEAD_START_S)
        return outputs

    def handle_progress_checked(self, now: Instant, *, has_progressed: bool) -> None:
        """Take the answer to `CheckProgress`."""
        self._has_just_checked = True
        self._check_at = math.inf
        if has_progressed:
            self._is_unreachable = False
            self._holders.next_at = now.mono + PROGRESS_GRACE_S

    def handle_work(self, now: Instant, *, urgent: bool) -> None:
        """There is something new to send, or the head of the queue has moved on.

        It is `urgent` if a closing node should wait until it has been tried.
        """
        self._bring_forward(self._direct, now.mono)
        self._bring_forward(self._holders, now.mono if self._is_unreachable else now.mono + HEAD_START_S)
        self._holders.delay_s = 0.0
        if urgent:
            self._untried = set(DeliveryMethod)
            self._begun_since = set()
            if self._need is RetryNeed.PULL:
                self._direct.delay_s = 0.0
            self._need = RetryNeed.DELIVERY

    def handle_sign_of_life(self, now: Instant) -> None:
        """The peer has shown up, or we are back on the network."""
        if not self.is_idle:
            self._direct.delay_s = 0.0
            self.handle_work(now, urgent=False)

    def handle_batch_sent(self, now: Instant) -> None:
        """The peer has answered a batch, and the direct attempt goes on."""
        self._is_unreachable = False
        self._direct.delay_s = 0.0
        self._holders.next_at = now.mono + HEAD_START_S

    def handle_all_sent(self) -> None:
        """The direct attempt has left nothing to send."""
        self._direct.is_running = False
        self._is_unreachable = False
        self._direct.next_at = math.inf
        self._holders.next_at = math.inf
        self._untried.clear()

    def handle_peer_full(self, now: Instant) -> None:
        """The peer is there and its inbox is full, so holders would be no help."""
        self._end_direct(now.mono, is_peer_full=True)
        self._is_unreachable = False
        self._holders.next_at = math.inf
        self._holders.delay_s = 0.0
        self._untried.clear()

    def handle_unreachable(self, now: Instant) -> None:
        """The direct attempt has failed."""
        self._end_direct(now.mono, is_peer_full=False)
        if not self._is_unreachable and not self._holders.is_running and not self._holders.delay_s:
            self._holders.next_at = now.mono  # the head start is over
        self._is_unreachable = True
        if DeliveryMethod.DIRECT in self._begun_since:
            self._untried.discard(DeliveryMethod.DIRECT)

    def handle_holders_done(self, now: Instant, need: RetryNeed, *, all_held: bool) -> None:
        """The attempt with holders is over. It is repeated, since they may lose what they took."""
        self._holders.is_running = False
        saw_latest_letter = DeliveryMethod.HOLDERS in self._begun_since
        if saw_latest_letter:
            self._need = need
        is_direct_planned = self._direct.next_at < math.inf
        if self._need is RetryNeed.DELIVERY and is_direct_planned and not self._direct.is_running:
            # It may have been planned with the longer delay of a lesser need.
            self._direct.next_at = min(self._direct.next_at, now.mono + DIRECT_BACKOFF.max_s)
        if self._direct.is_running or is_direct_planned:
            self._back_off(self._holders, now.mono)
        if saw_latest_letter:
            self._untried.discard(DeliveryMethod.HOLDERS)
            if all_held:
                self._untried.clear()

    def _is_check_due(self, now: float) -> bool:
        """Progress is checked before holders are used beside a direct attempt, and then while they are."""
        are_holders_due = not self._holders.is_running and now >= self._holders.next_at
        return now >= self._check_at or (self._direct.is_running and are_holders_due)

    def _bring_forward(self, attempts: _Attempts, at: float) -> None:
        attempts.next_at = min(attempts.next_at, max(at, attempts.not_before))

    def _end_direct(self, now: float, *, is_peer_full: bool) -> None:
        self._direct.is_running = False
        self._direct.not_before = now + DIRECT_BACKOFF.first_s  # however much new work comes
        self._direct.next_at = max(self._direct.next_at, self._direct.not_before)
        self._back_off(self._direct, now, is_peer_full=is_peer_full)

    def _back_off(self, attempts: _Attempts, now: float, *, is_peer_full: bool = False) -> None:
        """Plan the next attempt, after a longer delay than the last, less up to a fifth at random.

        The limits change from one attempt to the next with the peer's need. So each delay is worked out from
        the last, and not from a count as `Backoff.delay_s` does.
        """
        factor = 2
        first_s = attempts.backoff.first_s
        max_s = attempts.backoff.max_s
        if self._need is RetryNeed.PULL:
            factor = PULL_DELAY_FACTOR
            first_s = PULL_DELAY_FIRST_S
            max_s = PULL_DELAY_MAX_S
        elif is_peer_full:
            max_s = PEER_FULL_DELAY_MAX_S
        elif self._need is RetryNeed.STORED:
            max_s = STORED_DELAY_MAX_S
        attempts.delay_s = min(max(factor * attempts.delay_s, first_s), max_s)
        attempts.next_at = min(attempts.next_at, now + attempts.delay_s * self._random.uniform(0.8, 1))
