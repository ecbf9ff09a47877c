"""Inside a transaction: moving a peer in the roster, and ending letters. Each can lead to the other."""

import unicodedata
from collections.abc import Iterable
from itertools import count

from attrs import evolve

from a2al._runtime.agent_store import Transaction
from a2al._runtime.clock import ClockReading
from a2al._runtime.messages import history_sql, outbox_sql, peers_sql
from a2al._runtime.messages.history_sql import Sent
from a2al._runtime.messages.tx_outbox import Draft, queue, set_status, still_waiting
from a2al.core.events import ContactChanged
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation, is_ahead
from a2al.core.messages.delivery import WAITING, Backlog, DeliveryStatus, why_refused
from a2al.core.messages.invites import NAME_MAX
from a2al.core.messages.letters import LETTERS_MAX, LIFETIME_S, Kind, Receipt, Verdict
from a2al.core.messages.roster import ContactState, Move


def make_move(change: Transaction, peer: AID, move: Move, at: float | None = None) -> None:
    """Change the peer's state, and send what the move says, unless that is a request, which has a body."""
    before, awaits = change.correspondent(peer).state, ""
    if move.send not in (None, Kind.REQUEST) and (
        move.state is not before or not outbox_sql.has(change.db, change.agent, peer, move.send)
    ):
        id = queue(change, peer, Draft(move.send))
        # The peer may deny chat until it has our acceptance, which is behind any chat that is parked.
        if move.send is Kind.ACCEPT and outbox_sql.ids(change.db, change.agent, peer, parked_only=True):
            awaits = id
    if move.state is before:
        return
    one = change.correspondent(peer)
    name = "" if move.state is ContactState.NONE else one.name
    change.save(
        evolve(one, state=move.state, name=name, note="", changed_at=at or change.wall, awaits=awaits)
    )
    change.events.append(ContactChanged(0, peer, move.state))
    if move.state in (ContactState.NONE, ContactState.BLOCKED):
        blocked = move.state is ContactState.BLOCKED
        reason = "the recipient was blocked" if blocked else "the recipient did not become a contact"
        for sent in still_waiting(
            change, outbox_sql.ids(change.db, change.agent, peer, parked_only=not blocked)
        ):
            set_status(change, sent, DeliveryStatus.FAILED, reason)
    elif move.state is ContactState.MUTUAL and not awaits:
        _unpark(change, peer)


def name_contact(change: Transaction, peer: AID, name: str) -> None:
    """A name that another contact has gets a number, so that a name picks out one contact."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFKC", name).casefold()

    suffixes = (f" ({number})" if number > 1 else "" for number in count(1))
    names = (name[: NAME_MAX - len(suffix)] + suffix for suffix in suffixes)
    taken = set(map(folded, peers_sql.names(change.db, change.agent, besides=peer)))
    free = name and next(name for name in names if folded(name) not in taken)
    change.save(evolve(change.correspondent(peer), name=free))


def learn_key(change: Transaction, grant: Delegation, *, takes_letters: bool) -> None:
    """Remember the peer's key, so that it can be written to after its record has gone."""
    one = change.correspondent(grant.aid)
    if (
        one.grant is None
        or grant.issued_at >= one.grant.issued_at
        or is_ahead(one.grant.issued_at, change.wall)
    ):
        change.save(evolve(one, grant=grant, takes_letters=takes_letters))


def settle(change: Transaction, peer: AID, receipts: Iterable[Receipt]) -> None:
    """Take the peer's word on letters that we sent it, even on one that we had given up."""
    for receipt in receipts:
        sent, verdict = history_sql.find_sent(change.db, change.agent, receipt.id), receipt.verdict
        if sent is None or sent.peer != peer or sent.status is DeliveryStatus.DELIVERED:
            continue
        if verdict.acknowledges:
            end(change, sent, DeliveryStatus.DELIVERED, "", verdict)
        elif verdict is not Verdict.LATER and sent.status in WAITING:
            end(change, sent, DeliveryStatus.FAILED, why_refused(sent.kind, verdict), verdict)


def give_up(change: Transaction, ids: Iterable[str], status: DeliveryStatus, reason: str) -> None:
    for id in ids:  # one at a time, since to end one may end others
        for sent in still_waiting(change, [id]):
            end(change, sent, status, reason)


def is_overdue(reading: ClockReading, kind: Kind, expires_at: float) -> bool:
    """A pull loses nothing by expiring early, so any clock will do for it."""
    return expires_at <= reading.wall and (kind is Kind.PULL or reading.can_expire(LIFETIME_S))


def expire(change: Transaction, ids: Iterable[str]) -> None:
    give_up(change, ids, DeliveryStatus.EXPIRED, "the recipient did not acknowledge it in 7 days")


def read_backlog(change: Transaction, peer: AID, after: int = 0, count_max: int = LETTERS_MAX) -> Backlog:
    """One batch of what is to go to the peer, from after a position. What is overdue expires instead."""
    while True:
        backlog = outbox_sql.backlog(change.db, change.agent, peer, after, count_max)
        overdue = [
            q.letter.id for q in backlog.letters if is_overdue(change.clock, q.letter.kind, q.expires_at)
        ]
        if not overdue:
            letters = (
                evolve(queued, ttl_s=change.clock.remaining_s(queued.expires_at, LIFETIME_S))
                for queued in backlog.letters
            )
            return evolve(backlog, letters=tuple(letters))
        expire(change, overdue)


def end(
    change: Transaction, sent: Sent, status: DeliveryStatus, reason: str, verdict: Verdict | None = None
) -> None:
    set_status(change, sent, status, reason, verdict)
    if sent.kind not in (Kind.REQUEST, Kind.ACCEPT):
        return
    one = change.correspondent(peer := sent.peer)
    if one.awaits == sent.id:
        change.save(evolve(one, awaits=""))
        _unpark(change, peer)
    elif sent.kind is Kind.REQUEST and one.state is ContactState.OUT_PENDING:
        if verdict is Verdict.ADMITTED:
            make_move(change, peer, Move(ContactState.MUTUAL))
        elif not history_sql.has_asked(change.db, change.agent, peer, since=one.changed_at):
            make_move(change, peer, Move(ContactState.NONE))  # one that has only expired may yet be answered


def _unpark(change: Transaction, peer: AID) -> None:
    if outbox_sql.unpark(change.db, change.agent, peer):
        change.stirred.add(peer)
        change.unparked.add(peer)
