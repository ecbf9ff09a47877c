"""The operations on messages that only the host needs, in order to offer a2ald's API.

That API polls for notes in bulk, pages through a chat by counts, and gives dates that the library's own does
not. Each function takes the public object that it extends, such as `agent.inbox`.
"""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import NamedTuple

from a2al._runtime.messages import expiry, history_sql, inbox_sql, peers_sql
from a2al._runtime.messages.contacts import Contacts
from a2al._runtime.messages.inbox import Inbox, Message
from a2al._runtime.messages.inbox_sql import InboxRow, PolledRow
from a2al._runtime.messages.notes_and_chat import Chat
from a2al._runtime.messages.outbox import Delivery
from a2al._runtime.messages.transactions import MessageTransaction
from a2al.core.identity.aid import AID
from a2al.core.objects.refs import ObjectRef, attached

NOTES_AT_ONCE = 256
RESERVED_S = 60.0


class ChatSpan(NamedTuple):
    """A page of a chat: `size` messages beyond the position `after`. `before` and `total` count messages."""

    after: int
    size: int
    before: int
    total: int


class TakenNote(NamedTuple):
    """A note that a poll has taken. `number` grows in the order of taking, and `taken_at` is Unix time."""

    id: str
    sender: AID
    type: int
    body: bytes
    file: ObjectRef | None
    number: int
    taken_at: float


def count_pending(db: Connection, wall: float) -> dict[str, dict[str, int]]:
    """Count what waits for each agent of the node, by a2ald's names. A count of 0 is left out."""
    by_name = {
        "mailbox": inbox_sql.count_unread_notes(db, wall),
        "chat_invites": peers_sql.count_requests(db),
        "chat_unread": peers_sql.count_unread_chat(db),
    }
    by_agent: dict[str, dict[str, int]] = {}
    for name, counts in by_name.items():
        for aid, count in counts.items():
            by_agent.setdefault(str(aid), {})[name] = count
    return by_agent


async def unread_notes(inbox: Inbox, *, finish: bool) -> list[Message]:
    """Return the oldest unread notes. With `finish` they leave the inbox, and `taken_notes` has them."""
    awaited = inbox._dispatcher.awaited

    def work(tx: MessageTransaction) -> list[InboxRow]:
        rows = _oldest_notes(tx, awaited)
        if finish:
            _move_to_polled(tx, rows)
        return rows

    return [inbox._message(row) for row in await inbox._store.run(work)]


async def reserve_notes(inbox: Inbox) -> list[Message]:
    """Defer the oldest unread notes, so that no other consumer takes them for now, and none is lost."""
    awaited = inbox._dispatcher.awaited

    def work(tx: MessageTransaction) -> list[InboxRow]:
        rows = _oldest_notes(tx, awaited)
        for row in rows:
            inbox_sql.defer(tx.db, tx.agent, row.letter.id, row.attempts, tx.wall, RESERVED_S)
        return rows

    rows = await inbox._store.run(work, then=lambda job: inbox._dispatcher.wake())
    return [inbox._message(row) for row in rows]


async def finish_notes(inbox: Inbox, ids: Sequence[str]) -> list[str]:
    """Take these notes as a poll does, but for any that a consumer has or waits for. Return those taken."""
    awaited = inbox._dispatcher.awaited

    def work(tx: MessageTransaction) -> list[str]:
        rows = inbox_sql.untaken_notes(tx.db, tx.agent, awaited, ids)
        _move_to_polled(tx, rows)
        return [row.letter.id for row in rows]

    return await inbox._store.run(work)


async def taken_notes(inbox: Inbox, before: int, count: int) -> list[TakenNote]:
    """Return the last notes that polls have taken and that are numbered below `before`, oldest first."""

    def work(tx: MessageTransaction) -> list[PolledRow]:
        inbox_sql.forget_polled(tx.db, tx.agent, tx.clock.cutoff(inbox_sql.POLLED_KEPT_S))
        return inbox_sql.latest_polled(tx.db, tx.agent, before, count)

    return [
        TakenNote(
            id=row.letter.id,
            sender=row.sender,
            type=row.letter.type,
            body=row.letter.body,
            file=attached(row.letter.attachment, row.sender),
            number=row.number,
            taken_at=row.taken_at,
        )
        for row in await inbox._store.run(work)
    ]


async def in_inbox(inbox: Inbox, ids: Sequence[str]) -> list[Message]:
    """Return those of these messages that are in the inbox, in any state."""
    rows = await inbox._store.run(lambda tx: inbox_sql.with_ids(tx.db, tx.agent, ids))
    return [inbox._message(row) for row in rows]


async def finish_chat(inbox: Inbox, peer: AID, position: int) -> None:
    """Take a chat out of the inbox up to a position, but for what a consumer has or waits for."""
    awaited = inbox._dispatcher.awaited

    def work(tx: MessageTransaction) -> None:
        tx.finished += inbox_sql.finish_chat(tx.db, tx.agent, awaited, peer, position)

    await inbox._store.run(work)


async def chat_span(chat: Chat, after: int | None, limit: int) -> ChatSpan:
    """Locate the page of a chat that is beyond a position or, with no `after`, its newest page."""

    def work(tx: MessageTransaction) -> ChatSpan:
        start = after
        if start is None:
            start = history_sql.position_before_last(tx.db, tx.agent, chat.peer, limit)
        before, total = history_sql.count_through(tx.db, tx.agent, chat.peer, start)
        return ChatSpan(after=start, size=min(limit, total - before), before=before, total=total)

    return await chat._store.run(work)


async def sent_position(delivery: Delivery) -> int:
    """Return the place in its chat of a message that the agent has sent."""
    return (await delivery._outbox.find(delivery.id)).position


async def contacts_since(contacts: Contacts) -> dict[AID, int]:
    """Return when each listed peer entered its present state, in Unix time."""
    rows = await contacts._store.run(lambda tx: peers_sql.contacts(tx.db, tx.agent))
    return {row.peer: int(row.changed_at) for row in rows}


def _oldest_notes(tx: MessageTransaction, awaited: Sequence[str]) -> list[InboxRow]:
    inbox_sql.wake_due(tx.db, tx.agent, tx.wall)
    expiry.sweep_inbox(tx)
    return inbox_sql.unread_notes(tx.db, tx.agent, awaited, NOTES_AT_ONCE)


def _move_to_polled(tx: MessageTransaction, rows: Sequence[InboxRow]) -> None:
    for row in rows:
        inbox_sql.move_to_polled(tx.db, tx.agent, row.position, row.letter, tx.wall)
        tx.finished.append(row.letter.id)
        if row.answers:
            inbox_sql.set_answer_taken(tx.db, tx.agent, row.answers, by_other=True)
