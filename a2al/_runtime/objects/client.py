"""Fetching an object: finding who may have it, and driving the `Transfer` that asks them one by one."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import anyio
from attrs import frozen

from a2al._base.errors import ConnectionLost, ObjectUnavailable, PeerNotFound, PeerUnreachable
from a2al._net.pool import Pool
from a2al._net.rpc import TIMEOUT_S, ask
from a2al._net.stream import AsyncStream
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.objects.disk import PartialFile
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.service.access import PolicyStore
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.objects import wire
from a2al.core.objects.refs import ObjectOffer, ObjectRef, ObjectSource, source_of
from a2al.core.objects.transfer import AskSource, Transfer
from a2al.core.quic import control

HEAD_TIMEOUT_S = 120.0  # a source may be busy, or may have to hash its file again
BODY_TIMEOUT_S = 5.0  # with nothing coming
# What has come is written at whichever of these is reached first.
WRITE_BYTES = 2**20
WRITE_INTERVAL_S = 0.1
REASONS_MAX = 8  # in an error's message

Progress = Callable[[int, int | None], object]


@frozen
class KnownSources:
    """What an agent's messages and rooms say of one object.

    `sources` may have it, the likeliest first. Anyone may refer to any id, so `described` has only what all
    who do agree on. `room` is the one that the object is being fetched for, if that is beyond doubt.
    """

    sources: list[ObjectSource]
    described: ObjectRef
    room: bytes


async def find_sources(ref: ObjectRef, blob_store: BlobStore, policy_store: PolicyStore) -> KnownSources:
    """Find whom to ask: whoever gave us the reference, then the other members of its room, then the rest."""

    def read(tx: Transaction) -> tuple[list[ObjectOffer], set[AID]]:
        return blob_store.offers(tx, ref.id), blob_store.blocked(tx)

    offers, blocked = await blob_store.agent_store.run(read)
    givers = [offer.source for offer in offers]
    rooms = {giver.room for giver in givers}
    if first := source_of(ref):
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
    )


class ObjectFetch:
    """The fetch of one object into a partial file. `bytes_max` bounds one whose size nobody has declared."""

    def __init__(
        self,
        ref: ObjectRef,
        file: PartialFile,
        agent_store: AgentStore,
        pool: Pool,
        bytes_max: int,
        progress: Progress,
    ) -> None:
        self._ref = ref
        self._file = file
        self._agent_context = agent_store.agent_context
        self._now = agent_store.environment.now
        self._pool = pool
        self._bytes_max = bytes_max
        self._progress = progress

    async def run(self, sources: Sequence[ObjectSource]) -> ObjectSource:
        """Fill the file with the right bytes, and return who gave the last of them."""
        transfer = Transfer(sources)
        while attempts := transfer.drain(self._now()):
            for attempt in attempts:
                if await self._ask(attempt, transfer):
                    return attempt.source
        failures = list(transfer.reasons.items())[:REASONS_MAX]
        reasons = "; ".join(f"{peer}: {reason}" for peer, reason in failures)
        size = self._file.hasher.size
        advice = f" Calling again goes on from byte {size:,}." if size else ""
        raise ObjectUnavailable(
            f"{self._ref.name!r} ({self._ref.id}) cannot be fetched. "
            f"{reasons or 'No message or room of this agent names anyone who can be asked'}.{advice}"
        )

    async def _ask(self, attempt: AskSource, transfer: Transfer) -> bool:
        """Ask one source. Return True if the object is whole, and else tell the machine why it is not."""
        await anyio.sleep(attempt.delay_s)
        self._agent_context.check_can_sign()
        file = self._file
        source = attempt.source
        start = file.hasher.size
        try:
            with anyio.move_on_after(attempt.timeout_s) as timeout:
                opening = partial(ask, request=wire.write_request(self._ref.id, source.grant, start))
                with await self._pool.ask(self._agent_context.aid, source.peer, opening) as stream:
                    await self._read(stream, attempt, transfer, timeout)
        except (wire.ObjectRefused, Malformed) as error:
            if not start:
                await file.discard()
            transfer.handle_refusal(source, str(error))
        except (PeerNotFound, PeerUnreachable) as error:
            reason = str(error).removeprefix(f"{source.peer} ").removesuffix(".")
            transfer.handle_lost(source, reason, self._now())
        except (ConnectionLost, TimeoutError):
            transfer.handle_lost(source, "it was cut off", self._now())
        else:
            if file.hasher.id == self._ref.id:
                return True
            if timeout.cancelled_caught:
                transfer.handle_slow(source)
            else:
                await file.discard()
                transfer.handle_wrong_hash(source, resumed=start > 0)
        return False

    async def _read(
        self, stream: AsyncStream, attempt: AskSource, transfer: Transfer, timeout: anyio.CancelScope
    ) -> None:
        file = self._file
        first_deadline = timeout.deadline
        response = wire.ObjectResponse(file.hasher.size, self._ref.size, self._bytes_max)
        wire.check_admitted(await stream.parse(control.read_admission_result, TIMEOUT_S))
        pieces: list[bytes] = []
        write_at = -math.inf
        head_timer = stream.progress_timeout(HEAD_TIMEOUT_S)
        body_timer = None
        while not response.is_whole:
            if not stream.raw.readable:
                if response.has_begun and body_timer is None:
                    body_timer = stream.progress_timeout(BODY_TIMEOUT_S)
                await stream.wait_readable_within(body_timer or head_timer)
            pieces += response.feed(await stream.receive())
            timeout.deadline = first_deadline + attempt.extra_time_s(stream.raw.received)
            is_due = response.is_whole or anyio.current_time() >= write_at
            if pieces and (is_due or sum(map(len, pieces)) >= WRITE_BYTES):
                await file.write(pieces)
                pieces = []
                write_at = anyio.current_time() + WRITE_INTERVAL_S
                transfer.handle_progress(file.hasher.size, self._now())
                self._progress(file.hasher.size, response.size)
        stream.close()
