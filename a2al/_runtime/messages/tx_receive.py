"""Inside a transaction: taking what a verified sender has sent, by whatever path it came."""

from enum import Enum, auto

from attrs import evolve, frozen

from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import history_sql, inbox_sql, outbox_sql, peers_sql, tx_contacts
from a2al._runtime.rooms import rooms_sql
from a2al.core.addresses import Address
from a2al.core.errors import Malformed
from a2al.core.events import ChatReceived, ChatUnread, ContactRequested, NoteReceived
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.identity.hashes import sha256
from a2al.core.messages import invites, roster, routes
from a2al.core.messages.envelopes import Request
from a2al.core.messages.intake import Inquiry, Usage, View, decide
from a2al.core.messages.letters import MESSAGES, Batch, Kind, Letter, Receipt, Verdict
from a2al.core.messages.roster import ContactState, Move
from a2al.core.messages.routes import Route
from a2al.core.nat.signaling import Hub
from a2al.core.rooms.links import Invitation

DIRECT, DHT, MAILBOX = "direct", "dht", "mailbox"
_ROSTER = (Kind.REQUEST, Kind.ACCEPT, Kind.REFUSE)


class Form(Enum):
    LETTERS = auto()  # ours
    NOTE = auto()  # a2ald's
    ENVELOPE = auto()  # a2ald's, on a stream


@frozen
class Arrival:
    """Letters and receipts from one verified sender, and how they came.

    `address` is where the sender is, if it has connected to us from another node.
    """

    sender: Delegation
    batch: Batch
    form: Form
    source: str
    route: Route
    address: Address | None = None


def take(change: Transaction, arrival: Arrival, *, denied: bool) -> list[Receipt]:
    """A receipt for each letter, up to the first for which there is no room."""
    peer, receipts = arrival.sender.aid, []
    tx_contacts.settle(change, peer, arrival.batch.receipts)
    for letter in arrival.batch.letters:
        verdict = history_sql.earlier_verdict(change.db, change.agent, letter.id)
        receipts.append(Receipt(letter.id, verdict or _take_new(change, arrival, letter, denied=denied)))
        if receipts[-1].verdict is Verdict.LATER:
            break
    final = [receipt for receipt in receipts if receipt.verdict is not Verdict.LATER]
    unanswered = final and arrival.form is Form.LETTERS and arrival.source != DIRECT
    if unanswered and outbox_sql.owe(change.db, change.agent, peer, final, change.wall):
        change.stirred.add(peer)
    if change.logged or peer in change.stirred or change.correspondent(peer).state is not ContactState.NONE:
        tx_contacts.learn_key(change, arrival.sender, takes_letters=arrival.form is Form.LETTERS)
    if change.correspondent(peer).introduction:
        _remember_address(change, arrival)
    return receipts


def _take_new(change: Transaction, arrival: Arrival, letter: Letter, *, denied: bool) -> Verdict:
    peer, is_message = arrival.sender.aid, letter.kind in MESSAGES
    one = change.correspondent(peer)
    plea = _ContactRequest(change, arrival, letter) if letter.kind is Kind.REQUEST else None
    used = inbox_sql.usage(change.db, change.agent, peer, arrival.route) if is_message else Usage()
    by_note, inquiry = arrival.form is Form.NOTE, plea.inquiry if plea else None
    move = decide(View(one.state, one.changed_at, denied, used, arrival.route, by_note, inquiry), letter)
    if not move.verdict.acknowledges:
        return move.verdict
    if is_message:
        _file(change, arrival, letter)
        return move.verdict
    if letter.kind in _ROSTER and arrival.form is not Form.ENVELOPE:  # a copy may come by another path
        _log(change, peer, evolve(letter, body=b""), move.verdict)
    tx_contacts.make_move(change, peer, move, min(letter.sent_at_ms / 1000, change.wall) if by_note else None)
    if plea and move.verdict is Verdict.ADMITTED:
        plea.redeem()
    elif plea and move.state is ContactState.IN_PENDING and one.state is not move.state:
        plea.put_on_waiting_list()
    return move.verdict


def _log(change: Transaction, peer: AID, letter: Letter, verdict: Verdict) -> int:
    change.logged += 1
    return history_sql.add(change.db, change.agent, peer, letter, change.wall, verdict)


def _file(change: Transaction, arrival: Arrival, letter: Letter) -> None:
    position = _log(change, peer := arrival.sender.aid, letter, Verdict.TAKEN)
    asked = history_sql.find_sent(change.db, change.agent, letter.reply_to) if letter.reply_to else None
    answers = asked.id if asked and asked.peer == peer else None
    route = None if change.correspondent(peer).state is ContactState.MUTUAL else arrival.route
    inbox_sql.add(change.db, change.agent, peer, position, letter, answers, route)
    if letter.kind is Kind.NOTE:
        change.events.append(NoteReceived(0, peer, letter.id, arrival.source))
        if invitation := Invitation.read(letter.type, letter.body):
            rooms_sql.add_invitation(change.db, change.agent, peer, invitation)
        return
    one = change.correspondent(peer)
    change.save(evolve(one, unread=one.unread + 1))
    change.events.append(ChatReceived(0, peer, letter.id, position))
    if not one.unread:
        change.events.append(ChatUnread(0, peer, 1))


def _remember_address(change: Transaction, arrival: Arrival, hubs: tuple[Hub, ...] = ()) -> None:
    if arrival.address:
        one = change.correspondent(arrival.sender.aid)
        change.save(
            evolve(one, introduction=invites.Introduction((arrival.address,), hubs).after(one.introduction))
        )


class _ContactRequest:
    """A request to be contacts, and the invite that it shows, if any."""

    def __init__(self, change: Transaction, arrival: Arrival, letter: Letter) -> None:
        self._change = change
        self._arrival = arrival
        self._peer = arrival.sender.aid
        self._sent_at = letter.sent_at_ms / 1000
        try:
            self._request = request = Request.read(letter.body)
        except Malformed:
            self._request = request = Request()
        token = request.token or invites.token_in(request.note)
        self._token_hash = sha256(token)
        self._invite = peers_sql.find_invite(change.db, change.agent, self._token_hash) if token else None
        verdict: Verdict | None = self._judge_invite()
        if verdict is not Verdict.ADMITTED and not request.token:
            verdict = None  # a2ald's user, who could not be told what is wrong, makes an ordinary request
        self.inquiry = Inquiry(request.has_work(self._peer, change.aid, self._sent_at), verdict)

    def redeem(self) -> None:
        if self._invite and self.inquiry.invite is Verdict.ADMITTED:
            change, peer = self._change, self._peer
            peers_sql.use_invite(change.db, change.agent, self._token_hash)
            name = self._invite[0] or change.correspondent(peer).name or invites.tidy_name(self._request.name)
            tx_contacts.name_contact(change, peer, name)
            _remember_address(change, self._arrival, self._request.hubs)

    def put_on_waiting_list(self) -> None:
        change, route, note = self._change, self._arrival.route, self._request.note
        change.save(evolve(change.correspondent(self._peer), note=note, origin=routes.write(route)))
        others = [row for row in peers_sql.waiting(change.db, change.agent) if row[0] != self._peer]
        displaced = roster.displaced([other for _, other in others], route)
        if displaced is not None:
            peer, _ = others.pop(displaced)
            tx_contacts.make_move(change, peer, Move(ContactState.NONE))
        change.events.append(ContactRequested(0, self._peer, note, len(others) + 1))

    def _judge_invite(self) -> Verdict:
        if self._invite is None:
            return Verdict.INVITE_UNKNOWN
        _, expires_at, used = self._invite
        if used:
            return Verdict.INVITE_USED
        if expires_at >= self._change.wall:
            return Verdict.ADMITTED
        is_sure = self._change.clock.is_checked or expires_at < self._sent_at
        return Verdict.INVITE_EXPIRED if is_sure else Verdict.LATER  # our clock may be fast
