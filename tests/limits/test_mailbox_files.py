"""What a peer can make a mailbox do with large files, asked for directly."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import a2al
from a2al._runtime.mailbox import file_folder, file_server, files_sql
from a2al._runtime.objects.mailbox_client import read_status
from a2al.core import cbor
from a2al.core.addresses import parse_address
from a2al.core.errors import Malformed
from a2al.core.messages import mailbox_files
from a2al.core.messages.mailbox_files import FileState, GetFile, PutFile, QueryFile, ReleaseFile
from a2al.core.objects.refs import JSON_BYTES_MAX, Attachment
from a2al.core.objects.transfer import MailboxSource, Transfer
from tests.support import limits

HANDLE = bytes(16)


class Asker:
    """An agent that makes its own requests of one mailbox."""

    def __init__(self, agent, address):
        self.aid = agent.aid
        self._client = agent.objects._mailbox_client
        self._address = address

    def asking(self, request):
        return self._client.asking(self._address, request, 4)

    async def state(self, request):
        async with self.asking(request) as (_, status):
            return status.state

    async def put(self, *readers, handle=HANDLE):
        async with self.asking(PutFile(handle, 4, tuple(one.aid for one in readers))) as (stream, status):
            if status.state is FileState.HELD and not status.held:
                stream.write(b"data")
                status = await read_status(stream, 4)
            return status.state


@asynccontextmanager
async def askers(network, folder, **options):
    """Three agents at one address, of which a mailbox serves the first."""
    async with network.node() as node:
        agents = [await node.agent(name) for name in ("served", "guest", "other")]
        async with network.node(folder, mailbox_for=[agents[0].aid], **options) as mailbox:
            yield [Asker(agent, parse_address(mailbox.address)) for agent in agents]


async def test_only_the_sender_and_the_readers_can_read_or_release(network, tmp_path):
    async with askers(network, tmp_path) as (served, guest, other):
        assert await guest.put(other) is FileState.REFUSED
        assert await guest.put(served, other) is FileState.REFUSED
        assert await served.put(guest) is FileState.HELD
        assert await other.state(QueryFile(served.aid, HANDLE)) is FileState.MISSING
        async with other.asking(GetFile(served.aid, HANDLE, 0)) as (stream, status):
            assert (status.state, await stream.receive()) == (FileState.MISSING, b"")
        await other.state(ReleaseFile(served.aid, HANDLE))
        async with guest.asking(GetFile(served.aid, HANDLE, 0)) as (stream, _):
            assert await stream.receive() == b"data"
        await guest.state(ReleaseFile(served.aid, HANDLE))
        assert await served.state(QueryFile(served.aid, HANDLE)) is FileState.MISSING
        assert await served.put(guest) is FileState.RELEASED


async def test_a_mailbox_with_no_folder_keeps_no_files(network):
    async with askers(network, None) as (served, guest, _):
        assert await served.put(guest) is FileState.REFUSED


@pytest.mark.limit("Large files at a mailbox")
async def test_files_count_against_the_quota_and_the_disk(network, tmp_path, monkeypatch):
    async with askers(network, tmp_path, mailbox_bytes=4 * 2**20) as (served, guest, _):
        with monkeypatch.context() as patch:
            patch.setattr(file_folder.FileFolder, "free_bytes", lambda _: 64 * 2**20)
            assert await served.put(guest) is FileState.FULL
        as_guest = [await guest.put(served, handle=bytes([n]) * 16) for n in range(2)]
        assert as_guest == [FileState.HELD, FileState.FULL]
        as_served = [await served.put(guest, handle=bytes([n]) * 16) for n in range(4)]
        assert as_served == [FileState.HELD] * 3 + [FileState.FULL]


@pytest.mark.limit("Transfers of large files at a mailbox")
async def test_one_origin_gets_half_of_the_transfers_and_a_silent_one_ends(network, tmp_path):
    async with askers(network, tmp_path) as (served, guest, _), AsyncExitStack() as stack:
        states = []
        for number in range(17):
            request = PutFile(bytes([number]) * 16, 4, (guest.aid,))
            _, status = await stack.enter_async_context(served.asking(request))
            states.append(status.state)
        assert states == [FileState.HELD] * 16 + [FileState.BUSY]
        await anyio.sleep(160)
        assert await served.put(guest) is FileState.HELD


@pytest.mark.limit("Releases of large files that a mailbox remembers")
@pytest.mark.parametrize("limit", ["count", "rate"])
async def test_releases_of_absent_files_are_bounded(network, tmp_path, monkeypatch, limit):
    if limit == "count":
        limits.lower(monkeypatch, files_sql, "RELEASES_MAX", 16_384, 2)
    else:
        limits.lower(monkeypatch, file_server, "EARLY_RELEASES_BURST", 256, 2)
    handles = [bytes([number]) * 16 for number in range(3)]
    async with askers(network, tmp_path) as (served, guest, _):
        for handle in handles:
            await guest.state(ReleaseFile(served.aid, handle))
        states = [await served.put(guest, handle=handle) for handle in handles]
        assert states.count(FileState.RELEASED) == 2
        assert states[0 if limit == "count" else 2] is FileState.HELD


@pytest.mark.limit("Readers of a large file")
def test_too_many_readers_are_refused():
    reader = a2al.Identity.generate().aid
    mailbox_files.read_request(cbor.Fields(PutFile(HANDLE, 4, (reader,) * 4096).fields()))
    with pytest.raises(Malformed):
        mailbox_files.read_request(cbor.Fields(PutFile(HANDLE, 4, (reader,) * 4097).fields()))


@pytest.mark.limit("Mailboxes that a fetch asks")
def test_an_attachment_names_few_mailboxes_and_one_that_gives_nothing_is_dropped():
    large = Attachment(a2al.ObjectRef("0" * 64, "n" * 255, 2**21), "0" * 64)
    addresses = [(f"{'a' * 40}.example", 1), (f"{'b' * 40}.example", 1), ("192.0.2.1", 1)]
    named = large.waiting_at(addresses)
    assert named.mailboxes == (addresses[0], addresses[2])
    assert len(named.encode()) <= JSON_BYTES_MAX
    many = named.encode().replace("n" * 255, "n").replace('"at":"', '"at":"' + "192.0.2.2:1 " * 9)
    assert len(Attachment.decode(many).mailboxes) == 3

    source = MailboxSource(a2al.Identity.generate().aid, address=addresses[2], file=None)
    transfer = Transfer([])
    assert [transfer.handle_found(source) for _ in range(4)] == [True, True, True, False]
