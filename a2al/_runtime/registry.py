"""The agents of an open node: putting each together, and adding and removing them."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from sqlite3 import Connection
from typing import Self

import anyio
from attrs import Factory, frozen

from a2al._base.concurrency import TaskScope, run_shielded
from a2al._base.environment import current_environment
from a2al._base.errors import NodeClosed, StorageFailed
from a2al._db.opening import decoding
from a2al._net.silence import until_silence
from a2al._runtime import backup_staging, schema
from a2al._runtime.agent import Agent, AgentServices
from a2al._runtime.agent_store import AgentStore
from a2al._runtime.backup import OBJECTS_FOLDER
from a2al._runtime.context import AgentContext
from a2al._runtime.directory import publications_sql as drafts
from a2al._runtime.directory.api import Directory, Records
from a2al._runtime.directory.publications import Publications
from a2al._runtime.keys import keys_sql
from a2al._runtime.keys.identity import Identity
from a2al._runtime.messages import outbox_sql
from a2al._runtime.messages.attachments import MessageAttachments
from a2al._runtime.messages.messaging import Messaging, MessagingState
from a2al._runtime.objects.objects import Objects
from a2al._runtime.objects.server import ObjectServer
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.manager import RoomAttachments, RoomManager
from a2al._runtime.rooms.rooms import Rooms
from a2al._runtime.service.access import Access, PolicyStore, load_policy
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.server import STOP_GRACE_S, ServiceServer
from a2al._runtime.startup import NodeServices
from a2al.core.access import Policy
from a2al.core.arguments import quoted, text
from a2al.core.dht.publisher import RecordSpec
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer, SigningKey
from a2al.core.objects import wire
from a2al.core.rooms import frames

NAME_MAX = 200
LINGER_MAX_S = 60.0

logger = logging.getLogger("a2al.messages")


@frozen
class _Saved:
    policy: Policy = Factory(Policy)
    drafts: list[RecordSpec] = Factory(list)
    retired_keys: list[SigningKey] = Factory(list)
    messages: MessagingState = Factory(MessagingState)

    @classmethod
    def load(cls, db: Connection, aid: AID) -> Self:
        return cls(
            load_policy(db, aid),
            drafts.load(db, aid),
            keys_sql.retired_keys(db, aid),
            MessagingState.recover(db, aid),
        )


class AgentRegistry:
    def __init__(self, services: NodeServices) -> None:
        self.agents: dict[str, Agent] = {}
        self._services = services
        self._checked: set[AID] = set()  # those whose key is known to be their latest

    async def load(self) -> None:
        """Every stored agent is published from the node's start, asked for or not."""

        def read(db: Connection) -> list[tuple[str, Signer, _Saved]]:
            return [(name, signer, _Saved.load(db, signer.aid)) for name, signer in keys_sql.load(db).items()]

        if folder := self._services.folder:
            await self._services.store.worker.run(lambda: backup_staging.remove_abandoned(folder))
        with decoding(self._services.folder, schema.NODE):
            for row in await self._services.store.run(read):
                self._move_in(*row)

    async def get(self, name: str, identity: Identity | None) -> Agent:
        if not isinstance(name, str) or not 0 < len(name) <= NAME_MAX or not name.isprintable():
            raise ValueError(f"An agent's name is 1 to {NAME_MAX} printable characters, not {quoted(name)}.")
        if not isinstance(identity, Identity | None):
            raise TypeError(f"`identity` is an Identity, not {type(identity).__name__}. See `Identity.load`.")
        async with self._services.key_manager.turns.take():
            if name not in self.agents:
                await self._add(name, identity or self._generate_identity())
            elif identity:
                await self._services.key_manager.rotate(
                    self.agents[name]._services.agent_context, identity, None
                )
            agent = self.agents[name]
        await self._services.traversal.monitor.settled()
        await agent._services.publications.settled()
        if agent.aid not in self._checked:
            await self._services.key_manager.check_rotation(agent._services.agent_context)
            self._checked.add(agent.aid)
        return agent

    async def remove(self, name: str) -> None:
        text(name, "name")
        async with self._services.key_manager.turns.take():
            if name not in self.agents:
                raise LookupError(
                    f"This node has no agent named {quoted(name)}. It has {list(self.agents)!r:.200}."
                )
            parts = self.agents[name]._services
        await parts.service.stop()
        await parts.publications.retract_all()

        def move_out() -> None:
            del self.agents[name], self._services.stream_router.handlers[parts.agent_context.aid]
            del self._services.traversal.manager.policies[parts.agent_context.aid]
            self._services.traversal.hub_client.remove(parts.agent_context.aid)
            parts.close()

        async def finish() -> None:
            async with self._services.key_manager.turns.take():
                if not parts.agent_context.removed:
                    await self._services.key_manager.remove(parts.agent_context, move_out)
            await parts.service.stop()  # in case one was put in place meanwhile

        await run_shielded(finish)

    async def stop_serving(self, *, gently: bool) -> None:
        async def stop(service: ServiceServer) -> None:
            await service.stop(grace_s=STOP_GRACE_S if gently else 0)

        self._services.tasks.closing = True
        async with anyio.create_task_group() as group:
            for agent in self.agents.values():
                group.start_soon(stop, agent._services.service)

    async def let_messages_leave(self) -> None:
        """Wait for what has been sent to leave, for as long as it keeps moving."""
        services = self._services
        async with until_silence(services.quic, services.dht, LINGER_MAX_S):
            for agent in list(self.agents.values()):
                await agent._services.messaging.delivery_manager.flushed()
                await agent._services.room_manager.flushed()
            await services.quic.flushed()

    @asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for agent in self.agents.values():
                agent._services.close()
            with anyio.CancelScope(shield=True), suppress(StorageFailed, NodeClosed):
                await self._warn_of_unsent(self._services.folder)

    async def _warn_of_unsent(self, folder: Path | None) -> None:
        aids = [bytes(agent.aid) for agent in self.agents.values()]
        if count := await self._services.store.run(
            lambda db: sum(outbox_sql.count_unsent(db, aid) for aid in aids)
        ):
            fate = (
                f"kept in {folder} and sent when the node next runs"
                if folder
                else "lost, since it has no data folder"
            )
            logger.warning(
                "The node closed with %d message%s still queued: %s.", count, "s" * (count > 1), fate
            )

    def _generate_identity(self) -> Identity:
        """Dated by the node's clock, which in a test network may not be the caller's."""
        context = copy_context()
        context.run(current_environment.set, self._services.environment)
        return context.run(Identity.generate)

    async def _add(self, name: str, identity: Identity) -> None:
        for other in self.agents.values():
            if other.aid == identity.aid:
                raise InvalidIdentity(
                    f"{identity.aid} is on this node already, under the name {other.name!r}."
                )
        if identity.master_key:
            self._checked.add(identity.aid)
        await self._services.key_manager.add(
            name, identity, lambda: self._move_in(name, identity.signer, _Saved())
        )

    def _move_in(self, name: str, signer: Signer, saved: _Saved) -> None:
        services = self._services
        agent_context = AgentContext(
            name, signer, services.authority, services.tasks, services.environment, services.clock
        )
        agent_context.keys += saved.retired_keys
        publications = Publications(
            agent_context, saved.drafts, services.dht, services.store, services.environment
        )
        policy_store = PolicyStore(agent_context, saved.policy, services.store)
        agent_store = AgentStore(agent_context, services.store, services.environment, saved.messages.last_seq)
        room_manager = RoomManager(agent_store, services.pools.rooms, services.dht, services.tasks)
        blob_store = BlobStore(
            agent_store,
            services.folder and services.folder / OBJECTS_FOLDER / bytes(signer.aid).hex(),
            [MessageAttachments(), RoomAttachments(room_manager)],
        )
        messaging = Messaging(
            agent_store,
            policy_store,
            blob_store,
            services.delivery_network,
            TaskScope(services.tasks),
            rooms_sql.add_invitation,
        )
        parts = AgentServices(
            agent_context,
            publications,
            Directory(agent_context, publications, services.dht),
            Records(agent_context, publications, services.dht),
            Access(policy_store),
            ServiceServer(
                agent_context, policy_store, services.tasks, services.stream_router.untrusted_slots
            ),
            ServiceClient(agent_context.aid, agent_context.check_can_sign, services.pools.calls),
            messaging,
            blob_store,
            room_manager,
            Rooms(room_manager, blob_store, messaging.outbox),
            Objects(blob_store, policy_store, services.pools.objects),
        )
        self.agents[name] = Agent(parts, services.key_manager, services.tasks)
        services.stream_router.handlers[signer.aid] = {
            **parts.service.handlers,
            **parts.messaging.inbound.handlers,
            frames.MAGIC: room_manager.accept,
            wire.MAGIC: ObjectServer(blob_store, policy_store).serve,
        }
        services.traversal.manager.policies[signer.aid] = lambda: policy_store.policy
        services.traversal.hub_client.add(signer.aid)
        services.key_manager.host(agent_context, saved.drafts)
        parts.messaging.start(services.aid, saved.messages)
        room_manager.start()
