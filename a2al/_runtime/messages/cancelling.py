"""Cancelling a message: what its sender does, and how its recipient answers.

The sender stops sending it, withdraws it from its holders, and queues a `CANCEL` letter. The verdict on that
letter gives the message its last status, in `transactions.apply_receipts`. The recipient's word is not needed
for a note that has never left, or that named mailboxes have dropped unread (see `withdrawing`).
"""

import anyio.lowlevel

from a2al._base.errors import NotCancelled
from a2al._runtime.messages import (
    cancelling_sql,
    history_sql,
    inbox_sql,
    outbox_sql,
    received_files,
    transactions,
)
from a2al._runtime.messages.history_sql import SentLetter
from a2al._runtime.messages.transactions import LetterDraft, MessageStore, MessageTransaction
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.cancelling import CANCELLED_REASON, CancelRequest
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.delivery import GIVEN_UP, WAITING, DeliveryStatus
from a2al.core.messages.departures import Recall
from a2al.core.messages.letters import Letter, LetterKind, LetterVerdict
from a2al.core.messages.routes import Route

MARKS_PER_SENDER_MAX = 50_000  # for a contact, or for the strangers of one origin
STRANGERS_MARKS_MAX = 200_000


async def cancel(store: MessageStore, id: str) -> SentLetter | None:
    """Do what `Delivery.cancel` documents. Return the message as it is then, if there is a record of it."""

    def work(tx: MessageTransaction) -> SentLetter | None:
        sent = history_sql.find_sent(tx.db, tx.agent, id)
        if sent is None or sent.kind is not LetterKind.NOTE or sent.status in GIVEN_UP:
            return sent
        if has_never_left:
            transactions.give_up(tx, [id], DeliveryStatus.CANCELLED, CANCELLED_REASON)
        else:
            _ask_recipient(tx, sent)
        return tx.status_changes.get(id, sent)

    store.check_open()
    await anyio.lowlevel.checkpoint_if_cancelled()
    store.departures.pause(id)
    has_never_left = not store.departures.destinations(id)
    return await store.submit(work, then=lambda job: store.departures.resume(id), on_loop=True).wait()


def find_request(tx: MessageTransaction, id: str) -> SentLetter | None:
    """The last letter that asks the recipient to cancel this message."""
    request_id = cancelling_sql.latest_request(tx.db, tx.agent, id)
    return history_sql.find_sent(tx.db, tx.agent, request_id) if request_id else None


def confirm(tx: MessageTransaction, id: str) -> None:
    """Make a note `cancelled` that is known to have reached nobody. Its recipient need no longer be asked."""
    sent = history_sql.find_sent(tx.db, tx.agent, id)
    if sent is None or sent.status not in WAITING:
        return
    transactions.end_letter(tx, sent, DeliveryStatus.CANCELLED, CANCELLED_REASON, LetterVerdict.CANCELLED)
    if request := find_request(tx, id):
        transactions.give_up(tx, [request.id], DeliveryStatus.CANCELLED, CANCELLED_REASON)


def not_cancelled_error(sent: SentLetter, request: SentLetter | None) -> NotCancelled:
    """The error for a message that will never be `cancelled`, once any request for that has ended."""
    if request and request.verdict is LetterVerdict.TOO_LATE:
        reason = "it was too late, since a consumer had taken it"
    elif sent.status is DeliveryStatus.DELIVERED and request:
        reason = request.reason
    else:
        reason = sent.reason
    message = f"The message to {sent.peer} is not cancelled: {reason}. Its status is `{sent.status}`."
    return NotCancelled(message, sent.peer, reason)


def receive_cancel(
    tx: MessageTransaction, peer: AID, letter: Letter, route: Route, *, denied: bool
) -> LetterVerdict:
    """Cancel the message that a letter names. A repeat gets the same verdict, so the letter is not logged."""
    try:
        request = CancelRequest.decode(letter.body)
    except Malformed:
        return LetterVerdict.DENIED
    id = request.message_id(peer, tx.aid)
    earlier = history_sql.earlier_verdict(tx.db, tx.agent, id)
    may_have_had_it = tx.is_portable or cancelling_sql.is_restored(tx.db, tx.agent, id)
    verdict = LetterVerdict.DROPPED if may_have_had_it else LetterVerdict.CANCELLED
    if earlier is None:
        if request.was_delivered:
            return LetterVerdict.TOO_LATE
        is_refused = denied or tx.peer(peer).state is ContactState.BLOCKED
        return LetterVerdict.DENIED if is_refused or not mark(tx, peer, id, verdict, route) else verdict
    if not earlier.acknowledges:
        return earlier
    if not cancelling_sql.is_untouched(tx.db, tx.agent, id):
        return LetterVerdict.TOO_LATE
    cancelling_sql.set_verdict(tx.db, tx.agent, id, verdict)
    drop_note(tx, id)
    return verdict


def mark(tx: MessageTransaction, peer: AID, id: str, verdict: LetterVerdict, route: Route) -> bool:
    """Have each copy of a message get this verdict. Return False if its sender has made too many marks."""
    received_files.drop(tx, id)
    if tx.peer(peer).state is ContactState.MUTUAL or not route:
        limits = {str(peer): MARKS_PER_SENDER_MAX}
    else:
        limits = {route[0]: MARKS_PER_SENDER_MAX, "strangers": STRANGERS_MARKS_MAX}
    if any(cancelling_sql.count_marks(tx.db, tx.agent, name) >= limit for name, limit in limits.items()):
        return False
    tx.logged += 1
    letter = Letter(id, LetterKind.NOTE, seq=0, sent_at_ms=0)
    position = history_sql.add(tx.db, tx.agent, peer, letter, tx.wall, verdict)
    cancelling_sql.charge_mark(tx.db, tx.agent, limits, position)
    return True


def drop_note(tx: MessageTransaction, id: str) -> None:
    """Take a note out of the inbox that no consumer has finished."""
    cancelling_sql.forget_question(tx.db, tx.agent, id)
    inbox_sql.finish(tx.db, tx.agent, id, LetterKind.NOTE)
    received_files.drop(tx, id)
    tx.finished.append(id)
    tx.unwanted_files += history_sql.received_attachments(tx.db, tx.agent, id)


def _ask_recipient(tx: MessageTransaction, sent: SentLetter) -> None:
    request = find_request(tx, sent.id)
    if request and request.status not in GIVEN_UP:
        return
    if sent.status in WAITING:
        digest = transactions.withdraw_from_holders(tx, sent)
        if digest and (mailboxes := tx.departures.only_mailboxes(sent.id)):
            tx.recalls.append(Recall(sent.id, sent.peer, digest, mailboxes))
        outbox_sql.halt(tx.db, tx.agent, sent.peer, sent.position)
        tx.halted.append(sent)
    seq, salt = cancelling_sql.seq_and_salt(tx.db, sent.position)
    body = CancelRequest(seq, salt, was_delivered=sent.status is DeliveryStatus.DELIVERED).encode()
    transactions.queue(tx, sent.peer, LetterDraft(LetterKind.CANCEL, body, reply_to=sent.id))
