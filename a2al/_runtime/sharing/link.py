"""The link between one process and the owner: its frames, and sending and receiving them.

On the socket, a batch of frames is a length of 8 bytes and then a pickled list. Both ends are the same user's
and run the same code, so neither limits the other's frames.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import anyio.lowlevel

from a2al._base.concurrency import Notifier, open_tasks
from a2al._runtime.sharing.references import Reference
from a2al._runtime.sharing.state import NodeState
from a2al.core.addresses import Address
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.quic.connection import Connection
from a2al.core.quic.stream import Stream, StreamFault
from a2al.core.quic.timeouts import StreamProgress
from a2al.transports._local import LocalSocket

BACKLOG_BYTES = 4 * 2**20
_LENGTH_BYTES = 8


class ConnectionFacts(NamedTuple):
    """What services read of a stream's `Connection`."""

    local: AID
    peer: Delegation
    address: Address
    is_two_way: bool

    @classmethod
    def of(cls, connection: Connection) -> Self:
        return cls(connection.local, connection.peer, connection.address, connection.is_two_way)

    def _progress(self, stream: Stream) -> StreamProgress:
        moved = stream.sent + stream.received
        return StreamProgress(moved, moved, round_trip_s=0, is_sending=False)


# From a process to the owner.


class Call(NamedTuple):
    """Run a function on the object that `target` names. `payload` has the function and its arguments."""

    number: int
    target: Reference
    payload: bytes
    directory: str
    trace: dict[str, str]
    is_repeat: bool


class Hello(NamedTuple):
    """A process's first frame. Whatever an earlier owner took from an inbox for `unanswered` never came."""

    process: str
    serving: list[AID]
    unanswered: list[int]
    calls: list[Call]


class Cancel(NamedTuple):
    """The caller has gone. Stop the call, and undo it if it has taken a message or opened a stream."""

    number: int


class Forget(NamedTuple):
    """No call numbered below `below` will be repeated, unless it is `unanswered`."""

    below: int
    unanswered: list[int]


class Serving(NamedTuple):
    """The process has begun or ceased to serve an agent."""

    agent: AID
    is_serving: bool


class Write(NamedTuple):
    """Send these bytes on a stream."""

    stream: int
    data: bytes


class Push(NamedTuple):
    """What has been written to a stream is a whole message."""

    stream: int


class Finish(NamedTuple):
    """End our direction of a stream. With `closes`, read no more either."""

    stream: int
    closes: bool


class Abort(NamedTuple):
    """End both directions of a stream now."""

    stream: int
    code: int


class Consumed(NamedTuple):
    """How many of a stream's bytes the process has read, and how many of those it has finished with."""

    stream: int
    read: int
    handled: int


class HasRequest(NamedTuple):
    """A stream's new `has_request`."""

    stream: int
    has_request: bool | None


# From the owner to a process.


class Welcome(NamedTuple):
    """The owner's first frame, with the options that it opened the node with."""

    options: dict[str, Any]
    state: NodeState


class Answer(NamedTuple):
    """A call's pickled result, or its error."""

    number: int
    payload: bytes
    is_error: bool


class Callback(NamedTuple):
    """Call one of the functions that were among a call's arguments."""

    number: int
    position: int
    arguments: tuple[object, ...]


class Cancelled(NamedTuple):
    """A `Cancel` has been carried out."""

    number: int


class Opened(NamedTuple):
    """A new stream. A positive number is that of the call that opened it, and a negative one is a peer's.

    `unsent` is what that call wrote to it and has yet to leave.
    """

    stream: int
    connection: ConnectionFacts
    unsent: int


class Received(NamedTuple):
    """Bytes from a stream's peer, and whether they are its last."""

    stream: int
    data: bytes
    ended: bool


class Sent(NamedTuple):
    """How many of the bytes written to a stream need no longer hold its writer back."""

    stream: int
    total: int


class Failed(NamedTuple):
    """A stream's faults."""

    stream: int
    read_fault: StreamFault | None
    write_fault: StreamFault | None


class Goodbye(NamedTuple):
    """The last frame of an owner that leaves. Of the calls that have no answer, it began only these."""

    begun: list[int]


StreamCommand = Write | Push | Finish | Abort | Consumed | HasRequest
StreamNews = Received | Sent | Failed
ToOwner = Hello | Call | Cancel | Forget | Serving | StreamCommand
FromOwner = Welcome | NodeState | Answer | Callback | Cancelled | Opened | StreamNews | Goodbye


class Link:
    """One end of a link. Frames arrive in the order sent, and those of one turn of the loop share a write."""

    def __init__(self, socket: LocalSocket) -> None:
        self._socket = socket
        self._frames: list[ToOwner | FromOwner] = []
        self._unsent = bytearray()
        self._has_work = Notifier()
        self._is_ended = False

    @property
    def is_flushed(self) -> bool:
        return self._is_ended or not (self._frames or self._unsent)

    @property
    def is_behind(self) -> bool:
        """Whether the other end has so much to read that it should be given no more of peers' bytes."""
        return len(self._unsent) > BACKLOG_BYTES and not self._is_ended

    def send(self, frame: ToOwner | FromOwner) -> None:
        """Queue a frame, to leave at `flush` or in the next turn of the loop."""
        if not self._is_ended:
            self._frames.append(frame)
            self._has_work.notify()

    def send_now(self, frame: ToOwner | FromOwner) -> None:
        self._frames.append(frame)
        self.flush()

    def flush(self) -> None:
        if self._is_ended:
            self._frames.clear()
            return
        if self._frames:
            batch = pickle.dumps(self._frames)
            self._frames = []
            self._unsent += len(batch).to_bytes(_LENGTH_BYTES)
            self._unsent += batch
        if self._unsent:
            del self._unsent[: self._socket.send_nowait(self._unsent)]
        if self._unsent:
            self._has_work.notify()

    async def run(self, handle: Callable[[Any], None]) -> None:
        """Pass each frame that arrives to `handle`, until the other end has gone. Then close the socket."""
        try:
            async with open_tasks() as tasks:
                tasks.start(self._keep_sending)
                await self._receive(handle)
        finally:
            self._is_ended = True
            self._socket.close()

    async def _keep_sending(self) -> None:
        while True:
            if self._unsent:
                await self._socket.wait_writable()
            elif self._frames:
                await anyio.lowlevel.checkpoint()
            else:
                await self._has_work.wait()
            self.flush()

    async def _receive(self, handle: Callable[[Any], None]) -> None:
        unread = bytearray()
        with self._socket.reader() as reader:
            while True:
                for data in await reader.receive():
                    if not data:
                        return
                    unread += data
                while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
                    frames = pickle.loads(unread[_LENGTH_BYTES:end])
                    del unread[:end]
                    for frame in frames:
                        handle(frame)
