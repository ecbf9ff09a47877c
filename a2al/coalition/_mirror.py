"""The accepted log, copied to an A2AL room so that it outlives its host. The room decides nothing."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from a2al import AID, A2ALError, Agent, Entry, Role, Room
from a2al._app_support import canonical_json as documents
from a2al._base import arguments
from a2al._base.concurrency import Notifier
from a2al.coalition import _storage as storage
from a2al.coalition._errors import HostFaulty
from a2al.coalition._rules import messages
from a2al.coalition._rules.board import Stage
from a2al.coalition._rules.chain import Chain

KIND = "coalition"
INLINE_BYTES_MAX = 2048
RECORD_BYTES_MAX = 256 * 1024
PAUSES_S = 1, 60

logger = logging.getLogger("a2al.coalition")


class Scribe:
    """The host's end. The room itself says how far it has got, so a crash repeats nothing."""

    def __init__(self, room: Room, chain: Chain, changed: Notifier) -> None:
        self._room = room
        self._chain = chain
        self._changed = changed
        self._lock = anyio.Lock()
        self._written: int | None = None

    async def keep_copying(self) -> None:
        async def copy() -> None:
            while True:
                await self.catch_up()
                if (self._written or 0) >= len(self._chain.records):
                    await self._changed.wait()

        await _keep_trying(copy)

    async def catch_up(self) -> None:
        async with self._lock:
            written, self._written = self._written, None  # unknown, if this is cut short
            if written is None:
                written = len(await self._room.read(kind=KIND, author=self._chain.host.aid))
            while written < len(self._chain.records):
                await self._copy(self._chain.records[written])
                written += 1
            self._written = written

    async def _copy(self, record: dict[str, Any]) -> None:
        envelope = record["envelope"]
        joiner = envelope["on_behalf_of"] if envelope["type"] == "coalition.join" else None
        participant = joiner or messages.departed(envelope)
        if participant and (aid := self._chain.board.people[participant].card.aid):
            is_in = (await self._room.members()).get(aid) is Role.MEMBER
            if joiner and not is_in:
                await self._room.invite(aid)
            elif not joiner and is_in and not self._is_over():
                await self._room.remove(aid)
        content = storage.dump(record).encode()
        await (
            self._room.append(content, kind=KIND)
            if len(content) <= INLINE_BYTES_MAX
            else self._room.append(kind=KIND, file=content)
        )

    def _is_over(self) -> bool:
        return self._chain.board.stage is Stage.DISSOLVE


async def follow_mirror(agent: Agent, host: AID, link: str, report: Callable[[int], None]) -> None:
    """A member's end: join, fetch large records while somebody has them, and report how many are held."""

    async def follow() -> None:
        room, count = await agent.rooms.join(link), 0
        for message in await agent.inbox.list():
            if (message.sender, message.room_link) == (host, link):
                await message.done()
        async for entry in room.follow(after=0, kind=KIND, author=host):
            await _content(agent, entry)
            report(count := count + 1)

    await _keep_trying(follow)


async def read_mirror(agent: Agent, link: str) -> list[dict[str, Any]]:
    """The log in this agent's replica of a mirror, for `replay`. It needs no host.

    Only what the room's creator wrote is read. A large record that nobody has raises `ObjectUnavailable`.
    """
    arguments.instance(agent, "agent", Agent)
    room = await agent.rooms.get(arguments.text(link, "link"))
    [creator] = [aid for aid, role in (await room.members()).items() if role is Role.CREATOR]
    try:
        return [
            documents.read(await _content(agent, one)) for one in await room.read(kind=KIND, author=creator)
        ]
    except documents.BadDocument as error:
        raise HostFaulty(
            f"The host has retracted a record of the mirror, or it is not JSON: {error}."
        ) from None


async def _content(agent: Agent, entry: Entry) -> bytes:
    if not entry.file:
        return entry.body
    return await anyio.Path(await agent.objects.get(entry.file, max_bytes=RECORD_BYTES_MAX)).read_bytes()


async def _keep_trying(work: Callable[[], Awaitable[None]]) -> None:
    """A mirror that lags holds up nothing else."""
    pause = PAUSES_S[0]
    while True:
        try:
            await work()
        except (A2ALError, ValueError, OSError) as error:
            logger.debug("The mirror is behind: %s", error)
        await anyio.sleep(pause)
        pause = min(2 * pause, PAUSES_S[1])
