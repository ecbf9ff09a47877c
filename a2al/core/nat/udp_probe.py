"""What the traffic on a node's port shows: whether strangers get in, and whether UDP gets out.

`InboundEvidence` keeps the facts. `UdpProbe` acts on them where the node has a relay to fall back on.
"""

from collections.abc import Callable

from attrs import field, frozen

from a2al.core.addresses import Address, Path, Scope, may_relay, scope
from a2al.core.machine import Instant, Machine

NAT_MEMORY_S = 300.0  # that a NAT may keep a hole open, one that an earlier process made too
HOSTS_MAX = 65_536
FIRST_SILENCE_S = 0.5  # after which UDP is suspected, where it has never been answered
SILENCE_S = 1.5  # the same, where it has
PROOFS = 3  # answers that come by the relay alone, before UDP that has worked counts as blocked
RETRY_UDP_S = 1.0  # at most this often, while it is blocked


class InboundEvidence:
    """A record of whom the node's port has sent to directly, and whom it has heard from.

    A datagram from a public host that we have not lately sent to shows that strangers can reach us. `reached`
    has a key for each address family where that has happened: True for IPv6, and False for IPv4. The value is
    whether it came too late to have used a hole that an earlier process made.

    A request with nothing after it from the same scope, such as the internet or the LAN, is a silence.
    """

    def __init__(self, now: float) -> None:
        self.reached: dict[bool, bool] = {}
        # Two generations, so that each host is remembered for at least NAT_MEMORY_S with no time of its own.
        self._contacted: set[str] = set()
        self._contacted_before: set[str] = set()
        self._rotate_at = now + NAT_MEMORY_S
        self._conclusive_at = now + NAT_MEMORY_S
        self._heard: set[Scope] = set()
        self._unanswered_since: dict[Scope, float] = {}
        # Notes a host that we send to. It is the set's own method because every send calls it.
        self.add_contacted: Callable[[str], None] = self._contacted.add

    def silent_at(self, host: str) -> float | None:
        """When UDP to this host's scope counts as silent, unless something comes from there first."""
        side = scope(host)
        since = self._unanswered_since.get(side)
        if since is None:
            return None
        return since + (SILENCE_S if side in self._heard else FIRST_SILENCE_S)

    def is_silent(self, host: str, now: float) -> bool:
        silent_at = self.silent_at(host)
        return silent_at is not None and now >= silent_at

    def has_heard_from_scope_of(self, host: str) -> bool:
        return scope(host) in self._heard

    def is_familiar(self, host: str) -> bool:
        """Whether a datagram from this host would teach nothing. It is asked for each, so it is quick."""
        return host in self._contacted and scope(host) not in self._unanswered_since

    def add_request(self, host: str, now: float) -> bool:
        """Note a request to this host. Return whether that changes `silent_at`."""
        self._rotate_if_due(now)
        if scope(host) in self._unanswered_since:
            return False
        self._unanswered_since[scope(host)] = now
        return True

    def add_received(self, host: str, now: float) -> bool:
        """Note a datagram that came directly. Return whether it ends a silence or changes `reached`."""
        side = scope(host)
        was_silent = self.is_silent(host, now)
        self._unanswered_since.pop(side, None)
        self._heard.add(side)
        if host in self._contacted_before:  # its own datagrams may be what keeps the hole open
            self._contacted.add(host)
        if side is not Scope.PUBLIC or host in self._contacted:
            return was_silent
        self._rotate_if_due(now)
        is_ipv6 = ":" in host
        before = self.reached.get(is_ipv6)
        self.reached[is_ipv6] = bool(before) or now >= self._conclusive_at
        return was_silent or self.reached[is_ipv6] != before

    def forget_strangers(self) -> None:
        """Forget that strangers got in, which was true of an address that we no longer have."""
        self.reached = {}

    def forget_network(self) -> None:
        """Forget all that was true only of the network that we have left."""
        self.forget_strangers()
        self._heard = set()
        self._unanswered_since = {}

    def _rotate_if_due(self, now: float) -> None:
        if len(self._contacted) >= HOSTS_MAX:
            # Some hosts are forgotten early, and their replies would pass for strangers' datagrams.
            self._conclusive_at = now + NAT_MEMORY_S
        elif now < self._rotate_at:
            return
        self._contacted_before = self._contacted.copy()
        self._contacted.clear()  # in place, for `add_contacted`
        self._rotate_at = now + NAT_MEMORY_S


@frozen
class SendCopy:
    """Send a second copy of a DHT request, by the way that the first did not take."""

    datagram: bytes = field(repr=False)
    path: Path


@frozen
class ProbeRelay:
    """Find out soon whether the relay still works."""


@frozen
class EvidenceChanged:
    """Something has been learned about the port, so what was decided from the evidence needs another look."""


UdpProbeOutput = SendCopy | ProbeRelay | EvidenceChanged


class UdpProbe(Machine[UdpProbeOutput]):
    """Decides whether UDP is blocked, so that all the node's traffic must go through its relay.

    Silence alone may only mean that the peers are down. So it makes UDP suspect, and the DHT's requests then
    go through the relay as well. UDP `is_blocked` once answers come by the relay alone. From then on a
    request is copied to plain UDP now and then, and any datagram that comes back that way ends the block.

    Silence is judged only in `handle_timeout`, so no datagram begins or ends a suspicion by itself.
    """

    def __init__(self, evidence: InboundEvidence) -> None:
        self.is_blocked = False
        self._evidence = evidence
        self._relay: Address | None = None
        self._is_suspect = False
        self._judged_at = 0.0
        self._proofs = 0
        self._last_request: tuple[bytes, Address] | None = None
        self._retry_udp_at = 0.0
        self._outputs: list[UdpProbeOutput] = []

    @property
    def deadline(self) -> float | None:
        if not self._is_suspect:
            return self._evidence.silent_at(self._relay[0]) if self._relay else None
        if self._is_silent(self._judged_at):
            return None
        return self._judged_at  # the silence has been broken since, so a new verdict is overdue

    def needs_relay(self, address: Address) -> bool:
        """Say whether datagrams to this address must go through the relay."""
        return self.is_blocked and may_relay(address, self._relay)

    def handle_relay(self, address: Address | None) -> None:
        """The node has a relay at this address, or has lost its relay."""
        self._relay = address

    def handle_request_sent(self, datagram: bytes, address: Address, now: Instant) -> None:
        """A DHT request has left, by the way that `needs_relay` gave."""
        self._last_request = datagram, address
        if self.needs_relay(address):
            if now.mono >= self._retry_udp_at:
                self._retry_udp_at = now.mono + RETRY_UDP_S
                self._outputs.append(SendCopy(datagram, Path(address)))
        elif self._is_suspect:
            self._outputs.append(SendCopy(datagram, Path(address, relayed=True)))
        if self._evidence.add_request(address[0], now.mono) and self._relay:
            self._outputs.append(EvidenceChanged())

    def handle_direct_datagram(self, host: str, now: Instant) -> None:
        """A datagram has come by plain UDP. One from a host that `is_familiar` need not be reported."""
        if self._evidence.add_received(host, now.mono):
            self._outputs.append(EvidenceChanged())

    def handle_relayed_answer(self, host: str) -> None:
        """A DHT datagram has come through the relay, from a host that we would reach directly."""
        if self._is_suspect and not self.is_blocked:
            self._proofs += 1
            # More are needed where UDP has worked, since loss alone can silence it for a moment.
            needed = PROOFS if self._evidence.has_heard_from_scope_of(host) else 1
            self.is_blocked = self._proofs >= needed
            self._outputs.append(EvidenceChanged())

    def handle_network_change(self) -> None:
        """Trust UDP again, since the new network may have no firewall."""
        self._is_suspect = False
        self.is_blocked = False

    def handle_timeout(self, now: Instant) -> None:
        was_suspect = self._is_suspect
        self._is_suspect = self._is_silent(now.mono)
        self._judged_at = now.mono
        if not self._is_suspect:
            self.is_blocked = False
        elif not was_suspect and self._last_request:
            self._proofs = 0
            datagram, address = self._last_request
            self._outputs.append(ProbeRelay())  # it may have been over UDP too
            self._outputs.append(SendCopy(datagram, Path(address, relayed=True)))

    def drain(self, now: Instant) -> list[UdpProbeOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _is_silent(self, now: float) -> bool:
        """Whether UDP is silent towards the part of the network where the relay could stand in for it."""
        return self._relay is not None and self._evidence.is_silent(self._relay[0], now)
