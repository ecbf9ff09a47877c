"""What the simulated agents do, all through the public API, and what they check as they do it.

Both scenarios use `MailWorkload`. `Workload` is the whole program of an agent in `members`, and adds calls,
files and a `RoomWorkload`.
"""

from collections.abc import Awaitable, Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from random import Random
from typing import Any, TypeVar

import anyio

import a2al
from a2al import AID, Agent, Role
from a2al._base.concurrency import open_tasks
from a2al.testing._simulator.checks import AgentAction, RunHistory, Violation, require
from a2al.testing._simulator.participant import SimulatedNode

T = TypeVar("T")
AsgiDict = MutableMapping[str, Any]

ACTIONS = ("call", "note", "chat", "entry", "object", "rotation")
LARGE_MESSAGE_BYTES = 15_000
LARGE_ENTRY_BYTES = 2000
RETRACTED_ONE_IN = 4  # so that replicas must agree across tombstones too

# What a call, and a change of the room's members, may raise under faults. Any other error is a violation.
CALL_ERRORS = (a2al.PeerNotFound, a2al.PeerUnreachable, a2al.ConnectionLost, a2al.NotServing, TimeoutError)
MEMBERSHIP_ERRORS = (a2al.NotAMember, a2al.StorageFailed, a2al.InvalidIdentity, a2al.PeerUnreachable)


class MailWorkload:
    """What agents do with messages: send them, receive them, and watch their deliveries."""

    def __init__(self, history: RunHistory, random: Random) -> None:
        self._history = history
        self._random = random

    async def send_note(self, agent: Agent, peer: AID, size: int, file_size: int = 0) -> None:
        note = self._history.begin("note", agent.aid, peer, size, file_size)
        delivery = await agent.notes.send(peer, note.body, file=note.file)
        note.id = delivery.id

    async def send_chat(self, agent: Agent, peer: AID, size: int) -> None:
        message = self._history.begin("chat", agent.aid, peer, size)
        delivery = await agent.chat(peer).send(message.body.decode())
        message.id = delivery.id

    async def keep_receiving(self, participant: SimulatedNode, agent: Agent) -> None:
        """Take each message from the inbox, check it, spend a moment on it, and mark it done."""
        reader = object()
        while True:
            message = await _retry_failed_writes(agent.inbox.receive)
            if message.room_link:  # an invitation, which is not in the history
                await _retry_failed_writes(message.done)
                continue
            operation = self._history.see_message(message, agent.aid, reader)
            await anyio.sleep(self._random.random() * 0.2)
            await anyio.sleep_until(participant.busy_until)
            await _retry_failed_writes(message.done)
            operation.is_done = True

    async def keep_watching_deliveries(self, agent: Agent) -> None:
        """Note each acknowledgement. No simulation lasts until a message is due to expire, so none may."""
        async for event in agent.events(after=0):
            if not isinstance(event, a2al.DeliveryChanged):
                continue
            require(event.status not in ("failed", "expired"), f"a message {event.status}: {event.reason}")
            if event.status == "stored":
                self._history.counts["messages left with holders"] += 1
            elif event.status == "delivered":
                for message in self._history.messages():
                    if message.id == event.id:
                        message.is_acknowledged = True

    async def check_disk(self, agent: Agent) -> None:
        """Check, at each start, that whatever was acknowledged to the agent or by it is still there."""
        accepted = [message for message in self._history.messages() if message.id]
        unread = [
            message
            for message in accepted
            if message.recipient == agent.aid and message.is_acknowledged and not message.received_id
        ]
        in_inbox = {message.id for message in await agent.inbox.list()}
        for message in unread:
            require(message.id in in_inbox, f"{message} was acknowledged, and is not on its recipient's disk")
        for message in accepted:
            if message.author == agent.aid and message.id and not message.is_acknowledged:
                try:
                    await agent.delivery(message.id)
                except LookupError:
                    require(False, f"{message} was accepted, and is not on its sender's disk")

    async def find_undelivered(self, participants: Sequence[SimulatedNode]) -> str | None:
        """Describe something that has yet to arrive anywhere, or to be finished by these participants."""
        for message in self._history.messages():
            if message.id and not message.received_id:
                return f"{message} was accepted and has not arrived"
            if _has_file_to_fetch(message):
                return f"the file of {message} cannot be fetched"
        for participant in participants:
            agent = await participant.wait_for_agent()
            if await agent.outbox() or await agent.inbox.list():
                return "an outbox or an inbox has not drained"
        return None


def _has_file_to_fetch(message: AgentAction) -> bool:
    return message.file is not None and message.received_id is not None and not message.is_fetched


async def _retry_failed_writes(action: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await action()
        except a2al.StorageFailed:
            await anyio.sleep(1)


class RoomWorkload:
    """What agents do with the one room that they share: append to it, follow it, and change its members.

    The first participant is its creator. The last is the transient member, which is removed, leaves, and is
    invited again.
    """

    def __init__(self, participants: Sequence[SimulatedNode], history: RunHistory, random: Random) -> None:
        self._participants = participants
        self._creator = participants[0]
        self._transient = participants[-1]
        self._history = history
        self._random = random
        self._link = ""
        self._was_transient_removed = False
        self._has_transient_left = False

    async def create(self) -> None:
        """Create the room, and have everybody join it."""
        creator, *others = [await participant.wait_for_agent() for participant in self._participants]
        room = await creator.rooms.create("Simulation")
        self._link = room.link
        for agent in others:
            await room.invite(agent.aid)
            invitation = await agent.inbox.receive(timeout=900)
            await invitation.done()
            await agent.rooms.join(room.link)

    async def append(self, participant: SimulatedNode, agent: Agent, size: int) -> None:
        """Append an entry. Now and then append one more, and retract that."""
        with self._checking_membership(participant):
            room = await agent.rooms.get(self._link)
            operation = self._history.begin("entry", agent.aid, None, size)
            entry = await room.append(operation.body)
            operation.id = entry.id
            self._history.counts["entries"] += 1
            if self._history.counts["entries"] % RETRACTED_ONE_IN == 0:
                mistake = await room.append("a slip", kind="slip")
                await room.retract(mistake.id)

    async def keep_following(self, participant: SimulatedNode, agent: Agent) -> None:
        """Check each entry as it comes.

        A member that has left joins again as soon as it may. One that was only removed never calls `join`.
        """
        while True:
            with self._checking_membership(participant):
                reader = object()
                room = await agent.rooms.get(self._link)
                async for entry in room.follow(after=0, kind="msg"):
                    self._history.see_entry(entry, reader)
            await anyio.sleep(5)
            if self._has_transient_left and not await agent.rooms.list():
                with suppress(*MEMBERSHIP_ERRORS):
                    await agent.rooms.join(self._link)
                    self._history.counts["joins after leaving"] += 1

    async def keep_changing_members(self, participant: SimulatedNode, agent: Agent) -> None:
        """Have the transient member leave now and then, and the creator remove it and invite it by turns."""
        if participant not in (self._creator, self._transient):
            return
        interval_max_s = 15 if participant is self._creator else 60
        while True:
            await anyio.sleep(self._random.random() * interval_max_s)
            with suppress(*MEMBERSHIP_ERRORS):
                room = await agent.rooms.get(self._link)
                if participant is self._transient:
                    self._has_transient_left = True
                    await room.leave()
                    self._history.counts["departures from the room"] += 1
                elif not await self._invite_transient(agent):
                    self._was_transient_removed = True
                    await room.remove(self._transient.aid)
                    self._history.counts["removals from the room"] += 1

    async def check_disk(self, participant: SimulatedNode, agent: Agent) -> None:
        """Check, at each start, that what the agent appended is still there."""
        if self._may_be_out(participant):
            return
        room = await agent.rooms.get(self._link)
        stored = {entry.id for entry in await room.read(author=agent.aid)}
        for entry in self._history.appended_entries():
            if entry.author == agent.aid:
                require(entry.id in stored, f"{entry} was appended, and is not on its author's disk")

    async def find_divergence(self) -> str | None:
        """Invite the transient member back, and describe a way in which the replicas have yet to agree."""
        with suppress(a2al.InvalidIdentity):
            await self._invite_transient(await self._creator.wait_for_agent())
        rooms = []
        logs = []
        memberships = []
        try:
            for participant in self._participants:
                agent = await participant.wait_for_agent()
                rooms.append(await agent.rooms.get(self._link))
            for room in rooms:
                logs.append([entry.id for entry in await room.read(canonical=True)])
                memberships.append(await room.members())
        except a2al.NotAMember:
            return "a member that left cannot join again"
        transient_status = await rooms[-1].status()
        if transient_status.role is not Role.MEMBER:
            return f"a member that was invited again is {transient_status.role}"
        if any(log != logs[0] for log in logs) or any(members != memberships[0] for members in memberships):
            return "the room's replicas differ"
        for entry in self._history.appended_entries():
            # A removal wins a race with the removed member's entries.
            may_be_hidden = self._was_transient_removed and entry.author == self._transient.aid
            if entry.id not in logs[0] and not may_be_hidden:
                return f"{entry} is in no replica"
        return None

    async def _invite_transient(self, creator: Agent) -> bool:
        """Invite the transient member if it is out of the room, and return whether it was."""
        room = await creator.rooms.get(self._link)
        if self._transient.aid in await room.members():
            return False
        await room.invite(self._transient.aid)
        self._history.counts["second invitations"] += 1
        return True

    def _may_be_out(self, participant: SimulatedNode) -> bool:
        return participant is self._transient and (self._was_transient_removed or self._has_transient_left)

    @contextmanager
    def _checking_membership(self, participant: SimulatedNode) -> Iterator[None]:
        """Suppress `NotAMember` if the participant may be out of the room. Otherwise it is a violation."""
        try:
            yield
        except a2al.NotAMember:
            require(self._may_be_out(participant), "a member that never left and was never removed is out")


class Workload:
    """The program of each agent in `members`: it serves calls, reads its inbox and room, and acts at random.

    Agents act from `start` until `stop`, and go on serving and reading after that. A run uses only some of
    the `ACTIONS`.
    """

    def __init__(self, participants: Sequence[SimulatedNode], history: RunHistory, random: Random) -> None:
        self.mail = MailWorkload(history, random)
        self.room = RoomWorkload(participants, history, random)
        self._actions = random.sample(ACTIONS, random.randint(2, len(ACTIONS)))
        self._changes_members = random.random() < 0.5
        self._interval_max_s = random.choice([3, 8, 20])
        self._started = anyio.Event()
        self._stopped = anyio.Event()
        self._participants = participants
        self._history = history
        self._random = random

    def start(self) -> None:
        self._started.set()

    def stop(self) -> None:
        self._stopped.set()

    async def run_agent(self, participant: SimulatedNode, agent: Agent) -> None:
        """Run one agent's program, from a start of its node until it is cancelled."""
        await self._started.wait()
        await self.mail.check_disk(agent)
        await self.room.check_disk(participant, agent)
        await agent.serve(self._echo_app(agent), lifespan=False)
        async with open_tasks() as tasks:
            tasks.start(self.mail.keep_receiving, participant, agent)
            tasks.start(self.mail.keep_watching_deliveries, agent)
            tasks.start(self.room.keep_following, participant, agent)
            tasks.start(self._keep_fetching_files, participant, agent)
            if self._changes_members:
                tasks.start(self._change_members_until_stopped, participant, agent)
            while not self._stopped.is_set():
                await anyio.sleep(self._random.random() * self._interval_max_s)
                peers = [other.aid for other in self._participants if other is not participant]
                peer = self._random.choice(peers)
                action = self._random.choice(self._actions)
                if action == "call":
                    tasks.start(self._try_call, participant, agent, peer)
                else:
                    with participant.ignoring_expected_errors():
                        await self._act(action, participant, agent, peer)
            await anyio.sleep_forever()

    async def call(self, agent: Agent, peer: AID) -> None:
        """Call a peer's app, and check the answer."""
        call = self._history.begin("call", agent.aid, peer, self._random.choice([20, 20, 3000, 40_000]))
        response = await agent.fetch(peer, "/", content=call.body)
        require(response.content == call.body and call.is_done, f"{call} got another answer than its own")
        self._history.counts["calls"] += 1

    async def _change_members_until_stopped(self, participant: SimulatedNode, agent: Agent) -> None:
        async with open_tasks() as tasks:
            tasks.start(self.room.keep_changing_members, participant, agent)
            await self._stopped.wait()

    async def _try_call(self, participant: SimulatedNode, agent: Agent, peer: AID) -> None:
        with suppress(*CALL_ERRORS), participant.ignoring_expected_errors():
            await self.call(agent, peer)

    async def _act(self, action: str, participant: SimulatedNode, agent: Agent, peer: AID) -> None:
        large_size = LARGE_ENTRY_BYTES if action == "entry" else LARGE_MESSAGE_BYTES
        size = self._random.choice([20, 20, 300, large_size])
        match action:
            case "note" | "chat" if self._is_busy(peer):
                for _ in range(2):  # which is more than its inbox has space for
                    await self.mail.send_note(agent, peer, LARGE_MESSAGE_BYTES)
            case "note":
                await self.mail.send_note(agent, peer, size)
            case "chat":
                await self.mail.send_chat(agent, peer, size)
            case "object":
                await self.mail.send_note(agent, peer, size, file_size=self._random.choice([1, 5000, 40_000]))
            case "entry":
                await self.room.append(participant, agent, size)
            case "rotation" if self._random.random() < 0.2:
                await agent.rotate()
                self._history.counts["rotations"] += 1

    def _is_busy(self, peer: AID) -> bool:
        now = anyio.current_time()
        return any(other.aid == peer and other.busy_until > now for other in self._participants)

    def _echo_app(self, agent: Agent) -> Callable[..., Awaitable[None]]:
        """Make an ASGI app that checks each call, and answers with its body."""

        async def echo(
            scope: AsgiDict,
            receive: Callable[[], Awaitable[AsgiDict]],
            send: Callable[[AsgiDict], Awaitable[None]],
        ) -> None:
            event = await receive()
            body = event.get("body", b"")
            while event.get("more_body"):
                event = await receive()
                body += event.get("body", b"")
            if event["type"] == "http.request":  # or else the caller has gone
                self._history.see_call(body, a2al.caller(scope), agent.aid)
                await send({"type": "http.response.start", "status": 200})
                await send({"type": "http.response.body", "body": body})

        return echo

    async def _keep_fetching_files(self, participant: SimulatedNode, agent: Agent) -> None:
        while True:
            await anyio.sleep(5)
            for message in self._history.messages():
                if message.recipient == agent.aid and _has_file_to_fetch(message):
                    with suppress(a2al.ObjectUnavailable), participant.ignoring_expected_errors():
                        await self._fetch_file(agent, message)

    async def _fetch_file(self, agent: Agent, message: AgentAction) -> None:
        if message.ref is None:
            raise Violation(f"{message} came without its file")
        path = await agent.objects.get(message.ref)
        require(path.read_bytes() == message.file, f"{message}'s file came altered")
        message.is_fetched = True
        self._history.counts["objects"] += 1
