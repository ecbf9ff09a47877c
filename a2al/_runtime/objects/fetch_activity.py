"""Telling which peers are in the middle of fetching one of an agent's objects."""

from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from attrs import define

from a2al._net.stream import AsyncStream
from a2al.core.bounded import LruCache
from a2al.core.identity.aid import AID

QUIET_S = 2.0  # with no bytes moving, after which a fetch counts as over
ENDED_REMEMBERED = 256


@define
class _Answer:
    """An answer that is being sent, and when its count of bytes was last seen to grow."""

    id: str
    moved_at: float
    sent: int = 0


class FetchActivity:
    """Watches the answers of an `ObjectServer`. A fetch may be many of them, with pauses between."""

    def __init__(self) -> None:
        self._answers: dict[AsyncStream, _Answer] = {}
        self._ended_at: LruCache[tuple[AID, str], float] = LruCache(ENDED_REMEMBERED)

    @contextmanager
    def answering(self, stream: AsyncStream, id: str) -> Iterator[None]:
        self._answers[stream] = _Answer(id, anyio.current_time())
        try:
            yield
            self._ended_at.put((stream.peer, id), anyio.current_time())
        finally:
            del self._answers[stream]

    def fetchers(self, id: str) -> set[AID]:
        now = anyio.current_time()
        moved_at = [(peer, at) for (peer, fetched), at in self._ended_at.items() if fetched == id]
        for stream, answer in self._answers.items():
            if answer.id == id:
                if stream.raw.sent != answer.sent:
                    answer.sent = stream.raw.sent
                    answer.moved_at = now
                moved_at.append((stream.peer, answer.moved_at))
        return {peer for peer, at in moved_at if now < at + QUIET_S}
