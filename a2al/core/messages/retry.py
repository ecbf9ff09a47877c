"""When to try one peer directly, and when to leave its letters with holders, as a machine."""

import math
from enum import Enum, auto
from random import Random

from attrs import define

HEAD_START_S = 0.6  # for the direct way, before holders are troubled
MOVING_GRACE_S = 3.0  # the same, after a batch was seen to move
DIRECT_PAUSES_S = (0.5, 300.0)  # the first and the longest; each is twice the last
FULL_PAUSE_MAX_S = 15.0
HOLDER_PAUSES_S = (4.0, 1800.0)
STORED_PAUSE_MAX_S = 3600.0
PULL_PAUSES_S = (300.0, 6 * 3600.0)  # each is sixteen times the last


class DeliveryMethod(Enum):
    DIRECT = auto()
    HOLDERS = auto()


class Need(Enum):
    """How much the peer depends on our trying again."""

    DELIVERY = auto()  # some letter may reach it in no other way
    NONE = auto()  # mailboxes have every letter, and keep them until it wakes and sends its receipts
    PULL = auto()  # there is only word that we are back, and a peer that wakes says the same to us


@define
class _Timer:
    first_pause_s: float
    pause_s: float = 0.0
    at: float = math.inf
    rests_until: float = -math.inf
    running: bool = False


class RetryScheduler:
    """Run each way that `drain` gives, and report how it ended. The two may run at once.

    `is_pressing` is true while a user's letter is neither gone nor known to be stuck.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._direct, self._holders = _Timer(DIRECT_PAUSES_S[0]), _Timer(HOLDER_PAUSES_S[0])
        self._unreachable = False
        self._need = Need.DELIVERY
        self._check_at = math.inf
        self._untried: set[DeliveryMethod] = set()  # the ways that have yet to finish with the latest letter
        self._covered: set[DeliveryMethod] = set()  # the running ways that began after it was queued

    @property
    def deadline(self) -> float:
        return min(self._check_at, *(math.inf if t.running else t.at for t in (self._direct, self._holders)))

    @property
    def is_idle(self) -> bool:
        return self.deadline == math.inf and not self._direct.running and not self._holders.running

    @property
    def is_pressing(self) -> bool:
        return bool(self._untried)

    @property
    def is_flowing(self) -> bool:
        """Whether letters are going directly, as far as is known."""
        return self._direct.running and not self._unreachable

    @property
    def wants_watch(self) -> bool:
        """Whether to subscribe to the peer's record, which costs a few datagrams every minute."""
        if self._need is Need.NONE:
            return self._direct.pause_s < DIRECT_PAUSES_S[1]
        return self._need is Need.DELIVERY

    def drain(self, now: float) -> list[DeliveryMethod]:
        ways = []
        for way, timer in ((DeliveryMethod.DIRECT, self._direct), (DeliveryMethod.HOLDERS, self._holders)):
            if not timer.running and timer.at <= now:
                timer.running, timer.at = True, math.inf
                self._covered.add(way)
                ways.append(way)
        if self._direct.running and self._holders.running:
            self._check_at = min(self._check_at, now + HEAD_START_S)
        return ways

    def is_check_due(self, now: float) -> bool:
        """Whether to say if the direct way is moving, which would spare the holders."""
        return now >= self._check_at or (
            self._direct.running and now >= self._holders.at and not self._holders.running
        )

    def handle_check(self, now: float, *, has_moved: bool) -> None:
        self._check_at = math.inf
        if has_moved:
            self._unreachable, self._holders.at = False, now + MOVING_GRACE_S

    def handle_work(self, now: float, *, pressing: bool) -> None:
        """There is something new to send, or the head of the queue has moved on."""
        for timer, at in (
            (self._direct, now),
            (self._holders, now if self._unreachable else now + HEAD_START_S),
        ):
            timer.at = min(timer.at, max(at, timer.rests_until))
        self._holders.pause_s = 0.0
        if pressing:
            self._untried, self._covered = set(DeliveryMethod), set()
            if self._need is Need.PULL:
                self._direct.pause_s = 0.0
            self._need = Need.DELIVERY

    def handle_sign_of_life(self, now: float) -> None:
        """The peer has shown up, or we are back on the network."""
        if not self.is_idle:
            self._direct.pause_s = 0.0
            self.handle_work(now, pressing=False)

    def handle_progress(self, now: float) -> None:
        """The peer has answered directly, and more is being sent."""
        self._unreachable, self._direct.pause_s = False, 0.0
        self._holders.at = now + HEAD_START_S

    def handle_all_sent(self) -> None:
        self._direct.running = self._unreachable = False
        self._direct.at = self._holders.at = math.inf
        self._untried.clear()

    def handle_peer_full(self, now: float) -> None:
        """The peer is there and has no room, so holders would be no help."""
        self._rest(now, FULL_PAUSE_MAX_S)
        self._unreachable, self._holders.at, self._holders.pause_s = False, math.inf, 0.0
        self._untried.clear()

    def handle_unreachable(self, now: float) -> None:
        self._rest(now, DIRECT_PAUSES_S[1])
        if not self._unreachable and not self._holders.running and not self._holders.pause_s:
            self._holders.at = now
        self._unreachable = True
        self._untried -= self._covered & {DeliveryMethod.DIRECT}

    def handle_left(self, now: float, need: Need, *, all_held: bool) -> None:
        """A round of the holders is over. It is repeated, since they may lose what they took."""
        self._holders.running = False
        if DeliveryMethod.HOLDERS in self._covered:
            self._need = need
        if self._need is Need.DELIVERY and not self._direct.running and self._direct.at < math.inf:
            self._direct.at = min(self._direct.at, now + DIRECT_PAUSES_S[1])
        if self._direct.running or self._direct.at < math.inf:
            self._back_off(self._holders, now, HOLDER_PAUSES_S[1])
        if DeliveryMethod.HOLDERS in self._covered:
            self._untried -= set(DeliveryMethod) if all_held else {DeliveryMethod.HOLDERS}

    def _rest(self, now: float, pause_max_s: float) -> None:
        self._direct.running = False
        self._direct.rests_until = now + DIRECT_PAUSES_S[0]
        self._direct.at = max(self._direct.at, self._direct.rests_until)
        self._back_off(self._direct, now, pause_max_s)

    def _back_off(self, timer: _Timer, now: float, pause_max_s: float) -> None:
        factor, first_pause_s = 2, timer.first_pause_s
        if self._need is Need.PULL:
            factor, (first_pause_s, pause_max_s) = 16, PULL_PAUSES_S
        elif self._need is Need.NONE and pause_max_s > FULL_PAUSE_MAX_S:
            pause_max_s = STORED_PAUSE_MAX_S
        timer.pause_s = min(max(factor * timer.pause_s, first_pause_s), pause_max_s)
        timer.at = min(timer.at, now + timer.pause_s * self._random.uniform(0.8, 1))
