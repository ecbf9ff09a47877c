"""Whom one replica dials, and when, as a machine.

Members stand in a chain, ordered by a hash. In a small room each syncs with all the others. In a larger one
each syncs with the first two that answer, which pass news on to all who have lately said that they listen.
So an entry is sent at most about three times for each member.
"""

import math
from collections.abc import Iterable, Sequence
from random import Random

from attrs import Factory, define

from a2al.core.identity.hashes import sha256
from a2al.core.rooms.membership import ADMINS, READERS, WRITERS, MembershipState, Role
from a2al.core.rooms.sessions import PeerSyncState

SMALL_ROOM = 4
CENTRES = 2
POLL_PAUSES_S = (10.0, 120.0)  # the first and the longest; each is twice the last
RETRY_PAUSES_S = (0.5, 120.0)
REMOVED_POLL_S = 600.0  # how often a removed member asks whether it has been invited again
AUDIENCE_S = 900.0
SLOW_S = 1.0  # for an answer, before the next in the chain is tried as well
FAREWELL_TRIES = 5


@define
class _Peer:
    known: PeerSyncState = Factory(PeerSyncState)
    confirmed: int = 0
    open: int = 0  # streams that have been answered
    dialled_at: float | None = None
    owes_round: bool = False
    failures: int = 0
    retry_at: float = -math.inf
    poll_at: float = -math.inf
    poll_pause_s: float = POLL_PAUSES_S[0]
    listens_until: float = -math.inf


def chain(room: bytes, standing: MembershipState) -> list[bytes]:
    writers = (aid for aid, role in standing.roles.items() if role in WRITERS)
    return sorted(writers, key=lambda aid: sha256(room + aid))


class Replication:
    """Dial each peer that `drain` gives, and call it again at `deadline` and after any news.

    `hints` are said to be members, and are dialled for as long as the entries do not show that we are one.
    """

    def __init__(self, room: bytes, me: bytes, hints: Sequence[bytes], random: Random) -> None:
        self.deadline = math.inf
        self.is_leaving = False
        self.targets: set[bytes] = set()  # those that we listen to
        self._room = room
        self._me = me
        self.hints = hints
        self._random = random
        self._peers: dict[bytes, _Peer] = {}
        self._standing: MembershipState | None = None
        self._chain: list[bytes] = []
        self._removed_poll_at = -math.inf

    @property
    def best_confirmed(self) -> int:
        """The most of our placed entries that any member is known to have."""
        if self._standing is None:
            return 0
        return max((self._peer(aid).confirmed for aid in self._chain), default=2**62)

    def is_pressing(self, size: int) -> bool:
        """Whether so many entries have yet to reach another member, and one might still take them."""
        is_dialling = any(peer.open or peer.dialled_at is not None for peer in self._peers.values())
        return self.best_confirmed < size and is_dialling

    def known(self, aid: bytes) -> PeerSyncState:
        return self._peer(aid).known

    def candidates(self, standing: MembershipState) -> list[bytes]:
        """All that could be synced with, in the order to try them."""
        others = chain(self._room, standing)
        if (
            standing.role(self._me) not in READERS or len(standing.roles) == 1
        ):  # as for a creator with no entries
            others += [aid for aid in self.hints if standing.role(aid) is not Role.REVOKED]
        return [aid for aid in dict.fromkeys(others) if aid != self._me]

    def keeps(self, aid: bytes, *, said: bool, is_crossed: bool) -> bool:
        """Whether a stream should last, on which we `said` whether we listen. Any other only adds copies.

        One that we dialled `is_crossed` if the peer has dialled too. Then the smaller AID's stays.
        """
        if is_crossed and aid < self._me:
            return False
        return said == (aid in self.targets) and (said or self._peer(aid).listens_until > -math.inf)

    def handle_answer(self, aid: bytes, now: float, *, listens: bool | None) -> None:
        """A stream is open, and the peer has sent its Have."""
        peer = self._peer(aid)
        peer.open += 1
        if listens is not None:
            peer.listens_until = now + AUDIENCE_S if listens else -math.inf

    def handle_confirmed(self, aid: bytes, size: int) -> bool:
        """Return whether it is news."""
        if is_news := size > (peer := self._peer(aid)).confirmed:
            peer.confirmed, peer.poll_pause_s = size, POLL_PAUSES_S[0]
            peer.failures, peer.retry_at = 0, -math.inf
        return is_news

    def handle_doubt(self) -> None:
        """Something is missing that only a new stream would ask for."""
        for aid in self.targets:
            self._peer(aid).owes_round = True

    def handle_back_online(self) -> None:
        self._removed_poll_at = -math.inf
        for peer in self._peers.values():
            peer.retry_at = peer.poll_at = -math.inf

    def handle_closed(self, aid: bytes, now: float, *, is_level: bool, wants_more: bool) -> None:
        """A stream that was answered has ended."""
        peer = self._peer(aid)
        peer.open -= 1
        if wants_more:
            peer.owes_round, peer.listens_until = True, max(peer.listens_until, now + SLOW_S)
        elif is_level:
            peer.failures, peer.retry_at = 0, -math.inf
            peer.poll_at = now + peer.poll_pause_s * self._random.uniform(0.8, 1)
            peer.poll_pause_s = min(2 * peer.poll_pause_s, POLL_PAUSES_S[1])

    def handle_dial_ended(self, aid: bytes, now: float, *, failed: bool) -> None:
        peer = self._peer(aid)
        peer.dialled_at = None
        if failed:
            pause_s = min(RETRY_PAUSES_S[0] * 2 ** min(peer.failures, 16), RETRY_PAUSES_S[1])
            peer.failures, peer.retry_at = peer.failures + 1, now + pause_s * self._random.uniform(0.8, 1)
            if peer.failures >= FAREWELL_TRIES:
                peer.listens_until = -math.inf

    def drain(self, standing: MembershipState, size: int, now: float) -> list[bytes]:
        """`size` is how many entries are placed."""
        if standing is not self._standing:
            self._follow(standing, now)
        self.deadline, due = math.inf, []
        is_out = standing.role(self._me) is Role.REVOKED and not self.is_leaving
        # Only the creator's word is final. An admin's may prove void, and nobody would dial to say so.
        if is_out and standing.role(standing.removals[self._me][-1].entry.author) is Role.CREATOR:
            return self._poll_as_removed(now)
        self._removed_poll_at = now + REMOVED_POLL_S
        targets = self.targets = set(self._targets(now))
        for aid, peer in self._peers.items():
            if peer.open or peer.dialled_at is not None or not (aid in targets or peer.listens_until > now):
                continue
            poll_at = peer.poll_at if aid in targets else math.inf
            if (
                at := max(peer.retry_at, now if peer.confirmed < size or peer.owes_round else poll_at)
            ) <= now:
                peer.dialled_at, peer.owes_round, at = now, False, now + SLOW_S
                due.append(aid)
            self.deadline = min(self.deadline, at)
        return due

    def _poll_as_removed(self, now: float) -> list[bytes]:
        """Whoever invites us again says so at once, but we may be out of reach just then."""
        due = []
        if now >= self._removed_poll_at:
            self._removed_poll_at = now + REMOVED_POLL_S
            due = [aid for aid in self._targets(now) if self._peer(aid).dialled_at is None]
            for aid in due:
                self._peer(aid).dialled_at = now
        self.deadline = self._removed_poll_at
        return due

    def _peer(self, aid: bytes) -> _Peer:
        return self._peers.get(aid) or self._peers.setdefault(aid, _Peer())

    def _targets(self, now: float) -> Iterable[bytes]:
        wanted = CENTRES if len(self._chain) >= SMALL_ROOM else SMALL_ROOM
        for aid in self._chain:
            if not wanted:
                return
            peer = self._peer(aid)
            yield aid
            if peer.dialled_at is not None and not peer.open:
                if now >= peer.dialled_at + SLOW_S:
                    continue
                self.deadline = min(self.deadline, peer.dialled_at + SLOW_S)
            wanted -= not peer.failures

    def _follow(self, standing: MembershipState, now: float) -> None:
        before, self._standing, self._chain = self._standing, standing, self.candidates(standing)
        if before is None:  # a centre that has just started cannot know who dialled it before
            told = self._chain if self._me in chain(self._room, standing)[:CENTRES] else []
        else:
            told = [
                aid
                for aid, removals in standing.removals.items()
                if standing.role(aid) is Role.REVOKED and before.role(aid) in READERS
                if removals[-1].entry.author == self._me != aid
            ]
            if standing.role(self._me) in ADMINS:
                told += [
                    aid
                    for aid in before.removals
                    if before.role(aid) is Role.REVOKED and standing.role(aid) in READERS and aid != self._me
                ]
        for aid, peer in self._peers.items():
            if standing.role(aid) not in READERS:
                peer.listens_until = -math.inf
        for aid in told:
            self._peer(aid).listens_until = now + AUDIENCE_S
