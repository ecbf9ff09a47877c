"""The list of an open node's agents: loading, adding and removing them, and winding them down."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import copy_context
from functools import partial
from sqlite3 import Connection
from typing import TypeVar

import anyio

from a2al._base.concurrency import run_shielded
from a2al._base.environment import current_environment
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._db.opening import decoding
from a2al._net.silence import until_silence
from a2al._runtime import backup, schema
from a2al._runtime.agent import Agent
from a2al._runtime.agent_services import AgentServices, SavedAgent
from a2al._runtime.context import check_agent_name
from a2al._runtime.keys import stored_keys
from a2al._runtime.keys.identity import Identity
from a2al._runtime.messages import inbox_sql, outbox_sql, sent_files
from a2al._runtime.rooms.unsent import UnsentInRoom
from a2al._runtime.service.service import stop_all
from a2al._runtime.startup import NodeServices
from a2al.core.arguments import quoted, text
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import read_proof
from a2al.core.identity.keys import Signer

T = TypeVar("T")

LINGER_MAX_S = 60.0  # how long a closing node waits for what its agents have sent to leave

logger = logging.getLogger("a2al.messages")


class AgentRegistry:
    """The agents of an open node.

    `agents` changes only in the callback of the commit that saves the change. So it agrees with the database
    even if the caller is cancelled.

    Attributes:
        agents: Each agent by its name, the oldest first.
        node_services: What the agents share.
    """

    def __init__(self, node_services: NodeServices) -> None:
        self.agents: dict[str, Agent] = {}
        self.node_services = node_services
        self._key_manager = node_services.key_manager
        self._rotation_checked: set[AID] = set()  # those that need no search for a newer key of their own

    async def load(self, *, is_shared: bool) -> None:
        """Start every stored agent, so that each is published whether or not the user asks for it."""

        def read(db: Connection) -> list[tuple[str, Signer, SavedAgent]]:
            if not is_shared:  # in a shared node, a process that is alive may still be at work on them
                inbox_sql.recover(db)
            signers = stored_keys.load_agents(db)
            return [(name, signer, SavedAgent.load(db, signer.aid)) for name, signer in signers.items()]

        store = self.node_services.store
        folder = self.node_services.folder
        if folder:
            await store.worker.run(partial(backup.remove_abandoned, folder))
        with decoding(folder, schema.NODE):
            for name, signer, saved in await store.run(read):
                self._start_agent(name, signer, saved)

    def find(self, aid: AID) -> Agent | None:
        return next((agent for agent in self.agents.values() if agent.aid == aid), None)

    async def get_or_add(self, name: str, identity: Identity | None) -> Agent:
        """Do what `Node.agent` documents."""
        check_agent_name(name)
        if not isinstance(identity, Identity | None):
            raise TypeError(f"`identity` is an Identity, not {type(identity).__name__}. See `Identity.load`.")
        async with self._key_manager.lock.take():
            if name not in self.agents:
                is_portable = identity is not None and not self.node_services.folder
                if is_portable:
                    self.node_services.quic.machine.history.handle_portable()
                await self._add(
                    name, identity or self._generate_identity(), SavedAgent(is_portable=is_portable)
                )
            elif identity:
                agent_context = self.agents[name]._services.agent_context
                await self._key_manager.rotate(agent_context, identity, lifetime=None)
            agent = self.agents[name]
        # The user may hand out the AID at once, so wait until others can find and reach it.
        await self.node_services.traversal.monitor.settled()
        await agent._services.publications.settled()
        if agent.aid not in self._rotation_checked:
            await self._key_manager.check_rotation(agent._services.agent_context)
            self._rotation_checked.add(agent.aid)
        return agent

    async def add_with_data(self, name: str, signer: Signer, write_data: Callable[[Connection], T]) -> T:
        """Save a new agent together with its data, and then start it as if an earlier run had left it.

        `write_data` runs in the transaction that adds the agent, and its result is returned. The caller holds
        `KeyManager.lock`, and has seen that the AID is not on the node.
        """
        saved = SavedAgent()

        def save(db: Connection) -> T:
            nonlocal saved
            stored_keys.add_agent(db, name, signer)
            result = write_data(db)
            saved = SavedAgent.load(db, signer.aid)
            return result

        def start() -> None:
            self._start_agent(name, signer, saved)

        if name in self.agents:
            raise ValueError(f"Another agent of this node is named {name}. Remove that one first.")
        self._key_manager.check_usable(read_proof(signer.proof))
        return await run_shielded(partial(self.node_services.store.run, save, start))

    async def remove(self, name: str) -> None:
        """Do what `Node.remove_agent` documents."""
        text(name, "name")
        async with self._key_manager.lock.take():
            if name not in self.agents:
                raise LookupError(
                    f"This node has no agent named {quoted(name)}. It has {list(self.agents)!r:.200}."
                )
            services = self.agents[name]._services
        # These wait for the user's app and for the network, so the lock is not held meanwhile.
        await services.service.stop()
        await services.publications.retract_all()

        def after_commit() -> None:
            del self.agents[name]
            services.detach(self.node_services)
            services.close()

        async def delete() -> None:
            async with self._key_manager.lock.take():
                if not services.agent_context.removed:  # by another call, while the lock was free
                    await self._key_manager.remove(services.agent_context, after_commit)
            await services.service.stop()  # in case a new service was put in place meanwhile

        await run_shielded(delete)

    async def stop_serving(self, grace_s: float) -> None:
        """Stop all the agents' services and calls of `consume` at once, and let no new one start."""
        self.node_services.tasks.closing = True
        services = [agent._services.service for agent in self.agents.values()]
        await stop_all([*services, self.node_services.consumers], grace_s)

    async def wait_for_transfers(self) -> None:
        """Wait for the peers that are fetching the agents' objects."""
        for agent in list(self.agents.values()):
            await agent._services.object_server.wait_for_transfers()

    def hurry_uploads(self, deadline: float) -> None:
        """Begin to upload every large file that is to wait at a mailbox."""
        for agent in self.agents.values():
            agent._services.uploader.hurry(deadline)

    async def wait_for_uploads(self) -> None:
        """Wait for those uploads, while they make progress."""
        for agent in list(self.agents.values()):
            await agent._services.uploader.flushed()

    async def wait_for_recipients(self) -> None:
        """Wait for the fetches that messages which have only just been delivered may cause."""
        for agent in list(self.agents.values()):
            files = agent._services.messaging.sent_files
            server = agent._services.object_server
            await files.wait_for_recipients(server.served_at)
            await server.wait_for_transfers()
            await files.wait_for_recipients(server.served_at)

    async def flush_outgoing(self) -> None:
        """Wait for the messages, entries and bytes that have been sent to leave, while they keep moving."""
        quic = self.node_services.quic
        agents = [agent._services for agent in self.agents.values()]
        with ExitStack() as stack:
            for services in agents:
                stack.enter_context(services.room_manager.closing())
            async with until_silence(quic, self.node_services.dht, LINGER_MAX_S):
                async with anyio.create_task_group() as group:
                    for services in agents:
                        group.start_soon(services.room_manager.leave_letters)
                for services in agents:
                    await services.room_manager.flushed()
                    await services.messaging.flushed()
                await quic.flushed()

    @asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        """Close every agent when the block ends, and warn of any messages that were left unsent."""
        try:
            yield
        finally:
            rooms = [room for agent in self.agents.values() for room in agent._services.room_manager.unsent()]
            for agent in self.agents.values():
                agent._services.close()
            with anyio.CancelScope(shield=True), suppress(StorageFailed, NodeClosed):
                await self._warn_of_rooms(rooms)
                await self._warn_of_unsent()
                await self._warn_of_stranded_files()

    async def _warn_of_unsent(self) -> None:
        aids = [bytes(agent.aid) for agent in self.agents.values()]

        def count_unsent(db: Connection) -> int:
            return sum(outbox_sql.count_unsent(db, aid) for aid in aids)

        count = await self.node_services.store.run(count_unsent)
        if not count:
            return
        if folder := self.node_services.folder:
            outcome = f"kept in {folder} and sent when the node next runs"
        else:
            outcome = "lost, since it has no data folder"
        plural = "s" if count > 1 else ""
        logger.warning("The node closed with %d message%s still queued: %s.", count, plural, outcome)

    async def _warn_of_rooms(self, rooms: Sequence[UnsentInRoom]) -> None:
        if self.node_services.tasks.process.is_another:
            return
        for room in rooms:
            room.warn_of_entries(has_folder=bool(self.node_services.folder))
        for room in rooms:
            if room.writers:
                await self.node_services.store.run(room.warn_of_files)

    async def _warn_of_stranded_files(self) -> None:
        aids = [bytes(agent.aid) for agent in self.agents.values()]
        wall = self.node_services.environment.wall()

        def count_stranded(db: Connection) -> int:
            return sum(sent_files.count_stranded(db, aid, wall) for aid in aids)

        if count := await self.node_services.store.run(count_stranded):
            logger.warning(
                "The node closed with %d sent file%s that only it has, which %s. Call `Delivery.wait_file` "
                "before closing. %s",
                count,
                "s" if count > 1 else "",
                "cannot be fetched until it next runs"
                if self.node_services.folder
                else "nobody can fetch now",
                self.node_services.named_mailboxes.advice(),
            )

    def _generate_identity(self) -> Identity:
        """Make an identity that is dated by the node's clock. In a test network, the caller's may differ."""
        context = copy_context()
        context.run(current_environment.set, self.node_services.environment)
        return context.run(Identity.generate)

    async def _add(self, name: str, identity: Identity, saved: SavedAgent) -> None:
        if other := self.find(identity.aid):
            raise InvalidIdentity(f"{identity.aid} is on this node already, under the name {other.name!r}.")
        if identity.master_key:  # it is fresh from `generate`, so it cannot have rotated elsewhere
            self._rotation_checked.add(identity.aid)
        await self._key_manager.add(
            name, identity, after_commit=lambda: self._start_agent(name, identity.signer, saved)
        )

    def _start_agent(self, name: str, signer: Signer, saved: SavedAgent) -> None:
        services = AgentServices.build(self.node_services, name, signer, saved)
        self.agents[name] = Agent(services, self._key_manager, self.node_services.tasks)
        services.start(self.node_services, saved)
