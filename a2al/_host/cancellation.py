"""These helpers end a wait because its caller has gone, or because the host is stopping."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
from starlette.requests import Request

from a2al._runtime.node_admin import open_task_group


@asynccontextmanager
async def cancel_when(happens: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Cancel the block when `happens` returns. The code after the block then runs as usual."""

    async def watch() -> None:
        await happens()
        scope.cancel()

    scope = anyio.CancelScope()
    async with open_task_group() as group:
        group.start_soon(watch)
        with scope:
            yield


async def wait_for_disconnect(request: Request) -> None:
    """Return when the caller has gone. It discards the request's body, so read that first."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
