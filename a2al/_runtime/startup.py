"""Starting a node's parts in order, and stopping them in the reverse."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream, Listener
from attrs import frozen

from a2al._base.concurrency import BackgroundTasks, WakeTimer, open_tasks
from a2al._base.environment import Environment
from a2al._base.errors import NodeClosed
from a2al._db import opening
from a2al._db.database import Store, open_store
from a2al._net import node_state_sql
from a2al._net.dht import DhtDriver
from a2al._net.dht_persistence import DhtPersistence
from a2al._net.dialler import Dialler
from a2al._net.mux import DatagramHandlers, DatagramMux, listen
from a2al._net.nat.hub_client import HubClient
from a2al._net.nat.hub_server import HubServer
from a2al._net.nat.reachability import ReachabilityMonitor
from a2al._net.nat.stun import StunDispatcher
from a2al._net.nat.traversal import TraversalManager
from a2al._net.nat.turn_client import TurnClient
from a2al._net.net_stack import NetStack
from a2al._net.pool import Pool
from a2al._net.quic import SAME_NODE, QuicDriver
from a2al._net.seeds import Seeds
from a2al._net.stream_router import StreamRouter
from a2al._runtime import clock_sql, schema
from a2al._runtime.clock import Clock
from a2al._runtime.keys.manager import KeyManager
from a2al._runtime.mailbox.handover import MailHandover
from a2al._runtime.mailbox.server import MailboxServer
from a2al._runtime.messages.sending import DeliveryNetwork
from a2al.core.addresses import Address
from a2al.core.dht.messages import Features
from a2al.core.dht.node_dht import NodeDht
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.messages import mailbox
from a2al.core.nat.signaling import Hub
from a2al.core.network_key import OVERHEAD_BYTES, NetworkCipher, NetworkKey
from a2al.core.quic.endpoint import QuicEndpoint
from a2al.transports import Transport
from a2al.transports._turn_server import TurnServer


@frozen
class Settings:
    folder: Path | None
    seeds: Seeds
    listen: Address
    announce: list[Address]
    transport: Transport
    environment: Environment
    turn: list[TurnServer]
    serve_hub: bool | ssl.SSLContext
    hubs: list[Hub]
    port_mapping: bool
    network_key: NetworkKey | None


class Traversal(NamedTuple):
    """The parts that get a node through NAT."""

    relay: TurnClient
    manager: TraversalManager
    hub_client: HubClient
    monitor: ReachabilityMonitor


class Pools(NamedTuple):
    calls: Pool
    letters: Pool
    rooms: Pool
    objects: Pool


@frozen
class NodeServices:
    """The parts that all of a node's agents share. Features are given the ones they need, never this."""

    aid: AID
    folder: Path | None
    bound: Address
    environment: Environment
    tasks: BackgroundTasks
    store: Store
    authority: DelegationVerifier
    dht: DhtDriver
    quic: QuicDriver
    pools: Pools
    delivery_network: DeliveryNetwork
    stream_router: StreamRouter
    key_manager: KeyManager
    traversal: Traversal
    clock: Clock
    handover: MailHandover


@asynccontextmanager
async def start_services(settings: Settings) -> AsyncIterator[NodeServices]:
    environment = settings.environment
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(settings.folder, environment, schema.NODE))
        past, unchecked_since = await _load_state(settings, store)
        authority, reachability_timer = DelegationVerifier(past.latest_proofs), WakeTimer()
        port, listener = await stack.enter_async_context(
            _open_port(settings, store, past.network.port, reachability_timer)
        )
        archive = DhtPersistence(store, authority, port)
        stack.push_async_callback(_save_last, archive)
        endpoint = QuicEndpoint(
            past.node,
            authority=authority,
            carries_large=lambda address: address == SAME_NODE or port.transport.carries_large(address),
            port=port.bound[1],
            overhead_bytes=OVERHEAD_BYTES if port.cipher else 0,
        )
        quic = QuicDriver(endpoint, port, environment)
        stack.callback(quic.close)
        tasks = await stack.enter_async_context(open_tasks())
        machine = NodeDht(
            past.node,
            environment.random,
            environment.now(),
            authority=authority,
            announce=settings.announce,
            holdings=past.holdings,
            former=past.former(port.bound[1]),
            mailbox=Features.MAILBOX
            | Features.HANDOVER
            | (Features.ON_DISK if settings.folder else Features.NONE),
        )
        dht = DhtDriver(machine, port, settings.seeds, archive, tasks, environment, reachability_timer)
        stack.callback(dht.close)
        clock = Clock(dht, store, environment, unchecked_since)
        stack.callback(clock.warn_if_wrong)
        net = NetStack(
            port,
            StunDispatcher(port, environment.random, is_hub=listener is not None),
            dht,
            quic,
            environment,
        )
        traversal = _start_traversal(settings, net, listener, tasks, reachability_timer)
        dialler = Dialler(net, traversal.manager, tasks)
        pools = Pools(*(Pool(quic, dht, dialler, authority, tasks, environment) for _ in Pools._fields))
        delivery_network = DeliveryNetwork(dht, dialler, pools.letters, authority)
        stream_router = StreamRouter(past.node.aid, quic, dht, authority, tasks, environment)
        key_manager = KeyManager(settings.folder, store, authority, dht, quic, pools, environment, clock)
        keeper = MailboxServer(store, dht, authority, clock, on_disk=settings.folder is not None)
        stream_router.handlers[past.node.aid][mailbox.MAGIC] = keeper.serve
        handover = MailHandover(keeper, past.node.aid, store, dht, pools.letters, clock)
        await keeper.load()

        tasks.start(archive.keep_saving)
        tasks.start(clock.keep_checking)
        tasks.start(clock.keep_warning)
        tasks.start(key_manager.redater.keep_redating)
        tasks.start(keeper.keep_sweeping)
        tasks.start(handover.keep_copying, environment.random.uniform)
        tasks.start(quic.keep_time)
        tasks.start(quic.keep_flushing)
        tasks.start(
            port.keep_receiving,
            DatagramHandlers(quic.flush, dht.handle_datagrams, net.stun.handle_datagram),
        )
        dht.start(past.node, list(past.network.peers))
        aid = past.node.aid
        del past  # or the records that it lists would stay in memory after they expire
        parts = (
            store,
            authority,
            dht,
            quic,
            pools,
            delivery_network,
            stream_router,
            key_manager,
            traversal,
            clock,
            handover,
        )
        yield NodeServices(aid, settings.folder, port.bound, environment, tasks, *parts)


async def _load_state(settings: Settings, store: Store) -> tuple[node_state_sql.NodeState, float | None]:
    """Read the node's state, and the earliest time that it stored under an unconfirmed clock."""
    fresh_seed = settings.environment.random.randbytes(32)
    wall = settings.environment.wall()
    key_id = settings.network_key.id if settings.network_key else b""

    def load(db: Connection) -> tuple[node_state_sql.NodeState, float | None]:
        state = node_state_sql.load(db, fresh_seed, settings.seeds.given, key_id, wall)
        return state, clock_sql.unchecked_since(db)

    with opening.decoding(settings.folder, schema.NODE):
        return await store.run(load)


@asynccontextmanager
async def _open_port(
    settings: Settings, store: Store, last_port: int, reachability_timer: WakeTimer
) -> AsyncIterator[tuple[DatagramMux, Listener[ByteStream] | None]]:
    """The port with its relay running, and the listener of the node's hub."""
    transport, environment = settings.transport, settings.environment
    async with AsyncExitStack() as stack:
        listening = listen(transport, settings.listen, last_port, hub=bool(settings.serve_hub))
        bound, listener = await stack.enter_async_context(listening)
        if bound[1] != last_port:
            await store.run(partial(node_state_sql.save_port, port=bound[1]))
        cipher = NetworkCipher(settings.network_key, environment.random) if settings.network_key else None
        port = DatagramMux(
            transport,
            bound,
            TurnClient(settings.turn, transport, environment, reachability_timer),
            cipher,
            environment,
            reachability_timer,
        )
        # The relay outlasts the other tasks, to carry the connections' last datagrams.
        (await stack.enter_async_context(open_tasks())).start(port.relay.keep_allocated)
        stack.push_async_callback(port.relay.flush)
        yield port, listener


def _start_traversal(
    settings: Settings,
    net: NetStack,
    listener: Listener[ByteStream] | None,
    tasks: BackgroundTasks,
    reachability_timer: WakeTimer,
) -> Traversal:
    manager = TraversalManager(net, settings.hubs, tasks)
    hub_client = HubClient(net, manager.handle_incoming, tasks, reachability_timer)
    monitor = ReachabilityMonitor(net, manager, hub_client, settings.seeds, settings.hubs, reachability_timer)
    tasks.start(monitor.keep_stepping)
    tasks.start(monitor.keep_following_network)
    if settings.port_mapping:
        tasks.start(monitor.keep_port_mapped)
    if listener:
        tls = None if isinstance(settings.serve_hub, bool) else settings.serve_hub
        tasks.start(HubServer(net.environment, tls, net.port.cipher).serve, listener)
    return Traversal(net.port.relay, manager, hub_client, monitor)


async def _save_last(archive: DhtPersistence) -> None:
    with anyio.CancelScope(shield=True), suppress(NodeClosed):  # in a forked child, or after Ctrl-C
        await archive.save()
