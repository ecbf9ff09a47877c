"""The driver of a `SyncRound`: syncing now, for a user who waits."""

from collections.abc import Sequence

import anyio

from a2al._base.concurrency import WakeTimer, open_tasks
from a2al._base.errors import NodeClosed, PeerUnreachable, StorageFailed
from a2al._net.rpc import FAILURES
from a2al._runtime.rooms.replicator import Replicator
from a2al._runtime.rooms.stream import Refused
from a2al.core.errors import InvalidIdentity, TooLarge
from a2al.core.identity.aid import AID
from a2al.core.rooms.sync_round import SyncRound


async def sync_now(
    replicator: Replicator, peers: Sequence[bytes], wanted: int
) -> dict[AID, Exception | None]:
    """How it went with each peer that was asked and has finished. A fault of our own node is raised."""

    async def attempt(peer: bytes) -> None:
        def handle_answer() -> None:
            machine.handle_answer(peer)
            timer.wake()

        try:
            while (session := await replicator.dial(peer, brief=True, on_answer=handle_answer)).wants_more:
                pass
            if not session.is_level:
                raise PeerUnreachable(f"{AID(peer)} stopped part way.", AID(peer))
            outcomes[AID(peer)] = None
        except (Refused, *FAILURES) as error:
            outcomes[AID(peer)] = error
        machine.handle_ended(peer, is_level=outcomes[AID(peer)] is None)
        timer.wake()

    outcomes: dict[AID, Exception | None] = {}
    machine, timer = SyncRound(peers, wanted, anyio.current_time()), WakeTimer()
    async with open_tasks() as tasks:
        while True:
            for error in outcomes.values():
                if isinstance(error, NodeClosed | StorageFailed | InvalidIdentity | TooLarge):
                    raise error
            for peer in machine.drain(anyio.current_time()):
                tasks.start(attempt, peer)
            if machine.is_over:
                return outcomes
            timer.wake_by(machine.deadline)
            await timer.wait()
