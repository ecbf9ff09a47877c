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

from a2al._agent import Agent, Parts
from a2al._background import Errands, see_through
from a2al._errors import NodeClosed, StorageFailed
from a2al._features.access import Access, Rulebook
from a2al._features.calling import Caller
from a2al._features.directory import Directory
from a2al._features.messages.journal import Journal
from a2al._features.messages.post import Post, Resumed
from a2al._features.objects.objects import Objects
from a2al._features.objects.serving import Counter
from a2al._features.objects.shelf import Shelf
from a2al._features.publications import Publications
from a2al._features.records import Records
from a2al._features.resident import Resident
from a2al._features.rooms.rooms import Rooms
from a2al._features.rooms.seats import Seats
from a2al._features.serving import STOP_PATIENCE_S, Service
from a2al._identity import Identity
from a2al._net.silence import until_silence
from a2al._store import access, agents, drafts, outbox, staging
from a2al._store.backup import OBJECTS_FOLDER
from a2al._store.opening import decoding
from a2al._system import current_system
from a2al._wiring import Wiring
from a2al.core.access import Policy
from a2al.core.arguments import quoted, text
from a2al.core.dht.publisher import Draft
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
    drafts: list[Draft] = Factory(list)
    retired_keys: list[SigningKey] = Factory(list)
    messages: Resumed = Factory(Resumed)

    @classmethod
    def load(cls, db: Connection, aid: AID) -> Self:
        return cls(
            access.load(db, aid), drafts.load(db, aid), agents.retired_keys(db, aid), Resumed.recover(db, aid)
        )


class Household:
    def __init__(self, wiring: Wiring) -> None:
        self.agents: dict[str, Agent] = {}
        self._wiring = wiring
        self._checked: set[AID] = set()  # those whose key is known to be their latest

    async def load(self) -> None:
        """Every stored agent is published from the node's start, asked for or not."""

        def read(db: Connection) -> list[tuple[str, Signer, _Saved]]:
            return [(name, signer, _Saved.load(db, signer.aid)) for name, signer in agents.load(db).items()]

        if folder := self._wiring.folder:
            await self._wiring.store.worker.run(lambda: staging.remove_abandoned(folder))
        with decoding(self._wiring.folder):
            for row in await self._wiring.store.run(read):
                self._move_in(*row)

    async def get(self, name: str, identity: Identity | None) -> Agent:
        if not isinstance(name, str) or not 0 < len(name) <= NAME_MAX or not name.isprintable():
            raise ValueError(f"An agent's name is 1 to {NAME_MAX} printable characters, not {quoted(name)}.")
        if not isinstance(identity, Identity | None):
            raise TypeError(f"`identity` is an Identity, not {type(identity).__name__}. See `Identity.load`.")
        async with self._wiring.keyring.turns.take():
            if name not in self.agents:
                await self._add(name, identity or self._generate_identity())
            elif identity:
                await self._wiring.keyring.rotate(self.agents[name]._parts.resident, identity, None)
            agent = self.agents[name]
        await self._wiring.traversal.watch.settled()
        await agent._parts.publications.settled()
        if agent.aid not in self._checked:
            await self._wiring.keyring.check_rotation(agent._parts.resident)
            self._checked.add(agent.aid)
        return agent

    async def remove(self, name: str) -> None:
        text(name, "name")
        async with self._wiring.keyring.turns.take():
            if name not in self.agents:
                raise LookupError(
                    f"This node has no agent named {quoted(name)}. It has {list(self.agents)!r:.200}."
                )
            parts = self.agents[name]._parts
        await parts.service.stop()
        await parts.publications.retract_all()

        def move_out() -> None:
            del self.agents[name], self._wiring.reception.handlers[parts.resident.aid]
            del self._wiring.traversal.meetings.policies[parts.resident.aid]
            self._wiring.traversal.lodger.remove(parts.resident.aid)
            parts.close()

        async def finish() -> None:
            async with self._wiring.keyring.turns.take():
                if not parts.resident.removed:
                    await self._wiring.keyring.remove(parts.resident, move_out)
            await parts.service.stop()  # in case one was put in place meanwhile

        await see_through(finish)

    async def stop_serving(self, *, gently: bool) -> None:
        async def stop(service: Service) -> None:
            await service.stop(patience_s=STOP_PATIENCE_S if gently else 0)

        self._wiring.tasks.closing = True
        async with anyio.create_task_group() as group:
            for agent in self.agents.values():
                group.start_soon(stop, agent._parts.service)

    async def let_messages_leave(self) -> None:
        """Wait for what has been sent to leave, for as long as it keeps moving."""
        wiring = self._wiring
        async with until_silence(wiring.quic, wiring.dht, LINGER_MAX_S):
            for agent in list(self.agents.values()):
                await agent._parts.post.couriers.eased()
                await agent._parts.seats.flushed()
            await wiring.quic.flushed()

    @asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            for agent in self.agents.values():
                agent._parts.close()
            with anyio.CancelScope(shield=True), suppress(StorageFailed, NodeClosed):
                await self._warn_of_unsent(self._wiring.folder)

    async def _warn_of_unsent(self, folder: Path | None) -> None:
        aids = [bytes(agent.aid) for agent in self.agents.values()]
        if count := await self._wiring.store.run(
            lambda db: sum(outbox.count_unsent(db, aid) for aid in aids)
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
        context.run(current_system.set, self._wiring.system)
        return context.run(Identity.generate)

    async def _add(self, name: str, identity: Identity) -> None:
        for other in self.agents.values():
            if other.aid == identity.aid:
                raise InvalidIdentity(
                    f"{identity.aid} is on this node already, under the name {other.name!r}."
                )
        if identity.master_key:
            self._checked.add(identity.aid)
        await self._wiring.keyring.add(
            name, identity, lambda: self._move_in(name, identity._signer, _Saved())
        )

    def _move_in(self, name: str, signer: Signer, saved: _Saved) -> None:
        wiring = self._wiring
        resident = Resident(name, signer, wiring.authority, wiring.tasks, wiring.system, wiring.clock)
        resident.keys += saved.retired_keys
        publications = Publications(resident, saved.drafts, wiring.dht, wiring.store, wiring.system)
        rulebook = Rulebook(resident, saved.policy, wiring.store)
        journal = Journal(resident, wiring.store, wiring.system, saved.messages.last_seq)
        shelf = Shelf(journal, wiring.folder and wiring.folder / OBJECTS_FOLDER / bytes(signer.aid).hex())
        seats = Seats(journal, wiring.pools.rooms, wiring.dht, wiring.tasks)
        parts = Parts(
            resident,
            publications,
            Directory(resident, publications, wiring.dht),
            Records(resident, publications, wiring.dht),
            Access(rulebook),
            Service(resident, rulebook, wiring.tasks, wiring.reception.strangers),
            Caller(resident.aid, resident.check_can_sign, wiring.pools.calls),
            Post(journal, rulebook, shelf, wiring.roads, Errands(wiring.tasks)),
            shelf,
            seats,
            Rooms(seats, shelf),
            Objects(shelf, seats, rulebook, wiring.pools.objects),
        )
        self.agents[name] = Agent(parts, wiring.keyring, wiring.tasks)
        wiring.reception.handlers[signer.aid] = {
            **parts.service.handlers,
            **parts.post.doors.handlers,
            frames.MAGIC: seats.accept,
            wire.MAGIC: Counter(shelf, seats, rulebook).serve,
        }
        wiring.traversal.meetings.policies[signer.aid] = lambda: rulebook.policy
        wiring.traversal.lodger.add(signer.aid)
        wiring.keyring.host(resident, saved.drafts)
        parts.post.start(wiring.aid, saved.messages)
        seats.start()
