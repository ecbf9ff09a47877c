"""Reading parts of a small object that is about to be sent to a peer unasked."""

from collections.abc import Sequence

from a2al._base.environment import SharedWorker
from a2al._runtime.agent_store import Transaction
from a2al._runtime.objects import objects_sql
from a2al._runtime.objects.objects_sql import StoredObject
from a2al._runtime.objects.store import BlobStore, CarriedObject
from a2al._runtime.service.access import PolicyStore
from a2al.core.identity.aid import AID


class SharedReader:
    """Reads one agent's objects for the peers that could fetch them. All its reads share one thread."""

    def __init__(self, blob_store: BlobStore, policy_store: PolicyStore) -> None:
        self._blob_store = blob_store
        self._policy_store = policy_store
        self._worker = SharedWorker(blob_store.agent_store.environment)

    async def read(self, peer: AID, id: str, room: bytes, spans: Sequence[range]) -> list[bytes]:
        """Return those bytes. Raise `OSError` if the object has gone or changed, or is not for this peer.

        With a `room`, the caller has seen that the peer is a member, and the object must be that room's.
        """

        def find(tx: Transaction) -> list[StoredObject] | CarriedObject | None:
            if self._blob_store.blocked(tx, only=peer):
                return None
            if (room or bytes(peer)) in objects_sql.audiences(tx.db, tx.agent, id):
                return objects_sql.find(tx.db, tx.agent, id)
            carried = self._blob_store.carried(tx, id, room) if room else None
            return carried if carried and carried.room == room else None

        places = await self._blob_store.agent_store.run(find, on_loop=True)
        if places is None or peer in self._policy_store.policy.denied:
            raise PermissionError("It is no longer shared with the recipient.")
        if isinstance(places, CarriedObject):
            return [places.data[span.start : span.stop] for span in spans]
        with self._worker.using() as worker:
            async with self._blob_store.reading(places, range_worker=worker) as reader:
                return [await reader.read(span.start, size=len(span)) for span in spans]
