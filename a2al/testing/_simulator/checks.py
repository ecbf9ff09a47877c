"""How a simulation finds a bug: by a history of what agents sent and saw, and by looking inside the nodes."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Literal

import anyio
from attrs import Factory, define

from a2al import AID, Entry, Message, Node, ObjectRef
from a2al.core.nat.calls import ANSWERING_MAX
from a2al.core.nat.signaling import HUBS_HELD
from a2al.core.quic import inbound_limits, multiplexer, pool_policy, stream
from a2al.testing._simulator.participant import SimulatedNode

RECOVERY_S = 900.0  # three of the longest delays between an outbox's tries
POLL_INTERVAL_S = 1.7  # out of step with the nodes' own timers

PLAINTEXT = b"what no holder may read"  # which is put in bodies and files, and looked for on holders' disks

OperationKind = Literal["note", "chat", "call", "entry"]


class Violation(AssertionError):
    """The nodes broke one of the library's guarantees."""


def require(condition: object, problem: str) -> None:
    """Raise `Violation` with this text, unless the condition holds."""
    if not condition:
        raise Violation(problem)


@define
class AgentAction:
    """A message, call or room entry that an agent began, and what has become of it.

    Attributes:
        number: Its place in the history. Its body starts with this.
        recipient: The agent that it is for, or None for an entry.
        file: The content of the file that goes with a note, if any.
        id: Its id, once its author's node has said that it is stored.
        is_acknowledged: Whether its author has been told that it was delivered.
        received_id: The id with which its recipient first saw it.
        seen_by: A token for each reader that was handed it. A restart makes a new reader.
        is_done: Whether its recipient has finished the message, or run the call.
        ref: The reference to its file, as its recipient saw that.
        is_fetched: Whether its recipient has fetched the file.
    """

    number: int
    kind: OperationKind
    author: AID
    recipient: AID | None
    body: bytes
    file: bytes | None = None
    id: str | None = None
    is_acknowledged: bool = False
    received_id: str | None = None
    seen_by: set[object] = Factory(set)
    is_done: bool = False
    ref: ObjectRef | None = None
    is_fetched: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.number}"


class RunHistory:
    """Every operation of a simulation, kept outside the nodes so that no crash loses it.

    The `see_*` methods check what arrives against what was sent. `counts` says what the run really reached.
    """

    def __init__(self, random: Random) -> None:
        self.counts: Counter[str] = Counter()
        self._operations: list[AgentAction] = []
        self._random = random
        self._last_received: dict[tuple[AID, AID], AgentAction] = {}  # by author and recipient

    def begin(
        self, kind: OperationKind, author: AID, recipient: AID | None, size: int, file_size: int = 0
    ) -> AgentAction:
        """Add an operation, with a body that names it, so that whatever arrives can be identified."""
        number = len(self._operations)
        body = f"{number} ".encode().ljust(size, b".")
        file = self._random.randbytes(file_size) if file_size else None
        operation = AgentAction(number, kind, author, recipient, body, file)
        self._operations.append(operation)
        return operation

    def messages(self) -> list[AgentAction]:
        """Return every note and chat message that was begun."""
        return [operation for operation in self._operations if operation.kind in ("note", "chat")]

    def appended_entries(self) -> list[AgentAction]:
        return [operation for operation in self._operations if operation.kind == "entry" and operation.id]

    def see_message(self, message: Message, recipient: AID, reader: object) -> AgentAction:
        """Check a message from an inbox. One that is not done may come again after a restart."""
        sent = self._identify(message.channel, message.body, message.sender, recipient)
        require(not sent.is_done, f"{sent} came back after it was done")
        require(reader not in sent.seen_by and sent.received_id in (None, message.id), f"{sent} came twice")
        require(sent.id in (None, message.id), f"{sent} has another id than its delivery")
        if sent.received_id is None:
            last = self._last_received.get((sent.author, recipient))
            require(last is None or last.number < sent.number, f"{sent} came after {last}")
            self._last_received[sent.author, recipient] = sent
            self.counts["messages"] += 1
        else:
            self.counts["messages taken again"] += 1
        sent.received_id = message.id
        sent.ref = message.file
        sent.seen_by.add(reader)
        return sent

    def see_call(self, body: bytes, caller: AID, callee: AID) -> None:
        """Check a call that has reached an agent's app."""
        call = self._identify("call", body, caller, callee)
        require(not call.is_done, f"{call} ran twice")
        call.is_done = True

    def see_entry(self, entry: Entry, reader: object) -> None:
        """Check an entry that a member has been handed as it follows the room."""
        sent = self._identify("entry", entry.body, entry.author, None)
        require(entry.verified and sent.id in (None, entry.id), f"{sent} is unverified, or has another id")
        require(reader not in sent.seen_by, f"{sent} was followed twice")
        sent.seen_by.add(reader)

    def _identify(self, kind: str, body: bytes, author: AID, recipient: AID | None) -> AgentAction:
        """Return the operation that a body names, and check that it has arrived as it was sent."""
        number, _, _ = body.partition(b" ")
        require(number.isdigit() and int(number) < len(self._operations), f"a {kind} came that nobody sent")
        sent = self._operations[int(number)]
        require(sent.kind == kind and sent.body == body, f"{sent} arrived altered")
        require(sent.author == author, f"{sent} was said to be from {author}, who did not send it")
        require(sent.recipient == recipient, f"{sent} reached another agent than its recipient")
        return sent


class _ErrorCollector(logging.Handler):
    """A log handler that keeps the exceptions which are logged."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            _, error, _ = record.exc_info
            if error:
                self.errors.append(error)


class Monitor:
    """The checker of what must hold all through a simulation, and of what must come true in the end.

    `expected_in_logs` are the errors that a scenario's own handlers raise on purpose.
    """

    def __init__(self) -> None:
        self.expected_in_logs: tuple[type[Exception], ...] = ()
        self._log = _ErrorCollector()

    @contextmanager
    def watching_logs(self) -> Iterator[None]:
        """Collect the exceptions that nodes catch at a stream's boundary and only log, for `check_logs`."""
        logger = logging.getLogger("a2al")
        logger.addHandler(self._log)
        try:
            yield
        finally:
            logger.removeHandler(self._log)

    async def keep_checking(self, participants: Sequence[SimulatedNode], interval_s: float) -> None:
        """Check the logs, and the limits of every node that is up, at this interval."""
        while True:
            self.check_logs()
            for participant in participants:
                if participant.agent:
                    check_limits(participant.node)
            await anyio.sleep(interval_s)

    def check_logs(self) -> None:
        """Raise `Violation` if a node has logged an exception."""
        error = next((one for one in self._log.errors if not isinstance(one, self.expected_in_logs)), None)
        if error is None:
            return
        if isinstance(error, Violation):  # raised by a check in an agent's app
            raise error
        raise Violation(f"a node logged {error!r}") from error

    async def wait_until_clear(self, find_problem: Callable[[], Awaitable[str | None]]) -> None:
        """Wait until `find_problem` returns None, or raise `Violation` with its text after `RECOVERY_S`."""
        deadline = anyio.current_time() + RECOVERY_S
        while problem := await find_problem():
            require(anyio.current_time() < deadline, f"after {RECOVERY_S:.0f} s of waiting, {problem}")
            await anyio.sleep(POLL_INTERVAL_S)


def check_limits(node: Node) -> None:
    """Raise `Violation` if a node's queues or tables are over their limits, or its totals are wrong."""
    services = node._services
    quic = services.quic.machine
    limits = quic._limits
    muxes = [connection._streams for connection in quic.connections]
    streams = [one for mux in muxes for one in mux._unclosed]
    dialled = [
        list(pooled.connections.values()).count(traffic)
        for pooled in services.pool._policy._pairs.values()
        for traffic in pool_policy.Traffic
    ]
    origins = Counter(origin for connection, origin in limits.origins.items() if connection in quic._states)

    require(origins == limits._counts, "the count of connections from each origin has drifted")
    require(
        limits.weight == sum(limits._weights.values()), "the weight of strangers' connections has drifted"
    )
    _check_limit("handshakes", [len(limits.handshaking)], inbound_limits.HANDSHAKES_MAX)
    _check_limit("connections from one origin", origins.values(), inbound_limits.ACCEPTED_PER_ORIGIN_MAX)
    _check_limit("bytes buffered for strangers", [limits.weight], inbound_limits.WEIGHT_BYTES_MAX)
    _check_limit("connections to one peer", dialled, pool_policy.PER_PAIR_MAX)
    _check_limit("unread bytes of a connection", [mux.unread for mux in muxes], multiplexer.UNREAD_BYTES_MAX)
    _check_limit("unread bytes of a stream", [one.unread for one in streams], stream.CREDIT_MAX_BYTES)
    _check_limit("calls being answered", [services.traversal.manager._incoming.answering], ANSWERING_MAX)
    _check_limit("hubs", [len(services.dht.machine.address_discovery.hubs)], HUBS_HELD)


def _check_limit(name: str, sizes: Iterable[float], limit: float) -> None:
    largest = max(sizes, default=0)
    require(largest <= limit, f"a node has {largest} {name}, of at most {limit}")


def leftovers(node: Node) -> list[str]:
    """Name the node's tables of work in progress that are not empty.

    An idle node's routine work shows up here for a moment, and a leak shows up for good.
    """
    services = node._services
    quic = services.quic.machine
    dialler = services.delivery_network.dialler
    sizes = {
        "handshakes": len(quic._states) - len(quic.connections),
        "streams": sum(len(connection._streams._unclosed) for connection in quic.connections),
        "waiters on streams": len(services.quic.waiters),
        "dials": len(dialler.attempts) + len(dialler.traversal._listeners),
        "expected peers": len(dialler._expecting),
        "signaling sessions": len(dialler.traversal._sessions) + dialler.traversal._incoming.answering,
        "searches": len(services.dht._search_listeners) + len(services.dht._posts),
        "requests": len(services.dht.machine._requests._pending),
        "jobs": len(services.store._jobs),
    }
    return [name for name, size in sizes.items() if size]
