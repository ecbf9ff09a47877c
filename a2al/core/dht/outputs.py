"""What the DHT machine asks of its driver, and what it reports."""

from typing import final

from attrs import field, frozen

from a2al.core.addresses import Address, Scope
from a2al.core.dht.messages import Body
from a2al.core.dht.records import Verified
from a2al.core.identity.aid import AID


@frozen
class Sighting:
    """A valid record, and how near to us its source was, which limits where the record may send us."""

    verified: Verified
    informant: Scope


@frozen
class Holding:
    """A record that this node holds until a Unix time, charged to the origin that stored it."""

    verified: Verified
    informant: Scope
    origin: str
    until: int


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

    held: Holding | None = None
    dropped: tuple[Holding, ...] = ()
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
    sighting: Sighting


@final
@frozen
class SearchEnded:
    """A search is over, with the newest record of each slot."""

    search: int
    sightings: tuple[Sighting, ...]


@final
@frozen
class Published:
    """An author's records under this key have gone to every close node that answered in good time."""

    key: bytes
    aid: AID
    holders: int


Output = Send | Commit | SeedsWanted | ContactsChanged | Found | SearchEnded | Published
