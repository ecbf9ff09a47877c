"""Starting a node's parts in order, and stopping them in the reverse."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from attrs import frozen

from a2al._features.archive import Archive
from a2al._features.keyring import Keyring
from a2al._features.mailbox import Mailbox
from a2al._features.messages.courier import Roads
from a2al._features.reception import Reception
from a2al._net.dht import DhtDriver
from a2al._net.dialler import Dialler
from a2al._net.pool import Pool
from a2al._net.quic import QuicDriver
from a2al._net.seeds import Seeds
from a2al._net.wire import keep_receiving, listen
from a2al._store import network
from a2al._store.database import Store, open_store
from a2al._system import System
from a2al._tasks import Tasks, open_tasks
from a2al.core.addresses import Address
from a2al.core.dht.machine import Dht
from a2al.core.dht.messages import Features
from a2al.core.identity.aid import AID
from a2al.core.identity.authority import Authority
from a2al.core.messages import mailbox
from a2al.core.quic.endpoint import QuicEndpoint
from a2al.transports import Transport


@frozen
class Settings:
    folder: Path | None
    seeds: Seeds
    listen: Address
    announce: list[Address]
    transport: Transport
    system: System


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


@asynccontextmanager
async def wire_up(settings: Settings) -> AsyncIterator[Wiring]:
    system, transport = settings.system, settings.transport
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(settings.folder, system))
        past = await store.run(
            partial(network.load, fresh_seed=system.random.randbytes(32), bootstrap=settings.seeds.given)
        )
        bound = await stack.enter_async_context(listen(transport, settings.listen, past.port))
        if bound[1] != past.port:
            await store.run(partial(network.save_port, port=bound[1]))

        authority = Authority(past.latest_proofs)
        archive = Archive(store, authority, transport)
        stack.push_async_callback(_save_last, archive)
        quic = QuicDriver(QuicEndpoint(past.node, authority=authority), transport, system)
        stack.callback(quic.close)
        tasks = await stack.enter_async_context(open_tasks())
        machine = Dht(
            past.node,
            system.random,
            system.now(),
            authority=authority,
            announce=settings.announce,
            holdings=past.holdings,
            mailbox=Features.MAILBOX | Features.ON_DISK if settings.folder else Features.MAILBOX,
        )
        dht = DhtDriver(machine, transport, settings.seeds, archive, tasks, system)
        stack.callback(dht.close)
        dialler = Dialler(quic, dht, transport, system)
        pools = Pools(*(Pool(quic, dht, dialler, authority, tasks, system) for _ in Pools._fields))
        roads = Roads(dht, dialler, pools.letters, authority)
        reception = Reception(past.node.aid, quic, dht, authority, tasks, system)
        keyring = Keyring(settings.folder, store, authority, dht, quic, pools, system)
        keeper = Mailbox(store, dht, system, on_disk=settings.folder is not None)
        reception.handlers[past.node.aid][mailbox.MAGIC] = keeper.serve
        await keeper.sweep()

        tasks.start(archive.keep_saving)
        tasks.start(keeper.keep_sweeping)
        tasks.start(quic.keep_time)
        tasks.start(quic.keep_flushing)
        tasks.start(keep_receiving, transport, quic.flush, dht.handle_datagrams)
        dht.start(past.node, bound, past.peers)
        aid = past.node.aid
        del past  # or the records that it lists would stay in memory after they expire
        parts = store, authority, dht, quic, pools, roads, reception, keyring
        yield Wiring(aid, settings.folder, bound, system, tasks, *parts)


async def _save_last(archive: Archive) -> None:
    with anyio.CancelScope(shield=True):
        await archive.save()
