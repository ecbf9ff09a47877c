"""Following referrals, by which senders say that their letters wait at their own named mailboxes."""

from collections.abc import Awaitable, Callable, Container, Mapping

import anyio

from a2al._runtime.messages.mailbox_reader import FoundReferral
from a2al.core.addresses import Address
from a2al.core.identity.aid import AID

FOLLOWED_AT_ONCE = 16  # mailboxes, for one agent

ReadMailbox = Callable[[Address], Awaitable[Container[AID] | None]]
"""Reads a mailbox to its end. It returns the senders whose parcels had to stay, or None if it failed."""


class ReferralFollower:
    """Reads the mailboxes that one agent's referrals name, each once however many name it."""

    def __init__(self, read: ReadMailbox) -> None:
        self._read = read
        self._slots = anyio.Semaphore(FOLLOWED_AT_ONCE)

    async def follow(self, referrals: Mapping[int, FoundReferral]) -> list[int]:
        """Return the keys of those that are needed no more, since each of their mailboxes has given all.

        One mailbox's word is not enough, since it may have lost its disk.
        """
        addresses = dict.fromkeys(address for one in referrals.values() for address in one.mailboxes)
        waiting = iter(addresses)  # shared by the workers
        left_at: dict[Address, Container[AID]] = {}

        async def worker() -> None:
            for address in waiting:
                async with self._slots:
                    left = await self._read(address)
                if left is not None:
                    left_at[address] = left

        def is_finished(referral: FoundReferral) -> bool:
            return all(one in left_at and referral.sender not in left_at[one] for one in referral.mailboxes)

        async with anyio.create_task_group() as group:
            for _ in range(min(FOLLOWED_AT_ONCE, len(addresses))):
                group.start_soon(worker)
        return [key for key, referral in referrals.items() if is_finished(referral)]
