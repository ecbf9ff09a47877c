"""STUN on the node's port: handing checks to their meetings, answering the rest, and asking where we are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random

import anyio

from a2al._net.mux import DatagramMux
from a2al.core.addresses import Address, Path, may_follow, origin, scope
from a2al.core.bounded import RateLimiter
from a2al.core.errors import Malformed
from a2al.core.nat import checks, stun
from a2al.core.nat.signaling import Credentials
from a2al.core.nat.stun import Attribute, Kind, Message, Method

STANDARD_PORT = 3478
ASK_WAITS_S = (0.2, 0.3)

Listener = Callable[[Message, Path], None]


class StunDispatcher:
    """A hub also tells anyone who asks where they were seen, since its callers may be of no network."""

    def __init__(self, port: DatagramMux, random: Random, *, is_hub: bool) -> None:
        self._port = port
        self._random = random
        self._is_hub = is_hub
        self._keys = checks.CheckKeys(random)
        self._checked: dict[str, Listener] = {}
        self._answered: list[Listener] = []
        self._answers = RateLimiter(per_s=50, burst=200)

    @contextmanager
    def checking(self, listener: Listener) -> Iterator[Credentials]:
        """Hear the checks that are signed with these new credentials, and every response."""
        self._checked[(credentials := self._keys.issue()).fragment] = listener
        try:
            with self._hearing(listener):
                yield credentials
        finally:
            del self._checked[credentials.fragment]

    async def reflect(self, hub: Address) -> Address | None:
        """Where a hub's host sees our port. Our hubs say; beside a2ald's there may be a STUN server."""

        def hear(response: Message, path: Path) -> None:
            with suppress(Malformed):
                if response.transaction == transaction and path.address[0] == hub[0]:
                    seen.append(response.address(Attribute.MAPPED_ADDRESS))
                    done.set()

        transaction, seen, done = (
            self._random.randbytes(stun.TRANSACTION_BYTES),
            list[Address](),
            anyio.Event(),
        )
        request = stun.encode(Method.BINDING, Kind.REQUEST, transaction, {})
        with self._hearing(hear):
            for wait_s, ports in zip(ASK_WAITS_S, ([hub[1]], [hub[1], STANDARD_PORT]), strict=True):
                for port in ports:
                    self._port.send([request], (hub[0], port), False)
                with anyio.move_on_after(wait_s):
                    await done.wait()
                    return seen[0] if may_follow(seen[0], scope(hub[0])) else None
        return None

    def handle_datagram(self, datagram: bytes, path: Path) -> None:
        try:
            message = stun.decode(datagram)
        except Malformed:
            return
        if message.method != Method.BINDING or message.kind == Kind.INDICATION:
            return
        if message.kind != Kind.REQUEST:
            for hear in self._answered:
                hear(message, path)
        elif self._answers.spend(origin(path.address), anyio.current_time()):
            credentials = self._keys.verify(message)
            if credentials and (listener := self._checked.get(credentials.fragment)):
                listener(message, path)
            elif credentials or (self._is_hub and Attribute.USERNAME not in message.attributes):
                self._port.send([checks.answer(message, path.address, credentials)], *path)

    @contextmanager
    def _hearing(self, listener: Listener) -> Iterator[None]:
        self._answered.append(listener)
        try:
            yield
        finally:
            self._answered.remove(listener)
