"""The driver of `Reachability`, which keeps the node reachable as its address and its route change."""

import logging
from collections.abc import Sequence

import anyio

from a2al._base.concurrency import WakeTimer
from a2al._net.nat.hub_client import HubClient
from a2al._net.nat.traversal import TraversalManager
from a2al._net.net_stack import NetStack
from a2al._net.seeds import Seeds
from a2al.core.addresses import Address
from a2al.core.machine import Instant
from a2al.core.nat.reachability import (
    NodeSituation,
    OfferRelay,
    ProbeConnections,
    PublishReachability,
    Reachability,
    Reconnect,
    RediscoverAddress,
    RemapPort,
    RouteChanged,
    TrustUdp,
    UseHubs,
    UseHubsOfNodes,
    WarnIfNoHub,
)
from a2al.core.nat.signaling import Hub
from a2al.core.quic.events import Greeted, Welcomed

SETTLE_S = 0.1  # between two changes of network

logger = logging.getLogger("a2al.nat")


class ReachabilityMonitor:
    """Tells `Reachability` the state of the node, and carries out what it decides.

    The port, the relay, the hub client and the DHT all wake `timer` when something of theirs has changed.
    Each waking is one step, which reads them all afresh. `own_hubs` are the user's choice, if any.
    """

    def __init__(
        self,
        net: NetStack,
        traversal: TraversalManager,
        hub_client: HubClient,
        seeds: Seeds,
        own_hubs: Sequence[Hub],
        timer: WakeTimer,
    ) -> None:
        self._machine = Reachability(own_hubs, net.port.evidence, net.environment.now())
        self._port = net.port
        self._dht = net.dht
        self._quic = net.quic
        self._environment = net.environment
        self._discovery = net.dht.machine.address_discovery
        self._traversal = traversal
        self._hub_client = hub_client
        self._seeds = seeds
        self._own_hubs = own_hubs
        self._timer = timer
        self._mapping_scope = anyio.CancelScope()
        net.quic.on(Greeted, self._handle_connection)
        net.quic.on(Welcomed, self._handle_connection)

    async def settled(self) -> None:
        """Wait a little for the hubs that the agents' records should name."""
        await self._dht.joined()
        if self._own_hubs or self._dht.machine.contacts:
            self._step()
            await self._hub_client.settled()
            self._step()

    async def keep_stepping(self) -> None:
        while True:
            self._step()
            await self._timer.wait()

    async def keep_following_network(self) -> None:
        """Report each change of interfaces, and each waking from sleep."""
        while True:
            await self._port.transport.changed()
            logger.info("The network has changed, or the machine has slept")
            now = self._environment.now()
            before = list(self._discovery.local)
            self._machine.handle_network_change()
            self._drain(now)  # which looks at the interfaces again
            self._machine.handle_interfaces(before, self._discovery.local)
            self._drain(now)
            self._timer.wake()
            await anyio.sleep(SETTLE_S)

    async def keep_port_mapped(self) -> None:
        """Have the router forward our port, and begin again at each `RemapPort`."""

        def report(address: Address | None) -> None:
            self._discovery.handle_port_mapping(address)
            self._timer.wake()

        while True:
            with anyio.CancelScope() as self._mapping_scope:
                try:
                    await self._port.transport.keep_port_mapped(report)
                except OSError as error:
                    logger.warning("No port is mapped: %s", error)
                await anyio.sleep_forever()

    def _handle_connection(self, _: Greeted | Welcomed) -> None:
        """A new connection may make the node active, which matters only behind NAT."""
        if self._discovery.is_translated:
            self._timer.wake()

    def _step(self) -> None:
        now = self._environment.now()
        self._port.step_udp_probe(now)
        self._machine.handle_route(self._port.relay.address, is_udp_blocked=self._port.is_udp_blocked)
        self._machine.handle_moves(self._discovery.moves)
        self._drain(now)  # first, since a change of route or address alters the situation
        self._machine.handle_situation(self._situation(), now)
        self._drain(now)
        self._timer.wake_by(self._machine.deadline)

    def _situation(self) -> NodeSituation:
        held = self._hub_client.held
        return NodeSituation(
            has_agents=bool(self._hub_client.agents),
            is_behind_nat=self._discovery.is_translated,
            needs_hubs=self._discovery.wants_hubs(in_doubt_too=False),
            may_need_hubs=self._discovery.wants_hubs(in_doubt_too=True),
            seeds=self._seeds.seeds,
            registered_seeds=[seed for seed in self._seeds.seeds if self._seeds.hub_at(seed) in held],
            contacts=[contact.address for contact in self._dht.machine.contacts],
            local_addresses=self._discovery.local,
            published_addresses=self._dht.machine.endpoints,
            last_active_at=self._last_active_at(),
        )

    def _last_active_at(self) -> float | None:
        if not self._discovery.is_translated:  # it is then not needed, and connections may be thousands
            return None
        agents = self._hub_client.agents
        times = [one.used_at for one in self._quic.machine.connections if one.local in agents]
        return max(times, default=None)

    def _drain(self, now: Instant) -> None:
        for output in self._machine.drain(now):
            match output:
                case OfferRelay():
                    self._traversal.handle_relay()
                case RouteChanged(is_relayed):
                    logger.info(
                        "UDP is blocked, so the relay carries all" if is_relayed else "Trying UDP again"
                    )
                    self._discovery.handle_relayed(is_relayed)
                case TrustUdp():
                    self._port.trust_udp()
                case RemapPort():
                    self._mapping_scope.cancel()
                case RediscoverAddress():
                    self._dht.handle_network_change()
                case Reconnect():
                    self._hub_client.handle_moved()
                    self._port.relay.probe()
                    self._traversal.handle_moved()
                case ProbeConnections():
                    for connection in self._quic.machine.connections:
                        connection.probe_path(now)
                    self._quic.flush_soon()
                case UseHubs(hubs):
                    self._hub_client.use(hubs)
                case UseHubsOfNodes(addresses):
                    self._hub_client.use([self._seeds.hub_at(address) for address in addresses])
                case WarnIfNoHub():
                    self._hub_client.warn_if_no_hub()
                case PublishReachability():
                    self._publish(output)

    def _publish(self, output: PublishReachability) -> None:
        self._discovery.handle_hubs(self._hub_client.held)
        self._discovery.handle_reached(self._port.evidence.reached)
        self._discovery.handle_seems_blocked(output.seems_blocked)
        with self._dht.act() as now:
            self._dht.machine.update_location(now)
            if output.check_address:
                self._dht.machine.check_address(now)
