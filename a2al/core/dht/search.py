"""Searching for records: a lookup whose holders' answers are read to the end, verified and merged."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from a2al.core.addresses import Address, Scope, scope
from a2al.core.dht.lookup import Lookup
from a2al.core.dht.messages import Contact, Features, FindValue, Values
from a2al.core.dht.outputs import Found, FoundRecord, Output, RespondingNode, SearchEnded
from a2al.core.dht.records import Category, Record, RecordType, Verifier
from a2al.core.dht.requests import Request, Requests
from a2al.core.dht.routing import BUCKET_SIZE, RoutingTable
from a2al.core.errors import Malformed
from a2al.core.machine import Instant

NARROW = 8
WIDEST = 48
PAGES_MAX = 300  # from one holder
STRETCHES_MAX = 8
RECORDS_MAX = 2048
SEARCH_TIMEOUT_S = 20.0
_END = b"\xff" * 33  # after every cursor


def matches(record: Record, wanted: int, *, pages: bool) -> bool:
    """Whether a record answers a question. Those who page are told of withdrawals along with listings."""
    withdraws = pages and (wanted, record.type) == (RecordType.LISTING, RecordType.WITHDRAWAL)
    return withdraws or wanted in (0, record.type)


class Search:
    """Ends once the close holders have answered, and tells `notify` who they are.

    With nothing found it first asks everyone that it can, unless it is for notes, of which there are
    usually none.
    """

    def __init__(
        self,
        number: int,
        question: FindValue,
        requests: Requests,
        table: RoutingTable,
        verifier: Verifier,
        outputs: list[Output],
        notify: Callable[[bytes, Sequence[RespondingNode], Instant], None],
    ) -> None:
        self._number = number
        self._question = question
        self._requests = requests
        self._table = table
        self._verifier = verifier
        self._outputs = outputs
        self._notify = notify
        self._answerers: dict[Contact, RespondingNode] = {}
        # Records that share a key are spread over the holders of different moments, so more are asked.
        self._shared_key = Category.of(question.type) is not Category.OWN
        width = BUCKET_SIZE if self._shared_key else NARROW
        self._lookup = Lookup(requests, table, question, width, self._handle_progress)
        self._last_resort: Sequence[Address] | None = ()
        self._newest: dict[bytes, FoundRecord] = {}
        self._pages: dict[Request, bytes] = {}  # pending, each with the cursor at which its stretch ends
        self._page_counts: Counter[Contact] = Counter()
        self._ends_at = 0.0
        self.ended = False

    def start(self, held: Iterable[FoundRecord], last_resort: Sequence[Address], now: Instant) -> None:
        self._last_resort = last_resort
        self._ends_at = now.mono + SEARCH_TIMEOUT_S
        for sighting in held:
            self._merge(sighting)
        self._lookup.advance(now)
        if self._question.type == RecordType.NOTE:
            self._lookup.widen(BUCKET_SIZE, last_resort, now)
        self._conclude(now)

    def stop(self) -> None:
        self.ended = True
        self._lookup.stop()

    def _handle_progress(self, request: Request, now: Instant) -> None:
        if self.ended:
            return
        end = self._pages.pop(request, None) if not request.pending else None
        if request.reply and (holder := request.replier):
            question, body = request.send.body, request.reply.body
            assert isinstance(question, FindValue) and isinstance(body, Values)
            self._answerers[holder] = RespondingNode(holder, request.reply.features, body.has_parcels)
            informant = self._informant(holder, request.reply.features, body)
            news = [self._take(record, holder, informant, now) for record in body.records]
            if not self._shared_key or not body.records:
                stretches = []
            elif not request.reply.features & Features.PAGING:
                stretches = [(b"", _END)] if any(news) else []  # it may show others next time
            elif end is None:
                stretches = _split(body.cursor) if body.cursor else []
            else:
                stretches = [(body.cursor, end)] if question.after < body.cursor < end else []
            for after, end in stretches[: PAGES_MAX - self._page_counts[holder]]:
                self._page_counts[holder] += 1
                page = FindValue(question.key, question.type, after=after)
                self._pages[self._requests.ask(holder, page, now, self._handle_progress)] = end
        self._conclude(now)

    def _informant(self, holder: Contact, features: int, body: Values) -> Scope:
        """A neighbour that passes on a public peer's record must not lend it the right to point inwards."""
        if (near := scope(holder.address[0])) is Scope.PUBLIC or not body.records:
            return near
        if features & Features.PAGING:
            return Scope.PUBLIC if body.from_public else near
        return max([near, *(scope(contact.address[0]) for contact in self._table.live())])  # it does not say

    def _take(self, record: Record, holder: Contact, informant: Scope, now: Instant) -> bool:
        if not matches(record, self._question.type, pages=True):
            return False
        try:
            verified = self._verifier.verify_answer(self._question.key, record, holder.address, now)
        except Malformed:
            return False
        return self._merge(FoundRecord(verified, informant))

    def _merge(self, sighting: FoundRecord) -> bool:
        verified, slot = sighting.verified, sighting.verified.record.slot
        if known := self._newest.get(slot):
            # The same record from a nearer source may be followed further, so it is news too.
            better = (verified.rank, -sighting.informant) > (known.verified.rank, -known.informant)
        else:
            better = len(self._newest) < RECORDS_MAX
        if not better or self._verifier.is_superseded(verified):
            return False
        self._newest[slot] = sighting
        self._outputs.append(Found(self._number, sighting))
        return True

    def _conclude(self, now: Instant) -> None:
        if now.mono < self._ends_at:
            if not self._lookup.settled or self._pages:
                return
            wanting = not self._newest and self._question.type != RecordType.NOTE
            if wanting and self._last_resort is not None:
                self._lookup.widen(WIDEST, self._last_resort, now)
                self._last_resort = None
            if wanting and not self._lookup.exhausted:
                return
        self.stop()
        current = tuple(s for s in self._newest.values() if not self._verifier.is_superseded(s.verified))
        target = int.from_bytes(self._question.key)
        answerers = tuple(sorted(self._answerers.values(), key=lambda one: one.contact.place ^ target))
        self._outputs.append(SearchEnded(self._number, current, answerers))
        self._notify(self._question.key, answerers, now)


def _split(cursor: bytes) -> list[tuple[bytes, bytes]]:
    """What follows a first page, as stretches to read side by side. An early cursor means many records."""
    first = cursor[0]
    count = max(1, min(STRETCHES_MAX, 64 // (first + 1)))
    bounds = [bytes([first + (256 - first) * number // count]) for number in range(1, count)]
    return list(pairwise([cursor, *bounds, _END]))
