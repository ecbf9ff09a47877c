"""The requests that a node has in flight: signing them, resending them, and matching replies to them."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from random import Random

from attrs import define

from a2al.core.addresses import Address
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import (
    TRANSACTION_BYTES,
    Body,
    DhtMessage,
    Features,
    NodeContact,
    answers,
    encode_message,
)
from a2al.core.dht.outputs import Output, Send
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant

# A request counts as slow after three round trips, within these bounds.
SLOW_AFTER_MIN_S = 0.4
SLOW_AFTER_MAX_S = 1.0
SUSPECT_SLOW_AFTER_S = 0.05  # the lower bound, for a node that was slow before

TIMEOUT_S = 2.0
LONG_TIMEOUT_S = 5.0  # a2ald reads nothing for 3 s when a newcomer's bucket is full
STRETCHED_TIMEOUT_MAX_S = 12.0  # where replies have been taking long, as behind a full queue
SUSPECT_S = 60.0
SUSPECTS_MAX = 1024
TIMED_OUT_REMEMBERED = 256


class RequestState(Enum):
    """How far a request has come."""

    SENT = auto()
    SLOW = auto()  # sent again, and no longer waited for by those who have others to ask
    ANSWERED = auto()
    FAILED = auto()


@define(eq=False)
class DhtRequest:
    """One request to one address, and what has come of it."""

    send: Send
    expected: NodeContact | None  # None if any node at the address may answer, as with a seed
    on_progress: Callable[["DhtRequest", Instant], None] | None  # `Dht` calls it when `state` changes
    sent_at: float
    times_out_at: float
    wake_at: float
    state: RequestState = RequestState.SENT
    reply: DhtMessage | None = None
    replier: NodeContact | None = None  # also set on failure, if another node now has that address
    features: int = 0  # the replier's

    @property
    def is_pending(self) -> bool:
        return self.state in (RequestState.SENT, RequestState.SLOW)

    @property
    def reply_body(self) -> Body | None:
        return self.reply.body if self.reply else None


class Requests:
    """The table of requests in flight. Everything that the node sends is signed here, with its `features`."""

    def __init__(self, signer: Signer, features: Features, random: Random, outputs: list[Output]) -> None:
        self.aid = signer.aid
        self.features = features
        self._key = signer.key
        self._random = random
        self._outputs = outputs
        self._pending: dict[bytes, DhtRequest] = {}
        self._round_trip_s = 0.0  # a moving average over all peers, and 0 until one has answered
        # When each was sent, so that a late reply still lengthens the round trip.
        self._timed_out: LruCache[bytes, float] = LruCache(TIMED_OUT_REMEMBERED)
        # Others go on naming a node that has left. Until the time kept here, it is hardly waited for.
        self._suspects: LruCache[NodeContact, float] = LruCache(SUSPECTS_MAX)

    @property
    def deadline(self) -> float | None:
        return min((request.wake_at for request in self._pending.values()), default=None)

    def sign(
        self,
        address: Address,
        body: Body,
        transaction: bytes | None = None,
        *,
        extra: Features = Features.NONE,
    ) -> Send:
        """Make a datagram, without sending it. `extra` are feature bits for this one message."""
        transaction = transaction or self._random.randbytes(TRANSACTION_BYTES)
        return Send(address, body, encode_message(self._key, transaction, body, self.features | extra))

    def ask(
        self,
        peer: NodeContact | Address,
        body: Body,
        now: Instant,
        on_progress: Callable[[DhtRequest, Instant], None] | None = None,
        *,
        timeout_s: float = TIMEOUT_S,
        extra: Features = Features.NONE,
    ) -> DhtRequest:
        """Send a request, and go on resending it until it is answered or times out."""
        expected = peer if isinstance(peer, NodeContact) else None
        address = peer.address if isinstance(peer, NodeContact) else peer
        transaction = self._random.randbytes(TRANSACTION_BYTES)
        timeout_s = max(timeout_s, min(4 * self._round_trip_s, STRETCHED_TIMEOUT_MAX_S))
        send = self.sign(address, body, transaction, extra=extra)
        request = DhtRequest(
            send,
            expected,
            on_progress,
            sent_at=now.mono,
            times_out_at=now.mono + timeout_s,
            wake_at=now.mono + self._slow_after_s(expected, now.mono),
        )
        self._pending[transaction] = request
        self._outputs.append(send)
        return request

    def is_asking(self, address: Address) -> bool:
        return any(request.send.address == address for request in self._pending.values())

    def is_suspect(self, contact: NodeContact) -> bool:
        """Whether it has been slow to answer, and has not been heard from since."""
        return self._suspects.get(contact) is not None

    def handle_heard_from(self, contact: NodeContact) -> None:
        self._suspects.discard(contact)

    def handle_reply(self, message: DhtMessage, source: Address, now: float) -> DhtRequest | None:
        """Give the request that this ends, if it is the right type of reply from the right address."""
        sent_at = self._timed_out.get(message.transaction)
        if sent_at is not None:
            self._timed_out.discard(message.transaction)
            self._measure(now - sent_at)
        request = self._pending.get(message.transaction)
        if request is None or request.send.address != source or not answers(message.body, request.send.body):
            return None
        del self._pending[message.transaction]
        self._measure(now - request.sent_at)
        request.replier = NodeContact(message.sender, source)
        request.features = message.features
        self.handle_heard_from(request.replier)
        if message.sender != self.aid and request.expected in (None, request.replier):
            request.state = RequestState.ANSWERED
            request.reply = message
        else:
            request.state = RequestState.FAILED
        return request

    def handle_timeout(self, now: float) -> Iterator[DhtRequest]:
        """Resend what is due, and yield each request whose state has changed."""
        due = {
            transaction: request for transaction, request in self._pending.items() if request.wake_at <= now
        }
        for transaction, request in due.items():
            if now >= request.times_out_at:
                del self._pending[transaction]
                self._timed_out.put(transaction, request.sent_at)
                request.state = RequestState.FAILED
                yield request
                continue
            waited_s = now - request.sent_at
            if waited_s >= 2 * self._round_trip_s:  # sooner would only fill a slow link
                self._outputs.append(request.send)
            request.wake_at = min(now + max(2 * waited_s, SLOW_AFTER_MIN_S), request.times_out_at)
            if request.state is RequestState.SENT:
                request.state = RequestState.SLOW
                if request.expected:
                    self._suspects.put(request.expected, now + SUSPECT_S)
                yield request

    def _slow_after_s(self, contact: NodeContact | None, now: float) -> float:
        suspect_until = self._suspects.get(contact) if contact else None
        least_s = SUSPECT_SLOW_AFTER_S if suspect_until and now < suspect_until else SLOW_AFTER_MIN_S
        return min(max(3 * self._round_trip_s, least_s), SLOW_AFTER_MAX_S)

    def _measure(self, took_s: float) -> None:
        took_s = min(took_s, STRETCHED_TIMEOUT_MAX_S)
        self._round_trip_s = (7 * (self._round_trip_s or took_s) + took_s) / 8
