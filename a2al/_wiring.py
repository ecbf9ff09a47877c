"""Starting a node's parts in order, and stopping them in the reverse."""

import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import ByteStream, Listener
from attrs import frozen

from a2al._background import Alarm, Tasks, open_tasks
from a2al._clock import Clock
from a2al._errors import NodeClosed
from a2al._features.archive import Archive
from a2al._features.keyring import Keyring
from a2al._features.mail_handover import MailHandover
from a2al._features.mailbox import Mailbox
from a2al._features.messages.courier import Roads
from a2al._features.reception import Reception
from a2al._net.dht import DhtDriver
from a2al._net.dialler import Dialler
from a2al._net.hub import HubServer
from a2al._net.lodger import Lodger
from a2al._net.meetings import Meetings
from a2al._net.pool import Pool
from a2al._net.port import Port, Sorting, listen
from a2al._net.quic import SAME_NODE, QuicDriver
from a2al._net.relay import Relay
from a2al._net.seeds import Seeds
from a2al._net.stun import StunDesk
from a2al._net.visit import Venue
from a2al._net.watch import Watch
from a2al._store import network, networks, opening
from a2al._store.database import Store, open_store
from a2al._system import System
from a2al.core.addresses import Address
from a2al.core.dht.machine import Dht
from a2al.core.dht.messages import Features
from a2al.core.identity.aid import AID
from a2al.core.identity.authority import Authority
from a2al.core.messages import mailbox
from a2al.core.nat.signals import Hub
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
    system: System
    turn: list[TurnServer]
    serve_hub: bool | ssl.SSLContext
    hubs: list[Hub]
    port_mapping: bool
    network_key: NetworkKey | None


class Traversal(NamedTuple):
    """The parts that get a node through NAT."""

    relay: Relay
    meetings: Meetings
    lodger: Lodger
    watch: Watch


class Pools(NamedTuple):
    calls: Pool
    letters: Pool
    rooms: Pool
    objects: Pool


@frozen
class Wiring:
    """The parts that all of a node's agents share. Features are given the ones they need, never this."""

    aid: AID
    folder: Path | None
    bound: Address
    system: System
    tasks: Tasks
    store: Store
    authority: Authority
    dht: DhtDriver
    quic: QuicDriver
    pools: Pools
    roads: Roads
    reception: Reception
    keyring: Keyring
    traversal: Traversal
    clock: Clock
    handover: MailHandover


@asynccontextmanager
async def wire_up(settings: Settings) -> AsyncIterator[Wiring]:
    system = settings.system
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(settings.folder, system, opening.NODE))
        past = await _remember(settings, store)
        authority, news = Authority(past.latest_proofs), Alarm()
        port, listener = await stack.enter_async_context(
            _open_port(settings, store, past.entered.network.port, news)
        )
        archive = Archive(store, authority, port)
        stack.push_async_callback(_save_last, archive)
        endpoint = QuicEndpoint(
            past.node,
            authority=authority,
            carries_large=lambda address: address == SAME_NODE or port.transport.carries_large(address),
            port=port.bound[1],
            overhead_bytes=OVERHEAD_BYTES if port.cipher else 0,
        )
        quic = QuicDriver(endpoint, port, system)
        stack.callback(quic.close)
        tasks = await stack.enter_async_context(open_tasks())
        machine = Dht(
            past.node,
            system.random,
            system.now(),
            authority=authority,
            announce=settings.announce,
            holdings=past.holdings,
            former=past.entered.former(port.bound[1]),
            mailbox=Features.MAILBOX
            | Features.HANDOVER
            | (Features.ON_DISK if settings.folder else Features.NONE),
        )
        dht = DhtDriver(machine, port, settings.seeds, archive, tasks, system, news)
        stack.callback(dht.close)
        clock = Clock(dht, store, system, past.unchecked_since)
        stack.callback(clock.warn_if_wrong)
        venue = Venue(port, StunDesk(port, system.random, is_hub=listener is not None), dht, quic, system)
        traversal = _start_traversal(settings, venue, listener, tasks, news)
        dialler = Dialler(venue, traversal.meetings, tasks)
        pools = Pools(*(Pool(quic, dht, dialler, authority, tasks, system) for _ in Pools._fields))
        roads = Roads(dht, dialler, pools.letters, authority)
        reception = Reception(past.node.aid, quic, dht, authority, tasks, system)
        keyring = Keyring(settings.folder, store, authority, dht, quic, pools, system, clock)
        keeper = Mailbox(store, dht, authority, clock, on_disk=settings.folder is not None)
        reception.handlers[past.node.aid][mailbox.MAGIC] = keeper.serve
        handover = MailHandover(keeper, past.node.aid, store, dht, pools.letters, clock)
        await keeper.load()

        tasks.start(archive.keep_saving)
        tasks.start(clock.keep_checking)
        tasks.start(clock.keep_warning)
        tasks.start(keyring.redater.keep_redating)
        tasks.start(keeper.keep_sweeping)
        tasks.start(handover.keep_copying, system.random.uniform)
        tasks.start(quic.keep_time)
        tasks.start(quic.keep_flushing)
        tasks.start(
            port.keep_receiving, Sorting(quic.flush, dht.handle_datagrams, venue.stun.handle_datagram)
        )
        dht.start(past.node, list(past.entered.network.peers))
        aid = past.node.aid
        del past  # or the records that it lists would stay in memory after they expire
        parts = store, authority, dht, quic, pools, roads, reception, keyring, traversal, clock, handover
        yield Wiring(aid, settings.folder, port.bound, system, tasks, *parts)


async def _remember(settings: Settings, store: Store) -> network.Remembered:
    fresh_seed = settings.system.random.randbytes(32)
    wall = settings.system.wall()
    key_id = settings.network_key.id if settings.network_key else b""
    with opening.decoding(settings.folder):
        return await store.run(lambda db: network.load(db, fresh_seed, settings.seeds.given, key_id, wall))


@asynccontextmanager
async def _open_port(
    settings: Settings, store: Store, last_port: int, news: Alarm
) -> AsyncIterator[tuple[Port, Listener[ByteStream] | None]]:
    """The port with its relay running, and the listener of the node's hub."""
    transport, system = settings.transport, settings.system
    async with AsyncExitStack() as stack:
        listening = listen(transport, settings.listen, last_port, hub=bool(settings.serve_hub))
        bound, listener = await stack.enter_async_context(listening)
        if bound[1] != last_port:
            await store.run(partial(networks.save_port, port=bound[1]))
        cipher = NetworkCipher(settings.network_key, system.random) if settings.network_key else None
        port = Port(transport, bound, Relay(settings.turn, transport, system, news), cipher, news)
        # The relay outlasts the other tasks, to carry the connections' last words.
        (await stack.enter_async_context(open_tasks())).start(port.relay.keep_allocated)
        stack.push_async_callback(port.relay.flush)
        yield port, listener


def _start_traversal(
    settings: Settings, venue: Venue, listener: Listener[ByteStream] | None, tasks: Tasks, news: Alarm
) -> Traversal:
    meetings = Meetings(venue, settings.hubs, tasks)
    lodger = Lodger(venue.port, meetings.handle_incoming, tasks, news)
    watch = Watch(venue, meetings, lodger, settings.seeds, settings.hubs, news)
    tasks.start(watch.keep_stepping)
    tasks.start(watch.keep_following_network)
    if settings.port_mapping:
        tasks.start(watch.keep_port_mapped)
    if listener:
        tls = None if isinstance(settings.serve_hub, bool) else settings.serve_hub
        tasks.start(HubServer(tls, venue.port.cipher).serve, listener)
    return Traversal(venue.port.relay, meetings, lodger, watch)


async def _save_last(archive: Archive) -> None:
    with anyio.CancelScope(shield=True), suppress(NodeClosed):  # in a forked child, or after Ctrl-C
        await archive.save()
