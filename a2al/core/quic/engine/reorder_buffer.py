"""The buffer that puts a peer's packets back in order before qh3's core sees them.

A sender takes a packet for lost once three later ones are acknowledged, and shrinks its congestion window.
qh3 neither raises that threshold nor undoes a mistake, so a few late packets make a transfer many times
slower. So we do not acknowledge the packets that follow a gap until it is filled, or a moment has passed.

On a path that has reordered packets, they are held back from the core, which acknowledges all that it has.
Until then a gap is more likely a lost packet, or a number that the peer has skipped, as a2ald does. So they
go to the core at once, and only its acknowledgement is delayed. That alone would not do for a steady flow,
in which some gap may always be open.
"""

from typing import NamedTuple

from a2al.core.addresses import Address
from a2al.core.quic.engine.packet_numbers import PacketNumberReader

HOLD_MAX_S = 0.014  # an acknowledgement may then wait 11 ms more, and peers are told that it may wait 25 ms
HOLD_ROUND_TRIPS = 0.75
HELD_BYTES_MAX = 6 * 2**20
UNFILLED_GAPS_MAX = 4  # in a row. The path then loses packets and does not reorder them, so we stop waiting
_WEIGHT_BYTES_MIN = 1200
_GAP_PACKETS_MAX = 2**14  # a number that is further ahead is probably forged


class _PacketAhead(NamedTuple):
    """A packet that follows a gap, and when we stop waiting for that gap to be filled."""

    datagram: bytes | None  # None if it has gone to the core already
    deadline: float


class ReorderBuffer:
    """Holds the datagrams that follow a gap in the packet numbers, until it is filled or their time is up.

    Give each batch to `accept_in_order`, and to `reorder` if that refuses it. Call `expire` at `deadline`.

    A forged datagram can make others pass out of order, but cannot hold any for longer than a gap does.

    Attributes:
        source: Where the held datagrams came from.
    """

    def __init__(self, reader: PacketNumberReader) -> None:
        self.deadline: float | None = None
        self.held_bytes = 0
        self.source: Address = ("", 0)
        self._reader = reader
        self._expected = 0
        self._ahead: dict[int, _PacketAhead] = {}  # by packet number, in the order of arrival
        self._has_seen_reordering = False
        self._unfilled_gaps = 0

    @property
    def ack_not_before(self) -> float | None:
        """If the core has been given packets that follow an open gap, when it may acknowledge them."""
        oldest = next(iter(self._ahead.values()), None)
        return oldest.deadline if oldest and oldest.datagram is None else None

    def accept_in_order(self, datagrams: list[bytes]) -> bool:
        """Return whether the batch leaves no gap, so that it can go to the core as it is.

        Every batch comes this way, so only the number of its last packet is read.
        """
        last = self._expected + len(datagrams) - 1
        if self._ahead or self._reader.read(datagrams[-1], last) != last:
            return False
        self._expected = last + 1
        return True

    def reorder(
        self, datagrams: list[bytes], source: Address, now: float, round_trip_s: float
    ) -> list[bytes]:
        """Take a batch, and return what may now go to the core. If `source` has changed, `flush` first."""
        self.source = source
        deadline = now + min(HOLD_MAX_S, HOLD_ROUND_TRIPS * round_trip_s)
        ready: list[bytes] = []
        for datagram in datagrams:
            number = self._reader.read(datagram, self._expected)
            if number is None or abs(number - self._expected) > _GAP_PACKETS_MAX:
                ready.append(datagram)
            elif number in self._ahead:
                if datagram != self._ahead[number].datagram:  # either may be forged, and the core can tell
                    ready.append(datagram)
            elif number > self._expected:
                self._add_ahead(number, datagram, deadline, ready)
            elif number == self._expected:
                if self._ahead:
                    self._has_seen_reordering = True
                    self._unfilled_gaps = 0
                ready.append(datagram)
                self._expected += 1
                self._release_consecutive(ready)
            else:  # we did not wait for it, or not for long enough
                self._unfilled_gaps = 0
                ready.append(datagram)
        self._set_deadline()
        return ready

    def expire(self, now: float) -> list[bytes]:
        """Give up on the gaps that have been waited for long enough. Return the datagrams behind them."""
        if self.deadline is None or now < self.deadline:
            return []
        self._unfilled_gaps += 1
        overdue = [number for number, packet in self._ahead.items() if packet.deadline <= now]
        return self._release_through(max(overdue))

    def flush(self) -> list[bytes]:
        """Give up on every gap, and return all that is held."""
        return self._release_through(max(self._ahead)) if self._ahead else []

    def _add_ahead(self, number: int, datagram: bytes, deadline: float, ready: list[bytes]) -> None:
        if self._has_seen_reordering:
            self._ahead[number] = _PacketAhead(datagram, deadline)
            self.held_bytes += _weight(datagram)
        else:
            self._ahead[number] = _PacketAhead(None, deadline)
            ready.append(datagram)
        if self._unfilled_gaps >= UNFILLED_GAPS_MAX or self.held_bytes > HELD_BYTES_MAX:
            ready += self.flush()

    def _release_through(self, last: int) -> list[bytes]:
        ready: list[bytes] = []
        for number in sorted(self._ahead):
            if number <= last:
                self._release(number, ready)
        self._expected = last + 1
        self._release_consecutive(ready)
        self._set_deadline()
        return ready

    def _release_consecutive(self, ready: list[bytes]) -> None:
        while self._expected in self._ahead:
            self._release(self._expected, ready)
            self._expected += 1

    def _release(self, number: int, ready: list[bytes]) -> None:
        datagram = self._ahead.pop(number).datagram
        if datagram is not None:
            self.held_bytes -= _weight(datagram)
            ready.append(datagram)

    def _set_deadline(self) -> None:
        oldest = next(iter(self._ahead.values()), None)
        self.deadline = oldest.deadline if oldest else None


def _weight(datagram: bytes) -> int:
    """Count a small datagram as a full one, so that the limit on bytes also bounds their number."""
    return max(len(datagram), _WEIGHT_BYTES_MIN)
