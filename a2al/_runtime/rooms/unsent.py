"""The warnings of a node that has closed with entries, or their small files, that members cannot get."""

import logging
from collections.abc import Collection, Sequence
from sqlite3 import Connection

from attrs import frozen

from a2al._runtime.rooms import posted_files_sql
from a2al.core.rooms.values import RoomLink

_WHY = {  # by the states of `RoomStatus.absent`
    "queued": "No holder has taken them.",
    "full": "Holders have as many as fit, so give the node `mailboxes`.",
    "too_many": "More members are away than one node writes for.",
    "refused": "A member that has not joined has refused them.",
    "unsupported": "A member runs a2ald or release 0.1.0, and gets entries only from a running member.",
}

logger = logging.getLogger("a2al.rooms")


@frozen
class UnsentInRoom:
    """What one replica knew as it closed: the `states` of those that lack entries, and other `writers`."""

    agent: bytes
    link: RoomLink
    number: int
    states: Collection[str]
    writers: Sequence[bytes]

    def warn_of_entries(self, *, has_folder: bool) -> None:
        if self.states:
            logger.warning(
                "The node closed with entries of %s that are not stored for every absent member. %s %s",
                self.link,
                " ".join(why for state, why in _WHY.items() if state in self.states),
                "It keeps them for its next run."
                if has_folder
                else "Only other members may still have them.",
            )

    def warn_of_files(self, db: Connection) -> None:
        needed = posted_files_sql.needed(db, self.agent, self.number, self.writers)
        if count := len({id for ids in needed.values() for id in ids}):
            logger.warning(
                "The node closed with %d small file%s of %s that %d of its members can fetch only from a "
                "running member. Files wait only within a quota, which `mailboxes` raises, and never for "
                "a2ald or release 0.1.0.",
                count,
                "s" if count > 1 else "",
                self.link,
                len(needed),
            )
