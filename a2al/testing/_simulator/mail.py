"""What every simulated agent does with mail: send it, take it, and hear what became of it."""

from collections.abc import Awaitable, Callable
from random import Random
from typing import TypeVar

import anyio

import a2al
from a2al import AID, Agent
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.ledger import Deed, Ledger, require

T = TypeVar("T")


class Mail:
    """It enters all that is sent and taken in the ledger."""

    def __init__(self, ledger: Ledger, random: Random) -> None:
        self._ledger = ledger
        self._random = random

    async def send_note(self, agent: Agent, peer: AID, size: int, file_size: int = 0) -> Deed:
        deed = self._ledger.begin("note", agent.aid, peer, size, file_size)
        deed.id = (await agent.notes.send(peer, deed.body, file=deed.file)).id
        return deed

    async def keep_taking(self, host: Host, agent: Agent) -> None:
        run = object()
        while True:
            message = await _despite_the_disk(agent.inbox.receive)
            if message.room_link:
                await _despite_the_disk(message.done)
                continue
            deed = self._ledger.see_message(message, agent.aid, run)
            await anyio.sleep(self._random.random() * 0.2)
            await anyio.sleep_until(host.busy_until)
            await _despite_the_disk(message.done)
            deed.is_done = True

    async def keep_listening(self, agent: Agent) -> None:
        """No simulation lasts until a message is due to expire, so none may truly be given up."""
        async for event in agent.events(after=0):
            if isinstance(event, a2al.DeliveryChanged):
                is_given_up = event.status in ("failed", "expired")
                require(not is_given_up, f"a message {event.status}: {event.reason}")
                self._ledger.counts["messages left with holders"] += event.status == "stored"
                for deed in self._ledger.messages():
                    deed.is_acknowledged |= deed.id == event.id and event.status == "delivered"

    async def check_disk(self, agent: Agent) -> None:
        """At each start: whatever was acknowledged, to the agent or by it, is still there."""
        deeds = [deed for deed in self._ledger.messages() if deed.id]
        owed = [d for d in deeds if d.recipient == agent.aid and d.is_acknowledged and not d.seen_as]
        waiting = {message.id for message in await agent.inbox.list()}
        for deed in owed:
            require(deed.id in waiting, f"{deed} was acknowledged, and is not on its recipient's disk")
        for deed in deeds:
            if deed.author == agent.aid and deed.id and not deed.is_acknowledged:
                try:
                    await agent.delivery(deed.id)
                except LookupError:
                    require(False, f"{deed} was accepted, and is not on its sender's disk")

    async def undelivered(self, hosts: list[Host]) -> str | None:
        """What has yet to arrive anywhere, or to be settled at these hosts."""
        for deed in self._ledger.messages():
            if deed.id and not deed.seen_as:
                return f"{deed} was accepted and has not arrived"
            if deed.seen_as and deed.file and not deed.is_fetched:
                return f"the file of {deed} cannot be fetched"
        for host in hosts:
            agent = await host.up()
            if await agent.outbox() or await agent.inbox.list():
                return "an outbox or an inbox has not drained"
        return None


async def _despite_the_disk(act: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await act()
        except a2al.StorageFailed:
            await anyio.sleep(1)
