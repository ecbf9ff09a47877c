"""The streams on which letters arrive. An answer is written only after its commit."""

from collections.abc import Callable, Mapping, Sequence

from a2al._net.dialler import Dialler
from a2al._net.quic import SAME_NODE
from a2al._net.rpc import TIMEOUT_S, answer, read_frame
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.messages.tx_receive import DIRECT, Arrival, Form, take
from a2al._runtime.service.access import PolicyStore
from a2al.core import cbor
from a2al.core.addresses import origin
from a2al.core.dht.clock_check import CONFIRMED_WITHIN_S
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.messages import envelopes, letters, notes
from a2al.core.messages.letters import Batch, Receipt, Verdict
from a2al.core.messages.routes import Route


class InboundHandlers:
    """`on_arrival` is called once an arrival's job is submitted, so that what it adds shares the commit."""

    def __init__(
        self,
        agent_store: AgentStore,
        policy_store: PolicyStore,
        authority: DelegationVerifier,
        dialler: Dialler,
        on_arrival: Callable[[], None],
    ) -> None:
        self.handlers: Mapping[bytes, Handler] = {
            letters.MAGIC: self._take_letters,
            envelopes.MAGIC: self._take_envelope,
            notes.MAGIC: self._take_note,
        }
        self._agent_store = agent_store
        self._agent_context = agent_store.agent_context
        self._policy_store = policy_store
        self._authority = authority
        self._dialler = dialler
        self._on_arrival = on_arrival

    def unseal(self, record: Record, source: str, route: Route = ()) -> Arrival:
        """Verify and open a note or a parcel, or raise `Malformed`.

        The error is `Untimely` if our clock may be to blame, and then the note must be left where it is.
        """
        try:
            sender = notes.verify(record, self._authority, self._agent_store.environment.wall())
        except notes.Untimely as error:
            if self._agent_context.clock.is_confirmed and error.error_s > CONFIRMED_WITHIN_S:
                raise Malformed(str(error)) from error
            raise
        opened = notes.open_note(record, self._agent_context.aid, self._agent_context.keys)
        return Arrival(sender, opened.batch, Form.NOTE if opened.is_plain else Form.LETTERS, source, route)

    async def admit(self, arrivals: Sequence[Arrival], put_off: set[AID]) -> list[list[Receipt] | None]:
        """Commit arrivals in order. Those of the senders in `put_off`, which it adds to, give None."""
        denied = self._policy_store.policy.denied

        def work(change: Transaction) -> tuple[list[list[Receipt] | None], set[AID]]:
            results: list[list[Receipt] | None] = []
            full = set(put_off)
            for arrival in arrivals:
                peer = arrival.sender.aid
                results.append(None if peer in full else take(change, arrival, denied=peer in denied))
                if any(receipt.verdict is Verdict.LATER for receipt in results[-1] or ()):
                    full.add(peer)
            return results, full

        self._agent_store.check_open()
        job = self._agent_store.submit(work, on_loop=True)
        self._on_arrival()
        results, full = await job.wait()
        put_off |= full
        return results

    async def _take_letters(self, channel: AsyncStream) -> None:
        fields = await read_frame(channel, letters.BATCH_BYTES_MAX)
        receipts = await self._admit(
            channel, Batch.read(fields, channel.peer, self._agent_context.aid), Form.LETTERS
        )
        answer(channel, cbor.encode(Batch(receipts=tuple(receipts)).fields()))

    async def _take_envelope(self, channel: AsyncStream) -> None:
        try:
            inner, wall = (
                await channel.parse(envelopes.split_inner, TIMEOUT_S),
                self._agent_store.environment.wall(),
            )
            letter = envelopes.read_letter(*inner, channel.peer, self._agent_context.aid, "", wall)
        except Malformed:
            verdict = Verdict.DENIED
        else:
            verdict = (await self._admit(channel, Batch((letter,)), Form.ENVELOPE))[0].verdict
        answer(channel, envelopes.write_result(verdict))

    async def _take_note(self, channel: AsyncStream) -> None:
        try:
            arrival = self.unseal(await channel.parse(notes.read_direct, TIMEOUT_S), DIRECT)
        except Malformed:
            return
        if arrival.sender.aid == channel.peer:
            receipts = await self._admit(channel, arrival.batch, arrival.form)
            if all(receipt.verdict.acknowledges for receipt in receipts):
                answer(channel, notes.TAKEN)

    async def _admit(self, channel: AsyncStream, batch: Batch, form: Form) -> list[Receipt]:
        connection = channel.connection
        address = None if connection.address == SAME_NODE else connection.address
        route = (origin(address),) if address else ()
        (receipts,) = await self.admit([Arrival(connection.peer, batch, form, DIRECT, route, address)], set())
        self._dialler.handle_sign_of_life(channel.peer)
        return receipts or []


def is_finished(receipts: list[Receipt] | None) -> bool:
    """Whether an arrival, by what `admit` made of it, need not come again."""
    return receipts is not None and all(receipt.verdict is not Verdict.LATER for receipt in receipts)
