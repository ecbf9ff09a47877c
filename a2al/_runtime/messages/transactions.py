"""Transactions on an agent's messages, and the changes that they make to letters and contacts.

Each function here takes a `MessageTransaction`, and records in it what it has changed. After the commit,
`Messaging.handle_commit` passes that record to the parts that must act on it.

These rules sit beside their SQL, and not in the core, because each step reads what the last has written:
ending a letter can change a contact's state, and changing that state can end letters.
"""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, TypeVar

from attrs import evolve, frozen

from a2al._base.errors import NotAContact
from a2al._db.database import StoreJob
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.clock import ClockReading
from a2al._runtime.messages import (
    cancelling_sql,
    deadlines_sql,
    history_sql,
    outbox_sql,
    peers_sql,
    sent_files_sql,
    withdrawals_sql,
)
from a2al._runtime.messages.history_sql import SentLetter
from a2al._runtime.messages.inbox_sql import InboxRow
from a2al._runtime.messages.peers_sql import PeerRow
from a2al._runtime.messages.sent_files_sql import FilePlace
from a2al._runtime.objects import objects_sql
from a2al._runtime.objects.shared_reading import SharedReader
from a2al.core.errors import Malformed
from a2al.core.events import ContactChanged, DeliveryChanged
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, is_ahead
from a2al.core.identity.keys import Signer
from a2al.core.messages import ttl
from a2al.core.messages.cancelling import STATUS_BY_VERDICT
from a2al.core.messages.contacts import NAME_MAX, ContactState, Transition
from a2al.core.messages.deadlines import Deadline
from a2al.core.messages.delivery import (
    WAITING,
    Backlog,
    DeliveryStatus,
    ParcelPacker,
    QueuedLetter,
    find_unfit,
    why_refused,
)
from a2al.core.messages.departures import Departures, Recall
from a2al.core.messages.envelopes import ContactRequest
from a2al.core.messages.inbox_copies import InboxCopy
from a2al.core.messages.letters import (
    LETTERS_MAX,
    LIFETIME_S,
    MESSAGE_KINDS,
    SALT_BYTES,
    Letter,
    LetterKind,
    LetterReceipt,
    LetterSupport,
    LetterVerdict,
    letter_id,
)
from a2al.core.messages.notes import Sealer
from a2al.core.objects.refs import Attachment

if TYPE_CHECKING:  # it imports every part of this package, and they import this module
    from a2al._runtime.messages.messaging import Messaging

T = TypeVar("T")

SECRET_BYTES = 32
HELD_PAST_TTL_S = 300.0
PULL_LIFETIME_S = 30.0  # to a node of ours, which tries again by itself if it can find us

_WHY_NO_CHAT = {
    ContactState.NONE: "Call `contacts.request` or `contacts.add` first, or send a note.",
    ContactState.IN_PENDING: "It has asked to be, so call `contacts.accept` first.",
    ContactState.BLOCKED: "It is blocked: see `contacts.unblock`.",
}


class MessageTransaction:
    """One of the agent's transactions, with a record of what it has done to messages.

    Attributes:
        is_portable: Whether the agent keeps copies of its inbox with its holders. See `copying`.
        signer: The agent's key.
        departures: Where the letters of the outbox have been sent. It is only to be read.
        read: The ids of the letters that it has read from the outbox, to be sent.
        halted: The letters that stay in the outbox, and are sent no more.
        recalls: Those among them that only some mailboxes can have.
        next_deadline_at: When the first of the deadlines that it has added needs looking at.
        withdrawn_from: The peers whose holders are to drop some parcels.
        queued: The letters that it has put at the end of the outbox, each with its peer.
        dirty_peers: The peers that have something else to be sent: receipts, or letters that were parked.
        unparked: Those among them whose letters are now ahead of some that were already sent.
        status_changes: The letters that have a new status, by their ids.
        file_changes: The ids of the sent messages whose files have reached a place, or have gone from one.
        whole_files: The ids of the objects whose last pieces have come.
        dropped_files: The ids of the received messages whose files' pieces have been deleted.
        unwanted_files: The sender and the attachment of each received note that is cancelled or has expired.
        has_freed_space: Whether the inbox has more space for a reason other than `finished`.
        saved_peers: The peers whose rows have changed.
        logged: How many letters it has added to the log.
        received: The new messages in the inbox of a portable agent, and whether a consumer has taken each.
        found_in_dht: Such an agent's messages that came from the DHT, and the Unix time when each leaves it.
        finished: The ids of the messages that are done.
        answered: For each answer that it has queued, by that letter's id, the id of the question.
        outcome_counts: How many outcomes wait for each peer, and under None for all, once those are counted.
        offer: If consumers wait, this is shown each new message, and returns the row to put in the inbox.
    """

    def __init__(
        self, tx: Transaction, signer: Signer, departures: Departures, *, is_portable: bool = False
    ) -> None:
        self.signer = signer
        self.departures = departures
        self.is_portable = is_portable
        self.transaction = tx
        self.db = tx.db
        self.aid = tx.aid
        self.agent = tx.agent
        self.clock = tx.clock
        self.wall = tx.wall
        self.random = tx.random
        self.events = tx.events
        self.after_commit = tx.after_commit
        self.read: list[str] = []
        self.halted: list[SentLetter] = []
        self.recalls: list[Recall] = []
        self.next_deadline_at: float | None = None
        self.withdrawn_from: set[AID] = set()
        self.queued: list[tuple[AID, QueuedLetter]] = []
        self.dirty_peers: set[AID] = set()
        self.unparked: set[AID] = set()
        self.status_changes: dict[str, SentLetter] = {}
        self.file_changes: set[str] = set()
        self.whole_files: list[str] = []
        self.dropped_files: list[str] = []
        self.unwanted_files: list[tuple[AID, str]] = []
        self.has_freed_space = False
        self.saved_peers: dict[AID, PeerRow] = {}
        self.logged = 0
        self.received: list[tuple[InboxCopy, bool]] = []
        self.found_in_dht: list[tuple[InboxCopy, int]] = []
        self.finished: list[str] = []
        self.answered: dict[str, str] = {}
        self.outcome_counts: dict[AID | None, int] = {}
        self.offer: Callable[[MessageTransaction, InboxRow], InboxRow] | None = None
        self._peers: dict[AID, PeerRow] = {}

    def peer(self, aid: AID) -> PeerRow:
        """What the agent knows of a peer. It is read once in a transaction."""
        if aid not in self._peers:
            self._peers[aid] = peers_sql.load(self.db, self.agent, aid)
        return self._peers[aid]

    def save_peer(self, row: PeerRow) -> None:
        """Write a peer's row if it has changed. A transaction that writes nothing needs no sync to disk."""
        if row != self.peer(row.peer):
            self._peers[row.peer] = row
            self.saved_peers[row.peer] = row
            peers_sql.save(self.db, self.agent, row)

    def save_chat_counters(self, row: PeerRow) -> None:
        """Write a contact's row in which only `last_seq` or `unread` has changed."""
        self._peers[row.peer] = row
        peers_sql.save_chat_counters(self.db, self.agent, row)


class MessageStore:
    """Runs transactions on an agent's messages, and calls `Messaging.handle_commit` after each.

    `shared_reader` reads the small files that go with them.
    """

    def __init__(self, agent_store: AgentStore, messaging: "Messaging", shared_reader: SharedReader) -> None:
        self.shared_reader = shared_reader
        self.agent_store = agent_store
        self.agent_context = agent_store.agent_context
        self.environment = agent_store.environment
        self.departures = Departures()
        self._messaging = messaging

    def check_open(self) -> None:
        self.agent_store.check_open()

    async def run(
        self,
        work: Callable[[MessageTransaction], T],
        then: Callable[[StoreJob[T]], object] | None = None,
        *,
        on_loop: bool = False,
    ) -> T:
        """Return the work's result once it is durable, as `AgentStore.run` does."""
        return await self.agent_store.run(lambda tx: work(self.join(tx)), then, on_loop=on_loop)

    def submit(
        self,
        work: Callable[[MessageTransaction], T],
        then: Callable[[StoreJob[T]], object] | None = None,
        *,
        on_loop: bool = False,
    ) -> StoreJob[T]:
        """Begin a transaction without waiting for it, as `AgentStore.submit` does."""
        return self.agent_store.submit(lambda tx: work(self.join(tx)), then, on_loop=on_loop)

    def join(self, tx: Transaction) -> MessageTransaction:
        """Let one of the agent's transactions change its messages."""
        agent_context = self.agent_context
        joined = MessageTransaction(
            tx, agent_context.signer, self.departures, is_portable=agent_context.is_portable
        )
        tx.after_commit(lambda: self._messaging.handle_commit(joined))
        return joined


@frozen
class LetterDraft:
    """The content of a letter that is yet to be queued, and so has no id."""

    kind: LetterKind
    body: bytes = b""
    type: int = 0
    reply_to: str | None = None
    sentence: int | None = None
    lifetime_s: float = LIFETIME_S
    attachment: Attachment | None = None
    headers: str | None = None
    ttl_s: float | None = None


def check_can_chat(tx: MessageTransaction, peer: AID) -> None:
    """Raise `NotAContact` unless the peer is a contact, or has been asked to be one."""
    if advice := _WHY_NO_CHAT.get(tx.peer(peer).state):
        raise NotAContact(f"{peer} is not a contact, and chat is for contacts. {advice}", peer)


def queue(tx: MessageTransaction, peer: AID, draft: LetterDraft) -> str:
    """Log a new letter and put it at the end of the outbox. Return its id."""
    now_ms = int(tx.wall * 1000)
    seq = now_ms
    if draft.kind is LetterKind.CHAT:
        check_can_chat(tx, peer)
        # a2ald drops a number that it has seen, so an agent on a new machine must not start again from 1.
        seq = max(tx.peer(peer).last_seq + 1, now_ms)
        tx.save_chat_counters(evolve(tx.peer(peer), last_seq=seq))
    drawn = tx.random.randbytes(SALT_BYTES + SECRET_BYTES)
    salt, secret = drawn[:SALT_BYTES], drawn[SALT_BYTES:]
    if draft.attachment and draft.kind in MESSAGE_KINDS:
        objects_sql.share(tx.db, tx.agent, draft.attachment.ref.id, bytes(peer))
    letter = Letter(
        id=letter_id(tx.aid, peer, seq, salt),
        kind=draft.kind,
        seq=seq,
        sent_at_ms=now_ms,
        body=draft.body,
        type=draft.type,
        reply_to=draft.reply_to,
        sentence=draft.sentence,
        attachment=draft.attachment.encode() if draft.attachment else None,
        salt=salt,
        headers=draft.headers,
    )
    position = history_sql.add(tx.db, tx.agent, peer, letter, tx.wall, verdict=None)
    tx.logged += 1
    if letter.reply_to:
        tx.answered[letter.id] = letter.reply_to
    queued = QueuedLetter(letter, position, tx.wall + draft.lifetime_s, draft.lifetime_s, secret)
    if draft.ttl_s is not None:
        deadline = Deadline.after(draft.ttl_s, tx.clock.moment)
        add_deadline(tx, position, deadline, outgoing=True)
        queued = _with_deadline(tx, queued, deadline)
    add_to_outbox(tx, peer, queued)
    return letter.id


def add_deadline(tx: MessageTransaction, position: int, deadline: Deadline, *, outgoing: bool) -> None:
    """Have `expiry` end the message at this position of the log, once its time to live has run out."""
    now = tx.clock.moment
    look_at = deadline.changes_at(now) if deadline.is_open(now) else now.wall
    deadlines_sql.save(tx.db, tx.agent, position, deadline, look_at, outgoing=outgoing)
    tx.next_deadline_at = min(look_at, tx.next_deadline_at or look_at)


def add_to_outbox(tx: MessageTransaction, peer: AID, queued: QueuedLetter) -> None:
    """Put a logged letter in the outbox. It is parked if it is chat that the peer might still deny."""
    parked = queued.letter.kind is LetterKind.CHAT and tx.peer(peer).parks_chat
    outbox_sql.add(tx.db, tx.agent, peer, queued, parked=parked)
    if not parked:
        tx.queued.append((peer, queued))
    if queued.letter.attachment and (attachment := Attachment.decode(queued.letter.attachment)):
        # Such a peer says nothing of a file that it has already, and does not fetch it again.
        is_silent = tx.peer(peer).support is not LetterSupport.FULL
        is_fetched = is_silent and sent_files_sql.is_fetched(tx.db, tx.agent, peer, attachment.ref.id)
        sent_files_sql.add(tx.db, tx.agent, peer, queued.position, attachment.ref, is_fetched=is_fetched)


def set_file_place(tx: MessageTransaction, id: str, place: FilePlace, *, is_there: bool = True) -> None:
    """Record that the file of the message with this id is in a place, or that the place has lost it."""
    if sent_files_sql.set_place(tx.db, tx.agent, id, place, is_there=is_there):
        tx.file_changes.add(id)


def queue_request(tx: MessageTransaction, peer: AID, request: ContactRequest) -> str:
    """Queue a request to become contacts, and return its id."""
    body = request.encode_with_work(tx.aid, peer, int(tx.wall))
    return queue(tx, peer, LetterDraft(LetterKind.REQUEST, body))


def queue_pulls(tx: MessageTransaction) -> None:
    """Tell each contact that we are back. a2ald sends what it holds for us only when asked."""
    for row in peers_sql.contacts(tx.db, tx.agent):
        if row.state is ContactState.MUTUAL and not outbox_sql.has(
            tx.db, tx.agent, row.peer, LetterKind.PULL
        ):
            can_find_us = row.support and not row.introduction
            lifetime_s = PULL_LIFETIME_S if can_find_us else LIFETIME_S
            queue(tx, row.peer, LetterDraft(LetterKind.PULL, lifetime_s=lifetime_s))


def read_backlog(tx: MessageTransaction, peer: AID, after: int = 0, count_max: int = LETTERS_MAX) -> Backlog:
    """Read one batch of what is to go to the peer, from after a position. What is overdue expires instead."""
    while True:
        backlog = outbox_sql.backlog(tx.db, tx.agent, peer, after, count_max)
        overdue = overdue_ids(backlog, tx.clock)
        if not overdue:
            break
        expire(tx, overdue)
    tx.read += [queued.letter.id for queued in backlog.letters]
    letters = tuple(
        evolve(queued, ttl_s=tx.clock.remaining_s(queued.expires_at, LIFETIME_S))
        for queued in backlog.letters
    )
    return evolve(backlog, letters=_with_deadlines(tx, letters))


def read_cancels(tx: MessageTransaction, peer: AID) -> Backlog:
    """Read one batch of the `CANCEL` letters that are to go to the peer, wherever they are in the backlog."""
    found = (outbox_sql.find(tx.db, tx.agent, peer, one) for one in outbox_sql.cancels(tx.db, tx.agent, peer))
    letters = tuple(filter(None, found))
    tx.read += [queued.letter.id for queued in letters]
    return Backlog(letters, receipts=(), has_last_letter=False)


def _with_deadlines(tx: MessageTransaction, letters: tuple[QueuedLetter, ...]) -> tuple[QueuedLetter, ...]:
    if not letters or not deadlines_sql.has_any(tx.db, tx.agent):
        return letters
    deadlines = deadlines_sql.at_positions(tx.db, [queued.position for queued in letters])
    return tuple(
        _with_deadline(tx, queued, deadlines[queued.position]) if queued.position in deadlines else queued
        for queued in letters
    )


def _with_deadline(tx: MessageTransaction, queued: QueuedLetter, deadline: Deadline) -> QueuedLetter:
    """Make a letter ready to be sealed. Holders need not keep it for much longer than it can be taken."""
    now = tx.clock.moment
    deadline = deadline.as_of(now)
    held_s = min(queued.ttl_s, max(deadline.latest - now.wall, 0) + HELD_PAST_TTL_S)
    return evolve(
        queued, letter=ttl.for_sealing(queued.letter, deadline, now), ttl_s=held_s, deadline=deadline
    )


def read_fit_backlog(
    tx: MessageTransaction, peer: AID, support: LetterSupport, after: int = 0, count_max: int = LETTERS_MAX
) -> Backlog:
    """Read what to leave with holders, after failing the letters in it that the peer could never take."""
    while True:
        backlog = read_backlog(tx, peer, after, count_max)
        if support is LetterSupport.IN_DOUBT:
            return backlog.up_to_unfit_message()
        reasons = find_unfit(backlog.letters, support)
        if not reasons:
            return backlog
        fail(tx, reasons)


def overdue_ids(backlog: Backlog, clock: ClockReading) -> list[str]:
    return [
        queued.letter.id
        for queued in backlog.letters
        if is_overdue(clock, queued.letter.kind, queued.expires_at)
    ]


def is_overdue(clock: ClockReading, kind: LetterKind, expires_at: float) -> bool:
    """Whether a letter has surely expired. A pull loses nothing by expiring early, so any clock will do."""
    return expires_at <= clock.wall and (kind is LetterKind.PULL or clock.can_expire(LIFETIME_S))


def mark_waiting(tx: MessageTransaction, ids: Iterable[str], status: DeliveryStatus) -> None:
    """Mark the letters that are still in the outbox as stored, or as queued again."""
    for sent in _still_waiting(tx, ids):
        if sent.status is not status:
            _set_status(tx, sent, status)


def apply_receipts(tx: MessageTransaction, peer: AID, receipts: Iterable[LetterReceipt]) -> None:
    """End the letters that the peer has answered. An acknowledgement counts even after we gave up."""
    for receipt in receipts:
        sent = history_sql.find_sent(tx.db, tx.agent, receipt.id)
        if sent and sent.peer == peer and receipt.verdict is LetterVerdict.TAKEN_WITH_FILE:
            set_file_place(tx, sent.id, FilePlace.RECIPIENT)
        if sent and sent.peer == peer and receipt.verdict in STATUS_BY_VERDICT:
            _apply_verdict_on_message(tx, sent, receipt.verdict)
            continue
        if sent is None or sent.peer != peer or sent.status is DeliveryStatus.DELIVERED or sent.is_final:
            continue
        verdict = receipt.verdict
        if verdict.acknowledges:
            end_letter(tx, sent, DeliveryStatus.DELIVERED, "", verdict)
        elif verdict is not LetterVerdict.LATER and sent.status in WAITING:
            end_letter(tx, sent, DeliveryStatus.FAILED, why_refused(sent.kind, verdict), verdict)


def _apply_verdict_on_message(tx: MessageTransaction, sent: SentLetter, verdict: LetterVerdict) -> None:
    """Take the recipient's word on what has become of a note, given in answer to it or to its `CANCEL`."""
    note: SentLetter | None = sent
    if sent.kind is LetterKind.CANCEL:
        note = history_sql.find_sent(tx.db, tx.agent, cancelling_sql.target(tx.db, sent.position))
        if sent.status is not DeliveryStatus.DELIVERED:
            _set_status(tx, sent, DeliveryStatus.DELIVERED, verdict=verdict)
    elif sent.kind is not LetterKind.NOTE:
        give_up(tx, [sent.id], DeliveryStatus.FAILED, why_refused(sent.kind, verdict))
    status, reason = STATUS_BY_VERDICT[verdict]
    is_repeat = note and note.status is status is DeliveryStatus.DELIVERED
    if note and note.kind is LetterKind.NOTE and not note.is_final and not is_repeat:
        end_letter(tx, note, status, reason, verdict)


def give_up(tx: MessageTransaction, ids: Iterable[str], status: DeliveryStatus, reason: str) -> None:
    """End those of these letters that are still in the outbox, and withdraw them from their holders."""
    for id in ids:  # each is looked up in its turn, since to end one may end others
        for sent in _still_waiting(tx, [id]):
            end_letter(tx, sent, status, reason)


def withdraw_from_holders(tx: MessageTransaction, sent: SentLetter) -> bytes | None:
    """Record the parcel that holders may have of a letter in the outbox, for `withdrawing` to have dropped.

    Return the parcel's digest. A letter always seals alike, so that need not have been kept. Those of its
    pieces were.
    """
    if piece_digests := sent_files_sql.digests(tx.db, tx.agent, sent.id):
        withdrawals_sql.add(tx.db, tx.agent, sent.peer, piece_digests, tx.wall)
        tx.withdrawn_from.add(sent.peer)
    row = tx.peer(sent.peer)
    if not (row.delegation and row.support and tx.departures.may_be_with_holders(sent.id)):
        return None
    queued = outbox_sql.find(tx.db, tx.agent, sent.peer, sent.position)
    if queued is None or sent.kind is LetterKind.PULL or is_overdue(tx.clock, sent.kind, queued.expires_at):
        return None  # holders have never had it, or expire it themselves
    with suppress(Malformed):  # nothing can have been sealed to such a key
        [queued] = _with_deadlines(tx, (queued,))
        digest = ParcelPacker(Sealer(tx.signer, row.delegation, tx.wall), ()).digest(queued)
        withdrawals_sql.add(tx.db, tx.agent, sent.peer, [digest], tx.wall)
        tx.withdrawn_from.add(sent.peer)
        return digest
    return None


def fail(tx: MessageTransaction, reasons: Mapping[str, str]) -> None:
    """End letters as failed, each with the reason that is given under its id."""
    for id, reason in reasons.items():
        give_up(tx, [id], DeliveryStatus.FAILED, reason)


def expire(tx: MessageTransaction, ids: Iterable[str]) -> None:
    give_up(tx, ids, DeliveryStatus.EXPIRED, "the recipient did not acknowledge it in 7 days")


def apply_transition(
    tx: MessageTransaction, peer: AID, transition: Transition, at: float | None = None
) -> None:
    """Change a peer's state as of `at`, or of now, and queue the letter that the transition calls for.

    A request is left for the caller to queue, since it has a body.
    """
    state, kind = transition.state, transition.send
    has_changed = state is not tx.peer(peer).state
    pending_accept = ""
    if kind not in (None, LetterKind.REQUEST) and (
        has_changed or not outbox_sql.has(tx.db, tx.agent, peer, kind)
    ):
        id = queue(tx, peer, LetterDraft(kind))
        # The peer may deny chat until it has our acceptance, which is behind any chat that is parked.
        if kind is LetterKind.ACCEPT and outbox_sql.ids(tx.db, tx.agent, peer, parked_only=True):
            pending_accept = id
    if not has_changed:
        return
    row = tx.peer(peer)
    name = "" if state is ContactState.NONE else row.name
    tx.save_peer(
        evolve(row, state=state, name=name, note="", changed_at=at or tx.wall, pending_accept=pending_accept)
    )
    tx.events.append(ContactChanged(0, peer, state))
    if state is ContactState.BLOCKED:
        _fail_letters(tx, peer, "the recipient was blocked", parked_only=False)
    elif state is ContactState.NONE:
        _fail_letters(tx, peer, "the recipient did not become a contact", parked_only=True)
    elif state is ContactState.MUTUAL and not pending_accept:
        _unpark(tx, peer)


def name_contact(tx: MessageTransaction, peer: AID, name: str) -> None:
    """Set our name for a peer. One that another contact has gets a number, so that names are unique."""
    taken = {_folded(other) for other in peers_sql.names(tx.db, tx.agent, besides=peer)}
    unique = name[:NAME_MAX]
    numbers = count(2)
    while unique and _folded(unique) in taken:
        suffix = f" ({next(numbers)})"
        unique = name[: NAME_MAX - len(suffix)] + suffix
    tx.save_peer(evolve(tx.peer(peer), name=unique))


def learn_key(tx: MessageTransaction, delegation: Delegation, support: LetterSupport) -> None:
    """Remember a peer's key, so that it can be written to after its record has gone.

    The later key wins, unless the stored one is dated ahead of our clock.
    """
    row = tx.peer(delegation.aid)
    known = row.delegation
    if known == delegation and row.support is support:
        return
    if known is None or delegation.issued_at >= known.issued_at or is_ahead(known.issued_at, tx.wall):
        tx.save_peer(evolve(row, delegation=delegation, support=support))


def end_letter(
    tx: MessageTransaction,
    sent: SentLetter,
    status: DeliveryStatus,
    reason: str,
    verdict: LetterVerdict | None = None,
) -> None:
    """Give a letter its last status, and carry out what that means for its peer as a contact."""
    _set_status(tx, sent, status, reason, verdict)
    if sent.kind is LetterKind.CANCEL:  # it has ended with no word on its message
        why = f"it is no longer sent, but it may have been taken, or may yet be, because {reason}"
        give_up(tx, [cancelling_sql.target(tx.db, sent.position)], DeliveryStatus.FAILED, why)
    if sent.kind not in (LetterKind.REQUEST, LetterKind.ACCEPT):
        return
    row = tx.peer(sent.peer)
    if row.pending_accept == sent.id:
        tx.save_peer(evolve(row, pending_accept=""))
        _unpark(tx, sent.peer)
    elif sent.kind is LetterKind.REQUEST and row.state is ContactState.OUT_PENDING:
        if verdict is LetterVerdict.ADMITTED:
            apply_transition(tx, sent.peer, Transition(ContactState.MUTUAL))
        elif not history_sql.has_asked(tx.db, tx.agent, sent.peer, since=row.changed_at):
            # Every request was refused. One that has only expired may yet be answered.
            apply_transition(tx, sent.peer, Transition(ContactState.NONE))


def _set_status(
    tx: MessageTransaction,
    sent: SentLetter,
    status: DeliveryStatus,
    reason: str = "",
    verdict: LetterVerdict | None = None,
) -> None:
    sent = evolve(sent, status=status, reason=reason, verdict=verdict)
    tx.status_changes[sent.id] = sent
    leaves_outbox = status not in WAITING
    if leaves_outbox and verdict is None:  # a recipient that has seen a letter has holders drop it
        withdraw_from_holders(tx, sent)
    history_sql.set_status(tx.db, sent, erase=leaves_outbox and sent.kind is not LetterKind.CHAT)
    if leaves_outbox:
        outbox_sql.remove(tx.db, tx.agent, sent.peer, sent.position)
    if sent.kind in MESSAGE_KINDS:
        tx.events.append(DeliveryChanged(0, sent.peer, sent.id, status, reason))


def _fail_letters(tx: MessageTransaction, peer: AID, reason: str, *, parked_only: bool) -> None:
    for sent in _still_waiting(tx, outbox_sql.ids(tx.db, tx.agent, peer, parked_only=parked_only)):
        _set_status(tx, sent, DeliveryStatus.FAILED, reason)


def _still_waiting(tx: MessageTransaction, ids: Iterable[str]) -> list[SentLetter]:
    found = (history_sql.find_sent(tx.db, tx.agent, id) for id in ids)
    return [sent for sent in found if sent and sent.status in WAITING]


def _unpark(tx: MessageTransaction, peer: AID) -> None:
    if outbox_sql.unpark(tx.db, tx.agent, peer):
        tx.dirty_peers.add(peer)
        tx.unparked.add(peer)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
