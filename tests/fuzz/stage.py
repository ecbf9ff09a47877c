"""What a driver needs in order to read given bytes: an event loop and streams, none with a socket."""

import asyncio
import logging
from types import SimpleNamespace

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream, SocketAttribute

from a2al._net.stream import AsyncStream
from a2al._net.stream_waiters import StreamWaiters
from a2al.core import Signer
from a2al.core.quic.multiplexer import Multiplexer
from a2al.core.quic.timeouts import StreamProgress

PEER = Signer.from_seed(bytes(32)).aid
PLACE = ("198.51.100.1", 4121)


def run(async_fn, *arguments):
    """Raise whatever a driver catches and logs as a fault, and fail if it would wait for ever."""
    logger, faults, loop = logging.getLogger("a2al"), _Faults(logging.ERROR), _Loop()
    logger.addHandler(faults)
    try:
        return loop.run_until_complete(async_fn(*arguments))
    finally:
        logger.removeHandler(faults)
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
        if faults.first:
            raise AssertionError(faults.first.getMessage()) from (faults.first.exc_info or [None] * 2)[1]


class _Faults(logging.Handler):
    first = None

    def emit(self, record):
        self.first = self.first or record


class _Loop(asyncio.BaseEventLoop):
    """Its clock jumps. The stock loops each open a pair of sockets, to be woken by."""

    def __init__(self):
        super().__init__()
        self._selector, self._now = self, 0.0

    def select(self, timeout):
        assert timeout is not None, "it waits for ever"
        self._now += timeout

    def time(self):
        return self._now

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def pieces(data):
    """A head comes by itself, as from a peer that waits for the answer. What follows comes in halves."""
    head, blank, rest = data.partition(b"\r\n\r\n")
    head, rest = (head + blank, rest) if blank else (b"", data)
    return [piece for piece in (head, rest[: len(rest) // 2], rest[len(rest) // 2 :]) if piece]


class Script(ByteStream):
    """A stream that says its lines and ends."""

    def __init__(self, data):
        self.lines, self.sent = pieces(data), b""

    @property
    def extra_attributes(self):
        return {SocketAttribute.remote_address: lambda: PLACE}

    async def receive(self, max_bytes=65_536):
        await anyio.lowlevel.checkpoint()
        if not self.lines:
            raise anyio.EndOfStream
        line = self.lines.pop(0)
        if rest := line[max_bytes:]:
            self.lines.insert(0, rest)
        return line[:max_bytes]

    async def send(self, item):
        self.sent += item

    async def send_eof(self):
        pass

    async def aclose(self):
        pass


def _nothing(*arguments):
    return 0


def multiplexer(events=()):
    """The real one, on an engine that has these events and no room to send."""
    engine = SimpleNamespace(
        events=lambda now, wanted: events, open_stream=_nothing, free_window=0, failure=None
    )
    engine.stop = engine.reset = engine.packetize = _nothing
    engine.datagram_bytes = 1280
    return Multiplexer(engine, _nothing, _nothing, is_client=True)


class ScriptedChannel(AsyncStream):
    """A peer's stream, on which the next piece comes whenever its reader waits."""

    def __init__(self, data):
        driver = SimpleNamespace(
            waiters=StreamWaiters(None), flush=_nothing, flush_soon=_nothing, push=_nothing
        )
        driver.pushed = anyio.lowlevel.checkpoint
        connection = SimpleNamespace(peer=SimpleNamespace(aid=PEER), local=PEER, dialled=True)
        connection._progress = lambda stream: StreamProgress(stream.received, stream.received, 0, False)
        super().__init__(driver, connection, multiplexer().open())
        self.sent, self._lines = b"", [*pieces(data), b""]

    async def changed(self, deadline=None):
        if not self._lines:
            await anyio.sleep_forever()
        self.raw._handle_data(line := self._lines.pop(0), not line)

    def write(self, data):
        assert self.raw.write_fault or not (data and self.raw.finishing)
        self.sent += data

    def write_all(self, pieces):
        for piece in pieces:
            self.write(piece)
