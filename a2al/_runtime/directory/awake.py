"""The driver of `AwakeSelection`, which dials providers to learn which of them answer."""

from collections.abc import Sequence

from a2al._base.concurrency import open_tasks
from a2al._base.driver import MachineLoop
from a2al._base.errors import NodeClosed, PeerNotFound, PeerUnreachable
from a2al._net.dialler import Dialler
from a2al._net.pool import Pool
from a2al._runtime.context import AgentContext
from a2al.core.dht.awake import AwakeSelection, Probe
from a2al.core.dht.payloads import Listing
from a2al.core.identity.aid import AID


class AwakeFilter:
    """Picks out the listings whose agents answer. It dials through the pool, which keeps the connections."""

    def __init__(self, agent_context: AgentContext, pool: Pool, dialler: Dialler) -> None:
        self._agent_context = agent_context
        self._pool = pool
        self._dialler = dialler

    async def select(self, listings: Sequence[Listing], limit: int | None) -> list[Listing]:
        """Give up to `limit` of them, at random. Dials that are under way at the end go on in the pool."""
        environment = self._agent_context.environment
        by_aid = {listing.aid: listing for listing in listings}
        unreached = {peer for peer, _ in self._dialler.failures.items()}
        machine = AwakeSelection(list(by_aid), limit, unreached, environment.random)

        async def run_probe(probe: Probe) -> None:
            has_answered = await self._answers(probe.provider)
            machine.handle_outcome(probe.provider, environment.now(), has_answered=has_answered)
            loop.wake()

        async with open_tasks() as tasks:
            loop = MachineLoop(machine, lambda probe: tasks.start(run_probe, probe), environment)
            await loop.run(until=lambda: machine.chosen is not None)
        # A fault of our own fails every probe, and must not pass for the providers'.
        self._agent_context.check_can_sign()
        return [by_aid[aid] for aid in machine.chosen or ()]

    async def _answers(self, provider: AID) -> bool:
        try:
            self._agent_context.check_present()
            await self._pool.reach(self._agent_context.aid, provider)
        except (PeerNotFound, PeerUnreachable, NodeClosed):
            return False
        return True
