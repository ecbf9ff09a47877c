"""Parts of the inbox, the numbers in a chat, and events with their times."""

import json
from collections.abc import Sequence
from sqlite3 import Connection
from typing import NamedTuple

from a2al import AID, Agent, Event, Message, Node
from a2al._features.messages.journal import Change
from a2al._store import events, inbox
from a2al.core.messages.letters import Kind

NOTES_AT_ONCE = 256

_IN_CHAT = f"FROM messages WHERE agent = ?1 AND peer = ?2 AND kind = {int(Kind.CHAT)}"
_UNREAD_NOTE = f"state = 'unread' AND kind = {int(Kind.NOTE)}"
_UNRESERVED = "(answers IS NULL OR answers NOT IN (SELECT value FROM json_each(?2)))"
_PENDING = f"""
    SELECT inbox.agent, 'mailbox', count(*)
    FROM inbox INDEXED BY inbox_unread CROSS JOIN messages USING (position) WHERE {_UNREAD_NOTE} GROUP BY 1
    UNION ALL SELECT agent, 'chat_invites', count(*) FROM correspondents WHERE state = 'in_pending' GROUP BY 1
    UNION ALL SELECT agent, 'chat_unread', sum(unread) FROM correspondents
    WHERE state = 'mutual' AND unread GROUP BY 1
"""


class ChatSpan(NamedTuple):
    """A page starts beyond the position `after`. `numbers` are its senders' own, by position."""

    after: int
    numbers: dict[int, int]
    before: int
    total: int


class EventPage(NamedTuple):
    """Each event comes with its Unix time and, if it is of a chat message, with its sender's number."""

    events: list[tuple[Event, float, int]]
    oldest_seq: int
    last_seq: int


def writes(node: Node) -> int:
    return node._wiring.store.writes


async def written(node: Node, since: int) -> None:
    """Wait until the count of `writes` is beyond that."""
    while writes(node) <= since:
        await node._wiring.store.written.wait()


async def pending(node: Node) -> dict[str, dict[str, int]]:
    counts: dict[str, dict[str, int]] = {}
    for agent, name, count in await node._wiring.store.run(lambda db: db.execute(_PENDING).fetchall()):
        counts.setdefault(str(AID(agent)), {})[name] = count
    return counts


async def unread_notes(agent: Agent, *, finish: bool) -> list[Message]:
    def work(change: Change) -> list[inbox.Item]:
        condition = f"AND {_UNREAD_NOTE} AND {_UNRESERVED} ORDER BY inbox.position LIMIT {NOTES_AT_ONCE}"
        items = inbox.select(change.db, "INDEXED BY inbox_unread", condition, change.agent, awaited)
        for item in items if finish else ():
            change.made_room = True
            inbox.finish(change.db, change.agent, item.letter.id, Kind.NOTE)
        return items

    awaited = _awaited(agent)
    return [agent.inbox._message(item) for item in await agent._parts.post.journal.run(work)]


async def in_inbox(agent: Agent, ids: Sequence[str]) -> list[Message]:
    def work(change: Change) -> list[inbox.Item]:
        positions = (
            "SELECT position FROM messages WHERE agent = ?1 AND id IN (SELECT value FROM json_each(?2))"
        )
        return inbox.select(
            change.db, "", f"AND inbox.position IN ({positions})", change.agent, json.dumps(ids)
        )

    return [agent.inbox._message(item) for item in await agent._parts.post.journal.run(work)]


async def finish_chat(agent: Agent, peer: AID, position: int) -> None:
    """Take the chat out of the inbox up to there, but for what a consumer has or waits for."""

    def work(change: Change) -> None:
        change.made_room = True
        change.db.execute(
            f"DELETE FROM inbox WHERE agent = ?1 AND {_UNRESERVED} "
            "AND peer = ?3 AND position <= ?4 AND state = 'unread' "
            f"AND (SELECT kind FROM messages WHERE position = inbox.position) = {int(Kind.CHAT)}",
            [change.agent, awaited, bytes(peer), position],
        )

    awaited = _awaited(agent)
    await agent._parts.post.journal.run(work)


async def chat_span(agent: Agent, peer: AID, after: int | None, limit: int) -> ChatSpan:
    """With no `after`, the newest page."""

    def work(change: Change) -> ChatSpan:
        def ask(query: str, *values: int) -> list[tuple[int, ...]]:
            return change.db.execute(query, [change.agent, bytes(peer), *values]).fetchall()

        newest = ask(f"SELECT position {_IN_CHAT} ORDER BY position DESC LIMIT 1 OFFSET ?3", limit)
        start = after if after is not None else newest[0][0] if newest else 0
        rows = ask(f"SELECT position {_IN_CHAT} AND position > ?3 ORDER BY position LIMIT ?4", start, limit)
        [(before, total)] = ask(f"SELECT coalesce(sum(position <= ?3), 0), count(*) {_IN_CHAT}", start)
        return ChatSpan(start, {at: _number(change.db, "position = ?", at) for (at,) in rows}, before, total)

    return await agent._parts.post.journal.run(work)


async def chat_number(agent: Agent, id: str) -> int:
    """That of a message which the agent has sent."""
    return await agent._parts.post.journal.run(
        lambda change: _number(change.db, "agent = ? AND id = ? AND outgoing = 1", change.agent, id),
        brief=True,
    )


async def contacts_since(agent: Agent) -> dict[AID, int]:
    query = "SELECT peer, changed_at FROM correspondents WHERE agent = ? AND state != 'none'"
    rows = await agent._parts.post.journal.run(
        lambda change: change.db.execute(query, [change.agent]).fetchall()
    )
    return {AID(peer): int(changed_at) for peer, changed_at in rows}


def last_event(agent: Agent) -> int:
    return agent._parts.post.journal.last_seq


async def event_page(agent: Agent, after: int, count: int) -> EventPage:
    def work(change: Change) -> EventPage:
        db, rows = change.db, "FROM events WHERE agent = ?"
        times = db.execute(f"SELECT at {rows} AND seq > ? ORDER BY seq LIMIT ?", [change.agent, after, count])
        page: list[tuple[Event, float, int]] = [
            (event, at, _number(db, "position = ?", getattr(event, "position", 0)))
            for (at,), event in zip(
                times.fetchall(), events.page(db, change.agent, after, count), strict=True
            )
        ]
        [oldest] = db.execute(f"SELECT min(seq) {rows}", [change.agent]).fetchone()
        return EventPage(page, oldest or 0, events.last_seq(db, change.agent))

    return await agent._parts.post.journal.run(work, brief=True)


def _awaited(agent: Agent) -> str:
    """The value for `_UNRESERVED`."""
    return json.dumps(agent.inbox._dispatcher.awaited)


def _number(db: Connection, condition: str, *values: object) -> int:
    row = db.execute(f"SELECT seq FROM messages WHERE {condition}", values).fetchone()
    return int.from_bytes(row[0]) if row else 0
