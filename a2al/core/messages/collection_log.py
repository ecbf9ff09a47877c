"""Which parcels of a mailbox may have been handed to their recipients, as far as this run can tell."""

from collections import Counter
from collections.abc import Iterable

from a2al.core.identity.aid import AID

RECIPIENTS_MAX = 4096  # that are told apart; beyond that, every earlier parcel counts as handed out


class CollectionLog:
    """Remembers the highest number of a parcel that each recipient has been given. It errs towards too high.

    An earlier run may have handed out any parcel numbered up to `last_number`.
    """

    def __init__(self, last_number: int) -> None:
        self._floor = last_number
        self._highest: dict[AID, int] = {}
        self._collecting = Counter[AID]()

    def may_have_given(self, recipient: AID, number: int) -> bool:
        return recipient in self._collecting or number <= max(self._floor, self._highest.get(recipient, 0))

    def handle_begun(self, recipient: AID) -> None:
        """A page is about to be read for the recipient."""
        self._collecting[recipient] += 1

    def handle_ended(self, recipient: AID, numbers: Iterable[int]) -> None:
        """That page is to be sent with these parcels."""
        self._collecting[recipient] -= 1
        if not self._collecting[recipient]:
            del self._collecting[recipient]
        if highest := max(numbers, default=0):
            self._highest[recipient] = max(highest, self._highest.get(recipient, 0))
        if len(self._highest) > RECIPIENTS_MAX:
            self._floor = max(self._floor, *self._highest.values())
            self._highest = {}
