"""The nodes that hold, or should hold, what this one holds: choosing them, and seeing that they are there."""

from collections.abc import Container, Iterable

from a2al.core.addresses import Address
from a2al.core.dht.bootstrap import Bootstrap
from a2al.core.dht.handover import Handover
from a2al.core.dht.messages import Contact, Features, Ping
from a2al.core.dht.outputs import MAILBOX_COPIES, NEIGHBOURHOOD, RespondingNode, mailboxes
from a2al.core.dht.requests import Progress, Request, Requests
from a2al.core.dht.routing import RoutingTable
from a2al.core.machine import Instant

QUIET_S = 120.0  # before a fellow holder is asked whether it is still there
ROLL_CALL_MAX = 48


class ReplicaPeers:
    """A view of the routing table for handing things on. A roll call pings those nearby, all at once."""

    def __init__(
        self, requests: Requests, table: RoutingTable, membership: Bootstrap, handover: Handover
    ) -> None:
        self._requests = requests
        self._table = table
        self._membership = membership
        self._handover = handover
        self._mail_holders: set[Contact] = set()
        self._roll_call: list[Request] = []

    @property
    def version(self) -> int:
        """A number that changes whenever the contacts, or what they or we offer, do."""
        return hash((self._table.version, self._requests.features))

    @property
    def is_calling_roll(self) -> bool:
        """Whether some contact has neither answered the roll call nor proved slow."""
        return any(request.progress is Progress.ASKED for request in self._roll_call)

    @property
    def has_called_roll(self) -> bool:
        """Whether those that were slow have answered too, or have been given up."""
        return not any(request.pending for request in self._roll_call)

    def is_contact(self, contact: Contact) -> bool:
        return self._table.is_live(contact)

    def is_answering(self, contact: Contact) -> bool:
        return self._table.is_live(contact) and not self._requests.is_suspect(contact)

    def mailboxes_for(
        self, key: bytes, besides: Container[Address], *, avoid_slow: bool
    ) -> list[Contact | None]:
        """The mailboxes that should hold a key's parcels, of those that take copies. None is this node."""
        near = [
            RespondingNode(contact, self._table.features(contact), has_parcels=False)
            for contact in self._table.closest(key, 4 * NEIGHBOURHOOD)
            if contact.address not in besides and (self.is_answering(contact) or not avoid_slow)
        ]
        own = Contact(self._requests.aid, ("", 0))
        near.append(RespondingNode(own, self._requests.features, has_parcels=True))
        near.sort(key=lambda one: one.contact.place ^ int.from_bytes(key))
        chosen = [one.contact for one in mailboxes(near) if one.features & Features.HANDOVER]
        return [None if contact == own else contact for contact in chosen[:MAILBOX_COPIES]]

    def handle_mail_holders(self, contacts: Iterable[Contact]) -> None:
        """These are now the others that have the same parcels as this node."""
        self._mail_holders = set(contacts)

    def handle_tick(self, now: Instant) -> None:
        """Keep-alives take long to go round a large table, and a lost copy should be made again soon."""
        fellows = set(filter(self._table.is_live, self._handover.fellow_holders() | self._mail_holders))
        for contact in self._table.stalest(1, now.mono - QUIET_S, among=fellows):
            self._membership.ping(contact, now)

    def call_roll(self, now: Instant) -> None:
        for contact in self._table.closest(self._table.place.to_bytes(32), ROLL_CALL_MAX):
            self._roll_call.append(self._requests.ask(contact, Ping(self._requests.aid), now))
