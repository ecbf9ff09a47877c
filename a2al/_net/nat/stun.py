"""STUN on the node's port: routing ICE checks to their rendezvous, and asking a hub where it sees us."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random

import anyio

from a2al._net.mux import DatagramMux
from a2al.core.addresses import Address, Path, may_follow, origin, scope
from a2al.core.bounded import RateLimiter
from a2al.core.errors import Malformed
from a2al.core.nat import stun
from a2al.core.nat.ice import CheckKeys, binding_response
from a2al.core.nat.signaling import IceCredentials
from a2al.core.nat.stun import Attribute, StunKind, StunMessage, StunMethod

STANDARD_PORT = 3478
FIRST_TIMEOUT_S = 0.2  # for a hub's own port to answer
SECOND_TIMEOUT_S = 0.3  # for that or the standard port

StunListener = Callable[[StunMessage, Path], None]


class StunDispatcher:
    """Takes every STUN message that reaches the node's port, and hands it on or answers it.

    A hub also tells anyone who asks where they were seen, since its callers may be of no network.
    The hub sets `on_punch_request`, and the node's traversal sets `on_punch_response`.
    """

    def __init__(self, port: DatagramMux, random: Random, *, is_hub: bool) -> None:
        self.on_punch_request: StunListener = lambda message, path: None
        self.on_punch_response: StunListener = lambda message, path: None
        self._port = port
        self._random = random
        self._is_hub = is_hub
        self._keys = CheckKeys(random)
        self._check_listeners: dict[str, StunListener] = {}  # by our username fragment
        self._response_listeners: list[StunListener] = []
        self._rate_limiter = RateLimiter(per_s=50, burst=200)

    @contextmanager
    def checking(self, listener: StunListener) -> Iterator[IceCredentials]:
        """Issue ICE credentials. In the block, `listener` gets the checks signed so, and every response."""
        credentials = self._keys.issue()
        self._check_listeners[credentials.fragment] = listener
        try:
            with self._receiving_responses(listener):
                yield credentials
        finally:
            del self._check_listeners[credentials.fragment]

    async def ask_our_address(self, hub: Address) -> Address | None:
        """Ask a hub's host where it sees our port.

        Our own hubs answer. a2ald's do not, but a STUN server may run beside one, at the standard port.
        """
        hub_host, hub_port = hub
        transaction = self._random.randbytes(stun.TRANSACTION_BYTES)
        request = stun.encode(StunMethod.BINDING, StunKind.REQUEST, transaction, {})
        answers: list[Address] = []
        answered = anyio.Event()

        def handle_response(response: StunMessage, path: Path) -> None:
            with suppress(Malformed):
                if response.transaction == transaction and path.address[0] == hub_host:
                    answers.append(response.address(Attribute.MAPPED_ADDRESS))
                    answered.set()

        tries = [(FIRST_TIMEOUT_S, [hub_port]), (SECOND_TIMEOUT_S, [hub_port, STANDARD_PORT])]
        with self._receiving_responses(handle_response):
            for timeout_s, ports in tries:
                for port in ports:
                    self._port.send([request], (hub_host, port), relayed=False)
                with anyio.move_on_after(timeout_s):
                    await answered.wait()
                    return answers[0] if may_follow(answers[0], scope(hub_host)) else None
        return None

    def handle_datagram(self, datagram: bytes, path: Path) -> None:
        try:
            message = stun.decode(datagram)
        except Malformed:
            return
        if message.kind == StunKind.INDICATION:
            return
        if message.method == StunMethod.BINDING:
            self._handle_binding(message, path)
        elif message.method == StunMethod.PUNCH and message.kind == StunKind.REQUEST:
            self.on_punch_request(message, path)
        elif message.method == StunMethod.PUNCH:
            self.on_punch_response(message, path)

    def _handle_binding(self, message: StunMessage, path: Path) -> None:
        if message.kind != StunKind.REQUEST:
            for listener in self._response_listeners:  # each knows its own transactions
                listener(message, path)
        elif self._rate_limiter.try_acquire(origin(path.address), anyio.current_time()):
            self._handle_request(message, path)

    def _handle_request(self, request: StunMessage, path: Path) -> None:
        credentials = self._keys.verify(request)
        is_plain_binding = Attribute.USERNAME not in request.attributes
        if credentials and credentials.fragment in self._check_listeners:
            self._check_listeners[credentials.fragment](request, path)
        elif credentials or (self._is_hub and is_plain_binding):
            # With credentials, it is a2ald's check of a path whose rendezvous is over.
            response = binding_response(request, path.address, credentials)
            self._port.send([response], path.address, path.relayed)

    @contextmanager
    def _receiving_responses(self, listener: StunListener) -> Iterator[None]:
        self._response_listeners.append(listener)
        try:
            yield
        finally:
            self._response_listeners.remove(listener)
