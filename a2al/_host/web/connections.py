"""The port's connections, each of which can tell whether a program of this user's made it."""

import asyncio

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from a2al.transports._socket_owner import Connected, is_own_user

_STATE_KEY = "a2al.owner"


class _Owner:
    """The user behind one connection, who is looked up for the first request that needs to know."""

    def __init__(self, accepted: Connected) -> None:
        self._accepted = accepted
        self._is_own: bool | None = None

    async def is_own(self) -> bool:
        if self._is_own is None:
            self._is_own = await is_own_user(self._accepted)
        return self._is_own


class Connection(H11Protocol):
    """uvicorn's HTTP connection, with its owner in the `state` of each request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {_STATE_KEY: _Owner(transport.get_extra_info("socket"))}


async def is_from_own_user(scope: Scope) -> bool:
    """False also for a request that came by no `Connection`."""
    owner: _Owner | None = scope.get("state", {}).get(_STATE_KEY)
    return owner is not None and await owner.is_own()
