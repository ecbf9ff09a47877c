"""Where this node is: what to publish, given how others see us, and what kind of NAT that shows."""

from collections.abc import Mapping, Sequence

from a2al.core.addresses import Address, Scope, as_ip, may_follow, scope
from a2al.core.dht.address_votes import ObservedAddressVotes
from a2al.core.dht.messages import Contact
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.signaling import Hub

PUBLISHED_MAX = 6


class AddressDiscovery:
    """Public and private peers see us differently, as do IPv4 and IPv6 ones, so each has its own poll.

    The first of them decides the kind of NAT, and that is public IPv4 if there is one.
    `announced` addresses override everything. The plain attributes are told to it from outside.
    """

    def __init__(self, announced: Sequence[Address]) -> None:
        self.local: Sequence[Address] = ()
        self.mapped: Address | None = None  # by our router, at our request
        self.hubs: Sequence[Hub] = ()
        self.reached: Mapping[bool, bool] = {}  # see `Exposure`
        self.is_relayed = False
        self.seems_blocked = False  # a seed answers over TCP, and nobody over UDP
        self.moves = 0  # how often the voters have found us at a new address
        self._met_public = False
        self._announced = list(announced)
        self._polls: dict[
            tuple[bool, bool], ObservedAddressVotes
        ] = {}  # by whether the voters are private, and on IPv6

    @property
    def is_translated(self) -> bool:
        return self._first is not None and self._first.is_translated

    @property
    def kind(self) -> NatKind:
        if self.is_relayed:
            return NatKind.UDP_BLOCKED
        if (poll := self._first) is None:
            return NatKind.UNKNOWN
        if not poll.is_translated:
            return NatKind.NONE
        if self._announced or self.mapped:
            return NatKind.FULL_CONE
        if poll.is_scattered:
            return NatKind.SYMMETRIC
        return NatKind.FULL_CONE if self.reached.get(":" in poll.standing[0]) else NatKind.RESTRICTED

    @property
    def apparent_kind(self) -> NatKind:
        """For the user, who should hear of a suspicion that the node does not act on."""
        return NatKind.UDP_BLOCKED if self.seems_blocked else self.kind

    @property
    def is_sheltered(self) -> bool:
        """Whether public strangers cannot reach us, so that nothing should be left with us."""
        hidden = self.kind in (NatKind.RESTRICTED, NatKind.SYMMETRIC, NatKind.UDP_BLOCKED)
        return hidden and self._first is not None and scope(self._first.standing[0]) is Scope.PUBLIC

    def wants_hubs(self, *, in_doubt_too: bool) -> bool:
        """In doubt are a node that nobody answers, and a public one that may have a firewall."""
        if self._announced:
            return False
        unproven = any(not private and ipv6 not in self.reached for private, ipv6 in self._polls)
        return self.is_translated or (in_doubt_too and (unproven or not self._polls))

    def voters(self) -> list[Contact]:
        """Whom to ask next whether our NAT still shows us as it did."""
        return self._first.voters[:1] if self._first else []

    def handle_report(self, voter: Contact, seen_as: Address, now: float) -> list[Contact]:
        """Count a vote. If it dissents, return the other voters, who should be asked again."""
        host = voter.address[0]
        if (":" in host) != (":" in seen_as[0]) or not may_follow(seen_as, scope(host)):
            return []
        if (side := (scope(host) is not Scope.PUBLIC, ":" in host)) not in self._polls:
            self._polls[side] = ObservedAddressVotes(seen_as, now)
        self._met_public |= scope(host) is Scope.PUBLIC
        moves = (poll := self._polls[side]).moves
        to_ask = poll.count(voter, seen_as, self.local, now)
        self.moves += poll is self._first and poll.moves != moves
        return to_ask

    def handle_network_change(self, now: float) -> list[Contact]:
        """Void the votes, and return those who cast them."""
        voters = [voter for poll in self._polls.values() for voter in poll.voters]
        for poll in self._polls.values():
            poll.void(now)
        return voters

    def handle_lost_contact(self, contact: Contact, now: float) -> None:
        for poll in self._polls.values():
            poll.handle_lost_contact(contact, now)

    def handle_tick(self, now: float) -> None:
        self._polls = {side: poll for side, poll in self._polls.items() if now < poll.expires_at}
        for poll in self._polls.values():
            poll.handle_tick(now)

    def addresses(self) -> list[Address]:
        if self._announced:
            return self._announced
        # Private addresses are of no use to a network that we meet only in public, so it is not told them.
        only_public = self._met_public and not any(private for private, _ in self._polls)
        local = [a for a in self.local if may_follow(a, Scope.PUBLIC if only_public else Scope.PRIVATE)]
        local.sort(key=lambda address: (-scope(address[0]), ":" in address[0]))
        observed = [self._polls[side].standing for side in sorted(self._polls)]
        return list(dict.fromkeys([*filter(None, [self.mapped]), *observed, *local]))[:PUBLISHED_MAX]

    def vantage(self, side: Scope) -> LocalCandidates:
        """Our addresses for a meeting at a hub on that side."""
        reach = max(side, Scope.PRIVATE)
        own = [a for a in self.local if scope(a[0]) >= reach or scope(a[0]) is side is Scope.MACHINE]
        given = [a for a in [*self._announced, self.mapped] if a and as_ip(a[0])]
        observed = [poll.standing for _, poll in sorted(self._polls.items()) if poll.is_current]
        seen = [a for a in dict.fromkeys([*given, *observed]) if scope(a[0]) >= reach and a not in own]
        lan = [a for a in self.local if scope(a[0]) is Scope.PRIVATE and a not in own]
        return LocalCandidates(self.kind, tuple(seen), tuple(own), tuple(lan))

    @property
    def _first(self) -> ObservedAddressVotes | None:
        return self._polls[min(self._polls)] if self._polls else None
