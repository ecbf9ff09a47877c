"""One stay in a hub's room, as a machine: the punch and ICE side by side, and how long they are given."""

from random import Random

from attrs import frozen

from a2al.core.addresses import Address, Path, Scope
from a2al.core.machine import Instant, earliest
from a2al.core.nat.candidates import Candidates
from a2al.core.nat.ice import Ice
from a2al.core.nat.kinds import LocalCandidates
from a2al.core.nat.outputs import Output
from a2al.core.nat.punch import Punch
from a2al.core.nat.signaling import Credentials, NoAgent, Word
from a2al.core.nat.stun import Kind, Message

LIFETIME_S = 12.0
CALLER_GONE_S = 2.0  # it was in the room before us, so its first word should be waiting
LINGER_S = 2.0  # after the room has closed, which a2ald's does as soon as it has a connection
AGAIN_S = 0.15  # a hub may have left a dead socket in the room, which ends one call
ABSENT_S = 1.0
WORDS_MAX = 128
SAME_CALL_S = 0.5
OTHER_HUB_S = 0.2


@frozen
class Answered:
    """Somebody else is in the room."""


@frozen
class Left:
    """We are out of the room. Another call might fare better after `again_s`, if there is one."""

    reason: str
    again_s: float | None = AGAIN_S


class Rendezvous:
    """It goes on until `is_over`.

    A caller gives `patience_s`, for the other end to come. Our own socket took `opening_s` to open.
    """

    def __init__(
        self,
        credentials: Credentials,
        vantage: LocalCandidates,
        side: Scope,
        random: Random,
        now: float,
        *,
        known: bool,
        opening_s: float,
        patience_s: float | None,
    ) -> None:
        calling = patience_s is not None
        self.answered_at: float | None = None
        self.is_over = False
        self._candidates = Candidates(credentials, vantage, known=known)
        self._ice = Ice(credentials, vantage, side, random, calling=calling)
        self._punch = Punch(vantage, side, calling=calling)
        self._news: list[Answered | Left] = []
        self._words = 0
        self._has_left = False
        self._ends_at = now + (patience_s or CALLER_GONE_S) + 2 * opening_s

    @property
    def peer_nat_type(self) -> int:
        return self._punch.peer_nat_type

    @property
    def deadline(self) -> float | None:
        return earliest(self._ends_at, self._candidates.deadline, self._ice.deadline, self._punch.deadline)

    def handle_relay(self, address: Address, now: float) -> None:
        self._candidates.handle_relay(address)
        self._ice.handle_relay(address, now)

    def handle_word(self, word: Word | None, now: Instant) -> None:
        self._words += 1
        if self._words > WORDS_MAX:
            self._leave(Left("the room said too much", None), now.mono)
        elif isinstance(word, NoAgent):
            self._leave(Left("the peer is not connected there", ABSENT_S), now.mono)
        elif word and not self._has_left:
            if isinstance(word, Credentials) and self.answered_at is None:
                self.answered_at, self._ends_at = now.mono, now.mono + LIFETIME_S
                self._news.append(Answered())
            self._candidates.handle_word(word, now.mono)
            self._ice.handle_word(word, now.mono)
            self._punch.handle_word(word, now)

    def handle_stun(self, message: Message, path: Path, now: float) -> None:
        if message.kind == Kind.REQUEST:
            self._ice.handle_check(message, path, now)
        else:
            self._ice.handle_response(message, path, now)

    def handle_hangup(self, reason: str, now: float) -> None:
        self._leave(Left(reason), now)

    def drain(self, now: float) -> list[Output | Answered | Left]:
        if now >= self._ends_at:
            self._leave(Left("the peer did not come to the room"), now)
            self.is_over = True
        news, self._news = self._news, []
        return [*news, *self._candidates.drain(now), *self._ice.drain(now), *self._punch.drain(now)]

    def _leave(self, left: Left, now: float) -> None:
        if not self._has_left:
            self._has_left = True
            self._ends_at = min(self._ends_at, now + LINGER_S * (self.answered_at is not None))
            self._news.append(left)


def covers_ring(
    began_at: float, answered_at: float | None, now: float, *, same_hub: bool, calling: bool
) -> bool:
    """Whether a stay that we have in a pair's room already deals with a hub's word that the peer is calling.

    On one hub the caller is put in with us, unless we are paired already and this is a new call. a2ald
    rings through all our hubs at once, and expects one answer.
    """
    if same_hub:
        return answered_at is None or now < answered_at + SAME_CALL_S
    return not calling and now < began_at + OTHER_HUB_S
