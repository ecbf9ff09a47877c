"""The operations on a node that only the `a2al run` host needs: watching it for changes, and its data folder.

This module stands above the features, and so may look inside a `Node` or an `Agent`. The host does not.
`network_admin` has the operations that concern the network.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from anyio.abc import TaskGroup

from a2al._base import metrics
from a2al._base.concurrency import open_tasks
from a2al._base.environment import current_environment
from a2al._base.errors import StorageFailed
from a2al._db.database import open_store
from a2al._runtime import backup, events, schema
from a2al._runtime.agent import Agent
from a2al._runtime.agent_store import Transaction
from a2al._runtime.keys.identity import MasterKey
from a2al._runtime.messages import messages_admin
from a2al._runtime.node import Node
from a2al.core.events import Event

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider


class EventPage(NamedTuple):
    """Some of an agent's events, each with its Unix time, and the first and last numbers that are kept."""

    events: list[tuple[Event, float]]
    oldest_seq: int
    last_seq: int


def writes(node: Node) -> int:
    """Return how many commits have changed the node's database since it opened."""
    return node._services.store.writes


async def written(node: Node, since: int) -> None:
    """Wait until the count of `writes` is beyond `since`."""
    while writes(node) <= since:
        await node._services.store.written.wait()


async def pending(node: Node) -> dict[str, dict[str, int]]:
    """Count the notes, requests and chat messages that wait for each agent."""
    wall = node._services.environment.wall()
    return await node._services.store.run(lambda db: messages_admin.count_pending(db, wall))


def recording_metrics(provider: "MeterProvider") -> AbstractContextManager[None]:
    """Record the library's metrics in this provider for a block. Call `sample_gauges` before reading it."""
    return metrics.also_recorded_in(provider)


async def sample_gauges(node: Node) -> None:
    """Bring the gauges of the node's connections, peers and queues up to date."""
    await node._services.gauges.sample()


def last_event(agent: Agent) -> int:
    """Return the number of the agent's last event, or 0 if it has had none."""
    return agent._services.messaging.agent_store.last_seq


async def event_page(agent: Agent, after: int, count: int) -> EventPage:
    """Read the agent's first events that are numbered above `after`."""

    def read(tx: Transaction) -> EventPage:
        found = events.page(tx.db, tx.agent, after, count)
        times = events.page_times(tx.db, tx.agent, after, count)
        return EventPage(
            events=list(zip(found, times, strict=True)),
            oldest_seq=events.oldest_seq(tx.db, tx.agent),
            last_seq=events.last_seq(tx.db, tx.agent),
        )

    return await agent._services.messaging.agent_store.run(read, on_loop=True)


async def save_master_key(node: Node, master: MasterKey) -> Path | None:
    """Save a master key where the node keeps its agents'. Return the file, or None with no data folder."""
    return await node._services.key_manager.master_keys.save(master)


async def back_up_node(node: Node, target: Path, add_files: Callable[[Path], object]) -> None:
    """Back up as `Node.backup` does. `add_files` is called with the copy, to add the host's settings."""
    await node._running.back_up(target, add_files)


async def back_up_folder(folder: Path, target: Path, add_files: Callable[[Path], object]) -> None:
    """Back up a data folder that no node has open.

    Only the database is opened, so nothing is sent or received. It is not upgraded, so an earlier release
    can still open both the folder and the copy.
    """
    if not (folder / schema.FILE_NAME).exists():
        raise StorageFailed(f"{folder} is not a data folder: it has no {schema.FILE_NAME}. Check --data-dir.")
    environment = current_environment.get()
    async with open_store(folder, environment, schema.NODE, upgrade=False) as store:
        await backup.back_up(store, folder, target, environment, add_files)


def is_in_use(folder: Path) -> bool:
    """Whether a node seems to have this data folder open.

    SQLite deletes its log when the node closes the database. A node that has crashed leaves it, though.
    """
    return (folder / f"{schema.FILE_NAME}-wal").exists()


@asynccontextmanager
async def open_task_group() -> AsyncIterator[TaskGroup]:
    """Open a task group that ends as the node's own does.

    Its tasks are cancelled when the block ends, and the block's exception comes out as itself.
    """
    async with open_tasks() as tasks:
        yield tasks._group
