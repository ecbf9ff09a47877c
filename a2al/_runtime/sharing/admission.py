"""When a new call on a shared node has to wait: for a process to serve it, or for the next owner.

A call's connection ends with the owner, even if another process serves it. So an owner that leaves goes
through three stages, and no call is cut or refused:

1. It waits for the calls that were in progress, and meanwhile passes new ones to the other processes.
2. It lets no more calls in, and waits for those that it has let in.
3. It lets no more calls out, and waits for those. This comes last, since a handler may need to call out.

A caller that has been kept waiting is told to try again, and so reaches the next owner.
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
LAST_CALLS_MIN_S = 1.0  # the least time that is kept for the second stage


class Admission:
    """Keeps new calls waiting while they could not be served to their end."""

    def __init__(self) -> None:
        self._streams: set[AsyncStream] = set()  # those that are being forwarded
        self._opening = 0  # outgoing calls that have no stream yet, and backups
        self._changed = Notifier()
        self._service_expected_until = -math.inf
        self._deadline = math.inf  # of the owner's leaving
        self._timeout_s = math.inf
        self._older: set[AsyncStream] = set()  # those that were open when it began to leave
        self._longest_call_s = 0.0  # of those that have ended since
        self._holds_incoming = False
        self._holds_outgoing = False
        self.expect_service()

    def expect_service(self) -> None:
        """A process may be about to serve, so for a moment no caller is told that nothing is served."""
        self._service_expected_until = anyio.current_time() + SERVICE_EXPECTED_S

    def handle_service_added(self) -> None:
        self._changed.notify()

    @contextmanager
    def forwarding(self, stream: AsyncStream) -> Iterator[None]:
        began = anyio.current_time()
        self._streams.add(stream)
        try:
            yield
        finally:
            self._streams.remove(stream)
            if self._is_leaving:
                self._longest_call_s = max(self._longest_call_s, anyio.current_time() - began)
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
        if self._holds_outgoing:
            await anyio.sleep_forever()  # its process makes the call again at the next owner

    def begin_leaving(self, deadline: float) -> None:
        """Begin the first stage, unless it has begun."""
        if not self._is_leaving:
            self._deadline = deadline
            self._timeout_s = deadline - anyio.current_time()
            self._older = set(self._streams)

    async def wait_until_idle(self) -> None:
        """Go through the rest of the stages, once the owner's own services have stopped."""
        busy = BusyStreams()
        with anyio.CancelScope(deadline=self._deadline):
            await wait_while(
                lambda: busy.any_of(self._older & self._streams) and not self._is_time_short, self._changed
            )
            self._holds_incoming = True
            await wait_while(
                lambda: busy.any_of(one for one in self._streams if not one.raw.is_ours), self._changed
            )
            self._holds_outgoing = True
            await wait_while(lambda: busy.any_of(self._streams) or self._opening > 0, self._changed)
        self._holds_incoming = True
        self._holds_outgoing = True
        for stream in self._streams:
            if stream.has_request is False:
                stream.close()  # its last response is whole, and may not have arrived yet

    @property
    def _is_leaving(self) -> bool:
        return self._deadline < math.inf

    @property
    def _is_time_short(self) -> bool:
        """Whether a call that is let in now might not end by the deadline, going by how long others took."""
        needed_s = min(LAST_CALLS_MIN_S + 1.5 * self._longest_call_s, self._timeout_s / 2)
        return anyio.current_time() >= self._deadline - needed_s

    def _must_wait(self, server: ServiceServer, stream: AsyncStream) -> bool:
        is_ours = stream.connection.address == SAME_NODE  # and so it has been let out already
        if self._is_leaving and not is_ours:
            return self._holds_incoming or self._is_time_short or not server.is_serving
        return not server.is_serving and anyio.current_time() < self._service_expected_until
