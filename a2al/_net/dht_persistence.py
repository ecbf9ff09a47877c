"""Saving what the node learns of the network, and holding back each reply until its record is saved."""

import logging
from sqlite3 import Connection

import anyio

from a2al._base.concurrency import WakeTimer
from a2al._base.errors import StorageFailed
from a2al._db.database import Store, StoreJob
from a2al._net import node_state_sql
from a2al._net.mux import DatagramMux
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import Commit, Send, StoredRecord
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier

UNSAVED_MAX = 100_000
REPLIES_MAX = 4096  # that wait for the disk; a requester that gets none asks again
SAVE_INTERVAL_S = 60.0  # for the dates of proofs, which the verifier learns without telling us

logger = logging.getLogger("a2al.store")


class DhtPersistence:
    """The writer that saves the DHT's commits, its peers and the dates of proofs, in batches.

    What a failed write would have saved joins the next, so a later reply of "already had" is never a lie.
    """

    def __init__(self, store: Store, authority: DelegationVerifier, mux: DatagramMux) -> None:
        self._store = store
        self._authority = authority
        self._mux = mux
        self._timer = WakeTimer()
        self._holdings: dict[tuple[bytes, bytes], StoredRecord | None] = {}  # by key and slot
        self._peers: list[NodeContact] = []
        self._proofs: dict[AID, int] = {}
        self._replies: list[Send] = []
        self._has_failed = False

    def commit(self, commit: Commit) -> None:
        for dropped in commit.dropped:
            self._holdings[dropped.verified.key, dropped.verified.record.slot] = None
        if held := commit.held:
            self._holdings[held.verified.key, held.verified.record.slot] = held
        if commit.reply and len(self._replies) < REPLIES_MAX:
            self._replies.append(commit.reply)
        if len(self._holdings) + len(self._proofs) > UNSAVED_MAX:
            # Only what is held has to be saved. The rest would grow for as long as the disk is full.
            self._holdings = {slot: held for slot, held in self._holdings.items() if held}
            self._proofs = {}
        self._timer.wake()

    def save_peers(self, peers: list[NodeContact]) -> None:
        self._peers = peers
        self._timer.wake()

    async def keep_saving(self) -> None:
        while True:
            self._timer.wake_by(anyio.current_time() + SAVE_INTERVAL_S)
            await self._timer.wait()
            replies = self._replies
            self._replies = []
            if await self.save():
                for reply in replies:
                    self._mux.send_for_dht(reply.datagram, reply.address, is_request=False)

    async def save(self) -> bool:
        """Write all that is unsaved, and return whether that succeeded."""
        holdings = self._holdings
        proofs = self._proofs | self._authority.take_unsaved()
        peers = self._peers
        self._holdings = {}
        self._proofs = {}
        self._peers = []

        def write(db: Connection) -> None:
            node_state_sql.save_holdings(db, holdings)
            node_state_sql.save_latest_proofs(db, proofs)
            if peers:
                node_state_sql.save_peers(db, peers)

        try:
            if holdings or proofs or peers:
                # A row costs far less than verifying it did, and on the thread a flood would outrun it.
                await self._store.submit(
                    StoreJob(write, lambda job: None, on_loop=not self._has_failed)
                ).wait()
        except StorageFailed as error:
            logger.error("%s", error)
            self._holdings = holdings | self._holdings
            self._proofs = proofs
            self._peers = self._peers or peers
            self._has_failed = True
        else:
            self._has_failed = False
        return not self._has_failed
