"""Calls through hubs, from both ends: which ones a dial makes, and which ones a node answers.

A call is a request to a hub to bring a peer into a signaling session. Each end then runs a `Rendezvous`.
"""

from collections.abc import Collection, Iterable, Sequence

from attrs import define, frozen

from a2al.core.access import Policy
from a2al.core.addresses import Address, Scope, may_follow, scope
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.errors import InvalidAID
from a2al.core.identity.aid import AID
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.nat.rendezvous import SessionEnded
from a2al.core.nat.signaling import HUBS_CALLED_MAX, Hub, Incoming, PunchRequest

STAGGER_S = 0.25  # between the first calls through two hubs
AFTER_ANSWER_S = 1.5  # whoever answered on one hub may not be the peer, so the others are still called
ANSWER_TIMEOUT_S = 1.5  # for the peer to join the session, and half as long again at each try
TRIES = 4  # through one hub

ANSWERING_MAX = 64
ANSWERING_PER_PAIR_MAX = 4
ANSWERS_PER_S = 10  # through one hub
PAIRS_REMEMBERED = 4096
SAME_CALL_S = 0.5
OTHER_HUB_S = 0.2

Pair = tuple[AID, AID]
"""One of our agents, and then a peer."""


def may_follow_to_server(address: Address, source_scope: Scope) -> bool:
    """Like `may_follow`, for a hub or a TURN server. Only a source on this machine may name one that is."""
    host, _ = address
    if scope(host) is Scope.MACHINE and source_scope is not Scope.MACHINE:
        return False
    return may_follow(address, source_scope)


@frozen
class CallThroughHub:
    """Call the peer through a hub, and report how that goes.

    Attributes:
        hub: The hub to call through.
        source_scope: The scope of whoever named the hub. A public source may not send us to a private one.
        answer_timeout_s: How long the peer has to join the signaling session.
        is_invited: Whether the peer gave us this hub as our contact, and not only in its record.
    """

    hub: Hub
    source_scope: Scope
    answer_timeout_s: float
    is_invited: bool = False

    def may_be_public(self, own_hubs: Collection[Hub], *, reaches_internet: bool) -> bool:
        """Say whether the hub may be on the internet. On a LAN, the user must have named it.

        Args:
            own_hubs: The hubs that the user chose for this node.
            reaches_internet: Whether the node's network has public nodes.
        """
        return reaches_internet or self.is_invited or self.hub in own_hubs


@define
class _HubAttempts:
    """The calls through one hub: when the next is due, and how the last one ended."""

    source_scope: Scope
    call_at: float | None
    is_invited: bool
    is_calling: bool = False
    tries: int = 0
    reason: str = ""


class RendezvousAttempts(Machine[CallThroughHub]):
    """The calls that one dial makes through a peer's hubs: when to make each, and why they failed.

    `answered_at` is when somebody first answered any of them.
    """

    def __init__(self) -> None:
        self.answered_at: float | None = None
        self._hubs: dict[Hub, _HubAttempts] = {}

    @property
    def deadline(self) -> float | None:
        return earliest(*(attempts.call_at for attempts in self._hubs.values()))

    @property
    def are_over(self) -> bool:
        """Whether no call is in progress and none is planned."""
        return not any(
            attempts.is_calling or attempts.call_at is not None for attempts in self._hubs.values()
        )

    @property
    def reasons(self) -> list[tuple[str, str]]:
        """Each hub's URL, and why the last call through it failed."""
        return [(hub.url, attempts.reason or "it was not answered") for hub, attempts in self._hubs.items()]

    def add(self, hubs: Iterable[Hub], source_scope: Scope, at: float, *, is_invited: bool = False) -> None:
        """Plan calls through these hubs, one after another, from `at` on the monotonic clock."""
        for hub in hubs:
            attempts = self._hubs.get(hub)
            if attempts is None:
                if len(self._hubs) < 2 * HUBS_CALLED_MAX:
                    self._hubs[hub] = _HubAttempts(source_scope, at, is_invited)
                    at += STAGGER_S
            elif source_scope < attempts.source_scope:
                # A nearer source may send us to a hub that the earlier one could not.
                attempts.source_scope = source_scope
                attempts.call_at = None if attempts.is_calling else at

    def handle_answered(self, now: Instant) -> None:
        """Somebody has answered one call, so put the others off."""
        if self.answered_at is None:
            self.answered_at = now.mono
        for attempts in self._hubs.values():
            if attempts.call_at is not None:
                attempts.call_at = max(attempts.call_at, now.mono + AFTER_ANSWER_S)

    def handle_ended(self, hub: Hub, ended: SessionEnded, now: Instant) -> None:
        """A call is over. Plan its retry, and if nobody has answered yet, try the next hub at once."""
        attempts = self._hubs[hub]
        attempts.is_calling = False
        attempts.reason = ended.reason
        if ended.retry is not None and attempts.tries < TRIES:
            attempts.call_at = now.mono + ended.retry.delay_s(attempts.tries - 1)
        if self.answered_at is None:
            for other in self._hubs.values():
                if not other.tries:
                    other.call_at = now.mono
                    break

    def handle_sign_of_life(self, now: Instant) -> None:
        """The peer has just shown up, so make the calls that failed again."""
        for attempts in self._hubs.values():
            if attempts.tries and not attempts.is_calling:
                attempts.call_at = now.mono

    def drain(self, now: Instant) -> list[CallThroughHub]:
        calls = []
        for hub, attempts in self._hubs.items():
            if attempts.call_at is not None and now.mono >= attempts.call_at:
                timeout_s = ANSWER_TIMEOUT_S * (1 + attempts.tries / 2)
                calls.append(CallThroughHub(hub, attempts.source_scope, timeout_s, attempts.is_invited))
                attempts.call_at = None
                attempts.is_calling = True
                attempts.tries += 1
        return calls


@frozen
class AnswerCall:
    """Join the pair's signaling session at this hub as the callee, and call `handle_answer_ended` after."""

    pair: Pair
    hub: Hub


@frozen
class OpenSession:
    """A signaling session that we are in, as caller or as callee."""

    hub: Hub
    is_calling: bool
    began_at: float
    answered_at: float | None

    def covers_call(self, hub: Hub, now: float) -> bool:
        """Say whether this session already deals with a call from its peer that `hub` has just announced."""
        if hub == self.hub:
            # The hub puts the caller in with us, unless we were paired earlier and this is a new call.
            return self.answered_at is None or now < self.answered_at + SAME_CALL_S
        # a2ald calls through all our hubs at once, and expects one answer.
        return not self.is_calling and now < self.began_at + OTHER_HUB_S


def pair_of(incoming: Incoming | PunchRequest) -> Pair | None:
    """Read whom a call is for and whom it claims to be from. Return None if either is not an AID."""
    try:
        return AID(incoming.target), AID(incoming.caller)
    except InvalidAID:
        return None


class IncomingCalls(Machine[AnswerCall]):
    """Decides which calls a node answers, and which peers are known well enough to be told LAN addresses.

    Who is calling is only a claim, which the certificate of the connection will settle. Anyone can make us
    open a socket and send datagrams by calling, so the answers are limited in number and in rate.
    """

    def __init__(self) -> None:
        self.answering = 0  # how many calls are being answered
        self._rate_limiter = RateLimiter(per_s=ANSWERS_PER_S, burst=ANSWERING_MAX)
        self._dialled: LruCache[Pair, bool] = LruCache(PAIRS_REMEMBERED)
        self._outputs: list[AnswerCall] = []

    @property
    def deadline(self) -> float | None:
        return None

    def is_known(self, pair: Pair, policy: Policy | None) -> bool:
        """Say whether our agent allows the peer by name, or has connected to it before."""
        _, peer = pair
        if policy is not None and peer in policy.allowed:
            return True
        return self._dialled.get(pair) is not None

    def handle_call(
        self, pair: Pair, hub: Hub, policy: Policy | None, sessions: Sequence[OpenSession], now: Instant
    ) -> None:
        """A hub says that the peer is calling our agent.

        `policy` has the agent's access rules, and is None if there is no such agent here. `sessions` are
        those that the pair is in already.
        """
        _, caller = pair
        if policy is None or caller in policy.denied:
            return
        if any(session.covers_call(hub, now.mono) for session in sessions):
            return
        if self.answering >= ANSWERING_MAX or len(sessions) >= ANSWERING_PER_PAIR_MAX:
            return
        if self._rate_limiter.try_acquire(hub, now.mono):
            self.answering += 1
            self._outputs.append(AnswerCall(pair, hub))

    def handle_answer_ended(self) -> None:
        """The rendezvous of one `AnswerCall` is over, which frees its slot."""
        self.answering -= 1

    def handle_connected(self, pair: Pair, *, dialled: bool) -> None:
        """The pair has a connection. That makes the peer known only if we dialled, since anyone may call."""
        if dialled:
            self._dialled.put(pair, True)

    def drain(self, now: Instant) -> list[AnswerCall]:
        outputs, self._outputs = self._outputs, []
        return outputs
