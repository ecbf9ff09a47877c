"""What a transaction does with the letters of one `Arrival`, by whatever path they came."""

from collections.abc import Callable, Container, Sequence
from enum import Enum, auto
from sqlite3 import Connection

from attrs import evolve, frozen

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
from a2al._runtime.messages.inbox_sql import InboxRow
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.addresses import Address
from a2al.core.errors import Malformed
from a2al.core.events import ChatReceived, ChatUnread, ContactRequested, NoteReceived
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.identity.hashes import sha256
from a2al.core.messages import contacts, intake, routes, ttl
from a2al.core.messages.contacts import ContactState, Introduction, Transition
from a2al.core.messages.deadlines import Deadline
from a2al.core.messages.envelopes import ContactRequest
from a2al.core.messages.inbox_copies import InboxCopy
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


def is_finished(receipts: list[LetterReceipt] | None) -> bool:
    """Whether an arrival need not come again, by what `InboundHandlers.commit` returned for it."""
    return receipts is not None and all(receipt.verdict is not LetterVerdict.LATER for receipt in receipts)


def cancel_first(tx: MessageTransaction, arrivals: Sequence[Arrival], denied: Container[AID]) -> None:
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
        restore_copy(tx, arrival.copy, add_invitation)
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
        owe_receipts(tx, arrival, receipts)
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


def owe_receipts(tx: MessageTransaction, arrival: Arrival, receipts: list[LetterReceipt]) -> None:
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


def arrival_of(copy: InboxCopy) -> Arrival:
    form = WireForm.LETTERS if copy.support else WireForm.NOTE
    return Arrival(copy.sender, Batch((copy.letter,)), form, copy.support, MAILBOX, route=(), copy=copy)


def restore_copy(tx: MessageTransaction, copy: InboxCopy, add_invitation: AddInvitation) -> bool:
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
    message = _add_to_inbox(tx, arrival_of(copy), copy.letter, stranger_route, add_invitation)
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
