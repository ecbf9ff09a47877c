"""A request's body from a plain iterable, which is read on the thread that waits for the response."""

import io
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial

import anyio

from a2al._base.arguments import as_bytes
from a2al.blocking._loop import Errands, Loop

FILE_PIECE_BYTES = 2**18


class Upload(AsyncIterator[bytes]):
    """The call that sends it must wait with these `errands`. It reads a piece only as each is wanted."""

    def __init__(self, loop: Loop, content: Iterable[bytes], task_scope: Errands) -> None:
        if isinstance(content, io.TextIOBase):
            raise TypeError("`content` is a file that gives text. Open it with 'rb'.")
        if not isinstance(content, Iterable) or isinstance(content, Mapping | bytearray | memoryview):
            raise TypeError(
                f"`content` is text, bytes or an iterable of bytes, not {type(content).__name__}."
            )
        if isinstance(content, list | tuple):
            content = [as_bytes(piece, "content") for piece in content]
        if isinstance(content, io.BufferedIOBase | io.RawIOBase):  # its own iterator would look for lines
            content = iter(partial(content.read, FILE_PIECE_BYTES), b"")
        self._loop = loop
        self._pieces = iter(content)
        self._task_scope = task_scope

    async def __anext__(self) -> bytes:
        def read() -> None:
            for piece in self._pieces:
                found.append(piece)
                break
            self._loop.post(answered.set)

        found: list[bytes] = []
        answered = anyio.Event()
        self._task_scope.put(read)
        await answered.wait()
        if not found:
            raise StopAsyncIteration
        return found[0]
