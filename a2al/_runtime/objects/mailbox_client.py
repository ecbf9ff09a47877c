"""An agent's requests about large files at named mailboxes, and finding which mailboxes a peer names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from attrs import frozen

from a2al._net.dht import DhtDriver
from a2al._net.pool import Pool
from a2al._net.rpc import read_frame
from a2al._net.stream import AsyncStream
from a2al._runtime.context import AgentContext
from a2al._runtime.mailbox.named import NamedMailboxes
from a2al.core.addresses import Address
from a2al.core.dht import payloads
from a2al.core.dht.records import RecordType
from a2al.core.identity.aid import AID, node_id
from a2al.core.messages import mailbox
from a2al.core.messages.letters import frame
from a2al.core.messages.mailbox_files import (
    FILE_BYTES_MAX,
    STATUS_BYTES_MAX,
    FileRequest,
    FileStatus,
    PutFile,
)
from a2al.core.quic.pool_policy import Traffic


@frozen
class PeerMailboxes:
    """The mailboxes that a peer names, and whether it can fetch a file from any mailbox at all."""

    addresses: tuple[Address, ...]
    can_fetch: bool


class MailboxFileClient:
    """Makes one agent's requests of `mailbox_files`. Each may raise one of `rpc.FAILURES`."""

    def __init__(
        self, agent_context: AgentContext, named: NamedMailboxes, pool: Pool, dht: DhtDriver
    ) -> None:
        self.named = named
        self._agent_context = agent_context
        self._pool = pool
        self._dht = dht

    def is_on_this_node(self, peer: AID) -> bool:
        return self._dht.machine.hosts(peer)

    async def look_up(self, peer: AID) -> PeerMailboxes | None:
        """Read a peer's record, if it has one."""
        result = await self._dht.search_in_full(node_id(peer), RecordType.ENDPOINT)
        if not result.sightings:
            return None
        payload = result.sightings[0].verified.record.payload
        return PeerMailboxes(payloads.named_mailboxes(payload), payloads.takes_all_letters(payload))

    @asynccontextmanager
    async def asking(
        self, address: Address, request: FileRequest, size: int
    ) -> AsyncIterator[tuple[AsyncStream, FileStatus]]:
        """Make a request about a file of `size` sealed bytes, and give its stream after the first status."""

        def write(stream: AsyncStream) -> None:
            stream.write(mailbox.MAGIC + frame(request.fields()))
            if not isinstance(request, PutFile):
                stream.finish()

        self._agent_context.check_can_sign()
        node = await self.named.contact(address)
        local = self._agent_context.aid
        with await self._pool.ask(local, node.aid, write, node.address, traffic=Traffic.OBJECTS) as stream:
            yield stream, await read_status(stream, size)
            stream.close()

    async def ask(
        self, address: Address, request: FileRequest, size: int = FILE_BYTES_MAX
    ) -> tuple[AID, FileStatus]:
        """Make a request that only a status answers. Return that with the AID of the mailbox's node."""
        async with self.asking(address, request, size) as (stream, status):
            return stream.peer, status


async def read_status(stream: AsyncStream, size: int) -> FileStatus:
    return FileStatus.read(await read_frame(stream, STATUS_BYTES_MAX), size)
