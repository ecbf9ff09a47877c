"""Parts of the inbox, the notes that `poll` has taken, places in a chat, and events with their times."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from a2al import AID, Agent, Event, Message, Node, ObjectRef
from a2al._runtime import events_sql
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import inbox_sql, polled_sql
from a2al._runtime.messages.polled_sql import Polled
from a2al.core.messages.letters import Kind
from a2al.core.objects.refs import attached

NOTES_AT_ONCE = 256
RESERVED_S = 60.0

_IN_CHAT = f"FROM messages WHERE agent = ?1 AND peer = ?2 AND kind = {int(Kind.CHAT)}"
_UNREAD_NOTE = f"state = 'unread' AND kind = {int(Kind.NOTE)}"
_UNRESERVED = "(answers IS NULL OR answers NOT IN (SELECT value FROM json_each(?2)))"
_AMONG_IDS = (
    "inbox.position IN (SELECT position FROM messages WHERE agent = ?1 "
    "AND id IN (SELECT value FROM json_each({ids})))"
)
_PENDING = f"""
    SELECT waiting.agent, 'mailbox', count(*) FROM (
        SELECT agent, position FROM inbox INDEXED BY inbox_unread WHERE state = 'unread'
        UNION ALL
        SELECT agent, position FROM inbox INDEXED BY inbox_deferred WHERE state = 'deferred' AND due_at <= ?
    ) AS waiting CROSS JOIN messages USING (position) WHERE kind = {int(Kind.NOTE)} GROUP BY 1
    UNION ALL SELECT agent, 'chat_invites', count(*) FROM correspondents WHERE state = 'in_pending' GROUP BY 1
    UNION ALL SELECT agent, 'chat_unread', sum(unread) FROM correspondents
    WHERE state = 'mutual' AND unread GROUP BY 1
"""


class ChatSpan(NamedTuple):
    """A page of a chat: `size` messages beyond the position `after`. `before` and `total` count messages."""

    after: int
    size: int
    before: int
    total: int


class TakenNote(NamedTuple):
    """A note that `poll` has taken. `number` grows in the order of taking, and `taken_at` is Unix time."""

    id: str
    sender: AID
    type: int
    body: bytes
    file: ObjectRef | None
    number: int
    taken_at: float


class EventPage(NamedTuple):
    """Each event comes with its Unix time."""

    events: list[tuple[Event, float]]
    oldest_seq: int
    last_seq: int


def writes(node: Node) -> int:
    return node._services.store.writes


async def written(node: Node, since: int) -> None:
    """Wait until the count of `writes` is beyond that."""
    while writes(node) <= since:
        await node._services.store.written.wait()


async def pending(node: Node) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = {}
    wall = node._services.environment.wall()
    rows = await node._services.store.run(lambda db: db.execute(_PENDING, [wall]).fetchall())
    for agent, name, count in rows:
        counts.setdefault(str(AID(agent)), {})[name] = count
    return counts


async def unread_notes(agent: Agent, *, finish: bool) -> list[Message]:
    """The oldest. With `finish` they leave the inbox, and `taken_notes` has them."""

    def work(change: Transaction) -> list[inbox_sql.Item]:
        items = _oldest_notes(change, awaited)
        if finish:
            _finish(change, items)
        return items

    awaited = _awaited(agent)
    return [agent.inbox._message(item) for item in await agent._services.messaging.agent_store.run(work)]


async def reserve_notes(agent: Agent) -> list[Message]:
    """Defer the oldest unread notes, so that no other consumer takes them for now, and none is lost."""

    def work(change: Transaction) -> list[inbox_sql.Item]:
        items = _oldest_notes(change, awaited)
        for item in items:
            inbox_sql.defer(change.db, change.agent, item.letter.id, item.attempts, change.wall, RESERVED_S)
        return items

    awaited = _awaited(agent)
    items = await agent._services.messaging.agent_store.run(work, lambda job: agent.inbox._dispatcher.stir())
    return [agent.inbox._message(item) for item in items]


async def finish_notes(agent: Agent, ids: Sequence[str]) -> list[str]:
    """Take these notes as `poll` does, but for any that a consumer has or waits for. Return those taken."""

    def work(change: Transaction) -> list[str]:
        condition = (
            f"AND {_AMONG_IDS.format(ids='?3')} AND {_UNRESERVED} AND kind = {int(Kind.NOTE)} "
            "AND state IN ('unread', 'deferred') ORDER BY inbox.position"
        )
        items = inbox_sql.select(change.db, "", condition, change.agent, awaited, json.dumps(ids))
        _finish(change, items)
        return [item.letter.id for item in items]

    awaited = _awaited(agent)
    return await agent._services.messaging.agent_store.run(work)


async def taken_notes(agent: Agent, before: int, count: int) -> list[TakenNote]:
    """The last ones that are numbered below `before`, oldest first."""

    def work(change: Transaction) -> list[Polled]:
        polled_sql.forget(change.db, change.agent, change.clock.cutoff(polled_sql.KEPT_S))
        return polled_sql.latest(change.db, change.agent, before, count)

    return [
        TakenNote(
            one.letter.id,
            one.sender,
            one.letter.type,
            one.letter.body,
            attached(one.letter.attachment, one.sender),
            one.number,
            one.taken_at,
        )
        for one in await agent._services.messaging.agent_store.run(work)
    ]


async def in_inbox(agent: Agent, ids: Sequence[str]) -> list[Message]:
    def work(change: Transaction) -> list[inbox_sql.Item]:
        return inbox_sql.select(
            change.db, "", f"AND {_AMONG_IDS.format(ids='?2')}", change.agent, json.dumps(ids)
        )

    return [agent.inbox._message(item) for item in await agent._services.messaging.agent_store.run(work)]


async def finish_chat(agent: Agent, peer: AID, position: int) -> None:
    """Take the chat out of the inbox up to there, but for what a consumer has or waits for."""

    def work(change: Transaction) -> None:
        change.made_room = True
        change.db.execute(
            f"DELETE FROM inbox WHERE agent = ?1 AND {_UNRESERVED} "
            "AND peer = ?3 AND position <= ?4 AND state = 'unread' "
            f"AND (SELECT kind FROM messages WHERE position = inbox.position) = {int(Kind.CHAT)}",
            [change.agent, awaited, bytes(peer), position],
        )

    awaited = _awaited(agent)
    await agent._services.messaging.agent_store.run(work)


async def chat_span(agent: Agent, peer: AID, after: int | None, limit: int) -> ChatSpan:
    """With no `after`, the newest page."""

    def work(change: Transaction) -> ChatSpan:
        def ask(query: str, *values: int) -> list[tuple[int, ...]]:
            return change.db.execute(query, [change.agent, bytes(peer), *values]).fetchall()

        newest = ask(f"SELECT position {_IN_CHAT} ORDER BY position DESC LIMIT 1 OFFSET ?3", limit)
        start = after if after is not None else newest[0][0] if newest else 0
        [(before, total)] = ask(f"SELECT coalesce(sum(position <= ?3), 0), count(*) {_IN_CHAT}", start)
        return ChatSpan(start, min(limit, total - before), before, total)

    return await agent._services.messaging.agent_store.run(work)


async def sent_position(agent: Agent, id: str) -> int:
    """The place in its chat of a message that the agent has sent."""
    return (await agent._services.messaging.outbox.find(id)).position


async def contacts_since(agent: Agent) -> dict[AID, int]:
    query = "SELECT peer, changed_at FROM correspondents WHERE agent = ? AND state != 'none'"
    rows = await agent._services.messaging.agent_store.run(
        lambda change: change.db.execute(query, [change.agent]).fetchall()
    )
    return {AID(peer): int(changed_at) for peer, changed_at in rows}


def last_event(agent: Agent) -> int:
    return agent._services.messaging.agent_store.last_seq


async def event_page(agent: Agent, after: int, count: int) -> EventPage:
    def work(change: Transaction) -> EventPage:
        db, rows = change.db, "FROM events WHERE agent = ?"
        times = db.execute(f"SELECT at {rows} AND seq > ? ORDER BY seq LIMIT ?", [change.agent, after, count])
        page: list[tuple[Event, float]] = [
            (event, at)
            for (at,), event in zip(
                times.fetchall(), events_sql.page(db, change.agent, after, count), strict=True
            )
        ]
        [oldest] = db.execute(f"SELECT min(seq) {rows}", [change.agent]).fetchone()
        return EventPage(page, oldest or 0, events_sql.last_seq(db, change.agent))

    return await agent._services.messaging.agent_store.run(work, on_loop=True)


def _awaited(agent: Agent) -> str:
    """The value for `_UNRESERVED`."""
    return json.dumps(agent.inbox._dispatcher.awaited)


def _oldest_notes(change: Transaction, awaited: str) -> list[inbox_sql.Item]:
    inbox_sql.wake_due(change.db, change.agent, change.wall)
    condition = f"AND {_UNREAD_NOTE} AND {_UNRESERVED} ORDER BY inbox.position LIMIT {NOTES_AT_ONCE}"
    return inbox_sql.select(change.db, "INDEXED BY inbox_unread", condition, change.agent, awaited)


def _finish(change: Transaction, items: Sequence[inbox_sql.Item]) -> None:
    for item in items:
        change.made_room = True
        polled_sql.add(change.db, change.agent, item.position, item.letter, change.wall)
        if item.answers:
            inbox_sql.set_answer_taken(change.db, change.agent, item.answers, by_other=True)
