"""The mirror, a copy of the log in a room that outlives the host, and checking a log with no host at all.

The room decides nothing: only what the host has already logged is copied to it.
"""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import anyio

from a2al import AID, A2ALError, Agent, Entry, InvalidAID, Role, Room
from a2al._app_support import canonical_json
from a2al._base import arguments
from a2al._base.concurrency import Notifier
from a2al.coalition import _arguments as checks
from a2al.coalition import _storage as storage
from a2al.coalition._errors import HostFaulty
from a2al.coalition._rules import messages
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.state import Stage
from a2al.coalition._rules.view import State
from a2al.core.backoff import Backoff

KIND = "coalition"
INLINE_BYTES_MAX = 2048
RECORD_BYTES_MAX = 256 * 1024
MIRROR_BACKOFF = Backoff(first_s=1, max_s=60)

logger = logging.getLogger("a2al.coalition")


class MirrorWriter:
    """Copies a host's log to its mirror, and keeps the room's members in step with the coalition's.

    The room itself says how far the copy has got, so a crash repeats nothing.
    """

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
            written = self._written
            self._written = None  # unknown, if this is cut short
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
        aid = self._chain.log_state.participants[participant].card.aid if participant else None
        if aid:
            is_in = (await self._room.members()).get(aid) is Role.MEMBER
            if joiner and not is_in:
                await self._room.invite(aid)
            elif not joiner and is_in and not self._is_over():
                await self._room.remove(aid)
        content = storage.dump(record).encode()
        if len(content) <= INLINE_BYTES_MAX:
            await self._room.append(content, kind=KIND)
        else:
            await self._room.append(kind=KIND, file=content)

    def _is_over(self) -> bool:
        return self._chain.log_state.stage is Stage.DISSOLVE


async def follow_mirror(agent: Agent, host: AID, link: str, report: Callable[[int], None]) -> None:
    """Join a mirror as a member, and follow it until cancelled.

    It fetches large records while somebody has them, and reports how many records this node holds.
    """

    async def follow() -> None:
        room = await agent.rooms.join(link)
        count = 0
        # The room's invitation has served its purpose, and the agent's program need not see it.
        for message in await agent.inbox.list():
            if (message.sender, message.room_link) == (host, link):
                await message.done()
        async for entry in room.follow(after=0, kind=KIND, author=host):
            await _content(agent, entry)
            count += 1
            report(count)

    await _keep_trying(follow)


async def read_mirror(agent: Agent, link: str) -> list[dict[str, Any]]:
    """Read the log in this agent's replica of a mirror, for `replay`. It needs no host.

    Only what the room's creator wrote is read.

    Args:
        agent: An agent that is in the mirror's room.
        link: The room's link, as in `member.mirror` or `host.mirror`.

    Returns:
        The records, which have not been checked.

    Raises:
        NotAMember: The agent does not have this room.
        ObjectUnavailable: Nobody has one of the large records.
        HostFaulty: The host has retracted a record, or one is not JSON.
    """
    arguments.instance(agent, "agent", Agent)
    room = await agent.rooms.get(arguments.text(link, "link"))
    [creator] = [aid for aid, role in (await room.members()).items() if role is Role.CREATOR]
    try:
        return [
            canonical_json.read(await _content(agent, one))
            for one in await room.read(kind=KIND, author=creator)
        ]
    except canonical_json.BadDocument as error:
        raise HostFaulty(
            f"The host has retracted a record of the mirror, or it is not JSON: {error}."
        ) from None


async def _content(agent: Agent, entry: Entry) -> bytes:
    if not entry.file:
        return entry.body
    path = await agent.objects.get(entry.file, max_bytes=RECORD_BYTES_MAX)
    return await anyio.Path(path).read_bytes()


async def _keep_trying(work: Callable[[], Awaitable[None]]) -> None:
    """Run the work again whenever it fails. A mirror that lags holds up nothing else."""
    for delay_s in MIRROR_BACKOFF.delays_s():
        try:
            await work()
        except (A2ALError, ValueError, OSError) as error:
            logger.debug("The mirror is behind: %s", error)
        await anyio.sleep(delay_s)


def replay(
    log: Iterable[Mapping[str, Any]],
    *,
    host: AID | str,
    receipts: Iterable[Mapping[str, Any]] = (),
    viewer: str | None = None,
) -> State:
    """Check a whole log by the rules, offline.

    Members do not sign the order of events, so only `receipts` show a log that was cut short or forked.

    Args:
        log: The records from the first, as in `member.log` or from `read_mirror`.
        host: The AID that must be the log's host.
        receipts: Receipts that the log must agree with, as in `member.receipts`.
        viewer: The participant, such as `p2`, whose asks and tasks the state is to show.

    Returns:
        The state at the log's last event.

    Raises:
        HostFaulty: The log breaks the rules, is another host's, or contradicts a receipt.
        InvalidAID: `host` is not an AID.
        ValueError: `viewer` is not a participant's id.
    """
    _check_list(log, "log")
    _check_list(receipts, "receipts")
    arguments.instance(host, "host", AID, str, bytes)
    try:
        aid = AID(host)
    except InvalidAID as error:
        raise InvalidAID(f"`host` is the host's AID. {error}") from None
    if viewer is not None:
        checks.participant(viewer, "viewer")
    chain = Chain.of(log)
    if chain.host.aid != aid:
        raise HostFaulty(f"This log's host is {chain.host.url}, and not {aid}.")
    for receipt in receipts:
        chain.confirm(chain.read_receipt(receipt))
    return chain.state(viewer, chain.clock, {})


def _check_list(value: object, name: str) -> None:
    """Refuse unparsed JSON or a single item, which would otherwise be held against the host."""
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise TypeError(f"`{name}` is a list, such as `member.{name}`, not {type(value).__name__}.")
