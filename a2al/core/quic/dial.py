"""The rules for reaching a peer: search for its record, and meanwhile race its addresses and its hubs.

`a2al._net.dialler` drives a `Dial` for each new connection.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Self

from attrs import frozen

from a2al.core.addresses import Address, Path, Scope, as_ip, may_follow
from a2al.core.backoff import Backoff
from a2al.core.bounded import LruCache
from a2al.core.dht.payloads import Location, dialable
from a2al.core.identity.aid import AID
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.nat.calls import CallThroughHub, RendezvousAttempts
from a2al.core.nat.kinds import LocalCandidates
from a2al.core.nat.rendezvous import SessionEnded
from a2al.core.nat.signaling import Hub, read_hubs
from a2al.core.quic.connection import Connection, ConnectionPhase
from a2al.core.quic.timeouts import LATE_S

STAGGER_S = 0.25  # between one address and the next
# A peer that has just moved publishes its new address within moments. The dial's own timeout is the limit.
SEARCH_BACKOFF = Backoff(first_s=0.5, max_s=math.inf)
DIAL_TIMEOUT_S = 8.0  # unless a handshake is under way
STALLED_S = 15.0  # after which a handshake waits longer between resends than a new one takes
AFTER_HUB_ANSWER_S = 6.0  # the least that a dial goes on once the peer has answered at a hub
LAN_TIMEOUT_S = 1.5  # for a hub to show a way by the LAN, before an address on our own router is tried
ADDRESSES_MAX = 24
RESTARTS_MAX = 3
BREAKDOWNS_MAX = 3
PATHS_MAX = 32
ADDRESSES_REMEMBERED = 4096


@frozen
class StartSearch:
    """Search the DHT for the peer's endpoint record."""


@frozen
class StartHandshake:
    """Begin a connection to this address, and give it to `Dial.handle_handshake_started`.

    `relayed` is None if the address is to be reached in whichever way the node's port works.
    """

    address: Address
    relayed: bool | None = None


@frozen
class DropHandshake:
    """Close this unanswered handshake, and do not report that as a failure. A new one takes its place."""

    connection: Connection


@frozen
class DialGaveUp:
    """The dial has failed. `reasons` and `hub_reasons` say why, for each address and each hub's URL.

    `found` is false if the peer has no record at all. `answered_at_hub` is true if it answered at a hub, and
    `was_refused` if a handshake got through and failed.
    """

    found: bool
    reasons: tuple[tuple[Address, str], ...]
    hub_reasons: tuple[tuple[str, str], ...] = ()
    answered_at_hub: bool = False
    was_refused: bool = False


DialOutput = StartSearch | StartHandshake | DropHandshake | CallThroughHub | DialGaveUp


class Dial(Machine[DialOutput]):
    """The machine for one attempt to connect to a peer. It ends at the first connection, or gives up.

    The `remembered` addresses are tried if the search is slow. Wherever a method takes a `source_scope`,
    that is the scope of whoever gave us the addresses, which limits where they may send us.
    """

    def __init__(self, remembered: Sequence[Address], now: Instant) -> None:
        self.peer_nat_type = 0
        self._rendezvous = RendezvousAttempts()
        self._record_seq: int | None = None
        self._is_connected = False
        self._found = bool(remembered)
        self._waiting = list(dict.fromkeys(remembered))
        self._last_resort: list[Address] = []
        self._tried: dict[Address, str | None] = {}  # why each failed, or None while its handshake runs
        self._new_paths: list[Path] = []
        self._opened_paths: set[Path] = set()  # that have been dialled since they were opened
        self._path_count = 0
        self._restarts = 0
        self._breakdowns = 0
        self._handshakes: list[Connection] = []
        self._latest_handshakes: dict[Path, Connection] = {}
        self._attempt_at = now.mono + STAGGER_S
        self._lookups = 0  # searches, and lookups of host names, that are running
        self._search_at: float | None = now.mono
        self._search_delays_s = SEARCH_BACKOFF.delays_s()
        self._has_searched = False
        self._began_at = now.mono
        self._timeout_at = now.mono + DIAL_TIMEOUT_S
        self._handshakes_until = now.mono
        self._stalled_at = now.mono + STALLED_S

    @classmethod
    def direct(cls, address: Address, now: Instant) -> Self:
        """Make a dial of one known address, with no search."""
        dial = cls([address], now)
        dial._attempt_at = now.mono
        dial._search_at = None
        dial._has_searched = True
        return dial

    @classmethod
    def along(cls, path: Path, now: Instant) -> Self:
        """Make a dial of the path that another connection is using, with no search."""
        dial = cls([], now)
        dial._found = True
        dial._search_at = None
        dial._has_searched = True
        dial.handle_path(path)
        return dial

    @property
    def deadline(self) -> float | None:
        attempt_at = self._attempt_at if self._waiting else None
        last_resort_at = self._began_at + LAN_TIMEOUT_S if self._last_resort else None
        ends_at = min(self._give_up_at, self._stalled_at)
        return earliest(ends_at, self._search_at, attempt_at, last_resort_at, self._rendezvous.deadline)

    @property
    def _give_up_at(self) -> float:
        answered_at = self._rendezvous.answered_at
        if answered_at is None:
            answered_at = self._began_at
        return max(self._timeout_at, self._handshakes_until, answered_at + AFTER_HUB_ANSWER_S)

    def handle_record(
        self, location: Location, seq: int, source_scope: Scope, ours: LocalCandidates, now: Instant
    ) -> None:
        """Take a record's hubs, and those of its addresses that are not names.

        An address on our own router is tried only if no hub soon shows the way by the LAN.
        """
        if self._record_seq not in (None, seq):
            self._rendezvous.handle_sign_of_life(now)
        self._record_seq = seq
        self.peer_nat_type = location.nat_type
        hubs = read_hubs(location.hubs)
        is_open = location.nat_type < 2  # to strangers, so its addresses get a head start
        self._rendezvous.add(hubs, source_scope, now.mono + STAGGER_S if is_open else now.mono)
        addresses = [one for one in dialable(location) if as_ip(one[0]) and may_follow(one, source_scope)]
        self._last_resort = [one for one in addresses if hubs and ours.shares_router(one)]
        self.handle_addresses([one for one in addresses if one not in self._last_resort], source_scope, now)

    def handle_addresses(self, addresses: Iterable[Address], source_scope: Scope, now: Instant) -> None:
        """Take a record's addresses. A later record is a newer one, so they go first, and at once."""
        self._found = True
        new = [one for one in addresses if one not in self._tried and may_follow(one, source_scope)]
        if new:
            capacity = max(0, ADDRESSES_MAX - len(self._tried))
            self._waiting = list(dict.fromkeys([*new, *self._waiting]))[:capacity]
            self._attempt_at = now.mono

    def handle_invited_hubs(self, hubs: Sequence[Hub], source_scope: Scope, now: Instant) -> None:
        """Take the hubs that a contact's invite named."""
        if hubs:
            self._found = True
        self._rendezvous.add(hubs, source_scope, now.mono, is_invited=True)

    def handle_hub_answered(self, now: Instant) -> None:
        """Somebody has answered a `CallThroughHub`. Only a handshake will show that it is the peer."""
        self._rendezvous.handle_answered(now)

    def handle_session_ended(self, hub: Hub, ended: SessionEnded, now: Instant) -> None:
        """The signaling session of a `CallThroughHub` has ended."""
        self._rendezvous.handle_ended(hub, ended, now)

    def handle_path(self, path: Path) -> bool:
        """Take a path that has just been opened through NAT, to be dialled at once.

        It is dialled again even if it has been before, unless that handshake has been answered. In that
        case, return False: there is nothing to drain.
        """
        earlier = self._latest_handshakes.get(path)
        if earlier and earlier._has_heard:
            return False
        if path not in self._new_paths and self._path_count < PATHS_MAX:
            self._path_count += 1
            self._new_paths.append(path)
        return True

    def handle_check(self, path: Path) -> bool:
        """An ICE check has come by this path. If we dialled it while it was closed, dial it again.

        Any other path is left for ICE to choose. Return whether there is anything to drain.
        """
        if path not in self._latest_handshakes or path in self._opened_paths:
            return False
        return self.handle_path(path)

    def handle_resolving(self) -> None:
        """A record has host names, whose addresses `handle_resolved` will give."""
        self._lookups += 1

    def handle_resolved(self, addresses: Iterable[Address], source_scope: Scope, now: Instant) -> None:
        self._lookups -= 1
        self.handle_addresses(addresses, source_scope, now)

    def handle_search_ended(self, now: Instant) -> None:
        self._lookups -= 1
        self._has_searched = True
        self._search_at = now.mono + next(self._search_delays_s)
        if not self._tried:
            self._attempt_at = now.mono

    def handle_sign_of_life(self, addresses: Sequence[Address], now: Instant) -> None:
        """The peer has just shown up, perhaps at these addresses, so try everything again.

        An unanswered handshake would be slow to try again by itself.
        """
        if (self._tried or self._rendezvous.reasons) and self._restarts < RESTARTS_MAX:
            self._restarts += 1
            self._rendezvous.handle_sign_of_life(now)
            self._waiting = list(dict.fromkeys([*addresses, *self._waiting, *self._tried]))[:ADDRESSES_MAX]
            self._attempt_at = now.mono
            if self._search_at is not None:
                self._search_at = now.mono

    def handle_handshake_started(self, path: Path, connection: Connection) -> None:
        """Take the connection that was begun for a `StartHandshake`."""
        self._handshakes.append(connection)
        self._latest_handshakes[path] = connection

    def handle_handshake_failed(self, address: Address, reason: str, now: Instant) -> None:
        """Take the end of a handshake. One that broke down, as qh3's can under loss, is begun again."""
        self._tried[address] = reason
        self._attempt_at = now.mono
        for path, connection in self._latest_handshakes.items():
            is_broken = path.address == address and connection._engine.has_broken_down
            if is_broken and self._breakdowns < BREAKDOWNS_MAX and path not in self._new_paths:
                self._breakdowns += 1
                self._new_paths.append(path)

    def handle_connected(self) -> None:
        """One of the handshakes has ended in a welcome, so nothing more is to be tried."""
        self._is_connected = True

    def drain(self, now: Instant) -> list[DialOutput]:
        if self._is_connected:
            return []
        self._handshakes_until = self._answered_handshakes_until()
        if now.mono > self._give_up_at + LATE_S:  # our event loop was blocked, and the answer may lie unread
            self._timeout_at = now.mono + DIAL_TIMEOUT_S
        is_answered = now.mono < self._handshakes_until
        if now.mono >= self._stalled_at:
            self._stalled_at = now.mono + STALLED_S
            if is_answered:
                self.handle_sign_of_life([], now)
        outputs = self._due_attempts(now)
        has_tried_all = self._has_searched and not self._is_trying and not is_answered
        if has_tried_all or now.mono >= self._give_up_at:
            return [self._failure()]
        if self._search_at is not None and now.mono >= self._search_at:
            self._lookups += 1
            self._search_at = None
            outputs.append(StartSearch())
        return outputs

    @property
    def _is_trying(self) -> bool:
        has_handshake = None in self._tried.values()
        return bool(self._lookups or self._waiting or has_handshake or not self._rendezvous.are_over)

    def _answered_handshakes_until(self) -> float:
        """When the last of the handshakes that the peer has answered will time out. All are waited for."""
        running = [one for one in self._handshakes if one._phase is not ConnectionPhase.CLOSED]
        return max((one._establish_by for one in running if one._has_heard), default=self._began_at)

    def _unanswered_handshakes(self, path: Path) -> list[Connection]:
        """List those that must make way for a new one when the path opens.

        The NAT has dropped their first datagrams, which QUIC takes for congestion. If one of them won by a
        resend, its connection would have left slow start, and would take several times as long to upload.
        """
        running = [one for one in self._handshakes if one._phase is not ConnectionPhase.CLOSED]
        return [one for one in running if one.path == path and not one._has_heard]

    def _due_attempts(self, now: Instant) -> list[DialOutput]:
        outputs: list[DialOutput] = []
        for path in self._new_paths:
            if path not in self._opened_paths:
                self._opened_paths.add(path)
                outputs += map(DropHandshake, self._unanswered_handshakes(path))
            outputs.append(StartHandshake(path.address, path.relayed))
            self._tried[path.address] = None
        self._new_paths = []
        outputs += self._rendezvous.drain(now)
        if self._last_resort and (self._rendezvous.are_over or now.mono >= self._began_at + LAN_TIMEOUT_S):
            self._waiting += [address for address in self._last_resort if address not in self._tried]
            self._last_resort = []
        if self._waiting and now.mono >= self._attempt_at:
            address = self._waiting.pop(0)
            self._tried[address] = None
            self._attempt_at = now.mono + STAGGER_S
            outputs.append(StartHandshake(address))
        return outputs

    def _failure(self) -> DialGaveUp:
        silence = f"no answer in {DIAL_TIMEOUT_S:.0f} s"
        return DialGaveUp(
            found=self._found,
            reasons=tuple((address, reason or silence) for address, reason in self._tried.items()),
            hub_reasons=tuple(self._rendezvous.reasons),
            answered_at_hub=self._rendezvous.answered_at is not None,
            was_refused=any(self._tried.values()),
        )


class LastAddresses:
    """Remembers where each peer was last reached, and notices from that when one has moved."""

    def __init__(self, same_node: Address) -> None:
        """`same_node` stands for the agents of this node, and is not worth remembering."""
        self._same_node = same_node
        self._addresses: LruCache[tuple[AID, AID], Address] = LruCache(ADDRESSES_REMEMBERED)

    def get(self, local: AID, peer: AID) -> Address | None:
        return self._addresses.get((local, peer))

    def handle_connected(self, connection: Connection, others: Iterable[Connection], now: Instant) -> None:
        """Take a new connection, and test those of the node's open ones that it calls into question.

        A relayed address is not remembered, so that the next dial looks for a direct path first.
        """
        peer = connection.peer.aid
        may_have_moved = self.get(connection.local, peer) not in (None, connection.address)
        for other in others:
            if (may_have_moved or other._is_silent) and other.peer.aid == peer:
                # A move away from a relay shows only as silence, since that address was not remembered.
                if (may_have_moved or not other.is_direct) and other.address != connection.address:
                    other.probe_path(now)
                else:
                    other._handle_peer_reached(now)
        if connection.is_direct and connection.address != self._same_node:
            self._addresses.put((connection.local, peer), connection.address)
