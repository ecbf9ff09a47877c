"""Importing an agent from a2ald, with its contacts, chat and notes, in one commit.

A running agent at once collects notes and answers its peers. So a new one starts only after that commit, or
it would take again the notes that were read in a2ald, and refuse its contacts' chat.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from sqlite3 import Connection

import anyio.lowlevel
from attrs import evolve, frozen

from a2al._runtime import events
from a2al._runtime.a2ald_import.files import AgentFiles, SavedContact, SavedLine, SavedNote, Tally
from a2al._runtime.agent_store import Transaction
from a2al._runtime.keys.identity import Identity
from a2al._runtime.messages import history_sql, receiving, transactions
from a2al._runtime.messages.history_sql import SentLetter
from a2al._runtime.messages.receiving import Arrival, WireForm
from a2al._runtime.messages.transactions import MessageTransaction
from a2al._runtime.node import Node
from a2al._runtime.objects import objects_sql
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.service.access import save_policy
from a2al.core.access import Policy
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.identity.keys import SigningKey
from a2al.core.messages import envelopes, notes
from a2al.core.messages.contacts import WAITING_MAX_S, ContactState, Transition
from a2al.core.messages.delivery import DeliveryStatus, QueuedLetter
from a2al.core.messages.departures import Departures
from a2al.core.messages.envelopes import ContactRequest
from a2al.core.messages.letters import (
    LIFETIME_S,
    SALT_BYTES,
    Batch,
    Letter,
    LetterKind,
    LetterSupport,
    LetterVerdict,
    letter_id,
)
from a2al.core.objects.refs import Attachment

_INBOX_FULL = "the inbox is full, so deal with what is in it and import again"


@frozen
class _VerifiedNote:
    """A saved note that has been verified and opened."""

    saved: SavedNote
    sender: Delegation
    letter: Letter


@frozen
class _SavedMessages:
    """What has been read of one agent's contacts, chat and notes."""

    contacts: list[SavedContact]
    chats: dict[AID, list[SavedLine]]
    notes: list[_VerifiedNote]


async def import_agent(node: Node, folder: Path, identity: Identity, policy: Policy) -> tuple[bool, Tally]:
    """Import one agent and its messages. Return whether it is new to the node, and what was imported.

    An agent that is here already keeps its key and rules, and gets only the history that it lacks.
    """
    unreadable = Tally()
    files = AgentFiles(folder, identity.aid, unreadable)
    with closing(node._services.environment.worker()) as worker:
        contacts = await worker.run(files.contacts)
        chats = await worker.run(files.chats)
        saved_notes = await worker.run(files.notes)
    keys = [identity.signer.key]
    if existing := node._registry.find(identity.aid):
        keys += existing._services.agent_context.keys
    opened = await _open_notes(node, identity.aid, keys, saved_notes, unreadable)
    async with node._services.key_manager.lock.take():
        existing = node._registry.find(identity.aid)  # it may have come or gone meanwhile
        work = partial(_add_messages, _SavedMessages(contacts, chats, opened), is_new=existing is None)
        if existing:
            tally = await existing._services.messaging.store.run(work)
        else:
            tally = await _add_agent(node, identity, policy, work)
    if not existing:
        await node.agent(str(identity.aid))  # which returns once it can be found
    return existing is None, unreadable + tally


async def _add_agent(
    node: Node, identity: Identity, policy: Policy, work: Callable[[MessageTransaction], Tally]
) -> Tally:
    """Add an agent that is named by its AID, in one commit with its rules and the work."""
    aid = identity.aid
    random = node._services.environment.random
    reading = node._services.clock.read()

    def write_data(db: Connection) -> Tally:
        save_policy(db, aid, Policy(), policy)
        # The agent has no store yet, and no running part to tell of the commit.
        tx = MessageTransaction(Transaction(db, aid, reading, random), identity._signer, Departures())
        tally = work(tx)
        events.add(db, tx.agent, tx.events, tx.wall)
        return tally

    return await node._registry.add_with_data(str(aid), identity.signer, write_data)


async def _open_notes(
    node: Node, aid: AID, keys: Sequence[SigningKey], saved_notes: Sequence[SavedNote], tally: Tally
) -> list[_VerifiedNote]:
    """Verify each note as of when it was sent, since one that a2ald has taken does not expire by waiting."""
    opened = []
    for saved in saved_notes:
        await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
        sent_at = min(saved.record.timestamp, node._services.environment.wall())
        try:
            sender = notes.verify(saved.record, node._services.verifier, sent_at)
            content = notes.open_note(saved.record, aid, keys)
            if content.support:
                raise Malformed("the note is not in a2ald's form")
        except Malformed as error:
            if not saved.is_read:
                tally.leave("note", str(error))
        else:
            opened.append(_VerifiedNote(saved, sender, content.batch.letters[0]))
    return opened


def _add_messages(saved: _SavedMessages, tx: MessageTransaction, *, is_new: bool) -> Tally:
    tally = Tally()
    # Notes go before contacts, because a2ald's block does not refuse a peer's notes, and ours does.
    for note in saved.notes:
        if note.letter.kind is LetterKind.NOTE:
            _add_note(tx, note, tally, is_new=is_new)
    for contact in saved.contacts:
        _add_contact(tx, contact, tally)
    read_counts = {contact.peer: contact.read_count for contact in saved.contacts}
    for peer, lines in saved.chats.items():
        _add_chat(tx, peer, lines, read_counts.get(peer, 0), tally)
    # Chat and contact actions that came as notes go last, because they are judged by their sender's state.
    for note in saved.notes:
        if note.letter.kind is not LetterKind.NOTE:
            _add_note(tx, note, tally, is_new=is_new)
    if tally.added:
        transactions.queue_pulls(tx)
    return tally


def _add_note(tx: MessageTransaction, note: _VerifiedNote, tally: Tally, *, is_new: bool) -> None:
    """Receive an unread note. Of a read one only the id is kept, so that holders' copies are ignored."""
    letter = note.letter
    peer = note.sender.aid
    if history_sql.earlier_verdict(tx.db, tx.agent, letter.id):
        return
    if note.saved.is_read:
        if letter.kind is not LetterKind.CHAT:  # whose id the chat's own log gives
            history_sql.add(tx.db, tx.agent, peer, evolve(letter, body=b""), tx.wall, LetterVerdict.TAKEN)
    elif not is_new and note.saved.received_at < tx.wall - notes.AGE_MAX_S:
        tally.leave("note", "over 30 days old, so this agent may have had it and forgotten its id")
    else:
        verdict = _receive(tx, note.sender, letter, WireForm.NOTE)
        if verdict.acknowledges:
            # Chat and contact actions are not counted as notes. Adding 0 still has the pulls queued.
            tally.added["note"] += 1 if letter.kind is LetterKind.NOTE else 0
        elif verdict is LetterVerdict.LATER:
            tally.leave("note", _INBOX_FULL)
        else:
            tally.leave("note", "its sender is refused here")
    if tx.peer(peer).delegation is None:
        transactions.learn_key(tx, note.sender, LetterSupport.NONE)


def _add_contact(tx: MessageTransaction, saved: SavedContact, tally: Tally) -> None:
    """Add a contact, unless its state has been decided here. A request that waits yields to a2ald's block."""
    peer = saved.peer
    ours = tx.peer(peer)
    yields = ours.state is ContactState.IN_PENDING and saved.state is ContactState.BLOCKED
    if (ours.changed_at and not yields) or saved.state is ContactState.NONE:
        return
    if saved.state is ContactState.IN_PENDING and saved.since < tx.wall - WAITING_MAX_S:
        tally.leave("contact", "a request waits only 30 days")
        return
    transactions.apply_transition(tx, peer, Transition(saved.state), at=min(saved.since, tx.wall))
    if saved.state is ContactState.IN_PENDING:
        tx.save_peer(evolve(tx.peer(peer), note=saved.note))
    if saved.state is ContactState.OUT_PENDING:  # an acceptance that came while a2ald was stopped is lost
        transactions.queue_request(tx, peer, ContactRequest())
    tally.added["contact"] += 1


def _add_chat(
    tx: MessageTransaction, peer: AID, lines: list[SavedLine], read_count: int, tally: Tally
) -> None:
    """Add the lines that the history lacks. A contact's unread ones go to the inbox too."""
    before = tx.peer(peer)
    cursor = before.read_position
    kept = lines[-history_sql.HISTORY_MAX :]
    reason = f"a chat keeps only its latest {history_sql.HISTORY_MAX:,}"
    tally.leave("chat message", reason, len(lines) - len(kept))
    keyless_sender = Delegation(peer, b"", 0)  # the log has no keys, and only the AID is read
    for index, line in enumerate(kept):
        if _is_logged(tx, peer, line):
            continue
        is_read = line.number <= read_count
        if line.is_ours:
            _add_sent(tx, peer, line)
        elif is_read or before.state is not ContactState.MUTUAL:
            history_sql.add(tx.db, tx.agent, peer, line.letter, tx.wall, LetterVerdict.TAKEN)
        elif _receive(tx, keyless_sender, line.letter, WireForm.ENVELOPE) is LetterVerdict.LATER:
            tally.leave("chat message", _INBOX_FULL, len(kept) - index)
            break
        tally.added["chat message"] += 1
        if is_read and not before.unread:  # or the cursor would pass what came here before the import
            cursor = history_sql.last_position(tx.db, tx.agent, peer)
    unread = history_sql.count_received(tx.db, tx.agent, peer, cursor)
    tx.save_peer(evolve(tx.peer(peer), read_position=cursor, unread=unread))


def _is_logged(tx: MessageTransaction, peer: AID, line: SavedLine) -> bool:
    if not line.is_ours:
        return history_sql.earlier_verdict(tx.db, tx.agent, line.letter.id) is not None
    ids = line.letter.id, _sendable(tx, peer, line.letter).id  # an earlier import may have queued it
    return any(history_sql.find_sent(tx.db, tx.agent, id) for id in ids)


def _add_sent(tx: MessageTransaction, peer: AID, line: SavedLine) -> None:
    """Log a line of ours. An unsent one is queued under its old number, by which a2ald knows a repeat."""
    letter = _sendable(tx, peer, line.letter) if line.is_unsent else line.letter
    position = history_sql.add(tx.db, tx.agent, peer, letter, tx.wall, verdict=None)
    row = tx.peer(peer)
    tx.save_peer(evolve(row, last_seq=max(row.last_seq, letter.seq)))
    may_chat = row.state in (ContactState.MUTUAL, ContactState.OUT_PENDING)
    attachment = Attachment.decode(letter.attachment)
    if may_chat and attachment:
        objects_sql.share(tx.db, tx.agent, attachment.ref.id, bytes(peer))

    def end(status: DeliveryStatus, reason: str = "", verdict: LetterVerdict | None = None) -> None:
        sent = SentLetter(letter.id, position, peer, LetterKind.CHAT, status, reason, verdict)
        history_sql.set_status(tx.db, sent, erase=False)

    if not line.is_unsent:
        end(DeliveryStatus.DELIVERED, verdict=LetterVerdict.TAKEN)
    elif not may_chat:
        end(DeliveryStatus.FAILED, "the recipient is not a contact")
    elif len(envelopes.write_inner(letter, tx.aid, peer, tx.wall)) > envelopes.INNER_BYTES_MAX:
        end(DeliveryStatus.FAILED, "it is too large")
    else:
        secret = tx.random.randbytes(transactions.SECRET_BYTES)
        transactions.add_to_outbox(
            tx, peer, QueuedLetter(letter, position, tx.wall + LIFETIME_S, LIFETIME_S, secret)
        )


def _sendable(tx: MessageTransaction, peer: AID, letter: Letter) -> Letter:
    """Give a letter the salt that our own nodes need. It is not random, so that every import gives one id."""
    salt = letter.sent_at_ms.to_bytes(SALT_BYTES)
    return evolve(letter, id=letter_id(tx.aid, peer, letter.seq, salt), salt=salt)


def _receive(tx: MessageTransaction, sender: Delegation, letter: Letter, form: WireForm) -> LetterVerdict:
    """Take a letter as if the peer itself had brought it, within the inbox's limits."""
    arrival = Arrival(sender, Batch((letter,)), form, LetterSupport.NONE, receiving.DIRECT, route=())
    return receiving.receive_new(tx, arrival, letter, rooms_sql.add_invitation, denied=False)
