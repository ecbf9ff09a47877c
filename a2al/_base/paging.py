"""The base of the async iterators that read their items a page at a time, such as events and entries."""

from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, Self, TypeVar

import anyio.lowlevel

from a2al._base.errors import NodeClosed
from a2al._base.forks import OwningProcess

T = TypeVar("T")


class PagedIterator(ABC, Generic[T]):
    """An async iterator that ends when the node closes. Cancelling a wait for its next item loses none."""

    def __init__(self) -> None:
        self._process = OwningProcess()
        self._ready: deque[T] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._process.check()
        await anyio.lowlevel.checkpoint()
        try:
            while not self._ready:
                await self._read_or_wait()
        except NodeClosed:
            raise StopAsyncIteration from None
        return self._ready.popleft()

    async def next_page(self) -> list[T]:
        """Wait for the next item, and give it with those that were read with it. Give none at the end."""
        try:
            page = [await anext(self), *self._ready]
        except StopAsyncIteration:
            return []
        self._ready.clear()
        return page

    @abstractmethod
    async def _read_or_wait(self) -> None:
        """Add to `_ready`, or wait until there may be more to add, or raise `StopAsyncIteration`."""
