"""A hole punch that is asked for over UDP, and so needs no signaling session.

1. The caller sends a STUN request to the hub's UDP port. It names both agents.
2. The hub passes that to the callee as a `PunchRequest`, with the address at which it saw the caller.
3. The callee sends the STUN response straight to that address, which opens its own NAT. The caller's NAT lets
   it in, because the caller is dialling the address in the callee's record meanwhile.

Only our own nodes know of it, and nothing is sent twice. So a caller also opens a signaling session, at the
same moment, for whenever this fails.
"""

from random import Random

from attrs import frozen

from a2al.core.access import Policy
from a2al.core.addresses import Address, Path, Scope, as_ip, may_follow, scope
from a2al.core.bounded import LruCache, RateLimiter
from a2al.core.machine import Instant, Machine
from a2al.core.nat import stun
from a2al.core.nat.calls import CallThroughHub, Pair, may_follow_to_server
from a2al.core.nat.ice import SendDatagram
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.rendezvous import peer_scope
from a2al.core.nat.signaling import Hub, PunchRequest
from a2al.core.nat.stun import Attribute, StunKind, StunMessage, StunMethod

RESPONSE_TIMEOUT_S = 5.0
REQUESTS_REMEMBERED = 1024
RESPONSES_PER_S = 10  # through one hub
RESPONSES_BURST = 64


@frozen
class PathOpened:
    """A response has come by this path. Only a handshake will show that it was from the pair's peer."""

    pair: Pair
    path: Path


@frozen
class _SentRequest:
    """A request of ours that has had no response yet."""

    pair: Pair
    hub_scope: Scope
    local: LocalCandidates
    expires_at: float


def udp_address_of(call: CallThroughHub, *, may_be_public: bool) -> Address | None:
    """Give the address to which a call's request may be sent, or None if it must do without one.

    A hub that has a name is not looked up for this. One that has TLS hides who calls whom, and UDP would not.
    """
    host, _ = call.hub.address
    if call.hub.tls or not as_ip(host) or not may_follow_to_server(call.hub.address, call.source_scope):
        return None
    if scope(host) is Scope.PUBLIC and not may_be_public:
        return None
    return call.hub.address


class UdpPunches(Machine[SendDatagram | PathOpened]):
    """A node's side of the punches that are asked for over UDP, as caller and as callee.

    The source of a request can be forged. So a response is one datagram that is smaller than the request,
    and responses have a rate limit that is apart from that of `IncomingCalls`.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._sent: LruCache[bytes, _SentRequest] = LruCache(REQUESTS_REMEMBERED)  # by transaction id
        self._rate_limiter = RateLimiter(per_s=RESPONSES_PER_S, burst=RESPONSES_BURST)
        self._outputs: list[SendDatagram | PathOpened] = []

    @property
    def deadline(self) -> float | None:
        return None

    def request(self, pair: Pair, hub_address: Address, local: LocalCandidates, now: Instant) -> None:
        """Ask the peer for a punch, through the hub at an address that `udp_address_of` gave."""
        if local.kind in (NatKind.SYMMETRIC, NatKind.UDP_BLOCKED):
            return  # the hub would see us at no address that the peer can use
        caller, callee = pair
        hub_host, _ = hub_address
        transaction = self._random.randbytes(stun.TRANSACTION_BYTES)
        self._sent.put(transaction, _SentRequest(pair, scope(hub_host), local, now.mono + RESPONSE_TIMEOUT_S))
        names: stun.Attributes = {
            Attribute.CALLEE: str(callee).encode(),
            Attribute.CALLER: str(caller).encode(),
        }
        request = stun.encode(StunMethod.PUNCH, StunKind.REQUEST, transaction, names)
        self._outputs.append(SendDatagram(request, Path(hub_address)))

    def handle_request(
        self,
        request: PunchRequest,
        pair: Pair,
        policy: Policy | None,
        hub: Hub,
        hub_scope: Scope,
        local: LocalCandidates,
        now: Instant,
    ) -> None:
        """A hub says that the peer asks our agent for a punch.

        `policy` has the agent's access rules, and is None if there is no such agent here.
        """
        _, caller = pair
        if policy is None or caller in policy.denied or local.kind is NatKind.UDP_BLOCKED:
            return
        if _may_punch(request.address, hub_scope, local) and self._rate_limiter.try_acquire(hub, now.mono):
            response = stun.encode(StunMethod.PUNCH, StunKind.SUCCESS, request.transaction, {})
            self._outputs.append(SendDatagram(response, Path(request.address)))

    def handle_response(self, response: StunMessage, path: Path, now: Instant) -> None:
        """Take any STUN response. Only the first to each of our requests counts."""
        sent = self._sent.get(response.transaction)
        if sent is None or response.kind != StunKind.SUCCESS or path.relayed:
            return
        self._sent.discard(response.transaction)
        if now.mono < sent.expires_at and _may_punch(path.address, sent.hub_scope, sent.local):
            self._outputs.append(PathOpened(sent.pair, path))

    def drain(self, now: Instant) -> list[SendDatagram | PathOpened]:
        outputs, self._outputs = self._outputs, []
        return outputs


def _may_punch(address: Address, hub_scope: Scope, local: LocalCandidates) -> bool:
    """A peer behind our own router is left to ICE, which finds the way by the LAN."""
    return may_follow(address, peer_scope(hub_scope)) and not local.shares_router(address)
