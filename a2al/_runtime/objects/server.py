"""Serving an agent's objects, to those that it has shared them with."""

import logging
import math
from http import HTTPStatus
from weakref import WeakValueDictionary

import anyio

from a2al._base.concurrency import Notifier
from a2al._base.environment import SharedWorker, Worker
from a2al._net.busy_streams import BusyStreams, wait_while
from a2al._net.rpc import TIMEOUT_S
from a2al._net.stream import AsyncStream
from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects import objects_sql
from a2al._runtime.objects.disk import FileChanged, FileReader
from a2al._runtime.objects.fetch_activity import FetchActivity
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.service.access import PolicyStore
from a2al.core.identity.aid import AID
from a2al.core.objects import wire
from a2al.core.quic import control
from a2al.core.rooms.entries import ID_BYTES

AT_ONCE_MAX = 32  # each has a block of memory, and a thread unless it is a range; more wait for a slot
PER_PEER_MAX = 4
STALL_TIMEOUT_S = 60.0
RECHECK_S = 0.25  # how soon a fetcher that has lost its right is cut off
NEXT_RANGE_S = 1.0  # after a range, for which a closing node expects another
WORKER_KEPT_S = 5.0  # after a range, for the next ones

logger = logging.getLogger("a2al.objects")


class ObjectServer:
    """The handler of the streams on which peers ask one agent for its objects."""

    def __init__(self, blob_store: BlobStore, policy_store: PolicyStore) -> None:
        self._blob_store = blob_store
        self._policy_store = policy_store
        self._range_worker = SharedWorker(blob_store.agent_store.environment)
        self._slots = anyio.Semaphore(AT_ONCE_MAX)
        self._peer_slots: WeakValueDictionary[AID, anyio.Semaphore] = WeakValueDictionary()
        self._transfers: set[AsyncStream] = set()
        self._flushing: list[AsyncStream] = []  # transfers whose last block may not have left
        self._transfer_ended = Notifier()
        self._has_sent_range = False
        self.activity = FetchActivity()
        self.served_at = -math.inf  # when the last answer ended

    async def wait_for_transfers(self) -> None:
        """Wait until no peer is in the middle of fetching an object, whole or in ranges."""

        def is_sending() -> bool:
            is_flushing = any(one.raw.unsent and one.connection.is_flushing for one in self._flushing)
            return bool(busy.among(self._transfers)) or is_flushing

        busy = BusyStreams()
        while True:
            is_amid_ranges = self._range_worker.users > 0
            await wait_while(is_sending, self._transfer_ended)
            if not (is_amid_ranges and self._has_sent_range):
                return
            self._has_sent_range = False
            await anyio.sleep(NEXT_RANGE_S)

    async def serve(self, stream: AsyncStream) -> None:
        await stream.parse(control.read_admission_request, TIMEOUT_S)
        if stream.peer in self._policy_store.policy.denied:
            stream.write(control.ADMISSION_DENIED)
            return
        stream.write(control.ADMISSION_ALLOWED)
        request = await stream.parse(wire.read_request, TIMEOUT_S)
        if request.is_probe:
            stream.write(wire.write_probe_answer(stream.connection.round_trip_s))
        elif not request.id:
            stream.write(wire.write_refusal(HTTPStatus.NOT_FOUND))
        elif not await self._has_right(stream.peer, request.id):  # which an unknown object gives nobody
            stream.write(wire.write_refusal(HTTPStatus.FORBIDDEN))
        elif request.end is None:
            if await self._answer(stream, request) and request.wants_body:
                await self._report_arrival(stream, request.id)
        else:
            with self._range_worker.using() as worker:
                await self._answer(stream, request, worker)
                self._has_sent_range = True
                if self._range_worker.users == 1:
                    stream.close()
                    await anyio.sleep(WORKER_KEPT_S)

    async def _answer(
        self, stream: AsyncStream, request: wire.ObjectRequest, range_worker: Worker | None = None
    ) -> bool:
        """Send what was asked for, and return whether its file could be read."""
        peer_slots = self._peer_slots.setdefault(stream.peer, anyio.Semaphore(PER_PEER_MAX))
        reader = None
        stream.set_has_request(True)
        self._transfers.add(stream)
        try:
            async with peer_slots, self._slots:
                places = await self._blob_store.find(request.id)
                async with self._blob_store.reading(places, range_worker=range_worker) as reader:
                    with self.activity.answering(stream, request.id):
                        await self._send(stream, request, reader)
        except TimeoutError:  # which is an OSError too, but is the peer's fault
            raise
        except OSError as error:
            logger.warning("The object %s is not served to %s: %s", request.id, stream.peer, error)
            if reader:  # the head has been sent
                stream.abort()
            else:
                status = HTTPStatus.GONE if isinstance(error, FileChanged) else HTTPStatus.NOT_FOUND
                stream.write(wire.write_refusal(status))
            return False
        finally:
            self._transfers.remove(stream)
            self.served_at = anyio.current_time()
            self._flushing = [one for one in [*self._flushing, stream] if one.raw.unsent]
            self._transfer_ended.notify()
        return True

    async def _report_arrival(self, stream: AsyncStream, id: str) -> None:
        """Tell `BlobStore.on_served` once the peer has acknowledged an object's last bytes."""
        stream.close()
        with anyio.move_on_after(STALL_TIMEOUT_S) as scope:
            await wait_while(lambda: not (stream.raw.is_over or stream.raw.write_fault), self._transfer_ended)
        fault = stream.raw.write_fault
        if not scope.cancelled_caught and (fault is None or fault.code == control.StreamErrorCode.DONE):
            for listener in self._blob_store.on_served:
                listener(stream.peer, id)

    async def _has_right(self, peer: AID, id: str) -> bool:
        """Whether the object is shared with the peer, or with a room that it may write to."""

        def read(tx: Transaction) -> list[bytes]:
            if self._blob_store.blocked(tx, only=peer):
                return []
            return objects_sql.audiences(tx.db, tx.agent, id)

        audiences = await self._blob_store.agent_store.run(read)
        if peer in self._policy_store.policy.denied:
            return False
        if bytes(peer) in audiences:
            return True
        for audience in audiences:
            if len(audience) == ID_BYTES and bytes(peer) in await self._blob_store.members(audience):
                return True
        return False

    async def _send(self, stream: AsyncStream, request: wire.ObjectRequest, reader: FileReader) -> None:
        head, span = wire.write_head(request, reader.size, stream.connection.round_trip_s)
        stream.write(head)
        start = span.start
        check_at = -math.inf
        while request.wants_body and start < span.stop:
            data = await reader.read(start, size=span.stop - start)  # while the last block is leaving
            start += len(data)
            await stream.drain(STALL_TIMEOUT_S)
            if anyio.current_time() >= check_at:
                if not await self._has_right(stream.peer, request.id):
                    stream.abort(control.StreamErrorCode.DENIED)
                    return
                check_at = anyio.current_time() + RECHECK_S
            stream.write(data)
