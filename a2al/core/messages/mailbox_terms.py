"""Whom a node serves as a named mailbox, and how much it keeps for them.

A named mailbox is one that a user has chosen by its address. A parcel that is left with it as such is *kept*:
it counts against the operator's quota and none of the ordinary ones. A sender that the mailbox does not serve
may still write to an agent that it does, as a *guest*.
"""

from attrs import frozen

from a2al.core.identity.aid import AID

MAILBOX_BYTES_DEFAULT = 10 * 2**30
# Anyone can be a guest, so they get only these parts of the quota.
GUESTS_PART = 2
GUEST_ORIGIN_PART = 4
PAIR_PARCELS_MAX = 65_536  # from one sender to one recipient, since the sender remembers a tag for each


@frozen
class ServedUsage:
    """The bytes kept under the operator's quota: in all, from guests, and from one guest's origin."""

    total: int
    guests: int
    guest_origin: int


@frozen
class MailboxTerms:
    """The agents that a mailbox serves, and the bytes that it keeps for all of them together."""

    aids: frozenset[AID] = frozenset()
    anyone: bool = False
    bytes_max: int = MAILBOX_BYTES_DEFAULT

    @property
    def serves_any(self) -> bool:
        return self.anyone or bool(self.aids)

    def serves(self, aid: AID) -> bool:
        return self.anyone or aid in self.aids

    def covers(self, sender: AID, recipient: AID) -> bool:
        """Whether the mailbox keeps what this sender has for this recipient."""
        return self.serves(sender) or self.serves(recipient)

    def free_bytes(self, usage: ServedUsage, sender: AID) -> int:
        """The space that the tightest quota leaves for this sender."""
        free = [self.bytes_max - usage.total]
        if not self.serves(sender):
            free.append(self.bytes_max // GUESTS_PART - usage.guests)
            free.append(self.bytes_max // GUEST_ORIGIN_PART - usage.guest_origin)
        return max(min(free), 0)
