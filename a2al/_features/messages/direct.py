"""Handing letters to a peer on a connection: in batches to our own nodes, and one by one to a2ald."""

from a2al._features.messages import standing
from a2al._features.messages.journal import Change, Journal
from a2al._net.channel import Channel
from a2al._net.exchange import ask, on_new_stream
from a2al._net.pool import Pool
from a2al._store import outbox
from a2al.core import cbor
from a2al.core.dht.records import RecordType
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import envelopes, letters, notes
from a2al.core.messages.delivery import Backlog, DeliveryStatus, Queued, why_unfit_for_a2ald
from a2al.core.messages.letters import Batch, Kind, Receipt, Verdict


class Direct:
    def __init__(self, journal: Journal, pool: Pool) -> None:
        self._journal = journal
        self._resident = journal.resident
        self._pool = pool

    async def hand_over(self, peer: AID, backlog: Backlog) -> bool:
        """Send the start of the backlog, and commit what the peer says. False if it has no room."""

        async def send(channel: Channel) -> tuple[Channel, list[Receipt]]:
            if channel.connection.takes_letters:
                return channel, await self._send_batch(channel, backlog)
            return channel, [await self._send_one(channel, backlog.letters[0])] if backlog.letters else []

        def record(change: Change) -> None:
            connection = channel.connection
            standing.learn_key(change, connection.peer, takes_letters=connection.takes_letters)
            standing.settle(change, peer, receipts)
            if backlog.receipts:
                outbox.paid(change.db, change.agent, peer, backlog.receipts)

        self._resident.check_can_sign()
        try:
            channel, receipts = await on_new_stream(self._pool, self._resident.aid, peer, send)
        except _Unfit as unfit:
            ids, reason = [backlog.letters[0].letter.id], str(unfit)
            await self._journal.run(
                lambda change: standing.give_up(change, ids, DeliveryStatus.FAILED, reason)
            )
            return True
        await self._journal.run(record, brief=True)
        return all(receipt.verdict is not Verdict.LATER for receipt in receipts)

    async def _send_batch(self, channel: Channel, backlog: Backlog) -> list[Receipt]:
        batch = Batch(tuple(queued.letter for queued in backlog.letters), backlog.receipts)
        answer = await ask(
            self._pool, channel, letters.MAGIC + letters.frame(batch.fields()), letters.ANSWER_BYTES_MAX
        )
        receipts = Batch.read(cbor.Fields.decode(answer), channel.peer, self._resident.aid).receipts
        if [receipt.id for receipt in receipts] != [
            letter.id for letter in batch.letters[: len(receipts) or 1]
        ]:
            raise Malformed("the receipts are not for the letters that were sent")
        return list(receipts)

    async def _send_one(self, channel: Channel, queued: Queued) -> Receipt:
        letter, wall = queued.letter, self._journal.system.wall()
        if reason := why_unfit_for_a2ald(letter):
            raise _Unfit(reason)
        if letter.kind is not Kind.NOTE:
            inner = envelopes.write_inner(letter, self._resident.aid, channel.peer, wall)
            answer = await ask(self._pool, channel, envelopes.MAGIC + inner, envelopes.RESULT_BYTES_MAX)
            return Receipt(letter.id, envelopes.read_result(answer))
        sealer = notes.Sealer(self._resident.signer, channel.connection.peer, wall)
        record = sealer.sign(RecordType.NOTE, sealer.plain(letter, queued.secret), queued.expires_at)
        answer = await ask(self._pool, channel, notes.write_direct(record), len(notes.TAKEN))
        return Receipt(letter.id, Verdict.TAKEN if answer == notes.TAKEN else Verdict.LATER)


class _Unfit(Exception):
    """The recipient could never open this letter."""
