"""Handing letters to a peer on a connection: in batches to our own nodes, and one by one to a2ald."""

from collections.abc import Sequence
from functools import partial

import anyio

from a2al._net.pool import Pool
from a2al._net.quic import MOVING_BYTES_MIN
from a2al._net.rpc import FAILURES, ask, read_answer
from a2al._net.stream import AsyncStream
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages import outbox_sql, tx_contacts
from a2al.core import cbor
from a2al.core.dht.records import RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.messages import envelopes, letters, notes
from a2al.core.messages.batch_size import BatchSize
from a2al.core.messages.delivery import Backlog, DeliveryStatus, Queued, why_unfit_for_a2ald
from a2al.core.messages.letters import BATCH_BYTES_MAX, Batch, Kind, Receipt, Verdict


class DirectSender:
    """Sends to one peer, in batches of a size that fits the link."""

    def __init__(self, agent_store: AgentStore, pool: Pool) -> None:
        self._size = BatchSize(BATCH_BYTES_MAX, BATCH_BYTES_MAX)
        self._channel: AsyncStream | None = None  # of the batch that is on its way
        self._moved_bytes = 0
        self._agent_store = agent_store
        self._agent_context = agent_store.agent_context
        self._pool = pool

    def has_moved(self) -> bool:
        """Whether a batch is on its way, and the peer has taken more of it since this was last asked."""
        if self._channel is None:
            return False
        before, self._moved_bytes = self._moved_bytes, self._channel.connection.engine.moved_bytes
        return self._moved_bytes - before >= MOVING_BYTES_MIN

    async def hand_over(self, peer: AID, backlog: Backlog) -> bool:
        """Send the start of the backlog, and commit what the peer says. False if it has no room."""

        def record(change: Transaction) -> None:
            connection = channel.connection
            tx_contacts.learn_key(change, connection.peer, takes_letters=connection.takes_letters)
            tx_contacts.settle(change, peer, receipts)
            if backlog.receipts:
                outbox_sql.paid(change.db, change.agent, peer, backlog.receipts)

        self._agent_context.check_can_sign()
        backlog, began = backlog.head(self._size.bytes), anyio.current_time()
        try:
            with await self._pool.ask(
                self._agent_context.aid, peer, partial(self._write, backlog)
            ) as channel:
                receipts = await self._read(backlog, channel)
        except _Unfit as unfit:
            ids, reason = [backlog.letters[0].letter.id], str(unfit)
            await self._agent_store.run(
                lambda change: tx_contacts.give_up(change, ids, DeliveryStatus.FAILED, reason)
            )
            return True
        except FAILURES:
            if self._channel:
                self._size.handle_failure()
            raise
        finally:
            self._channel = None
        self._size.handle_done(channel.stream.sent, anyio.current_time() - began)
        await self._agent_store.run(record, on_loop=True)
        return all(receipt.verdict is not Verdict.LATER for receipt in receipts)

    def _write(self, backlog: Backlog, channel: AsyncStream) -> None:
        self._channel, self._moved_bytes = channel, channel.connection.engine.moved_bytes
        if channel.connection.takes_letters:
            batch = Batch(tuple(queued.letter for queued in backlog.letters), backlog.receipts)
            ask(channel, letters.MAGIC + letters.frame(batch.fields()))
        elif backlog.letters:
            ask(channel, self._for_a2ald(backlog.letters[0], channel.connection.peer))

    def _for_a2ald(self, queued: Queued, peer: Delegation) -> bytes:
        letter, wall = queued.letter, self._agent_store.environment.wall()
        if reason := why_unfit_for_a2ald(letter):
            raise _Unfit(reason)
        if letter.kind is not Kind.NOTE:
            return envelopes.MAGIC + envelopes.write_inner(letter, self._agent_context.aid, peer.aid, wall)
        sealer = notes.Sealer(self._agent_context.signer, peer, wall)
        record = sealer.sign(RecordType.NOTE, sealer.plain(letter, queued.secret), wall + queued.ttl_s)
        return notes.write_direct(record)

    async def _read(self, backlog: Backlog, channel: AsyncStream) -> Sequence[Receipt]:
        ids = [queued.letter.id for queued in backlog.letters]
        if channel.connection.takes_letters:
            fields = cbor.Fields.decode(await read_answer(channel, letters.ANSWER_BYTES_MAX))
            receipts = Batch.read(fields, channel.peer, self._agent_context.aid).receipts
            if [receipt.id for receipt in receipts] != ids[: len(receipts) or 1]:
                raise Malformed("the receipts are not for the letters that were sent")
            return receipts
        if not ids:
            return []
        if backlog.letters[0].letter.kind is not Kind.NOTE:
            answer = await read_answer(channel, envelopes.RESULT_BYTES_MAX)
            return [Receipt(ids[0], envelopes.read_result(answer))]
        answer = await read_answer(channel, len(notes.TAKEN))
        return [Receipt(ids[0], Verdict.TAKEN if answer == notes.TAKEN else Verdict.LATER)]


class _Unfit(Exception):
    """The recipient could never open this letter."""
