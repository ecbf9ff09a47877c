"""The outputs of the DHT machine, which ask its driver to do something or say what has happened."""

from collections.abc import Iterable
from typing import final

from attrs import field, frozen

from a2al.core.addresses import Address, Scope, as_ip, may_follow
from a2al.core.dht.messages import Body, Features, NodeContact
from a2al.core.dht.payloads import Location, decode_location, dialable
from a2al.core.dht.records import RecordType, VerifiedRecord
from a2al.core.identity.aid import AID

MAILBOX_COPIES = 4
NEIGHBOURHOOD = 12  # safely within the 16 closest nodes, which a search for notes asks


@final
@frozen
class FoundRecord:
    """A valid record that a search has found.

    Attributes:
        verified: The record.
        source_scope: The scope of the address that it came from. A record from a public address must not
            send us to a private one.
    """

    verified: VerifiedRecord
    source_scope: Scope

    def location(self) -> Location:
        """Decode an endpoint record.

        Raises:
            ValueError: The record is of another type.
        """
        record = self.verified.record
        if record.type != RecordType.ENDPOINT:
            raise ValueError(f"This record is of type {record.type}. Only an endpoint record has a location.")
        return decode_location(record.aid, record.payload, record.timestamp)

    def addresses(self) -> list[Address]:
        """Decode an endpoint record into the addresses at which to dial its author.

        Returns:
            IP addresses with their ports, in the author's order. Those to which `source_scope` may not send
            us are left out. So are host names, which need I/O to resolve: `location` has them.

        Raises:
            ValueError: The record is of another type.
        """
        return [
            (host, port)
            for host, port in dialable(self.location())
            if as_ip(host) and may_follow((host, port), self.source_scope)
        ]


@final
@frozen
class StoredRecord:
    """A record that this node holds for the network.

    Attributes:
        verified: The record.
        source_scope: The scope of the address that it came from.
        origin: Whose share of the node's capacity it counts against, such as the IP address that stored it.
            It is empty for the node's own records.
        until: The Unix time until which it is held.
    """

    verified: VerifiedRecord
    source_scope: Scope
    origin: str
    until: int


@final
@frozen
class RespondingNode:
    """A node near a key that answered a search for it.

    Attributes:
        contact: The node.
        features: Its `Features`.
        has_parcels: Whether its mailbox has parcels under the key.
    """

    contact: NodeContact
    features: int
    has_parcels: bool


def mailboxes(nodes: Iterable[RespondingNode]) -> list[RespondingNode]:
    """Choose, of nodes that are given closest first, those that keep a mailbox, in the order to use them.

    The most dependable come first, but only from so near the key that the recipient's search will ask them.
    """

    def drawbacks(node: RespondingNode) -> list[bool]:
        wanted = Features.ON_DISK, Features.HANDOVER, Features.LONG_RUNNING
        return [not node.features & feature for feature in wanted]

    nodes = list(nodes)
    ordered = sorted(nodes[:NEIGHBOURHOOD], key=drawbacks) + nodes[NEIGHBOURHOOD:]
    return [node for node in ordered if node.features & Features.MAILBOX]


@final
@frozen
class Send:
    """The driver should send a UDP datagram.

    Attributes:
        address: Where to send it.
        body: What it says, for traces and tests.
        datagram: The bytes to send.
    """

    address: Address
    body: Body
    datagram: bytes = field(repr=False)


@final
@frozen
class Commit:
    """The driver should save a change to the records that the node holds, and then send a reply.

    A driver that saves nothing must still send the reply.

    Attributes:
        held: A record to save, to be passed in `holdings` at the next start.
        dropped: Records to delete, before `held` is saved.
        reply: What to send once this commit, and every earlier one, is durable.
    """

    held: StoredRecord | None = None
    dropped: tuple[StoredRecord, ...] = ()
    reply: Send | None = None


@final
@frozen
class SeedsWanted:
    """The driver should look up the seeds' addresses, and give them to `Dht.handle_seeds`."""


@final
@frozen
class ContactsChanged:
    """`Dht.contacts` has changed: a node has entered the routing table, or has stopped answering."""


@final
@frozen
class Found:
    """A search has found a record that it did not have, or a newer one for the same slot.

    Attributes:
        search: The number that `Dht.search` returned.
        sighting: The record.
    """

    search: int
    sighting: FoundRecord


@final
@frozen
class SearchEnded:
    """A search is over.

    Attributes:
        search: The number that `Dht.search` returned.
        sightings: The newest record of each slot. It is empty if nothing was found.
        answerers: The nodes that answered, closest to the key first.
    """

    search: int
    sightings: tuple[FoundRecord, ...]
    answerers: tuple[RespondingNode, ...] = field(default=(), repr=False)


@final
@frozen
class RecordsPublished:
    """An author's records under one key have gone to every close node that answered in time.

    Attributes:
        key: The DHT key.
        aid: The author.
        holders: How many other nodes took them.
    """

    key: bytes
    aid: AID
    holders: int


@final
@frozen
class NotesPosted:
    """The notes given to `Dht.post` have gone to every close node that answered in time.

    Attributes:
        post: The number that `Dht.post` returned.
        holders: How many nodes took them all.
    """

    post: int
    holders: int


@final
@frozen
class RecordPushed:
    """A valid record has arrived under a key that this node subscribes to. It may have arrived before.

    Attributes:
        key: The key that was given to `Dht.subscribe`.
        verified: The record.
    """

    key: bytes
    verified: VerifiedRecord


@final
@frozen
class MailWaiting:
    """A holder says that notes or parcels wait under a key that this node subscribes to.

    Attributes:
        key: The key that was given to `Dht.subscribe`.
    """

    key: bytes


@final
@frozen
class Joined:
    """The node has a peer again: after having none, after a change of network, or after a clock step."""


@final
@frozen
class LeaveProgressed:
    """A step of leaving the network is done, so `Dht.has_left` may have changed."""


@final
@frozen
class AddressChanged:
    """What the node knows of its own address or its NAT has changed, and perhaps `Dht.endpoints` with it."""


@final
@frozen
class ClockStepped:
    """The wall clock has jumped against the monotonic one. It was set, or the machine slept.

    Attributes:
        unchecked_since: The Unix time from which on times may have been read from a wrong clock.
    """

    unchecked_since: float


@final
@frozen
class ClockVerdictChanged:
    """The peers' verdict on whether this node's wall clock is right has changed."""


SubscriptionEvent = RecordPushed | MailWaiting | Joined
StatusEvent = (
    SeedsWanted | ContactsChanged | AddressChanged | LeaveProgressed | ClockStepped | ClockVerdictChanged
)
Output = (
    Send | Commit | Found | SearchEnded | RecordsPublished | NotesPosted | SubscriptionEvent | StatusEvent
)
"""Anything that `Dht.drain` returns. A driver must act on `Send`, `Commit` and `SeedsWanted`."""
