"""What each agent does: it serves, reads its inbox and its room, and acts at random, by the public API."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from contextlib import suppress
from random import Random
from typing import Any

import anyio

import a2al
from a2al import AID, Agent, Room
from a2al._background import open_tasks
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.ledger import Deed, Ledger, require

ACTS = ("call", "note", "chat", "entry", "object", "rotation")
PASSING = (a2al.PeerNotFound, a2al.PeerUnreachable, a2al.ConnectionLost, a2al.NotServing, TimeoutError)
"""What a call may raise in a storm. Anything else that escapes the API is a violation."""

Event = MutableMapping[str, Any]


class Workload:
    """Agents begin once `room_id` is set, and act while `is_busy`."""

    def __init__(self, hosts: Sequence[Host], ledger: Ledger, random: Random) -> None:
        self.acts = random.sample(ACTS, random.randint(2, len(ACTS)))
        self.is_busy = True
        self.ready = anyio.Event()
        self.room_id = ""
        self._hosts = hosts
        self._ledger = ledger
        self._random = random
        self._pause_s = random.choice([3, 8, 20])

    async def live(self, host: Host, agent: Agent) -> None:
        await self.ready.wait()
        room = await agent.rooms.get(self.room_id)
        await self._check_disk(agent, room)
        await agent.serve(self._app_of(agent), lifespan=False)
        async with open_tasks() as tasks:
            tasks.start(self._keep_taking, agent)
            tasks.start(self._keep_following, room)
            tasks.start(self._keep_listening, agent)
            tasks.start(self._keep_fetching, agent)
            while self.is_busy:
                await anyio.sleep(self._random.random() * self._pause_s)
                peer = self._random.choice([other.aid for other in self._hosts if other is not host])
                if (act := self._random.choice(self.acts)) == "call":
                    tasks.start(self._try_call, agent, peer)
                else:
                    with suppress(a2al.StorageFailed):
                        await self._act(act, agent, peer, room)
            await anyio.sleep_forever()

    async def call(self, agent: Agent, peer: AID) -> None:
        deed = self._ledger.begin("call", agent.aid, peer, self._random.choice([20, 20, 3000, 40_000]))
        response = await agent.fetch(peer, "/", content=deed.body)
        require(response.content == deed.body and deed.is_done, f"{deed} got another answer than its own")
        self._ledger.counts["calls"] += 1

    async def _try_call(self, agent: Agent, peer: AID) -> None:
        with suppress(*PASSING):
            await self.call(agent, peer)

    async def _act(self, act: str, agent: Agent, peer: AID, room: Room) -> None:
        ledger, size = self._ledger, self._random.choice([20, 20, 300, 2000 if act == "entry" else 15_000])
        if act == "rotation":
            if self._random.random() < 0.2:
                await agent.rotate()
                ledger.counts["rotations"] += 1
        elif act == "entry":
            deed = ledger.begin("entry", agent.aid, None, size)
            deed.id = (await room.append(deed.body)).id
            ledger.counts["entries"] += 1
        elif act == "chat":
            deed = ledger.begin("chat", agent.aid, peer, size)
            deed.id = (await agent.chat(peer).send(deed.body.decode())).id
        else:
            file_size = self._random.choice([1, 5000, 40_000]) if act == "object" else 0
            deed = ledger.begin("note", agent.aid, peer, size, file_size)
            deed.id = (await agent.notes.send(peer, deed.body, file=deed.file)).id

    async def _check_disk(self, agent: Agent, room: Room) -> None:
        """At each start: whatever was acknowledged, to the agent or by it, is still there."""
        deeds = [deed for deed in self._ledger.deeds if deed.id]
        owed = [d for d in deeds if d.recipient == agent.aid and d.is_acknowledged and not d.seen_as]
        waiting = {message.id for message in await agent.inbox.list()}
        written = {entry.id for entry in await room.read(author=agent.aid)}
        for deed in owed:
            require(deed.id in waiting, f"{deed} was acknowledged, and is not on its recipient's disk")
        for deed in deeds:
            if deed.author == agent.aid and deed.kind == "entry":
                require(deed.id in written, f"{deed} was appended, and is not on its author's disk")
            elif deed.author == agent.aid and deed.id and not deed.is_acknowledged:
                try:
                    await agent.delivery(deed.id)
                except LookupError:
                    require(False, f"{deed} was accepted, and is not on its sender's disk")

    def _app_of(self, agent: Agent) -> Callable[..., Awaitable[None]]:
        async def echo(
            scope: Event, receive: Callable[[], Awaitable[Event]], send: Callable[[Event], Awaitable[None]]
        ) -> None:
            body, event = b"", dict[str, Any](more_body=True)
            while event.get("more_body"):
                body += (event := dict(await receive())).get("body", b"")
            if event["type"] == "http.request":
                self._ledger.see_call(body, a2al.caller(scope), agent.aid)
                await send({"type": "http.response.start", "status": 200})
                await send({"type": "http.response.body", "body": body})

        return echo

    async def _keep_taking(self, agent: Agent) -> None:
        run = object()
        while True:
            message = await _despite_the_disk(agent.inbox.receive)
            deed = self._ledger.see_message(message, agent.aid, run)
            await anyio.sleep(self._random.random() * 0.2)
            await _despite_the_disk(message.done)
            deed.is_done = True

    async def _keep_following(self, room: Room) -> None:
        run = object()
        async for entry in room.follow(after=0, kind="msg"):
            self._ledger.see_entry(entry, run)

    async def _keep_listening(self, agent: Agent) -> None:
        async for event in agent.events(after=0):
            if isinstance(event, a2al.DeliveryChanged):
                require(
                    event.status not in ("failed", "expired"), f"a message {event.status}: {event.reason}"
                )
                self._ledger.counts["messages left with holders"] += event.status == "stored"
                for deed in self._ledger.messages():
                    deed.is_acknowledged |= deed.id == event.id and event.status == "delivered"

    async def _keep_fetching(self, agent: Agent) -> None:
        while True:
            await anyio.sleep(5)
            for deed in self._ledger.messages():
                if deed.recipient == agent.aid and deed.file and deed.seen_as and not deed.is_fetched:
                    with suppress(a2al.ObjectUnavailable, a2al.StorageFailed):
                        await self._fetch(agent, deed)

    async def _fetch(self, agent: Agent, deed: Deed) -> None:
        require(deed.ref, f"{deed} came without its file")
        assert deed.ref is not None
        require((await agent.objects.get(deed.ref)).read_bytes() == deed.file, f"{deed}'s file came altered")
        deed.is_fetched = True
        self._ledger.counts["objects"] += 1


async def _despite_the_disk(act: Callable[[], Awaitable[Any]]) -> Any:
    while True:
        try:
            return await act()
        except a2al.StorageFailed:
            await anyio.sleep(1)
