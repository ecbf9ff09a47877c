"""Which addresses to publish: where other nodes see us, and where our own interfaces are."""

from collections import Counter
from collections.abc import Sequence

from attrs import Factory, define, frozen

from a2al.core.addresses import Address, Scope, may_follow, origin, scope
from a2al.core.dht.messages import Contact

VOTERS = 5
POLL_LIFETIME_S = 600.0
HOLD_S = 10.0
PUBLISHED_MAX = 6


@frozen
class _Vote:
    voter: Contact
    seen_as: Address


@define
class _Poll:
    """The latest votes from one side of the network, by origin, and the address that stands."""

    standing: Address
    held_until: float
    ask_again_at: float
    voted_at: float = 0.0
    votes: dict[str, _Vote] = Factory(dict)


class Whereabouts:
    """Public and private peers see us differently, as do IPv4 and IPv6 ones, so each has its own poll.

    An address stands until most voters agree on another, and for a while at least. Each change makes us
    publish, which brings more votes, so behind a NAT that shows each peer its own port we would never stop.
    `announced` addresses override everything.
    """

    def __init__(self, announced: Sequence[Address]) -> None:
        self.local: Sequence[Address] = ()
        self._met_public = False
        self._announced = list(announced)
        self._polls: dict[tuple[bool, bool], _Poll] = {}  # by whether the voters are private, and on IPv6

    def handle_report(self, voter: Contact, seen_as: Address, now: float) -> list[Contact]:
        """Count a vote. If it dissents, return the other voters, who should be asked again."""
        host = voter.address[0]
        if (":" in host) != (":" in seen_as[0]) or not may_follow(seen_as, scope(host)):
            return []
        poll = self._polls.setdefault(
            (scope(host) is not Scope.PUBLIC, ":" in host), _Poll(seen_as, now, now)
        )
        self._met_public |= scope(host) is Scope.PUBLIC
        poll.voted_at = now
        poll.votes.pop(origin(voter.address), None)
        others = list(poll.votes.values())[1 - VOTERS :]
        poll.votes = {origin(vote.voter.address): vote for vote in [*others, _Vote(voter, seen_as)]}
        to_ask = []
        if seen_as != poll.standing and now >= poll.ask_again_at:
            poll.ask_again_at = now + HOLD_S
            to_ask = [vote.voter for vote in others if vote.seen_as == poll.standing]
        [(leader, count)] = Counter(vote.seen_as for vote in poll.votes.values()).most_common(1)
        if leader != poll.standing and 2 * count > len(poll.votes) and now >= poll.held_until:
            poll.standing, poll.held_until = leader, now + HOLD_S
        return to_ask

    def handle_lost_contact(self, contact: Contact) -> None:
        for poll in self._polls.values():
            poll.votes = {source: vote for source, vote in poll.votes.items() if vote.voter != contact}

    def handle_tick(self, now: float) -> None:
        self._polls = {side: p for side, p in self._polls.items() if now - p.voted_at < POLL_LIFETIME_S}

    def addresses(self) -> list[Address]:
        if self._announced:
            return self._announced
        # Private addresses are of no use to a network that we meet only in public, so it is not told them.
        only_public = self._met_public and not any(private for private, _ in self._polls)
        local = [a for a in self.local if may_follow(a, Scope.PUBLIC if only_public else Scope.PRIVATE)]
        local.sort(key=lambda address: (-scope(address[0]), ":" in address[0]))
        observed = [self._polls[side].standing for side in sorted(self._polls)]
        return list(dict.fromkeys([*observed, *local]))[:PUBLISHED_MAX]
