"""What the DHT machine asks of its driver, and what it reports."""

from collections.abc import Iterable
from typing import final

from attrs import field, frozen

from a2al.core.addresses import Address, Scope
from a2al.core.dht.messages import Body, Contact, Features
from a2al.core.dht.records import Verified
from a2al.core.identity.aid import AID

MAILBOX_COPIES = 4
NEIGHBOURHOOD = 12  # a search for notes asks the 16 closest


@frozen
class FoundRecord:
    """A valid record, and how near to us its source was, which limits where the record may send us."""

    verified: Verified
    informant: Scope


@frozen
class StoredRecord:
    """A record that this node holds until a Unix time, charged to the origin that stored it."""

    verified: Verified
    informant: Scope
    origin: str
    until: int


@frozen
class RespondingNode:
    """A node near a key that answered a search."""

    contact: Contact
    features: int
    has_parcels: bool


def mailboxes(answerers: Iterable[RespondingNode]) -> list[RespondingNode]:
    """Of nodes that are given closest first, those that keep a mailbox, in the order to use them.

    The most dependable come first, but only from so near the key that the recipient's search will ask them.
    """

    def drawbacks(answerer: RespondingNode) -> list[bool]:
        wanted = Features.ON_DISK, Features.HANDOVER, Features.LASTING
        return [not answerer.features & feature for feature in wanted]

    answerers = list(answerers)
    ordered = [*sorted(answerers[:NEIGHBOURHOOD], key=drawbacks), *answerers[NEIGHBOURHOOD:]]
    return [answerer for answerer in ordered if answerer.features & Features.MAILBOX]


@final
@frozen
class Send:
    """Send this datagram, which holds this body."""

    address: Address
    body: Body
    datagram: bytes = field(repr=False)


@final
@frozen
class Commit:
    """Delete `dropped` and save `held`. Send `reply` only once that, and every earlier commit, is durable."""

    held: StoredRecord | None = None
    dropped: tuple[StoredRecord, ...] = ()
    reply: Send | None = None


@final
@frozen
class SeedsWanted:
    """Look up the seeds' addresses and give them to `handle_seeds`."""


@final
@frozen
class ContactsChanged:
    """A node has entered the routing table, or has stopped answering."""


@final
@frozen
class Found:
    """A search has a record that it did not have, or a newer one for the same slot."""

    search: int
    sighting: FoundRecord


@final
@frozen
class SearchEnded:
    """A search is over, with the newest record of each slot, and who answered, closest first."""

    search: int
    sightings: tuple[FoundRecord, ...]
    answerers: tuple[RespondingNode, ...] = field(default=(), repr=False)


@final
@frozen
class Published:
    """An author's records under this key have gone to every close node that answered in good time."""

    key: bytes
    aid: AID
    holders: int


@final
@frozen
class Posted:
    """Notes have gone to every close node that answered in good time, and this many took them."""

    post: int
    holders: int


@final
@frozen
class RecordPushed:
    """A valid record under a watched key has come our way, perhaps not for the first time."""

    key: bytes
    verified: Verified


@final
@frozen
class MailWaiting:
    """A holder says that notes or parcels wait under a watched key."""

    key: bytes


@final
@frozen
class Joined:
    """We have a peer again: after having none, a change of network, or a step of the clock."""


@final
@frozen
class Leaving:
    """A step of leaving the network is done."""


@final
@frozen
class AddressChanged:
    """What we know of our own position has changed."""


@final
@frozen
class ClockStepped:
    """The wall clock has jumped. Times from `unchecked_since` on may have been read from a wrong clock."""

    unchecked_since: float


@final
@frozen
class ClockJudged:
    """The peers' verdict on our wall clock has changed."""


SubscriptionEvent = RecordPushed | MailWaiting | Joined
StatusEvent = SeedsWanted | ContactsChanged | AddressChanged | Leaving | ClockStepped | ClockJudged
Output = Send | Commit | Found | SearchEnded | Published | Posted | SubscriptionEvent | StatusEvent
