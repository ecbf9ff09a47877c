"""The punch, as a machine: both ends dial at one moment, so that each NAT takes the other for a reply."""

from a2al.core.addresses import Address, Path, Scope, may_follow
from a2al.core.machine import Instant, earliest
from a2al.core.nat.kinds import SYMMETRIC_TYPE, WIRE_TYPES, LocalCandidates, NatKind
from a2al.core.nat.outputs import Output, PunchNow, SendDatagram, SendSignal
from a2al.core.nat.signaling import PUNCH_ADDRESSES_MAX, Credentials, PunchGo, PunchOffer, Word

ROUNDS = 2
ROUND_S = 4.0
PORTS_GUESSED = 5  # on each side of the one that a symmetric NAT showed
_OPENER = b"\0"


class Punch:
    """Two callers who meet in one room each answer the other, and both get through.

    A hub that is on our LAN may have public guests too, so only one on this machine lets the peer send us
    to a private address.
    """

    def __init__(self, vantage: LocalCandidates, side: Scope, *, calling: bool) -> None:
        self.peer_nat_type = 0
        self._vantage = vantage
        self._informant = side if side is Scope.MACHINE else Scope.PUBLIC
        self._calling = calling
        self._outputs: list[Output] = []
        self._targets: list[Address] = []
        self._offered_at: float | None = None
        self._answered = False
        self._delay_s: float | None = None
        self._rounds = 0
        self._go_at: float | None = None
        self._strike_at: float | None = None

    @property
    def deadline(self) -> float | None:
        return earliest(self._go_at, self._strike_at)

    def handle_word(self, word: Word, now: Instant) -> None:
        match word:
            case Credentials() if self._calling and self._offered_at is None:
                self._offered_at = now.mono
                self._offer(int(now.wall * 1000), is_answer=False)
            case PunchOffer(is_answer=False) if not self._answered:
                self._answered = True
                self._learn(word)
                self._offer(word.stamp, is_answer=True)
            case PunchOffer(is_answer=True) if self._offered_at is not None and self._delay_s is None:
                self._learn(word)
                self._go_at, self._delay_s = now.mono, (now.mono - self._offered_at) / 2
            case PunchGo() if not self._calling and self._rounds < ROUNDS:
                self._rounds += 1
                self._strike_at = now.mono

    def drain(self, now: float) -> list[Output]:
        if self._go_at is not None and now >= self._go_at:
            self._outputs.append(SendSignal(PunchGo()))
            self._rounds += 1
            self._go_at = now + ROUND_S if self._rounds < ROUNDS else None
            self._strike_at = now + (self._delay_s or 0)  # when the word reaches the peer
        if self._strike_at is not None and now >= self._strike_at:
            self._strike_at = None
            self._strike()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _offer(self, stamp: int, *, is_answer: bool) -> None:
        addresses = (*self._vantage.seen, *self._vantage.own)[:PUNCH_ADDRESSES_MAX]
        self._outputs.append(
            SendSignal(PunchOffer(addresses, WIRE_TYPES[self._vantage.kind], stamp, is_answer))
        )

    def _learn(self, offer: PunchOffer) -> None:
        self.peer_nat_type = offer.nat_type
        usable = (address for address in offer.addresses if may_follow(address, self._informant))
        self._targets = [address for address in usable if not self._vantage.shares_router(address)]

    def _strike(self) -> None:
        relayed = self._vantage.kind is NatKind.UDP_BLOCKED
        self._outputs += [PunchNow(Path(address, relayed)) for address in self._targets]
        if self.peer_nat_type == SYMMETRIC_TYPE and self._targets and not relayed:
            # Many such NATs count their ports up. A byte to each lets the peer's dial in from there.
            host, port = self._targets[0]
            near = range(max(1, port - PORTS_GUESSED), min(65535, port + PORTS_GUESSED) + 1)
            self._outputs += [SendDatagram(_OPENER, Path((host, guess))) for guess in near if guess != port]
