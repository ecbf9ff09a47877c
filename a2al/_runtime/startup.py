"""Opening a node: building the parts that all its agents share, in order, and closing them in the reverse.

`start_services` is the list of steps. What each agent has to itself is in `agent_services`.
"""

import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection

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
from a2al._net.extra_connections import ExtraConnections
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
from a2al._runtime import schema
from a2al._runtime.clock import Clock, load_unchecked_since
from a2al._runtime.gauges import GaugeSampler
from a2al._runtime.keys.manager import KeyManager
from a2al._runtime.mailbox.file_server import FileServer
from a2al._runtime.mailbox.handover import MailHandover
from a2al._runtime.mailbox.named import NamedMailboxes
from a2al._runtime.mailbox.server import MailboxServer
from a2al._runtime.messages.consumers import Consumers
from a2al._runtime.messages.sending import DeliveryNetwork
from a2al.core.addresses import Address
from a2al.core.dht.messages import Features
from a2al.core.dht.node_dht import NodeDht
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.messages import mailbox
from a2al.core.messages.mailbox_terms import MailboxTerms
from a2al.core.nat.signaling import Hub
from a2al.core.network_key import OVERHEAD_BYTES, NetworkCipher, NetworkKey
from a2al.core.quic.node_endpoint import NodeEndpoint
from a2al.transports import Transport
from a2al.transports._turn_server import TurnServer


@frozen
class NodeSettings:
    """The arguments of `Node`, checked and parsed, and the environment that it was made in."""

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
    shutdown_timeout_s: float
    mailboxes: list[Address]
    mailbox_terms: MailboxTerms
    is_shared: bool


@frozen
class TraversalServices:
    """The parts that let a node call and be called through NAT."""

    relay: TurnClient
    manager: TraversalManager
    hub_client: HubClient
    monitor: ReachabilityMonitor


@frozen
class NodeServices:
    """The parts that all of a node's agents share. A feature is given the ones that it needs, never this.

    `aid` is the node's own AID, and `bound` is the address that it listens on. `start_receiving` begins to
    read the port. It is called once the agents are loaded, or their callers would be answered by the node.
    """

    aid: AID
    folder: Path | None
    bound: Address
    environment: Environment
    tasks: BackgroundTasks
    store: Store
    verifier: DelegationVerifier
    dht: DhtDriver
    quic: QuicDriver
    dialler: Dialler
    pool: Pool
    extra_connections: ExtraConnections
    delivery_network: DeliveryNetwork
    stream_router: StreamRouter
    key_manager: KeyManager
    traversal: TraversalServices
    clock: Clock
    named_mailboxes: NamedMailboxes
    mailbox_server: MailboxServer
    handover: MailHandover
    start_receiving: Callable[[], None]
    gauges: GaugeSampler
    consumers: Consumers


@asynccontextmanager
async def start_services(settings: NodeSettings) -> AsyncIterator[NodeServices]:
    """Build and start the node's shared parts, and close them when the block ends."""
    environment = settings.environment
    async with AsyncExitStack() as stack:
        # 1. Open the database, and read what the last run left.
        store = await stack.enter_async_context(open_store(settings.folder, environment, schema.NODE))
        saved, unchecked_since = await _load_state(settings, store)
        aid = saved.node.aid
        verifier = DelegationVerifier(saved.latest_proofs)

        # 2. Open the port. Whatever learns something about how we can be reached wakes this timer.
        reachability_timer = WakeTimer()
        mux, hub_listener = await stack.enter_async_context(
            _open_port(settings, store, saved.network.port, reachability_timer)
        )

        # 3. Make QUIC and the DHT, which share the port. What is put on the stack before the tasks is run
        # after they have ended: QUIC closes its connections, and the DHT's state is saved a last time.
        dht_persistence = DhtPersistence(store, verifier, mux)
        stack.push_async_callback(_save_at_close, dht_persistence)
        quic = QuicDriver(_make_quic_machine(settings, saved, verifier, mux), mux, environment)
        stack.callback(quic.close)
        tasks = await stack.enter_async_context(open_tasks())
        dht_machine = _make_dht_machine(settings, saved, verifier, mux)
        dht = DhtDriver(
            dht_machine, mux, settings.seeds, dht_persistence, tasks, environment, reachability_timer
        )
        stack.callback(dht.close)

        # 4. Make the clock, which the DHT's peers confirm or dispute.
        clock = Clock(dht, store, environment, unchecked_since)
        stack.callback(clock.warn_if_wrong)  # a short run may end before the delayed warning

        # 5. Make what reaches peers, and what takes their streams.
        stun = StunDispatcher(mux, environment.random, is_hub=hub_listener is not None)
        net = NetStack(mux, stun, dht, quic, environment)
        traversal = _start_traversal(settings, net, hub_listener, tasks, reachability_timer)
        dialler = Dialler(net, traversal.manager, tasks)
        pool = Pool(quic, dht, dialler, verifier, tasks, environment)
        named_mailboxes = NamedMailboxes(settings.mailboxes, store, dht, clock)
        delivery_network = DeliveryNetwork(dht, dialler, pool, verifier, named_mailboxes)
        stream_router = StreamRouter(aid, quic, dht, pool, verifier, tasks, environment)

        # 6. Make what keeps our own agents' keys, and what holds other agents' mail.
        key_manager = KeyManager(
            folder=settings.folder,
            store=store,
            verifier=verifier,
            dht=dht,
            quic=quic,
            pool=pool,
            environment=environment,
            clock=clock,
        )
        mailbox_server = _make_mailbox_server(settings, store, dht, verifier, clock)
        stream_router.handlers[aid][mailbox.MAGIC] = mailbox_server.serve
        handover = MailHandover(mailbox_server, aid, store, dht, pool, clock)
        await mailbox_server.load()
        await named_mailboxes.load()

        # 7. Start the background tasks, and join the network.
        tasks.start(dht_persistence.keep_saving)
        tasks.start(clock.keep_checking)
        tasks.start(clock.keep_warning)
        tasks.start(key_manager.redater.keep_redating)
        tasks.start(mailbox_server.keep_sweeping)
        tasks.start(named_mailboxes.keep_sweeping)
        tasks.start(handover.keep_copying, environment.random.uniform)
        gauges = GaugeSampler(store, quic, dht)
        tasks.start(gauges.keep_sampling)
        tasks.start(quic.keep_time)
        tasks.start(quic.keep_flushing)
        handlers = DatagramHandlers(quic=quic.flush, dht=dht.handle_datagrams, stun=stun.handle_datagram)
        dht.start(saved.node, list(saved.network.peers))

        del saved  # or the records that it lists would stay in memory after they expire
        yield NodeServices(
            aid=aid,
            folder=settings.folder,
            bound=mux.bound,
            environment=environment,
            tasks=tasks,
            store=store,
            verifier=verifier,
            dht=dht,
            quic=quic,
            dialler=dialler,
            pool=pool,
            extra_connections=ExtraConnections(dialler),
            delivery_network=delivery_network,
            stream_router=stream_router,
            key_manager=key_manager,
            traversal=traversal,
            clock=clock,
            named_mailboxes=named_mailboxes,
            mailbox_server=mailbox_server,
            handover=handover,
            start_receiving=partial(tasks.start, mux.keep_receiving, handlers),
            gauges=gauges,
            consumers=Consumers(),
        )


async def _load_state(settings: NodeSettings, store: Store) -> tuple[node_state_sql.NodeState, float | None]:
    """Read the node's state, and the earliest time that it stored under an unconfirmed clock."""
    fresh_seed = settings.environment.random.randbytes(32)  # for the node's own key, if it has none yet
    wall = settings.environment.wall()
    key_id = settings.network_key.id if settings.network_key else b""

    def load(db: Connection) -> tuple[node_state_sql.NodeState, float | None]:
        state = node_state_sql.load(db, fresh_seed, settings.seeds.given, key_id, wall)
        return state, load_unchecked_since(db)

    with opening.decoding(settings.folder, schema.NODE):
        return await store.run(load)


@asynccontextmanager
async def _open_port(
    settings: NodeSettings, store: Store, last_port: int, reachability_timer: WakeTimer
) -> AsyncIterator[tuple[DatagramMux, Listener[ByteStream] | None]]:
    """Open the port and start its relay. Give the port's mux, and the TCP listener if the node is a hub."""
    transport = settings.transport
    environment = settings.environment
    async with AsyncExitStack() as stack:
        listening = listen(transport, settings.listen, last_port, hub=bool(settings.serve_hub))
        bound, hub_listener = await stack.enter_async_context(listening)
        _, port = bound
        if port != last_port:
            await store.run(partial(node_state_sql.save_port, port=port))
        cipher = NetworkCipher(settings.network_key, environment.random) if settings.network_key else None
        relay = TurnClient(settings.turn, transport, environment, reachability_timer)
        mux = DatagramMux(transport, bound, relay, cipher, environment, reachability_timer)
        # The relay's task outlasts the others, to carry the connections' last datagrams.
        relay_tasks = await stack.enter_async_context(open_tasks())
        relay_tasks.start(relay.keep_allocated)
        stack.push_async_callback(relay.flush)
        yield mux, hub_listener


def _make_quic_machine(
    settings: NodeSettings, saved: node_state_sql.NodeState, verifier: DelegationVerifier, mux: DatagramMux
) -> NodeEndpoint:
    def carries_large(address: Address) -> bool:
        return address == SAME_NODE or mux.transport.carries_large(address)

    _, port = mux.bound
    return NodeEndpoint(
        saved.node,
        settings.environment.random,
        settings.environment.now(),
        folder_id=b"%d" % settings.folder.stat().st_ino if settings.folder else b"",
        authority=verifier,
        carries_large=carries_large,
        port=port,
        overhead_bytes=OVERHEAD_BYTES if mux.cipher else 0,
    )


def _make_dht_machine(
    settings: NodeSettings, saved: node_state_sql.NodeState, verifier: DelegationVerifier, mux: DatagramMux
) -> NodeDht:
    features = Features.MAILBOX | Features.HANDOVER
    if settings.folder:
        features |= Features.ON_DISK
    _, port = mux.bound
    machine = NodeDht(
        saved.node,
        settings.environment.random,
        settings.environment.now(),
        authority=verifier,
        announce=settings.announce,
        holdings=saved.holdings,
        former=saved.former(port),
        mailbox=features,
    )
    machine.name_mailboxes(settings.mailboxes)
    return machine


def _make_mailbox_server(
    settings: NodeSettings, store: Store, dht: DhtDriver, verifier: DelegationVerifier, clock: Clock
) -> MailboxServer:
    terms = settings.mailbox_terms
    files_folder = settings.folder / schema.MAILBOX_FOLDER if settings.folder else None
    file_server = FileServer(store, clock, terms, files_folder, settings.environment)
    return MailboxServer(store, dht, verifier, clock, terms, file_server, on_disk=settings.folder is not None)


def _start_traversal(
    settings: NodeSettings,
    net: NetStack,
    hub_listener: Listener[ByteStream] | None,
    tasks: BackgroundTasks,
    reachability_timer: WakeTimer,
) -> TraversalServices:
    manager = TraversalManager(net, settings.hubs, tasks)
    hub_client = HubClient(net, manager, tasks, reachability_timer)
    monitor = ReachabilityMonitor(net, manager, hub_client, settings.seeds, settings.hubs, reachability_timer)
    tasks.start(monitor.keep_stepping)
    tasks.start(monitor.keep_following_network)
    if settings.port_mapping:
        tasks.start(monitor.keep_port_mapped)
    if hub_listener:
        tls = None if isinstance(settings.serve_hub, bool) else settings.serve_hub
        hub_server = HubServer(net.environment, tls, net.port.cipher)
        net.stun.on_punch_request = hub_server.handle_punch_request
        tasks.start(hub_server.serve, hub_listener)
    return TraversalServices(relay=net.port.relay, manager=manager, hub_client=hub_client, monitor=monitor)


async def _save_at_close(dht_persistence: DhtPersistence) -> None:
    # The store has closed already in a forked child, or after Ctrl-C.
    with anyio.CancelScope(shield=True), suppress(NodeClosed):
        await dht_persistence.save()
