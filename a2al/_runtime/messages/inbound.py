"""Receiving letters: from streams, and from the notes and parcels that `polling` fetches.

Every path makes an `Arrival`, and ends in `InboundHandlers.commit`, which calls `receive` in a transaction. A
sender is answered only after that has committed. A portable agent, whose commits end with its process, also
waits for `copying` to leave each message with its holders.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from sqlite3 import Connection

import anyio
from attrs import evolve, frozen

from a2al._net.dialler import Dialler
from a2al._net.quic import SAME_NODE
from a2al._net.rpc import TIMEOUT_S, answer, read_frame
from a2al._net.stream import AsyncStream
from a2al._net.stream_router import Handler
from a2al._runtime.messages import (
    cancelling,
    cancelling_sql,
    history_sql,
    inbox_sql,
    outbox_sql,
    outcomes,
    peers_sql,
    received_files,
    transactions,
)
from a2al._runtime.messages.copying import InboxCopier
from a2al._runtime.messages.dispatcher import Dispatcher
from a2al._runtime.messages.inbox_sql import InboxRow
from a2al._runtime.messages.transactions import MessageStore, MessageTransaction
from a2al._runtime.service.access import PolicyStore
from a2al.core import cbor
from a2al.core.addresses import Address, origin
from a2al.core.dht.clock_check import CONFIRMED_WITHIN_S
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.events import ChatReceived, ChatUnread, ContactRequested, NoteReceived
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, DelegationVerifier
from a2al.core.identity.hashes import sha256
from a2al.core.messages import contacts, envelopes, inbox_copies, intake, letters, notes, routes, ttl
from a2al.core.messages.contacts import ContactState, Introduction, Transition
from a2al.core.messages.deadlines import Deadline
from a2al.core.messages.envelopes import ContactRequest
from a2al.core.messages.inbox_copies import FetchedCopy, InboxCopy
from a2al.core.messages.intake import InboxUsage, IntakeFacts, RequestChecks
from a2al.core.messages.letters import (
    MESSAGE_KINDS,
    Batch,
    Letter,
    LetterKind,
    LetterReceipt,
    LetterSupport,
    LetterVerdict,
)
from a2al.core.messages.routes import Route
from a2al.core.nat.signaling import Hub
from a2al.core.rooms.values import Invitation

# The values of `Arrival.source`, which users see as `NoteReceived.source`.
DIRECT = "direct"
DHT = "dht"
MAILBOX = "mailbox"

COPIES_AWAITED_S = 5.0  # before a sender on a stream is told to try later; within its `ANSWER_TIMEOUT_S`

_CONTACT_ACTIONS = (LetterKind.REQUEST, LetterKind.ACCEPT, LetterKind.REFUSE)

AddInvitation = Callable[[Connection, bytes, AID, Invitation], None]
"""Stores an invitation to a room, given the connection, the agent and the invitation's sender."""


class WireForm(Enum):
    """The format in which letters have arrived."""

    LETTERS = auto()  # our batch
    NOTE = auto()  # a2ald's sealed note, which may have an envelope in it
    ENVELOPE = auto()  # a2ald's envelope, on a stream


@frozen
class Arrival:
    """Letters and receipts from one verified sender, and how they came.

    `address` is where the sender is, if it has connected to us from another node. `in_dht_until` is when a
    note from the DHT expires. `copy` is set if the letter is one of the agent's own inbox copies.
    """

    sender: Delegation
    batch: Batch
    form: WireForm
    support: LetterSupport
    source: str
    route: Route
    address: Address | None = None
    in_dht_until: int = 0
    copy: InboxCopy | None = None


ReceiveEntries = Callable[[MessageTransaction, Arrival, Letter, bool], LetterVerdict]
"""Keeps a letter of entries or a piece of their files, given also whether access rules deny its sender."""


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
            return _arrival_of(self.unseal_copy(record.encode()).copy)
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
            are_new = [_restore(tx, copy, self._add_invitation) for copy in copies]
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
            _cancel_first(tx, arrivals, denied)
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
                _owe_receipts(tx, arrival, receipts or [])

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


def is_finished(receipts: list[LetterReceipt] | None) -> bool:
    """Whether an arrival need not come again, by what `InboundHandlers.commit` returned for it."""
    return receipts is not None and all(receipt.verdict is not LetterVerdict.LATER for receipt in receipts)


def _cancel_first(tx: MessageTransaction, arrivals: Sequence[Arrival], denied: Container[AID]) -> None:
    """Let each `CANCEL` overtake the message that it names, and any message that must wait for space."""
    for arrival in arrivals:
        peer = arrival.sender.aid
        for letter in arrival.batch.letters:
            if letter.kind is LetterKind.CANCEL:
                cancelling.receive_cancel(tx, peer, letter, arrival.route, denied=peer in denied)


def receive(
    tx: MessageTransaction,
    arrival: Arrival,
    add_invitation: AddInvitation,
    receive_entries: ReceiveEntries,
    *,
    denied: bool,
) -> list[LetterReceipt]:
    """Apply an arrival's receipts and take its letters. Return a receipt for each, until one must wait.

    A repeat gets the verdict that it got the first time. `denied` says that access rules deny the sender.
    """
    if arrival.copy:
        _restore(tx, arrival.copy, add_invitation)
        return []
    peer = arrival.sender.aid
    transactions.apply_receipts(tx, peer, arrival.batch.receipts)
    receipts = []
    for letter in arrival.batch.letters:
        verdict = history_sql.earlier_verdict(tx.db, tx.agent, letter.id)
        if letter.piece and letter.piece.room:
            verdict = receive_entries(tx, arrival, letter, denied)
        elif verdict is None and letter.kind is LetterKind.ENTRIES:
            verdict = receive_entries(tx, arrival, letter, denied)
            if verdict in (LetterVerdict.TAKEN, LetterVerdict.NOT_KEPT):
                _log(tx, peer, evolve(letter, body=b"", attachment=None), verdict)
        elif verdict is None:
            verdict = receive_new(tx, arrival, letter, add_invitation, denied=denied)
        is_refused = not verdict.acknowledges and verdict is not LetterVerdict.LATER
        if is_refused and letter.attachment and letter.kind in MESSAGE_KINDS:
            received_files.drop(tx, letter.id)
            if verdict is not LetterVerdict.DENIED:
                tx.unwanted_files.append((peer, letter.attachment))
        receipts.append(LetterReceipt(letter.id, verdict))
        if verdict is LetterVerdict.LATER:
            break
        if tx.is_portable and arrival.in_dht_until and letter.kind in MESSAGE_KINDS and verdict.acknowledges:
            tx.found_in_dht.append((_copy_of(arrival, letter), arrival.in_dht_until))
    if not tx.is_portable:
        _owe_receipts(tx, arrival, receipts)
    # A stranger that has left nothing else behind gets no row.
    if tx.logged or peer in tx.dirty_peers or tx.peer(peer).state is not ContactState.NONE:
        transactions.learn_key(tx, arrival.sender, arrival.support)
    if tx.peer(peer).introduction:
        _remember_address(tx, arrival)
    return receipts


def receive_new(
    tx: MessageTransaction, arrival: Arrival, letter: Letter, add_invitation: AddInvitation, *, denied: bool
) -> LetterVerdict:
    """Ask `intake.decide` about a letter that is not a repeat, and carry out its decision."""
    peer = arrival.sender.aid
    if letter.piece:
        return received_files.receive_piece(tx, _copy_of(arrival, letter), arrival.route, denied=denied)
    if letter.kind is LetterKind.OUTCOME:  # even from a blocked peer, since it is about what we sent
        return outcomes.receive_outcome(tx, peer, letter)
    if letter.kind is LetterKind.CANCEL:
        return cancelling.receive_cancel(tx, peer, letter, arrival.route, denied=denied)
    before = tx.peer(peer)
    is_message = letter.kind in MESSAGE_KINDS
    came_as_note = arrival.form is WireForm.NOTE
    request = _IncomingRequest(tx, arrival, letter) if letter.kind is LetterKind.REQUEST else None
    stranger_route = None if before.state is ContactState.MUTUAL else arrival.route
    facts = IntakeFacts(
        state=before.state,
        changed_at=before.changed_at,
        denied=denied,
        usage=inbox_sql.usage(tx.db, tx.agent, peer, stranger_route) if is_message else InboxUsage(),
        route=arrival.route,
        may_be_stale=came_as_note,
        request=request.checks if request else None,
    )
    transition = intake.decide(facts, letter)
    verdict = transition.verdict
    if not verdict.acknowledges:
        return verdict
    deadline = _deadline_of(tx, arrival, letter)
    if deadline and deadline.has_passed(tx.clock.moment):
        cancelling.mark(tx, peer, letter.id, LetterVerdict.EXPIRED, arrival.route)
        return LetterVerdict.EXPIRED
    if is_message:
        message = _add_to_inbox(tx, arrival, letter, stranger_route, add_invitation)
        if tx.is_portable:
            copied = ttl.for_sealing(letter, deadline, tx.clock.moment) if deadline else letter
            tx.received.append((_copy_of(arrival, copied), message.state != "unread"))
        return received_files.claim(tx, letter, message.position)
    if letter.kind in _CONTACT_ACTIONS and arrival.form is not WireForm.ENVELOPE:
        _log(tx, peer, evolve(letter, body=b""), verdict)  # a copy may come by another path
    # Notes come in any order. The change takes its sender's date, by which `decide` will know a stale one.
    at = min(letter.sent_at_ms / 1000, tx.wall) if came_as_note else None
    transactions.apply_transition(tx, peer, transition, at)
    if request and verdict is LetterVerdict.ADMITTED:
        request.redeem_invite()
    elif request and transition.state is ContactState.IN_PENDING and before.state is not transition.state:
        request.put_on_waiting_list()
    return verdict


def _deadline_of(tx: MessageTransaction, arrival: Arrival, letter: Letter) -> Deadline | None:
    if not letter.expires_at_ms:
        return None
    return ttl.read_deadline(letter, tx.clock.moment, is_sealed=arrival.source != DIRECT)


def _owe_receipts(tx: MessageTransaction, arrival: Arrival, receipts: list[LetterReceipt]) -> None:
    """There is no stream to answer on for what came through holders, so its receipts go in the outbox."""
    if arrival.form is WireForm.LETTERS and arrival.source != DIRECT:
        peer = arrival.sender.aid
        # Pieces get none, since their message's says whether the file has come.
        pieces = {letter.id for letter in arrival.batch.letters if letter.piece}
        final = [one for one in receipts if one.verdict is not LetterVerdict.LATER and one.id not in pieces]
        if final and outbox_sql.owe(tx.db, tx.agent, peer, final, tx.wall):
            tx.dirty_peers.add(peer)
            transactions.learn_key(tx, arrival.sender, arrival.support)


def _copy_of(arrival: Arrival, letter: Letter) -> InboxCopy:
    return InboxCopy(letter, arrival.sender, arrival.support, is_contact=letter.kind is LetterKind.CHAT)


def _arrival_of(copy: InboxCopy) -> Arrival:
    form = WireForm.LETTERS if copy.support else WireForm.NOTE
    return Arrival(copy.sender, Batch((copy.letter,)), form, copy.support, MAILBOX, route=(), copy=copy)


def _restore(tx: MessageTransaction, copy: InboxCopy, add_invitation: AddInvitation) -> bool:
    """Take an inbox copy, and return whether its message is new to this run.

    An earlier run has accepted it, so no rule or quota is applied again. The sender of chat becomes a contact
    again, so that it can be answered, unless this run has already decided about it.
    """
    if copy.letter.piece:
        return received_files.restore_piece(tx, copy)
    if history_sql.earlier_verdict(tx.db, tx.agent, copy.letter.id) is not None:
        return False
    peer = copy.sender.aid
    if copy.done_until:
        _log(tx, peer, copy.letter, LetterVerdict.TAKEN)
        return True
    transactions.learn_key(tx, copy.sender, copy.support)
    if copy.is_contact and not tx.peer(peer).changed_at:
        transactions.apply_transition(tx, peer, Transition(ContactState.MUTUAL))
    stranger_route = None if tx.peer(peer).state is ContactState.MUTUAL else ()
    message = _add_to_inbox(tx, _arrival_of(copy), copy.letter, stranger_route, add_invitation)
    received_files.claim(tx, copy.letter, message.position)
    cancelling_sql.set_restored(tx.db, message.position)
    return True


def _log(tx: MessageTransaction, peer: AID, letter: Letter, verdict: LetterVerdict) -> int:
    tx.logged += 1
    return history_sql.add(tx.db, tx.agent, peer, letter, tx.wall, verdict)


def _add_to_inbox(
    tx: MessageTransaction,
    arrival: Arrival,
    letter: Letter,
    stranger_route: Route | None,
    add_invitation: AddInvitation,
) -> InboxRow:
    peer = arrival.sender.aid
    row = tx.peer(peer)
    position = _log(tx, peer, letter, LetterVerdict.TAKEN)
    question = history_sql.find_sent(tx.db, tx.agent, letter.reply_to) if letter.reply_to else None
    answers = question.id if question and question.peer == peer else None  # only its recipient can answer it
    message = InboxRow(letter, peer, position, "unread", 0, answers)
    if arrival.copy:
        message = evolve(message, suspicion=arrival.copy.suspicion, failures=arrival.copy.failures)
    deadline = _deadline_of(tx, arrival, letter)
    if deadline:
        transactions.add_deadline(tx, position, deadline, outgoing=False)
    if tx.offer and (deadline is None or deadline.is_open(tx.clock.moment)):
        message = tx.offer(tx, message)
    inbox_sql.add(tx.db, tx.agent, message, stranger_route)
    if letter.kind is LetterKind.NOTE:
        tx.events.append(NoteReceived(0, peer, letter.id, arrival.source))
        if invitation := Invitation.read(letter.type, letter.body):
            add_invitation(tx.db, tx.agent, peer, invitation)
    else:
        tx.save_chat_counters(evolve(row, unread=row.unread + 1))
        tx.events.append(ChatReceived(0, peer, letter.id, position))
        if not row.unread:
            tx.events.append(ChatUnread(0, peer, unread=1))
    return message


def _remember_address(tx: MessageTransaction, arrival: Arrival, hubs: tuple[Hub, ...] = ()) -> None:
    """Add the address that a contact has connected from to its introduction."""
    if arrival.address:
        row = tx.peer(arrival.sender.aid)
        latest = Introduction((arrival.address,), hubs)
        tx.save_peer(evolve(row, introduction=latest.merged_with(row.introduction)))


class _IncomingRequest:
    """A request to be contacts that is being received, and our invite whose token it has, if any."""

    def __init__(self, tx: MessageTransaction, arrival: Arrival, letter: Letter) -> None:
        self._tx = tx
        self._arrival = arrival
        self._peer = arrival.sender.aid
        self._sent_at = letter.sent_at_ms / 1000
        try:
            self._request = ContactRequest.read(letter.body)
        except Malformed:
            self._request = ContactRequest()  # which has no proof of work
        token = self._request.token or contacts.token_in(self._request.note)
        self._token_hash = sha256(token)
        self._invite = peers_sql.find_invite(tx.db, tx.agent, self._token_hash) if token else None
        verdict: LetterVerdict | None = self._judge_invite()
        if verdict is not LetterVerdict.ADMITTED and not self._request.token:
            verdict = None  # a2ald's user, who could not be told what is wrong, makes an ordinary request
        self.checks = RequestChecks(self._request.has_work(self._peer, tx.aid, self._sent_at), verdict)

    def redeem_invite(self) -> None:
        """Use up the invite, if it is what admitted the sender, and name the new contact."""
        if self._invite and self.checks.invite is LetterVerdict.ADMITTED:
            tx = self._tx
            peers_sql.use_invite(tx.db, tx.agent, self._token_hash)
            name = self._invite.name or tx.peer(self._peer).name or contacts.tidy_name(self._request.name)
            transactions.name_contact(tx, self._peer, name)
            _remember_address(tx, self._arrival, self._request.hubs)

    def put_on_waiting_list(self) -> None:
        """Keep the request for the user to answer, and drop another if too many wait."""
        tx = self._tx
        route = self._arrival.route
        note = self._request.note
        tx.save_peer(evolve(tx.peer(self._peer), note=note, request_route=routes.write(route)))
        others = peers_sql.waiting(tx.db, tx.agent)
        others.pop(self._peer, None)
        index = contacts.displaced(list(others.values()), route)
        if index is not None:
            displaced = list(others)[index]
            del others[displaced]
            transactions.apply_transition(tx, displaced, Transition(ContactState.NONE))
        tx.events.append(ContactRequested(0, self._peer, note, waiting=len(others) + 1))

    def _judge_invite(self) -> LetterVerdict:
        invite = self._invite
        if invite is None:
            return LetterVerdict.INVITE_UNKNOWN
        if invite.is_used:
            return LetterVerdict.INVITE_USED
        if invite.expires_at >= self._tx.wall:
            return LetterVerdict.ADMITTED
        if self._tx.clock.is_checked or invite.expires_at < self._sent_at:
            return LetterVerdict.INVITE_EXPIRED
        return LetterVerdict.LATER  # only our clock says that it has expired, and that may be fast
