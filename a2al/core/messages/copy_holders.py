"""Which mailboxes have which of an agent's inbox copies, and what each is to be asked next.

A mailbox gets one request at a time, so that a release never passes the deposit that it undoes.
"""

import math
from collections.abc import Container, Mapping, Sequence
from itertools import islice

from attrs import Factory, define, frozen

from a2al.core.backoff import Backoff
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import Features, NodeContact
from a2al.core.dht.outputs import MAILBOX_COPIES, RespondingNode, mailboxes
from a2al.core.messages.delivery import BatchSize
from a2al.core.messages.mailbox import PAGE_BYTES_MAX, PAGE_PARCELS_MAX, DepositReply, Parcel

CANDIDATES_MAX = 2 * MAILBOX_COPIES  # the later ones stand in for any that fail or are full
HOLDERS_MAX = 32
LISTED_MAX = 8192  # digests that one holder is believed to have
RELEASED_KEPT = 16_384
FAILURES_MAX = 3  # after which a holder that searches no longer find is forgotten
FIRST_PAGE_BYTES = 16 * 1024
HOLDER_BACKOFF = Backoff(first_s=2.0, max_s=600.0)


@frozen
class DepositCopies:
    """An output: deposit these parcels. With none, and `known` at 0, the answer lists all that are held."""

    holder: NodeContact
    parcels: tuple[Parcel, ...] = ()
    known: int = 0


@frozen
class ReleaseCopies:
    """An output: have a holder drop these parcels, by a signed release if it takes those."""

    holder: NodeContact
    digests: tuple[bytes, ...]
    takes_releases: bool


@define(eq=False)
class _Holder:
    """What one mailbox has, lacks and should drop, by digests. Each dict is a set that keeps its order."""

    contact: NodeContact
    takes_releases: bool
    lacking: dict[bytes, None]
    held: set[bytes] = Factory(set)
    unwanted: dict[bytes, None] = Factory(dict)
    page_size: BatchSize = Factory(lambda: BatchSize(FIRST_PAGE_BYTES, PAGE_BYTES_MAX))
    needs_listing: bool = False
    is_busy: bool = False
    is_full: bool = False
    failures: int = 0  # in a row
    setbacks: int = 0  # failures since its last deposit or release. A listing may work where those do not
    refusals: int = 0  # times that it has refused or lost copies, since it last had them all
    retry_at: float = math.inf


class CopyHolders:
    """The mailboxes near one agent's key, and the parcels that they should have."""

    def __init__(self) -> None:
        self._parcels: dict[bytes, Parcel] = {}  # by digest
        self._is_released: LruCache[bytes, bool] = LruCache(RELEASED_KEPT)
        self._holders: dict[NodeContact, _Holder] = {}
        self._candidates: list[_Holder] = []  # the best first

    @property
    def deadline(self) -> float:
        return min((holder.retry_at for holder in self._holders.values()), default=math.inf)

    @property
    def answering(self) -> int:
        """How many of the mailboxes that may be used have not failed, whether or not they are full."""
        return sum(not holder.failures for holder in self._candidates)

    @property
    def are_all_full(self) -> bool:
        return self.answering > 0 and not self._chosen()

    @property
    def is_busy(self) -> bool:
        """Whether a request is under way, other than to a holder that has failed before."""
        return any(holder.is_busy and not holder.failures for holder in self._holders.values())

    @property
    def is_listing(self) -> bool:
        """Whether a holder has yet to say what it has."""
        return any(holder.needs_listing and not holder.failures for holder in self._holders.values())

    def count(self, digest: bytes) -> int:
        """How many holders have this parcel."""
        return sum(digest in holder.held and not holder.failures for holder in self._holders.values())

    def is_on_its_way(self, digest: bytes) -> bool:
        """Whether one more holder is expected to take this parcel."""
        return any(digest in holder.lacking for holder in self._chosen())

    def is_released(self, digest: bytes) -> bool:
        return bool(self._is_released.get(digest))

    def listed(self) -> Mapping[NodeContact, set[bytes]]:
        """What each holder that is answering says that it has."""
        return {contact: holder.held for contact, holder in self._holders.items() if not holder.failures}

    def add(self, parcel: Parcel) -> None:
        """Have a parcel left with the holders that lack it."""
        self._parcels[parcel.tag] = parcel
        for holder in self._holders.values():
            if parcel.tag not in holder.held:
                holder.lacking[parcel.tag] = None

    def stop_depositing(self, digest: bytes) -> None:
        """Leave a parcel where it is, and give it to no more holders."""
        self._parcels.pop(digest, None)
        for holder in self._holders.values():
            holder.lacking.pop(digest, None)

    def release(self, digest: bytes) -> None:
        """Have a parcel dropped wherever it is, or is later found."""
        self.stop_depositing(digest)
        self._is_released.put(digest, True)
        for holder in self._holders.values():
            if digest in holder.held:
                holder.unwanted[digest] = None

    def requests(self, now: float) -> list[DepositCopies | ReleaseCopies]:
        """Take the requests that are due. Each ends with one of the three methods below."""
        for holder in self._holders.values():
            if holder.retry_at <= now:
                holder.retry_at = math.inf
                holder.is_full = False
        chosen = self._chosen()
        requests = []
        for holder in self._holders.values():
            if request := self._next_request(holder, is_chosen=holder in chosen):
                holder.is_busy = True
                requests.append(request)
        return requests

    def handle_deposited(
        self, request: DepositCopies, reply: DepositReply, took_s: float, now: float
    ) -> None:
        holder = self._end_request(request.holder)
        sent = [parcel.tag for parcel in request.parcels]
        has_lost_copies = False
        if reply.is_partial:
            taken = [digest for digest in sent if digest in reply.tags]
        else:
            taken = list(reply.tags[:LISTED_MAX])
            has_lost_copies = any(digest in self._parcels for digest in holder.held.difference(taken))
            holder.held = set()
            holder.unwanted = {}
            holder.lacking = dict.fromkeys(self._parcels)
        if not reply.is_partial or not sent:
            holder.needs_listing = False
        for digest in taken:
            holder.held.add(digest)
            holder.lacking.pop(digest, None)
            if self.is_released(digest):
                holder.unwanted[digest] = None
        holder.page_size.handle_done(sum(len(parcel.data) for parcel in request.parcels), took_s)
        if not sent:
            return
        holder.setbacks = 0
        # One that drops earlier copies as it takes later ones would be sent them in turn for ever.
        if has_lost_copies or not holder.held.issuperset(sent):
            holder.is_full = True
            holder.retry_at = now + HOLDER_BACKOFF.delay_s(holder.refusals)
            holder.refusals += 1
        elif not holder.lacking:
            holder.refusals = 0

    def handle_released(self, request: ReleaseCopies) -> None:
        holder = self._end_request(request.holder)
        holder.is_full = False
        holder.setbacks = 0
        for digest in request.digests:
            holder.held.discard(digest)
            holder.unwanted.pop(digest, None)

    def handle_failure(self, contact: NodeContact, now: float) -> None:
        """A request has failed. The holder may still have acted on it, so it is next asked what it has."""
        holder = self._holders[contact]
        holder.is_busy = False
        holder.needs_listing = True
        holder.page_size.handle_failure()
        holder.retry_at = now + HOLDER_BACKOFF.delay_s(holder.setbacks)
        holder.setbacks += 1
        holder.failures += 1
        if holder.failures >= FAILURES_MAX and holder not in self._candidates:
            del self._holders[contact]

    def handle_search(self, nodes: Sequence[RespondingNode]) -> None:
        """Take the nodes that have answered a search for the agent's key, closest first."""
        candidates = mailboxes(nodes)[:CANDIDATES_MAX]
        found = {node.contact: node for node in nodes if node.has_parcels or node in candidates}
        self._forget_others(found)
        for contact, node in found.items():
            if contact not in self._holders and len(self._holders) < HOLDERS_MAX:
                takes_releases = bool(node.features & Features.HANDOVER)
                self._holders[contact] = _Holder(contact, takes_releases, dict.fromkeys(self._parcels))
            if holder := self._holders.get(contact):
                holder.needs_listing |= node.has_parcels or bool(holder.held)
        self._candidates = [self._holders[one.contact] for one in candidates if one.contact in self._holders]

    def _forget_others(self, found: Container[NodeContact]) -> None:
        """A holder that one search has missed is kept while it has copies, since those must be released."""
        for contact, holder in list(self._holders.items()):
            may_have_copies = (holder.held or holder.needs_listing) and holder.failures < FAILURES_MAX
            if contact not in found and not holder.is_busy and not may_have_copies:
                del self._holders[contact]

    def _chosen(self) -> list[_Holder]:
        usable = [holder for holder in self._candidates if not holder.failures and not holder.is_full]
        return usable[:MAILBOX_COPIES]

    def _next_request(self, holder: _Holder, *, is_chosen: bool) -> DepositCopies | ReleaseCopies | None:
        if holder.is_busy or (holder.failures and holder.retry_at < math.inf):
            return None
        if holder.needs_listing:
            return DepositCopies(holder.contact)
        if holder.unwanted:
            digests = tuple(islice(holder.unwanted, PAGE_PARCELS_MAX))
            return ReleaseCopies(holder.contact, digests, holder.takes_releases)
        if not is_chosen or not holder.lacking:
            return None
        page: list[Parcel] = []
        size = 0
        for digest in islice(holder.lacking, PAGE_PARCELS_MAX):
            size += len(self._parcels[digest].data)
            if page and size > holder.page_size.bytes:
                break
            page.append(self._parcels[digest])
        return DepositCopies(holder.contact, tuple(page), known=len(holder.held))

    def _end_request(self, contact: NodeContact) -> _Holder:
        holder = self._holders[contact]
        holder.is_busy = False
        holder.failures = 0
        return holder
