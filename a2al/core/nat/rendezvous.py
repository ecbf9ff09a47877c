"""Opening a UDP path to a peer during one signaling session, by a hole punch and ICE side by side.

The punch is the quicker, since the QUIC handshakes themselves open the NATs. ICE tests more paths, those on
the LAN and through relays among them.
"""

from random import Random

from attrs import frozen

from a2al.core.addresses import Address, Path, Scope, may_follow
from a2al.core.backoff import Backoff
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.nat.ice import CandidateSender, Ice, PathSelected, SendDatagram
from a2al.core.nat.kinds import SYMMETRIC_TYPE, WIRE_TYPES, LocalCandidates, NatKind
from a2al.core.nat.signaling import (
    PUNCH_ADDRESSES_MAX,
    IceCredentials,
    NoAgent,
    PunchGo,
    PunchOffer,
    SendSignal,
    Signal,
)
from a2al.core.nat.stun import StunKind, StunMessage

LIFETIME_S = 12.0  # from when the peer answers
CALLER_TIMEOUT_S = 2.0  # a caller was in the session before us, so its first signal should be waiting
LINGER_S = 2.0  # after the session has closed, which a2ald's does as soon as it has a connection
SIGNALS_MAX = 128
CALL_RETRY = Backoff(first_s=0.15, max_s=0.6)  # a dead socket that a hub left in the session ends one call
ABSENT_PEER_RETRY = Backoff(first_s=1.0, max_s=4.0)

PUNCH_ROUNDS = 2
PUNCH_ROUND_S = 4.0
PORTS_GUESSED = 5  # on each side of the one that a symmetric NAT showed


@frozen
class PeerAnswered:
    """Somebody else has joined the signaling session. Only a handshake will show that it is the peer."""


@frozen
class SessionEnded:
    """We are out of the signaling session.

    Attributes:
        reason: Why, in words that fit into an error message.
        retry: The delays before further calls through that hub, or None if they would fare no better.
    """

    reason: str
    retry: Backoff | None = CALL_RETRY


@frozen
class PunchNow:
    """Dial this path now. The peer is dialling us at the same moment.

    A callee has no dial under way to give the path to, so with `is_callee` the driver starts a handshake.
    """

    path: Path
    is_callee: bool


@frozen
class CheckReceived:
    """An ICE check has come by this path, so the peer's NAT is open to us there."""

    path: Path


PunchOutput = SendSignal | SendDatagram | PunchNow
RendezvousOutput = PunchOutput | PathSelected | CheckReceived | PeerAnswered | SessionEnded


def peer_scope(hub_scope: Scope) -> Scope:
    """Give the scope to assume of a peer that we meet at a hub of this scope.

    A hub on our LAN may have public clients too, so only one on this machine lets the peer send us to a
    private address.
    """
    return Scope.MACHINE if hub_scope is Scope.MACHINE else Scope.PUBLIC


class Rendezvous(Machine[RendezvousOutput]):
    """One attempt to open a UDP path to a peer, as caller or as callee.

    Feed it signals and STUN messages until `is_over`. It reports paths, and makes no connection itself.

    `hub_scope` is the scope of the hub's address. A `known` peer is told our LAN addresses. A caller gives
    `answer_timeout_s`, which is how long the peer has to join, and a callee gives None. `opening_s` is how
    long our own socket to the hub took to open. The peer's may be as slow, so twice that is added.
    """

    def __init__(
        self,
        credentials: IceCredentials,
        local: LocalCandidates,
        hub_scope: Scope,
        random: Random,
        now: Instant,
        *,
        known: bool,
        opening_s: float,
        answer_timeout_s: float | None,
    ) -> None:
        calling = answer_timeout_s is not None
        self.answered_at: float | None = None
        self.is_over = False
        self._candidates = CandidateSender(credentials, local, known=known)
        self._ice = Ice(credentials, local, hub_scope, random, calling=calling)
        self._punch = Punch(local, hub_scope, calling=calling)
        self._events: list[CheckReceived | PeerAnswered | SessionEnded] = []
        self._signal_count = 0
        self._session_has_ended = False
        self._ends_at = now.mono + (answer_timeout_s or CALLER_TIMEOUT_S) + 2 * opening_s

    @property
    def peer_nat_type(self) -> int:
        """The number by which the peer described its NAT, or 0."""
        return self._punch.peer_nat_type

    @property
    def deadline(self) -> float | None:
        return earliest(self._ends_at, self._candidates.deadline, self._ice.deadline, self._punch.deadline)

    def handle_relay(self, address: Address, now: Instant) -> None:
        """We have a relay at this address."""
        self._candidates.handle_relay(address)
        self._ice.handle_relay(address, now)

    def handle_signal(self, signal: Signal | None, now: Instant) -> None:
        """Take a message from the hub. One that could not be decoded is None, and counts toward the limit."""
        self._signal_count += 1
        if self._signal_count > SIGNALS_MAX:
            self._end_session(SessionEnded("too many signals came", retry=None), now.mono)
        elif isinstance(signal, NoAgent):
            self._end_session(SessionEnded("the peer is not connected there", ABSENT_PEER_RETRY), now.mono)
        elif signal and not self._session_has_ended:
            if isinstance(signal, IceCredentials) and self.answered_at is None:
                self.answered_at = now.mono
                self._ends_at = now.mono + LIFETIME_S
                self._events.append(PeerAnswered())
            self._candidates.handle_signal(signal, now)
            self._ice.handle_signal(signal, now)
            self._punch.handle_signal(signal, now)

    def handle_stun(self, message: StunMessage, path: Path, now: Instant) -> None:
        """Take a check that was signed with our credentials, or any response."""
        if message.kind == StunKind.REQUEST:
            self._ice.handle_check(message, path, now)
            self._events.append(CheckReceived(path))
        else:
            self._ice.handle_response(message, path, now)

    def handle_socket_closed(self, now: Instant) -> None:
        self._end_session(SessionEnded("the hub closed the signaling session"), now.mono)

    def drain(self, now: Instant) -> list[RendezvousOutput]:
        if now.mono >= self._ends_at:
            self._end_session(SessionEnded("the peer did not join the signaling session"), now.mono)
            self.is_over = True
        events, self._events = self._events, []
        return [*events, *self._candidates.drain(now), *self._ice.drain(now), *self._punch.drain(now)]

    def _end_session(self, event: SessionEnded, now: float) -> None:
        """Report the end once. If the peer had answered, checks go on a little longer without the hub."""
        if self._session_has_ended:
            return
        self._session_has_ended = True
        linger_s = 0.0 if self.answered_at is None else LINGER_S
        self._ends_at = min(self._ends_at, now + linger_s)
        self._events.append(event)


class Punch(Machine[PunchOutput]):
    """A hole punch: both ends dial at one moment, so that each NAT takes the other's packets for replies.

    The caller sends a `PunchOffer` and times the answer. It then sends `PunchGo` and waits half that round
    trip, so that it dials just as the callee gets the signal. Two callers who land in one session each answer
    the other, and both get through.
    """

    def __init__(self, local: LocalCandidates, hub_scope: Scope, *, calling: bool) -> None:
        self.peer_nat_type = 0
        self._local = local
        self._source_scope = peer_scope(hub_scope)
        self._calling = calling
        self._outputs: list[PunchOutput] = []
        self._targets: list[Address] = []
        self._offered_at: float | None = None
        self._has_answered = False
        self._one_way_s: float | None = None  # for a signal to reach the peer
        self._rounds = 0
        self._go_at: float | None = None
        self._dial_at: float | None = None

    @property
    def deadline(self) -> float | None:
        return earliest(self._go_at, self._dial_at)

    def handle_signal(self, signal: Signal, now: Instant) -> None:
        match signal:
            case IceCredentials() if self._calling and self._offered_at is None:
                self._offered_at = now.mono
                self._send_offer(int(now.wall * 1000), is_answer=False)
            case PunchOffer(is_answer=False) if not self._has_answered:
                self._has_answered = True
                self._take_offer(signal)
                self._send_offer(signal.stamp, is_answer=True)
            case PunchOffer(is_answer=True) if self._offered_at is not None and self._one_way_s is None:
                self._take_offer(signal)
                self._one_way_s = (now.mono - self._offered_at) / 2
                self._go_at = now.mono
            case PunchGo() if not self._calling and self._rounds < PUNCH_ROUNDS:
                self._rounds += 1
                self._dial_at = now.mono

    def drain(self, now: Instant) -> list[PunchOutput]:
        if self._go_at is not None and now.mono >= self._go_at:
            self._outputs.append(SendSignal(PunchGo()))
            self._rounds += 1
            self._go_at = now.mono + PUNCH_ROUND_S if self._rounds < PUNCH_ROUNDS else None
            self._dial_at = now.mono + (self._one_way_s or 0)
        if self._dial_at is not None and now.mono >= self._dial_at:
            self._dial_at = None
            self._dial()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _send_offer(self, stamp: int, *, is_answer: bool) -> None:
        addresses = (self._local.seen + self._local.own)[:PUNCH_ADDRESSES_MAX]
        offer = PunchOffer(addresses, WIRE_TYPES[self._local.kind], stamp, is_answer)
        self._outputs.append(SendSignal(offer))

    def _take_offer(self, offer: PunchOffer) -> None:
        self.peer_nat_type = offer.nat_type
        allowed = [address for address in offer.addresses if may_follow(address, self._source_scope)]
        # A peer behind our own router is left to ICE, which finds the way by the LAN.
        self._targets = [address for address in allowed if not self._local.shares_router(address)]

    def _dial(self) -> None:
        relayed = self._local.kind is NatKind.UDP_BLOCKED
        for address in self._targets:
            self._outputs.append(PunchNow(Path(address, relayed), is_callee=not self._calling))
        if self.peer_nat_type == SYMMETRIC_TYPE and self._targets and not relayed:
            # Many such NATs count their ports up. A byte to each lets the peer's dial in from there.
            host, port = self._targets[0]
            for guess in range(max(1, port - PORTS_GUESSED), min(65535, port + PORTS_GUESSED) + 1):
                if guess != port:
                    self._outputs.append(SendDatagram(b"\0", Path((host, guess))))
