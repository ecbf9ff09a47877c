"""One large file's way to a mailbox, from when it is attached until it is fetched, withdrawn or expired."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext

import anyio
from attrs import Factory, define, evolve, frozen

from a2al._base.concurrency import Notifier, WakeTimer
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._db.vacuum import erase_traces
from a2al._net.rpc import FAILURES
from a2al._runtime.agent_store import Transaction
from a2al._runtime.mailbox.named import MailboxAbsent, MailboxState
from a2al._runtime.objects import objects_sql, uploads_sql
from a2al._runtime.objects.mailbox_client import MailboxFileClient, PeerMailboxes
from a2al._runtime.objects.releaser import Releaser
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.objects.upload_attempt import Unreadable, send_pieces
from a2al._runtime.objects.upload_queue import UploadNeed
from a2al._runtime.objects.uploads_sql import Upload
from a2al._runtime.service.access import PolicyStore
from a2al.core.addresses import Address, format_address
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox_files import READERS_MAX, FileState, FileStatus, PutFile
from a2al.core.objects.sealing import SealedFile
from a2al.core.objects.upload import UploadSchedule, in_order

AT_ONCE_MAX = 2  # of an agent's uploads; each has a thread and a few blocks of memory
TRIED_MAX = 16
LOOK_UP_INTERVAL_S = 30.0
FETCH_CHECK_S = 0.25  # between two looks at a fetch that an upload is making way for

_STATES = {FileState.FULL: MailboxState.FULL, FileState.REFUSED: MailboxState.REFUSING}

logger = logging.getLogger("a2al.objects")


@define
class UploadContext:
    """What one agent's uploads share.

    `fetchers` gives the peers that are fetching an object from us. On a closing node, an upload waits for
    those only until `make_way_until`, since they may be too slow.
    """

    blob_store: BlobStore
    policy_store: PolicyStore
    client: MailboxFileClient
    releaser: Releaser
    fetchers: Callable[[str], set[AID]]
    slots: anyio.Semaphore = Factory(lambda: anyio.Semaphore(AT_ONCE_MAX))
    job_settled: Notifier = Factory(Notifier)
    without_folder: LruCache[Address, bool] = Factory(lambda: LruCache(TRIED_MAX))  # that have been warned of
    is_closing: bool = False
    make_way_until: float = math.inf


@frozen
class _Demand:
    """What is needed of an upload at one moment, and for which readers."""

    need: UploadNeed
    readers: tuple[AID, ...]
    can_fetch: bool


class _Interrupted(Exception):
    """What is needed of an upload has changed in the middle of an attempt."""


class UploadJob:
    """Drives one `Upload`.

    Attributes:
        upload: What is on disk about it.
        is_active: Whether a closing node should wait for it.
    """

    def __init__(self, upload: Upload, context: UploadContext) -> None:
        self.upload = upload
        self.is_active = True
        self._context = context
        self._blob_store = context.blob_store
        self._agent_store = context.blob_store.agent_store
        self._subject = context.blob_store.uploads.subject(upload)
        self._id = upload.attachment.ref.id
        file = SealedFile.of(self._agent_store.agent_context.aid, upload.attachment)
        assert file is not None
        self._file = file
        self._schedule = UploadSchedule(anyio.current_time(), is_stored=upload.stored_for is not None)
        self._timer = WakeTimer()
        self._demand: _Demand | None = None
        self._is_stale = True
        self._has_tried_at_close = False
        self._recipient: PeerMailboxes | None = None
        self._looked_up_at = -math.inf
        self._has_ended = False

    @property
    def is_stranded(self) -> bool:
        """Whether no mailbox has the file for just those who are its readers now."""
        return self._demand is not None and self._demand.readers != (self.upload.stored_for or ())

    def wake(self) -> None:
        """Have it look again at what is needed."""
        self._is_stale = True
        self.is_active = True
        self._timer.wake()

    async def run(self) -> None:
        while not self._has_ended:
            try:
                wake_at = await self._step()
            except _Interrupted:
                continue
            except StorageFailed as error:
                logger.error("%s", error)
                self._schedule.handle_failed(anyio.current_time())
                self.is_active = False
                wake_at = self._schedule.due_at
            if not self._has_ended:
                self._context.job_settled.notify()
                self._timer.wake_by(wake_at)
                await self._timer.wait()

    async def _step(self) -> float:
        """Do what is due, and return when to look again."""
        schedule = self._schedule
        readers_before = self._demand.readers if self._demand else self.upload.stored_for
        demand = self._demand = await self._assess()
        is_stored = self.upload.stored_for is not None
        if demand.need in (UploadNeed.WITHDRAWN, UploadNeed.FETCHED):
            await self._end(release=demand.need is UploadNeed.WITHDRAWN or not is_stored)
            return math.inf
        if not is_stored and self._looked_up_at == -math.inf:
            await self._look_up()  # so that a file with nowhere to go does not delay a close
        if not (is_stored or self._may_have_mailbox(demand)):
            await self._end(release=True)
            return math.inf
        is_last_chance = self._context.is_closing and not self._has_tried_at_close
        if readers_before not in (None, demand.readers) or (is_last_chance and self.is_stranded):
            schedule.hurry(anyio.current_time())
        elif demand.need is UploadNeed.NOW:
            schedule.handle_recipient_away(anyio.current_time())
        if not is_stored and self._must_make_way(demand):
            self.is_active = True
            return anyio.current_time() + FETCH_CHECK_S
        if anyio.current_time() >= schedule.due_at:
            self.is_active = self.is_active or self.is_stranded
            await self._offer(demand)
            self._has_tried_at_close = self._context.is_closing
        self.is_active = self._is_stale or schedule.is_resuming(anyio.current_time())
        return schedule.due_at

    async def _assess(self) -> _Demand:
        upload = self.upload

        def read(tx: Transaction) -> tuple[UploadNeed, set[AID], bool]:
            need = self._subject.need(tx, upload)
            is_shared = upload.audience in objects_sql.audiences(tx.db, tx.agent, self._id)
            # A user may remove an object once a mailbox has it, and that takes nothing from its readers.
            is_removed = not is_shared and upload.stored_for is None
            is_expired = uploads_sql.is_older(tx.db, tx.agent, upload, tx.clock.cutoff(LIFETIME_S))
            if need is not UploadNeed.WITHDRAWN and (is_removed or is_expired):
                need = UploadNeed.FETCHED
            blocked = self._blob_store.blocked(tx, AID(upload.audience) if upload.message else None)
            return need, blocked, self._subject.can_fetch(tx, upload)

        self._is_stale = False
        members = [upload.audience] if upload.message else await self._blob_store.members(upload.audience)
        need, blocked, can_fetch = await self._agent_store.run(read)
        excluded = blocked | self._context.policy_store.policy.denied | {self._file.sender}
        readers = tuple(aid for aid in map(AID, sorted(members)) if aid not in excluded)[:READERS_MAX]
        if upload.message and not readers:
            need = UploadNeed.WITHDRAWN
        elif not members:  # the room has just been dropped, or is being loaded again
            readers = upload.stored_for or ()
        return _Demand(need, readers, can_fetch)

    async def _look_up(self) -> None:
        """Learn the recipient's mailboxes, unless that has just been tried. A room uses only ours."""
        client = self._context.client
        if not self.upload.message or anyio.current_time() < self._looked_up_at + LOOK_UP_INTERVAL_S:
            return
        peer = AID(self.upload.audience)
        if client.is_on_this_node(peer):
            self._recipient = PeerMailboxes((), can_fetch=False)
        else:
            self._recipient = await client.look_up(peer) or self._recipient
        self._looked_up_at = anyio.current_time()

    def _may_have_mailbox(self, demand: _Demand) -> bool:
        if self._recipient is None and self.upload.message:
            return True
        return bool(self._mailboxes(demand))

    def _mailboxes(self, demand: _Demand) -> list[Address]:
        """Those at which the readers will look for the file, in the order to try them."""
        if self.upload.stored_for is not None:
            return list(self.upload.tried[:1])
        recipient = self._recipient or PeerMailboxes((), demand.can_fetch)
        if not recipient.can_fetch:
            return []
        own = () if self.upload.attachment.mailboxes is None else self._context.client.named.own
        return in_order(self.upload.tried, (*recipient.addresses, *own))

    def _must_make_way(self, demand: _Demand) -> bool:
        """Whether a fetch is under way that may make the upload needless."""
        context = self._context
        fetchers = context.fetchers(self._id)
        if context.is_closing:
            is_worth_it = fetchers >= set(demand.readers) and anyio.current_time() < context.make_way_until
        else:
            is_worth_it = True
        return is_worth_it and not fetchers.isdisjoint(demand.readers)

    async def _offer(self, demand: _Demand) -> None:
        """Try each mailbox in turn, until one has the whole file."""
        if not (demand.readers or self.upload.tried):  # a room that has no other member yet
            self._schedule.handle_stored(anyio.current_time())
            return
        if self.upload.stored_for is None:
            await self._look_up()
        try:
            for address in self._mailboxes(demand):
                while True:  # until an attempt gets no further than the one before
                    furthest = self._schedule.furthest(address)
                    if await self._attempt(address, demand):
                        self._schedule.handle_stored(anyio.current_time())
                        return
                    if self._schedule.furthest(address) == furthest:
                        break
        except Unreadable as error:
            logger.warning("The object %s is not left with a mailbox. %s", self._id, error)
            await self._end(release=True)
        self._schedule.handle_failed(anyio.current_time())
        if self.upload.message and self.upload.stored_for is not None and self._schedule.has_failed_for_long:
            await self._give_up_mailbox()

    async def _give_up_mailbox(self) -> None:
        """Stop counting on the mailbox that had the file, if we still have a copy to give to another.

        It leaves `tried`, so that no release takes from it what may yet be the only copy.
        """
        if await self._blob_store.first_intact(await self._blob_store.find(self._id), hash_anyway=False):
            await self._save(tried=self.upload.tried[1:], stored_for=None)
            self._schedule.begin_again(anyio.current_time())

    async def _attempt(self, address: Address, demand: _Demand) -> bool:
        """Give one mailbox what it lacks. Return whether there is nothing more to do."""
        named = self._context.client.named
        try:
            status = await self._put(address, demand)
        except (NodeClosed, StorageFailed):
            raise
        except FAILURES as error:
            logger.info("The mailbox at %s took no more of %s: %r", format_address(address), self._id, error)
            return False
        if status.state in _STATES:
            named.report(address, _STATES[status.state])
        if status.state is FileState.RELEASED and demand.readers:
            await self._end(release=False, is_fetched=True)
        elif status.state is FileState.RELEASED:
            await self._save(tried=(), stored_for=None)
        elif status == FileStatus(FileState.HELD, self._file.sealed_size):
            await self._save(tried=self._tried_with(address), stored_for=demand.readers)
        else:
            if status.state is FileState.FULL:  # so if it had the file, it has lost it
                await self._save(tried=self.upload.tried, stored_for=None)
            return False
        return True

    async def _put(self, address: Address, demand: _Demand) -> FileStatus:
        async def after_block(offset: int) -> None:
            self._schedule.handle_sent(address, offset, anyio.current_time())
            await self._check_wanted(demand)

        context = self._context
        size = self._file.sealed_size
        request = PutFile(self._file.handle, size, demand.readers)
        is_new = self.upload.stored_for is None
        if is_new:  # before it takes a slot, so that one that is absent keeps no other upload waiting
            await self._check_fit(address)
        async with context.slots if is_new else nullcontext():
            await self._check_wanted(demand)
            async with context.client.asking(address, request, size) as (stream, status):
                if status.state is not FileState.HELD or status.held == size:
                    return status
                await self._save(tried=self._tried_with(address), stored_for=None)
                if not is_new:
                    raise _Interrupted  # it has lost the file, which must now wait for a slot
                context.client.named.report(address, MailboxState.OK)
                return await send_pieces(
                    stream, self._blob_store, self._id, self._file, status.held, after_block
                )

    async def _check_fit(self, address: Address) -> None:
        """Raise `MailboxAbsent` unless a mailbox keeps files, and the recipient would look there."""
        context = self._context
        named = context.client.named
        name = format_address(address)
        mailbox = await named.ask(address)
        if not mailbox.is_on_disk:
            if not context.without_folder.get(address):
                context.without_folder.put(address, True)
                logger.warning("The mailbox at %s has no data folder, and so keeps no files.", name)
            raise MailboxAbsent(f"The mailbox at {name} keeps no files.")
        is_theirs = self._recipient is not None and address in self._recipient.addresses
        if self.upload.message and not (
            is_theirs or named.may_be_named_by_peer(mailbox.node.contact.address)
        ):
            raise MailboxAbsent(f"The recipient would not follow a message to the private address {name}.")

    async def _check_wanted(self, demand: _Demand) -> None:
        """Raise `_Interrupted` unless an attempt is to go on."""
        if self._is_stale:
            latest = await self._assess()
            if latest.readers != demand.readers or latest.need in (UploadNeed.WITHDRAWN, UploadNeed.FETCHED):
                raise _Interrupted
        if self.upload.stored_for is None and self._must_make_way(demand):
            raise _Interrupted

    def _tried_with(self, address: Address) -> tuple[Address, ...]:
        return tuple(dict.fromkeys((address, *self.upload.tried)))[:TRIED_MAX]

    async def _save(self, *, tried: tuple[Address, ...], stored_for: tuple[AID, ...] | None) -> None:
        def work(tx: Transaction) -> None:
            uploads_sql.save(tx.db, tx.agent, upload)
            self._subject.record_stored(tx, upload, is_there=stored_for is not None)

        upload = evolve(self.upload, tried=tried, stored_for=stored_for)
        if upload != self.upload:
            await self._agent_store.run(work, on_loop=True)
            self.upload = upload

    async def _end(self, *, release: bool, is_fetched: bool = False) -> None:
        def work(tx: Transaction) -> None:
            uploads_sql.remove(tx.db, tx.agent, self.upload)
            if release and not self.upload.message:  # its entry may have been retracted
                erase_traces(tx.db, self.upload.attachment.grant.encode())
            if is_fetched:
                self._subject.record_fetched(tx, self.upload)
            if release:
                self._subject.record_stored(tx, self.upload, is_there=False)
                self._context.releaser.owe(tx, [(self._file, address) for address in self.upload.tried])

        await self._agent_store.run(work, on_loop=True)
        self._has_ended = True
