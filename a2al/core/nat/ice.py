"""ICE (RFC 8445): telling a peer our addresses, checking every path to it, and agreeing on the best.

`CandidateSender` sends our addresses, which ICE calls candidates. `Ice` checks the peer's, with STUN Binding
requests. All our candidates share one port, so what the RFC calls a pair is just a path: a remote address,
reached directly or through our relay.
"""

import hmac
from random import Random
from typing import NamedTuple

from attrs import define, field, frozen

from a2al.core.addresses import Address, Path, Scope, may_follow, may_relay, scope
from a2al.core.backoff import Backoff
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.nat import stun
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.signaling import (
    Candidate,
    IceCredentials,
    NoMoreCandidates,
    PunchOffer,
    SendSignal,
    Signal,
)
from a2al.core.nat.stun import Attribute, StunKind, StunMessage, StunMethod

SENT_MAX = 6  # of our candidates, of each kind
GATHERING_S = 1.0  # for the peer to show that it is on our LAN, and for our relay to come
CANDIDATES_MAX = 16  # of the peer's
REFLEXIVE_MAX = 8  # paths learned from the peer's checks
CHECKS_MAX = 10  # on one path
CHECK_INTERVAL_S = 0.005  # between any two checks
CHECK_RESEND = Backoff(first_s=0.1, max_s=1.0)
LAN_HEAD_START_S = 0.3  # over an address on our own router
DIRECT_HEAD_START_S = 1.0  # over a relayed path
_TYPE_PREFERENCES = {"host": 126, "prflx": 110, "srflx": 100, "relay": 0}
_ROLE_CONFLICT = 487


@frozen
class SendDatagram:
    """Send this datagram from the node's port."""

    datagram: bytes = field(repr=False)
    path: Path


@frozen
class PathSelected:
    """This path has been shown to work both ways. `peer_relayed` is true if it ends at the peer's relay."""

    path: Path
    peer_relayed: bool


class CheckKeys:
    """Issues our ICE credentials, and later verifies checks against them without having stored any.

    a2ald tests its path every two seconds for as long as it uses it, and ends the connection if we stop
    answering. So a password is derived from its username, and any check that we ever invited can be verified,
    long after its rendezvous is over.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._secret = random.randbytes(32)

    def issue(self) -> IceCredentials:
        return self._derive(self._random.randbytes(8).hex())

    def verify(self, request: StunMessage) -> IceCredentials | None:
        """Return the credentials of ours that a check was signed with, if any."""
        fragment = request.attributes.get(Attribute.USERNAME, b"").partition(b":")[0]
        credentials = self._derive(fragment.decode(errors="replace"))
        return credentials if request.is_signed_by(credentials.password.encode()) else None

    def _derive(self, fragment: str) -> IceCredentials:
        return IceCredentials(fragment, hmac.digest(self._secret, fragment.encode(), "sha256").hex()[:32])


def binding_response(
    request: StunMessage, source: Address, credentials: IceCredentials | None = None
) -> bytes:
    """Tell the sender where it was seen. Without credentials, this is all that a STUN server does."""
    key = credentials.password.encode() if credentials else None
    seen: stun.Attributes = {Attribute.MAPPED_ADDRESS: source}
    return stun.encode(StunMethod.BINDING, StunKind.SUCCESS, request.transaction, seen, key)


def _priority(kind: str, rank: int = 0) -> int:
    """A candidate's priority, by the RFC's formula. Among those of one kind, a lower rank is preferred."""
    return _TYPE_PREFERENCES[kind] << 24 | (65535 - rank) << 8 | 255


class CandidateSender(Machine[SendSignal]):
    """Decides which of our addresses to send to a peer, and when.

    Anyone may be at the other end of a signaling session. So LAN addresses go only to a `known` peer, or to
    one that gives an address on our own router.
    """

    def __init__(self, credentials: IceCredentials, local: LocalCandidates, *, known: bool) -> None:
        self._local = local
        self._outputs = [SendSignal(credentials)]
        self._sent: set[Address] = set()
        self._peer_has_answered = False
        self._ends_at: float | None = None
        self._send("host", local.own + local.lan if known else local.own)
        # Where UDP is blocked, peers see us at our relay.
        self._send("relay" if local.kind is NatKind.UDP_BLOCKED else "srflx", local.seen)

    @property
    def deadline(self) -> float | None:
        return self._ends_at

    def handle_relay(self, address: Address) -> None:
        self._send("relay", (address,))

    def handle_signal(self, signal: Signal, now: Instant) -> None:
        match signal:
            case IceCredentials() if not self._peer_has_answered:
                self._peer_has_answered = True
                self._ends_at = now.mono + GATHERING_S
            case Candidate(address) if self._local.shares_router(address):
                self._send("host", self._local.lan)
            case PunchOffer(addresses) if any(map(self._local.shares_router, addresses)):
                self._send("host", self._local.lan)

    def drain(self, now: Instant) -> list[SendSignal]:
        if self._ends_at is not None and now.mono >= self._ends_at:
            self._ends_at = None
            self._outputs.append(SendSignal(NoMoreCandidates()))
        outputs, self._outputs = self._outputs, []
        return outputs

    def _send(self, kind: str, addresses: tuple[Address, ...]) -> None:
        for address in addresses[:SENT_MAX]:
            if address not in self._sent:
                self._outputs.append(SendSignal(Candidate(address, kind, _priority(kind, len(self._sent)))))
                self._sent.add(address)


@define
class _Pair:
    """How far the checks of one path have got. `transaction` is that of the check that awaits an answer."""

    priority: int
    check_at: float | None
    transaction: bytes = b""
    checks: int = 0
    works: bool = False
    nominated: bool = False  # by either end


class _Cost(NamedTuple):
    """Sorts paths with the best first: by how many relays they cross, and then by the peer's priority."""

    relays: int
    negated_priority: int


class Ice(Machine[SendDatagram | PathSelected]):
    """Checks every path to one peer, until both ends agree on one that works.

    The caller starts as the controlling end, which nominates the path. `hub_scope` is the scope of the hub's
    address, and so says how near the peer may be.

    Checks may go to private addresses that a public peer names, since that is how two nodes on one LAN find
    each other. Nothing else goes there until a check has been answered with the password.
    """

    def __init__(
        self,
        credentials: IceCredentials,
        local: LocalCandidates,
        hub_scope: Scope,
        random: Random,
        *,
        calling: bool,
    ) -> None:
        self._ours = credentials
        self._theirs: IceCredentials | None = None
        self._local = local
        self._hub_scope = hub_scope
        self._random = random
        self._controlling = calling
        self._tie_breaker = random.randbytes(8)
        self._relay: Address | None = None
        self._candidates: dict[Address, Candidate] = {}
        self._pairs: dict[Path, _Pair] = {}
        self._reflexive_count = 0
        self._outputs: list[SendDatagram | PathSelected] = []
        self._may_check_at = 0.0
        self._direct_only_until: float | None = None  # until then, no relayed path is nominated
        self._is_done = False

    @property
    def deadline(self) -> float | None:
        if self._theirs is None or self._is_done:
            return None
        check_at = earliest(*(pair.check_at for pair in self._pairs.values()))
        if check_at is not None:
            check_at = max(check_at, self._may_check_at)
        return earliest(self._direct_only_until, check_at)

    def handle_relay(self, address: Address, now: Instant) -> None:
        """We have a relay at this address, so the peer's candidates can be checked through it too."""
        self._relay = address
        for candidate in self._candidates.values():
            self._add_pairs(candidate, now.mono)

    def handle_signal(self, signal: Signal, now: Instant) -> None:
        if isinstance(signal, IceCredentials) and self._theirs is None:
            self._theirs = signal
            self._direct_only_until = now.mono + DIRECT_HEAD_START_S
        elif isinstance(signal, Candidate) and len(self._candidates) < CANDIDATES_MAX:
            self._candidates[signal.address] = signal
            self._add_pairs(signal, now.mono)

    def handle_check(self, request: StunMessage, path: Path, now: Instant) -> None:
        """Take a request that was signed with our password."""
        if not self._resolve_roles(request):
            error = stun.error(_ROLE_CONFLICT, "Role Conflict")
            key = self._ours.password.encode()
            self._send(stun.encode(StunMethod.BINDING, StunKind.ERROR, request.transaction, error, key), path)
            return
        self._send(binding_response(request, path.address, self._ours), path)
        if path not in self._pairs and self._reflexive_count < REFLEXIVE_MAX:
            self._reflexive_count += 1
            self._pairs[path] = _Pair(_priority("prflx"), now.mono)
        if pair := self._pairs.get(path):
            if Attribute.USE_CANDIDATE in request.attributes and not self._controlling:
                pair.nominated = True
            if not pair.works:
                pair.check_at = now.mono  # the peer's NAT has just opened
            elif pair.nominated and not self._controlling:
                self._select(path)

    def handle_response(self, response: StunMessage, path: Path, now: Instant) -> None:
        """Take any response. It is ignored unless it answers a check of ours, with the peer's password."""
        pair = self._pairs.get(path)
        if pair is None or self._theirs is None or pair.transaction != response.transaction:
            return
        if not response.is_signed_by(self._theirs.password.encode()):
            return
        pair.transaction = b""
        pair.check_at = None
        if response.kind == StunKind.SUCCESS:
            pair.works = True
            if pair.nominated:
                self._select(path)
        elif response.error_code == _ROLE_CONFLICT and pair.checks < CHECKS_MAX:
            self._switch_role()
            pair.check_at = now.mono

    def drain(self, now: Instant) -> list[SendDatagram | PathSelected]:
        if self._theirs and not self._is_done:
            if self._direct_only_until is not None and now.mono >= self._direct_only_until:
                self._direct_only_until = None
            self._nominate(now.mono)
            if path := self._next_to_check(now.mono):
                self._check(path, self._theirs, now.mono)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _may_check(self, address: Address) -> bool:
        if address in self._local.own or address in self._local.lan:
            return False
        match scope(address[0]):
            case Scope.PRIVATE if self._hub_scope is Scope.PUBLIC and not self._local.lan:
                return False
            case Scope.MACHINE if self._hub_scope is not Scope.MACHINE:
                return False
        return may_follow(address, Scope.MACHINE)

    def _add_pairs(self, candidate: Candidate, now: float) -> None:
        """Plan checks of one of the peer's candidates: directly, through our relay, or both."""
        address = candidate.address
        if not self._may_check(address):
            return
        if may_relay(address, self._relay):
            self._pairs.setdefault(Path(address, relayed=True), _Pair(candidate.priority, now))
            if self._local.kind is NatKind.UDP_BLOCKED:
                return
        check_at = now + LAN_HEAD_START_S if self._local.shares_router(address) else now
        self._pairs.setdefault(Path(address), _Pair(candidate.priority, check_at))

    def _resolve_roles(self, request: StunMessage) -> bool:
        """Settle a claim by both ends to one role. Return False if it is the peer that must switch.

        The end with the greater tie-breaker controls.
        """
        our_role = Attribute.CONTROLLING if self._controlling else Attribute.CONTROLLED
        their_tie_breaker = request.attributes.get(our_role)
        if their_tie_breaker is None:
            return True
        should_control = self._tie_breaker >= their_tie_breaker
        if should_control == self._controlling:
            return False
        self._switch_role()
        return True

    def _switch_role(self) -> None:
        self._controlling = not self._controlling
        for pair in self._pairs.values():
            pair.transaction = b""
            pair.nominated = False

    def _ends_at_relay(self, path: Path) -> bool:
        candidate = self._candidates.get(path.address)
        return candidate is not None and candidate.kind == "relay"

    def _cost(self, path: Path) -> _Cost:
        relays = [path.relayed, self._ends_at_relay(path)].count(True)
        return _Cost(relays, -self._pairs[path].priority)

    def _nominate(self, now: float) -> None:
        """As the controlling end, nominate the best path that works, unless a nomination is under way."""
        if not self._controlling:
            return
        if any(pair.nominated and pair.check_at is not None for pair in self._pairs.values()):
            return
        working = [path for path, pair in self._pairs.items() if pair.works and not pair.nominated]
        if not working:
            return
        best = min(working, key=self._cost)
        if self._direct_only_until is None or self._cost(best).relays == 0:
            # A nomination is one more check, so it gets a fresh count of resendings.
            self._pairs[best] = _Pair(self._pairs[best].priority, now, works=True, nominated=True)

    def _next_to_check(self, now: float) -> Path | None:
        """Of the paths that are due, a nominated one goes first, then the least checked, then the best."""

        def order(path: Path) -> tuple[bool, int, _Cost]:
            pair = self._pairs[path]
            return not pair.nominated, pair.checks, self._cost(path)

        if now < self._may_check_at:
            return None
        due = [
            path for path, pair in self._pairs.items() if pair.check_at is not None and pair.check_at <= now
        ]
        return min(due, key=order, default=None)

    def _check(self, path: Path, theirs: IceCredentials, now: float) -> None:
        pair = self._pairs[path]
        if pair.checks >= CHECKS_MAX:
            pair.check_at = None
            return
        if not pair.transaction:  # a resent check keeps its id, so that a late answer still counts
            pair.transaction = self._random.randbytes(stun.TRANSACTION_BYTES)
        pair.check_at = now + CHECK_RESEND.delay_s(pair.checks)
        pair.checks += 1
        self._may_check_at = now + CHECK_INTERVAL_S
        attributes: dict[int, bytes] = {
            Attribute.USERNAME: f"{theirs.fragment}:{self._ours.fragment}".encode(),
            Attribute.PRIORITY: _priority("prflx").to_bytes(4),
            Attribute.CONTROLLING if self._controlling else Attribute.CONTROLLED: self._tie_breaker,
        }
        if self._controlling and pair.nominated:
            attributes[Attribute.USE_CANDIDATE] = b""
        key = theirs.password.encode()
        self._send(stun.encode(StunMethod.BINDING, StunKind.REQUEST, pair.transaction, attributes, key), path)

    def _select(self, path: Path) -> None:
        if not self._is_done:
            self._is_done = True
            self._outputs.append(PathSelected(path, self._ends_at_relay(path)))

    def _send(self, datagram: bytes, path: Path) -> None:
        self._outputs.append(SendDatagram(datagram, path))
