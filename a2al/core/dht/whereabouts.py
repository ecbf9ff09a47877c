"""Which addresses to publish: where other nodes see us, and where our own interfaces are."""

from collections import Counter
from collections.abc import Sequence

from attrs import frozen

from a2al.core.addresses import Address, Scope, may_follow, scope
from a2al.core.dht.messages import Contact

VOTERS = 5  # for each address family: the nodes that answered most recently
VOTE_LIFETIME_S = 300.0
PUBLISHED_MAX = 6


@frozen
class _Vote:
    voter: Contact
    seen_as: Address
    cast_at: float


class Whereabouts:
    """Each IP that answers us has one vote, its latest. `announced` addresses override everything."""

    def __init__(self, announced: Sequence[Address]) -> None:
        self.local: Sequence[Address] = ()
        self._announced = list(announced)
        self._votes: dict[bool, dict[str, _Vote]] = {False: {}, True: {}}  # by whether the family is IPv6
        self._observed: dict[bool, Address] = {}
        self._voter_scopes: set[Scope] = set()

    def handle_report(self, voter: Contact, seen_as: Address, now: float) -> list[Contact]:
        """Count a vote. If that voter has changed its mind, return the others, who should be asked again."""
        host = voter.address[0]
        if not may_follow(seen_as, scope(host)):
            return []
        self._voter_scopes.add(scope(host))
        votes = self._votes[ipv6 := ":" in host]
        previous = votes.pop(host, None)
        others = [vote for vote in votes.values() if now - vote.cast_at < VOTE_LIFETIME_S][1 - VOTERS :]
        current = [*others, _Vote(voter, seen_as, now)]
        self._votes[ipv6] = {vote.voter.address[0]: vote for vote in current}
        tally = Counter(vote.seen_as for vote in current)
        standing = self._observed.get(ipv6)
        self._observed[ipv6] = max(tally, key=lambda address: (tally[address], address == standing))
        before = previous.seen_as if previous else standing
        if before == seen_as or before != standing:
            return []
        return [vote.voter for vote in others if vote.seen_as == before]

    def addresses(self) -> list[Address]:
        if self._announced:
            return self._announced
        # Private addresses are of no use to a network that we only meet in public, so it is not told them.
        audience = min(self._voter_scopes, default=Scope.MACHINE)
        local = [address for address in self.local if may_follow(address, audience)]
        local.sort(key=lambda address: (-scope(address[0]), ":" in address[0]))
        observed = [address for _, address in sorted(self._observed.items())]
        return list(dict.fromkeys([*observed, *local]))[:PUBLISHED_MAX]
