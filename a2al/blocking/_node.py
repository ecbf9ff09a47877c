"""The node: starting its loop, and ending both."""

import atexit
import logging
import math
import sys
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, final

import a2al
from a2al.blocking._agent import Agent
from a2al.blocking._block import Block
from a2al.blocking._crew import join_handlers
from a2al.blocking._loop import Loop, check_may_block
from a2al.blocking._twin import Twin, mirror, parameters_of

URGENT_PATIENCE_S = 1.0

logger = logging.getLogger("a2al.serving")

_left_open: dict["Node", None] = {}


@final
class Node(Twin[a2al.Node]):
    agent = mirror(a2al.Node.agent, Agent)
    agents = mirror(a2al.Node.agents, list[Agent])
    remove_agent = mirror(a2al.Node.remove_agent)
    backup = mirror(a2al.Node.backup)
    status = mirror(a2al.Node.status)

    @parameters_of(a2al.Node.__init__)
    def __init__(self, *args: Any, **options: Any) -> None:
        inner = a2al.Node(*args, **options)
        super().__init__(Loop(lambda: inner.address), inner)
        self._block: Block[a2al.Node] | None = None
        self._turn = threading.RLock()

    @property
    def address(self) -> str:
        async def read() -> str:
            return self._inner.address

        return self._loop.call(read)

    def open(self) -> Self:
        """Open the node without a `with` block, until `close` or the end of the program's main thread."""
        _left_open[self.__enter__()] = None
        return self

    def close(self) -> None:
        """Close the node, as the end of its block does. One that is not open is no error."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        if self._block:
            self._loop.origin.check()
        check_may_block()
        with self._turn:
            if self._block:
                raise RuntimeError("This node is open already.")
            self._loop = Loop(self._loop.check_node)
            try:
                self._loop.start()
                block = Block(self._loop, self._inner)
                block.__enter__()
                self._block = block
            finally:
                if not self._block:
                    self._loop.stop(URGENT_PATIENCE_S)
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None = None, *_: object
    ) -> None:
        self._close(error_type, is_urgent=_is_second_interrupt(error))

    def _close(self, error_type: type[BaseException] | None, *, is_urgent: bool) -> None:
        """After a second Ctrl-C, or one that comes during the close, a blocked loop is left behind."""
        if self._loop.origin.is_another:
            return
        check_may_block()
        with self._turn:
            block, loop = self._block, self._loop
            if not block:
                return
            try:
                if not is_urgent:
                    block.__exit__(error_type)
            except KeyboardInterrupt:
                is_urgent = True
                raise
            finally:
                self._block = None
                _left_open.pop(self, None)
                if not loop.stop(URGENT_PATIENCE_S if is_urgent else math.inf):
                    logger.warning("The node was left to close by itself, since its event loop is busy.")
        if not is_urgent:
            join_handlers(loop)


def _is_second_interrupt(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) and isinstance(error.__context__, KeyboardInterrupt)


def _close_those_left_open() -> None:
    def close(node: Node, error_type: type[BaseException] | None, *_: object) -> None:
        node._close(None, is_urgent=was_interrupted_twice or error_type is KeyboardInterrupt)

    was_interrupted_twice = _is_second_interrupt(getattr(sys, "last_value", None))
    with ExitStack() as closing:
        for node in list(_left_open):
            closing.push(partial(close, node))


# `atexit` would be too late: by then Python has waited for the threads that wait on a node, and has shut
# down the executor that commits to its store. This is the hook that `concurrent.futures` uses for that.
getattr(threading, "_register_atexit", atexit.register)(_close_those_left_open)
