"""Getting the records under a key: once, by a search, or as they arrive, by a subscription."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

from a2al.core.addresses import Address, Scope, scope
from a2al.core.dht.messages import Features, FindValue, NodeContact, Values
from a2al.core.dht.outputs import (
    Found,
    FoundRecord,
    MailWaiting,
    Output,
    RecordPushed,
    RespondingNode,
    SearchEnded,
    mailboxes,
)
from a2al.core.dht.records import (
    LISTINGS_MAX,
    Record,
    RecordCategory,
    RecordType,
    RecordVerifier,
    VerifiedRecord,
)
from a2al.core.dht.requests import DhtRequest, Requests
from a2al.core.dht.routing import BUCKET_SIZE, Lookup, RoutingTable
from a2al.core.errors import Malformed
from a2al.core.machine import Instant

OWN_RECORDS_WIDTH = 8  # how many of the closest nodes are asked for an AID's own records
LAST_RESORT_WIDTH = 48  # and how many before a search reports that it found nothing
PAGES_MAX = 2 * LISTINGS_MAX  # from one holder. A large listing fills a page, and some pages are lost
HOLDER_SILENCE_S = 10.0  # after which its lost pages are no longer asked for again
PAGE_RANGES_MAX = 8
RECORDS_MAX = 2048
SEARCH_TIMEOUT_S = 20.0
AFTER_NEW_LISTING_S = 10.0  # the least that a search goes on, since many listings take long on a slow link
LISTINGS_TIMEOUT_S = 120.0
_LAST_CURSOR = b"\xff" * 33  # sorts after every real one

SUBSCRIBED_HOLDERS = 2  # of the closest nodes, and as many of the first mailboxes
RENEW_AFTER_S = 30.0  # a subscription lasts 60 s, and a tick comes every 20
RENEWALS_PER_TICK_MAX = 64  # keys


def matches(record: Record, wanted_type: int, *, pages: bool) -> bool:
    """Whether a record answers a query. A node that pages is told of withdrawals along with listings."""
    if pages and wanted_type == RecordType.LISTING and record.type == RecordType.WITHDRAWAL:
        return True
    return wanted_type in (0, record.type)


class Subscriptions:
    """The keys that this node subscribes to. A few holders of each are asked to push its new records."""

    def __init__(
        self, requests: Requests, table: RoutingTable, verifier: RecordVerifier, outputs: list[Output]
    ) -> None:
        self._requests = requests
        self._table = table
        self._verifier = verifier
        self._outputs = outputs
        self._holders: dict[bytes, list[NodeContact]] = {}
        self._mailboxes: dict[bytes, set[Address]] = {}  # named ones, which are asked however far they are
        self._renewed_at: dict[bytes, float] = {}  # the longest ago first

    def __contains__(self, key: bytes) -> bool:
        return key in self._holders

    def add(self, key: bytes, now: Instant) -> None:
        self._holders[key] = []
        self._renewed_at[key] = now.mono

    def remove(self, key: bytes) -> None:
        del self._holders[key]
        del self._renewed_at[key]
        self._mailboxes.pop(key, None)

    def add_mailbox(self, key: bytes, address: Address) -> None:
        """Renew a subscription at this address too, for as long as that answers."""
        self._mailboxes.setdefault(key, set()).add(address)

    def handle_record(self, verified: VerifiedRecord) -> None:
        if verified.key in self and not self._verifier.is_superseded(verified):
            self._outputs.append(RecordPushed(verified.key, verified))

    def handle_mail(self, key: bytes) -> None:
        if key in self:
            self._outputs.append(MailWaiting(key))

    def handle_search_ended(self, key: bytes, nodes: Sequence[RespondingNode], now: Instant) -> None:
        """Move a subscription to the holders that a search has found, which are given closest first."""
        if key not in self:
            return
        chosen = [*nodes[:SUBSCRIBED_HOLDERS], *mailboxes(nodes)[:SUBSCRIBED_HOLDERS]]
        before = self._holders[key]
        self._holders[key] = list(dict.fromkeys(node.contact for node in chosen))
        self._subscribe(key, [holder for holder in self._holders[key] if holder not in before], now)

    def handle_tick(self, now: Instant) -> None:
        for key, renewed_at in list(islice(self._renewed_at.items(), RENEWALS_PER_TICK_MAX)):
            if now.mono - renewed_at >= RENEW_AFTER_S:
                del self._renewed_at[key]  # so that it moves to the end
                self._renewed_at[key] = now.mono
                holders = self._holders[key] or self._table.closest(key, SUBSCRIBED_HOLDERS)
                mailboxes = self._mailboxes.get(key, set()) - {holder.address for holder in holders}
                self._subscribe(key, [*holders, *sorted(mailboxes)], now)

    def _subscribe(self, key: bytes, holders: Sequence[NodeContact | Address], now: Instant) -> None:
        # a2ald subscribes us only if its reply holds a record, so we ask for every type.
        query = FindValue(key, subscribe=True)
        for holder in holders:
            self._requests.ask(holder, query, now, partial(self._handle_progress, key))

    def _handle_progress(self, key: bytes, request: DhtRequest, now: Instant) -> None:
        reply = request.reply_body
        if isinstance(reply, Values):
            for record in reply.records:
                with suppress(Malformed):
                    self.handle_record(self._verifier.verify_reply(key, record, request.send.address, now))
            if reply.has_parcels:
                self.handle_mail(key)
        elif not request.is_pending and key in self:
            self._holders[key] = [holder for holder in self._holders[key] if holder != request.expected]
            if key in self._mailboxes and request.send.address in self._mailboxes[key]:
                self._mailboxes[key].remove(request.send.address)
                self.handle_mail(key)  # so that its owner looks for it again, and finds out what has happened


class _PageRange(NamedTuple):
    """A range of one holder's records, between two cursors, that is read page by page."""

    after: bytes
    end: bytes


class Search:
    """One search for records: a lookup whose holders' replies are read to the end, verified and merged.

    It ends once the close holders have answered. With nothing found it first asks everyone that it can,
    unless it is for notes, of which there are usually none.
    """

    def __init__(
        self,
        number: int,
        query: FindValue,
        requests: Requests,
        table: RoutingTable,
        verifier: RecordVerifier,
        subscriptions: Subscriptions,
        outputs: list[Output],
    ) -> None:
        self.has_ended = False
        self._number = number
        self._query = query
        self._requests = requests
        self._table = table
        self._verifier = verifier
        self._subscriptions = subscriptions
        self._outputs = outputs
        # Many authors' records under one key are spread over the holders of different moments, so more
        # nodes are asked.
        self._has_many_authors = RecordCategory.of(query.type) is not RecordCategory.OWN
        width = BUCKET_SIZE if self._has_many_authors else OWN_RECORDS_WIDTH
        self._lookup = Lookup(requests, table, query, width, self._handle_progress)
        self._last_resort: Sequence[Address] = ()
        self._has_tried_last_resort = False
        self._responding: dict[NodeContact, RespondingNode] = {}
        self._heard_at: dict[NodeContact, float] = {}
        self._newest: dict[bytes, FoundRecord] = {}  # by slot
        self._pending_pages: dict[DhtRequest, _PageRange] = {}
        self._page_counts: Counter[NodeContact] = Counter()
        self._began_at = 0.0
        self._times_out_at = 0.0

    def start(self, held: Iterable[FoundRecord], last_resort: Sequence[Address], now: Instant) -> None:
        """Begin with the records that this node holds. `last_resort` is asked if no close node has any."""
        self._last_resort = last_resort
        self._began_at = now.mono
        self._times_out_at = now.mono + SEARCH_TIMEOUT_S
        for found in held:
            self._merge(found)
        self._lookup.advance(now)
        if self._query.type == RecordType.NOTE:  # it has no second stage, so they are asked at once
            self._lookup.widen(BUCKET_SIZE, last_resort, now)
        self._end_if_done(now)

    def stop(self) -> None:
        self.has_ended = True
        self._lookup.stop()

    def _handle_progress(self, request: DhtRequest, now: Instant) -> None:
        if self.has_ended:
            return
        page_range = None if request.is_pending else self._pending_pages.pop(request, None)
        if request.reply and request.replier:
            assert isinstance(request.reply.body, Values)
            holder = RespondingNode(request.replier, request.reply.features, request.reply.body.has_parcels)
            self._handle_page(holder, request.reply.body, page_range, now)
        elif page_range and request.expected and not request.replier:
            self._handle_lost_page(request.expected, page_range, now)
        self._end_if_done(now)

    def _handle_lost_page(self, contact: NodeContact, page_range: _PageRange, now: Instant) -> None:
        """Ask again while the holder is there, or the rest of the range would be lost too."""
        if now.mono < self._heard_at[contact] + HOLDER_SILENCE_S:
            self._ask_for_pages(contact, [page_range], now)

    def _handle_page(
        self, holder: RespondingNode, page: Values, page_range: _PageRange | None, now: Instant
    ) -> None:
        """Take the records of one reply, and ask for more. The first reply has no `page_range`."""
        contact = holder.contact
        self._responding[contact] = holder
        self._heard_at[contact] = now.mono
        if not page.records:
            return
        source_scope = self._source_scope(holder, page)
        were_new = [self._take(record, contact, source_scope, now) for record in page.records]
        if not self._has_many_authors:
            return
        if self._query.type == RecordType.LISTING and any(were_new):
            extended = min(now.mono + AFTER_NEW_LISTING_S, self._began_at + LISTINGS_TIMEOUT_S)
            self._times_out_at = max(self._times_out_at, extended)
        if holder.features & Features.PAGING:
            self._ask_for_pages(contact, _ranges_after(page.cursor, page_range), now)
        elif any(were_new):  # a2ald has no cursors, but may show other records the next time
            self._ask_for_pages(contact, [_PageRange(b"", _LAST_CURSOR)], now)

    def _ask_for_pages(self, contact: NodeContact, ranges: list[_PageRange], now: Instant) -> None:
        """Ask a holder for the next page of each range, as far as its limit allows."""
        for next_range in ranges[: PAGES_MAX - self._page_counts[contact]]:
            self._page_counts[contact] += 1
            query = FindValue(self._query.key, self._query.type, after=next_range.after)
            self._pending_pages[self._requests.ask(contact, query, now, self._handle_progress)] = next_range

    def _source_scope(self, holder: RespondingNode, page: Values) -> Scope:
        """Judge where a page's records came from.

        A neighbour that passes on a public peer's record must not lend it the right to send us to private
        addresses.
        """
        holder_scope = scope(holder.contact.address[0])
        if holder_scope is Scope.PUBLIC:
            return holder_scope
        if holder.features & Features.PAGING:
            return Scope.PUBLIC if page.from_public else holder_scope
        # a2ald does not say, so assume the widest scope that this network has.
        return max([holder_scope, *(scope(contact.address[0]) for contact in self._table.live())])

    def _take(self, record: Record, holder: NodeContact, source_scope: Scope, now: Instant) -> bool:
        """Verify and merge a record. Return whether it was new."""
        if not matches(record, self._query.type, pages=True):
            return False
        try:
            verified = self._verifier.verify_reply(self._query.key, record, holder.address, now)
        except Malformed:
            return False
        return self._merge(FoundRecord(verified, source_scope))

    def _merge(self, found: FoundRecord) -> bool:
        """Keep and report a record, if it improves on what its slot has. Return whether it did."""
        slot = found.verified.record.slot
        known = self._newest.get(slot)
        if known is None:
            is_better = len(self._newest) < RECORDS_MAX
        elif found.verified.rank == known.verified.rank:
            is_better = found.source_scope < known.source_scope  # more of its addresses may then be dialled
        else:
            is_better = found.verified.rank > known.verified.rank
        if not is_better or self._verifier.is_superseded(found.verified):
            return False
        self._newest[slot] = found
        self._outputs.append(Found(self._number, found))
        return True

    def _end_if_done(self, now: Instant) -> None:
        if now.mono < self._times_out_at:
            if not self._lookup.is_settled or self._pending_pages:
                return
            if not self._newest and self._query.type != RecordType.NOTE:
                if not self._has_tried_last_resort:
                    self._lookup.widen(LAST_RESORT_WIDTH, self._last_resort, now)
                    self._has_tried_last_resort = True
                if not self._lookup.is_exhausted:
                    return
        self.stop()
        # A later record may have shown that the key of an earlier one has been replaced.
        current = [
            found for found in self._newest.values() if not self._verifier.is_superseded(found.verified)
        ]
        target = int.from_bytes(self._query.key)
        nodes = sorted(self._responding.values(), key=lambda node: node.contact.position ^ target)
        self._outputs.append(SearchEnded(self._number, tuple(current), tuple(nodes)))
        self._subscriptions.handle_search_ended(self._query.key, nodes, now)


def _ranges_after(cursor: bytes, page_range: _PageRange | None) -> list[_PageRange]:
    """Say what is left to read after a page of this range that gave this cursor."""
    if not cursor:
        return []
    if page_range is None:
        return _split(cursor)
    if page_range.after < cursor < page_range.end:
        return [_PageRange(cursor, page_range.end)]
    return []


def _split(cursor: bytes) -> list[_PageRange]:
    """Divide what follows a first page into ranges to read in parallel.

    Cursors are hashes, so the lower the first page's is, the more records there are.
    """
    first_byte = cursor[0]
    count = max(1, min(PAGE_RANGES_MAX, 64 // (first_byte + 1)))
    bounds = [bytes([first_byte + (256 - first_byte) * number // count]) for number in range(1, count)]
    return [_PageRange(after, end) for after, end in pairwise([cursor, *bounds, _LAST_CURSOR])]
