"""Fetching an object from a mailbox: the search for one that has it, and an attempt at one."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

import anyio

from a2al._base.concurrency import BackgroundTasks, Notifier
from a2al._net.rpc import FAILURES
from a2al._net.stream import AsyncStream
from a2al._runtime.mailbox.named import MailboxAbsent
from a2al._runtime.mailbox.piece_reader import PieceReader
from a2al._runtime.objects.download import BODY_TIMEOUT_S, FetchJob
from a2al._runtime.objects.mailbox_client import MailboxFileClient
from a2al.core.addresses import Address, format_address
from a2al.core.backoff import Backoff
from a2al.core.errors import A2ALError, Malformed
from a2al.core.messages.mailbox_files import FileState, GetFile, QueryFile
from a2al.core.objects import wire
from a2al.core.objects.refs import ObjectOffer, ObjectSource
from a2al.core.objects.sealing import SealedFile
from a2al.core.objects.transfer import AskSource, MailboxSource

OFFERS_MAX = 4  # whose files one fetch looks for
QUERY_BACKOFF = Backoff(first_s=0.5, max_s=4)
BUSY_TRIES = 10

HandleFound = Callable[[MailboxSource, int], None]


class MailboxUnavailable(A2ALError):
    """A mailbox can give no more of a file for now."""


class MailboxSearch:
    """Asks the mailboxes that may have an object how much of it they hold, while a fetch gets no bytes.

    Those are our own, and the ones that the sender names in its message or in its record.

    Attributes:
        reasons: Why each mailbox was of no use, by a name for it.
        answered: It is notified whenever one has answered or failed.
    """

    def __init__(self, offers: Iterable[ObjectOffer], client: MailboxFileClient) -> None:
        self.client = client
        self.reasons: dict[str, str] = {}
        self.answered = Notifier()
        by_file: dict[SealedFile, ObjectOffer] = {}
        for offer in offers:
            if file := SealedFile.of(offer.sender, offer.attachment):
                by_file.setdefault(file, offer)
        self._offers = dict(islice(by_file.items(), OFFERS_MAX))
        self._places = {
            (file, address): None
            for file, offer in self._offers.items()
            for address in (*client.named.own, *client.named.former, *(offer.attachment.mailboxes or ()))
        }
        self._unanswered = 0

    @property
    def has_asked_all(self) -> bool:
        return not self._unanswered

    def to_release(self, source: ObjectSource | None, *, of_rooms: bool) -> list[tuple[SealedFile, Address]]:
        """List the places of the one sealed file that a fetch from this source has made needless.

        Any other belongs to another message, whose reader may want it after this copy has been deleted.
        """
        fetched = source.file if isinstance(source, MailboxSource) else next(iter(self._offers), None)
        if fetched is None or (self._offers[fetched].room and not of_rooms):
            return []
        return [(file, address) for file, address in self._places if file == fetched]

    def start(self, tasks: BackgroundTasks, is_stalled: Callable[[], bool], on_found: HandleFound) -> None:
        """Ask each at once, and again while the fetch `is_stalled`. `on_found` is told how much one has."""

        def ask(file: SealedFile, address: Address) -> None:
            self._unanswered += 1
            tasks.start(self._keep_asking, file, address, is_stalled, on_found)

        async def ask_those_in_record(file: SealedFile) -> None:
            """The sender may have changed its mailboxes since it wrote."""
            record = await self.client.look_up(file.sender)
            for address in record.addresses if record and not tasks.closed else ():
                if (file, address) not in self._places:
                    self._places[file, address] = None
                    ask(file, address)
            self._unanswered -= 1
            self.answered.notify()

        for file, address in self._places:
            ask(file, address)
        for file, offer in self._offers.items():
            if offer.attachment.mailboxes is not None:
                self._unanswered += 1
                tasks.start(ask_those_in_record, file)

    async def _keep_asking(
        self, file: SealedFile, address: Address, is_stalled: Callable[[], bool], on_found: HandleFound
    ) -> None:
        await self._ask(file, address, on_found)
        self._unanswered -= 1
        for delay_s in QUERY_BACKOFF.delays_s():
            self.answered.notify()
            await anyio.sleep(delay_s)
            if is_stalled():
                await self._ask(file, address, on_found)

    async def _ask(self, file: SealedFile, address: Address, on_found: HandleFound) -> None:
        name = f"the mailbox at {format_address(address)}"
        try:
            node, status = await self.client.ask(
                address, QueryFile(file.sender, file.handle), file.sealed_size
            )
        except FAILURES:
            self.reasons[name] = "it does not answer"
            return
        if status.held:
            self.reasons.pop(name, None)
            source = MailboxSource(node, room=self._offers[file].room, address=address, file=file)
            on_found(source, file.plain_offset(status.held))
        else:
            self.reasons[name] = "it does not have it"


class MailboxDownload:
    """One attempt at a mailbox. It acts as a `DownloadDriver` does, and may raise `MailboxUnavailable`."""

    has_used_others = False

    def __init__(
        self, job: FetchJob, attempt: AskSource, source: MailboxSource, client: MailboxFileClient
    ) -> None:
        self._job = job
        self._attempt = attempt
        self._address = source.address
        self._sealed = source.file
        self._client = client
        self._timeout = anyio.move_on_after(attempt.timeout_s)

    async def run(self, on_written: Callable[[], None]) -> bool:
        """Fill the file, or return False if the attempt runs out of time. Raise if the mailbox fails."""
        sealed = self._sealed
        with self._timeout:
            try:
                await self._fetch(on_written)
            except MailboxAbsent as error:
                raise MailboxUnavailable("its mailbox does not answer") from error
            except Malformed as error:  # each piece is authenticated, so those before it are good
                raise wire.ObjectWithheld(str(error)) from error
            if self._job.file.hasher.size < sealed.size:
                raise MailboxUnavailable("its mailbox has only a part of it so far")
        return self._job.file.hasher.size >= sealed.size

    async def _fetch(self, on_written: Callable[[], None]) -> None:
        sealed = self._sealed
        start = sealed.sealed_offset(self._job.file.hasher.size)
        request = GetFile(sealed.sender, sealed.handle, start)
        for delay_s in islice(QUERY_BACKOFF.delays_s(), BUSY_TRIES):
            async with self._client.asking(self._address, request, sealed.sealed_size) as (stream, status):
                if status.state is FileState.HELD:
                    await self._read(stream, start, on_written)
                    return
            if status.state is not FileState.BUSY:
                raise MailboxUnavailable("its mailbox no longer has it")
            await anyio.sleep(delay_s)
        raise MailboxUnavailable("its mailbox is busy")

    async def _read(self, stream: AsyncStream, offset: int, on_written: Callable[[], None]) -> None:
        sealed = self._sealed
        file = self._job.file
        reader = PieceReader(stream, max(0, sealed.sealed_size - offset), BODY_TIMEOUT_S)
        while block := await reader.read():
            self._timeout.deadline += self._attempt.extra_time_s(len(block))
            await file.write_made(partial(self._open, offset, block))
            offset += len(block)
            on_written()
            self._job.progress(file.hasher.size, sealed.size)

    def _open(self, offset: int, block: bytes) -> bytes:
        """Decrypt a block, less the start of its first piece if the file has that already."""
        had = self._job.file.hasher.size - self._sealed.plain_offset(offset)
        return self._sealed.open(offset, block)[had:]
