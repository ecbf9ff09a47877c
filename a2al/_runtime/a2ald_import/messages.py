"""Bringing an agent from a2ald, with its contacts, chat and notes, in one commit.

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

from a2al import AID, Agent, Identity, Node
from a2al._base.concurrency import run_shielded
from a2al._runtime import events_sql
from a2al._runtime.a2ald_import.files import AgentFiles, SavedContact, SavedLine, SavedNote, Tally
from a2al._runtime.agent_store import Transaction
from a2al._runtime.keys import keys_sql
from a2al._runtime.messages import history_sql, maintenance, outbox_sql, tx_contacts, tx_receive
from a2al._runtime.messages.tx_outbox import Draft, queue
from a2al._runtime.messages.tx_receive import Arrival, Form
from a2al._runtime.objects import objects_sql
from a2al._runtime.registry import _Saved
from a2al._runtime.service import access_sql
from a2al.core.access import Policy
from a2al.core.errors import Malformed
from a2al.core.identity.delegation import Delegation, read_proof
from a2al.core.identity.keys import SigningKey
from a2al.core.messages import envelopes, notes
from a2al.core.messages.delivery import DeliveryStatus, Queued
from a2al.core.messages.letters import LIFETIME_S, SALT_BYTES, Batch, Kind, Letter, Verdict, letter_id
from a2al.core.messages.roster import WAITING_MAX_S, ContactState, Move
from a2al.core.objects.refs import Attachment

_INBOX_FULL = "the inbox is full, so deal with what is in it and import again"


@frozen
class _Note:
    """A saved note that has been verified and opened."""

    saved: SavedNote
    sender: Delegation
    letter: Letter


@frozen
class _History:
    """What has been read of one agent's contacts, chat and notes."""

    contacts: list[SavedContact]
    chats: dict[AID, list[SavedLine]]
    notes: list[_Note]


async def bring(node: Node, folder: Path, identity: Identity, policy: Policy) -> tuple[bool, Tally]:
    """Return whether the agent is new. One that is here already keeps its key and rules, and gets only
    the history that it lacks.
    """

    def find() -> Agent | None:
        return next((one for one in node._registry.agents.values() if one.aid == identity.aid), None)

    unreadable = Tally()
    files = AgentFiles(folder, identity.aid, unreadable)
    with closing(node._services.environment.worker()) as worker:
        contacts = await worker.run(files.contacts)
        chats = await worker.run(files.chats)
        saved_notes = await worker.run(files.notes)
    keys = [identity._signer.key, *(known._services.agent_context.keys if (known := find()) else ())]
    history = _History(contacts, chats, await _open_notes(node, identity.aid, keys, saved_notes, unreadable))
    async with node._services.key_manager.turns.take():
        known = find()
        work = partial(_add_history, history, is_new=known is None)
        if known:
            tally = await known._services.messaging.agent_store.run(work)
        else:
            tally = await _add_agent(node, identity, policy, work)
    if not known:
        await node.agent(str(identity.aid))  # which returns once it can be found
    return known is None, unreadable + tally


async def _add_agent(
    node: Node, identity: Identity, policy: Policy, work: Callable[[Transaction], Tally]
) -> Tally:
    saved = _Saved()

    def save(db: Connection) -> Tally:
        nonlocal saved
        keys_sql.add(db, name, signer)
        access_sql.save(db, signer.aid, Policy(), policy)
        tally = work(change := Transaction(db, signer.aid, reading, services.environment.random))
        events_sql.add(db, change.agent, change.events, change.wall)
        saved = _Saved.load(db, signer.aid)
        return tally

    def start() -> None:
        node._registry._move_in(name, signer, saved)

    services = node._services
    signer = identity._signer
    name = str(signer.aid)
    reading = services.clock.read()
    if name in node._registry.agents:
        raise ValueError(f"Another agent of this node is named {name}. Remove that one first.")
    services.key_manager._check_usable(read_proof(signer.proof))
    return await run_shielded(partial(services.store.run, save, start))


async def _open_notes(
    node: Node, aid: AID, keys: Sequence[SigningKey], saved_notes: Sequence[SavedNote], tally: Tally
) -> list[_Note]:
    """Each is checked as of when it was sent, since one that a2ald has taken does not expire by waiting."""
    opened = []
    for saved in saved_notes:
        await anyio.lowlevel.checkpoint()  # a wallet's proof takes milliseconds
        sent_at = min(saved.record.timestamp, node._services.environment.wall())
        try:
            sender = notes.verify(saved.record, node._services.authority, sent_at)
            content = notes.open_note(saved.record, aid, keys)
            if not content.is_plain:
                raise Malformed("the note is not in a2ald's form")
        except Malformed as error:
            tally.leave("note", str(error), not saved.is_read)
        else:
            opened.append(_Note(saved, sender, content.batch.letters[0]))
    return opened


def _add_history(history: _History, change: Transaction, *, is_new: bool) -> Tally:
    """Notes go before contacts, because a2ald's block does not refuse a peer's notes, and ours does."""
    tally = Tally()
    for note in history.notes:
        if note.letter.kind is Kind.NOTE:
            _add_note(change, note, tally, is_new=is_new)
    for contact in history.contacts:
        _add_contact(change, contact, tally)
    read_counts = {contact.peer: contact.read_count for contact in history.contacts}
    for peer, lines in history.chats.items():
        _add_chat(change, peer, lines, read_counts.get(peer, 0), tally)
    for note in history.notes:
        if note.letter.kind is not Kind.NOTE:
            _add_note(change, note, tally, is_new=is_new)
    if tally.added:
        maintenance.pull(change)
    return tally


def _add_note(change: Transaction, note: _Note, tally: Tally, *, is_new: bool) -> None:
    """Of a note that was read only the id is kept, so that the copies which holders have are ignored."""
    letter, peer = note.letter, note.sender.aid
    if history_sql.earlier_verdict(change.db, change.agent, letter.id):
        return
    if note.saved.is_read:
        if letter.kind is not Kind.CHAT:  # whose id the chat's own log gives
            history_sql.add(
                change.db, change.agent, peer, evolve(letter, body=b""), change.wall, Verdict.TAKEN
            )
    elif not is_new and note.saved.received_at < change.wall - notes.AGE_MAX_S:
        tally.leave("note", "over 30 days old, so this agent may have had it and forgotten its id")
    elif (verdict := _take(change, note.sender, letter, Form.NOTE)).acknowledges:
        tally.added["note"] += letter.kind is Kind.NOTE
    else:
        tally.leave("note", _INBOX_FULL if verdict is Verdict.LATER else "its sender is refused here")
    if change.correspondent(peer).grant is None:
        tx_contacts.learn_key(change, note.sender, takes_letters=False)


def _add_contact(change: Transaction, saved: SavedContact, tally: Tally) -> None:
    """What has been decided here stands. A request that waits is no decision, and yields to a block."""
    ours, peer = change.correspondent(saved.peer), saved.peer
    gives_way = ours.state is ContactState.IN_PENDING and saved.state is ContactState.BLOCKED
    if (ours.changed_at and not gives_way) or saved.state is ContactState.NONE:
        return
    if saved.state is ContactState.IN_PENDING and saved.since < change.wall - WAITING_MAX_S:
        tally.leave("contact", "a request waits only 30 days")
        return
    tx_contacts.make_move(change, peer, Move(saved.state), min(saved.since, change.wall))
    if saved.state is ContactState.IN_PENDING:
        change.save(evolve(change.correspondent(peer), note=saved.note))
    if saved.state is ContactState.OUT_PENDING:  # an acceptance that came while a2ald was stopped is lost
        request = envelopes.Request().worked(change.aid, peer, int(change.wall))
        queue(change, peer, Draft(Kind.REQUEST, request))
    tally.added["contact"] += 1


def _add_chat(change: Transaction, peer: AID, lines: list[SavedLine], read_count: int, tally: Tally) -> None:
    chat = change.db, change.agent, peer
    before = change.correspondent(peer)
    cursor = before.read_position
    kept = lines[-history_sql.HISTORY_MAX :]
    reason = f"a chat keeps only its latest {history_sql.HISTORY_MAX:,}"
    tally.leave("chat message", reason, len(lines) - len(kept))
    for index, line in enumerate(kept):
        if _is_logged(change, peer, line):
            continue
        is_read = line.number <= read_count
        if line.is_ours:
            _add_sent(change, peer, line)
        elif is_read or before.state is not ContactState.MUTUAL:
            history_sql.add(*chat, line.letter, change.wall, Verdict.TAKEN)
        elif _take(change, Delegation(peer, b"", 0), line.letter, Form.ENVELOPE) is Verdict.LATER:
            tally.leave("chat message", _INBOX_FULL, len(kept) - index)
            break
        tally.added["chat message"] += 1
        if is_read and not before.unread:  # or the cursor would pass what came here before the import
            cursor = history_sql.last_position(*chat)
    unread = history_sql.count_received(*chat, cursor)
    change.save(evolve(change.correspondent(peer), read_position=cursor, unread=unread))


def _is_logged(change: Transaction, peer: AID, line: SavedLine) -> bool:
    if not line.is_ours:
        return history_sql.earlier_verdict(change.db, change.agent, line.letter.id) is not None
    ids = line.letter.id, _sendable(change, peer, line.letter).id
    return any(history_sql.find_sent(change.db, change.agent, id) for id in ids)


def _add_sent(change: Transaction, peer: AID, line: SavedLine) -> None:
    """One that a2ald had yet to send is queued under its old number, by which a2ald knows a repeat."""
    letter = _sendable(change, peer, line.letter) if line.is_unsent else line.letter
    position = history_sql.add(change.db, change.agent, peer, letter, change.wall, None)
    change.save(evolve(one := change.correspondent(peer), last_seq=max(one.last_seq, letter.seq)))
    may_chat = one.state in (ContactState.MUTUAL, ContactState.OUT_PENDING)
    if may_chat and (attachment := Attachment.decode(letter.attachment)):
        objects_sql.share(change.db, change.agent, attachment.ref.id, bytes(peer))
    sent = history_sql.Sent(letter.id, position, peer, Kind.CHAT, DeliveryStatus.DELIVERED, "", Verdict.TAKEN)
    if line.is_unsent:
        fits = len(envelopes.write_inner(letter, change.aid, peer, change.wall)) <= envelopes.INNER_BYTES_MAX
        if may_chat and fits:
            _put_in_outbox(change, peer, letter, position)
            return
        reason = "it is too large" if may_chat else "the recipient is not a contact"
        sent = evolve(sent, status=DeliveryStatus.FAILED, reason=reason, verdict=None)
    history_sql.set_status(change.db, sent, erase=False)


def _put_in_outbox(change: Transaction, peer: AID, letter: Letter, position: int) -> None:
    one = change.correspondent(peer)
    parked = one.state is ContactState.OUT_PENDING or bool(one.awaits)
    queued = Queued(letter, position, change.wall + LIFETIME_S, LIFETIME_S, change.random.randbytes(32))
    outbox_sql.add(change.db, change.agent, peer, queued, parked=parked)
    if not parked:
        change.queued.append((peer, queued))


def _sendable(change: Transaction, peer: AID, letter: Letter) -> Letter:
    """With the salt that our own nodes need of a letter, and which is the same at every import."""
    salt = letter.sent_at_ms.to_bytes(SALT_BYTES)
    return evolve(letter, id=letter_id(change.aid, peer, letter.seq, salt), salt=salt)


def _take(change: Transaction, sender: Delegation, letter: Letter, form: Form) -> Verdict:
    """As a letter from the peer itself is taken, within the inbox's limits."""
    arrival = Arrival(sender, Batch((letter,)), form, tx_receive.DIRECT, route=())
    return tx_receive._take_new(change, arrival, letter, denied=False)
