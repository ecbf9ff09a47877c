"""Fetching an object: finding who may have it, and driving the `Transfer` that asks them one by one."""

from collections.abc import Sequence

import anyio
from attrs import frozen

from a2al._base.errors import ConnectionLost, ObjectUnavailable, PeerNotFound, PeerUnreachable
from a2al._net.extra_connections import ExtraConnections
from a2al._net.pool import Pool
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.objects.download import DownloadDriver, FetchJob
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.service.access import PolicyStore
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID
from a2al.core.objects import wire
from a2al.core.objects.refs import ObjectOffer, ObjectRef, ObjectSource, source_of
from a2al.core.objects.transfer import AskSource, Transfer

REASONS_MAX = 8  # in an error's message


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
    """The fetch of one object into a partial file, from whichever of its sources will give it."""

    def __init__(self, job: FetchJob, agent_store: AgentStore, pool: Pool, extra: ExtraConnections) -> None:
        self._job = job
        self._agent_store = agent_store
        self._now = agent_store.environment.now
        self._pool = pool
        self._extra = extra

    async def run(self, sources: Sequence[ObjectSource]) -> ObjectSource:
        """Fill the file with the right bytes, and return the source of the attempt that completed it."""
        transfer = Transfer(sources)
        while attempts := transfer.drain(self._now()):
            for attempt in attempts:
                if await self._ask(attempt, transfer):
                    return attempt.source
        failures = list(transfer.reasons.items())[:REASONS_MAX]
        reasons = "; ".join(f"{peer}: {reason}" for peer, reason in failures)
        ref = self._job.ref
        size = self._job.file.hasher.size
        advice = f" Calling again goes on from byte {size:,}." if size else ""
        raise ObjectUnavailable(
            f"{ref.name!r} ({ref.id}) cannot be fetched. "
            f"{reasons or 'No message or room of this agent names anyone who can be asked'}.{advice}"
        )

    async def _ask(self, attempt: AskSource, transfer: Transfer) -> bool:
        """Ask one source. Return True if the object is whole, and else tell the machine why it is not."""
        await anyio.sleep(attempt.delay_s)
        self._agent_store.agent_context.check_can_sign()
        file = self._job.file
        source = attempt.source
        start = file.hasher.size
        driver = DownloadDriver(self._job, attempt, self._agent_store, self._pool, self._extra)
        try:
            is_in_time = await driver.run(lambda: transfer.handle_progress(file.hasher.size, self._now()))
        except (wire.ObjectRefused, Malformed) as error:
            if not start and not isinstance(error, wire.ObjectWithheld):
                await file.discard()
            transfer.handle_refusal(source, str(error))
        except (PeerNotFound, PeerUnreachable) as error:
            reason = str(error).removeprefix(f"{source.peer} ").removesuffix(".")
            transfer.handle_lost(source, reason, self._now())
        except (ConnectionLost, TimeoutError):
            transfer.handle_lost(source, "it was cut off", self._now())
        else:
            if file.hasher.id == self._job.ref.id:
                return True
            if is_in_time:
                await file.discard()
                transfer.handle_wrong_hash(source, gave_all=not (start or driver.machine.has_used_others))
            else:
                transfer.handle_slow(source)
        return False
