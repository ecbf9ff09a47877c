"""Where each letter of an outbox has been sent, by which a sender knows when nobody else can have one."""

from collections.abc import Collection, Iterable
from enum import Enum, auto

from attrs import frozen

from a2al.core.identity.aid import AID


class Destination(Enum):
    """Where a letter may have gone, other than to one mailbox, which is known by its node's AID."""

    RECIPIENT = auto()
    DHT = auto()
    ANYWHERE = auto()  # it was not queued in this run, or a mailbox has lacked it after it was sent there


Destinations = frozenset[Destination | AID]

_NOWHERE: Destinations = frozenset()
_ANYWHERE: Destinations = frozenset([Destination.ANYWHERE])


@frozen
class Recall:
    """A cancelled note that has gone only to these `mailboxes`, as the parcel with this digest."""

    id: str
    peer: AID
    digest: bytes
    mailboxes: frozenset[AID]


class Departures:
    """Records, in memory, the destinations of one agent's letters. Tell it of commits in their order.

    An attempt may hold letters that it read before they were withdrawn. So it must call `try_depart` at the
    last moment, with no wait between that and sending them.
    """

    def __init__(self) -> None:
        self._destinations: dict[str, Destinations] = {}  # of each letter that may be sent, by its id
        self._paused: list[str] = []  # with an id once for each pause

    def destinations(self, id: str) -> Destinations:
        return self._destinations.get(id, _ANYWHERE)

    def may_be_with_holders(self, id: str) -> bool:
        return not self.destinations(id) <= {Destination.RECIPIENT}

    def only_mailboxes(self, id: str) -> frozenset[AID]:
        """The mailboxes that a letter has gone to, or none if it may have gone anywhere else."""
        mailboxes = frozenset(one for one in self.destinations(id) if isinstance(one, AID))
        return mailboxes if mailboxes == self.destinations(id) else frozenset()

    def try_depart(self, ids: Collection[str], to: Destination | AID) -> bool:
        """Record that letters go there, and return True. If any may no longer be sent, none does."""
        if any(id not in self._destinations or id in self._paused for id in ids):
            return False
        for id in ids:
            is_repeat = isinstance(to, AID) and to in self._destinations[id]
            self._destinations[id] |= _ANYWHERE if is_repeat else {to}
        return True

    def pause(self, id: str) -> None:
        """Keep a letter from leaving, while its withdrawal is being committed."""
        self._paused.append(id)

    def resume(self, id: str) -> None:
        self._paused.remove(id)

    def handle_queued(self, id: str) -> None:
        self._destinations[id] = _NOWHERE

    def handle_read(self, ids: Iterable[str]) -> None:
        """These letters have been read from the outbox, to be sent."""
        for id in ids:
            self._destinations.setdefault(id, _ANYWHERE)

    def handle_ended(self, id: str) -> None:
        """A letter is no longer to be sent."""
        self._destinations.pop(id, None)
