"""What an agent's rooms do with its messages: queueing, withdrawing and receiving letters of entries."""

from collections.abc import Callable, Iterable
from functools import partial

from a2al._db.vacuum import erase_traces
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import inbox_sql, transactions
from a2al._runtime.messages.messaging import Messaging
from a2al._runtime.messages.receiving import Arrival
from a2al._runtime.messages.sending import DeliveryNetwork
from a2al._runtime.messages.transactions import LetterDraft, MessageTransaction
from a2al._runtime.rooms import entry_files, kept_sql
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.messages import intake
from a2al.core.messages.contacts import ContactState
from a2al.core.messages.delivery import DeliveryStatus
from a2al.core.messages.intake import IntakeFacts
from a2al.core.messages.letters import Letter, LetterKind, LetterSupport, LetterVerdict
from a2al.core.objects.refs import Attachment
from a2al.core.rooms import letters
from a2al.core.rooms.entries import SignedEntry
from a2al.core.rooms.letters import EntriesLetter, KeptEntry

KEPT_S = 30 * 24 * 3600  # a letter whose entries no replica has taken
RETRACTIONS_TRIED_MAX = 4  # on one kept entry; only its author's fits, and anyone can sign others


class RoomMail:
    """The one place where an agent's rooms meet its messages.

    Attributes:
        messaging: The agent's messages.
        network: The parts of the node that letters travel by.
        on_kept: It is called with a room's id, once a letter for that room is on disk.
    """

    def __init__(self, messaging: Messaging, network: DeliveryNetwork) -> None:
        self.messaging = messaging
        self.network = network
        self.on_kept: Callable[[bytes], None] = lambda room: None
        self._agent_context = messaging.store.agent_context
        messaging.inbound.receive_entries = self._receive
        messaging.sweeper.steps += [_expire_kept, entry_files.sweep]

    def new_letter(self, room: bytes) -> EntriesLetter:
        return EntriesLetter(room, forgets=self._agent_context.is_portable)

    def withdraw(self, tx: Transaction, ids: Iterable[str]) -> None:
        """Take letters out of the outbox, erase them, and have their holders drop them."""
        if ids := list(ids):
            joined = self.messaging.store.join(tx)
            transactions.give_up(joined, ids, DeliveryStatus.FAILED, "it was withdrawn")

    def _receive(
        self, tx: MessageTransaction, arrival: Arrival, letter: Letter, denied: bool
    ) -> LetterVerdict:
        """Keep a letter of entries for its room's `EntryCollector`, which alone can verify them."""
        if letter.piece:
            return entry_files.receive_piece(tx, arrival.sender.aid, letter, denied=denied)
        try:
            content = EntriesLetter.decode(letter.body)
        except Malformed:
            return LetterVerdict.DENIED
        sender = arrival.sender.aid
        row = tx.peer(sender)
        route = None if row.state is ContactState.MUTUAL else arrival.route
        usage = inbox_sql.usage(tx.db, tx.agent, sender, route)
        facts = IntakeFacts(row.state, row.changed_at, denied, usage, arrival.route)
        size = intake.charge(letter.body)
        has_joined = kept_sql.has_replica(tx.db, tx.agent, content.room)
        verdict = intake.judge_entries(facts, size, has_joined=has_joined)
        if verdict is not LetterVerdict.TAKEN:
            return verdict
        entries = letters.index(content, verifies_retractions=not has_joined)
        kept_sql.add(tx.db, tx.agent, bytes(sender), content, entries, size=size, route=route, wall=tx.wall)
        if not has_joined:
            self._erase_retracted(tx, content.room, entries)
        tx.after_commit(partial(self.on_kept, content.room))
        return LetterVerdict.NOT_KEPT if tx.is_portable else verdict

    def _erase_retracted(self, tx: MessageTransaction, room: bytes, entries: Iterable[KeptEntry]) -> None:
        """Erase what these entries retract, and those of them that were retracted before they came."""
        for id in dict.fromkeys(entry.retracts or entry.id for entry in entries if entry.id):
            retractions = kept_sql.retractions_of(tx.db, tx.agent, room, id, RETRACTIONS_TRIED_MAX)
            wire = kept_sql.copy_of(tx.db, tx.agent, room, id) if retractions else None
            if wire is None:
                continue
            for retraction in retractions:
                if tombstone := letters.erased(wire, retraction, self._agent_context.signer):
                    kept_sql.erase(tx.db, tx.agent, room, id, tombstone)
                    erase_traces(tx.db, wire)
                    if ref := SignedEntry.decode(wire).content.ref:
                        entry_files.erase(tx.transaction, room, ref.hex())
                    break


def may_take_letters(tx: MessageTransaction, member: bytes) -> bool:
    """Whether a member takes letters of entries, or has yet to show what it runs."""
    row = tx.peer(AID(member))
    return not row.delegation or row.support is LetterSupport.FULL


def queue_letter(
    tx: MessageTransaction, member: bytes, body: bytes, attachment: Attachment | None = None
) -> str:
    """Put an encoded letter of entries in the outbox, and return its id."""
    return transactions.queue(tx, AID(member), LetterDraft(LetterKind.ENTRIES, body, attachment=attachment))


def _expire_kept(tx: MessageTransaction) -> None:
    kept_sql.expire(tx.db, tx.agent, tx.clock.cutoff(KEPT_S))
