"""The node's one port, which QUIC, the DHT and STUN share."""

import errno
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream, Listener

from a2al._base.concurrency import WakeTimer
from a2al._base.environment import Environment
from a2al._net.nat.turn_client import TurnClient
from a2al.core.addresses import Address, Path, format_address
from a2al.core.machine import Instant
from a2al.core.nat.stun import is_stun
from a2al.core.nat.udp_probe import EvidenceChanged, InboundEvidence, ProbeRelay, SendCopy, UdpProbe
from a2al.core.network_key import NetworkCipher
from a2al.core.quic.endpoint import is_quic
from a2al.transports import Transport
from a2al.transports._interface import Unsupported

Runs = list[tuple[list[bytes], Address]]
"""Datagrams that arrived together, in runs that each have one source."""

FREE_PORT_TRIES = 4  # the port that the system picks for UDP may be taken for TCP
_PORT_TAKEN = (errno.EADDRINUSE, errno.EACCES)  # the second for the ports that Windows reserves

logger = logging.getLogger("a2al.nat")


@asynccontextmanager
async def listen(
    transport: Transport, address: Address, last_port: int, *, hub: bool
) -> AsyncIterator[tuple[Address, Listener[ByteStream] | None]]:
    """Open the transport. Give the address taken, and for a hub a TCP listener with the same port number.

    Port 0 takes `last_port` if that is free, so that the records which name it stay true.
    """
    host, wanted_port = address
    ports = _ports_to_try(wanted_port, last_port)
    while True:
        async with AsyncExitStack() as stack:
            port = ports.pop(0)
            try:
                bound = await stack.enter_async_context(transport.open((host, port)))
            except OSError as error:
                if port != wanted_port:
                    continue
                reason = f"Cannot listen on {format_address(address)}: {error.strerror or error}"
                raise OSError(error.errno, f"{reason}. Choose another `listen` address.") from error
            listener = None
            try:
                if hub:
                    listener = await transport.listen_tcp(bound)
                    stack.push_async_callback(anyio.aclose_forcefully, listener)
            except Unsupported:
                pass
            except OSError as error:
                if error.errno in _PORT_TAKEN and port == 0 and ports:
                    continue
                logger.warning(
                    "This node is no hub, since it cannot listen on TCP port %d: %s", bound[1], error
                )
            yield bound, listener
            return


def _ports_to_try(wanted_port: int, last_port: int) -> list[int]:
    if wanted_port:
        return [wanted_port]
    any_ports = [0] * FREE_PORT_TRIES
    return [last_port, *any_ports] if last_port else any_ports


class DatagramHandlers(NamedTuple):
    """The functions that take each protocol's datagrams. QUIC's is also told whether they were relayed."""

    quic: Callable[[Runs, bool], None]
    dht: Callable[[Runs], None]
    stun: Callable[[bytes, Path], None]


class DatagramMux:
    """Sends the node's datagrams, directly or through its relay, and sorts those that arrive by protocol.

    On a private network, everything passes through `cipher`. This is also the driver of `UdpProbe`, which
    says when the relay must carry everything. `reachability_timer` is woken when `evidence` changes.
    """

    def __init__(
        self,
        transport: Transport,
        bound: Address,
        relay: TurnClient,
        cipher: NetworkCipher | None,
        environment: Environment,
        reachability_timer: WakeTimer,
    ) -> None:
        self.cipher = cipher
        self.bound = bound
        self.transport = transport
        self.relay = relay
        self.evidence = InboundEvidence(anyio.current_time())
        self._probe = UdpProbe(self.evidence)
        self._environment = environment
        self._reachability_timer = reachability_timer
        relay.on_address = self._probe.handle_relay

    @property
    def is_udp_blocked(self) -> bool:
        return self._probe.is_blocked

    def needs_relay(self, address: Address) -> bool:
        return self._probe.needs_relay(address)

    def step_udp_probe(self, now: Instant) -> None:
        """Let the probe judge the evidence. Call it whenever `reachability_timer` wakes."""
        self._probe.handle_timeout(now)
        self._drain_probe(now)
        self._reachability_timer.wake_by(self._probe.deadline)

    def trust_udp(self) -> None:
        """Go back to plain UDP, since the network has changed."""
        self._probe.handle_network_change()

    def send(self, datagrams: list[bytes], address: Address, relayed: bool) -> None:
        if self.cipher:
            datagrams = self.cipher.encrypt_datagrams(datagrams)
        if relayed:
            self.relay.send(datagrams, address)
        else:
            self.evidence.add_contacted(address[0])
            self.transport.send(datagrams, address)

    def send_for_dht(self, datagram: bytes, address: Address, *, is_request: bool) -> None:
        """Send by whichever way works. Requests expect answers, so they also serve to test UDP."""
        self.send([datagram], address, self._probe.needs_relay(address))
        if is_request:
            now = self._environment.now()
            self._probe.handle_request_sent(datagram, address, now)
            self._drain_probe(now)

    async def keep_receiving(self, handlers: DatagramHandlers) -> None:
        """Hand what arrives, directly or through the relay, to `handlers`, until cancelled."""
        self.relay.on_datagrams = lambda runs: self._dispatch(self._decrypt(runs), handlers, relayed=True)
        while True:
            runs = self._decrypt(await self.transport.receive())
            for _, source in runs:
                if not self.evidence.is_familiar(source[0]):
                    now = self._environment.now()
                    self._probe.handle_direct_datagram(source[0], now)
                    self._drain_probe(now)
            self._dispatch(runs, handlers, relayed=False)

    def _decrypt(self, runs: Runs) -> Runs:
        """On a private network, drop whatever was not encrypted with its key."""
        if not self.cipher:
            return runs
        decrypted = []
        for datagrams, source in runs:
            if run := self.cipher.decrypt_datagrams(datagrams):
                decrypted.append((run, source))
        return decrypted

    def _dispatch(self, runs: Runs, handlers: DatagramHandlers, *, relayed: bool) -> None:
        """Sort datagrams by protocol. QUIC's go first, so that a flood of others cannot hold them up."""
        for_quic: Runs = []
        others: list[tuple[bytes, Address]] = []
        for datagrams, source in runs:
            run = list(filter(is_quic, datagrams))
            if run:
                for_quic.append((run, source))
            if len(run) < len(datagrams):
                others += [(datagram, source) for datagram in datagrams if not is_quic(datagram)]
        if for_quic:
            handlers.quic(for_quic, relayed)
        for_dht: Runs = []
        for datagram, source in others:
            if is_stun(datagram):
                handlers.stun(datagram, Path(source, relayed))
            elif relayed == self._probe.needs_relay(source):  # or its answer would take another way
                for_dht.append(([datagram], source))
            elif relayed:
                self._probe.handle_relayed_answer(source[0])
                self._drain_probe(self._environment.now())
        if for_dht:
            handlers.dht(for_dht)

    def _drain_probe(self, now: Instant) -> None:
        for output in self._probe.drain(now):
            match output:
                case SendCopy(datagram, path):
                    self.send([datagram], path.address, path.relayed)
                case ProbeRelay():
                    self.relay.probe()
                case EvidenceChanged():
                    self._reachability_timer.wake()
