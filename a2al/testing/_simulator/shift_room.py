"""The room of the `shifts` scenario, whose members are seldom on together, and what must hold of it."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from random import Random

import anyio
from attrs import Factory, define

import a2al
from a2al import AID, Agent, Entry, Room
from a2al.testing._simulator.checks import PLAINTEXT, require

ENTRY_BYTES = (20, 300, 1500)
FILE_BYTES = (1, 5000, 100_000)


@define
class Appended:
    """An entry that a member began to append. `members` are those that its author then had in the room."""

    number: int
    author: AID
    body: bytes
    file: bytes | None
    members: set[AID]
    id: str | None = None
    is_retracted: bool = False
    fetched_by: set[AID] = Factory(set)

    def __str__(self) -> str:
        return f"entry {self.number}"


class ShiftRoom:
    """One room, and what each member has last shown of it. The last member may be `removed`, once."""

    def __init__(self, members: Sequence[AID], counts: Counter[str], random: Random) -> None:
        self.removed: AID | None = None
        self._members = members
        self._counts = counts
        self._random = random
        self._link = ""
        self._entries: list[Appended] = []
        self._logs: dict[AID, list[str]] = {}

    async def create(self, creator: Agent) -> None:
        """Create the room, write some history, and only then invite the others."""
        room = await creator.rooms.create("Shifts")
        self._link = room.link
        await self.append(creator)
        for member in self._members[1:]:
            await room.invite(member)

    async def join(self, agent: Agent) -> None:
        """Join if that is possible yet. The entries may be a shift behind the invitation."""
        if not await agent.rooms.list():
            with suppress(a2al.PeerUnreachable, a2al.NotAMember):
                await agent.rooms.join(self._link)
                self._counts["joins"] += 1

    async def append(self, agent: Agent) -> None:
        """Append an entry, sometimes with a file, and now and then retract it."""
        room = await self._room_of(agent)
        if room is None or agent.aid not in (members := await room.members()):
            return
        number = len(self._entries)
        body = (b"%d " % number + PLAINTEXT).ljust(self._random.choice(ENTRY_BYTES), b".")
        file = None
        if self._random.random() < 0.2:
            file = PLAINTEXT + self._random.randbytes(self._random.choice(FILE_BYTES))
        appended = Appended(number, agent.aid, body, file, set(members))
        self._entries.append(appended)
        with suppress(a2al.NotAMember):  # its removal may arrive meanwhile
            appended.id = (await room.append(body, file=file)).id
            self._counts["entries"] += 1
            if self._random.random() < 0.1:
                appended.is_retracted = True
                await room.retract(appended.id)
                self._counts["retractions"] += 1

    async def remove_last(self, creator: Agent) -> None:
        room = await self._room_of(creator)
        assert room is not None
        self.removed = self._members[-1]
        if self.removed in await room.members():
            await room.remove(self.removed)
            self._counts["removals from the room"] += 1

    async def check(self, agent: Agent, *, with_files: bool) -> None:
        """Check all that a member's replica shows, and remember its order."""
        room = await self._room_of(agent)
        if room is None:
            return
        entries = await room.read(canonical=True)
        self._logs[agent.aid] = [entry.id for entry in entries]
        for entry in entries:
            if entry.kind in ("msg", "file") and not entry.retracted:
                appended = self._check_entry(entry, agent.aid)
                if with_files and entry.file and agent.aid not in (self.removed, *appended.fetched_by):
                    await self._fetch(agent, entry, appended)
        for appended in self._entries:
            if appended.id and appended.author == agent.aid != self.removed:
                require(appended.id in self._logs[agent.aid], f"{appended} is not on its author's disk")

    def find_divergence(self) -> str | None:
        """Describe a way in which the members that remain have yet to agree."""
        remaining = [member for member in self._members if member != self.removed]
        if any(member not in self._logs for member in remaining):
            return "a member cannot join the room"
        log = self._logs[remaining[0]]
        if any(self._logs[member] != log for member in remaining):
            return "the room's replicas differ"
        for appended in self._standing():
            if appended.id not in log:
                return f"{appended} is in no replica"
        return None

    def find_missing_file(self) -> str | None:
        remaining = set(self._members) - {self.removed}
        for appended in self._standing():
            if appended.file and not appended.is_retracted and not appended.fetched_by >= remaining:
                return f"the file of {appended} has not reached every member"
        return None

    def _standing(self) -> list[Appended]:
        """The entries that every replica must get. A removal wins a race with the removed member's."""
        return [appended for appended in self._entries if appended.id and appended.author != self.removed]

    def _check_entry(self, entry: Entry, reader: AID) -> Appended:
        number, _, _ = entry.body.partition(b" ")
        appended = self._entries[int(number)]
        require(
            entry.body == appended.body and entry.author == appended.author, f"{appended} arrived altered"
        )
        was_known_removed = reader == self.removed and reader not in appended.members and appended.number > 0
        require(not was_known_removed, f"{appended} reached a member whose removal its author had seen")
        return appended

    async def _fetch(self, agent: Agent, entry: Entry, appended: Appended) -> None:
        assert entry.file is not None
        with suppress(a2al.ObjectUnavailable), anyio.move_on_after(5):  # which spares dialling every member
            path = await agent.objects.get(entry.file)
            require(path.read_bytes() == appended.file, f"the file of {appended} came altered")
            appended.fetched_by.add(agent.aid)
            self._counts["files of entries"] += appended.author != agent.aid

    async def _room_of(self, agent: Agent) -> Room | None:
        return next(iter(await agent.rooms.list()), None)
