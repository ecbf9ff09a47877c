"""Inside a transaction: putting a letter in the outbox, and changing its status."""

from collections.abc import Iterable

from attrs import evolve, frozen

from a2al._base.errors import NotAContact
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import history_sql, outbox_sql
from a2al._runtime.messages.history_sql import Sent
from a2al._runtime.objects import objects_sql
from a2al.core.events import DeliveryChanged
from a2al.core.identity.aid import AID
from a2al.core.messages.delivery import WAITING, DeliveryStatus, Queued
from a2al.core.messages.letters import LIFETIME_S, MESSAGES, SALT_BYTES, Kind, Letter, Verdict, letter_id
from a2al.core.messages.roster import ContactState
from a2al.core.objects.refs import Attachment

_WHY_NO_CHAT = {
    ContactState.NONE: "Call `contacts.request` or `contacts.add` first, or send a note.",
    ContactState.IN_PENDING: "It has asked to be, so call `contacts.accept` first.",
    ContactState.BLOCKED: "It is blocked: see `contacts.unblock`.",
}


@frozen
class Draft:
    kind: Kind
    body: bytes = b""
    type: int = 0
    reply_to: str | None = None
    sentence: int | None = None
    lifetime_s: float = LIFETIME_S
    attachment: Attachment | None = None


def check_can_chat(change: Transaction, peer: AID) -> None:
    if advice := _WHY_NO_CHAT.get(change.correspondent(peer).state):
        raise NotAContact(f"{peer} is not a contact, and chat is for contacts. {advice}", peer)


def queue(change: Transaction, peer: AID, draft: Draft) -> str:
    """Return the new letter's id."""
    now_ms = seq = int(change.wall * 1000)
    parked = False
    if draft.kind is Kind.CHAT:
        check_can_chat(change, peer)
        one = change.correspondent(peer)
        # a2ald drops a number that it has seen, so an agent on a new machine must not start again from 1.
        seq = max(one.last_seq + 1, now_ms)
        change.save(evolve(one, last_seq=seq))
        parked = one.state is ContactState.OUT_PENDING or bool(one.awaits)
    drawn = change.random.randbytes(SALT_BYTES + 32)
    salt, secret = drawn[:SALT_BYTES], drawn[SALT_BYTES:]
    id = letter_id(change.aid, peer, seq, salt)
    if file := draft.attachment:
        objects_sql.share(change.db, change.agent, file.ref.id, bytes(peer))
    content = draft.body, draft.type, draft.reply_to, draft.sentence
    letter = Letter(id, draft.kind, seq, now_ms, *content, file.encode() if file else None, salt)
    position = history_sql.add(change.db, change.agent, peer, letter, change.wall, None)
    queued = Queued(letter, position, change.wall + draft.lifetime_s, draft.lifetime_s, secret)
    outbox_sql.add(change.db, change.agent, peer, queued, parked=parked)
    change.logged += 1
    if not parked:
        change.queued.append((peer, queued))
    return id


def set_status(
    change: Transaction, sent: Sent, status: DeliveryStatus, reason: str = "", verdict: Verdict | None = None
) -> None:
    change.moved[sent.id] = sent = evolve(sent, status=status, reason=reason, verdict=verdict)
    leaves = status not in WAITING
    history_sql.set_status(change.db, sent, erase=leaves and sent.kind is not Kind.CHAT)
    if leaves:
        outbox_sql.remove(change.db, change.agent, sent.peer, sent.position)
    if sent.kind in MESSAGES:
        change.events.append(DeliveryChanged(0, sent.peer, sent.id, status, reason))


def move(change: Transaction, ids: Iterable[str], status: DeliveryStatus) -> None:
    """Mark letters that are still waiting as stored, or as queued again."""
    for sent in still_waiting(change, ids):
        if sent.status is not status:
            set_status(change, sent, status)


def still_waiting(change: Transaction, ids: Iterable[str]) -> list[Sent]:
    found = (history_sql.find_sent(change.db, change.agent, id) for id in ids)
    return [sent for sent in found if sent and sent.status in WAITING]
