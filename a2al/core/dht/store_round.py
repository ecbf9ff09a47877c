"""One round of putting an author's records at the nodes closest to their key."""

from collections.abc import Callable, Sequence

from a2al.core.addresses import Address
from a2al.core.dht.lookup import Lookup
from a2al.core.dht.messages import Contact, FindNode, Store, Stored
from a2al.core.dht.records import Record
from a2al.core.dht.requests import LONG_TIMEOUT_S, Progress, Request, Requests
from a2al.core.dht.routing import RoutingTable
from a2al.core.machine import Instant

REPLICAS = 8
_SPARES = 2


class StoreRound:
    """Each node gets the records one by one, in order: a2ald hides a profile that precedes its endpoint.

    Nodes that take them all join `holders`. A round goes on after it has `settled`, for late answers.
    """

    def __init__(
        self,
        key: bytes,
        records: Sequence[Record],
        holders: dict[Contact, None],
        requests: Requests,
        table: RoutingTable,
        notify: Callable[[Instant], None],
    ) -> None:
        self._key = key
        self._records = records
        self._holders = holders
        self._requests = requests
        self._table = table
        self._notify = notify
        self._lookup: Lookup | None = None
        self._latest: dict[Contact | Address, Request] = {}  # the last STORE sent to each
        self._refused: set[Contact | Address] = set()
        self._stopped = False

    @property
    def settled(self) -> bool:
        """Whether only slow nodes are left, and one that is not slow holds the records, or none will."""
        requests = self._latest.values()
        if (self._lookup and not self._lookup.settled) or any(r.progress is Progress.ASKED for r in requests):
            return False
        return bool(self._holders) or not any(request.pending for request in requests)

    def start(self, backups: Sequence[Address], now: Instant, *, look: bool) -> None:
        """Begin with a lookup, or else with just the routing table."""
        if look:
            self._lookup = Lookup(
                self._requests, self._table, FindNode(self._key), REPLICAS + _SPARES, self._step
            )
            self._lookup.advance(now)
        for address in backups:
            self._store(address, 0, now)
        self._step(None, now)

    def stop(self) -> None:
        self._stopped = True
        if self._lookup:
            self._lookup.stop()

    def _step(self, _: Request | None, now: Instant) -> None:
        if self._lookup is None or self._lookup.settled:
            known = self._lookup.answered() if self._lookup else self._table.closest(self._key, 2 * REPLICAS)
            target = int.from_bytes(self._key)
            candidates = [c for c in dict.fromkeys([*self._holders, *known]) if c not in self._refused]
            for contact in sorted(candidates, key=lambda contact: contact.place ^ target)[:REPLICAS]:
                if contact not in self._holders and contact not in self._latest:
                    self._store(contact, 0, now)
        self._notify(now)

    def _store(self, peer: Contact | Address, index: int, now: Instant) -> None:
        def handle_progress(request: Request, now: Instant) -> None:
            if self._stopped:
                return
            answer = request.reply and request.reply.body
            if isinstance(answer, Stored) and answer.stored:
                if index + 1 < len(self._records):
                    self._store(peer, index + 1, now)
                elif isinstance(peer, Contact):
                    self._holders[peer] = None
            elif not request.pending:
                self._refused.add(peer)
            self._step(request, now)

        store = Store(self._key, self._records[index])
        self._latest[peer] = self._requests.ask(peer, store, now, handle_progress, timeout_s=LONG_TIMEOUT_S)
