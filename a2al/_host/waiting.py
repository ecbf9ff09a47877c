"""Giving up a wait because the caller has gone, or the host is stopping."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from starlette.requests import Request

from a2al._runtime.lifetime_admin import open_task_group


@asynccontextmanager
async def until(happens: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Cancel the block when that returns, and go on after it."""

    async def watch() -> None:
        await happens()
        scope.cancel()

    scope = anyio.CancelScope()
    async with open_task_group() as group:
        group.start_soon(watch)
        with scope:
            yield


async def disconnected(request: Request) -> None:
    """Read the body first."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
