"""Fetching an object: finding who may have it, and driving the `Transfer` that asks them one by one."""

import math
from collections.abc import Sequence
from functools import partial

import anyio
from attrs import frozen

from a2al._base.concurrency import open_tasks
from a2al._base.errors import ConnectionLost, ObjectUnavailable, PeerNotFound, PeerUnreachable
from a2al._net.extra_connections import ExtraConnections
from a2al._net.pool import Pool
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.objects.download import DownloadDriver, FetchJob
from a2al._runtime.objects.mailbox_fetch import MailboxDownload, MailboxSearch, MailboxUnavailable
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.service.access import PolicyStore
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.objects import wire
from a2al.core.objects.refs import Attachment, ObjectOffer, ObjectRef, ObjectSource, source_of
from a2al.core.objects.transfer import FIRST_BYTES_TIMEOUT_S, AskSource, MailboxSource, Transfer

REASONS_MAX = 8  # in an error's message


@frozen
class KnownSources:
    """What an agent's messages and rooms say of one object.

    `sources` may have it, the likeliest first. Anyone may refer to any id, so `described` has only what all
    who do agree on. `room` is the one that the object is being fetched for, if that is beyond doubt.
    `waiting` are the offers whose files are large, and so may be at a mailbox.
    """

    sources: list[ObjectSource]
    described: ObjectRef
    room: bytes
    waiting: list[ObjectOffer]


async def find_sources(ref: ObjectRef, blob_store: BlobStore, policy_store: PolicyStore) -> KnownSources:
    """Find whom to ask: whoever gave us the reference, then the other members of its room, then the rest."""

    def read(tx: Transaction) -> tuple[list[ObjectOffer], list[ObjectOffer], set[AID]]:
        return blob_store.offers(tx, ref.id), blob_store.latest_offers(tx, ref.id), blob_store.blocked(tx)

    offers, latest, blocked = await blob_store.agent_store.run(read)
    givers = [offer.source for offer in offers]
    rooms = {giver.room for giver in givers}
    mentions = [*latest, *offers]
    if first := source_of(ref):
        given = ObjectOffer(first.peer, Attachment(ref, first.grant, first.mailboxes), first.room)
        theirs = [offer for offer in mentions if offer.sender == first.peer]
        mentions = [*(offer for offer in theirs if first.grant in ("", offer.attachment.grant)), given]
        givers.insert(0, first)
        rooms = {first.room}
    sources = []
    for giver in givers:
        if giver.room:
            members = [AID(aid) for aid in await blob_store.members(giver.room)]
            members.sort(key=lambda member: member != giver.peer)
            sources += [ObjectSource(member, giver.grant, giver.room) for member in members]
        else:
            sources.append(giver)
    excluded = blocked | policy_store.policy.denied | {blob_store.agent_store.agent_context.aid}
    names = {offer.attachment.ref.name for offer in offers}
    sizes = {offer.attachment.ref.size for offer in offers}
    name = names.pop() if len(names) == 1 else ""
    size = sizes.pop() if len(sizes) == 1 else None
    return KnownSources(
        sources=[source for source in sources if source.peer not in excluded],
        described=ObjectRef(ref.id, name, size),
        room=rooms.pop() if len(rooms) == 1 else b"",
        waiting=[offer for offer in mentions if offer.attachment.is_large and offer.sender not in excluded],
    )


class ObjectFetch:
    """The fetch of one object into a partial file, from whichever source or mailbox will give it."""

    def __init__(
        self,
        job: FetchJob,
        agent_store: AgentStore,
        pool: Pool,
        extra: ExtraConnections,
        search: MailboxSearch,
    ) -> None:
        self._job = job
        self._agent_store = agent_store
        self._now = agent_store.environment.now
        self._pool = pool
        self._extra = extra
        self._search = search
        self._peer_attempt = anyio.CancelScope()  # which a mailbox may cut short
        self._source: ObjectSource | None = None  # that is being asked
        self._written_at = -math.inf  # in the present attempt

    async def run(self, sources: Sequence[ObjectSource]) -> ObjectSource:
        """Fill the file with the right bytes, and return the source of the attempt that completed it."""
        transfer = Transfer(sources)
        async with open_tasks() as tasks:
            self._search.start(tasks, self._is_stalled, partial(self._handle_found, transfer))
            while attempts := transfer.drain(self._now()) or await self._drain_after_search(transfer):
                for attempt in attempts:
                    if await self._ask_until_found(attempt, transfer):
                        return attempt.source
        failures = [*transfer.reasons.items(), *self._search.reasons.items()][:REASONS_MAX]
        reasons = "; ".join(f"{peer}: {reason}" for peer, reason in failures)
        ref = self._job.ref
        size = self._job.file.hasher.size
        advice = f" Calling again goes on from byte {size:,}." if size else ""
        raise ObjectUnavailable(
            f"{ref.name!r} ({ref.id}) cannot be fetched. "
            f"{reasons or 'No message or room of this agent names anyone who can be asked'}.{advice}"
        )

    async def _drain_after_search(self, transfer: Transfer) -> list[AskSource]:
        """With no source left, wait until a mailbox is found, or each has been asked."""
        self._source = None
        self._written_at = -math.inf
        while not (attempts := transfer.drain(self._now())) and not self._search.has_asked_all:
            await self._search.answered.wait()
        return attempts

    def _is_stalled(self) -> bool:
        is_at_mailbox = isinstance(self._source, MailboxSource)
        return not is_at_mailbox and anyio.current_time() >= self._written_at + FIRST_BYTES_TIMEOUT_S

    def _handle_found(self, transfer: Transfer, source: MailboxSource, size: int) -> None:
        """Turn to a mailbox that has `size` bytes, rather than wait for a peer that may be away."""
        # One that has it all is of use even if we have as many bytes, since ours must then be wrong.
        has_more = size > self._job.file.hasher.size or size == source.file.size
        is_of_use = has_more and source.file.size <= self._job.bytes_max
        if is_of_use and source != self._source and transfer.handle_found(source) and self._is_stalled():
            self._peer_attempt.cancel()

    async def _ask_until_found(self, attempt: AskSource, transfer: Transfer) -> bool:
        """Ask one source, unless a mailbox is found while it gives nothing."""
        self._source = attempt.source
        self._written_at = -math.inf
        with anyio.CancelScope() as self._peer_attempt:
            return await self._ask(attempt, transfer)
        if self._job.file.hasher.id == self._job.ref.id:  # the last write outlasted the cancellation
            return True
        transfer.handle_slow(attempt.source)
        return False

    async def _ask(self, attempt: AskSource, transfer: Transfer) -> bool:
        """Ask one source. Return True if the object is whole, and else tell the machine why it is not."""

        def handle_written() -> None:
            self._written_at = anyio.current_time()
            transfer.handle_progress(file.hasher.size, self._now())

        await anyio.sleep(attempt.delay_s)
        self._agent_store.agent_context.check_can_sign()
        file = self._job.file
        source = attempt.source
        start = file.hasher.size
        driver: MailboxDownload | DownloadDriver
        if isinstance(source, MailboxSource):
            driver = MailboxDownload(self._job, attempt, source, self._search.client)
        else:
            driver = DownloadDriver(self._job, attempt, self._agent_store, self._pool, self._extra)
        try:
            is_in_time = await driver.run(handle_written)
        except (wire.ObjectRefused, Malformed) as error:
            if not start and not isinstance(error, wire.ObjectWithheld):
                await file.discard()
            transfer.handle_refusal(source, str(error))
        except (PeerNotFound, PeerUnreachable) as error:
            reason = str(error).removeprefix(f"{source.peer} ").removesuffix(".")
            transfer.handle_lost(source, reason, self._now())
        except MailboxUnavailable as error:
            transfer.handle_lost(source, str(error), self._now())
        except (ConnectionLost, TimeoutError):
            transfer.handle_lost(source, "it was cut off", self._now())
        else:
            if file.hasher.id == self._job.ref.id:
                return True
            if is_in_time:
                await file.discard()
                transfer.handle_wrong_hash(source, gave_all=not (start or driver.has_used_others))
            else:
                transfer.handle_slow(source)
        return False
