"""Sending one peer's letters on a connection, and committing its receipts."""

from collections.abc import Mapping, Sequence
from functools import partial

import anyio
from attrs import evolve

from a2al._net.pool import Pool
from a2al._net.quic import MOVING_BYTES_MIN
from a2al._net.rpc import FAILURES, ask, read_answer
from a2al._net.stream import AsyncStream
from a2al._runtime.messages import outbox_sql, transactions
from a2al._runtime.messages.carrying import add_pieces, mark_optional
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al.core import cbor
from a2al.core.dht.records import RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.messages import carrying, envelopes, letters, notes, ttl
from a2al.core.messages.delivery import (
    Backlog,
    BatchSize,
    QueuedLetter,
    find_unfit,
)
from a2al.core.messages.departures import Destination
from a2al.core.messages.letters import (
    BATCH_BYTES_MAX,
    LETTERS_MAX,
    Batch,
    Letter,
    LetterKind,
    LetterReceipt,
    LetterSupport,
    LetterVerdict,
)
from a2al.core.quic.connection import Connection


class _Unfit(Exception):
    """A batch cannot go on a connection as it is, and must be made again.

    `reasons` has, by their ids, any letters in it that the peer could never take.
    """

    def __init__(self, connection: Connection, reasons: Mapping[str, str]) -> None:
        self.connection = connection
        self.reasons = reasons

    def record(self, tx: MessageTransaction) -> None:
        transactions.learn_key(tx, self.connection.peer, letter_support(self.connection))
        transactions.fail(tx, self.reasons)


def letter_support(connection: Connection) -> LetterSupport:
    """Which letters the peer of a connection takes."""
    return LetterSupport.of(takes_letters=connection.takes_letters, takes_all=connection.takes_all_letters)


class DirectSender:
    """Sends letters to one peer on a connection: to our nodes in batches, and to a2ald one by one."""

    def __init__(self, peer: AID, store: MessageStore, pool: Pool) -> None:
        self._peer = peer
        self._store = store
        self._agent_context = store.agent_context
        self._pool = pool
        self._batch_size = BatchSize(first_bytes=BATCH_BYTES_MAX, bytes_max=BATCH_BYTES_MAX)
        self._stream: AsyncStream | None = None  # of the batch that is on its way
        self._moved_bytes = 0
        self._takes_pieces = False  # by its last connection. No file is read for a peer that is away
        self._piece_progress = carrying.PieceProgress()

    def has_progressed(self) -> bool:
        """Whether a batch is on its way, and the peer has taken more of it since this was last asked."""
        if self._stream is None:
            return False
        before = self._moved_bytes
        self._moved_bytes = self._stream.connection.moved_bytes
        return self._moved_bytes - before >= MOVING_BYTES_MIN

    async def send(self, backlog: Backlog) -> bool:
        """Send the start of the backlog and commit the receipts. Return False if the peer's inbox is full."""
        self._agent_context.check_can_sign()
        backlog = backlog.head(self._batch_size.bytes)
        if self._takes_pieces and any(queued.letter.attachment for queued in backlog.letters):
            backlog = await self._add_pieces(backlog)
        write = partial(self._write, backlog)
        began = anyio.current_time()
        try:
            with await self._pool.ask(self._agent_context.aid, self._peer, write) as stream:
                receipts = await self._read_receipts(backlog, stream)
        except _Unfit as unfit:
            await self._store.run(unfit.record)
            return True
        except FAILURES:
            self._takes_pieces = False
            if self._stream:  # a dial that fails says nothing about the size of a batch
                self._batch_size.handle_failure()
            raise
        finally:
            self._stream = None
        self._batch_size.handle_done(stream.raw.sent, anyio.current_time() - began)
        self._piece_progress.handle_receipts(backlog.letters, receipts, self._store.environment.now())

        def record(tx: MessageTransaction) -> None:
            connection = stream.connection
            transactions.learn_key(tx, connection.peer, letter_support(connection))
            transactions.apply_receipts(tx, self._peer, receipts)
            if backlog.receipts:
                outbox_sql.remove_receipts(tx.db, tx.agent, self._peer, backlog.receipts)

        await self._store.run(record, on_loop=True)
        return all(receipt.verdict is not LetterVerdict.LATER for receipt in receipts)

    async def _add_pieces(self, backlog: Backlog) -> Backlog:
        is_wanted = partial(self._piece_progress.is_wanted, now=self._store.environment.now())
        outgoing = await add_pieces(
            self._store, self._peer, backlog.letters, is_wanted, self._batch_size.bytes, LETTERS_MAX
        )
        return evolve(backlog, letters=tuple(await mark_optional(self._store, self._peer, outgoing)))

    def _write(self, backlog: Backlog, stream: AsyncStream) -> None:
        """Write the request. Only now that there is a connection is it known which form the peer takes."""
        if self._takes_pieces != stream.connection.takes_all_letters:
            self._takes_pieces = stream.connection.takes_all_letters
            if any(queued.letter.piece or carrying.places(queued.letter) for queued in backlog.letters):
                raise _Unfit(stream.connection, reasons={})  # so that the batch is made again
        if reasons := find_unfit(backlog.letters, letter_support(stream.connection)):
            raise _Unfit(stream.connection, reasons)
        ids = [queued.letter.id for queued in carrying.without_pieces(backlog.letters)]
        if not self._store.departures.try_depart(ids, Destination.RECIPIENT):
            raise _Unfit(stream.connection, reasons={})  # one was withdrawn during the dial, so read again
        self._stream = stream
        self._moved_bytes = stream.connection.moved_bytes
        if stream.connection.takes_letters:
            batch = Batch(tuple(map(self._for_stream, backlog.letters)), backlog.receipts)
            ask(stream, letters.MAGIC + letters.frame(batch.fields()))
        elif backlog.letters:
            ask(stream, self._encode_for_a2ald(backlog.letters[0], stream.connection.peer))

    def _for_stream(self, queued: QueuedLetter) -> Letter:
        if queued.deadline is None or queued.letter.piece:
            return queued.letter
        return ttl.for_stream(queued.letter, queued.deadline, self._agent_context.clock.read().moment)

    def _encode_for_a2ald(self, queued: QueuedLetter, peer: Delegation) -> bytes:
        letter = queued.letter
        wall = self._store.environment.wall()
        if letter.kind is not LetterKind.NOTE:
            return envelopes.MAGIC + envelopes.write_inner(letter, self._agent_context.aid, peer.aid, wall)
        sealer = notes.Sealer(self._agent_context.signer, peer, wall)
        record = sealer.sign(RecordType.NOTE, sealer.seal_plain(letter, queued.secret), wall + queued.ttl_s)
        return notes.write_direct(record)

    async def _read_receipts(self, backlog: Backlog, stream: AsyncStream) -> Sequence[LetterReceipt]:
        ids = [queued.letter.id for queued in backlog.letters]
        if stream.connection.takes_letters:
            fields = cbor.Fields.decode(await read_answer(stream, letters.ANSWER_BYTES_MAX))
            receipts = Batch.read(fields, stream.peer, self._agent_context.aid).receipts
            # The peer answers the letters in order, and may stop early, but not before the first.
            if [receipt.id for receipt in receipts] != ids[: max(len(receipts), 1)]:
                raise Malformed("the receipts are not for the letters that were sent")
            return receipts
        if not ids:
            return []
        if backlog.letters[0].letter.kind is LetterKind.NOTE:
            answer = await read_answer(stream, len(notes.TAKEN))
            verdict = LetterVerdict.TAKEN if answer == notes.TAKEN else LetterVerdict.LATER
        else:
            verdict = envelopes.read_result(await read_answer(stream, envelopes.RESULT_BYTES_MAX))
        return [LetterReceipt(ids[0], verdict)]
