"""What the host reads to report changes: the node's commits, what waits for its agents, and their events."""

from typing import NamedTuple

from a2al._runtime import events
from a2al._runtime.agent import Agent
from a2al._runtime.agent_store import Transaction
from a2al._runtime.messages import messages_admin
from a2al._runtime.node import Node
from a2al.core.events import Event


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


def last_event(agent: Agent) -> int:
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
