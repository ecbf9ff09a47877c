"""Requests in flight: signing, resending, and matching each reply to its request."""

import math
from collections.abc import Callable, Iterator
from enum import Enum, auto
from random import Random

from attrs import define

from a2al.core.addresses import Address
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import (
    TRANSACTION_BYTES,
    Body,
    Contact,
    Features,
    Message,
    answers,
    encode_message,
)
from a2al.core.dht.outputs import Output, Send
from a2al.core.identity.keys import Signer
from a2al.core.machine import Instant

PATIENCE_MIN_S = 0.4
PATIENCE_MAX_S = 1.0
TIMEOUT_S = 2.0
LONG_TIMEOUT_S = 5.0  # a2ald is deaf for 3 s when a newcomer's bucket is full
SLOW_TIMEOUT_MAX_S = 12.0  # where replies have been taking long, as behind a full queue
SUSPECT_S = 60.0
SUSPECT_PATIENCE_S = 0.05
SUSPECTS_MAX = 1024


class Progress(Enum):
    ASKED = auto()
    SLOW = auto()  # sent again, and no longer waited for by those who have others to ask
    ANSWERED = auto()
    FAILED = auto()


@define(eq=False)
class Request:
    """One question. `notify` is called, by the machine, whenever its `progress` changes."""

    send: Send
    expected: Contact | None
    notify: Callable[["Request", Instant], None] | None
    sent_at: float
    gives_up_at: float
    wake_at: float
    progress: Progress = Progress.ASKED
    reply: Message | None = None
    replier: Contact | None = None  # also set on failure, if another node now has that address
    features: int = 0  # the replier's

    @property
    def pending(self) -> bool:
        return self.progress in (Progress.ASKED, Progress.SLOW)


class Requests:
    def __init__(self, signer: Signer, features: Features, random: Random, outputs: list[Output]) -> None:
        self.aid = signer.aid
        self._key = signer.key
        self.features = features
        self._random = random
        self._outputs = outputs
        self._pending: dict[bytes, Request] = {}
        self._round_trip_s: float | None = None
        self._given_up: LruCache[bytes, float] = LruCache(256)  # when each was sent, to time a late reply
        # Others go on naming a node that has left. It is asked again, but hardly waited for.
        self._suspects: LruCache[Contact, float] = LruCache(SUSPECTS_MAX)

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
        """`extra` are feature bits for this one message."""
        transaction = transaction or self._random.randbytes(TRANSACTION_BYTES)
        return Send(address, body, encode_message(self._key, transaction, body, self.features | extra))

    def ask(
        self,
        peer: Contact | Address,
        body: Body,
        now: Instant,
        notify: Callable[[Request, Instant], None] | None = None,
        *,
        timeout_s: float = TIMEOUT_S,
        extra: Features = Features.NONE,
    ) -> Request:
        expected, address = (peer, peer.address) if isinstance(peer, Contact) else (None, peer)
        transaction = self._random.randbytes(TRANSACTION_BYTES)
        suspected = expected and now.mono < (self._suspects.get(expected) or -math.inf)
        least_s = SUSPECT_PATIENCE_S if suspected else PATIENCE_MIN_S
        patience_s = min(max(3 * (self._round_trip_s or 0), least_s), PATIENCE_MAX_S)
        timeout_s = max(timeout_s, min(4 * (self._round_trip_s or 0), SLOW_TIMEOUT_MAX_S))
        send = self.sign(address, body, transaction, extra=extra)
        request = Request(send, expected, notify, now.mono, now.mono + timeout_s, now.mono + patience_s)
        self._pending[transaction] = request
        self._outputs.append(send)
        return request

    def is_asking(self, address: Address) -> bool:
        return any(request.send.address == address for request in self._pending.values())

    def handle_reply(self, message: Message, source: Address, now: float) -> Request | None:
        """The request that this settles, if it is the right kind of reply from the right address."""
        request = self._pending.get(message.transaction)
        if (sent_at := self._given_up.get(message.transaction)) is not None:
            self._given_up.discard(message.transaction)
            self._measure(now - sent_at)
        if request is None or request.send.address != source or not answers(message.body, request.send.body):
            return None
        del self._pending[message.transaction]
        self._measure(now - request.sent_at)
        request.replier, request.features = Contact(message.sender, source), message.features
        self.handle_sign_of_life(request.replier)
        if message.sender != self.aid and request.expected in (None, request.replier):
            request.progress, request.reply = Progress.ANSWERED, message
        else:
            request.progress = Progress.FAILED
        return request

    def _measure(self, took_s: float) -> None:
        took_s = min(took_s, SLOW_TIMEOUT_MAX_S)
        self._round_trip_s = (7 * (self._round_trip_s or took_s) + took_s) / 8

    def is_suspect(self, contact: Contact) -> bool:
        """Whether it has been slow to answer, and has not been heard from since."""
        return self._suspects.get(contact) is not None

    def handle_sign_of_life(self, contact: Contact) -> None:
        self._suspects.discard(contact)

    def handle_timeout(self, now: float) -> Iterator[Request]:
        """Send again what is due, and yield each request whose progress has changed."""
        for transaction, request in [item for item in self._pending.items() if item[1].wake_at <= now]:
            if now >= request.gives_up_at:
                del self._pending[transaction]
                self._given_up.put(transaction, request.sent_at)
                request.progress = Progress.FAILED
                yield request
                continue
            if now - request.sent_at >= 2 * (self._round_trip_s or 0):  # sooner would only fill a slow link
                self._outputs.append(request.send)
            request.wake_at = min(now + max(2 * (now - request.sent_at), PATIENCE_MIN_S), request.gives_up_at)
            if request.progress is Progress.ASKED:
                request.progress = Progress.SLOW
                if request.expected:
                    self._suspects.put(request.expected, now + SUSPECT_S)
                yield request
