"""The requests by which an agent leaves its inbox copies with holders, fetches them and releases them."""

from collections.abc import Collection

import anyio
from attrs import Factory, define

from a2al._net.pool import Pool
from a2al._net.rpc import request
from a2al._runtime.context import AgentContext
from a2al.core import cbor
from a2al.core.bounded import LruCache
from a2al.core.dht.messages import NodeContact
from a2al.core.messages import handover, mailbox
from a2al.core.messages.copy_holders import HOLDERS_MAX, LISTED_MAX, DepositCopies, ReleaseCopies
from a2al.core.messages.delivery import BATCH_BYTES_MIN, BatchSize
from a2al.core.messages.mailbox import CollectRequest, DepositReply, DepositRequest, ParcelPage

PAGES_MAX = 2048  # that are read from one mailbox in search of some copies


@define
class MailboxCursor:
    """How far one mailbox has been read."""

    after: int = 0
    page_size: BatchSize = Factory(lambda: BatchSize(BATCH_BYTES_MIN, mailbox.PAGE_BYTES_MAX))


@define
class _Numbers:
    """A mailbox's own numbers for the parcels that have been read there, by their digests."""

    cursor: MailboxCursor = Factory(MailboxCursor)
    by_digest: LruCache[bytes, int] = Factory(lambda: LruCache(2 * LISTED_MAX))


class CopyClient:
    """Makes one agent's requests about its copies. Each raises one of `rpc.FAILURES` if the holder fails."""

    def __init__(self, agent_context: AgentContext, pool: Pool) -> None:
        self._agent_context = agent_context
        self._pool = pool
        self._numbers: LruCache[NodeContact, _Numbers] = LruCache(HOLDERS_MAX)

    async def deposit(self, deposit: DepositCopies) -> DepositReply:
        question = DepositRequest(self._agent_context.aid, deposit.parcels, deposit.known)
        return DepositReply.read(await self._request(deposit.holder, question))

    async def release(self, release: ReleaseCopies) -> None:
        if release.takes_releases:
            wall = self._agent_context.clock.read().wall
            signed = handover.sign_release(self._agent_context.signer, release.digests, wall)
            question = CollectRequest(bytes_max=0, releases=(signed,))
        else:
            question = CollectRequest(await self._take_numbers(release.holder, release.digests), bytes_max=0)
        await self._request(release.holder, question)

    async def read_page(self, holder: NodeContact, cursor: MailboxCursor) -> dict[bytes, tuple[int, bytes]]:
        """Read on to the next parcels, and return none at the end.

        Each number and parcel is under the digest that it would have as a copy.
        """
        bytes_max = cursor.page_size.bytes
        for _ in range(2):  # the second time, with space for a parcel that is larger than a page
            began = anyio.current_time()
            question = CollectRequest(after=cursor.after, bytes_max=bytes_max)
            page = ParcelPage.read(await self._request(holder, question))
            cursor.page_size.handle_done(sum(map(len, page.parcels.values())), anyio.current_time() - began)
            if page.parcels or not page.next_bytes:
                break
            bytes_max = page.next_bytes
        cursor.after = max(page.parcels, default=cursor.after)
        aid = self._agent_context.aid
        return {handover.digest(aid, data): (number, data) for number, data in page.parcels.items()}

    async def _take_numbers(self, holder: NodeContact, digests: Collection[bytes]) -> tuple[int, ...]:
        """A holder of release 0.1.0 drops a parcel only by its number, which comes with the parcel."""
        numbers = self._numbers.get(holder) or _Numbers()
        self._numbers.put(holder, numbers)
        for _ in range(PAGES_MAX):
            if all(numbers.by_digest.get(digest) for digest in digests):
                break
            page = await self.read_page(holder, numbers.cursor)
            if not page:
                self._numbers.discard(holder)  # so that the next search for one starts from the beginning
                break
            for digest, (number, _) in page.items():
                numbers.by_digest.put(digest, number)
        return tuple(filter(None, map(numbers.by_digest.get, digests)))

    async def _request(self, holder: NodeContact, question: DepositRequest | CollectRequest) -> cbor.Fields:
        return await request(
            self._pool,
            self._agent_context.aid,
            holder.aid,
            mailbox.MAGIC,
            question.fields(),
            mailbox.FRAME_BYTES_MAX,
            holder.address,
        )
