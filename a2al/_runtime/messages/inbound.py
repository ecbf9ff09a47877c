"""Receiving letters: from streams, and from the notes and parcels that `polling` fetches.

Every path makes an `Arrival`, and ends in `InboundHandlers.commit`, which runs `receiving.receive` in a
transaction. A sender is answered only after that has committed. A portable agent, whose commits end with its
process, also waits for `copying` to leave each message with its holders.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import anyio
from attrs import evolve

from a2al._net.dialler import Dialler
from a2al._net.quic import SAME_NODE
from a2al._net.rpc import TIMEOUT_S, answer, read_frame
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime.messages.copying import InboxCopier
from a2al._runtime.messages.dispatcher import Dispatcher
from a2al._runtime.messages.receiving import (
    DHT,
    DIRECT,
    AddInvitation,
    Arrival,
    ReceiveEntries,
    WireForm,
    arrival_of,
    cancel_first,
    is_finished,
    owe_receipts,
    receive,
    restore_copy,
)
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al._runtime.service.access import PolicyStore
from a2al.core import cbor
from a2al.core.addresses import origin
from a2al.core.dht.clock_check import CONFIRMED_WITHIN_S
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.messages import envelopes, inbox_copies, intake, letters, notes, ttl
from a2al.core.messages.inbox_copies import FetchedCopy, InboxCopy
from a2al.core.messages.letters import (
    Batch,
    LetterKind,
    LetterReceipt,
    LetterSupport,
    LetterVerdict,
)
from a2al.core.messages.routes import Route

COPIES_AWAITED_S = 5.0  # before a sender on a stream is told to try later; within its `ANSWER_TIMEOUT_S`


class InboundHandlers:
    """Takes in one agent's letters. `handlers` serve the streams on which they arrive, by their magic.

    The agent's rooms, which this package cannot import, set `receive_entries`.
    """

    def __init__(
        self,
        store: MessageStore,
        dispatcher: Dispatcher,
        policy_store: PolicyStore,
        verifier: DelegationVerifier,
        dialler: Dialler,
        add_invitation: AddInvitation,
        copier: InboxCopier | None,
    ) -> None:
        self.handlers: Mapping[bytes, Handler] = {
            letters.MAGIC: self._serve_letters,
            envelopes.MAGIC: self._serve_envelope,
            notes.MAGIC: self._serve_note,
        }
        self.receive_entries: ReceiveEntries = lambda tx, arrival, letter, denied: LetterVerdict.DENIED
        self._store = store
        self._agent_context = store.agent_context
        self._dispatcher = dispatcher
        self._policy_store = policy_store
        self._verifier = verifier
        self._dialler = dialler
        self._add_invitation = add_invitation
        self._copier = copier
        self._transit_timer = ttl.TransitTimer()

    def unseal(self, record: Record, source: str, route: Route = ()) -> Arrival:
        """Verify and open a note or a parcel, or raise `Malformed`.

        The error is `Untimely` if our clock may be to blame, and then the note must be left where it is.
        """
        if inbox_copies.is_copy(record, self._agent_context.aid):  # from a run that had no data folder
            return arrival_of(self.unseal_copy(record.encode()).copy)
        try:
            sender = notes.verify(record, self._verifier, self._store.environment.wall())
        except notes.Untimely as error:
            if self._agent_context.clock.is_confirmed and error.error_s > CONFIRMED_WITHIN_S:
                raise Malformed(str(error)) from error
            raise
        opened = notes.open_note(record, self._agent_context.aid, self._agent_context.keys)
        form = WireForm.LETTERS if opened.support else WireForm.NOTE
        in_dht_until = record.timestamp + min(record.ttl_s, notes.AGE_MAX_S) if source == DHT else 0
        return Arrival(sender, opened.batch, form, opened.support, source, route, in_dht_until=in_dht_until)

    def unseal_copy(self, data: bytes) -> FetchedCopy:
        """Verify and open one of the agent's own inbox copies, or raise `Malformed`."""
        agent_context = self._agent_context
        wall = self._store.environment.wall()
        return inbox_copies.unseal(data, agent_context.aid, agent_context.trusted_keys, self._verifier, wall)

    async def restore(self, copies: Sequence[InboxCopy], then: Callable[[list[bool]], None]) -> None:
        """Put inbox copies back. `then` is told which were new, before any consumer can finish one."""

        def work(tx: MessageTransaction) -> None:
            are_new = [restore_copy(tx, copy, self._add_invitation) for copy in copies]
            tx.after_commit(partial(then, are_new))

        self._store.check_open()
        await self._dispatcher.submit_arrivals(work).wait()

    async def commit(
        self, arrivals: Sequence[Arrival], postponed: set[AID]
    ) -> list[list[LetterReceipt] | None]:
        """Receive arrivals in order, in one transaction, and return the receipts for each.

        A sender that is told to try later is added to `postponed`. An arrival from such a sender is skipped
        and gives None, so that none of its letters overtakes the one that did not fit. Receipts and
        cancellations, which need no space, are taken all the same.
        """
        if copier := self._copier:
            await copier.until(lambda: not copier.is_restoring)
        denied = self._policy_store.policy.denied

        def work(tx: MessageTransaction) -> list[list[LetterReceipt] | None]:
            results: list[list[LetterReceipt] | None] = []
            skipped = set(postponed)  # the caller's set changes only after the commit
            cancel_first(tx, arrivals, denied)
            for arrival in arrivals:
                peer = arrival.sender.aid
                if peer in skipped and any(
                    one.kind is not LetterKind.CANCEL for one in arrival.batch.letters
                ):
                    results.append(None)
                    continue
                receipts = receive(
                    tx, arrival, self._add_invitation, self.receive_entries, denied=peer in denied
                )
                results.append(receipts)
                if not is_finished(receipts):
                    skipped.add(peer)
            # This cannot wait for our return. By then a consumer may have freed space, which only those
            # who are already postponed hear of.
            tx.after_commit(lambda: postponed.update(skipped))
            return results

        self._store.check_open()
        job = self._dispatcher.submit_arrivals(work)
        results = await job.wait()
        if copier:
            return await self._acknowledge_once_copied(copier, arrivals, results, postponed)
        return results

    async def _acknowledge_once_copied(
        self,
        copier: InboxCopier,
        arrivals: Sequence[Arrival],
        results: list[list[LetterReceipt] | None],
        postponed: set[AID],
    ) -> list[list[LetterReceipt] | None]:
        """Hold receipts back until holders have copies of their messages, which are in the inbox already.

        A sender on a stream cannot wait for long, and is told to try later. What came from holders waits for
        as long as copying takes. It waits less long for space, since the mail of others is behind it.
        """

        def owe(tx: MessageTransaction) -> None:
            for arrival, receipts in zip(arrivals, ready, strict=True):
                owe_receipts(tx, arrival, receipts or [])

        ids = [receipt.id for receipts in results for receipt in receipts or ()]
        is_from_holders = arrivals[0].source != DIRECT
        if is_from_holders:
            await copier.wait_while_copying(ids)
        else:
            with anyio.move_on_after(COPIES_AWAITED_S):
                await copier.wait_for_copies(ids)
        may_acknowledge = copier.scheduler.may_acknowledge
        ready = [receipts and intake.cut_receipts(receipts, may_acknowledge) for receipts in results]
        for arrival, receipts in zip(arrivals, ready, strict=True):
            if not is_finished(receipts):
                postponed.add(arrival.sender.aid)
        if is_from_holders:
            await self._store.run(owe, on_loop=True)
        return ready

    async def _serve_letters(self, stream: AsyncStream) -> None:
        fields = await read_frame(stream, letters.BATCH_BYTES_MAX)
        batch = Batch.read(fields, stream.peer, self._agent_context.aid)
        now = self._store.environment.now()
        redated = self._transit_timer.redate(stream.peer, batch, now.wall, now.mono)
        receipts = await self._commit_direct(
            stream, redated or evolve(batch, letters=()), WireForm.LETTERS, letters.support_of_sender(fields)
        )
        if redated is None:
            receipts = [LetterReceipt(batch.letters[0].id, LetterVerdict.LATER)]
        answer(stream, cbor.encode(Batch(receipts=tuple(receipts)).fields()))

    async def _serve_envelope(self, stream: AsyncStream) -> None:
        try:
            name, body = await stream.parse(envelopes.split_inner, TIMEOUT_S)
            wall = self._store.environment.wall()
            letter = envelopes.read_letter(name, body, stream.peer, self._agent_context.aid, id="", wall=wall)
        except Malformed:
            verdict = LetterVerdict.DENIED
        else:
            [receipt] = await self._commit_direct(
                stream, Batch((letter,)), WireForm.ENVELOPE, LetterSupport.NONE
            )
            verdict = receipt.verdict
        answer(stream, envelopes.write_result(verdict))

    async def _serve_note(self, stream: AsyncStream) -> None:
        """This stream has no way to refuse, so a note that is not taken gets no answer."""
        try:
            arrival = self.unseal(await stream.parse(notes.read_direct, TIMEOUT_S), DIRECT)
        except Malformed:
            return
        if arrival.sender.aid == stream.peer:
            receipts = await self._commit_direct(stream, arrival.batch, arrival.form, arrival.support)
            if all(receipt.verdict.acknowledges for receipt in receipts):
                answer(stream, notes.TAKEN)

    async def _commit_direct(
        self, stream: AsyncStream, batch: Batch, form: WireForm, support: LetterSupport
    ) -> list[LetterReceipt]:
        connection = stream.connection
        address = None if connection.address == SAME_NODE else connection.address
        route = (origin(address),) if address else ()
        arrival = Arrival(connection.peer, batch, form, support, DIRECT, route, address)
        [receipts] = await self.commit([arrival], postponed=set())
        self._dialler.handle_sign_of_life(stream.peer)
        return receipts or []
