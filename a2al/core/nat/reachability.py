"""Keeping a node reachable.

`Reachability` decides when the node wants hubs, and what a change of address undoes. `HubRegistration` takes
the hubs that it proposes, and keeps the node registered at two of them.
"""

from collections.abc import Collection, Sequence

from attrs import define, frozen

from a2al.core.addresses import Address, scope
from a2al.core.backoff import Backoff
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.nat.signaling import HUBS_HELD, Hub
from a2al.core.nat.udp_probe import InboundEvidence

UNANSWERED_S = 1.0  # after which a node that nobody answers tries its seeds' hubs, to tell why
UNPROVEN_S = 20.0  # after which a public node that no stranger has reached takes hubs
ACTIVE_S = 60.0  # for which a node counts as active, after an agent has used a connection
ADDRESS_CHECK_S = 2.0  # while it is active. A router that changes its address tells nobody

CANDIDATES_MAX = 16
SLOW_S = 0.5  # after which a hub that has not answered gets another tried beside it
STEADY_S = 5.0  # a link that lasted this long is opened again at once
HUB_RETRY = Backoff(first_s=1.0, max_s=60.0)


@frozen(kw_only=True)
class NodeSituation:
    """What the rest of the node knows at one moment, as far as it bears on being reachable.

    Attributes:
        has_agents: Whether the node has any agent for peers to call.
        is_behind_nat: Whether peers see us at an address that is not our own.
        needs_hubs: Whether callers are known to need a hub to reach us.
        may_need_hubs: Whether they may: that also holds if nobody answers us, or no stranger has got in.
        seeds: The addresses of the seeds.
        registered_seeds: Those of them at whose hubs we are registered.
        contacts: The addresses of the nodes in the routing table.
        local_addresses: Our port on each of our interfaces.
        published_addresses: The addresses that our records give.
        last_active_at: When an agent last used a connection, if any did. It is read only behind NAT.
    """

    has_agents: bool
    is_behind_nat: bool
    needs_hubs: bool
    may_need_hubs: bool
    seeds: Sequence[Address]
    registered_seeds: Sequence[Address]
    contacts: Sequence[Address]
    local_addresses: Sequence[Address]
    published_addresses: Sequence[Address]
    last_active_at: float | None


@frozen
class OfferRelay:
    """The relay has changed, so tell the signaling sessions that are open."""


@frozen
class RouteChanged:
    """The node's traffic now goes through the relay, or directly again."""

    is_relayed: bool


@frozen
class TrustUdp:
    """Forget any suspicion or proof that UDP is blocked."""


@frozen
class RemapPort:
    """Give up the router's port mapping, and ask for a new one."""


@frozen
class RediscoverAddress:
    """Look at the interfaces again, and ask peers anew where they see us."""


@frozen
class Reconnect:
    """Open the links to hubs again, probe the relay, and abandon the signaling sessions that are open."""


@frozen
class ProbeConnections:
    """Have every QUIC connection find out whether its path still works."""


@frozen
class UseHubs:
    """Register at some of these hubs, of which the best come first. With none, leave all hubs."""

    hubs: Sequence[Hub]


@frozen
class UseHubsOfNodes:
    """Do as for `UseHubs`, with the hubs of the nodes at these addresses."""

    addresses: Sequence[Address]


@frozen
class WarnIfNoHub:
    """The node cannot be called without a hub, so the user should be told if all have failed."""


@frozen
class PublishReachability:
    """Bring the node's records and status up to date.

    `seems_blocked` means that a seed answers over TCP, and nobody over UDP. With `check_address`, also ask a
    peer whether it still sees us at the same address.
    """

    seems_blocked: bool
    check_address: bool


ReachabilityOutput = (
    OfferRelay
    | RouteChanged
    | TrustUdp
    | RemapPort
    | RediscoverAddress
    | Reconnect
    | ProbeConnections
    | UseHubs
    | UseHubsOfNodes
    | WarnIfNoHub
    | PublishReachability
)


class Reachability(Machine[ReachabilityOutput]):
    """Decides when a node wants hubs, and what must be done again when its address or route changes.

    Its inputs are states, and it notices for itself which have changed. So a driver may report them all
    whenever any might have.

    `own_hubs` are the user's choice, if any, and are used in place of those of seeds and peers. `evidence` is
    the port's, which this machine reads, and clears where a change has made it stale.
    """

    def __init__(self, own_hubs: Sequence[Hub], evidence: InboundEvidence, now: Instant) -> None:
        self._own_hubs = own_hubs
        self._evidence = evidence
        self._began_at = now.mono
        self._check_address_at = now.mono
        self._relay: Address | None = None
        self._is_relayed = False
        self._moves = 0
        self._situation: NodeSituation | None = None
        self._deadline: float | None = None
        self._outputs: list[ReachabilityOutput] = []

    @property
    def deadline(self) -> float | None:
        return self._deadline

    def handle_network_change(self) -> None:
        """An interface has changed, or the machine has slept. Follow it with `handle_interfaces`."""
        self._evidence.forget_network()
        self._outputs += [TrustUdp(), RemapPort(), RediscoverAddress(), Reconnect()]

    def handle_interfaces(self, before: Collection[Address], after: Collection[Address]) -> None:
        """Take our local addresses as they were before a change of network, and as they are now."""
        only_gained = set(before) < set(after)  # one address more, such as a container's, breaks nothing
        if not only_gained:
            self._outputs.append(ProbeConnections())

    def handle_route(self, relay: Address | None, *, is_udp_blocked: bool) -> None:
        """Take the address of our relay, and whether UDP has been shown to be blocked."""
        if relay != self._relay:
            self._relay = relay
            self._outputs.append(OfferRelay())
        if is_udp_blocked != self._is_relayed:
            self._is_relayed = is_udp_blocked
            # Peers now see us at another address. Links to hubs are on TCP, and are not affected.
            self._outputs += [RouteChanged(is_udp_blocked), RediscoverAddress(), ProbeConnections()]

    def handle_moves(self, moves: int) -> None:
        """Take the count of the times that peers have found us at a new address."""
        if moves != self._moves:
            self._moves = moves
            self._evidence.forget_strangers()
            self._outputs += [Reconnect(), ProbeConnections()]

    def handle_situation(self, situation: NodeSituation, now: Instant) -> None:
        """Decide which hubs to use, and what to publish."""
        self._situation = situation
        self._deadline = None
        for host, _ in situation.published_addresses:
            self._evidence.add_contacted(host)  # a node behind our own router has that IP, and is no stranger
        uses_hubs = self._choose_hubs(situation, now.mono)
        if self._own_hubs or (situation.is_behind_nat and situation.contacts):
            self._outputs.append(WarnIfNoHub())
        seems_blocked = uses_hubs and self._seems_blocked(situation, now.mono)
        check_address = self._start_address_check(situation, now.mono)
        self._outputs.append(PublishReachability(seems_blocked, check_address))

    def handle_timeout(self, now: Instant) -> None:
        """Decide again from the last situation. Giving `handle_situation` a fresh one does as well."""
        if self._situation:
            self.handle_situation(self._situation, now)

    def drain(self, now: Instant) -> list[ReachabilityOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _choose_hubs(self, situation: NodeSituation, now: float) -> bool:
        """Say which hubs to use, and return whether there are any."""
        if situation.has_agents and self._own_hubs:
            self._outputs.append(UseHubs(self._own_hubs))
            return True
        if situation.has_agents and self._wants_hubs(situation, now):
            nodes = _nodes_with_hubs(situation)
            self._outputs.append(UseHubsOfNodes(nodes))
            return bool(nodes)
        self._outputs.append(UseHubs([]))
        return False

    def _wants_hubs(self, situation: NodeSituation, now: float) -> bool:
        """A node that only may need hubs first waits for evidence that it does not."""
        waits_until = self._began_at + (UNPROVEN_S if situation.contacts else UNANSWERED_S)
        if now >= waits_until:
            return situation.may_need_hubs
        self._wake_by(waits_until)
        return situation.needs_hubs

    def _seems_blocked(self, situation: NodeSituation, now: float) -> bool:
        """Whether a seed's hub answers over TCP, while that seed and all others are silent over UDP."""
        if situation.contacts:
            return False
        for host, _ in situation.registered_seeds:
            if self._evidence.is_silent(host, now):
                return True
            self._wake_by(self._evidence.silent_at(host))
        return False

    def _start_address_check(self, situation: NodeSituation, now: float) -> bool:
        """Return whether a check of our outside address is due, and plan the next."""
        if not situation.is_behind_nat or situation.last_active_at is None:
            return False
        if now >= situation.last_active_at + ACTIVE_S:
            return False
        is_due = now >= self._check_address_at
        if is_due:
            self._check_address_at = now + ADDRESS_CHECK_S
        self._wake_by(self._check_address_at)
        return is_due

    def _wake_by(self, deadline: float | None) -> None:
        self._deadline = earliest(self._deadline, deadline)


def _nodes_with_hubs(situation: NodeSituation) -> list[Address]:
    """The nodes whose hubs to try: first the seeds that answer, or all seeds if nobody does, then others."""
    contacts = situation.contacts
    seeds = [seed for seed in situation.seeds if seed in contacts or not contacts]
    ours = {*situation.local_addresses, *situation.published_addresses}
    others = [address for address in dict.fromkeys([*seeds, *contacts]) if address not in ours]
    # A private hub is of no use to a public caller.
    widest = max((scope(host) for host, _ in others), default=None)
    return [address for address in others if scope(address[0]) is widest][:CANDIDATES_MAX]


@frozen
class JoinHub:
    """Open a link to the hub, in place of any that there is, and register every agent on it."""

    hub: Hub


@frozen
class LeaveHub:
    """Close the link to the hub."""

    hub: Hub


@define
class _Link:
    """A link to a hub. `since` is when it came up, or until then, when it was asked for."""

    since: float
    is_up: bool = False
    was_up: bool = False  # it, or a link that it replaces


@frozen
class _Retry:
    """When a hub may be tried again, after so many failures in a row."""

    at: float
    failures: int


class HubRegistration(Machine[JoinHub | LeaveHub]):
    """Keeps a node registered at two hubs, out of a list of candidates.

    A hub stays in `held` while its link is opened again, so that a brief break republishes nothing.
    """

    def __init__(self) -> None:
        self._deadline: float | None = None
        self._candidates: Sequence[Hub] = ()
        self._links: dict[Hub, _Link] = {}
        self._retries: dict[Hub, _Retry] = {}
        self._outputs: list[JoinHub | LeaveHub] = []

    @property
    def deadline(self) -> float | None:
        return self._deadline

    @property
    def held(self) -> list[Hub]:
        """The hubs that the node's records should name."""
        return sorted((hub for hub, link in self._links.items() if link.was_up), key=lambda hub: hub.url)

    @property
    def is_looking(self) -> bool:
        """Whether a first hub may be moments away."""
        return bool(self._links) and not self.held

    def handle_candidates(self, candidates: Sequence[Hub]) -> None:
        """Take the hubs to choose from, with the best first. With none, no hub is wanted."""
        self._candidates = candidates[:CANDIDATES_MAX]
        self._retries = {hub: retry for hub, retry in self._retries.items() if hub in self._candidates}
        if not candidates:
            self._leave(list(self._links))

    def handle_registered(self, hub: Hub, now: Instant) -> None:
        """A hub has acknowledged all our agents. Once enough have, the slower ones are left."""
        link = self._links.get(hub)
        if link is None or link.is_up:
            return
        self._links[hub] = _Link(now.mono, is_up=True, was_up=True)
        held = self.held
        if len(held) >= HUBS_HELD:
            self._leave([other for other in self._links if other not in held])

    def handle_lost(self, hub: Hub, now: Instant) -> None:
        """A link has ended, or could not be opened."""
        link = self._links.pop(hub, None)
        if link is None:
            return
        if link.is_up and now.mono - link.since >= STEADY_S:
            self._retries.pop(hub, None)
            self._join(hub, now.mono, was_up=True)
        else:
            earlier_failures = self._retries[hub].failures if hub in self._retries else 0
            self._retries[hub] = _Retry(now.mono + HUB_RETRY.delay_s(earlier_failures), earlier_failures + 1)

    def handle_moved(self, now: Instant) -> None:
        """Our address has changed. Links from the old one die silently, so all are opened again."""
        self._retries.clear()
        for hub, link in self._links.items():
            self._join(hub, now.mono, was_up=link.was_up)

    def drain(self, now: Instant) -> list[JoinHub | LeaveHub]:
        self._deadline = None
        for hub in self._candidates:
            promising = [
                link for link in self._links.values() if link.was_up or now.mono < link.since + SLOW_S
            ]
            if len(promising) >= HUBS_HELD:
                slow_at = [link.since + SLOW_S for link in promising if not link.was_up]
                self._deadline = earliest(self._deadline, *slow_at)
                break
            retry = self._retries.get(hub)
            if retry and now.mono < retry.at:
                self._deadline = earliest(self._deadline, retry.at)
            elif hub not in self._links:
                self._join(hub, now.mono, was_up=False)
        outputs, self._outputs = self._outputs, []
        return outputs

    def _join(self, hub: Hub, now: float, *, was_up: bool) -> None:
        self._links[hub] = _Link(now, was_up=was_up)
        self._outputs.append(JoinHub(hub))

    def _leave(self, hubs: list[Hub]) -> None:
        for hub in hubs:
            del self._links[hub]
            self._outputs.append(LeaveHub(hub))
