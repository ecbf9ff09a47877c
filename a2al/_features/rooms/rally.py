"""The driver of a `Rally`: syncing now, for a user who waits."""

from collections.abc import Sequence

import anyio

from a2al._background import Alarm, open_tasks
from a2al._errors import NodeClosed, PeerUnreachable, StorageFailed
from a2al._features.rooms.replicator import Replicator
from a2al._features.rooms.stream import Refused
from a2al._net.exchange import FAILURES
from a2al.core.errors import InvalidIdentity, TooLarge
from a2al.core.identity.aid import AID
from a2al.core.rooms.rally import Rally


async def rally(replicator: Replicator, peers: Sequence[bytes], wanted: int) -> dict[AID, Exception | None]:
    """How it went with each peer that was asked and has finished. A fault of our own node is raised."""

    async def attempt(peer: bytes) -> None:
        def handle_answer() -> None:
            machine.handle_answer(peer)
            alarm.ring()

        try:
            while (session := await replicator.dial(peer, brief=True, on_answer=handle_answer)).wants_more:
                pass
            if not session.is_level:
                raise PeerUnreachable(f"{AID(peer)} stopped part way.", AID(peer))
            outcomes[AID(peer)] = None
        except (Refused, *FAILURES) as error:
            outcomes[AID(peer)] = error
        machine.handle_ended(peer, is_level=outcomes[AID(peer)] is None)
        alarm.ring()

    outcomes: dict[AID, Exception | None] = {}
    machine, alarm = Rally(peers, wanted, anyio.current_time()), Alarm()
    async with open_tasks() as tasks:
        while True:
            for error in outcomes.values():
                if isinstance(error, NodeClosed | StorageFailed | InvalidIdentity | TooLarge):
                    raise error
            for peer in machine.drain(anyio.current_time()):
                tasks.start(attempt, peer)
            if machine.is_over:
                return outcomes
            alarm.ring_by(machine.deadline)
            await alarm.wait()
