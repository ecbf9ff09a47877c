"""The driver of `DuplicateDetector`, which warns when an agent is live on another node too."""

import logging
from typing import final

from attrs import frozen

from a2al._base.concurrency import BackgroundTasks, TaskScope
from a2al._base.driver import MachineLoop
from a2al._net.dht import DhtDriver
from a2al._runtime.context import AgentContext
from a2al.core.addresses import format_address
from a2al.core.dht.duplicates import (
    HEARTBEAT_TYPE,
    CheckEnded,
    DuplicateDetector,
    DuplicateOutput,
    DuplicateSeen,
    SendHeartbeat,
)
from a2al.core.dht.outputs import RecordPushed, SubscriptionEvent
from a2al.core.dht.records import RecordType, VerifiedRecord
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import DelegationVerifier

logger = logging.getLogger("a2al.agents")


@final
@frozen
class Duplicate:
    """An agent of this node that is live on another node too. Each takes calls and messages of the other's.

    Attributes:
        agent: The agent's AID.
        address: The `host:port` that the other node publishes, or None if it has none. If there are several
            other nodes, it is that of the last to be seen.
        seen_at: The Unix time at which the other node last proved that it is running.
    """

    agent: AID
    address: str | None
    seen_at: float


class DuplicateWatcher:
    """Watches one agent's key for records from another node. `duplicate` is what it has found, if anything.

    It shares the subscription by which the agent hears of mail, so it sends nothing until it sees one.
    """

    def __init__(
        self,
        agent_context: AgentContext,
        dht: DhtDriver,
        verifier: DelegationVerifier,
        tasks: BackgroundTasks,
    ) -> None:
        self.duplicate: Duplicate | None = None
        self._agent_context = agent_context
        self._key = node_id(agent_context.aid)
        self._dht = dht
        self._verifier = verifier
        self._tasks = tasks
        self._scope = TaskScope(tasks)
        self._environment = agent_context.environment
        self._machine = DuplicateDetector(self._environment.random)
        self._loop = MachineLoop(self._machine, self._carry_out, self._environment)

    def start(self) -> None:
        self._scope.enter(self._dht.subscribed(self._key, self._handle_dht_event))
        self._scope.start(self._loop.run)

    def close(self) -> None:
        self._scope.close()

    def _handle_dht_event(self, event: SubscriptionEvent) -> None:
        if isinstance(event, RecordPushed):
            self._handle_record(event.verified)

    def _handle_record(self, verified: VerifiedRecord) -> None:
        record = verified.record
        if record.aid != self._agent_context.aid:  # anyone may leave a record of a heartbeat's type here
            return
        # After a rotation only the newer key counts, so the two nodes do not compete.
        if any(map(self._verifier.superseded_at, [verified.delegation, self._agent_context.delegation])):
            return
        if record.type == HEARTBEAT_TYPE:
            self._machine.handle_heartbeat(record, self._environment.now())
            self._loop.wake()
        elif record.type == RecordType.ENDPOINT and self._dht.machine.is_overwritten_by(record):
            self._machine.handle_overwritten(record.seq, self._environment.now())
            self._loop.wake()

    def _carry_out(self, output: DuplicateOutput) -> None:
        match output:
            case SendHeartbeat():
                self._scope.start(self._send_heartbeat)
            case DuplicateSeen(address):
                if self.duplicate is None:
                    self._warn(address)
                self.duplicate = Duplicate(self._agent_context.aid, address or None, self._environment.wall())
            case CheckEnded():
                if self.duplicate:
                    logger.info("The agent %r is no longer live on another node.", self._agent_context.name)
                self.duplicate = None
                self._publish_again()

    async def _send_heartbeat(self) -> None:
        async with self._dht.poll_slots:
            result = await self._dht.search_in_full(self._key, HEARTBEAT_TYPE)
        for found in result.sightings:
            self._handle_record(found.verified)
        endpoints = self._dht.machine.endpoints
        address = format_address(endpoints[0]) if endpoints else ""
        with self._dht.act() as now:
            record = self._machine.sign_heartbeat(self._agent_context.signer, address, now)
            if not self._tasks.closing:  # a node that hands over to its successor is no duplicate
                self._dht.machine.hold(self._key, record, now)
                self._dht.machine.post(self._key, [record], now)
        self._loop.wake()

    def _publish_again(self) -> None:
        """Replace the other node's endpoint record, which would send callers to a node that has gone."""
        if not self._tasks.closing and not self._agent_context.removed:
            with self._dht.act() as now:
                self._dht.machine.host(self._agent_context.signer, now)

    def _warn(self, address: str) -> None:
        logger.warning(
            "The agent %r (%s) is also live on another node, at %s. Each takes calls, messages and answers "
            "that are meant for the other. For several processes on one machine, open one data folder with "
            "`shared=True`. For several machines, give each replica an identity of its own, and `advertise` "
            "them all under one capability.",
            self._agent_context.name,
            self._agent_context.aid,
            address or "an unknown address",
        )
