"""The `inbox` table, which has the messages that are not done, and the `polled` table.

Triggers keep count, in `inbox_usage`, of the space that the inbox's messages take.

`polled` has the notes that the host's poll has taken out of the inbox. Their bodies are kept for a while, in
case the host's answer was lost. A trigger erases the body of a note that is forgotten there.
"""

import json
import math
from collections.abc import Collection, Sequence
from sqlite3 import Connection
from typing import Literal, get_args

from attrs import frozen

from a2al._runtime.forwarded import process_of
from a2al._runtime.messages.history_sql import LETTER, read_letter
from a2al.core.identity.aid import AID
from a2al.core.messages import routes
from a2al.core.messages.intake import InboxUsage, charge
from a2al.core.messages.letters import Letter, LetterKind
from a2al.core.messages.routes import Route

InboxState = Literal["unread", "taken", "held", "deferred", "dead"]
# How a handler of `consume` has a message. Only a suspect is `waiting` for its turn, or running `alone`.
Handling = Literal["together", "waiting", "alone"]

POLLED_KEPT_S = 7 * 24 * 3600
POLLED_BYTES_MAX = 64 * 2**20  # for one agent, counted as in its inbox

# In these fragments ?1 is the agent, and ?2 is a message's id or a JSON list of ids.
_CHECKED_PEER = "(SELECT peer FROM checked_inbox AS c WHERE c.agent = ?1 AND c.position = inbox.position)"
_POSITION = "(SELECT position FROM messages WHERE agent = ?1 AND id = ?2 AND outgoing = 0)"
_UNRESERVED = "(answers IS NULL OR answers NOT IN (SELECT value FROM json_each(?2)))"
_AFTER_CRASH = "max(suspicion, handling IS NOT NULL), failures + (handling IS 'alone')"
_NOTE = f"kind = {int(LetterKind.NOTE)}"


@frozen
class InboxRow:
    """A message in the inbox. `answers` is the id of our message to its sender that it replies to.

    `taken_by` is the key of the call that has just taken it. It is stored, and never read back.
    So is `handling`, which `attempts` explains, with `failures` and `suspicion`. One that a handler has just
    taken has `expires_at`, in Unix time, if it has a `ttl`.
    """

    letter: Letter
    sender: AID
    position: int
    state: InboxState
    attempts: int
    answers: str | None
    taken_by: str | None = None
    handling: Handling | None = None
    failures: int = 0
    suspicion: int = 0
    expires_at: float = math.inf


@frozen
class PolledRow:
    """A note that the host's poll has taken.

    Its `number` is the previous note's plus that note's size, so the latest that fit the limit are a range of
    numbers.
    """

    letter: Letter
    sender: AID
    number: int
    taken_at: float


def add(db: Connection, agent: bytes, row: InboxRow, route: Route | None) -> None:
    """Put a logged message in the inbox.

    With a `route`, it is charged to the space that strangers share, and to each origin on that route.
    """
    size = charge(row.letter.body, row.letter.attachment, row.letter.headers)
    sender = bytes(row.sender)
    counts = [row.suspicion, row.failures]
    route_json = None if route is None else json.dumps(route)
    db.execute(
        "INSERT INTO inbox (agent, position, peer, bytes, answers, route, suspicion, failures, "
        "state, attempts, taken_by, handling) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [agent, row.position, sender, size, row.answers, route_json, *counts, *_take_columns(row)],
    )


def usage(db: Connection, agent: bytes, peer: AID, route: Route | None) -> InboxUsage:
    """Read the accounts that a message from this peer would be charged to. `route` is as for `add`."""

    def used(account: bytes) -> int:
        query = "SELECT bytes FROM checked_inbox_usage WHERE agent = ? AND peer = ?"
        row = db.execute(query, [agent, account]).fetchone()
        return int(row[0]) if row else 0

    sender = used(bytes(peer))
    total = used(b"")
    if route is None:
        return InboxUsage(sender, total)
    origins = {account: used(account.encode()) for account in routes.accounts(route)}
    return InboxUsage(sender, total, used(b"strangers"), origins)


def has_unread(db: Connection, agent: bytes, wall: float) -> bool:
    """Whether any message is unread, or is deferred and due."""
    query = (
        "SELECT 1 FROM inbox INDEXED BY inbox_unread WHERE agent = ?1 AND state = 'unread' UNION ALL "
        "SELECT 1 FROM inbox INDEXED BY inbox_deferred "
        "WHERE agent = ?1 AND state = 'deferred' AND due_at <= ?2 LIMIT 1"
    )
    return db.execute(query, [agent, wall]).fetchone() is not None


def listed(db: Connection, agent: bytes, limit: int | None, wall: float) -> list[InboxRow]:
    """The oldest messages, in any state."""
    wake_due(db, agent, wall)
    return _select(db, "ORDER BY inbox.position LIMIT ?", [agent, -1 if limit is None else limit])


def unread(db: Connection, agent: bytes, count: int) -> list[InboxRow]:
    """The oldest unread messages."""
    condition = "AND state = 'unread' ORDER BY inbox.position LIMIT ?"
    return _select(db, condition, [agent, count], index="inbox_unread")


def unread_but_suspects(db: Connection, agent: bytes, count: int) -> list[InboxRow]:
    condition = "AND state = 'unread' AND suspicion = 0 ORDER BY inbox.position LIMIT ?"
    return _select(db, condition, [agent, count], index="inbox_unread")


def next_suspect(db: Connection, agent: bytes) -> InboxRow | None:
    """The unread suspect that is likeliest to be cleared quickly."""
    condition = "AND suspicion > 0 AND state = 'unread' ORDER BY suspicion, failures, inbox.position LIMIT 1"
    return next(iter(_select(db, condition, [agent], index="inbox_suspects")), None)


def takers_of_suspects(db: Connection, agent: bytes) -> list[str | None]:
    """The `taken_by` of each suspect that is running alone, or is waiting to."""
    query = (
        "SELECT taken_by FROM inbox INDEXED BY inbox_suspects "
        "WHERE agent = ? AND suspicion > 0 AND handling IN ('waiting', 'alone')"
    )
    return [taken_by for (taken_by,) in db.execute(query, [agent])]


def is_empty(db: Connection, agent: bytes) -> bool:
    """Whether the inbox has nothing that could be handed out, now or later."""
    query = "SELECT 1 FROM inbox WHERE agent = ? AND state NOT IN ('dead', 'held') LIMIT 1"
    return db.execute(query, [agent]).fetchone() is None


def is_taken(db: Connection, agent: bytes, position: int, attempts: int) -> bool:
    """Whether a message is still with the consumer that took it at this count of `attempts`."""
    query = "SELECT 1 FROM inbox WHERE agent = ? AND position = ? AND attempts = ? AND state = 'taken'"
    return db.execute(query, [agent, position, attempts]).fetchone() is not None


def unread_answers(db: Connection, agent: bytes, ids: Collection[str]) -> list[InboxRow]:
    """The unread replies to these messages of ours, oldest first."""
    condition = "AND answers IN (SELECT value FROM json_each(?)) AND state = 'unread' ORDER BY inbox.position"
    return _select(db, condition, [agent, json.dumps(list(ids))], index="inbox_answers")


def unread_notes(db: Connection, agent: bytes, awaited: Sequence[str], count: int) -> list[InboxRow]:
    """The oldest unread notes, but for the replies to the messages in `awaited`."""
    condition = f"AND state = 'unread' AND {_NOTE} AND {_UNRESERVED} ORDER BY inbox.position LIMIT ?3"
    return _select(db, condition, [agent, json.dumps(awaited), count], index="inbox_unread")


def untaken_notes(db: Connection, agent: bytes, awaited: Sequence[str], ids: Sequence[str]) -> list[InboxRow]:
    """Those of these notes that are unread or deferred, but for the replies to the messages in `awaited`."""
    condition = (
        f"AND {_among_ids('?3')} AND {_UNRESERVED} AND {_NOTE} "
        "AND state IN ('unread', 'deferred') ORDER BY inbox.position"
    )
    return _select(db, condition, [agent, json.dumps(awaited), json.dumps(ids)])


def with_ids(db: Connection, agent: bytes, ids: Sequence[str]) -> list[InboxRow]:
    return _select(db, f"AND {_among_ids('?2')}", [agent, json.dumps(ids)])


def count_unread_notes(db: Connection, wall: float) -> dict[AID, int]:
    """How many notes wait for each agent of the node that has any. Deferred ones count once they are due."""
    query = f"""
        SELECT waiting.agent, count(*) FROM (
            SELECT agent, position FROM inbox INDEXED BY inbox_unread WHERE state = 'unread'
            UNION ALL
            SELECT agent, position FROM inbox INDEXED BY inbox_deferred
            WHERE state = 'deferred' AND due_at <= ?
        ) AS waiting CROSS JOIN messages USING (position) WHERE {_NOTE} GROUP BY 1
    """
    return {AID(agent): count for agent, count in db.execute(query, [wall])}


def count_by_state(db: Connection) -> dict[str, int]:
    """How many messages are in each state, in all the node's inboxes."""
    states = get_args(InboxState)
    sums = ", ".join(["count(*) FILTER (WHERE state = ?)"] * len(states))  # GROUP BY would sort the rows
    return dict(zip(states, db.execute(f"SELECT {sums} FROM inbox", states).fetchone(), strict=True))


def set_answer_taken(db: Connection, agent: bytes, question: str, *, by_other: bool) -> None:
    """Record whether an answer went to a consumer that was not waiting for it in particular."""
    query = "UPDATE messages SET answer_taken = ?3 WHERE agent = ?1 AND id = ?2 AND outgoing = 1"
    db.execute(f"{query} AND answer_taken != ?3", [agent, question, by_other])


def is_answer_taken(db: Connection, agent: bytes, question: str) -> bool:
    """Whether such a consumer has taken an answer, and none is deferred, which would come back."""
    query = (
        "SELECT 1 FROM messages WHERE agent = ?1 AND id = ?2 AND outgoing = 1 AND answer_taken "
        "AND NOT EXISTS (SELECT 1 FROM inbox INDEXED BY inbox_answers "
        "WHERE agent = ?1 AND answers = ?2 AND state = 'deferred')"
    )
    return db.execute(query, [agent, question]).fetchone() is not None


def save_take(db: Connection, agent: bytes, row: InboxRow) -> None:
    """Store what taking a message, or giving it back, has changed in its row."""
    db.execute(
        "UPDATE inbox SET state = ?, attempts = ?, taken_by = ?, handling = ? "
        "WHERE agent = ? AND position = ?",
        [*_take_columns(row), agent, row.position],
    )


def give_back(db: Connection, keys: Collection[str]) -> None:
    """Undo the takes of these forwarded calls."""
    db.execute(
        "UPDATE inbox SET state = 'unread', attempts = attempts - 1, taken_by = NULL, handling = NULL "
        "WHERE taken_by IN (SELECT value FROM json_each(?)) AND state IN ('taken', 'held')",
        [json.dumps(list(keys))],
    )


def defer(db: Connection, agent: bytes, id: str, attempts: int, wall: float, delay_s: float) -> None:
    """Put a message off, unless its count of `attempts` shows that it has been taken again since."""
    db.execute(
        "UPDATE inbox SET state = 'deferred', deferred_at = ?3, due_at = ?3 + ?4 "
        f"WHERE agent = ?1 AND position = {_POSITION} AND attempts = ?5",
        [agent, id, wall, delay_s, attempts],
    )


def wake_due(db: Connection, agent: bytes, wall: float) -> float | None:
    """Make the deferred messages whose time has come unread. Return when the next one is due, if any is."""
    deferred = "agent = ? AND state = 'deferred'"
    query = f"SELECT min(due_at) FROM inbox INDEXED BY inbox_deferred WHERE {deferred}"
    due_at: float | None = db.execute(query, [agent]).fetchone()[0]
    if due_at is None or due_at > wall:
        return due_at
    update = f"UPDATE inbox INDEXED BY inbox_deferred SET state = 'unread' WHERE {deferred} AND due_at <= ?"
    db.execute(update, [agent, wall])
    return wake_due(db, agent, wall)


def finish(db: Connection, agent: bytes, id: str, kind: LetterKind) -> None:
    """Take a message out of the inbox. A note's body is erased, and a chat message stays in its history."""
    db.execute(f"DELETE FROM inbox WHERE agent = ?1 AND position = {_POSITION}", [agent, id])
    if kind is LetterKind.NOTE:
        db.execute(
            f"UPDATE messages SET body = x'', headers = NULL WHERE position = {_POSITION}", [agent, id]
        )


def finish_chat(db: Connection, agent: bytes, awaited: Sequence[str], peer: AID, position: int) -> list[str]:
    """Take out a chat's unread messages up to a position, and return their ids.

    The replies to the messages in `awaited` stay.
    """
    rows = (
        f"FROM inbox WHERE agent = ?1 AND {_UNRESERVED} "
        "AND peer = ?3 AND position <= ?4 AND state = 'unread' "
        f"AND (SELECT kind FROM messages WHERE position = inbox.position) = {int(LetterKind.CHAT)}"
    )
    values = [agent, json.dumps(awaited), bytes(peer), position]
    query = f"SELECT id FROM messages WHERE position IN (SELECT position {rows})"
    ids = [id for (id,) in db.execute(query, values)]
    db.execute(f"DELETE {rows}", values)
    return ids


def recover(db: Connection, keeping: Collection[str] = ()) -> None:
    """Make unread again what was taken and not finished, unless by one of the processes in `keeping`.

    What a handler had becomes a suspect, and the crash counts against one that was running alone.
    """
    db.execute(
        "UPDATE inbox SET state = iif(state = 'taken', 'unread', state), taken_by = NULL, handling = NULL, "
        f"(suspicion, failures) = ({_AFTER_CRASH}), "
        "attempts = attempts - (handling IS 'waiting') WHERE (state = 'taken' OR handling IS NOT NULL) "
        f"AND (taken_by IS NULL OR {process_of('taken_by')} NOT IN (SELECT value FROM json_each(?)))",
        [json.dumps(list(keeping))],
    )


def counts_after_crash(db: Connection, agent: bytes, position: int) -> tuple[int, int] | None:
    """The `suspicion` and `failures` that `recover` would give a message now, or None if it is dead."""
    query = f"SELECT state, {_AFTER_CRASH} FROM inbox WHERE agent = ? AND position = ?"
    state, suspicion, failures = db.execute(query, [agent, position]).fetchone() or ("done", 0, 0)
    return None if state == "dead" else (suspicion, failures)


def forget_empty_accounts(db: Connection, agent: bytes) -> None:
    db.execute("DELETE FROM inbox_usage WHERE agent = ? AND bytes = 0", [agent])


def move_to_polled(db: Connection, agent: bytes, position: int, letter: Letter, wall: float) -> None:
    """Move a note from the inbox to `polled`, and forget the oldest there that no longer fit."""
    db.execute("DELETE FROM inbox WHERE agent = ? AND position = ?", [agent, position])
    query = "SELECT number + bytes FROM polled WHERE agent = ? ORDER BY number DESC LIMIT 1"
    [number] = db.execute(query, [agent]).fetchone() or [1]
    size = charge(letter.body, letter.attachment, letter.headers)
    row = [agent, number, size, position, len(letter.body), wall]
    db.execute("INSERT INTO polled VALUES (?, ?, ?, ?, ?, ?)", row)
    db.execute("DELETE FROM polled WHERE agent = ? AND number < ?", [agent, number + size - POLLED_BYTES_MAX])


def latest_polled(db: Connection, agent: bytes, before: int, count: int) -> list[PolledRow]:
    """The last polled notes numbered below `before`, oldest first. One that has lost its body is left out."""
    rows = db.execute(
        f"SELECT peer, number, taken_at, {LETTER} FROM checked_polled AS polled "
        "CROSS JOIN messages USING (position) "
        "WHERE polled.agent = ? AND number < ? AND length(body) = body_bytes ORDER BY number DESC LIMIT ?",
        [agent, before, count],
    ).fetchall()
    return [
        PolledRow(read_letter(letter), AID(peer), number, taken_at)
        for peer, number, taken_at, *letter in reversed(rows)
    ]


def forget_polled(db: Connection, agent: bytes, taken_before: float) -> None:
    db.execute("DELETE FROM polled WHERE agent = ? AND taken_at < ?", [agent, taken_before])


def _take_columns(row: InboxRow) -> list[object]:
    return [row.state, row.attempts, row.taken_by, row.handling]


def _among_ids(parameter: str) -> str:
    return (
        "inbox.position IN (SELECT position FROM messages WHERE agent = ?1 "
        f"AND id IN (SELECT value FROM json_each({parameter})))"
    )


def _select(db: Connection, condition: str, values: Sequence[object], *, index: str = "") -> list[InboxRow]:
    """Read rows of the inbox with their letters. The first of the values is the agent."""
    table = f"inbox INDEXED BY {index}" if index else "inbox"
    rows = db.execute(
        f"SELECT {_CHECKED_PEER}, position, state, attempts, answers, failures, suspicion, {LETTER} "
        f"FROM {table} CROSS JOIN messages USING (position) WHERE inbox.agent = ?1 {condition}",
        values,
    )
    return [
        InboxRow(
            read_letter(letter),
            AID(peer),
            position,
            state,
            attempts,
            answers,
            failures=failures,
            suspicion=suspicion,
        )
        for peer, position, state, attempts, answers, failures, suspicion, *letter in rows
    ]
