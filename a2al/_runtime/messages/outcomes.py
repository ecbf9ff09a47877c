"""Telling a sender that no consumer will finish its message, and taking such word from a recipient."""

from a2al._runtime.messages import history_sql, outbox_sql, transactions
from a2al._runtime.messages.transactions import LetterDraft, MessageTransaction
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import MESSAGE_KINDS, Letter, LetterKind, LetterVerdict
from a2al.core.messages.outcomes import STATUSES, Outcome

# A note that expires frees its space in the inbox, so nothing else bounds what a sender can make us queue.
WAITING_PER_PEER_MAX = 20_000
WAITING_MAX = 100_000  # beyond which only contacts are told


def report_outcome(
    tx: MessageTransaction, peer: AID, message_id: str, status: DeliveryStatus, reason: str
) -> None:
    """Queue a letter that tells a peer that its message is dead or has expired.

    One is queued even for a peer that last ran release 0.1.0, which may have been upgraded since. The reason
    completes a sentence for that peer's user, so it must give away nothing private.
    """
    assert status in STATUSES
    row = tx.peer(peer)
    if row.support and row.state is not ContactState.BLOCKED and _try_count(tx, peer):
        body = Outcome(status, reason).encode()
        transactions.queue(tx, peer, LetterDraft(LetterKind.OUTCOME, body, reply_to=message_id))


def receive_outcome(tx: MessageTransaction, peer: AID, letter: Letter) -> LetterVerdict:
    """Give a message the status that its recipient reports. A repeat changes nothing, so none is logged."""
    try:
        outcome = Outcome.decode(letter.body)
    except Malformed:
        return LetterVerdict.DENIED
    sent = history_sql.find_sent(tx.db, tx.agent, letter.reply_to or "")
    if sent and sent.peer == peer and sent.kind in MESSAGE_KINDS and not sent.is_final:
        verdict = LetterVerdict.EXPIRED if outcome.status is DeliveryStatus.EXPIRED else LetterVerdict.TAKEN
        transactions.end_letter(tx, sent, outcome.status, outcome.reason, verdict)
    return LetterVerdict.TAKEN


def _try_count(tx: MessageTransaction, peer: AID) -> bool:
    """Count one more outcome as waiting for the peer, unless too many do."""
    counts = tx.outcome_counts
    for whose in (peer, None):
        if whose not in counts:
            counts[whose] = outbox_sql.count_outcomes(tx.db, tx.agent, whose)
    is_contact = tx.peer(peer).state is ContactState.MUTUAL
    if counts[peer] >= WAITING_PER_PEER_MAX or (counts[None] >= WAITING_MAX and not is_contact):
        return False
    counts[peer] += 1
    counts[None] += 1
    return True
