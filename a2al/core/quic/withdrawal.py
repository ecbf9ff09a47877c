"""Withdrawing a request that must not run twice, so that it can safely be sent again.

A caller whose stream has had no answer cannot tell whether the peer saw it. So it asks on another connection.
The peer's `ConnectionHistory` answers, and `is_withdrawn` judges that answer.

A *ticket* names one end of a connection. It also shows its issuer's data folder, and nobody else, that the
connection was that folder's. Its first byte says whether the issuer is *portable*: it has no folder, and
has an agent whose key is kept elsewhere. Such a node can restart without a trace at another address.
"""

import hmac
import struct
from collections import OrderedDict
from enum import IntEnum
from random import Random
from typing import Self

from attrs import frozen

from a2al.core.errors import Malformed
from a2al.core.machine import Instant

MAGIC = b"a2wd"
TICKET_BYTES = 17
CLOSED_REMEMBERED = 4096
AHEAD_MAX = 256  # how far a withdrawn stream may be beyond the last that was seen, in streams
START_SLACK_S = 1.0  # for two clocks that run at slightly different rates
JUST_HEARD_S = 0.25  # in which no node can end, and another start and publish in its place

_PORTABLE = b"\x01"
_NONCE_BYTES = 9  # with that first byte
_REQUEST = struct.Struct(f">{TICKET_BYTES}sQ")  # a ticket, and a stream's id
_ANSWER = struct.Struct(">BQ")  # a verdict, and milliseconds
REQUEST_BYTES = _REQUEST.size
ANSWER_BYTES = _ANSWER.size


class SeenStreams:
    """Which of a peer's streams on one connection have been seen, and which it has withdrawn unseen."""

    __slots__ = ("_overtaken", "next_id", "withdrawn")

    def __init__(self, first_id: int) -> None:
        self.next_id = first_id  # none from this one on has been seen
        self.withdrawn: set[int] = set()
        self._overtaken: set[int] = set()  # ids that the peer skipped; each uses up credit, so they are few

    def add(self, stream_id: int) -> bool:
        """Count a stream as seen. Return whether it is new."""
        if stream_id == self.next_id:
            self.next_id += 4
            return True
        if stream_id > self.next_id:
            self._overtaken.update(range(self.next_id, stream_id, 4))
            self.next_id = stream_id + 4
            return True
        is_new = stream_id in self._overtaken
        self._overtaken.discard(stream_id)
        return is_new

    def withdraw(self, stream_id: int) -> bool:
        """Mark a stream to be refused when it comes. Return False if it is too late for that."""
        is_ahead = stream_id in range(self.next_id, self.next_id + 4 * AHEAD_MAX, 4)
        if not is_ahead and stream_id not in self._overtaken:
            return False
        self.withdrawn.add(stream_id)
        return True


class WithdrawalVerdict(IntEnum):
    """What a node says of a stream that it is asked to withdraw."""

    WITHDRAWN = 1  # it has not seen the stream, and will refuse it
    SEEN = 2
    FORGOTTEN = 3  # the connection was its data folder's, and it no longer knows it
    FOREIGN = 4  # the connection was another node's


@frozen
class WithdrawalAnswer:
    """A verdict, and for how many seconds the node has been up and has forgotten no connection."""

    verdict: WithdrawalVerdict
    remembered_s: float

    def encode(self) -> bytes:
        return _ANSWER.pack(self.verdict, int(self.remembered_s * 1000))

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            verdict, milliseconds = _ANSWER.unpack(data)
            return cls(WithdrawalVerdict(verdict), milliseconds / 1000)
        except (struct.error, ValueError) as error:
            raise Malformed("that is no answer to a withdrawal") from error


def can_be_withdrawn(ticket: bytes, heard_s: float) -> bool:
    """Whether a request that is sent now could be withdrawn, if its peer turns out to have restarted.

    `ticket` is the peer's, or is empty. It was last heard `heard_s` ago.
    """
    return bool(ticket) and (not ticket.startswith(_PORTABLE) or heard_s <= JUST_HEARD_S)


def write_request(ticket: bytes, stream_id: int) -> bytes:
    return MAGIC + _REQUEST.pack(ticket, stream_id)


def is_withdrawn(answer: WithdrawalAnswer, *, sent_s: float, alive_s: float, is_same_address: bool) -> bool:
    """Judge whether a request has certainly not run, and never will.

    It was sent `sent_s` ago, and its peer was last known to be alive `alive_s` ago. `is_same_address` says
    that the answer came from where the request went.

    A node that does not know the connection cannot speak for it, unless the one that did had ended before the
    request was sent. One data folder, or one port, has one node at a time. So that is shown by a node that
    has had either since before then, unless it is a copy that was up while the other still answered.
    """
    if answer.verdict in (WithdrawalVerdict.WITHDRAWN, WithdrawalVerdict.SEEN):
        return answer.verdict is WithdrawalVerdict.WITHDRAWN
    has_taken_over = answer.verdict is WithdrawalVerdict.FORGOTTEN or is_same_address
    return has_taken_over and sent_s <= answer.remembered_s <= alive_s + START_SLACK_S


def elapsed_s(since: Instant, now: Instant) -> float:
    """The time between two moments, by the clock that makes it longer. The monotonic one stops in a sleep."""
    return max(now.mono - since.mono, now.wall - since.wall)


class ConnectionHistory:
    """The streams seen on a node's two-way connections, both the open ones and the last that have closed.

    `secret` is one that the node's data folder keeps. A ticket is given only to a connection's peer.
    """

    def __init__(self, secret: bytes, random: Random, now: Instant) -> None:
        self._is_portable = False
        self._secret = secret
        self._random = random
        self._complete_since = now.mono
        self._open: dict[bytes, SeenStreams] = {}
        self._closed: OrderedDict[bytes, SeenStreams] = OrderedDict()

    def handle_portable(self) -> None:
        """The node has no data folder, and is about to take an agent whose key is kept elsewhere."""
        self._is_portable = True

    def issue_ticket(self) -> bytes:
        first = _PORTABLE if self._is_portable else b"\x00"
        return self._ticket(first + self._random.randbytes(_NONCE_BYTES - 1))

    def add(self, ticket: bytes, seen: SeenStreams) -> None:
        self._open[ticket] = seen

    def handle_closed(self, ticket: bytes, now: Instant) -> None:
        self._closed[ticket] = self._open.pop(ticket)
        if len(self._closed) > CLOSED_REMEMBERED:
            self._closed.popitem(last=False)
            self._complete_since = now.mono

    def withdraw(self, request: bytes, now: Instant) -> WithdrawalAnswer:
        """Carry out a request, given without its magic. Raise `Malformed` if it is of the wrong size."""
        if len(request) != REQUEST_BYTES:
            raise Malformed("that is no withdrawal")
        ticket, stream_id = _REQUEST.unpack(request)
        if seen := self._open.get(ticket) or self._closed.get(ticket):
            verdict = WithdrawalVerdict.WITHDRAWN if seen.withdraw(stream_id) else WithdrawalVerdict.SEEN
        elif hmac.compare_digest(ticket, self._ticket(ticket[:_NONCE_BYTES])):
            verdict = WithdrawalVerdict.FORGOTTEN
        else:
            verdict = WithdrawalVerdict.FOREIGN
        return WithdrawalAnswer(verdict, now.mono - self._complete_since)

    def _ticket(self, nonce: bytes) -> bytes:
        return (nonce + hmac.digest(self._secret, b"a2al ticket" + nonce, "sha256"))[:TICKET_BYTES]
