"""The tasks that wait for streams to change, and their deadlines."""

import heapq
from itertools import count

import anyio

from a2al._base.concurrency import WakeTimer
from a2al.core.quic.stream import Stream


class StreamWaiters:
    """Wakes the tasks that wait on a stream, when told to or at a deadline that one of them gave.

    Every call waits with a deadline that it hardly ever reaches. Keeping those here, behind the driver's one
    `timer`, spares each wait a cancel scope and a timer of the event loop.
    """

    def __init__(self, timer: WakeTimer) -> None:
        self._timer = timer
        self._events: dict[Stream, anyio.Event] = {}
        # A heap. An entry counts while its event is not set, and holds no stream, so that it costs little.
        self._deadlines: list[tuple[float, int, anyio.Event]] = []
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._events)

    @property
    def deadline(self) -> float | None:
        return self._deadlines[0][0] if self._deadlines else None

    def event_for(self, stream: Stream, deadline: float | None) -> anyio.Event:
        """Give an event that will be set at the stream's next change, or no later than the deadline."""
        event = self._events.get(stream)
        if event is None or event.is_set():
            event = self._events[stream] = anyio.Event()
        if deadline is not None:
            if len(self._deadlines) > 4 * len(self._events) + 64:
                self._deadlines = sorted(entry for entry in self._deadlines if not entry[2].is_set())
            heapq.heappush(self._deadlines, (deadline, next(self._numbers), event))
            self._timer.wake_by(deadline)
        return event

    def wake(self, stream: Stream) -> None:
        if event := self._events.pop(stream, None):
            event.set()

    def wake_due(self, now: float) -> None:
        """Wake those whose deadline has come, and forget the deadlines of waits that are over."""
        deadlines = self._deadlines
        while deadlines and (deadlines[0][0] <= now or deadlines[0][2].is_set()):
            _, _, event = heapq.heappop(deadlines)
            event.set()
