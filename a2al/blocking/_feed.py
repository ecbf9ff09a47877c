"""An async iterator as a plain one."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from a2al import NodeClosed
from a2al.blocking._loop import Loop

T = TypeVar("T")


class Feed(Iterator[T]):
    """It ends when the node closes. Threads may share it, and an interrupted `next` skips nothing."""

    def __init__(self, loop: Loop, begin: Callable[[], AsyncIterator[T]]) -> None:
        async def begin_on_loop() -> AsyncIterator[T]:
            return begin()

        self._loop = loop
        self._source = loop.call(begin_on_loop)
        self._given_back: deque[T] = deque()

    def __next__(self) -> T:
        self._loop.origin.check()
        try:
            return self._loop.call(self._take, self._give_back)
        except (StopAsyncIteration, NodeClosed):
            raise StopIteration from None

    async def _take(self) -> T:
        return self._given_back.popleft() if self._given_back else await anext(self._source)

    async def _give_back(self, item: T) -> None:
        self._given_back.appendleft(item)
