"""ICE (RFC 8445) as a machine: checking every path to a peer, and agreeing on the best that works.

All our candidates share one port, so a pair is just a path: a remote address, reached directly or through
our relay.
"""

from random import Random

from attrs import define

from a2al.core.addresses import Address, Path, Scope, may_follow, may_relay, scope
from a2al.core.machine import earliest
from a2al.core.nat import checks, stun
from a2al.core.nat.candidates import priority
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.outputs import Output, Selected, SendDatagram
from a2al.core.nat.signaling import Candidate, Credentials, Word
from a2al.core.nat.stun import Attribute, Kind, Message, Method

CANDIDATES_MAX = 16
REFLEXIVE_MAX = 8  # paths learned from the peer's checks
CHECKS_MAX = 10  # on one path
PACE_S = 0.005
RESEND_FIRST_S = 0.1
RESEND_MAX_S = 1.0
LAN_HEAD_START_S = 0.3
DIRECT_HEAD_START_S = 1.0
_ROLE_CONFLICT = 487


@define
class _Pair:
    priority: int
    check_at: float | None
    transaction: bytes = b""
    checks: int = 0
    works: bool = False
    nominated: bool = False  # by either end


class Ice:
    """The caller starts as the controlling end. `side` is that of the hub.

    Checks may go to private addresses on a public peer's word, since that is how neighbours find each
    other. Nothing else does until one has been answered with the password.
    """

    def __init__(
        self,
        credentials: Credentials,
        vantage: LocalCandidates,
        side: Scope,
        random: Random,
        *,
        calling: bool,
    ) -> None:
        self._ours = credentials
        self._theirs: Credentials | None = None
        self._vantage = vantage
        self._side = side
        self._random = random
        self._controlling = calling
        self._tie_breaker = random.randbytes(8)
        self._relay: Address | None = None
        self._candidates: dict[Address, Candidate] = {}
        self._pairs: dict[Path, _Pair] = {}
        self._reflexive = 0
        self._outputs: list[Output] = []
        self._free_at = 0.0
        self._relays_at: float | None = None  # until then, no relayed path is nominated
        self._is_done = False

    @property
    def deadline(self) -> float | None:
        if self._theirs is None or self._is_done:
            return None
        check_at = earliest(*(pair.check_at for pair in self._pairs.values()))
        return earliest(self._relays_at, None if check_at is None else max(check_at, self._free_at))

    def handle_relay(self, address: Address, now: float) -> None:
        self._relay = address
        for candidate in self._candidates.values():
            self._pair_up(candidate, now)

    def handle_word(self, word: Word, now: float) -> None:
        if isinstance(word, Credentials) and self._theirs is None:
            self._theirs, self._relays_at = word, now + DIRECT_HEAD_START_S
        elif isinstance(word, Candidate) and len(self._candidates) < CANDIDATES_MAX:
            self._candidates[word.address] = word
            self._pair_up(word, now)

    def handle_check(self, request: Message, path: Path, now: float) -> None:
        """Take a request that was signed with our password."""
        if not self._settle_roles(request):
            refusal = stun.error(_ROLE_CONFLICT, "Role Conflict")
            key = self._ours.password.encode()
            self._emit(stun.encode(Method.BINDING, Kind.ERROR, request.transaction, refusal, key), path)
            return
        self._emit(checks.answer(request, path.address, self._ours), path)
        if path not in self._pairs and self._reflexive < REFLEXIVE_MAX:
            self._reflexive += 1
            self._pairs[path] = _Pair(priority("prflx"), now)
        if pair := self._pairs.get(path):
            pair.nominated |= Attribute.USE_CANDIDATE in request.attributes and not self._controlling
            if not pair.works:
                pair.check_at = now  # the peer's NAT has just opened
            elif pair.nominated and not self._controlling:
                self._select(path)

    def handle_response(self, response: Message, path: Path, now: float) -> None:
        pair = self._pairs.get(path)
        if not (pair and self._theirs and pair.transaction == response.transaction):
            return
        if not response.is_signed_by(self._theirs.password.encode()):
            return
        pair.transaction, pair.check_at = b"", None
        if response.kind == Kind.SUCCESS:
            pair.works = True
            if pair.nominated:
                self._select(path)
        elif response.error_code == _ROLE_CONFLICT and pair.checks < CHECKS_MAX:
            self._take_role(controlling=not self._controlling)
            pair.check_at = now

    def drain(self, now: float) -> list[Output]:
        if self._theirs and not self._is_done:
            if self._relays_at is not None and now >= self._relays_at:
                self._relays_at = None
            self._nominate(now)
            due = [path for path, p in self._pairs.items() if p.check_at is not None and p.check_at <= now]
            if due and now >= self._free_at:
                self._check(min(due, key=self._urgency), self._theirs, now)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _pair_up(self, candidate: Candidate, now: float) -> None:
        address, vantage = candidate.address, self._vantage
        inward = {
            Scope.PRIVATE: bool(vantage.lan) or self._side is not Scope.PUBLIC,
            Scope.MACHINE: self._side is Scope.MACHINE,
        }
        is_allowed = inward.get(scope(address[0]), True) and may_follow(address, Scope.MACHINE)
        if not is_allowed or address in (*vantage.own, *vantage.lan):
            return
        by_relay = may_relay(address, self._relay)
        if by_relay:
            self._pairs.setdefault(Path(address, relayed=True), _Pair(candidate.priority, now))
        if not (by_relay and vantage.kind is NatKind.UDP_BLOCKED):
            at = now + LAN_HEAD_START_S * vantage.shares_router(address)
            self._pairs.setdefault(Path(address), _Pair(candidate.priority, at))

    def _settle_roles(self, request: Message) -> bool:
        """Where both ends claim one role, the greater tie-breaker controls. False if the peer must yield."""
        claim = request.attributes.get(Attribute.CONTROLLING if self._controlling else Attribute.CONTROLLED)
        if claim is not None:
            if (self._tie_breaker >= claim) == self._controlling:
                return False
            self._take_role(controlling=not self._controlling)
        return True

    def _take_role(self, *, controlling: bool) -> None:
        self._controlling = controlling
        for pair in self._pairs.values():
            pair.transaction, pair.nominated = b"", False

    def _ends_at_relay(self, path: Path) -> bool:
        return (candidate := self._candidates.get(path.address)) is not None and candidate.kind == "relay"

    def _rank(self, path: Path) -> tuple[int, int]:
        return path.relayed + self._ends_at_relay(path), -self._pairs[path].priority

    def _urgency(self, path: Path) -> tuple[bool, int, tuple[int, int]]:
        return not self._pairs[path].nominated, self._pairs[path].checks, self._rank(path)

    def _nominate(self, now: float) -> None:
        pairs = self._pairs
        if not self._controlling or any(p.nominated and p.check_at is not None for p in pairs.values()):
            return
        best = min(
            (path for path, p in pairs.items() if p.works and not p.nominated), key=self._rank, default=None
        )
        if best and (self._relays_at is None or not self._rank(best)[0]):
            pairs[best] = _Pair(pairs[best].priority, now, works=True, nominated=True)

    def _check(self, path: Path, theirs: Credentials, now: float) -> None:
        pair = self._pairs[path]
        if pair.checks >= CHECKS_MAX:
            pair.check_at = None
            return
        pair.transaction = pair.transaction or self._random.randbytes(stun.TRANSACTION_BYTES)
        pair.check_at = now + min(RESEND_FIRST_S * 2**pair.checks, RESEND_MAX_S)
        pair.checks += 1
        self._free_at = now + PACE_S
        attributes: dict[int, bytes] = {
            Attribute.USERNAME: f"{theirs.fragment}:{self._ours.fragment}".encode(),
            Attribute.PRIORITY: priority("prflx").to_bytes(4),
            Attribute.CONTROLLING if self._controlling else Attribute.CONTROLLED: self._tie_breaker,
        }
        if self._controlling and pair.nominated:
            attributes[Attribute.USE_CANDIDATE] = b""
        key = theirs.password.encode()
        self._emit(stun.encode(Method.BINDING, Kind.REQUEST, pair.transaction, attributes, key), path)

    def _select(self, path: Path) -> None:
        if not self._is_done:
            self._is_done = True
            self._outputs.append(Selected(path, self._ends_at_relay(path)))

    def _emit(self, datagram: bytes, path: Path) -> None:
        self._outputs.append(SendDatagram(datagram, path))
