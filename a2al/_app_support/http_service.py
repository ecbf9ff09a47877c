"""Calling one HTTP service, at an AID or at a URL, for answers of bounded size."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import anyio
import httpx2
from attrs import frozen

from a2al import AID, A2ALError, Agent, ConnectionLost, NotServing, PeerNotFound, PeerUnreachable, TooLarge
from a2al._app_support import canonical_json as documents

T = TypeVar("T")

ANSWER_BYTES_MAX = 8 * 2**20
ANSWER_S = 90
LATE_S = 10
PAUSES_S = 0.2, 10.0


class ServiceUnavailable(A2ALError):
    """A service at a URL cannot be reached, or a service gave no usable answer. It may have acted."""


PASSING = ServiceUnavailable, PeerNotFound, PeerUnreachable, NotServing, ConnectionLost


@frozen
class Answer:
    status: int
    body: Any  # None if it is not JSON


class Remote:
    def __init__(self, agent: Agent | None, place: AID | str) -> None:
        """`place` is an AID, which needs the agent, or an http or https URL."""
        self._agent = None
        if isinstance(place, str) and place.strip().lower().startswith(("http://", "https://")):
            self.aid, self.url = None, place.strip().rstrip("/")
            try:
                httpx2.URL(self.url)
            except httpx2.InvalidURL as error:
                raise ValueError(f"{place!r:.80} is not a URL: {error}") from None
        elif isinstance(agent, Agent):
            self._agent, self.aid = agent, AID(place)
            self.url = f"a2al://{self.aid}"
        else:
            raise TypeError(f"Calling an AID needs an Agent, not {type(agent).__name__}.")

    async def ask(
        self, path: str, body: Any = None, headers: Mapping[str, str] | None = None, *, wait_s: float = 0
    ) -> Answer:
        """A GET, or a POST if there is a body. What a proxy or a broken server says is unavailability.

        An answer that was asked to `wait_s` must begin soon after. A peer that has been killed is noticed
        much sooner by a new request than by one that waits.
        """
        deadline = anyio.current_time() + ANSWER_S
        with anyio.move_on_after(wait_s + LATE_S if wait_s else ANSWER_S) as patience:
            async with self.stream(path, body, headers) as response:
                patience.deadline = deadline
                content = await read_beyond(response, ANSWER_BYTES_MAX)
        if patience.cancelled_caught:
            raise ServiceUnavailable(f"{self.url} did not answer in time.")
        if len(content) > ANSWER_BYTES_MAX:
            raise TooLarge(f"{self.url} answered with over 8 MiB.", len(content), ANSWER_BYTES_MAX)
        try:
            return Answer(response.status_code, documents.read(content))
        except documents.BadDocument:
            if response.status_code >= 500:
                raise ServiceUnavailable(f"{self.url} answered {response.status_code}.") from None
            return Answer(response.status_code, None)

    @asynccontextmanager
    async def stream(
        self, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Read it raw. Nothing compressed is asked for, since that has no bound on its size."""
        client = self._agent.http_client(timeout=ANSWER_S) if self._agent else httpx2.AsyncClient()
        method, headers = (
            "GET" if body is None else "POST",
            {"accept-encoding": "identity", **(headers or {})},
        )
        try:
            async with (
                client,
                client.stream(
                    method, self.url + path, json=body, headers=headers, timeout=ANSWER_S
                ) as answer,
            ):
                yield answer
        except httpx2.HTTPError as error:
            if isinstance(error.__cause__, A2ALError):
                raise error.__cause__ from None
            raise ServiceUnavailable(f"{self.url} cannot be reached: {error!r:.200}") from error


async def read_beyond(response: httpx2.Response, size: int) -> bytes:
    """The raw body, or a little more than `size` bytes of it.

    It stops by cancelling, since a `break` would leave httpx2's nested generators suspended.
    """
    content = bytearray()
    with anyio.CancelScope() as reading:
        async for piece in response.aiter_raw():
            content += piece
            if len(content) > size:
                reading.cancel()
    return bytes(content)


async def persist(call: Callable[[], Awaitable[T]], patience_s: float = math.inf) -> T:
    """Repeat a call that is safe to repeat, while its service is away."""
    deadline, pause = anyio.current_time() + patience_s, PAUSES_S[0]
    while True:
        try:
            return await call()
        except PASSING:
            if anyio.current_time() + pause > deadline:
                raise
        await anyio.sleep(pause)
        pause = min(2 * pause, PAUSES_S[1])
