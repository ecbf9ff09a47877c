"""An `async with` block that stays open in a task of its own, so that any thread may end it."""

import asyncio
from contextlib import AbstractAsyncContextManager, suppress
from typing import Generic, TypeVar

from a2al import NodeClosed
from a2al.blocking._loop import Call, Loop, check_may_block

T = TypeVar("T")


class Block(Generic[T]):
    """Leaving by an exception cancels the async block. So does an interrupt while it opens or closes."""

    def __init__(self, loop: Loop, context: AbstractAsyncContextManager[T]) -> None:
        self._loop = loop
        self._context = context
        self._call = Call(loop, self._hold)
        self._entered: list[T] = []
        self._leaving = asyncio.Event()

    def __enter__(self) -> T:
        if self._entered:
            raise RuntimeError("This block can be entered only once. Ask for a new one.")
        try:
            self._call.start()
            self._call.wait(until=lambda: self._entered)
            if not self._entered:
                self._call.result()
            return self._entered[0]
        except BaseException:
            self._call.abandon()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._loop.origin.is_another:
            return
        check_may_block()
        try:
            if self._loop.post(self._call.cancel if error_type else self._leaving.set):
                self._call.wait()
                with suppress(NodeClosed):
                    self._call.result()
        except BaseException:
            self._call.abandon()
            raise

    async def _hold(self) -> None:
        async with self._context as value:
            self._entered.append(value)
            self._call.wake()
            await self._leaving.wait()
