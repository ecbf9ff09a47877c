"""Syncing now, for a user who waits: asking members in turn until enough have answered."""

from collections.abc import Sequence

import anyio

from a2al._errors import NodeClosed, PeerUnreachable, StorageFailed
from a2al._features.rooms.replicator import Replicator
from a2al._features.rooms.stream import Refused
from a2al._net.exchange import FAILURES
from a2al._tasks import Alarm, open_tasks
from a2al.core.errors import InvalidIdentity, TooLarge
from a2al.core.identity.aid import AID

STAGGER_S = 0.5
STRAGGLERS_S = 1.0  # for the others to answer, if one has


async def rally(replicator: Replicator, peers: Sequence[bytes], wanted: int) -> dict[AID, Exception | None]:
    """How it went with each peer that was asked and has finished. A fault of our own node is raised."""

    async def attempt(peer: bytes) -> None:
        def handle_answer() -> None:
            answered.add(peer)
            alarm.ring()

        try:
            while (session := await replicator.dial(peer, brief=True, on_answer=handle_answer)).wants_more:
                pass
            if not session.is_level:
                raise PeerUnreachable(f"{AID(peer)} stopped part way.", AID(peer))
            outcomes[AID(peer)] = None
        except (Refused, *FAILURES) as error:
            outcomes[AID(peer)] = error
        silent.discard(peer)
        answered.discard(peer)
        alarm.ring()

    outcomes: dict[AID, Exception | None] = {}
    silent, answered, left, alarm = set[bytes](), set[bytes](), list(peers), Alarm()
    began_at = asked_at = anyio.current_time()
    async with open_tasks() as tasks:
        while True:
            for error in outcomes.values():
                if isinstance(error, NodeClosed | StorageFailed | InvalidIdentity | TooLarge):
                    raise error
            silent -= answered
            now, done = anyio.current_time(), sum(error is None for error in outcomes.values())
            is_enough = done >= wanted or (done and now >= began_at + STRAGGLERS_S) or not (silent or left)
            if is_enough and not answered:
                return outcomes
            hoped = len(silent) if now < asked_at + STAGGER_S else 0
            if left and not is_enough and done + len(answered) + hoped < wanted:
                silent.add(peer := left.pop(0))
                tasks.start(attempt, peer)
                asked_at = now
                continue
            for deadline in (asked_at + STAGGER_S, began_at + STRAGGLERS_S):
                alarm.ring_by(deadline if deadline > now else None)
            await alarm.wait()
