"""What a host knows of its members as readers of the log: the rules that they know, and who is listening."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from a2al._base.concurrency import Notifier
from a2al._db.database import Store
from a2al.coalition._door import Door
from a2al.coalition._errors import Refused
from a2al.coalition._rules.board import Stage
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.messages import RULES
from a2al.coalition._seats import Seat

NEXT_READ_S = 5  # within which a member that is listening asks for the next page

logger = logging.getLogger("a2al.coalition")


class Readers:
    """The host's record of who reads its log.

    A member of release 0.1.0 checks the log by the draft's rules alone, and would take one of our
    extensions for a fault of the host's.
    """

    def __init__(self, chain: Chain, door: Door, store: Store) -> None:
        self._chain = chain
        self._door = door
        self._store = store
        self._listening_until: dict[str, float] = {}  # of those who have not confirmed the coalition's end
        self._changed = Notifier()

    async def note_rules(self, seat: Seat, rules: int) -> None:
        """It is stored, since a member may be away when the host next has to know."""
        if seat.rules != rules:
            await self._store.run(
                lambda db: db.execute("UPDATE seats SET rules = ? WHERE number = ?", (rules, seat.number)),
                lambda: setattr(seat, "rules", rules),
                on_loop=True,
            )

    def may_extend(self) -> bool:
        """Whether an event can use an extension without stopping a member that takes part."""
        if self._chain.first_extension:
            return True
        people = self._chain.board.present()
        outdated = [
            seat.participant
            for seat in self._door.seats()
            if seat.rules < RULES and seat.participant in people and people[seat.participant].accepted
        ]
        if outdated:
            logger.warning(
                "Release 0.1.0 is still run by %s, so a plan waits for all who were named as its deciders.",
                ", ".join(outdated),
            )
        return not outdated

    def last_for(self, seat: Seat, after: int) -> int:
        """The last event that this member may read, and can check. `after` is how many it has."""
        left_at, extension = self._chain.board.people[seat.participant].left_at, self._chain.first_extension
        last = left_at or len(self._chain.records)
        if seat.rules >= RULES or not extension or extension > last:
            return last
        if after < extension - 1:
            return extension - 1
        if left_at:
            raise Refused("This member has left, or the host has removed it.", "unknown_participant")
        raise Refused(
            "The coalition now uses rules that release 0.1.0 of a2al-node cannot check. "
            "Upgrade, and join again with the same folder: the seat is kept.",
            "upgrade_needed",
        )

    @contextmanager
    def reading(self, seat: Seat, after: int) -> Iterator[None]:
        """Surrounds the answer to one read. An exception means that the member will not get it."""
        self._listening_until[seat.participant] = math.inf
        if self._chain.board.stage is Stage.DISSOLVE and after >= len(self._chain.records):
            self._forget(seat)
        try:
            yield
        except BaseException:
            self._forget(seat)
            raise
        if seat.participant in self._listening_until:
            self._listening_until[seat.participant] = anyio.current_time() + NEXT_READ_S

    async def wait_until_told(self) -> None:
        """After the end, until each member that is listening has confirmed it by its next read."""

        def is_awaited(participant: str) -> bool:
            is_listening = self._listening_until[participant] > anyio.current_time()
            return is_listening and self._chain.board.is_present(participant)

        with anyio.move_on_after(NEXT_READ_S):
            while self._chain.board.stage is Stage.DISSOLVE and any(map(is_awaited, self._listening_until)):
                await self._changed.wait()

    def _forget(self, seat: Seat) -> None:
        self._listening_until.pop(seat.participant, None)
        self._changed.notify()
