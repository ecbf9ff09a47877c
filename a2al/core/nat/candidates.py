"""Which of our addresses to tell a peer of, and when."""

from a2al.core.addresses import Address
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.outputs import Output, SendSignal
from a2al.core.nat.signaling import Candidate, Credentials, NoMoreCandidates, PunchOffer, Word

TOLD_MAX = 6  # of each kind
OPEN_S = 1.0  # for the peer to show that it is a neighbour, and for our relay to come
_PREFERENCES = {"host": 126, "prflx": 110, "srflx": 100, "relay": 0}


def priority(kind: str, rank: int = 0) -> int:
    return _PREFERENCES[kind] << 24 | (65535 - rank) << 8 | 255


class Candidates:
    """Whoever is in the room may be anyone, so LAN addresses go only to a `known` peer or to a neighbour."""

    def __init__(self, credentials: Credentials, vantage: LocalCandidates, *, known: bool) -> None:
        self.deadline: float | None = None
        self._vantage = vantage
        self._outputs: list[Output] = [SendSignal(credentials)]
        self._told: set[Address] = set()
        self._met = False
        self._tell("host", *vantage.own, *(vantage.lan if known else ()))
        self._tell("relay" if vantage.kind is NatKind.UDP_BLOCKED else "srflx", *vantage.seen)

    def handle_relay(self, address: Address) -> None:
        self._tell("relay", address)

    def handle_word(self, word: Word, now: float) -> None:
        match word:
            case Credentials() if not self._met:
                self._met, self.deadline = True, now + OPEN_S
            case Candidate(address) if self._vantage.shares_router(address):
                self._tell("host", *self._vantage.lan)
            case PunchOffer(addresses) if any(map(self._vantage.shares_router, addresses)):
                self._tell("host", *self._vantage.lan)

    def drain(self, now: float) -> list[Output]:
        if self.deadline is not None and now >= self.deadline:
            self.deadline = None
            self._outputs.append(SendSignal(NoMoreCandidates()))
        outputs, self._outputs = self._outputs, []
        return outputs

    def _tell(self, kind: str, *addresses: Address) -> None:
        for address in addresses[:TOLD_MAX]:
            if address not in self._told:
                self._outputs.append(SendSignal(Candidate(address, kind, priority(kind, len(self._told)))))
                self._told.add(address)
