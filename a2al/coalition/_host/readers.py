"""Keeping track of the members that read a host's log: what each may be shown, and who is listening."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from a2al._base.concurrency import Notifier
from a2al._db.database import Store
from a2al.coalition._errors import Refused
from a2al.coalition._host.admission import SeatAdmission
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.messages import RULES
from a2al.coalition._rules.state import Stage
from a2al.coalition._storage import AssignedSeat

NEXT_READ_S = 5  # within which a member that is listening asks for the next page

logger = logging.getLogger("a2al.coalition")


class LogReaders:
    """What a host knows of those who read its log: the rules that each knows, and who is listening.

    A member of release 0.1.0 checks the log by the draft's rules alone, and would take one of our extensions
    for a fault of the host's.
    """

    def __init__(self, chain: Chain, admission: SeatAdmission, store: Store) -> None:
        self._chain = chain
        self._admission = admission
        self._store = store
        self._listening_until: dict[str, float] = {}  # of those who have not confirmed the coalition's end
        self._changed = Notifier()

    async def save_rules(self, seat: AssignedSeat, rules: int) -> None:
        """Store the version of the rules that a member knows, since it may be away when that next matters."""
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
        participants = self._chain.log_state.present()
        outdated = [
            seat.participant
            for seat in self._admission.seats()
            if seat.rules < RULES
            and seat.participant in participants
            and participants[seat.participant].accepted
        ]
        if outdated:
            logger.warning(
                "Release 0.1.0 is still run by %s, so a plan waits for all who were named as its deciders.",
                ", ".join(outdated),
            )
        return not outdated

    def last_for(self, seat: AssignedSeat, after: int) -> int:
        """The last event that this member may read, and can check. `after` is how many it has."""
        left_at = self._chain.log_state.participants[seat.participant].left_at
        extension = self._chain.first_extension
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
    def reading(self, seat: AssignedSeat, after: int) -> Iterator[None]:
        """Count a member as listening during one read, and for a while after.

        An exception means that the member will not get the answer.
        """
        self._listening_until[seat.participant] = math.inf
        if self._chain.log_state.stage is Stage.DISSOLVE and after >= len(self._chain.records):
            self._forget(seat)
        try:
            yield
        except BaseException:
            self._forget(seat)
            raise
        if seat.participant in self._listening_until:
            self._listening_until[seat.participant] = anyio.current_time() + NEXT_READ_S

    async def wait_until_told(self) -> None:
        """If the coalition has ended, wait for each member that is listening to confirm that by a read."""

        def is_awaited(participant: str) -> bool:
            is_listening = self._listening_until[participant] > anyio.current_time()
            return is_listening and self._chain.log_state.is_present(participant)

        with anyio.move_on_after(NEXT_READ_S):
            while self._chain.log_state.stage is Stage.DISSOLVE and any(
                map(is_awaited, self._listening_until)
            ):
                await self._changed.wait()

    def _forget(self, seat: AssignedSeat) -> None:
        self._listening_until.pop(seat.participant, None)
        self._changed.notify()
