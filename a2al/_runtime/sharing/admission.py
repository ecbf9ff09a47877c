"""When a new call on a shared node has to wait: for a process to serve it, or for the next owner.

A call's connection ends with the owner, even if another process serves it. So an owner that leaves must find
a moment with no call in progress, and yet refuse none:

- While it has a long call to wait for anyway, it passes new calls to the other processes.
- When only calls that should soon end are left, or time is short, it lets no more in.
- When none is left that came in, it lets no more out. This comes last, since a handler may need to call out.

How long a call should take is judged by the longest so far. A caller that has been kept waiting is told to
try again, and so reaches the next owner.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from a2al._base.concurrency import Notifier
from a2al._net.busy_streams import BusyStreams, wait_while
from a2al._net.quic import SAME_NODE
from a2al._net.stream import AsyncStream
from a2al._runtime.service.server import ServiceServer
from a2al.core.quic.control import StreamErrorCode
from a2al.core.quic.stream_request import RESTART_WAIT_S

SERVICE_EXPECTED_S = 3.0  # after the node opens or a process goes, for which a call waits for a service
CALL_SLACK_S = 1.0  # a call is expected to end within this, and half as long again as the longest so far


class Admission:
    """Keeps new calls waiting while they could not be served to their end.

    `timeout_s` is the node's `shutdown_timeout`.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._streams: dict[AsyncStream, float] = {}  # those in progress, and when each began
        self._opening = 0  # outgoing calls that have no stream yet, and backups
        self._longest_call_s = 0.0  # of those that a close would have waited for
        self._changed = Notifier()
        self._service_expected_until = -math.inf
        self._deadline = math.inf  # of the owner's leaving
        self._holds_incoming = False
        self._holds_outgoing = False
        self.expect_service()

    def expect_service(self) -> None:
        """A process may be about to serve, so for a moment no caller is told that nothing is served."""
        self._service_expected_until = anyio.current_time() + SERVICE_EXPECTED_S

    def handle_service_added(self) -> None:
        self._changed.notify()

    @contextmanager
    def in_progress(self, stream: AsyncStream) -> Iterator[None]:
        self._streams[stream] = anyio.current_time()
        try:
            yield
        finally:
            took_s = anyio.current_time() - self._streams.pop(stream)
            if stream.has_request is not None and self._longest_call_s < took_s <= self._timeout_s:
                self._longest_call_s = took_s
            self._changed.notify()

    @contextmanager
    def opening(self) -> Iterator[None]:
        self._opening += 1
        try:
            yield
        finally:
            self._opening -= 1

    async def wait_to_come_in(self, server: ServiceServer, stream: AsyncStream) -> None:
        """Return when a peer's stream may be admitted or refused, or when it has been aborted."""
        if not self._must_wait(server, stream):
            return
        # Only our own kind of caller knows the code. Any other tries again by itself if it is not answered.
        limit_s = RESTART_WAIT_S if stream.connection.is_two_way else math.inf
        with anyio.move_on_after(limit_s) as waiting:
            await wait_while(lambda: self._must_wait(server, stream) and not stream.is_broken, self._changed)
        if waiting.cancelled_caught:
            stream.abort(StreamErrorCode.RESTARTING)

    async def wait_to_go_out(self) -> None:
        """If we go meanwhile, the call's process makes it again at the next owner."""
        await wait_while(lambda: self._holds_outgoing, self._changed)

    def begin_leaving(self, deadline: float) -> None:
        self._deadline = min(self._deadline, deadline)

    async def wait_until_idle(self) -> None:
        """Wait for a moment with no call in progress, once the owner's own services have stopped."""
        busy = BusyStreams()
        await wait_while(lambda: self._step(busy.among(self._streams)), self._changed)
        self._holds_incoming = True
        self._holds_outgoing = True
        for stream in self._streams:
            if stream.has_request is False:
                stream.close()  # its last response is whole, and may not have arrived yet

    def _step(self, busy: list[AsyncStream]) -> bool:
        """Decide which new calls must wait, and return whether to go on waiting for those in progress."""
        now = anyio.current_time()
        leaving_since = self._deadline - self._timeout_s
        # Those that we have let begin while leaving, and that are within the time that a call should take.
        recent = [one for one in busy if self._streams[one] > max(leaving_since, now - self._expected_s)]
        # These get their time even past the deadline, in case calls have proved longer than we thought.
        awaited = busy if now < self._deadline else recent
        self._holds_incoming = len(recent) == len(busy) or self._is_time_short
        self._holds_outgoing = self._holds_incoming and all(one.raw.is_ours for one in awaited)
        is_opening = self._opening > 0 and now < self._deadline
        return (bool(awaited) or is_opening) and now < self._deadline + self._timeout_s

    @property
    def _is_leaving(self) -> bool:
        return self._deadline < math.inf

    @property
    def _expected_s(self) -> float:
        return min(CALL_SLACK_S + 1.5 * self._longest_call_s, self._timeout_s)

    @property
    def _is_time_short(self) -> bool:
        return anyio.current_time() >= self._deadline - self._expected_s

    def _must_wait(self, server: ServiceServer, stream: AsyncStream) -> bool:
        is_ours = stream.connection.address == SAME_NODE  # and so it has been let out already
        if self._is_leaving and not is_ours:
            return self._holds_incoming or self._is_time_short or not server.is_serving
        return not server.is_serving and anyio.current_time() < self._service_expected_until
