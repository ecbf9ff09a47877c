"""Keeping the node reachable: acting on changes of address, on blocked UDP, and on the need for hubs."""

import logging
from collections.abc import Sequence

import anyio

from a2al._base.concurrency import WakeTimer
from a2al._net.nat.hub_client import HubClient
from a2al._net.nat.signaling import NetStack
from a2al._net.nat.traversal import TraversalManager
from a2al._net.seeds import Seeds
from a2al.core.addresses import Address, scope
from a2al.core.nat.registration import hub_hosts
from a2al.core.nat.signaling import Hub
from a2al.core.quic.events import Greeted, Welcomed

UNANSWERED_S = 1.0  # after which a node that nobody answers tries its seeds' hubs, to tell why
UNPROVEN_S = 20.0  # after which a public node that no stranger has reached takes hubs
SETTLE_S = 0.1  # between two changes of network
TALKING_S = 60.0
CHECK_S = 2.0  # while it is talking. A router that changes its address tells nobody

logger = logging.getLogger("a2al.nat")


class ReachabilityMonitor:
    """Whatever might call for a step rings `news`. `hubs` are the user's choice, if any."""

    def __init__(
        self,
        net: NetStack,
        meetings: TraversalManager,
        hub_client: HubClient,
        seeds: Seeds,
        hubs: Sequence[Hub],
        news: WakeTimer,
    ) -> None:
        self._port, self._dht, self._quic = net.port, net.dht, net.quic
        self._here = net.dht.machine.whereabouts
        self._meetings = meetings
        self._hub_client = hub_client
        self._seeds = seeds
        self._hubs = hubs
        self._news = news
        self._began_at = self._check_at = anyio.current_time()
        self._moves = 0
        self._relay: Address | None = None
        self._mapping = anyio.CancelScope()
        net.quic.on(Greeted, self._handle_connection)
        net.quic.on(Welcomed, self._handle_connection)

    async def settled(self) -> None:
        """Wait a little for the hubs that the agents' records should name."""
        await self._dht.joined()
        if self._hubs or self._dht.machine.contacts:
            self._step()
            await self._hub_client.settled()
            self._step()

    async def keep_stepping(self) -> None:
        while True:
            self._step()
            await self._news.wait()

    async def keep_following_network(self) -> None:
        while True:
            await self._port.transport.changed()
            logger.info("The network has changed, or the machine has slept")
            self._port.exposure.handle_moved()
            before = set(self._here.local)
            self._port.distrust_udp(False)
            self._mapping.cancel()
            self._dht.handle_network_change()
            self._reconnect()
            if not before < set(self._here.local):  # one address more, such as a container's, breaks nothing
                self._doubt_connections()
            self._news.wake()
            await anyio.sleep(SETTLE_S)

    async def keep_port_mapped(self) -> None:
        def report(address: Address | None) -> None:
            self._here.mapped = address
            self._news.wake()

        while True:
            with anyio.CancelScope() as self._mapping:
                try:
                    await self._port.transport.keep_port_mapped(report)
                except OSError as error:
                    logger.warning("No port is mapped: %s", error)
                await anyio.sleep_forever()

    def _handle_connection(self, _: Greeted | Welcomed) -> None:
        if self._here.is_translated:
            self._news.wake()

    def _step(self) -> None:
        now, port, here = anyio.current_time(), self._port, self._here
        if port.relay.address != self._relay:
            self._relay = port.relay.address
            self._meetings.handle_relay()
        port.distrust_udp(self._relay is not None and self._is_silent(self._relay[0], now))
        if port.is_blocked != here.is_relayed:
            logger.info("UDP is blocked, so the relay carries all" if port.is_blocked else "Trying UDP again")
            here.is_relayed = port.is_blocked
            self._dht.handle_network_change()
            self._doubt_connections()
        if here.moves != self._moves:
            self._moves, port.exposure.reached = here.moves, {}
            self._reconnect()
            self._doubt_connections()
        port.exposure.contacted.update(host for host, _ in self._dht.machine.endpoints)  # a neighbour's too
        self._hub_client.machine.handle_candidates(self._candidates(now) if self._hub_client.agents else [])
        self._hub_client.step()
        here.hubs, here.reached = self._hub_client.machine.held, port.exposure.reached
        here.seems_blocked = not self._dht.machine.contacts and any(
            self._seeds.hub_at(seed) in here.hubs and self._is_silent(seed[0], now)
            for seed in self._seeds.seeds
        )
        if self._hubs or (here.is_translated and self._dht.machine.contacts):
            self._hub_client.warn_if_homeless()
        with self._dht.act() as instant:
            self._dht.machine.follow_whereabouts(instant)
            if self._is_talking(now):
                if now >= self._check_at:
                    self._check_at = now + CHECK_S
                    self._dht.machine.check_address(instant)
                self._news.wake_by(self._check_at)

    def _is_talking(self, now: float) -> bool:
        connections = self._quic.machine.connections if self._here.is_translated else ()
        return any(c.local in self._hub_client.agents and now < c.used_at + TALKING_S for c in connections)

    def _is_silent(self, host: str, now: float) -> bool:
        if (at := self._port.exposure.blocked_at(scope(host))) is not None and now < at:
            self._news.wake_by(at)
        return at is not None and now >= at

    def _candidates(self, now: float) -> Sequence[Hub]:
        if self._hubs:
            return self._hubs
        contacts = [contact.address for contact in self._dht.machine.contacts]
        if now < (doubt_at := self._began_at + (UNPROVEN_S if contacts else UNANSWERED_S)):
            self._news.wake_by(doubt_at)
        if not self._here.wants_hubs(in_doubt_too=now >= doubt_at):
            return []
        hosts = hub_hosts(self._seeds.seeds, contacts, [*self._here.local, *self._dht.machine.endpoints])
        return [self._seeds.hub_at(address) for address in hosts]

    def _reconnect(self) -> None:
        self._hub_client.machine.handle_moved(anyio.current_time())
        self._port.relay.probe()
        self._meetings.handle_moved()

    def _doubt_connections(self) -> None:
        for connection in self._quic.machine.connections:
            connection.doubt(anyio.current_time())
        self._quic.flush_soon()
