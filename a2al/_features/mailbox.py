"""This node's mailbox: parcels that it keeps for agents that are away. It cannot read them."""

import logging
from functools import partial
from sqlite3 import Connection

import anyio

from a2al._errors import StorageFailed
from a2al._net.channel import Channel
from a2al._net.dht import DhtDriver
from a2al._net.exchange import answer, read_frame
from a2al._store import parcels
from a2al._store.database import Job, Store
from a2al._system import System
from a2al.core import cbor
from a2al.core.addresses import origin
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import mailbox
from a2al.core.messages.mailbox import Collect, Deposit

SWEEP_INTERVAL_S = 3600.0

logger = logging.getLogger("a2al.store")


class Mailbox:
    def __init__(self, store: Store, dht: DhtDriver, system: System, *, on_disk: bool) -> None:
        self._store = store
        self._dht = dht
        self._system = system
        self._on_disk = on_disk

    async def serve(self, channel: Channel) -> None:
        request = mailbox.read_request(await read_frame(channel, mailbox.FRAME_BYTES_MAX))
        if isinstance(request, Deposit):
            fields = await self._deposit(request, channel.peer, origin(channel.connection.address))
        else:
            fields = await self._collect(request, channel.peer)
        answer(channel, cbor.encode(fields))

    async def sweep(self) -> None:
        """Drop what has expired, and tell the DHT whom there are parcels for."""

        def announce(job: Job[list[AID]]) -> None:
            if job.error is None:
                self._dht.machine.responder.parcel_keys = set(map(node_id, job.result))

        await self._store.submit(Job(partial(parcels.sweep, wall=self._system.wall()), announce)).wait()

    async def keep_sweeping(self) -> None:
        while True:
            await anyio.sleep(SWEEP_INTERVAL_S)
            try:
                await self.sweep()
            except StorageFailed as error:
                logger.error("%s", error)

    async def _deposit(self, deposit: Deposit, sender: AID, source: str) -> dict[int, object]:
        recipient, wall = deposit.recipient, self._system.wall()

        def keep(db: Connection) -> tuple[list[bytes], bool]:
            tags = dict.fromkeys(parcels.tags(db, recipient, sender))
            room, before = parcels.usage(db, recipient, sender, source).room(on_disk=self._on_disk), len(tags)
            for parcel in deposit.parcels:
                if parcel.tag not in tags:
                    if (room := room - mailbox.charge(parcel.data)) < 0:
                        break
                    parcels.add(db, recipient, sender, source, parcel, wall)
                    tags[parcel.tag] = None
            return list(tags), len(tags) > before

        def announce(job: Job[tuple[list[bytes], bool]]) -> None:
            if job.error is None and job.result[1]:
                with self._dht.act() as now:
                    self._dht.machine.responder.handle_parcel(node_id(recipient), now)

        return mailbox.write_tags((await self._store.submit(Job(keep, announce)).wait())[0])

    async def _collect(self, collect: Collect, recipient: AID) -> dict[int, object]:
        def hand_over(db: Connection) -> tuple[bool, list[tuple[int, bytes]]]:
            return parcels.release(db, recipient, collect.release), parcels.page(db, recipient, collect.after)

        def announce(job: Job[tuple[bool, list[tuple[int, bytes]]]]) -> None:
            if job.error is None and not job.result[0]:
                self._dht.machine.responder.parcel_keys.discard(node_id(recipient))

        return mailbox.write_page((await self._store.submit(Job(hand_over, announce)).wait())[1])
