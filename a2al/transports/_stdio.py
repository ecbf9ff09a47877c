"""This process's standard input and output, as one byte stream."""

import os
import sys
from contextlib import suppress

import anyio
import anyio.lowlevel
from anyio.abc import ByteStream


def take_stdio() -> ByteStream:
    """For a child whose parent holds its pipes, on POSIX. After this, what it prints goes to stderr."""
    sys.stdout.flush()
    stream = _Pipes(os.dup(0), os.dup(1))
    os.dup2(2, 1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return stream


class _Pipes(ByteStream):
    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming = open(incoming, "rb", buffering=0)  # noqa: SIM115
        self._outgoing = open(outgoing, "wb", buffering=0)  # noqa: SIM115
        for descriptor in (incoming, outgoing):
            os.set_blocking(descriptor, False)

    async def receive(self, max_bytes: int = 65_536) -> bytes:
        data = None
        while data is None:
            await anyio.wait_readable(self._incoming)
            data = self._incoming.read(max_bytes)
        if not data:
            raise anyio.EndOfStream
        return data

    async def send(self, item: bytes) -> None:
        while item:
            await anyio.wait_writable(self._outgoing)
            item = item[self._outgoing.write(item) or 0 :]

    async def send_eof(self) -> None:
        self._outgoing.close()

    async def aclose(self) -> None:
        for pipe in (self._incoming, self._outgoing):
            with suppress(ValueError):  # it is closed already
                anyio.notify_closing(pipe)
            pipe.close()
        await anyio.lowlevel.checkpoint()
