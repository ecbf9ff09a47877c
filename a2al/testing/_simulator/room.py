"""The members' room: writing and following it, changing its members, and comparing its replicas."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from random import Random

import anyio

import a2al
from a2al import Agent, Role
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.ledger import Deed, Ledger, require

REFUSALS = (a2al.NotAMember, a2al.StorageFailed, a2al.InvalidIdentity, a2al.PeerUnreachable)
RETRACTED_ONE_IN = 4  # so that replicas must agree across tombstones too


class SharedRoom:
    """The first host is its creator. The last is the guest, which is removed, leaves and is invited again."""

    def __init__(self, hosts: Sequence[Host], ledger: Ledger, random: Random) -> None:
        self._hosts = hosts
        self._creator = hosts[0]
        self._guest = hosts[-1]
        self._ledger = ledger
        self._random = random
        self._link = ""
        self._was_guest_removed = False
        self._has_guest_left = False

    async def create(self) -> None:
        creator, *others = [await host.up() for host in self._hosts]
        room = await creator.rooms.create("Simulation")
        self._link = room.link
        for agent in others:
            await room.invite(agent.aid)
            await (await agent.inbox.receive(timeout=900)).done()
            await agent.rooms.join(room.link)

    async def append(self, host: Host, agent: Agent, size: int) -> None:
        with self._unless_out(host):
            room = await agent.rooms.get(self._link)
            deed = self._ledger.begin("entry", agent.aid, None, size)
            deed.id = (await room.append(deed.body)).id
            self._ledger.counts["entries"] += 1
            if self._ledger.counts["entries"] % RETRACTED_ONE_IN == 0:
                await room.retract((await room.append("a slip", kind="slip")).id)

    async def keep_following(self, host: Host, agent: Agent) -> None:
        """A guest that has left joins again as soon as it may. One that was only removed never does."""
        while True:
            with self._unless_out(host):
                run, room = object(), await agent.rooms.get(self._link)
                async for entry in room.follow(after=0, kind="msg"):
                    self._ledger.see_entry(entry, run)
            await anyio.sleep(5)
            if self._has_guest_left and not await agent.rooms.list():
                with suppress(*REFUSALS):
                    await agent.rooms.join(self._link)
                    self._ledger.counts["joins after leaving"] += 1

    async def keep_changing_members(self, host: Host, agent: Agent) -> None:
        """The creator's part or the guest's."""
        while host in (self._creator, self._guest):
            await anyio.sleep(self._random.random() * (15 if host is self._creator else 60))
            with suppress(*REFUSALS):
                room = await agent.rooms.get(self._link)
                if host is self._guest:
                    self._has_guest_left = True
                    await room.leave()
                    self._ledger.counts["departures from the room"] += 1
                elif not await self._invite_guest(agent):
                    self._was_guest_removed = True
                    await room.remove(self._guest.aid)
                    self._ledger.counts["removals from the room"] += 1

    async def check_disk(self, host: Host, agent: Agent) -> None:
        """At each start: what the agent appended is still there."""
        if not self._may_be_out(host):
            room = await agent.rooms.get(self._link)
            written = {entry.id for entry in await room.read(author=agent.aid)}
            for deed in self._entries():
                is_lost = deed.author == agent.aid and deed.id not in written
                require(not is_lost, f"{deed} was appended, and is not on its author's disk")

    async def unshared(self) -> str | None:
        with suppress(a2al.InvalidIdentity):
            await self._invite_guest(await self._creator.up())
        try:
            rooms = [await (await host.up()).rooms.get(self._link) for host in self._hosts]
            views = [
                ([e.id for e in await room.read(canonical=True)], await room.members()) for room in rooms
            ]
        except a2al.NotAMember:
            return "a member that left cannot join again"
        if (role := (await rooms[-1].status()).role) is not Role.MEMBER:
            return f"a member that was invited again is {role}"
        if any(view != views[0] for view in views):
            return "the room's replicas differ"
        for deed in self._entries():
            may_be_hidden = (
                self._was_guest_removed and deed.author == self._guest.aid
            )  # a removal wins a race
            if deed.id not in views[0][0] and not may_be_hidden:
                return f"{deed} is in no replica"
        return None

    async def _invite_guest(self, creator: Agent) -> bool:
        """Return whether it was out."""
        room = await creator.rooms.get(self._link)
        if self._guest.aid in await room.members():
            return False
        await room.invite(self._guest.aid)
        self._ledger.counts["second invitations"] += 1
        return True

    def _entries(self) -> list[Deed]:
        return [deed for deed in self._ledger.deeds if deed.kind == "entry" and deed.id]

    def _may_be_out(self, host: Host) -> bool:
        return host is self._guest and (self._was_guest_removed or self._has_guest_left)

    @contextmanager
    def _unless_out(self, host: Host) -> Iterator[None]:
        try:
            yield
        except a2al.NotAMember:
            require(self._may_be_out(host), "a member that never left and was never removed is out")
