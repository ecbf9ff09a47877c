"""This node's mailbox: parcels that it keeps for agents that are away. It cannot read them."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

import anyio
import anyio.lowlevel
from attrs import evolve, frozen

from a2al._base.concurrency import WakeTimer
from a2al._base.errors import StorageFailed
from a2al._db.database import Job, Store
from a2al._net import networks_sql
from a2al._net.dht import DhtDriver
from a2al._net.quic import SAME_NODE
from a2al._net.rpc import answer, read_frame
from a2al._net.stream import AsyncStream
from a2al._runtime.clock import Clock, ClockReading
from a2al._runtime.mailbox import parcels_sql, releases_sql
from a2al._runtime.mailbox.releases_sql import Released
from a2al.core import cbor
from a2al.core.addresses import Address, origin
from a2al.core.bounded import RateLimiter
from a2al.core.dht.records import Record
from a2al.core.errors import Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.verifier import DelegationVerifier, WalletChecks
from a2al.core.messages import copies, mailbox, routes
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox import Collect, Copy, Deposit, Held, Lacking, Offer, Page, Parcel, Release
from a2al.core.messages.notes import AGE_MAX_S

T = TypeVar("T")

SWEEP_INTERVAL_S = 3600.0

logger = logging.getLogger("a2al.store")


@frozen
class _VerifiedRelease:
    """Any fresh AID can sign one, so one that drops nothing here is kept only if it `is_within_ration`."""

    release: Release
    digests: tuple[bytes, ...]
    is_within_ration: bool


class MailboxServer:
    """Serves senders, recipients and other holders.

    `recipients` are those that it has parcels or signed releases for. `listeners` are told of each whose
    parcels have grown, and of the address of their sender if it brought them itself.
    """

    def __init__(
        self, store: Store, dht: DhtDriver, authority: DelegationVerifier, clock: Clock, *, on_disk: bool
    ) -> None:
        self.recipients: dict[AID, None] = {}
        self.listeners: list[Callable[[AID, Address | None], None]] = []
        self._store = store
        self._dht = dht
        self._authority = authority
        self._wallet_checks = WalletChecks(authority)
        self._releases_each = RateLimiter(per_s=0.2, burst=512)
        self._releases_in_all = RateLimiter(per_s=2, burst=2048)
        self._clock = clock
        self.on_disk = on_disk
        self._wants_sweep = WakeTimer()
        clock.listeners.append(self._wants_sweep.wake)

    async def load(self) -> None:
        await self._store.run(parcels_sql.fill_digests)
        await self._sweep()

    async def keep_sweeping(self) -> None:
        while True:
            self._wants_sweep.wake_by(anyio.current_time() + SWEEP_INTERVAL_S)
            await self._wants_sweep.wait()
            try:
                await self._sweep()
            except StorageFailed as error:
                logger.error("%s", error)

    async def serve(self, channel: AsyncStream) -> None:
        """A request that gets no answer sends its asker to the next mailbox."""
        request = mailbox.read_request(await read_frame(channel, mailbox.FRAME_BYTES_MAX))
        source = origin(channel.connection.address)
        reply: Held | Page | Lacking
        match request:
            case Collect():
                reply = await self._collect(request, channel.peer, source)
            case _ if self._dht.machine.handover.is_leaving:
                return  # it would not be handed on
            case Offer(recipient) if self._dht.machine.hosts(recipient):
                return  # the agent is fetching the same parcels, so another mailbox should have the copy
            case Deposit():
                reply = await self._deposit(request, channel.peer, channel.connection.address)
            case Offer():
                reply = await self._consider(request, source)
            case Copy():
                reply = await self._take_copies(request, source)
        answer(channel, cbor.encode(reply.fields()))

    async def release(self, recipient: AID, shown: Sequence[Release], source: str) -> None:
        """Drop the parcels that another holder proves to have been taken."""
        verified, wall = await self._verify_releases(recipient, shown, source), self._clock.read().wall
        if verified:
            await self._change(recipient, lambda db: _apply_releases(db, recipient, verified, wall))

    def verify_copy(self, record: Record) -> None:
        """Raise `Malformed` unless a mailbox should take this parcel from another."""
        copies.verify_copy(record, self._authority)
        if self._clock.has_passed(record.timestamp + AGE_MAX_S):
            raise Malformed("the parcel is too old for its recipient to take")

    async def _sweep(self) -> None:
        """Drop what has expired, and tell the DHT whom there are parcels for."""
        reading = self._clock.read()

        def sweep(db: Connection) -> tuple[list[AID], list[AID], list[AID]]:
            if reading.can_expire(LIFETIME_S):
                parcels_sql.expire(db, reading.wall)
                releases_sql.expire(db, reading.wall)
                networks_sql.expire_others(db, reading.wall)
            elsewhere = parcels_sql.recipients(db, from_other_networks=True)
            return parcels_sql.recipients(db), releases_sql.recipients(db), elsewhere

        def announce(job: Job[tuple[list[AID], list[AID], list[AID]]]) -> None:
            if job.error is None:
                with_parcels, with_releases, elsewhere = job.result
                self._dht.machine.responder.parcel_keys = set(map(node_id, with_parcels))
                self._dht.machine.responder.other_networks_parcel_keys = set(map(node_id, elsewhere))
                self.recipients = dict.fromkeys([*with_parcels, *with_releases])

        await self._store.submit(Job(sweep, announce)).wait()

    async def _deposit(self, deposit: Deposit, sender: AID, address: Address) -> Held:
        recipient, source, wall = deposit.recipient, origin(address), self._clock.read().wall
        route = () if address == SAME_NODE else (source,)

        def keep(db: Connection) -> Held:
            is_count_right = deposit.known and deposit.known == parcels_sql.count(db, recipient, sender)
            held = []
            for parcel in deposit.parcels:
                if not self._take_deposit(db, recipient, sender, source, evolve(parcel, route=route), wall):
                    break
                held.append(parcel.tag)
            if is_count_right:
                return Held(tuple(held), is_partial=True)
            return Held(tuple(parcels_sql.tags(db, recipient, sender)))

        return await self._change(recipient, keep, partial(self._announce_parcels, recipient, address))

    async def _collect(self, collect: Collect, recipient: AID, source: str) -> Page:
        verified = await self._verify_releases(recipient, collect.releases, source)
        wall = self._clock.read().wall

        def hand_over(db: Connection) -> Page:
            _apply_releases(db, recipient, verified, wall)
            if digests := parcels_sql.remove_numbered(db, recipient, collect.release):
                releases_sql.add(db, recipient, digests, b"", wall + LIFETIME_S)
            return parcels_sql.page(db, recipient, collect.after, collect.bytes_max)

        return await self._change(recipient, hand_over)

    async def _consider(self, offer: Offer, source: str) -> Lacking:
        recipient, reading = offer.recipient, self._clock.read()
        verified = await self._verify_releases(recipient, offer.releases, source)

        def compare(db: Connection) -> Lacking:
            _apply_releases(db, recipient, verified, reading.wall)
            known, offered = releases_sql.load(db, recipient), set(offer.digests)
            proofs = [one for one in known if one.record and not one.digests.isdisjoint(offered)]
            shown = tuple(to_release(one, reading) for one in proofs[: mailbox.RELEASES_MAX])
            return Lacking(_lacking(db, recipient, offer.digests, known), shown)

        return await self._change(recipient, compare)

    async def _take_copies(self, copy: Copy, source: str) -> Lacking:
        """A copy's tag is not signed, so it is held under its digest until its sender names it."""
        recipient, wall = copy.recipient, self._clock.read().wall
        offered: dict[bytes, tuple[AID, Parcel | None]] = {}
        for parcel in copy.parcels:
            record = copies.read_copy(parcel.data, recipient)
            digest, ttl_s = (
                copies.digest(record.aid, parcel.data),
                copies.ttl_of_copy(record, parcel.ttl_s, wall),
            )
            try:
                await self._take_turn_to_verify(record, source)
                self.verify_copy(record)
                route = routes.extend(parcel.route, source)[-routes.TOLD_MAX :]
                offered[digest] = record.aid, Parcel(digest, ttl_s, parcel.data, route)
            except Malformed:
                offered[digest] = record.aid, None

        def has_room(db: Connection, sender: AID, parcel: Parcel) -> bool:
            usage = parcels_sql.usage(db, recipient, sender, source, parcel.route)
            return mailbox.charge(parcel.data) <= usage.room_for_copy(on_disk=self.on_disk)

        def keep(db: Connection) -> Lacking:
            refused_senders, refused = set[AID](), []
            for digest in _lacking(db, recipient, list(offered), releases_sql.load(db, recipient)):
                sender, parcel = offered[digest]
                if (
                    parcel is not None
                    and sender not in refused_senders
                    and has_room(db, sender, parcel)
                    and not parcels_sql.has_tag(db, recipient, sender, digest)
                ):
                    parcels_sql.add(db, recipient, sender, source, parcel, wall, is_copy=True)
                else:
                    refused_senders.add(sender)
                    refused.append(digest)
            return Lacking(tuple(refused))

        return await self._change(recipient, keep, partial(self._announce_parcels, recipient, None))

    def _take_deposit(
        self, db: Connection, recipient: AID, sender: AID, source: str, parcel: Parcel, wall: float
    ) -> bool:
        """Hold a parcel if every quota has room for it. Return whether it is held now."""
        if parcels_sql.has_tag(db, recipient, sender, parcel.tag) or parcels_sql.tag_copy(
            db, recipient, sender, parcel
        ):
            return True
        usage, charge = (
            parcels_sql.usage(db, recipient, sender, source, parcel.route),
            mailbox.charge(parcel.data),
        )
        if charge > usage.room(on_disk=self.on_disk):
            # Copies are spare, and must not keep out a parcel that may be held nowhere else.
            usage = evolve(usage, recipient=usage.recipient - parcels_sql.copied_bytes(db, recipient))
        if charge > usage.room(on_disk=self.on_disk):
            return False
        parcels_sql.add(db, recipient, sender, source, parcel, wall, is_copy=False)
        return True

    async def _change(
        self, recipient: AID, work: Callable[[Connection], T], on_change: Callable[[], None] = lambda: None
    ) -> T:
        """Commit work on one recipient's parcels, and then say what there now is for it."""

        def transact(db: Connection) -> tuple[T, bool, bool, bool]:
            before = db.total_changes
            result = work(db)
            has_others = parcels_sql.has_any(db, recipient, from_other_networks=True)
            return result, db.total_changes != before, parcels_sql.has_any(db, recipient), has_others

        def announce(job: Job[tuple[T, bool, bool, bool]]) -> None:
            if job.error is not None:
                return
            _, has_changed, has_parcels, has_others = job.result
            if not has_others:
                self._dht.machine.responder.other_networks_parcel_keys.discard(node_id(recipient))
            if has_changed:
                self.recipients[recipient] = None
            if not has_parcels:
                self._dht.machine.responder.parcel_keys.discard(node_id(recipient))
            elif has_changed:
                on_change()

        return (await self._store.submit(Job(transact, announce)).wait())[0]

    def _announce_parcels(self, recipient: AID, sender_at: Address | None) -> None:
        with self._dht.act() as now:
            self._dht.machine.responder.handle_parcel(node_id(recipient), now)
        for listener in self.listeners:
            listener(recipient, sender_at)

    async def _verify_releases(
        self, recipient: AID, shown: Sequence[Release], source: str
    ) -> list[_VerifiedRelease]:
        """One that does not verify is ignored, which at worst leaves its parcels to be taken twice."""
        verified = []
        for release in shown:
            with suppress(Malformed):
                record = copies.read_release(release, recipient)
                await self._take_turn_to_verify(record, source)
                digests = copies.verify_release(record, self._authority)
                verified.append(_VerifiedRelease(release, digests, self._may_keep_release(source)))
        return verified

    def _may_keep_release(self, source: str) -> bool:
        now = anyio.current_time()
        return self._releases_each.spend(source, now) and self._releases_in_all.spend(None, now)

    async def _take_turn_to_verify(self, record: Record, source: str) -> None:
        """A wallet's proof takes milliseconds, so an origin may bring only so many."""
        await anyio.lowlevel.checkpoint()
        if not self._wallet_checks.allows(source, record.aid, record.proof, anyio.current_time()):
            raise Malformed("there is no time to check its proof")


def to_release(released: Released, reading: ClockReading) -> Release:
    return Release(max(int(reading.remaining_s(released.expires_at, LIFETIME_S)), 0), released.record)


def _apply_releases(db: Connection, recipient: AID, verified: list[_VerifiedRelease], wall: float) -> None:
    if not verified:
        return
    proven = set[bytes]().union(*(one.digests for one in releases_sql.load(db, recipient) if one.record))
    for one in verified:
        has_dropped_any = parcels_sql.remove_digests(db, recipient, one.digests)
        if (has_dropped_any or one.is_within_ration) and not proven.issuperset(one.digests):
            releases_sql.add(db, recipient, one.digests, one.release.data, wall + one.release.ttl_s)
            proven.update(one.digests)


def _lacking(
    db: Connection, recipient: AID, digests: Sequence[bytes], known: list[Released]
) -> tuple[bytes, ...]:
    taken = set[bytes]().union(*(one.digests for one in known))
    return tuple(
        one for one in digests if one not in taken and not parcels_sql.has_digest(db, recipient, one)
    )
