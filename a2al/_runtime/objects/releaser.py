"""Telling mailboxes which large files an agent no longer needs, as their reader or as their sender."""

import logging
from collections.abc import Collection
from contextlib import suppress
from functools import partial

import anyio

from a2al._base.concurrency import Notifier, TaskScope, WakeTimer
from a2al._base.errors import StorageFailed
from a2al._net.rpc import FAILURES
from a2al._runtime.agent_store import AgentStore, Transaction
from a2al._runtime.objects import uploads_sql
from a2al._runtime.objects.mailbox_client import MailboxFileClient
from a2al._runtime.objects.upload_queue import UploadQueue
from a2al._runtime.objects.uploads_sql import OwedRelease
from a2al.core.addresses import Address
from a2al.core.backoff import Backoff
from a2al.core.bounded import LruCache
from a2al.core.messages.letters import LIFETIME_S
from a2al.core.messages.mailbox_files import ReleaseFile
from a2al.core.objects.refs import ObjectOffer
from a2al.core.objects.sealing import SealedFile

RELEASE_BACKOFF = Backoff(first_s=5, max_s=3600)
MAILBOXES_AT_ONCE_MAX = 8
FINISHED_DELAY_S = 5.0  # after a message is done, for the release of its inbox copy to go first
FLUSH_MAX_S = 3.0
UNWANTED_OWED_MAX = 64  # beyond which a peer that withdraws its own messages adds no more
OWED_REMEMBERED = 256

logger = logging.getLogger("a2al.objects")


class Releaser:
    """Sends one agent's owed releases, and tries again until their files would have expired anyway."""

    def __init__(
        self, agent_store: AgentStore, queue: UploadQueue, client: MailboxFileClient, task_scope: TaskScope
    ) -> None:
        self._agent_store = agent_store
        self._queue = queue
        self._client = client
        self._task_scope = task_scope
        self._timer = WakeTimer()
        self._is_running = False
        self._has_news = False  # that no round has begun to act on
        self._is_sending_news = False
        self._has_waiting = False
        self._owed: LruCache[tuple[SealedFile, Address], bool] = LruCache(OWED_REMEMBERED)
        self._round_ended = Notifier()
        queue.on_finished.append(self._handle_finished)
        queue.on_unwanted.append(self._handle_unwanted)

    def owe(
        self, tx: Transaction, places: Collection[tuple[SealedFile, Address]], waits_for: str = ""
    ) -> None:
        """Have files released at these mailboxes, once no unfinished message has the object `waits_for`."""
        if places:
            uploads_sql.owe_releases(tx.db, tx.agent, places, tx.wall, waits_for)
            tx.after_commit(self._handle_news)

    def owe_once(self, places: Collection[tuple[SealedFile, Address]], waits_for: str) -> None:
        """Do as `owe` does in a transaction of its own, unless that has lately been done for these."""
        new = [place for place in places if not self._owed.get(place)]
        for place in new:
            self._owed.put(place, True)
        if new:
            self._agent_store.submit(lambda tx: self.owe(tx, new, waits_for), on_loop=True)
            self._handle_news()  # so that a close waits for it. Its first round is committed after this

    def start(self) -> None:
        """Send what is owed, unless that is being done."""
        if not self._is_running:
            self._is_running = True
            self._task_scope.start(self._keep_releasing)

    async def flushed(self) -> None:
        """Wait briefly until each release that this run has added has been tried."""
        self._timer.wake()
        with anyio.move_on_after(FLUSH_MAX_S):
            while self._has_news or self._is_sending_news:
                await self._round_ended.wait()

    def _handle_news(self) -> None:
        self._has_news = True
        self._timer.wake()
        self.start()

    def _handle_unwanted(self, tx: Transaction, offer: ObjectOffer) -> None:
        file = SealedFile.of(offer.sender, offer.attachment)
        if file and uploads_sql.count_owed_releases(tx.db, tx.agent) < UNWANTED_OWED_MAX:
            addresses = (*self._queue.mailboxes, *(offer.attachment.mailboxes or ()))
            self.owe(tx, [(file, address) for address in addresses])

    def _handle_finished(self) -> None:
        if self._has_waiting or self._is_sending_news:
            self._has_news = True
            self._timer.wake_by(anyio.current_time() + FINISHED_DELAY_S)

    async def _keep_releasing(self) -> None:
        for delay_s in RELEASE_BACKOFF.delays_s():
            self._is_sending_news = self._has_news
            self._has_news = False
            try:
                await self._send_all()
                is_owing = await self._agent_store.run(self._is_owing, on_loop=True)
                self._is_running = is_owing or self._has_news
            except StorageFailed as error:
                logger.error("%s", error)
            self._is_sending_news = False
            self._round_ended.notify()
            if not self._is_running:
                return
            self._timer.wake_by(anyio.current_time() + delay_s)
            await self._timer.wait()

    async def _send_all(self) -> None:
        def read(tx: Transaction) -> tuple[list[OwedRelease], bool]:
            uploads_sql.forget_releases(tx.db, tx.agent, tx.clock.cutoff(LIFETIME_S))
            owed = uploads_sql.owed_releases(tx.db, tx.agent)
            is_unfinished = self._queue.messages.is_unfinished
            due = [one for one in owed if not (one.waits_for and is_unfinished(tx, one.waits_for))]
            return due, len(due) < len(owed)

        due, self._has_waiting = await self._agent_store.run(read)
        by_mailbox: dict[Address, list[OwedRelease]] = {}
        for release in due:
            by_mailbox.setdefault(release.mailbox, []).append(release)
        slots = anyio.Semaphore(MAILBOXES_AT_ONCE_MAX)
        async with anyio.create_task_group() as group:
            for releases in by_mailbox.values():
                group.start_soon(self._send, releases, slots)

    async def _send(self, releases: list[OwedRelease], slots: anyio.Semaphore) -> None:
        """Send one mailbox its releases, until it fails."""

        def remove(tx: Transaction, number: int) -> None:
            uploads_sql.remove_release(tx.db, number)

        async with slots:
            with suppress(*FAILURES):
                for release in releases:
                    await self._client.ask(release.mailbox, ReleaseFile(release.sender, release.handle))
                    await self._agent_store.run(partial(remove, number=release.number), on_loop=True)

    def _is_owing(self, tx: Transaction) -> bool:
        return uploads_sql.count_owed_releases(tx.db, tx.agent) > 0
