"""Running the shipped code on an event loop whose clock jumps ahead whenever every task is waiting."""

import asyncio
import selectors
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from random import Random
from typing import Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import anyio

from a2al._base import arguments
from a2al._base.environment import Environment, Worker, current_environment
from a2al.testing._network import Network

T = TypeVar("T")

# 1 January 2050. It is fixed so that runs repeat, and ahead so that real keys are not from the future.
EPOCH = 2_524_608_000


def run(
    async_fn: Callable[[Network], Awaitable[T]],
    *,
    seed: int = 0,
    backend: Literal["trio", "asyncio"] = "trio",
) -> T:
    """Call `async_fn(network)` in virtual time, and return its result.

    Nodes use no socket and no thread, their wall clock is virtual too, and their keys come from `seed`,
    so they are no secret. A run repeats exactly. On trio the seed also decides the order of tasks, so
    choose asyncio only for code that needs it.
    """

    async def main() -> T:
        current_environment.set(
            Environment(lambda: EPOCH + anyio.current_time(), Random(f"keys {seed}"), Worker)
        )
        return await async_fn(Network(seed=seed))

    arguments.function(async_fn, "async_fn", "network")
    arguments.instance(seed, "seed", int)
    if backend == "asyncio":
        return anyio.run(main, backend_options={"loop_factory": _VirtualLoop})
    if backend != "trio":
        raise ValueError(f"The backend {arguments.quoted(backend)} is not 'trio' or 'asyncio'.")
    import trio.testing

    # trio shuffles its tasks. This is its switch for a repeatable shuffle, which Hypothesis uses too.
    scheduler: Any = trio._core._run
    before = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r = True, Random(seed)
    try:
        clock = trio.testing.MockClock(autojump_threshold=0)
        return trio.run(main, clock=clock)
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r = before


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if not (ready := super().select(None if timeout is None else 0)) and timeout:
            self.now += timeout + 1e-9  # a little more, so that rounding never leaves the timer just ahead
        return ready


class _VirtualLoop(asyncio.SelectorEventLoop):
    """anyio cancels a scope's tasks in the order of their addresses. Here they wake oldest first."""

    def __init__(self) -> None:
        self._jumping = _JumpingSelector()
        self._ages: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._births = count()
        self._cancelled: dict[int, Callable[[], object]] = {}
        super().__init__(self._jumping)

    def create_task(self, *arguments: Any, **options: Any) -> asyncio.Task[Any]:
        self._ages[task := super().create_task(*arguments, **options)] = next(self._births)
        return task

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> Any:  # type: ignore[override]
        task, awaited = getattr(callback, "__self__", None), next(iter(arguments), None)
        if not (isinstance(awaited, asyncio.Future) and awaited.cancelled() and task in self._ages):
            return super().call_soon(callback, *arguments, context=context)
        if not self._cancelled:
            super().call_soon(self._wake_cancelled)
        self._cancelled[self._ages[task]] = partial(context.run, callback, awaited)
        return None

    def _wake_cancelled(self) -> None:
        cancelled, self._cancelled = self._cancelled, {}
        for age in sorted(cancelled):
            cancelled[age]()

    def time(self) -> float:
        return self._jumping.now
