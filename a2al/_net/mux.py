"""The node's one port: opening it, sending through the relay where need be, and sorting what arrives."""

import errno
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream, Listener

from a2al._base.concurrency import WakeTimer
from a2al._net.nat.turn_client import TurnClient
from a2al.core.addresses import Address, Path, format_address, may_relay
from a2al.core.nat.reachability import InboundEvidence
from a2al.core.nat.stun import is_stun
from a2al.core.network_key import NetworkCipher
from a2al.core.quic.endpoint import is_quic
from a2al.transports import Transport
from a2al.transports._interface import Unsupported

Runs = list[tuple[list[bytes], Address]]

FREE_PORT_TRIES = 4
TRY_UDP_S = 1.0  # at most this often, while it is blocked
_TAKEN = (errno.EADDRINUSE, errno.EACCES)  # the second for the ports that Windows reserves

logger = logging.getLogger("a2al.nat")


@asynccontextmanager
async def listen(
    transport: Transport, address: Address, last_port: int, *, hub: bool
) -> AsyncIterator[tuple[Address, Listener[ByteStream] | None]]:
    """The address taken, and for a hub a TCP listener with the same number.

    Port 0 takes `last_port` if that is free, so that the records which name it stay true.
    """
    ports = [address[1]] if address[1] else [last_port] * bool(last_port) + [0] * FREE_PORT_TRIES
    while True:
        async with AsyncExitStack() as stack:
            port, listener = ports.pop(0), None
            try:
                bound = await stack.enter_async_context(transport.open((address[0], port)))
            except OSError as error:
                if port != address[1]:
                    continue
                reason = f"Cannot listen on {format_address(address)}: {error.strerror or error}"
                raise OSError(error.errno, f"{reason}. Choose another `listen` address.") from error
            try:
                if hub:
                    listener = await transport.listen_tcp(bound)
                    stack.push_async_callback(anyio.aclose_forcefully, listener)
            except Unsupported:
                pass
            except OSError as error:
                if error.errno in _TAKEN and not port and ports:
                    continue
                logger.warning(
                    "This node is no hub, since it cannot listen on TCP port %d: %s", bound[1], error
                )
            yield bound, listener
            return


class DatagramHandlers(NamedTuple):
    """Who takes each kind of datagram."""

    quic: Callable[[Runs, bool], None]
    dht: Callable[[Runs], None]
    stun: Callable[[bytes, Path], None]


class DatagramMux:
    """While it `is_blocked`, whatever the relay can reach is reached through it.

    Silence may only mean that the peers are down, so it is blocked once one answers through the relay alone.
    `news` is rung for that, and when `exposure` changes. On a private network, all passes through `cipher`.
    """

    def __init__(
        self,
        transport: Transport,
        bound: Address,
        relay: TurnClient,
        cipher: NetworkCipher | None,
        news: WakeTimer,
    ) -> None:
        self.cipher = cipher
        self.bound = bound
        self.transport = transport
        self.relay = relay
        self.exposure = InboundEvidence(anyio.current_time())
        self.is_blocked = False
        self._news = news
        self._is_distrusted = False
        self._proofs = 0
        self._last_request: tuple[bytes, Address] | None = None
        self._try_udp_at = 0.0

    def distrust_udp(self, is_silent: bool) -> None:
        """While UDP is silent, the DHT's requests go through the relay as well."""
        if is_silent and not self._is_distrusted and self._last_request:
            self._proofs = 0
            self.relay.probe()  # it may have been over UDP too
            self.send([self._last_request[0]], self._last_request[1], True)
        self._is_distrusted, self.is_blocked = is_silent, self.is_blocked and is_silent

    def needs_relay(self, address: Address) -> bool:
        return self.is_blocked and may_relay(address, self.relay.address)

    def send(self, datagrams: list[bytes], address: Address, relayed: bool) -> None:
        if self.cipher:
            datagrams = self.cipher.encrypt_datagrams(datagrams)
        if relayed:
            self.relay.send(datagrams, address)
        else:
            self.exposure.contacted.add(address[0])
            self.transport.send(datagrams, address)

    def send_for_dht(self, datagram: bytes, address: Address, *, is_request: bool) -> None:
        self.send([datagram], address, relayed := self.needs_relay(address))
        if is_request:
            now, self._last_request = anyio.current_time(), (datagram, address)
            if self._is_distrusted and not relayed:
                self.send([datagram], address, True)
            elif relayed and now >= self._try_udp_at:
                self._try_udp_at = now + TRY_UDP_S
                self.send([datagram], address, False)
            if self.exposure.handle_asked(address[0], now) and self.relay.address:
                self._news.wake()

    async def keep_receiving(self, sorting: DatagramHandlers) -> None:
        self.relay.on_datagrams = lambda runs: self._hand_out(self._decrypt(runs), sorting, relayed=True)
        while True:
            runs = self._decrypt(await self.transport.receive())
            for _, source in runs:
                if not self.exposure.is_familiar(source[0]):
                    self._see(source[0])
            self._hand_out(runs, sorting, relayed=False)
            await anyio.lowlevel.checkpoint()  # those that it woke go first; listening again can wait

    def _decrypt(self, runs: Runs) -> Runs:
        if not self.cipher:
            return runs
        return [
            (run, source) for datagrams, source in runs if (run := self.cipher.decrypt_datagrams(datagrams))
        ]

    def _see(self, host: str) -> None:
        if self.exposure.handle_received(host, anyio.current_time()):
            self._news.wake()

    def _hand_out(self, runs: Runs, sorting: DatagramHandlers, *, relayed: bool) -> None:
        for_quic: Runs = []
        others: list[tuple[bytes, Address]] = []
        for datagrams, source in runs:
            if run := list(filter(is_quic, datagrams)):
                for_quic.append((run, source))
            if len(run) < len(datagrams):
                others += [(datagram, source) for datagram in datagrams if not is_quic(datagram)]
        if for_quic:
            sorting.quic(for_quic, relayed)
        for_dht: Runs = []
        for datagram, source in others:
            if is_stun(datagram):
                sorting.stun(datagram, Path(source, relayed))
            elif relayed == self.needs_relay(source):  # or its answer would take another way
                for_dht.append(([datagram], source))
            elif relayed and self._is_distrusted and not self.is_blocked:
                self._proofs += 1
                self.is_blocked = self._proofs >= self.exposure.proofs_needed(source[0])
                self._news.wake()
        if for_dht:
            sorting.dht(for_dht)
