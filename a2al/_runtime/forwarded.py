"""What a feature needs to know of a call that one of a shared node's processes has forwarded to the owner.

If the owner ends before it has answered, the call is made again at the next owner. Most calls do no harm when
they are repeated. One that makes something new, such as a message, calls `ForwardedCall.record` in the
transaction that does so, and begins with `ForwardedCall.earlier_result`.
"""

import json
from collections.abc import Collection
from contextvars import ContextVar
from pathlib import Path
from sqlite3 import Connection

from attrs import frozen

from a2al._runtime.agent_store import AgentStore


@frozen
class ForwardedCall:
    """The call that the current task is making for another process, or for none.

    Attributes:
        key: What `call_key` gives for it, or None on a node that is not shared.
        is_repeat: Whether an earlier owner may have carried it out.
        directory: The working directory of the process that made it.
    """

    key: str | None = None
    is_repeat: bool = False
    directory: str = ""

    def record(self, db: Connection, result: str) -> None:
        """Keep the id of what the call has made."""
        if self.key:
            db.execute("INSERT OR IGNORE INTO call_results VALUES (?, ?)", [self.key, result])

    async def earlier_result(self, agent_store: AgentStore) -> str | None:
        """Give what `record` kept, if an earlier owner has carried the call out."""
        if not self.is_repeat:
            return None
        query = "SELECT result FROM checked_call_results WHERE key = ?"
        row = await agent_store.run(lambda tx: tx.db.execute(query, [self.key]).fetchone(), on_loop=True)
        return row[0] if row else None

    def absolute(self, path: Path) -> Path:
        return (Path(self.directory) / path).absolute()


current_call = ContextVar("a2al_forwarded_call", default=ForwardedCall())  # noqa: B039, since it is frozen


def call_key(process: str, number: int) -> str:
    """Name a call by its process and its number there. One process's keys sort by their numbers."""
    return f"{process}:{number:016x}"


def process_in(key: str | None) -> str:
    """The process that a call's key names. It is empty on a node that is not shared."""
    return (key or "").partition(":")[0]


def process_of(column: str) -> str:
    """The SQL for the process in a column of keys."""
    return f"substr({column}, 1, instr({column}, ':') - 1)"


def forget_results(db: Connection, process: str, below: int, unanswered: Collection[int]) -> None:
    """Forget the results that a process has been given."""
    kept = json.dumps([call_key(process, number) for number in unanswered])
    db.execute(
        "DELETE FROM call_results WHERE key >= ? AND key < ? AND key NOT IN (SELECT value FROM json_each(?))",
        [call_key(process, 0), call_key(process, below), kept],
    )


def forget_results_of_others(db: Connection, processes: Collection[str]) -> None:
    db.execute(
        f"DELETE FROM call_results WHERE {process_of('key')} NOT IN (SELECT value FROM json_each(?))",
        [json.dumps(list(processes))],
    )
