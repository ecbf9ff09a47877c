"""Where the nodes on one side of the network see us: their latest votes, and the address that stands."""

from collections import Counter
from collections.abc import Sequence

from attrs import define

from a2al.core.addresses import Address, Scope, origin, scope
from a2al.core.dht.messages import Contact

VOTERS = 5
LIFETIME_S = 600.0
HOLD_S = 10.0
ASK_ABOUT_HOST_S = 1.0
LOST_VOTE_S = 120.0


@define
class _Vote:
    voter: Contact
    seen_as: Address
    lost_at: float | None = None


class ObservedAddressVotes:
    """Each origin has one vote. An address stands until most agree on another, and for a while at least.

    Each change makes us publish, which brings more votes, so behind a NAT that shows each peer its own port
    we would never stop. For the same reason a silent voter's port is remembered for a while.
    """

    def __init__(self, standing: Address, now: float) -> None:
        self.standing = standing
        self.is_translated = False
        self.moves = 0
        self.expires_at = now + LIFETIME_S
        self._votes: dict[str, _Vote] = {}
        self._held_until = now
        self._asked_at = now - HOLD_S
        self._is_void = False

    @property
    def is_current(self) -> bool:
        return not self._is_void

    @property
    def voters(self) -> list[Contact]:
        """Those that still answer, the longest unheard first."""
        return [vote.voter for vote in self._votes.values() if vote.lost_at is None]

    @property
    def is_scattered(self) -> bool:
        """Whether the voters see one host, and no port has a majority."""
        ports = Counter(v.seen_as[1] for v in self._votes.values() if v.seen_as[0] == self.standing[0])
        return ports.total() > 1 and 2 * max(ports.values()) <= ports.total()

    def count(self, voter: Contact, seen_as: Address, local: Sequence[Address], now: float) -> list[Contact]:
        """If the vote dissents, return the other voters, who should be asked again."""
        self._votes.pop(origin(voter.address), None)
        others = list(self._votes.values())[1 - VOTERS :]
        self._votes = {origin(vote.voter.address): vote for vote in [*others, _Vote(voter, seen_as)]}
        winner = self._winner()
        is_believed = winner in local or self._is_credible(winner, local)
        if winner != self.standing and now >= self._held_until:
            self.standing = winner
            if not self._is_void:
                self._held_until, self.moves = now + HOLD_S, self.moves + is_believed
        self.is_translated = self.standing not in local and self._is_credible(self.standing, local)
        self._is_void, self.expires_at = False, now + LIFETIME_S
        pause_s = HOLD_S if seen_as[0] == self.standing[0] else ASK_ABOUT_HOST_S
        if seen_as == self.standing or now < self._asked_at + pause_s:
            return []
        self._asked_at = now
        return [vote.voter for vote in others if vote.seen_as != seen_as]

    def void(self, now: float) -> None:
        """The network has changed. The next vote decides, and without one the poll soon ends."""
        self._votes, self._is_void, self._held_until, self.expires_at = {}, True, now, now + HOLD_S

    def handle_lost_contact(self, contact: Contact, now: float) -> None:
        if (vote := self._votes.get(origin(contact.address))) and vote.voter == contact:
            vote.lost_at = now if vote.lost_at is None else vote.lost_at

    def handle_tick(self, now: float) -> None:
        kept = (v for v in self._votes.values() if v.lost_at is None or now < v.lost_at + LOST_VOTE_S)
        self._votes = {origin(vote.voter.address): vote for vote in kept}

    def _winner(self) -> Address:
        """The address that most voters see; or where they agree only on a new host, that."""
        seen = [vote.seen_as for vote in self._votes.values() if vote.lost_at is None]
        [(address, count)] = Counter(seen).most_common(1)
        if 2 * count > len(seen) and not (address[0] == self.standing[0] and self.is_scattered):
            return address
        [(host, count)] = Counter(host for host, _ in seen).most_common(1)
        if 2 * count > len(seen) and host != self.standing[0]:
            return next(address for address in reversed(seen) if address[0] == host)
        return self.standing

    def _is_credible(self, foreign: Address, local: Sequence[Address]) -> bool:
        """Whether a NAT may have made it. One voter cannot tell a host with a public address that it has."""
        is_public = any(
            scope(host) is Scope.PUBLIC and (":" in host) == (":" in foreign[0]) for host, _ in local
        )
        witnesses = sum(
            vote.seen_as[0] == foreign[0] and vote.seen_as not in local for vote in self._votes.values()
        )
        return bool(local) and scope(foreign[0]) > Scope.LINK and witnesses >= (2 if is_public else 0)
