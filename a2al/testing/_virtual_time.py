"""Virtual time: running nodes on an event loop whose clock jumps ahead whenever every task is waiting."""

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
    """Call an async function with a new `Network`, in virtual time.

    The clock jumps ahead whenever every task is waiting, so a sleep takes no real time. The nodes use no
    socket and no thread, and their wall clock starts on 1 January 2050. One seed always gives the same run.

    Keys that are made during the run come from the seed, so they are no secret. Never use them outside it.

    Args:
        async_fn: The function, which is called as `async_fn(network)`.
        seed: The random seed. It picks the keys, the network's losses and, on trio, the order of tasks.
        backend: The event loop, `"trio"` or `"asyncio"`. Only trio tries other orders of tasks for other
            seeds, so choose asyncio only for code that needs it.

    Returns:
        What the function returns. Whatever it raises is raised here.

    Raises:
        ValueError: The backend is neither of the two.
    """

    async def main() -> T:
        environment = Environment(wall=_virtual_wall, random=Random(f"keys {seed}"), worker=Worker)
        current_environment.set(environment)
        return await async_fn(Network(seed=seed))

    arguments.function(async_fn, "async_fn", "network")
    arguments.instance(seed, "seed", int)
    if backend == "asyncio":
        return anyio.run(main, backend_options={"loop_factory": _VirtualLoop})
    if backend != "trio":
        raise ValueError(f"The backend {arguments.quoted(backend)} is not 'trio' or 'asyncio'.")
    return _run_on_trio(main, seed)


def _virtual_wall() -> float:
    return EPOCH + anyio.current_time()


def _run_on_trio(main: Callable[[], Awaitable[T]], seed: int) -> T:
    import trio.testing

    # trio shuffles its tasks. This is its switch for a repeatable shuffle, which Hypothesis uses too.
    scheduler: Any = trio._core._run
    was_deterministic = scheduler._ALLOW_DETERMINISTIC_SCHEDULING
    previous_random = scheduler._r
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r = Random(seed)
    try:
        return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = was_deterministic
        scheduler._r = previous_random


class _JumpingSelector(selectors.DefaultSelector):
    """A selector that, when asked to wait until the next timer, moves its clock to that time instead."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(None if timeout is None else 0)
        if timeout and not ready:
            self.now += timeout + 1e-9  # a little more, so that rounding never leaves the timer just ahead
        return ready


class _VirtualLoop(asyncio.SelectorEventLoop):
    """An asyncio event loop with a virtual clock, on which tasks run in the same order every time.

    anyio cancels a scope's tasks in the order of their addresses in memory, which differs from run to run.
    So this loop holds back the wake-ups of cancelled tasks, and runs them together, oldest task first.
    """

    def __init__(self) -> None:
        self._jumping_selector = _JumpingSelector()
        self._task_numbers: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._task_counter = count()
        self._held_wakeups: dict[int, Callable[[], object]] = {}  # by the task's number
        super().__init__(self._jumping_selector)

    def create_task(self, *arguments: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(*arguments, **options)
        self._task_numbers[task] = next(self._task_counter)
        return task

    def call_soon(self, callback: Any, *arguments: Any, context: Any = None) -> Any:  # type: ignore[override]
        # A task's wake-up is a method of the task, and is called with the future that the task awaited.
        task = getattr(callback, "__self__", None)
        awaited = arguments[0] if arguments else None
        if not (isinstance(awaited, asyncio.Future) and awaited.cancelled() and task in self._task_numbers):
            return super().call_soon(callback, *arguments, context=context)
        if not self._held_wakeups:
            super().call_soon(self._wake_cancelled)
        self._held_wakeups[self._task_numbers[task]] = partial(context.run, callback, awaited)
        return None

    def _wake_cancelled(self) -> None:
        wakeups = self._held_wakeups
        self._held_wakeups = {}
        for number in sorted(wakeups):
            wakeups[number]()

    def time(self) -> float:
        return self._jumping_selector.now
