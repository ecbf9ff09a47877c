"""What a handler is told of its task, and can do for it."""

from collections.abc import Awaitable, Callable
from typing import final

from attrs import field, frozen

from a2al import AID, Agent
from a2al._base import arguments
from a2al.tasks import _arguments as checks


@final
@frozen
class Job:
    """Given to a handler's parameter of this type.

    `buyer` is None unless the task came over A2AL. `attempt` is above 1 when the task is run again after a
    restart. `accepted_at` is in Unix seconds, and is the same in every attempt.
    """

    id: str
    buyer: AID | None
    attempt: int
    accepted_at: float
    _agent: Agent = field(repr=False)
    _spend: Callable[[float], Awaitable[None]] = field(repr=False)

    async def report(self, units: float) -> None:
        """Count what the work has cost you towards the day's budget for free, paid or failed work."""
        if not 0 <= checks.number(units, "units") < 2**53:
            raise ValueError(f"`units` is a number from 0 up, not {units!r:.40}.")
        await self._spend(units)

    async def notify(self, text: str) -> None:
        """Send the buyer a note. A paid task has not been paid for yet, so keep its result out of this."""
        arguments.instance(text, "text", str, bytes)
        if self.buyer is None:
            raise LookupError("This buyer has no AID, so it cannot get notes. Check `job.buyer` first.")
        await self._agent.notes.send(self.buyer, text)
