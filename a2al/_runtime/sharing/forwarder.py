"""The owner's end of a stream that another process uses. That process's end is in `streams`."""

import anyio

from a2al._net.stream import AsyncStream
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing.link import Link
from a2al._runtime.sharing.streams import REPORT_BYTES
from a2al.core.quic.stream import BACKLOG_BYTES

WINDOW_BYTES = 512 * 1024  # that the process may have been given and not have read
PROGRESS_CHECK_S = 0.1  # bytes leave, for the peer or on the link, without waking anybody


class StreamForwarder:
    """Carries one stream between its peer and a process, with back-pressure in both directions."""

    def __init__(self, link: Link, number: int, stream: AsyncStream) -> None:
        self.stream = stream
        self._link = link
        self._number = number
        self._given = 0  # bytes from the peer
        self._consumed = frames.Consumed(number, 0, 0)
        self._has_given_end = False
        self._faults = frames.Failed(number, None, None)
        self._written = stream.raw.unsent  # and then the bytes from the process
        self._confirmed = 0

    async def run(self) -> None:
        """Forward the stream until it is closed."""
        stream = self.stream
        self._link.send(
            frames.Opened(self._number, frames.ConnectionFacts.of(stream.connection), self._written)
        )
        while True:
            self._pass_on_news()
            self._link.flush()
            if stream.raw.closed:
                return
            is_held_up = stream.is_behind or (stream.raw.unread and self._room > 0)
            await stream.changed(anyio.current_time() + PROGRESS_CHECK_S if is_held_up else None)

    def handle_command(self, frame: frames.StreamCommand) -> None:
        stream = self.stream
        match frame:
            case frames.Write():
                if not stream.raw.finishing:
                    stream.write(frame.data)
                self._written += len(frame.data)
                self._confirm()
            case frames.Push():
                stream.push()
            case frames.Finish(closes=False):
                stream.finish()
            case frames.Finish():
                stream.close()
                self._have_closed()
            case frames.Abort():
                stream.flush()  # a process may abort a stream in order to have its last bytes sent first
                stream.cut(frame.code)
                self._have_closed()
            case frames.Consumed():
                self._consumed = frame
                stream.raw.mark_handled(keeping=self._given - frame.handled)
                stream.notify()
            case frames.HasRequest():
                stream.set_has_request(frame.has_request)

    @property
    def _room(self) -> int:
        return WINDOW_BYTES - (self._given - self._consumed.read)

    def _have_closed(self) -> None:
        """The process need not be told of the faults that come of its own closing."""
        raw = self.stream.raw
        self._faults = frames.Failed(self._number, raw.read_fault, raw.write_fault)

    def _pass_on_news(self) -> None:
        raw = self.stream.raw
        while raw.unread and self._room > 0 and not self._link.is_behind:
            data = self.stream.read(self._room)
            self._given += len(data)
            self._link.send(frames.Received(self._number, data, ended=False))
        raw.set_awaited(self._given == self._consumed.read or not raw.unread)
        if raw.ended and not raw.unread and not self._has_given_end:
            self._has_given_end = True
            self._link.send(frames.Received(self._number, b"", ended=True))
        # The bytes that came before a fault are still given.
        faults = frames.Failed(self._number, None if raw.unread else raw.read_fault, raw.write_fault)
        if faults != self._faults:
            self._faults = faults
            self._link.send(faults)
        self._confirm()

    def _confirm(self) -> None:
        """A backlog's worth counts as sent, since nothing would wake us when it has left."""
        confirmed = self._written - max(0, self.stream.raw.unsent - BACKLOG_BYTES)
        if confirmed - self._confirmed >= REPORT_BYTES:
            self._confirmed = confirmed
            self._link.send(frames.Sent(self._number, confirmed))
