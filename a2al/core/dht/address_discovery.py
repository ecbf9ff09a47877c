"""Finding out this node's own addresses, and its kind of NAT, from where its peers say that they see it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attrs import define

from a2al.core.addresses import Address, Scope, as_ip, may_follow, origin, scope
from a2al.core.dht.messages import NodeContact
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.signaling import Hub

PUBLISHED_MAX = 6
VOTERS_MAX = 5
VOTES_LIFETIME_S = 600.0  # after the last vote
LOST_VOTER_S = 120.0  # for which a silent voter's vote is remembered
HOLD_S = 10.0  # the least time between two changes of the chosen address
RECHECK_PORT_S = HOLD_S  # the least time between asking the voters again, when one sees another port
RECHECK_HOST_S = 1.0  # and when one sees another host


@define
class _Vote:
    """Where one peer last saw us. `lost_at` is when it stopped answering."""

    voter: NodeContact
    seen_as: Address
    lost_at: float | None = None


class ObservedAddressVotes:
    """The latest votes of one group of peers on what our address is, and the `address` chosen from them.

    Each origin has one vote. An address is kept until most agree on another, and for `HOLD_S` at least.
    Each change makes us publish, which brings more votes, so behind a NAT that shows each peer its own port
    we would otherwise never stop. For the same reason a silent voter's port is remembered for a while.
    """

    def __init__(self, address: Address, now: float) -> None:
        self.address = address
        self.is_translated = False  # by a NAT, so that `address` is not one of our own
        self.is_current = True  # false from a change of network until the next vote
        self.moves = 0
        self.expires_at = now + VOTES_LIFETIME_S
        self._votes: dict[str, _Vote] = {}  # by origin, the oldest first
        self._held_until = now
        self._rechecked_at = now - RECHECK_PORT_S

    @property
    def voters(self) -> list[NodeContact]:
        """Those that still answer, the longest unheard first."""
        return [vote.voter for vote in self._votes.values() if vote.lost_at is None]

    @property
    def ports_vary(self) -> bool:
        """Whether no port has a majority of the votes for the chosen host, as behind symmetric NAT."""
        seen = [vote.seen_as for vote in self._votes.values()]
        ports = Counter(port for host, port in seen if host == self.address[0])
        return ports.total() > 1 and 2 * max(ports.values()) <= ports.total()

    def handle_vote(
        self, voter: NodeContact, seen_as: Address, local: Sequence[Address], now: float
    ) -> list[NodeContact]:
        """Count a vote. If it differs from the chosen address, return the voters to ask again."""
        self._votes.pop(origin(voter.address), None)
        others = list(self._votes.values())[-(VOTERS_MAX - 1) :]
        self._votes = {origin(vote.voter.address): vote for vote in [*others, _Vote(voter, seen_as)]}
        winner = self._winner()
        if winner != self.address and now >= self._held_until:
            self.address = winner
            if self.is_current:  # after a change of network, a new address is expected and may change again
                self._held_until = now + HOLD_S
                if winner in local or self._is_credible(winner, local):
                    self.moves += 1
        self.is_translated = self.address not in local and self._is_credible(self.address, local)
        self.is_current = True
        self.expires_at = now + VOTES_LIFETIME_S
        interval_s = RECHECK_PORT_S if seen_as[0] == self.address[0] else RECHECK_HOST_S
        if seen_as == self.address or now < self._rechecked_at + interval_s:
            return []
        self._rechecked_at = now
        return [vote.voter for vote in others if vote.seen_as != seen_as]

    def handle_network_change(self, now: float) -> None:
        """Discard the votes. The next one decides, and without one the chosen address soon expires."""
        self._votes = {}
        self.is_current = False
        self._held_until = now
        self.expires_at = now + HOLD_S

    def handle_lost_contact(self, contact: NodeContact, now: float) -> None:
        vote = self._votes.get(origin(contact.address))
        if vote and vote.voter == contact and vote.lost_at is None:
            vote.lost_at = now

    def handle_tick(self, now: float) -> None:
        self._votes = {
            voter_origin: vote
            for voter_origin, vote in self._votes.items()
            if vote.lost_at is None or now < vote.lost_at + LOST_VOTER_S
        }

    def _winner(self) -> Address:
        """The address that most voters see. If they agree only on a new host, the latest address there."""
        seen = [vote.seen_as for vote in self._votes.values() if vote.lost_at is None]
        [(address, count)] = Counter(seen).most_common(1)
        if 2 * count > len(seen) and not (address[0] == self.address[0] and self.ports_vary):
            return address
        [(host, count)] = Counter(host for host, _ in seen).most_common(1)
        if 2 * count > len(seen) and host != self.address[0]:
            return next(address for address in reversed(seen) if address[0] == host)
        return self.address

    def _is_credible(self, foreign: Address, local: Sequence[Address]) -> bool:
        """Whether to believe that a NAT shows us at this address, which is not one of our own."""
        if not local or scope(foreign[0]) <= Scope.LINK:
            return False
        same_family = [address for address in local if _is_ipv6(address) == _is_ipv6(foreign)]
        if not any(scope(host) is Scope.PUBLIC for host, _ in same_family):
            return True
        # One voter alone must not convince a host that has a public address that it is behind NAT.
        seen = [vote.seen_as for vote in self._votes.values()]
        return sum(1 for address in seen if address[0] == foreign[0] and address not in local) >= 2


class _VoterGroup(NamedTuple):
    """Peers that should all see us at the same address. Groups sort with public IPv4 first."""

    is_private: bool
    is_ipv6: bool


class AddressDiscovery:
    """What the node knows of where it is: the addresses to publish, and the kind of NAT in front of it.

    Public and private peers see us differently, as do IPv4 and IPv6 ones, so each group votes separately.
    The first group decides the kind of NAT. Addresses that the user has `announced` override everything.
    What the votes cannot show, such as a port mapping, is told to it by the node's NAT traversal.
    """

    def __init__(self, announced: Sequence[Address]) -> None:
        self.local: Sequence[Address] = ()  # of our own interfaces
        self.mapped: Address | None = None  # by our router, at our request
        self.hubs: Sequence[Hub] = ()  # at which we are registered
        self.reached: Mapping[bool, bool] = {}  # where strangers have got in, as `InboundEvidence` has it
        self.is_relayed = False  # everything goes through the relay, since UDP is blocked
        self.seems_blocked = False  # a seed answers over TCP, and nobody over UDP
        self.moves = 0  # how often the first group has found us at a new address
        self._has_met_public_peer = False
        self._announced = list(announced)
        self._votes: dict[_VoterGroup, ObservedAddressVotes] = {}

    @property
    def is_translated(self) -> bool:
        votes = self._deciding_votes
        return votes is not None and votes.is_translated

    @property
    def kind(self) -> NatKind:
        if self.is_relayed:
            return NatKind.UDP_BLOCKED
        votes = self._deciding_votes
        if votes is None:
            return NatKind.UNKNOWN
        if not votes.is_translated:
            return NatKind.NONE
        if self._announced or self.mapped:
            return NatKind.FULL_CONE
        if votes.ports_vary:
            return NatKind.SYMMETRIC
        return NatKind.FULL_CONE if self.reached.get(_is_ipv6(votes.address)) else NatKind.RESTRICTED

    @property
    def apparent_kind(self) -> NatKind:
        """The kind to show the user, who should also hear of a suspicion that the node does not act on."""
        return NatKind.UDP_BLOCKED if self.seems_blocked else self.kind

    @property
    def is_client_mode(self) -> bool:
        """Whether public strangers cannot reach us, so that nothing should be stored with us."""
        if self.kind not in (NatKind.RESTRICTED, NatKind.SYMMETRIC, NatKind.UDP_BLOCKED):
            return False
        votes = self._deciding_votes
        return votes is not None and scope(votes.address[0]) is Scope.PUBLIC

    def wants_hubs(self, *, in_doubt_too: bool) -> bool:
        """Whether to register at hubs, which a node behind NAT does.

        In doubt are a node that nobody answers, and a public one that may have a firewall.
        """
        if self._announced:
            return False
        if self.is_translated:
            return True
        if not in_doubt_too:
            return False
        public_groups = [group for group in self._votes if not group.is_private]
        return not self._votes or any(group.is_ipv6 not in self.reached for group in public_groups)

    def voters_to_recheck(self) -> list[NodeContact]:
        """Whom to ask next whether our NAT still shows us as it did."""
        votes = self._deciding_votes
        return votes.voters[:1] if votes else []

    def addresses(self) -> list[Address]:
        """The addresses for our endpoint records, the most widely useful first."""
        if self._announced:
            return self._announced
        # Private addresses are of no use to a network that we meet only in public, so it is not told them.
        only_public = self._has_met_public_peer and not any(group.is_private for group in self._votes)
        audience = Scope.PUBLIC if only_public else Scope.PRIVATE
        local = [address for address in self.local if may_follow(address, audience)]
        local.sort(key=lambda address: (-scope(address[0]), _is_ipv6(address)))
        mapped = [self.mapped] if self.mapped else []
        observed = [votes.address for votes in self._votes_in_order()]
        return list(dict.fromkeys([*mapped, *observed, *local]))[:PUBLISHED_MAX]

    def local_candidates(self, hub_scope: Scope) -> LocalCandidates:
        """The addresses to offer a peer that we meet at a hub of this scope."""
        least_scope = max(hub_scope, Scope.PRIVATE)
        own = [
            address
            for address in self.local
            if scope(address[0]) >= least_scope or scope(address[0]) is hub_scope is Scope.MACHINE
        ]
        given = [address for address in [*self._announced, self.mapped] if address and as_ip(address[0])]
        observed = [votes.address for votes in self._votes_in_order() if votes.is_current]
        seen = [
            address
            for address in dict.fromkeys([*given, *observed])
            if scope(address[0]) >= least_scope and address not in own
        ]
        lan = [address for address in self.local if scope(address[0]) is Scope.PRIVATE and address not in own]
        return LocalCandidates(self.kind, tuple(seen), tuple(own), tuple(lan))

    def handle_local_addresses(self, addresses: Sequence[Address]) -> None:
        self.local = addresses

    def handle_port_mapping(self, address: Address | None) -> None:
        self.mapped = address

    def handle_hubs(self, hubs: Sequence[Hub]) -> None:
        self.hubs = hubs

    def handle_reached(self, reached: Mapping[bool, bool]) -> None:
        self.reached = reached

    def handle_relayed(self, is_relayed: bool) -> None:
        self.is_relayed = is_relayed

    def handle_seems_blocked(self, seems_blocked: bool) -> None:
        self.seems_blocked = seems_blocked

    def handle_report(self, voter: NodeContact, seen_as: Address, now: float) -> list[NodeContact]:
        """Count where a peer saw us. If that differs from the chosen address, return those to ask again."""
        voter_scope = scope(voter.address[0])
        if _is_ipv6(voter.address) != _is_ipv6(seen_as) or not may_follow(seen_as, voter_scope):
            return []
        if voter_scope is Scope.PUBLIC:
            self._has_met_public_peer = True
        group = _VoterGroup(is_private=voter_scope is not Scope.PUBLIC, is_ipv6=_is_ipv6(seen_as))
        if group not in self._votes:
            self._votes[group] = ObservedAddressVotes(seen_as, now)
        votes = self._votes[group]
        moves_before = votes.moves
        to_ask = votes.handle_vote(voter, seen_as, self.local, now)
        if votes.moves != moves_before and votes is self._deciding_votes:
            self.moves += 1
        return to_ask

    def handle_network_change(self, now: float) -> list[NodeContact]:
        """Discard the votes, and return those who cast them."""
        voters = [voter for votes in self._votes.values() for voter in votes.voters]
        for votes in self._votes.values():
            votes.handle_network_change(now)
        return voters

    def handle_lost_contact(self, contact: NodeContact, now: float) -> None:
        for votes in self._votes.values():
            votes.handle_lost_contact(contact, now)

    def handle_tick(self, now: float) -> None:
        self._votes = {group: votes for group, votes in self._votes.items() if now < votes.expires_at}
        for votes in self._votes.values():
            votes.handle_tick(now)

    @property
    def _deciding_votes(self) -> ObservedAddressVotes | None:
        return self._votes[min(self._votes)] if self._votes else None

    def _votes_in_order(self) -> list[ObservedAddressVotes]:
        return [self._votes[group] for group in sorted(self._votes)]


def _is_ipv6(address: Address) -> bool:
    return ":" in address[0]
