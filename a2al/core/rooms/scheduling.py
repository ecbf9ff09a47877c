"""The machines that decide whom a replica syncs with, and when.

`Replication` keeps a replica in step in the background. `SyncRound` is one sync that a user waits for.
`MaintenanceScheduler` deals with what syncing alone does not mend: unknown keys, and missing entries.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from random import Random

from attrs import Factory, define, frozen

from a2al.core.backoff import Backoff
from a2al.core.identity.hashes import sha256
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.messages.letters import LetterSupport
from a2al.core.rooms.entries import AuthorKey
from a2al.core.rooms.membership import ADMINS, READERS, WRITERS, MembershipState, Role
from a2al.core.rooms.replica import ReplicaState
from a2al.core.rooms.sessions import PeerSyncState

SMALL_ROOM = 4  # with fewer other members than this, each syncs with all
CENTRES = 2  # of the chain, which are those that the members of a larger room sync with
POLL_BACKOFF = Backoff(first_s=10.0, max_s=120.0)  # between streams that bring nothing
REDIAL_BACKOFF = Backoff(first_s=0.5, max_s=120.0)
REMOVED_POLL_S = 600.0  # how often a removed member asks whether it has been invited again
LISTENER_TTL_S = 900.0  # for how long a peer that said that it listens is dialled with new entries
LISTENER_FAILURES_MAX = 5  # failed dials, after which it no longer is
SILENCE_KEPT_S = 150.0  # for which a peer that we no longer dial counts as silent; it may have come since
SLOW_S = 1.0  # for an answer, before the next in the chain is tried as well

STAGGER_S = 0.5  # for an answer in a `SyncRound`, before the next peer is asked as well
OTHERS_TIMEOUT_S = 1.0  # for the others to answer, if one has

KEY_LOOKUP_BACKOFF = Backoff(first_s=2.0, max_s=1800.0)
KEY_LOOKUPS_AT_ONCE_MAX = 16
GAP_TIMEOUT_S = 60.0
LOG_DELAY_S = (1.0, 10.0)  # at random, so that one member logs a key and not all of them


@frozen
class SyncWith:
    """An output that asks the driver to dial a peer, and to run a sync stream with it."""

    peer: bytes


@frozen
class Presence:
    """What dials and streams have shown of whether a peer is running.

    Attributes:
        has_stream: Whether it has answered a stream that is still open.
        has_confirmed: Whether it has confirmed all our entries.
        answered_at: When it last had such a stream.
        silent_since: When we first dialled it in vain since then, or began the dial that still lasts.
        has_failed: Whether such a dial has ended.
        has_refused: Whether the last of those reached a node that does not share the room with us.
        takes_letters: Whether it has said that it leaves entries for absent members, and takes them.
    """

    has_stream: bool = False
    has_confirmed: bool = False
    answered_at: float = -math.inf
    silent_since: float | None = None
    has_failed: bool = False
    has_refused: bool = False
    takes_letters: bool = False


@define
class _Peer:
    """What `Replication` knows of one peer."""

    sync_state: PeerSyncState = Factory(PeerSyncState)
    confirmed: int = 0  # how many of our placed entries it has
    open_streams: int = 0  # that have been answered
    dialled_at: float | None = None  # while a dial of ours lasts
    needs_stream: bool = False  # even if it has all our entries
    failures: int = 0
    retry_at: float = -math.inf
    idle_polls: int = 0
    poll_at: float = -math.inf
    listens_until: float = -math.inf
    answered_at: float = -math.inf
    silent_since: float | None = None
    failed_at: float = -math.inf
    has_refused: bool = False
    is_probed: bool = False  # it is to be dialled once, whatever else is due

    @property
    def is_busy(self) -> bool:
        return self.open_streams > 0 or self.dialled_at is not None

    def clear_failures(self) -> None:
        self.failures = 0
        self.retry_at = -math.inf


def chain(room: bytes, membership: MembershipState) -> list[bytes]:
    """Sort a room's writers into the order in which every member tries them."""
    return sorted(membership.writers(), key=lambda aid: sha256(room + aid))


class Replication(Machine[SyncWith]):
    """The machine that decides whom one replica dials in the background, and when.

    Members form a `chain`, ordered by a hash. In a small room each syncs with all the others. In a larger one
    each syncs with the first two that answer, the *centres*, which pass new entries on to all who have lately
    said that they listen. So an entry is sent at most about three times for each member.

    `hints` are said to be members, and are dialled for as long as the entries do not show that we are one.
    """

    def __init__(self, room: bytes, me: bytes, hints: Sequence[bytes], random: Random) -> None:
        self.targets: set[bytes] = set()  # those that we listen to
        self._room = room
        self._me = me
        self._hints = hints
        self._random = random
        self._peers: dict[bytes, _Peer] = {}
        self._membership: MembershipState | None = None
        self._placed = 0
        self._chain: list[bytes] = []
        self._chain_membership: MembershipState | None = None  # from which `_chain` was made
        self._removed_poll_at = -math.inf
        self._is_leaving = False
        self._deadline: float | None = None

    @property
    def deadline(self) -> float | None:
        return self._deadline

    @property
    def is_leaving(self) -> bool:
        return self._is_leaving

    @property
    def best_confirmed(self) -> int:
        """The most of our placed entries that any member is known to have. With no other member, all."""
        if self._chain_membership is None:
            return 0
        return max((self._peer(aid).confirmed for aid in self._chain), default=2**62)

    def is_delivering(self, placed: int) -> bool:
        """Whether so many entries have yet to reach another member, and one might still take them."""
        is_dialling = any(peer.is_busy for peer in self._peers.values())
        return self.best_confirmed < placed and is_dialling

    def sync_state(self, aid: bytes) -> PeerSyncState:
        return self._peer(aid).sync_state

    def presence(self) -> dict[bytes, Presence]:
        """Say what is known of each peer that has been dialled, or has dialled us."""
        return {
            aid: Presence(
                has_stream=peer.open_streams > 0,
                has_confirmed=peer.confirmed >= self._placed,
                answered_at=peer.answered_at,
                silent_since=peer.silent_since,
                has_failed=peer.silent_since is not None and peer.failed_at >= peer.silent_since,
                has_refused=peer.has_refused,
                takes_letters=peer.sync_state.support is LetterSupport.FULL,
            )
            for aid, peer in self._peers.items()
        }

    def probe(self, aid: bytes) -> None:
        """Dial a peer once, to learn whether it is running."""
        self._peer(aid).is_probed = True

    def candidates(self, membership: MembershipState) -> list[bytes]:
        """List all that could be synced with, in the order to try them."""
        others = chain(self._room, membership)
        is_alone = len(membership.roles) == 1  # as is a creator that has lost its entries
        if membership.role(self._me) not in READERS or is_alone:
            others += [aid for aid in self._hints if membership.role(aid) is not Role.REVOKED]
        return [aid for aid in dict.fromkeys(others) if aid != self._me]

    def keeps_stream(self, aid: bytes, *, said_listens: bool, is_crossed: bool) -> bool:
        """Whether a stream should last, given what our Have said on it. Any other only adds copies.

        One that we dialled `is_crossed` if the peer has dialled too. Then the smaller AID's stays.
        """
        if is_crossed and aid < self._me:
            return False
        if said_listens != (aid in self.targets):
            return False
        return said_listens or self._peer(aid).listens_until > -math.inf

    def set_hints(self, hints: Sequence[bytes]) -> None:
        self._hints = hints

    def leave(self) -> None:
        """Go on dialling though we are no longer a member, so that another hears of our departure."""
        self._is_leaving = True

    def stay(self) -> None:
        """Undo `leave`."""
        self._is_leaving = False

    def ask_again(self) -> None:
        """Dial our targets again, since something is missing that only a new stream would ask for."""
        for aid in self.targets:
            self._peer(aid).needs_stream = True

    def handle_history(self, membership: MembershipState, placed: int) -> None:
        """The replica now has these members, and so many placed entries."""
        self._membership = membership
        self._placed = placed

    def handle_answer(self, aid: bytes, now: Instant, *, listens: bool | None) -> None:
        """A stream is open, and the peer has sent its Have."""
        peer = self._peer(aid)
        peer.open_streams += 1
        peer.silent_since = None
        peer.has_refused = False
        if listens is not None:
            peer.listens_until = now.mono + LISTENER_TTL_S if listens else -math.inf

    def handle_confirmed(self, aid: bytes, placed: int) -> bool:
        """The peer has so many of our placed entries. Return whether that is more than before."""
        peer = self._peer(aid)
        if placed <= peer.confirmed:
            return False
        peer.confirmed = placed
        peer.idle_polls = 0
        peer.clear_failures()
        return True

    def handle_back_online(self) -> None:
        """The node has joined the network again, so every delay is cut short."""
        self._removed_poll_at = -math.inf
        for peer in self._peers.values():
            peer.retry_at = peer.poll_at = -math.inf

    def handle_closed(self, aid: bytes, now: Instant, *, is_synced: bool, wants_more: bool) -> None:
        """A stream that was answered has ended."""
        peer = self._peer(aid)
        peer.open_streams -= 1
        peer.answered_at = now.mono
        if wants_more:
            peer.needs_stream = True
            peer.listens_until = max(peer.listens_until, now.mono + SLOW_S)  # it may not be a target
        elif is_synced:
            peer.clear_failures()
            peer.poll_at = now.mono + self._jittered(POLL_BACKOFF.delay_s(peer.idle_polls))
            peer.idle_polls += 1

    def handle_dial_ended(self, aid: bytes, now: Instant, *, failed: bool, refused: bool = False) -> None:
        """What a `SyncWith` asked for is over."""
        peer = self._peer(aid)
        peer.dialled_at = None
        if failed:
            peer.failed_at = now.mono
            peer.has_refused = refused
            if peer.silent_since is None and not peer.open_streams:
                peer.silent_since = now.mono
            peer.retry_at = now.mono + self._jittered(REDIAL_BACKOFF.delay_s(peer.failures))
            peer.failures += 1
            if peer.failures >= LISTENER_FAILURES_MAX:
                peer.listens_until = -math.inf

    def drain(self, now: Instant) -> list[SyncWith]:
        membership = self._membership
        if membership is None:
            return []
        if membership is not self._chain_membership:
            self._rebuild_chain(membership, now.mono)
        self._deadline = None
        if self._is_removed_for_good(membership):
            return self._poll_as_removed(now.mono)
        self._removed_poll_at = now.mono + REMOVED_POLL_S
        self.targets = set(self._choose_targets(now.mono))
        due = []
        for aid, peer in self._peers.items():
            dial_at = self._dial_time(aid, peer, now.mono)
            if dial_at is None:
                if not peer.is_busy and now.mono >= peer.failed_at + SILENCE_KEPT_S:
                    peer.silent_since = None
                    peer.has_refused = False
                continue
            if dial_at <= now.mono:
                peer.dialled_at = now.mono
                peer.needs_stream = peer.is_probed = False
                if peer.silent_since is None:
                    peer.silent_since = now.mono
                due.append(SyncWith(aid))
                self._deadline = earliest(self._deadline, now.mono + SLOW_S)
            else:
                self._deadline = earliest(self._deadline, dial_at)
        return due

    def _dial_time(self, aid: bytes, peer: _Peer, now: float) -> float | None:
        """Say when a peer is next to be dialled. A target is polled, and a listener only sent to."""
        is_target = aid in self.targets
        if peer.is_probed and not peer.is_busy:
            return now
        if peer.is_busy or not (is_target or peer.listens_until > now):
            return None
        if peer.confirmed < self._placed or peer.needs_stream:
            return max(peer.retry_at, now)
        return max(peer.retry_at, peer.poll_at) if is_target else None

    def _is_removed_for_good(self, membership: MembershipState) -> bool:
        if membership.role(self._me) is not Role.REVOKED or self._is_leaving:
            return False
        # Only a removal by the creator is final. An admin's may prove void, and nobody would dial to say so.
        return membership.role(membership.last_remover(self._me)) is Role.CREATOR

    def _poll_as_removed(self, now: float) -> list[SyncWith]:
        """Dial now and then. Whoever invites us again says so at once, but we may be out of reach then."""
        due = []
        if now >= self._removed_poll_at:
            self._removed_poll_at = now + REMOVED_POLL_S
            due = [aid for aid in self._choose_targets(now) if self._peer(aid).dialled_at is None]
            for aid in due:
                self._peer(aid).dialled_at = now
        self._deadline = self._removed_poll_at
        return [SyncWith(aid) for aid in due]

    def _choose_targets(self, now: float) -> Iterator[bytes]:
        """Go along the chain until enough have been given that are neither failing nor slow to answer."""
        wanted = CENTRES if len(self._chain) >= SMALL_ROOM else SMALL_ROOM
        for aid in self._chain:
            if not wanted:
                return
            peer = self._peer(aid)
            yield aid
            if peer.dialled_at is not None and not peer.open_streams:
                if now >= peer.dialled_at + SLOW_S:
                    continue
                self._deadline = earliest(self._deadline, peer.dialled_at + SLOW_S)
            if not peer.failures:
                wanted -= 1

    def _rebuild_chain(self, membership: MembershipState, now: float) -> None:
        before = self._chain_membership
        self._chain_membership = membership
        self._chain = self.candidates(membership)
        if before is not None:
            listeners = self._peers_to_tell(before, membership)
        elif self._me in chain(self._room, membership)[:CENTRES]:
            listeners = self._chain  # having just started, it cannot know who dialled it before
        else:
            listeners = []
        for aid, peer in self._peers.items():
            if membership.role(aid) not in READERS:
                peer.listens_until = -math.inf
        for aid in listeners:
            self._peer(aid).listens_until = now + LISTENER_TTL_S

    def _peers_to_tell(self, before: MembershipState, after: MembershipState) -> list[bytes]:
        """List those that we have just removed and, if we are an admin, those that are invited back."""
        found = []
        for aid in after.removals:
            is_removed = after.role(aid) is Role.REVOKED and before.role(aid) in READERS
            if is_removed and after.last_remover(aid) == self._me:
                found.append(aid)
        if after.role(self._me) in ADMINS:
            for aid in before.removals:
                if before.role(aid) is Role.REVOKED and after.role(aid) in READERS:
                    found.append(aid)
        return [aid for aid in found if aid != self._me]

    def _peer(self, aid: bytes) -> _Peer:
        if aid not in self._peers:
            self._peers[aid] = _Peer()
        return self._peers[aid]

    def _jittered(self, delay_s: float) -> float:
        return delay_s * self._random.uniform(0.8, 1)


class SyncRound(Machine[SyncWith]):
    """The machine that decides whom to ask, and for how long, when a user waits for a room to be synced.

    It `is_over` when `wanted` peers have been synced with, or no more can be. By default that is as many as
    `Replication` would listen to.
    """

    def __init__(self, peers: Sequence[bytes], now: Instant, *, wanted: int | None = None) -> None:
        if wanted is None:
            wanted = len(peers) if len(peers) < SMALL_ROOM else CENTRES
        self.is_over = False
        self._wanted = wanted
        self._unasked = list(peers)
        self._silent: set[bytes] = set()  # asked, and yet to answer
        self._syncing: set[bytes] = set()
        self._synced = 0
        self._has_alternative = False
        self._began_at = self._asked_at = now.mono
        self._deadline: float | None = None

    @property
    def deadline(self) -> float | None:
        return self._deadline

    def handle_answer(self, peer: bytes) -> None:
        self._silent.discard(peer)
        self._syncing.add(peer)

    def handle_ended(self, peer: bytes, *, is_synced: bool) -> None:
        self._silent.discard(peer)
        self._syncing.discard(peer)
        if is_synced:
            self._synced += 1

    def handle_alternative(self) -> None:
        """Holders have done what a peer would, so those that are silent need not be waited for."""
        self._has_alternative = True

    def drain(self, now: Instant) -> list[SyncWith]:
        due = []
        while self._unasked and not self._is_enough(now.mono) and self._expected(now.mono) < self._wanted:
            peer = self._unasked.pop(0)
            self._silent.add(peer)
            self._asked_at = now.mono
            due.append(SyncWith(peer))
        self.is_over = self._is_enough(now.mono) and not self._syncing
        times = self._asked_at + STAGGER_S, self._began_at + OTHERS_TIMEOUT_S
        self._deadline = min((at for at in times if at > now.mono), default=None)
        return due

    def _is_enough(self, now: float) -> bool:
        is_late = (self._synced > 0 or self._has_alternative) and now >= self._began_at + OTHERS_TIMEOUT_S
        return self._synced >= self._wanted or is_late or not (self._silent or self._unasked)

    def _expected(self, now: float) -> int:
        """Count the peers that are synced or likely to be. Silent ones count only for a moment."""
        count = self._synced + len(self._syncing)
        if now < self._asked_at + STAGGER_S:
            count += len(self._silent)
        return count


@frozen
class AskForMissing:
    """An output that asks for new sync streams, since a stream asks for missing entries as it opens."""


@frozen
class AbandonMissing:
    """An output that tells the replica to stop waiting for the entries that it is missing."""


@frozen
class LogKeys:
    """An output that tells the replica to put these keys in an entry."""

    keys: Sequence[AuthorKey]


MaintenanceJob = AskForMissing | AbandonMissing | LogKeys


@frozen
class _KeyLookups:
    """How often one author's key has been looked up in vain, and when it next is."""

    count: int
    next_at: float


class MaintenanceScheduler(Machine[MaintenanceJob]):
    """The machine that decides when a replica looks up keys, logs them, and gives up on missing entries.

    Call `due_key_lookups` and `drain` whenever the history changes, and at `deadline`. Lookups are not among
    the outputs, because a user's `join` or `sync` also runs those that are due, and waits for them.
    """

    def __init__(self, replica: ReplicaState, random: Random) -> None:
        self._replica = replica
        self._history = replica.history
        self._random = random
        self._lookups: dict[bytes, _KeyLookups] = {}
        self._gap: set[bytes] = set()  # what was missing at `_gap_since`
        self._gap_since = math.inf
        self._asked_at = -math.inf
        self._synced_at = -math.inf
        self._lookup_at: float | None = None
        self._gap_check_at: float | None = None
        self._log_at: float | None = None

    @property
    def deadline(self) -> float | None:
        return earliest(self._lookup_at, self._gap_check_at, self._log_at)

    def due_key_lookups(self, now: Instant) -> list[bytes]:
        """List the members with unverified entries whose keys are now to be looked up."""
        times = {}
        for author in self._history.unverified:
            if self._history.membership.role(author) is not Role.NONE:
                earlier = self._lookups.get(author)
                times[author] = earlier.next_at if earlier else now.mono
        self._lookup_at = min(times.values(), default=None)
        return [author for author, at in times.items() if at <= now.mono][:KEY_LOOKUPS_AT_ONCE_MAX]

    def handle_looked_up(self, authors: Iterable[bytes], now: Instant) -> None:
        for author in authors:
            earlier = self._lookups.get(author)
            count = earlier.count if earlier else 0
            self._lookups[author] = _KeyLookups(count + 1, now.mono + KEY_LOOKUP_BACKOFF.delay_s(count))

    def handle_synced(self, now: Instant) -> None:
        """A stream has ended with the peer having no more to give."""
        self._synced_at = now.mono

    def drain(self, now: Instant) -> list[MaintenanceJob]:
        return self._gap_jobs(now.mono) + self._key_jobs(now.mono)

    def _gap_jobs(self, now: float) -> list[MaintenanceJob]:
        missing = self._history.graph.missing
        self._gap_check_at = None
        if not self._gap & missing.keys():
            self._gap = set(missing)
            self._gap_since = now
        if not missing:
            return []
        # Time alone is not enough, since we may have been out of reach of every member.
        if now >= self._gap_since + GAP_TIMEOUT_S and self._synced_at >= self._gap_since:
            return [AbandonMissing()]
        self._gap_check_at = now + GAP_TIMEOUT_S / 2
        if now < max(self._gap_since, self._asked_at) + GAP_TIMEOUT_S / 2:
            return []
        self._asked_at = now
        return [AskForMissing()]

    def _key_jobs(self, now: float) -> list[MaintenanceJob]:
        keys = self._replica.authors.unlogged() if self._replica.role in WRITERS else []
        if not keys:
            self._log_at = None
            return []
        jobs: list[MaintenanceJob] = []
        if self._log_at is not None and now >= self._log_at:
            jobs.append(LogKeys(keys))
            self._log_at = None
        least_s, most_s = LOG_DELAY_S
        self._log_at = earliest(self._log_at, now + self._random.uniform(least_s, most_s))
        return jobs
