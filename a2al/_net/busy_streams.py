"""Telling the streams that carry work, which a close waits for, from those that are merely open."""

from collections.abc import Callable, Iterable

import anyio

from a2al._base.concurrency import Notifier
from a2al._net.stream import AsyncStream

QUIET_S = 2.0  # after which a stream that shows no sign of work counts as idle
CHECK_S = 0.05


class BusyStreams:
    """Says which streams are busy, by watching them from when it is first asked.

    One with a request in progress is busy for as long as its peer waits. One whose protocol is not known is
    busy while it awaits an answer, or while bytes move.
    """

    def __init__(self) -> None:
        self._last_moved: dict[AsyncStream, tuple[int, float]] = {}  # its bytes so far, and since when

    def among(self, streams: Iterable[AsyncStream]) -> list[AsyncStream]:
        return [stream for stream in streams if self._is_busy(stream)]

    def _is_busy(self, stream: AsyncStream) -> bool:
        if stream.has_request is False:
            return stream.raw.unsent > 0
        # A stream that we have closed may have an app that is still at its background work.
        is_abandoned = stream.raw.write_fault or (stream.raw.read_fault and not stream.raw.closed)
        if not is_abandoned and (stream.has_request or stream.awaits_answer):
            return True
        now = anyio.current_time()
        moved = stream.raw.sent + stream.raw.received
        moved_before, since = self._last_moved.setdefault(stream, (moved, now))
        if moved != moved_before:
            since = now
            self._last_moved[stream] = (moved, now)
        return now < since + QUIET_S


async def wait_while(is_busy: Callable[[], object], changed: Notifier) -> None:
    """Wait until `is_busy` is false. It is asked at each change, and often besides, since time counts too."""
    while is_busy():
        with anyio.move_on_after(CHECK_S):
            await changed.wait()
