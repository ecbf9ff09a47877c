"""The threads on which one service's plain handlers run.

They are not a pool's, which the interpreter would wait for at exit, and which nothing here could join.
"""

import logging
import threading
import time
from collections.abc import Callable

import anyio

from a2al.blocking._loop import Loop

THREADS_MAX = 64
JOIN_PATIENCE_S = 1.0

logger = logging.getLogger("a2al.serving")


class Crew:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._places = anyio.Semaphore(THREADS_MAX)

    async def run(self, handler: Callable[[], object]) -> None:
        """Raise what the handler raises. If this is cancelled, the handler is left to end by itself."""

        def work() -> None:
            try:
                handler()
            except Exception as error:  # noqa: BLE001, because it is raised again below
                failures.append(error)
            else:
                returned.set()
            finally:
                self._loop.post(ended.set)

        failures: list[Exception] = []
        returned, ended = threading.Event(), anyio.Event()
        async with self._places:
            _Handler(self._loop, work).start()
            await ended.wait()
        if not returned.is_set():
            raise failures[0] if failures else RuntimeError("The handler ended its thread, as by `sys.exit`.")


class _Handler(threading.Thread):
    def __init__(self, loop: Loop, work: Callable[[], None]) -> None:
        super().__init__(target=work, name="a2al-handler", daemon=True)
        self.loop = loop


def join_handlers(loop: Loop) -> None:
    """Once the loop has stopped, only a handler that is busy with something else can be left."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    handlers = [thread for thread in others if isinstance(thread, _Handler) and thread.loop is loop]
    deadline = time.monotonic() + JOIN_PATIENCE_S
    for thread in handlers:
        thread.join(max(deadline - time.monotonic(), 0))
    if count := sum(thread.is_alive() for thread in handlers):
        logger.warning(
            "The node closed with %d of its handlers still running. A thread cannot be stopped.", count
        )
