"""Telling a sender that no consumer will finish its message, and taking such word from a recipient."""

from a2al._runtime.messages import history_sql, transactions
from a2al._runtime.messages.transactions import LetterDraft, MessageTransaction
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.letters import MESSAGE_KINDS, Letter, LetterKind, LetterSupport, LetterVerdict
from a2al.core.messages.outcomes import STATUSES, Outcome


def report_outcome(
    tx: MessageTransaction, peer: AID, message_id: str, status: DeliveryStatus, reason: str
) -> None:
    """Queue a letter that tells a peer that its message is dead or has expired, if the peer can read one.

    The reason completes a sentence for that peer's user, so it must give away nothing private.
    """
    assert status in STATUSES
    row = tx.peer(peer)
    if row.support is LetterSupport.FULL and row.state is not ContactState.BLOCKED:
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
