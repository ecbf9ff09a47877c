"""Which other mailboxes have what this one holds for a recipient, and which to turn to next."""

import math
from collections.abc import Callable, Container

from attrs import Factory, define

from a2al.core.addresses import Address
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import Contact
from a2al.core.dht.outputs import MAILBOX_COPIES

SETTLING_S = 120.0  # after a deposit, in which its sender serves the other holders and its recipient may come
SENDER_S = 3600.0
RETRY_PAUSES_S = (120.0, 6 * 3600.0)  # the first and the longest; each is four times the last


@define
class Replica:
    """One other mailbox: our numbers for the last parcel and the last release that it is known to have."""

    parcel: int = 0
    release: int = 0
    revision: int = -1
    pause_s: float = 0.0
    rests_until: float = -math.inf


@define
class Replicas:
    """For one recipient. `revision` rises once new parcels have settled, which puts each replica behind."""

    others: dict[Contact, Replica] = Factory(dict)
    revision: int = 0
    _settles_at: float = math.inf
    _is_leaving: bool = False
    _senders: LruCache[Address, float] = Factory(lambda: LruCache(MAILBOX_COPIES))  # when each last deposited

    def handle_parcels(self, sender_at: Address | None, now: float) -> None:
        """New parcels have come, from another holder or else from a sender at this address."""
        if sender_at:
            self._senders.put(sender_at, now)
        self._settles_at = min(self._settles_at, now + SETTLING_S)

    def due_at(self, now: float) -> float:
        """When to look again, even if the contacts stay the same."""
        rests = (replica.rests_until for replica in self.others.values() if replica.rests_until > now)
        return min([self._settles_at, *rests])

    @property
    def current(self) -> list[Contact]:
        """The mailboxes that are known to have everything, but for parcels that have yet to settle."""
        return [contact for contact, replica in self.others.items() if replica.revision == self.revision]

    def handle_leaving(self) -> None:
        """There will be no later chance, so nothing waits any more."""
        self._is_leaving, self._senders = True, LruCache(MAILBOX_COPIES)
        if self._settles_at < math.inf:
            self._settle()
        self._end_rests()

    def behind(
        self,
        choose: Callable[[Container[Address]], list[Contact | None]],
        is_live: Callable[[Contact], bool],
        now: float,
    ) -> list[Contact]:
        """Those to bring up to date. `choose` gives the best mailboxes but for some. None is this node."""
        if now >= self._settles_at:
            self._settle()
        if not all(map(is_live, self.others)):
            # A mailbox that had no room for one origin's parcels still takes everyone else's.
            self._end_rests()
        self.others = {contact: replica for contact, replica in self.others.items() if is_live(contact)}
        resting = [contact.address for contact, replica in self.others.items() if replica.rests_until > now]
        if len(resting) >= 2 * MAILBOX_COPIES and not self._is_leaving:
            return []  # the fault is ours, or the quotas are full everywhere
        # A sender's own node has the letters already, and is likely to leave soon.
        senders = [address for address, at in self._senders.items() if now < at + SENDER_S]
        chosen, current = choose([*resting, *senders]), self.current
        if None not in chosen and len(current) >= MAILBOX_COPIES and not self._is_leaving:
            return []  # better holders have it all, and see to it from now on
        behind = [contact for contact in chosen if contact and contact not in current]
        for contact in behind:
            self.others.setdefault(contact, Replica())
        return behind

    def handle_caught_up(self, contact: Contact, revision: int, parcel: int) -> None:
        replica = self.others.setdefault(contact, Replica())
        replica.revision, replica.parcel, replica.pause_s = revision, parcel, 0.0

    def handle_failure(self, contact: Contact, now: float) -> None:
        """It was silent or has no room. The next best stands in for it until it is tried again."""
        replica = self.others.setdefault(contact, Replica())
        replica.pause_s = min(max(4 * replica.pause_s, RETRY_PAUSES_S[0]), RETRY_PAUSES_S[1])
        replica.rests_until = now + replica.pause_s

    def _end_rests(self) -> None:
        for replica in self.others.values():
            replica.rests_until = -math.inf

    def _settle(self) -> None:
        self.revision, self._settles_at = self.revision + 1, math.inf
