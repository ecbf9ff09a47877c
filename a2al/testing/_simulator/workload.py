"""What each agent does: it serves, reads its inbox and its room, and acts at random, by the public API."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from contextlib import suppress
from random import Random
from typing import Any

import anyio

import a2al
from a2al import AID, Agent
from a2al._base.concurrency import open_tasks
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.ledger import Deed, Ledger, require
from a2al.testing._simulator.mail import Mail
from a2al.testing._simulator.room import SharedRoom

ACTS = ("call", "note", "chat", "entry", "object", "rotation")
PASSING = (a2al.PeerNotFound, a2al.PeerUnreachable, a2al.ConnectionLost, a2al.NotServing, TimeoutError)
"""What a call may raise in a storm. Anything else that escapes the API is a violation."""

Event = MutableMapping[str, Any]


class Workload:
    """Agents begin once `ready` is set, and act until `rest`."""

    def __init__(self, hosts: Sequence[Host], ledger: Ledger, random: Random) -> None:
        self.acts = random.sample(ACTS, random.randint(2, len(ACTS)))
        self.ready = anyio.Event()
        self.mail = Mail(ledger, random)
        self.room = SharedRoom(hosts, ledger, random)
        self._changes_members = random.random() < 0.5
        self._resting = anyio.Event()
        self._hosts = hosts
        self._ledger = ledger
        self._random = random
        self._pause_s = random.choice([3, 8, 20])

    def rest(self) -> None:
        self._resting.set()

    async def live(self, host: Host, agent: Agent) -> None:
        await self.ready.wait()
        await self.mail.check_disk(agent)
        await self.room.check_disk(host, agent)
        await agent.serve(self._app_of(agent), lifespan=False)
        async with open_tasks() as tasks:
            tasks.start(self.mail.keep_taking, host, agent)
            tasks.start(self.mail.keep_listening, agent)
            tasks.start(self.room.keep_following, host, agent)
            tasks.start(self._keep_fetching, host, agent)
            if self._changes_members:
                tasks.start(self._change_members, host, agent)
            while not self._resting.is_set():
                await anyio.sleep(self._random.random() * self._pause_s)
                peer = self._random.choice([other.aid for other in self._hosts if other is not host])
                if (act := self._random.choice(self.acts)) == "call":
                    tasks.start(self._try_call, host, agent, peer)
                else:
                    with host.allowing_refusals():
                        await self._act(act, host, agent, peer)
            await anyio.sleep_forever()

    async def call(self, agent: Agent, peer: AID) -> None:
        deed = self._ledger.begin("call", agent.aid, peer, self._random.choice([20, 20, 3000, 40_000]))
        response = await agent.fetch(peer, "/", content=deed.body)
        require(response.content == deed.body and deed.is_done, f"{deed} got another answer than its own")
        self._ledger.counts["calls"] += 1

    async def _change_members(self, host: Host, agent: Agent) -> None:
        async with open_tasks() as tasks:
            tasks.start(self.room.keep_changing_members, host, agent)
            await self._resting.wait()

    async def _try_call(self, host: Host, agent: Agent, peer: AID) -> None:
        with suppress(*PASSING), host.allowing_refusals():
            await self.call(agent, peer)

    async def _act(self, act: str, host: Host, agent: Agent, peer: AID) -> None:
        ledger, size = self._ledger, self._random.choice([20, 20, 300, 2000 if act == "entry" else 15_000])
        if act in ("note", "chat") and self._is_busy(peer):
            for _ in range(2):  # which is more than its inbox has room for
                await self.mail.send_note(agent, peer, 15_000, 0)
        elif act == "rotation":
            if self._random.random() < 0.2:
                await agent.rotate()
                ledger.counts["rotations"] += 1
        elif act == "entry":
            await self.room.append(host, agent, size)
        elif act == "chat":
            deed = ledger.begin("chat", agent.aid, peer, size)
            deed.id = (await agent.chat(peer).send(deed.body.decode())).id
        else:
            file_size = self._random.choice([1, 5000, 40_000]) if act == "object" else 0
            await self.mail.send_note(agent, peer, size, file_size)

    def _is_busy(self, peer: AID) -> bool:
        return any(host.aid == peer and host.busy_until > anyio.current_time() for host in self._hosts)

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

    async def _keep_fetching(self, host: Host, agent: Agent) -> None:
        while True:
            await anyio.sleep(5)
            for deed in self._ledger.messages():
                if deed.recipient == agent.aid and deed.file and deed.seen_as and not deed.is_fetched:
                    with suppress(a2al.ObjectUnavailable), host.allowing_refusals():
                        await self._fetch(agent, deed)

    async def _fetch(self, agent: Agent, deed: Deed) -> None:
        require(deed.ref, f"{deed} came without its file")
        assert deed.ref is not None
        require((await agent.objects.get(deed.ref)).read_bytes() == deed.file, f"{deed}'s file came altered")
        deed.is_fetched = True
        self._ledger.counts["objects"] += 1
